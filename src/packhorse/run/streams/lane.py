"""One lane of a stream. Its windows go through the same batchers and dealing as a Dataset's."""

import logging
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from packhorse.arrays import Ints
from packhorse.background import Ahead
from packhorse.errors import DataError, StateError
from packhorse.flows.base import Context, Flow, Piece, Position, misplaced
from packhorse.flows.blend import Blend
from packhorse.flows.rows import Chunk, Rows, joined
from packhorse.messages import count
from packhorse.pipeline import Pipeline
from packhorse.plan import deal
from packhorse.plan.batchers import LeftOut, Packer
from packhorse.plan.buckets import Bucketer
from packhorse.plan.deal import Cursor, Stretch
from packhorse.plan.keys import derive
from packhorse.plan.plan import Plan
from packhorse.run import scans
from packhorse.run.schedule import Schedule
from packhorse.sources.base import Source
from packhorse.sources.documents import check_documents, check_fit, check_parts

_log = logging.getLogger("packhorse")
_WINDOW_BITS = 24
MOST_WINDOWS = 1 << (62 - _WINDOW_BITS)


@dataclass(frozen=True)
class Mark(Cursor):
    """A cursor in a lane. ``position`` is that of its flow before the cursor's window.

    ``reached`` is the last window that a batch was taken from, and ``check`` and ``serial`` are that
    window's. ``eras`` are the weights that a mixture had before they were changed.
    """

    position: Any = None
    reached: int = -1
    check: str = ""
    serial: int = 0
    eras: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class _Window:
    before: Position
    since: int
    """The serial of the window before, where that is known."""
    check: str
    serial: int


@dataclass(frozen=True, kw_only=True)
class Carried(Stretch):
    """A stretch with the rows that its plan numbers."""

    root: Rows
    source: Source
    windows: dict[int, _Window]
    eras: list[Any]

    def cursor(self, batches: int) -> Cursor:
        cursor = super().cursor(batches)
        if cursor.epoch != self.epoch:
            return cursor
        units = cursor.unit + cursor.units - self.unit - (not cursor.begun)
        number = max([cursor.window, *(n for n, begins in self.marks if begins <= units)])
        first, reached = self.windows[cursor.window], self.windows[number]
        eras = [era for era in self.eras if era[0] > first.since]
        return Mark(
            **vars(cursor),
            position=first.before,
            reached=number,
            check=reached.check,
            serial=reached.serial,
            eras=eras,
        )


class Lane(Schedule):
    """``context`` says which lane it is. ``budget`` is the most skips that an epoch may have."""

    def __init__(
        self,
        pipeline: Pipeline,
        flow: Flow,
        context: Context,
        place: tuple[int, int, int],
        budget: int,
    ) -> None:
        super().__init__(pipeline, *place)
        self._flow, self._context, self._budget = flow, context, budget
        self.latest_left_out: dict[object, LeftOut] = {}
        """What the latest stretch that had no batch has left out."""
        # The user's code shares the global generators with the trainer, so it can't run beside it.
        self._ahead = context.threads and not flow.user_code and not flow.sized

    def _stretches(self, cursor: Cursor) -> Iterator[Stretch]:
        mark = cursor if isinstance(cursor, Mark) else Mark(cursor.epoch)
        context = replace(self._context, epoch=mark.epoch, eras=mark.eras)
        if isinstance(self._pipeline.batcher, Packer):
            context = replace(context, kept=partial(_kept, self._pipeline))
        pieces: Any = self._flow.pieces(context, mark.position)
        epoch = _Epoch(self._pipeline, context, mark, self._budget)
        with closing(Ahead(pieces, 1) if self._ahead else pieces) as epoch.pieces:
            for stretch in deal.stretches(epoch, cursor, self._dealing):
                root, first = epoch.rows_for(stretch)
                fields: dict[str, Any] = vars(stretch) | {
                    "plan": replace(stretch.plan, rows=stretch.plan.rows - first)
                }
                source = self._pipeline.source.rebased(root)
                windows = dict(epoch.windows)
                stretch = Carried(
                    **fields, root=root, source=source, windows=windows, eras=mark.eras
                )
                if not len(stretch):
                    self.latest_left_out = self.left_out(stretch)
                yield stretch

    def _sources(self, stretch: Stretch) -> tuple[Source, Any]:
        assert isinstance(stretch, Carried)
        return stretch.source, stretch.root


class _Epoch:
    """Plans the windows as they come. Rows are numbered on from the first."""

    pieces: Iterator[Piece]

    def __init__(self, pipeline: Pipeline, context: Context, mark: Mark, budget: int) -> None:
        self.number = context.epoch
        self.windows: dict[int, _Window] = {}
        self._rows: dict[int, tuple[Rows, int]] = {}
        self._pipeline, self._context, self._mark, self._budget = pipeline, context, mark, budget
        self._skipped = 0

    def plans(
        self, first: int, unit: int
    ) -> Generator[tuple[int, Plan, LeftOut, bool], None, None]:
        before, since, start, units, mark = self._mark.position, 0, 0, 0, self._mark
        for number, piece in enumerate(self.pieces, first):
            ends_early = piece.last and number < mark.reached
            if ends_early or (number == mark.reached and piece.check != mark.check):
                place = piece.rows.place(0) if len(piece.rows) else self._pipeline.source.label
                raise StateError(
                    f"{place}: the rows around it are not those that the state was saved among. A "
                    "stream must give the same rows each time that it is read; seed what is random "
                    "in it, or restore the data."
                )
            self._note(piece.skipped)
            self.windows[number] = _Window(before, since, piece.check, piece.serial)
            self._rows[number] = piece.rows, start
            plan, left_out = self._plan(piece.rows, number)
            units += len(plan)
            if number >= mark.reached and units < mark.offset + mark.units:
                raise misplaced(f"its windows have {units:,} units, and it lies beyond them")
            yield (
                number,
                replace(plan, rows=plan.rows + start),
                left_out + piece.left_out,
                piece.last,
            )
            before, since, start = piece.after, piece.serial, start + len(piece.rows)

    def rows_for(self, stretch: Stretch) -> tuple[Rows, int]:
        """The rows that a stretch draws on, and the first's number. Earlier windows are let go."""
        window = stretch.marks[0][0]
        self.windows = {number: each for number, each in self.windows.items() if number >= window}
        self._rows = {number: self._rows[number] for number in self.windows}
        (rows, first), *later = self._rows.values()
        # To join is to copy, and mostly a few rows of the first window are left. One stays, for
        # the kinds of its columns. The last stretch keeps all: a filler is modelled on the first.
        if later and isinstance(rows, Chunk) and not stretch.last:
            gone = min(int(stretch.plan.rows.min()) - first, len(rows) - 1)
            if gone > len(rows) // 2:
                rows, first = rows.narrowed(np.arange(gone, len(rows))), first + gone
        return joined([rows, *(each for each, _ in later)]), first

    def _note(self, skipped: tuple[str, ...]) -> None:
        for cause in skipped:
            self._skipped += 1
            if self._skipped > self._budget:
                raise DataError(
                    f"More than {count(self._budget, 'row')} or shards failed in epoch "
                    f"{self.number:,}, the latest {cause} Mend the cause, or raise max_skipped=."
                )
            _log.warning("Skipped in epoch %d: %s", self.number, cause)

    def _plan(self, rows: Rows, number: int) -> tuple[Plan, LeftOut]:
        pipeline, context, every = self._pipeline, self._context, np.arange(len(rows))
        batcher, order = pipeline.batcher, pipeline.order
        draws = ((number << _WINDOW_BITS) + every) * context.lanes + context.lane
        key = derive(order.seed, "window", self.number, context.lane, number)
        if len(rows) and (limits := pipeline.fitting) is not None:
            if isinstance(batcher, Packer):
                check_parts(rows, labelled=True)
            fit = limits.fit(rows, every)
            limits.note(fit.unasked, "so far")
            if isinstance(batcher, Bucketer):
                check_fit(rows, fit.lengths, batcher)
            return batcher.plan_fitted(Plan(every, draws), fit, key if order.shuffled else None)
        lengths, lost = every, Counter[str]()
        if len(rows) and isinstance(batcher, Packer):
            lengths, lost = _packed_lengths(pipeline, rows)
        elif len(rows) and pipeline.cost_column is not None:
            lengths = scans.lengths_of(rows, pipeline.cost_column)
            if isinstance(batcher, Bucketer):
                check_fit(rows, lengths, batcher)
        plan, left_out = batcher.plan(
            Plan(every, draws), lengths.__getitem__, key if order.shuffled else None
        )
        left_out.update(lost)
        return plan, +left_out


def _rule(pipeline: Pipeline, source: str) -> str:
    assert isinstance(pipeline.batcher, Packer)
    limits = pipeline.limits
    usual = pipeline.batcher.overflow if limits is None else limits.overflow or "split"
    rule = dict(pipeline.overflows).get(source, usual)
    return "drop" if rule == "split" and limits is not None and source in limits.chats else rule


def _kept(pipeline: Pipeline, source: str, lengths: Ints) -> Ints:
    """How many tokens of each of a source's documents go into packs."""
    assert isinstance(pipeline.batcher, Packer)
    rule, limit = _rule(pipeline, source), pipeline.batcher.length
    if rule == "truncate":
        return np.minimum(lengths, limit)
    return lengths * (lengths <= limit) if rule == "drop" else lengths


def _packed_lengths(pipeline: Pipeline, rows: Rows) -> tuple[Ints, LeftOut]:
    """The lengths to pack, after the sources' own rules for overflow, and what those leave out."""
    assert isinstance(pipeline.batcher, Packer)
    limit, every, lost = pipeline.batcher.length, np.arange(len(rows)), Counter[str]()
    if isinstance(rows, Blend):
        check_parts(rows)
    check_documents(rows, limit if pipeline.batcher.overflow == "error" else None)
    lengths = rows.lengths(every)
    for name, rule in pipeline.overflows:
        long = np.flatnonzero((rows.trail.sources == name) & (lengths > limit))
        if rule == "error" and len(long):
            check_documents(rows.narrowed(long), limit)
        elif rule in ("truncate", "drop"):
            kept = _kept(pipeline, name, lengths[long])
            lost["truncated_rows" if rule == "truncate" else "dropped_rows"] += len(long)
            lost["empty_rows"] -= len(long) * (rule == "drop")
            lost["dropped_tokens"] += int((lengths[long] - kept).sum())
            lengths[long] = kept
    return lengths, lost
