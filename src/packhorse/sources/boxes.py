"""Columns of boxes, and the columns that have a value for each box, as arrays for a whole batch."""

from itertools import compress, pairwise
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.base import Source
from packhorse.sources.columns import Column, Columns, UntypedNumbers
from packhorse.sources.steps import Place
from packhorse.util.arrays import Array, Ragged, as_numpy, as_ragged, is_array, offsets_of

ORIGINAL_SIZE = "original_size"
"""The column with the height and the width of the upright image in its file."""

BoxColumns = dict[str, tuple[str, ...]]
"""Columns of boxes, each with the columns that have a value for each of its boxes."""


def box_columns(source: Source) -> BoxColumns:
    """Return the declared columns of boxes that the rows still have, after any maps."""
    return {
        name: tuple(each for each in values if each in source.schema)
        for name, values in source.info.about.boxes.items()
        if name in source.schema
    }


def boxes_of(name: str, column: Column, place: Place) -> Ragged:
    """Return a column of boxes as runs of float32, with four numbers for each box."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    if isinstance(numbers, np.ndarray) and numbers.ndim == 3:
        numbers = as_ragged(numbers)
    if isinstance(numbers, Ragged) and numbers.values.shape[1:] == (4,):
        first, last = numbers.offsets[[0, -1]]
        return Ragged(numbers.values[first:last].astype(np.float32), numbers.offsets - first)
    rows = []
    for at, value in enumerate(numbers.split() if isinstance(numbers, Ragged) else numbers):
        try:
            boxes = as_numpy(value).astype(np.float32)
        except (TypeError, ValueError):
            boxes = np.empty((), np.float32)
        if boxes.shape[1:] != (4,) and boxes.shape != (0,):
            raise DataError(
                f"{place(at)}, column {show(name)}: expected a list of boxes with four numbers each, "
                f"found {show(value)}. Give one box as [[10, 20, 30, 40]], and none as []."
            )
        rows.append(boxes.reshape(-1, 4))
    return Ragged(np.concatenate(rows), offsets_of(np.array(list(map(len, rows)))))


def per_box(name: str, column: Column, boxes: Ragged, place: Place) -> Ragged | list[Any]:
    """Return a column as runs or as a list of sequences, and check that it has a value for each box."""
    values = column.numbers if isinstance(column, UntypedNumbers) else column
    if isinstance(values, np.ndarray):
        values = as_ragged(values) if values.ndim > 1 else values.tolist()
    lengths = values.lengths() if isinstance(values, Ragged) else np.array([*map(_length, values)])
    for at in np.flatnonzero(lengths != boxes.lengths())[:1].tolist():
        raise DataError(
            f"{place(at)}, column {show(name)}: expected a list with a value for each of the "
            f"{boxes.lengths()[at]:,} boxes, found "
            f"{'no list' if lengths[at] < 0 else f'{lengths[at]:,}'}. Whatever adds or removes a box "
            "must do the same to its values."
        )
    return values


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list | tuple) or (is_array(value) and value.ndim) else -1


def has_area(corners: Array) -> Array:
    """Return which boxes have a width and a height above 0."""
    return np.asarray((corners[:, 2:] > corners[:, :2]).all(axis=1))


def with_area(name: str, boxes: Ragged, values: Columns, place: Place) -> Columns:
    """Return boxes and the columns of their values, without the boxes that have no area."""
    kept = has_area(boxes.values)
    offsets = offsets_of(kept)[boxes.offsets]
    made: Columns = {name: Ragged(boxes.values[kept], offsets)}
    for each, column in values.items():
        runs = per_box(each, column, boxes, place)
        if isinstance(runs, Ragged):
            left = Ragged(runs.values[runs.offsets[0] : runs.offsets[-1]][kept], offsets)
            made[each] = UntypedNumbers(left) if isinstance(column, UntypedNumbers) else left
        else:
            flags = (kept[start:stop] for start, stop in pairwise(boxes.offsets))
            made[each] = list(map(chosen_values, runs, flags))
    return made


def chosen_values(values: Any, kept: Array) -> Any:
    """Return those of one row's values whose boxes are kept."""
    return as_numpy(values)[kept] if is_array(values) else list(compress(values, kept))
