"""Where a row stands in the data as it is shown, which is in the order of epoch 0."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.errors import PipelineError
from packhorse.plan.order import Order, Shuffle
from packhorse.plan.sample import Sample
from packhorse.util.arrays import Ints

_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class RowPositions:
    """The inverse of epoch 0 of an order over ``size`` rows. It holds no data, so batches can."""

    order: Order
    size: int
    files: frozenset[str] = frozenset()
    """The keys of the files that the rows came from, as ``file_keys`` gives them."""
    unskipped: int | None = None
    """If ``.chat()`` has left rows out, how many it was given."""

    @property
    def is_plain(self) -> bool:
        """Whether the rows are shown as they lie."""
        order = self.order
        return not order.shuffled or (isinstance(order, Shuffle) and order.prearranged)

    def of(self, rows: Ints, draws: Ints, epoch: int) -> Ints:
        """Return the positions of some rows, which are the given draws of an epoch."""
        if self.is_plain or not len(rows):
            return rows.copy()
        among_shown = epoch == 0 and draws.max() < self.order.length(self.size)
        if among_shown and np.array_equal(self._rows_at(draws), rows):
            return draws.copy()
        if isinstance(self.order, Sample):
            raise PipelineError(
                "Sampled data shows the draws of epoch 0, so the rows of another epoch have no "
                "positions in it. Use batch.rows, or call loader.set_epoch(0)."
            )
        return self._inverse[rows]

    @cached_property
    def _rows_at(self) -> Callable[[Ints], Ints]:
        return self.order.epoch(self.size, 0)

    @cached_property
    def _inverse(self) -> Ints:
        inverse = np.empty(self.size, np.int64)
        for start in range(0, self.size, _AT_ONCE):
            positions = np.arange(start, min(start + _AT_ONCE, self.size))
            inverse[self._rows_at(positions)] = positions
        return inverse

    def __reduce__(self) -> tuple[Any, ...]:
        return RowPositions, (self.order, self.size, self.files, self.unskipped)
