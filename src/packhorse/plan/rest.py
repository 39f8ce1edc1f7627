"""What is left of an epoch at the step where a run changes, so that it can be planned anew."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

import numpy as np

from packhorse.plan.plan import PackPlan, Plan
from packhorse.plan.row_set import RowSet
from packhorse.util.arrays import Ints, runs

RowsAt: TypeAlias = Callable[[Ints], Ints]
_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Rest:
    """The ``size`` rows that are left of an epoch. ``rows`` gives each by its number among them."""

    epoch: int
    size: int
    rows: RowsAt
    begun: Ints = field(default_factory=lambda: np.empty((0, 4), np.int64))
    """What is left of documents that are partly gone: each span's row, start, stop and draw."""
    first_draw: int = 0
    """The number of the first draw, so that no random numbers of the epoch are used again."""
    bounds: Ints | None = None
    """The blocks among the rows if those are sorted, and so are still to be shuffled."""
    key: str = ""
    """A digest of how the rest has come about, for a cache."""

    def with_added(self, count: int, rows: RowsAt, spread: bool) -> Self:
        """Return the rest with more rows, which are ``spread`` evenly among its own or follow them."""
        joined = with_added(self.size, self.rows, count, rows, spread)
        return replace(self, size=self.size + count, rows=joined)

    def as_set(self, size: int) -> RowSet:
        """Return the rows, which are among the first ``size``, as a set."""
        return RowSet(size, map(self.rows, _ranges(self.size)))

    def in_blocks(self, bounds: Ints) -> Self:
        """Return the rest sorted, with the blocks that it has of those between some bounds."""
        rows = self.as_set(int(bounds[-1]))
        return replace(self, rows=rows, bounds=np.unique(rows.count_below(bounds)))


def spans_of(spans: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """Return those of some sorted spans that are of the given rows, and each one's place in those."""
    first, stop = spans[:, 0].searchsorted(rows), spans[:, 0].searchsorted(rows, "right")
    return spans[runs(first, stop - first)], np.arange(len(rows)).repeat(stop - first)


def _ranges(size: int) -> Iterator[Ints]:
    return (np.arange(start, min(start + _AT_ONCE, size)) for start in range(0, size, _AT_ONCE))


def with_added(size: int, rows: RowsAt, count: int, added: RowsAt, spread: bool) -> RowsAt:
    """Return an order of ``size`` rows with ``count`` more, which are ``spread`` in it or follow it.

    >>> with_added(4, lambda at: at, 2, lambda at: at + 10, True)(np.arange(6)).tolist()
    [0, 1, 10, 2, 3, 11]
    """

    def rows_at(positions: Ints) -> Ints:
        before, new = added_before(positions, size, count, spread)
        found = np.empty(len(positions), np.int64)
        if new.any():
            found[new] = added(before[new])
        if not new.all():
            found[~new] = rows((positions - before)[~new])
        return found

    return rows_at if count else rows


def added_before(positions: Ints, size: int, count: int, spread: bool) -> tuple[Ints, Ints]:
    """Return how many of the added rows come before each position, and whether one stands there."""
    edges = np.stack([positions, positions + 1])
    even = np.floor(edges * (spread * count / max(1, size + count))).astype(np.int64)
    before, after = np.maximum(even, edges - size)
    return before, after > before


def divide_plan(plan: Plan, units: int, rows: int, begun: Ints) -> tuple[Ints, Ints]:
    """Return the rows that are gone after some units of a plan and so many ``rows`` of the next.

    Next come the spans that are left of documents which are partly gone, as a ``Rest`` has them. Those
    in ``begun`` were partly gone before the plan.
    """
    edge = int(plan.spans_before(np.array([units]))[0]) + rows
    touched, later = np.unique(plan.rows[:edge]), plan.rows[edge:]
    if not isinstance(plan, PackPlan):
        return np.setdiff1d(touched, later), np.empty((0, 4), np.int64)
    spans = np.stack([plan.rows, plan.starts, plan.starts + plan.lengths, plan.draws], axis=1)
    spans = spans[edge:][np.isin(later, touched) | np.isin(later, begun)]
    spans = spans[np.lexsort((spans[:, 1], spans[:, 0]))]
    # Neighbouring pieces of a document are one again, which a longer pack can hold whole.
    apart = np.ones(len(spans) + 1, bool)
    apart[1:-1] = (spans[1:, 0] != spans[:-1, 0]) | (spans[1:, 1] != spans[:-1, 2])
    joined = spans[apart[:-1]]
    joined[:, 2] = spans[apart[1:], 2]
    return np.setdiff1d(touched, later), joined


def remaining_spans(
    keys: Ints | None, lengths: Ints, partial_spans: Ints
) -> tuple[Ints, Ints, Ints]:
    """Return the row, start and length of all that is left of some rows, in their order.

    The spans that are left of begun rows name those by their ``keys``.

    >>> remaining_spans(np.array([7, 8]), np.array([5, 9]), np.array([[8, 0, 2], [8, 6, 9]]))
    (array([0, 1, 1]), array([0, 0, 6]), array([5, 2, 3]))
    """
    if keys is None or not len(partial_spans):
        return np.arange(len(lengths)), np.zeros(len(lengths), np.int64), lengths
    spans = partial_spans[np.isin(partial_spans[:, 0], keys)]
    order = np.argsort(keys, kind="stable")
    whole = np.flatnonzero(~np.isin(keys, spans[:, 0]))
    rows = np.append(whole, order[np.searchsorted(keys, spans[:, 0], sorter=order)])
    starts = np.append(np.zeros(len(whole), np.int64), spans[:, 1])
    stops = np.minimum(np.append(lengths[whole], spans[:, 2]), lengths[rows])
    order = np.lexsort((starts, rows))
    return rows[order], starts[order], np.maximum(0, stops - starts)[order]
