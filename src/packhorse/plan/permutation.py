"""A random permutation that is computed position by position, in constant memory.

Above ``SORTED_UP_TO`` it is a Feistel network over a range barely larger than the size, walked
again until it lands inside. A network over few bits is measurably uneven, so small sizes sort
random keys instead, which makes every permutation equally likely.
"""

from functools import cached_property

import numpy as np

from packhorse.arrays import Array, Ints
from packhorse.jit import kernel
from packhorse.plan.keys import words

SORTED_UP_TO = 1 << 16
_ROUNDS = 8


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
        """The values at the given positions, which must be below the size."""
        if self.size <= SORTED_UP_TO:
            return self._table[positions]
        low_bits = (self.size - 1).bit_length() // 2
        high_size = ((self.size - 1) >> low_bits) + 1
        values = _scramble(positions, low_bits, high_size, self._round_keys)
        outside = np.flatnonzero(values >= self.size)
        while len(outside):
            values[outside] = _scramble(values[outside], low_bits, high_size, self._round_keys)
            outside = outside[values[outside] >= self.size]
        return values

    @cached_property
    def _table(self) -> Ints:
        # The words are distinct, so every sorting algorithm gives the same answer.
        return np.argsort(words(self.key, self.size))

    @cached_property
    def _round_keys(self) -> Array:
        return words(self.key, 2 * _ROUNDS).astype(np.uint32).reshape(_ROUNDS, 2)


@kernel
def _scramble(values: Ints, low_bits: int, high_size: int, keys: Array) -> Ints:
    """Permute ``0 .. (high_size << low_bits) - 1``: each half in turn moves by the other's hash."""
    u32 = np.uint32
    moved = (values & ((1 << low_bits) - 1)).astype(u32)
    fixed = (values >> low_bits).astype(u32)
    size, other_size = u32(1 << low_bits), u32(high_size)
    for turn in range(len(keys)):
        first, second = keys[turn, 0], keys[turn, 1]
        for i in range(len(values)):
            # Narrowing after each step keeps the loop in 32-bit vector instructions.
            h = u32(u32(fixed[i] ^ first) * u32(0x9E3779B1))
            h = u32(u32(h ^ u32(h >> u32(15)) ^ second) * u32(0x85EBCA6B))
            h = u32(u32(h ^ u32(h >> u32(13))) * u32(0xC2B2AE35))
            total = u32(moved[i] + u32((np.uint64(h) * np.uint64(size)) >> np.uint64(32)))
            moved[i] = u32(total - size) if total >= size else total
        moved, fixed = fixed, moved
        size, other_size = other_size, size
    joined: Ints = (fixed.astype(np.int64) << low_bits) | moved.astype(np.int64)
    return joined
