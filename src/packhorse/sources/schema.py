"""The schema: each column's type, and its role, which says what the column means to a model.

A root takes the types from its files, and each operator states what it makes of them. Only for the
user's code are they inferred, from a row, by ``inferred``. The table ``_ROLES`` says how batches
treat each role. What no type can say, such as whether lists vary in length, is in ``sampling.py``.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, Flag, auto
from typing import Any

import numpy as np

from packhorse.sources.columns import Column, Columns, UntypedNumbers
from packhorse.store.metadata import DatasetMetadata
from packhorse.util.arrays import IGNORE, TOKENS, Ragged, is_array, is_mask


class Role(Enum):
    """What a column means, which decides how it is padded, cut, packed and resized."""

    TOKENS = "token ids"
    LABELS = "labels"
    TARGETS = "labels that are moved on by one"
    ATTENTION = "which tokens are not padding"
    LOSS_MASK = "which tokens are learned"
    ALIGNED = "a value for each token"
    SPELLING = "where each token is in the text"
    IMAGE_LIST = "the images of a sample, or where they are among its tokens"
    CLASS = "class ids"
    IMAGE = "an image"
    MASK = "a class id for each pixel or voxel"
    BOXES = "x0, y0, x1, y1 of each object, in pixels of the row's image"
    VOLUME = "voxels"
    SOUND = "sound"
    PLAIN = "anything else"


LABELS, ATTENTION, IMAGES = "labels", "attention_mask", "images"
SPANS = "image_spans"
"""The column that says at which token each image of a chat begins, and where it ends."""
WEIGHTS = "weights"
"""The column that says how much each token of a chat counts in the loss."""
CHOSEN = "chosen_length"
"""The column that says how many tokens of a preference pair belong to its chosen side."""


class Treatment(Flag):
    """What batches do with a column because of its role.

    A column with none of these is padded with 0 and gets a mask if it is ragged, is cut with the token
    ids if a sample shows it to have a value for each, and is in no pack.
    """

    MODEL_INPUT = auto()
    """It must have a value for each token, so it is cut and padded with them and gets no mask."""
    LABEL = auto()
    """Beside token ids, it is padded with the label that losses leave out."""
    DECIDES_LOSS = auto()
    """It says what is learned, so a batch can't do without it if only some rows have it."""
    IN_DOCUMENTS = auto()
    """Packs and windows of documents are made from it."""
    IN_SAMPLES = auto()
    """Packs of samples, which are rows with labels or images, are made from it."""
    DISPENSABLE = auto()
    """It has no bearing on a model, so batches may lack it though it has a value for each token."""


_LEARNED_FROM = Treatment.DECIDES_LOSS | Treatment.IN_DOCUMENTS | Treatment.IN_SAMPLES
_ROLES = {
    Role.TOKENS: ((TOKENS,), _LEARNED_FROM),
    Role.ATTENTION: ((ATTENTION,), _LEARNED_FROM | Treatment.MODEL_INPUT),
    Role.ALIGNED: (("token_type_ids", "position_ids"), Treatment.MODEL_INPUT),
    Role.LOSS_MASK: (
        ("completion_mask", "assistant_masks", "loss_mask", "response_mask"),
        _LEARNED_FROM,
    ),
    Role.LABELS: ((LABELS,), Treatment.LABEL | Treatment.DECIDES_LOSS | Treatment.IN_SAMPLES),
    Role.TARGETS: (("shift_labels", "targets"), Treatment.LABEL),
    Role.IMAGE_LIST: ((IMAGES, SPANS), Treatment.IN_SAMPLES),
    Role.SPELLING: (("special_tokens_mask", "offset_mapping"), Treatment.DISPENSABLE),
}
"""For each role that comes with a name: the names that Transformers, TRL, verl and Megatron give it,
and how batches treat it. A model knows its inputs by name, so in a batch the name decides, even for a
column to which its source gives another role, such as class ids that are called "labels".
"""
_NAMED = {name: role for role, (names, _) in _ROLES.items() for name in names}


def _treated_as(treatment: Treatment) -> tuple[str, ...]:
    return tuple(name for name, role in _NAMED.items() if treatment in _ROLES[role][1])


# The table is read once here, so that making a batch costs no call for each column.
MODEL_INPUTS = _treated_as(Treatment.MODEL_INPUT)
LABEL_COLUMNS = _treated_as(Treatment.LABEL)
LOSS_COLUMNS = _treated_as(Treatment.DECIDES_LOSS)
DOCUMENT_COLUMNS = _treated_as(Treatment.IN_DOCUMENTS)
SAMPLE_COLUMNS = _treated_as(Treatment.IN_SAMPLES)
DISPENSABLE_COLUMNS = _treated_as(Treatment.DISPENSABLE)
MASKS = _ROLES[Role.LOSS_MASK][0]


def masks_in(names: Iterable[str]) -> list[str]:
    """Return the columns, among some, that say which tokens are learned."""
    return [name for name in names if name in MASKS]


def types_column(name: str) -> str:
    """Return the name of the token types that go with a column of token ids."""
    return "token_type_ids" if name == TOKENS else f"{name}_token_type_ids"


def fill_of(name: str, rows: Ragged, with_tokens: bool = True) -> int:
    """Return the value that pads a column. Away from the token ids, only "labels" are labels."""
    is_label = name in LABEL_COLUMNS if with_tokens else name == LABELS
    return IGNORE if is_label and rows.values.dtype.kind in "iu" else 0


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

    @property
    def is_scalar(self) -> bool:
        """Whether each row is known to hold a single number or text."""
        return self.ndim == 0 and self.dtype is not None and self.dtype.kind in "biufUS"

    @property
    def is_multi_hot(self) -> bool:
        """Whether each row holds a float for each class, which is 1 if it has that tag."""
        floats = self.dtype is not None and self.dtype.kind == "f"
        return self.role is Role.CLASS and self.ndim == 1 and floats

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
    if field.name in about.normalized and field.ndim == 3:
        return replace(field, role=Role.IMAGE)
    if field.name in about.boxes:
        return replace(field, role=Role.BOXES)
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
