"""What a run has been handed of each source of its mixture, worked out when its stats are asked for."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cached_property
from typing import NamedTuple

import numpy as np

from packhorse.loader.streams.lane import LaneCursor, LaneStretch, StreamLane
from packhorse.loader.streams.lane_tally import LaneTally, SourceCounter
from packhorse.loader.tasks import is_epoch_start
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor, Stretch
from packhorse.plan.mix import SourceTotal
from packhorse.streams.base import Flow
from packhorse.streams.sizes import SourceSize, kept_tokens_of, size_of
from packhorse.streams.tallies import Counts, added, counts_before

LanePlace = tuple[Stretch, int] | Cursor
"""How many batches of a lane's latest stretch are gone, or else the cursor that it is still at."""


class _LaneTotal(NamedTuple):
    counts: Counts
    whole: bool
    """Whether it counts from the beginning of the epoch, and not from a resume."""
    sizes: Mapping[str, int]


class SourceTotals:
    """Adds up the tallies of a mixture's lanes, and keeps what was costly to find."""

    def __init__(
        self,
        pipeline: Pipeline,
        flow: Flow,
        counter: SourceCounter,
        lanes: int,
        lane_of: Callable[[int], StreamLane],
    ) -> None:
        self._pipeline, self._flow, self._counter = pipeline, flow, counter
        self._lanes, self._lane_of = lanes, lane_of
        self._bases: dict[int, tuple[object, Counts | None]] = {}
        self._unmoved: dict[int, tuple[Cursor, _LaneTotal | None]] = {}

    def at(self, epoch: int, places: Mapping[int, LanePlace]) -> tuple[dict[str, SourceTotal], str]:
        """Return the totals of all lanes, given the places of some, and what the totals cover."""
        found = [each for n, place in places.items() if (each := self._of_lane(n, place))]
        found = [each for each in found if each.whole] or found
        if not found:
            return {}, ""
        note = f"epoch {epoch:,}" + " since the resume" * (not found[0].whole) + ", on all ranks"
        if len(found) < self._lanes:
            note += f", estimated from {len(found):,} of {self._lanes:,} lanes"
        mixture, scale = self._counter.mixture, self._lanes / len(found)
        nothing: Counts = {name: (0, self._no_tokens(name)) for name in mixture.flows}
        counts: Counts = {}
        for lane in found:
            counts = added(counts, lane.counts)
        counts = counts or nothing
        amounts = {name: each[mixture.by_tokens] for name, each in counts.items()}
        whole, totals = sum(filter(None, amounts.values())), {}
        for name, (rows, tokens) in counts.items():
            amount, size = amounts[name] or 0, self._size(name, found, scale)
            totals[name] = SourceTotal(
                round(rows * scale),
                None if tokens is None else round(tokens * scale),
                amount / whole if whole else 0.0,
                amount * scale / size if size else None,
            )
        return totals, note

    def _no_tokens(self, name: str) -> int | None:
        size = self._sizes[name]
        return None if size is not None and size.tokens is None else 0

    @cached_property
    def _sizes(self) -> dict[str, SourceSize | None]:
        kept, flows = kept_tokens_of(self._pipeline), self._counter.mixture.flows
        return {name: size_of(name, flow, kept) for name, flow in flows.items()}

    def _size(self, name: str, found: list[_LaneTotal], scale: float) -> float | None:
        """Return an epoch of a source in what the mixture counts, if it is known or has been seen."""
        size = self._sizes.get(name)
        by_tokens = self._counter.mixture.by_tokens
        known = None if size is None else size.tokens if by_tokens else size.kept_rows
        if known or not all(name in each.sizes for each in found):
            return known
        return scale * sum(each.sizes[name] for each in found)

    def _of_lane(self, lane: int, place: LanePlace) -> _LaneTotal | None:
        if isinstance(place, Cursor):
            if lane not in self._unmoved or self._unmoved[lane][0] != place:
                self._unmoved[lane] = place, self._at_cursor(lane, place)
            return self._unmoved[lane][1]
        stretch, dealt = place
        assert isinstance(stretch, LaneStretch)
        assert stretch.tally is not None
        edge = int(stretch.plan.spans_before(stretch.cuts[np.array([dealt])])[0])
        tally = stretch.tally.plus(self._counter(stretch.window_rows, stretch.plan, edge), -1)
        if (base := self._base(lane, stretch.epoch, tally)) is None:
            return _LaneTotal(added(tally.counts, tally.earlier, -1), False, tally.sizes)
        return _LaneTotal(added(tally.counts, base), True, tally.sizes)

    def _at_cursor(self, lane: int, cursor: Cursor) -> _LaneTotal | None:
        """Count up to a cursor that was loaded, by planning the window that it lies in."""
        if is_epoch_start(cursor) and not (isinstance(cursor, LaneCursor) and cursor.tally):
            return _LaneTotal({}, True, {})
        dealer = self._lane_of(lane)
        with closing(dealer.tasks(cursor)) as tasks:
            task = next(tasks, None)
        if task is None:
            return None
        return self._of_lane(lane, (task.stretch, task.dealt - dealer.world_size))

    def _base(self, lane: int, epoch: int, tally: LaneTally) -> Counts | None:
        """Return what a lane had given before its tally began, or None if that is not known."""
        if tally.since is None:
            return {}
        if lane not in self._bases or self._bases[lane][0] != (epoch, tally.since):
            context = self._lane_of(lane).context_of(epoch)
            self._bases[lane] = (
                (epoch, tally.since),
                counts_before(self._flow, context, tally.since),
            )
        return self._bases[lane][1]
