"""The one form in which a column of several sources is given, whichever of them a batch is from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.sources.base import Source, from_first_row, read_unplanned
from packhorse.sources.columns import Column, NullableValues, RaggedValues, UntypedNumbers
from packhorse.sources.schema import Field, Role, field_of
from packhorse.util.arrays import TOKENS, Ragged, as_ragged

_KINDS = dict.fromkeys("iuf", "numbers") | {"b": "bools", "U": "text", "S": "bytes"}


@dataclass(frozen=True)
class CommonForm:
    """A column's field, and what its numbers are converted to where the sources differ."""

    field: Field
    dtype: np.dtype[Any] | None = None
    untyped: bool = False
    """Whether some source's numbers come from a file, so that all reach the model as those do."""
    ragged: bool = False

    @classmethod
    def of(cls, parts: Mapping[str, Source], name: str) -> "CommonForm":
        """Find the form from each source's schema and first row, and refuse what has none."""
        parts_with_rows = {key: part for key, part in parts.items() if len(part)}
        if not parts_with_rows:
            return cls(next(iter(parts.values())).schema[name])
        firsts = {
            key: from_first_row(part, partial(read_unplanned, part, columns=[name]))[name]
            for key, part in parts_with_rows.items()
        }
        fields = {key: _known(parts[key].schema[name], first) for key, first in firsts.items()}
        _check_alike(name, {key: each.role.value for key, each in fields.items()}, "plain values")
        _check_alike(name, {key: _kind(fields[key], first) for key, first in firsts.items()})
        field = next((each for each in fields.values() if each.dtype is not None), None)
        if field is None or field.dtype is None or field.dtype.kind not in "biuf":
            return cls(field or next(iter(fields.values())))
        dtypes = {each.dtype for each in fields.values() if each.dtype is not None}
        dtype = np.result_type(*dtypes)
        if dtype.kind == "f" and all(each.kind in "iu" for each in dtypes):  # No int holds both.
            _check_alike(
                name, {key: each.dtype and each.dtype.name for key, each in fields.items()}
            )
        arrays = {key: _bare(first) for key, first in firsts.items()}
        shapes = {key: a.shape[1:] for key, a in arrays.items() if isinstance(a, np.ndarray)}
        ragged = any(isinstance(each, Ragged | RaggedValues) for each in arrays.values())
        if dtype.kind == "f" and field.role is Role.PLAIN and not ragged:
            _check_alike(name, {key: f"arrays of shape {shape}" for key, shape in shapes.items()})
        untyped = name != TOKENS and any(
            isinstance(first, UntypedNumbers | NullableValues) for first in firsts.values()
        )
        ragged = ragged or (field.ndim == 1 and len(set(shapes.values())) > 1)
        return cls(replace(field, dtype=dtype), dtype, untyped, ragged)

    def convert(self, column: Column) -> Column:
        """Bring some rows of one source into this form."""
        if self.dtype is None:
            return column
        numbers = _bare(column)
        if isinstance(numbers, list):
            if isinstance(column, NullableValues) and column.dtype is not None:
                kind = RaggedValues if self.ragged else type(column)
                return kind(column, self._wider(column.dtype))
            fitting = {type(None), int, float} if self.dtype.kind == "f" else {type(None)}
            loose = type(column) is list and set(map(type, numbers)) <= fitting
            return NullableValues(numbers, self.dtype) if loose else column
        if self.ragged and isinstance(numbers, np.ndarray) and numbers.ndim > 1:
            numbers = as_ragged(numbers)
        if isinstance(numbers, Ragged):
            values = numbers.values.astype(self._wider(numbers.values.dtype), copy=False)
            numbers = Ragged(values, numbers.offsets)
        else:
            numbers = numbers.astype(self._wider(numbers.dtype), copy=False)
        return UntypedNumbers(numbers) if self.untyped else numbers

    def _wider(self, found: np.dtype[Any]) -> np.dtype[Any]:
        """Return a type that loses nothing, as a map may give another than in its first row."""
        return np.result_type(found, self.dtype)


def _bare(column: Column) -> Any:
    return column.numbers if isinstance(column, UntypedNumbers) else column


def _known(field: Field, first: Column) -> Field:
    """Return a field, with the type of its first value if the schema has none."""
    if field.dtype is not None:
        return field
    found = field_of(field.name, first)
    return replace(field, dtype=getattr(first, "dtype", None) or found.dtype, ndim=found.ndim)


def _kind(field: Field, first: Column) -> str | None:
    """Say what a column holds, in words that differ only if two can't be mixed. None is unknown."""
    if field.dtype is None:
        return None
    value = first[0] if isinstance(first, list) else None
    if hasattr(value, "getbands"):
        return "masks" if field.role is Role.MASK else f"images of mode {value.mode}"  # type: ignore[union-attr]
    kind = _KINDS.get(field.dtype.kind)
    if kind is None:
        return None if value is None else f"values of the type {type(value).__name__}"
    if kind == "numbers" and (field.ndim or 0) > 1:  # Pixels of 0 to 255 are not those of 0 to 1.
        kind = "floats" if field.dtype.kind == "f" else "whole numbers"
    return "lists of " * (field.ndim or 0) + kind


def _check_alike(name: str, kinds: Mapping[str, str | None], plain: str = "") -> None:
    found = {
        plain if kind == Role.PLAIN.value else kind: key for key, kind in kinds.items() if kind
    }
    if len(found) > 1:
        (one, first), (other, second), *_ = found.items()
        raise PipelineError(
            f"Column {show(name)} holds {one} in {first}, and {other} in {second}. Read and prepare "
            "them alike, as with the same types=, or leave it out with .remove_columns()."
        )
