"""Steps: the library's own changes to columns, such as decoding or scaling, made on each read."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.messages import listing
from packhorse.plan.keys import derive
from packhorse.sources.base import Source, SourceInfo, StepInfo
from packhorse.sources.columns import Columns, Fetched, count_of
from packhorse.sources.operators import Operator, operators
from packhorse.sources.randomness import generators
from packhorse.sources.schema import Field, Schema
from packhorse.sources.selected import Selected
from packhorse.sources.sequences import Sequences
from packhorse.sources.visit import Visit
from packhorse.sources.watch import MOST_PATHS, Watch
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Ints
from packhorse.util.hashing import digest

if TYPE_CHECKING:
    import pyarrow as pa

    from packhorse.sources.arrow_rows import ArrowRows

Place = Callable[[int], str]
"""Names one of the rows at hand, for an error message."""


class StepRows(NamedTuple):
    """The rows that a step is given, and which visit of them this is."""

    source: Source
    """The source beneath the step."""
    numbers: Ints
    visit: Visit

    def place(self, at: int) -> str:
        """Describe where one of the rows came from, for an error message."""
        return self.source.provenance.place(int(self.numbers[min(at, len(self.numbers) - 1)]))

    @property
    def key(self) -> int:
        """The key of the step's random numbers in this epoch. A row's are those at its draw."""
        return derive(self.visit.seed, "step", len(self.source.info.random), self.visit.epoch)

    def generators(self) -> Iterator[np.random.Generator]:
        """Yield a generator for each row, which depends on the visit and never on the worker."""
        return iter(generators(self.key, self.visit.draws))


class Step(ABC):
    """A change to some columns of many rows at once. It has no state, so any worker can run it."""

    inputs: tuple[str, ...]
    decodes: ClassVar[bool] = False
    """Whether it makes values of paths or names, and so is left out of an ``undecoded`` visit."""
    defers: ClassVar[bool] = False
    """Whether it takes and gives images that are yet to be made, as a ``deferred`` visit does."""
    keeps_lengths: ClassVar[bool] = False
    """Whether each output is as long as the token ids were. Only such a step may change those."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The columns that take the place of the inputs."""
        return self.inputs

    @property
    def consulted(self) -> tuple[str, ...]:
        """The other columns that the step is given, and leaves as they are."""
        return ()

    @property
    def random(self) -> str | None:
        """The step's name for messages, such as "random crop", if it draws random numbers.

        It then has no cache key. A Dataset refuses to cache it, and a stream's cache keeps one draw.
        """
        return None

    @abstractmethod
    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        """Make the outputs from the inputs of some rows."""

    def finish(self, columns: Columns, visit: Visit) -> Columns:
        """If it ``defers``, make the images in some columns for a reader who does not."""
        return columns

    @abstractmethod
    def output(self, given: Field) -> Field:
        """State the type and the role of an output, given what is known under its name so far."""

    @abstractmethod
    def key(self, source: Source) -> object:
        """Return all that decides the outputs beside the inputs, as JSON. Stores record its digest."""

    @abstractmethod
    def describe(self) -> str:
        """Say what is done to the inputs, for a report, such as "standardized", or else nothing."""

    def about(self, about: DatasetMetadata) -> DatasetMetadata:
        """Return the metadata of the rows after this step."""
        return about

    def measurer(self, source: Source) -> Callable[[Ints], Ints] | None:
        """Return a function that gives the output's length in each row without making it, if any."""
        return None

    def paths(self, source: Source, rows: Ints) -> Iterable[object]:
        """Return the files that it reads for some rows."""
        return ()

    def size(self) -> int:
        """Return about how many bytes it adds to a row."""
        return 0


class Derived(Operator):
    """The rows of ``inner`` after a step. The step runs only if one of its outputs is read."""

    def __init__(self, inner: Source, step: Step) -> None:
        super().__init__(inner)
        self.step = step
        self._inputs, self._touched = set(step.inputs), {*step.inputs, *step.outputs}
        if TOKENS in self._touched and not step.keeps_lengths:
            raise PipelineError(f'"{TOKENS}" holds token ids, which only .map() can change.')
        for name in step.inputs:
            checks.has_column(name, inner.schema.names)
        done = step.describe()
        self._step_info = StepInfo(done and f"{listing(step.inputs, 8)} {done}", step.random)

    @property
    def changed_columns(self) -> Sequence[str]:
        return self.step.inputs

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
    def info(self) -> SourceInfo:
        return self.inner.info.after(self._step_info, self.step.about)

    @cached_property
    def schema(self) -> Schema:
        inner, made = self.inner.schema, set(self.step.outputs)
        fields = (inner[name] for name in self._renamed(inner.names))
        return Schema(self.step.output(each) if each.name in made else each for each in fields)

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        step = self.step
        untouched = columns is not None and self._touched.isdisjoint(columns)
        if untouched or (visit.undecoded and (step.decodes or step.defers)):
            return self.inner.read(rows, columns, visit)
        wanted = dict.fromkeys([*(columns or ()), *step.consulted])
        kept = [name for name in wanted if name not in self._touched]
        below = replace(visit, deferred=True) if step.defers else visit
        found = self.inner.read(rows, None if columns is None else [*kept, *step.inputs], below)
        names = columns or self._renamed(list(found))
        if not count_of(found):
            return {name: [] for name in names}
        given = {name: found[name] for name in (*step.inputs, *step.consulted)}
        found |= step(given, StepRows(self.inner, rows, visit))
        found = {name: found[name] for name in names}
        return step.finish(found, visit) if step.defers and not visit.deferred else found

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.read(rows, None, visit)

    @property
    def cache_key(self) -> str | None:
        inner = None if self.step.random else self.inner.cache_key
        own = None if inner is None else self.step.key(self.inner)
        return None if own is None else digest(inner, own)

    def sequences(self, column: str) -> Sequences | None:
        if column not in self._touched:
            return self.inner.sequences(column)
        if self.step.keeps_lengths:
            ids = self.inner.sequences(TOKENS) if column in self.step.outputs else None
            return ids and Sequences.by_reading(self, column, ids.lengths)._replace(known=ids.known)
        lengths = self.step.measurer(self.inner)
        return None if lengths is None else Sequences.by_reading(self, column, lengths)

    @property
    def arrow(self) -> "ArrowRows":
        from packhorse.sources.arrow_rows import ArrowRows

        sizes = self.inner.arrow.sizes
        return ArrowRows.of(self, lambda rows: sizes(rows) + self.step.size(), self._table)

    def _table(self, rows: Ints, visit: Visit) -> "pa.Table":
        from packhorse.sources.arrow_rows import read_table, stored_form, table_from

        # A table of ``inner`` would have the images that the step replaces, decoded at full size.
        if self.info.user_code or not len(rows) or self.step.defers:
            return read_table(self, rows, visit)
        # The other columns stay in the form that they have.
        table = self.inner.arrow.table(rows, visit)
        made = self.read(rows, self.step.outputs, visit)
        names = [*self.schema.names, *(name for name in ORIGIN if name in table.column_names)]
        return table_from(
            [
                stored_form(name, made[name]) if name in made else (table.field(name), table[name])
                for name in names
            ]
        )

    def add_files(self, watch: Watch) -> None:
        inner = self.inner
        if watch.loop and type(self.step).paths is not Step.paths and not inner.info.user_code:
            with contextlib.suppress(DataError):  # The loop reports a bad row, or skips it.
                # Rows from all over data in blocks would have every block decoded.
                stride = -(-len(inner) // MOST_PATHS) if inner.blocks.bounds is None else 1
                rows = np.arange(0, min(len(inner), stride * MOST_PATHS), stride or 1)
                watch.add_paths(self.step.paths(inner, rows))


class StepBehind(NamedTuple):
    """The latest step that made a column, if it is among a source's operators."""

    step: Step | None
    source: Source
    """The rows that the step is given, one for each row of the source that was asked."""
    mapped: bool
    """Whether a map of the user's may have changed the column since."""


def step_behind(source: Source, column: str) -> StepBehind:
    """Find the step that has made a column, beneath any selections, new names and maps."""
    rows = np.arange(0 if source.info.streamed else len(source))
    calls, names = source.info.calls, {None, column}
    step, beneath = None, source
    for each in operators(source):
        if isinstance(each, Derived) and column in each.step.outputs:
            step, beneath = each.step, each.inner
            break
        rows, column = each.inner_rows(rows), (each.renaming or {}).get(column, column)
        names.add(column)
        beneath = each.inner
    mapped = any(call.column in names for call in calls[len(beneath.info.calls) :])
    return StepBehind(step, Selected(beneath, rows), mapped)


def has_steps(source: Source) -> bool:
    """Return whether reading a source runs any step."""
    return any(isinstance(each, Derived) for each in operators(source))
