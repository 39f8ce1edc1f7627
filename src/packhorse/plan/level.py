"""Levelling: the end of an epoch, cut so that every rank takes the same number of steps."""

import heapq


def level(sizes: list[int], group: int) -> list[int]:
    """Split the last batches until their number is a multiple of ``group``.

    The batches of the incomplete group are split first, and earlier ones only where those hold too
    few units. Nothing is merged or reordered. A size of 0 is a filler, for which no unit is left.

    >>> level([8, 8, 8, 8, 8, 3], group=4)
    [8, 8, 8, 8, 3, 3, 2, 3]
    >>> level([2, 2, 2, 1], group=3)
    [2, 1, 1, 1, 1, 1]
    >>> level([2], group=3)
    [1, 1, 0]
    """
    missing = -len(sizes) % group
    first = len(sizes) - len(sizes) % group
    spare = sum(size - 1 for size in sizes[first:])
    while spare < missing and first > 0:
        first -= 1
        spare += sizes[first] - 1

    tail = sizes[first:]
    pieces = [1] * len(tail)
    widest = [(-size, -batch) for batch, size in enumerate(tail)]
    heapq.heapify(widest)
    for _ in range(min(missing, spare)):
        batch = -heapq.heappop(widest)[1]
        pieces[batch] += 1
        heapq.heappush(widest, (-tail[batch] // pieces[batch], -batch))

    split = [
        size // count + (piece < size % count)
        for size, count in zip(tail, pieces, strict=True)
        for piece in range(count)
    ]
    return sizes[:first] + split + [0] * max(0, missing - spare)
