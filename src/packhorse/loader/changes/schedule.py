"""The schedule of a run that changes, which hands each leg to an ordinary schedule.

A leg ends with an optimiser step. What it has left of the epoch is never stored, but worked out again
from the state at which it ended.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

from packhorse.collate.base import Collated
from packhorse.errors import NoLengthError, PipelineError, StateError
from packhorse.loader import envelope
from packhorse.loader.changes.state import Leg, LegCursor, RunState, reopen
from packhorse.loader.changes.variants import resized
from packhorse.loader.kinds import schedule_class_for
from packhorse.loader.schedule import Earlier, LoaderOptions, PlainSchedule, Schedule
from packhorse.loader.state import SavedSkips
from packhorse.loader.tasks import RankPlace, Task, is_epoch_start
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor
from packhorse.plan.mix import SourceTotal
from packhorse.plan.overflow import LeftOut
from packhorse.workers.job import Job
from packhorse.workers.runner import Runner

_PLANNED_LOSSES = ("dropped_rows", "dropped_tokens", "truncated_rows", "empty_rows")


@dataclass(frozen=True, eq=False)
class _LegStretch:
    """A stretch of a leg's own schedule, whose cursors it gives with the leg."""

    leg: Leg
    inner: Any

    def cursor(self, batches: int) -> Cursor:
        cursor: Cursor = self.inner.cursor(batches)
        return self.leg.at(cursor) if cursor.epoch == self.leg.start.epoch else cursor


class ChangingSchedule(Schedule):
    """The schedule of a pipeline that has stages, or that goes on from a state of another."""

    def __init__(
        self, pipeline: Pipeline, options: LoaderOptions, place: RankPlace, lanes: int | None
    ) -> None:
        self._plain = schedule_class_for(pipeline).of(pipeline, options, place, lanes)
        super().__init__(pipeline, place, self._plain.lanes)
        self._options, self._place = options, place
        self._counts = {0: 0}
        """The count of the pipeline's stages at which each epoch begins, as far as that is known."""
        self._stages = {0: pipeline}
        self._first_leg: Leg | None = None
        self._schedules: weakref.WeakKeyDictionary[Leg, PlainSchedule] = weakref.WeakKeyDictionary()
        self._next_legs: weakref.WeakKeyDictionary[Leg, tuple[Cursor, Leg]]
        self._next_legs = weakref.WeakKeyDictionary()
        self._left_out: tuple[Leg | None, dict[object, LeftOut]] = None, {}
        """The latest leg that has had a batch, and what its plans have left out."""
        self._job: tuple[PlainSchedule, Job] | None = None

    @classmethod
    def of(
        cls, pipeline: Pipeline, options: LoaderOptions, place: RankPlace, lanes: int | None = None
    ) -> Self:
        return cls(pipeline, options, place, lanes)

    @classmethod
    def runner(cls, pipeline: Pipeline, options: LoaderOptions) -> Runner:
        return schedule_class_for(pipeline).runner(pipeline, options)

    @classmethod
    def dump(
        cls,
        pipeline: Pipeline,
        schedule_of: Callable[[], Self],
        cursor: Cursor,
        skipped: SavedSkips,
        gather: bool,
    ) -> dict[str, str]:
        self = schedule_of()
        cursor = self._in_leg(cursor)
        leg, schedule = cursor.leg, self._schedule_of(cursor.leg)
        if schedule is self._plain and not (pipeline.stages or leg.batches or leg.outdated):
            return schedule.dump(pipeline, lambda: schedule, cursor.inner, skipped, gather)
        earlier = [schedule.gathered(text) if gather else text for text in leg.earlier]
        step = self.step(cursor)
        batches, count = (step - step % self.accumulate) * self.world_size, self._count(cursor)
        state = self._dump_leg(cursor, gather)
        return RunState.at(pipeline, leg, [*earlier, state], batches, count, skipped).dump()

    def _dump_leg(self, cursor: LegCursor, gather: bool) -> str:
        schedule, pipeline = self._schedule_of(cursor.leg), cursor.leg.pipeline
        return schedule.dump(pipeline, lambda: schedule, cursor.inner, [], gather)[envelope.KEY]

    @property
    def description(self) -> dict[str, Any]:
        stages = self.pipeline.stages
        return self._plain.description | ({"schedule": str(stages)} if stages else {})

    def sampled_facts(self) -> dict[str, Any]:
        return self._plain.sampled_facts()

    def _stage_at(self, count: int) -> Pipeline:
        """Return the pipeline with the length and the size that hold at a count."""
        stage = sum(at <= count for at, _, _ in self.pipeline.stages)
        if stage not in self._stages:
            self._stages[stage] = resized(self.pipeline, *self.pipeline.stages[stage - 1][1:])
        return self._stages[stage]

    def _in_leg(self, cursor: Cursor) -> LegCursor:
        """Return a cursor with its leg. One that has none lies in the first leg of its epoch."""
        if isinstance(cursor, LegCursor):
            if is_epoch_start(cursor):
                self._counts[cursor.epoch] = cursor.leg.count
            return cursor
        if self._first_leg is None or self._first_leg.start.epoch != cursor.epoch:
            count = self._count_before(cursor.epoch) if self.pipeline.stages else 0
            self._first_leg = Leg(self._stage_at(count), self.lanes, Cursor(cursor.epoch), count)
        return self._first_leg.at(cursor)

    def _count_before(self, epoch: int) -> int:
        """Return the count at which an epoch begins. Epochs that were not run are planned."""
        known, last = max(n for n in self._counts if n <= epoch), self.pipeline.stages[-1][0]
        for number in range(known, epoch):
            if self._counts[number] >= last:
                return self._counts[number]
            try:
                *_, (cursor, stop) = self._legs_from(Cursor(number))
            except NoLengthError:
                raise PipelineError(
                    f"schedule= counts on from epoch to epoch, and this stream's epoch {number:,} was "
                    "not read to its end. Load a state, or go on with loader.take(steps)."
                ) from None
            self._counts[number + 1] = self._count(cursor, stop)
        return self._counts[epoch]

    def _schedule_of(self, leg: Leg) -> PlainSchedule:
        if leg not in self._schedules:
            self._schedules[leg] = self._build(leg.pipeline, leg.lanes, leg.earlier, leg.founder)
        return self._schedules[leg]

    def _build(
        self, pipeline: Pipeline, lanes: int | None, earlier: tuple[str, ...], founder: str
    ) -> PlainSchedule:
        """Return the schedule of a leg, which comes after those that ended at some states."""
        if pipeline is self.pipeline and not earlier and lanes in (None, self.lanes):
            return self._plain
        schedule = schedule_class_for(pipeline).of(pipeline, self._options, self._place, lanes)
        if not earlier:
            return schedule
        end = cache(partial(self._reopen, earlier, founder))
        return schedule.following(Earlier(earlier, end, founder))

    def _reopen(self, states: tuple[str, ...], founder: str) -> tuple[PlainSchedule, Cursor]:
        """Return the schedule of the leg that ended at the last of some states, and its end."""
        saved = reopen(self.pipeline, self._options, states[-1])
        return self._build(saved.variant.pipeline, saved.lanes, states[:-1], founder), saved.cursor

    def _whole(self, steps: int) -> int:
        """Round a number of steps up to whole optimiser steps."""
        return steps + -steps % self.accumulate

    def _offset(self, leg: Leg) -> int:
        """Return how much higher the numbers of a leg's steps are than in its own schedule."""
        if leg.batches is None:
            return 0
        first, whole = self._schedule_of(leg).step(leg.start), self.accumulate
        return self._whole(-(-leg.batches // self.world_size)) - (first - first % whole)

    def _count(self, cursor: LegCursor, step: int | None = None) -> int:
        """Return the count of the stages at a cursor, or at a step of its leg's own schedule."""
        leg, schedule = cursor.leg, self._schedule_of(cursor.leg)
        step = schedule.step(cursor.inner) if step is None else step
        return leg.count + (step - schedule.step(leg.start)) * self._per_step(leg)

    def _per_step(self, leg: Leg) -> int:
        return self.world_size * (leg.pipeline.size or 1) * (leg.pipeline.length or 1)

    def _end_of(self, cursor: LegCursor) -> int | None:
        """Return the step of its own schedule before which a cursor's leg ends, if it is to end."""
        leg = cursor.leg
        step = self._whole(self._schedule_of(leg).step(cursor.inner))
        count = self._count(cursor, step)
        due = self._stage_at(count)
        if leg.outdated or (leg.pipeline.length, leg.pipeline.size) != (due.length, due.size):
            return step
        left = next((at - count for at, _, _ in self.pipeline.stages if at > count), None)
        return left and step + self._whole(-(-left // self._per_step(leg)))

    def _settled(self, cursor: Cursor) -> LegCursor:
        """Return a cursor in the leg that the next step is of."""
        here = self._in_leg(cursor)
        if self._end_of(here) != self._schedule_of(here.leg).step(here.inner):
            return here
        known = self._next_legs.get(here.leg)
        if known is None or known[0] != here.inner:
            known = self._next_legs[here.leg] = here.inner, self._next_leg(here)
        return known[1].at(known[1].start)

    def _next_leg(self, end: LegCursor) -> Leg:
        """Return the leg that goes on from a cursor, with the pipeline that is due there."""
        count, before = self._count(end), self._schedule_of(end.leg)
        pipeline, batches = self._stage_at(count), self.step(end) * self.world_size
        leg = Leg(pipeline, self.lanes, end.inner, count, batches, end.leg.earlier, end.leg.founder)
        schedule = schedule_class_for(pipeline).of(pipeline, self._options, self._place, self.lanes)
        if schedule.description == before.description and not end.leg.outdated:
            return leg  # Only the size of the batches is new, which a cursor does not depend on.
        earlier = (*leg.earlier, self._dump_leg(end, False))
        schedule = schedule.following(Earlier(earlier, lambda: (before, end.inner), leg.founder))
        leg = replace(leg, start=schedule.first_cursor(end.epoch), earlier=earlier)
        self._schedules[leg] = schedule
        return leg

    def step(self, cursor: Cursor) -> int:
        if not isinstance(cursor, LegCursor):
            return self._plain.step(cursor)
        return self._offset(cursor.leg) + self._schedule_of(cursor.leg).step(cursor.inner)

    def _legs_from(self, origin: Cursor) -> Iterator[tuple[LegCursor, int]]:
        """Yield a cursor in each leg from one on, and the step of its schedule before which it ends."""
        while True:
            cursor = self._settled(origin)
            schedule, end = self._schedule_of(cursor.leg), self._end_of(cursor)
            steps = schedule.steps(cursor.inner)
            yield cursor, steps if end is None else min(end, steps)
            if end is None or end >= steps:
                return
            origin = cursor.leg.at(schedule.seek(cursor.inner, end))

    def steps(self, origin: Cursor) -> int:
        *_, (cursor, stop) = self._legs_from(origin)
        return self._offset(cursor.leg) + stop

    def _cursor_before(self, origin: Cursor, step: int) -> Cursor:
        if step < self.step(origin):
            if isinstance(origin, LegCursor) and origin.leg.earlier:
                raise StateError(
                    f"The run has changed in this epoch, and goes on from step {self.step(origin):,}. "
                    "For a step before that, load an earlier state."
                )
            origin = Cursor(origin.epoch)
        cursor, _ = next(
            each for each in self._legs_from(origin) if step < self._offset(each[0].leg) + each[1]
        )
        own = step - self._offset(cursor.leg)
        return cursor.leg.at(self._schedule_of(cursor.leg).seek(cursor.inner, own))

    def tasks(self, cursor: Cursor) -> Generator[Task, None, None]:
        def unmade(schedule: PlainSchedule, inner: Cursor) -> Iterator[tuple[Task, Any]]:
            return ((task, None) for task in schedule.tasks(inner))

        for task, _ in self._across_legs(cursor, unmade):
            yield task
            if task.last:
                return

    def results(self, runner: Runner, cursor: Cursor) -> Iterator[tuple[Task, Collated]]:
        def made(schedule: PlainSchedule, inner: Cursor) -> Iterator[tuple[Task, Collated]]:
            if runner.job is not (job := self._job_of(schedule)):
                runner.stop()
                runner.job = job
            return schedule.results(runner, inner)

        return self._across_legs(cursor, made)

    def _across_legs(
        self, cursor: Cursor, run: Callable[[PlainSchedule, Cursor], Any]
    ) -> Iterator[tuple[Task, Any]]:
        """Yield what ``run`` gives for each leg from a cursor on, up to an epoch that has no batch."""
        while True:
            here = self._settled(cursor)
            leg, end, offset = here.leg, self._end_of(here), self._offset(here.leg)
            stretch, step = _LegStretch(leg, None), None
            with closing(run(self._schedule_of(leg), here.inner)) as made:
                for task, result in made:
                    step = task.step + 1
                    if task.stretch is not stretch.inner:
                        stretch = _LegStretch(leg, task.stretch)
                    task = replace(task, step=task.step + offset, stretch=stretch)
                    if task.last:
                        self._counts[here.epoch + 1] = self._count(here, step)
                    yield task, result
                    if task.last or step == end:
                        cursor = task.cursor_after
                        break
                else:
                    self._counts[here.epoch + 1] = self._count(here, step)
                    return

    def _job_of(self, schedule: PlainSchedule) -> Job:
        if self._job is None or self._job[0] is not schedule:
            self._job = schedule, schedule.runner(schedule.pipeline, self._options).job
        return self._job[1]

    def _owner(self, stretch: Any) -> PlainSchedule:
        return self._schedule_of(stretch.leg)

    def job_for(self, task: Task, runner: Runner) -> Job:
        schedule = self._owner(task.stretch)
        return schedule.runner(schedule.pipeline, self._options).job

    def left_out(self, stretch: Any) -> dict[object, LeftOut]:
        leg, found = stretch.leg, self._owner(stretch).left_out(stretch.inner)
        (before, counted), undone = self._left_out, {}
        if leg is not before:
            end, after = self._next_legs.get(before, (None, None)) if before else (None, None)
            if before is not None and end is not None and after is leg:
                is_ahead = partial(self._schedule_of(before).is_ahead, cursor=end)
                undone = {
                    ("undone", key): _undone(each) for key, each in counted.items() if is_ahead(key)
                }
            self._left_out = leg, (counted := {})
        if leg.pipeline.stages or leg.outdated or leg.pipeline is not self.pipeline:
            counted |= found
        return _of_leg(leg, found | undone)

    def leftovers(self, cursor: Cursor) -> dict[object, LeftOut]:
        here = self._settled(cursor)
        return _of_leg(here.leg, self._schedule_of(here.leg).leftovers(here.inner))

    def source_totals(self, progress: Any) -> tuple[dict[str, SourceTotal], str]:
        if isinstance(progress, Cursor):
            here = self._in_leg(progress)
            return self._schedule_of(here.leg).source_totals(here.inner)
        stretch, dealt = progress
        return self._owner(stretch).source_totals((stretch.inner, dealt))

    def origins(self, task: Task) -> list[str]:
        return self._owner(task.stretch).origins(task)

    def targets_left(self, task: Task, skipped_draws: Any) -> int | str | None:
        return self._owner(task.stretch).targets_left(task, skipped_draws)


def _of_leg(leg: Leg, found: dict[Any, LeftOut]) -> dict[object, LeftOut]:
    """Make the keys of what a leg leaves out unique in its epoch."""
    return {
        key if key == "source" else (leg.count, len(leg.earlier), key): each
        for key, each in found.items()
    }


def _undone(lost: LeftOut) -> LeftOut:
    """Return the counts that take back what a plan has left out, when its rows are planned again."""
    return Counter({name: -lost[name] for name in _PLANNED_LOSSES})
