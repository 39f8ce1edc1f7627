"""A random permutation that is computed position by position, in constant memory.

Above ``SORTED_UP_TO`` it is a Feistel network over a range barely larger than the size, walked
again until it lands inside. A network over few bits is measurably uneven, so small sizes sort
random keys instead, which makes every permutation equally likely.
"""

from functools import cached_property

import numpy as np

from packhorse.plan.keys import words
from packhorse.util.arrays import Array, Ints
from packhorse.util.jit import kernel

SORTED_UP_TO = 1 << 16
_ROUNDS = 8
"""Even, so that the halves end where they began."""
_AT_ONCE = 2048
"""So many values stay in the first-level cache through all the rounds."""


class Permutation:
    """One of the orders of ``0 .. size - 1``, chosen by ``key``.

    >>> sorted(Permutation(5, key=1)(np.arange(5)).tolist())
    [0, 1, 2, 3, 4]
    """

    def __init__(self, size: int, key: int) -> None:
        self.size = size
        self.key = key

    def __len__(self) -> int:
        return self.size

    def __call__(self, positions: Ints) -> Ints:
        """Return the values at the given positions, which must be below the size."""
        if self.size <= SORTED_UP_TO:
            return self._table[positions]
        low_bits = (self.size - 1).bit_length() // 2
        return _walk(positions, self.size, low_bits, self._round_keys)

    @cached_property
    def _table(self) -> Ints:
        # The words are distinct, so every sorting algorithm gives the same answer.
        return np.argsort(words(self.key, self.size))

    @cached_property
    def _round_keys(self) -> Array:
        return words(self.key, 2 * _ROUNDS).astype(np.uint32).reshape(_ROUNDS, 2)


@kernel
def _walk(positions: Ints, count: int, low_bits: int, keys: Array) -> Ints:
    """Move each half of a value in turn by the other's hash, and again until it is below ``count``."""
    u32, mask = np.uint32, (1 << low_bits) - 1
    values, places = np.empty(len(positions), np.int64), np.empty(_AT_ONCE, np.int64)
    low, high = np.empty(_AT_ONCE, u32), np.empty(_AT_ONCE, u32)
    for start in range(0, len(positions), _AT_ONCE):
        given, out = positions[start : start + _AT_ONCE], values[start : start + _AT_ONCE]
        left = len(given)
        for i in range(left):
            low[i], high[i], places[i] = given[i] & mask, given[i] >> low_bits, i
        while left:
            moved, fixed = low, high
            size, other_size = u32(1 << low_bits), u32(((count - 1) >> low_bits) + 1)
            for turn in range(len(keys)):
                first, second = keys[turn, 0], keys[turn, 1]
                for i in range(left):
                    # Narrowing after each step keeps the loop in 32-bit vector instructions.
                    h = u32(u32(fixed[i] ^ first) * u32(0x9E3779B1))
                    h = u32(u32(h ^ u32(h >> u32(15)) ^ second) * u32(0x85EBCA6B))
                    h = u32(u32(h ^ u32(h >> u32(13))) * u32(0xC2B2AE35))
                    total = u32(moved[i] + u32((np.uint64(h) * np.uint64(size)) >> np.uint64(32)))
                    moved[i] = u32(total - size) if total >= size else total
                moved, fixed = fixed, moved
                size, other_size = other_size, size
            walked, left = left, 0
            for i in range(walked):
                value = out[np.uint64(places[i])] = (np.int64(high[i]) << low_bits) | low[i]
                if value >= count:
                    low[left], high[left], places[left] = low[i], high[i], places[i]
                    left += 1
    return values
