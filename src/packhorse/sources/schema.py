"""The schema: each column's type, and its role, which says what the column means to a model.

A root takes the types from its files, and each operator states what it makes of them. Only for the
user's code are they inferred, from a row, by ``inferred``.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np

from packhorse.sources.columns import Column, Columns, UntypedNumbers
from packhorse.store.metadata import DatasetMetadata
from packhorse.util.arrays import TOKENS, Ragged, is_array, is_mask


class Role(Enum):
    """What a column means, which decides how it is padded, cut, packed and resized."""

    TOKENS = "token ids"
    LABELS = "labels"
    ATTENTION = "which tokens are not padding"
    LOSS_MASK = "which tokens are learned"
    ALIGNED = "a value for each token"
    SPELLING = "where each token is in the text"
    CLASS = "class ids"
    IMAGE = "an image"
    MASK = "a class id for each pixel or voxel"
    VOLUME = "voxels"
    SOUND = "sound"
    PLAIN = "anything else"


LABELS, ATTENTION, IMAGES = "labels", "attention_mask", "images"
SPANS = "image_spans"
"""The column that says at which token each image of a chat begins, and where it ends."""
CHOSEN = "chosen_length"
"""The column that says how many tokens of a preference pair belong to its chosen side."""
MASKS = ("completion_mask", "assistant_masks", "loss_mask", "response_mask")
"""The columns that say which tokens are learned, as TRL, verl and Megatron name them."""
OF_THE_TEXT = ("special_tokens_mask", "offset_mapping")
"""Columns of a tokenizer that only describe its tokens, and have no bearing on a model."""

_NAMED = {
    TOKENS: Role.TOKENS,
    LABELS: Role.LABELS,
    ATTENTION: Role.ATTENTION,
    **dict.fromkeys(("token_type_ids", "position_ids"), Role.ALIGNED),
    **dict.fromkeys(MASKS, Role.LOSS_MASK),
    **dict.fromkeys(OF_THE_TEXT, Role.SPELLING),
}
"""The names to which Transformers and its neighbours give a meaning."""

TEXT, BYTES, OBJECT = np.dtype(str), np.dtype(bytes), np.dtype(object)


@dataclass(frozen=True, slots=True)
class Field:
    """One column. Its ``dtype`` and ``ndim`` are None where only reading it would show them."""

    name: str
    role: Role = Role.PLAIN
    dtype: np.dtype[Any] | None = None
    """The type of its numbers, or else ``TEXT``, ``BYTES`` or ``OBJECT``."""
    ndim: int | None = None
    """The number of axes of one row's value, which is 1 for a list of token ids."""

    def named(self, name: str) -> "Field":
        """Return the column under another name. A role that comes with a name changes with it."""
        role = Role.PLAIN if self.role is _NAMED.get(self.name) else self.role
        return replace(
            self, name=name, role=_NAMED.get(name, Role.PLAIN) if role is Role.PLAIN else role
        )


class Schema:
    """The columns of a source, in order. Rows that are not dicts have none.

    >>> schema = Schema.of(["input_ids", "speech"], DatasetMetadata("clips", rates={"speech": 16000}))
    >>> schema["speech"].role, schema.having(Role.TOKENS)
    (<Role.SOUND: 'sound'>, ['input_ids'])
    """

    def __init__(self, fields: Iterable[Field]) -> None:
        self._fields = {field.name: field for field in fields}
        self.names = list(self._fields)

    @classmethod
    def of(cls, columns: Iterable[Field | str], about: DatasetMetadata) -> "Schema":
        """Give columns the roles that their names, or the classes and rates of ``about``, show."""
        fields = (each if isinstance(each, Field) else Field(each) for each in columns)
        return cls(_with_role(field, about) for field in fields)

    def __iter__(self) -> Iterator[Field]:
        return iter(self._fields.values())

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __getitem__(self, name: str) -> Field:
        """Return a column. One that only some rows of a stream have is known by its name alone."""
        return self._fields.get(name) or Field(name, _NAMED.get(name, Role.PLAIN))

    def having(self, *roles: Role) -> list[str]:
        """Return the names of the columns that have any of some roles."""
        return [field.name for field in self if field.role in roles]


def _with_role(field: Field, about: DatasetMetadata) -> Field:
    if field.role is not Role.PLAIN:
        return field
    if field.name in about.rates or field.name in about.classes:
        return replace(field, role=Role.SOUND if field.name in about.rates else Role.CLASS)
    return replace(field, role=_NAMED[field.name]) if field.name in _NAMED else field


def inferred(columns: Columns, about: DatasetMetadata, before: Schema | None = None) -> Schema:
    """Infer the schema of rows that were read, by the first value of each column.

    If a map has made them from the columns ``before``, an array or image keeps its role of media.
    """
    fields = [field_of(name, column) for name, column in columns.items()]
    for at, field in enumerate(fields if before is not None else ()):
        role = before[field.name].role  # type: ignore[index]
        if role in (Role.IMAGE, Role.MASK, Role.VOLUME) and (field.ndim or 0) > 1:
            fields[at] = replace(field, role=role)
    return Schema.of(fields, about)


def field_of(name: str, column: Column) -> Field:
    """Infer the type of a column that was read, by its first value."""
    values = column.numbers if isinstance(column, UntypedNumbers) else column
    if isinstance(values, Ragged):
        return Field(name, dtype=values.values.dtype, ndim=values.values.ndim)
    if isinstance(values, np.ndarray):
        return Field(name, dtype=values.dtype, ndim=values.ndim - 1)
    value, ndim = next(iter(values), None), 0
    while isinstance(value, list | tuple) and ndim < _DEEPEST:
        value, ndim = next(iter(value), None), ndim + 1
    if value is None:
        return Field(name, ndim=ndim or None)
    if hasattr(value, "getbands") and not ndim:
        return Field(name, Role.MASK if is_mask(value) else Role.IMAGE, OBJECT, 2)
    if is_array(value):  # The type of a tensor is not one of NumPy's.
        dtype = value.dtype if isinstance(value.dtype, np.dtype) else None
        return Field(name, dtype=dtype, ndim=ndim + len(value.shape))
    kind = next((kind for kind in _SCALARS if isinstance(value, kind)), object)
    return Field(name, dtype=np.dtype(kind), ndim=ndim)


_DEEPEST = 64
_SCALARS = (bool, int, float, str, bytes)
