"""NumPy's files. An array's first axis is its rows. Nothing is ever unpickled."""

import contextlib
import io
import math
import tokenize
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.formats.arrow import BATCH_BYTES, blocks_of, columns_to_read
from packhorse.formats.base import Block, Format
from packhorse.io.decoding import Decoding
from packhorse.io.file import File, open_seekable, unreadable
from packhorse.messages import count, printable, show
from packhorse.store import revisions
from packhorse.store.values import from_numpy
from packhorse.util.arrays import Array

COLUMN = "x"
HEADER_FAULTS = (OverflowError, SyntaxError, TypeError, tokenize.TokenError)
"""What NumPy lets through from the header of an array."""


@dataclass(frozen=True)
class NumPy(Format):
    """The reader of NumPy's files. Each array is a column, as is each field of a structured one."""

    @property
    def key(self) -> str:
        return "NumPy()"

    @property
    def revision(self) -> object:
        return revisions.NUMPY

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        with open_seekable(file, ahead=True) as source, contextlib.ExitStack() as stack:
            path = source if isinstance(source, str) else None
            stream = stack.enter_context(open(source, "rb")) if isinstance(source, str) else source
            magic = stream.read(2)
            stream.seek(0)
            if magic == b"PK":
                archive = stack.enter_context(zipfile.ZipFile(stream))
                arrays = [
                    _ArrayReader(
                        file, name.removesuffix(".npy"), stack.enter_context(archive.open(name))
                    )
                    for name in archive.namelist()
                ]
            else:
                arrays = [_ArrayReader(file, COLUMN, stream, path)]
            names = columns_to_read(
                file, [name for array in arrays for name in array.names], columns
            )
            arrays = [array for array in arrays if set(array.names) & set(names)]
            for array in arrays:
                array.check(arrays[0])
            yield from blocks_of(file, pa.table({}), _tables(arrays, names))
            if magic != b"PK" and arrays[0].is_followed():
                raise DataError(
                    f"{printable(file.name)} goes on after the rows that its header declares, as when "
                    "several arrays are saved to one open file. Join them with np.concatenate, or "
                    "save each in a file of its own."
                )


def make_reader(decoding: Decoding) -> NumPy:
    """Make the reader of NumPy's files, which has no options."""
    return NumPy()


def header_in(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an array's shape, whether it lies by columns, and its type. Any fault is a ValueError."""
    npy = np.lib.format
    try:
        version = npy.read_magic(stream)
        if version == (3, 0):  # NumPy has no reader for its header, which differs by being UTF-8.
            text = stream.read(int.from_bytes(stream.read(4), "little")).decode()
            header = text.encode("ascii", "backslashreplace")
            stream = io.BytesIO(len(header).to_bytes(4, "little") + header)
        elif version not in ((1, 0), (2, 0)):
            raise ValueError(f"it has version {version[0]}.{version[1]} of NumPy's format")
        return (npy.read_array_header_1_0 if version[0] == 1 else npy.read_array_header_2_0)(stream)
    except HEADER_FAULTS:
        raise ValueError("its header is damaged") from None


class _ArrayReader:
    """One array of a file, whose rows are read in order."""

    def __init__(self, file: File, name: str, stream: IO[bytes], path: str | None = None) -> None:
        self._file, self._name, self._stream, self._path = file, name, stream, path
        try:
            self.shape, self._fortran, self._dtype = header_in(stream)
        except ValueError as error:
            raise unreadable(file.name, error) from None
        self._start = stream.tell()
        self.names = list(self._dtype.names or [name])
        self.row_bytes = self._dtype.itemsize * math.prod(self.shape[1:])
        self._whole: Array | None = None

    def check(self, first: "_ArrayReader") -> None:
        """Refuse an array that can't be a column beside another."""
        fault = None
        if self._dtype.hasobject:
            fault = "holds Python objects, and to unpickle them could run any code"
        elif not self.shape or not self.row_bytes or min(self.shape) < 0:
            fault = f"has the shape {self.shape}, and so no rows of values"
        elif self.shape[0] != first.shape[0]:
            fault = (
                f"has {count(self.shape[0], 'row')}, and {show(first._name)} has {first.shape[0]:,}"
            )
        if fault:
            raise DataError(
                f"{printable(self._file.name)}: the array {show(self._name)} {fault}. Choose the "
                "arrays to read with columns=, or save them again."
            )

    def is_followed(self) -> bool:
        """Return whether the file has more than padding after the array."""
        self._stream.seek(self._start + self.shape[0] * self.row_bytes)
        return any(self._stream.read(4096))

    def columns(self, start: int, stop: int) -> dict[str, pa.Array]:
        """Read the next rows, as one column or as one for each field."""
        try:
            rows = self._rows(start, stop)
            rows = rows.astype(rows.dtype.newbyteorder("="), copy=False)
            if rows.dtype.names is None:
                return {self._name: from_numpy(rows)}
            return {name: from_numpy(rows[name]) for name in self.names}
        except (ValueError, MemoryError, pa.ArrowException) as error:
            raise unreadable(self._file.name, error) from None

    def _rows(self, start: int, stop: int) -> Array:
        if not self._fortran:
            return self._read(stop - start).reshape(stop - start, *self.shape[1:])
        if self._whole is None:  # Its rows do not lie one after another.
            if self._path is None:
                self._whole = self._read(self.shape[0]).reshape(self.shape, order="F")
            else:
                self._whole = np.load(self._path, mmap_mode="r")
        return self._whole[start:stop]

    def _read(self, rows: int) -> Array:
        data = self._stream.read(rows * self.row_bytes)
        if len(data) < rows * self.row_bytes:
            raise ValueError("it is shorter than its header says")
        return np.frombuffer(data, self._dtype)


def _tables(arrays: list[_ArrayReader], names: list[str]) -> Iterator[tuple[pa.Table, float]]:
    """Yield the arrays' rows in tables of a few megabytes, each with the share that has been read."""
    total = arrays[0].shape[0] if arrays else 0
    rows = max(1, BATCH_BYTES // max(1, sum(array.row_bytes for array in arrays)))
    for start in range(0, total, rows):
        stop = min(start + rows, total)
        found = {k: v for array in arrays for k, v in array.columns(start, stop).items()}
        yield pa.table({name: found[name] for name in names}), stop / total
