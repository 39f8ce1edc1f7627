"""Bin packing: lengths in, packs of indices out.

First-fit decreasing costs one stable sort, and for each item one search among the distinct
lengths. Greedy packing is a single pass.
"""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.plan.balanced import even_order, fill_evenly
from packhorse.plan.permutation import Permutation
from packhorse.util import checks
from packhorse.util.arrays import Ints, offsets_of, runs
from packhorse.util.jit import kernel

METHODS = ("ffd", "greedy", "balanced")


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

    def in_order(self, order: Ints) -> "Packs":
        """Return these packs in another order."""
        sizes = np.diff(self.bounds)[order]
        return Packs(self.items[runs(self.bounds[order], sizes)], offsets_of(sizes))

    def __repr__(self) -> str:
        return f"<{len(self):,} packs of {len(self.items):,} items>"


def method_for(method: str | None, budgeted: bool) -> str:
    """Return the method that was asked for, or the default with a budget of images or without."""
    checks.one_of("method", "ffd" if method is None else method, METHODS)
    if method == "ffd" and budgeted:
        raise PipelineError(
            '"ffd" knows only one budget. With max_images=, use "balanced" or "greedy".'
        )
    return method or ("balanced" if budgeted else "ffd")


def pack_lengths(
    lengths: Any,
    capacity: int,
    *,
    method: str | None = None,
    images: Any = None,
    max_images: int | None = None,
) -> Packs:
    """Group items into packs by their lengths, and return an array of indices for each pack.

    This is the packer of `Dataset.pack` alone. Every item is in exactly one pack.

    Args:
        lengths: Each item's number of tokens.
        capacity: The most tokens in a pack.
        method: `"ffd"` is first-fit decreasing, which wastes least. `"greedy"` keeps the items in
            order, and begins a new pack when the next does not fit. `"balanced"` wastes about as
            little as `"ffd"`, and orders the packs so that any run of them has close to the mean
            cost of attention, the sum of squared lengths. Ranks then wait less for each other. With
            `images` it is the default, and evens out the images instead, both in each pack and over
            any run.
        images: Each item's number of images.
        max_images: The most images in a pack.

    Example:
        >>> [pack.tolist() for pack in pack_lengths([2, 5, 4, 3], 7)]
        [[1, 0], [2, 3]]
        >>> packs = pack_lengths([900, 700, 300, 100], 1024, images=[1, 2, 0, 1], max_images=2)
        >>> sorted(sorted(pack.tolist()) for pack in packs)
        [[0, 3], [1, 2]]
    """
    capacity = checks.whole("capacity", capacity)
    most = None if max_images is None else checks.whole("max_images", max_images, least=0)
    if most is not None and images is None:
        raise PipelineError("max_images needs each item's number of images too. Pass images=.")
    method = method_for(
        "balanced" if method is None and images is not None else method, most is not None
    )
    sizes = _check_within(checks.integers("lengths", lengths), capacity, "a length", "the capacity")
    if images is not None:
        limit = 2**31 if most is None else most
        images = _check_within(checks.integers("images", images), limit, "its images", "max_images")
        if len(images) != len(sizes):
            raise PipelineError(
                f"images must have a number for each of the {len(sizes):,} lengths, found "
                f"{len(images):,}."
            )
    return fill(method, sizes, capacity, images, most, None)


def _check_within(sizes: Ints, limit: int, what: str, name: str) -> Ints:
    if len(sizes) and not 0 <= sizes.min() <= sizes.max() <= limit:
        item = int(np.argmax((sizes < 0) | (sizes > limit)))
        raise DataError(
            f"Item {item:,}: {what} must be from 0 to {name}, {limit:,}, found "
            f"{sizes[item]:,}. Leave the item out, cut it, or raise {name}."
        )
    return sizes


def fill(
    method: str,
    lengths: Ints,
    capacity: int,
    images: Ints | None,
    most: int | None,
    key: int | None,
) -> Packs:
    """Pack items that each fit by themselves. ``key`` shuffles the packs."""
    if method == "ffd":
        packs = _first_fit_decreasing(lengths, capacity)
        if key is None:
            return packs
        # Otherwise each window would run from the longest documents to the shortest.
        return packs.in_order(Permutation(len(packs), key)(np.arange(len(packs))))
    images = np.zeros(len(lengths), np.int64) if images is None else images
    most = int(images.sum()) if most is None else most
    if method == "greedy":
        return Packs(np.arange(len(lengths)), _fill_in_order(lengths, capacity, images, most))
    packs = Packs(*fill_evenly(lengths, images, capacity, most, key or 0))
    costs = images if images.any() else (lengths >> max(0, capacity.bit_length() - 20)) ** 2
    return packs.in_order(
        even_order(np.diff(offsets_of(costs[packs.items])[packs.bounds]), key or 0)
    )


def _first_fit_decreasing(lengths: Ints, capacity: int) -> Packs:
    # The narrowest type gets NumPy's radix sort. Equal lengths keep the order they came in.
    slack = (capacity - lengths).astype(np.min_scalar_type(capacity))
    return Packs(*_fill_largest_first(lengths, np.argsort(slack, kind="stable"), capacity))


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
def _fill_in_order(lengths: Ints, capacity: int, images: Ints, most: int) -> Ints:
    bounds = np.zeros(len(lengths) + 1, np.int64)
    packs, room, spare = 0, -1, 0
    for i in range(len(lengths)):
        if lengths[i] > room or images[i] > spare:
            packs, room, spare = packs + 1, capacity, most
        room, spare = room - lengths[i], spare - images[i]
        bounds[packs] = i + 1
    return bounds[: packs + 1]
