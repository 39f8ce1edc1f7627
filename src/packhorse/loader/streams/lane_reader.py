"""Reading one of a stream's several lanes, one phase of its mixture's schedule at a time."""

from dataclasses import replace

import numpy as np

from packhorse.loader.streams.lane import LaneCursor, LaneStretch, StreamLane
from packhorse.loader.streams.lane_counts import BatchCount
from packhorse.loader.tasks import Task
from packhorse.plan.deal import Stretch
from packhorse.streams.mixture import PHASE_BITS
from packhorse.util.arrays import Ints

LaneProgress = tuple[Task, int, int]
"""A lane's latest task, and the ``phase`` and ``first`` of its ``LaneCursor``."""


def cursor_at(progress: LaneProgress) -> LaneCursor | None:
    """Return a lane's cursor after its latest batch, or None if that was its last."""
    task, phase, first = progress
    mark = task.cursor_after
    if not isinstance(mark, LaneCursor):
        return None
    return replace(mark, phase=phase, first=first)


class LaneReader:
    """A reader of one lane's tasks, which stops at the end of each phase of a mixture's schedule.

    A batch is of the latest phase that any of its rows is of. Unless ``phased``, there is one phase.
    A lane that has ended is given no ``mark``, and had ``ended`` batches in the ``phase``.
    """

    def __init__(
        self,
        lane: StreamLane,
        mark: LaneCursor | None,
        phased: bool,
        phase: int = 0,
        ended: int = 0,
    ) -> None:
        self.lane, self._start, self._phased = lane, mark, phased
        self._phase, self._first = (phase, 0) if mark is None else (mark.phase, mark.first)
        self._step = ended if mark is None else lane.step(mark)
        self._tasks = None if mark is None else lane.tasks(mark)
        self._latest: Task | None = None
        self._next: Task | None = None
        self._phases: Ints = np.empty(0, np.int64)
        self._within = 0
        """How many batches of the next one's stretch are of this phase or an earlier one."""
        self._fetch()

    def _fetch(self) -> None:
        before, self._next = self._next, next(self._tasks, None) if self._tasks else None
        if self._next is not None and (before is None or self._next.stretch is not before.stretch):
            self._phases = self._phases_in(self._next.stretch)
            self._within = int(np.searchsorted(self._phases, self._phase, side="right"))

    def _phases_in(self, stretch: Stretch) -> Ints:
        """Return the phase of each batch of a stretch."""
        assert isinstance(stretch, LaneStretch)
        phases = stretch.window_rows.row_origins.phases if self._phased else None
        if phases is None:
            return np.zeros(len(stretch), np.int64)
        reached = np.maximum.accumulate(phases[stretch.plan.rows] >> PHASE_BITS)
        return reached[stretch.plan.spans_before(stretch.cuts[1:]) - 1]

    @property
    def upcoming(self) -> Task | None:
        """The next batch, if it is of this phase."""
        return self._next if self._next is not None and self._next.dealt <= self._within else None

    @property
    def ended(self) -> bool:
        """Whether there is no more batch in any phase."""
        return self._next is None

    @property
    def count(self) -> BatchCount:
        """The number of batches that are known to be in this phase, and whether that is all."""
        given, task = self._step - self._first, self.upcoming
        if task is None:
            return given, True
        final = self._within < len(task.stretch) or task.stretch.last
        return given + self._within - task.dealt + 1, final

    @property
    def progress(self) -> LaneProgress | None:
        """The lane's position in a form that is cheap to keep, or None until it has moved."""
        if self._latest is None:
            return None
        return self._latest, self._phase, self._first

    @property
    def cursor(self) -> LaneCursor | None:
        """The lane's position as a cursor, or None after its last batch."""
        return self._start if (progress := self.progress) is None else cursor_at(progress)

    def take(self) -> Task | None:
        """Return the next batch's task and move past it, or return None if this phase has no more."""
        task = self.upcoming
        if task is not None:
            self._latest, self._step = task, task.step + 1
            self._fetch()
        return task

    def finish_phase(self) -> None:
        """Move past the batches that are left of this phase."""
        while self.take() is not None:
            pass

    def advance_to(self, phase: int, batches: int) -> None:
        """Move past all batches before a phase, and past so many of that phase."""
        while self._phase < phase and not self.ended:
            self.finish_phase()
            self._phase, self._first = self._phase + 1, self._step
            self._within = int(np.searchsorted(self._phases, self._phase, side="right"))
        if self._phase < phase:
            self._phase, self._first = phase, self._step
        while self._step - self._first < batches and self.take() is not None:
            pass

    def close(self) -> None:
        """Let go of the lane's files and workers."""
        if self._tasks is not None:
            self._tasks.close()
