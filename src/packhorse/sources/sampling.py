"""Facts about columns that no type states, and that only a sample of the rows can show.

Each sample is fixed by the source alone, so every worker and rank finds the same facts. It is smaller
where reading runs the user's code, and no row is read where the schema has the answer.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import listing
from packhorse.sources.base import Source, from_first_row, read_unplanned
from packhorse.sources.columns import (
    Column,
    Columns,
    RaggedValues,
    UntypedNumbers,
    plain_values,
    rows_of,
    values_of,
)
from packhorse.sources.schema import IMAGES, LABELS, MASKS, Role
from packhorse.sources.visit import Visit
from packhorse.util.arrays import TOKENS, Array, Ints, Ragged, is_array, size_of

ColumnPath: TypeAlias = tuple[Any, ...]
"""The keys and indices that lead from a batch to one of its arrays."""
SAMPLE_ROWS, FEW_ROWS = 64, 16
"""The size of a sample, and its size if the user's code makes the rows."""
_STRETCHES, _STRETCH_ROWS, _MOST_BYTES, _MOST_FAULTS = 64, 1024, 4 << 20, 4
_PER_TOKEN_NAME = re.compile("token|mask|weight|label|log_?p|advantage", re.IGNORECASE)


def _first_row(source: Source, names: list[str] | None) -> Columns:
    return from_first_row(source, lambda row: read_unplanned(source, row, names))


def first_rows(source: Source, names: list[str], most: int = SAMPLE_ROWS) -> list[dict[str, Any]]:
    """Read some columns of the first rows, without any row that the user's code fails on."""
    rows = np.arange(min(len(source), most, FEW_ROWS if source.info.user_code else most))
    if not source.info.user_code:
        return (
            rows_of(source.read(rows, names, Visit(0, 0, rows, undecoded=True)))
            if len(rows)
            else []
        )
    found = []
    for row in rows:
        with contextlib.suppress(Exception):  # Its batch will raise that, or skip the row.
            found += rows_of(read_unplanned(source, np.array([row]), names))
    return found


def read_stretches(source: Source, name: str) -> Iterator[tuple[Ints, Column]]:
    """Yield all rows with one column, or evenly spaced stretches if they are many or costly."""
    size, number = (1, 4) if source.info.user_code else (_STRETCH_ROWS, _STRETCHES)
    for start in range(0, len(source), max(size, -(-len(source) // number))):
        rows = np.arange(start, min(start + size, len(source)))
        rows = rows[np.cumsum(source.arrow.sizes(rows)) <= _MOST_BYTES]
        try:
            found = read_unplanned(source, rows, [name])[name]
        except Exception:
            if not source.info.user_code:
                raise
            continue  # Its batch will raise that, or skip the row.
        yield rows, found


def _is_scalar(source: Source, name: str) -> bool:
    """Return whether the schema rules out lists. That of the user's code has seen only one row."""
    return not source.info.user_code and source.schema[name].is_scalar


def has_text(source: Source, name: str) -> bool:
    """Return whether a column begins with text."""
    if _is_scalar(source, name) and not np.issubdtype(source.schema[name].dtype, np.str_):
        return False
    return any(isinstance(value, str) for value in plain_values(_first_row(source, [name])[name]))


def is_samples(source: Source) -> bool:
    """Return whether the rows are samples: they have labels for their tokens, or lists of images."""
    schema = source.schema
    if source.info.about.chat is not None and (LABELS in schema or not len(source)):
        return True
    names = [name for name in (LABELS, IMAGES) if name in schema]
    if not names or not len(source) or (names == [LABELS] and _is_scalar(source, LABELS)):
        return False
    first = _first_row(source, names)
    return any(
        isinstance(value, list | tuple) or np.ndim(value) > 0 or (name == IMAGES and value is None)
        for name in names
        for value in values_of(name, first[name])
    )


def is_prompts(source: Source) -> bool:
    """Return whether the rows are prompts for generation, to which no map has added what is learned."""
    chat = source.info.about.chat
    return chat is not None and chat.generation and not {LABELS, *MASKS} & {*source.schema.names}


def has_unshifted_labels(source: Source) -> bool:
    """Return whether the labels are targets, tags or masked tokens, and not the next tokens."""
    about = source.info.about
    return LABELS in source.schema and bool(LABELS in about.tokenized or about.never_masked)


def has_lists(source: Source, name: str) -> bool:
    """Return whether a column begins with a list or an array."""
    return not _is_scalar(source, name) and _begins_with_list(_first_row(source, [name])[name])


def _bare(column: Column) -> Array | Ragged | list[Any]:
    return column.numbers if isinstance(column, UntypedNumbers) else column


def _begins_with_list(column: Column) -> bool:
    values = _bare(column)
    if isinstance(values, Ragged | RaggedValues):
        return True
    return any(isinstance(v, list) or (is_array(v) and v.ndim > 0) for v in values[:1])


def sound_columns(source: Source) -> list[str]:
    """Return the columns of sound in the order in which they were decoded."""
    return [name for name in source.info.about.rates if name in source.schema]


def length_column(source: Source, needed: bool = True) -> str | None:
    """Return the column whose lengths matter: the token ids, else the sound, else the ragged one."""
    if TOKENS in source.schema:
        return TOKENS
    if sounds := sound_columns(source):
        return sounds[0]
    if made := [name for name in source.info.about.tokenized if name in source.schema]:
        return made[-1]
    columns = _first_row(source, None) if source.schema.names else {}
    lists = [name for name, column in columns.items() if _begins_with_list(column)]
    found = [name for name in lists if isinstance(_bare(columns[name]), Ragged)] or lists
    if len(found) == 1:
        return found[0]
    if not needed:
        return None
    raise DataError(
        f"This needs one column of sequences, found {listing(lists)}. For text, call "
        ".tokenize(tokenizer) first. To choose a column, or to give the lengths, use "
        ".bucket(size, lengths=)."
    )


def list_length(value: Any) -> int | None:
    """Return the length of a list of numbers or of such lists, and None for any other value."""
    if is_array(value):
        return len(value) if value.ndim and getattr(value.dtype, "kind", "f") in "biuf" else None
    if not isinstance(value, list | tuple):
        return None
    first = next((item for item in value if item is not None), 0)
    return len(value) if isinstance(first, Real | np.bool_) or list_length(first) else None


def per_token_columns(source: Source, known: Iterable[str], whole: bool = True) -> list[str]:
    """Return the columns beyond the ``known`` that have a value for each token, or for each target.

    The rows are not ``whole`` if they are one window of a longer stream.
    """
    known = {TOKENS, *known}
    names = [n for n in source.schema.names if n not in known and not _is_scalar(source, n)]
    if names and (first := first_rows(source, names, 1)):
        names = [n for n in names if first[0][n] is None or list_length(first[0][n]) is not None]
    rows, found = first_rows(source, [TOKENS, *names]) if names else [], []
    for name in names:
        present = (row for row in rows if row[name] is not None)
        sizes = {(list_length(row[name]), list_length(row[TOKENS])) for row in present}
        short_by = {None if size is None else tokens - size for size, tokens in sizes if tokens}
        # Where lengths don't vary, a few rows may agree by chance. A column that has a value for
        # each target is one short.
        varied = len(sizes) > 1
        certain = varied or whole or len(rows) >= FEW_ROWS
        if (short_by == {0} and certain) or (short_by == {1} and varied):
            found.append(name)
    return found


class ImpliedMask:
    """Stands in a sampled row for the mask of a column that is ragged by its type."""


@dataclass
class ColumnShapes:
    """What a sample shows of the columns that hold lists: which are ragged, and which go together."""

    declared: tuple[str | int, ...] = ()
    """The columns, or the parts of tuples, that the user calls ragged."""
    sampled: bool = True
    """False if no row could be looked at, so that only the declared columns are ragged."""
    lengths: dict[ColumnPath, dict[int, int]] = field(default_factory=dict)
    """The length of each column of lists, by the number of the row."""
    ragged: set[ColumnPath] = field(default_factory=set)
    empty: dict[ColumnPath, Array] = field(default_factory=dict)
    """For each column of lists, an array of its type with no entries."""
    ends: list[tuple[int, int]] = field(default_factory=list)
    """The first and the last token id of each row."""
    time_last: set[str] = field(default_factory=set)
    """The columns of features whose length is that of their last axis, such as (80, T)."""
    _features: dict[str, dict[int, tuple[int, ...]]] = field(default_factory=dict)
    """The shape of each column of floats that has several axes, by the number of the row."""

    def aligned_with(self, name: str) -> list[str]:
        """Return the other columns that have a value for each entry of one."""
        if not self.sampled:
            return [each for each in MASKS if name == TOKENS and each not in self.declared]
        target = self.lengths.get((name,), {})
        return [
            path[0]
            for path, lengths in self.lengths.items()
            if len(path) == 1 and path[0] not in (name, *self.declared)
            if lengths.items() <= target.items() and any(lengths.values())
        ]

    def is_doubtful(self, name: str) -> bool:
        """Return whether a column as long as the token ids may as well be a vector of that size."""
        fixed = len(set(self.lengths.get((name,), {}).values())) == 1 and (name,) not in self.ragged
        floats = (name,) in self.empty and self.empty[name,].dtype.kind == "f"
        return fixed and floats and not _PER_TOKEN_NAME.search(name)

    def has_own_lengths(self, name: str) -> bool:
        """Return whether a column was seen not to have one value for each token."""
        return (name,) in self.lengths and name not in self.aligned_with(TOKENS)

    def _add(self, number: int, row: Any) -> None:
        for path, part in parts_in(row):
            if may_be_ids(part):
                self.lengths.setdefault(path, {})[number] = len(part[0])
                if isinstance(part, np.ndarray):
                    self.empty[path] = part[0, :0].copy()
                if len(set(self.lengths[path].values())) > 1:
                    self.ragged.add(path)
        for holder, key, path in sequences_in(row):
            column = holder[key]
            lengths = self.lengths.setdefault(path, {})
            lengths[number] = len(column[0])
            if len(path) == 1 and getattr(column, "ndim", 0) > 2 and "float" in str(column.dtype):
                self._features.setdefault(key, {})[number] = tuple(column.shape[1:])
            if isinstance(column, np.ndarray):
                self.empty[path] = column[0, :0].copy()
            if isinstance(holder.get(f"{key}_mask"), ImpliedMask) or len(set(lengths.values())) > 1:
                self.ragged.add(path)
            if path == (TOKENS,) and lengths[number] and np.ndim(column) == 2:
                self.ends.append((int(column[0][0]), int(column[0][-1])))

    def _find_time_axes(self, source: Source) -> None:
        """Find the features that vary along their last axis alone, and measure them along it."""
        for name, shapes in self._features.items():
            varies = len({shape[:-1] for shape in shapes.values()}) == 1 < len({*shapes.values()})
            if varies and source.schema[name].role in (Role.PLAIN, Role.SOUND):
                self.time_last.add(name)
            if name in self.time_last:
                self.lengths[name,] = {number: shape[-1] for number, shape in shapes.items()}
                self.ragged.add((name,))


def sample_shapes(
    source: Source,
    declared: tuple[str | int, ...],
    batch_of: Callable[[Ints], Any],
    time_last: tuple[str, ...] = (),
) -> ColumnShapes:
    """Find the shapes of columns from rows far apart. ``batch_of`` makes a batch of one row."""
    shapes, size, faults = ColumnShapes(declared, time_last=set(time_last)), 0, 0
    try:
        total = len(source) if source.blocks.opener is None else 0
    except Exception:  # The stream will raise that when it is read.
        return shapes
    most = FEW_ROWS if source.info.user_code else SAMPLE_ROWS
    # Rows far apart show more, unless each would have a block decoded for it.
    step = max(1, total // most) if source.blocks.bounds is None else 1
    for count, start in enumerate(range(0, total, step)[:most]):
        number = start + count * (count + 1) // 2 % step  # Rows may repeat with any period.
        try:
            row = batch_of(np.array([number]))
            shapes._add(number, row)
        except Exception:  # Its batch will raise that, or skip the row.
            if (faults := faults + 1) == _MOST_FAULTS:
                break
            continue
        size += size_of(row)
        if not shapes.lengths or (size > _MOST_BYTES and count > faults):
            break
    shapes._find_time_axes(source)
    return shapes


def is_blank(column: Any) -> bool:
    """Return whether a column is a list of empty lists, which show no type."""
    return type(column) is list and all(type(row) is list and not row for row in column)


def may_be_ids(part: Any) -> bool:
    """Return whether a stacked part of tuples has a list of whole numbers in each row.

    Bytes are left out, as they are mostly pixels.
    """
    if type(part) is not np.ndarray:
        return is_blank(part)
    return part.ndim == 2 and part.dtype.kind in "iu" and part.itemsize > 1


def parts_in(values: Any, path: ColumnPath = ()) -> Iterator[tuple[ColumnPath, Any]]:
    """Yield each part of a batch of tuples, dataclasses or bare values, after its path."""
    if isinstance(values, tuple):
        for at, item in enumerate(values):
            yield from parts_in(item, (*path, at))
    elif hasattr(values, "__dataclass_fields__") and not isinstance(values, Ragged):
        for each in dataclasses.fields(values):
            yield from parts_in(getattr(values, each.name), (*path, each.name))
    elif not isinstance(values, dict):
        yield path, values


def has_sequences(values: Any) -> bool:
    """Return whether a batch, padded or not yet, has a column that could have a mask."""
    return next(sequences_in(values), None) is not None


def sequences_in(
    values: Any, path: ColumnPath = ()
) -> Iterator[tuple[dict[Any, Any], Any, ColumnPath]]:
    """Yield each column of a batch that could have a mask: its dict, its key and its path."""
    if isinstance(values, dict):
        for key, item in values.items():
            if type(item) is np.ndarray:
                if item.ndim > 1:
                    yield values, key, (*path, key)
            elif getattr(item, "ndim", 0) > 1 or isinstance(item, Ragged) or is_blank(item):
                yield values, key, (*path, key)
            elif not isinstance(item, list):
                yield from sequences_in(item, (*path, key))
    elif isinstance(values, tuple):
        for at, item in enumerate(values):
            if type(item) is not np.ndarray:
                yield from sequences_in(item, (*path, at))
    elif dataclasses.is_dataclass(values):
        for each in dataclasses.fields(values):
            yield from sequences_in(getattr(values, each.name), (*path, each.name))
