"""Columns that the library makes from other columns, whenever they are read."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import filterfalse
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.sources.base import Operator, Source, no_tokens
from packhorse.sources.columns import Columns, Fetched, count_of
from packhorse.sources.visit import Visit
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Ints, Ragged
from packhorse.util.hashing import digest

if TYPE_CHECKING:
    import pyarrow as pa

    from packhorse.sources.watch import Watch
    from packhorse.store.metadata import About

Place = Callable[[int], str]
"""Names one of the rows at hand, for an error message."""


class Step(ABC):
    """Replaces some columns. It has no state, and works on many rows at once."""

    inputs: tuple[str, ...]
    optional: ClassVar[bool] = False
    """Whether a ``raw`` visit gets the inputs instead."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The columns that take the place of the inputs."""
        return self.inputs

    @property
    def consulted(self) -> tuple[str, ...]:
        """Other columns that it is given, and leaves as they are."""
        return ()

    @abstractmethod
    def __call__(self, columns: Columns, source: Source, rows: Ints, place: Place) -> Columns:
        """The outputs for the inputs of some rows of ``source``."""

    def identity(self, source: Source) -> object:
        """All that decides the outputs, beside the inputs."""
        return type(self).__name__, repr(vars(self))

    def about(self, about: "About") -> "About":
        """What is known of the rows after this step."""
        return about

    def lengths(self, source: Source, rows: Ints) -> Ints | None:
        """How long the output of each row is, where that is known without making it."""
        return None

    def paths(self, source: Source, rows: Ints) -> Iterable[object]:
        """The files that it reads for some rows."""
        return ()

    def size(self) -> int:
        """About how many bytes it adds to a row."""
        return 0


class Derived(Operator):
    """The rows of ``inner`` after a step. The step runs only if one of its outputs is read."""

    def __init__(self, inner: Source, step: Step) -> None:
        super().__init__(inner)
        self.step = step
        self._inputs, self._touched = set(step.inputs), {*step.inputs, *step.outputs}
        if TOKENS in self._touched:
            raise PipelineError(f'"{TOKENS}" holds token ids, which only .map() can change.')
        for name in step.inputs:
            checks.has_column(name, inner.column_names)

    def _renamed(self, names: Sequence[str]) -> list[str]:
        step = self.step
        if step.outputs == step.inputs:
            return list(names)
        first = next(at for at, name in enumerate(names) if name in self._inputs)
        return [
            *names[:first],
            *step.outputs,
            *filterfalse(self._inputs.__contains__, names[first:]),
        ]

    @cached_property
    def column_names(self) -> list[str]:
        return self._renamed(self.inner.column_names)

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        step = self.step
        untouched = columns is not None and self._touched.isdisjoint(columns)
        if untouched or (visit.raw and step.optional):
            return self.inner.read(rows, columns, visit)
        wanted = dict.fromkeys([*(columns or ()), *step.consulted])
        kept = [name for name in wanted if name not in self._touched]
        found = self.inner.read(rows, None if columns is None else [*kept, *step.inputs], visit)
        names = columns or self._renamed(list(found))
        if not count_of(found):
            return {name: [] for name in names}
        given = {name: found[name] for name in (*step.inputs, *step.consulted)}
        found |= step(
            given, self.inner, rows, lambda i: self.place(int(rows[min(i, len(rows) - 1)]))
        )
        return {name: found[name] for name in names}

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.read(rows, None, visit)

    def table(self, rows: Ints, visit: Visit) -> "pa.Table":
        from packhorse.sources.arrow_rows import stored_form, table_from
        from packhorse.store.manifest import ORIGIN

        if self.user_code or not len(rows):
            return Source.table(self, rows, visit)
        # The other columns stay in the form that they have.
        table = self.inner.table(rows, visit)
        made = self.read(rows, self.step.outputs, visit)
        names = [*self.column_names, *(name for name in ORIGIN if name in table.column_names)]
        return table_from(
            [
                stored_form(name, made[name]) if name in made else (table.field(name), table[name])
                for name in names
            ]
        )

    @property
    def identity(self) -> str | None:
        inner = self.inner.identity
        own = None if inner is None else self.step.identity(self.inner)
        return None if own is None else digest(inner, own)

    @property
    def about(self) -> "About":
        return self.step.about(self.inner.about)

    def add_files(self, watch: "Watch") -> None:
        from packhorse.sources.watch import MOST_PATHS

        inner = self.inner
        inner.add_files(watch)
        if watch.loop and type(self.step).paths is not Step.paths and not inner.user_code:
            with contextlib.suppress(DataError):  # The loop reports a bad row, or skips it.
                # Rows from all over data in blocks would have every block decoded.
                stride = -(-len(inner) // MOST_PATHS) if inner.blocks is None else 1
                rows = np.arange(0, min(len(inner), stride * MOST_PATHS), stride or 1)
                watch.add_paths(self.step.paths(inner, rows))

    def runs(self, column: str = TOKENS) -> Ragged | None:
        return None if column in self._touched else self.inner.runs(column)

    def lengths(self, rows: Ints, column: str = TOKENS) -> Ints:
        if column not in self._touched:
            return self.inner.lengths(rows, column)
        lengths = self.step.lengths(self.inner, rows)
        if lengths is None:
            raise no_tokens(self, column)
        return lengths

    def sizes(self, rows: Ints) -> Ints:
        return self.inner.sizes(rows) + self.step.size()
