"""Writing a store: tables go in, and a few flat files for each column come out."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.store import layout
from packhorse.store import manifest as mf
from packhorse.store.files import map_file, sync
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.store.types import common_schema, conform
from packhorse.util.arrays import Array
from packhorse.util.hashing import bytes_of, digest_sample

_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d|packhorse)\Z)[a-z][a-z0-9_]{0,39}")
_CHUNK_BYTES = 8 << 20
_LONGEST_NAME = 255 - len(".npy")
"""The longest name that file systems allow. Each level of nesting makes a column's longer."""


class WriterCheckpoint(msgspec.Struct):
    """How far a writer has come, so that another can go on. Its fields are stored format."""

    rows: int
    totals: dict[str, int]
    """The last offset in each array of offsets, and the number of values given for any other."""
    files: dict[str, tuple[str, int, str]]
    """The type, the length and the checksum of each file."""


class ArrayWriter(ABC):
    """Appends to one flat array of a store, and keeps its length and its checksum."""

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self._dtype, self._length, self._hash = dtype, 0, xxhash.xxh3_128()

    @abstractmethod
    def _write(self, data: memoryview) -> None: ...

    @abstractmethod
    def finish(self) -> mf.ManifestFile:
        """Complete the array, and return its entry for the manifest."""

    def append(self, values: Array) -> None:
        """Write more values at the end."""
        step = _CHUNK_BYTES // self._dtype.itemsize
        for start in range(0, len(values), step):
            data = bytes_of(values[start : start + step]).data
            self._write(data)
            self._hash.update(data)
        self._length += len(values)

    def checkpoint(self) -> tuple[str, int, str]:
        """Return the type, the length and the checksum of what has been written so far."""
        return self._dtype.str, self._length, self._hash.hexdigest()


class _ArrayFile(ArrayWriter):
    """A ``.npy`` file that grows. It is closed between writes, as a table may have thousands.

    With ``kept``, the file exists already, and writing goes on after that many of its values.
    """

    def __init__(self, path: Path, dtype: np.dtype[np.generic], kept: int | None = None) -> None:
        super().__init__(dtype)
        self._path = path
        if kept is None:
            path.write_bytes(bytes(mf.HEADER_BYTES))
        else:
            self._length = kept
            os.truncate(path, mf.HEADER_BYTES + kept * dtype.itemsize)
            self._hash.update(map_file(path)[mf.HEADER_BYTES :].data)

    def _write(self, data: memoryview) -> None:
        with open(self._path, "ab") as file:
            file.write(data)

    def finish(self) -> mf.ManifestFile:
        sample = digest_sample(map_file(self._path)[mf.HEADER_BYTES :])
        entry = mf.ManifestFile(*self.checkpoint(), sample)
        with open(self._path, "r+b") as file:
            file.write(mf.header(entry))
        sync(self._path)
        return entry


class StoreWriter(ABC):
    """Turns tables, end to end, into the flat arrays and the manifest of a store."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self._columns = [
            mf.ManifestColumn(field.name, stem_of(field.name, number), str(field.type))
            for number, field in enumerate(schema)
        ]
        self._files: dict[str, ArrayWriter] = {}
        self._rows = 0
        self._totals: dict[str, int] = {}

    @abstractmethod
    def _new_array(self, name: str, dtype: np.dtype[np.generic]) -> ArrayWriter: ...

    @abstractmethod
    def _publish(self, manifest: bytes) -> None: ...

    def add(self, table: pa.Table) -> None:
        """Append rows whose types the schema holds."""
        self._rows += len(table)
        for column, values in zip(self._columns, conform(table, self.schema).columns, strict=True):
            for name, array in layout.flatten(layout.single(values), column.stem):
                self._append(name, array, column.name)

    def _append(self, name: str, values: Array, column: str = "") -> None:
        """Append to a flat array. One of validity is written only once some value is null."""
        before = self._totals.get(name, 0)
        if name.endswith(layout.OFFSETS):
            values = before + np.cumsum(values)
            self._totals[name] = int(values[-1]) if len(values) else before
            lead: Array = np.zeros(1, np.int64)
        else:
            self._totals[name] = before + len(values)
            lead = np.broadcast_to(True, before) if name.endswith(layout.VALID) else values[:0]
        if name not in self._files:
            if name.endswith(layout.VALID) and (values.strides == (0,) or values.all()):
                return
            if len(name) > _LONGEST_NAME:
                raise DataError(
                    f"Column {show(column)} is nested too deeply for a store. Leave it out "
                    "with columns=, or use ph.stream(), which makes none."
                )
            self._files[name] = self._new_array(name, values.dtype)
            self._files[name].append(lead)
        self._files[name].append(values)

    def checkpoint(self) -> WriterCheckpoint:
        """Return a record of what has been written so far."""
        files = {name: file.checkpoint() for name, file in self._files.items()}
        return WriterCheckpoint(self._rows, dict(self._totals), files)

    def finish(
        self,
        about: DatasetMetadata,
        file_names: Sequence[str] = (),
        counts: Mapping[str, int] | None = None,
        recipe: dict[str, str] | None = None,
        trials: Sequence[dict[str, str]] = (),
    ) -> None:
        """Complete the arrays and then write the manifest, which makes them a store."""
        for name, values in metadata_arrays(self.schema, file_names).items():
            self._append(name, values)
        files = {name: file.finish() for name, file in sorted(self._files.items())}
        manifest = mf.Manifest(
            format=mf.FORMAT,
            version=mf.VERSION,
            rows=self._rows,
            fingerprint=mf.fingerprint_of(self._rows, self._columns, files),
            about=about,
            counts={name: number for name, number in (counts or {}).items() if number},
            recipe=recipe,
            columns=self._columns,
            files=files,
            trials=list(trials),
        )
        self._publish(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


class FolderWriter(StoreWriter):
    """Writes a store into a folder. With a ``checkpoint``, it goes on from there.

    Raises ValueError or OSError if the files are not as they were at the checkpoint.
    """

    def __init__(
        self, folder: Path, schema: pa.Schema, checkpoint: WriterCheckpoint | None = None
    ) -> None:
        super().__init__(schema)
        self.folder = folder
        if checkpoint is None:
            folder.mkdir()
            return
        self._rows, self._totals = checkpoint.rows, dict(checkpoint.totals)
        for path in folder.iterdir():
            if (kept := checkpoint.files.get(path.stem)) is None:
                path.unlink()
            else:
                self._files[path.stem] = _ArrayFile(path, np.dtype(kept[0]), kept[1])
        if self.checkpoint() != checkpoint:
            raise ValueError("the files have changed")

    def _new_array(self, name: str, dtype: np.dtype[np.generic]) -> ArrayWriter:
        return _ArrayFile(self.folder / f"{name}.npy", dtype)

    def _publish(self, manifest: bytes) -> None:
        (self.folder / mf.NAME).write_bytes(manifest)
        sync(self.folder / mf.NAME)


class _HashedArray(ArrayWriter):
    """An array of which only the length and the checksum are kept."""

    def _write(self, data: memoryview) -> None:
        """Drop the bytes."""

    def finish(self) -> mf.ManifestFile:
        return mf.ManifestFile(*self.checkpoint(), "")


class _HashingWriter(StoreWriter):
    """Finds the manifest of a store without writing it."""

    manifest: mf.Manifest

    def _new_array(self, name: str, dtype: np.dtype[np.generic]) -> ArrayWriter:
        return _HashedArray(dtype)

    def _publish(self, manifest: bytes) -> None:
        self.manifest = msgspec.json.decode(manifest, type=mf.Manifest)


def fingerprint_of_tables(tables: Callable[[], Iterable[pa.Table]]) -> str:
    """Return the fingerprint that a store of some tables would have. A wider type begins it again."""
    writer, schemas = None, list[pa.Schema]()
    while writer is None:
        for table in tables():
            schemas.append(table.schema)
            writer = writer or _HashingWriter(common_schema(schemas))
            if not common_schema([writer.schema, table.schema]).equals(writer.schema):
                writer = None
                break
            writer.add(table)
    writer.finish(DatasetMetadata(""))
    return writer.manifest.fingerprint


def metadata_arrays(schema: pa.Schema, file_names: Sequence[str]) -> dict[str, Array]:
    """Return the arrays that hold a store's schema and the names of its source files."""
    names = "\0".join(file_names).encode(errors="backslashreplace")
    return {
        mf.SCHEMA: np.frombuffer(schema.serialize(), np.uint8),
        mf.FILE_NAMES: np.frombuffer(names, np.uint8),
    }


def stem_of(name: str, number: int) -> str:
    """Return a name for a column's files that is safe on every system."""
    return name if name in ORIGIN or _PLAIN_NAME.fullmatch(name) else f"column-{number}"
