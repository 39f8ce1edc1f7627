"""What a Loader needs of slices and patches, whose scans are opened apart from their batches."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from packhorse.errors import PipelineError, StateError
from packhorse.loader import state as states
from packhorse.loader.indexed import Indexed, Place
from packhorse.loader.prefetcher import Opening
from packhorse.loader.schedule import Schedule, Task
from packhorse.loader.state import SavedSkips
from packhorse.messages import count
from packhorse.plan.blocks import OPEN_BLOCKS, BlockShuffle
from packhorse.plan.deal import Cursor
from packhorse.plan.whole import WholeBlocks
from packhorse.workers.runner import Runner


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
        self, schedule: Callable[[], Any], cursor: Cursor, skipped: SavedSkips, gather: bool
    ) -> dict[str, str]:
        return states.DatasetState.at(
            cursor, self.pipeline.description, schedule().lanes, skipped
        ).dump()

    def load(self, saved: object, remix: bool) -> tuple[int | None, Cursor, SavedSkips]:
        lanes, cursor, skipped = super().load(saved, remix)
        return lanes if cursor.unit + cursor.units else None, cursor, skipped
