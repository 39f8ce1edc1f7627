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
from packhorse.util.hashing import digest_sample

Extents: TypeAlias = dict[str, dict[str, int]]
"""The number of values in each flat array, by the column's name and then by the array's ending."""
_BLOCK_BYTES = 8 << 20
_MOST_BLOCKS = 9000
"""The most blocks to upload for one object. S3 takes 10,000."""
_FETCHED_WHOLE_BYTES = 1 << 20


def tables_of(store: Store, start: int = 0) -> Iterator[tuple[pa.Table, int]]:
    """Yield a store's rows as views of bounded size, at least one, each with the next row's number."""
    table, source = store.table(), StoreSource(store)
    for rows, _ in read_in_runs(source, lambda *_: None, start=start, most_bytes=parts.PART_BYTES):
        yield table.slice(start, len(rows)), start + len(rows)
        start += len(rows)


def extents_of(store: Store, schema: pa.Schema) -> Extents:
    """Count the values that a store's rows add to each flat array of a store with this schema."""
    extents: Extents = {name: {} for name in schema.names}
    for table, _ in tables_of(store):
        for name, column in zip(schema.names, conform(table, schema).columns, strict=True):
            for ending, values in layout.flatten(layout.single(column), ""):
                extents[name][ending] = extents[name].get(ending, 0) + len(values)
    return extents


class UrlWriter(StoreWriter):
    """Writes a store to a URL, holding one block of each flat array in memory.

    ``extents`` are the sizes of all the pieces that will be added.
    """

    def __init__(
        self,
        location: UrlPrefix,
        schema: pa.Schema,
        extents: Sequence[Extents],
        file_names: Sequence[str],
    ) -> None:
        super().__init__(schema)
        self._location = location
        metadata = metadata_arrays(schema, file_names)
        self._lengths = {name: len(array) for name, array in metadata.items()}
        # By this a reader knows an unfinished store from a folder of NumPy files.
        header = mf.header(mf.ManifestFile("|u1", len(metadata[mf.SCHEMA]), "", ""))
        location.write(f"{mf.SCHEMA}.npy", header + metadata[mf.SCHEMA].tobytes())
        self._uploads: list[_ArrayUpload] = []
        for number, column in enumerate(schema.names):
            for ending in extents[0][column]:
                extra = ending.endswith(layout.OFFSETS)  # There is one more offset than rows.
                total = sum(each[column][ending] for each in extents) + extra
                self._lengths[stem_of(column, number) + ending] = total

    def _new_array(self, name: str, dtype: np.dtype[np.generic]) -> ArrayWriter:
        upload = _ArrayUpload(self._location, f"{name}.npy", dtype, self._lengths[name])
        self._uploads.append(upload)
        return upload

    def _publish(self, manifest: bytes) -> None:
        written = {each.name for each in self._uploads}
        arrays = filter(mf.is_array_file, self._location.names())
        self._location.remove([name for name in arrays if name not in written])
        self._location.write(mf.NAME, manifest)

    def abandon(self) -> None:
        """Give up the uploads that are not finished, which a server would keep and charge for."""
        for each in self._uploads:
            each.abandon()


class _ArrayUpload(ArrayWriter):
    """An array of known length that is being uploaded. It appears only when it is finished."""

    def __init__(
        self, location: UrlPrefix, name: str, dtype: np.dtype[np.generic], length: int
    ) -> None:
        super().__init__(dtype)
        self._location, self.name, self._expected = location, name, length
        self._size = length * dtype.itemsize
        block = max(_BLOCK_BYTES, self._size // _MOST_BLOCKS)
        self._file: Any = location.modify(
            lambda system: system.open(
                f"{location.url}/{name}", "wb", block_size=block, autocommit=False
            )
        )
        self._write(mf.header(mf.ManifestFile(dtype.str, length, "", "")))

    def _write(self, data: bytes | memoryview) -> None:
        self._location.modify(lambda _: self._file.write(data), retry=False)

    def finish(self) -> mf.ManifestFile:
        if self._length != self._expected:
            raise StoreError(
                f"The pieces of {self._location} have changed while they were joined. Run this again."
            )
        self._location.modify(lambda _: (self._file.close(), self._file.commit()), retry=False)
        self._file = None
        body = _UploadedBytes(self._location, self.name, self._size)
        sample = digest_sample(body[:] if self._size <= _FETCHED_WHOLE_BYTES else cast(Array, body))
        return mf.ManifestFile(*self.checkpoint(), sample)

    def abandon(self) -> None:
        if (file := self._file) is not None:
            with contextlib.suppress(RemoteError):
                self._location.modify(lambda _: file.discard(), retry=False)
            # An open file would be flushed when it is collected.
            with contextlib.suppress(AttributeError):
                file.closed = True


@dataclass(frozen=True)
class _UploadedBytes:
    """The bytes of an uploaded array after its header. A slice of them is fetched on demand."""

    location: UrlPrefix
    name: str
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> Array:
        start, stop = (mf.HEADER_BYTES + at for at in span.indices(self.size)[:2])
        data = self.location.fetch(self.name, mf.HEADER_BYTES + self.size, start, stop)
        return np.frombuffer(data, np.uint8)
