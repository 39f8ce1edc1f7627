"""Stacking one column of a batch into an array, or into runs where its rows differ in length."""

import copy
import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from packhorse import limits
from packhorse.collate.padding import pad_ragged
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.columns import (
    Column,
    NullableValues,
    RaggedValues,
    UntypedNumbers,
    has_missing,
    missing_in,
)
from packhorse.sources.steps import Place
from packhorse.sources.table_steps import missing_value
from packhorse.util.arrays import MOST_AXES, TOKENS, Array, Ragged, is_array, offsets_of

_MODEL_TYPES = frozenset(map(np.dtype, (np.float32, np.int64)))


def numbers_of(name: str, column: Column, place: Place) -> Any:
    """Return a column as numbers of the type that the model gets, or as a list if it is not numbers."""
    if isinstance(column, UntypedNumbers):
        numbers = column.numbers
        values = numbers.values if isinstance(numbers, Ragged) else numbers
        # argmin stops at a NaN, and costs a quarter of what min does for a batch of numbers.
        if values.dtype.kind == "f" and values.size and math.isnan(values.item(values.argmin())):
            raise missing_value(place(int(missing_in(column).argmax())), name)
        values = _model_type(name, values)
        return Ragged(values, numbers.offsets) if isinstance(numbers, Ragged) else values
    try:
        return _from_values(name, column, place) if isinstance(column, list) else column
    except RecursionError:
        raise DataError(
            f"Column {show(name)} has a value that is nested too deeply. Leave it out with "
            f".remove_columns(). {limits.DEEPER}"
        ) from None


def _model_type(name: str, array: Array) -> Array:
    if array.dtype in _MODEL_TYPES:
        return array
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
    """Return the first thing in nested lists that is neither a list nor missing."""
    if not isinstance(value, list | tuple):
        return value
    return next((leaf for leaf in map(_leaf, value) if leaf is not None), None)


def _is_numeric(value: Any) -> bool:
    if is_array(value):
        return getattr(value.dtype, "kind", "f") in "biufc"
    return isinstance(value, int | float)


def _stacked_at_once(values: Sequence[Any]) -> Any:
    """Stack whole numbers, or arrays or tensors of one shape, in one call. Return None for others."""
    kind, torch = type(values[0]), sys.modules.get("torch")
    try:
        if torch is not None and issubclass(kind, torch.Tensor):
            stacked = torch.stack(values)
            try:
                return stacked.numpy()
            except (TypeError, RuntimeError):  # NumPy has no such type, device or gradient.
                return stacked
        if kind is int and len(set(map(type, values))) == 1:
            return np.fromiter(values, np.int64, len(values))
        if issubclass(kind, np.ndarray | np.generic) and len(set(map(type, values))) == 1:
            array = np.array(values)
            return array if array.dtype.kind in "biufc" else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    return None


def stack_rows(rows: Sequence[Any], place: Place, name: str = "", ragged: bool = False) -> Any:
    """Stack rows that are tuples, dataclasses or bare values into one such row of stacked parts.

    A part whose lengths differ is refused, unless the caller pads ``ragged`` ones.
    """
    first = rows[0]
    if isinstance(first, tuple) or (isinstance(first, list) and _is_record(first)):
        if len(set(map(type, rows))) > 1 or len(set(map(len, rows))) > 1:
            _check_parts(
                rows, place, lambda row: type(row) is type(first) and len(row) == len(first)
            )
        parts: list[Any] = []
        for part in zip(*rows, strict=False):
            at_once = _stacked_at_once(part)
            parts.append(
                stack_rows(part, place, f"{name}[{len(parts)}]", ragged)
                if at_once is None
                else at_once
            )
        return first._make(parts) if hasattr(first, "_make") else tuple(parts)
    if dataclasses.is_dataclass(first):
        batch = copy.copy(first)
        for field in dataclasses.fields(first):
            parts = [getattr(row, field.name) for row in rows]
            object.__setattr__(
                batch, field.name, stack_rows(parts, place, f"{name}.{field.name}", ragged)
            )
        return batch
    if isinstance(first, Mapping):
        _check_parts(
            rows, place, lambda row: isinstance(row, Mapping) and row.keys() == first.keys()
        )
        columns = {key: [row[key] for row in rows] for key in first}
        return pad_ragged({key: numbers_of(key, column, place) for key, column in columns.items()})
    stacked = numbers_of(name or "row", list(rows), place)
    if isinstance(stacked, Ragged) and not ragged:
        lengths = stacked.lengths()
        number = int(np.argmax(lengths != lengths[0]))
        raise DataError(
            f"{place(number)}: row{name} has length {lengths[number]:,}, and another row's has "
            f"{lengths[0]:,}. It is not padded there, as it has no place for a mask. "
            "Make it a column of a dict, or pass collate= to .batch()."
        )
    return stacked


def _check_parts(rows: Sequence[Any], place: Place, alike: Callable[[Any], bool]) -> None:
    if not all(map(alike, rows)):
        number = list(map(alike, rows)).index(False)
        raise DataError(
            f"{place(number)}: expected the same parts as in another row, {show(rows[0])}, found "
            f"{show(rows[number])}. Give the rows one form, or pass collate= to .batch()."
        )


def _is_record(row: list[Any]) -> bool:
    """Return whether a list is a tuple in all but name, as ``[image, label]`` is."""
    return len({(type(item) is str, np.shape(item) if is_array(item) else ()) for item in row}) > 1


def _holds_arrays(value: Any) -> bool:
    if dataclasses.is_dataclass(value):
        return True
    if isinstance(value, Mapping):
        return any(is_array(item) or _holds_arrays(item) for item in value.values())
    return isinstance(value, tuple) and any(is_array(item) and item.shape for item in value)


def _as_type(stacked: Any, dtype: np.dtype[Any]) -> Any:
    """Give numbers the type of their whole column. A map may have made floats of whole ones."""
    if isinstance(stacked, Ragged):
        return Ragged(_as_type(stacked.values, dtype), stacked.offsets)
    hidden = isinstance(stacked, np.ndarray) and (dtype.kind == "f" or not stacked.size)
    return stacked.astype(dtype, copy=False) if hidden else stacked


def _from_values(name: str, values: list[Any], place: Place) -> Any:
    """Stack a list of Python values if they are numbers or hold arrays, and else return a list."""
    uneven = isinstance(values, RaggedValues) and hasattr(values[0], "__len__")
    if isinstance(values, NullableValues) and values.dtype is not None:
        if (gaps := missing_in(values)).any():
            raise missing_value(place(int(gaps.argmax())), name)
        stacked = _from_values(
            name, RaggedValues(values) if uneven else NullableValues(values), place
        )
        return _as_type(stacked, _model_type(name, np.empty(0, values.dtype)).dtype)
    if not uneven and (stacked := _stacked_at_once(values)) is not None:
        return stacked
    if _holds_arrays(values[0]):
        return stack_rows(values, place, name)
    leaf = _leaf(values)
    known = isinstance(values, NullableValues) or name == TOKENS
    if not (_is_numeric(leaf) or (known and leaf is None)):
        return list(values)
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
        if array is None or array.dtype.kind not in "biufc" or array.ndim == MOST_AXES:
            if not has_missing(value):
                return list(values)
            raise missing_value(place(row), name)
        arrays.append(array if is_array(_leaf(value)) else _model_type(name, array))
    if not uneven and len({array.shape for array in arrays}) == 1:
        return np.array(arrays)
    for row, array in enumerate(arrays):
        if array.ndim != arrays[0].ndim or array.shape[1:] != arrays[0].shape[1:]:
            last = array.ndim > 1 and array.shape[:-1] == arrays[0].shape[:-1]
            remedy = f" To pad the last axis, pass ragged={{{show(name)}: -1}}." * last
            raise DataError(
                f"{place(row)}, column {show(name)}: its shape is {array.shape}, and another row's "
                f"is {arrays[0].shape}. Only the first axis is padded. Give the rows one shape, or "
                f"pass collate= to .batch().{remedy}"
            )
    # An empty list has no type of its own, and must not turn whole numbers into floats.
    joined = np.concatenate([array for array in arrays if len(array)] or arrays)
    return Ragged(joined, offsets_of(np.array(list(map(len, arrays)))))
