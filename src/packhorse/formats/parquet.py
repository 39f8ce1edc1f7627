"""Parquet files, a few megabytes at a time however large their row groups are."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from packhorse import limits
from packhorse.formats.arrow import BATCH_BYTES, TypedFormat, blocks_of, with_shapes
from packhorse.formats.base import Block
from packhorse.io.decoding import Decoding
from packhorse.io.file import File, open_seekable
from packhorse.util.background import side_by_side

_LIMITS_DEPTH = "schema_depth_limit" in inspect.signature(pq.ParquetFile).parameters
_FEW_COLUMNS = 4
"""Arrow's threads take a column each, and for so few the handing over costs more than they gain."""
_TABLE_BYTES, _STEP_BYTES, _LEAST_STEP = 16 << 20, 128 << 20, 256
_WORTH_A_LOOK = 1 << 32
"""From here on, the steps that a dictionary's size allows cost more than reading it does."""
_REPEATING = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}


@dataclass(frozen=True)
class Parquet(TypedFormat):
    """The reader of Parquet. A shard's span is its row group, and the number of rows before that."""

    @property
    def key(self) -> str:
        return "Parquet()"

    def schema_of(self, file: File) -> pa.Schema:
        return schema_in(footer_of(file) if _caches_footer(file) else _footer.__wrapped__(file))

    def shards_of(self, files: Sequence[File]) -> list[tuple[File, int]]:
        pairs = zip(files, footers_of(files), strict=True)
        return [
            shard for file, footer in pairs for shard in row_groups(file, footer) or [(file, 0)]
        ]

    def is_divisible(self, file: File) -> bool:
        return not (file.compression or file.member)

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        is_remote = file.remote is not None  # Its columns are then fetched in few, large requests.
        footer = footer_of(file) if _caches_footer(file) or file.span is not None else None
        options = {
            "metadata": footer,
            "buffer_size": 0 if is_remote else 1 << 20,
            "pre_buffer": is_remote,
        }
        with open_seekable(file) as source, _reader(source, **options) as reader:
            schema = reader.schema_arrow
            names = self.columns_to_read(file, schema, columns)
            groups = range(reader.num_row_groups) if file.span is None else file.span[:1]
            empty = pa.Table.from_batches([], schema).select(names)
            start = file.span[1] if file.span else 0
            yield from blocks_of(file, empty, _tables(source, reader, groups, names), start)


def make_reader(decoding: Decoding) -> Parquet:
    """Make the reader of Parquet, which has no options."""
    return Parquet()


def row_groups(file: File, footer: pq.FileMetaData) -> list[tuple[File, int]]:
    """Return each row group of a file as a shard, with its number of rows. Empty ones are left out."""
    found, start = [], 0
    for number in range(footer.num_row_groups):
        if rows := footer.row_group(number).num_rows:
            found.append((replace(file, span=(number, start)), rows))
            start += rows
    return found


def _caches_footer(file: File) -> bool:
    """Return whether a remote file's footer is fetched once. With no version, it could go stale."""
    return file.remote is not None and file.modified != "" and not (file.compression or file.member)


def schema_in(footer: pq.FileMetaData) -> pa.Schema:
    """Return the columns that a footer describes, with what its writer has said of them."""
    empty = pa.Table.from_batches([], footer.schema.to_arrow_schema())
    return with_shapes(empty).schema.with_metadata(footer.metadata or {})


def footer_of(file: File) -> pq.FileMetaData:
    """Return a file's footer. The latest are kept, as each row group needs its file's."""
    return _footer(replace(file, span=None))


@functools.lru_cache(maxsize=512)
def _footer(file: File) -> pq.FileMetaData:
    with open_seekable(file) as source, _reader(source) as reader:
        return reader.metadata


def _reader(source: str | IO[bytes], **options: Any) -> pq.ParquetFile:
    limit = limits.PARQUET_DEPTH
    if limit.value != limit.default and _LIMITS_DEPTH:
        options["schema_depth_limit"] = min(limit.value, 2**31 - 1)
    try:
        return pq.ParquetFile(source, page_checksum_verification=True, **options)
    except OSError as error:
        if "too deeply nested" not in str(error):
            raise
        remedy = limit.remedy if _LIMITS_DEPTH else "To allow more, upgrade PyArrow."
        raise OSError(f"its schema may have at most {limit} levels. {remedy[:-1]}") from None


def footers_of(files: Sequence[File]) -> Iterator[pq.FileMetaData]:
    """Yield each file's footer. Remote ones are fetched side by side."""
    for start in range(0, len(files), 256):
        some = files[start : start + 256]
        yield from side_by_side(footer_of, some) if some[0].remote else map(footer_of, some)


def _tables(
    source: str | IO[bytes], reader: pq.ParquetFile, groups: Sequence[int], names: list[str]
) -> Iterator[tuple[pa.Table, float]]:
    """Yield the tables of some row groups, each with the share of the file that has been read."""
    done = 0
    for number in groups:
        longest = functools.partial(_longest_value, source, reader.metadata, number)
        steps = _step_sizes(reader.metadata.row_group(number), longest)
        for table in _decode_group(reader, number, names, *steps):
            done += len(table)
            yield table.select(names), done / max(done, reader.metadata.num_rows, 1)


def _decode_group(
    reader: pq.ParquetFile, number: int, names: list[str], step: int, most: int
) -> Iterator[pa.Table]:
    """Decode a row group in tables of a few megabytes.

    The footer gives encoded sizes, and a repeated value is far larger once decoded. So a table is
    decoded in steps, each sized by the one before, and ends early if it has grown large.
    """
    group = reader.metadata.row_group(number)
    rows = min(max(1, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)), 8192)
    batches: list[pa.RecordBatch] = []
    size, left, threads = 0, rows, len(names) > _FEW_COLUMNS
    for batch in reader.iter_batches(min(step, rows), [number], names, use_threads=threads):
        batches.append(batch)
        decoded = batch.get_total_buffer_size()
        size, left = size + decoded, left - len(batch)
        if left <= 0 or size >= _TABLE_BYTES:
            table = pa.Table.from_batches(batches)
            batches, part = [], max(1, 2 * _TABLE_BYTES * len(table) // max(1, size))
            for start in range(0, len(table), part):
                yield table.slice(start, part).combine_chunks()
            size, left = 0, rows
        step = min(8 * step, most, max(1, _TABLE_BYTES * len(batch) // max(1, decoded)))
        reader.reader.set_batch_size(min(step, left))
    if batches:
        yield pa.Table.from_batches(batches).combine_chunks()


def _step_sizes(
    group: pq.RowGroupMetaData, longest: Callable[[str], int | None]
) -> tuple[int, int]:
    """Return how many rows are safe to decode first, and the most to decode at once after that.

    ``longest`` gives the size of the largest value in a column's dictionary, if it can tell.
    """
    row = repeated = 1
    for column in map(group.column, range(group.num_columns)):
        values = -(-column.num_values // max(1, group.num_rows))
        row += 8 * values
        if "BYTE_ARRAY" not in column.physical_type or not _REPEATING.intersection(
            column.encodings
        ):
            continue
        size, pages = column.total_uncompressed_size, column.total_compressed_size
        if column.dictionary_page_offset:
            pages -= column.data_page_offset - column.dictionary_page_offset
            size = max(1, size - pages)  # No value is larger than the dictionary.
        if pages <= 4 * column.num_values:  # There is room for little but references.
            if size * group.num_rows > _WORTH_A_LOOK and column.dictionary_page_offset:
                size = longest(column.path_in_schema) or size
            repeated += values * size
    return max(1, 2 * _TABLE_BYTES // (row + repeated)), max(_LEAST_STEP, _STEP_BYTES // repeated)


def _longest_value(
    source: str | IO[bytes], footer: pq.FileMetaData, group: int, name: str
) -> int | None:
    """Return the size of the largest value in a column's dictionary, unless that takes a download."""
    if not isinstance(source, str) or name not in footer.schema.names:
        return None
    with _reader(source, metadata=footer, read_dictionary=[name], buffer_size=1 << 16) as reader:
        first = next(reader.iter_batches(1, [group], [name], use_threads=False)).column(0)
    if not pa.types.is_dictionary(first.type):
        return None
    return pc.max(pc.binary_length(first.dictionary)).as_py()  # type: ignore[no-any-return]
