"""Writing tables of one schema as Parquet, JSON Lines or CSV, and refusing what each can't hold."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import IO, TypeAlias

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from packhorse.errors import DataError
from packhorse.formats.tabular import escaped
from packhorse.messages import show
from packhorse.store.layout import single
from packhorse.store.types import is_list
from packhorse.store.values import IMAGE, JSON, to_python

Place: TypeAlias = Callable[[int], str]
"""Names a row by its position among all that are saved, for an error message."""
_PIECE_BYTES = 2 << 20


def write_parquet(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table], _: Place) -> None:
    """Write a row group for each table."""
    for field in schema:
        try:
            pq.write_table(pa.schema([field]).empty_table(), pa.BufferOutputStream())
        except pa.ArrowException:
            raise _wrong_type(field, "Parquet", "a store") from None
    with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
        for table in tables:
            writer.write_table(table)


def write_jsonl(
    file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table], place: Place
) -> None:
    """Write each row as an object on a line of its own."""
    for field in schema:
        if not _fits_json(field.type):
            raise _wrong_type(field, "JSON Lines", ".parquet")
    encode = msgspec.json.Encoder().encode_lines
    for start, table in _pieces(tables):
        columns = list(map(single, table.columns))
        for name, column in zip(schema.names, columns, strict=True):
            if not _is_finite(column):
                row = next(
                    row for row in range(len(column)) if not _is_finite(column[row : row + 1])
                )
                raise _wrong_value(place(start + row), name, "JSON has no NaN and no infinity")
        rows = zip(*map(to_python, columns), strict=True)
        file.write(encode(map(dict, map(zip, repeat(schema.names), rows))))


def write_csv(
    delimiter: str, file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table], place: Place
) -> None:
    """Write a header and the rows, as ``tabular/escaped.py`` describes."""
    for field in schema:
        if not _is_scalar(field.type):
            raise _wrong_type(field, "CSV", ".jsonl" if _fits_json(field.type) else ".parquet")
    file.write(escaped.header_of(schema.names, delimiter))
    for start, table in _pieces(tables):
        for name, column in zip(schema.names, table.columns, strict=True):
            if column.type == pa.uint64():
                large = pc.greater(column, pa.scalar(2**63 - 1, pa.uint64()))
                if (row := pc.index(large, True).as_py()) >= 0:
                    rule = "a whole number beyond int64 would be read from CSV as text"
                    raise _wrong_value(place(start + row), name, rule)
            if len(schema) == 1 and column.null_count:
                rule = (
                    "a missing value in the only column of a CSV would be a blank line, and no row"
                )
                raise _wrong_value(
                    place(start + pc.index(column.is_null(), True).as_py()), name, rule
                )
        file.write(escaped.lines_of(table, delimiter))


WRITERS: dict[str, Callable[[IO[bytes], pa.Schema, Iterable[pa.Table], Place], None]] = {
    "parquet": write_parquet,
    "jsonl": write_jsonl,
    "csv": partial(write_csv, ","),
    "tsv": partial(write_csv, "\t"),
}


def _pieces(tables: Iterable[pa.Table]) -> Iterator[tuple[int, pa.Table]]:
    """Yield small tables, as text is far larger than numbers, each with the rows before it."""
    before = 0
    for table in tables:
        rows = max(1, _PIECE_BYTES * len(table) // max(1, table.nbytes))
        for start in range(0, len(table), rows):
            yield before + start, table.slice(start, rows)
        before += len(table)


def _is_scalar(kind: pa.DataType) -> bool:
    plain = kind in (pa.large_string(), pa.bool_(), pa.null())
    return bool(plain or types.is_integer(kind) or types.is_floating(kind))


def _fits_json(kind: pa.DataType) -> bool:
    if is_list(kind) or types.is_struct(kind):
        return all(_fits_json(kind.field(at).type) for at in range(kind.num_fields))
    return kind == JSON or _is_scalar(kind)


def _is_finite(array: pa.Array) -> bool:
    """Return whether an array has no NaN and no infinity, at any depth."""
    if array.type == JSON:
        texts, constants = array.storage, list[str]()
        for text in texts.filter(pc.match_substring_regex(texts, "NaN|Infinity")).to_pylist():
            json.loads(text, parse_constant=constants.append)
        return not constants
    if is_list(array.type):
        return _is_finite(array.flatten())
    if types.is_struct(array.type):
        return all(map(_is_finite, array.flatten()))
    return not types.is_floating(array.type) or not pc.is_finite(array.cast("f8")).false_count


def _wrong_type(field: pa.Field, format: str, other: str) -> DataError:
    kind = field.type
    known = {JSON: "values of several types", IMAGE: "images", pa.large_binary(): "bytes"}
    nested = "lists" if is_list(kind) else "objects" if types.is_struct(kind) else None
    holds = known.get(kind) or (format == "CSV" and nested) or f"values of the type {kind}"
    return DataError(
        f"Column {show(field.name)} holds {holds}, which {format} can't give back. Save the data as "
        f"{other}, convert the column with .map(), or use .remove_columns({show(field.name)})."
    )


def _wrong_value(place: str, name: str, rule: str) -> DataError:
    return DataError(
        f"{place}, column {show(name)}: {rule}. Save the data as .parquet, or change the value."
    )
