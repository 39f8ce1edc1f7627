"""The operator that puts more columns beside a source's own."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from packhorse.messages import listing
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import Source, SourceInfo, StepInfo
from packhorse.sources.column_data import ArrowColumn, ColumnData
from packhorse.sources.columns import Columns, Fetched
from packhorse.sources.memory import MemorySource
from packhorse.sources.operators import Operator, operators
from packhorse.sources.schema import Role, Schema
from packhorse.sources.selected import Selected
from packhorse.sources.sequences import Sequences
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.store.layout import single
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.types import field_of
from packhorse.util.arrays import TOKENS, Ints
from packhorse.util.hashing import digest


class Beside(Operator):
    """The rows of ``inner``, each with the same row of ``more``, whose columns have other names."""

    def __init__(self, inner: Source, more: Source) -> None:
        super().__init__(inner)
        self._more = more

    @cached_property
    def info(self) -> SourceInfo:
        added = StepInfo(f"columns added: {listing(self._more.schema.names)}")
        return self.inner.info.after(added, self._with_added)

    def _with_added(self, own: DatasetMetadata) -> DatasetMetadata:
        """Add what is known of the new columns, such as their classes, to the metadata."""
        more, schema = self._more.info.about, self._more.schema
        tokens = more if TOKENS in schema and more.vocabulary.size is not None else own
        by_column = ("classes", "rates", "tokenized", "respelled", "boxes", "boxes_on")
        return own.changed(
            vocabulary=tokens.vocabulary,
            chat=tokens.chat,
            images=own.images or bool(more.images and schema.having(Role.IMAGE, Role.MASK)),
            normalized=own.normalized + more.normalized,
            category_ids=own.category_ids or more.category_ids,
            group=own.group or more.group,
            folders=own.folders | _folders_of_text(self._more),
            **{fact: getattr(more, fact) | getattr(own, fact) for fact in by_column},
        )

    @property
    def added(self) -> list[str]:
        """The names of the new columns."""
        return self._more.schema.names

    @cached_property
    def schema(self) -> Schema:
        return Schema([*self.inner.schema, *self._more.schema])

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        own = None if columns is None else [n for n in columns if n not in self._more.schema]
        found = {} if own == [] else self.inner.read(rows, own, replace(visit, resizable=False))
        added = None if columns is None else [n for n in columns if n in self._more.schema]
        found = found | ({} if added == [] else self._more.read(rows, added, visit))
        return found if columns is None else {name: found[name] for name in columns}

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.read(rows, None, visit)

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self._more.fingerprint)

    @property
    def cache_key(self) -> str | None:
        keys = self.inner.cache_key, self._more.cache_key
        folders = [each for each in _folders_of_text(self._more).items() if each[1] != ""]
        return None if None in keys else digest("beside", keys, *folders)

    def sequences(self, column: str) -> Sequences | None:
        return (self._more if column in self._more.schema else self.inner).sequences(column)

    @property
    def arrow(self) -> ArrowRows:
        own, more = self.inner.arrow.sizes, self._more.arrow.sizes
        return ArrowRows.of(self, lambda rows: own(rows) + more(rows), self._table)

    def _table(self, rows: Ints, visit: Visit) -> pa.Table:
        table = self.inner.arrow.table(rows, replace(visit, resizable=False))
        more = self._more.arrow.table(rows, visit)
        for name in self.added:
            table = table.append_column(more.field(name), more[name])
        return table

    def add_files(self, watch: Watch) -> None:
        watch.add_source(self._more)


class WithGaps(MemorySource):
    """The rows of a table that ``index`` names, with missing values where that is -1.

    They are copied, so that each column is known to have gaps whichever rows are read.
    """

    def __init__(self, table: Source, index: Ints) -> None:
        used, at = np.unique(np.where(index < 0, index.max(), index), return_inverse=True)
        found = table.arrow.table(used, Visit(0, 0, used)).take(pa.array(at, mask=index < 0))
        columns: list[ColumnData] = [
            ArrowColumn(field_of(name, found[name].type, False), single(found[name]))
            for name in table.schema.names
        ]
        super().__init__(columns, table.info.about.changed(folders=_folders_of_text(table)))


def _folders_of_text(table: Source) -> dict[str, str | None]:
    """Return the folder where the paths in each of a table's columns would begin, if there is one."""
    texts = [f.name for f in table.schema if f.dtype is None or f.dtype.kind not in "biuf"]
    about, root, folder = table.info.about, table.provenance.root, None
    if texts and not root.fetches_file_names:
        found = {os.path.dirname(os.path.join(about.base, name)) for name in root.file_names}
        folder = None if len(found) > 1 else next(iter(found), "")
    return {name: about.folders.get(name, folder) for name in texts}


def only_selects_or_adds(source: Source) -> bool:
    """Return whether a source's operators leave every column as it was."""
    return all(isinstance(each, Selected | Beside) for each in operators(source))


def added_tables(chain: Iterable[Operator]) -> list[Source]:
    """Return the sources of the columns that some operators add."""
    return [each._more for each in chain if isinstance(each, Beside)]


def home_of(source: Source, rows: Ints, column: str) -> tuple[Source, Ints]:
    """Return the table that a column was joined from, with the rows in it, or else what is given."""
    at = rows
    for each in operators(source):
        if isinstance(each, Beside) and column in each.added:
            return home_of(each._more, at, column)
        at, column = each.inner_rows(at), (each.renaming or {}).get(column, column)
    return source, rows
