"""The forms in which a source gives the columns of some rows, and the functions that work on any.

A few rows do not show what their whole column is like, so the kinds of list here carry that along.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, repeat
from operator import iadd, itemgetter
from typing import Any, TypeAlias

import numpy as np

from packhorse.util.arrays import TOKENS, Array, Ints, Ragged, as_ragged, is_run, offsets_of


@dataclass(frozen=True, slots=True)
class UntypedNumbers:
    """Numbers from a file or from Python, which reach the model as float32 or int64.

    A bare array or ``Ragged`` is the user's own, and keeps its type.
    """

    numbers: Array | Ragged

    def __len__(self) -> int:
        return len(self.numbers)


class NullableValues(list[Any]):
    """Values from a column of numbers that may have missing ones, though these rows may have none.

    ``dtype`` is the type of the whole column, where that is loose and these rows may not show it.
    """

    def __init__(self, values: Iterable[Any] = (), dtype: np.dtype[Any] | None = None) -> None:
        super().__init__(values)
        self.dtype = dtype


class NonNumericValues(list[Any]):
    """Values from a column that is known to hold no numbers, though these rows may all be missing."""


class RaggedValues(NullableValues):
    """Values from a ragged column, which has a mask even where these rows are of one length."""


Column: TypeAlias = Array | Ragged | UntypedNumbers | list[Any]
Columns: TypeAlias = dict[str, Column]
Fetched: TypeAlias = Columns | list[Any]
"""Rows as columns, or as a list of whatever the user's code has made."""


def values_of(name: str, column: Column) -> list[Any]:
    """Return one value for each row: token ids as int64 arrays, and all else as it was given."""
    if isinstance(column, list):
        return list(column)
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    if isinstance(numbers, Ragged):
        if name == TOKENS and numbers.values.dtype.kind in "iu":
            return Ragged(numbers.values.astype(np.int64), numbers.offsets).split()
        rows = numbers.split()
        return list(map(np.ndarray.tolist, rows)) if isinstance(column, UntypedNumbers) else rows
    return numbers.tolist() if isinstance(column, UntypedNumbers) else list(numbers)


def with_label_arrays(columns: Columns, fixed: bool = True) -> Columns:
    """Return the columns with lists of labels as int64 arrays, where the token ids are arrays.

    The arrays of one column are views of one new array. With ``fixed``, ids and labels of one length
    that come from a file are converted too.
    """
    if "labels" not in columns or TOKENS not in columns:
        return columns
    ids, labels = columns[TOKENS], columns["labels"]
    if isinstance(ids, list) and np.ndarray not in map(type, ids):
        return columns  # The user's code has made lists of both.
    if (arrays := _int64_rows(labels, fixed)) is None:
        return columns
    if isinstance(ids, UntypedNumbers) and isinstance(ids.numbers, np.ndarray):
        ids = _int64_rows(ids, fixed) or ids
    return columns | {TOKENS: ids, "labels": arrays}


def _int64_rows(column: Column, fixed: bool) -> list[Any] | None:
    """Return a column with an array for each list of whole numbers, or None if it has no such list."""
    if isinstance(column, UntypedNumbers):
        numbers = column.numbers
        if isinstance(numbers, np.ndarray):
            if not fixed or numbers.ndim != 2:
                return None
            numbers = as_ragged(numbers)
        whole = numbers.values.ndim == 1 and numbers.values.dtype.kind in "iu"
        return Ragged(numbers.values.astype(np.int64), numbers.offsets).split() if whole else None
    if not isinstance(column, list) or not (lists := [v for v in column if type(v) is list]):
        return None
    if not set(map(type, chain.from_iterable(lists))) <= {int}:
        return None
    offsets = offsets_of(np.fromiter(map(len, lists), np.int64, len(lists)))
    try:
        values = np.fromiter(chain.from_iterable(lists), np.int64, offsets[-1])
    except OverflowError:
        return None
    arrays = iter(Ragged(values, offsets).split())
    return [next(arrays) if type(each) is list else each for each in column]


def restore_label_lists(made: Columns, given: Columns, shown: Columns) -> None:
    """Turn the arrays of ``with_label_arrays`` that a map has handed on back into lists.

    So a column is stored in the same form whether or not it has passed through a map.
    """
    for name in (name for name in shown if shown[name] is not given[name]):
        whole = next((row.base for row in shown[name] if type(row) is np.ndarray), None)  # type: ignore[union-attr]
        for column in made.values() if whole is not None else ():
            if isinstance(column, list) and np.ndarray in map(type, column):
                column[:] = [
                    row.tolist() if type(row) is np.ndarray and row.base is whole else row
                    for row in column
                ]


def user_view(name: str, column: Column) -> Array | list[Any]:
    """Return a column as the user sees it: numbers of one shape as an array, and all else as a list."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    return numbers if isinstance(numbers, np.ndarray) else values_of(name, column)


def plain_values(column: Column) -> list[Any]:
    """Return one plain Python value for each row, such as a dict takes for a key."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    if isinstance(numbers, np.ndarray):
        return list(numbers.tolist())
    values = numbers.split() if isinstance(numbers, Ragged) else numbers
    if any(hasattr(kind, "tolist") for kind in set(map(type, values))):
        return [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return values


def missing_in(column: Column) -> Array:
    """Return which rows are None or NaN, or have such a value among their numbers."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    if isinstance(numbers, Ragged):
        gaps = offsets_of(missing_in(numbers.values))
        return np.asarray(np.diff(gaps[numbers.offsets]) > 0)
    if isinstance(numbers, np.ndarray):
        return np.asarray((numbers != numbers).any(axis=tuple(range(1, numbers.ndim))))
    if set(map(type, numbers)) <= {int, float, bool, str, type(None)}:
        cells = np.array(numbers, object)
        return np.asarray(np.equal(cells, None) | (cells != cells))  # type: ignore[call-overload]
    return np.fromiter(map(has_missing, plain_values(numbers)), bool, len(numbers))


def blank_in(column: Column) -> Array:
    """Return which rows are missing or are empty text, as an empty cell of a file is."""
    gaps = missing_in(column)
    if isinstance(column, list) and str in set(map(type, column)):
        gaps |= np.fromiter((type(cell) is str and not cell for cell in column), bool, len(column))
    return gaps


def has_missing(value: Any) -> bool:
    """Return whether a value is missing, or is a list in which one is."""
    if isinstance(value, list | tuple):
        return any(map(has_missing, value))
    return value is None or (isinstance(value, float) and value != value)


def take_rows(column: Column, rows: Ints) -> Column:
    """Return some rows of a column, as a column of the same kind."""
    if isinstance(column, UntypedNumbers):
        return UntypedNumbers(take_rows(column.numbers, rows))  # type: ignore[arg-type]
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0)
    if isinstance(column, Ragged):
        return column.take(rows)
    if is_run(rows):
        values: Sequence[Any] = column[rows[0] : rows[-1] + 1]
    else:
        values = itemgetter(*rows.tolist())(column) if len(rows) > 1 else [column[i] for i in rows]
    return (
        type(column)(values, column.dtype)
        if isinstance(column, NullableValues)
        else type(column)(values)
    )


def join_columns(name: str, columns: Sequence[Column]) -> Column:
    """Join columns end to end, with every value as it was."""
    if len(columns) < 2:
        return columns[0] if columns else []
    if set(map(type, columns)) == {NonNumericValues}:  # Each copy of a list touches every value.
        return reduce(iadd, columns, NonNumericValues())
    numbers: list[Any] = [
        each.numbers if isinstance(each, UntypedNumbers) else each for each in columns
    ]
    loose = {isinstance(each, UntypedNumbers) for each in columns}
    if (whole := _joined_numbers(numbers, name == TOKENS)) is not None:
        if loose == {True}:
            return UntypedNumbers(whole)
        if loose == {False} or name == TOKENS:
            return whole
    values = list(
        chain.from_iterable(c if isinstance(c, list) else values_of(name, c) for c in columns)
    )
    known = [each for each in columns if type(each) is not list or any(v is not None for v in each)]
    if known and all(isinstance(each, NonNumericValues) for each in known):
        return NonNumericValues(values)
    if not known or not all(
        isinstance(each, UntypedNumbers | NullableValues | Ragged) for each in known
    ):
        return values
    arrays = [
        getattr(each, "values", each)
        for each, c in zip(numbers, columns, strict=True)
        if isinstance(c, UntypedNumbers | NullableValues)
    ]
    dtypes = [each.dtype for each in arrays if each.dtype is not None]
    kind = (
        RaggedValues
        if any(isinstance(each, Ragged | RaggedValues) for each in numbers)
        else NullableValues
    )
    return kind(values, np.result_type(*dtypes) if dtypes else None)


def _joined_numbers(parts: list[Any], tokens: bool) -> Array | Ragged | None:
    """Join arrays that have one kind of number and rows that fit together, or else return None."""
    if not all(isinstance(part, np.ndarray | Ragged) for part in parts):
        return None
    flat = [part.values if isinstance(part, Ragged) else part for part in parts]
    kinds = {array.dtype.kind.replace("u", "i") if tokens else array.dtype.kind for array in flat}
    if len(kinds) > 1:
        return None
    if {type(part) for part in parts} == {np.ndarray} and len({p.shape[1:] for p in parts}) == 1:
        return np.concatenate(parts)
    if any(isinstance(part, np.ndarray) and part.ndim < 2 for part in parts):
        return None
    ragged = [as_ragged(part) for part in parts]
    if len({each.values.shape[1:] for each in ragged}) > 1:
        return None
    values = np.concatenate([each.values[each.offsets[0] : each.offsets[-1]] for each in ragged])
    return Ragged(values, offsets_of(np.concatenate([each.lengths() for each in ragged])))


def bulk_of(column: Column) -> int:
    """Count the numbers, characters or bytes that a column holds. Any other value counts as one."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    if not isinstance(numbers, list):
        return int(numbers.values.size if isinstance(numbers, Ragged) else numbers.size)
    sized = set(map(type, numbers)) <= {str, bytes, type(None)}
    return sum(map(len, filter(None, numbers))) if sized else len(numbers)


def count_images(column: Column) -> Ints:
    """Count the images of each row in a column of lists of them. A missing list has none."""
    return np.array([0 if row is None else len(row) for row in values_of("", column)], np.int64)


def count_of(fetched: Fetched) -> int:
    """Count the rows that were fetched."""
    return len(fetched if isinstance(fetched, list) else next(iter(fetched.values()), ()))


def rows_of(fetched: Fetched) -> list[Any]:
    """Return fetched rows as a list, with one dict for each row if they came as columns."""
    if isinstance(fetched, list):
        return fetched
    values = [values_of(name, column) for name, column in with_label_arrays(fetched).items()]
    return list(map(dict, map(zip, repeat(fetched), zip(*values, strict=True))))
