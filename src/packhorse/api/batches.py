"""``batch`` and ``bucket``, which end a pipeline: they check their options and choose its collator."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from packhorse.api import endings
from packhorse.api.chain import LONGEST, Chain
from packhorse.api.detection import with_boxes, with_detector
from packhorse.api.images import with_image_type
from packhorse.api.isolation import check_packs
from packhorse.api.speech import (
    samples_in,
    sound_lengths,
    speech_in,
    timed_column,
    with_checked_durations,
)
from packhorse.api.stages import with_stages
from packhorse.collate.chats import ChatCollator
from packhorse.collate.packs import PackCollator
from packhorse.collate.padding import PaddingRule, too_long
from packhorse.collate.rows import CustomCollator, RowCollator
from packhorse.collate.shapes import ShapeProbe
from packhorse.collate.speech import SpeechCollator
from packhorse.collate.token_columns import check_token_columns, token_columns, with_own_lengths
from packhorse.collate.windows import IsolatedWindowCollator, WindowCollator
from packhorse.errors import DataError, PipelineError
from packhorse.fitted.classes import with_ids
from packhorse.messages import show
from packhorse.passes import column_passes, row_passes
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import WINDOW, Batcher
from packhorse.plan.buckets import Bucketer
from packhorse.plan.overflow import first_too_long
from packhorse.plan.per_class import PerClass
from packhorse.plan.whole_blocks import WholeBlocks
from packhorse.sources.base import Source
from packhorse.sources.block_source import blocks_under, in_blocks
from packhorse.sources.documents import (
    check_fit,
    check_loss_mask,
    check_none_dropped,
    dropped_column,
)
from packhorse.sources.sampling import (
    ColumnShapes,
    has_lists,
    has_text,
    is_prompts,
    length_column,
    sound_columns,
)
from packhorse.sources.schema import DISPENSABLE_COLUMNS, LABELS, SAMPLE_COLUMNS
from packhorse.sources.sequences import (
    all_lengths,
    has_lengths,
    no_tokens,
    sequences_of,
)
from packhorse.streams.build import flow_in, has_read_first_rows
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Ints

Collate: TypeAlias = Callable[[list[Any]], Any]
Names: TypeAlias = str | int | Iterable[str | int] | Mapping[str, int]
PadTo: TypeAlias = int | Literal["max_length"] | None
Side: TypeAlias = Literal["right", "left"]
Overflow: TypeAlias = Literal["truncate", "drop", "error"]
_SORTED_ROWS = 1 << 22
_FAR_LONGER = 8
"""A translation is never so many times as long as its source, and frames of sound are."""


class BatchOperators(Chain):
    """The operators that end a pipeline by grouping its rows, windows or packs into batches."""

    def repeat_each(self, n: int) -> Self:
        """Give each row `n` times in a run, as GRPO needs of its prompts.

        It stands between the order and `batch`. The copies are alike, even after a random map.

        If `n` divides the size of a batch, the copies are in one batch, on any number of ranks. A
        Dataset also takes a size that divides `n`. The copies are then in one optimiser step, rank
        after rank, so the ranks times `accumulate` must be a multiple of `n / size`.

        Args:
            n: The number of copies.

        Example:
            >>> import packhorse as ph
            >>> batches = ph.from_dict({"x": [1, 2, 3]}).repeat_each(2).batch(4)
            >>> [batch["x"].tolist() for batch in ph.Loader(batches, tensors="numpy")]
            [[1, 1, 2, 2], [3, 3]]
        """
        self._check_place("repeat_each(n)")
        return self._with(copies=checks.whole("n", n, most=2**20))

    def batch(
        self,
        size: int,
        *,
        drop_last: bool = False,
        collate: Collate | None = None,
        labels: bool | str | None = None,
        pad_to: PadTo = None,
        side: Side | None = None,
        max_length: int | None = None,
        overflow: Overflow | None = None,
        pad_id: int | None = None,
        ragged: Names = (),
        dummy_image: bool = False,
        whole_scans: bool = False,
        unique: str | Iterable[str] | None = None,
        model: Any = None,
        dtype: Any = None,
        detector: Literal["torchvision", "transformers"] | None = None,
        schedule: Mapping[int, int | Mapping[str, int]] | None = None,
    ) -> Self:
        """Group rows, windows or packs into batches, which a `ph.Loader` delivers.

        Each column is stacked, and sequences are padded. Masks come from lengths, never from
        values. `pad_to` and `max_length` apply to the token ids; without those, to the sound or the
        one ragged column. Columns with a value for each of its entries follow it.

        Args:
            size: The rows, windows or packs in a batch, on each rank.
            drop_last: Leave out the last batch if it is short.
            collate: A function that takes the list of rows and makes the batch itself.
            labels: True adds `labels` for a language model. The name of a column makes that the
                `labels`, with ids for names. Beside token ids, a name also leaves out the columns
                that the model would not take. With `detector`, it names the column with the class
                of each box, if there are several.
            pad_to: Pad to a multiple of this number, or with `"max_length"` to that fixed length.
                By default, rows are padded to the batch's longest.
            side: Where the padding goes. The default is the right, and for prompts the left. A
                batch with labels that is padded on the left has `position_ids` that skip the
                padding, unless the tokenizer closes its rows as an encoder's does.
            max_length: The most that a row may have.
            overflow: What becomes of a longer row. `"truncate"`, the default, keeps its beginning
                and the tokenizer's own closing tokens, such as BERT's `[SEP]`, but no end token
                that `tokenize` added. `"drop"` leaves it out, and is the default for chats.
                `"error"` raises at once. `loader.stats()` counts what is lost.
            pad_id: The id that pads token ids. The default is the tokenizer's padding token, else
                its end token, else 0.
            ragged: Columns whose lengths vary, if a sample of the rows does not show that. Name a
                part of a tuple by its index or its field. `{"codes": -1}` pads a column along its
                last axis. Naming a column also says that it does not have a value for each token.
                You are asked for that if all rows have as many tokens as a vector of floats has
                entries, or if `labels` that were sampled as one for each token turn out not to be.
            dummy_image: Give a blank image without labels to a rank that has no image in a step in
                which another has one. Sharded training hangs otherwise.
            whole_scans: Give all slices or patches of a scan to one rank, for evaluation.
            unique: A column, or several, in which no two rows of a batch may share a value, as
                contrastive training needs. A row waits for a later batch, so some batches may be
                short.
            model: A model to run on a few packs, to see whether it keeps their documents apart.
                Without it, packs are refused if the config beside the tokenizer is of a model that
                does not.
            dtype: The type of images: `"float32"`, `"float16"`, `"bfloat16"`, or `"uint8"` for
                their bytes from 0 to 255.
            detector: Make the batch that this library's detectors take, as in `model(**batch)`.
                Images may then differ in size. Without it, boxes and their values come as lists,
                with an entry for each image.
            schedule: Another `"size"`, or another `"length"` of packs or windows, from a count on,
                as in `{10**9: {"length": 8192, "size": 2}}`. A number alone is a size. It counts
                tokens, or rows if there is no length. There may be 64 stages.

        Example:
            >>> import packhorse as ph
            >>> batches = ph.from_tokens([[5, 6, 7], [8, 9]]).batch(2, labels=True)
            >>> ph.Loader(batches, tensors="numpy")[0]["input_ids"].tolist()
            [[5, 6, 7], [8, 9, 0]]
        """
        pipeline = self._unbatched()
        size = checks.whole("size", size, most=LONGEST)
        given_overflow, overflow = overflow, _overflow_or_default(pipeline, overflow, max_length)
        padding = _padding_rule(
            pad_to, _side_or_default(pipeline, side, collate), max_length, overflow
        )
        classes, labels = labels, None if detector else labels
        _check_labels(pipeline.source, labels)
        _check_dummy(pipeline, dummy_image, collate, labels)
        pad_id = _checked_pad_id(pipeline, pad_id, collate)
        probe = _make_probe(pipeline, ragged, collate, labels, size)
        if pipeline.packed or pipeline.windows is not None:
            pipeline = _batch_packs_or_windows(
                pipeline, size, collate, labels or False, padding, dummy_image
            )
        elif _pads_chats(pipeline, collate, labels, dummy_image):
            pipeline = pipeline if max_length is None else _with_costs(pipeline, TOKENS)
            pipeline = endings.pad_chats(
                pipeline, padding, given_overflow, dummy_image, pad_id, probe
            )
        else:
            if padding != padding.plain and speech_in(pipeline.source) is None:
                padding = replace(padding, column=length_column(pipeline.source))
            _check_speech(pipeline.source, padding)
            if overflow != "truncate" and padding.limit is not None:
                pipeline = _apply_limit(
                    _with_costs(pipeline, padding.column, None, probe), padding, overflow
                )
            pipeline = _batch_rows(pipeline, collate, labels or False, padding, pad_id, probe)
        pipeline = replace(_probe_stream(pipeline), size=size, drop_last=bool(drop_last))
        pipeline = pipeline if detector is None else with_detector(pipeline, detector, classes)
        pipeline = pipeline if dtype is None else with_image_type(pipeline, dtype)
        check_packs(pipeline, model)
        opener = pipeline.source.blocks.opener
        if opener is not None and size > 1 and not pipeline.batch_code:
            opener.check_one_shape(np.unique(blocks_under(pipeline.source, opener)))
        pipeline = endings.with_copies(pipeline)
        if unique is not None:
            pipeline = endings.with_unique_keys(pipeline, tuple(checks.names("unique", unique)))
        pipeline = _whole_scans(pipeline, size) if whole_scans else pipeline
        if isinstance(order := pipeline.order, PerClass):
            if size != order.batch_size:
                self._check_keeps_classes(f"A size of {size:,} for each rank")
            if pipeline.batcher != Batcher() or schedule is not None:
                self._check_keeps_classes("unique=, schedule=, or a max_length= that drops rows")
            pipeline = replace(pipeline, drop_last=True)  # Levelling would split the last batches.
        return type(self)(pipeline if schedule is None else with_stages(pipeline, schedule))

    def bucket(
        self,
        size: int | None = None,
        *,
        max_tokens: int | None = None,
        max_seconds: float | None = None,
        jitter: float = 1.0,
        lengths: str | Iterable[int] | None = None,
        window: int | None = None,
        drop_last: bool = False,
        collate: Collate | None = None,
        labels: bool | str | None = None,
        pad_to: PadTo = None,
        side: Side | None = None,
        max_length: int | None = None,
        overflow: Overflow | None = None,
        pad_id: int | None = None,
        ragged: Names = (),
        dummy_image: bool = False,
        unique: None = None,
    ) -> Self:
        """Make batches of rows of similar length, so that they need little padding.

        Without an order, the rows are sorted, shortest first. After `shuffle` or `sample`, rows
        have other company in each epoch, and the batches come in random order. A Dataset's
        `len(loader)` is exact. With both a size and a budget, both limits hold.

        Args:
            size: The most rows in a batch, on each rank.
            max_tokens: The most cells in a batch, padding included. Where token ids lie beside
                sound or another far longer sequence, `lengths` must say which is counted.
            max_seconds: The most sound in a batch, padding included. It is planned from the
                durations that `audio` has found in the table, or else from the files' headers.
            jitter: How many batches a shuffled row may move from its sorted place. With 0, only
                rows of equal length change company.
            lengths: A column to sort by, a column that holds the lengths, or one length for each
                row. Without it, rows that your own code makes are measured once.
            window: How many rows are sorted together. The default is 65,536, or 4,194,304 without
                an order.
            drop_last: As for `batch`.
            collate: As for `batch`.
            labels: As for `batch`.
            pad_to: As for `batch`.
            side: As for `batch`.
            max_length: As for `batch`.
            overflow: As for `batch`.
            pad_id: As for `batch`.
            ragged: As for `batch`.
            dummy_image: As for `batch`.
            unique: Refused, since rows can't be both sorted and kept apart. Use `batch`.

        Example:
            >>> import packhorse as ph
            >>> rows = ph.from_tokens([[7] * length for length in (12, 5, 9, 3)])
            >>> [batch.lengths.tolist() for batch in ph.Loader(rows.bucket(2), tensors="numpy")]
            [[3, 5], [9, 12]]
        """
        pipeline = self._unbatched()
        if pipeline.packed or pipeline.windows is not None:
            raise PipelineError("Packs and windows have one length already. Use .batch(size).")
        self._check_keeps_classes(".bucket()")
        if pipeline.copies > 1:
            raise PipelineError("The copies of .repeat_each() can't be sorted. Use .batch(size).")
        if unique is not None:
            raise PipelineError(
                "Rows can't be both sorted and kept apart. Use .batch(size, unique=)."
            )
        if size is None and max_tokens is None and max_seconds is None:
            raise PipelineError("Pass a size or max_tokens=, as in .bucket(32).")
        size = None if size is None else checks.whole("size", size, most=LONGEST)
        cells = None if max_tokens is None else checks.whole("max_tokens", max_tokens, most=2**40)
        if max_seconds is not None:
            if cells is not None or lengths is not None or max_length is not None:
                raise PipelineError(
                    "max_seconds= counts the sound as it is decoded, so leave out max_tokens=, "
                    "lengths= and max_length=. It reads a column called duration by itself."
                )
            cells = samples_in("max_seconds", max_seconds, timed_column(pipeline.source)[1])
        speech = speech_in(pipeline.source)
        timed = max_seconds is not None or (speech is not None and lengths is None)
        if (
            isinstance(jitter, bool)
            or not isinstance(jitter, Real)
            or not 0 <= float(jitter) <= 1000
        ):
            raise PipelineError(f"jitter must be from 0 to 1,000 batches, found {show(jitter)}.")
        usual = WINDOW if pipeline.order.shuffled else _SORTED_ROWS
        window = checks.whole("window", usual if window is None else window, most=2**28)

        given_overflow, overflow = overflow, _overflow_or_default(pipeline, overflow, max_length)
        padding = _padding_rule(
            pad_to, _side_or_default(pipeline, side, collate), max_length, overflow
        )
        _check_labels(pipeline.source, labels)
        _check_dummy(pipeline, dummy_image, collate, labels)
        pad_id = _checked_pad_id(pipeline, pad_id, collate)
        probe = _make_probe(pipeline, ragged, collate, labels, size)
        chats = _pads_chats(pipeline, collate, labels, dummy_image)
        _check_speech(pipeline.source, padding)
        if chats and lengths is not None:
            raise PipelineError("Chats are sorted by their tokens, so leave out lengths=.")
        if cells is not None and lengths is None and not chats and not timed:
            _check_tokens_cost_most(pipeline.source, probe)
        named = lengths if isinstance(lengths, str) else None
        if timed:
            pipeline = _with_durations(pipeline, cells, probe)
            column = pipeline.cost_column
        else:
            column = named or length_column(pipeline.source, needed=lengths is None)
            pipeline = _with_costs(pipeline, column, None if named else lengths, probe)
        if named and not has_lists(pipeline.source, named):
            column = length_column(pipeline.source, needed=False)  # The column holds the lengths.
        padding = replace(padding, column=column)
        if chats:
            pipeline = endings.pad_chats(
                pipeline, padding, given_overflow, dummy_image, pad_id, probe
            )
        else:
            pipeline = _apply_limit(pipeline, padding, overflow)
        bucketer = Bucketer(
            window=window + -window % (size or 1),
            limit=pipeline.batcher.limit,
            size=size,
            max_tokens=cells,
            jitter=float(jitter),
            multiple=speech.width if timed and speech and speech.width else padding.multiple,
            widest=padding.limit,
            drop_last=bool(drop_last),
        )
        if max_seconds is not None:
            _check_seconds(pipeline, bucketer, max_seconds)
        for start, run in _all_lengths(pipeline) if cells is not None else ():
            check_fit(pipeline.source, run, bucketer, start)
        if not chats:
            pipeline = _batch_rows(pipeline, collate, labels or False, padding, pad_id, probe)
        return type(self)(
            replace(_probe_stream(pipeline), batcher=bucketer, size=1, drop_last=bool(drop_last))
        )

    def _unbatched(self) -> Pipeline:
        if self._pipeline.size is not None:
            raise PipelineError("The data is batched already. Keep one .batch(size).")
        return self._pipeline


def _overflow_or_default(
    pipeline: Pipeline, overflow: Overflow | None, max_length: int | None
) -> Overflow:
    chats = pipeline.source.info.about.chat is not None and max_length is not None
    if chats and overflow == "truncate" and is_prompts(pipeline.source):
        raise PipelineError(
            "A prompt is never truncated, as the model would answer another question. Pass "
            'overflow="drop" or "error".'
        )
    return ("drop" if chats else "truncate") if overflow is None else overflow


def _side_or_default(pipeline: Pipeline, side: Side | None, collate: Collate | None) -> Side:
    if side is not None:
        return side
    return "left" if collate is None and is_prompts(pipeline.source) else "right"


def _check_padded(option: str, pipeline: Pipeline, collate: Any) -> None:
    if collate is not None or pipeline.packed or pipeline.windows is not None:
        raise PipelineError(
            f"{option} is for rows that are padded here, and not for packs, windows or collate=. "
            "Leave it out."
        )


def _checked_pad_id(pipeline: Pipeline, pad_id: int | None, collate: Any) -> int | None:
    if pad_id is None:
        return None
    _check_padded("pad_id=", pipeline, collate)
    if TOKENS not in (names := pipeline.source.schema.names) and names:  # Tuples have no names.
        raise no_tokens(pipeline.source)
    return checks.whole("pad_id", pad_id, least=0, most=2**32 - 1)


def _make_probe(
    pipeline: Pipeline, ragged: Names, collate: Any, labels: Any, size: int | None
) -> ShapeProbe:
    """Check ``ragged``, and return the probe that will find out which columns get a mask."""
    names = (
        tuple(ragged) if isinstance(ragged, Iterable) and not isinstance(ragged, str) else (ragged,)
    )
    for name in names:
        is_part = type(name) is int and name >= 0 and not pipeline.source.schema.names
        if not isinstance(name, str) and not is_part:
            raise PipelineError(
                f"ragged must name columns, or number the parts of tuples, found {show(ragged)}."
            )
    axes = ragged if isinstance(ragged, Mapping) else {}
    for axis in axes.values():
        checks.one_of("An axis in ragged", axis, (0, -1))
    if names:
        _check_padded("ragged=", pipeline, collate)
    source, streamed = pipeline.source, pipeline.source.info.streamed
    in_parts = streamed or (source.blocks.opener is None and source.blocks.bounds is not None)
    if collate is None and source.info.about.tokenized:
        names = (*names, *with_own_lengths(source))
    needed = bool(names) or in_parts or source.info.user_code
    last = tuple(name for name, axis in axes.items() if axis)
    return ShapeProbe(names, labels if isinstance(labels, str) else None, needed, size == 1, last)


def _probe_stream(pipeline: Pipeline) -> Pipeline:
    """Sample a stream now, as whoever makes one of its batches has no rows but that batch's."""
    flow, probe = flow_in(pipeline), pipeline.collator.probe
    if flow is not None and probe is not None and not probe.found:
        if has_read_first_rows(pipeline) or not flow.has_user_shards:
            probe.shapes(pipeline.source)
        else:
            probe.found.append(
                ColumnShapes(probe.declared, sampled=False, time_last=set(probe.last))
            )
        if isinstance(pipeline.collator, ChatCollator) and probe.found[0].sampled:
            # Padded chats of a mixture keep only the columns that all its sources have.
            kept = (*pipeline.source.schema.names, *SAMPLE_COLUMNS, *DISPENSABLE_COLUMNS)
            if lost := [name for name in probe.found[0].aligned_with(TOKENS) if name not in kept]:
                raise dropped_column(lost[0])
    return pipeline


def _check_tokens_cost_most(source: Source, probe: ShapeProbe) -> None:
    """Refuse to budget by the token ids alone, where a far longer sequence lies beside them."""
    names = source.schema.names
    if TOKENS not in names:
        return
    longer = sound_columns(source)
    if not longer and len(names) > 1:
        shapes = probe.shapes(source)
        totals = {path: sum(lengths.values()) for path, lengths in shapes.lengths.items()}
        most = _FAR_LONGER * totals.get((TOKENS,), 2**62)
        longer = [n for n in names if (n,) in shapes.ragged and totals[n,] > most]
    if longer:
        raise PipelineError(
            f"max_tokens= counts one column, and the rows have both token ids and {show(longer[0])}, "
            f'which is far longer. Pass lengths={show(longer[0])} to count that, or lengths="{TOKENS}".'
        )


def _check_labels(source: Source, labels: object) -> None:
    """Refuse a ``labels=`` that means something else here than its user thinks."""
    meanings = (
        "Here labels=True has a language model learn the tokens, and the name of a column, as in "
        'labels="topic", makes that column the labels.'
    )
    if labels is not None and not isinstance(labels, bool | str):
        raise PipelineError(
            f"labels must be True or one column's name, found {show(labels)}. {meanings} A mask "
            "reaches the batch without it. Put values of your own beside the rows with .add_column()."
        )
    known = not source.info.user_code and not source.info.streamed
    if labels is True and known and TOKENS not in source.schema:
        raise DataError(f"{no_tokens(source)} {meanings}")


def _check_dummy(pipeline: Pipeline, dummy_image: bool, collate: Any, labels: Any) -> None:
    endings.vision_of(pipeline, dummy_image)
    if dummy_image and (collate is not None or isinstance(labels, str)):
        other = "labels=" if collate is None else "collate="
        raise PipelineError(
            f"dummy_image= adds to the batch that is made for the chats' model, and {other} makes "
            "another. Leave one of them out."
        )


def _pads_chats(pipeline: Pipeline, collate: Any, labels: Any, dummy_image: bool) -> bool:
    """Return whether the rows are chats that are padded for their own model."""
    chats = pipeline.source.info.about.chat is not None or dummy_image
    if labels is True and is_prompts(pipeline.source):
        raise PipelineError(
            "A prompt has no answer to learn. Leave out labels=True, or else generation=True."
        )
    return chats and collate is None and not isinstance(labels, str)


def _whole_scans(pipeline: Pipeline, size: int) -> Pipeline:
    """Return the pipeline that gives all the rows of a scan to one rank."""
    if (
        pipeline.source.blocks.opener is None
        or pipeline.batcher != Batcher()
        or pipeline.copies > 1
    ):
        raise PipelineError(
            "whole_scans= is for the rows of .slices() and .patches(). Leave it out."
        )
    if pipeline.order.shuffled or pipeline.drop_last:
        raise PipelineError(
            "whole_scans= gives every row in order, for evaluation. Leave out .shuffle() and "
            "drop_last=; shuffled slices keep the ranks' scans apart without it."
        )
    source = in_blocks(pipeline.source)
    assert source.blocks.bounds is not None
    return replace(
        pipeline, source=source, batcher=WholeBlocks(bounds=source.blocks.bounds, size=size), size=1
    )


def _padding_rule(
    pad_to: PadTo, side: Side, max_length: int | None, overflow: Overflow
) -> PaddingRule:
    checks.one_of("side", side, ("right", "left"))
    checks.one_of("overflow", overflow, ("truncate", "drop", "error"))
    limit = None if max_length is None else checks.whole("max_length", max_length, most=LONGEST)
    if limit is None and (pad_to == "max_length" or overflow != "truncate"):
        option = 'pad_to="max_length"' if pad_to == "max_length" else "overflow="
        raise PipelineError(f"{option} needs max_length= too.")
    multiple = limit if pad_to == "max_length" else 1 if pad_to is None else pad_to
    multiple = checks.whole('pad_to, if not "max_length",', multiple, most=LONGEST)
    return PaddingRule(None, multiple, limit, overflow == "truncate", side == "left")


def _batch_packs_or_windows(
    pipeline: Pipeline,
    size: int,
    collate: Collate | None,
    labels: bool | str,
    padding: PaddingRule,
    dummy_image: bool,
) -> Pipeline:
    """Return the pipeline with the collator for several packs or windows."""
    if padding != PaddingRule():
        raise PipelineError(
            "Packs and windows have one length already, so leave out pad_to=, side= and max_length=."
        )
    packs = pipeline.collator
    if collate is not None:
        return replace(pipeline, collator=_custom_collator(pipeline, collate, labels))
    if (shape := pipeline.windows) is not None and shape.isolate:
        packs = IsolatedWindowCollator(
            length=shape.length, flat=shape.flat, packed_columns=(TOKENS,), pad_id=pipeline.pad_id
        )
    if isinstance(packs, PackCollator):
        if isinstance(labels, str):
            raise PipelineError("A pack's labels are its tokens, so leave out labels=.")
        checks.whole("size times the pack length", size * packs.length, most=LONGEST)
        dummy_image = packs.limits is not None and (packs.dummy_image or bool(dummy_image))
        return replace(pipeline, collator=replace(packs, batched=True, dummy_image=dummy_image))
    if pipeline.source.info.about.never_masked:
        return _batch_rows(pipeline, None, labels, padding, None, ShapeProbe())
    if labels:
        raise PipelineError("Ask for labels in .windows(length, labels=True) instead.")
    assert pipeline.windows is not None
    return replace(
        pipeline, collator=WindowCollator(pipeline.windows, not has_lengths(pipeline.source))
    )


def _custom_collator(pipeline: Pipeline, collate: Collate, labels: bool | str) -> CustomCollator:
    if not callable(collate):
        raise PipelineError(f"collate must be a function, found {show(collate)}.")
    if pipeline.isolated or labels:
        made = "Isolated windows are collated as packs" if pipeline.isolated else "labels= is given"
        made = "Packs are collated by .pack()" if pipeline.packed else made
        raise PipelineError(f"{made}, so leave out collate=. Change the batch in your loop.")
    return CustomCollator(function=collate)


def _batch_rows(
    pipeline: Pipeline,
    collate: Collate | None,
    labels: bool | str,
    padding: PaddingRule,
    pad_id: int | None,
    probe: ShapeProbe,
) -> Pipeline:
    """Return the pipeline with the collator for rows, and with ids for labels that are text."""
    source = pipeline.source
    check_token_columns(source, padding, labels)
    if collate is not None:
        if padding.multiple > 1 or padding.left or (padding.limit and padding.truncate):
            raise PipelineError(
                "collate= makes the batch itself, so it must pad and cut too. Leave out pad_to= and "
                'side=, and give max_length= only with overflow="drop" or "error".'
            )
        custom = _custom_collator(pipeline, collate, labels)
        return replace(
            pipeline, collator=replace(custom, column=padding.column, limit=padding.limit)
        )
    if isinstance(labels, str):
        checks.has_column(labels, source.schema.names)
        source.info.about.check_as_written(labels, shown=False)
        if has_text(source, labels):
            whole = pipeline.whole
            known = whole is not None and labels in whole.schema and has_text(whole, labels)
            remedy = "Fit ph.Classes on the training split, and .apply() it to each."
            source = with_ids(
                source,
                whole if whole and known else source,
                labels,
                remedy,
                pipeline.split is not None,
            )
    elif labels:
        if TOKENS not in source.schema:
            raise no_tokens(source)
        if LABELS in source.schema:
            raise PipelineError('There is a column "labels" already, so leave out labels=True.')
        check_loss_mask(source)
    labels = labels if isinstance(labels, str) else bool(labels)
    if (speech := speech_in(source)) is not None:
        if labels and labels != LABELS and LABELS in source.schema:
            raise PipelineError('There is a column "labels" already, so leave out labels=.')
        own = SpeechCollator(speech=speech, multiple=padding.multiple, labels=labels)
        return replace(pipeline, source=source, collator=own)
    planned = TOKENS in pipeline.source.info.promised
    collator = RowCollator(
        labels=labels,
        padding=padding,
        images=source.info.about.images,
        planned=planned,
        pad_id=pad_id,
        probe=probe,
        tokenized=token_columns(source),
    )
    if isinstance(labels, str) and TOKENS in source.schema:
        check_none_dropped(source, collator.classifier_columns(source.schema.names))
    return replace(pipeline, source=source, collator=with_boxes(source, collator))


def _check_speech(source: Source, padding: PaddingRule) -> None:
    """Refuse to pad the inputs of a speech model otherwise than it takes them, or to cut them."""
    speech = speech_in(source)
    if speech is not None and padding.limit is not None:
        raise PipelineError(
            "max_length= would cut the sound and not its transcript, so leave it out. Leave long "
            "clips out with a .filter() before .audio()."
        )
    if speech is not None and (padding.left or (speech.width and padding.multiple > 1)):
        option = "side=" if padding.left else "pad_to="
        raise PipelineError(f"The model's processor says how sound is padded. Leave out {option}.")


def _with_durations(pipeline: Pipeline, budget: int | None, probe: ShapeProbe) -> Pipeline:
    """Return the pipeline that is planned by its samples of sound."""
    source, (column, rate) = pipeline.source, timed_column(pipeline.source)
    if source.info.streamed:
        return _with_costs(pipeline, column, None, probe)
    costs = sound_lengths(source, column, lambda _, most: most > (budget or 2**62))
    source = with_checked_durations(source, column, costs, rate)
    return replace(pipeline, source=source, cost_column=column, costs=costs)


def _check_seconds(pipeline: Pipeline, bucketer: Bucketer, seconds: float) -> None:
    """Refuse a clip that is over ``max_seconds`` by itself."""
    assert pipeline.costs is not None
    assert bucketer.max_tokens is not None
    widths, rate = bucketer.widths(pipeline.costs), timed_column(pipeline.source)[1]
    for row in np.flatnonzero(widths > bucketer.max_tokens)[:1].tolist():
        raise DataError(
            f"{pipeline.source.provenance.place(row)}: once padded it lasts {widths[row] / rate:.6g} "
            f"seconds, which does not fit max_seconds={seconds}. Raise that, or leave such rows out."
        )


def _with_costs(
    pipeline: Pipeline, column: str | None, given: Any = None, probe: ShapeProbe | None = None
) -> Pipeline:
    """Return the pipeline with the lengths that it is planned by: a column's, or the given ones."""
    source, pipeline = pipeline.source, replace(pipeline, cost_column=column)
    if column == TOKENS and (given is None or source.info.user_code):
        source = row_passes.with_lengths(source, given)
        sequences_of(source).lengths(np.empty(0, np.int64))
        return replace(pipeline, source=source)
    if given is not None:
        return replace(pipeline, costs=row_passes.copy_lengths(source, given))
    assert column is not None
    checks.has_column(column, source.schema.names)
    lengths = column_passes.lengths_of(source, column, probe.is_time_last if probe else None)
    return replace(pipeline, costs=row_passes.copy_lengths(source, lengths))


def _all_lengths(pipeline: Pipeline) -> Iterable[tuple[int, Ints]]:
    return all_lengths(pipeline.source) if pipeline.costs is None else [(0, pipeline.costs)]


def _apply_limit(pipeline: Pipeline, padding: PaddingRule, overflow: Overflow) -> Pipeline:
    """Return the pipeline that drops the rows over the limit, or refuse the first of them."""
    if overflow == "drop":
        return replace(pipeline, batcher=Batcher(limit=padding.limit))
    limit = padding.limit if overflow == "error" else None
    if limit and (found := first_too_long(_all_lengths(pipeline), limit)):
        row, length = found
        place = pipeline.source.provenance.place(row)
        raise too_long(place, padding.column or "lengths", limit, length)
    return pipeline
