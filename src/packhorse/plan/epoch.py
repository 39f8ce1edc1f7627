"""One epoch as a sequence of units, planned a window at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from packhorse.errors import StateError
from packhorse.plan.batchers import Batcher, KeptRows, Packer
from packhorse.plan.keys import derive
from packhorse.plan.order import Order
from packhorse.plan.overflow import LeftOut
from packhorse.plan.pack_counts import count_packs
from packhorse.plan.plan import PackPlan, Plan
from packhorse.plan.rest import Rest, divide_plan, remaining_spans, spans_of
from packhorse.util.arrays import Ints, offsets_of


class Epoch:
    """The units of epoch ``number``. Each window is seeded by itself, so any can be planned first.

    With a ``rest``, the order is one of the rows that are left, and ``real`` gives their own numbers.
    """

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
        rest: Rest | None = None,
    ) -> None:
        self.number, self._rest = number, rest
        self.draws = order.length(rows)
        self.windows = max(1, -(-self.draws // batcher.window))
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
        return np.arange(self._first_draw(window), self._first_draw(window + 1))

    def _plan_window(self, window: int) -> tuple[Plan, LeftOut]:
        draws, order = self._draws_in(window), self._order
        key = derive(order.seed, "window", self.number, window) if order.shuffled else None
        return self._plan_rows(Plan(self.rows_at(draws), draws), key)

    def _first_draw(self, window: int) -> int:
        """Return the position in the order at which a window begins."""
        return min(window * self._batcher.window, self.draws)

    def real(self, rows: Ints) -> Ints:
        """Return the numbers in the source of some rows that ``rows_at`` has given."""
        return rows if self._rest is None else self._rest.rows(rows)

    def real_rows_at(self, positions: Ints) -> Ints:
        """Return the rows of the source that stand at some positions."""
        return self.real(self.rows_at(positions))

    def _plan_rows(self, drawn: Plan, key: int | None) -> tuple[Plan, LeftOut]:
        if (rest := self._rest) is not None:
            drawn = Plan(rest.rows(drawn.rows), drawn.draws + rest.first_draw)
            spans, at = spans_of(rest.begun, drawn.rows)
            if len(spans):
                drawn.draws[at] = spans[:, 3]
                return self._plan_spans(drawn, spans, key)
        if self._fit is None:
            return self._batcher.plan(drawn, self._lengths_of, key)
        return self._batcher.plan_fitted(drawn, self._fit(drawn.rows), key)

    def _plan_spans(self, drawn: Plan, spans: Ints, key: int | None) -> tuple[Plan, LeftOut]:
        """Pack some rows, and of those that are begun only the spans that are left."""
        fit = None if self._fit is None else self._fit(drawn.rows)
        whole = self._lengths_of(drawn.rows) if fit is None else fit.lengths
        at, starts, lengths = remaining_spans(drawn.rows, whole, spans)
        pieces = Plan(np.arange(len(at)), drawn.draws[at])
        if fit is None:
            plan, left_out = self._batcher.plan(pieces, lengths.__getitem__, key)
        else:
            fit = replace(fit, kept=fit.kept[at], lengths=lengths, images=fit.images[at])
            plan, left_out = self._batcher.plan_fitted(pieces, fit, key)
        assert isinstance(plan, PackPlan)
        rows, starts = drawn.rows[at[plan.rows]], plan.starts + starts[plan.rows]
        return replace(plan, rows=rows, starts=starts), left_out

    def rest_after(self, first: int, unit: int, units: int, rows: int) -> Rest:
        """Return what is left once some ``units`` are gone, and so many ``rows`` of the next.

        They are counted from the start of the window ``first``, which ``unit`` units come before.
        """
        plans: list[Plan] = []
        for _, plan, _, _ in self.plans(first, unit):
            plans.append(plan)
            if sum(map(len, plans)) >= units + (rows > 0):
                break
        else:
            raise StateError("The state points past the end of its epoch, so it has been damaged.")
        start, stop = self._first_draw(first), self._first_draw(first + len(plans))
        before = self._rest or Rest(self.number, 0, self.real)
        gone, spans = divide_plan(plans[0].join(plans), units, rows, before.begun[:, 0])
        # A row that the plan has left out comes again too, as another length may have room for it.
        planned = self.real_rows_at(np.arange(start, stop))
        carried = planned[~np.isin(planned, gone)]
        begun = np.concatenate([before.begun[~np.isin(before.begun[:, 0], planned)], spans])
        begun = begun[np.argsort(begun[:, 0], kind="stable")]
        rest = Rest(self.number, len(carried), carried.take, begun, before.first_draw + self.draws)
        rows_at, real = self.rows_at, before.rows
        return rest.with_added(self.draws - stop, lambda at: real(rows_at(at + stop)), False)

    def plans(self, first: int, unit: int) -> Iterator[tuple[int, Plan, LeftOut, bool]]:
        """Yield each window's number, its plan, what it leaves out, and whether it is the last.

        It begins with the window ``first``, which ``unit`` units come before.
        """
        for window in range(first, self.windows):
            yield window, *self.plan(window), window + 1 == self.windows

    @property
    def units(self) -> int:
        """The number of units in the epoch. For packs and buckets this counts every window, once."""
        known = self._batcher.count(self.draws)
        return int(self._units_before[-1]) if known is None else known

    def locate(self, unit: int) -> tuple[int, int]:
        """Return the window that holds a unit, and the unit's offset in it."""
        if self._batcher.count(self.draws) is not None:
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
        return packer if isinstance(packer, Packer) and quick and self._rest is None else None

    @cached_property
    def _units_before(self) -> Ints:
        return offsets_of(self._count_by_planning() if self.counter is None else self.counter(self))

    def _count_by_planning(self) -> Ints:
        # Backwards, so that the plan left at hand is the one that iterating starts with.
        counts = [len(self.plan(window)[0]) for window in reversed(range(self.windows))]
        return np.array(counts[::-1])
