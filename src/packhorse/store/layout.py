"""How a store keeps an Arrow array as a few flat NumPy arrays, and gets it back without a copy.

=================  ==============================================================================
``STEM.valid``     one bool a value; only where some value is null
``STEM.offsets``   int64, one more than there are values; for text, bytes and lists
``STEM.values``    numbers as they are; uint8 for text, bytes and any other type of fixed width
=================  ==============================================================================

A list of numbers keeps its numbers in ``STEM.values``. The items of any other list are an array
of their own under ``STEM.item``, and the fields of a struct under ``STEM.0``, ``STEM.1`` and so on.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from packhorse.errors import DataError
from packhorse.store.types import is_list
from packhorse.util.arrays import Array, read_only

VALID, OFFSETS, VALUES = ".valid", ".offsets", ".values"


@cache
def numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    """Return NumPy's type for one of Arrow's numbers. Arrow's own methods for that import pandas."""
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    if is_number(kind):
        return np.dtype(str(kind))
    none: Array = pa.nulls(0, kind).to_numpy(zero_copy_only=False)
    return none.dtype


def is_number(kind: pa.DataType) -> bool:
    """Return whether an Arrow type is an integer, a float or a boolean, which NumPy has too."""
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _is_text(kind: pa.DataType) -> bool:
    return bool(types.is_large_string(kind) or types.is_large_binary(kind))


def _item_stems(stem: str, kind: pa.DataType) -> tuple[str, str]:
    """Return the stems of a list's items: one for their values, and one for their validity."""
    return stem if is_number(kind.value_type) else stem + ".item", stem + ".item"


def numbers_in(array: pa.Array) -> Array:
    """Return numbers that have no nulls, as a view if NumPy can have one. It imports no pandas."""
    if pa.types.is_boolean(array.type) or not len(array):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    dtype = numpy_type(array.type)
    view = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    return read_only(view)


def offsets_in(array: pa.Array) -> Array:
    """Return the offsets of an array of text or lists, as a view."""
    if not len(array):
        return np.zeros(1, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)


def bytes_in(array: pa.Array) -> Array:
    """Return the bytes of an array of text, end to end, as a view."""
    offsets = offsets_in(array)
    return np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]


def items_in(array: pa.Array) -> pa.Array:
    """Return the items of an array of lists, end to end, as a view."""
    if types.is_fixed_size_list(array.type):
        width = array.type.list_size
        return array.values.slice(array.offset * width, len(array) * width)
    offsets = offsets_in(array)
    return array.values.slice(offsets[0], offsets[-1] - offsets[0])


def flatten(array: pa.Array, stem: str, valid_stem: str = "") -> Iterator[tuple[str, Array]]:
    """Yield the flat arrays, each with its name, that hold an Arrow array of a canonical type.

    Offsets come as lengths, so that they can be appended. Validity always comes, as a broadcast
    ``True`` where nothing is null.
    """
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    kind = array.type
    if types.is_null(kind):
        return
    if types.is_union(kind):
        raise DataError(f"A column of {kind} can't be stored. Leave it out with columns=.")
    valid = np.broadcast_to(True, len(array))
    if array.null_count:
        valid = array.is_valid().to_numpy(zero_copy_only=False)
    yield (valid_stem or stem) + VALID, valid

    if _is_text(kind) or types.is_large_list(kind):
        yield stem + OFFSETS, np.diff(offsets_in(array))
    if _is_text(kind):
        yield stem + VALUES, bytes_in(array)
    elif is_list(kind):
        yield from flatten(items_in(array), *_item_stems(stem, kind))
    elif types.is_struct(kind):
        for number, field in enumerate(array.flatten()):
            yield from flatten(field, f"{stem}.{number}")
    elif types.is_boolean(kind):
        yield stem + VALUES, array.fill_null(False).to_numpy(zero_copy_only=False)
    else:
        width = kind.byte_width
        data = array.buffers()[1] or b""
        raw = np.frombuffer(data, np.uint8)[array.offset * width :][: len(array) * width]
        if array.null_count:  # What lies under a null is undefined, and would change the hash.
            raw = raw * np.repeat(valid, width)
        yield stem + VALUES, raw.view(numpy_type(kind)) if is_number(kind) else raw


def assemble(
    kind: pa.DataType,
    start: int,
    stop: int,
    find: Callable[[str, int, int], Array | None],
    stem: str,
    valid_stem: str = "",
) -> pa.Array:
    """Put a range of an Arrow array's rows together from its flat arrays.

    ``find`` gives a flat array by name, from one byte up to another. Raises ValueError where the sizes
    of the flat arrays don't fit.
    """
    if isinstance(kind, pa.BaseExtensionType):
        storage = assemble(kind.storage_type, start, stop, find, stem, valid_stem)
        return pa.ExtensionArray.from_storage(kind, storage)
    if types.is_null(kind):
        return pa.nulls(stop - start)

    def check_size(name: str, found: Array | None, size: int) -> Array:
        if found is None or found.nbytes != size:
            raise ValueError(f"{name} does not have the size that its column needs")
        return found

    def read(name: str, first: int, end: int) -> Array:
        return check_size(name, find(name, first, end), end - first)

    buffers: list[Array | None] = [None]
    if (valid := find(name := (valid_stem or stem) + VALID, start, stop)) is not None:
        buffers = [np.packbits(check_size(name, valid, stop - start), bitorder="little")]
    children = None
    if _is_text(kind) or types.is_large_list(kind):
        offsets = read(stem + OFFSETS, 8 * start, 8 * (stop + 1)).view(np.int64)
        items = int(offsets[0]) if start else 0, int(offsets[-1])
        buffers.append(offsets - items[0] if items[0] else offsets)
    elif types.is_fixed_size_list(kind):
        items = start * kind.list_size, stop * kind.list_size

    if _is_text(kind):
        buffers.append(read(stem + VALUES, *items))
    elif is_list(kind):
        children = [assemble(kind.value_type, *items, find, *_item_stems(stem, kind))]
    elif types.is_struct(kind):
        children = [assemble(f.type, start, stop, find, f"{stem}.{n}") for n, f in enumerate(kind)]
    elif types.is_boolean(kind):
        buffers.append(np.packbits(read(stem + VALUES, start, stop), bitorder="little"))
    else:
        buffers.append(read(stem + VALUES, start * kind.byte_width, stop * kind.byte_width))
    wrapped = [None if buffer is None else pa.py_buffer(buffer) for buffer in buffers]
    return pa.Array.from_buffers(kind, stop - start, wrapped, children=children)


def single(column: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, without a copy if it has one chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
