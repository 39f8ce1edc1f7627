"""The operator that puts more columns beside a source's own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import pyarrow as pa

from packhorse.messages import listing
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import Source, SourceInfo, StepInfo
from packhorse.sources.columns import Columns, Fetched
from packhorse.sources.operators import Operator
from packhorse.sources.schema import Schema
from packhorse.sources.sequences import Sequences
from packhorse.sources.visit import Visit
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest


class Beside(Operator):
    """The rows of ``inner``, each with the same row of ``more``, whose columns have other names."""

    def __init__(self, inner: Source, more: Source) -> None:
        super().__init__(inner)
        self._more = more

    @cached_property
    def info(self) -> SourceInfo:
        return self.inner.info.after(StepInfo(f"columns added: {listing(self._more.schema.names)}"))

    @cached_property
    def schema(self) -> Schema:
        return Schema([*self.inner.schema, *self._more.schema])

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        own = None if columns is None else [n for n in columns if n not in self._more.schema]
        found = {} if own == [] else self.inner.read(rows, own, replace(visit, resizable=False))
        found = found | self._more.read(rows, None, visit)
        return found if columns is None else {name: found[name] for name in columns}

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.read(rows, None, visit)

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self._more.fingerprint)

    @property
    def cache_key(self) -> str | None:
        keys = self.inner.cache_key, self._more.cache_key
        return None if None in keys else digest("beside", keys)

    def sequences(self, column: str) -> Sequences | None:
        return (self._more if column in self._more.schema else self.inner).sequences(column)

    @property
    def arrow(self) -> ArrowRows:
        own, more = self.inner.arrow.sizes, self._more.arrow.sizes
        return ArrowRows.of(self, lambda rows: own(rows) + more(rows), self._table)

    def _table(self, rows: Ints, visit: Visit) -> pa.Table:
        table = self.inner.arrow.table(rows, replace(visit, resizable=False))
        more = self._more.arrow.table(rows, visit)
        for field, column in zip(more.schema, more.columns, strict=True):
            table = table.append_column(field, column)
        return table
