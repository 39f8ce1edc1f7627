"""The operators that choose some rows of a source, and some of its columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from packhorse.messages import count, listing
from packhorse.plan.permutation import Permutation
from packhorse.sources.base import Source, SourceInfo, StepInfo
from packhorse.sources.blocks import Blocks
from packhorse.sources.columns import Columns, Fetched
from packhorse.sources.operators import Operator
from packhorse.sources.provenance import Index, Provenance, pick
from packhorse.sources.root import Root
from packhorse.sources.schema import Schema
from packhorse.sources.sequences import Sequences
from packhorse.sources.visit import Visit
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.util.arrays import TOKENS, Ints, Ragged
from packhorse.util.hashing import digest, digest_bytes

if TYPE_CHECKING:
    import pyarrow as pa

    from packhorse.sources.arrow_rows import ArrowRows


class Selected(Operator):
    """The rows of ``inner`` that ``index`` names, in that order."""

    _rebuilt = (*Operator._rebuilt, "provenance", "_sequences")

    def __init__(self, inner: Source, index: Index) -> None:
        super().__init__(inner)
        self._index = index

    def __len__(self) -> int:
        return len(self._index)

    def inner_rows(self, rows: Ints) -> Ints:
        return pick(self._index, rows)

    @cached_property
    def info(self) -> SourceInfo:
        chosen = f"{len(self):,} of {count(len(self.inner), 'row')} chosen"
        return self.inner.info.after(StepInfo(chosen))

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.inner.fetch(pick(self._index, rows), _exact(visit))

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        return self.inner.read(pick(self._index, rows), columns, _exact(visit))

    @cached_property
    def _index_key(self) -> object:
        index = self._index
        if isinstance(index, range):
            return "range", index.start, len(index), index.step
        if isinstance(index, Permutation):
            return "permutation", index.size, index.key
        return digest_bytes(index)

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self._index_key)

    @property
    def cache_key(self) -> str | None:
        inner = self.inner.cache_key
        return None if inner is None else digest(inner, self._index_key)

    @cached_property
    def provenance(self) -> Provenance:
        return SelectedProvenance(self.inner.provenance, self._index)

    def sequences(self, column: str) -> Sequences | None:
        if column not in self._sequences:
            self._sequences[column] = self._selected(column)
        return self._sequences[column]

    @cached_property
    def _sequences(self) -> dict[str, Sequences | None]:
        return {}

    def _selected(self, column: str) -> Sequences | None:
        index, inner = self._index, self.inner.sequences(column)
        runs = None if inner is None else inner.contiguous
        if runs is not None and isinstance(index, range) and index.step == 1:
            offsets = runs.offsets[index.start : index.start + len(index) + 1]
            return Sequences.of(Ragged(runs.values, offsets))
        return None if inner is None else inner.select(partial(pick, index))

    @property
    def blocks(self) -> Blocks:
        return self.inner.blocks._replace(bounds=self._bounds)

    @cached_property
    def _bounds(self) -> Ints | None:
        """The blocks of ``inner`` among the chosen rows, if those are still in its order."""
        index, bounds = self._index, self.inner.blocks.bounds
        if bounds is None or isinstance(index, Permutation):
            return None
        if isinstance(index, range):
            before = np.clip(-(-(bounds - index.start) // index.step), 0, len(index))
            return np.unique(before) if index.step > 0 else None
        return None if (index[1:] < index[:-1]).any() else np.unique(np.searchsorted(index, bounds))

    @property
    def arrow(self) -> "ArrowRows":
        from packhorse.sources.arrow_rows import ArrowRows

        inner, inner_rows = self.inner.arrow, self.inner_rows
        return ArrowRows.of(
            self,
            lambda rows: inner.sizes(inner_rows(rows)),
            lambda rows, visit: inner.table(inner_rows(rows), _exact(visit)),
        )


class SelectedProvenance(Provenance):
    """The provenance of a selection. It has no ``counts`` unless given, as those are of all rows."""

    def __init__(self, inner: Provenance, index: Index, counts: Counter[str] | None = None) -> None:
        self._inner, self._index, self._counts = inner, index, counts

    @property
    def counts(self) -> Counter[str]:
        return Counter(self._counts)

    @property
    def root(self) -> Root:
        return self._inner.root

    @property
    def numbering(self) -> tuple[Index, ...]:
        return (self._index, *self._inner.numbering)

    def origins(self, rows: Ints) -> "pa.Table | None":
        return self._inner.origins(pick(self._index, rows))

    def place_each(self, rows: Ints) -> list[str]:
        return self._inner.place_each(pick(self._index, rows))


def _exact(visit: Visit) -> Visit:
    """Forbid the maps beneath to change the number of rows, since rows are chosen by number."""
    return replace(visit, resizable=False) if visit.resizable else visit


class Projected(Operator):
    """Some columns of ``inner``. The dict ``names`` has each one's new name, and its old one."""

    _rebuilt = (*Operator._rebuilt, "schema")

    def __init__(self, inner: Source, names: dict[str, str]) -> None:
        super().__init__(inner)
        self.names = names
        kept = listing(new if new == old else f"{old} as {new}" for new, old in names.items())
        self._step_info = StepInfo(f"columns kept: {kept}")

    @property
    def renaming(self) -> dict[str, str]:
        return self.names

    @cached_property
    def info(self) -> SourceInfo:
        return self.inner.info.after(
            self._step_info, partial(DatasetMetadata.renamed, names=self.names)
        )

    @cached_property
    def schema(self) -> Schema:
        inner = self.inner.schema
        return Schema(inner[old].named(new) for new, old in self.names.items())

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        names = self.names if columns is None else {name: self.names[name] for name in columns}
        found = self.inner.read(rows, list(names.values()), visit)
        return {new: found[old] for new, old in names.items()}

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.read(rows, None, visit)

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self.names)

    @property
    def cache_key(self) -> str | None:
        inner = self.inner.cache_key
        return None if inner is None else digest(inner, list(self.names.items()))

    def sequences(self, column: str) -> Sequences | None:
        old = self.names.get(column)
        found = None if old is None else self.inner.sequences(old)
        if found is None or column != TOKENS or old == TOKENS or found.contiguous is not None:
            return found
        return found._replace(known=False)  # Nothing shows that its lists are token ids.

    @property
    def arrow(self) -> "ArrowRows":
        from packhorse.sources.arrow_rows import ArrowRows

        # The columns that the user's code makes and that are left out may be such as can't be stored.
        table = None if self.info.user_code else self._table
        return ArrowRows.of(self, self.inner.arrow.sizes, table)

    def _table(self, rows: Ints, visit: Visit) -> "pa.Table":
        table = self.inner.arrow.table(rows, visit)
        names = self.names | {name: name for name in ORIGIN if name in table.column_names}
        return table.select(list(names.values())).rename_columns(list(names))
