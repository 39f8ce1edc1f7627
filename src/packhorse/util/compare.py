"""Batches and rows as plain values that can be compared and counted."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from packhorse.util.arrays import as_numpy, is_array


def frozen(value: Any, *, exact: bool = True) -> Any:
    """Return a hashable form of a value, in which NaN equals NaN.

    Without ``exact``, arrays equal lists, and numbers are equal if they reach a model equal.
    """
    if is_array(value):
        try:
            array = as_numpy(value.cpu() if hasattr(value, "cpu") else value)
        except TypeError:  # A tensor of a type that NumPy lacks.
            array = as_numpy(value.cpu().float())
        if exact and array.dtype.kind != "O":
            return array.dtype.str, array.shape, array.tobytes()
        return frozen(array.tolist(), exact=exact)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return frozenset((key, frozen(item, exact=exact)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(frozen(item, exact=exact) for item in value)
    if isinstance(value, float):
        return "nan" if value != value else value if exact else float(np.float32(value))
    if hasattr(value, "__array_interface__"):  # Such as an image.
        return frozen(np.asarray(value), exact=exact)
    by_identity = all("__eq__" not in vars(base) for base in type(value).__mro__[:-1])
    if by_identity and hasattr(value, "__dict__") and not callable(value):
        return type(value).__name__, frozen(vars(value), exact=exact)
    return value


def same(first: Any, second: Any) -> bool:
    """Return whether two batches hold the same values. Those that can't be compared do not."""
    try:
        return bool(frozen(first) == frozen(second))
    except (TypeError, ValueError, RuntimeError):
        return False


def spelled(value: Any, unknown: str | None = None) -> str | None:
    """Return a value as text that is the same in every process, or else ``unknown``. 7.0 is 7."""
    if isinstance(value, str):
        return value
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, dict):
        value = sorted(((str(key), item) for key, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        items = [spelled(item, unknown) for item in value]
        return None if None in items else "[" + "\x1f".join(map(str, items)) + "]"
    if is_array(value):
        form = frozen(value)
        return spelled(form[-1] if isinstance(form, tuple) and form else form, unknown)
    if hasattr(value, "tobytes") or isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value if isinstance(value, bytes) else value.tobytes())
    text = str(value)
    return unknown if isinstance(value, set | frozenset) or " at 0x" in text else text
