"""WebDataset tars that are read in any order, through an index of their members in the cache.

The index has a row for each of theirs: the key, the file, and for each field a start and a size.
The few rows that are schema samples of a field also have their facts.
"""

import json
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import DataError, PipelineError
from packhorse.formats import tar
from packhorse.formats.foreign.base import ForeignSource
from packhorse.formats.foreign.file_access import MappedFiles, can_map, damaged, sample_files
from packhorse.formats.foreign.indexes import index_of
from packhorse.formats.foreign.schema_samples import SchemaSamples, without_samples
from packhorse.formats.options import FoundData
from packhorse.formats.tarfile_internals import TarReader
from packhorse.io.file import File, check_unchanged, reading, unreadable
from packhorse.messages import printable, show
from packhorse.sources.columns import Column, NonNumericValues
from packhorse.sources.schema import BYTES, TEXT, Field
from packhorse.sources.stored import StoreSource
from packhorse.sources.visit import Visit
from packhorse.store import manifest as mf
from packhorse.store import revisions
from packhorse.store.layout import single
from packhorse.store.parts import Part, Position
from packhorse.store.types import concat
from packhorse.store.values import to_arrow
from packhorse.util.arrays import Ints

_START, _SIZE, _FACTS = "start of ", "size of ", "facts of "
_ROWS_A_PART = 1 << 13
_DTYPES: dict[str, np.dtype[Any]] = {"text": TEXT, "bytes": BYTES, "int": np.dtype(np.int64)}
"""The type of each kind of field whose name alone shows it."""
_read_facts = msgspec.json.Decoder(list[tuple[str, int]]).decode


class Tars(ForeignSource):
    """The source that reads tars in place, with the same rows as ``Tar`` gives.

    ``limit`` is the most bytes that one row may take.
    """

    format = "tar"

    def __init__(
        self, label: str, files: list[File], wanted: Sequence[str] | None, limit: int
    ) -> None:
        self.arguments = label, files, wanted, limit
        self.files, self._maps = files, MappedFiles(files)
        parts = partial(index_parts, label, files, limit)
        index = index_of(label, (self.key, limit, revisions.TAR_INDEX), parts)
        self._index, self._keys = index, StoreSource(index).column_data("key")
        fields = [n.removeprefix(_START) for n in index.schema.names if n.startswith(_START)]
        super().__init__(label, self.files, [tar.KEY, *fields], wanted)
        self.bounds = np.searchsorted(self._numbers("file"), np.arange(len(self.files) + 1))
        self._spans = {
            name: (self._numbers(_START + name), self._numbers(_SIZE + name))
            for name in self._names
            if name != tar.KEY
        }
        self._samples: dict[str, list[Any]] = {}

    def _numbers(self, name: str) -> Ints:
        """Return a column of the index. A missing value is 0 there, and no member starts at 0."""
        column = self._index.column(name)
        return np.frombuffer(column.buffers()[1], np.int64, len(column))

    def field(self, name: str) -> Field:
        dtype = TEXT if name == tar.KEY else _DTYPES.get(tar.kind_of(name))
        return Field(name) if dtype is None else Field(name, dtype=dtype, ndim=0)

    def contents(self) -> object:
        return sample_files(self.files)

    def sizes(self, rows: Ints) -> Ints:
        return sum((sizes[rows] for _, sizes in self._spans.values()), np.full(len(rows), 64))

    def column(self, name: str, rows: Ints) -> Column:
        if name == tar.KEY:
            return self._keys.take(rows)
        if tar.kind_of(name) in ("text", "bytes"):
            return NonNumericValues(self._values(name, rows))
        return without_samples(len(self._sample_values(name)), *self._with_samples(name, rows))

    def stored_columns(self, rows: Ints, visit: Visit) -> list[tuple[pa.Field, pa.Array]]:
        columns = []
        for name in self._names:
            if name == tar.KEY:
                array = self._keys.stored(rows)[1]
            elif (kind := tar.kind_of(name)) in ("text", "bytes"):
                wide = pa.large_string() if kind == "text" else pa.large_binary()
                array = pa.array(self._values(name, rows), wide)
            else:
                array = self._with_samples(name, rows)[1][len(self._sample_values(name)) :]
            columns.append((pa.field(name, array.type), array))
        return columns

    def _with_samples(self, name: str, rows: Ints) -> tuple[pa.Field, pa.Array]:
        """Read some rows of a field after its schema samples, so that they get the column's type."""
        values = self._sample_values(name) + self._values(name, rows)
        try:
            arrays = [to_arrow(name, values)]
        except DataError:  # Arrays of several types, or with gaps, which a store would widen.
            arrays = [to_arrow(name, [value]) for value in values]
        table = concat([pa.table({name: array}) for array in arrays])
        return table.field(0), single(table[0])

    def _sample_values(self, name: str) -> list[Any]:
        """Return the values of a field's schema samples, and None too if any row lacks the field."""
        if name not in self._samples:
            column, seen = self._index.validated_column(_FACTS + name), SchemaSamples()
            rows = pc.indices_nonzero(column.is_valid())
            found = zip(rows.to_pylist(), column.take(rows).to_pylist(), strict=True)
            try:
                needed = [row for row, facts in found if seen.admit(_read_facts(facts))]
            except (msgspec.DecodeError, TypeError) as error:
                raise mf.damaged(self._index.folder, error) from None
            gap = [None] * bool(self._index.column(_START + name).null_count)
            self._samples[name] = self._values(name, np.array(needed, np.int64)) + gap
        return self._samples[name]

    def _values(self, name: str, rows: Ints) -> list[Any]:
        starts, sizes = (each[rows].tolist() for each in self._spans[name])
        files = self.files_of(rows)
        lines = (rows - self.bounds[files] + 1).tolist()
        return list(map(partial(self._value, name), files.tolist(), lines, starts, sizes))

    def _value(self, name: str, number: int, line: int, start: int, size: int) -> Any:
        if not start:
            return None
        file, data = self.files[number], self._maps[number][start : start + size].tobytes()
        if len(data) != size:
            raise damaged(file, f"row {line:,} is not where its index in the cache has it")
        return tar.value_of(file, line, name, data)


def open_tars(found: FoundData) -> Tars | None:
    """Open tars in place if all are plain files on a disk, or else return None."""
    if (other := next((file for file in found.files if not can_map(file)), None)) is None:
        return Tars(found.label, found.files, found.columns, found.options.max_row_bytes)
    if found.options.refuses_cache:
        raise PipelineError(
            f"{printable(other.name)} is compressed or not on a disk, so it can't be read in place. "
            "Leave out cache=False, or use ph.stream()."
        )
    return None


def index_parts(label: str, files: list[File], limit: int, position: Position) -> Iterator[Part]:
    """Yield the parts of the index. A position is a file, and the rows of it that are done."""
    first, done = position or (0, 0)
    rows: list[dict[str, Any]] = []
    seen: dict[str, SchemaSamples] = {}
    for number, file in enumerate(files[first:], first):
        for line, row in enumerate(_rows_of(file, limit, seen)):
            if len(rows) >= _ROWS_A_PART:
                yield Part(_table(label, rows), (number, line), number / len(files))
                rows = []
            if number > first or line >= done:
                rows.append({"file": number, **row})
    if not rows:
        raise DataError(f"{label} has no rows.")
    yield Part(_table(label, rows), None, 1.0)


def _rows_of(file: File, limit: int, seen: dict[str, SchemaSamples]) -> Iterator[dict[str, Any]]:
    """Yield the index's row for each row of a tar. ``seen`` has each field's schema samples so far."""

    def entry(archive: TarReader, member: tarfile.TarInfo, name: str) -> dict[str, Any]:
        if member.issparse():
            raise DataError(
                f"{printable(file.name)}, member {show(member.name)} is sparse, so it can't be read "
                "in place. Pass cache=True."
            )
        found: dict[str, Any] = {_START + name: member.offset_data, _SIZE + name: member.size}
        if tar.kind_of(name) not in ("text", "bytes"):
            facts = _facts(file, name, archive.contents(member))
            needed = seen.setdefault(name, SchemaSamples()).admit(facts)
            found[_FACTS + name] = json.dumps(facts) if needed else None
        return found

    done = 0
    with reading(file.name), open(file.real, "rb") as stream:
        try:
            for row in tar.rows_in(file, stream, "r:", limit, entry):
                entries = [pair for name in row if name != tar.KEY for pair in row[name].items()]
                yield {"key": row[tar.KEY], **dict(entries)}
                done += 1
        except tarfile.TarError as error:
            raise unreadable(f"{file.name}, after row {done:,},", error) from None
    check_unchanged(file)


def _facts(file: File, name: str, data: bytes) -> list[tuple[str, int]]:
    """Return what decides the type of a value's column. A bad value is refused only when it is read."""
    try:
        value = tar.value_of(file, 0, name, data)
    except DataError:
        return []
    if isinstance(value, np.ndarray):
        kind = f"{value.dtype.str} in {value.ndim}"
        return [(kind, 0), *((f"{kind}, axis {n}", side) for n, side in enumerate(value.shape))]
    if isinstance(value, list):
        kinds = sorted({type(item).__name__ for item in value})
        return [(f"list of {' and '.join(kinds)}", len(value))]
    large = isinstance(value, int) and not -(2**63) <= value < 2**63
    return [("large " * large + type(value).__name__, 0)]


def _table(label: str, rows: list[dict[str, Any]]) -> pa.Table:
    def column(name: str) -> pa.Array:
        text = name == "key" or name.startswith(_FACTS)
        return pa.array([row.get(name) for row in rows], pa.large_string() if text else pa.int64())

    names = dict.fromkeys(name for row in rows for name in row)
    tar.check_fields(label, rows, sum(name.startswith(_START) for name in names))
    return pa.table({name: column(name) for name in names})
