"""Dealing: an epoch's units cut into batches for the ranks, and the cursor that resumes it.

A *group* is the batches of one optimiser step: one for each rank and accumulation step. Batches are
cut a *stretch* at a time, which is about a window of whole groups. One whole group is always held
back for the next stretch, so the end of the epoch can be levelled without counting ahead.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from packhorse.errors import StateError
from packhorse.plan.epoch import Epoch
from packhorse.plan.level import level
from packhorse.plan.overflow import LeftOut
from packhorse.plan.plan import BucketPlan, Plan
from packhorse.util.arrays import Ints, offsets_of


@dataclass(frozen=True)
class Dealing:
    """How units are cut into batches: ``size`` to a batch, and ``group`` batches to a group."""

    size: int
    group: int
    drop_last: bool

    def groups(self, units: int) -> int:
        """Return how many groups so many units make."""
        whole, rest = divmod(units, self.size * self.group)
        return whole + (rest > 0 and not self.drop_last)

    def batches_before(self, unit: int) -> int:
        """Return the number that the batch at ``unit`` takes, if a group begins there."""
        return -(-unit // (self.size * self.group)) * self.group


@dataclass(frozen=True)
class Cursor:
    """A position in an epoch, the same on all ranks.

    ``window`` and ``offset`` locate the epoch's ``unit``-th unit, where a group begins. Since then
    ``batches`` batches with ``units`` units have been handed over, cut by ``dealing``. The same
    dealing cuts them again and skips the batches; any other skips the units.

    Levelling may split a bucket, so a position can lie within one: ``spent`` rows of the unit at
    ``unit`` were gone before the group began, and ``begun`` rows of the unit that comes next are.
    """

    epoch: int
    window: int = 0
    offset: int = 0
    unit: int = 0
    batches: int = 0
    units: int = 0
    dealing: Dealing | None = None
    spent: int = 0
    begun: int = 0

    def under(self, dealing: Dealing, world_size: int) -> "Cursor":
        """Return this position for a run that deals by ``dealing`` to ``world_size`` ranks."""
        if dealing == self.dealing and self.batches % world_size == 0:
            return self
        gone = {"offset": self.offset + self.units, "unit": self.unit + self.units}
        return replace(self, **gone, batches=0, units=0, dealing=dealing, spent=self.begun)

    def step(self, dealing: Dealing, world_size: int) -> int:
        """Return the number of the step that comes next."""
        here = self.under(dealing, world_size)
        return (dealing.batches_before(here.unit) + here.batches) // world_size


@dataclass(frozen=True)
class Stretch:
    """A run of whole groups of batches. Batch ``i`` is units ``cuts[i] .. cuts[i + 1]`` of ``plan``."""

    epoch: int
    dealing: Dealing
    plan: Plan
    cuts: Ints
    unit: int
    """How many units of the epoch come before ``plan``."""
    marks: list[tuple[int, int]]
    """Each window that ``plan`` draws on, and the index in ``plan`` of that window's first unit."""
    left_out: dict[int, LeftOut]
    """What the windows that were planned for this stretch leave out."""
    last: bool = False
    levelled: int | None = None
    """The first batch of the first group that levelling has changed."""
    spent: int = 0
    """How many rows of its first bucket ``plan`` lacks."""
    buckets: Ints | None = None
    """If levelling has split buckets, and so changed the units of ``plan``: the bounds before."""

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def cursor(self, batches: int) -> Cursor:
        """Return the position after the first ``batches`` batches of the stretch."""
        if self.last and batches == len(self):
            return Cursor(self.epoch + 1)
        anchor = batches - batches % self.dealing.group
        if self.levelled is not None:
            anchor = min(anchor, self.levelled)
        index = int(self.cuts[anchor])
        window, begins = next(mark for mark in reversed(self.marks) if mark[1] <= index)
        reached, begun = int(self.cuts[batches]), 0
        if self.buckets is not None:
            row = int(self.plan.spans_before(self.cuts[batches : batches + 1])[0])
            reached = int(np.searchsorted(self.buckets, row, side="right")) - 1
            begun = row - int(self.buckets[reached])
        return Cursor(
            self.epoch,
            window,
            index - begins,
            self.unit + index,
            batches - anchor,
            reached - index,
            self.dealing,
            0 if index else self.spent,
            begun + (0 if reached else self.spent),
        )


class PlannedWindows(Protocol):
    """What dealing needs of an epoch: the plans of its windows, but not its length."""

    number: int

    def plans(self, first: int, unit: int) -> Iterator[tuple[int, Plan, LeftOut, bool]]:
        """Yield each window's number, plan and losses, and if it is the last; see ``Epoch.plans``."""


def stretches(epoch: PlannedWindows, start: Cursor, dealing: Dealing) -> Iterator[Stretch]:
    """Yield the stretches from the group at ``start`` to the epoch's end. The last may be empty."""
    per_group = dealing.size * dealing.group
    unit, pending, spent = start.unit, -start.offset, start.spent
    plans: list[Plan] = []
    marks: list[tuple[int, int]] = []
    left_out: dict[int, LeftOut] = {}
    for window, plan, window_left_out, last in epoch.plans(start.window, start.unit - start.offset):
        left_out[window] = window_left_out
        marks.append((window, pending))
        plans.append(plan.cut(min(max(0, -pending), len(plan)), len(plan)))
        pending += len(plan)
        ready = (pending // per_group - 1) * per_group
        if ready > 0 and not last:
            joined = _join(plans, spent)
            cuts = np.arange(0, ready + 1, dealing.size)
            yield Stretch(epoch.number, dealing, joined, cuts, unit, marks, left_out, spent=spent)
            plans, left_out, spent = [joined.cut(ready, pending)], {}, 0
            unit, pending = unit + ready, pending - ready
            gone = sum(begins <= ready for _, begins in marks) - 1
            marks = [(number, begins - ready) for number, begins in marks[gone:]]
    if pending < 0 or not plans:
        raise StateError("The state points past the end of its epoch, so it has been damaged.")
    cuts = np.append(np.arange(0, pending, dealing.size), pending)
    joined = _join(plans, spent)
    yield _finish(
        Stretch(epoch.number, dealing, joined, cuts, unit, marks, left_out, True, spent=spent)
    )


def _join(plans: list[Plan], spent: int) -> Plan:
    """Join plans end to end, without the ``spent`` rows of a first bucket."""
    joined = plans[0] if len(plans) == 1 else plans[0].join(plans)
    if not spent or not isinstance(joined, BucketPlan):
        return joined
    if not len(joined) or spent > len(joined.cut(0, 1).rows):
        raise StateError("The state points past the end of a bucket, so it has been damaged.")
    return joined.after(spent)


def _finish(stretch: Stretch) -> Stretch:
    """Level the epoch's last stretch, or drop its incomplete group."""
    group = stretch.dealing.group
    if stretch.dealing.drop_last:
        kept = stretch.dealing.groups(len(stretch.plan)) * group
        return replace(stretch, cuts=stretch.cuts[: kept + 1])
    if len(stretch) % group == 0:
        return stretch
    first = max(0, len(stretch) // group - 1) * group
    plan = stretch.plan
    cuts = plan.spans_before(stretch.cuts) if isinstance(plan, BucketPlan) else stretch.cuts
    before = np.diff(cuts[first:]).tolist()
    after = level(before, group)
    levelled = np.append(cuts[:first], cuts[first] + offsets_of(np.array(after)))
    stretch = replace(stretch, levelled=first + (group if before[:group] == after[:group] else 0))
    if isinstance(plan, BucketPlan):
        finer = BucketPlan(plan.rows, plan.draws, levelled)
        return replace(stretch, plan=finer, cuts=np.arange(len(levelled)), buckets=cuts)
    return replace(stretch, cuts=levelled)


def seek(epoch: Epoch, origin: Cursor, dealing: Dealing, batch: int) -> Cursor:
    """Return the position just before the epoch's ``batch``-th batch, which must exist.

    Groups are counted from ``origin``, which is where the run began, or from the beginning of the
    epoch for a batch before that.
    """
    resumed = batch >= dealing.batches_before(origin.unit)
    unit = origin.unit if resumed else 0
    batch -= dealing.batches_before(unit)
    # Begin a group early, since levelling may have moved units from that group into this one.
    groups = max(0, batch // dealing.group - 1)
    unit += groups * dealing.group * dealing.size
    batch -= groups * dealing.group
    spent = origin.spent if resumed and not groups else 0
    start = Cursor(epoch.number, *epoch.locate(unit), unit, spent=spent)
    for stretch in stretches(epoch, start, dealing):
        if batch < len(stretch):
            break
        batch -= len(stretch)
    return stretch.cursor(batch)
