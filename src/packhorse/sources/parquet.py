"""Parquet files, a few megabytes at a time however large their row groups are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from packhorse.sources.arrow import BATCH_BYTES, blocks_of, chosen
from packhorse.sources.formats import Block, Format
from packhorse.sources.opening import File, unpacked


@dataclass(frozen=True)
class Parquet(Format):
    """Rows are counted from 1 in each file."""

    @property
    def unit(self) -> Literal["row"]:
        return "row"

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        with (
            unpacked(file) as path,
            pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as reader,
        ):
            schema = reader.schema_arrow
            names = chosen(file, schema.names, columns)
            yield from blocks_of(file, schema.empty_table().select(names), _pieces(reader, names))


def _pieces(reader: pq.ParquetFile, names: list[str]) -> Iterator[tuple[pa.Table, float]]:
    done = 0
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        rows = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        # The footer gives encoded sizes, and a repeated value is far larger once decoded.
        for batch in reader.iter_batches(min(max(1, rows), 8192), [number], names):
            done += len(batch)
            yield pa.Table.from_batches([batch]).select(names), done / reader.metadata.num_rows
