"""Writing a store straight to a URL, with nothing of it on the local disk.

An object is written from its beginning to its end, and an array begins with its length. So the
lengths are added up first, from what was measured of each piece.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
import pyarrow as pa
import xxhash

from packhorse.errors import RemoteError, StoreError
from packhorse.preparing.locations import UrlPrefix
from packhorse.sources.runs import read_in_runs
from packhorse.sources.stored import StoreSource
from packhorse.store import layout, parts
from packhorse.store import manifest as mf
from packhorse.store.read import Store
from packhorse.store.types import conform
from packhorse.store.write import ArrayWriter, StoreWriter, metadata_arrays, stem_of
from packhorse.util.arrays import Array
from packhorse.util.hashing import bytes_of, digest_sample

Extents: TypeAlias = dict[str, dict[str, int]]
_BLOCK_BYTES = 8 << 20
_MOST_BLOCKS = 9000
"""S3 takes 10,000 for an object."""
_HELD_BYTES = 1 << 20


def tables_of(store: Store, start: int = 0) -> Iterator[tuple[pa.Table, int]]:
    """A store's rows as views of bounded size, each with the row that follows. There is always one."""
    table, source = store.table(), StoreSource(store)
    for rows, _ in read_in_runs(source, lambda *_: None, start=start, most_bytes=parts.PART_BYTES):
        yield table.slice(start, len(rows)), start + len(rows)
        start += len(rows)


def extents_of(store: Store, schema: pa.Schema) -> Extents:
    """For each column of the schema, how many values a store's rows add to each of its arrays."""
    extents: Extents = {name: {} for name in schema.names}
    for table, _ in tables_of(store):
        for name, column in zip(schema.names, conform(table, schema).columns, strict=True):
            for ending, values in layout.flatten(layout.single(column), ""):
                extents[name][ending] = extents[name].get(ending, 0) + len(values)
    return extents


class UrlWriter(StoreWriter):
    """``extents`` are those of all that will be added. Its memory is a block for each array."""

    def __init__(
        self,
        place: UrlPrefix,
        schema: pa.Schema,
        extents: Sequence[Extents],
        file_names: Sequence[str],
    ) -> None:
        super().__init__(schema)
        self._place = place
        own = metadata_arrays(schema, file_names)
        self._lengths = {name: len(array) for name, array in own.items()}
        # By this a reader knows an unfinished store from a folder of NumPy files.
        header = mf.header(mf.ManifestFile("|u1", len(own[mf.SCHEMA]), "", ""))
        place.write(f"{mf.SCHEMA}.npy", header + own[mf.SCHEMA].tobytes())
        self._objects: list[_ArrayUpload] = []
        for number, column in enumerate(schema.names):
            for ending in extents[0][column]:
                total = sum(each[column][ending] for each in extents)
                self._lengths[stem_of(column, number) + ending] = total + ending.endswith(
                    layout.OFFSETS
                )

    def _begin(self, name: str, dtype: np.dtype[np.generic]) -> ArrayWriter:
        self._objects.append(_ArrayUpload(self._place, f"{name}.npy", dtype, self._lengths[name]))
        return self._objects[-1]

    def _publish(self, manifest: bytes) -> None:
        written = {each.name for each in self._objects}
        self._place.remove(
            [n for n in self._place.names() if mf.is_array_file(n) and n not in written]
        )
        self._place.write(mf.NAME, manifest)

    def abandon(self) -> None:
        """Give up the uploads that are not finished, which a server would keep and charge for."""
        for each in self._objects:
            each.abandon()


class _ArrayUpload:
    """An array of known length. It appears under its name only when it is finished."""

    def __init__(
        self, place: UrlPrefix, name: str, dtype: np.dtype[np.generic], length: int
    ) -> None:
        self._place, self.name, self._length, self._written = place, name, length, 0
        self._dtype, self._hash = dtype, xxhash.xxh3_128()
        self._size = length * dtype.itemsize
        block = max(_BLOCK_BYTES, self._size // _MOST_BLOCKS)
        self._file: Any = place.change(
            lambda system: system.open(
                f"{place.url}/{name}", "wb", block_size=block, autocommit=False
            )
        )
        self._write(mf.header(mf.ManifestFile(dtype.str, length, "", "")))

    def _write(self, data: bytes | memoryview) -> None:
        self._place.change(lambda _: self._file.write(data), again=False)

    def append(self, values: Array) -> None:
        step = _BLOCK_BYTES // self._dtype.itemsize
        for start in range(0, len(values), step):
            data = bytes_of(values[start : start + step]).data
            self._write(data)
            self._hash.update(data)
        self._written += len(values)

    def mark(self) -> tuple[str, int, str]:
        return self._dtype.str, self._written, self._hash.hexdigest()

    def finish(self) -> mf.ManifestFile:
        if self._written != self._length:
            raise StoreError(
                f"The pieces of {self._place} have changed while they were joined. Run this again."
            )
        self._place.change(lambda _: (self._file.close(), self._file.commit()), again=False)
        self._file = None
        body = _UploadedBytes(self._place, self.name, self._size)
        sample = digest_sample(body[:] if self._size <= _HELD_BYTES else cast(Array, body))
        return mf.ManifestFile(*self.mark(), sample)

    def abandon(self) -> None:
        if (file := self._file) is not None:
            with contextlib.suppress(RemoteError):
                self._place.change(lambda _: file.discard(), again=False)
            with contextlib.suppress(
                AttributeError
            ):  # Or it would be flushed when it is collected.
                file.closed = True


@dataclass(frozen=True)
class _UploadedBytes:
    """The bytes of an object after its header, of which slices are fetched."""

    place: UrlPrefix
    name: str
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> Array:
        start, stop = (mf.HEADER_BYTES + at for at in span.indices(self.size)[:2])
        data = self.place.fetch(self.name, mf.HEADER_BYTES + self.size, start, stop)
        return np.frombuffer(data, np.uint8)
