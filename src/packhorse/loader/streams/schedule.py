"""The schedule of a Stream, which deals the batches of its lanes to the ranks.

With one lane, every rank plans all batches and takes its own, as for a Dataset. With more, the
epoch is a line of *slots*: slot ``s`` holds the next batch of lane ``s`` mod lanes, and a step gives
one slot to each rank. A slot whose lane has ended is a filler, and a step of only those is left out.

Each phase of a mixture's schedule is such a line of its own. A lane that has drawn its share of a
phase gives fillers until all have, so the weights change in one step on all ranks.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Self

import msgspec
import numpy as np

from packhorse.collate.base import Collated
from packhorse.errors import NoLengthError, StateError
from packhorse.loader import envelope
from packhorse.loader.batch_job import BatchJob
from packhorse.loader.rank_sync import group_store
from packhorse.loader.schedule import (
    Earlier,
    LoaderOptions,
    PlainSchedule,
    check_lanes,
    with_lanes,
)
from packhorse.loader.state import SavedSkips
from packhorse.loader.streams.budget_length import count_units
from packhorse.loader.streams.lane import UNCUT, LaneCursor, StreamLane
from packhorse.loader.streams.lane_counts import BatchCount, LaneCounts
from packhorse.loader.streams.lane_reader import LaneProgress, LaneReader, cursor_at
from packhorse.loader.streams.lane_tally import SourceCounter
from packhorse.loader.streams.source_totals import LanePlace, SourceTotals
from packhorse.loader.streams.stage_job import stage_runner
from packhorse.loader.streams.state import (
    MultiLaneCursor,
    StreamState,
    load_cursor,
    without_tallies,
)
from packhorse.loader.streams.takeover import Takeover
from packhorse.loader.tasks import RankPlace, Task
from packhorse.pipeline import Pipeline
from packhorse.plan.blocks import lanes_for
from packhorse.plan.deal import Cursor
from packhorse.plan.mix import SourceTotal
from packhorse.plan.overflow import LeftOut
from packhorse.plan.plan import Plan
from packhorse.plan.rest import Rest
from packhorse.sources.visit import Trace
from packhorse.streams.base import Flow, FlowContext
from packhorse.streams.build import ordered_flow, planning_flow, worker_template
from packhorse.util.hashing import digest
from packhorse.workers.runner import Runner

_Results = Generator[tuple[Task, Collated], None, None]
_EMPTY_PLAN = Plan(np.empty(0, np.int64), np.empty(0, np.int64))
_run_before: Counter[str] = Counter()
"""How many schedules of each name this process has run beyond a peek."""


@dataclass(slots=True)
class _StepSlots:
    """One step over several lanes. It stands for a task's stretch, to give the cursor after it.

    ``start`` is where the run began, and ``stop`` is the number of slots that are gone after the
    step.
    """

    start: MultiLaneCursor
    stop: int
    progress_by_lane: dict[int, LaneProgress | None]
    has_batch: bool
    """Whether a lane of this rank's has a batch in the step."""
    has_later: bool
    """Whether a lane of this rank's has a batch after the step."""
    steps: int = 0
    last: bool = False

    def cursor(self, _: int) -> Cursor:
        """Return the position after the step, as ``Stretch.cursor`` does."""
        if self.last:
            return Cursor(self.start.epoch + 1)
        marks, ended = dict(self.start.marks), dict(self.start.ended)
        for lane, progress in self.progress_by_lane.items():
            if progress is not None and (mark := cursor_at(progress)) is not None:
                marks[lane] = mark
            elif progress is not None:
                ended[lane] = progress[0].step + 1 - progress[-1]
                marks.pop(lane, None)
        return replace(self.start, unit=self.stop, steps=self.steps, marks=marks, ended=ended)


class StreamSchedule(PlainSchedule):
    """The schedule of a Stream, over a pipeline that has its number of lanes."""

    def __init__(self, pipeline: Pipeline, options: LoaderOptions, place: RankPlace) -> None:
        super().__init__(pipeline, place, pipeline.lanes)
        self.flow: Flow = planning_flow(pipeline)
        self._options = options
        self._place = place
        self._takeover: Takeover | None = None
        self._steps_given = 0
        self._new_left_out: dict[object, LeftOut] = {}
        self._steps: tuple[Cursor, int] | None = None

    @classmethod
    def of(
        cls, pipeline: Pipeline, options: LoaderOptions, place: RankPlace, lanes: int | None = None
    ) -> Self:
        if lanes is None and pipeline.order.shuffled:
            lanes = pipeline.order.lanes or lanes_for(
                place.world_size, ordered_flow(pipeline).shard_count
            )
        return cls(with_lanes(pipeline, lanes or 1), options, place)

    @classmethod
    def runner(cls, pipeline: Pipeline, options: LoaderOptions) -> Runner:
        template = replace(pipeline, source=worker_template(pipeline.source))
        job = BatchJob(template, options.skip, ordered_flow(pipeline).datasets_by_id)
        return Runner(job, options.settings)

    @classmethod
    def dump(
        cls,
        pipeline: Pipeline,
        schedule_of: Callable[[], Self],
        cursor: Cursor,
        skipped: SavedSkips,
        gather: bool,
    ) -> dict[str, str]:
        schedule = schedule_of()
        cursor = schedule._gather_cursor(cursor) if gather else cursor
        flow, description = schedule.flow, schedule.description
        if schedule._takeover is None and not isinstance(description.get("stop"), int):
            cursor = without_tallies(cursor)
        return StreamState.at(cursor, flow, description, schedule.lanes, skipped).dump()

    @classmethod
    def parse(cls, saved: object) -> StreamState:
        return StreamState.parse(saved)

    @classmethod
    def load(
        cls, pipeline: Pipeline, options: LoaderOptions, state: StreamState
    ) -> tuple[int, Cursor]:
        check_lanes(pipeline, state.lanes)
        alone = cls.of(pipeline, options, RankPlace(), state.lanes)
        return state.lanes, load_cursor(state, alone.flow, alone.description, alone._current_lanes)

    @classmethod
    def units_gone(cls, pipeline: Pipeline, cursor: Cursor) -> int:
        each = (pipeline.size or 1) if isinstance(cursor, MultiLaneCursor) else 1
        return (cursor.unit + cursor.units) * each

    @classmethod
    def is_outdated(cls, cursor: Cursor) -> bool:
        marks = cursor.marks.values() if isinstance(cursor, MultiLaneCursor) else [cursor]
        return any(isinstance(mark, LaneCursor) and mark.uncut == UNCUT for mark in marks)

    def following(self, earlier: Earlier) -> Self:
        after = type(self)(self.pipeline, self._options, self._place)
        after._takeover = Takeover(self.pipeline, self.flow, self.description, earlier)
        return after

    def first_cursor(self, epoch: int) -> Cursor:
        mark = self._first_mark(0, epoch) if self.lanes == 1 else None
        return mark or Cursor(epoch)

    def _first_mark(self, number: int, epoch: int) -> LaneCursor | None:
        """Return the cursor at which a lane begins an epoch, or None if it has ended already."""
        if self._takeover is None:
            return LaneCursor(epoch)
        mark = self._takeover.start(number).mark
        if mark is None or self.lanes == 1:
            return mark
        return replace(mark, phase=0, first=self._lane(number).step(mark))

    def founding_rest(self) -> Rest | None:
        """Return what a Dataset had left of this epoch when it became a source of this mixture."""
        return None if self._takeover is None else self._takeover.rest

    def lane_at(
        self, number: int, cursor: Cursor, replay: bool
    ) -> tuple[StreamLane, LaneCursor] | None:
        """Return a lane and its position at a cursor, or None if it has ended.

        With ``replay``, such a lane is read again for the position after its last batch.
        """
        if self._single_lane is not None:
            mark = cursor if isinstance(cursor, LaneCursor) else LaneCursor(cursor.epoch)
            return self._single_lane, mark
        start = cursor if isinstance(cursor, MultiLaneCursor) else MultiLaneCursor(cursor.epoch)
        with closing(self._reader(number, start)) as reader:
            reader.advance_to(start.phase, self._slots_of(start.unit, number))
        if (reached := reader.cursor) is not None:
            return reader.lane, reached
        if not replay:
            return None
        if (first := start.marks.get(number) or self._first_mark(number, start.epoch)) is None:
            assert self._takeover is not None
            return self._takeover.lane_before(number, replay)
        for task in reader.lane.tasks(first):
            if task.last:
                first = replace(task.stretch, last=False).cursor(task.dealt)  # type: ignore[assignment]
        return reader.lane, first

    def is_ahead(self, key: Any, cursor: Cursor) -> bool:
        if not isinstance(cursor, MultiLaneCursor):
            return super().is_ahead(key, cursor)
        return key[0] not in cursor.ended and super().is_ahead(
            key[1], cursor.marks.get(key[0], cursor)
        )

    def gathered(self, state: str) -> str:
        if self.lanes == 1 or '"spread":{' not in state:
            return state
        parsed = StreamState.parse({envelope.KEY: state})
        assert parsed.spread is not None
        parsed.spread = self._gather_cursor(parsed.spread, digest(parsed.pipeline))  # type: ignore[assignment]
        return parsed.encode()

    def _gather_cursor(self, cursor: Cursor, leg: str = "") -> Cursor:
        """Return the cursor with every rank's lanes in it. All ranks must ask, after the same step."""
        store = group_store(self.world_size)
        if not isinstance(cursor, MultiLaneCursor) or store is None:
            return cursor
        key = f"{self.key}/state/{cursor.epoch}/{cursor.steps}/{leg}"
        marks: dict[int, LaneCursor] = {}
        ended: dict[int, int] = {}
        try:
            store.set(f"{key}/{self.rank}", msgspec.json.encode(self._rank_part(cursor)))
            for rank in range(self.world_size):
                part = msgspec.json.decode(store.get(f"{key}/{rank}"), type=MultiLaneCursor)
                marks, ended = marks | part.marks, ended | part.ended
        except RuntimeError:
            raise StateError(
                "Another rank has not given its part of the state. Call state_dict(gather=True) on "
                "every rank, after the same step."
            ) from None
        return replace(cursor, marks=dict(sorted(marks.items())), ended=dict(sorted(ended.items())))

    @cached_property
    def _single_lane(self) -> StreamLane | None:
        return self._lane(0, self._place) if self.lanes == 1 else None

    def _lane(self, number: int, place: RankPlace = RankPlace()) -> StreamLane:  # noqa: B008
        settings = self._options.settings
        context = FlowContext(
            lane=number,
            lanes=self.lanes,
            skip=self._options.skip,
            run=stage_runner(settings),
            threads=settings.workers != 0,
            by_labels=self.pipeline.plans_by_labels,
        )
        budget, takeover = self._options.max_skipped, self._takeover
        if takeover is None:
            return StreamLane(self.pipeline, self.flow, context, place, budget)
        context = replace(context, founder=takeover.founder(number), earlier_sizes=takeover.sizes)
        opening = lambda: takeover.start(number).opening  # noqa: E731
        return StreamLane(self.pipeline, self.flow, context, place, budget, opening)

    @cached_property
    def description(self) -> dict[str, Any]:
        pipeline = self.pipeline
        sizes = {"batch size": pipeline.size, "drop_last": pipeline.drop_last}
        rules = {f"overflow of {name}": rule for name, rule in pipeline.overflows}
        return (
            self.flow.describe()
            | pipeline.batcher.describe()
            | ({} if pipeline.limits is None else pipeline.limits.describe())
            | ({} if pipeline.copies == 1 else {"copies": pipeline.copies})
            | rules
            | (sizes if self.lanes > 1 else {})
        )

    def sampled_facts(self) -> dict[str, Any]:
        rows = " ".join(self.flow.digest_first_rows())
        return {"the digest of a generator's first row": rows} if rows else {}

    @cached_property
    def _name(self) -> str:
        facts = self.lanes, self._options.skip, self._takeover is not None
        return digest(self.description, self.flow.code_outlines, *facts)

    @cached_property
    def key(self) -> str:
        """The key under which the ranks of this schedule find each other in the group's store.

        Two schedules may differ in code that can't be seen into, so they are also counted as they are
        run.
        """
        return f"packhorse/{self._name}/{_run_before[self._name]}"

    def step(self, cursor: Cursor) -> int:
        if self._single_lane is not None:
            return self._single_lane.step(cursor)
        return cursor.steps if isinstance(cursor, MultiLaneCursor) else 0

    def steps(self, origin: Cursor) -> int:
        if not self.flow.sized or self._single_lane is None:
            raise NoLengthError(
                "A stream has no length, and no batch at a given step: neither is known until it has "
                "been read. Loop over it, or use loader.take(steps); .cache() makes a Dataset of it."
            )
        if self._steps is None or self._steps[0] != origin:
            lane, described = self._single_lane, None if self._takeover else self.description
            self._steps = origin, lane.steps_of(origin, count_units(lane, origin, described))
        return self._steps[1]

    def _cursor_before(self, origin: Cursor, step: int) -> Cursor:
        cursor = origin if step >= self.step(origin) else Cursor(origin.epoch)
        with closing(self.tasks(cursor)) as tasks:
            for task in itertools.islice(tasks, step - self.step(cursor)):
                cursor = task.cursor_after
        return cursor

    def tasks(self, cursor: Cursor) -> Generator[Task, None, None]:
        assert self._single_lane is not None
        return self._single_lane.tasks(cursor)

    def left_out(self, stretch: Any) -> dict[object, LeftOut]:
        if self._single_lane is not None:
            return self._single_lane.left_out(stretch)
        fresh, self._new_left_out = self._new_left_out, {}
        return fresh

    def leftovers(self, cursor: Cursor) -> dict[object, LeftOut]:
        lane = self._single_lane
        return self.left_out(None) if lane is None else lane.latest_left_out

    @cached_property
    def _totals(self) -> SourceTotals | None:
        counter, single = SourceCounter.of(self.pipeline, self.flow), self._single_lane
        lane_of = self._lane if single is None else lambda _: single
        if counter is None:
            return None
        return SourceTotals(self.pipeline, self.flow, counter, self.lanes, lane_of)

    def source_totals(self, progress: LanePlace) -> tuple[dict[str, SourceTotal], str]:
        if self._totals is None:
            return {}, ""
        at: Any = progress if isinstance(progress, Cursor) else progress[0]
        if self._single_lane is not None:
            return self._totals.at(at.epoch, {0: progress})
        start = at.start if isinstance(at, _StepSlots) else at
        start = start if isinstance(start, MultiLaneCursor) else MultiLaneCursor(start.epoch)
        places: dict[int, LanePlace] = {}
        for lane in self._rank_lanes(start.unit):
            if isinstance(at, _StepSlots) and (moved := at.progress_by_lane.get(lane)) is not None:
                places[lane] = moved[0].stretch, moved[0].dealt
            elif (mark := self._current_mark(start, lane)) is not None:
                places[lane] = mark
        return self._totals.at(start.epoch, places)

    def _current_mark(self, cursor: MultiLaneCursor, lane: int) -> Cursor | None:
        """Return where a lane is at a cursor, unless it would have to be read to find that."""
        if lane not in cursor.marks and self._takeover is not None:
            return None
        mark = cursor.marks.get(lane, LaneCursor(cursor.epoch))
        batches = self._lane(lane).step(mark) - mark.first
        here = cursor.phase, self._slots_of(cursor.unit, lane)
        return mark if (mark.phase, batches) == here else None

    def results(self, runner: Runner, cursor: Cursor) -> _Results:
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

    def _one_epoch(self, runner: Runner, cursor: Cursor) -> _Results:
        """Yield this rank's tasks and their results, from a cursor to the end of its epoch."""
        if self._single_lane is not None:
            with closing(self._single_lane.tasks(cursor)) as tasks:
                yield from runner.run(tasks)
            return
        start = cursor if isinstance(cursor, MultiLaneCursor) else MultiLaneCursor(cursor.epoch)
        store = group_store(self.world_size)
        key = f"{self.key}/{start.epoch}"
        with ExitStack() as stack:

            @cache
            def reader(lane: int) -> LaneReader:
                return stack.enter_context(closing(self._reader(lane, start)))

            following: MultiLaneCursor | None = start
            while (phase := following) is not None:
                count_lane = partial(self._count_lane, reader, phase)
                counts = LaneCounts(store, f"{key}/{phase.phase}", count_lane)
                with closing(self._slot_tasks(reader, phase, counts)) as tasks:
                    following = yield from self._kept_steps(runner, tasks, phase, counts)

    def _rank_lanes(self, slots: int) -> list[int]:
        """Return the lanes that this rank reads, in a run that began after so many slots."""
        every = math.gcd(self.lanes, self.world_size)
        return list(range((slots + self.rank) % every, self.lanes, every))

    def _rank_part(self, cursor: MultiLaneCursor) -> MultiLaneCursor:
        """Return a cursor with only the lanes that this rank reads."""
        lanes = self._rank_lanes(cursor.unit)
        marks = {lane: cursor.marks[lane] for lane in lanes if lane in cursor.marks}
        ended = {lane: cursor.ended[lane] for lane in lanes if lane in cursor.ended}
        return replace(cursor, marks=marks, ended=ended)

    def _current_lanes(self, cursor: MultiLaneCursor) -> list[int]:
        """Return the lanes whose positions in a cursor are up to date."""
        lane = self._lane(0)
        return [
            number
            for number in range(self.lanes)
            if number in cursor.ended
            or lane.step(cursor.marks.get(number, Cursor(0))) == self._slots_of(cursor.unit, number)
        ]

    def _slots_of(self, slots: int, lane: int) -> int:
        """Return how many of the first slots are a lane's."""
        return -(-(slots - lane) // self.lanes)

    def _reader(self, number: int, start: MultiLaneCursor) -> LaneReader:
        """Return a reader of a lane from its saved position."""
        lane = self._lane(number)
        if number in start.ended:
            return LaneReader(lane, None, False, start.phase, start.ended[number])
        mark = start.marks.get(number) or self._first_mark(number, start.epoch)
        return LaneReader(lane, mark, self.flow.scheduled and not (mark and mark.uncut == UNCUT))

    def _count_lane(
        self, reader: Callable[[int], LaneReader], start: MultiLaneCursor, lane: int
    ) -> Iterator[BatchCount]:
        """Read a lane only to count it, and yield its number of batches in a phase as that grows.

        Lane ``n + lanes`` stands for the later phases of lane ``n``, and has a batch if they do.
        """
        counted = reader(lane % self.lanes)
        counted.advance_to(start.phase, 0)
        while lane < self.lanes:
            yield counted.count
            counted.take()
        counted.finish_phase()
        yield int(not counted.ended), True

    def _slot_tasks(
        self, reader: Callable[[int], LaneReader], start: MultiLaneCursor, counts: LaneCounts
    ) -> Generator[Task, None, None]:
        """Yield this rank's task for each step, for ever.

        One whose plan is empty may be a filler, or past the end.
        """
        world, lanes = self.world_size, self.lanes
        readers = {lane: reader(lane) for lane in self._rank_lanes(start.unit)}
        published: dict[int, object] = {}

        def publish(lane: int) -> None:
            """Tell the other ranks and the stats of each stretch, and of the end."""
            each = readers[lane]
            stretch = each.upcoming.stretch if each.upcoming else None
            if lane in published and published[lane] is stretch:
                return
            published[lane] = stretch
            counts.post(lane, each.count)
            if stretch is None and self.flow.scheduled:
                counts.post(lane + lanes, (int(not each.ended), True))
            lost = each.lane.latest_left_out if stretch is None else each.lane.left_out(stretch)
            self._new_left_out |= {(lane, key): found for key, found in lost.items()}

        for lane, each in readers.items():
            each.advance_to(start.phase, self._slots_of(start.unit, lane))
            publish(lane)
        every = lanes // len(readers)
        for first in itertools.count(start.unit, world):
            found, stop = {}, first + world
            for slot in range(first + self.rank % every, stop, every):
                found[slot] = readers[slot % lanes].take()
                publish(slot % lanes)
            progress = {lane: each.progress for lane, each in readers.items()}
            has_later = any(each.upcoming for each in readers.values())
            slots: Any = _StepSlots(start, stop, progress, any(found.values()), has_later)
            task = Task(_EMPTY_PLAN, start.epoch, first // world, None, slots, 0, False)
            if (mine := found[first + self.rank]) is not None:
                task.plan, task.window_rows = mine.plan, mine.window_rows
                task.late_columns = mine.late_columns
            yield task

    def _kept_steps(
        self, runner: Runner, tasks: Iterator[Task], start: MultiLaneCursor, counts: LaneCounts
    ) -> Generator[tuple[Task, Collated], None, MultiLaneCursor | None]:
        """Yield the steps of a phase in which any rank has a batch, and return the next phase's start.

        Fillers complete the last optimiser step, and after the last phase the result is None. The
        other ranks are asked only here, so that no prefetch waits for a step.
        """
        others = set(range(self.lanes)).difference(self._rank_lanes(start.unit))

        def any_between(first: int, stop: int) -> bool:
            wanted = {lane: self._slots_of(first, lane) for lane in others}
            return counts.has_any({k: v for k, v in wanted.items() if v < self._slots_of(stop, k)})

        def any_later() -> bool:
            later = dict.fromkeys(range(self.lanes, 2 * self.lanes), 0)
            return self.flow.scheduled and counts.has_any(later)

        def while_reading() -> Iterator[Task]:
            for task in tasks:
                yield task
                if not task.stretch.has_later:  # type: ignore[attr-defined]
                    return

        step, world = start.steps, self.world_size
        rest = ((task, None) for task in tasks)
        for task, collated in itertools.chain(runner.run(while_reading()), rest):
            slots: _StepSlots = task.stretch  # type: ignore[assignment]
            first = slots.stop - world
            if not slots.has_batch and not any_between(first, slots.stop):
                if slots.has_later or any_between(first, 2**62):
                    continue
                if any_later():
                    return replace(start, unit=first, steps=step).entering(start.phase + 1)
                if step % self.accumulate == 0:
                    break
            step, self._steps_given = step + 1, self._steps_given + 1
            _run_before[self._name] += self._steps_given == 3
            may_end = step % self.accumulate == 0 and not slots.has_later
            slots.steps = step
            slots.last = may_end and not any_between(slots.stop, 2**62) and not any_later()
            if task.window_rows is None:
                collated = self.pipeline.make(_EMPTY_PLAN, task.epoch, Trace())
            assert collated is not None
            yield replace(task, step=step - 1, last=slots.last), collated
        return None
