"""Packing under two budgets, with the images spread evenly, and an order that keeps runs even.

Each pack aims at the mean of what is left, in tokens and in images. It begins with the hardest item,
takes random ones that keep it on course, and closes with one that makes up both amounts. So what is
left stays like the whole, and the last packs are as easy to fill as the first. An item costs about
one binary search.
"""

import numpy as np

from packhorse.plan.permutation import Permutation
from packhorse.util.arrays import Ints, offsets_of
from packhorse.util.jit import kernel

_TRIES = 6


def fill_evenly(
    lengths: Ints, images: Ints, capacity: int, most: int, key: int
) -> tuple[Ints, Ints]:
    """Return the items in the order of their packs, and the packs' bounds. Each must fit by itself."""
    if not len(lengths):
        return np.empty(0, np.int64), np.zeros(1, np.int64)
    # The narrowest types get NumPy's radix sort.
    order = np.argsort(lengths.astype(np.min_scalar_type(lengths.max())), kind="stable")
    kinds = images[order].astype(np.min_scalar_type(images.max()))
    order = order[np.argsort(kinds, kind="stable")]
    lengths, images = lengths[order], images[order]
    classes = np.append(np.flatnonzero(np.diff(images, prepend=-1)), len(images))
    items, bounds = _fill(lengths, images, classes, capacity, most, key % 2**31)
    return order[items], bounds


def even_order(costs: Ints, key: int) -> Ints:
    """Return a random order of packs in which any run costs the mean, to within its most extreme packs.

    >>> costs = np.array([9, 9, 9, 1, 1, 1])
    >>> costs[even_order(costs, 0)].tolist()
    [9, 1, 9, 1, 9, 1]
    """
    order = Permutation(len(costs), key)(np.arange(len(costs)))
    # Scaled down, so that the products below fit 64 bits.
    shift = max(0, int(costs.max(initial=0)).bit_length() + 2 * len(costs).bit_length() - 62)
    costs = costs[order] >> shift
    excess = costs * len(costs) - costs.sum()
    # Each side is laid along the sum of its excesses, which is the same for both, and they are merged.
    places = np.empty(len(costs), np.int64)
    for side in (excess > 0, excess < 0):
        sums = offsets_of(np.abs(excess[side]))
        places[side] = (sums[:-1] + sums[1:]) // 2
    level = excess == 0
    places[level] = np.arange(level.sum()) * (int(excess[excess > 0].sum()) // max(1, level.sum()))
    return order[np.lexsort((excess < 0, places))]


@kernel
def _fill(
    lengths: Ints, images: Ints, classes: Ints, capacity: int, most: int, state: int
) -> tuple[Ints, Ints]:
    """Fill the packs with items that are sorted by images and then by length.

    ``classes`` bounds the runs of items that have as many images as each other.
    """
    count, kinds = len(lengths), len(classes) - 1
    below = np.arange(count + 1)  # Leads from item i, at i + 1, to the next lower one that is left.
    pool, slots = np.arange(count), np.arange(count)
    items, bounds = np.empty(count, np.int64), np.zeros(count + 1, np.int64)

    def longest(kind: int, room: int) -> int:
        low, high = classes[kind], classes[kind + 1]
        while low < high and lengths[high - 1] > room:
            middle = (low + high) >> 1
            if lengths[middle] > room:
                high = middle
            else:
                low = middle + 1
        while below[high] != high:
            below[high] = below[below[high]]
            high = below[high]
        found: int = high - 1 if high > classes[kind] else -1
        return found

    # The least that an image brings with it, and that is still common.
    dearest = capacity
    for kind in range(kinds):
        item = classes[kind] + (classes[kind + 1] - classes[kind]) // 16
        if images[item]:
            dearest = min(dearest, lengths[item] // images[item])
    tokens_left, images_left, slack = lengths.sum(), images.sum(), capacity // 512
    placed = packs = 0
    owed = 0.0
    while placed < count:
        left = max(1.0, tokens_left / capacity, images_left / max(1, most))
        goal, share = int(tokens_left / left), images_left / left
        wanted = max(0, min(most, int(owed + share + 0.5))) if left > 1 else images_left
        used = got = 0
        first = True
        while placed < count:
            room, need, item = capacity - used, max(0, wanted - got), -1
            if first:
                hardest = -1.0
                for kind in range(kinds):
                    top = longest(kind, capacity)
                    if top >= 0:
                        weight = max(lengths[top] / max(1, goal), images[top] / max(1.0, share))
                        if weight > hardest:
                            item, hardest = top, weight
            elif need == 0 and used >= goal - slack and left > 1:
                break
            for kind in range(kinds if item < 0 else 0):
                if images[classes[kind]] == need:
                    top = longest(kind, room)
                    item = top if top >= 0 and used + lengths[top] >= goal - slack else -1
            nearest = np.inf
            for _ in range(_TRIES if item < 0 else 0):
                state = (state * 1103515245 + 12345) & (2**31 - 1)
                drawn = pool[state * (count - placed) >> 31]
                # Without a branch, which the processor could not foresee.
                rest, length = need - images[drawn], lengths[drawn]
                off = abs(rest * goal - share * (goal - used - length))
                fits = (rest >= 0) & (length + max(rest * dearest, capacity // 64) <= room)
                better = fits & (off < nearest)
                item, nearest = drawn if better else item, off if better else nearest
            for kind in range(kinds - 1, -1, -1):
                if item < 0 and images[classes[kind]] <= need:
                    item = longest(kind, room)
            for kind in range(kinds if room > capacity // 32 else 0):
                if item < 0 and need < images[classes[kind]] <= most - got:
                    item = longest(kind, room)
            if item < 0:
                break
            items[placed], placed, first = item, placed + 1, False
            used, got = used + lengths[item], got + images[item]
            below[item + 1] = item
            last = pool[count - placed]
            pool[slots[item]], slots[last] = last, slots[item]
        tokens_left, images_left = tokens_left - used, images_left - got
        owed = min(1.0, max(-1.0, owed + share - got))
        packs += 1
        bounds[packs] = placed
    return items, bounds[: packs + 1]
