"""Rows as the Arrow tables that other programs get: no hidden columns, and plain types for JSON."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from packhorse.sources.base import PASS_ROWS, Source
from packhorse.sources.runs import read_in_runs
from packhorse.store import parts
from packhorse.store.layout import single
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.store.types import canonical, conform
from packhorse.store.values import JSON, to_python


def tables_of(source: Source, *, bounded: bool = True) -> Iterator[pa.Table]:
    """Yield all rows of a source. Unless memory is to be ``bounded``, in as few tables as can be."""
    size = source.info.max_read_rows
    if source.info.user_code:
        tables = (part.table for part in source.arrow.parts(()))
    else:
        size = size if bounded or size < PASS_ROWS else max(1, len(source))
        most = parts.PART_BYTES if bounded else None
        runs = read_in_runs(source, source.arrow.table, size=size, most_bytes=most)
        tables = (table for _, table in runs)
    for table in tables:
        yield table.drop_columns([name for name in ORIGIN if name in table.column_names])


def plain_schema(schema: pa.Schema, tables: Iterable[pa.Table]) -> pa.Schema:
    """Give each column of JSON text a type of Arrow's own, if one holds all its values unchanged."""
    found: dict[str, pa.DataType | None] = {each.name: None for each in schema if each.type == JSON}
    inexact = set()  # The columns that have had a whole number which a float would round.
    for table in tables if found else ():
        table = conform(table, schema)
        for name, before in found.items():
            if before == JSON or table[name].null_count == len(table):
                continue
            values = to_python(single(table[name]))
            kind = _plain_type(values, before)
            if kind == pa.int64() and _plain_type(values, pa.float64()) == JSON:
                inexact.add(name)
            found[name] = JSON if kind == pa.float64() and name in inexact else kind
        if all(kind == JSON for kind in found.values()):
            break
    return pa.schema([(each.name, found.get(each.name) or each.type) for each in schema])


def _plain_type(values: list[Any], before: pa.DataType | None) -> pa.DataType:
    """Return the type for some values that follow others of the type ``before``; at worst, JSON."""
    try:
        kind = canonical(pa.infer_type(values))
        if before is not None and {kind, before} != {pa.int64(), pa.float64()}:
            kind = before
        elif before is not None:
            kind = pa.float64()
        back = pa.array(values, kind).to_pylist()
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return JSON
    if "struct<>" in str(kind):  # Parquet has no such type.
        return JSON
    # A chat template would show it if an object's keys had moved, or its 1 had become 1.0.
    numbers = "struct" not in str(kind) and "double" in str(kind)
    text = json.dumps(values)
    if numbers and "true" not in text and "false" not in text and back == values:
        return kind
    return kind if json.dumps(back) == text else JSON


def as_plain(table: pa.Table, plain: pa.Schema) -> pa.Table:
    """Convert a table to what ``plain_schema`` has made of its schema."""
    columns = [
        column if column.type == field.type else pa.array(to_python(single(column)), field.type)
        for field, column in zip(plain, table.columns, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=plain)


def with_class_names(schema: pa.Schema, about: DatasetMetadata) -> pa.Schema:
    """Note the names behind each column of class ids, where ``datasets`` and ``ph.read`` look."""
    features = {
        each.name: {"names": list(map(str, about.classes[each.name])), "_type": "ClassLabel"}
        for each in schema
        if each.name in about.classes and pa.types.is_integer(each.type)
    }
    if not features:
        return schema
    return schema.with_metadata({"huggingface": json.dumps({"info": {"features": features}})})
