"""Whole scans in the cache, from whose memory map any patch or slice is copied without decoding.

They are an ordinary store. Beside the scans' other columns, one holds each scan's arrays end to end,
and one says where they lie. Voxels keep the order of a NIfTI file, with the first axis fastest.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from packhorse.scans.volume import Volume, VolumeChannel
from packhorse.sources.arrow_rows import ArrowRows, table_of
from packhorse.sources.base import Source, SourceInfo, StepInfo
from packhorse.sources.columns import Columns, Fetched
from packhorse.sources.operators import Operator
from packhorse.sources.schema import Field, Role, Schema
from packhorse.sources.sequences import Sequences
from packhorse.sources.stored import StoreSource
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.store.cache_folder import cached_answer
from packhorse.store.manifest import damaged
from packhorse.store.write import fingerprint_of_tables
from packhorse.util.arrays import Array, Ints, Ragged, as_numpy
from packhorse.util.hashing import digest

_ARRAYS, _LAYOUT = "packhorse_scan_arrays", "packhorse_scan_layout"
_ALIGNMENT = 64


class _StoredArray(msgspec.Struct, array_like=True):
    """Where an array begins among its scan's bytes. Its first axis is the slowest."""

    start: int
    dtype: str
    shape: tuple[int, ...]

    def fits(self, size: int, axes: int) -> bool:
        """Return whether it is an array of numbers with so many axes, within so many bytes."""
        dtype = np.dtype(self.dtype)
        end = self.start + math.prod(self.shape) * dtype.itemsize
        whole = len(self.shape) == axes and min(self.start, *self.shape) >= 0
        return whole and dtype.kind in "biuf" and end <= size


class _StoredVolume(msgspec.Struct, array_like=True):
    """One column of one scan: each channel with its slope and intercept, and a mask's classes.

    ``given`` is the type and the shape that a map gave it, in which a whole row has it again.
    """

    channels: list[tuple[_StoredArray, float, float]]
    classes: tuple[_StoredArray, _StoredArray] | None
    given: tuple[str, tuple[int, ...]] | None

    def fits(self, size: int) -> bool:
        """Return whether its arrays make a volume, within so many bytes."""
        scaled = any(channel[1:] != (1, 0) for channel in self.channels)
        return (
            len({array.shape[1:] for array, _, _ in self.channels}) == 1
            and all(array.fits(size, 4) and all(array.shape) for array, _, _ in self.channels)
            and all(array.fits(size, 1) and not scaled for array in self.classes or ())
        )


def scan_table(volumes: Mapping[str, Volume], row: Columns) -> pa.Table:
    """Make the row of the store for a scan's volumes, and for the ``row`` that they were read as."""
    chunks: list[Array] = []

    def put(array: Array) -> _StoredArray:
        start = sum(map(len, chunks))
        chunks.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        chunks.append(np.zeros(-array.nbytes % _ALIGNMENT, np.uint8))
        return _StoredArray(start, array.dtype.str, array.shape)

    stored: dict[str, _StoredVolume | None] = dict.fromkeys(row)
    for name, volume in volumes.items():
        volume = volume.narrowed()
        classes, value = volume.class_positions() if volume.is_mask else None, row[name][0]  # type: ignore[index]
        given = None if type(value) is Volume else as_numpy(value)
        stored[name] = _StoredVolume(
            [(put(c.voxels.transpose(0, 3, 2, 1)), c.slope, c.intercept) for c in volume.channels],
            None if classes is None else (put(classes.values), put(classes.offsets)),
            None if given is None else (given.dtype.str, given.shape),
        )
    data = np.concatenate(chunks)
    buffers = [None, pa.py_buffer(np.array([0, len(data)])), pa.py_buffer(data)]
    others = {name: column for name, column in row.items() if name not in volumes}
    table = table_of(others | {_LAYOUT: [msgspec.msgpack.encode(stored)]}, None)
    return table.append_column(_ARRAYS, pa.Array.from_buffers(pa.large_binary(), 1, buffers))


class CachedScans(Operator):
    """The scans of ``inner``, read from a store. ``inner`` is still asked for their names and grids."""

    _rebuilt = (*Operator._rebuilt, "_bytes", "_layouts")

    def __init__(self, inner: Source, stored: StoreSource, timed: bool) -> None:
        super().__init__(inner)
        self.stored, self._timed = stored, timed

    @cached_property
    def _bytes(self) -> Ragged:
        _, offsets, data = self.stored.store.column(_ARRAYS).buffers()
        return Ragged(np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64))

    @cached_property
    def _layouts(self) -> list[dict[str, _StoredVolume | None]]:
        decoder = msgspec.msgpack.Decoder(dict[str, _StoredVolume | None])
        store, sizes = self.stored.store, np.diff(self._bytes.offsets).tolist()
        with contextlib.suppress(msgspec.DecodeError, TypeError, ValueError, SyntaxError):
            (column := store.column(_LAYOUT)).validate(full=True)
            layouts = list(map(decoder.decode, column.to_pylist()))
            kinds = {
                frozenset((name, each.classes is None) for name, each in scan.items() if each)
                for scan in layouts
            }
            if len(kinds) == 1 and all(
                each.fits(size) if each else name in self.stored.schema
                for scan, size in zip(layouts, sizes, strict=True)
                for name, each in scan.items()
            ):
                return layouts
        raise damaged(store.folder, "the layout of its scans does not fit their voxels")

    @cached_property
    def is_mask(self) -> dict[str, bool]:
        """For each column of voxels, whether it is a mask."""
        return {name: each.classes is not None for name, each in self._layouts[0].items() if each}

    @property
    def shapes(self) -> Ints:
        """The shape of each scan."""
        first = (next(filter(None, each.values())) for each in self._layouts)
        return np.array([each.channels[0][0].shape[:0:-1] for each in first])

    @cached_property
    def info(self) -> SourceInfo:
        inner = self.inner.info
        steps = (*(replace(step, call=None) for step in inner.steps), StepInfo("cached"))
        return replace(inner.after(None), steps=steps, user_code=False)

    @cached_property
    def schema(self) -> Schema:
        roles = {name: Role.MASK if mask else Role.VOLUME for name, mask in self.is_mask.items()}
        return Schema(
            Field(name, roles[name]) if name in roles else self.stored.schema[name]
            for name in self._layouts[0]
        )

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        names = self.schema.names if columns is None else columns
        others = [name for name in names if name not in self.is_mask]
        found = self.stored.read(rows, others, visit) if others else {}
        for name in self.is_mask.keys() & set(names):
            found[name] = [self._value(row, name, visit.stored_voxels) for row in rows.tolist()]
        return {name: found[name] for name in names}

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.read(rows, None, visit)

    def _value(self, row: int, name: str, stored_voxels: bool) -> Any:
        """Return a column of a scan as a Volume that views the store, or else as the array it was."""
        found, data = self._layouts[row][name], self._bytes
        assert found is not None
        own = data.values[data.offsets[row] : data.offsets[row + 1]]

        def view(array: _StoredArray) -> Array:
            return np.ndarray(array.shape, array.dtype, own, array.start)

        channels = [
            VolumeChannel(view(array).transpose(0, 3, 2, 1), slope, intercept)
            for array, slope, intercept in found.channels
        ]
        classes = found.classes and Ragged(*map(view, found.classes))
        volume = Volume(tuple(channels), classes is not None, classes)
        if stored_voxels:
            return volume
        array = volume.to_array(self._timed)
        if found.given is None:
            return array
        return array.astype(found.given[0], copy=False).reshape(found.given[1])

    @cached_property
    def fingerprint(self) -> str:
        """That of a plain store of the rows, which states of whole scans hold. It takes a pass."""
        given = (each.given for scan in self._layouts for each in scan.values() if each)
        rounded = any(each and np.dtype(each[0]) == np.float64 for each in given)
        rows = self.inner if rounded else self
        return cached_answer(
            digest("plain rows", self.cache_key),
            lambda: fingerprint_of_tables(lambda: (part.table for part in rows.arrow.parts(()))),
        )

    @property
    def cache_key(self) -> str:
        return self.stored.cache_key

    def sequences(self, column: str) -> Sequences | None:
        return self.stored.sequences(column) if column in self.stored.schema else None

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self, lambda rows: 4 * self._bytes.lengths(rows))

    def add_files(self, watch: Watch) -> None:
        self.stored.add_files(watch)
