"""Data that is already in memory: columns, tables of other libraries, and token ids."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.messages import IN_MEMORY, count, listing, show
from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.column_data import ArrayColumn, ArrowColumn, ColumnData, ObjectColumn
from packhorse.sources.pandas_index import check_index, is_series
from packhorse.sources.schema import Schema
from packhorse.sources.stored import StoreSource
from packhorse.sources.table import ColumnarSource
from packhorse.store import layout, parts
from packhorse.store.build import Build
from packhorse.store.cache import cached
from packhorse.store.metadata import DatasetMetadata, Vocabulary
from packhorse.store.types import concat, field_of
from packhorse.store.values import to_simple_array
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Array, Ragged, as_numpy, id_type, is_array, offsets_of
from packhorse.util.hashing import WHOLE_BYTES, digest, digest_bytes, digest_sample, stronger

_JOINED_BYTES = 256 << 20


class MemorySource(ColumnarSource):
    """A source of columns that are in memory, and are all of one length."""

    _rebuilt = (*ColumnarSource._rebuilt, "pandas_index")

    def __init__(self, columns: list[ColumnData], about: DatasetMetadata | None = None) -> None:
        if not columns:
            raise DataError("A dataset needs at least one column, found none.")
        for column in columns:
            if len(column) != len(columns[0]):
                raise DataError(
                    f"Column {show(column.name)} has {count(len(column), 'row')} and column "
                    f"{show(columns[0].name)} has {len(columns[0]):,}. All must have as many."
                )
        self._columns = {column.name: column for column in columns}
        self._rows = len(columns[0])
        self._about = about or DatasetMetadata(IN_MEMORY)

    def __len__(self) -> int:
        return self._rows

    @cached_property
    def info(self) -> SourceInfo:
        return SourceInfo(self._about.source, self._about)

    @cached_property
    def schema(self) -> Schema:
        return Schema.of((column.field for column in self._held), self._about)

    def column_data(self, name: str) -> ColumnData:
        return self._columns[name]

    @cached_property
    def fingerprint(self) -> str:
        def quick(array: Array) -> str:
            return digest_bytes(array) if array.nbytes <= WHOLE_BYTES else digest_sample(array)

        more = {column.name: found for column in self._held if (found := column.more_contents())}
        return stronger(digest(self._rows, self._digests(quick)), more or None)

    @property
    def cache_key(self) -> str | None:
        digests = self._digests(digest_bytes)
        if any(None in pieces for pieces in digests.values()):
            return None
        forms = [str(column.stored(np.arange(min(1, len(self))))[0]) for column in self._held]
        kept = [isinstance(column, ArrayColumn) for column in self._held]
        vocabulary = self.info.vocabulary.identity | {"sample": self.info.vocabulary.sample}
        return digest(self._rows, digests, forms, kept, vocabulary, self._about.classes)

    @property
    def _held(self) -> list[ColumnData]:
        return list(self._columns.values())

    def _digests(self, hashed: Callable[[Array], str]) -> dict[str, list[object]]:
        return {
            column.name: [
                None if piece is None else (piece.dtype.str, piece.shape, hashed(piece))
                for piece in column.contents()
            ]
            for column in self._held
        }


def from_columns(columns: Any) -> Source:
    """Make a source of a mapping of columns, or of another library's table."""
    library = type(columns).__module__.partition(".")[0]
    if library == "datasets":
        return _from_datasets(columns)
    if isinstance(columns, Mapping):
        held = MemorySource([_held(name, values) for name, values in columns.items()])
        for name in (name for name, values in columns.items() if is_series(values)):
            if held.pandas_index is not None:
                check_index(f"Column {show(name)}", columns[name], held)
            if held.pandas_index is None or np.array_equal(held.pandas_index, range(len(held))):
                held.pandas_index = columns[name].index
        return held
    if not hasattr(columns, "__arrow_c_stream__"):
        raise DataError(
            f"from_dict takes a dict of columns or a table, found {show(columns)}. For a list of "
            "rows, pass {name: [row[name] for row in rows] for name in rows[0]}."
        )
    try:
        if library == "pandas":
            table = pa.Table.from_pandas(columns, preserve_index=_has_named_index(columns))
        else:
            table = pa.table(columns)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(f"The table can't be read: {error}.") from None
    source = _from_table(table, DatasetMetadata(IN_MEMORY))
    source.pandas_index = columns.index if library == "pandas" else None
    return source


def _has_named_index(frame: Any) -> bool:
    names = getattr(getattr(frame, "index", None), "names", [None])
    return all(name is not None and name not in frame for name in names)


def _from_datasets(dataset: Any) -> Source:
    if isinstance(dataset, Mapping):
        raise DataError(f"Choose one of the splits {listing(dataset)}, as in data[name].")
    if not hasattr(dataset, "__len__"):
        raise DataError(f"from_dict takes a table that has a length, found {show(dataset)}.")
    features = dataset.features.items()
    classes = {name: list(kind.names) for name, kind in features if hasattr(kind, "str2int")}
    # A selection is kept as an index beside the whole table, which this applies.
    return _from_table(dataset.with_format("arrow")[:], DatasetMetadata(IN_MEMORY, classes=classes))


def _from_table(table: pa.Table, about: DatasetMetadata) -> ColumnarSource:
    """Make a source of an Arrow table. Its chunks are joined, in the cache if they are large."""
    if len(set(table.column_names)) < table.num_columns:
        raise DataError(f"Column names must differ, found {listing(table.column_names)}.")
    if sum(column.nbytes for column in table.columns if column.num_chunks > 1) <= _JOINED_BYTES:
        return MemorySource(_arrow_columns(table), about=about)
    rows = max(1, parts.PART_BYTES * len(table) // table.nbytes)

    def pieces(position: parts.Position) -> Iterator[parts.Part]:
        for start in range(position[0] if position else 0, len(table), rows):
            following = (start + rows,) if start + rows < len(table) else None
            yield parts.Part(concat([table[start : start + rows]]), following, start / len(table))

    contents = [
        digest_bytes(np.frombuffer(batch.serialize(), np.uint8))
        for part in pieces(())
        for batch in part.table.to_batches()
    ]
    recipe = {"input": digest(str(table.schema.remove_metadata()), contents, about.classes)}
    return StoreSource(cached(Build("Storing", recipe, pieces, about, ())))


def _arrow_columns(table: pa.Table) -> list[ColumnData]:
    table = concat([table])
    return [ArrowColumn(field, layout.single(table[field.name])) for field in table.schema]


def _held(name: object, values: Any) -> ColumnData:
    if not isinstance(name, str):
        raise DataError(f"A column's name must be text, found {show(name)}.")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _arrow_columns(pa.table({name: values}))[0]
    if isinstance(values, str | bytes | Mapping | set) or not _has_length(values):
        raise DataError(
            f"Column {show(name)} must be a list or an array with one value a row, found "
            f"{show(values)}. For a single row, put the value in a list."
        )
    if is_array(values):
        array = _as_numpy(name, values)
        if array.dtype.kind in "biufc":
            if name == TOKENS and array.ndim == 2:
                offsets = np.arange(len(array) + 1) * array.shape[1]
                return ArrayColumn(name, _runs(array.reshape(-1), offsets))
            return ArrayColumn(name, array)
        values = list(array) if array.dtype.kind in "mM" else array.tolist()
    values = list(values)
    if name == TOKENS and all(map(_is_document, values)):
        return ArrayColumn(name, _joined(values))
    try:
        simple = to_simple_array(values)
    except UnicodeEncodeError as error:
        row = next(row for row, value in enumerate(values) if value == error.object)
        raise DataError(
            f"Row {row:,}, column {show(name)}: the text has half of a surrogate pair, which is "
            'not valid Unicode. Mend it with text.encode("utf-8", "replace").decode().'
        ) from None
    if simple is None:
        return ObjectColumn(name, values)
    return ArrowColumn(field_of(name, simple.type, any(map(is_array, values[:1]))), simple)


def _has_length(values: Any) -> bool:
    return hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0


def _is_document(value: Any) -> bool:
    if is_array(value):
        return bool(value.ndim == 1)
    return isinstance(value, list | tuple | range) and not any(map(_has_length, value[:1]))


def _as_numpy(name: str, values: Any) -> Array:
    try:
        array = as_numpy(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"Column {show(name)} can't be used as a NumPy array: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def from_ids(ids: Any, offsets: Any, pad_id: int) -> MemorySource:
    """Make a source of one document, of a list of documents, or of flat ids and their offsets."""
    if isinstance(ids, str | bytes | Mapping | set) or not _has_length(ids):
        raise DataError(
            f"from_tokens takes token ids, found {show(ids)}. For text, use "
            'ph.from_dict({"text": [...]}).tokenize(tokenizer).'
        )
    column: ColumnData
    if offsets is None and (getattr(ids, "ndim", 1) > 1 or any(map(_has_length, ids[:1]))):
        column = _held(TOKENS, ids)
        if column.runs is None:
            raise DataError("from_tokens takes documents that are flat lists of whole numbers.")
    else:
        flat = _as_numpy(TOKENS, ids)
        bounds = [0, len(flat)] if offsets is None else offsets
        column = ArrayColumn(TOKENS, _runs(flat, checks.integers("offsets", bounds)))
    vocabulary = Vocabulary(pad_id=checks.whole("pad_id", pad_id, least=0))
    return MemorySource([column], DatasetMetadata(IN_MEMORY, vocabulary))


def _joined(documents: list[Any]) -> Ragged:
    arrays = [_as_numpy(TOKENS, document) for document in documents if len(document)]
    flat = np.concatenate(arrays) if arrays else np.empty(0, np.uint8)
    runs = _runs(flat, offsets_of(np.fromiter(map(len, documents), np.int64, len(documents))))
    return Ragged(runs.values.astype(id_type(int(flat.max(initial=0)))), runs.offsets)


def _runs(ids: Array, offsets: Array) -> Ragged:
    """Check flat ids and their offsets, and hold them without a copy."""
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(
            f"Token ids must be a flat list of whole numbers, found {ids.dtype} of shape {ids.shape}."
        )
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != len(ids):
        raise DataError(
            f"offsets must begin with 0 and end with the number of ids, {len(ids):,}; found "
            f"{show(offsets[:1].tolist())} and {show(offsets[-1:].tolist())}. "
            "From lengths, pass np.cumsum([0, *lengths])."
        )
    if (falls := offsets[1:] < offsets[:-1]).any():
        raise DataError(f"offsets must not fall, and do after entry {np.argmax(falls):,}.")
    # A very large array may be a file, which is not worth reading twice.
    checked = ids if ids.nbytes <= 16 * WHOLE_BYTES else ids[: WHOLE_BYTES // 8]
    if ids.dtype.kind == "i" and checked.min(initial=0) < 0:
        at = int(np.argmax(checked < 0))
        row = np.searchsorted(offsets, at, side="right") - 1
        raise DataError(f"Row {row:,}: a token id must not be negative, found {ids[at]}.")
    values = np.ascontiguousarray(ids if ids.size else np.empty(0, np.uint8))
    return Ragged(values, offsets)
