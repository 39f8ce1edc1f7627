"""Keeping a stream's batches to the columns and types of its first rows, whatever later rows have.

A later row that differs is marked as it is read. It is refused only where the column is handed over,
so a column that nothing uses may hold anything.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.base import Source
from packhorse.sources.columns import Columns, Fetched, plain_values
from packhorse.sources.operators import Operator, current_names, rebased
from packhorse.sources.schema import LOSS_COLUMNS, Schema
from packhorse.sources.selected import Projected
from packhorse.sources.visit import Visit
from packhorse.streams.rows import Chunk, StreamRows
from packhorse.util.arrays import Ints


def check_kinds(root: StreamRows, rows: Ints, names: Iterable[str]) -> None:
    """Refuse a row that has another kind of value than the first rows in one of some columns."""
    for (name, kind), marked in root.row_origins.mismatches.items():
        if kind and name in names and len(found := rows[marked[rows]][:1]):
            value = None
            if name in root.schema:
                value = plain_values(root.read(found, [name], Visit(0, 0, found))[name])[0]
            raise DataError(
                f"{root.place(int(found[0]))}, column {show(name)}: expected {kind}, as in the first "
                f"rows, found {show(value)}. Mend the file, leave the column out with "
                ".remove_columns(), give a table's column its type with types=, or use ph.read(), "
                "which takes mixed types."
            )


def drop_late_columns(rows: StreamRows) -> StreamRows:
    """Return rows as they were read, without the columns that the stream's first rows lack."""
    if not isinstance(rows, Chunk) or not (late := rows.row_origins.late_columns):
        return rows
    kept = [name for name in rows.schema.names if name not in late]
    every = np.arange(len(rows))
    mismatches = {key: marked for key, marked in rows.row_origins.mismatches.items() if key[1]}
    columns = rows.read(every, kept, Visit(0, 0, every))
    return Chunk(columns, replace(rows.row_origins, mismatches=mismatches), rows.info.about)


def find_late_columns(template: Source, root: Source | None) -> tuple[str, ...]:
    """Return the columns that batches leave out: later rows brought them, and no operator makes them.

    One that says what is learned is refused instead.
    """
    if not isinstance(root, StreamRows) or not root.row_origins.late_columns:
        return ()
    usual = template.schema.names
    late = tuple(name for name in root.row_origins.late_columns if name not in usual)
    for name in late:
        if usual and name in LOSS_COLUMNS and current_names(rebased(template, root), [name]):
            row = int(np.argmax(root.row_origins.mismatches[name, ""]))
            raise DataError(
                f"{root.place(row)}: the column {show(name)} is "
                "not among those of the first rows. Name the ones to read with columns=."
            )
    return late


def apply_template(template: Source, root: Source, late: tuple[str, ...] = ()) -> Source:
    """Put a stream's lazy operators over some of its rows, to be handed over without ``late``."""
    source = rebased(template, root)
    if isinstance(root, StreamRows) and root.row_origins.mismatches:
        return _DriftChecked(source, root, late)
    return source


class _DriftChecked(Operator):
    """An operator that checks the kinds of value in what is read, and leaves out ``late`` columns."""

    def __init__(self, inner: Source, rows: StreamRows, late: tuple[str, ...]) -> None:
        super().__init__(inner)
        self._rows, self._late = rows, set(late)

    @property
    def schema(self) -> Schema:
        return Schema(each for each in self.inner.schema if each.name not in self._late)

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        return self._check_and_drop(self.inner.read(rows, columns, visit), rows)

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        found = self.inner.fetch(rows, visit)
        if isinstance(found, dict):
            return self._check_and_drop(found, rows)
        return [
            self._check_and_drop(row, rows[at : at + 1]) if type(row) is dict else row
            for at, row in enumerate(found)
        ]

    def _check_and_drop(self, columns: Columns, rows: Ints) -> Columns:
        check_kinds(self._rows, rows, columns)
        return {name: column for name, column in columns.items() if name not in self._late}


class ProjectedWithLate(Projected):
    """A projection that removes or renames columns, and keeps any that the first rows lack."""

    def __init__(self, inner: Source, names: dict[str, str]) -> None:
        super().__init__(inner, names)
        self._known, self._late = inner.schema.names, frozenset[str]()

    def over(self, inner: Source) -> "ProjectedWithLate":
        operator, root = copy.copy(self), inner.provenance.root
        operator.inner = inner
        if isinstance(root, StreamRows) and (late := root.row_origins.late_columns):
            # The schema of a map was inferred from the first rows, so it can't say what has come since.
            kept = [n for n in current_names(inner, late) if n not in (*self.names, *self._known)]
            operator.names, operator._late = self.names | {n: n for n in kept}, frozenset(kept)
        return operator

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        if not self._late or columns is not None:
            return super().read(rows, columns, visit)
        found = self.inner.read(rows, None, visit)  # A map may have taken a late column away.
        return {
            n: found[old] for n, old in self.names.items() if old in found or n not in self._late
        }
