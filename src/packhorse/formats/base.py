"""What a file format gives: blocks of a file, which are cheap to skip and are parsed on demand."""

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
    """Rows of a file, and the line or row on which each begins."""

    table: pa.Table
    lines: Ints
    counts: Counter[str] = field(default_factory=Counter)
    unread: tuple[str, ...] = ()
    """The columns that are there and were not asked for."""
    notes: tuple[str, ...] = ()
    """What the user is to be warned of."""


@dataclass(frozen=True)
class Block:
    """A few megabytes of a file. ``done`` is how far into the file it reaches, in bytes."""

    size: int
    done: int
    parse: Callable[[], ParsedBlock]
    row_blocks: Callable[[], Iterator["Block"]] | None = None
    """One block for each row, if a row can be parsed without its neighbours."""


class TypeMismatch(DataError):
    """A value does not fit the types that were guessed from the beginning of the data."""


class TooSparse(DataError):
    """The rows have so few keys in common that their table would be out of all proportion."""


def check_sparsity(place: str, rows: int, columns: int, filled: int, size: int) -> None:
    """Refuse a table of which only ``filled`` cells are given, by ``size`` bytes."""
    if (empty := rows * columns - filled) - 4 * size > (limit := limits.EMPTY_CELLS).value:
        raise TooSparse(
            f"{printable(place)}: {rows:,} rows have {columns:,} different keys, and each has few of "
            f"them, so their table would have {empty:,} empty cells. The limit is {limit} beyond "
            "four for each byte. Choose some keys with columns=, or put the keys that vary into one "
            f"nested object. {limit.remedy}"
        )


class Filling:
    """The same check for tables that are to be joined, made as each is added."""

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
    """A file format with its options, as a frozen dataclass: the reader of files from start to end."""

    parallel: ClassVar[bool] = False
    """Whether threads parse blocks faster."""
    holds_gil: ClassVar[bool] = False
    """Whether reading is all Python, so that a stream gains nothing by doing it on a thread."""
    classes: Mapping[str, list[Any]] = MappingProxyType({})
    """For each column that the files declare to hold class ids, the names."""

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
    @abstractmethod
    def unit(self) -> Literal["file", "line", "row"]:
        """What ``ParsedBlock.lines`` counts."""

    @abstractmethod
    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        """The blocks of a file, at least one, with those of the given columns that it has."""

    def column_names(self, file: File) -> list[str]:
        """The columns that a file begins with."""
        return list(next(self.for_stream(file, None).blocks(file, None)).parse().table.column_names)

    def with_classes(self, file: File, columns: tuple[str, ...] | None) -> "Format":
        """The format with the ``classes`` that the first file declares."""
        return self

    @property
    def respelled(self) -> Mapping[str, tuple[str, bool]] | None:
        """What ``About.respelled`` is to say, or None if only the settled format knows."""
        return {}

    def with_types(
        self, files: Sequence[File], columns: tuple[str, ...] | None, exact: bool
    ) -> "Format":
        """The format once it knows what holds for all the files, such as the columns' types.

        Unless it is to be ``exact`` it may guess, and parsing raises ``TypeMismatch`` if it was wrong.
        """
        return self

    def for_stream(self, file: File, columns: tuple[str, ...] | None) -> "Format":
        """The format for a stream, which goes by the beginning of one file."""
        return self

    def shards_of(self, files: Sequence[File]) -> list[tuple[File, int]]:
        """The parts of the files that can be read apart, each with about how much it holds."""
        return [(file, file.size) for file in files]

    def is_divisible(self, file: File) -> bool:
        """Whether several processes can each read a share of a large file."""
        return False

    def share_of(self, file: File, share: int, shares: int) -> list[File]:
        """The shards that begin in one of a divisible file's equal shares."""
        shards, sizes = zip(*self.shards_of([file]), strict=True)
        *starts, total = accumulate(sizes, initial=0)
        owners = [start * shares // max(1, total) for start in starts]
        return [shard for shard, owner in zip(shards, owners, strict=True) if owner == share]

    def shard_name(self, shard: File) -> str:
        """What a shard's lines or rows are counted in."""
        return shard.name

    def must_have_rows(self, shard: File) -> bool:
        """Whether something is wrong with a shard that has none."""
        return shard.span is None

    def dialect(self, file: File) -> dict[str, Any]:
        """How a file is understood to be written, for people."""
        return {}
