"""A source of whole columns, in memory or mapped."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.sources.arrow_rows import table_from
from packhorse.sources.base import Source
from packhorse.sources.column_data import Held
from packhorse.sources.columns import Column, Columns
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.util.arrays import TOKENS, Ints, Ragged


class Table(Source):
    """Reads rows by taking them from each column."""

    @abstractmethod
    def held(self, name: str) -> Held:
        """One column."""

    @property
    def stored_names(self) -> list[str]:
        """The columns, and any hidden ones that are stored with them."""
        return self.column_names

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        if columns is None:
            return self.fetch(rows, visit)
        return {name: self.held(name).take(rows) for name in columns}

    def fetch(self, rows: Ints, visit: Visit) -> Columns:
        found = {}
        for name, take in self._takers:
            found[name] = take(rows)
        return found

    @cached_property
    def _takers(self) -> list[tuple[str, Callable[[Ints], Column]]]:
        return [(name, self.held(name).taker) for name in self.column_names]

    def add_files(self, watch: Watch) -> None:
        for name in self.column_names:
            watch.add_paths(self.held(name).mapped_paths(), mapped=True)

    def runs(self, column: str = TOKENS) -> Ragged | None:
        return self.held(column).runs if column in self.column_names else None

    def lengths(self, rows: Ints, column: str = TOKENS) -> Ints:
        other = column != TOKENS and column in self.column_names
        numbers = self.held(column).numbers if other else None
        return (
            numbers.lengths(rows) if isinstance(numbers, Ragged) else super().lengths(rows, column)
        )

    def locate(self, rows: Ints, visit: Visit, column: str = TOKENS) -> tuple[Ragged, Ints]:
        return self._token_runs if column == TOKENS else self._runs(column), rows

    @cached_property
    def _token_runs(self) -> Ragged:
        return self._runs(TOKENS)

    def __getstate__(self) -> dict[str, Any]:
        # Views would be sent as copies.
        return {k: value for k, value in vars(self).items() if k not in ("_token_runs", "_takers")}

    def sizes(self, rows: Ints) -> Ints:
        total = np.zeros(len(rows), np.int64)
        for name in self.column_names:
            total += self.held(name).sizes(rows)
        return total

    def table(self, rows: Ints, visit: Visit) -> pa.Table:
        return table_from([self.held(name).stored(rows) for name in self.stored_names])
