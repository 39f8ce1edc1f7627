"""One rank's share of a stream.

With one lane, every rank plans all batches and takes its own, as for a Dataset. With more, the
epoch is a line of *slots*: slot ``s`` holds the next batch of lane ``s`` mod lanes, and a step gives
one slot to each rank. A slot whose lane has ended is a filler, and a step of only those is left out.
"""

import itertools
import math
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.collate.base import Collated
from packhorse.columns import Trace
from packhorse.errors import NoLengthError, OutOfRangeError
from packhorse.flows.base import Context, Flow
from packhorse.flows.build import ready
from packhorse.hashing import digest
from packhorse.messages import count
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import LeftOut
from packhorse.plan.deal import Cursor
from packhorse.plan.plan import Plan
from packhorse.run.meeting import group_store
from packhorse.run.schedule import Schedule, Task
from packhorse.run.streams.census import Census, Count
from packhorse.run.streams.lane import Lane, Mark
from packhorse.run.streams.work import runs_with
from packhorse.run.workers.runner import Runner, Settings

Made = Generator[tuple[Task, Collated], None, None]
_NOTHING = Plan(np.empty(0, np.int64), np.empty(0, np.int64))
_run_before: Counter[str] = Counter()
"""How many schedules of each name this process has run beyond a peek."""


@dataclass(frozen=True)
class Spread(Cursor):
    """A cursor over several lanes. ``unit`` slots and ``steps`` steps are gone.

    ``marks`` has the latest that is known of a lane, which may be behind the cursor. ``ended`` has
    the number of batches of each lane that has given its last.
    """

    steps: int = 0
    marks: dict[int, Mark] = field(default_factory=dict)
    ended: dict[int, int] = field(default_factory=dict)


@dataclass(slots=True)
class _Turn:
    """What stands for a task's stretch: the place after its step."""

    start: Spread
    slots: int
    latest: dict[int, Task]
    seen: bool
    """Whether a lane of this rank's has a batch in the step."""
    more: bool
    """Whether one has a batch after it."""
    steps: int = 0
    last: bool = False

    def cursor(self, _: int) -> Cursor:
        if self.last:
            return Cursor(self.start.epoch + 1)
        marks, ended = dict(self.start.marks), dict(self.start.ended)
        for lane, task in self.latest.items():
            mark = task.stretch.cursor(task.dealt)
            if isinstance(mark, Mark):
                marks[lane] = mark
            else:
                ended[lane] = task.step + 1
                marks.pop(lane, None)
        return Spread(self.start.epoch, unit=self.slots, steps=self.steps, marks=marks, ended=ended)


class StreamSchedule(Schedule):
    """``options`` are those for the stream's own workers, whether to skip, and the most skips."""

    def __init__(
        self,
        pipeline: Pipeline,
        place: tuple[int, int, int],
        options: tuple[Settings, bool, int],
    ) -> None:
        super().__init__(pipeline, *place)
        self.flow: Flow = ready(pipeline)
        self._options = options
        self._only = self._lane(0, place) if self.lanes == 1 else None
        self._handed = 0
        self._fresh: dict[object, LeftOut] = {}
        self._steps: tuple[Cursor, int] | None = None

    def _lane(self, number: int, place: tuple[int, int, int] = (0, 1, 1)) -> Lane:
        settings, skip, budget = self._options
        context = Context(
            lane=number,
            lanes=self.lanes,
            skip=skip,
            run=runs_with(settings),
            threads=settings.workers != 0,
        )
        return Lane(self._pipeline, self.flow, context, place, budget)

    @cached_property
    def description(self) -> dict[str, Any]:
        """All that decides the batches, by the name that an error would give it."""
        pipeline = self._pipeline
        sizes = {"batch size": pipeline.size, "drop_last": pipeline.drop_last}
        rules = {f"overflow of {name}": rule for name, rule in pipeline.overflows}
        return (
            self.flow.describe()
            | pipeline.batcher.describe()
            | ({} if pipeline.limits is None else pipeline.limits.describe())
            | rules
            | (sizes if self.lanes > 1 else {})
        )

    @cached_property
    def _name(self) -> str:
        return digest(self.description, self.flow.code, self.lanes, self._options[1])

    @cached_property
    def key(self) -> str:
        """What the ranks know this schedule by.

        Two may differ in code that can't be seen into, so they are also counted as they are run.
        """
        return f"packhorse/{self._name}/{_run_before[self._name]}"

    def step(self, cursor: Cursor) -> int:
        if self._only is not None:
            return self._only.step(cursor)
        return cursor.steps if isinstance(cursor, Spread) else 0

    def steps(self, origin: Cursor) -> int:
        if not self.flow.sized or self._only is None:
            raise NoLengthError(
                "A stream has no length, and no batch at a given step: neither is known until it has "
                "been read. Loop over it, or use loader.take(steps); .cache() makes a Dataset of it."
            )
        if self._steps is None or self._steps[0] != origin:
            self._steps = origin, self.step(origin) + sum(1 for _ in self._only.tasks(origin))
        return self._steps[1]

    def seek(self, origin: Cursor, step: int) -> Cursor:
        steps = self.steps(origin)
        if not -steps <= step < steps:
            raise OutOfRangeError(
                f"There is no step {step:,}: epoch {origin.epoch:,} has {count(steps, 'step')}."
            )
        cursor = origin if step % steps >= self.step(origin) else Cursor(origin.epoch)
        with closing(self.tasks(cursor)) as tasks:
            for task in itertools.islice(tasks, step % steps - self.step(cursor)):
                cursor = task.stretch.cursor(task.dealt)
        return cursor

    def tasks(self, cursor: Cursor) -> Generator[Task, None, None]:
        assert self._only is not None
        return self._only.tasks(cursor)

    def left_out(self, stretch: Any) -> dict[object, LeftOut]:
        if self._only is not None:
            return self._only.left_out(stretch)
        fresh, self._fresh = self._fresh, {}
        return fresh

    def leftovers(self, cursor: Cursor) -> dict[object, LeftOut]:
        return self.left_out(None) if self._only is None else self._only.latest_left_out

    def made(self, runner: Runner, cursor: Cursor) -> Made:
        # Nothing is fetched past an epoch's end: its ranks may have to agree, or its data end there.
        while True:
            task = None
            with closing(self._one_epoch(runner, cursor)) as made:
                for task, collated in made:
                    if task.last:
                        made.close()
                    if collated.wants_filler:
                        filler = runner.job(replace(task, plan=task.plan.cut(0, 0)), Trace())
                        collated = replace(filler, skipped=collated.skipped)
                    yield task, collated
            if task is None or not task.last:
                return
            cursor = Cursor(cursor.epoch + 1)

    def _one_epoch(self, runner: Runner, cursor: Cursor) -> Made:
        if self._only is not None:
            with closing(self._only.tasks(cursor)) as tasks:
                yield from runner.run(tasks)
            return
        start = cursor if isinstance(cursor, Spread) else Spread(cursor.epoch)
        eras = digest([mark.eras for mark in start.marks.values()][:1])[:8]
        store = group_store(self.world_size)
        census = Census(store, f"{self.key}/{start.epoch}/{eras}", lambda n: self._counts(n, start))
        with closing(self._turns(start, census)) as turns:
            yield from self._agreed(runner, turns, start, census)

    def own_lanes(self, slots: int) -> list[int]:
        """The lanes that this rank reads, in a run that began after so many slots."""
        every = math.gcd(self.lanes, self.world_size)
        return list(range((slots + self.rank) % every, self.lanes, every))

    def own_part(self, cursor: Spread) -> Spread:
        """A cursor with only the lanes that this rank reads."""
        own = self.own_lanes(cursor.unit)
        marks = {lane: cursor.marks[lane] for lane in own if lane in cursor.marks}
        return replace(
            cursor, marks=marks, ended={n: cursor.ended[n] for n in own if n in cursor.ended}
        )

    def current_lanes(self, cursor: Spread) -> list[int]:
        """The lanes that a cursor has as they are now."""
        lane = self._lane(0)
        return [
            number
            for number in range(self.lanes)
            if number in cursor.ended
            or lane.step(cursor.marks.get(number, Cursor(0))) == self._before(cursor.unit, number)
        ]

    def _before(self, slots: int, lane: int) -> int:
        """How many of the first slots are a lane's."""
        return -(-(slots - lane) // self.lanes)

    def _tasks_of(self, lane: int, start: Spread) -> Generator[Task, None, None]:
        """A lane's batches from the cursor on. Those between its mark and there are only planned."""
        if lane in start.ended:
            return
        schedule = self._lane(lane)
        with closing(schedule.tasks(start.marks.get(lane, Cursor(start.epoch)))) as tasks:
            yield from tasks
        if lane in self.own_lanes(start.unit):
            self._fresh |= {(lane, key): lost for key, lost in schedule.latest_left_out.items()}

    def _counts(self, lane: int, start: Spread) -> Iterator[Count]:
        known = start.ended.get(lane, 0)
        for task in self._tasks_of(lane, start):
            yield (known := task.step + 1), task.last
        yield known, True

    def _turns(self, start: Spread, census: Census) -> Generator[Task, None, None]:
        """A task for each step, for ever. One whose plan is empty may be a filler, or past the end."""
        world, lanes = self.world_size, self.lanes
        own = {lane: self._tasks_of(lane, start) for lane in self.own_lanes(start.unit)}
        latest: dict[int, Task] = {}
        coming: dict[int, Task | None] = {}

        def advance(lane: int) -> Task | None:
            task = coming.get(lane)
            if task is not None:
                latest[lane] = task
            coming[lane] = following = next(own[lane], None)
            if following is None:
                census.post(lane, (task.step + 1 if task else start.ended.get(lane, 0), True))
            elif task is None or following.stretch is not task.stretch:
                stretch = following.stretch
                known = following.step - following.dealt + 1 + len(stretch)
                census.post(lane, (known + (not stretch.last), stretch.last))
                for key, lost in self._lane(lane).left_out(stretch).items():
                    self._fresh[lane, key] = lost
            return task

        try:
            for lane in own:
                advance(lane)
                while (task := coming[lane]) is not None and task.step < self._before(
                    start.unit, lane
                ):
                    advance(lane)
            for first in itertools.count(start.unit, world):
                slots = range(
                    first + self.rank % (every := lanes // len(own)), first + world, every
                )
                found = {slot: coming[slot % lanes] and advance(slot % lanes) for slot in slots}
                turn: Any = _Turn(
                    start, first + world, dict(latest), any(found.values()), any(coming.values())
                )
                mine = found[first + self.rank]
                plan, root = (_NOTHING, None) if mine is None else (mine.plan, mine.root)
                yield Task(plan, start.epoch, first // world, None, turn, 0, False, root)
        finally:
            for tasks in own.values():
                tasks.close()

    def _agreed(self, runner: Runner, turns: Iterator[Task], start: Spread, census: Census) -> Made:
        """The steps that are kept. Others are asked only now, so that no prefetch waits for a step."""
        others = set(range(self.lanes)).difference(self.own_lanes(start.unit))

        def any_between(first: int, stop: int) -> bool:
            wanted = {lane: self._before(first, lane) for lane in others}
            return census.has_any({k: v for k, v in wanted.items() if v < self._before(stop, k)})

        def while_reading() -> Iterator[Task]:
            for task in turns:
                yield task
                if not task.stretch.more:  # type: ignore[attr-defined]
                    return

        step, world = start.steps, self.world_size
        rest = ((task, None) for task in turns)
        for task, collated in itertools.chain(runner.run(while_reading()), rest):
            turn: _Turn = task.stretch  # type: ignore[assignment]
            first = turn.slots - world
            if not turn.seen and not any_between(first, turn.slots):
                if turn.more or any_between(first, 2**62):
                    continue
                if step % self.accumulate == 0:
                    return
            step, self._handed = step + 1, self._handed + 1
            _run_before[self._name] += self._handed == 3
            whole = step % self.accumulate == 0
            turn.steps, turn.last = (
                step,
                whole and not turn.more and not any_between(turn.slots, 2**62),
            )
            if task.root is None:
                collated = self._pipeline.make(_NOTHING, task.epoch, Trace())
            assert collated is not None
            yield replace(task, step=step - 1, last=turn.last), collated
