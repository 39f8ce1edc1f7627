"""The options of ``ph.read`` and ``ph.stream``, and the data that was found for one such call."""

import codecs
import pkgutil
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from packhorse.errors import DataError, PipelineError
from packhorse.formats.base import Format
from packhorse.formats.registry import DEFAULTS, FormatSpec
from packhorse.io.decoding import Decoding
from packhorse.io.file import File
from packhorse.messages import printable, show
from packhorse.util import checks

Finder = Callable[[str], File | None]
"""A function that finds a file by its name within a folder, or gives None."""

_IN_PLACE = "Only Parquet and other training tools' files are read in place; use ph.stream()."
_PAIRED: dict[str, Any] = {"labels": None, "ignore": None, "unpaired": "error", "drawn_on": None}
"""The options for a dict of folders, with their defaults."""


@dataclass(frozen=True)
class ReadOptions:
    """The options of ``ph.read``. Those that only some formats take are declared in the registry."""

    format: str | None = None
    columns: Any = None
    line_ends: str = "unify"
    max_row_bytes: int = 1_000_000_000
    verify: bool = False
    cache: bool | None = None
    max_block_bytes: int = 2_000_000_000
    storage_options: Any = None
    retries: int = 6
    timeout: float = 60.0
    disk_cache: int = 0
    split: str | None = None
    config: str | None = None
    revision: str | None = None
    labels: Any = None
    ignore: int | None = None
    unpaired: str = "error"
    drawn_on: str | None = None
    given: Mapping[str, Any] = field(default_factory=dict)
    """The options of particular formats that have another value than their default."""

    @classmethod
    def names(cls) -> list[str]:
        """Return the name of every option, of any format."""
        return [*(each.name for each in fields(cls) if each.name != "given"), *DEFAULTS]

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Sort the keyword arguments of a call into the common options and those of formats."""
        common = {name: value for name, value in arguments.items() if name not in DEFAULTS}
        given = {
            name: value
            for name, value in arguments.items()
            if name in DEFAULTS and not _is_default(value, DEFAULTS[name])
        }
        return cls(**common, given=given)

    def check_for(self, *formats: FormatSpec) -> None:
        """Refuse an option that none of the formats takes. The message is about the first."""
        spec = formats[0]
        for name in self.given:
            if not any(name in each.options for each in formats):
                hint = spec.hints.get(name, "Leave it out.")
                raise PipelineError(f"{name}= does not apply to {spec.title}. {hint}")
        if self.refuses_cache and not any(each.in_place for each in formats):
            raise PipelineError(f"cache= does not apply to {spec.title}. {_IN_PLACE}")

    def check_not_paired(self) -> None:
        """Refuse the options that only a dict of folders takes."""
        for name, default in _PAIRED.items():
            if not _is_default(getattr(self, name), default):
                raise PipelineError(
                    f'{name}= is for folders that are paired, as in {{"image": "images/", "mask": '
                    '"masks/"}. Leave it out.'
                    + " To train on a column of classes, pass labels= to .batch()."
                    * (name == "labels")
                )

    def for_one_column(self) -> Self:
        """Return the options with which each column of a dict of folders is found."""
        return replace(self, **_PAIRED)

    @property
    def refuses_cache(self) -> bool:
        """Whether ``cache=False`` was passed. The default leaves the choice to the format."""
        return self.cache is not None and not self.cache

    def for_format(self, spec: FormatSpec) -> dict[str, Any]:
        """Return the value of each option that a format takes."""
        defaults = {**spec.options, **spec.aliases.get(self.format or "", {})}
        return {name: self.given.get(name, default) for name, default in defaults.items()}

    def wanted_columns(self) -> tuple[str, ...] | None:
        """Return the columns to read, or None for all."""
        return None if self.columns is None else tuple(checks.names("columns", self.columns))

    def block_limit(self) -> int:
        """Return the most bytes that a block which is read in place may take."""
        return checks.whole("max_block_bytes", self.max_block_bytes)

    def decoding(self) -> Decoding:
        """Return how the bytes of files are to become text."""
        checks.one_of("line_ends", self.line_ends, ("unify", "keep"))
        limit = checks.whole("max_row_bytes", self.max_row_bytes)
        return Decoding(_codec(self.given.get("encoding")), self.line_ends == "keep", limit)

    def reader(self, spec: FormatSpec) -> Format:
        """Make the reader of a format that has one. That checks the values of its options."""
        assert spec.reader is not None
        specific = self.for_format(spec)
        specific.pop("encoding", None)  # The decoding has it.
        reader: Format = pkgutil.resolve_name(spec.reader)(self.decoding(), **specific)
        return reader

    def with_stated(self, files: list[File], spec: FormatSpec) -> Self:
        """Replace defaults by the options that a server or a dataset's card states for all files."""
        if not any(file.stated for file in files):
            return self
        columns = _stated_value(files, "columns", None) if self.columns is None else self.columns
        stated = {
            name: value
            for name, default in spec.options.items()
            if name not in self.given
            if (value := _stated_value(files, name, default)) is not default
        }
        if "separator" in self.given:
            stated.pop("rows", None)
        # A card's classes may be those of a file of metadata, and not of folders.
        folders = (posixpath.basename(posixpath.dirname(file.name)) for file in files)
        if not set(stated.get("classes", ())).issuperset(folders):
            stated.pop("classes", None)
        return replace(self, columns=columns, given={**self.given, **stated})


@dataclass(frozen=True)
class FoundData:
    """The data that some paths name, with all that is needed to open it."""

    label: str
    paths: list[str]
    format: FormatSpec
    options: ReadOptions
    columns: tuple[str, ...] | None
    files: list[File] = field(default_factory=list)
    """The files of the data. There are none if the paths are folders that list their own."""
    reader: Format | None = None
    """The parser of the files, or None if the format is not parsed from start to end."""
    indexes: list[tuple[File, Finder]] = field(default_factory=list)
    """The index of each folder of MDS, with a function that finds its shards."""
    split: str | None = None
    """The split to take from a DatasetDict."""
    classes: Any = None
    """The classes of folders, as they are given or as a card states them."""


def _is_default(value: Any, default: Any) -> bool:
    # Only texts are compared, since an array would answer with an array.
    return value is default or (isinstance(value, str) and value == default)


def _stated_value(files: list[File], name: str, default: Any) -> Any:
    """Return the value of an option that is stated for the files, which must all agree."""
    first, *others = (file.stated.get(name, default) for file in files)
    for file, other in zip(files[1:], others, strict=True):
        if other != first:
            raise DataError(
                f"{printable(files[0].name)} and {printable(file.name)} are stated to differ in "
                f"their {name}: {show(first)} and {show(other)}. Read them apart, or pass {name}=."
            )
    return first


def _codec(encoding: str | None) -> str | None:
    """Return Python's own name for an encoding, so that each has one spelling in the cache key."""
    if encoding is None:
        return None
    try:
        "".encode(encoding)  # Also refuses the codecs that are not for text.
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, TypeError, ValueError):
        raise PipelineError(
            f'encoding must name an encoding, such as "utf-8" or "cp1252", found {show(encoding)}.'
        ) from None
