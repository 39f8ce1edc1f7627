"""Class names and their ids."""

import unicodedata
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

import msgspec
import numpy as np

from packhorse.arrays import Array
from packhorse.errors import DataError, PipelineError, warn
from packhorse.fitted.base import Fitted, rows_to_fit, rows_to_read
from packhorse.messages import count, listing, show
from packhorse.run.scans import classes_of
from packhorse.sources.base import Source
from packhorse.sources.derived import Derived
from packhorse.sources.features import ToIds
from packhorse.view import View

Name = str | int | float | bool
_MARKERS = ("NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null")
_unfitted: "weakref.WeakSet[ToIds]" = weakref.WeakSet()
"""The steps in use whose classes nobody has chosen."""


class _Saved(msgspec.Struct):
    column: str
    names: list[str | int | float | bool]


class Classes(Fitted):
    """The classes of a column. A class's id is its place in ``names``.

    >>> import packhorse as ph
    >>> pets = ph.from_dict({"label": ["dog", "cat", "dog"]})
    >>> classes = Classes.fit(pets)
    >>> classes.names, pets.apply(classes)["label"].tolist()
    (['cat', 'dog'], [1, 0, 1])
    """

    format = "packhorse-classes"
    saved = _Saved

    def __init__(self, names: Iterable[Name], column: str = "label") -> None:
        given = [] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
        given = [name.item() if isinstance(name, np.generic) else name for name in given]
        if not given or not all(isinstance(name, Name) and name == name for name in given):
            raise PipelineError(f"Classes must be a list of names or numbers, found {show(names)}.")
        self._ids = {name: number for number, name in enumerate(given)}
        if len(self._ids) < len(given):
            raise PipelineError(f"The names of classes must differ, found {listing(given)}.")
        self.column = column

    @classmethod
    def fit(cls, data: View, column: str = "label") -> Self:
        """The classes that occur in a column, sorted: numbers by size, and text by code point."""
        source = rows_to_fit(data, "Classes.fit()")
        known = source.about.classes.get(column)
        return cls(names_in(source, column) if known is None else known, column)

    @property
    def names(self) -> list[Name]:
        """The classes, in the order of their ids."""
        return list(self._ids)

    def index(self, name: Name) -> int:
        """The id of a class."""
        if name not in self._ids:
            raise DataError(f"There is no class {show(name)}. They are: {listing(self._ids)}.")
        return self._ids[name]

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[Name]:
        return iter(self._ids)

    def __getitem__(self, id: int) -> Name:
        return self.names[id]

    def __repr__(self) -> str:
        return f"<Classes of {show(self.column)}: {listing(self._ids, 10)}>"

    def _applied(self, source: Source) -> Source:
        known = source.about.classes.get(self.column)
        if known is None:
            return Derived(source, ToIds((self.column,), self._ids))
        if known != self.names:
            raise PipelineError(
                f"Column {show(self.column)} holds the ids of other classes already. For a folder, "
                "pass classes= to ph.read()."
            )
        return source

    def _fields(self) -> dict[str, Any]:
        return {"column": self.column, "names": self.names}

    @classmethod
    def _from_fields(cls, fields: _Saved) -> Self:
        return cls(fields.names, fields.column)


def names_in(source: Source, column: str) -> list[Name]:
    """The classes in a column, with a warning if two look like one."""
    codes, names = classes_of(source, "column", column)
    if marker := next((name for name in names if name in _MARKERS), None):
        warn(
            f"{source.place(int(np.argmax(codes == names.index(marker))))}, column {show(column)}: "
            f"{show(marker)} is taken for a class. If it marks a missing value, read the file with "
            f"missing=[{show(marker)}]."
        )
    spellings: dict[str, Name] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", str(name)).casefold().strip().rstrip(".")
        # Single letters differ by case on purpose.
        other = spellings.setdefault(plain if len(plain) > 1 else str(name).strip(), name)
        if other is not name:
            warn(
                f"Column {show(column)}: {show(other)} and {show(name)} are two classes, and differ "
                "only in case, spaces or spelling. If they are one, mend them in a .map()."
            )
            break
    return names


def with_ids(source: Source, whole: Source, column: str, remedy: str) -> Source:
    """A source with ids for the classes of ``whole``, which the user has not fitted.

    Two files that are read apart may not have the same classes, so that is watched for.
    """
    names = names_in(whole, column)
    if whole is not source and source.calls != whole.calls:  # A later map may have changed them.
        own = names_in(source, column)
        names = names if set(own) <= set(names) else own
    step = ToIds((column,), Classes(names, column)._ids)
    for other in list(_unfitted):
        fewer, more = sorted((step.ids, other.ids), key=len)
        related = other.inputs == step.inputs and 2 * len(fewer.keys() & more.keys()) >= len(fewer)
        moved = [pair for pair in zip(step.ids, other.ids, strict=False) if pair[0] != pair[1]]
        if related and moved:
            warn(
                f"Column {show(column)}: the id {step.ids[moved[0][0]]} is {show(moved[0][0])} here, "
                f"and {show(moved[0][1])} in other data that is in use, since they do not have the "
                f"same classes. {remedy}"
            )
            break
    _unfitted.add(step)
    return Derived(source, step)


def class_weights(data: View, column: str = "label") -> Array:
    """For a loss: float32, one for each class id, so that every class counts the same in all.

    A class of ``n`` of the ``N`` rows, among ``k`` classes that occur, gets ``N / (k * n)``.

    >>> import packhorse as ph
    >>> class_weights(ph.from_dict({"label": [0, 0, 0, 1]})).tolist()[1]
    2.0
    """
    source = rows_to_read(data, "class_weights()")
    codes, names = classes_of(source, "column", column)
    ids, size = np.arange(len(names)), len(names)
    whole = data._pipeline.whole
    if all(type(name) is int and name >= 0 for name in names):
        ids = np.array(names, np.int64)
        size = len(source.about.classes.get(column, ())) or int(ids.max(initial=-1)) + 1
        if size > 2**24 + len(source):
            raise DataError(
                f"Column {show(column)} has the id {size - 1:,}, for {count(len(names), 'name')}. "
                "Apply ph.Classes to it first."
            )
    elif whole is not None and column in whole.column_names:  # As .batch(labels=) numbers them.
        every = classes_of(whole, "column", column)[1]
        if set(names) <= set(every):
            ids, size = np.flatnonzero(np.isin(np.array(every, object), names)), len(every)
    weights = np.zeros(size, np.float32)
    weights[ids] = len(codes) / (len(names) * np.bincount(codes))
    return weights
