"""One column of a batch as an array: stacked, or padded where its rows differ in length."""

from collections.abc import Callable
from typing import Any

import numpy as np

from packhorse.arrays import Array, Ragged, is_array, offsets_of
from packhorse.columns import Column, Gappy, Loose
from packhorse.errors import DataError
from packhorse.messages import show

Place = Callable[[int], str]
"""Names a row of the batch, for an error message."""


def numbers_of(name: str, column: Column, place: Place) -> Array | Ragged | list[Any]:
    """A column as numbers of the type that the model gets, or as a list if it is not numbers."""
    if isinstance(column, Loose):
        numbers = column.numbers
        if isinstance(numbers, Ragged):
            return Ragged(_model_type(name, numbers.values), numbers.offsets)
        return _model_type(name, numbers)
    return _from_values(name, column, place) if isinstance(column, list) else column


def padded(ragged: Ragged, fill: int, width: int | None = None) -> tuple[Array, Array]:
    """Rows padded at their end, to the longest by default, and the mask of what is not padding."""
    lengths = ragged.lengths()
    mask = np.arange(lengths.max(initial=0) if width is None else width) < lengths[:, None]
    out = np.full(mask.shape + ragged.values.shape[1:], fill, ragged.values.dtype)
    out[mask] = ragged.values
    return out, mask


def _model_type(name: str, array: Array) -> Array:
    kind = array.dtype.kind
    try:
        if kind == "f":
            with np.errstate(over="raise"):
                return array.astype(np.float32, copy=False)
        if kind == "u" and array.max(initial=0) >= 2**63:
            raise FloatingPointError
    except FloatingPointError:
        raise _too_large(name, "float32" if kind == "f" else "int64") from None
    return array.astype(np.int64, copy=False) if kind in "iu" else array


def _too_large(name: str, kind: str) -> DataError:
    return DataError(
        f"Column {show(name)} has a number that is too large for {kind}. "
        "Scale it, or leave it out with .remove_columns()."
    )


def _leaf(value: Any) -> Any:
    """The first thing in nested lists that is neither a list nor missing."""
    if not isinstance(value, list | tuple):
        return value
    return next((leaf for leaf in map(_leaf, value) if leaf is not None), None)


def _is_numeric(value: Any) -> bool:
    if is_array(value):
        return getattr(value.dtype, "kind", "f") in "biufc"
    return isinstance(value, int | float)


def _has_gap(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and any(map(_has_gap, value)))


def _from_values(name: str, values: list[Any], place: Place) -> Array | Ragged | list[Any]:
    if not isinstance(values, Gappy) and not _is_numeric(_leaf(values)):
        return values
    arrays = []
    if set(map(type, values)) <= {int, float, bool}:
        whole = np.array(values)
        if whole.dtype.kind == "O" or (whole.dtype.kind == "f" and float not in map(type, values)):
            raise _too_large(name, "int64")
        return _model_type(name, whole)
    for row, value in enumerate(values):
        try:
            array = np.asarray(value)
        except ValueError:
            array = None
        if array is None or array.dtype.kind not in "biufc":
            if not _has_gap(value):
                return list(values)
            raise DataError(
                f"{place(row)}, column {show(name)}: expected numbers, found a missing value. "
                "Fill it in, or leave the column out with .remove_columns()."
            )
        arrays.append(array if is_array(_leaf(value)) else _model_type(name, array))
    if len({array.shape for array in arrays}) == 1:
        return np.array(arrays)
    for row, array in enumerate(arrays):
        if array.ndim != arrays[0].ndim or array.shape[1:] != arrays[0].shape[1:]:
            raise DataError(
                f"{place(row)}, column {show(name)}: its shape is {array.shape}, and another row's "
                f"is {arrays[0].shape}. Only the first axis is padded. Give the rows one shape, or "
                "pass collate= to .batch()."
            )
    # An empty list has no type of its own, and must not turn whole numbers into floats.
    joined = np.concatenate([array for array in arrays if len(array)])
    return Ragged(joined, offsets_of(np.array(list(map(len, arrays)))))
