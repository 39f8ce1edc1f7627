"""Checks of arguments, worded the same way everywhere."""

import operator
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.messages import listing, show
from packhorse.util.arrays import Ints


def whole(name: str, value: Any, least: int = 1, most: int = 2**62) -> int:
    """Return ``value`` as an int, if it is a whole number within the bounds."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise PipelineError(
            f"{name} must be a whole number of at least {least:,}, found {show(value)}."
        )
    if number > most:
        raise PipelineError(f"{name} must be at most {most:,}, found {show(value)}.")
    return number


def amount(name: str, value: Any, least: int = 1) -> int:
    """Return a number of rows or tokens as an int. It may be written as a float, such as 1e12."""
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return whole(name, int(value) if is_whole else value, least)


def sides(name: str, value: Any, axes: int, most: int) -> tuple[int, ...]:
    """Return a size that is one number for all axes, or one for each."""
    found = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if found is not None and len(found) != axes:
        raise PipelineError(f"{name} must be one number or {axes}, found {show(value)}.")
    return tuple(whole(name, side, most=most) for side in found or [value] * axes)


def one_of(name: str, value: object, choices: Iterable[object], remedy: str = "") -> None:
    """Refuse a value that is not among the choices."""
    choices = tuple(choices)
    if value not in choices:
        raise PipelineError(
            f"{name} must be one of {listing(choices)}, found {show(value)}. {remedy}".strip()
        )


def integers(name: str, values: Any) -> Ints:
    """Return a flat sequence of whole numbers as an int64 array, without a copy if it is one."""
    try:
        array = np.asarray(values if hasattr(values, "__getitem__") else list(values))
    except (TypeError, ValueError):
        array = None
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise PipelineError(f"{name} must be a list of whole numbers, found {show(values)}.")
    return np.ascontiguousarray(array, dtype=np.int64)


def has_column(name: object, names: Iterable[str], remedy: str = "") -> None:
    """Refuse a column that is not among ``names``."""
    names = list(names)
    if name not in names:
        raise DataError(
            f"There is no column {show(name)}. The columns are: {listing(names)}. {remedy}".strip()
        )


def folder(name: str, value: Any) -> Path:
    """Return the path of a folder that is to be written."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise PipelineError(f"{name} must be the path of a folder, found {show(value)}.")
    if re.match(r"\w{2,}://", os.fspath(value)):
        raise PipelineError(
            f"{name} must be a folder on a disk, found a URL. To write a store under one, save it to a "
            "disk, and then call ph.prepare(folder, url)."
        )
    return Path(value).expanduser()


def names(name: str, value: Any) -> list[str]:
    """Return one column name, or several, as a list."""
    found = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not found or not all(isinstance(item, str) for item in found):
        raise PipelineError(f"{name} must name one column or more, found {show(value)}.")
    return list(dict.fromkeys(found))
