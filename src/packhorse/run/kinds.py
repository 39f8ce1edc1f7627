"""What a Loader does differently for a Dataset and for a Stream: jobs, schedules and states."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Batcher
from packhorse.plan.blocks import BlockShuffle, lanes_for
from packhorse.plan.deal import Cursor
from packhorse.run import state as states
from packhorse.run.batches import Batches
from packhorse.run.schedule import Schedule
from packhorse.run.workers.runner import Settings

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

    @property
    def _blocks(self) -> BlockShuffle | None:
        """The order, if it can have lanes: that needs batches of a known number of rows."""
        order = self.pipeline.ordering
        return (
            order
            if isinstance(order, BlockShuffle) and self.pipeline.batcher == Batcher()
            else None
        )

    def _with_lanes(self, lanes: int) -> Pipeline:
        return self.pipeline if lanes == 1 else replace(self.pipeline, lanes=lanes)

    def schedule(self, place: Place, lanes: int | None) -> Schedule:
        """The schedule of one rank, with the lanes of a state or else the usual ones."""
        if (order := self._blocks) is None:
            return Schedule(self.pipeline, *place)
        asked = getattr(self.pipeline.order, "lanes", None)
        lanes = lanes or asked or lanes_for(place[1], len(order.bounds) - 1)
        own = lanes // math.gcd(lanes, place[1])
        self.pipeline.source.root.keep_open(own * (order.open_blocks + 2))
        return Schedule(self._with_lanes(lanes), *place)

    def dump(self, schedule: Callable[[], Any], cursor: Cursor, gather: bool) -> dict[str, str]:
        """The state at a cursor."""
        lanes = 1 if self._blocks is None else schedule().lanes
        return states.dump(self._with_lanes(lanes).description, lanes, cursor)

    def load(self, saved: object, remix: bool) -> tuple[int, Cursor]:
        """The lanes and the cursor of a state of this pipeline."""
        state = states.parse(saved)
        description = self._with_lanes(state.lanes).description
        self._check_lanes(state.lanes)
        if state.pipeline != description:
            raise states.another_pipeline(state.pipeline, description)
        return state.lanes, state.cursor

    def _check_lanes(self, lanes: int) -> None:
        asked = getattr(self.pipeline.order, "lanes", None)
        if asked not in (None, lanes) and self._has_lanes:
            raise states.another_pipeline({"lanes": lanes}, {"lanes": asked})

    @property
    def _has_lanes(self) -> bool:
        return self._blocks is not None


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

    def dump(self, schedule: Callable[[], Any], cursor: Cursor, gather: bool) -> dict[str, str]:
        from packhorse.run.streams import state

        return state.dump(schedule(), state.gathered(schedule(), cursor) if gather else cursor)

    def load(self, saved: object, remix: bool) -> tuple[int, Cursor]:
        from packhorse.run.streams import state

        parsed = state.parse(saved)
        self._check_lanes(parsed.lanes)
        return parsed.lanes, state.cursor_of(parsed, self.schedule((0, 1, 1), parsed.lanes), remix)


def kind_of(pipeline: Pipeline, options: tuple[Settings, bool, int]) -> Indexed:
    """The kind for a pipeline."""
    return (Streamed if hasattr(pipeline.source.root, "flow") else Indexed)(pipeline, options)
