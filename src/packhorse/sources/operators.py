"""The base class of sources that lie on top of another, and the ways to walk down such a chain."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING

from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.blocks import Blocks
from packhorse.sources.columns import Columns, Fetched
from packhorse.sources.provenance import Provenance
from packhorse.sources.schema import Schema
from packhorse.sources.sequences import Sequences
from packhorse.sources.visit import Visit
from packhorse.util.arrays import Ints

if TYPE_CHECKING:
    from packhorse.sources.arrow_rows import ArrowRows
    from packhorse.sources.watch import Watch


class Operator(Source):
    """A source made from ``inner``. It passes on every member that it does not override.

    The exception is ``cache_key``, so that an operator's rows are cached only once it has a key.
    """

    def __init__(self, inner: Source) -> None:
        self.inner = inner

    def __len__(self) -> int:
        return len(self.inner)

    @cached_property
    def info(self) -> SourceInfo:
        return self.inner.info

    @property
    def schema(self) -> Schema:
        return self.inner.schema

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        return self.inner.read(rows, columns, visit)

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.inner.fetch(rows, visit)

    @property
    def fingerprint(self) -> str:
        return self.inner.fingerprint

    @property
    def provenance(self) -> Provenance:
        return self.inner.provenance

    def sequences(self, column: str) -> Sequences | None:
        return self.inner.sequences(column)

    @property
    def blocks(self) -> Blocks:
        return self.inner.blocks

    @property
    def arrow(self) -> "ArrowRows":
        return self.inner.arrow

    def inner_rows(self, rows: Ints) -> Ints:
        """Return the rows of ``inner`` that some of this source's rows are made from."""
        return rows

    @property
    def renaming(self) -> dict[str, str] | None:
        """If it keeps only some columns, each one's new name with the name that ``inner`` gives it."""
        return None

    @property
    def changed_columns(self) -> Sequence[str]:
        """The columns of ``inner`` whose values it is known to change. A map may change any."""
        return ()

    @property
    def skips_rows(self) -> bool:
        """Whether it leaves out rows that could not be used, rather than those the user chose."""
        return False

    def add_files(self, watch: "Watch") -> None:
        """Tell a watch the files that this operator itself reads, such as the images of a column."""

    def over(self, inner: Source) -> "Operator":
        """Return the same operator on top of another source."""
        operator = copy.copy(self)
        operator.inner = inner
        return operator


def operators(source: Source) -> Iterator[Operator]:
    """Yield the operators that a source ends with, from the last that was applied to the first."""
    while isinstance(source, Operator):
        yield source
        source = source.inner


def before_operators(source: Source) -> Source:
    """Return the source beneath those operators: a root, or windows, which make rows of their own."""
    return next((each.inner for each in reversed(list(operators(source)))), source)


def descend(source: Source, rows: Ints, past: Callable[[Source], object]) -> tuple[Source, Ints]:
    """Go beneath operators while ``past`` is true of them. Return that source, and the rows in it."""
    while isinstance(source, Operator) and past(source):
        rows, source = source.inner_rows(rows), source.inner
    return source, rows


def before_user_code(source: Source, rows: Ints) -> tuple[Source, Ints]:
    """Return the source beneath the user's maps, and the rows in it. A root may still run code."""
    return descend(source, rows, lambda each: each.info.user_code)


def current_names(
    source: Source, columns: Iterable[str], since: Source | None = None
) -> dict[str, str]:
    """Follow columns from beneath the operators, or from the one ``since``.

    Return each one's name now, with its name there.
    """
    names = {name: name for name in columns}
    for each in reversed(list(takewhile(lambda each: each is not since, operators(source)))):
        if each.renaming is not None:
            names = {new: names[old] for new, old in each.renaming.items() if old in names}
    return names


def original_name(source: Source, column: str) -> str:
    """Return what a column was called before the operators renamed it."""
    for each in operators(source):
        column = (each.renaming or {}).get(column, column)
    return column


def rebased(template: Source, root: Source) -> Source:
    """Return the operators of ``template`` on top of other rows, such as one window of a stream."""
    return template.over(rebased(template.inner, root)) if isinstance(template, Operator) else root
