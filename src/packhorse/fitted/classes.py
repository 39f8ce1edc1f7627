"""``ph.Classes`` and ``ph.class_weights``, which give class names their ids and their weights."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import msgspec
import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.fitted.base import Fitted, rows_to_fit, rows_to_read
from packhorse.fitted.numbering import Numbering, ids_unchecked, unfitted
from packhorse.loader.view import View
from packhorse.messages import count, listing, show
from packhorse.passes.column_passes import classes_of, read_columns
from packhorse.sources.base import Source
from packhorse.sources.class_steps import ToIds, ToMultiHot, flat_tags, plain_spelling
from packhorse.sources.provenance import places
from packhorse.sources.sampling import has_lists
from packhorse.sources.steps import Derived
from packhorse.util import checks
from packhorse.util.arrays import Array

Name = str | int | float | bool
_MARKERS = ("NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null")
_FIT = "Fit ph.Classes on the training split, and .apply() it to each."
UNKNOWN = "<unknown>"


class _SavedNames(msgspec.Struct):
    column: str
    names: list[str | int | float | bool]
    unknown: str | int | float | bool | None = None
    separator: str | None = None


class _SavedClasses(_SavedNames):
    others: list[_SavedNames] = []


class Classes(Fitted):
    """The classes of a column, or of several. A class's id is its place in `names`.

    Make one with `fit`, or from names in an order of your own, which are taken as they are. Pass it
    to `.apply()`. A name then becomes an int64 id. A list of tags becomes a float32 vector with a 1
    for each, as `BCEWithLogitsLoss` takes it. Any other name is an error with its row.

    Args:
        names: The classes in the order of their ids, or a dict of such lists by column.
        column: The column that a single list is for.
        unknown: True adds a last class, `<unknown>`, for values that are not among the names. A
            name calls it that instead, and may be one of the classes. A missing value is still an
            error, and so is a known class in another case or type.
        separator: What stands between the tags in a column of text. Empty text has no tags.

    Example:
        >>> import packhorse as ph
        >>> pets = ph.from_dict({"label": ["dog", "cat", "dog"]})
        >>> classes = Classes.fit(pets)
        >>> classes.names, pets.apply(classes)["label"].tolist()
        (['cat', 'dog'], [1, 0, 1])
    """

    format = "packhorse-classes"
    saved = _SavedClasses
    newest = 2

    def __init__(
        self,
        names: Iterable[Name] | Mapping[str, Iterable[Name]],
        column: str = "label",
        *,
        unknown: Name | None = None,
        separator: str | None = None,
    ) -> None:
        self._others: list[Classes] = []
        if isinstance(names, Mapping) and names and all(map(_is_list, names.values())):
            (column, names), *others = names.items()
            self._others = [Classes(v, k, unknown=unknown, separator=separator) for k, v in others]
        given = list(names) if _is_list(names) else []
        given = [name.item() if isinstance(name, np.generic) else name for name in given]
        self._unknown = UNKNOWN if unknown is True else None if unknown is False else unknown
        if given and self._unknown is not None and self._unknown not in given:
            given.append(self._unknown)
        if not given or not all(isinstance(name, Name) and name == name for name in given):
            raise PipelineError(f"Classes must be a list of names or numbers, found {show(names)}.")
        self._numbers = {name: number for number, name in enumerate(given)}
        if len(self._numbers) < len(given):
            raise PipelineError(f"The names of classes must differ, found {listing(given)}.")
        self.column, self._separator = column, _checked_separator(separator)

    @classmethod
    def fit(
        cls,
        data: View,
        column: str | Iterable[str] = "label",
        *,
        unknown: Name | None = None,
        separator: str | None = None,
    ) -> Self:
        """Find the classes that occur, and sort them: numbers by size, and text by code point.

        Names that differ only in case or spaces are refused, and so is a name such as `NA`. A split
        that is named like `val`, `dev` or `test` is refused if its ids would differ.

        The tags of a column of lists are for `apply` if they describe the whole row, and for
        `tokenize(classes=)` if they describe its words.

        Args:
            data: The training split.
            column: One column, or several.
            unknown: The class for values that the training split lacks, as for `Classes`. It comes
                last, unless it occurs.
            separator: What stands between the tags in a column of text.

        Example:
            >>> import packhorse as ph
            >>> films = ph.from_dict({"genres": ["war|drama", "comedy"]})
            >>> films.apply(Classes.fit(films, "genres", separator="|"))["genres"].tolist()
            [[0.0, 1.0, 1.0], [1.0, 0.0, 0.0]]
        """
        source = rows_to_fit(data, "Classes.fit()", held_out=unknown is None or unknown is False)
        columns, separator = checks.names("column", column), _checked_separator(separator)
        names = {name: _names_to_fit(data, source, name, separator) for name in columns}
        return cls(names, unknown=unknown, separator=separator)

    @property
    def _ids(self) -> dict[Name, int]:
        if self._others:
            raise PipelineError(
                f"These are the classes of {listing(self.columns)}. Choose one column, as in "
                f"classes[{show(self.column)}]."
            )
        return self._numbers

    @property
    def _each(self) -> "list[Classes]":
        """The classes of each column by itself."""
        first = copy.copy(self)
        first._others = []
        return [first, *self._others]

    @property
    def columns(self) -> list[str]:
        """The columns that it has classes for. ``classes[column]`` gives those of one."""
        return [each.column for each in self._each]

    @property
    def sizes(self) -> dict[str, int]:
        """The number of ids in each column, with the one for the unknown, as embeddings need it."""
        return {each.column: len(each) for each in self._each}

    @property
    def names(self) -> list[Name]:
        """The classes, in the order of their ids."""
        return list(self._ids)

    def index(self, name: Name) -> int:
        """Return the id of a class.

        Args:
            name: The class.
        """
        if name not in self._ids:
            raise DataError(f"There is no class {show(name)}. They are: {listing(self._ids)}.")
        return self._ids[name]

    def __len__(self) -> int:
        return len(self._ids)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Name]:
        return iter(self._ids)

    def __getitem__(self, key: int | str) -> Any:
        """The name of an id, or the classes of a column."""
        if not isinstance(key, str):
            return self.names[key]
        checks.has_column(key, self.columns, "For the id of a class, use .index(name).")
        return self._each[self.columns.index(key)]

    def __repr__(self) -> str:
        each = (f"{show(one.column)}: {listing(one._ids, 10)}" for one in self._each)
        return f"<Classes of {'; '.join(each)}>"

    def _applied(self, source: Source) -> Source:
        for each in self._each:
            source = each._applied_to_column(source)
        return source

    def _applied_to_column(self, source: Source) -> Source:
        column = self.column
        if (known := source.info.about.classes.get(column)) is None:
            step = ToIds((column,), self._ids, self._unknown)
            if self._separator is not None or _has_tags(source, column):
                step = ToMultiHot((column,), self._ids, self._unknown, self._separator)
            applied = Derived(source, step)
            unfitted.choose(Numbering.of(source, column, self.names, False))
            return applied
        if known != self.names:
            raise PipelineError(
                f"Column {show(column)} holds the ids of other classes already. For a folder, "
                "pass classes= to ph.read()."
            )
        return source

    def _fields(self) -> dict[str, Any]:
        others = [each._fields() for each in self._others] or None
        more = {"unknown": self._unknown, "separator": self._separator, "others": others}
        given = {name: value for name, value in more.items() if value is not None}
        return {"column": self.column, "names": list(self._numbers), **given}

    @property
    def _version(self) -> int:
        return 1 if len(self._fields()) == 2 else 2

    @classmethod
    def _from_fields(cls, fields: _SavedClasses) -> Self:
        first, *others = (
            cls(each.names, each.column, unknown=each.unknown, separator=each.separator)
            for each in (fields, *fields.others)
        )
        first._others = list(others)
        return first


def _is_list(names: Any) -> bool:
    return isinstance(names, Iterable) and not isinstance(names, str)


def _checked_separator(separator: Any) -> str | None:
    if separator is not None and (not isinstance(separator, str) or not separator):
        raise PipelineError(f'separator must be text such as "|", found {show(separator)}.')
    return separator


def _has_tags(source: Source, column: str) -> bool:
    """Return whether a column holds lists. Only if its type is unknown is a row read for that."""
    if (ndim := source.schema[column].ndim) is not None:
        return ndim > 0
    return column in source.schema and bool(len(source)) and has_lists(source, column)


def _names_to_fit(data: View, source: Source, column: str, separator: str | None) -> list[Name]:
    """Return the sorted classes of one column, unless related data would number them otherwise."""
    if (known := source.info.about.classes.get(column)) is not None:
        return known
    whole = data._pipeline.whole
    held_out = (
        whole is not None and data._pipeline.held_out and whole.info.calls == source.info.calls
    )
    if separator is not None or _has_tags(source, column):
        return _row_tags(source, column, separator)
    names = classes_of(source, "column", column)[1]
    _check_spelling(source, column, names)
    own = Numbering.of(source, column, names, False)
    own.check_against_files(source, _FIT)
    if whole is not None and held_out and column in whole.schema.names:
        own.check(classes_of(whole, "column", column)[1], "the data that was split", _FIT)
    return names


def _row_tags(source: Source, column: str, separator: str | None) -> list[Name]:
    """Return the distinct tags of a column of lists, or of text with a separator."""
    seen: set[Any] = set()
    for rows, found in read_columns(source, [column], "Counting"):
        place = places(source, rows)
        tags, owners = flat_tags(column, found[column], separator, place)
        if not set(map(type, tags)) <= {str, int} or "" in tags:
            at = next(at for at, tag in enumerate(tags) if type(tag) not in (str, int) or tag == "")
            raise DataError(
                f"{place(int(owners[at]))}, column {show(column)}: a tag must be a name or a whole "
                f"number, found {show(tags[at])}. Mend the row, or leave it out with .filter()."
            )
        seen.update(tags)
    names = sorted(seen, key=lambda tag: (type(tag).__name__, tag))
    _check_differ(source, column, names, False)
    return names


def _check_spelling(source: Source, column: str, names: list[Name]) -> None:
    """Refuse a class that may be a missing value, or another spelling of a class."""
    # Nobody makes a folder for what is missing.
    folders = source.provenance.root.folder is not None
    if not folders and (marker := next((name for name in names if name in _MARKERS), None)):
        codes, present = classes_of(source, "column", column)
        if marker in present:
            place = source.provenance.place(int(np.argmax(codes == present.index(marker))))
            raise DataError(
                f"{place}, column {show(column)}: {show(marker)} may mark a missing value. If so, read "
                f"the file with missing=[{show(marker)}], and .drop_missing(). If it is a class, list "
                f"all classes in ph.Classes(names, {show(column)})."
            )
    _check_differ(source, column, names, folders)


def _check_differ(source: Source, column: str, names: list[Name], folders: bool) -> None:
    named = "ph.read(path, classes=names)" if folders else f"ph.Classes(names, {show(column)})"
    spellings: dict[str, Name] = {}
    for name in names:
        other = spellings.setdefault(plain_spelling(name), name)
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
    """Compute weights for a loss, under which every class counts the same in all.

    The result is float32, with one weight for each class id. A class that has `n` of the `N` rows,
    among `k` classes that occur, gets `N / (k * n)`. Do not also balance the data with `sample`.

    Args:
        data: The training split.
        column: The column of classes.

    Example:
        >>> import packhorse as ph
        >>> class_weights(ph.from_dict({"label": [0, 0, 0, 1]})).tolist()[1]
        2.0
    """
    source = rows_to_read(data, "class_weights()")
    several = (
        "class_weights is for rows of one class each. For the multi-hot tags that ph.Classes makes, "
        f"take share = np.mean(data[{show(column)}], axis=0), and give the loss "
        "pos_weight=(1 - share) / share."
    )
    codes, names = classes_of(source, "column", column, several)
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
