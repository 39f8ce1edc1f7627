"""The steps that turn the names of classes into ids, and lists of tags into multi-hot vectors."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import listing, show
from packhorse.sources.base import Source
from packhorse.sources.columns import Column, Columns, UntypedNumbers, blank_in, plain_values
from packhorse.sources.schema import Field, Role
from packhorse.sources.steps import Place, Step, StepRows
from packhorse.sources.table_steps import Stack, missing_value, numbers_in
from packhorse.store.metadata import DatasetMetadata
from packhorse.util.arrays import Ints


def plain_spelling(name: object) -> str:
    """Return what two names share if they differ only in case, spaces or the form of letters."""
    plain = unicodedata.normalize("NFKC", str(name)).casefold().strip().rstrip(".")
    return (
        plain if len(plain) > 1 else str(name).strip()
    )  # Single letters differ by case on purpose.


def flat_tags(
    name: str, column: Column, separator: str | None, place: Place
) -> tuple[list[Any], Ints]:
    """Return the tags of some rows end to end, and the row of each. Empty text has no tags."""
    rows = plain_values(column)
    if separator is not None:
        rows = [
            list(filter(None, map(str.strip, row.split(separator)))) if type(row) is str else row
            for row in rows
        ]
    if not set(map(type, rows)) <= {list, tuple}:
        at = next(at for at, row in enumerate(rows) if type(row) not in (list, tuple))
        raise DataError(
            f"{place(at)}, column {show(name)}: expected a list of tags, found {show(rows[at])}. "
            "Give a row without tags an empty list, or leave it out with .drop_missing()."
        )
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return list(chain.from_iterable(rows)), np.repeat(np.arange(len(rows)), lengths)


@dataclass(frozen=True, eq=False)
class ToIds(Step):
    """The step that replaces each class name with its id. Any other gets that of ``unknown``."""

    inputs: tuple[str]
    ids: Mapping[Any, int]
    unknown: Any = None

    decodes = True

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        ((name, column),) = columns.items()
        rows.source.info.about.check_as_written(name)
        return {name: UntypedNumbers(self._ids_of(plain_values(column), rows.place))}

    def _ids_of(self, names: list[Any], place: Place) -> Ints:
        try:
            ids = np.fromiter(map(self.ids.get, names, repeat(-1)), np.int64, len(names))
        except TypeError:
            at = next(at for at, each in enumerate(names) if type(each).__hash__ is None)
            raise self._no_class(place(at), names[at]) from None
        if not len(others := np.flatnonzero(ids < 0)):
            return ids
        if self.unknown is None:
            raise self._no_class(place(int(others[0])), names[others[0]])
        for other in dict.fromkeys(map(names.__getitem__, others.tolist())):
            self._check_is_new(other, names, place)
        return np.where(ids < 0, self.ids[self.unknown], ids)

    def _no_class(self, place: str, found: Any) -> DataError:
        return DataError(
            f"{place}, column {show(self.inputs[0])}: expected one of the classes "
            f"{listing(self.ids, 10)}, found {show(found)}. Mend or leave out the row, or "
            "name all classes in ph.Classes(names). For one id for all others, fit with unknown=True."
        )

    @cached_property
    def _spellings(self) -> dict[str, Any]:
        return {plain_spelling(name): name for name in self.ids}

    def _check_is_new(self, name: Any, names: list[Any], place: Place) -> None:
        """Refuse to take for unknown what is missing, or is a known class in another spelling."""
        column, known = self.inputs[0], self._spellings.get(plain_spelling(name))
        if blank_in([name])[0]:
            raise DataError(
                f"{place(int(blank_in(names).argmax()))}, column {show(column)}: expected a class, "
                f"found a missing value. Write .fill_missing({{{show(column)}: value}}) before "
                ".apply(), or leave such rows out with .drop_missing()."
            )
        if known is not None:
            raise DataError(
                f"{place(names.index(name))}, column {show(column)}: {show(name)} would count as "
                f"unknown, though it differs from the class {show(known)} only in case, spaces or "
                "type. Mend it in a .map(), or read both files with the same types=."
            )

    def about(self, about: DatasetMetadata) -> DatasetMetadata:
        return about.changed(classes=about.classes | {self.inputs[0]: list(self.ids)})

    def output(self, given: Field) -> Field:
        return Field(given.name, Role.CLASS, np.dtype(np.int64), 0)

    def key(self, source: Source) -> object:
        unknown = {} if self.unknown is None else {"unknown": self.unknown}
        return "ToIds", repr({"inputs": self.inputs, "ids": self.ids, **unknown})

    def describe(self) -> str:
        return "turned into class ids"


@dataclass(frozen=True, eq=False)
class ToMultiHot(ToIds):
    """The step that replaces a row's tags with a float32 for each class: 1 if it has that tag."""

    separator: str | None = None

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        ((name, column),) = columns.items()
        tags, owners = flat_tags(name, column, self.separator, rows.place)
        vectors = np.zeros((len(column), len(self.ids)), np.float32)
        vectors[owners, self._ids_of(tags, lambda at: rows.place(int(owners[at])))] = 1
        return {name: vectors}

    def output(self, given: Field) -> Field:
        return Field(given.name, Role.CLASS, np.dtype(np.float32), 1)

    def key(self, source: Source) -> object:
        return "ToMultiHot", self.inputs, list(self.ids), self.unknown, self.separator

    def describe(self) -> str:
        return "turned into multi-hot vectors"


@dataclass(frozen=True)
class StackIds(Stack):
    """The step that puts columns of class ids side by side, as one int64 vector a row."""

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        parts = [numbers_in(name, column, rows.place) for name, column in columns.items()]
        for name, part in zip(columns, parts, strict=True):
            if (gaps := part != part).any():
                raise missing_value(rows.place(int(gaps.argmax())), name)
        return {self.into: np.stack(parts, axis=1).astype(np.int64)}

    def output(self, given: Field) -> Field:
        return Field(given.name, dtype=np.dtype(np.int64), ndim=1).named(given.name)

    def key(self, source: Source) -> object:
        return "StackIds", self.inputs, self.into
