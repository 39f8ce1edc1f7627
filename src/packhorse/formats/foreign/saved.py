"""The folders that ``save_to_disk`` of ``datasets`` writes: Arrow streams, and JSON that lists them."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import types

from packhorse.errors import DataError, PipelineError
from packhorse.formats.arrow import columns_to_read
from packhorse.formats.foreign import indexes
from packhorse.formats.foreign.base import ForeignSource
from packhorse.formats.foreign.file_access import (
    checked_name,
    damaged,
    mapped,
    read_json,
    sample_files,
)
from packhorse.formats.foreign.schema_samples import SchemaSamples, without_samples
from packhorse.formats.options import FoundData
from packhorse.io.file import File, find
from packhorse.messages import listing, printable, show
from packhorse.sources.arrow_rows import arrow_field
from packhorse.sources.chunked import ChunkedArray, ChunkedSequences
from packhorse.sources.columns import Column, UntypedNumbers
from packhorse.sources.schema import Field
from packhorse.sources.visit import Visit
from packhorse.store.layout import is_number
from packhorse.store.types import canonical, column_type, expand_encodings, json_of
from packhorse.store.values import JSON
from packhorse.util.arrays import TOKENS, Array, Ints, offsets_of
from packhorse.util.hashing import stronger

STATE, INFO, SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
_END = b"\xff\xff\xff\xff\0\0\0\0"
_BATCHES_AT_ONCE = 128


class _DataFile(msgspec.Struct):
    filename: str


class _StateFile(msgspec.Struct):
    files: list[_DataFile] = msgspec.field(name="_data_files")
    indices: list[Any] | None = msgspec.field(name="_indices_data_files", default=None)


class _InfoFile(msgspec.Struct):
    features: dict[str, Any] | None = None


class _SplitsFile(msgspec.Struct):
    splits: list[str]


def open_saved(data: FoundData) -> "SavedDataset":
    """Open some folders, each of which holds a Dataset or a DatasetDict."""
    label, wanted = data.label, data.columns
    files: list[File] = []
    features: list[tuple[list[str] | None, dict[str, list[Any]]]] = []
    for folder in (_split_of(folder, data.split) for folder in data.paths):
        index, info = find(os.path.join(folder, STATE)), find(os.path.join(folder, INFO))
        state = read_json(index, _StateFile)
        if state.indices:
            raise DataError(
                f"{printable(index.name)} chooses its rows by indices, as an old release of datasets "
                "did. Load it and save it again."
            )
        names = [checked_name(index, each.filename) for each in state.files]
        if len(set(names)) < len(names):
            raise damaged(index, "it lists a file twice")
        files += [find(os.path.join(folder, name)) for name in names]
        features.append(_features_in(info))
        if features[-1] != features[0]:
            raise DataError(
                f"{printable(info.name)} has other columns or classes than {printable(data.paths[0])}. "
                "Read them apart."
            )
    if not files:
        raise DataError(f"{label} has no rows.")
    return SavedDataset(label, files, wanted, *features[0])


def _split_of(folder: str, split: str | None) -> str:
    """Return the folder of a DatasetDict's split, or a Dataset's folder as it is."""
    if not os.path.isfile(path := os.path.join(folder, SPLITS)):
        if split is not None:
            raise PipelineError(f"{printable(folder)} has no splits, so leave out split=.")
        return folder
    known = read_json(index := find(path), _SplitsFile).splits
    if split not in known and (split is not None or len(known) != 1):
        problem = "needs split=" if split is None else f"has no split {show(split)}"
        raise DataError(f"{printable(folder)} {problem}. Its splits are: {listing(known)}.")
    return os.path.join(folder, checked_name(index, split or known[0]))


def _features_in(info: File) -> tuple[list[str] | None, dict[str, list[Any]]]:
    """Read the names of the columns, and the names of the classes of those that have them."""
    features = read_json(info, _InfoFile).features
    classes: dict[str, Any] = {}
    for name, feature in (features or {}).items():
        kind, names = map((feature if isinstance(feature, dict) else {}).get, ("_type", "names"))
        named = isinstance(names, list) and all(isinstance(each, str | int) for each in names)
        if named != (kind == "ClassLabel"):
            raise damaged(
                info, f"{show(name)} has the type {show(kind)} and the classes {show(names)}"
            )
        if named:
            classes[name] = names
    return None if features is None else sorted(features), classes


class SavedDataset(ForeignSource):
    """The source for folders of ``save_to_disk``, whose record batches are views of the files.

    Opening reads only the head of each batch.
    """

    format = "datasets"

    def __init__(
        self,
        label: str,
        files: list[File],
        wanted: Sequence[str] | None,
        features: list[str] | None,
        classes: dict[str, list[Any]],
    ) -> None:
        self.arguments = label, files, wanted, features, classes
        self._batches: list[pa.RecordBatch] = []
        sizes, counts, schemas = [], [], []
        for file in files:
            schema, batches = _batches_in(file)
            schemas.append(schema)
            if features not in (None, sorted(columns_to_read(file, schema.names, None))):
                raise damaged(
                    file, f"its columns, {listing(schema.names)}, are not those of {INFO}"
                )
            if not schema.equals(schemas[0]):
                raise damaged(file, f"its columns have other types than in {files[0].name}")
            self._batches += [batch for batch, _ in batches]
            sizes += [size // len(batch) + 1 for batch, size in batches]
            counts.append(sum(len(batch) for batch, _ in batches))
        super().__init__(label, files, schemas[0].names, wanted)
        kept = {name: classes[name] for name in self._names if name in classes}
        self._about = self._about.changed(classes=kept)
        self.bounds, self._sizes = offsets_of(np.array(counts)), np.array(sizes, np.int64)
        self.firsts = offsets_of(np.fromiter(map(len, self._batches), np.int64))
        self._extended = "extension<arrow." in str(schemas[0].types)
        self._columns = {n: _SavedColumn(self, schemas[0].field(n)) for n in self._names}

    def field(self, name: str) -> Field:
        return arrow_field(self._columns[name].field)

    def chunks(self, name: str) -> list[pa.Array]:
        """Return one column of every record batch."""
        return [_storage(expand_encodings(batch.column(name))) for batch in self._batches]

    def batches_of(self, rows: Ints) -> Ints:
        """Return the number of each row's record batch."""
        return np.searchsorted(self.firsts, rows, side="right") - 1

    def contents(self) -> object:
        return sample_files(self.files), self.arguments[-1]

    @property
    def cache_key(self) -> str:
        # A copy in the cache may be from when tensors were read flat, and JSON in lists as text.
        return stronger(super().cache_key, "shaped" if self._extended else None)

    def sizes(self, rows: Ints) -> Ints:
        return self._sizes[self.batches_of(rows)]

    def column(self, name: str, rows: Ints) -> Column:
        return self._columns[name].take(rows)

    def stored_columns(self, rows: Ints, visit: Visit) -> list[tuple[pa.Field, pa.Array]]:
        return [(column.field, column.gather(rows)) for column in self._columns.values()]

    def chunked(self, column: str = TOKENS) -> ChunkedSequences | None:
        return self._columns[column].documents if column in self._columns else None


def _batches_in(file: File) -> tuple[pa.Schema, list[tuple[pa.RecordBatch, int]]]:
    """Return a file's schema, and each record batch that has rows, with its size."""
    data, found = mapped(file), []
    # Arrow takes a stream that stops between two batches for whole.
    if data[-len(_END) :].tobytes() != _END:
        raise damaged(file, "it does not end as an Arrow stream does")
    stream = pa.BufferReader(pa.py_buffer(data))
    try:
        reader = pa.ipc.open_stream(stream)
        done = stream.tell()
        str(reader.schema)  # Its names are decoded only when they are asked for.
        for batch in reader:
            batch.validate()
            if len(batch) > 8 * len(data) + 2**20:
                raise ValueError(f"a record batch has {len(batch):,} rows")
            found.append((batch, stream.tell() - done))
            done = stream.tell()
        if stream.tell() != len(data) or not reader.schema.names:
            raise ValueError(f"its stream ends at byte {stream.tell():,} of {len(data):,}")
    except Exception as error:  # With datasets imported, its own code parses the types.
        raise damaged(file, str(error).strip().rstrip(".")[:200]) from None
    return reader.schema, [(batch, size) for batch, size in found if len(batch)]


class _SavedColumn:
    """One column of all record batches. Each chunk is checked before Arrow follows its offsets."""

    def __init__(self, source: SavedDataset, field: pa.Field) -> None:
        self._source, self._name = source, field.name
        self._given, self.field = field.type, pa.field(field.name, column_type(field.type))
        self._checked = np.zeros(len(source.firsts) - 1, bool)

    @cached_property
    def _chunks(self) -> list[pa.Array]:
        return self._source.chunks(self._name)

    def _checked_chunk(self, number: int) -> pa.Array:
        chunk = self._chunks[number]
        if not self._checked[number]:
            # Text is checked row by row, as a whole chunk of it is far more than a batch needs.
            bare = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}.get(chunk.type)
            try:
                (chunk if bare is None else chunk.view(bare)).validate(full=True)
            except pa.ArrowException as error:
                first = self._source.firsts[number]
                raise self._source.value_error(
                    first, self._name, f"from here on, {error}"
                ) from None
            self._checked[number] = True
        return chunk

    def take(self, rows: Ints) -> Column:
        """Copy some rows, in the form that the whole column would give them."""
        if self._name == TOKENS and self.documents is not None:
            return UntypedNumbers(self.documents.take(rows))
        if self._numbers is not None:
            return UntypedNumbers(self._numbers.at(rows))
        samples = self._sample_rows
        return without_samples(
            len(samples), self.field, self.gather(np.concatenate([samples, rows]))
        )

    def gather(self, rows: Ints) -> pa.Array:
        """Copy some rows in their stored form. Rows that follow each other are copied as one."""
        if not len(rows):
            return pa.nulls(0, self.field.type)
        numbers = self._source.batches_of(rows)
        for number in np.unique(numbers[~self._checked[numbers]]).tolist():
            self._checked_chunk(number)
        breaks = (np.diff(rows) != 1) | (np.diff(numbers) != 0)
        cuts = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(rows)]])
        numbers = numbers[cuts[:-1]]
        starts = rows[cuts[:-1]] - self._source.firsts[numbers]
        chunks = map(self._chunks.__getitem__, numbers.tolist())
        slices = list(map(pa.Array.slice, chunks, starts.tolist(), np.diff(cuts).tolist()))
        kind = canonical(self._given)
        kind = kind.storage_type if kind == JSON else kind
        try:
            array = pa.concat_arrays(slices).cast(kind)
        except pa.ArrowInvalid:  # They are too large for offsets of 32 bits.
            array = pa.concat_arrays([each.cast(kind) for each in slices])
        if types.is_large_string(kind):
            self._check_text(array, rows)
        return json_of(array, self._given) if self.field.type == JSON else array

    def _check_text(self, array: pa.Array, rows: Ints) -> None:
        """Refuse text that is not UTF-8, and find its row by halving."""
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:
            if len(rows) == 1:
                how = "expected UTF-8 text, found other bytes"
                raise self._source.value_error(rows[0], self._name, how) from None
            self._check_text(array[: len(rows) // 2], rows[: len(rows) // 2])
            self._check_text(array[len(rows) // 2 :], rows[len(rows) // 2 :])

    @cached_property
    def _numbers(self) -> ChunkedArray | None:
        """The column, if it has plain numbers and no gap."""
        chunks = self._chunks
        if not chunks or any(chunk.null_count for chunk in chunks):
            return None
        if not (types.is_integer(chunks[0].type) or types.is_floating(chunks[0].type)):
            return None
        return ChunkedArray([chunk.to_numpy() for chunk in chunks])

    @cached_property
    def documents(self) -> ChunkedSequences | None:
        """The column as token ids, if it has lists of whole numbers and no gap."""
        chunks, source = self._chunks, self._source
        if not chunks or not _is_list(chunks[0].type):
            return None
        if not types.is_integer(chunks[0].type.value_type):
            return None
        if any(chunk.null_count or chunk.values.null_count for chunk in chunks):
            return None

        def step(index: int, last: int) -> Ints:
            numbers = range(len(chunks))[index * _BATCHES_AT_ONCE :][:_BATCHES_AT_ONCE]
            lengths = [_lengths(self._checked_chunk(number)) for number in numbers]
            return last + offsets_of(np.concatenate(lengths))[1:]

        key = (source.key, self._name) if len(source) >= indexes.KEPT_FROM else None
        offsets = indexes.offsets_by(step, -(-len(chunks) // _BATCHES_AT_ONCE), source.label, key)
        return ChunkedSequences([chunk.flatten().to_numpy() for chunk in chunks], offsets)

    @cached_property
    def _sample_rows(self) -> Ints:
        """A few rows that show every gap and every uneven axis, if the column holds numbers."""
        kind, seen, rows = self.field.type, SchemaSamples(), []
        while _is_list(kind):
            kind = kind.value_type
        for number in range(len(self._chunks) if is_number(kind) else 0):
            chunk = self._checked_chunk(number)
            facts = list(_facts(chunk))
            for row in range(len(chunk)):
                if not seen.is_new(facts):
                    break
                if seen.admit(_facts(chunk.slice(row, 1))):
                    rows.append(self._source.firsts[number] + row)
        return np.array(rows, np.int64)


def _storage(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _lengths(lists: pa.Array) -> Array:
    if types.is_fixed_size_list(lists.type):
        return np.full(len(lists), lists.type.list_size)
    return np.diff(np.asarray(lists.offsets))


def _facts(array: pa.Array) -> Iterator[tuple[str, int]]:
    """Yield for each axis whether there is a gap, and the lengths of the shortest and longest list."""
    axis = 0
    while len(array):
        if array.null_count:
            yield f"gap {axis}", 0
            array = array.drop_null()
        if not _is_list(array.type) or not len(array):
            return
        lengths = _lengths(array)
        yield from ((f"axis {axis}", int(length)) for length in (lengths.min(), lengths.max()))
        array, axis = array.flatten(), axis + 1
