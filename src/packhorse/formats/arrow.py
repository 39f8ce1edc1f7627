"""Arrow files and streams, and what they share with Parquet: batches that have types already."""

import contextlib
import json
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.formats.base import Block, Format, ParsedBlock
from packhorse.formats.partitions import with_partition
from packhorse.io.decoding import Decoding
from packhorse.io.file import File, open_seekable, open_stream, reading
from packhorse.messages import listing, printable, show
from packhorse.store import revisions
from packhorse.util import checks

BATCH_BYTES = 4 << 20
_MAGIC = b"ARROW1"
_REREAD = (pa.FixedShapeTensorType, pa.Bool8Type, pa.JsonType)
"""The types of which the first release gave the values that store them."""
_RAY_TENSORS = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")
_SHAPE = re.compile(rb"\[[1-9]\d{0,8}(, ?[1-9]\d{0,8})+\]")


@dataclass(frozen=True)
class TypedFormat(Format):
    """A format whose files have a schema. Rows are counted from 1 in each file."""

    classes: dict[str, list[Any]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def revision(self) -> object:
        return revisions.ARROW

    @abstractmethod
    def schema_of(self, file: File) -> pa.Schema:
        """Return a file's columns, with what its writer has said of them."""

    def column_names(self, file: File) -> list[str]:
        return list(self.schema_of(file).names)

    def with_classes(self, file: File, columns: tuple[str, ...] | None) -> Format:
        classes = classes_in(with_partition(self.schema_of(file), file))
        return replace(self, classes={n: classes[n] for n in columns or classes if n in classes})

    def columns_to_read(
        self, file: File, schema: pa.Schema, columns: tuple[str, ...] | None
    ) -> list[str]:
        """Return the columns to read of a file, whose class ids must mean what the first file's do."""
        for name, here in classes_in(schema).items() if self.classes else ():
            if here != self.classes.get(name, here):
                raise DataError(
                    f"{printable(file.name)}, column {show(name)}: its ids stand for the classes "
                    f"{listing(here)}, and those of the first file for {listing(self.classes[name])}. "
                    "Read the files apart, or leave the column out with columns=."
                )
        return columns_to_read(file, schema.names, columns)


@dataclass(frozen=True)
class Arrow(TypedFormat):
    """The reader of Arrow's file format and of its stream format."""

    @property
    def key(self) -> str:
        return "Arrow()"

    def schema_of(self, file: File) -> pa.Schema:
        with open_stream(file) as (stream, _):  # A file is a stream after its first eight bytes.
            head = stream.read(8)
            head = b"" if head.startswith(_MAGIC) else head
            head += stream.read(8 - len(head))
            size = int.from_bytes(head[4:] if head[:4] == b"\xff" * 4 else head[:4], "little")
            with contextlib.suppress(pa.ArrowException, OSError):
                return pa.ipc.read_schema(pa.py_buffer(head + stream.read(min(size, 1 << 26))))
        with open_seekable(file) as source, _native(source) as mapped:
            return _open_batches(file, mapped)[0]

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        with open_seekable(file, ahead=True) as source, _native(source) as mapped:
            schema, batches = _open_batches(file, mapped)
            names = self.columns_to_read(file, schema, columns)
            tables = _tables(batches, names, mapped.size())
            yield from blocks_of(file, pa.Table.from_batches([], schema).select(names), tables)


def make_reader(decoding: Decoding) -> Arrow:
    """Make the reader of Arrow, which has no options."""
    return Arrow()


def _open_batches(file: File, mapped: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the schema and the record batches of a file in either of Arrow's formats."""
    magic = mapped.read(len(_MAGIC))
    mapped.seek(0)
    if magic == _MAGIC:
        reader = pa.ipc.open_file(mapped)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(mapped)

    def batches() -> Iterator[pa.RecordBatch]:
        yield from stream
        if mapped.read(4) == b"\xff" * 4 and any(mapped.read(4)):
            raise DataError(
                f"{printable(file.name)}: another Arrow stream follows the end of its first, as when "
                "files are joined. Keep each stream in a file of its own, and read those together."
            )

    return stream.schema, batches()


def classes_in(schema: pa.Schema) -> dict[str, list[Any]]:
    """Return the names of each ``ClassLabel`` of ``datasets``, where its column still holds ids."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
    except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
        return {}
    whole = {each.name for each in schema if pa.types.is_integer(each.type)}
    return {
        name: names
        for name, feature in features
        if name in whole and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        if isinstance(names := feature.get("names"), list)
        if names and all(isinstance(each, str | int) for each in names)
    }


def _native(source: str | IO[bytes]) -> pa.NativeFile:
    return pa.memory_map(source) if isinstance(source, str) else pa.PythonFile(source, "r")


def _tables(
    batches: Iterable[pa.RecordBatch], names: list[str], size: int
) -> Iterator[tuple[pa.Table, float]]:
    """Yield record batches as tables of a few megabytes, each with the share that has been read."""
    done = 0
    for batch in batches:
        batch.validate()
        done += batch.nbytes
        rows = max(1, BATCH_BYTES * len(batch) // max(1, batch.nbytes))
        for start in range(0, len(batch), rows):
            yield pa.Table.from_batches([batch[start : start + rows]]).select(names), done / size


def columns_to_read(file: File, names: list[str], columns: tuple[str, ...] | None) -> list[str]:
    """Return the columns to read of a file that has ``names``, and refuse any that it lacks."""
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
    """Yield a block for each of a file's tables, or one for ``empty`` if it has no rows.

    Each table comes with the share of the file that has been read, and ``start`` rows precede them.
    """
    for table, share in tables:
        yield Block(
            table.nbytes, int(file.size * min(share, 1)), partial(_parse, file, table, start)
        )
        start += len(table)
    if not start:
        yield Block(0, file.size, partial(_parse, file, empty, 0))


def _parse(file: File, table: pa.Table, start: int) -> ParsedBlock:
    """Check that a table's text is UTF-8, and number its rows from ``start`` + 1."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not _is_valid(column):
            row = next(
                (row for row in range(len(column)) if not _is_valid(column[row : row + 1])), 0
            )
            raise DataError(
                f"{printable(file.name)}, row {start + row + 1:,}, column {show(name)}: expected "
                "UTF-8 text, found other bytes. Mend the file, or leave the column out with columns=."
            )
    with reading(file.name):
        table = with_shapes(table)
    reread = sum(isinstance(kind, _REREAD) for kind in table.schema.types)
    counts = +Counter({revisions.VALUES_CHANGED: reread})
    return ParsedBlock(table, np.arange(start + 1, start + 1 + len(table)), counts)


def with_shapes(table: pa.Table) -> pa.Table:
    """Replace the tensors of Ray Data in a table by Arrow's own, whether or not Ray is imported."""
    for number, each in enumerate(table.schema):
        marks = each.metadata or {}
        name, shape = marks.get(b"ARROW:extension:name"), marks.get(b"ARROW:extension:metadata")
        if isinstance(each.type, pa.ExtensionType):
            name, shape = each.type.extension_name.encode(), each.type.__arrow_ext_serialize__()
        if name in _RAY_TENSORS and shape and _SHAPE.fullmatch(shape):  # Otherwise it is a pickle.
            lists = getattr(each.type, "storage_type", each.type)
            kind = pa.fixed_shape_tensor(lists.value_type, json.loads(shape))
            column = table.column(number).cast(lists).cast(kind.storage_type).cast(kind)
            table = table.set_column(number, each.name, column)
    return table


def _is_valid(column: pa.ChunkedArray) -> bool:
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
