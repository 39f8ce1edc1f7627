"""Provenance: which file and line each row came from, whatever has been done to the rows since."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from packhorse.messages import has_dicom, printable
from packhorse.plan.permutation import Permutation
from packhorse.sources.base import Source
from packhorse.store.metadata import FILE, LINE
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest

if TYPE_CHECKING:
    import pyarrow as pa

    from packhorse.sources.root import Root

Index: TypeAlias = range | Permutation | Ints
"""A selection of rows. A range or a permutation takes no memory."""
SourceRows: TypeAlias = tuple[Source, Ints, Ints]
"""One source of a mixture, the positions of its rows among those asked for, and its own numbers."""


def pick(index: Index, rows: Ints) -> Ints:
    """Return the entries of a selection at the given positions."""
    if isinstance(index, range):
        return index.start + rows * index.step
    return index(rows) if isinstance(index, Permutation) else index[rows]


class Provenance(ABC):
    """Says where the rows of a source came from. The defaults suit rows that came from no file."""

    @property
    @abstractmethod
    def root(self) -> "Root":
        """The data as it was opened, beneath any operators."""

    @property
    def file_names(self) -> Sequence[str]:
        """The files that the rows came from."""
        return self.root.file_names

    @property
    def counts(self) -> Counter[str]:
        """What was counted while just these rows were read or tokenized, such as empty documents."""
        return Counter()

    @property
    def numbering(self) -> tuple[Index, ...]:
        """The selections between these rows and the data as it was opened, the latest first."""
        return ()

    def numbers(self, rows: Ints) -> Ints:
        """Return the rows' numbers in the data as it was opened."""
        for index in self.numbering:
            rows = pick(index, rows)
        return rows

    def origins(self, rows: Ints) -> "pa.Table | None":
        """Return each row's file and line as the two hidden columns of a store, if they are known."""
        return None

    def origin(self, row: int) -> str | None:
        """Describe the file and line that a row came from, if they are known."""
        origins = self.origins(np.array([row]))
        return None if origins is None else self.origin_in(origins, 0)

    def origin_in(self, table: "pa.Table", row: int) -> str | None:
        """Describe the file and line of one row of a table that has the two hidden columns."""
        file, names = (
            table[FILE][row].as_py() if FILE in table.column_names else None,
            self.file_names,
        )
        if file is None or not 0 <= file < len(names):  # The names may be damaged.
            return None
        name, unit = printable(names[file]), self.root.unit_of(file)
        return name if unit == "file" else f"{name}, {unit} {table[LINE][row].as_py():,}"

    def place(self, row: int) -> str:
        """Describe where a row is for an error message: by its file and line, or by its number."""
        return self.shown_origin(row) or self.root.name_of(int(self.numbers(np.array([row]))[0]))

    def place_each(self, rows: Ints) -> list[str]:
        """Describe where each of many rows is, with one lookup of their origins."""
        origins = self.origins(rows) if len(rows) else None
        known = (origins and self._to_show(self.origin_in(origins, at)) for at in range(len(rows)))
        return [each or self.place(row) for each, row in zip(known, rows.tolist(), strict=True)]

    def source_names(self, rows: Ints) -> list[str] | None:
        """Return the name of each row's source, if the rows are drawn from a mixture."""
        return None

    def shown_origin(self, row: int) -> str | None:
        """Return a row's origin for a message or a report, if it is known and may be shown."""
        return self._to_show(self.origin(row))

    def _to_show(self, origin: str | None) -> str | None:
        """Hide a DICOM file and those beside it, whose paths may hold a patient's name."""
        hidden = origin is None or has_dicom([origin]) or self.root.info.about.private_files
        return None if hidden else origin


def places(source: Source, rows: Ints) -> Callable[[int], str]:
    """Return a function that describes a row, by its position among some, for an error message."""
    return lambda at: source.provenance.place(int(rows[at]))


def file_keys(source: Source) -> frozenset[str]:
    """Return keys of which two sources share one if they began with the same files, or none if unknown.

    One is of the names and one of the real paths, as a cache may have been made from another folder,
    or under another spelling. Of many files, a few evenly spaced ones stand for all.
    """
    root = source.provenance.root
    if root.fetches_file_names or not (names := source.provenance.file_names):
        return frozenset()
    base = root.info.about.base
    some = [names[at] for at in (*range(0, len(names), len(names) // 32 + 1), len(names) - 1)]
    real = [name if "://" in name else os.path.realpath(os.path.join(base, name)) for name in some]
    return frozenset(digest(len(names), each) for each in (some, real))


def by_source(source: Source, rows: Ints) -> list[SourceRows]:
    """Divide some rows among the sources of a mixture, which may each have other columns.

    Any other source is its own single part, and so is an operator on top of a mixture.
    """
    root = source.provenance.root
    parts = root.divide(rows) if root is source else None
    return [(source, np.arange(len(rows)), rows)] if parts is None else parts
