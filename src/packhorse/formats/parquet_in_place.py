"""Parquet files that are read where they are, a row group at a time."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.formats.files import base_of
from packhorse.formats.options import FoundData
from packhorse.formats.parquet import Parquet, footer_of, footers_of, row_groups, schema_in
from packhorse.formats.partitions import blocks_in, partitions_of, with_partition
from packhorse.io.file import File, check_unchanged
from packhorse.io.file_digests import digest_contents, digest_file_samples
from packhorse.messages import byte_size, printable
from packhorse.sources.arrow_rows import ArrowRows, arrow_field
from packhorse.sources.base import SourceInfo
from packhorse.sources.blocks import BlockCache, Blocks, by_block
from packhorse.sources.column_data import ArrowColumn
from packhorse.sources.columns import Columns, join_columns, take_rows
from packhorse.sources.root import Root
from packhorse.sources.schema import Schema
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.store.layout import single
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.store.types import common_schema, conform
from packhorse.util.arrays import Ints, offsets_of
from packhorse.util.hashing import digest, stronger

_RowGroup = dict[str, ArrowColumn]


class ParquetInPlace(Root):
    """The source that reads Parquet without a copy in the cache, and keeps its latest row groups.

    ``limit`` is the most bytes that one row group may take once it is decoded.
    """

    files: list[File]

    def __init__(
        self,
        label: str,
        files: list[File],
        format: Parquet,
        columns: tuple[str, ...] | None,
        limit: int,
    ) -> None:
        self._about = DatasetMetadata(
            label, origin_unit="row", base=base_of(files), classes=format.classes
        )
        self.files, self._limit = files, limit
        schemas, self._groups, sizes, contents = [], [], [], []
        for number, (file, footer) in enumerate(zip(files, footers_of(files), strict=True)):
            schema = with_partition(schema_in(footer), file)
            schemas.append(
                pa.schema(map(schema.field, format.columns_to_read(file, schema, columns)))
            )
            contents.append((file.size, footer.serialized_size, footer.num_rows))
            for group, rows in row_groups(file, footer):
                assert group.span is not None
                self._groups.append((number, group))
                sizes.append(rows)
                contents.append(_group_sizes(footer.row_group(group.span[0])))
        if not sizes:
            raise DataError(f"{label} has no rows.")
        self._schema = common_schema(schemas)
        self._bounds = offsets_of(np.array(sizes))
        self._footers = digest(contents, self._schema.names)
        self._cache: BlockCache[_RowGroup] = BlockCache(2)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    @cached_property
    def info(self) -> SourceInfo:
        return SourceInfo(self._about.source, self._about)

    @cached_property
    def schema(self) -> Schema:
        return Schema.of(map(arrow_field, self._schema), self._about)

    @property
    def blocks(self) -> Blocks:
        return Blocks(self._bounds, (self._cache,))

    @cached_property
    def fingerprint(self) -> str:
        return stronger(self._footers, digest_file_samples(self.files))

    @cached_property
    def cache_key(self) -> str:
        key = digest([(file.real, file.modified) for file in self.files], self.fingerprint)
        # Tensors were once flat, and classes had no names.
        return stronger(key, [digest_contents(self.files), partitions_of(self.files)])

    def described(self) -> dict[str, Any]:
        return super().described() | {"format": "parquet"}

    def add_files(self, watch: Watch) -> None:
        watch.add(self.files)

    def origins(self, rows: Ints) -> pa.Table:
        blocks = np.searchsorted(self._bounds, rows, side="right") - 1
        touched, which = np.unique(blocks, return_inverse=True)
        groups = map(self._groups.__getitem__, touched.tolist())
        starts = [(file, group.span[1]) for file, group in groups if group.span]
        places = np.array(starts, np.int64).reshape(-1, 2)[which]
        lines = places[:, 1] + rows - self._bounds[blocks] + 1
        return pa.table([places[:, 0].astype(np.int32), lines], ORIGIN)

    @property
    def arrow(self) -> ArrowRows:
        size = 1 + 4 * sum(file.size for file in self.files) // len(self)
        return ArrowRows.of(self, lambda rows: np.full(len(rows), size))

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        names = tuple(self.schema.names if columns is None else columns)
        blocks, back = by_block(self._bounds, rows)
        pieces = [
            {name: data.take(within) for name, data in self._block(block, names).items()}
            for block, within in blocks
        ]
        return {
            name: take_rows(join_columns(name, [p[name] for p in pieces]), back) for name in names
        }

    def _block(self, block: int, names: tuple[str, ...]) -> _RowGroup:
        decode = partial(self._decode, self._groups[block][1], names)
        return self._cache.get((block, names), decode)

    def _decode(self, group: File, names: tuple[str, ...]) -> _RowGroup:
        """Decode some columns of a row group, in the types that all the files have in common."""
        if group.remote is None:
            check_unchanged(group)
        known = {*schema_in(footer_of(group)).names, *dict(group.partition)}
        present = tuple(name for name in names if name in known)
        tables, size = [], 0
        for block in blocks_in(Parquet(), group, present or None):
            tables.append(block.parse().table)
            if (size := size + block.size) > self._limit:
                raise DataError(
                    f"{printable(group.name)}: a row group may take at most {byte_size(self._limit)} "
                    "once decoded. Read fewer columns, raise max_block_bytes=, or use ph.stream()."
                )
        if group.remote is None:
            check_unchanged(group)
        schema = pa.schema(map(self._schema.field, names))
        table = conform(pa.concat_tables(tables), schema)
        return {field.name: ArrowColumn(field, single(table[field.name])) for field in schema}


def _group_sizes(group: Any) -> tuple[int, int, int]:
    """Return the sizes by which the fingerprint knows a row group without reading it."""
    return group.num_rows, group.total_byte_size, group.column(0).total_compressed_size


def open_parquet(found: FoundData) -> ParquetInPlace | None:
    """Open Parquet files in place if the user has passed ``cache=False``, or else return None."""
    if not found.options.refuses_cache:
        return None
    assert isinstance(found.reader, Parquet)
    limit = found.options.block_limit()
    return ParquetInPlace(found.label, found.files, found.reader, found.columns, limit)
