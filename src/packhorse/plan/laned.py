"""Packs of data in blocks, laid out so that each rank reads only the blocks of its own lane.

A window is some blocks for each lane. Each block is packed by itself, so the window's packs lie in
the order of its blocks. They are cut into one run for each lane, and a run's packs are shuffled into
that lane's batches. Neighbouring lanes share the block in which a cut falls.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from packhorse.plan.batchers import Packer
from packhorse.plan.blocks import BlockShuffle
from packhorse.plan.epoch import Epoch
from packhorse.plan.keys import derive, words_at
from packhorse.plan.overflow import LeftOut
from packhorse.plan.pack_counts import count_packs
from packhorse.plan.permutation import Permutation
from packhorse.plan.plan import PackPlan, Plan
from packhorse.util.arrays import Array, Ints, offsets_of, runs

_MOST_ROWS = 1 << 22
"""A window has fewer blocks for each lane where it would have more rows than this."""
_LEAST_PACKS = 128
"""Blocks that make fewer are packed together, since each packing leaves one pack part empty."""
_AT_ONCE = 32
"""A window is worked on by so many blocks or packings, as it may have millions of rows."""

_Packed: TypeAlias = tuple[Array, list[Array]]
"""How many spans some packs have; and their rows, draws, starts and lengths in narrow types."""


@dataclass(frozen=True)
class _BlockLine:
    """The function from positions to rows for blocks that are laid end to end.

    ``starts`` has the first row of each block, and ``positions`` the position at which it begins.
    """

    starts: Ints
    positions: Ints

    def __call__(self, positions: Ints) -> Ints:
        blocks = np.searchsorted(self.positions, positions, side="right") - 1
        return np.asarray(self.starts[blocks] + positions - self.positions[blocks])

    def rows(self, first: int, stop: int) -> Ints:
        """Return all the rows of some blocks."""
        return runs(self.starts[first:stop], np.diff(self.positions[first : stop + 1]))


@dataclass(frozen=True, kw_only=True, eq=False)
class BlockRuns(BlockShuffle):
    """The order of permuted blocks laid end to end. ``LanedEpoch`` mixes them, once they are packed."""

    @property
    def most_open(self) -> int:
        # A window may be nearly twice the usual, and a run may begin and end within a packing.
        return 4 * self.open_blocks

    def epoch(self, size: int, epoch: int) -> _BlockLine:
        blocks = len(self.bounds) - 1
        order = Permutation(blocks, derive(self.seed, "runs", epoch, blocks))(np.arange(blocks))
        return _BlockLine(self.bounds[order], offsets_of(np.diff(self.bounds)[order]))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"order": "packed blocks"}


class LanedEpoch(Epoch):
    """An epoch of packs in which each lane's batches come from that lane's own blocks.

    Where a pack stands in its window depends on how many came before, but what it holds does not.
    """

    _order: BlockRuns
    _batcher: Packer
    rows_at: _BlockLine

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        order = self._order
        self._blocks = blocks = len(order.bounds) - 1
        affordable = _MOST_ROWS * blocks // (order.lanes * max(1, self.draws))
        self._blocks_per_lane = min(order.open_blocks, max(2, affordable))
        self.windows = max(1, blocks // (order.lanes * self._blocks_per_lane))
        self._counted: dict[int, tuple[list[_Packed], LeftOut]] = {}

    def _blocks_in(self, window: int) -> tuple[int, int]:
        return self._blocks * window // self.windows, self._blocks * (window + 1) // self.windows

    def _packs(self, window: int) -> tuple[list[_Packed], LeftOut]:
        """Return a window's packs in the order of its blocks, and what they leave out."""
        first, stop = self._blocks_in(window)
        key = derive(self._order.seed, "window", self.number, window)
        cuts, line = list(self._cuts(first, stop)), self.rows_at
        packed, left_out = [], Counter[str]()
        for done in range(0, len(cuts) - 1, _AT_ONCE):
            blocks, plans = cuts[done : done + _AT_ONCE + 1], []
            rows, bounds = line.rows(blocks[0], blocks[-1]), line.positions[blocks]
            sort_keys = words_at(key, np.arange(bounds[0], bounds[-1]) - line.positions[first])
            for number, (begin, end) in enumerate(pairwise((bounds - bounds[0]).tolist()), done):
                order = begin + np.argsort(sort_keys[begin:end])
                # Only balancing needs a key for more than the order, which dealing decides here.
                packing_key = (
                    derive(key, "packing", number) if self._batcher.method == "balanced" else None
                )
                plan, lost = self._plan_rows(Plan(rows[order], bounds[0] + order), packing_key)
                plans.append(plan)
                left_out.update(lost)
            packs = PackPlan.join(plans)
            fields = packs.rows, packs.draws, packs.starts, packs.lengths
            packed.append((_narrow(np.diff(packs.bounds)), list(map(_narrow, fields))))
        return packed, left_out

    def _first_draw(self, window: int) -> int:
        return int(self.rows_at.positions[self._blocks_in(window)[0]])

    def _cuts(self, first: int, stop: int) -> Iterator[int]:
        """Yield the first of each run of blocks that are packed together, and then ``stop``."""
        line, least = self.rows_at, _LEAST_PACKS * self._batcher.length
        yield (begun := first)
        tokens = 0
        for start in range(first, stop, _AT_ONCE):
            bounds = line.positions[start : min(start + _AT_ONCE, stop) + 1]
            rows = self.real(line.rows(start, start + len(bounds) - 1))
            before = offsets_of(self._lengths_of(rows))
            for end, more in enumerate(np.diff(before[bounds - bounds[0]]).tolist(), start + 1):
                if (tokens := tokens + more) >= least or end in (
                    stop,
                    begun + self._blocks_per_lane,
                ):
                    yield (begun := end)
                    tokens = 0

    def _places(self, window: int, unit: int, count: int) -> Ints:
        """Return where each pack goes: to each lane's places in a random order, lane after lane."""
        order, key = self._order, derive(self._order.seed, "places", self.number, window)
        lanes = _narrow(np.arange(unit, unit + count) // order.size % order.lanes)
        places = np.argsort(lanes, kind="stable")
        for slots in np.split(places, np.cumsum(np.bincount(lanes))[:-1]):
            slots[:] = slots[np.argsort(words_at(key, slots))]
        return places

    def _deal(self, window: int, unit: int) -> tuple[Plan, LeftOut]:
        """Return the plan of a window that ``unit`` packs come before, and what it leaves out."""
        counted, self._counted = self._counted, {}
        packed, left_out = counted[window] if window in counted else self._packs(window)
        counts = offsets_of(np.array([len(sizes) for sizes, _ in packed]))
        places = np.split(self._places(window, unit, counts[-1]), counts[1:-1])
        bounds = np.zeros(counts[-1] + 1, np.int64)
        for slots, (sizes, _) in zip(places, packed, strict=True):
            bounds[1:][slots] = sizes
        np.cumsum(bounds, out=bounds)
        rows, draws, starts, lengths = fields = [np.empty(bounds[-1], np.int64) for _ in range(4)]
        for slots, (sizes, narrow) in zip(places, packed, strict=True):
            spans = runs(bounds[slots], sizes.astype(np.int64))
            for field, values in zip(fields, narrow, strict=True):
                field[spans] = values
        return PackPlan(rows, draws, starts, lengths, bounds), left_out

    def _plan_window(self, window: int) -> tuple[Plan, LeftOut]:
        return self._deal(window, int(self._units_before[window]) if self._order.lanes > 1 else 0)

    def plans(self, first: int, unit: int) -> Iterator[tuple[int, Plan, LeftOut, bool]]:
        for window in range(first, self.windows):
            plan, left_out = self._deal(window, unit)
            yield window, plan, left_out, window + 1 == self.windows
            unit += len(plan)
            del plan

    def count_window(self, window: int) -> int:
        if (packer := self._countable) is None:
            return sum(len(sizes) for sizes, _ in self._packs(window)[0])
        cuts, line, packs = list(self._cuts(*self._blocks_in(window))), self.rows_at, 0
        for done in range(0, len(cuts) - 1, _AT_ONCE):
            blocks = cuts[done : done + _AT_ONCE + 1]
            lengths, bounds = (
                self._lengths_of(line.rows(blocks[0], blocks[-1])),
                line.positions[blocks],
            )
            packs += count_packs(packer, lengths, bounds - bounds[0])
        return packs

    def _count_by_planning(self) -> Ints:
        # Backwards, so that the packs left at hand are those that iterating starts with.
        counts = np.empty(self.windows, np.int64)
        for window in reversed(range(self.windows)):
            packed, left_out = self._packs(window)
            counts[window] = sum(len(sizes) for sizes, _ in packed)
        self._counted = {0: (packed, left_out)}
        return counts


def _narrow(values: Ints) -> Array:
    return values.astype(np.min_scalar_type(values.max(initial=0)))
