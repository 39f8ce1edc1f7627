"""Weighted draws. They take 16 bytes a row, and one binary search a draw.

Weights become integers, so a draw is exact however many rows there are. Draws without replacement
need a logarithm, which is made here from the four basic operations: those round the same way on
every machine, and a library's logarithm does not.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.plan.keys import Words, derive, words, words_at
from packhorse.plan.order import Order
from packhorse.plan.permutation import SORTED_UP_TO, Permutation
from packhorse.util.arrays import Array, Ints, offsets_of, runs
from packhorse.util.jit import kernel
from packhorse.util.numba_internals import prefetch

_AT_ONCE = 1 << 16


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample(Order):
    """The order that draws rows by ``values``: each row's weight or, if ``balanced``, its class.

    ``name`` stands for the values in a loader state.
    """

    values: Array
    balanced: bool
    size: int | None
    with_replacement: bool
    """Whether a row may be drawn again in the same epoch."""
    name: str

    @property
    def shuffled(self) -> bool:
        return True

    def subset(self, rows: Ints) -> "Sample":
        """Return this order over some of the rows."""
        return replace(self, values=self.values[rows])

    @cached_property
    def _class_sizes(self) -> Ints:
        return np.bincount(self.values)

    @property
    def weights(self) -> Array:
        """Each row's weight."""
        return 1 / self._class_sizes[self.values] if self.balanced else self.values

    @cached_property
    def available(self) -> int:
        """The number of rows that can be drawn."""
        return len(self.values) if self.balanced else int(np.count_nonzero(self.values))

    def length(self, rows: int) -> int:
        if self.size is not None:
            return self.size
        if self.with_replacement or not self.balanced:
            return rows if self.with_replacement else self.available
        present = self._class_sizes[self._class_sizes > 0]
        return len(present) * int(present.min())

    def epoch(self, size: int, epoch: int) -> Callable[[Ints], Ints]:
        key = derive(self.seed, "sample", epoch, size)
        if self.with_replacement:
            return lambda positions: self._draw(words_at(key, positions))
        choose = self._of_each_class if self.balanced else self._by_weight
        chosen = choose(words(key, size), self.length(size), key)
        return lambda positions: chosen[positions]

    @cached_property
    def _ends(self) -> Ints:
        """The running sum of the weights, as whole numbers."""
        weights = self.weights
        scale, ends = 2.0 ** (62 - len(weights).bit_length()), np.empty(len(weights), np.int64)
        largest = weights.max()
        for start in range(0, len(weights), _AT_ONCE):
            some, into = weights[start : start + _AT_ONCE], ends[start : start + _AT_ONCE]
            np.multiply(some / largest, scale, out=into, casting="unsafe")
            np.maximum(into, some > 0, out=into)
        return np.cumsum(ends, out=ends)

    def _draw(self, random: Words) -> Ints:
        """Draw one row with replacement for each random word."""
        ends = self._ends
        points = _scaled(random, int(ends[-1]))
        # Smaller data fits the processor's cache, and is not worth loading Numba for.
        return (
            _search(ends, points)
            if len(ends) > SORTED_UP_TO
            else ends.searchsorted(points, "right")
        )

    def _by_weight(self, random: Words, count: int, key: int) -> Ints:
        """Draw without replacement: rows wait exponential times by weight, and the first win."""
        rows = np.flatnonzero(self.values)
        with np.errstate(over="ignore", divide="ignore"):
            times = _exponential(random[rows]) / (self.values[rows] / self.values.max())
        early = np.flatnonzero(times <= np.partition(times, count - 1)[count - 1])
        return rows[early[np.argsort(times[early], kind="stable")[:count]]]

    def _of_each_class(self, random: Words, count: int, key: int) -> Ints:
        """Draw without replacement, as equally from the classes as their sizes allow."""
        sizes = self._class_sizes
        order = np.argsort(random)
        order = order[np.argsort(self.values[order], kind="stable")]
        quotas = equal_shares(sizes, count, words(derive(key, "ties"), len(sizes)))
        chosen = order[runs(offsets_of(sizes)[:-1], quotas)]
        return chosen[Permutation(count, derive(key, "mix"))(np.arange(count))]

    def describe(self) -> dict[str, Any]:
        return {
            "order": "sample" if self.with_replacement else "sample without replacement",
            "seed": self.seed,
            "classes" if self.balanced else "weights": self.name,
            "draws": self.length(len(self.values)),
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_ends"}


def equal_shares(sizes: Ints, total: int, ties: Array) -> Ints:
    """Share ``total`` as equally as the sizes allow. What is left over goes to the least ``ties``.

    >>> equal_shares(np.array([177, 23, 50]), 100, np.arange(3)).tolist()
    [39, 23, 38]
    """
    low, high = 0, int(sizes.max())
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (
            (middle, high) if np.minimum(sizes, middle).sum() <= total else (low, middle - 1)
        )
    shares: Ints = np.minimum(sizes, low)
    roomy = np.flatnonzero(sizes > low)
    shares[roomy[np.argsort(ties[roomy])[: total - int(shares.sum())]]] += 1
    return shares


@kernel
def _search(ends: Ints, points: Ints) -> Ints:
    """Count the ends that each point has reached. Searches go in step, so that their waits overlap."""
    found = np.zeros(len(points), np.int64)
    for start in range(0, len(points), 128):
        rows, some, width = found[start : start + 128], points[start : start + 128], len(ends)
        while width > 1:
            half = width >> 1
            width -= half
            for i in range(len(rows)):
                rows[i] += half * (ends[rows[i] + half - 1] <= some[i])
                prefetch(ends, rows[i] + (width >> 1) - 1, rows[i] + (width >> 1))
    return found


def _scaled(random: Words, total: int) -> Ints:
    """Return ``random * total >> 64``, which spreads its rounding evenly, as a remainder would not."""
    mask = 2**32 - 1
    high, low = random >> 32, random & mask
    first = high * (total & mask) + (low * (total & mask) >> 32)
    second = low * (total >> 32) + (first & mask)
    return np.asarray(high * (total >> 32) + (first >> 32) + (second >> 32), np.int64)


def _exponential(random: Words) -> Array:
    """Return minus the logarithm of each word as a share of its range, by the series of artanh."""
    mantissa, exponent = np.frexp(((random >> 12).astype(np.float64) + 0.5) / 2.0**52)
    ratio = (1 - mantissa) / (1 + mantissa)
    square, series = ratio * ratio, np.zeros(len(random))
    for odd in range(21, 0, -2):
        series *= square
        series += 1 / odd
    result: Array = 2 * ratio * series - exponent * 0.6931471805599453
    return result
