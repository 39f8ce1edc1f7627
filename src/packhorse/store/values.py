"""Python values to Arrow arrays and back, with no value changed by its neighbours.

A column whose values all have one simple type gets that type. Any other column is kept as JSON
text, so ``1`` stays an integer beside ``2.5``, and an absent key stays absent.
"""

import contextlib
import datetime
import decimal
import json
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse import limits
from packhorse.errors import DataError
from packhorse.messages import listing, show
from packhorse.util.arrays import (
    Array,
    Ints,
    Ragged,
    RawImage,
    as_numpy,
    is_array,
    is_plain_image,
    is_run,
    offsets_of,
    read_only,
)

JSON = pa.json_(pa.large_string())

IMAGE = pa.struct(
    {
        "packhorse.mode": pa.large_string(),
        "width": pa.int64(),
        "height": pa.int64(),
        "pixels": pa.large_binary(),
    }
)
"""The type of a Pillow image that is stored without compression, unless its mode says so."""
_SCALARS = {str: pa.large_string(), bytes: pa.large_binary(), bool: pa.bool_()}
_NUMBERS = {int: pa.int64(), float: pa.float64()}
_INFERRED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_encode_quickly, _decode_quickly = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_FLOAT_OR_NULL = r"(^|[\[,:])(null|-?[0-9]+[.e][-+e0-9]*)($|[\]},])"


def to_simple_array(values: Sequence[Any]) -> pa.Array | None:
    """Return values as an array if all but the Nones have one simple type, or else return None."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) != 1:
        return None if kinds else pa.nulls(len(values))
    kind = kinds.pop()
    try:
        if kind in _SCALARS or kind in _NUMBERS:
            return pa.array(values, (_SCALARS | _NUMBERS)[kind])
        if kind is list:
            inner = set(map(type, chain.from_iterable(filter(None, values)))) - {type(None)}
            if len(inner) <= 1 and inner <= _NUMBERS.keys():
                return pa.array(
                    values, pa.large_list(_NUMBERS[inner.pop()] if inner else pa.null())
                )
        if issubclass(kind, np.number | np.bool_):
            return pa.array(values, pa.from_numpy_dtype(np.dtype(kind)))
    except (OverflowError, pa.ArrowNotImplementedError):
        pass
    return None


def as_json(values: Sequence[Any]) -> pa.Array:
    """Return values as an array of JSON text."""
    try:
        texts = [None if value is None else _to_json(value) for value in values]
    except RecursionError:
        raise _too_deep() from None
    return pa.ExtensionArray.from_storage(JSON, pa.array(texts, pa.large_string()))


def parsed_as_json(values: list[Any]) -> pa.Array:
    """Return what ``as_json`` does, but sooner, for values that were parsed from JSON.

    msgspec spells some floats otherwise than Python, and NaN as null, so those go the usual way.
    """
    with contextlib.suppress(RecursionError):
        for some in (values[:16], values):  # Most columns with floats show one early.
            texts = [None if value is None else _encode_quickly(value) for value in some]
            array = pa.array(texts, pa.large_binary())
            odd = pc.indices_nonzero(pc.match_substring_regex(array, _FLOAT_OR_NULL))
            if 2 * len(odd) > len(some):
                return as_json(values)
        for at in odd.to_pylist():
            texts[at] = _to_json(values[at]).encode()
        array = pa.array(texts, pa.large_binary()) if len(odd) else array
        return pa.ExtensionArray.from_storage(JSON, array.view(pa.large_string()))
    return as_json(values)


def to_python(array: pa.Array) -> list[Any]:
    """Return the values of an array as the Python objects that they were made from."""
    if array.type == IMAGE and len(array):
        return [each.to_pillow() for each in raw_images(array, np.arange(len(array)))]
    values: list[Any] = (array.storage if array.type == JSON else array).to_pylist()
    if array.type == JSON:
        with contextlib.suppress(ValueError, RecursionError):  # Only Python's parser takes NaN.
            return [None if text is None else _decode_quickly(text) for text in values]
        try:
            return [None if text is None else json.loads(text) for text in values]
        except RecursionError:  # It was parsed with fewer calls under way, or a higher limit.
            raise _too_deep() from None
    return values


def take_arrow(array: pa.Array, rows: Ints) -> pa.Array:
    """Return some rows of an Arrow array, as a view if they follow each other."""
    if is_run(rows):
        return array.slice(rows[0], len(rows))
    # From a buffer, since converting an array would have Arrow import pandas.
    buffers = [None, pa.py_buffer(np.ascontiguousarray(rows, np.int64))]
    return array.take(pa.Array.from_buffers(pa.int64(), len(rows), buffers))


def raw_images(array: pa.Array, rows: Ints) -> list[RawImage]:
    """Return some rows of an array of images, as views of their bytes."""
    modes, widths, heights = (take_arrow(array.field(at), rows).to_pylist() for at in range(3))
    pixels = array.field(3)
    _, ends, data = pixels.buffers()
    offsets = np.frombuffer(ends, np.int64)[pixels.offset :]
    data = read_only(np.frombuffer(data or b"", np.uint8))
    spans = map(slice, offsets[rows].tolist(), offsets[rows + 1].tolist())
    return list(map(RawImage, modes, widths, heights, map(data.__getitem__, spans)))


def _too_deep() -> DataError:
    return DataError(f"A JSON value is nested too deeply. {limits.DEEPER}")


def from_numpy(column: Array | Ragged) -> pa.Array:
    """Convert an array of any shape, or ragged rows, to Arrow, without a copy where that can be."""
    if isinstance(column, Ragged):
        return pa.LargeListArray.from_arrays(pa.array(column.offsets), from_numpy(column.values))
    flat = np.ascontiguousarray(column).reshape(-1)
    if flat.dtype.kind in "SU":  # Arrow would end each value at its first zero.
        array = pa.array(flat.tolist(), pa.binary() if flat.dtype.kind == "S" else pa.string())
    elif flat.dtype.kind in "mM":  # Arrow would take a step of ten seconds for one of a second.
        unit = np.datetime_data(flat.dtype)[0]
        array = pa.array(flat if unit == "generic" else flat.astype(f"{flat.dtype.kind}8[{unit}]"))
    else:
        array = pa.array(flat)
    for width in reversed(column.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def to_arrow(name: str, column: Array | Ragged | list[Any]) -> pa.Array:
    """Convert any column to an array that gives the same values back. Tuples come back as lists."""
    try:
        if not isinstance(column, list):
            return from_numpy(column)
        array = to_simple_array(column)
        if array is None and all(map(is_array, column)):
            array = _stack_arrays(list(map(as_numpy, column)))
        if array is None and all(map(is_plain_image, column)):
            array = pa.array([(i.mode, *i.size, i.tobytes()) for i in column], IMAGE)
        if array is None and all(map(is_json, column)):
            array = as_json(column)
        if array is None:
            array = _infer_array(column)
    except (pa.ArrowException, UnicodeEncodeError, RecursionError, OverflowError) as error:
        raise DataError(f"Column {show(name)} can't be stored: {error}.") from None
    if array is None:
        kinds = sorted({type(value).__name__ for value in column})
        raise DataError(
            f"Column {show(name)} can't be stored as it is: it holds {listing(kinds)}. A column "
            "must hold JSON values, bytes, dates, images, or arrays of one type and number of axes. "
            "Convert it, or leave it out with .remove_columns()."
        )
    return array


def _stack_arrays(arrays: list[Array]) -> pa.Array | None:
    """Return arrays as the rows of one, or None unless they share a type and a number of axes."""
    if len({(array.dtype, array.ndim) for array in arrays}) > 1:
        return None
    if len({array.shape for array in arrays}) == 1 and arrays[0].size:
        return from_numpy(np.stack(arrays))
    lengths = offsets_of(np.array(list(map(len, arrays))))
    if len({array.shape[1:] for array in arrays}) == 1:
        return from_numpy(Ragged(np.concatenate(arrays), lengths))
    inner = _stack_arrays(list(chain.from_iterable(arrays)))
    return None if inner is None else pa.LargeListArray.from_arrays(pa.array(lengths), inner)


def is_json(value: object) -> bool:
    """Return whether JSON holds a value as it is."""
    if isinstance(value, dict):
        return all(type(key) is str for key in value) and all(map(is_json, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_json, value))
    return value is None or isinstance(value, str | int | float)


def _infer_array(values: list[Any]) -> pa.Array | None:
    """Return values in the type that Arrow chooses, or None if that would lose anything."""
    if not all(value is None or isinstance(value, (dict, list, *_INFERRED)) for value in values):
        return None
    array = pa.array(values)
    try:
        return array if array.to_pylist() == values else None
    except ValueError:  # Arrays within the values have no single truth value.
        return None
