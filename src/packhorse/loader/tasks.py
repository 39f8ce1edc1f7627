"""Tasks, which are batches that are still to be made, and how one rank's are cut from a plan."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor, Dealing, Stretch
from packhorse.plan.overflow import LeftOut
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.util.arrays import Ints, offsets_of

if TYPE_CHECKING:
    from packhorse.streams.rows import StreamRows

_AT_ONCE = 256
"""How many of a rank's plans are cut at a time."""


class RankPlace(NamedTuple):
    """A rank, the number of ranks, and the number of batches that make an optimiser step."""

    rank: int = 0
    world_size: int = 1
    accumulate: int = 1


@dataclass(slots=True)
class Task:
    """One batch that is still to be made, and its place in the epoch.

    Once all ranks have taken its step, ``dealt`` batches of ``stretch`` are gone, and if it is the
    ``last``, so is the epoch. ``targets`` is the number of labels in its optimiser step, or the
    reason why that is not known.
    """

    plan: Plan
    epoch: int
    step: int
    targets: int | str | None
    stretch: Stretch
    dealt: int
    last: bool
    window_rows: "StreamRows | None" = None
    """For a stream, the rows of its current windows, which the plan's row numbers refer to."""
    filler_row: int = 0
    """The row that a filler is made like."""
    blocks: dict[int, Any] | None = None
    """For slices and patches, the decoded blocks that the rows are cut from, by their numbers."""
    needs_image: bool = True
    """False if it is known that no rank has an image in this step."""
    narrowed: bool = False
    """Whether the task was sent to a process, so that ``window_rows`` has only the batch's rows."""
    late_columns: tuple[str, ...] = ()
    """The columns of ``window_rows`` that the stream's first batch lacks, and so this one too."""
    is_newest: bool = field(default=False, init=False)
    """Whether its dealer waits just after it, and so will go on from where a burst moves it.
    That is not so for a copy."""
    step_targets: Sequence[int | None] = ()
    """The ``targets`` of each optimiser step of the stretch."""

    @property
    def cursor_after(self) -> Cursor:
        """The position once every rank has taken this task's step."""
        return self.stretch.cursor(self.dealt)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker needs only the plan and its rows, and the stretch is as large as a window.
        plan, window_rows = self.plan, self.window_rows
        if window_rows is not None:
            rows, places = np.unique(plan.rows, return_inverse=True)
            plan = replace(plan, rows=places)
            window_rows = window_rows.subset(rows if len(rows) else np.arange(1))
        narrowed = window_rows is not None
        extras = self.filler_row, self.blocks, self.needs_image, narrowed, self.late_columns
        return Task, (plan, self.epoch, self.step, None, None, 0, False, window_rows, *extras)


def is_epoch_start(cursor: Cursor) -> bool:
    """Return whether nothing of a cursor's epoch has been handed over yet."""
    return cursor.unit + cursor.units == 0


class Dealer(ABC):
    """The base of what deals one rank its tasks, from a dataset or from one lane of a stream."""

    def __init__(self, pipeline: Pipeline, place: RankPlace) -> None:
        self.rank, self.world_size, self.accumulate = place
        self.pipeline = pipeline
        group = place.world_size * place.accumulate
        self._dealing = Dealing(pipeline.size or 1, group, pipeline.drop_last)
        pipeline.check_copies(group)

    @abstractmethod
    def stretches(self, cursor: Cursor) -> Iterator[Stretch]:
        """Yield the batches of all ranks from a cursor to its epoch's end, about a window at a time."""

    def _source(self, stretch: Stretch) -> Source:
        """Return the source whose rows a stretch's plan numbers."""
        return self.pipeline.source

    def _window(self, stretch: Stretch) -> "tuple[StreamRows | None, tuple[str, ...]]":
        """Return the ``window_rows`` and the ``late_columns`` of a stretch's tasks."""
        return None, ()

    def step(self, cursor: Cursor) -> int:
        """Return the number of the step that comes next at a cursor."""
        return cursor.step(self._dealing, self.world_size)

    def steps_of(self, origin: Cursor, units: int) -> int:
        """Return the full number of steps in an epoch of so many units, for a run from ``origin``."""
        dealing, unit = self._dealing, origin.under(self._dealing, self.world_size).unit
        groups = dealing.groups(units - unit)
        return (dealing.batches_before(unit) + groups * dealing.group) // self.world_size

    def tasks(self, cursor: Cursor) -> Generator[Task, None, None]:
        """Yield this rank's tasks from a cursor to the end of its epoch."""
        world, group = self.world_size, self._dealing.group
        cursor = cursor.under(self._dealing, world)
        epoch, step, skipped = cursor.epoch, self.step(cursor), cursor.batches
        for stretch in self.stretches(cursor):
            window_rows, late_columns = self._window(stretch)
            targets, has_images = self._targets(stretch), self._has_images(stretch)
            size, first, copies = len(stretch), skipped, self.pipeline.unit_copies
            while first < size:
                mine = slice(first + self.rank, min(size, first + _AT_ONCE * world), world)
                for plan in stretch.plan.cuts(stretch.cuts[mine], stretch.cuts[1:][mine]):
                    dealt = first + world
                    last = dealt == size and stretch.last
                    plan = plan.repeated(copies) if copies > 1 else plan
                    task = Task(plan, epoch, step, targets[first // group], stretch, dealt, last)
                    task.window_rows, task.late_columns = window_rows, late_columns
                    if has_images is not None:
                        task.needs_image = has_images[first // world]
                    task.is_newest, task.step_targets = True, targets
                    yield task
                    task.is_newest = False
                    first, step = task.dealt, task.step + 1
                    if first != dealt:
                        break
            skipped = max(0, skipped - size)

    def _targets(self, stretch: Stretch) -> list[int | None]:
        """Return the number of labels in each optimiser step of a stretch."""
        group = self._dealing.group
        if not len(stretch):
            return []
        each = self.pipeline.collator.targets(self._source(stretch), stretch.plan)
        if each is None:
            return [None] * (len(stretch) // group)
        return list((_sums(each, stretch, group) * self.pipeline.unit_copies).tolist())

    def _has_images(self, stretch: Stretch) -> list[bool] | None:
        """Return for each step of a stretch whether any rank has an image in it."""
        source = self._source(stretch)
        each = self.pipeline.collator.image_counts(source, stretch.plan) if len(stretch) else None
        if each is None:
            return None
        return list((_sums(each, stretch, self.world_size) > 0).tolist())

    def left_out(self, stretch: Stretch) -> dict[object, LeftOut]:
        """Return what a stretch leaves out on all ranks, under keys that are unique in its epoch."""
        source = self._source(stretch)
        found: dict[object, LeftOut] = {"source": source.info.left_out}
        found.update(stretch.left_out.items())
        if stretch.last:
            rest = stretch.plan.cut(int(stretch.cuts[-1]), len(stretch.plan))
            tokens = self.pipeline.collator.tokens(source, rest) if len(rest) else None
            dropped = 0 if tokens is None else int(tokens.sum())
            found["end"] = Counter(dropped_rows=len(rest.rows), dropped_tokens=dropped)
        return found


def _sums(counts: Ints, stretch: Stretch, batches: int) -> Ints:
    """Add up the counts of a stretch's rows over each run of so many batches."""
    return np.diff(offsets_of(counts)[stretch.plan.spans_before(stretch.cuts[::batches])])
