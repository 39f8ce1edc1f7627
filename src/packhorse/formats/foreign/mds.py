"""Mosaic's MDS: shards of samples, and an ``index.json`` that lists them.

Raw shards on a disk are mapped. Compressed or remote ones are blocks, which are decoded whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.formats.foreign.base import ForeignSource
from packhorse.formats.foreign.file_access import (
    checked_name,
    damaged,
    mapped,
    read_json,
    sample_files,
)
from packhorse.formats.foreign.mds_values import BadValue, Encoding, encoding_of
from packhorse.formats.options import Finder, FoundData
from packhorse.io.file import File, open_raw, reading
from packhorse.io.file_digests import digest_contents, digest_file_samples
from packhorse.messages import byte_size, count, listing, printable, show
from packhorse.sources.base import Source
from packhorse.sources.blocks import BlockCache, Blocks, by_block
from packhorse.sources.chunked import ChunkedArray
from packhorse.sources.columns import Column, Columns, join_columns, take_rows
from packhorse.sources.schema import Field
from packhorse.sources.visit import Visit
from packhorse.util.arrays import TOKENS, Array, Ints, Ragged, as_ragged, offsets_of
from packhorse.util.hashing import digest, digest_sample, stronger

INDEX = "index.json"
_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}
_KEPT_BYTES, _MOST_KEPT = 128 << 20, 8192
_READ_BYTES = 16 << 20
_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class _ShardFile(msgspec.Struct):
    basename: str
    bytes: _Size
    hashes: dict[str, str] = {}


class _ShardColumns(msgspec.Struct):
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[_Size | None]


class _ShardEntry(msgspec.Struct):
    format: str
    samples: _Size
    raw_data: _ShardFile | None = None
    zip_data: _ShardFile | None = None
    compression: str | None = None
    column_names: list[str] = []
    column_encodings: list[str] = []
    column_sizes: list[_Size | None] = []


class _MdsIndex(msgspec.Struct):
    version: int
    shards: list[_ShardEntry]


@dataclass(frozen=True)
class MdsShard:
    """One shard that an index lists, with the file in which it is at hand.

    ``size`` is that of the raw shard, and ``codec`` is what ``file`` needs to become it. If the index
    names a compressed form, ``listed`` is a digest of its entry, whichever file is at hand.
    """

    file: File
    rows: int
    size: int
    codec: str | None
    listed: str | None


def open_mds(data: FoundData) -> "Mds":
    """Open some folders of MDS, each given as its index and a function that finds its other files."""
    label, wanted, limit = data.label, data.columns, data.options.block_limit()
    shards, layout = [], None
    for index, finder in data.indexes:
        found = read_json(index, _MdsIndex)
        if found.version != 2:
            raise damaged(index, f"expected version 2, found {found.version}")
        for each in found.shards:
            shards.append(_find_shard(index, each, finder, limit))
            columns = _ShardColumns(each.column_names, each.column_encodings, each.column_sizes)
            if columns != (layout := layout or columns):
                raise DataError(
                    f"{printable(index.name)}: {printable(shards[-1].file.name)} has other columns "
                    f"or encodings than {printable(shards[0].file.name)}. Read them apart."
                )
        if layout is not None:
            _check_layout(index, layout)
    if layout is None:
        raise DataError(f"{label} has no rows.")
    if len({shard.file.real for shard in shards}) < len(shards):
        raise damaged(data.indexes[0][0], "it lists a shard twice")
    return Mds(label, shards, layout, wanted)


def _find_shard(index: File, listed: _ShardEntry, finder: Finder, limit: int) -> MdsShard:
    """Find the file for an entry of an index, raw or compressed, and check its size."""
    raw, packed = listed.raw_data, listed.zip_data
    if listed.format != "mds" or raw is None:
        raise DataError(
            f'{printable(index.name)}: expected shards of the format "mds", each with its raw_data; '
            f"found {show(listed.format)}. Write them with MDSWriter, or read the shards as files."
        )
    if 4 * listed.samples + 8 > raw.bytes:
        raise damaged(index, f"{raw.basename} can't hold {count(listed.samples, 'sample')}")
    file, data, codec = finder(checked_name(index, raw.basename)), raw, None
    # Mosaic unpacks a shard beside the compressed one, which it may then remove.
    if packed is not None and (file is None or file.remote is not None):
        found = finder(checked_name(index, packed.basename))
        if found is not None:
            file, data = found, packed
            codec = _CODECS.get((listed.compression or "").partition(":")[0])
            if codec is None:
                raise damaged(index, f"the compression {show(listed.compression)} is unknown")
    if file is None:
        raise DataError(
            f"{printable(index.name)} lists {show((packed or raw).basename)}, which is not there. "
            "Copy the whole folder."
        )
    if file.size != data.bytes:
        raise damaged(file, f"it has {count(file.size, 'byte')}, and {INDEX} says {data.bytes:,}")
    if (codec or file.remote) and raw.bytes > limit:
        raise DataError(
            f"{printable(file.name)}: a shard may take at most {byte_size(limit)} once decoded, "
            f"found {byte_size(raw.bytes)}. Raise max_block_bytes=."
        )
    entry = digest(raw.bytes, raw.hashes, packed.bytes, packed.hashes) if packed else None
    return MdsShard(file, listed.samples, raw.bytes, codec, entry)


def _check_layout(index: File, layout: _ShardColumns) -> None:
    names, encodings, sizes = msgspec.structs.astuple(layout)
    if not 0 < len(set(names)) == len(names) == len(encodings) == len(sizes):
        raise damaged(index, f"each of the columns {listing(names)} needs one encoding and size")
    for name, encoding, size in zip(names, map(encoding_of, encodings), sizes, strict=True):
        if encoding is not None and encoding.size != size:
            raise damaged(
                index, f"the column {show(name)} has the size {size}, not {encoding.size}"
            )


class Mds(ForeignSource):
    """The source for MDS shards, which keeps those that were read last."""

    format = "mds"

    def __init__(
        self,
        label: str,
        shards: list[MdsShard],
        layout: _ShardColumns,
        wanted: Sequence[str] | None,
    ) -> None:
        self.arguments = label, shards, layout, wanted
        super().__init__(label, [shard.file for shard in shards], layout.column_names, wanted)
        self._shards, self._layout = shards, layout
        self._encodings = {name: self._encoding(name) for name in self._names}
        self.bounds = offsets_of(np.array([shard.rows for shard in shards]))
        self._bytes = np.array([shard.size for shard in shards])
        self._in_blocks = any(shard.listed or shard.file.remote for shard in shards)
        fit = _KEPT_BYTES // int(self._bytes.max()) if self._in_blocks else _MOST_KEPT
        self._cache: BlockCache[Array] = BlockCache(min(max(2, fit), _MOST_KEPT))

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"_cache": self._cache}

    def _encoding(self, name: str) -> Encoding:
        names, kinds = self._layout.column_names, self._layout.column_encodings
        kind = kinds[names.index(name)]
        if (encoding := encoding_of(kind)) is None:
            others = [n for n, k in zip(names, kinds, strict=True) if encoding_of(k)]
            why = "is pickled, and reading it would run code"
            raise DataError(
                f"{self.label}: the column {show(name)} "
                f"{why if kind == 'pkl' else f'has the unknown encoding {show(kind)}'}. "
                f"Leave it out with columns=; the others are: {listing(others)}."
            )
        return encoding

    def field(self, name: str) -> Field:
        encoding = self._encodings[name]
        return Field(name, dtype=encoding.dtype, ndim=encoding.ndim)

    @property
    def blocks(self) -> Blocks:
        bounds = np.unique(self.bounds) if self._in_blocks else None
        return Blocks(bounds, (self._cache,), packs_by_block=True)

    def contents(self) -> object:
        listed = [(shard.rows, shard.size, shard.listed) for shard in self._shards]
        if self._in_blocks:
            samples: object = [digest_sample(self._data(n)) for n in (0, len(self._shards) - 1)]
        else:
            samples = sample_files(self.files)
        return listed, samples, msgspec.structs.astuple(self._layout)

    def more_contents(self) -> str | None:
        if not self._in_blocks:
            return super().more_contents()
        # A compressed shard is the same data once it is unpacked, so its file's bytes can't count.
        return digest_file_samples([shard.file for shard in self._shards[1:-1] if not shard.listed])

    @property
    def key(self) -> str:
        return stronger(super().key, digest_contents(self.files) if self._in_blocks else None)

    def dialect(self) -> dict[str, Any]:
        return {"compression": next((shard.codec for shard in self._shards if shard.codec), None)}

    def sizes(self, rows: Ints) -> Ints:
        files = self.files_of(rows)
        return self._bytes[files] // (self.bounds[files + 1] - self.bounds[files])  # type: ignore[no-any-return]

    def _lengths(self, column: str, rows: Ints) -> Ints:
        fixed = column in self._encodings and self._encodings[column].size is not None
        if fixed and len(rows) and (first := self._first_row(column)) is not None:
            return np.full(len(rows), len(first.values))
        return super()._lengths(column, rows)

    def stored_columns(self, rows: Ints, visit: Visit) -> list[tuple[pa.Field, pa.Array]]:
        if len(rows) or not len(self):
            return super().stored_columns(rows, visit)
        # No rows would have no types.
        return [(field, array[:0]) for field, array in super().stored_columns(np.arange(1), visit)]

    def column(self, name: str, rows: Ints) -> Column:
        return self.read(rows, [name], Visit(0, 0, rows))[name]

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        names = self._names if columns is None else list(columns)
        # Blocks are taken in turn, so that only those that are kept are in memory.
        bounds = self.bounds[:: 1 if self._in_blocks else _MOST_KEPT]
        groups, back = by_block(bounds, rows)
        if not groups:
            cells = {name: Ragged(np.empty(0, np.uint8), np.zeros(1, np.int64)) for name in names}
        elif len(groups) == 1:
            cells = self._cells(rows, names)
        else:
            pieces = [self._cells(bounds[group] + within, names) for group, within in groups]
            cells = {n: take_rows(join_columns("", [p[n] for p in pieces]), back) for n in names}  # type: ignore[misc]
        return {name: self._decode(name, cells[name], rows) for name in names}

    def _decode(self, name: str, cells: Ragged, rows: Ints) -> Column:
        try:
            column = self._encodings[name].decode(cells)
        except BadValue as bad:
            raise self.value_error(rows[bad.args[0]], name, bad.args[1]) from None
        documents = name == TOKENS and isinstance(column, np.ndarray) and column.ndim == 2
        return as_ragged(column) if documents else column  # type: ignore[arg-type]

    def _cells(self, rows: Ints, names: list[str]) -> dict[str, Ragged]:
        """Copy the bytes of some columns of some rows. ``_data`` has checked where the samples are."""
        files = self.files_of(rows)
        touched, which = np.unique(files, return_inverse=True)
        data = ChunkedArray(list(map(self._data, touched.tolist())))
        firsts = data.bounds[which]
        edges = (
            _read_uint32(data, firsts + 4 + 4 * (rows - self.bounds[files]), 2) + firsts[:, None]
        )
        starts, lengths = edges[:, 0], edges[:, 1] - edges[:, 0]
        declared = self._layout.column_sizes
        variable = [number for number, size in enumerate(declared) if size is None]
        sizes = np.tile(np.array([size or 0 for size in declared], np.int64), (len(rows), 1))
        sizes[:, variable] = _read_uint32(data, starts, len(variable))
        ends = np.cumsum(sizes, axis=1) + 4 * len(variable)
        if (bad := ends[:, -1] != lengths).any():
            at = int(bad.argmax())
            raise DataError(
                f"{self.place(int(rows[at]))} is damaged: it has {count(lengths[at], 'byte')}, and "
                f"its columns take {ends[at, -1]:,}. Copy or write the file again."
            )
        cells = {}
        for name in names:
            number = self._layout.column_names.index(name)
            stops = starts + ends[:, number]
            cells[name] = data.take(stops - sizes[:, number], stops)
        return cells

    def check_file(self, number: int) -> None:
        """Refuse a shard that is damaged as a whole."""
        self._data(number)

    def _data(self, number: int) -> Array:
        return self._cache.get(number, partial(self._open_shard, self._shards[number]))

    def _open_shard(self, shard: MdsShard) -> Array:
        """Map or unpack a shard, and check its table of samples and its columns against the index."""
        file = shard.file
        data = _unpacked(shard) if shard.codec or file.remote else mapped(file)
        if len(data) != shard.size:
            raise damaged(file, f"it does not hold the {shard.size:,} bytes that {INDEX} says")
        table = data[: 4 * shard.rows + 8].view("<u4").astype(np.int64)
        if table[0] != shard.rows:
            raise damaged(
                file, f"it has {count(table[0], 'sample')}, and {INDEX} says {shard.rows:,}"
            )
        least = sum(4 if size is None else size for size in self._layout.column_sizes)
        if (
            table[1] < 4 * len(table)
            or table[-1] != len(data)
            or (np.diff(table[1:]) < least).any()
        ):
            raise damaged(file, "the offsets of its samples do not fit them")
        try:
            layout = msgspec.json.decode(data[4 * len(table) : table[1]].data, type=_ShardColumns)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            layout = None
        if layout != self._layout:
            raise damaged(file, f"its columns are not those that {INDEX} says")
        return data


def mds_in_blocks(source: Source) -> Mds | None:
    """Return a source as MDS whose shards are each decoded or fetched whole, if it is such."""
    return source if isinstance(source, Mds) and source.blocks.bounds is not None else None


def _read_uint32(data: ChunkedArray, places: Ints, number: int) -> Ints:
    """Read a ``number`` of uint32 from each of the places on, which need not be aligned."""
    found = data.take(places, places + 4 * number).values
    return found.view("<u4").astype(np.int64).reshape(len(places), number)


def _unpacked(shard: MdsShard) -> Array:
    """Fetch and decompress a shard, taking memory as bytes come, and hardly more than is listed."""
    file = shard.file
    with reading(file.name):
        if file.remote is None:
            data = mapped(file)
        else:
            with open_raw(file) as raw:
                data = np.frombuffer(raw.read(), np.uint8)
        if shard.codec is None:
            return data
        if shard.codec == "snappy":  # It has no stream, and begins with its size, 7 bits a byte.
            digits = data[: 1 + int((data[:5] < 128).argmax())].tolist() if len(data) else []
            size = sum((digit & 127) << 7 * place for place, digit in enumerate(digits))
            whole = pa.decompress(data, size, "snappy") if size == shard.size else b""
            return np.frombuffer(whole, np.uint8)
        unpacked = bytearray()
        with pa.CompressedInputStream(pa.BufferReader(pa.py_buffer(data)), shard.codec) as stream:
            while piece := stream.read(min(_READ_BYTES, shard.size + 1 - len(unpacked))):
                unpacked += piece
        return np.frombuffer(unpacked, np.uint8)
