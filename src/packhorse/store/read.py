"""Opening a store. It costs one mapping a file, and a check that does not grow with the store."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.errors import StoreError
from packhorse.messages import printable
from packhorse.store import layout
from packhorse.store import manifest as mf
from packhorse.store.files import map_file
from packhorse.util.arrays import Array
from packhorse.util.hashing import WHOLE_BYTES, digest_bytes, digest_sample


class Store:
    """A finished store, mapped read-only.

    A small store is checked against its checksums when it is opened, and a large one against
    samples; ``verify`` says which, whatever the size.
    """

    def __init__(self, folder: Path, *, verify: bool | None = None) -> None:
        self.folder = folder.absolute()
        self.stats: dict[str, os.stat_result] = {}
        """What the system said of each file when it was mapped, by its path."""
        try:
            self.manifest = mf.read_manifest(folder)
            self.size = sum(file.nbytes for file in self.manifest.files.values())
            whole = self.size <= WHOLE_BYTES if verify is None else verify
            self._arrays = {
                name: self._map(f"{name}.npy", file, whole)
                for name, file in self.manifest.files.items()
            }
        except StoreError:
            if os.path.exists(folder):
                raise
            raise StoreError(
                f"The store in {printable(folder)} was removed while it was in use. Put it back, or "
                "run this again if it was in the cache, which then builds it anew. A saved state "
                "still resumes."
            ) from None
        self.schema, self._stems = schema_in(folder, self.manifest, self._arrays.get(mf.SCHEMA))

    def _map(self, name: str, file: mf.ManifestFile, whole: bool) -> Array:
        path = os.path.join(self.folder, name)
        try:
            self.stats[path] = os.stat(path)
            data = map_file(self.folder / name)
        except OSError:
            data = None
        mf.check_size(self.folder, name, file, None if data is None else len(data))
        assert data is not None
        body = data[mf.HEADER_BYTES :]
        intact = (
            digest_bytes(body) == file.checksum if whole else digest_sample(body) == file.sample
        )
        if not intact or data[: mf.HEADER_BYTES].tobytes() != mf.header(file):
            raise mf.damaged(self.folder, f"{name} does not match its checksum")
        return body.view(file.dtype)

    def column(self, name: str) -> pa.Array:
        """Return one column, as a view of its files."""
        kind, stem = self.schema.field(name).type, self._stems[name]
        try:
            return layout.assemble(kind, 0, self.manifest.rows, self._whole_array, stem)
        except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
            raise mf.damaged(self.folder, error) from None

    def table(self) -> pa.Table:
        """Return all columns, the hidden ones too, as views of their files."""
        return pa.Table.from_arrays(list(map(self.column, self.schema.names)), schema=self.schema)

    def _whole_array(self, name: str, start: int, stop: int) -> Array | None:
        """Return a flat array for ``layout.assemble``. A whole column needs all of it."""
        return self._arrays.get(name)

    def check_offsets(self, name: str) -> None:
        """Check a column's offsets, which Arrow would follow out of bounds if they were wrong."""
        for stem, array in self._arrays.items():
            if stem.startswith(self._stems[name] + ".") and stem.endswith(layout.OFFSETS):
                offsets = array.view(np.int64)
                for start in range(0, len(offsets), 1 << 22):
                    run = offsets[start : start + (1 << 22) + 1]
                    if run[0] < 0 or (run[1:] < run[:-1]).any():
                        raise mf.damaged(self.folder, f"{stem}.npy does not ascend")

    def validated_column(self, name: str) -> pa.Array:
        """Return one column, with all its offsets and text checked. This reads every byte."""
        column = self.column(name)
        try:
            column.validate(full=True)
        except pa.ArrowException as error:
            raise mf.damaged(self.folder, error) from None
        return column

    @cached_property
    def file_names(self) -> list[str]:
        """The files that the rows came from."""
        return names_in(self._arrays.get(mf.FILE_NAMES))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.manifest.fingerprint)


def schema_in(
    folder: Path | str, manifest: mf.Manifest, data: Array | None
) -> tuple[pa.Schema, dict[str, str]]:
    """Parse a store's schema from its bytes, and return it with the stem of each column's files."""
    try:
        schema = pa.ipc.read_schema(pa.py_buffer(b"" if data is None else data))
        names = schema.names
    except (OSError, ValueError, pa.ArrowException):
        raise mf.damaged(folder, "its schema can't be read") from None
    stems = {column.name: column.stem for column in manifest.columns}
    if names != list(stems):
        raise mf.damaged(folder, "its manifest and its schema name different columns")
    return schema, stems


def names_in(data: Array | None) -> list[str]:
    """Parse the names of a store's source files from their bytes."""
    if data is None or not len(data):
        return []
    return data.tobytes().decode(errors="replace").split("\0")


def _reopen(folder: Path, fingerprint: str) -> Store:
    """Open a store that was pickled, and refuse it if it has been replaced since."""
    store = Store(folder, verify=False)
    if store.manifest.fingerprint != fingerprint:
        raise StoreError(
            f"The store in {printable(folder)} was replaced with other data while it was in use. "
            "Put the old one back, or read the new one and begin again."
        )
    return store
