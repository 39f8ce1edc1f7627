"""Any source's rows as the Arrow tables that a store is built from."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.base import Source
from packhorse.sources.columns import Column, Columns, Loose
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.store import parts
from packhorse.store.parts import Part, Position
from packhorse.store.types import field_of
from packhorse.store.values import to_arrow
from packhorse.util.arrays import Ints, is_array

_MOST_ROWS = 1 << 18


def stored_form(name: str, column: Column) -> tuple[pa.Field, pa.Array]:
    """A column as an array, with a field that says whether it keeps its type."""
    if isinstance(column, Loose):
        array, own = to_arrow(name, column.numbers), False
    else:
        array = to_arrow(name, column)
        own = not isinstance(column, list) or any(map(is_array, column[:1]))
    return field_of(name, array.type, own), array


def table_from(columns: list[tuple[pa.Field, pa.Array]]) -> pa.Table:
    """A table of the given fields and arrays."""
    schema = pa.schema([field for field, _ in columns])
    return pa.Table.from_arrays([array for _, array in columns], schema=schema)


def table_of(columns: Columns, origins: pa.Table | None) -> pa.Table:
    """Columns as a table, with their rows' origins if they are still as many."""
    for name in columns:
        if not isinstance(name, str):
            raise DataError(f"A column's name must be text, found {show(name)}.")
    table = table_from([stored_form(name, column) for name, column in columns.items()])
    if origins is not None and len(origins) == len(table):
        for name in origins.column_names:
            table = table.append_column(name, origins[name])
    return table


def spans_of(source: Source, start: int) -> Iterator[Ints]:
    """The rows from ``start`` on, in runs that each make one part. There is always one run."""
    total, watch = len(source), Watch(source)
    while True:
        rows = np.arange(start, min(start + _MOST_ROWS, total))
        ends = np.cumsum(source.sizes(rows))
        rows = rows[: max(1, int(np.searchsorted(ends, parts.PART_BYTES, side="right")))]
        yield rows
        start += len(rows)
        if start == total:
            watch.check_all()
            return
        watch.check()


def part_of(table: pa.Table, rows: Ints, total: int) -> Part:
    """The part that holds the given run of a source's rows."""
    stop = int(rows[-1]) + 1 if len(rows) else 0
    return Part(table, (stop,) if stop < total else None, stop / max(1, total))


def parts_of(source: Source, position: Position) -> Iterator[Part]:
    """A source's rows from a position on, in parts of bounded size."""
    for rows in spans_of(source, position[0] if position else 0):
        yield part_of(source.table(rows, Visit(0, 0, rows)), rows, len(source))
