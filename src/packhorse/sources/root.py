"""The base class of data as it was opened, which has no other source beneath it."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from packhorse.sources.base import Source
from packhorse.sources.blocks import Blocks
from packhorse.sources.provenance import Provenance, SourceRows
from packhorse.sources.sequences import Sequences
from packhorse.util.arrays import Ints

if TYPE_CHECKING:
    from packhorse.io.file import File
    from packhorse.io.remote.client import Remote
    from packhorse.sources.arrow_rows import ArrowRows
    from packhorse.sources.watch import Watch


class Root(Source, Provenance):
    """A source that is the provenance of its own rows, and that says what was opened.

    A new one needs ``__len__``, ``info``, ``schema``, ``read`` and ``fingerprint``. Everything else
    has a default that suits rows in memory.
    """

    files: "Sequence[File]" = ()
    """The files that were opened."""
    folder: str | None = None
    """If each row is a file of media, the folder that holds them."""
    remote: "Remote | None" = None
    """What fetches the files that rows name, if those lie on another machine."""
    pandas_index: Any = None
    """The index of the frame that the rows came from, by which a Series is known to be theirs."""
    fetches_file_names = False
    """Whether ``file_names`` costs a download."""

    @property
    def provenance(self) -> Provenance:
        return self

    @property
    def root(self) -> "Root":
        return self

    def sequences(self, column: str) -> Sequences | None:
        return None

    @property
    def blocks(self) -> Blocks:
        return Blocks()

    @property
    def arrow(self) -> "ArrowRows":
        from packhorse.sources.arrow_rows import ArrowRows  # Most workers do without PyArrow.

        return ArrowRows.of(self)

    @property
    def file_names(self) -> Sequence[str]:
        return [file.name for file in self.files]

    @property
    def is_remote(self) -> bool:
        """Whether reading rows sends requests to another machine."""
        return bool(self.files) and self.files[0].remote is not None

    @property
    def is_pending(self) -> bool:
        """Whether the files are still to be converted, which even counting the rows would do."""
        return False

    @property
    def recipe(self) -> dict[str, str] | None:
        """If the rows are a store, the keys of what it was made from."""
        return None

    @property
    def values_changed(self) -> bool:
        """Whether an earlier release made the same rows with other values, such as a chat's labels."""
        return False

    def unit_of(self, file: int) -> str:
        """Return what a row is in one of the files: a "line", a "row", or the whole "file"."""
        about = self.info.about
        runs = (unit for first, unit in reversed(about.origin_units) if first <= file)
        return next(runs, about.origin_unit)

    def name_of(self, number: int) -> str:
        """Name a row that came from no line of a file, for an error message."""
        return f"Row {number:,}"

    def described(self) -> dict[str, Any]:
        """Return the format, the number of files and the dialect, for people to read."""
        return {"format": "", "files": len(self.file_names), "dialect": {}}

    def shown_files(self) -> Sequence[str]:
        """Return the names of the files that a report may show."""
        return () if self.info.about.private_files else self.file_names

    def local_paths(self) -> list[str]:
        """Return the files and folders on this machine that a report must never overwrite."""
        base, names = self.info.about.base, [name for name in self.file_names if "://" not in name]
        paths = [*names, *(os.path.join(base, name) for name in names if base)]
        return paths + [file.real for file in self.files if file.remote is None]

    def add_files(self, watch: "Watch") -> None:
        """Tell a watch the files that are read where they lie, and so must not be rewritten."""

    def groups(self, stable: bool) -> Callable[[Ints], list[Any]] | None:
        """Return a function from row numbers to the keys that a split keeps together by default."""
        return None

    def divide(self, rows: Ints) -> list[SourceRows] | None:
        """Divide some rows among the sources that they are drawn from, if there are any such."""
        return None
