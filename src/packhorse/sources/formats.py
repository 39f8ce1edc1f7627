"""What a file format gives: blocks of a file, which are cheap to skip and are parsed on demand."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

import pyarrow as pa

from packhorse.arrays import Ints
from packhorse.sources.discover import File


@dataclass(frozen=True)
class Parsed:
    """Rows of a file, and the line or row on which each begins."""

    table: pa.Table
    lines: Ints
    counts: Counter[str] = field(default_factory=Counter)
    unread: tuple[str, ...] = ()
    """The columns that are there and were not asked for."""


@dataclass(frozen=True)
class Block:
    """A few megabytes of a file. ``done`` is how far into the file it reaches, in bytes."""

    size: int
    done: int
    parse: Callable[[], Parsed]


class Format(Protocol):
    """A file format with its options: a dataclass, whose ``repr`` is part of the cache key."""

    @property
    def unit(self) -> Literal["file", "line", "row"]:
        """What ``Parsed.lines`` counts."""

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        """The blocks of a file, at least one, with those of the given columns that it has."""
