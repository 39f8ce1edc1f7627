"""What a Loader needs of a Dataset: its job, its schedule and its state."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from packhorse.loader import state as states
from packhorse.loader.batches import Batches
from packhorse.loader.schedule import Schedule
from packhorse.loader.state import SavedSkips
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Batcher
from packhorse.plan.blocks import OPEN_BLOCKS, BlockShuffle, lanes_for
from packhorse.plan.deal import Cursor
from packhorse.plan.laned import BlockRuns
from packhorse.util.hashing import as_stored
from packhorse.workers.runner import Runner, Settings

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
        self, schedule: Callable[[], Any], cursor: Cursor, skipped: SavedSkips, gather: bool
    ) -> dict[str, str]:
        """The state at a cursor."""
        lanes = 1 if self._blocks is None else schedule().lanes
        return states.DatasetState.at(
            cursor, self._with_lanes(lanes).description, lanes, skipped
        ).dump()

    def load(self, saved: object, remix: bool) -> tuple[int | None, Cursor, SavedSkips]:
        """The lanes, the cursor and the skipped steps of a state of this pipeline."""
        state = states.DatasetState.parse(saved)
        description = as_stored(state.pipeline, self._with_lanes(state.lanes).description)
        self._check_lanes(state.lanes)
        relabelled = getattr(self.pipeline.source.root, "relabelled", False)
        then = state.pipeline.get("data")
        if relabelled and not self.pipeline.plans_by_labels and "~" not in str(then):
            # The first release's fingerprint covers values that are no longer made.
            description["data"] = then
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
