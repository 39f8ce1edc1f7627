"""Batches of P classes with K rows each, for metric learning.

Classes are dealt like cards: all come once before any comes again, and so do the rows of each class.
That takes 16 bytes a row, and a long epoch begins with fresh decks every so often to keep it so.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.plan.keys import derive, words
from packhorse.plan.sample import Sample
from packhorse.util.arrays import Ints, offsets_of
from packhorse.util.jit import kernel

_LEAST_RUN = 1 << 20
"""So many draws are dealt at once, or as many as there are rows."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PerClass(Sample):
    """The order in which a batch has so many distinct ``classes``, with ``each`` rows apiece."""

    classes: int
    each: int

    @property
    def batch_size(self) -> int:
        """The number of rows in every batch."""
        return self.classes * self.each

    @property
    def present(self) -> Ints:
        """The classes that have rows."""
        return np.flatnonzero(self._class_sizes)

    def length(self, rows: int) -> int:
        return rows + -rows % self.batch_size if self.size is None else self.size

    def epoch(self, size: int, epoch: int) -> Callable[[Ints], Ints]:
        run = max(size, _LEAST_RUN)
        run += -run % self.batch_size

        @functools.lru_cache(maxsize=1)
        def dealt(number: int) -> Ints:
            draws = min(run, self.length(size) - number * run)
            return self._dealt(draws, derive(self.seed, "per class", epoch, size, number))

        def rows_at(positions: Ints) -> Ints:
            (numbers, places), rows = np.divmod(positions, run), np.empty(len(positions), np.int64)
            for number in np.unique(numbers).tolist():
                rows[numbers == number] = dealt(number)[places[numbers == number]]
            return rows

        return rows_at

    def _dealt(self, draws: int, key: int) -> Ints:
        """Deal the rows of whole batches from fresh decks."""

        def random(use: str, count: int) -> Ints:
            return (words(derive(key, use), count) >> 1).view(np.int64)

        present, turns = self.present, np.zeros(draws // self.batch_size, np.int64)
        bounds = np.array([0, len(present)])
        classes = _deal(present, bounds, turns, self.classes, random("classes", draws // self.each))
        rows, bounds = np.argsort(self.values, kind="stable"), offsets_of(self._class_sizes)
        return _deal(rows, bounds, classes, self.each, random("rows", draws))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"per_class": f"{self.classes} x {self.each}"}


@kernel
def _deal(cards: Ints, bounds: Ints, turns: Ints, hand: int, random: Ints) -> Ints:
    """Deal a ``hand`` from the deck of each turn. The decks lie between ``bounds``, and are shuffled.

    A hand has no card twice, unless its deck is smaller: then it has all as equally often as can be.
    """
    dealt, next_card, at = np.empty(len(turns) * hand, np.int64), bounds[:-1].copy(), 0
    for deck in turns:
        start, stop = bounds[deck], bounds[deck + 1]
        end, drawn = stop, hand % (stop - start)
        for held in range(drawn):
            if next_card[deck] == stop:  # The cards in this hand lie last, and stay out of it.
                next_card[deck], end = start, stop - held
            top = next_card[deck]
            other = top + random[at] % (end - top)
            cards[top], cards[other] = cards[other], cards[top]
            dealt[at] = cards[top]
            next_card[deck], at = top + 1, at + 1
        for whole in range(hand - drawn):
            dealt[at] = cards[start + whole % (stop - start)]
            at += 1
    return dealt
