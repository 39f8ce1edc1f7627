"""The operators of a Stream, which is a pipeline that is read as it goes."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal, NoReturn, Self

import numpy as np

from packhorse.api import arguments, chat_options, cleaning, endings, leaks
from packhorse.api.batches import BatchOperators
from packhorse.api.images import ImageOperators
from packhorse.api.stages import keeps_other_tokens
from packhorse.errors import PipelineError, warn
from packhorse.fitted.classes import Classes
from packhorse.loader.streams import torch_share
from packhorse.messages import listing, show
from packhorse.pipeline import Pipeline
from packhorse.plan.order import AppliedShuffle, Order, Shuffle
from packhorse.plan.overflow import OVERFLOWS
from packhorse.sources.base import Call
from packhorse.sources.block_source import check_repeatable, redrawn_at_each_visit
from packhorse.sources.columns import missing_in, rows_of
from packhorse.sources.sampling import has_text
from packhorse.sources.visit import Visit
from packhorse.streams import budget, build
from packhorse.streams.base import Flow, FlowContext, StreamPlaceholder
from packhorse.streams.drift import ProjectedWithLate, apply_template
from packhorse.streams.mixture import MixtureFlow
from packhorse.streams.mixture_plan import MixturePlan, plan_of
from packhorse.streams.operators import RepeatFlow, TakeSkip
from packhorse.streams.reading import BUFFER, DatasetFlow, ShardFlow
from packhorse.streams.shards import Shards
from packhorse.streams.sizes import kept_tokens_of
from packhorse.streams.stages import Filter, Tokenize
from packhorse.streams.windows import StreamWindows, WindowFlow
from packhorse.text.encoder import UserEncoder
from packhorse.text.tokenization import Tokenization, TokenizeOptions
from packhorse.util import checks

Overflow = Literal["split", "truncate", "drop", "error"]


class StreamOperators(ImageOperators, BatchOperators):
    """The operators and the iteration of ``Stream``, which is in ``dataset.py``."""

    _keeping_projection = ProjectedWithLate

    @classmethod
    def _of(cls, data: Shards | Pipeline) -> Self:
        """Return the stream of some shards, or of a Dataset's pipeline in its order."""
        if isinstance(data, Shards):
            return cls(Pipeline(StreamPlaceholder(ShardFlow(data))))
        data = replace(data, source=redrawn_at_each_visit(data.source))
        order = AppliedShuffle(data.order.seed) if data.order.shuffled else Order()
        shape = data.windows if data.isolated else None  # Other windows are rows like any.
        return cls(Pipeline(StreamPlaceholder(DatasetFlow(data)), order, shape))

    @property
    def _flow(self) -> Flow:
        return build.flow_of(self._pipeline)

    def _check_place(self, call: str, **options: bool) -> None:
        super()._check_place(call, **options)
        mixture = self._flow.bottom
        makes_tokens = call.startswith(("tokenize(", "chat(", "pack(", "windows("))
        if makes_tokens and isinstance(mixture, MixtureFlow) and mixture.unit_is_assumed:
            raise budget.unit_error(mixture.stop)

    def plan(
        self, *, tokens: float | None = None, rows: float | None = None, quiet: bool = False
    ) -> MixturePlan:
        """Print and return what a mixture will draw from each source, in each stage and in all.

        No token is read. Call it on the batches, so that it knows what packing leaves out. What the
        mixture's `by` counts is right to within a few documents for each stage and lane. The other
        of rows and tokens is estimated from the source's mean length.

        Args:
            tokens: The length of the run. By default it is the budget, or the point at which the
                sources run out.
            rows: The length of the run in rows, in place of `tokens`.
            quiet: Print nothing.

        Example:
            >>> import packhorse as ph
            >>> a, b = ph.from_tokens([[1, 2]] * 50), ph.from_tokens([[3]] * 900)
            >>> plan = ph.mix({"a": a, "b": b}, {"a": 1, "b": 3}, by="tokens", stop=1000).plan()
            stage       source  tokens  share  epochs
            0 to 1,000  a          250  25.0%    2.50
                        b          750  75.0%    0.83
        """
        mixture = self._flow.bottom
        if not isinstance(mixture, MixtureFlow):
            raise PipelineError(".plan() tells what a mixture will draw. Begin with ph.mix().")
        if tokens is not None and rows is not None:
            raise PipelineError("A run has one length. Pass tokens= or rows=, and not both.")
        tokens = None if tokens is None else checks.amount("tokens", tokens)
        rows = None if rows is None else checks.amount("rows", rows)
        if keeps_other_tokens(self._pipeline):
            raise PipelineError(
                "Each length of the schedule drops or cuts other documents, which .plan() can't "
                "follow. Call it on the .pack() of each length, before .batch()."
            )
        found = plan_of(mixture, kept_tokens_of(self._pipeline), tokens, rows)
        if not quiet:
            print(found)
        return found

    def _packed(self, pipeline: Pipeline) -> Self:
        """Return a stream of packs. What those leave out makes a mixture's sources repeat sooner."""
        if isinstance(mixture := self._flow.bottom, MixtureFlow):
            budget.check_repeats(mixture, kept_tokens_of(pipeline))
        return type(self)(pipeline)

    def _contents(self) -> object:
        flow = build.ordered_flow(self._pipeline)
        return flow.describe(), flow.code_outlines, super()._contents()

    @property
    def num_shards(self) -> int:
        """How many parts can be read apart. For a mixture, the most that a source has."""
        return self._flow.shard_count

    def __iter__(self) -> Iterator[Any]:
        """The rows in the order of epoch 0. A DataLoader gets a new order each time."""
        if self._pipeline.size is not None:
            raise PipelineError(
                "Batches come from a Loader, which counts the epochs: "
                "`for batch in ph.Loader(batches)`."
            )
        share = torch_share.share_for(sys._getframe(1))
        self._pipeline.check_copies()
        if share is None:
            draws = self._fresh_epoch()
            fixed = self._pipeline.order.shuffled or self._source_names()
            share = torch_share.WorkerShare(0 if fixed else draws)
        else:
            draws = share.epoch
        if not self._pipeline.packed:
            return self._rows(share, draws)
        from packhorse.loader.loader import Loader

        packs = Loader(self, rank=0, world_size=1, epoch=share.epoch, tensors="numpy")
        return map(dict, islice(packs, share.worker, None, share.workers))

    def _rows(self, share: torch_share.WorkerShare, draws: int) -> Iterator[Any]:
        """Yield one worker's share of the rows. ``draws`` is the epoch that random maps get."""
        pipeline, seen = self._pipeline, 0
        with closing(build.ordered_flow(pipeline).pieces(FlowContext(share.epoch), None)) as pieces:
            for piece in pieces:
                source = apply_template(pipeline.source, piece.rows)
                size = 1 if source.info.user_code else 256
                share_rows = np.arange(
                    (share.worker - seen) % share.workers, len(piece.rows), share.workers
                )
                for start in range(0, len(share_rows), size):
                    rows = share_rows[start : start + size]
                    visit = Visit(pipeline.order.seed, draws, seen + rows)
                    yield from rows_of(
                        pipeline.repeatably(partial(source.fetch, rows, visit), visit)
                    )
                seen += len(piece.rows)

    def map(
        self,
        function: Callable[..., Any],
        *,
        column: str | None = None,
        batched: bool = False,
        random: bool = False,
        adds: int | Callable[[Any], Any] = 0,
        remove_columns: str | Iterable[str] | None = None,
        version: str | int | None = None,
    ) -> Self:
        """Run a function on each row, as the rows are read.

        The arguments are those of `Dataset.map`. On a stream, any map may change the rows' lengths,
        and a batched one may change their number.

        Example:
            >>> import packhorse as ph
            >>> list(ph.stream([{"x": 1}]).map(lambda row: {"y": 10 * row["x"]}))
            [{'x': 1, 'y': 10}]
        """
        source = self._mapped(function, batched, random, remove_columns, version, adds, column)
        pipeline = replace(self._pipeline, source=source)
        return type(self)(build.stage_maps(pipeline) if batched else pipeline)

    def filter(self, function: Callable[[Any], Any], *, batched: bool = False) -> Self:
        """Keep the rows for which a function is true, as the rows are read.

        Args:
            function: It takes a row, and says whether to keep it.
            batched: The function takes a dict of columns, and gives an answer for each row.
        """
        self._check_place("filter(function)", after_windows=True)
        self._check_not_isolated("filter(function)")
        stage = Filter(Call(function, self._stage(function), bool(batched)))
        return type(self)(build.stage_maps(self._pipeline, stage))

    def drop_missing(self, columns: str | Iterable[str] | None = None) -> Self:
        """Keep the rows that have no missing value, as the rows are read.

        Args:
            columns: The columns to look at. By default, they are all.
        """
        names = None if columns is None else checks.names("columns", columns)
        return self.filter(partial(_is_complete, names), batched=True)

    def decontaminate(
        self, against: Any, column: str | Iterable[str] = "text", ngram: int = 13
    ) -> Self:
        """Drop each row that shares a run of words with a test item, as the rows are read.

        The arguments are those of `Dataset.decontaminate`. The dropped rows are not listed.
        `loader.stats().contaminated_rows` counts them.
        """
        from packhorse.cleaning.contamination import Contaminants
        from packhorse.streams.contamination import Decontaminate

        self._check_place("decontaminate(against)")
        columns, words = checks.names("column", column), cleaning.checked_ngram(ngram)
        stage = Decontaminate(Contaminants(cleaning.sets_in(against), columns, words))
        return type(self)(build.stage_maps(self._pipeline, stage))

    def tokenize(
        self,
        tokenizer: Any,
        *,
        column: str | Sequence[str] = "text",
        into: str = "input_ids",
        max_length: int | None = None,
        truncation: Literal["longest_first", "only_first", "only_second"] = "longest_first",
        target: str | None = None,
        max_target_length: int | None = None,
        word_labels: str | None = None,
        classes: Iterable[Any] | None = None,
        eos: bool | int | str | None = True,
        special_tokens: bool | None = None,
    ) -> Self:
        """Replace a column of text with `input_ids`, as the rows are read.

        The arguments are those of `Dataset.tokenize`. Tags that are names need `classes`, since a
        stream can't look ahead. `loader.stats()` counts the rows and targets that are cut as
        `truncated_rows`, and their lost tokens as `dropped_tokens`.

        Whether text spells special tokens too often is judged on the first 128 rows of each piece
        that is read, and there is no warning.
        """
        self._check_place("tokenize(tokenizer)")
        options = TokenizeOptions.of(
            column,
            into=into,
            max_length=max_length,
            truncation=truncation,
            target=target,
            max_target_length=max_target_length,
            word_labels=word_labels,
            classes=() if classes is None else tuple(Classes(classes)),
        )
        encoder = arguments.encoder_for(tokenizer, None)
        work = Tokenization(encoder, options, eos, special_tokens)
        stage = Tokenize(work, isinstance(encoder, UserEncoder))
        return type(self)(build.stage_maps(self._pipeline, stage))

    def chat(self, model: Any, **options: Any) -> Self:
        """Replace records of chats with `input_ids` and `labels`, as the rows are read.

        The arguments are those of `Dataset.chat`. `loader.stats()` counts the chats with nothing to
        learn as `empty_rows`, and those left out for a fault as `skipped_rows`.
        """
        from packhorse.streams.chats import ChatStage

        self._check_place("chat(model)")
        return type(self)(
            build.stage_maps(self._pipeline, ChatStage(chat_options.encoder_of(model, **options)))
        )

    def take(self, n: int) -> Self:
        """Keep the first `n` rows, which are read on one lane.

        After a shuffle, they are the first of epoch 0. Later epochs reshuffle them only within the
        buffer. A random map that has to run before the rows are chosen, as one before a `filter`
        does, is refused in the second epoch. Put it after `take`.

        Args:
            n: The number of rows.
        """
        self._check_place("take(n)", after_windows=True)
        return self._take_range(0, checks.whole("n", n, least=0))

    def skip(self, n: int) -> Self:
        """Keep exactly the rows that `take(n)` leaves. What is said of `take` holds here too.

        Every rank then reads all the data, so it is better to give a validation set its own files.

        Args:
            n: The number of rows to leave out.
        """
        self._check_place("skip(n)", after_windows=True)
        return self._take_range(checks.whole("n", n, least=0), None)

    def _take_range(self, start: int, stop: int | None) -> Self:
        pipeline, order = self._pipeline, self._pipeline.order
        name, n = ("skip", start) if stop is None else ("take", stop)
        leaks.check_stream_cut(pipeline, name, n)
        flow = TakeSkip(build.ordered_flow(pipeline), start, stop)
        if order.shuffled:
            order = replace(
                order if isinstance(order, Shuffle) else Shuffle(order.seed), prearranged=True
            )
        return type(self)(replace(build.with_flow(pipeline, flow), order=order))

    def repeat(self, times: int | None = None) -> Self:
        """Make an epoch of several passes over the rows. A shuffle gives each pass a new order.

        Args:
            times: The number of passes. Without it, the epoch never ends.
        """
        self._check_place("repeat(times)", after_windows=True)
        if self._source_names() and not self._flow.is_subset:
            raise PipelineError(
                'A mixture repeats its sources itself. Pass stop="never" to ph.mix().'
            )
        times = None if times is None else checks.whole("times", times, most=2**31)
        for source in self._flow.datasets if times != 1 else ():
            check_repeatable(source, ".repeat()")
        return type(self)(build.with_flow(self._pipeline, RepeatFlow(self._flow, times)))

    def shuffle(
        self,
        seed: int = 0,
        *,
        buffer: int | None = None,
        open_blocks: int | None = None,
        lanes: int | None = None,
    ) -> Self:
        """Shuffle the order of the shards in each epoch, and the rows within a buffer.

        A batch has rows of the open shards only. If the files are sorted by class, open about as
        many shards as there are classes.

        Args:
            seed: Which order it is.
            buffer: How many rows are shuffled at a time. The default is 10,000, or fewer if they
                hold over 64 million characters, bytes or tokens. Up to four buffers are in memory.
            open_blocks: How many shards are read in turn, by default 10.
            lanes: The number of runs of shards that ranks read apart. The default is one for each
                rank, or fewer if the shards are too few.
        """
        self._check_place("shuffle(seed)", after_windows=True)
        self._check_unshuffled()
        if not self._pipeline.order.shuffled and self._flow.skips_across_shards:
            warn(
                "After .skip(), the shards are read in their order, and only the buffer is shuffled. "
                "Write .shuffle(seed).skip(n), or give each part its own files."
            )
        return self._with(order=arguments.shuffle_of(seed, buffer, open_blocks, lanes))

    def windows(
        self,
        length: int,
        *,
        stride: int | None = None,
        tail: Literal["drop", "pad"] = "drop",
        labels: bool | None = None,
        within_documents: bool = False,
        isolate: bool = False,
        layout: Literal["rows", "flat"] | None = None,
    ) -> Self:
        """Join the documents of each lane end to end, and cut them into rows of `length` tokens.

        The arguments are those of `Dataset.windows`.
        """
        self._check_place("windows(length)")
        shape = arguments.shape_of(length, stride, tail, labels, within_documents, isolate, layout)
        flow = build.flow_of(build.stage_maps(self._pipeline))
        flow = flow.wrap_passes(lambda inner: WindowFlow(inner, shape))
        return self._with(source=StreamWindows(StreamPlaceholder(flow), shape), windows=shape)

    def pack(
        self,
        length: int,
        *,
        method: Literal["ffd", "greedy", "balanced"] | None = None,
        overflow: Overflow | Mapping[str, Overflow] | None = None,
        window: int | None = None,
        layout: Literal["rows", "flat"] | None = None,
        max_images: int | None = None,
        dummy_image: bool = False,
        labels: bool = False,
        keep: str | Iterable[str] = (),
        align: int | None = None,
    ) -> Self:
        """Fill rows of `length` tokens with documents or chats that can't see each other.

        The arguments are those of `Dataset.pack`, but for these.

        Args:
            overflow: In a mixture, it may be `{name: rule}`. A source that is not named follows its
                own default.
            window: How many rows are packed together. The default is the shuffle's `buffer`, or
                10,000.
            labels: Say that rows of your own have a column `labels`, so that they are packed as
                chats are.
        """
        self._check_place("pack(length)")
        rules = dict(overflow) if isinstance(overflow, Mapping) else {}
        for name, rule in rules.items():
            checks.one_of("overflow", rule, OVERFLOWS)
            if name not in self._source_names():
                raise PipelineError(
                    f"overflow= names {show(name)}, and the sources are: "
                    f"{listing(self._source_names())}."
                )
        usual = None if isinstance(overflow, Mapping) else overflow
        packer = arguments.packer_of(
            length, method, usual, self._planning_window(window), layout, max_images, align
        )
        pipeline = replace(build.stage_maps(self._pipeline), overflows=tuple(sorted(rules.items())))
        if (
            labels
            or max_images is not None
            or dummy_image
            or pipeline.source.info.about.chat is not None
        ):
            sources = self._flow.mixed_sources.items()
            chats = tuple(name for name, flow in sources if flow.about.chat is not None)
            return self._packed(
                endings.pack_samples(pipeline, packer, usual, layout, dummy_image, keep, chats)
            )
        return self._packed(endings.pack_documents(pipeline, packer, layout, keep))

    def _planning_window(self, given: int | None) -> int:
        order = self._pipeline.order
        buffer = order.buffer if isinstance(order, Shuffle) else None
        return (buffer or BUFFER) if given is None else given

    def _source_names(self) -> list[str]:
        return list(self._flow.mixed_sources)

    def batch(self, size: int, **options: Any) -> Self:
        """Batches of ``size``, with the options of ``Dataset.batch``."""
        chats = self._pipeline.source.info.about.chat is not None
        planned = chats or options.get("overflow") not in (None, "truncate")
        unique = options.get("unique") is not None
        ended = self._end_with(planned or unique, BatchOperators.batch, size, options)
        batcher = ended._pipeline.batcher
        return (
            ended._with(batcher=replace(batcher, window=self._planning_window(None)))
            if unique
            else ended
        )

    def bucket(self, size: int | None = None, **options: Any) -> Self:
        """Make batches of rows of similar length, with the arguments of `Dataset.bucket`.

        `window` is by default the shuffle's `buffer`, or 10,000. `lengths` must name a column.
        """
        if not isinstance(options.get("lengths"), str | None):
            raise PipelineError("A stream's lengths must be in a column. Name it with lengths=.")
        options["window"] = self._planning_window(options.get("window"))
        return self._end_with(True, BatchOperators.bucket, size, options)

    def _end_with(
        self, planned: bool, operator: Any, size: int | None, options: dict[str, Any]
    ) -> Self:
        """Apply ``batch`` or ``bucket``. If it is ``planned`` by lengths, the maps run first."""
        pipeline, labels = self._unbatched(), options.get("labels")
        rows = not pipeline.packed and pipeline.windows is None
        if rows and isinstance(labels, str) and has_text(pipeline.source, labels):
            raise PipelineError(
                f"A stream's classes can't be known before it is read. Name them, as in "
                f".apply(ph.Classes(names, {show(labels)}))."
            )
        stream = type(self)(build.stage_maps(pipeline)) if planned and rows else self
        ended: Self = operator(stream, size, **options)
        return ended._with(costs=None)

    def drop_duplicates(self, *_: Any, **__: Any) -> NoReturn:
        """Refused: each rank would have to know every row that came before."""
        raise PipelineError(
            "A stream can't drop its duplicates, as no rank sees all its rows. Open the files with "
            "ph.read(), or write stream.cache().drop_duplicates(column). Clean each source of a "
            "mixture before ph.mix()."
        )

    def split(self, *_: Any, **__: Any) -> NoReturn:
        """Refused: the rows of a stream are not known beforehand."""
        raise PipelineError(
            "A stream can't be split. Give each part its own files, use .take(n) and .skip(n), or "
            "split a Dataset before .repeat(), .stream() or ph.mix()."
        )

    def slices(self, *_: Any, **__: Any) -> NoReturn:
        """Refused, as ``patches`` is: scans are cut by a plan, which needs all their shapes."""
        raise PipelineError(
            "A stream can't be cut into slices or patches. Cut the Dataset of ph.volumes(), which "
            "opens only a few scans at a time, and put .stream() after that."
        )

    patches = slices


def _is_complete(names: list[str] | None, columns: dict[str, Any]) -> Any:
    for name in names or ():
        checks.has_column(name, columns)
    return ~np.any([missing_in(columns[name]) for name in names or columns], axis=0)
