"""One epoch as a sequence of units, planned a window at a time."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from packhorse.plan.batchers import Batcher, KeptRows, Packer
from packhorse.plan.keys import derive
from packhorse.plan.order import Order
from packhorse.plan.overflow import LeftOut
from packhorse.plan.pack_counts import count_packs
from packhorse.plan.plan import Plan
from packhorse.util.arrays import Ints, offsets_of


class Epoch:
    """The units of epoch ``number``. Each window is seeded by itself, so any can be planned first."""

    counter: "Callable[[Epoch], Ints] | None" = None
    """For a large epoch, what finds ``count_window`` for all windows. Else each is planned in turn."""

    def __init__(
        self,
        number: int,
        rows: int,
        order: Order,
        batcher: Batcher,
        lengths_of: Callable[[Ints], Ints],
        fit: Callable[[Ints], KeptRows] | None = None,
    ) -> None:
        self.number = number
        self._draws = order.length(rows)
        self.windows = max(1, -(-self._draws // batcher.window))
        self._order = order
        self.rows_at = order.epoch(rows, number)
        self._batcher = batcher
        self._lengths_of, self._fit = lengths_of, fit
        self._latest: tuple[int, tuple[Plan, LeftOut]] | None = None

    def plan(self, window: int) -> tuple[Plan, LeftOut]:
        """Return the plan of one window, and what it leaves out."""
        latest = self._latest
        if latest is None or latest[0] != window:
            latest = self._latest = (window, self._plan_window(window))
        return latest[1]

    def _draws_in(self, window: int) -> Ints:
        size = self._batcher.window
        return np.arange(window * size, min((window + 1) * size, self._draws))

    def _plan_window(self, window: int) -> tuple[Plan, LeftOut]:
        draws, order = self._draws_in(window), self._order
        key = derive(order.seed, "window", self.number, window) if order.shuffled else None
        return self._plan_rows(Plan(self.rows_at(draws), draws), key)

    def _plan_rows(self, drawn: Plan, key: int | None) -> tuple[Plan, LeftOut]:
        if self._fit is None:
            return self._batcher.plan(drawn, self._lengths_of, key)
        return self._batcher.plan_fitted(drawn, self._fit(drawn.rows), key)

    def plans(self, first: int, unit: int) -> Iterator[tuple[int, Plan, LeftOut, bool]]:
        """Yield each window's number, its plan, what it leaves out, and whether it is the last.

        It begins with the window ``first``, which ``unit`` units come before.
        """
        for window in range(first, self.windows):
            yield window, *self.plan(window), window + 1 == self.windows

    @property
    def units(self) -> int:
        """The number of units in the epoch. For packs and buckets this counts every window, once."""
        known = self._batcher.count(self._draws)
        return int(self._units_before[-1]) if known is None else known

    def locate(self, unit: int) -> tuple[int, int]:
        """Return the window that holds a unit, and the unit's offset in it."""
        if self._batcher.count(self._draws) is not None:
            return divmod(unit, self._batcher.window)
        window = int(np.searchsorted(self._units_before, unit, side="right")) - 1
        return window, unit - int(self._units_before[window])

    def count_window(self, window: int) -> int:
        """Return how many units a window has. Any thread may call it."""
        if (packer := self._countable) is None:
            return len(self._plan_window(window)[0])
        lengths = self._lengths_of(self.rows_at(self._draws_in(window)))
        return count_packs(packer, lengths, np.array([0, len(lengths)]))

    @property
    def _countable(self) -> Packer | None:
        """The batcher, if its packs can be counted without planning them."""
        packer = self._batcher
        quick = isinstance(packer, Packer) and packer.method == "ffd" and self._fit is None
        return packer if isinstance(packer, Packer) and quick else None

    @cached_property
    def _units_before(self) -> Ints:
        return offsets_of(self._count_by_planning() if self.counter is None else self.counter(self))

    def _count_by_planning(self) -> Ints:
        # Backwards, so that the plan left at hand is the one that iterating starts with.
        counts = [len(self.plan(window)[0]) for window in reversed(range(self.windows))]
        return np.array(counts[::-1])
