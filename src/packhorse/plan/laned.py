"""Packs of data in blocks, laid out so that each rank reads only the blocks of its own lane.

A window is some blocks for each lane. Each block is packed by itself, so the window's packs lie in
the order of its blocks. They are cut into one run for each lane, and a run's packs are shuffled into
that lane's batches. Neighbouring lanes share the block in which a cut falls.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.arrays import Ints, offsets_of
from packhorse.plan.batchers import LeftOut, Packer
from packhorse.plan.blocks import BlockShuffle
from packhorse.plan.epoch import Epoch
from packhorse.plan.keys import derive, words
from packhorse.plan.permutation import Permutation
from packhorse.plan.plan import PackPlan, Plan

_MOST_ROWS = 1 << 22
"""A window has fewer blocks for each lane where it would have more rows than this."""
_LEAST_PACKS = 128
"""Blocks that make fewer are packed together, since each packing leaves one pack part empty."""


@dataclass(frozen=True, kw_only=True, eq=False)
class BlockRuns(BlockShuffle):
    """The permuted blocks end to end. ``LanedEpoch`` mixes them, once they are packed."""

    @property
    def most_open(self) -> int:
        # A window may be nearly twice the usual, and a run may begin and end within a packing.
        return 4 * self.open_blocks

    def line(self, epoch: int) -> tuple[Ints, Ints]:
        """The first row of each block in an epoch's order, and the position at which it begins."""
        blocks = len(self.bounds) - 1
        order = Permutation(blocks, derive(self.seed, "runs", epoch, blocks))(np.arange(blocks))
        return self.bounds[order], offsets_of(np.diff(self.bounds)[order])

    def epoch(self, size: int, epoch: int) -> Callable[[Ints], Ints]:
        starts, line = self.line(epoch)

        def rows_at(positions: Ints) -> Ints:
            blocks = np.searchsorted(line, positions, side="right") - 1
            return np.asarray(starts[blocks] + positions - line[blocks])

        return rows_at

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"order": "packed blocks"}


class LanedEpoch(Epoch):
    """Where a pack stands in its window depends on how many came before, but not what it holds."""

    _order: BlockRuns
    _batcher: Packer

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        order = self._order
        self._line = order.line(self.number)[1]
        self._blocks = blocks = len(self._line) - 1
        affordable = _MOST_ROWS * blocks // (order.lanes * max(1, self._draws))
        self._each = min(order.open_blocks, max(2, affordable))
        self.windows = max(1, blocks // (order.lanes * self._each))

    def _packs(self, window: int) -> tuple[PackPlan, LeftOut]:
        """A window's packs in the order of its blocks."""
        first, stop = (self._blocks * each // self.windows for each in (window, window + 1))
        key = derive(self._order.seed, "window", self.number, window)
        plans, left_out = [], Counter[str]()
        for number, drawn in enumerate(self._packings(first, stop, key)):
            # Only balancing needs a key for more than the order, which dealing decides here.
            keyed = self._batcher.method == "balanced"
            plan, lost = self._batched(drawn, derive(key, "packing", number) if keyed else None)
            plans.append(plan)
            left_out.update(lost)
        return PackPlan.join(plans), left_out

    def _packings(self, first: int, stop: int, key: int) -> Iterator[Plan]:
        """The rows that are packed together, shuffled."""
        line = self._line[first : stop + 1] - self._line[first]
        draws = self._line[first] + np.arange(line[-1])
        rows, luck = self.rows_at(draws), words(key, len(draws))
        tokens = offsets_of(self._lengths_of(rows))[line].tolist()
        begun, least = 0, _LEAST_PACKS * self._batcher.length
        for end in range(1, len(line)):
            if tokens[end] - tokens[begun] >= least or end in (len(line) - 1, begun + self._each):
                order = line[begun] + np.argsort(luck[line[begun] : line[end]])
                yield Plan(rows[order], draws[order])
                begun = end

    def _dealt(self, window: int, unit: int) -> tuple[Plan, LeftOut]:
        packs, left_out = self._packs(window)
        order, count = self._order, len(packs)
        lanes = (unit + np.arange(count)) // order.size % order.lanes
        # Each lane's places in a random order, one lane after the other.
        luck = words(derive(order.seed, "places", self.number, window), count)
        places = np.lexsort((luck, lanes))
        chosen = np.empty(count, np.int64)
        chosen[places] = np.arange(count)
        return packs.in_order(chosen), left_out

    def _window(self, window: int) -> tuple[Plan, LeftOut]:
        return self._dealt(window, int(self._units_before[window]) if self._order.lanes > 1 else 0)

    def plans(self, first: int, unit: int) -> Iterator[tuple[int, Plan, LeftOut, bool]]:
        for window in range(first, self.windows):
            plan, left_out = self._dealt(window, unit)
            yield window, plan, left_out, window + 1 == self.windows
            unit += len(plan)
            del plan

    @cached_property
    def _units_before(self) -> Ints:
        counts = [len(self._packs(window)[0]) for window in reversed(range(self.windows))]
        return offsets_of(np.array(counts[::-1]))
