"""Planning one lane of a stream, whose windows are batched and dealt as a Dataset's are."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from packhorse.errors import DataError, StateError
from packhorse.loader.streams.lane_tally import LaneTally, SourceCounter
from packhorse.loader.tasks import Dealer, RankPlace
from packhorse.messages import count
from packhorse.passes import column_passes
from packhorse.pipeline import Pipeline
from packhorse.plan import deal
from packhorse.plan.batchers import Batcher, KeptRows, Packer
from packhorse.plan.buckets import Bucketer
from packhorse.plan.deal import Cursor, Stretch
from packhorse.plan.groups import UniqueBatcher
from packhorse.plan.keys import derive
from packhorse.plan.overflow import LeftOut, count_lost, kept_lengths
from packhorse.plan.plan import PackPlan, Plan
from packhorse.plan.rest import divide_plan, remaining_spans
from packhorse.sources.base import Source
from packhorse.sources.documents import check_documents, check_fit, check_parts
from packhorse.sources.operators import rebased
from packhorse.sources.sequences import sequences_of
from packhorse.streams.base import Flow, FlowContext, FlowPosition, Piece, position_error
from packhorse.streams.drift import find_late_columns
from packhorse.streams.mixture import PHASE_BITS
from packhorse.streams.rows import StreamRows, join_rows
from packhorse.streams.sizes import kept_tokens_of
from packhorse.streams.tallies import added
from packhorse.util.arrays import Ints
from packhorse.util.background import Ahead

_log = logging.getLogger("packhorse")
_WINDOW_BITS = 24
MOST_WINDOWS = 1 << (62 - _WINDOW_BITS)
UNCUT = (MOST_WINDOWS, 2**62)
"""The ``uncut`` of a state before version 3, until it is known how far that had planned."""
OPENING = "opening"
"""The position before the window with which a lane goes on after a change."""


@dataclass(frozen=True)
class LaneCursor(Cursor):
    """A cursor in a lane. ``position`` is that of its flow before the cursor's window.

    ``reached`` is the last window that a batch was taken from, and ``check`` and ``serial`` are that
    window's. ``eras`` are as a ``FlowContext`` has them.
    """

    position: Any = None
    reached: int = -1
    check: str = ""
    serial: int = 0
    eras: list[Any] = field(default_factory=list)
    uncut: tuple[int, int] = (-1, 0)
    """The last window, and its serial, that was planned with no regard to a schedule."""
    phase: int = 0
    first: int = 0
    """On one of several lanes, the step at which its ``phase`` of the schedule began."""
    tally: LaneTally | None = None
    """In a mixture, what the windows before the cursor's have of each source."""


@dataclass(frozen=True)
class _WindowInfo:
    """What a cursor needs to find a window again, and to see that its rows are the same."""

    before: FlowPosition
    since: int
    """The serial of the window before, where that is known."""
    check: str
    serial: int
    tally: LaneTally | None


@dataclass(frozen=True, kw_only=True)
class LaneStretch(Stretch):
    """A stretch of a lane's batches, with the rows that its plan numbers."""

    window_rows: StreamRows
    source: Source
    windows: dict[int, _WindowInfo]
    start: LaneCursor
    tally: LaneTally | None
    """In a mixture, what the lane has of each source up to the end of ``plan``."""

    def cursor(self, batches: int) -> Cursor:
        cursor = super().cursor(batches)
        if cursor.epoch != self.epoch:
            return cursor
        units = cursor.unit + cursor.units - self.unit - (not cursor.begun)
        number = max([cursor.window, *(n for n, begins in self.marks if begins <= units)])
        first, reached = self.windows[cursor.window], self.windows[number]
        eras = [era for era in self.start.eras if era[0] > first.since]
        return LaneCursor(
            **vars(cursor),
            position=first.before,
            reached=number,
            check=reached.check,
            serial=reached.serial,
            eras=eras,
            uncut=self.start.uncut,
            tally=first.tally,
        )


class Handover(NamedTuple):
    """The ``rows`` of the windows that a cursor is in, and how far they have been handed over."""

    rows: StreamRows
    planned: Ints
    gone: Ints
    """The rows that have been handed over in full."""
    partial_spans: Ints
    """The row, start and stop of each span that is left of those that have been handed over in part."""
    latest: Piece
    window: int
    """The number of the last of the windows, whose piece is ``latest``."""
    context: FlowContext
    tally: LaneTally | None


class StreamLane(Dealer):
    """One lane of a stream, which plans a window at a time and deals the batches.

    ``context`` says which lane it is. ``budget`` is the most skips that an epoch may have. After a
    change, ``opening`` gives the rows that were planned before it and not handed over.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        flow: Flow,
        context: FlowContext,
        place: RankPlace,
        budget: int,
        opening: Callable[[], Piece | None] = lambda: None,
    ) -> None:
        super().__init__(pipeline, place)
        self.flow, self._context, self._budget, self.opening = flow, context, budget, opening
        self._counter = SourceCounter.of(pipeline, flow)
        self.latest_left_out: dict[object, LeftOut] = {}
        """What the latest stretch that had no batch has left out."""
        # The user's code shares the global generators with the trainer, so it can't run beside it.
        self._ahead = context.threads and not flow.user_code and not flow.sized

    def progress_at(self, mark: LaneCursor) -> "Handover":
        """Plan a cursor's windows again, to see which of their rows have been handed over."""
        planned = 0
        with self._open_epoch(mark) as epoch:
            # Not by the first stretch, which depends on the number of ranks.
            for number, plan, _, _ in epoch.plans(mark.window, 0):
                planned += len(plan)
                if number >= mark.reached and planned >= mark.offset + mark.units:
                    break
        return epoch.handover(mark)

    def context_of(self, epoch: int) -> FlowContext:
        """Return the settings under which the lane's flow is read in an epoch."""
        return replace(self._context, epoch=epoch, kept_tokens=kept_tokens_of(self.pipeline))

    @contextmanager
    def _open_epoch(self, mark: LaneCursor) -> Iterator["_LaneEpoch"]:
        """Open the lane's flow at a cursor's window, and give the planner of its windows."""
        context = replace(self.context_of(mark.epoch), eras=mark.eras, loose_until=mark.uncut[1])
        pieces: Any = self.flow.pieces(context, mark.position)
        if mark.position == OPENING and (opening := self.opening()) is not None:
            pieces = self._pieces_after(opening, context)
        epoch = _LaneEpoch(self.pipeline, context, mark, self._budget, self._counter)
        with closing(Ahead(pieces, 1) if self._ahead else pieces) as epoch.pieces:
            yield epoch

    def _pieces_after(self, opening: Piece, context: FlowContext) -> Iterator[Piece]:
        yield opening
        if not opening.last:
            yield from self.flow.pieces(context, opening.after)

    def stretches(self, cursor: Cursor) -> Iterator[Stretch]:
        mark = cursor if isinstance(cursor, LaneCursor) else LaneCursor(cursor.epoch)
        with self._open_epoch(mark) as epoch:
            for stretch in deal.stretches(epoch, cursor, self._dealing):
                window_rows, first = epoch.rows_for(stretch)
                fields: dict[str, Any] = vars(stretch) | {
                    "plan": replace(stretch.plan, rows=stretch.plan.rows - first),
                    "source": rebased(self.pipeline.source, window_rows),
                    "windows": dict(epoch.windows),
                    "tally": epoch.tally,
                }
                stretch = LaneStretch(**fields, window_rows=window_rows, start=mark)
                if not len(stretch):
                    self.latest_left_out = self.left_out(stretch)
                yield stretch

    def _source(self, stretch: Stretch) -> Source:
        assert isinstance(stretch, LaneStretch)
        return stretch.source

    def _window(self, stretch: Stretch) -> tuple[StreamRows, tuple[str, ...]]:
        assert isinstance(stretch, LaneStretch)
        return stretch.window_rows, find_late_columns(self.pipeline.source, stretch.window_rows)


class _LaneEpoch:
    """One epoch of a lane, which plans the windows as they come and numbers rows from the first."""

    pieces: Iterator[Piece]
    latest: Piece

    def __init__(
        self,
        pipeline: Pipeline,
        context: FlowContext,
        mark: LaneCursor,
        budget: int,
        counter: SourceCounter | None,
    ) -> None:
        self.number = context.epoch
        self.windows: dict[int, _WindowInfo] = {}
        self._rows: dict[int, tuple[StreamRows, int, Plan]] = {}
        self._begun = [np.empty(0, np.int64)]
        """The rows of which only some spans were planned, as they had been begun before a change."""
        self.pipeline, self.context, self._mark, self._budget = pipeline, context, mark, budget
        self._skipped, self._counter = 0, counter
        self.tally = None if counter is None else mark.tally or LaneTally(since=mark.position)
        """What all windows so far have of each source of a mixture."""

    def plans(
        self, first: int, unit: int
    ) -> Generator[tuple[int, Plan, LeftOut, bool], None, None]:
        """Yield each window's number, its plan, what it leaves out, and whether it is the last."""
        before, since, start, units, mark = self._mark.position, 0, 0, 0, self._mark
        for number, piece in enumerate(self.pieces, first):
            ends_early = piece.last and number < mark.reached
            if ends_early or (number == mark.reached and piece.check != mark.check):
                place = piece.rows.place(0) if len(piece.rows) else self.pipeline.source.info.label
                raise StateError(
                    f"{place}: the rows around it are not those that the state was saved among. A "
                    "stream must give the same rows each time that it is read; seed what is random "
                    "in it, or restore the data."
                )
            self._count_skipped(piece.skipped)
            # Its refusal comes before a planner's.
            find_late_columns(self.pipeline.source, piece.rows)
            keys, spans = None, piece.partial_spans
            if len(spans) and len(rows := piece.rows):
                keys = np.arange(len(rows)) if before == OPENING else rows.row_origins.tickets
            if keys is not None:
                self._begun.append(start + np.flatnonzero(np.isin(keys, spans[:, 0])))
            plan, left_out = self._plan(piece, number, keys)
            tally = self._count(piece, plan, mark.offset + mark.units - units)
            self.windows[number] = _WindowInfo(before, since, piece.check, piece.serial, tally)
            self._rows[number], self.latest = (piece.rows, start, plan), piece
            units += len(plan)
            if number >= mark.reached and units < mark.offset + mark.units:
                raise position_error(f"its windows have {units:,} units, and it lies beyond them")
            renumbered = replace(plan, rows=plan.rows + start)
            yield number, renumbered, left_out + piece.left_out, piece.last
            before, since, start = piece.after, piece.serial, start + len(piece.rows)

    def _count(self, piece: Piece, plan: Plan, gone: int) -> LaneTally | None:
        """Count a window, ``gone`` units of which came before a resume. Return the tally before it."""
        tally, count = self.tally, self._counter
        if tally is None or count is None:
            return None
        if gone > 0 and tally.since is not None and self._mark.tally is None:
            earlier = count(piece.rows, plan.cut(0, min(gone, len(plan))))
            tally = replace(tally, earlier=added(tally.earlier, earlier))
        self.tally = replace(
            tally.plus(count(piece.rows, plan)), sizes=tally.sizes | piece.source_sizes
        )
        return tally

    def _tally_at(self, mark: LaneCursor) -> LaneTally | None:
        """Return the tally at a cursor in the first of the windows so far."""
        tally, units, begun = self.tally, mark.offset + mark.units, mark.begun
        if tally is None or self._counter is None:
            return None
        for rows, _, plan in self._rows.values():
            if units < len(plan):
                edge = 0 if units < 0 else int(plan.spans_before(np.array([units]))[0]) + begun
                tally = tally.plus(self._counter(rows, plan, edge), -1)
            units -= len(plan)
        return tally

    def rows_for(self, stretch: Stretch) -> tuple[StreamRows, int]:
        """Return the rows that a stretch draws on and the first's number, and drop earlier windows."""
        window = stretch.marks[0][0]
        self.windows = {number: each for number, each in self.windows.items() if number >= window}
        self._rows = {number: self._rows[number] for number in self.windows}
        (rows, first, _), *later = self._rows.values()
        # To join is to copy, and mostly a few rows of the first window are left. One stays, for
        # the kinds of its columns. The last stretch keeps all: a filler is modelled on the first.
        if later and rows.in_memory and not stretch.last:
            gone = min(int(stretch.plan.rows.min()) - first, len(rows) - 1)
            if gone > len(rows) // 2:
                rows, first = rows.subset(np.arange(gone, len(rows))), first + gone
        return join_rows([rows, *(each for each, _, _ in later)]), first

    def handover(self, mark: LaneCursor) -> "Handover":
        """Return the rows of the windows so far, and which of them are gone at their first's cursor."""
        windows = self._rows.values()
        plans = [replace(plan, rows=plan.rows + start) for _, start, plan in windows]
        plan, begun = plans[0].join(plans), np.concatenate(self._begun)
        gone, spans = divide_plan(plan, mark.offset + mark.units, mark.begun, begun)
        rows = join_rows([rows for rows, _, _ in windows])
        facts = self.latest, max(self.windows), self.context, self._tally_at(mark)
        return Handover(rows, np.unique(plan.rows), gone, spans[:, :3], *facts)

    def _count_skipped(self, skipped: tuple[str, ...]) -> None:
        """Log the rows and shards that a window has skipped, and raise once they are too many."""
        for cause in skipped:
            self._skipped += 1
            if self._skipped > self._budget:
                raise DataError(
                    f"More than {count(self._budget, 'row')} or shards failed in epoch "
                    f"{self.number:,}, the latest {cause} Mend the cause, or raise max_skipped=."
                )
            _log.warning("Skipped in epoch %d: %s", self.number, cause)

    def _plan(self, piece: Piece, number: int, keys: Ints | None) -> tuple[Plan, LeftOut]:
        """Plan a window in parts, so that no unit moves across a change of weights.

        If it has partial spans, ``keys`` has what those call each row.
        """
        pipeline, context, rows = self.pipeline, self.context, piece.rows
        batcher, order = pipeline.batcher, pipeline.order
        lengths, fit, left_out = self._measure(rows, whole=piece.last and not number)
        if isinstance(batcher, UniqueBatcher):
            columns = batcher.columns if len(rows) else ()
            batcher = replace(batcher, keys=column_passes.column_keys(rows, columns))
        at, starts, lengths = remaining_spans(keys, lengths, piece.partial_spans)
        draws = ((number << _WINDOW_BITS) + at) * context.lanes + context.lane
        key = derive(order.seed, "window", self.number, context.lane, number)
        edges, plans = [0, len(at)], []
        reordered = type(batcher) is not Batcher and number > self._mark.uncut[0]
        if reordered and (phases := rows.row_origins.phases) is not None:
            # The phase falls back at a repeat, and the low bits vary from source to source.
            outer, nested = phases[at] >> PHASE_BITS, np.maximum.accumulate(phases[at])
            edges[1:1] = np.flatnonzero(np.diff(outer) | np.diff(nested)) + 1
        for part, (start, stop) in enumerate(pairwise(edges)):
            some = np.arange(start, stop)
            seed = (derive(key, "part", part) if part else key) if order.shuffled else None
            if fit is None:
                plan, lost = batcher.plan(Plan(some, draws[some]), lengths.__getitem__, seed)
            else:
                found = KeptRows(fit.kept[at[some]], lengths[some], fit.images[at[some]], Counter())
                plan, lost = batcher.plan_fitted(Plan(some, draws[some]), found, seed)
            plans.append(plan)
            left_out.update(lost)
        plan = plans[0] if len(plans) == 1 else plans[0].join(plans)
        if keys is not None and isinstance(plan, PackPlan):
            plan = replace(plan, rows=at[plan.rows], starts=plan.starts + starts[plan.rows])
        return plan, +left_out

    def _measure(self, rows: StreamRows, whole: bool) -> tuple[Ints, KeptRows | None, LeftOut]:
        """Return the rows' lengths for planning, how they fit any limits, and what is left out."""
        pipeline, batcher, every = self.pipeline, self.pipeline.batcher, np.arange(len(rows))
        lengths, fit, lost = every, None, Counter[str]()
        if not len(rows):
            return lengths, fit, lost
        if (limits := pipeline.fitting) is not None:
            if isinstance(batcher, Packer):
                check_parts(rows, whole, pipeline.collator.packed_columns + pipeline.collator.kept)
            fit = limits.fit(rows, every)
            limits.warn_of_dropped(fit.unasked, "so far")
            lengths, lost = fit.lengths, fit.left_out
        elif isinstance(batcher, Packer):
            lengths, lost = _packed_lengths(pipeline, rows, whole)
        elif pipeline.cost_column is not None:
            probe = pipeline.collator.probe
            lengths = column_passes.lengths_of(
                rows, pipeline.cost_column, probe.is_time_last if probe else None
            )
        if isinstance(batcher, Bucketer):
            check_fit(rows, lengths, batcher)
        return lengths, fit, lost


def _packed_lengths(pipeline: Pipeline, rows: StreamRows, whole: bool) -> tuple[Ints, LeftOut]:
    """The lengths to pack, after the sources' own rules for overflow, and what those leave out."""
    assert isinstance(pipeline.batcher, Packer)
    limit, every, lost = pipeline.batcher.length, np.arange(len(rows)), Counter[str]()
    columns = pipeline.collator.packed_columns + pipeline.collator.kept
    if rows.is_mixture:
        check_parts(rows, whole, columns)
    check_documents(rows, limit if pipeline.batcher.overflow == "error" else None, columns, whole)
    lengths = sequences_of(rows).lengths(every)
    for name, rule in pipeline.overflows:
        long = np.flatnonzero((rows.row_origins.sources == name) & (lengths > limit))
        if rule == "error" and len(long):
            check_documents(rows.subset(long), limit, columns, whole=False)
        else:
            kept = kept_lengths(lengths[long], limit, rule)
            lost.update(count_lost(lengths[long], kept))
            lengths[long] = kept
    lost["empty_rows"] -= lost["dropped_rows"]  # The packer will take them for empty ones.
    return lengths, lost
