"""An operator for one batch, in which the user's code makes each visit of a row only once."""

from collections.abc import Sequence

import numpy as np

from packhorse.sources.base import Source, as_columns
from packhorse.sources.columns import Columns, Fetched, take_rows
from packhorse.sources.operators import Operator
from packhorse.sources.sequences import Sequences
from packhorse.sources.visit import Visit
from packhorse.util import checks
from packhorse.util.arrays import Ints


class ReadOnce(Operator):
    """The rows of one batch, made at the first read and kept for the others.

    Code that draws from the global generators gives other values at each call, so the copies of a row,
    and a row's token ids and its other columns, agree only if they come from one call.
    """

    def __init__(self, inner: Source, rows: Ints, visit: Visit) -> None:
        super().__init__(inner)
        self._draws, first = np.unique(visit.draws, return_index=True)
        self._trace = visit.trace
        self._made = inner.fetch(
            rows[first], Visit(visit.seed, visit.epoch, self._draws, visit.trace)
        )

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        if visit.trace is not self._trace:  # It is a sample of other rows, to find their shapes.
            return self.inner.fetch(rows, visit)
        at = self._draws.searchsorted(visit.draws)
        if isinstance(self._made, list):
            return [self._made[each] for each in at.tolist()]
        return {name: take_rows(column, at) for name, column in self._made.items()}

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        found = as_columns(self, self.fetch(rows, visit), rows)
        for name in columns or ():
            checks.has_column(name, found)
        return found if columns is None else {name: found[name] for name in columns}

    def sequences(self, column: str) -> Sequences | None:
        if (inner := self.inner.sequences(column)) is None:
            return None
        return Sequences.by_reading(self, column, inner.lengths)._replace(known=inner.known)
