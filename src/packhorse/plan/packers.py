"""Bin packing: lengths in, packs of indices out.

First-fit decreasing costs one stable sort, and for each item one search among the distinct
lengths. Greedy packing is a single pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from packhorse import checks
from packhorse.arrays import Ints
from packhorse.errors import DataError
from packhorse.jit import kernel


class Packs(Sequence[Ints]):
    """A sequence of index arrays, one a pack: pack ``p`` is ``items[bounds[p]:bounds[p + 1]]``."""

    def __init__(self, items: Ints, bounds: Ints) -> None:
        self.items = items
        self.bounds = bounds

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @overload
    def __getitem__(self, index: int) -> Ints: ...
    @overload
    def __getitem__(self, index: slice) -> list[Ints]: ...
    def __getitem__(self, index: int | slice) -> Ints | list[Ints]:
        if isinstance(index, slice):
            return [self[pack] for pack in range(len(self))[index]]
        pack = range(len(self))[index]
        return self.items[self.bounds[pack] : self.bounds[pack + 1]]

    def __repr__(self) -> str:
        return f"<{len(self):,} packs of {len(self.items):,} items>"


def pack_lengths(lengths: Any, capacity: int, *, method: str = "ffd") -> Packs:
    """Group items into packs whose lengths add up to at most ``capacity``.

    ``"ffd"`` (first-fit decreasing) wastes least. ``"greedy"`` keeps the items in order, and starts
    a new pack whenever the next one does not fit.

    >>> [pack.tolist() for pack in pack_lengths([2, 5, 4, 3], 7)]
    [[1, 0], [2, 3]]
    """
    capacity = checks.whole("capacity", capacity)
    checks.one_of("method", method, METHODS)
    sizes = checks.integers("lengths", lengths)
    if len(sizes) and not 0 <= sizes.min() <= sizes.max() <= capacity:
        item = int(np.argmax((sizes < 0) | (sizes > capacity)))
        raise DataError(
            f"Item {item:,}: a length must be from 0 to the capacity, {capacity:,}, found "
            f"{sizes[item]:,}. Leave the item out, cut it, or raise the capacity."
        )
    return METHODS[method](sizes, capacity)


def _first_fit_decreasing(lengths: Ints, capacity: int) -> Packs:
    # The narrowest type gets NumPy's radix sort. Equal lengths keep the order they came in.
    slack = (capacity - lengths).astype(np.min_scalar_type(capacity))
    return Packs(*_fill_largest_first(lengths, np.argsort(slack, kind="stable"), capacity))


def _greedy(lengths: Ints, capacity: int) -> Packs:
    return Packs(np.arange(len(lengths)), _fill_in_order(lengths, capacity))


METHODS: dict[str, Callable[[Ints, int], Packs]] = {"ffd": _first_fit_decreasing, "greedy": _greedy}


@kernel
def _fill_largest_first(lengths: Ints, order: Ints, capacity: int) -> tuple[Ints, Ints]:
    """Fill one pack at a time with the largest item that fits, which gives first fit's packs."""
    count = len(order)
    # Group g holds the items of length sizes[g]; those not yet placed are order[heads[g]:ends[g]].
    sizes, ends = np.empty(count, np.int64), np.empty(count, np.int64)
    heads = np.empty(count, np.int64)
    groups = 0
    for i in range(count):
        size = lengths[order[i]]
        if groups == 0 or size != sizes[groups - 1]:
            sizes[groups], heads[groups] = size, i
            groups += 1
        ends[groups - 1] = i + 1
    onward = np.arange(groups + 1)  # Leads from a group to the next that still has items.

    items, bounds = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    placed = packs = 0
    while placed < count:
        room, group = capacity, 0
        while True:
            while onward[group] != group:
                onward[group] = onward[onward[group]]
                group = onward[group]
            if group == groups:
                break
            if sizes[group] > room:
                width = groups - group
                while width > 1:
                    half = width >> 1
                    group += half if sizes[group + half] > room else 0
                    width -= half
                group += 1
                continue
            items[placed] = order[heads[group]]
            placed += 1
            room -= sizes[group]
            heads[group] += 1
            if heads[group] == ends[group]:
                onward[group] = group + 1
        packs += 1
        bounds[packs] = placed
    return items, bounds[: packs + 1]


@kernel
def _fill_in_order(lengths: Ints, capacity: int) -> Ints:
    bounds = np.zeros(len(lengths) + 1, np.int64)
    packs, room = 0, -1
    for i in range(len(lengths)):
        if lengths[i] > room:
            packs, room = packs + 1, capacity
        room -= lengths[i]
        bounds[packs] = i + 1
    return bounds[: packs + 1]
