"""Writing a store: tables in, one flat file for each piece of each column out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from packhorse.arrays import Array
from packhorse.hashing import bytes_of, digest_sample
from packhorse.store import layout
from packhorse.store import manifest as mf
from packhorse.store.files import map_file, sync
from packhorse.store.types import conform

_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d|packhorse)\Z)[a-z][a-z0-9_]{0,39}")
_CHUNK = 1 << 24


class _FlatFile:
    """A ``.npy`` file that grows. It is closed between writes, as a table may have thousands."""

    def __init__(self, path: Path, dtype: np.dtype[np.generic]) -> None:
        self._path = path
        self._dtype = dtype
        self._hash = xxhash.xxh3_128()
        self._length = 0
        path.write_bytes(bytes(mf.HEADER_BYTES))

    def append(self, values: Array) -> None:
        with open(self._path, "ab") as file:
            for start in range(0, len(values), _CHUNK):
                data = bytes_of(values[start : start + _CHUNK]).data
                file.write(data)
                self._hash.update(data)
        self._length += len(values)

    def finish(self) -> mf.File:
        sample = digest_sample(map_file(self._path)[mf.HEADER_BYTES :])
        entry = mf.File(self._dtype.str, self._length, self._hash.hexdigest(), sample)
        with open(self._path, "r+b") as file:
            file.write(mf.header(entry))
        sync(self._path)
        return entry


class _Pieces:
    """The flat files of one store."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, _FlatFile] = {}
        self._totals: dict[str, int] = {}

    def append(self, name: str, values: Array) -> None:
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
            self._files[name] = _FlatFile(self._folder / f"{name}.npy", values.dtype)
            self._files[name].append(lead)
        self._files[name].append(values)

    def finish(self) -> dict[str, mf.File]:
        return {name: file.finish() for name, file in sorted(self._files.items())}


def write_store(
    folder: Path,
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    *,
    about: mf.About,
    file_names: Sequence[str],
    counts: Mapping[str, int],
    recipe: dict[str, str] | None,
) -> None:
    """Write the tables, end to end, into a new folder. The manifest comes last."""
    folder.mkdir()
    columns = [
        mf.Column(field.name, _stem(field.name, number), str(field.type))
        for number, field in enumerate(schema)
    ]
    pieces, rows = _Pieces(folder), 0
    for table in tables:
        rows += len(table)
        for column, values in zip(columns, conform(table, schema).columns, strict=True):
            for name, piece in layout.flatten(layout.single(values), column.stem):
                pieces.append(name, piece)
    pieces.append(mf.SCHEMA, np.frombuffer(schema.serialize(), np.uint8))
    names = "\0".join(file_names).encode(errors="backslashreplace")
    pieces.append(mf.FILE_NAMES, np.frombuffer(names, np.uint8))
    files = pieces.finish()

    manifest = mf.Manifest(
        format=mf.FORMAT,
        version=mf.VERSION,
        rows=rows,
        fingerprint=mf.fingerprint_of(rows, columns, files),
        about=about,
        counts={name: number for name, number in counts.items() if number},
        recipe=recipe,
        columns=columns,
        files=files,
    )
    (folder / mf.NAME).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    sync(folder / mf.NAME)


def _stem(name: str, number: int) -> str:
    """A file name for a column that is safe on every system."""
    return name if name in mf.ORIGIN or _PLAIN_NAME.fullmatch(name) else f"column-{number}"
