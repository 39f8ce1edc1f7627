"""Passes over a few columns, for splitting, sampling and fitting. They take bounded memory."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xxhash

from packhorse.errors import DataError, PipelineError
from packhorse.messages import count, show
from packhorse.passes.job import read_all
from packhorse.plan.keys import Words
from packhorse.sources.base import Source
from packhorse.sources.columns import (
    Column,
    Columns,
    UntypedNumbers,
    blank_in,
    missing_in,
    plain_values,
)
from packhorse.sources.pandas_index import check_index
from packhorse.sources.sequences import sequences_of
from packhorse.sources.table_steps import missing_value, numbers_in
from packhorse.sources.visit import Visit
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints, Ragged, as_numpy, is_array, size_of
from packhorse.util.compare import spelled

_NUMBER = re.compile(r"[-+]?(\d{1,99}[.,]?\d*|[.,]\d+)([eE][-+]?\d\d?)?", re.ASCII)
_BOOLEANS = {"true": True, "false": False}
_MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N")
_FILL_IN = "Fill it in with .fill_missing(), or leave such rows out with .drop_missing()."
_ONE_CLASS = "Give each row one value, such as the rarest of its tags."
_FIRST_ROWS, _MOST_ROWS, _BYTES = 16, 16384, 16 << 20


def read_columns(
    source: Source, columns: Sequence[str], title: str, *, raw: bool = False, epoch: int = 0
) -> Iterator[tuple[Ints, Columns]]:
    """Yield every run of rows with some of its columns, under a progress line called ``title``.

    With ``raw``, paths and class names come as they are written, unless the user's code runs.
    Random steps draw as in ``epoch``.
    """
    for name in columns:
        checks.has_column(name, source.schema.names)
    read = partial(_read, source, list(columns), raw and not source.info.user_code, epoch)
    size = min(_FIRST_ROWS, source.info.max_read_rows)
    yield from read_all(source, read, title, size=size, next_size=_next_size)


def _read(
    source: Source, columns: list[str], raw: bool, epoch: int, rows: Ints, visit: Visit
) -> Columns:
    return source.read(rows, columns, replace(visit, undecoded=raw, epoch=epoch))


def _next_size(rows: Ints, found: Columns) -> int:
    """Let the first few rows show how many can be read at once.

    The last digits of a Standardizer depend on where the runs end, so this must not change.
    """
    if rows[0]:
        return len(rows)
    return min(max(len(rows), _BYTES * len(rows) // max(1, size_of(found))), _MOST_ROWS)


def _values_of_argument(
    source: Source, name: str, given: Any, title: str
) -> Iterator[tuple[Ints, Column, str]]:
    """Yield the values of the argument ``name``, which names a column or has one value a row.

    Each run comes with its rows, and with what an error message calls the values.
    """
    if isinstance(given, str):
        for rows, found in read_columns(source, [given], title):
            yield rows, found[given], f"column {show(given)}"
        return
    if not hasattr(given, "__len__") or len(given) != len(source):
        raise PipelineError(
            f"{name} must name a column, or have one value for each of the "
            f"{count(len(source), 'row')}, found {show(given)}."
        )
    check_index(f"{name}=", given, source)
    values = as_numpy(given) if is_array(given) else list(given)
    if isinstance(values, np.ndarray) and values.dtype.kind not in "biuf":
        values = values.tolist()
    for start in range(0, len(values), 1 << 20):
        some = values[start : start + (1 << 20)]
        yield np.arange(start, start + len(some)), some, f"{name}="


def classes_of(
    source: Source, name: str, given: Any, several: str = _ONE_CLASS
) -> tuple[Ints, list[Any]]:
    """Return each row's class number, and the sorted distinct values that those numbers index.

    ``given`` is a column's name or one value a row, and ``name`` is the argument that it came in.
    ``several`` is the way out for a row that has a list.
    """
    if isinstance(given, str):
        source.info.about.check_as_written(given, shown=name == "column")
    seen: dict[Any, int] = {}
    pieces = [np.empty(0, np.int64)]
    for rows, column, where in _values_of_argument(source, name, given, "Counting"):
        values = plain_values(column)
        plain = set(map(type, values)) <= {str, int, bool} and "" not in values
        if not plain and (row := _first_non_class(values)) is not None:
            found, remedy = "a missing value", _FILL_IN
            if not blank_in([values[row]])[0]:
                found, remedy = show(values[row]), several
            raise DataError(
                f"{place_in(source, rows, row)}, {where}: expected one name or number, "
                f"found {found}. {remedy}"
            )
        new = [value for value in dict.fromkeys(values) if value not in seen]
        seen.update(zip(new, range(len(seen), len(seen) + len(new)), strict=True))
        pieces.append(np.fromiter(map(seen.__getitem__, values), np.int64, len(values)))
    try:
        names = sorted(seen)
    except TypeError:
        names = sorted(seen, key=lambda value: (type(value).__name__, value))
    places = np.empty(len(names), np.int64)
    places[np.fromiter(map(seen.__getitem__, names), np.int64, len(names))] = np.arange(len(names))
    return places[np.concatenate(pieces)], names


def _first_non_class(values: list[Any]) -> int | None:
    """Return the position of the first value that is missing or is a collection, if there is one."""
    if any(kind.__hash__ is None for kind in set(map(type, values))):
        return next(i for i, value in enumerate(values) if type(value).__hash__ is None)
    gaps = blank_in(values)
    return int(gaps.argmax()) if gaps.any() else None


def weights_of(source: Source, given: Any) -> Array:
    """Return each row's weight for sampling, given a column's name or one number a row."""
    all_weights = np.empty(len(source))
    for rows, column, where in _values_of_argument(source, "weights", given, "Weighing"):
        name = given if isinstance(given, str) else "weights"
        weights = numbers_in(name, column, partial(place_in, source, rows)).astype(np.float64)
        bad = ~((weights >= 0) & (weights < np.inf)).reshape(len(rows), -1).all(axis=1)
        if weights.ndim > 1 or bad.any():
            row = int(bad.argmax())
            if isinstance(given, str) and missing_in(weights)[row]:
                raise missing_value(place_in(source, rows, row), name)
            raise DataError(
                f"{place_in(source, rows, row)}, {where}: a weight must be one finite number, not "
                f"negative, found {show(weights[row].tolist())}."
            )
        all_weights[rows] = weights
    return all_weights


def place_in(source: Source, rows: Ints, number: int) -> str:
    """Describe where ``rows[number]`` came from, for an error message."""
    return source.provenance.place(int(rows[number]))


def keys_of(values: Sequence[Any]) -> Words:
    """Return a hash of each value that is the same in every release, and 0 for a missing one.

    More rows may turn a column of a file into text, so 7.5 and "7.50" are one key.
    """
    return np.fromiter(map(_key, values), np.uint64, len(values))


def column_keys(source: Source, columns: Sequence[str], epoch: int = 0) -> Words:
    """Return the hashes of ``keys_of`` for some columns, with a row for each of the source's."""
    keys = np.empty((len(source), len(columns)), np.uint64)
    for rows, found in read_columns(source, columns, "Hashing", raw=True, epoch=epoch):
        for at, name in enumerate(columns):
            keys[rows, at] = keys_of(plain_values(found[name]))
    return keys


def _key(value: Any) -> int:
    if isinstance(value, str):
        text = value.strip()
        value = _BOOLEANS.get(text.lower(), text) if text and text not in _MISSING else None
        if _NUMBER.fullmatch(text):
            value = int(text) if text.isdecimal() else float(text.replace(",", "."))
    if value is None:
        return 0
    if (spelling := spelled(value)) is None:
        raise PipelineError(
            f"A stable split can't know a row by {show(value)}. Name a column of ids with group=."
        )
    return xxhash.xxh3_64_intdigest(spelling.encode(errors="surrogatepass"))


def row_keys(source: Source) -> Words:
    """Return a hash of each row for a stable split, whatever the order of its columns.

    Missing values add nothing to it.
    """
    names = source.schema.names
    if not names or source.info.user_code:
        raise PipelineError(
            "A stable split of rows that your own code makes needs their ids. Pass them as group=, "
            "or split before the .map()."
        )
    pieces = [np.empty(0, np.uint64)]
    for rows, columns in read_columns(source, names, "Hashing", raw=True):
        keys = np.zeros(len(rows), np.uint64)
        for name, column in columns.items():
            keys += keys_of(plain_values(column)) * (keys_of([name]) | np.uint64(1))
        pieces.append(keys)
    return np.concatenate(pieces)


def complete_rows(source: Source, columns: Sequence[str]) -> Ints:
    """Return the rows that have no missing value in the given columns."""
    pieces = [np.empty(0, np.int64)]
    for rows, found in read_columns(source, columns, "Checking", raw=True):
        pieces.append(rows[~np.any([blank_in(column) for column in found.values()], axis=0)])
    return np.concatenate(pieces)


def lengths_of(
    source: Source, name: str, is_time_last: Callable[[Source, str], bool] | None = None
) -> Ints:
    """Return the length of each row of a column. One of whole numbers is taken to hold lengths.

    ``is_time_last`` says whether a column of arrays has its length on their last axis.
    """
    try:
        return sequences_of(source, name).lengths(np.arange(len(source)))
    except DataError:
        if name in source.info.about.rates:
            raise
    pieces = [np.empty(0, np.int64)]
    for rows, found in read_columns(source, [name], "Measuring"):
        column = found[name]
        values = column.numbers if isinstance(column, UntypedNumbers) else column
        if isinstance(values, Ragged):
            pieces.append(values.lengths())
            continue
        if is_time_last and getattr(values[0], "ndim", 0) > 1 and is_time_last(source, name):
            pieces.append(np.array([np.shape(value)[-1] for value in values], np.int64))
            continue
        try:
            pieces.append(np.fromiter(map(len, values), np.int64, len(rows)))
        except TypeError:
            pieces.append(
                checks.integers(f"Column {show(name)}, as lengths,", plain_values(column))
            )
    return np.concatenate(pieces)
