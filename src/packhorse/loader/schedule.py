"""One rank's share of a pipeline: the plan of each of its batches, from any cursor on."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packhorse.errors import OutOfRangeError
from packhorse.messages import count
from packhorse.pipeline import Pipeline
from packhorse.plan import deal
from packhorse.plan.batchers import LeftOut
from packhorse.plan.deal import Cursor, Dealing, Stretch
from packhorse.plan.epoch import Epoch
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.util.arrays import offsets_of
from packhorse.workers.runner import Runner

_UNCOUNTED = (
    'With on_error="skip", other batches of this optimiser step may have lost rows, so its labels '
    "can't be counted beforehand. Count them in the training loop, or leave the bad rows out with "
    ".filter()."
)


@dataclass(slots=True)
class Task:
    """One batch to be made. ``dealt`` batches of ``stretch`` are gone once its step is taken."""

    plan: Plan
    epoch: int
    step: int
    targets: int | str | None
    stretch: Stretch
    dealt: int
    last: bool
    root: Any = None
    """For a stream, the rows that the plan numbers."""
    model: int = 0
    """The row that a filler is made like."""
    lent: dict[int, Any] | None = None
    """The blocks that the rows are cut from."""
    needs_image: bool = True
    narrowed: bool = False
    """Whether it was sent to a process, with no rows of its stream but its own."""
    late: tuple[str, ...] = ()
    """The columns of ``root`` that the stream's first batch lacks, and so this one too."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker needs only the plan and its rows, and the stretch is as large as a window.
        plan, root = self.plan, self.root
        if root is not None:
            rows, places = np.unique(plan.rows, return_inverse=True)
            plan, root = (
                replace(plan, rows=places),
                root.narrowed(rows if len(rows) else np.arange(1)),
            )
        extras = root, self.model, self.lent, self.needs_image, root is not None, self.late
        return Task, (plan, self.epoch, self.step, None, None, 0, False, *extras)


class Schedule:
    """Plans the steps of one rank. It holds no position."""

    def __init__(self, pipeline: Pipeline, rank: int, world_size: int, accumulate: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self.accumulate = accumulate
        self.step_units = world_size * (pipeline.size or 1)
        self.lanes = pipeline.lanes
        self.unwanted: Callable[[int, int], bool] | None = None
        """Whether a step of an epoch will not be handed over, and so need not be made."""
        self._pipeline = pipeline
        self._dealing = Dealing(pipeline.size or 1, world_size * accumulate, pipeline.drop_last)
        self._epochs: dict[int, Epoch] = {}

    @property
    def description(self) -> dict[str, Any]:
        """All that decides the batches, by the name that an error would give it."""
        return self._pipeline.description

    def sampled(self) -> dict[str, Any]:
        """What else the ranks must agree on, which only reading the data shows."""
        return {}

    def _epoch(self, number: int) -> Epoch:
        if number not in self._epochs:
            self._epochs = {n: epoch for n, epoch in self._epochs.items() if abs(n - number) == 1}
            self._epochs[number] = self._pipeline.epoch(number)
        return self._epochs[number]

    def step(self, cursor: Cursor) -> int:
        """The number of the step that comes next at a cursor."""
        return cursor.step(self._dealing, self.world_size)

    def steps(self, origin: Cursor) -> int:
        """The full number of steps of the epoch in which a run began at ``origin``."""
        dealing, unit = self._dealing, origin.under(self._dealing, self.world_size).unit
        groups = dealing.groups(self._epoch(origin.epoch).units - unit)
        return (dealing.batches_before(unit) + groups * dealing.group) // self.world_size

    def seek(self, origin: Cursor, step: int) -> Cursor:
        """The cursor just before a step of that epoch. Negative steps count from the end."""
        steps = self.steps(origin)
        if not -steps <= step < steps:
            raise OutOfRangeError(
                f"There is no step {step:,}: epoch {origin.epoch:,} has {count(steps, 'step')}."
            )
        origin = origin.under(self._dealing, self.world_size)
        batch = step % steps * self.world_size
        return deal.seek(self._epoch(origin.epoch), origin, self._dealing, batch)

    def tasks(self, cursor: Cursor) -> Generator[Task, None, None]:
        """This rank's batches from a cursor to the end of its epoch."""
        world, group = self.world_size, self._dealing.group
        cursor = cursor.under(self._dealing, world)
        epoch, step, skipped = cursor.epoch, self.step(cursor), cursor.batches
        for stretch in self._stretches(cursor):
            root = self._sources(stretch)[1]
            late: tuple[str, ...] = ()
            if root is not None:
                from packhorse.streams.steady import (
                    late_in,  # Only a stream's workers need PyArrow.
                )

                late = late_in(self._pipeline.source, root)
            size, targets, pictured = len(stretch), self._targets(stretch), self._pictured(stretch)
            mine = slice(skipped + self.rank, size, world)
            plans = stretch.plan.cuts(stretch.cuts[mine], stretch.cuts[1:][mine])
            for first, plan in zip(range(skipped, size, world), plans, strict=True):
                dealt = first + world
                last = dealt == size and stretch.last
                task = Task(plan, epoch, step, targets[first // group], stretch, dealt, last, root)
                task.late = late
                if pictured is not None:
                    task.needs_image = pictured[first // world]
                yield task
                step += 1
            skipped = max(0, skipped - size)

    def origins(self, task: Task) -> list[str]:
        """Where each row of a batch came from."""
        source = self._pipeline.source
        return (source if task.root is None else source.rebased(task.root)).place_each(
            task.plan.rows
        )

    def _stretches(self, cursor: Cursor) -> Iterator[Stretch]:
        return deal.stretches(self._epoch(cursor.epoch), cursor, self._dealing)

    def _sources(self, stretch: Stretch) -> tuple[Source, Any]:
        """The source whose rows a stretch numbers, and for a stream the rows beneath that."""
        return self._pipeline.source, None

    def made(self, runner: Runner, cursor: Cursor) -> Iterator[tuple[Task, Any]]:
        """Each task from a cursor on, with what a runner makes of it, over the ends of epochs."""
        return runner.run(self._endless(cursor))

    def _endless(self, cursor: Cursor) -> Iterator[Task]:
        """The tasks of every epoch, up to the first that has none."""
        task: Task | None = None
        while True:
            before = task
            for task in self.tasks(cursor):
                if self.unwanted is None or task.last or not self.unwanted(task.epoch, task.step):
                    yield task
            if task is before:
                return
            cursor = Cursor(cursor.epoch + 1)

    def _targets(self, stretch: Stretch) -> list[int | None]:
        """The number of labels in each group of a stretch."""
        group = self._dealing.group
        if not len(stretch):
            return []
        each = self._pipeline.collator.targets(self._sources(stretch)[0], stretch.plan)
        if each is None:
            return [None] * (len(stretch) // group)
        before = offsets_of(each)[stretch.plan.spans_before(stretch.cuts[::group])]
        return list(np.diff(before).tolist())

    def targets_left(self, task: Task, holes: Iterable[int]) -> int | str | None:
        """The labels in a task's optimiser step, where rows that fail are skipped.

        If the step has other batches that may have lost rows, it is the reason why that is not known.
        """
        pipeline, source = self._pipeline, self._pipeline.source
        if self._dealing.group > 1:
            chat = source.about.chat
            may_fail = (
                holes or pipeline.batch_code or (chat is not None and chat.vision is not None)
            )
            return _UNCOUNTED if may_fail else task.targets
        if not holes:
            return task.targets
        source = source if task.root is None else source.rebased(task.root)
        plan = task.plan.without(holes)
        each = pipeline.collator.targets(source, plan) if len(plan.rows) else np.zeros(1)
        return None if each is None else int(each.sum())

    def _pictured(self, stretch: Stretch) -> list[bool] | None:
        """Whether any rank has an image, in each step of a stretch."""
        source = self._sources(stretch)[0]
        each = self._pipeline.collator.image_counts(source, stretch.plan) if len(stretch) else None
        if each is None:
            return None
        before = offsets_of(each)[stretch.plan.spans_before(stretch.cuts[:: self.world_size])]
        return list((np.diff(before) > 0).tolist())

    def left_out(self, stretch: Stretch) -> dict[object, LeftOut]:
        """What a stretch leaves out on all ranks together, under keys that are unique in its epoch."""
        source = self._sources(stretch)[0]
        found: dict[object, LeftOut] = {"source": source.left_out}
        found.update(stretch.left_out.items())
        if stretch.last:
            rest = stretch.plan.cut(int(stretch.cuts[-1]), len(stretch.plan))
            tokens = self._pipeline.collator.tokens(source, rest) if len(rest) else None
            dropped = 0 if tokens is None else int(tokens.sum())
            found["end"] = Counter(dropped_rows=len(rest.rows), dropped_tokens=dropped)
        return found

    def leftovers(self, cursor: Cursor) -> dict[object, LeftOut]:
        """What is left out of an epoch that has no batch from a cursor on."""
        cursor = cursor.under(self._dealing, self.world_size)
        *_, last = deal.stretches(self._epoch(cursor.epoch), cursor, self._dealing)
        return self.left_out(last)
