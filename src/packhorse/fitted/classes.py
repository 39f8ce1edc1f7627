"""``ph.Classes`` and ``ph.class_weights``, which give class names their ids and their weights."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, Self

import msgspec
import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.fitted.base import Fitted, rows_to_fit, rows_to_read
from packhorse.fitted.numbering import Numbering, ids_unchecked, unfitted
from packhorse.fitted.tags import tags_of
from packhorse.loader.view import View
from packhorse.messages import count, listing, show
from packhorse.passes.column_passes import classes_of
from packhorse.sources.base import Source
from packhorse.sources.sampling import has_lists
from packhorse.sources.steps import Derived
from packhorse.sources.table_steps import ToIds
from packhorse.util.arrays import Array

Name = str | int | float | bool
_MARKERS = ("NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null")
_FIT = "Fit ph.Classes on the training split, and .apply() it to each."


class _SavedClasses(msgspec.Struct):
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
    saved = _SavedClasses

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
        """The classes that occur in a column, sorted: numbers by size, and text by code point.

        For a column with a list of tags in each row, the result is for ``tokenize(classes=)``.
        """
        source = rows_to_fit(data, "Classes.fit()", held_out=True)
        if (known := source.info.about.classes.get(column)) is not None:
            return cls(known, column)
        listed = column in source.schema and len(source) and has_lists(source, column)
        if listed and (tags := tags_of(source, column)):
            return cls(tags, column)
        names, whole = classes_of(source, "column", column)[1], data._pipeline.whole
        _check_spelling(source, column, names)
        own = Numbering.of(source, column, names, False)
        own.check_against_files(source, _FIT)
        held_out = (
            whole is not None and data._pipeline.held_out and whole.info.calls == source.info.calls
        )
        if whole is not None and held_out and column in whole.schema.names:
            own.check(classes_of(whole, "column", column)[1], "the data that was split", _FIT)
        return cls(names, column)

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
        known = source.info.about.classes.get(self.column)
        if known is None:
            applied = Derived(source, ToIds((self.column,), self._ids))
            unfitted.choose(Numbering.of(source, self.column, self.names, False))
            return applied
        if known != self.names:
            raise PipelineError(
                f"Column {show(self.column)} holds the ids of other classes already. For a folder, "
                "pass classes= to ph.read()."
            )
        return source

    def _fields(self) -> dict[str, Any]:
        return {"column": self.column, "names": self.names}

    @classmethod
    def _from_fields(cls, fields: _SavedClasses) -> Self:
        return cls(fields.names, fields.column)


def _check_spelling(source: Source, column: str, names: list[Name]) -> None:
    """Refuse a class that may be a missing value, or another spelling of a class."""
    # Nobody makes a folder for what is missing.
    folders = source.provenance.root.folder is not None
    named = "ph.read(path, classes=names)" if folders else f"ph.Classes(names, {show(column)})"
    if not folders and (marker := next((name for name in names if name in _MARKERS), None)):
        codes, present = classes_of(source, "column", column)
        if marker in present:
            place = source.provenance.place(int(np.argmax(codes == present.index(marker))))
            raise DataError(
                f"{place}, column {show(column)}: {show(marker)} may mark a missing value. If so, read "
                f"the file with missing=[{show(marker)}], and .drop_missing(). If it is a class, list "
                f"all classes in {named}."
            )
    spellings: dict[str, Name] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", str(name)).casefold().strip().rstrip(".")
        # Single letters differ by case on purpose.
        other = spellings.setdefault(plain if len(plain) > 1 else str(name).strip(), name)
        if other is not name:
            raise DataError(
                f"{source.info.label}, column {show(column)}: {show(other)} and {show(name)} differ "
                "only in case, spaces or spelling. If they are one class, "
                f"{'join their folders' if folders else 'mend them in a .map()'}. If they are two, "
                f"list all classes in {named}."
            )


def with_ids(
    source: Source, whole: Source, column: str, remedy: str, split: bool = False
) -> Source:
    """Return the source with ids for the classes of ``whole``, which the user has not fitted.

    Two files that are read apart may not have the same classes, so other ids for related data are
    refused. ``split`` says that the rows are a part that ``.split()`` or ``.folds()`` has made.
    """
    names = present = classes_of(whole, "column", column)[1]
    if whole is not source and source.info.calls != whole.info.calls:
        # A later map may have changed them.
        present = classes_of(source, "column", column)[1]
        names = names if set(present) <= set(names) else present
    step = ToIds((column,), Classes(names, column)._ids)
    if not ids_unchecked.get():
        _check_spelling(source, column, present)
        remedy += " Unrelated data can have classes of its own in the same way."
        unfitted.admit(Numbering.of(source, column, names, split), source, remedy)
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
        size = len(source.info.about.classes.get(column, ())) or int(ids.max(initial=-1)) + 1
        if size > 2**24 + len(source):
            raise DataError(
                f"Column {show(column)} has the id {size - 1:,}, for {count(len(names), 'name')}. "
                "Apply ph.Classes to it first."
            )
    elif whole is not None and column in whole.schema.names:  # As .batch(labels=) numbers them.
        every = classes_of(whole, "column", column)[1]
        if set(names) <= set(every):
            ids, size = np.flatnonzero(np.isin(np.array(every, object), names)), len(every)
    weights = np.zeros(size, np.float32)
    weights[ids] = len(codes) / (len(names) * np.bincount(codes))
    return weights
