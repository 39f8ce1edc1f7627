"""Parquet files, a few megabytes at a time however large their row groups are."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packhorse import checks
from packhorse.errors import DataError
from packhorse.messages import listing, printable, show
from packhorse.sources.discover import File, unreadable
from packhorse.sources.formats import Block, Parsed

_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Parquet:
    """Rows are counted from 1 in each file."""

    @property
    def unit(self) -> Literal["row"]:
        return "row"

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        try:
            with pq.ParquetFile(file.real, buffer_size=1 << 20, pre_buffer=False) as reader:
                yield from _blocks(file, reader, columns)
        except (OSError, pa.ArrowException) as error:
            raise unreadable(file.name, error) from None


def _blocks(file: File, reader: pq.ParquetFile, columns: tuple[str, ...] | None) -> Iterator[Block]:
    schema, total = reader.schema_arrow, reader.metadata.num_rows
    if len(set(schema.names)) < len(schema):
        raise DataError(
            f"{printable(file.name)}: column names must differ, found {listing(schema.names)}."
        )
    for name in columns or ():
        checks.has_column(name, schema.names, f"The file is {printable(file.name)}.")
    names = list(columns or schema.names)
    if not total:
        yield Block(0, file.size, partial(_parse, file, schema.empty_table().select(names), 0))
    start = 0
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        # The footer gives encoded sizes, and a repeated value is far larger once decoded.
        for batch in reader.iter_batches(min(max(1, rows), 8192), [number], names):
            table = pa.Table.from_batches([batch]).select(names)
            done = file.size * (start + len(table)) // total
            yield Block(table.nbytes, done, partial(_parse, file, table, start))
            start += len(table)


def _parse(file: File, table: pa.Table, start: int) -> Parsed:
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            row = next((row for row in range(len(column)) if not _is_valid(column, row)), 0)
            raise DataError(
                f"{printable(file.name)}, row {start + row + 1:,}, column {show(name)}: expected "
                "UTF-8 text, found other bytes. Mend the file, or leave the column out with columns=."
            ) from None
    return Parsed(table, np.arange(start + 1, start + 1 + len(table)))


def _is_valid(column: pa.ChunkedArray, row: int) -> bool:
    try:
        column.take([row]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
