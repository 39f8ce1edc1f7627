"""How many packs first-fit decreasing makes, found without making them.

That depends only on how many pieces have each length. A pack's pattern of lengths comes again until
one of them runs short, so the cost is one pass over the documents, and a search for each pattern.
"""

import numpy as np

from packhorse.plan.batchers import Packer
from packhorse.plan.overflow import OVERFLOWS
from packhorse.util.arrays import Ints
from packhorse.util.jit import kernel

_TRUNCATE, _DROP = OVERFLOWS.index("truncate"), OVERFLOWS.index("drop")


def count_packs(packer: Packer, lengths: Ints, bounds: Ints) -> int:
    """Count the packs of a packer whose method is "ffd", if each run of documents is packed apart.

    >>> packer = Packer(length=7, method="ffd", overflow="split")
    >>> count_packs(packer, np.array([2, 5, 4, 3, 9]), np.array([0, 4, 5]))
    4
    """
    lengths = np.asarray(lengths, np.int64)
    return _count(
        lengths, bounds, packer.length, packer.align or 1, OVERFLOWS.index(packer.overflow)
    )


@kernel
def _count(lengths: Ints, bounds: Ints, capacity: int, align: int, rule: int) -> int:
    packs = 0
    for run in range(len(bounds) - 1):
        documents = lengths[bounds[run] : bounds[run + 1]]
        pieces = np.empty(len(documents), np.int64)
        for i, piece in enumerate(documents):
            if piece > capacity:  # A piece of full length is a pack by itself.
                full = 0 if rule == _DROP else 1 if rule == _TRUNCATE else piece // capacity
                piece = 0 if rule in (_DROP, _TRUNCATE) else piece - full * capacity
                packs += full
            pieces[i] = max(0, piece if align == 1 else piece + -piece % align)

        # Group g has counts[g] pieces of the length sizes[g], and the longest come first.
        most = min(len(pieces), capacity) + 1
        sizes, counts, groups = np.empty(most, np.int64), np.zeros(most, np.int64), 0
        if capacity <= 32 * len(pieces):
            histogram = np.zeros(capacity + align, np.int32)
            for piece in pieces:
                histogram[piece] += 1
            for size in range(capacity, 0, -1):
                sizes[groups], counts[groups] = size, histogram[size]
                groups += histogram[size] > 0
        else:
            for piece in np.sort(pieces)[::-1]:
                if piece:
                    groups += groups == 0 or piece != sizes[groups - 1]
                    sizes[groups - 1] = piece
                    counts[groups - 1] += 1

        onward = np.arange(groups + 1)  # Leads from a group to the next that still has pieces.
        chosen, taken = np.empty(groups, np.int64), np.empty(groups, np.int64)
        while True:
            room, group, used, repeats = capacity, 0, 0, len(pieces)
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
                else:
                    take = 1
                    if counts[group] > 1 and room >= 2 * sizes[group]:
                        take = min(counts[group], room // sizes[group])
                    chosen[used], taken[used] = group, take
                    repeats = min(repeats, counts[group] if take == 1 else counts[group] // take)
                    room, used = room - take * sizes[group], used + 1
                group = group + 1 if room else groups
            if not used:
                break
            packs += repeats
            for i in range(used):
                counts[chosen[i]] -= repeats * taken[i]
                onward[chosen[i]] += counts[chosen[i]] == 0
    return packs
