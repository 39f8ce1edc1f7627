"""The Arrow types that a store holds, and the one type that parts of different types share."""

import json
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.store.values import JSON, as_json, is_json, to_python
from packhorse.util.arrays import TOKENS, id_type, offsets_of

_KEEP_TYPE = b"packhorse.keep_type"
_PLAIN = (pa.large_string(), pa.bool_(), pa.float32(), pa.float64(), pa.null())


def canonical(kind: pa.DataType) -> pa.DataType:
    """Return the type that values of ``kind`` are stored as: 64-bit offsets, and no dictionaries."""
    if isinstance(kind, pa.FixedShapeTensorType):
        inner = canonical(kind.value_type)
        for axis in reversed(kind.permutation or range(len(kind.shape))):
            inner = pa.list_(inner, kind.shape[axis])
        return inner if kind.shape else canonical(kind.storage_type)
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if isinstance(kind, pa.BaseExtensionType):
        return JSON if kind == JSON else canonical(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return canonical(kind.value_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind):
        return pa.large_binary()
    if types.is_map(kind):
        entry = [("key", canonical(kind.key_type)), ("value", canonical(kind.item_type))]
        return pa.large_list(pa.struct(entry))
    if types.is_fixed_size_list(kind):
        return pa.list_(canonical(kind.value_type), kind.list_size)
    if types.is_struct(kind):
        return pa.struct([(field.name, canonical(field.type)) for field in kind])
    if hasattr(kind, "value_field"):
        return pa.large_list(canonical(kind.value_type))
    return kind


def column_type(kind: pa.DataType) -> pa.DataType:
    """Return the canonical type of a whole column. One with JSON among plain values is all JSON."""
    if not kind.num_fields:
        return JSON if isinstance(kind, pa.JsonType) else canonical(kind)
    leaves = list(_leaves(kind))
    marked = [isinstance(each, pa.JsonType) for each in leaves]
    plain = [canonical(each) in _PLAIN or types.is_integer(each) for each in leaves]
    return JSON if any(marked) and all(map(operator.or_, marked, plain)) else canonical(kind)


def _leaves(kind: pa.DataType) -> Iterator[pa.DataType]:
    if types.is_struct(kind) or hasattr(kind, "value_field"):
        for number in range(kind.num_fields):
            yield from _leaves(kind.field(number).type)
    else:
        yield kind


def json_of(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert an array to JSON text, given its type ``kind``, whose ``column_type`` is JSON."""
    if isinstance(kind, pa.JsonType):
        texts = getattr(array, "storage", array)
        return pa.ExtensionArray.from_storage(JSON, texts.cast(pa.large_string()))

    def parsed(kind: pa.DataType, value: Any) -> Any:
        if isinstance(value, dict):
            return {each.name: parsed(each.type, value[each.name]) for each in kind}
        if isinstance(value, list):
            return [parsed(kind.value_type, item) for item in value]
        return json.loads(value) if value is not None and isinstance(kind, pa.JsonType) else value

    try:
        return as_json([parsed(kind, value) for value in array.to_pylist()])
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"A value of the type {kind} is no JSON ({error}). Leave its column out with columns=."
        ) from None


def expand_encodings(array: pa.Array) -> pa.Array:
    """Turn tensors into nested lists and expand runs, so that a cast can make an array canonical."""
    kind = array.type
    if not _is_encoded(kind):
        return array
    if types.is_run_end_encoded(kind):
        return expand_encodings(pc.run_end_decode(array))
    gaps = array.is_null() if array.null_count else None
    if types.is_struct(kind):
        return pa.StructArray.from_arrays(
            list(map(expand_encodings, array.flatten())), kind.names, mask=gaps
        )
    if not isinstance(kind, pa.FixedShapeTensorType):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        return pa.LargeListArray.from_arrays(
            offsets_of(lengths), expand_encodings(array.flatten()), mask=gaps
        )
    size, order = math.prod(kind.shape), kind.permutation or range(len(kind.shape))
    values = array.storage.values.slice(array.offset * size, len(array) * size)
    if list(order) != sorted(order):
        places = np.arange(len(values)).reshape(len(array), *kind.shape)
        values = values.take(places.transpose(0, *(axis + 1 for axis in order)).ravel())
    first, *rest = [kind.shape[axis] for axis in order] or [1]
    for width in reversed(rest):
        values = pa.FixedSizeListArray.from_arrays(values, width)
    return pa.FixedSizeListArray.from_arrays(values, first, mask=gaps)


def _is_encoded(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.FixedShapeTensorType) or types.is_run_end_encoded(kind):
        return True
    if types.is_struct(kind):
        return any(_is_encoded(field.type) for field in kind)
    return hasattr(kind, "value_field") and _is_encoded(kind.value_type)


def is_list(kind: pa.DataType) -> bool:
    """Return whether a canonical type is a list, of fixed length or not."""
    return bool(types.is_large_list(kind) or types.is_fixed_size_list(kind))


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Return the type that holds the values of two canonical types unchanged; at worst, JSON text."""
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    if is_list(first) and is_list(second):
        inner = common_type(first.value_type, second.value_type)
        return JSON if inner == JSON else pa.large_list(inner)
    for family in (types.is_integer, types.is_floating, types.is_timestamp, types.is_decimal):
        if family(first) and family(second):
            schemas = [pa.schema([("", first)]), pa.schema([("", second)])]
            try:
                return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            except pa.ArrowException:
                break
    return JSON


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return every column of the schemas, in order of first appearance, with its common type."""
    found: dict[str, pa.DataType] = {}
    kept = set()
    for schema in schemas:
        for field in schema:
            found[field.name] = common_type(
                found.get(field.name, pa.null()), column_type(field.type)
            )
            if keeps_type(field):
                kept.add(field.name)
    return pa.schema([field_of(name, kind, name in kept) for name, kind in found.items()])


def field_of(name: str, kind: pa.DataType, keep_type: bool) -> pa.Field:
    """Make a field. ``keep_type`` marks the user's own array, which reaches the model in its type."""
    return pa.field(name, kind, metadata={_KEEP_TYPE: b"1"} if keep_type else None)


def keeps_type(field: pa.Field) -> bool:
    """Return whether a field's values are to reach the model in the type that they have."""
    return _KEEP_TYPE in (field.metadata or {})


def holds_ids(kind: pa.DataType) -> bool:
    """Return whether a canonical type is a list of whole numbers."""
    return is_list(kind) and types.is_integer(kind.value_type)


def narrow_ids(table: pa.Table, vocabulary_size: int | None) -> pa.Table:
    """Cast a table's token ids to the narrowest type that holds them and their vocabulary."""
    if TOKENS not in table.column_names or not holds_ids(table[TOKENS].type):
        return table
    ids = pc.list_flatten(table[TOKENS])
    extremes = pc.min_max(ids).as_py()
    if (extremes["min"] or 0) < 0:
        return table
    largest = max(extremes["max"] or 0, (vocabulary_size or 1) - 1)
    kind = pa.large_list(pa.from_numpy_dtype(id_type(largest)))
    narrowed = table[TOKENS].cast(kind, safe=False)
    return table.set_column(table.column_names.index(TOKENS), TOKENS, narrowed)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give a table the columns and the types of a schema. A column that it lacks is null."""
    if table.schema == schema:
        return table
    present = set(table.column_names)
    columns = [
        pa.chunked_array([_cast(chunk, field) for chunk in table[field.name].chunks], field.type)
        if field.name in present
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _cast(array: pa.Array, field: pa.Field) -> pa.Array:
    if array.type == field.type:
        return array
    try:
        if field.type == JSON == column_type(array.type):
            return json_of(array, array.type)
        array = expand_encodings(array)
        if field.type != JSON:
            return array.cast(field.type)
        values = to_python(array)
        if all(map(is_json, values)):
            return as_json(values)
    except pa.ArrowException:
        pass
    raise DataError(
        f"Column {show(field.name)} holds {array.type} in some rows and another type in others, "
        "and no one type keeps both. Read the files apart, or leave the column out with columns=."
    )


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    """Join tables of any columns and types, end to end."""
    schema = common_schema(dict.fromkeys(table.schema.remove_metadata() for table in tables))
    return pa.concat_tables([conform(table, schema) for table in tables])
