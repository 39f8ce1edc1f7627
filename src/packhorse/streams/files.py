"""Files as the shards of a stream. A row unlike the first rows is marked, for ``drift.py`` to judge."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from packhorse.errors import DataError, warn
from packhorse.formats.base import Block, Format, ParsedBlock, TooSparse
from packhorse.formats.files import base_of
from packhorse.formats.partitions import blocks_in, columns_within
from packhorse.io.file import File, check_unchanged, open_raw, reading
from packhorse.messages import printable
from packhorse.sources.columns import NonNumericValues, NullableValues, UntypedNumbers
from packhorse.store.layout import is_number, single
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.types import concat, is_list
from packhorse.store.values import JSON, to_python
from packhorse.streams.held import Held, hold
from packhorse.streams.rows import Chunk, RowOrigins
from packhorse.streams.shards import SHARD_BITS, ShardRuns, Shards, SkippedRow, digest_rows
from packhorse.util import checks
from packhorse.util.arrays import Array
from packhorse.util.background import side_by_side
from packhorse.util.hashing import digest, digest_bytes

_FILES_TRIED = 16
_SAMPLED_FILES = 128
_LARGE_BYTES = 256 << 10
_SWELLING, _LONG_BYTES, _REPEATS_BYTES = 8, 4096, 128 << 20
_WHOLE, _NUMBER, _NUMBERS = "a whole number", "a number", "a list of numbers"
_KINDS = {bool: "true or false", int: _WHOLE, float: _NUMBER, str: "text", bytes: "bytes"}
_KINDS |= {list: "a list", dict: "an object"}
_finding_head = threading.Lock()
"""From Python 3.12 on a ``cached_property`` has no lock, and each shard's thread would read it."""


class FileShards(Shards):
    """Shards that are whole files, or the parts of files that their format can read separately."""

    can_preview = True

    def __init__(
        self, label: str, files: list[File], format: Format, columns: tuple[str, ...] | None
    ) -> None:
        files = [replace(file, keep=True) if file.remote else file for file in files]
        self.files, self._given_format, self._columns = files, format, columns
        self._shards, sizes = zip(*format.shards_of(files), strict=True)
        self.about = DatasetMetadata(
            label, origin_unit=format.unit, base=base_of(files), classes=dict(format.classes)
        )
        self.weights = np.array(sizes, np.int64)
        self.is_remote = files[0].remote is not None
        large = sum(file.size for file in files) > _LARGE_BYTES * len(self._shards)
        self.threaded = large and not format.holds_gil

    @cached_property
    def _head(self) -> tuple[Format, ParsedBlock]:
        """The format as the first file that has rows settles it, and those rows."""
        first_error = None
        for file in self.files[:_FILES_TRIED]:
            try:
                format = self._given_format.for_stream(file, columns_within(file, self._columns))
                with closing(blocks_in(format, file, self._columns)) as blocks:  # type: ignore[type-var]
                    for parsed in (found for block in blocks for found in _readable_rows(block)):
                        for note in parsed.notes:
                            warn(note)
                        return format, parsed
            except DataError as error:
                first_error = first_error or error
        raise first_error or DataError(f"{self.about.source} has no rows.")

    @cached_property
    def _kinds(self) -> dict[str, tuple[set[str], bool]]:
        """For each column, the kinds of value that it began with, and whether any was a float."""
        parsed = self._head[1]
        table = concat([parsed.table])
        if self._columns and not set(self._columns) & set(table.column_names):
            checks.has_column(self._columns[0], [*table.column_names, *parsed.unread])
        kinds = {name: (set[str](), False) for name in self._columns or table.column_names}
        for field in table.schema:
            column = hold(field, single(table[field.name]))
            numbers = column.numbers if isinstance(column, UntypedNumbers) else column
            dtype = getattr(numbers, "dtype", None)
            floats = dtype is not None and dtype.kind == "f"
            kinds[field.name] = set(_kinds_in(single(table[field.name]))) - {""}, floats
        return kinds

    @cached_property
    def fingerprint(self) -> str:
        first = self._make_chunk(0, self.files[0], self._head[1], 0)
        sizes = [file.size for file in self.files]
        # Sizes can't tell that two files of one size have changed places.
        times = Counter(sizes)
        alike = [file for file in self.files if times[file.size] > 1 and file.member is None]
        ends = side_by_side(_digest_end, alike[:: -(-len(alike) // _SAMPLED_FILES) or 1])
        return digest(sizes, self.weights.tolist(), digest_rows(first, np.arange(1)), ends)

    def name(self, shard: int) -> str:
        return printable(self._given_format.shard_name(self._shards[shard]))

    def read(self, shard: int, epoch: int, skip: bool) -> ShardRuns:
        file, done, reached, interner = self._shards[shard], 0, 0, _ValueInterner()
        if not self.is_remote:
            check_unchanged(file, sample=True)
        with contextlib.nullcontext() if "_head" in vars(self) else _finding_head:
            format = self._head[0]
        with closing(blocks_in(format, file, self._columns)) as blocks:  # type: ignore[type-var]
            for block in blocks:
                if not self.is_remote:
                    check_unchanged(file)
                swollen, reached = block.size > _SWELLING * (block.done - reached), block.done
                for found in self._read_block(shard, file, block, done, skip):
                    if (
                        swollen
                        and isinstance(found, Chunk)
                        and block.size > _LONG_BYTES * len(found)
                    ):
                        interner.intern_values(found)
                    done += 1 if isinstance(found, SkippedRow) else len(found)
                    yield found
        if not self.is_remote:
            check_unchanged(file)
        if not done and self._given_format.must_have_rows(file):
            raise DataError(
                f'{self.name(shard)} has no rows. Remove it, or pass on_error="skip" to the Loader.'
            )

    def _read_block(
        self, shard: int, file: File, block: Block, done: int, skip: bool
    ) -> Iterator[Chunk | SkippedRow]:
        """Yield a block's rows. With ``skip``, a block that has a fault is parsed row by row."""
        try:
            yield self._make_chunk(shard, file, block.parse(), done)
        except DataError as error:
            if not skip or block.row_blocks is None or isinstance(error, TooSparse):
                raise
        else:
            return
        for row in block.row_blocks():
            try:
                found: Chunk | SkippedRow = self._make_chunk(shard, file, row.parse(), done)
            except DataError as error:
                found = SkippedRow(str(error))
            done += 1 if isinstance(found, SkippedRow) else len(found)
            yield found

    def _make_chunk(self, shard: int, file: File, parsed: ParsedBlock, done: int) -> Chunk:
        """Turn parsed rows, which follow ``done`` others of their shard, into a Chunk."""
        size, name = len(parsed.lines), self._given_format.shard_name(file)
        if not size:
            return Chunk.empty(self.about)
        numbers = np.arange(size) + ((shard << SHARD_BITS) + done)
        origins = RowOrigins.of(numbers, parsed.lines, name)
        table, columns = concat([parsed.table]), dict[str, Held]()
        arrays = {field.name: (field, single(table[field.name])) for field in table.schema}
        if mismatches := self._find_mismatches(
            {name: array for name, (_, array) in arrays.items()}
        ):
            origins = replace(origins, mismatches=mismatches)
        for name, (_, floats) in self._kinds.items():
            column = hold(*arrays[name]) if name in arrays else [None] * size
            whole = (
                isinstance(column, UntypedNumbers)
                and getattr(column.numbers, "dtype", None) == np.int64
            )
            if floats and (whole or type(column) is list):  # The batches keep their type.
                values = to_python(arrays[name][1]) if name in arrays else [None] * size
                column = NullableValues(values, np.dtype(np.float64))
            columns[name] = column
        columns |= {name: hold(*arrays[name]) for name in origins.late_columns}
        respelled = dict(self._head[0].respelled or {})
        return Chunk(columns, origins, self.about.changed(respelled=respelled))

    def _find_mismatches(self, arrays: dict[str, pa.Array]) -> dict[tuple[str, str], Array]:
        """Mark the rows that have a column that the first rows lack, or another kind of value."""
        mismatches = {}
        for name, array in arrays.items():
            if name not in self._kinds:
                mismatches[name, ""] = array.is_valid().to_numpy(zero_copy_only=False)
            elif expected := self._expected_kind(name):
                known = {"", expected, *{_NUMBER: [_WHOLE], "a list": [_NUMBERS]}.get(expected, ())}
                if array.type == JSON or not set(_kinds_in(array[:0])) <= known:
                    mismatches[name, expected] = ~np.isin(_kinds_in(array, each=True), list(known))
        mismatches = {key: marked for key, marked in mismatches.items() if marked.any()}
        if late := [marked for (_, kind), marked in mismatches.items() if not kind]:
            for name in self._kinds:  # A column that is gone may be there under a new name.
                if name not in arrays and (expected := self._expected_kind(name)):
                    mismatches[name, expected] = np.any(late, axis=0)
        return mismatches

    def _expected_kind(self, name: str) -> str:
        """Return the one kind of value that a column began with, or "" for none or several."""
        known = self._kinds[name][0]
        known = known - {_WHOLE} or known
        return min(known) if len(known) == 1 else ""


class _ValueInterner:
    """A table that makes equal long values one object, as a small file may repeat gigabytes."""

    def __init__(self) -> None:
        self._seen: dict[str | bytes, str | bytes] = {}
        self._size = 0

    def intern_values(self, chunk: Chunk) -> None:
        """Replace a chunk's long values, in place, with equal ones that were seen before."""
        for column in chunk.held.values() if isinstance(chunk.held, dict) else ():
            if isinstance(column, NonNumericValues):
                column[:] = map(self._intern, column)

    def _intern(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._intern(each) for key, each in value.items()}
        if isinstance(value, list) and value and isinstance(value[0], str | bytes | dict):
            return list(map(self._intern, value))
        if not isinstance(value, str | bytes) or len(value) < _LONG_BYTES:
            return value
        if value not in self._seen:
            if self._size > _REPEATS_BYTES:
                self._seen, self._size = {}, 0
            self._size += len(value)
        return self._seen.setdefault(value, value)


def _digest_end(file: File) -> str:
    with reading(file.name), open_raw(file, None) as raw:
        raw.seek(max(0, file.size - 4096))
        return digest_bytes(raw.read())


def _readable_rows(block: Block) -> Iterator[ParsedBlock]:
    """Yield a block's rows if it has any; or if it has a fault, its first row that has none."""
    try:
        parts = [block.parse()]
    except DataError as error:
        if block.row_blocks is None or isinstance(error, TooSparse):
            raise
        parts = []
        for row in block.row_blocks():
            with contextlib.suppress(DataError):
                parts = parts or [found for found in [row.parse()] if len(found.lines)]
        if not parts:
            raise
    yield from (parsed for parsed in parts if len(parsed.lines))


def _kind_of(value: Any) -> str:
    """Return a JSON value's kind in the words of a message, or "" if it shows none."""
    leaf = value
    while isinstance(leaf, list):
        leaf = next((item for item in leaf if item is not None), None)
    if leaf is not value and isinstance(leaf, int | float | None):
        return "" if leaf is None else _NUMBERS
    return _KINDS.get(type(value), "")


def _kinds_in(array: pa.Array, each: bool = False) -> list[str]:
    """Return the kind of each value, "" for a missing one. Unless ``each``, one may stand for all."""
    kind = array.type
    if kind == JSON:
        return list(map(_kind_of, to_python(array)))
    leaf, name = kind, "an object" if types.is_struct(kind) else str(kind)
    while is_list(leaf):
        leaf = leaf.value_type
    if types.is_null(leaf):
        return [""] * len(array) * each
    if is_list(kind):
        name = _NUMBERS if is_number(leaf) else "a list"
    elif types.is_integer(kind) or types.is_floating(kind):
        name = _WHOLE if types.is_integer(kind) else _NUMBER
    name = {"large_string": "text", "large_binary": "bytes", "bool": "true or false"}.get(
        name, name
    )
    name = name.partition("[")[0].partition("(")[0]
    return [name * valid for valid in array.is_valid().to_pylist()] if each else [name]
