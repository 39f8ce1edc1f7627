"""The base class of the sources that read other tools' files in place."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.formats.files import base_of
from packhorse.formats.foreign.indexes import offsets_by
from packhorse.io.file import File
from packhorse.io.file_digests import digest_contents
from packhorse.messages import printable, show
from packhorse.sources.arrow_rows import ArrowRows, stored_form, table_from
from packhorse.sources.base import SourceInfo
from packhorse.sources.chunked import ChunkedSequences
from packhorse.sources.columns import Column, Columns, UntypedNumbers
from packhorse.sources.root import Root
from packhorse.sources.runs import read_in_runs
from packhorse.sources.schema import Field, Schema
from packhorse.sources.sequences import Sequences, lengths_in, no_tokens, token_runs
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Array, Ints, Ragged, as_ragged, offsets_of, read_only
from packhorse.util.hashing import WHOLE_BYTES, digest, stronger

_MEASURED_ROWS, _MEASURED_BYTES = 1 << 16, 32 << 20


class ForeignSource(Root):
    """The rows of files that stay where they are. It is pickled as ``arguments``, and opened again.

    A subclass gives ``column``, ``sizes`` and ``contents``, and sets ``bounds``, which has the first
    row of each of ``files`` and then the number of all rows.
    """

    format: ClassVar[str]
    arguments: tuple[Any, ...]
    bounds: Ints
    files: list[File]

    def __init__(
        self, label: str, files: list[File], names: Iterable[str], wanted: Sequence[str] | None
    ) -> None:
        self.label, self.files = label, files
        self._about = DatasetMetadata(label, origin_unit="row", base=base_of(files))
        self._names = list(names)
        for name in wanted or ():
            checks.has_column(name, self._names)
        self._names = list(wanted or self._names)
        if reserved := set(ORIGIN).intersection(self._names):
            raise DataError(
                f"{label}: the column name {min(reserved)} is reserved. Leave it out with columns=."
            )
        self._first_rows: dict[str, Ragged | None] = {}
        self._offsets: dict[str, Ints] = {}
        self._in_place: dict[str, Sequences] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.arguments

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @cached_property
    def info(self) -> SourceInfo:
        return SourceInfo(self.label, self._about)

    @cached_property
    def schema(self) -> Schema:
        return Schema.of(map(self.field, self._names), self._about)

    def field(self, name: str) -> Field:
        """Return a column's type, as far as the files state it."""
        return Field(name)

    @abstractmethod
    def sizes(self, rows: Ints) -> Ints:
        """Return about how many bytes each of some rows takes."""

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self, self.sizes, self._table)

    @abstractmethod
    def column(self, name: str, rows: Ints) -> Column:
        """Read one column of some rows."""

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        names = self._names if columns is None else columns
        return {name: self.column(name, rows) for name in names}

    def stored_columns(self, rows: Ints, visit: Visit) -> list[tuple[pa.Field, pa.Array]]:
        """Read all columns of some rows, in the form in which a store keeps them."""
        return [stored_form(*pair) for pair in self.read(rows, None, visit).items()]

    def _table(self, rows: Ints, visit: Visit) -> pa.Table:
        origins = self.origins(rows)
        hidden = [(origins.field(name), origins[name].chunk(0)) for name in ORIGIN]
        return table_from([*self.stored_columns(rows, visit), *hidden])

    @abstractmethod
    def contents(self) -> object:
        """Return what the fingerprint covers: sizes, sampled bytes, and options that decide rows."""

    def more_contents(self) -> str | None:
        """Return a digest of more of the bytes, where ``contents`` has only samples."""
        large = sum(file.size for file in self.all_files) > WHOLE_BYTES
        return digest_contents(self.all_files) if large else None

    @property
    def all_files(self) -> list[File]:
        """The files of the rows, and any others that reading uses."""
        return self.files

    @cached_property
    def _contents(self) -> str:
        return stronger(digest(self.format, self.contents()), self.more_contents())

    @property
    def fingerprint(self) -> str:
        return digest(self._contents, self._names)

    @cached_property
    def key(self) -> str:
        """The digest by which the cache knows the files, whichever columns are read."""
        return digest([(file.real, file.modified) for file in self.files], self._contents)

    @property
    def cache_key(self) -> str:
        return digest(self.key, self._names)

    @cached_property
    def file_names(self) -> Sequence[str]:
        return [file.name for file in self.files]

    def add_files(self, watch: Watch) -> None:
        watch.add(self.all_files)

    def dialect(self) -> dict[str, Any]:
        """Describe how the files are understood, for people to read."""
        return {}

    def described(self) -> dict[str, Any]:
        return {"format": self.format, "files": len(self.files), "dialect": self.dialect()}

    def files_of(self, rows: Ints) -> Ints:
        """Return the number of each row's file."""
        return np.searchsorted(self.bounds, rows, side="right") - 1

    def origins(self, rows: Ints) -> pa.Table:
        files = self.files_of(rows)
        return pa.table([files.astype(np.int32), rows - self.bounds[files] + 1], ORIGIN)

    def value_error(self, row: int, name: str, how: object) -> DataError:
        """Return the error for one value that can't be read."""
        return DataError(
            f"{self.place(int(row))}, column {show(name)} can't be read: {printable(how)}. "
            "Copy or write the file again, or leave the column out with columns=."
        )

    def chunked(self, column: str = TOKENS) -> ChunkedSequences | None:
        """Return a column as documents, if its ids can be used where they lie."""
        return None

    def sequences(self, column: str) -> Sequences | None:
        if column not in self._in_place and (documents := self.chunked(column)) is not None:
            self._in_place[column] = documents.sequences
        if column in self._in_place:
            return self._in_place[column]
        if self._first_row(column) is None:
            return None
        return Sequences(partial(self._lengths, column), partial(self._locate, column))

    def _lengths(self, column: str, rows: Ints) -> Ints:
        """Return some rows' lengths. The files do not list them, so they are measured and cached."""
        if not len(rows):
            return np.empty(0, np.int64)
        if column not in self._offsets:
            self._offsets[column] = self._measured(column)
        offsets = self._offsets[column]
        return lengths_in(offsets, rows, int(offsets[-1]))

    def _locate(self, column: str, rows: Ints, visit: Visit) -> tuple[Ragged, Ints]:
        first_row = self._first_row(column)
        found = self._ragged(column, rows) if first_row is not None and len(rows) else first_row
        if found is None or not _are_ids(found):
            raise no_tokens(self, column)
        values = self._unsigned(found, rows) if column == TOKENS else found.values
        return Ragged(read_only(values), read_only(found.offsets)), np.arange(len(rows))

    def _unsigned(self, ids: Ragged, rows: Ints) -> Array:
        """Refuse negative token ids, and return the others unsigned where they fit.

        That type spares a later check of rows all over the data, which would decode many blocks.
        """
        values = ids.values if len(rows) else ids.values[:0]
        if values.dtype.kind == "u":
            return values
        if values.min(initial=0) < 0:
            at = int(np.argmax(values < 0))
            row = rows[np.searchsorted(ids.offsets, at, "right") - 1]
            raise self.value_error(
                row, TOKENS, f"a token id must not be negative, found {values[at]}"
            )
        return values.astype(np.uint32) if values.max(initial=0) < 2**32 else values

    def _first_row(self, name: str) -> Ragged | None:
        """Return a column's first row if it is a list of numbers; for token ids, of whole ones."""
        if name not in self._first_rows:
            first, found = np.arange(min(1, len(self))), None
            if name in self._names:
                column = self.column(name, first)
                numbers = column.numbers if isinstance(column, UntypedNumbers) else column
                if isinstance(numbers, Ragged) or _are_lists(numbers):
                    found = self._ragged(name, first)
            listed = found is not None and (name != TOKENS or _are_ids(found))
            self._first_rows[name] = found if listed else None
        return self._first_rows[name]

    def _ragged(self, name: str, rows: Ints) -> Ragged:
        column = self.column(name, rows)
        numbers = column.numbers if isinstance(column, UntypedNumbers) else column
        return token_runs(self, numbers, rows) if isinstance(numbers, list) else as_ragged(numbers)

    def _measured(self, name: str) -> Ints:
        def measure(rows: Ints, _: Visit) -> Ints:
            return self._ragged(name, rows).lengths()

        def step(number: int, last: int) -> Ints:
            start, stop = number * _MEASURED_ROWS, (number + 1) * _MEASURED_ROWS
            runs = read_in_runs(self, measure, start=start, stop=stop, most_bytes=_MEASURED_BYTES)
            return last + offsets_of(np.concatenate([lengths for _, lengths in runs]))[1:]

        steps = -(-len(self) // _MEASURED_ROWS)
        return offsets_by(step, steps, self.label, (self.key, "lengths", name))


def _are_ids(runs: Ragged) -> bool:
    return runs.values.ndim == 1 and runs.values.dtype.kind in "iu"


def _are_lists(values: Array | list[Any]) -> bool:
    """Return whether a column may hold lists of whole numbers or arrays, judging by its first value."""
    if isinstance(values, np.ndarray):
        return values.ndim > 1
    first = next(iter(values), 0)
    first = first.tolist() if isinstance(first, np.ndarray) else first
    return first is None or (isinstance(first, list) and set(map(type, first)) <= {int})
