"""The steps that make a table fit for a model: filling gaps, scaling and stacking."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import listing, show
from packhorse.sources.base import Source
from packhorse.sources.columns import (
    Column,
    Columns,
    NonNumericValues,
    NullableValues,
    RaggedValues,
    UntypedNumbers,
    blank_in,
    missing_in,
)
from packhorse.sources.schema import Field
from packhorse.sources.steps import Place, Step, StepRows
from packhorse.util.arrays import Array, Ragged, is_array

_EXACT = 2**24
"""Above this, float32 has one value for several whole numbers."""


def missing_value(place: str, name: str) -> DataError:
    """Make the error for a missing value where a number is needed."""
    return DataError(
        f"{place}, column {show(name)}: expected numbers, found a missing value. Fill it in with "
        ".fill_missing(), leave such rows out with .drop_missing(), or leave the column out with "
        ".remove_columns()."
    )


def numbers_in(name: str, column: Column, place: Place) -> Array:
    """Convert a column to an array with one entry a row. Missing values become NaN."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    if isinstance(numbers, np.ndarray):
        return numbers
    values = numbers.split() if isinstance(numbers, Ragged) else numbers
    if not any(issubclass(kind, str | bytes) for kind in set(map(type, values))):
        try:
            return np.array(
                [*map(np.asarray, values)] if is_array(values[0]) else values, np.float64
            )
        except (TypeError, ValueError, OverflowError):
            pass
    shape = np.shape(np.array(values[0], object))
    row = next((i for i, value in enumerate(values) if not _fits(value, shape)), 0)
    if values[row] is None or values[0] is None:
        raise missing_value(place(row if values[row] is None else 0), name)
    raise DataError(
        f"{place(row)}, column {show(name)}: expected numbers, as many in every row, found "
        f"{show(values[row])}. If it is text that stands for numbers, read it with types=; if it "
        "names classes, apply ph.Classes."
    )


def _fits(value: Any, shape: tuple[int, ...]) -> bool:
    try:
        return not isinstance(value, str | bytes) and np.array(value, np.float64).shape == shape
    except (TypeError, ValueError, OverflowError):
        return False


def _is_own(column: Column) -> bool:
    """Return whether a column is the user's own array, in which NaN is a value like any other."""
    return isinstance(column, np.ndarray) or (isinstance(column, list) and is_array(column[0]))


@dataclass(frozen=True)
class Stack(Step):
    """The step that puts columns side by side, as one float32 vector a row."""

    inputs: tuple[str, ...]
    into: str

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.into,)

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        parts = [numbers_in(name, column, rows.place) for name, column in columns.items()]
        with np.errstate(over="ignore"):
            if all(part.ndim == 1 for part in parts):
                matrix = np.array(parts, np.float32).T.copy()
            else:
                flat = [part.reshape(len(part), -1) for part in parts]
                matrix = np.concatenate(flat, axis=1, dtype=np.float32, casting="unsafe")
            if not np.abs(matrix).max(initial=0) <= _EXACT - 1:
                for (name, column), part in zip(columns.items(), parts, strict=True):
                    _check_finite(name, part.reshape(len(part), -1), _is_own(column), rows.place)
                    _check_whole(name, column, part.reshape(len(part), -1), rows.place)
        return {self.into: matrix}

    def output(self, given: Field) -> Field:
        return Field(given.name, dtype=np.dtype(np.float32), ndim=1).named(given.name)

    def key(self, source: Source) -> object:
        return "Stack", repr({"inputs": self.inputs, "into": self.into})

    def describe(self) -> str:
        return f"stacked into {listing(self.outputs)}"


def _check_finite(name: str, part: Array, own: bool, place: Place) -> None:
    if not own and (gaps := np.isnan(part).any(axis=1)).any():
        raise missing_value(place(int(gaps.argmax())), name)
    if (large := (np.isinf(part.astype(np.float32)) & np.isfinite(part)).any(axis=1)).any():
        raise DataError(
            f"{place(int(large.argmax()))}, column {show(name)}: the number is too large for "
            "float32. Standardize the column before it is stacked."
        )


def _check_whole(name: str, column: Column, part: Array, place: Place) -> None:
    listed = isinstance(column, list) and np.asarray(column[0]).dtype.kind in "iu"
    if part.dtype.kind in "iu" or (listed and not (part % 1).any()):
        lost = (part.astype(np.float32).astype(np.float64) != part) | (np.abs(part) > 2**53)
        if lost.any():
            raise DataError(
                f"{place(int(lost.any(axis=1).argmax()))}, column {show(name)}: float32 can't tell "
                f"{int(part[lost][0]):,} from the whole numbers beside it. If it is an id, leave it "
                "out. If it is an amount or a time, standardize the column before it is stacked, or "
                "make floats of it in a .map()."
            )


@dataclass(frozen=True)
class Fill(Step):
    """The step that fills in missing values. A number fills only numbers, and text only the rest.

    If the columns were ``named`` by the user, a value of the wrong kind is an error.
    """

    inputs: tuple[str, ...]
    values: tuple[float | str, ...]
    named: bool

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        filled = {}
        for (name, column), value in zip(columns.items(), self.values, strict=True):
            filled[name] = _filled(column, value)
            if self.named and filled[name] is column and missing_in(column).any():
                raise DataError(
                    f"{rows.place(int(missing_in(column).argmax()))}, column {show(name)}: "
                    f"{show(value)} is not of the column's kind. Fill numbers with a number, and text "
                    "with text."
                )
        return filled

    def output(self, given: Field) -> Field:
        whole = given.dtype is not None and given.dtype.kind in "biu"
        return replace(given, dtype=None) if whole else given  # The value may make floats of them.

    def key(self, source: Source) -> object:
        return "Fill", repr({"inputs": self.inputs, "values": self.values, "named": self.named})

    def describe(self) -> str:
        return "filled in where missing"


def _filled(column: Column, value: float | str) -> Column:
    if isinstance(value, str):
        if not isinstance(column, list) or isinstance(column, NullableValues):
            return column
        return [value if gap else cell for cell, gap in zip(column, blank_in(column), strict=True)]
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    if isinstance(numbers, list):
        loose = isinstance(column, NullableValues) or set(map(type, numbers)) <= _NUMBERS
        if isinstance(column, NonNumericValues) or not loose:
            return column
        if isinstance(column, RaggedValues) and not missing_in(column).any():
            return column
        return _filled_list(numbers, value)
    values = numbers.values if isinstance(numbers, Ragged) else numbers
    if values.dtype.kind != "f":
        return column
    values = np.where(np.isnan(values), values.dtype.type(value), values)
    # NaN that is asked for must not be taken for a gap, and is not in an array of the user's.
    loose = isinstance(column, UntypedNumbers) and value == value
    values = (
        values if loose or not isinstance(column, UntypedNumbers) else values.astype(np.float32)
    )
    numbers = Ragged(values, numbers.offsets) if isinstance(numbers, Ragged) else values
    return UntypedNumbers(numbers) if loose else numbers


_NUMBERS = {int, float, bool, type(None)}


def _filled_list(column: list[Any], value: float) -> Column:
    dtype = getattr(column, "dtype", None)
    if dtype is not None and not (dtype.kind == "f" or (value % 1 == 0 and abs(value) < 2**63)):
        dtype = np.dtype(np.float64)
    if not set(map(type, column)) <= _NUMBERS:
        kind = RaggedValues if isinstance(column, RaggedValues) else NullableValues
        return kind([_filled_within(cell, value) for cell in column], dtype)
    cells = np.array(column, object)
    cells[missing_in(column)] = value
    if value != value:
        return cells.astype(np.float32)
    if dtype is None:
        return list(cells)
    truths = dtype.kind == "b" and value in (0, 1)
    return UntypedNumbers(
        cells.astype(bool if truths else np.float64 if dtype.kind == "f" else np.int64)
    )


def _filled_within(cell: Any, value: float) -> Any:
    if isinstance(cell, list):
        return [_filled_within(item, value) for item in cell]
    return value if cell is None or (isinstance(cell, float) and cell != cell) else cell


@dataclass(frozen=True)
class Scale(Step):
    """The step that subtracts each column's mean and divides by its deviation. Gaps stay gaps."""

    inputs: tuple[str, ...]
    means: tuple[Array, ...]
    deviations: tuple[Array, ...]

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        scaled: Columns = {}
        for (name, column), mean, deviation in zip(
            columns.items(), self.means, self.deviations, strict=True
        ):
            numbers = numbers_in(name, column, rows.place)
            if numbers.shape[1:] != mean.shape:
                raise DataError(
                    f"{rows.place(0)}, column {show(name)}: its shape is {numbers.shape[1:]}, and it "
                    f"was {mean.shape} where the Standardizer was fitted. Prepare both in the same way."
                )
            result = ((numbers - mean) / deviation).astype(np.float32)
            scaled[name] = result if _is_own(column) else UntypedNumbers(result)
        return scaled

    def key(self, source: Source) -> object:
        return "Scale", self.inputs, [each.tolist() for each in (*self.means, *self.deviations)]

    def output(self, given: Field) -> Field:
        return replace(given, dtype=np.dtype(np.float32))

    def describe(self) -> str:
        return "standardized"
