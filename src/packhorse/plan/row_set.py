"""A sorted set of rows that takes two bits for each row of the data."""

from collections.abc import Iterable

import numpy as np

from packhorse.util.arrays import Array, Ints, offsets_of
from packhorse.util.jit import kernel


class RowSet:
    """Some of the rows below ``size``. Calling it gives the members at some places in their order.

    >>> rows = RowSet(100, [np.array([70, 3]), np.array([9])])
    >>> rows(np.arange(len(rows))).tolist(), rows.count_below(np.array([9, 100])).tolist()
    ([3, 9, 70], [1, 3])
    """

    def __init__(self, size: int, members: Iterable[Ints]) -> None:
        self._words = np.zeros(size // 64 + 1, np.uint64)
        for rows in members:
            if len(rows) and not 0 <= rows.min() <= rows.max() < size:
                raise IndexError("A member lies outside the set's rows.")
            _add(self._words, rows)
        self._before = offsets_of(_ones(self._words))

    def __len__(self) -> int:
        return int(self._before[-1])

    def __call__(self, places: Ints) -> Ints:
        words = np.searchsorted(self._before, places, side="right") - 1
        return words * 64 + _find_ones(self._words[words], places - self._before[words])

    def count_below(self, rows: Ints) -> Ints:
        """Return how many members are smaller than each of some rows."""
        words, bits = np.divmod(rows, 64)
        lower = (np.uint64(1) << bits.astype(np.uint64)) - np.uint64(1)
        return np.asarray(self._before[words] + _ones(self._words[words] & lower))


@kernel
def _add(words: Array, rows: Ints) -> None:
    for row in rows:
        words[row >> 6] |= np.uint64(1) << np.uint64(row & 63)


@kernel
def _ones(words: Array) -> Ints:
    """Count the bits that are set in each word."""
    counts = np.zeros(len(words), np.int64)
    for at, word in enumerate(words):
        while word:
            word &= word - np.uint64(1)
            counts[at] += 1
    return counts


@kernel
def _find_ones(words: Array, skipped: Ints) -> Ints:
    """Return the lowest bit that is set in each word, after so many have been skipped."""
    bits = np.zeros(len(words), np.int64)
    for at, word in enumerate(words):
        for _ in range(skipped[at]):
            word &= word - np.uint64(1)
        while bits[at] < 63 and not word >> np.uint64(bits[at]) & np.uint64(1):
            bits[at] += 1
    return bits
