"""What a pipeline's rows are like, so that the keys of a batch do not depend on which rows it got.

One batch can't tell whether a column varies in length, or has a value for each token: its rows may
agree by chance. So both are read from a sample, which is the same for every worker and rank.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from packhorse.collate.stack import numbers_of, stack_rows
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.base import Source, as_columns
from packhorse.sources.randomness import seeded
from packhorse.sources.schema import MASKS
from packhorse.sources.steps import Place
from packhorse.sources.visit import Trace, Visit
from packhorse.util.arrays import TOKENS, Array, Ragged, is_array, size_of

Path: TypeAlias = tuple[Any, ...]
"""The keys and indices that lead from a batch to one of its arrays."""
_ROWS, _USERS_ROWS, _FAULTS, _BYTES = 64, 16, 4, 4 << 20
_OF_TOKENS = re.compile("token|mask|weight|label|log_?p|advantage", re.IGNORECASE)


@dataclass
class ColumnShapes:
    """The sequences in the sampled rows. ``declared`` names columns that the user calls ragged."""

    declared: tuple[str, ...] = ()
    sampled: bool = True
    """False if no row could be looked at, so that only the declared columns are ragged."""
    lengths: dict[Path, dict[int, int]] = field(default_factory=dict)
    """Each one's length, by the number of the row."""
    ragged: set[Path] = field(default_factory=set)
    empty: dict[Path, Array] = field(default_factory=dict)
    """An array of each one's type with no entries."""
    ends: list[tuple[int, int]] = field(default_factory=list)
    """The first and the last token id of each row."""

    def beside(self, name: str) -> list[str]:
        """The other columns that have a value for each entry of one."""
        if not self.sampled:
            return [each for each in MASKS if name == TOKENS and each not in self.declared]
        own = self.lengths.get((name,), {})
        return [
            path[0]
            for path, lengths in self.lengths.items()
            if len(path) == 1 and path[0] not in (name, *self.declared)
            if lengths.items() <= own.items() and any(lengths.values())
        ]

    def is_doubtful(self, name: str) -> bool:
        """Whether a column that is as long as the token ids may as well be a vector of that size."""
        fixed = len(set(self.lengths.get((name,), {}).values())) == 1 and (name,) not in self.ragged
        floats = (name,) in self.empty and self.empty[name,].dtype.kind == "f"
        return fixed and floats and not _OF_TOKENS.search(name)

    def has_own_lengths(self, name: str) -> bool:
        """Whether a column was seen not to have one value for each token."""
        return (name,) in self.lengths and name not in self.beside(TOKENS)

    def steady(self, values: Any, place: Place, settled: tuple[str, ...] = ()) -> None:
        """Add the masks that a batch lacks because its rows are of one length, and refuse others."""
        for holder, key, path in list(sequences_in(values)):
            mask: Any = holder.get(f"{key}_mask")
            if path[0] in settled:
                continue
            if path in self.ragged or key in self.declared:
                if mask is None and is_array(holder.get(key)):
                    holder[f"{key}_mask"] = np.ones(holder[key].shape[:2], bool)
            elif mask is not None and self._is_unexpected(mask, path):
                lengths = mask.sum(1)
                usual = max(self.lengths[path].values()) if self.sampled else lengths[0]
                if mask.all():
                    del holder[f"{key}_mask"]
                    continue
                row = int(np.argmax(lengths != usual))
                raise DataError(
                    f"{place(row)}, column {show(key)}: its length is {lengths[row]:,}, and another "
                    f"row's is {usual:,}. The column was not known to be ragged, so other batches "
                    f"would have no {show(key + '_mask')}. Pass ragged={show(key)} to .batch() or "
                    ".bucket()."
                )

    def _is_unexpected(self, mask: Any, path: Path) -> bool:
        """Whether a mask comes from padding a column that was taken to have one length."""
        if self.sampled and path not in self.lengths:
            return False
        made = isinstance(mask, np.ndarray) and mask.ndim == 2 and mask.dtype == bool
        return made and (*path[:-1], f"{path[-1]}_mask") not in self.lengths

    def with_empty_rows(self, values: dict[str, Any]) -> None:
        """Give their type to columns in which every row of a batch is an empty list."""
        for name, column in values.items():
            if is_blank(column) and ((name,) in self.empty or name in self.declared):
                none = self.empty.get((name,), np.empty(0, np.int64))
                values[name] = Ragged(none, np.zeros(len(column) + 1, np.int64))

    def _add(self, number: int, row: Any) -> None:
        """Take in a batch of one row."""
        for holder, key, path in sequences_in(row):
            column = holder[key]
            lengths = self.lengths.setdefault(path, {})
            lengths[number] = len(column[0])
            if isinstance(column, np.ndarray):
                self.empty[path] = column[0, :0].copy()
            if isinstance(holder.get(f"{key}_mask"), _Made) or len(set(lengths.values())) > 1:
                self.ragged.add(path)
            if path == (TOKENS,) and lengths[number] and np.ndim(column) == 2:
                self.ends.append((int(column[0][0]), int(column[0][-1])))


class _Made:
    """Stands for the mask of a column that is ragged by its type."""


def is_blank(column: Any) -> bool:
    """Whether a column is a list of empty lists, which show no type."""
    return type(column) is list and all(type(row) is list and not row for row in column)


def has_sequences(values: Any) -> bool:
    """Whether a batch, padded or not yet, has a column that could have a mask."""
    return next(sequences_in(values), None) is not None


def sequences_in(values: Any, path: Path = ()) -> Iterator[tuple[dict[Any, Any], Any, Path]]:
    """Each column of a batch that could have a mask: the dict that holds it, its key, its path."""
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


@dataclass(frozen=True)
class ShapeProbe:
    """Finds the Form when a batch first needs it. ``labels`` is the column that takes that name.

    So the user's code runs only in the processes that make batches, where it may open its files.
    """

    declared: tuple[str, ...] = ()
    labels: str | None = None
    needed: bool = False
    """Whether even a column that comes as one array may be ragged in other rows."""
    found: list[ColumnShapes] = field(default_factory=list, compare=False)

    def form(self, source: Source, trace: Trace | None = None) -> ColumnShapes:
        """The form of a source's rows. A stream's must be asked for before it is read in windows."""
        if not self.found:
            own = Trace() if trace is None else Trace(alone=trace.alone, guard=trace.guard)
            sample = partial(self._sampled, source, own)
            self.found.append(
                seeded(0, sample) if source.info.user_code and own.alone else sample()
            )
        return self.found[0]

    def _sampled(self, source: Source, trace: Trace) -> ColumnShapes:
        form, size, faults = ColumnShapes(self.declared), 0, 0
        try:
            total = 0 if (source.blocks.opener is not None) else len(source)
        except Exception:  # The stream will raise that when it is read.
            return form
        most = _USERS_ROWS if source.info.user_code else _ROWS
        # Rows far apart show more, unless each would have a block decoded for it.
        step = max(1, total // most) if source.blocks.bounds is None else 1
        for count, start in enumerate(range(0, total, step)[:most]):
            number = start + count * (count + 1) // 2 % step  # Rows may repeat with any period.
            try:
                row = self._row(source, np.array([number]), trace)
                form._add(number, row)
            except Exception:  # Its batch will raise that, or skip the row.
                if (faults := faults + 1) == _FAULTS:
                    break
                continue
            size += size_of(row)
            if not form.lengths or (size > _BYTES and count > faults):
                break
        return form

    def _row(self, source: Source, rows: Array, trace: Trace) -> Any:
        fetched = source.fetch(rows, Visit(0, 0, rows, trace))
        if isinstance(fetched, list) and not isinstance(fetched[0], Mapping):
            return stack_rows(fetched, str)
        row = {}
        for given, column in as_columns(source, fetched, rows).items():
            name = "labels" if given == self.labels else given
            row[name] = numbers = numbers_of(name, column, str)
            if isinstance(numbers, Ragged):
                row[name] = numbers.split()[0][None]
                row.setdefault(f"{name}_mask", _Made())
        return row
