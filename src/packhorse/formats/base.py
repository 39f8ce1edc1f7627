"""The base class of file formats, which cut a file into blocks that are parsed on demand."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import pyarrow as pa

from packhorse import limits
from packhorse.errors import DataError
from packhorse.io.file import File
from packhorse.messages import printable
from packhorse.util.arrays import Ints

JSON_NAME = re.compile(r"\.json(\.\w+)?\Z", re.IGNORECASE)
"""The names of the files that may hold one JSON value, and not one on each line."""


@dataclass(frozen=True)
class ParsedBlock:
    """The rows of one block as a table, with the line or row of the file on which each begins."""

    table: pa.Table
    lines: Ints
    counts: Counter[str] = field(default_factory=Counter)
    unread: tuple[str, ...] = ()
    """The columns that the file has and that were not asked for."""
    notes: tuple[str, ...] = ()
    """Warnings for the user."""


@dataclass(frozen=True)
class Block:
    """A few megabytes of a file, which are cheap to skip because they are not yet parsed.

    ``done`` is how far into the file the block reaches, in bytes.
    """

    size: int
    done: int
    parse: Callable[[], ParsedBlock]
    row_blocks: Callable[[], Iterator["Block"]] | None = None
    """Yields one block for each row, if a row can be parsed alone, so that bad ones can be skipped."""


class TypeMismatch(DataError):
    """The error for a value that does not fit the types that were guessed from the first rows."""


class TooSparse(DataError):
    """The error for rows with so few keys in common that their table would be nearly empty."""


def check_sparsity(place: str, rows: int, columns: int, filled: int, size: int) -> None:
    """Refuse a table whose empty cells are out of proportion to the ``size`` bytes it came from."""
    if (empty := rows * columns - filled) - 4 * size > (limit := limits.EMPTY_CELLS).value:
        raise TooSparse(
            f"{printable(place)}: {rows:,} rows have {columns:,} different keys, and each has few of "
            f"them, so their table would have {empty:,} empty cells. The limit is {limit} beyond "
            "four for each byte. Choose some keys with columns=, or put the keys that vary into one "
            f"nested object. {limit.remedy}"
        )


class SparsityCheck:
    """A running ``check_sparsity`` for tables that are to be joined, made as each is added."""

    def __init__(self, place: str) -> None:
        self._place, self._names = place, set[str]()
        self._rows = self._filled = self._size = 0

    def add(self, table: pa.Table, size: int) -> None:
        """Count a table that was read from ``size`` bytes."""
        self._names.update(table.column_names)
        self._rows, self._size = self._rows + len(table), self._size + size
        self._filled += len(table) * table.num_columns
        check_sparsity(self._place, self._rows, len(self._names), self._filled, self._size)


class Format(ABC):
    """A file format with its options, which reads files from start to end.

    Each subclass is a frozen dataclass, and needs only ``key`` and ``blocks``.
    """

    parallel: ClassVar[bool] = False
    """Whether threads parse blocks faster."""
    holds_gil: ClassVar[bool] = False
    """Whether reading is all Python, so that a stream gains nothing by doing it on a thread."""
    classes: Mapping[str, list[Any]] = MappingProxyType({})
    """The names of the classes of each column that the files declare to hold class ids."""

    @property
    @abstractmethod
    def key(self) -> str:
        """The format and each option that changes its rows, as text for the cache key.

        Users' stores are recognised by this text. Write it out, and keep it as it is when a class or
        a field is renamed.
        """

    @property
    def revision(self) -> object:
        """What has joined the cache key since the first release, whose stores know only ``key``.

        That is a number of ``store.revisions``, and the options that were added.
        """
        return None

    @property
    def unit(self) -> Literal["file", "line", "row"]:
        """The word for what ``ParsedBlock.lines`` counts, as error messages use it."""
        return "row"

    @abstractmethod
    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        """Yield the blocks of a file, at least one, with those of the given columns that it has."""

    def column_names(self, file: File) -> list[str]:
        """Return the names of the columns that a file's first rows have."""
        return list(next(self.for_stream(file, None).blocks(file, None)).parse().table.column_names)

    def with_classes(self, file: File, columns: tuple[str, ...] | None) -> "Format":
        """Return the format with the ``classes`` that the first file declares."""
        return self

    @property
    def respelled(self) -> Mapping[str, tuple[str, bool]] | None:
        """The columns of numbers that lose their spelling, or None until ``with_types`` has looked."""
        return {}

    def with_types(
        self, files: Sequence[File], columns: tuple[str, ...] | None, exact: bool
    ) -> "Format":
        """Return the format with what holds for all the files, such as the columns' types.

        Unless it must be ``exact`` it may guess, and parsing raises ``TypeMismatch`` if it was wrong.
        """
        return self

    def for_stream(self, file: File, columns: tuple[str, ...] | None) -> "Format":
        """Return the format for a stream, which takes its types from the beginning of one file."""
        return self

    def shards_of(self, files: Sequence[File]) -> list[tuple[File, int]]:
        """Return the parts of the files that can be read separately, each with its rough size."""
        return [(file, file.size) for file in files]

    def is_divisible(self, file: File) -> bool:
        """Return whether several processes can each read a share of a large file."""
        return False

    def share_of(self, file: File, share: int, shares: int) -> list[File]:
        """Return the shards that begin in one of a divisible file's equal shares."""
        shards, sizes = zip(*self.shards_of([file]), strict=True)
        *starts, total = accumulate(sizes, initial=0)
        owners = [start * shares // max(1, total) for start in starts]
        return [shard for shard, owner in zip(shards, owners, strict=True) if owner == share]

    def shard_name(self, shard: File) -> str:
        """Return a shard's name for messages, which says where its lines or rows are counted from."""
        return shard.name

    def must_have_rows(self, shard: File) -> bool:
        """Return whether a shard without rows is a sign that something is wrong."""
        return shard.span is None

    def dialect(self, file: File) -> dict[str, Any]:
        """Describe how a file is understood to be written, such as its encoding, for people to read."""
        return {}
