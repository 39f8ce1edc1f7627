"""Any source's rows as the Arrow tables that a store is built from."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.base import Source
from packhorse.sources.columns import Column, Columns, UntypedNumbers
from packhorse.sources.runs import read_in_runs
from packhorse.sources.schema import BYTES, OBJECT, TEXT, Field, Role
from packhorse.sources.visit import Visit
from packhorse.store import parts
from packhorse.store.layout import is_number, numpy_type
from packhorse.store.parts import Part, Position
from packhorse.store.types import field_of, is_list
from packhorse.store.values import IMAGE, JSON, to_arrow
from packhorse.util.arrays import Ints, is_array

_USUAL_BYTES = 32 << 10


class ArrowRows(NamedTuple):
    """The capability of giving a source's rows in the form in which they are stored."""

    sizes: Callable[[Ints], Ints]
    """Gives about how many bytes each of some rows takes."""
    table: Callable[[Ints, Visit], pa.Table]
    """Gives some rows, with their origins if they have any."""
    parts: Callable[[Position], Iterator[Part]]
    """Gives all rows from a position on, in parts of bounded size."""
    total: Callable[[], float] | None = None
    """Estimates the bytes of all rows from a sample, if they have images that are yet to be made."""

    @classmethod
    def of(
        cls,
        source: Source,
        sizes: Callable[[Ints], Ints] | None = None,
        table: Callable[[Ints, Visit], pa.Table] | None = None,
    ) -> "ArrowRows":
        """Fill in what a source has no better way for. By default its rows are read and converted."""
        return cls(
            sizes or (lambda rows: np.full(len(rows), _USUAL_BYTES)),
            table or partial(read_table, source),
            partial(parts_of, source),
        )


def read_table(source: Source, rows: Ints, visit: Visit) -> pa.Table:
    """Read some rows, and convert them to a table with their origins."""
    return table_of(source.read(rows, None, visit), source.provenance.origins(rows))


def arrow_field(field: pa.Field) -> Field:
    """Describe a column of Arrow as a schema does."""
    kind, ndim = field.type, 0
    while is_list(kind):
        kind, ndim = kind.value_type, ndim + 1
    if kind == IMAGE and not ndim:
        return Field(field.name, Role.IMAGE, OBJECT, 2)
    if kind in (JSON, pa.null()):  # Its values may be of any type.
        return Field(field.name)
    if is_number(kind):
        return Field(field.name, dtype=numpy_type(kind), ndim=ndim)
    others: dict[pa.DataType, np.dtype[Any]] = {pa.large_string(): TEXT, pa.large_binary(): BYTES}
    return Field(field.name, dtype=others.get(kind, OBJECT), ndim=ndim)


def stored_form(name: str, column: Column) -> tuple[pa.Field, pa.Array]:
    """Convert a column to Arrow, with a field that says whether it keeps its type of number."""
    if isinstance(column, UntypedNumbers):
        array, own = to_arrow(name, column.numbers), False
    else:
        array = to_arrow(name, column)
        own = not isinstance(column, list) or any(map(is_array, column[:1]))
    return field_of(name, array.type, own), array


def table_from(columns: list[tuple[pa.Field, pa.Array]]) -> pa.Table:
    """Build a table from pairs of a field and an array."""
    schema = pa.schema([field for field, _ in columns])
    return pa.Table.from_arrays([array for _, array in columns], schema=schema)


def table_of(columns: Columns, origins: pa.Table | None) -> pa.Table:
    """Convert columns to a table, with the rows' origins unless a map has changed their number."""
    for name in columns:
        if not isinstance(name, str):
            raise DataError(f"A column's name must be text, found {show(name)}.")
    table = table_from([stored_form(name, column) for name, column in columns.items()])
    if origins is not None and len(origins) == len(table):
        for name in origins.column_names:
            table = table.append_column(name, origins[name])
    return table


def part_of(table: pa.Table, rows: Ints, total: int) -> Part:
    """Wrap the table of a run of rows as one part of a store's build."""
    stop = int(rows[-1]) + 1 if len(rows) else 0
    return Part(table, (stop,) if stop < total else None, stop / max(1, total))


def parts_of(source: Source, position: Position) -> Iterator[Part]:
    """Yield a source's rows from a position on, in parts of bounded size."""
    start = position[0] if position else 0
    runs = read_in_runs(source, source.arrow.table, start=start, most_bytes=parts.PART_BYTES)
    for rows, table in runs:
        yield part_of(table, rows, len(source))
