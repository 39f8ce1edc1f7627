"""Arrow files and streams, and what they share with Parquet: batches that have types already."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Literal

import numpy as np
import pyarrow as pa

from packhorse import checks
from packhorse.errors import DataError
from packhorse.messages import listing, printable, show
from packhorse.sources.formats import Block, Format, Parsed
from packhorse.sources.opening import File, seekable

BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Arrow(Format):
    """Rows are counted from 1 in each file."""

    @property
    def unit(self) -> Literal["row"]:
        return "row"

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        with seekable(file, ahead=True) as source, _native(source) as mapped:
            magic = mapped.read(6)
            mapped.seek(0)
            if magic == b"ARROW1":
                reader = pa.ipc.open_file(mapped)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pa.ipc.open_stream(mapped)
            names = chosen(file, reader.schema.names, columns)
            tables = _pieces(batches, names, mapped.size())
            yield from blocks_of(file, reader.schema.empty_table().select(names), tables)


def _native(source: str | IO[bytes]) -> pa.NativeFile:
    return pa.memory_map(source) if isinstance(source, str) else pa.PythonFile(source, "r")


def _pieces(
    batches: Iterable[pa.RecordBatch], names: list[str], size: int
) -> Iterator[tuple[pa.Table, float]]:
    done = 0
    for batch in batches:
        batch.validate()
        done += batch.nbytes
        rows = max(1, BATCH_BYTES * len(batch) // max(1, batch.nbytes))
        for start in range(0, len(batch), rows):
            yield pa.Table.from_batches([batch[start : start + rows]]).select(names), done / size


def chosen(file: File, names: list[str], columns: tuple[str, ...] | None) -> list[str]:
    """The columns to read of a file that has ``names``."""
    if len(set(names)) < len(names):
        raise DataError(
            f"{printable(file.name)}: column names must differ, found {listing(names)}."
        )
    for name in columns or ():
        checks.has_column(name, names, f"The file is {printable(file.name)}.")
    return list(columns or names)


def blocks_of(
    file: File, empty: pa.Table, tables: Iterable[tuple[pa.Table, float]], start: int = 0
) -> Iterator[Block]:
    """The blocks for a file's tables, each of which comes with the share of the file that is read."""
    for table, share in tables:
        yield Block(
            table.nbytes, int(file.size * min(share, 1)), partial(_parse, file, table, start)
        )
        start += len(table)
    if not start:
        yield Block(0, file.size, partial(_parse, file, empty, 0))


def _parse(file: File, table: pa.Table, start: int) -> Parsed:
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not _is_valid(column):
            row = next(
                (row for row in range(len(column)) if not _is_valid(column[row : row + 1])), 0
            )
            raise DataError(
                f"{printable(file.name)}, row {start + row + 1:,}, column {show(name)}: expected "
                "UTF-8 text, found other bytes. Mend the file, or leave the column out with columns=."
            )
    return Parsed(table, np.arange(start + 1, start + 1 + len(table)))


def _is_valid(column: pa.ChunkedArray) -> bool:
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
