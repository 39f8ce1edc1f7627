"""What a Loader needs of a Stream."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from packhorse.loader.batches import Batches
from packhorse.loader.indexed import Indexed, Place
from packhorse.loader.state import SavedSkips
from packhorse.plan.blocks import lanes_for
from packhorse.plan.deal import Cursor


class Streamed(Indexed):
    """It imports what streams need only when there is one."""

    @property
    def _has_lanes(self) -> bool:
        return self.pipeline.order.shuffled

    def job(self) -> Batches:
        from packhorse.streams.build import hollow, ordered

        pipeline = replace(self.pipeline, source=hollow(self.pipeline.source))
        return Batches(pipeline, self.options[1], ordered(self.pipeline).known_by_id)

    def schedule(self, place: Place, lanes: int | None) -> Any:
        from packhorse.loader.streams.schedule import StreamSchedule
        from packhorse.streams.build import ordered

        if lanes is None and self._has_lanes:
            asked = getattr(self.pipeline.order, "lanes", None)
            lanes = asked or lanes_for(place[1], ordered(self.pipeline).shards)
        return StreamSchedule(self._with_lanes(lanes or 1), place, self.options)

    def dump(
        self, schedule: Callable[[], Any], cursor: Cursor, skipped: SavedSkips, gather: bool
    ) -> dict[str, str]:
        from packhorse.loader.streams import state

        cursor = state.gathered(schedule(), cursor) if gather else cursor
        return state.dump(schedule(), cursor, skipped)

    def load(self, saved: object, remix: bool) -> tuple[int, Cursor, SavedSkips]:
        from packhorse.loader.streams import state

        parsed = state.StreamState.parse(saved)
        self._check_lanes(parsed.lanes)
        cursor = state.cursor_of(parsed, self.schedule((0, 1, 1), parsed.lanes), remix)
        return parsed.lanes, cursor, parsed.skipped
