"""Reading whole columns as Arrow arrays, to join, sort or split by. No media is decoded for it."""

import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.passes.column_passes import read_columns
from packhorse.sources.base import Source
from packhorse.sources.columns import Column, UntypedNumbers, plain_values
from packhorse.sources.provenance import places
from packhorse.sources.steps import Place

TEXT = pa.large_string()


def key_column(source: Source, name: str) -> pa.Array:
    """Return a column of single values, with a null for None, NaN and empty text.

    Images, sound and scans stand for their paths, and class ids for their names.
    """
    from packhorse.scans.join_keys import scan_paths

    if (paths := scan_paths(source, name)) is not None:
        return pa.array(paths, TEXT)
    classes, where = source.info.about.classes.get(name), f"column {show(name)}"
    pieces = [
        as_keys(found[name], where, places(source, rows))
        for rows, found in read_columns(source, [name], "Reading", raw=classes is None)
        if len(rows)
    ]
    try:
        tables = [pa.table({name: piece}) for piece in pieces or [pa.nulls(0)]]
        keys = pa.concat_tables(tables, promote_options="permissive")[name].combine_chunks()
    except pa.ArrowException:
        raise _mixed(source.info.label, where) from None
    if classes is None or not types.is_integer(keys.type):
        return keys
    alike = len(set(map(type, classes))) == 1
    names = as_keys(classes if alike else list(map(str, classes)), where, str)
    return names.take(pc.if_else(pc.less(keys, 0), None, keys))  # Such a row has no class.


def as_keys(column: Column, where: str, place: Place) -> pa.Array:
    """Convert some numbers, texts or times to an array. ``where`` is their name in an error."""
    values: Any = column.numbers if isinstance(column, UntypedNumbers) else column
    if not isinstance(values, np.ndarray) or values.ndim != 1:
        values = plain_values(column)
        if any(issubclass(kind, os.PathLike) for kind in set(map(type, values))):
            values = [os.fspath(v) if isinstance(v, os.PathLike) else v for v in values]
    try:
        keys = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        keys = None
    if keys is None or types.is_nested(keys.type) or types.is_binary(keys.type):
        odd = (hasattr(v, "__len__") and not isinstance(v, str) for v in values)
        at = next((at for at, is_odd in enumerate(odd) if is_odd), 0)
        if keys is None and isinstance(values[at], str | int | float | None):
            raise _mixed(f"{place(0)} and after", where)
        raise DataError(
            f"{place(at)}, {where}: expected one number, text or time, found {show(values[at])}. "
            "Name another column. Media are known by their paths until they are cached or mapped."
        )
    if not types.is_string(keys.type):
        return keys
    return pc.if_else(pc.equal(keys, ""), None, keys).cast(TEXT)


def _mixed(place: str, where: str) -> DataError:
    return DataError(
        f"{place}, {where}: its values must be of one kind to be compared, such as all numbers or "
        "all text. Convert them, as in .map(str, column=name)."
    )


def first_true(flags: pa.Array) -> int | None:
    """Return the position of the first true value, if there is one."""
    return None if (at := pc.index(flags, True).as_py()) < 0 else int(at)
