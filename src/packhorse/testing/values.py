"""Batches and rows as plain values that can be compared and counted."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from packhorse.arrays import is_array
from packhorse.errors import ContractError


def expect(holds: object, otherwise: str) -> None:
    """Fail the check unless something holds."""
    if not holds:
        raise ContractError(otherwise)


def frozen(value: Any, *, exact: bool = True) -> Any:
    """A hashable form in which NaN equals NaN.

    Without ``exact``, arrays equal lists, and numbers are equal if they reach a model equal.
    """
    if is_array(value):
        array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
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
    return value


def summary(batch: Any) -> Any:
    """A batch's values, and those of its facts that do not depend on the rank."""
    rows = getattr(batch, "rows", ())
    return frozen(batch), frozen(rows), getattr(batch, "epoch", 0), getattr(batch, "filler", False)


def same_batch(first: Any, second: Any) -> bool:
    """Whether two batches have equal values, types, rows and epoch, be they arrays or tensors."""
    return bool(summary(first) == summary(second))
