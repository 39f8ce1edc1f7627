"""Finding other data that gives the same classes other ids: in this process, or in a file nearby."""

import contextlib
import os
import re
import unicodedata
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain
from typing import Any

from packhorse.errors import DataError, PackhorseError
from packhorse.messages import show
from packhorse.passes.column_passes import read_columns
from packhorse.sources.base import Source
from packhorse.sources.columns import plain_values
from packhorse.sources.operators import original_name
from packhorse.sources.root import Root

_SPLIT = re.compile(
    r"(?<![a-z])(?:(train(?:ing)?)|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval(?:uation)?|holdout)"
    r"(?:_?set)?(?![a-z])"
)
_SHARD = re.compile(r"[-_. ]*\d+(-of-\d+)?|(\.[a-z]\w{0,7}){1,2}\Z")
_MOST_PATHS = 64

ids_unchecked = ContextVar("looking", default=False)
"""Whether data is only being looked at, so that its class ids reach no model."""


@contextlib.contextmanager
def unchecked_class_ids() -> Iterator[None]:
    """Number classes without any check, and leave no record of it."""
    token = ids_unchecked.set(True)
    try:
        yield
    finally:
        ids_unchecked.reset(token)


@dataclass(frozen=True)
class Numbering:
    """A record of the class ids that one column of some data was given. It holds no rows.

    ``family`` is what the data is a part of, if that is known: the files that are for training, or
    the data that was split. Two families are unrelated, however alike their classes are.
    """

    column: str
    names: Sequence[Any]
    label: str
    columns: frozenset[str]
    root: "weakref.ref[Root]"
    paths: tuple[str, ...]
    stamps: tuple[object, ...]
    family: object
    training: bool

    @classmethod
    def of(cls, source: Source, column: str, names: Sequence[Any], split: bool) -> "Numbering":
        """Record a source's ids. ``split`` says that ``.split()`` or ``.folds()`` has made it."""
        root, paths = weakref.ref(source.provenance.root), _paths_of(source.provenance.root)
        files = _training_files(paths[0]) if paths else ()
        family = files or ((paths or root) if split else None)
        others = frozenset(source.schema.names) - {column}
        stamps, training = tuple(map(_stamp, paths)), not set(files).isdisjoint(paths)
        return cls(column, names, source.info.label, others, root, paths, stamps, family, training)

    def same_data(self, other: "Numbering") -> bool:
        """Return whether two numberings are of the same files, or of the same data in memory."""
        return self.root == other.root or (bool(self.paths) and self.paths == other.paths)

    def related(self, other: "Numbering") -> bool:
        """Return whether one model is likely to meet the data of both."""
        if self.column != other.column:
            return False
        if self.same_data(other):  # Unless the files have been edited since.
            return self.stamps == other.stamps and _overlap(self.names, other.names) >= 0.5
        if self.family and other.family:
            return self.family == other.family and _overlap(self.names, other.names) > 0
        return (
            _overlap(self.names, other.names) > 0.5 and _overlap(self.columns, other.columns) > 0.5
        )

    def check(self, names: Sequence[Any], whose: str, remedy: str) -> None:
        """Refuse ids that stand for other classes in other data."""
        if (id := _first_difference(self.names, names)) is not None:
            raise DataError(
                f"{self.label}, column {show(self.column)}: the id {id:,} is {show(self.names[id])} "
                f"here, and {show(names[id])} in {whose}, so a model would take one class for "
                f"another. {remedy}"
            )

    def check_against_files(self, source: Source, remedy: str) -> None:
        """Refuse held-out data that is numbered otherwise than the training files beside it."""
        files = self.family
        if self.training or not isinstance(files, tuple) or files == self.paths:
            return
        column = original_name(source, self.column)
        try:
            with warnings.catch_warnings(action="ignore"):
                names = _classes_in(files, source.provenance.root, column)
            if _first_difference(self.names, names) is None or not _overlap(self.names, names):
                return
            unchanged = _names_in(source.provenance.root, column)
        except (PackhorseError, OSError):  # What is wrong with the files is for whoever reads them.
            return
        # A filter or a map that changes the classes is taken to be the training data's too.
        if _first_difference(unchanged, names) is not None:
            self.check(names, files[0], remedy)


def _overlap(ours: Any, theirs: Any) -> float:
    """Return the share of the smaller of two collections that is in the larger."""
    fewer = min(len(ours), len(theirs))
    return len(set(ours).intersection(theirs)) / fewer if fewer else 1.0


def _first_difference(ours: Sequence[Any], theirs: Sequence[Any]) -> int | None:
    return next((id for id, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)


def _paths_of(root: Root) -> tuple[str, ...]:
    """Return the folder of classes, or else the first files, as full paths."""
    names = root.file_names[:_MOST_PATHS] if root.folder is None else [root.folder]
    return tuple(
        name if "://" in name else os.path.abspath(os.path.join(root.info.about.base, name))
        for name in map(str, names)
    )


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError, ValueError):
        found = os.stat(path)
        return found.st_size, found.st_mtime_ns
    return None


def _parse_name(name: str) -> tuple[bool, str, str] | None:
    """Return whether a split's name is for training, and what stands around the split's word.

    >>> _parse_name("Pets_test-00001-of-00004.csv.gz")
    (False, 'pets_', '')
    >>> _parse_name("train"), _parse_name("contest.csv")
    ((True, '', ''), None)
    """
    if (word := _SPLIT.search(name := name.lower())) is None:
        return None
    return bool(word[1]), name[: word.start()], _SHARD.sub("", name[word.end() :])


def _training_files(path: str) -> tuple[str, ...]:
    """Find the files or folders for training that go with a split, by its name or its folder's."""
    folder, name = os.path.split(path)
    within = ""
    if _parse_name(name) is None:
        within, (folder, name) = name, os.path.split(folder)
    if (parsed := _parse_name(name)) is None:
        return ()
    try:
        beside = {each: _parse_name(each) for each in sorted(os.listdir(folder))}
    except (OSError, ValueError):  # Such as a URL, beside which nothing is asked for.
        return ()
    for wanted in ((True, *parsed[1:]), (True, parsed[1], ""), (True, "", "")):
        found = [os.path.join(folder, each) for each, parts in beside.items() if parts == wanted]
        found = [os.path.join(each, within) for each in found] if within else found
        found = [e for e in found if (os.path.isdir if os.path.isdir(path) else os.path.isfile)(e)]
        if found:
            return tuple(found)
    return ()


def _names_in(source: Source, column: str) -> list[str]:
    """Return the distinct texts of a column, sorted."""
    names: set[str] = set()
    for _, found in read_columns(source, [column], "Counting"):
        values = plain_values(found[column])
        if set(map(type, values)) == {list}:  # The tags of words.
            values = list(chain.from_iterable(values))
        names.update(values if set(map(type, values)) <= {str, type(None)} else ())
    return sorted(filter(None, names))


def _classes_in(paths: tuple[str, ...], like: Source, column: str) -> list[str]:
    """Return the classes of some folders, or of some files that are read as ``like`` was."""
    from packhorse.formats.discover import format_of, is_data
    from packhorse.formats.files import Files, as_files
    from packhorse.formats.options import ReadOptions
    from packhorse.formats.registry import MEDIA
    from packhorse.formats.resolve import find_paths, source_of
    from packhorse.io.file import find

    if os.path.isdir(paths[0]):
        return sorted(
            {
                unicodedata.normalize("NFC", name)
                for path in paths
                for name in os.listdir(path)
                for files in [(f for *_, some in os.walk(os.path.join(path, name)) for f in some)]
                if not name.startswith((".", "__"))
                and any(is_data(file) and format_of(file) in MEDIA for file in files)
            }
        )
    kind = format_of(like.provenance.file_names[0])
    alike = [path for path in paths if format_of(path) == kind]
    if alike and (like_files := as_files(like)) is not None:
        files = list(map(find, alike))
        return _names_in(Files(alike[0], files, kind, like_files.format, (column,)), column)
    found = find_paths(alike or paths[:1], ReadOptions(columns=[column]))
    return _names_in(source_of(found), column)


class RecentNumberings(deque[Numbering]):
    """The latest numberings of this process, which new ones are checked against."""

    def choose(self, new: Numbering) -> None:
        """Note ids that the user has chosen. They take the place of earlier ones for the same data."""
        kept = [old for old in list(self) if old.column != new.column or not old.same_data(new)]
        self.clear()
        self.extend([*kept, new])

    def admit(self, new: Numbering, source: Source, remedy: str) -> None:
        """Note ids that nobody has chosen, unless related data has others."""
        related = [old for old in list(self) if new.related(old)]
        for old in related:
            old_name = "other data of this program" if old.label == new.label else old.label
            new.check(old.names, old_name, remedy)
        if not any(old.training for old in related):
            new.check_against_files(source, remedy)
        if new not in related:
            self.append(new)


unfitted = RecentNumberings(maxlen=1024)
"""The numberings that new ones are checked against, if nobody has fitted their classes."""
