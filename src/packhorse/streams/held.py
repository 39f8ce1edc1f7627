"""The columns that a stream's rows are held in while they are cut, joined and shuffled.

Each copy of a list touches all its values under the GIL, and a row is copied half a dozen times on
its way to a batch. So short texts stay in Arrow, and become Python's only when they are read.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.sources.column_data import ArrowColumn
from packhorse.sources.columns import Column, NonNumericValues, bulk_of, join_columns, take_rows
from packhorse.store.values import take_arrow
from packhorse.util.arrays import TOKENS, Ints

Held: TypeAlias = Column | pa.Array
"""A column of a stream's rows: an Arrow array if it has short texts, and else a source's column."""
_SHORT_BYTES = 1024
"""The mean size up to which texts stay in Arrow. Longer ones cost more to copy than a list does."""


def hold(field: pa.Field, array: pa.Array) -> Held:
    """Keep a file's column in Arrow if it has short texts, and else convert it as a source does.

    The text is not validated here, since the file's format has done that.
    """
    is_text = array.type == pa.large_string() and field.name != TOKENS
    if is_text and array.nbytes <= _SHORT_BYTES * len(array):
        return array
    return ArrowColumn(field, array).take(np.arange(len(array)))


def as_column(held: Held) -> Column:
    """Turn texts that are held in Arrow into a list. Any other column is returned as it is."""
    return NonNumericValues(held.to_pylist()) if isinstance(held, pa.Array) else held


def take_held(held: Held, rows: Ints) -> Held:
    """Return some rows of a held column, in the same form."""
    return take_arrow(held, rows) if isinstance(held, pa.Array) else take_rows(held, rows)


def join_held(name: str, parts: Sequence[Held]) -> Held:
    """Join held columns end to end."""
    if all(isinstance(part, pa.Array) for part in parts):
        return pa.concat_arrays(parts)
    return join_columns(name, list(map(as_column, parts)))


def bulk_held(held: Held) -> int:
    """Count the characters of texts in Arrow, or what ``bulk_of`` counts in any other column."""
    if isinstance(held, pa.Array):
        return int(pc.sum(pc.utf8_length(held), min_count=0).as_py())
    return bulk_of(held)
