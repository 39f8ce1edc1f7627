"""Planning one lane of a stream, whose windows are batched and dealt as a Dataset's are."""

import logging
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any

import numpy as np

from packhorse.errors import DataError, StateError
from packhorse.loader.streams.lane_tally import LaneTally, SourceCounter
from packhorse.loader.tasks import Dealer, RankPlace, Task
from packhorse.messages import count
from packhorse.passes import column_passes
from packhorse.pipeline import Pipeline
from packhorse.plan import deal
from packhorse.plan.batchers import Batcher, KeptRows, Packer
from packhorse.plan.buckets import Bucketer
from packhorse.plan.deal import Cursor, Stretch
from packhorse.plan.groups import UniqueBatcher
from packhorse.plan.keys import derive
from packhorse.plan.mix import Phases
from packhorse.plan.overflow import LeftOut, count_lost, kept_lengths
from packhorse.plan.plan import PackPlan, Plan
from packhorse.sources.base import Source
from packhorse.sources.documents import check_documents, check_fit, check_parts
from packhorse.sources.operators import rebased
from packhorse.sources.sequences import sequences_of
from packhorse.streams.base import Flow, FlowContext, FlowPosition, Piece, position_error
from packhorse.streams.budget import check_repeats
from packhorse.streams.drift import find_late_columns
from packhorse.streams.mixture import PHASE_BITS, WEIGHTS, schedules_agree
from packhorse.streams.rows import StreamRows, join_rows
from packhorse.streams.sizes import kept_tokens_of
from packhorse.streams.tallies import added
from packhorse.streams.used import NO_SPANS, UsedRows, remaining_spans
from packhorse.util.arrays import Ints
from packhorse.util.background import Ahead

_log = logging.getLogger("packhorse")
_WINDOW_BITS = 24
MOST_WINDOWS = 1 << (62 - _WINDOW_BITS)
UNCUT = (MOST_WINDOWS, 2**62)
"""The ``uncut`` of a state before version 3, until it is known how far that had planned."""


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
    weights: Any = None
    """The weights that a mixture's window was drawn by, if they are to be changed here."""
    uncut: tuple[int, int] = (-1, 0)
    """The last window, and its serial, that was planned with no regard to a schedule."""
    changes: int = 0
    """On one of several lanes, how many of their cursor's ``changes`` it has been through."""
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
            weights=self.start.weights,
            uncut=self.start.uncut,
            tally=first.tally,
        )


class StreamLane(Dealer):
    """One lane of a stream, which plans a window at a time and deals the batches.

    ``context`` says which lane it is. ``budget`` is the most skips that an epoch may have.
    """

    def __init__(
        self, pipeline: Pipeline, flow: Flow, context: FlowContext, place: RankPlace, budget: int
    ) -> None:
        super().__init__(pipeline, place)
        self._flow, self._context, self._budget = flow, context, budget
        self._counter = SourceCounter.of(pipeline, flow)
        self.latest_left_out: dict[object, LeftOut] = {}
        """What the latest stretch that had no batch has left out."""
        # The user's code shares the global generators with the trainer, so it can't run beside it.
        self._ahead = context.threads and not flow.user_code and not flow.sized

    def with_weights(self, weights: Phases) -> "StreamLane":
        """Return this lane as it is when its mixture has other weights."""
        place = RankPlace(self.rank, self.world_size, self.accumulate)
        context = replace(self._context, phases=weights)
        return StreamLane(self._pipeline, self._flow, context, place, self._budget)

    def tasks(self, cursor: Cursor) -> Generator[Task, None, None]:
        old_weights = cursor.weights if isinstance(cursor, LaneCursor) else None
        if old_weights is not None and not self._context.phases:
            old = self.with_weights(old_weights)
            # An optimiser step that is begun is finished under the old weights.
            with closing(old.tasks(cursor)) as tasks:
                for task in islice(tasks, -self.step(cursor) % self.accumulate):
                    yield task
                    cursor = task.cursor_after
            if not isinstance(cursor, LaneCursor):
                return
            cursor = old.remix_cursor(cursor, self._flow.describe()[WEIGHTS])
        yield from super().tasks(cursor)

    def remix_cursor(self, mark: LaneCursor, weights: Phases) -> LaneCursor:
        """Return the cursor from which the lane goes on under other weights, losing no row.

        The mark's window is planned again, and what has not been handed over goes back to its source.
        """
        start = mark.under(self._dealing, self.world_size)
        assert isinstance(start, LaneCursor)
        with self._open_epoch(start) as epoch:
            next(deal.stretches(epoch, start, self._dealing))
        window, serial = max(epoch.windows), epoch.latest.serial
        drawn = epoch.latest.drawn * self._context.lanes
        if schedules_agree(self._context.phases, weights, drawn):
            return replace(start, weights=None, uncut=min(start.uncut, (window, serial)))
        used = epoch.used(start.offset + start.units, start.begun)
        position = used and self._flow.position_without(epoch.context, start.position, used)
        if position is None:
            raise StateError(
                f"The weights can't be changed before {drawn:,} rows or tokens, which have been "
                "drawn: after the mixture comes a batched map that changes the number of rows, a "
                ".skip(), a .repeat() or a shuffle, so no row can go back to its source. Keep the "
                "weights as they were, and give the new ones in schedule=, from a higher count on."
            )
        unit = start.unit + start.units
        tally = epoch.tally_at(start.offset + start.units, start.begun)
        self._check_repeats(tally, weights)
        return LaneCursor(
            start.epoch,
            window + 1,
            unit=unit,
            dealing=self._dealing,
            position=position,
            tally=tally,
        )

    def _check_repeats(self, tally: LaneTally | None, weights: Phases) -> None:
        """Refuse new weights that would take a source beyond its ``max_epochs``, after what is gone."""
        if self._counter is None or tally is None or tally.since is not None:
            return
        mixture, lanes = self._counter.mixture, self._context.lanes
        # A lane that is read again also goes through the changes before the latest.
        if schedules_agree(mixture.phases, weights, 2**62):
            gone = {k: (each[mixture.by_tokens] or 0) * lanes for k, each in tally.counts.items()}
            check_repeats(mixture, kept_tokens_of(self._pipeline), gone)

    def context_of(self, epoch: int) -> FlowContext:
        """Return the settings under which the lane's flow is read in an epoch."""
        return replace(self._context, epoch=epoch, kept_tokens=kept_tokens_of(self._pipeline))

    @contextmanager
    def _open_epoch(self, mark: LaneCursor) -> Iterator["_LaneEpoch"]:
        """Open the lane's flow at a cursor's window, and give the planner of its windows."""
        context = replace(self.context_of(mark.epoch), eras=mark.eras, loose_until=mark.uncut[1])
        pieces: Any = self._flow.pieces(context, mark.position)
        epoch = _LaneEpoch(self._pipeline, context, mark, self._budget, self._counter)
        with closing(Ahead(pieces, 1) if self._ahead else pieces) as epoch.pieces:
            yield epoch

    def stretches(self, cursor: Cursor) -> Iterator[Stretch]:
        mark = cursor if isinstance(cursor, LaneCursor) else LaneCursor(cursor.epoch)
        with self._open_epoch(mark) as epoch:
            for stretch in deal.stretches(epoch, cursor, self._dealing):
                window_rows, first = epoch.rows_for(stretch)
                fields: dict[str, Any] = vars(stretch) | {
                    "plan": replace(stretch.plan, rows=stretch.plan.rows - first),
                    "source": rebased(self._pipeline.source, window_rows),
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
        return stretch.window_rows, find_late_columns(self._pipeline.source, stretch.window_rows)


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
        self._pipeline, self.context, self._mark, self._budget = pipeline, context, mark, budget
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
                place = piece.rows.place(0) if len(piece.rows) else self._pipeline.source.info.label
                raise StateError(
                    f"{place}: the rows around it are not those that the state was saved among. A "
                    "stream must give the same rows each time that it is read; seed what is random "
                    "in it, or restore the data."
                )
            self._count_skipped(piece.skipped)
            # Its refusal comes before a planner's.
            find_late_columns(self._pipeline.source, piece.rows)
            plan, left_out = self._plan(piece, number)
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

    def tally_at(self, units: int, begun: int) -> LaneTally | None:
        """Return the tally after the first units of the windows so far, and ``begun`` rows more."""
        tally = self.tally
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
        if later and rows.is_copied_by_join and not stretch.last:
            gone = min(int(stretch.plan.rows.min()) - first, len(rows) - 1)
            if gone > len(rows) // 2:
                rows, first = rows.subset(np.arange(gone, len(rows))), first + gone
        return join_rows([rows, *(each for each, _, _ in later)]), first

    def used(self, units: int, begun: int) -> UsedRows | None:
        """Return what the first units of the windows so far hold, with ``begun`` rows of the next.

        The result is None if their rows are no longer known by their tickets.
        """
        plans = [
            plan
            if rows.row_origins.tickets is None
            else replace(plan, rows=rows.row_origins.tickets[plan.rows])
            for rows, _, plan in self._rows.values()
        ]
        plan = plans[0].join(plans)
        if (plan.rows < 0).any():
            return None
        edge = int(plan.spans_before(np.array([units]))[0]) + begun
        tickets, rest, spans = np.unique(plan.rows), plan.rows[edge:], NO_SPANS
        if isinstance(plan, PackPlan):
            spans = np.stack([plan.rows, plan.starts, plan.starts + plan.lengths], axis=1)[edge:]
            spans = spans[np.isin(rest, plan.rows[:edge])]
        return UsedRows(tickets, ~np.isin(tickets, rest), spans, self.latest.serial)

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

    def _plan(self, piece: Piece, number: int) -> tuple[Plan, LeftOut]:
        """Plan a window in parts, so that no unit moves across a change of weights."""
        pipeline, context, rows = self._pipeline, self.context, piece.rows
        batcher, order = pipeline.batcher, pipeline.order
        lengths, fit, left_out = self._measure(rows, whole=piece.last and not number)
        if isinstance(batcher, UniqueBatcher):
            columns = batcher.columns if len(rows) else ()
            batcher = replace(batcher, keys=column_passes.column_keys(rows, columns))
        tickets = rows.row_origins.tickets if len(piece.partial_spans) else None
        at, starts, lengths = remaining_spans(tickets, lengths, piece.partial_spans)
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
        if tickets is not None and isinstance(plan, PackPlan):
            plan = replace(plan, rows=at[plan.rows], starts=plan.starts + starts[plan.rows])
        return plan, +left_out

    def _measure(self, rows: StreamRows, whole: bool) -> tuple[Ints, KeptRows | None, LeftOut]:
        """Return the rows' lengths for planning, how they fit any limits, and what is left out."""
        pipeline, batcher, every = self._pipeline, self._pipeline.batcher, np.arange(len(rows))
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
            lengths = column_passes.lengths_of(rows, pipeline.cost_column)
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
