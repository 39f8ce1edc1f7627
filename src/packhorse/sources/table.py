"""The base class of sources that hold whole columns, in memory or mapped from a store."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from packhorse.sources.arrow_rows import ArrowRows, table_from
from packhorse.sources.column_data import ColumnData
from packhorse.sources.columns import Column, Columns
from packhorse.sources.root import Root
from packhorse.sources.sequences import Sequences
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.util.arrays import TOKENS, Ints, Ragged


class ColumnarSource(Root):
    """A source that reads rows by taking them from each of its columns."""

    _rebuilt = (*Root._rebuilt, "_sequences", "_takers")

    @abstractmethod
    def column_data(self, name: str) -> ColumnData:
        """Return one whole column."""

    @property
    def stored_names(self) -> list[str]:
        """The columns, and any hidden ones that are stored with them."""
        return self.schema.names

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        if columns is None:
            return self.fetch(rows, visit)
        if visit.deferred:
            return {name: self.column_data(name).take_deferred(rows) for name in columns}
        return {name: self.column_data(name).take(rows) for name in columns}

    def fetch(self, rows: Ints, visit: Visit) -> Columns:
        if visit.deferred:
            return self.read(rows, self.schema.names, visit)
        found = {}
        for name, take in self._takers:
            found[name] = take(rows)
        return found

    @cached_property
    def _takers(self) -> list[tuple[str, Callable[[Ints], Column]]]:
        return [(name, self.column_data(name).taker) for name in self.schema.names]

    def add_files(self, watch: Watch) -> None:
        for name in self.schema.names:
            watch.add_paths(self.column_data(name).mapped_paths(), mapped=True)

    def sequences(self, column: str) -> Sequences | None:
        if (found := self._sequences.get(column)) is None and column in self.schema:
            data = self.column_data(column)
            if data.runs is not None:
                found = self._sequences[column] = Sequences.of(data.runs)
            elif column != TOKENS and isinstance(data.numbers, Ragged):
                found = self._sequences[column] = Sequences.of_numbers(column, data.numbers)
        return found

    @cached_property
    def _sequences(self) -> dict[str, Sequences]:
        return {}

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self, self._sizes, self._table)

    def _sizes(self, rows: Ints) -> Ints:
        total = np.zeros(len(rows), np.int64)
        for name in self.schema.names:
            total += self.column_data(name).sizes(rows)
        return total

    def _table(self, rows: Ints, visit: Visit) -> pa.Table:
        return table_from([self.column_data(name).stored(rows) for name in self.stored_names])
