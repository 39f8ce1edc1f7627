"""What a file format gives: blocks of a file, which are cheap to skip and are parsed on demand."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import pyarrow as pa

from packhorse.arrays import Ints
from packhorse.sources.opening import File


@dataclass(frozen=True)
class Parsed:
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
    parse: Callable[[], Parsed]


class Misfit(Exception):
    """A value does not fit the types that were guessed from the beginning of the data."""


class Format(ABC):
    """A file format with its options: a dataclass, whose ``repr`` is part of the cache key."""

    parallel: ClassVar[bool] = False
    """Whether threads parse blocks faster."""

    @property
    @abstractmethod
    def unit(self) -> Literal["file", "line", "row"]:
        """What ``Parsed.lines`` counts."""

    @abstractmethod
    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        """The blocks of a file, at least one, with those of the given columns that it has."""

    def settled(
        self, files: Sequence[File], columns: tuple[str, ...] | None, sure: bool
    ) -> "Format":
        """The format once it knows what holds for all the files, such as the columns' types.

        Unless it is to be ``sure`` it may guess, and parsing raises ``Misfit`` if it was wrong.
        """
        return self

    def dialect(self, file: File) -> dict[str, Any]:
        """How a file is understood to be written, for people."""
        return {}
