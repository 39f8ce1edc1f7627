"""Fillers: batches without data, which keep a rank in step when the rows do not go round.

Each is made from the batch of a real row, in such a way that nothing of that row is counted again.
"""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from packhorse.collate.batch import map_leaves
from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.sources.schema import LABEL_COLUMNS, LOSS_COLUMNS, MASKS, MODEL_INPUTS
from packhorse.util.arrays import IGNORE, TOKENS, is_array

_TOKEN_COLUMNS = {TOKENS, *MODEL_INPUTS, *MASKS, *LABEL_COLUMNS}


def empty_batch(values: Any) -> Any:
    """Return a batch of the same form with no rows."""
    return map_leaves(lambda column: column[:0], values, lists=False)


def empty_row(row: Any) -> Any:
    """Return a row of the same form in which every value is an empty array or list."""

    def nothing(value: Any) -> Any:
        if is_array(value) and value.ndim:
            return value[:0]
        return np.array([value])[:0] if is_array(value) or isinstance(value, int | float) else []

    return map_leaves(nothing, dict(row) if isinstance(row, MutableMapping) else row, lists=False)


def truncate_row(row: Any, column: str | None, limit: int) -> Any:
    """Cut a row to a limit in ``column``, else in its longest part, and in all that are as long."""
    parts = dict(
        row if isinstance(row, Mapping) else enumerate(row if type(row) is tuple else [row])
    )
    sized = (
        k for k, part in parts.items() if isinstance(part, list) or (is_array(part) and part.ndim)
    )
    lengths = {key: len(parts[key]) for key in sized}
    longest = lengths.get(column, max(lengths.values(), default=0))
    parts |= {key: parts[key][:limit] for key in lengths if lengths[key] == longest}
    if isinstance(row, Mapping):
        return parts
    return tuple(parts.values()) if type(row) is tuple else parts[0]


def _is_integer_array(values: Any) -> bool:
    return is_array(values) and "int" in str(values.dtype)


def turn_into_padding(values: Any, pad_id: int) -> bool:
    """Turn a batch of token rows into padding without labels, which a model can still be run on.

    Return False, and change nothing, if what may be its targets has no value that a loss leaves out.
    """
    labels = [name for name in LABEL_COLUMNS if name in values]
    others = [name for name in values if name not in _TOKEN_COLUMNS]
    if not all(_is_integer_array(values[name]) for name in labels):
        return False
    if not labels and not all(isinstance(values[name], list) for name in others):
        return False
    for name in values.keys() & {*LOSS_COLUMNS, *labels}:
        column = values[name]
        if isinstance(column, np.ndarray) and name in labels:
            column = column.astype(np.int64)
        values[name] = column * 0 + (pad_id if name == TOKENS else IGNORE * (name in labels))
        if column.dtype != values[name].dtype:  # Truths.
            values[name] = values[name] != 0
    for name in others:
        if isinstance(values[name], list):
            values[name] = []
    if "labels" in values:  # A mean over no labels would be NaN.
        values["num_items_in_batch"] = 1
    return True


def filler_from_collated(one: Any, two: Any, pad_id: int) -> Any:
    """Make a filler from the batches that a function gives for one row, and for that row twice.

    What grows from the one to the other is a batch axis, wherever it lies, and is cut to nothing.
    """
    if isinstance(one, MutableMapping) and {TOKENS, "labels"} <= one.keys() <= _TOKEN_COLUMNS:
        padding = copy.deepcopy(one)
        if all(map(is_array, one.values())) and turn_into_padding(padding, pad_id):
            return padding
    cut: list[bool] = []
    filler = _without_rows(one, two, cut)
    if not cut:
        raise _not_emptied(one)
    return filler


def _without_rows(one: Any, two: Any, cut: list[bool]) -> Any:
    """Cut whatever grows from ``one`` to ``two`` to nothing, and note each such part in ``cut``."""
    if type(one) is not type(two):
        raise _not_emptied(one)
    if is_array(one) and one.ndim and one.ndim == two.ndim:
        if one.shape == two.shape:
            if not (one == two).all():  # It holds the rows, in room of a fixed size.
                raise _not_emptied(one)
            return one
        cut.append(True)
        sides = zip(one.shape, two.shape, strict=True)
        return one[tuple(slice(None if a == b else 0) for a, b in sides)]
    if isinstance(one, int | float) or (is_array(one) and not one.ndim):
        return one * 0 if one and two == 2 * one else one  # A count of rows or of tokens.
    if isinstance(one, list | tuple):
        if len(one) != len(two):
            cut.append(True)
            return one[:0]
        parts = [_without_rows(a, b, cut) for a, b in zip(one, two, strict=True)]
        return getattr(one, "_make", type(one))(parts)
    if isinstance(one, MutableMapping) and one.keys() == two.keys():
        filler = copy.copy(one)
        for key in one:
            filler[key] = _without_rows(one[key], two[key], cut)
        return filler
    if one is two or (isinstance(one, str | bytes) and one == two):
        return one
    is_record = dataclasses.is_dataclass(one)
    names = [f.name for f in dataclasses.fields(one)] if is_record else getattr(one, "__dict__", ())
    if not names or is_array(one):
        raise _not_emptied(one)
    filler = copy.copy(one)
    for name in names:
        part = _without_rows(getattr(one, name), getattr(two, name, None), cut)
        object.__setattr__(filler, name, part)
    return filler


def _not_emptied(value: Any) -> PipelineError:
    return PipelineError(
        "There are too few rows to go round, so this rank needs a batch with no rows, and what "
        f"collate= returns can't be emptied: {show(value)}. Have it return arrays, tensors or lists "
        "with an entry for each row, or pass drop_last=True to .batch()."
    )
