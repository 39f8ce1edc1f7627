"""Some rows of a source, and some of its columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from packhorse.plan.permutation import Permutation
from packhorse.sources.base import Index, Operator, Source, no_tokens, pick
from packhorse.sources.columns import Columns, Fetched
from packhorse.sources.visit import Visit
from packhorse.util.arrays import TOKENS, Ints, Ragged
from packhorse.util.hashing import digest, digest_bytes

if TYPE_CHECKING:
    import pyarrow as pa

    from packhorse.store.metadata import About


class Selected(Operator):
    """The rows of ``inner`` that ``index`` names."""

    def __init__(self, inner: Source, index: Index) -> None:
        super().__init__(inner)
        self._index = index

    def __len__(self) -> int:
        return len(self._index)

    def beneath(self, rows: Ints) -> Ints:
        return pick(self._index, rows)

    @cached_property
    def blocks(self) -> Ints | None:
        """Those of ``inner``, if the rows are still in its order."""
        index, bounds = self._index, self.inner.blocks
        if bounds is None or isinstance(index, Permutation):
            return None
        if isinstance(index, range):
            before = np.clip(-(-(bounds - index.start) // index.step), 0, len(index))
            return np.unique(before) if index.step > 0 else None
        return None if (index[1:] < index[:-1]).any() else np.unique(np.searchsorted(index, bounds))

    @property
    def numbering(self) -> tuple[Index, ...]:
        return (self._index, *self.inner.numbering)

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return super().fetch(rows, _exact(visit))

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        return super().read(rows, columns, _exact(visit))

    def table(self, rows: Ints, visit: Visit) -> "pa.Table":
        return super().table(rows, _exact(visit))

    @cached_property
    def _choice(self) -> object:
        index = self._index
        if isinstance(index, range):
            return "range", index.start, len(index), index.step
        if isinstance(index, Permutation):
            return "permutation", index.size, index.key
        return digest_bytes(index)

    @property
    def choice(self) -> object:
        return self.inner.choice, self._choice

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self._choice)

    @property
    def identity(self) -> str | None:
        inner = self.inner.identity
        return None if inner is None else digest(inner, self._choice)

    @property
    def counts(self) -> Counter[str]:
        return Counter()  # They are of all the rows.

    def runs(self, column: str = TOKENS) -> Ragged | None:
        index, runs = self._index, self.inner.runs(column)
        if runs is None or not isinstance(index, range) or index.step != 1:
            return None
        return Ragged(runs.values, runs.offsets[index.start : index.start + len(index) + 1])


def _exact(visit: Visit) -> Visit:
    """Rows are chosen by number, so no map beneath may change how many there are."""
    return replace(visit, resizable=False) if visit.resizable else visit


class Projected(Operator):
    """The columns of ``inner`` that are the values of ``names``, under the names that are its keys."""

    def __init__(self, inner: Source, names: dict[str, str]) -> None:
        super().__init__(inner)
        self.names = names

    @property
    def column_names(self) -> list[str]:
        return list(self.names)

    @property
    def about(self) -> "About":
        return self.inner.about.renamed(self.names)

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
    def identity(self) -> str | None:
        inner = self.inner.identity
        return None if inner is None else digest(inner, list(self.names.items()))

    def runs(self, column: str = TOKENS) -> Ragged | None:
        return self.inner.runs(self.names[column]) if column in self.names else None

    @property
    def has_lengths(self) -> bool:
        return (
            self.inner.has_lengths if self.names.get(TOKENS) == TOKENS else self.runs() is not None
        )

    def lengths(self, rows: Ints, column: str = TOKENS) -> Ints:
        return self.inner.lengths(rows, self._old(column))

    def locate(self, rows: Ints, visit: Visit, column: str = TOKENS) -> tuple[Ragged, Ints]:
        return self.inner.locate(rows, visit, self._old(column))

    def _old(self, column: str) -> str:
        if column not in self.names:
            raise no_tokens(self, column)
        return self.names[column]

    def table(self, rows: Ints, visit: Visit) -> "pa.Table":
        from packhorse.store.manifest import ORIGIN

        if self.user_code:  # The columns that are left out may be such as can't be stored.
            return Source.table(self, rows, visit)
        table = self.inner.table(rows, visit)
        names = self.names | {name: name for name in ORIGIN if name in table.column_names}
        return table.select(list(names.values())).rename_columns(list(names))
