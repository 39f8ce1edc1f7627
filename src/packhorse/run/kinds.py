"""What a Loader does differently for a Dataset, scans and a Stream: jobs, schedules and states."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packhorse.errors import PipelineError, StateError
from packhorse.messages import count
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Batcher
from packhorse.plan.blocks import OPEN_BLOCKS, BlockShuffle, lanes_for
from packhorse.plan.deal import Cursor
from packhorse.plan.laned import BlockRuns
from packhorse.plan.whole import WholeBlocks
from packhorse.run import state as states
from packhorse.run.batches import Batches
from packhorse.run.opening import Opening
from packhorse.run.schedule import Schedule, Task
from packhorse.run.skips import Saved
from packhorse.run.workers.runner import Runner, Settings
from packhorse.sources.cut import Cut

_MOST_OPEN = 512

Place = tuple[int, int, int]
"""The rank, the world size, and the batches to an optimiser step."""


@dataclass(frozen=True)
class Indexed:
    """``options`` are the workers' settings, whether to skip what fails, and the most skips."""

    pipeline: Pipeline
    options: tuple[Settings, bool, int]

    def job(self) -> Batches:
        """What the workers run."""
        return Batches(self.pipeline, self.options[1])

    def runner(self) -> Runner:
        """What runs it."""
        return Runner(self.job(), self.options[0])

    @property
    def _blocks(self) -> BlockShuffle | None:
        """The order, if it can have lanes: that needs rows in batches of one size, or such packs."""
        order = self.pipeline.ordering
        even = self.pipeline.batcher == Batcher() or isinstance(order, BlockRuns)
        return order if isinstance(order, BlockShuffle) and even else None

    def _with_lanes(self, lanes: int) -> Pipeline:
        return self.pipeline if lanes == 1 else replace(self.pipeline, lanes=lanes)

    def schedule(self, place: Place, lanes: int | None) -> Schedule:
        """The schedule of one rank, with the lanes of a state or else the usual ones."""
        root, bounds = self.pipeline.source.root, self.pipeline.source.blocks
        if (order := self._blocks) is None:
            if bounds is not None and root.packs_by_block:  # A window's rows come in any order.
                spanned = self.pipeline.batcher.window * len(bounds) // max(1, int(bounds[-1]))
                root.keep_open(min(_MOST_OPEN, 2 * (spanned + OPEN_BLOCKS)))
            return Schedule(self.pipeline, *place)
        asked = getattr(self.pipeline.order, "lanes", None)
        lanes = lanes or asked or lanes_for(place[1], len(order.bounds) - 1)
        own = lanes // math.gcd(lanes, place[1])
        root.keep_open(own * order.most_open)
        return Schedule(self._with_lanes(lanes), *place)

    def dump(
        self, schedule: Callable[[], Any], cursor: Cursor, skipped: Saved, gather: bool
    ) -> dict[str, str]:
        """The state at a cursor."""
        lanes = 1 if self._blocks is None else schedule().lanes
        return states.dump(self._with_lanes(lanes).description, lanes, cursor, skipped)

    def load(self, saved: object, remix: bool) -> tuple[int | None, Cursor, Saved]:
        """The lanes, the cursor and the skipped steps of a state of this pipeline."""
        state = states.parse(saved)
        description = self._with_lanes(state.lanes).description
        self._check_lanes(state.lanes)
        if state.pipeline != description:
            raise states.another_pipeline(state.pipeline, description)
        return state.lanes, state.cursor, state.skipped

    def _check_lanes(self, lanes: int) -> None:
        asked = getattr(self.pipeline.order, "lanes", None)
        if asked not in (None, lanes) and self._has_lanes:
            raise states.another_pipeline({"lanes": lanes}, {"lanes": asked})

    @property
    def _has_lanes(self) -> bool:
        return self._blocks is not None


class _CutSchedule(Schedule):
    """``width`` blocks are open at a time."""

    width: int

    def tasks(self, cursor: Cursor) -> Generator[Task, None, None]:
        for task in super().tasks(cursor):
            if not len(task.plan.rows):
                task.model = self._last_row(task.epoch)
            yield task

    def _last_row(self, epoch: int) -> int:
        """This rank's last row, so that a filler opens no further block."""
        batcher, last = self._pipeline.batcher, len(self._pipeline.source) - 1
        if isinstance(batcher, WholeBlocks):
            return int(batcher.shares[self.rank][-1:].sum())
        # There are fillers only where each of the last batches is one row.
        position = max(0, last - (last - self.rank) % self.world_size)
        return int(self._epoch(epoch).rows_at(np.array([position]))[0])

    def made(self, runner: Runner, cursor: Cursor) -> Iterator[tuple[Task, Any]]:
        assert isinstance(runner, Opening)
        return runner.cutting(self._endless(cursor), self.width)


class Cutting(Indexed):
    """Rows that are cut from scans. Every rank has a lane, even where there are fewer scans."""

    def runner(self) -> Runner:
        return Opening(self.job(), self.options[0])

    def schedule(self, place: Place, lanes: int | None) -> Schedule:
        pipeline, world = self.pipeline, place[1]
        if isinstance(order := pipeline.ordering, BlockShuffle):
            asked = getattr(pipeline.order, "lanes", None)
            lanes = (lanes or asked or world) if self._has_lanes else 1
            width = order.open_blocks * (lanes // math.gcd(lanes, world))
        else:
            lanes, width = 1, OPEN_BLOCKS if pipeline.source.blocks is None else 1
        schedule = _CutSchedule(self._with_lanes(lanes), *place)
        schedule.width = width
        return schedule


class WholeScans(Cutting):
    """Its batches depend on the world size, which a state keeps as its lanes."""

    def schedule(self, place: Place, lanes: int | None) -> Schedule:
        if place[2] > 1:
            raise PipelineError("whole_scans= is for evaluation, so leave out accumulate=.")
        if lanes not in (None, place[1]):
            raise StateError(
                f"The state is from the middle of an epoch in which whole scans were dealt to "
                f"{count(lanes or 1, 'rank')}. Finish it on as many, or begin the epoch again."
            )
        batcher: Any = self.pipeline.batcher
        schedule = _CutSchedule(
            replace(self.pipeline, batcher=replace(batcher, ranks=place[1])), *place
        )
        schedule.lanes, schedule.width = place[1], 1
        return schedule

    def dump(
        self, schedule: Callable[[], Any], cursor: Cursor, skipped: Saved, gather: bool
    ) -> dict[str, str]:
        return states.dump(self.pipeline.description, schedule().lanes, cursor, skipped)

    def load(self, saved: object, remix: bool) -> tuple[int | None, Cursor, Saved]:
        lanes, cursor, skipped = super().load(saved, remix)
        return lanes if cursor.unit + cursor.units else None, cursor, skipped


class Streamed(Indexed):
    """It imports what streams need only when there is one."""

    @property
    def _has_lanes(self) -> bool:
        return self.pipeline.order.shuffled

    def job(self) -> Batches:
        from packhorse.flows.build import hollow, ordered

        pipeline = replace(self.pipeline, source=hollow(self.pipeline.source))
        return Batches(pipeline, self.options[1], ordered(self.pipeline).known_by_id)

    def schedule(self, place: Place, lanes: int | None) -> Any:
        from packhorse.flows.build import ordered
        from packhorse.run.streams.schedule import StreamSchedule

        if lanes is None and self._has_lanes:
            asked = getattr(self.pipeline.order, "lanes", None)
            lanes = asked or lanes_for(place[1], ordered(self.pipeline).shards)
        return StreamSchedule(self._with_lanes(lanes or 1), place, self.options)

    def dump(
        self, schedule: Callable[[], Any], cursor: Cursor, skipped: Saved, gather: bool
    ) -> dict[str, str]:
        from packhorse.run.streams import state

        cursor = state.gathered(schedule(), cursor) if gather else cursor
        return state.dump(schedule(), cursor, skipped)

    def load(self, saved: object, remix: bool) -> tuple[int, Cursor, Saved]:
        from packhorse.run.streams import state

        parsed = state.parse(saved)
        self._check_lanes(parsed.lanes)
        cursor = state.cursor_of(parsed, self.schedule((0, 1, 1), parsed.lanes), remix)
        return parsed.lanes, cursor, parsed.skipped


def kind_of(pipeline: Pipeline, options: tuple[Settings, bool, int]) -> Indexed:
    """The kind for a pipeline."""
    root = pipeline.source.root
    if isinstance(root, Cut):
        whole = isinstance(pipeline.batcher, WholeBlocks)
        return (WholeScans if whole else Cutting)(pipeline, options)
    return (Streamed if hasattr(root, "flow") else Indexed)(pipeline, options)
