"""The encodings of MDS columns. Nothing is unpickled, and JPEG and PNG stay a file's bytes."""

import decimal
import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.messages import count, show
from packhorse.sources.columns import Column, NonNumericValues, UntypedNumbers
from packhorse.sources.schema import BYTES, OBJECT, TEXT
from packhorse.util.arrays import Array, Ragged, offsets_of

_TYPES = {
    bits + mark: np.dtype(f"<{kind}{bits // 8}")
    for mark, kind in enumerate("uif")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("f", 8)
}
_NAMED = {dtype.name: dtype for dtype in _TYPES.values()}


class BadValue(Exception):
    """The error for a value that can't be decoded. Its arguments are its number and the reason."""


@dataclass(frozen=True)
class Encoding:
    """The way that the values of one MDS column are written."""

    decode: Callable[[Ragged], Column]
    """The function that makes a column of the bytes of many values."""
    dtype: np.dtype[Any] | None = None
    ndim: int | None = None
    """The number of axes of a value. It and ``dtype`` are None where each value states its own."""
    size: int | None = None
    """The number of bytes of each value, if all have the same."""


def encoding_of(name: str) -> Encoding | None:
    """Return the encoding that an index names, or None if it is unknown or would run code."""
    if name in _NAMED or name == "int":
        dtype = _NAMED.get(name, _NAMED["int64"])
        return Encoding(
            lambda cells: UntypedNumbers(cells.values.view(dtype)), dtype, 0, dtype.itemsize
        )
    kind, *details = name.split(":")
    if kind != "ndarray":
        return _VARIABLE.get(name)
    if len(details) > 2 or (details and details[0] not in _NAMED):
        return None
    if len(details) < 2:
        stated = _NAMED[details[0]] if details else None
        return Encoding(partial(_arrays, stated), stated)
    sides, dtype = details[1].replace(" ", "").split(","), _NAMED[details[0]]
    if len(sides) > 32 or not all(side.isdecimal() and len(side) < 11 for side in sides):
        return None
    shape = tuple(map(int, sides))
    if not (size := math.prod(shape) * dtype.itemsize):
        return None
    return Encoding(
        lambda cells: cells.values.view(dtype).reshape(-1, *shape), dtype, len(shape), size
    )


def _bytes(cells: Ragged) -> list[bytes]:
    return list(map(np.ndarray.tobytes, cells.split()))


def _each(decode: Callable[[bytes], Any], cells: Ragged) -> list[Any]:
    """Decode values one at a time, and say which of them is bad."""
    values = []
    for number, data in enumerate(_bytes(cells)):
        try:
            values.append(decode(data))
        except (ValueError, ArithmeticError, RecursionError, struct.error) as error:
            raise BadValue(number, str(error).rstrip(".")[:200]) from None
    return values


def _texts(cells: Ragged) -> Column:
    buffers = [None, pa.py_buffer(cells.offsets), pa.py_buffer(cells.values)]
    try:
        return NonNumericValues(
            pa.Array.from_buffers(pa.large_string(), len(cells), buffers).to_pylist()
        )
    except UnicodeDecodeError:
        return NonNumericValues(_each(bytes.decode, cells))


def _arrays(dtype: np.dtype[Any] | None, cells: Ragged) -> Column:
    """Decode arrays that state their own shape. Flat ones of one type, such as ids, become ragged."""
    data, starts, sizes = cells.values, cells.offsets[:-1], cells.lengths()
    head = int(dtype is None)
    if len(cells) and sizes.min() > head + 1:
        codes = np.unique(data[starts]).tolist()
        kind = dtype if dtype is not None else _TYPES.get(codes[0]) if len(codes) == 1 else None
        form = data[starts + head].astype(np.int64)
        if kind is not None and (form >> 2 == 1).all():
            width, places = 1 << (form & 3), np.arange(8)
            digits = data.take((starts + head + 1)[:, None] + places, mode="clip")
            lengths = (digits * (places < width[:, None])).view("<i8")[:, 0]
            body = sizes - head - 1 - width
            items, rest = np.divmod(body, kind.itemsize)
            if ((body >= 0) & (items == lengths) & (rest == 0)).all():
                edges = np.stack([cells.offsets[1:] - body, cells.offsets[1:]], 1).ravel()
                values = Ragged(data, edges).take(np.arange(len(cells)) * 2).values
                return Ragged(values.view(kind), offsets_of(lengths))
    return _each(partial(_array, dtype), cells)


def _array(dtype: np.dtype[Any] | None, data: bytes) -> Array:
    """Decode one array: its type unless that is known, its shape's form, its shape, its values."""
    at = int(dtype is None)
    if len(data) <= at or (dtype is None and data[0] not in _TYPES):
        raise ValueError(f"expected an array's type and shape, found {show(data[:8])}")
    dtype = _TYPES[data[0]] if dtype is None else dtype
    axes, letter = data[at] >> 2, "BHIQ"[data[at] & 3]
    shape = struct.unpack_from(form := f"<{axes}{letter}", data, at + 1)
    body = data[at + 1 + struct.calcsize(form) :]
    if math.prod(shape) * dtype.itemsize != len(body):
        raise ValueError(f"{count(len(body), 'byte')} are no {dtype} of the shape {show(shape)}")
    return np.frombuffer(body, dtype).reshape(shape).copy()


def _image(data: bytes) -> Any:
    """Decode an image that is written as its width, its height, its mode and its raw pixels."""
    from PIL import Image

    width, height, letters = struct.unpack_from("<III", data)
    mode, pixels = data[12 : 12 + min(letters, 16)].decode(), data[12 + letters :]
    if mode not in Image.MODES or len(mode) != letters:
        raise ValueError(f"expected the mode of an image, found {show(mode)}")
    line = -(-width // 8) if mode == "1" else width * len(Image.new(mode, (1, 1)).tobytes())
    if line * height != len(pixels) or max(width, height) > 8 * len(data):
        raise ValueError(f"{count(len(pixels), 'byte')} are no {mode} of {width:,} by {height:,}")
    return Image.frombytes(mode, (width, height), pixels)


def _items(skipped: int, decode: Callable[[bytes], Any], data: bytes) -> list[Any]:
    """Decode a list: ``skipped`` unused bytes, the number of items, each one's size, and the items."""
    (number,) = struct.unpack_from("<I", data, skipped)
    first = skipped + 4 + 4 * number
    edges = (first + offsets_of(np.frombuffer(data, "<u4", number, skipped + 4))).tolist()
    if edges[-1] != len(data):
        raise ValueError(f"{count(number, 'item')} take {edges[-1]:,} bytes, found {len(data):,}")
    return list(map(decode, map(data.__getitem__, map(slice, edges, edges[1:]))))


def _decimal(data: bytes) -> decimal.Decimal:
    try:
        return decimal.Decimal(data.decode())
    except decimal.InvalidOperation:
        raise ValueError(f"expected a decimal number, found {show(data)}") from None


def _floats(cells: Ragged) -> Column:
    return UntypedNumbers(np.array(_each(float, cells), np.float64))


_RAW = Encoding(lambda cells: NonNumericValues(_bytes(cells)), BYTES, 0)
_RAW_ARRAY = Encoding(partial(_each, partial(_items, 0, bytes)), BYTES, 1)
_RAW_LIST = Encoding(partial(_each, partial(_items, 4, bytes)), BYTES, 1)
_VARIABLE = {
    **dict.fromkeys(("bytes", "jpeg", "png"), _RAW),
    **dict.fromkeys(("jpeg_array", "jpegarray"), _RAW_ARRAY),
    **dict.fromkeys(("list[jpeg]", "list[png]"), _RAW_LIST),
    "list[pil]": Encoding(partial(_each, partial(_items, 4, _image)), OBJECT, 1),
    "pil": Encoding(partial(_each, _image), OBJECT, 2),
    "str": Encoding(_texts, TEXT, 0),
    "json": Encoding(partial(_each, lambda data: json.loads(data.decode()))),
    "str_int": Encoding(partial(_each, int), _NAMED["int64"], 0),
    "str_float": Encoding(_floats, _NAMED["float64"], 0),
    "str_decimal": Encoding(partial(_each, _decimal), OBJECT, 0),
}
"""The encodings whose values differ in size, other than arrays."""
