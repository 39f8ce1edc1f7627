"""A table of rows in the forms of Arrow, pandas and ``datasets``, which share its memory."""

import contextlib
import uuid
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from packhorse.errors import require
from packhorse.formats.arrow import classes_in
from packhorse.formats.export.tables import as_plain, plain_schema, with_class_names
from packhorse.sources.schema import LABEL_COLUMNS
from packhorse.store.layout import single
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.types import concat, holds_ids
from packhorse.store.values import IMAGE, JSON, to_python
from packhorse.util.arrays import TOKENS


def arrow_table(tables: Iterable[pa.Table], about: DatasetMetadata) -> pa.Table:
    """Join the tables of some rows into one."""
    table = concat(list(tables))
    return as_plain(table, with_class_names(plain_schema(table.schema, [table]), about))


def data_frame(tables: Iterable[pa.Table]) -> Any:
    """Join the tables of some rows into a DataFrame."""
    pandas = require("pandas", "to_pandas()")
    table = _with_signed_ids(concat(list(tables)), [pa.int64()])
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.type in (JSON, IMAGE):
            columns[name] = pandas.Series(to_python(single(column)), dtype=object)
        elif column.null_count and pa.types.is_integer(column.type):  # Floats would round them.
            columns[name] = column.to_pandas(types_mapper=pandas.ArrowDtype)
        else:
            columns[name] = column.to_pandas(integer_object_nulls=True)
    return pandas.DataFrame(columns, copy=False)


def hub_dataset(tables: Iterable[pa.Table], about: DatasetMetadata, split: str | None) -> Any:
    """Join the tables of some rows into a Dataset of ``datasets``."""
    datasets = require("datasets", "to_datasets()")
    table = arrow_table(tables, about)
    stated = {
        name: datasets.ClassLabel(names=each) for name, each in classes_in(table.schema).items()
    }
    table = _with_signed_ids(table.replace_schema_metadata(), [pa.int32(), pa.int64()])
    for at, field in enumerate(table.schema):
        if field.type == IMAGE:
            stated[field.name] = image = datasets.Image()
            encoded = list(map(image.encode_example, to_python(single(table[at]))))
            table = table.set_column(at, field.name, pa.array(encoded, image.pa_type))
        elif field.type == JSON:
            texts = [chunk.storage.cast(pa.string()) for chunk in table[at].chunks]
            table = table.set_column(at, field.name, pa.chunked_array(texts).cast(pa.json_()))
    features = datasets.Features.from_arrow_schema(table.schema)
    features.update(stated)
    return datasets.Dataset(
        table,
        info=datasets.DatasetInfo(features=features),
        split=datasets.NamedSplit(split) if split and split.isidentifier() else None,
        fingerprint=uuid.uuid4().hex[:16],  # Or else it would pickle all rows to hash them.
    )


def _with_signed_ids(table: pa.Table, kinds: list[pa.DataType]) -> pa.Table:
    """Give token ids and labels the first of some types that holds them, unless they have one."""
    for at, field in enumerate(table.schema):
        is_ids = field.name in (TOKENS, *LABEL_COLUMNS) and holds_ids(field.type)
        for kind in kinds if is_ids and field.type.value_type not in kinds else ():
            with contextlib.suppress(pa.ArrowInvalid):
                table = table.set_column(at, field.name, _cast_lists(table[at], kind))
                break
    return table


def _cast_lists(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    # Joining a slice with nothing leaves its own items, so that a cast does not convert all others.
    chunks = [pa.concat_arrays([chunk]).cast(pa.large_list(kind)) for chunk in column.chunks]
    return pa.chunked_array(chunks, pa.large_list(kind))
