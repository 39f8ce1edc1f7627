"""Stages: the work that decides a stream's rows or their lengths, and so comes before planning."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError, is_rows_fault
from packhorse.messages import described
from packhorse.plan.keys import derive
from packhorse.plan.order import Shuffle
from packhorse.sources.base import Call, Source
from packhorse.sources.code_names import code_outline
from packhorse.sources.columns import UntypedNumbers, count_of, plain_values
from packhorse.sources.mapped import Mapped, kept_rows
from packhorse.sources.operators import rebased
from packhorse.sources.randomness import detect_draws, seeded
from packhorse.sources.visit import Trace, Visit
from packhorse.store import revisions
from packhorse.store.manifest import Count
from packhorse.store.metadata import DatasetMetadata
from packhorse.streams.base import (
    Flow,
    FlowContext,
    FlowOperator,
    FlowPosition,
    Piece,
    Pieces,
    parse_position,
)
from packhorse.streams.drift import check_kinds
from packhorse.streams.operators import GatherFlow
from packhorse.streams.rows import Chunk, StreamRows, join_rows
from packhorse.streams.used import UsedRows
from packhorse.text.tokenization import Tokenization
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest

_FEW_ROWS = 64


class Stage(ABC):
    """A step that turns a stream's rows into others. It has no state, so any worker can run it."""

    name: str
    calls: tuple[Call, ...] = ()
    user_code: bool = False
    random: bool = False
    needs_main_process: bool = False
    """Whether it can't be sent to a worker process, as a tokenizer of ours can't."""

    keeps_rows: bool = False
    """Whether it is sure to give each row that it gets, at the same length."""

    @abstractmethod
    def __call__(self, rows: StreamRows, visit: Visit) -> StreamRows:
        """Return the rows that take the place of the given ones."""

    def about(self, about: DatasetMetadata) -> DatasetMetadata:
        """Return the metadata of the rows that it makes, given that of the rows that it gets."""
        return about


class Evaluate(Stage):
    """The stage that runs the lazy operators of ``template``, and those of the datasets beneath it."""

    name = "map"

    def __init__(self, template: Source) -> None:
        self.template, self.random = template, bool(template.info.random)
        self.calls, self.user_code = template.info.calls, template.info.user_code
        self.keeps_rows = not self.user_code

    def __call__(self, rows: StreamRows, visit: Visit) -> StreamRows:
        source, every, origins = (
            rebased(self.template, rows),
            np.arange(len(rows)),
            rows.row_origins,
        )
        fetched = source.fetch(every, replace(visit, resizable=True))
        if (size := count_of(fetched)) != len(rows):  # The origins can then only be near.
            origins = origins.take(np.arange(size) * len(rows) // max(1, size))
            origins = replace(
                origins, tickets=None if origins.tickets is None else np.full(size, -1)
            )
        return Chunk(fetched, origins, source.info.about)

    def about(self, about: DatasetMetadata) -> DatasetMetadata:
        return self.template.info.about


class Filter(Stage):
    """The stage that keeps the rows for which a function is true."""

    name, user_code = "filter", True

    def __init__(self, call: Call) -> None:
        self.calls = (call,)

    def __call__(self, rows: StreamRows, visit: Visit) -> StreamRows:
        every = np.arange(len(rows))
        given = rows.fetch(every, visit)
        return rows.subset(kept_rows(Mapped(rows, self.calls[0]), given, every, visit))


class Tokenize(Stage):
    """The stage that replaces columns of text with token ids."""

    def __init__(self, work: Tokenization, user_code: bool) -> None:
        self._work, self.user_code = work, user_code
        self.needs_main_process = not user_code
        self.name = f"tokenize({', '.join([work.framing.cache_key, *work.key])})"

    def __call__(self, rows: StreamRows, visit: Visit) -> StreamRows:
        work, every, about = self._work, np.arange(len(rows)), rows.info.about
        columns = rows.read(every, None, visit)
        work.check_columns(list(columns))
        check_kinds(rows, every, work.options.inputs)
        given = {name: plain_values(columns.pop(name)) for name in work.options.inputs}
        made, counts = work(
            given.__getitem__, rows.place, lambda _, texts: work.framing.check(texts, about.source)
        )
        ids = {name: UntypedNumbers(column) for name, column in made.items()}
        chunk = Chunk({**ids, **columns}, rows.row_origins, self.about(about))
        chunk.left_out = Counter(
            truncated_rows=counts["truncated_rows"] + counts["truncated_targets"],
            dropped_tokens=counts["dropped_tokens"] + counts["dropped_target_tokens"],
        )
        return chunk

    def about(self, about: DatasetMetadata) -> DatasetMetadata:
        return self._work.about(about)


@dataclass(frozen=True)
class StageWork:
    """The function that workers call to run some stages on rows, given an epoch and the rows' draws."""

    stages: tuple[Stage, ...]
    datasets: dict[int, Source]
    seed: int
    skip: bool
    about: DatasetMetadata
    is_replay: bool = False
    """Whether the rows are made as in an earlier epoch, so that no map may be random."""

    @property
    def user_code(self) -> bool:
        """Whether it runs code of the user's."""
        return any(stage.user_code for stage in self.stages)

    def __call__(
        self, item: tuple[StreamRows, int, Ints], trace: Trace
    ) -> tuple[StreamRows, tuple[str, ...]]:
        rows, epoch, draws = item
        rows.bind(self.datasets)
        try:
            return self._run_seeded(rows, epoch, draws, trace), ()
        except Exception as error:
            if not self.skip or isinstance(error, PipelineError) or not is_rows_fault(error):
                raise
        made: list[StreamRows] = [Chunk.empty(self.about)]
        skipped = []
        for row in range(len(rows)):
            try:
                made.append(
                    self._run_seeded(rows.subset(np.array([row])), epoch, draws[[row]], trace)
                )
            except Exception as error:
                if not is_rows_fault(error):
                    raise
                skipped.append(f"{rows.place(row)}: {described(error)}")
        whole = join_rows(made)
        whole.left_out = sum((each.left_out for each in made if each.left_out), Counter())
        return whole, tuple(skipped)

    def _run_seeded(self, rows: StreamRows, epoch: int, draws: Ints, trace: Trace) -> StreamRows:
        """Run the stages with the global generators seeded, if the user's code may use them."""
        work = partial(self._run_stages, rows, epoch, draws, trace)
        if not self.user_code or not trace.owns_generators or not len(rows):
            return work()
        return seeded(derive(self.seed, "globals", epoch, int(draws[0])), work)

    def _run_stages(self, rows: StreamRows, epoch: int, draws: Ints, trace: Trace) -> StreamRows:
        left_out = Counter[str]()
        for number, stage in enumerate(self.stages):
            if not len(rows):
                rows = Chunk.empty(self.about)
                break
            if len(rows) != len(draws):
                draws = (draws[0] << 20) + np.arange(len(rows))
            work = partial(
                stage, rows, Visit(derive(self.seed, "stage", number), epoch, draws, trace)
            )
            replayed = self.is_replay and isinstance(stage, Evaluate)
            rows = self._run_unless_random(stage, work, trace) if replayed else work()
            left_out, rows.left_out = left_out + (rows.left_out or Counter()), None
        rows.left_out = left_out
        return rows

    def _run_unless_random(
        self, stage: Stage, work: Callable[[], StreamRows], trace: Trace
    ) -> StreamRows:
        """Run a stage in a replay, and refuse it if it is random."""
        rows, drew = detect_draws(work) if trace.owns_generators else (work(), False)
        if drew or stage.random or any(source.info.random for source in self.datasets.values()):
            raise PipelineError(
                f"{self.about.source}: a random map runs before .take() or .skip() has chosen its "
                "rows, so this pass would repeat the draws of the first. Put the map after them; or "
                "to keep one draw, put .cache() after them."
            )
        return rows


@dataclass(frozen=True, eq=False)
class StagedFlow(FlowOperator):
    """A flow whose pieces go through some stages. A position also counts the rows that went in."""

    stages: tuple[Stage, ...]
    seed: int = 0

    def _facts(self) -> dict[str, Any]:
        about = self.inner.about
        for stage in self.stages:
            about = stage.about(about)
        code = self.inner.user_code or any(stage.user_code for stage in self.stages)
        return {"about": about, "user_code": code, "sized": False}

    def describe(self) -> dict[str, Any]:
        return self._with_step(" ".join(stage.name for stage in self.stages))

    @property
    def lazy(self) -> bool:
        return False

    @property
    def code_outlines(self) -> list[str]:
        calls = [call for stage in self.stages for call in stage.calls]
        return [*self.inner.code_outlines, *(code_outline(call.function) for call in calls)]

    def with_shuffle(self, shuffle: Shuffle) -> Flow:
        return replace(self, inner=self.inner.with_shuffle(shuffle), seed=shuffle.seed)

    def position_without(
        self, context: FlowContext, position: FlowPosition, used: UsedRows
    ) -> FlowPosition:
        seen, position = parse_position(position, tuple[Count, Any], (0, None))
        position = GatherFlow(self.inner, 1).position_without(context, position, used)
        return position and [seen, position]

    def carried(self, position: FlowPosition, grown: bool) -> FlowPosition:
        return position and [position[0], GatherFlow(self.inner, 1).carried(position[1], grown)]

    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        no_rows_yet = position is None
        seen, position = parse_position(position, tuple[Count, Any], (0, None))
        # The seed of a later Staged differs by what lies beneath it.
        seed = derive(self.seed, "stages", len(self.inner.code_outlines))
        work = StageWork(
            self.stages, self.datasets_by_id, seed, context.skip, self.about, context.is_replay
        )
        calls = [call for stage in self.stages for call in stage.calls]
        slow = work.user_code and not any(call.batched for call in calls)
        size = _FEW_ROWS if slow else context.piece_rows
        waiting: list[Piece] = []

        def items(pieces: Pieces, seen: int) -> Iterator[tuple[StreamRows, int, Ints]]:
            for piece in pieces:
                draws = np.arange(seen, seen + len(piece.rows)) * context.lanes + context.lane
                seen += len(draws)
                waiting.append(replace(piece, after=[seen, piece.after]))
                yield piece.rows, context.epoch, draws

        gathered = GatherFlow(self.inner, size // 2, 4 << 20)
        with (
            closing(gathered.pieces(replace(context, piece_rows=size), position)) as pieces,
            closing(context.run(work, items(pieces, seen))) as results,
        ):
            for rows, skipped in results:
                piece = waiting.pop(0)
                left_out = piece.left_out + Counter(skipped_rows=len(skipped))
                left_out, rows.left_out = left_out + (rows.left_out or Counter()), None
                relabelled = left_out.pop(revisions.VALUES_CHANGED, 0) and context.by_labels
                if left_out.pop(revisions.ROWS_CHANGED, 0) or relabelled:
                    # An earlier release made other rows of these, so its state has no place in them.
                    piece = replace(piece, check=digest(piece.check, revisions.ROWS_CHANGED)[:8])
                if left_out.pop(revisions.RECORDS_RECOVERED, 0):
                    piece = replace(
                        piece, check=digest(piece.check, revisions.RECORDS_RECOVERED)[:8]
                    )
                no_rows_yet = no_rows_yet and not len(rows)
                if no_rows_yet and piece.last and left_out["empty_rows"] and context.lanes == 1:
                    raise DataError(
                        f"{self.about.source}: none of its chats has anything to learn."
                    )
                yield replace(piece, rows=rows, left_out=left_out, skipped=piece.skipped + skipped)


def add_stage(flow: Flow, stage: Stage) -> Flow:
    """Return a flow with one more stage. One that needs the main process stays apart from user code."""

    def wrap(inner: Flow) -> Flow:
        if isinstance(inner, StagedFlow):
            stages = (*inner.stages, stage)
            pinned = any(each.needs_main_process for each in stages)
            if not pinned or not any(each.user_code for each in stages):
                return replace(inner, stages=stages)
        return StagedFlow(inner, (stage,))

    return flow.wrap_passes(wrap)
