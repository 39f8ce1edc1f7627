"""The base class of the steps that decode images and sound, which finds each row's bytes."""

import io
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import IO, TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from packhorse.errors import DataError, PipelineError, is_rows_fault
from packhorse.formats.dicom import may_name_patient
from packhorse.io.file import File, exists, find, open_local
from packhorse.io.file_digests import digest_contents
from packhorse.messages import printable, show
from packhorse.sources.base import Source
from packhorse.sources.beside import home_of
from packhorse.sources.columns import Column, Columns, values_of
from packhorse.sources.steps import Step, StepRows
from packhorse.sources.visit import Visit, spread
from packhorse.store import revisions
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest, stronger

if TYPE_CHECKING:
    from packhorse.io.remote.client import Remote

T = TypeVar("T")
_ROWS = 4096

GENERATOR = "packhorse.generator"
MediaItem = tuple[Any, dict[str, Any]]


@dataclass(frozen=True)
class Decoder(Step):
    """A step that decodes a column of paths, or of files' bytes.

    A relative path is taken from ``root``, or else from the folder of the file that names it. A
    subclass is a frozen dataclass with ``noun``, ``decode``, ``options``, ``output`` and ``describe``.
    """

    inputs: tuple[str]
    root: str | None
    remote: "Remote | None" = field(default=None, kw_only=True)
    """What fetches the files, if ``root`` is a URL."""
    private: bool = field(default=False, kw_only=True, repr=False)
    """Whether the files lie beside DICOM files, so that errors must not name them."""

    decodes = True
    noun: ClassVar[str]

    @abstractmethod
    def decode(self, stream: IO[bytes], row: Mapping[str, Any]) -> Any:
        """Decode one file. Any error is the file's.

        ``row`` has the columns that are consulted. If the step is ``random``, it also has this visit's
        generator, under the key ``GENERATOR``.
        """

    def convert_decoded(self, value: Any) -> Any:
        """Convert a value that is decoded already, or return None if it is no such thing."""
        return None

    def to_column(self, values: list[Any]) -> Column:
        """Make a column of some decoded values."""
        return values

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        (name,) = self.inputs
        located = self.locate(columns, rows.source, rows.numbers)
        for (_, row), generator in zip(
            located, rows.generators() if self.random else (), strict=False
        ):
            row[GENERATOR] = generator
        return {name: self.decode_located(located, rows)}

    def decode_located(self, located: list[MediaItem], rows: StepRows) -> Column:
        """Decode what ``locate`` has found for some rows."""

        def value_of(at: int) -> Any:
            return self.decode_item(located[at][0], partial(rows.place, at), located[at][1])

        return self.to_column(spread(rows.visit, value_of, range(len(located))))

    def decode_item(self, item: Any, place: Callable[[], str], row: Mapping[str, Any] = {}) -> Any:
        """Decode a full path, a file's bytes or a decoded value. ``place`` names it in an error."""
        return self.guarded(item, place, self._decode_or_convert, item, row)

    def guarded(
        self, item: Any, place: Callable[[], str], work: Callable[..., T], *given: Any
    ) -> T:
        """Return what some work on an item gives, and turn its failure into an error that names it."""
        try:
            return work(*given)
        except Exception as error:  # Decoders raise every kind for a damaged file.
            if not is_rows_fault(error):
                raise
            raise self._error_for(place(), item, error) from None

    def _decode_or_convert(self, item: Any, row: Mapping[str, Any]) -> Any:
        if isinstance(item, str | bytes):
            with self.open_item(item) as stream:
                return self.decode(stream, row)
        if (value := self.convert_decoded(item)) is None:
            raise ValueError(f"expected a path or a file's bytes, found {show(item)}")
        return value

    def _error_for(self, place: str, item: Any, error: Exception) -> DataError:
        cause = getattr(error, "strerror", None) or getattr(error, "error_string", None) or error
        what = f"the {self.noun}"
        # The files of paired folders may differ only in their folders.
        own = os.path.basename(place) if "://" in place else place.lstrip("./")
        if self.private or (may_name_patient(item) and not os.path.isdir(item)):
            place = f"{place}, column {show(self.inputs[0])}"
        elif isinstance(item, str) and not item.endswith(own):
            place, what = f"{place}, column {show(self.inputs[0])}", show(item)
        remedy = 'Mend or remove it, or pass on_error="skip" to the Loader.'
        if isinstance(error, FileNotFoundError):
            remedy = "If the paths are relative to another folder, name it with root=."
        elif isinstance(error, DataError):
            return DataError(f"{place}: {error}")
        return DataError(f"{place}: {what} can't be read: {printable(cause).rstrip('.')}. {remedy}")

    def locate(self, columns: Columns, source: Source, rows: Ints) -> list[MediaItem]:
        """Return each row's bytes, full path or value as it is, with the columns that are consulted."""
        items = list(map(_content, values_of(self.inputs[0], columns[self.inputs[0]])))
        if any(isinstance(item, str) for item in items):
            folders = [self.root] if self.root else self._folders(items, source, rows)
            folders += folders[-1:] * (len(items) - len(folders))
            items = [
                path_in(folder, item) if isinstance(item, str) else item
                for folder, item in zip(folders, items, strict=False)
            ]
        others = {name: values_of(name, columns[name]) for name in self.consulted}
        return [(item, {k: v[at] for k, v in others.items()}) for at, item in enumerate(items)]

    def _folders(self, items: list[Any], source: Source, rows: Ints) -> list[str]:
        """Return the folder where each row's path begins, or one for all: that of its own table."""
        name = self.inputs[0]
        if (folder := source.info.about.folders.get(name)) is not None:
            return [folder]
        home, at = home_of(source, rows, name)
        known = home.info.about.folders
        if name in known if home is source else None in known.values():
            paths = (item for item in items if isinstance(item, str) and "://" not in item)
            if not all(os.path.isabs(os.path.expanduser(path)) for path in paths):
                raise PipelineError(
                    f"Column {show(name)} was joined from tables in several folders, and it is no "
                    "longer known in which each path begins. Decode it before .cache(), .save(), "
                    "ph.concat() or ph.mix(), or name one folder with root=."
                )
        return folders_of(home, at)

    def items(self, source: Source, rows: Ints) -> Iterator[list[MediaItem]]:
        """Read and locate many rows, some at a time."""
        for start in range(0, len(rows), _ROWS):
            some = rows[start : start + _ROWS]
            columns = source.read(some, [*self.inputs, *self.consulted], Visit(0, 0, some))
            yield self.locate(columns, source, some)

    def paths(self, source: Source, rows: Ints) -> Iterator[object]:
        first = chain.from_iterable(self.items(source, rows[:1]))
        if any(isinstance(item, str) for item, _ in first):  # Bytes are not worth reading.
            yield from (item for run in self.items(source, rows) for item, _ in run)

    def key(self, source: Source) -> object:
        if source.info.user_code:  # The files can't be known without running it.
            return None
        runs = ([item for item, _ in run] for run in self.items(source, np.arange(len(source))))
        keys = [
            stronger(key_of_files(run, len(run) / len(source)), revisions.MEDIA) for run in runs
        ]
        return self.noun, repr({"inputs": self.inputs, "root": self.root, **self.options()}), keys

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """Return the options that decide the values. Stored keys depend on their names and order."""

    def open_item(self, item: str | bytes) -> IO[bytes]:
        """Open a path, a URL or a file's bytes as a stream that can seek."""
        if isinstance(item, bytes):
            return io.BytesIO(item)
        if "://" in item:
            if self.remote is None:
                raise ValueError("a URL in a column is not fetched, so download it first")
            return io.BytesIO(
                self.remote.with_retries(item, partial(self.remote.call, item, "cat_file"))
            )
        if os.path.isfile(item):
            return open(item, "rb")
        if os.path.exists(item):  # Such as a pipe, which would block.
            raise ValueError("it is not a regular file")
        with open_local(item) as member:
            return io.BytesIO(member.read())


def _content(value: Any) -> Any:
    if isinstance(value, Mapping) and {"bytes", "path"} >= value.keys():  # As `datasets` has them.
        value = value.get("bytes") or value.get("path")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def folders_of(source: Source, rows: Ints) -> list[str]:
    """Return the folder of the file that each row came from."""
    origins = source.provenance.origins(rows)
    if origins is None:
        return [""] * len(rows)
    base, names = source.info.about.base, source.provenance.file_names
    return [
        "" if file is None else os.path.dirname(os.path.join(base, names[file]))
        for file in origins.column(0).to_pylist()
    ]


def path_in(folder: str, name: str) -> str:
    """Join a path that a row gives to a folder, and mend its spelling if only that finds the file."""
    if "://" in name:
        return name
    path = os.path.join(folder, os.path.expanduser(name))
    # A table that was written on Windows, or by hand.
    mended = os.path.join(folder, name.strip().replace("\\", "/"))
    return path if mended == path or exists(path) or not exists(mended) else mended


def key_of_files(items: list[Any], share: float) -> str:
    """Return a cache key for the files among some items, which are that ``share`` of all."""
    found = list(map(_file_of, items))
    key = digest([each.key if isinstance(each, File) else each for each in found])
    files = [each for each in found if isinstance(each, File)]
    return stronger(key, digest_contents(files, share))


def _file_of(item: Any) -> object:
    try:
        return find(item) if isinstance(item, str) else None
    except DataError:
        return item
