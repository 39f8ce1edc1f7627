"""Parquet files, a few megabytes at a time however large their row groups are."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from packhorse import limits
from packhorse.background import side_by_side
from packhorse.sources.arrow import BATCH_BYTES, blocks_of, chosen
from packhorse.sources.formats import Block, Format
from packhorse.sources.opening import File, seekable

_LIMITS_DEPTH = "schema_depth_limit" in inspect.signature(pq.ParquetFile).parameters
_FEW_COLUMNS = 4
"""Arrow's threads take a column each, and for so few the handing over costs more than they gain."""


@dataclass(frozen=True)
class Parquet(Format):
    """Rows are counted from 1 in each file. A span is a row group, and the rows before it."""

    @property
    def unit(self) -> Literal["row"]:
        return "row"

    def shards_of(self, files: Sequence[File]) -> list[tuple[File, int]]:
        pairs = zip(files, footers_of(files), strict=True)
        return [shard for file, footer in pairs for shard in self.shards(file, footer)]

    def shards(self, file: File, footer: pq.FileMetaData) -> list[tuple[File, int]]:
        """The row groups of a file, each with its number of rows."""
        found, start = [], 0
        for number in range(footer.num_row_groups):
            if rows := footer.row_group(number).num_rows:
                found.append((replace(file, span=(number, start)), rows))
                start += rows
        return found or [(file, 0)]

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        far = file.remote is not None  # Its columns are then fetched in few, large requests.
        # A stream has the footer already. Without a version, a kept one might be another file's.
        kept = far and file.modified != "" and not (file.compression or file.member)
        footer = footer_of(file) if kept or file.span is not None else None
        options = {"metadata": footer, "buffer_size": 0 if far else 1 << 20, "pre_buffer": far}
        with seekable(file) as source, _reader(source, **options) as reader:
            schema = reader.schema_arrow
            names = chosen(file, schema.names, columns)
            groups = range(reader.num_row_groups) if file.span is None else file.span[:1]
            empty, start = schema.empty_table().select(names), file.span[1] if file.span else 0
            yield from blocks_of(file, empty, _pieces(reader, groups, names), start)


def footer_of(file: File) -> pq.FileMetaData:
    """A file's footer. The latest are kept, as each of its row groups needs it."""
    return _footer(replace(file, span=None))


@functools.lru_cache(maxsize=512)
def _footer(file: File) -> pq.FileMetaData:
    with seekable(file) as source, _reader(source) as reader:
        return reader.metadata


def _reader(source: str | IO[bytes], **options: Any) -> pq.ParquetFile:
    limit = limits.PARQUET_DEPTH
    if limit.value != limit.default and _LIMITS_DEPTH:
        options["schema_depth_limit"] = min(limit.value, 2**31 - 1)
    try:
        return pq.ParquetFile(source, **options)
    except OSError as error:
        if "too deeply nested" not in str(error):
            raise
        remedy = limit.remedy if _LIMITS_DEPTH else "To allow more, upgrade PyArrow."
        raise OSError(f"its schema may have at most {limit} levels. {remedy[:-1]}") from None


def footers_of(files: Sequence[File]) -> Iterator[pq.FileMetaData]:
    """Each file's footer. Remote ones are fetched side by side."""
    for start in range(0, len(files), 256):
        some = files[start : start + 256]
        yield from side_by_side(footer_of, some) if some[0].remote else map(footer_of, some)


def _pieces(
    reader: pq.ParquetFile, groups: Sequence[int], names: list[str]
) -> Iterator[tuple[pa.Table, float]]:
    done = 0
    for number in groups:
        group = reader.metadata.row_group(number)
        rows = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        # The footer gives encoded sizes, and a repeated value is far larger once decoded.
        size, threads = min(max(1, rows), 8192), len(names) > _FEW_COLUMNS
        for batch in reader.iter_batches(size, [number], names, use_threads=threads):
            done += len(batch)
            yield pa.Table.from_batches([batch]).select(names), done / reader.metadata.num_rows
