"""Rows in flight: what a source gives a collator."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import chain
from operator import iadd, itemgetter
from typing import Any, TypeAlias

import numpy as np

from packhorse.arrays import TOKENS, Array, Ints, Ragged, as_ragged, offsets_of


@dataclass(frozen=True, slots=True)
class Loose:
    """Numbers from a file or from Python, which reach the model as float32 or int64.

    A bare array or ``Ragged`` is the user's own, and keeps its type.
    """

    numbers: Array | Ragged

    def __len__(self) -> int:
        return len(self.numbers)


class Gappy(list[Any]):
    """Values from a column of numbers that may have missing ones, though these rows may have none.

    ``dtype`` is the type of the whole column, where that is loose and these rows may not show it.
    """

    def __init__(self, values: Iterable[Any] = (), dtype: np.dtype[Any] | None = None) -> None:
        super().__init__(values)
        self.dtype = dtype


class Wordy(list[Any]):
    """Values from a column that is known to hold no numbers, though these rows may all be missing."""


class Uneven(Gappy):
    """Values from a ragged column, which has a mask even where these rows are of one length."""


Column: TypeAlias = Array | Ragged | Loose | list[Any]
Columns: TypeAlias = dict[str, Column]
Fetched: TypeAlias = Columns | list[Any]
"""Rows as columns, or as a list of whatever the user's code has made."""


@dataclass(frozen=True)
class Vocabulary:
    """What is known of the tokenizer behind a column of token ids."""

    size: int | None = None
    eos_id: int | None = None
    pad_id: int = 0
    """The padding token, else the end token, whether or not documents end with it, else 0."""
    name: str | None = None
    sample: str | None = None
    """A digest of some of its tokens, which tells two of one size apart."""
    splitting: str | None = None
    """A digest of the ids of some fixed texts, which tells two with the same tokens apart."""
    closing: tuple[int, ...] = ()
    """The ids that the tokenizer itself ends each document with, such as BERT's ``[SEP]``."""
    model: dict[str, Any] = field(default_factory=dict, hash=False)
    """What the ``config.json`` beside the tokenizer says of the architecture, under its own keys."""

    @property
    def identity(self) -> dict[str, Any]:
        """The facts that go into cache keys. The others are taken afresh from the tokenizer."""
        return {"size": self.size, "eos_id": self.eos_id, "pad_id": self.pad_id, "name": self.name}


@dataclass(slots=True)
class Trace:
    """What the engine learns while one batch is made.

    ``mark[0]`` is the draw that the user's code is at, or -1. In a worker process it is shared
    memory, and so can be read when the worker has died. ``alone`` is False on a worker thread, which
    must leave the global generators be.
    """

    mark: Any = field(default_factory=lambda: [-1])
    alone: bool = True
    times: dict[str, float] = field(default_factory=dict)
    lent: dict[int, Any] | None = None
    """The blocks that the Loader has opened for this batch."""
    needs_image: bool = True
    """False if it is known that no rank has an image in this step."""
    apart: bool = False
    """Whether the global generators are seeded for each row, and not once for the batch."""
    guard: Any = None
    """A lock to hold in the user's code, and the seconds spent waiting for it."""
    queued: float = 0.0

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of the user's, as this thread may call it."""
        return function if self.guard is None else partial(self._in_turn, function)

    def _in_turn(self, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        with self.guard:
            self.queued += time.perf_counter() - began
            return function(*arguments)

    def leave(self, stage: str, seconds: float) -> None:
        """A stage of the user's code has finished."""
        self.mark[0] = -1
        self.times[stage] = self.times.get(stage, 0.0) + seconds


@dataclass(slots=True)
class Visit:
    """Which visit of some rows this is: each row's position in the order of one epoch."""

    seed: int
    epoch: int
    draws: Ints
    trace: Trace | None = None
    resizable: bool = False
    """Whether the reader can take another number of rows than it asked for."""
    raw: bool = False
    """Whether the reader wants paths and class names, and not what is made of them."""
    stored: bool = False
    """Whether the reader wants a scan's voxels in their stored type."""
    mapped: bool = False
    """Whether the reader is a map, and so may see what the source only ``lends``."""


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


def shown(name: str, column: Column) -> Array | list[Any]:
    """A column as the user sees it: numbers of one shape as an array, and all else as a list."""
    numbers = column.numbers if isinstance(column, Loose) else column
    return numbers if isinstance(numbers, np.ndarray) else values_of(name, column)


def labels_in(column: Column) -> list[Any]:
    """One plain Python value for each row, as a dict takes for a key."""
    numbers = column.numbers if isinstance(column, Loose) else column
    if isinstance(numbers, np.ndarray):
        return list(numbers.tolist())
    values = numbers.split() if isinstance(numbers, Ragged) else numbers
    if any(hasattr(kind, "tolist") for kind in set(map(type, values))):
        return [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return values


def missing_in(column: Column) -> Array:
    """Which rows are None or NaN, or have such a thing among their numbers."""
    numbers = column.numbers if isinstance(column, Loose) else column
    if isinstance(numbers, Ragged):
        gaps = offsets_of(missing_in(numbers.values))
        return np.asarray(np.diff(gaps[numbers.offsets]) > 0)
    if isinstance(numbers, np.ndarray):
        return np.asarray((numbers != numbers).any(axis=tuple(range(1, numbers.ndim))))
    if set(map(type, numbers)) <= {int, float, bool, str, type(None)}:
        cells = np.array(numbers, object)
        return np.asarray(np.equal(cells, None) | (cells != cells))  # type: ignore[call-overload]
    return np.fromiter(map(has_gap, labels_in(numbers)), bool, len(numbers))


def blank_in(column: Column) -> Array:
    """The same, and those that are empty text, as an empty cell of a file is."""
    gaps = missing_in(column)
    if isinstance(column, list) and str in set(map(type, column)):
        gaps |= np.fromiter((type(cell) is str and not cell for cell in column), bool, len(column))
    return gaps


def has_gap(value: Any) -> bool:
    """Whether a value is missing, or is a list in which one is."""
    if isinstance(value, list | tuple):
        return any(map(has_gap, value))
    return value is None or (isinstance(value, float) and value != value)


def take_rows(column: Column, rows: Ints) -> Column:
    """Some rows of a column, of the same kind."""
    if isinstance(column, Loose):
        return Loose(take_rows(column.numbers, rows))  # type: ignore[arg-type]
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0)
    if isinstance(column, Ragged):
        return column.take(rows)
    if len(rows) > 1 and rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all():
        values: Sequence[Any] = column[rows[0] : rows[-1] + 1]
    else:
        values = itemgetter(*rows.tolist())(column) if len(rows) > 1 else [column[i] for i in rows]
    return type(column)(values, column.dtype) if isinstance(column, Gappy) else type(column)(values)


def join_columns(name: str, columns: Sequence[Column]) -> Column:
    """Columns end to end, with every value as it was."""
    if len(columns) < 2:
        return columns[0] if columns else []
    if set(map(type, columns)) == {Wordy}:  # Each copy of a list touches every value.
        return reduce(iadd, columns, Wordy())
    numbers: list[Any] = [each.numbers if isinstance(each, Loose) else each for each in columns]
    loose = {isinstance(each, Loose) for each in columns}
    if (whole := _joined_numbers(numbers, name == TOKENS)) is not None:
        if loose == {True}:
            return Loose(whole)
        if loose == {False} or name == TOKENS:
            return whole
    values = list(
        chain.from_iterable(c if isinstance(c, list) else values_of(name, c) for c in columns)
    )
    known = [each for each in columns if type(each) is not list or any(v is not None for v in each)]
    if known and all(isinstance(each, Wordy) for each in known):
        return Wordy(values)
    if not known or not all(isinstance(each, Loose | Gappy | Ragged) for each in known):
        return values
    arrays = [
        getattr(each, "values", each)
        for each, c in zip(numbers, columns, strict=True)
        if isinstance(c, Loose | Gappy)
    ]
    dtypes = [each.dtype for each in arrays if each.dtype is not None]
    kind = Uneven if any(isinstance(each, Ragged | Uneven) for each in numbers) else Gappy
    return kind(values, np.result_type(*dtypes) if dtypes else None)


def _joined_numbers(parts: list[Any], tokens: bool) -> Array | Ragged | None:
    """None unless they are all arrays, with one kind of number and rows that can be joined."""
    if not all(isinstance(part, np.ndarray | Ragged) for part in parts):
        return None
    flat = [part.values if isinstance(part, Ragged) else part for part in parts]
    kinds = {array.dtype.kind.replace("u", "i") if tokens else array.dtype.kind for array in flat}
    if len(kinds) > 1:
        return None
    if {type(part) for part in parts} == {np.ndarray} and len({p.shape[1:] for p in parts}) == 1:
        return np.concatenate(parts)
    if any(isinstance(part, np.ndarray) and part.ndim < 2 for part in parts):
        return None
    ragged = [as_ragged(part) for part in parts]
    if len({each.values.shape[1:] for each in ragged}) > 1:
        return None
    values = np.concatenate([each.values[each.offsets[0] : each.offsets[-1]] for each in ragged])
    return Ragged(values, offsets_of(np.concatenate([each.lengths() for each in ragged])))


def bulk_of(column: Column) -> int:
    """How many numbers a column holds, or characters or bytes. Any other value counts as one."""
    numbers = column.numbers if isinstance(column, Loose) else column
    if not isinstance(numbers, list):
        return int(numbers.values.size if isinstance(numbers, Ragged) else numbers.size)
    sized = set(map(type, numbers)) <= {str, bytes, type(None)}
    return sum(map(len, filter(None, numbers))) if sized else len(numbers)


def count_of(fetched: Fetched) -> int:
    """The number of rows."""
    return len(fetched if isinstance(fetched, list) else next(iter(fetched.values()), ()))


def rows_of(fetched: Fetched) -> list[Any]:
    """The rows in a list. Columns make one dict for each."""
    if isinstance(fetched, list):
        return fetched
    values = [values_of(name, column) for name, column in fetched.items()]
    return [dict(zip(fetched, row, strict=True)) for row in zip(*values, strict=True)]
