"""Rows in flight: what a source gives a collator."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from packhorse.arrays import TOKENS, Array, Ints, Ragged


@dataclass(frozen=True, slots=True)
class Loose:
    """Numbers from a file or from Python, which reach the model as float32 or int64.

    A bare array or ``Ragged`` is the user's own, and keeps its type.
    """

    numbers: Array | Ragged

    def __len__(self) -> int:
        return len(self.numbers)


class Gappy(list[Any]):
    """Values from a column of numbers that has missing ones, though these rows may have none."""


Column: TypeAlias = Array | Ragged | Loose | list[Any]
Columns: TypeAlias = dict[str, Column]


@dataclass(frozen=True)
class Vocabulary:
    """What is known of the tokenizer behind a column of token ids."""

    size: int | None = None
    eos_id: int | None = None
    pad_id: int = 0
    name: str | None = None


@dataclass(slots=True)
class Visit:
    """Which visit of some rows this is: each row's position in the order of one epoch."""

    seed: int
    epoch: int
    draws: Ints


def values_of(name: str, column: Column) -> list[Any]:
    """One value for each row: token ids as int64 arrays, and all else as it was given."""
    if isinstance(column, list):
        return list(column)
    numbers = column.numbers if isinstance(column, Loose) else column
    if isinstance(numbers, Ragged):
        if name == TOKENS and numbers.values.dtype.kind in "iu":
            return Ragged(numbers.values.astype(np.int64), numbers.offsets).split()
        rows = numbers.split()
        return list(map(np.ndarray.tolist, rows)) if isinstance(column, Loose) else rows
    return numbers.tolist() if isinstance(column, Loose) else list(numbers)


def rows_of(columns: Columns) -> list[dict[str, Any]]:
    """One dict for each row."""
    values = [values_of(name, column) for name, column in columns.items()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
