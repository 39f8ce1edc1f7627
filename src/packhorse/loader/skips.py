"""Ranges of steps that a Loader passes over.

A state holds a range in units from its cursor, and not in steps, so that it names the same rows on
another world size. Where a range ends within an optimiser step, the whole of that step is passed over.
"""

from dataclasses import dataclass, replace

from packhorse.loader.schedule import Schedule
from packhorse.loader.state import SavedSkips
from packhorse.plan.deal import Cursor


@dataclass(frozen=True)
class _Range:
    """One range of steps to pass over.

    ``first`` and ``stop`` are steps; or with an ``anchor``, units from that cursor.
    """

    epoch: int
    first: int
    stop: int
    anchor: Cursor | None = None
    floating: bool = False
    """Whether the range is of whichever epoch the run begins in."""

    def steps(self, schedule: Schedule) -> range:
        """Return the steps under a schedule, widened to whole optimiser steps."""
        first, stop, whole = self.first, self.stop, schedule.accumulate
        if self.anchor is not None:
            at, each = schedule.step(self.anchor), schedule.step_units
            first, stop = max(0, at + first // each), max(0, at - (-stop // each))
        return range(first - first % whole, stop + -stop % whole)


class Skips:
    """The ranges of steps that one Loader passes over.

    They need no world size until they are used, as a trainer may set that late.
    """

    def __init__(self) -> None:
        self._ranges: list[_Range] = []

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def add(self, epoch: int, steps: range, floating: bool) -> None:
        """Pass over some steps of an epoch, or if ``floating``, of the epoch that the run begins in."""
        self._ranges.append(_Range(epoch, steps.start, steps.stop, floating=floating))

    def begin(self, epoch: int) -> None:
        """Fix the floating ranges in the epoch in which a loop begins."""
        self._ranges = [
            replace(each, epoch=epoch, floating=False) if each.floating else each
            for each in self._ranges
        ]

    def steps(self, schedule: Schedule) -> list[tuple[int, range]]:
        """Return each range's epoch and its steps under a schedule, in order."""
        found = {(each.epoch, each.steps(schedule)) for each in self._ranges}
        return sorted(
            (each for each in found if each[1]), key=lambda e: (e[0], e[1].start, e[1].stop)
        )

    def has(self, schedule: Schedule, epoch: int, step: int) -> bool:
        """Return whether a step is passed over."""
        return any(e.epoch == epoch and step in e.steps(schedule) for e in self._ranges)

    def dump(self, schedule: Schedule, now: Cursor) -> SavedSkips:
        """Return the ranges of this epoch and of later ones, in the form that a state holds."""
        saved, each = [], schedule.step_units
        for epoch, steps in self.steps(schedule):
            if epoch >= now.epoch:
                at = schedule.step(now) if epoch == now.epoch else 0
                saved.append((epoch, (steps.start - at) * each, (steps.stop - at) * each))
        return saved

    def load(self, saved: SavedSkips, cursor: Cursor) -> None:
        """Take a state's ranges in place of an earlier state's. The user's own stay."""
        self._ranges = [
            replace(each, epoch=cursor.epoch) if each.floating else each
            for each in self._ranges
            if each.anchor is None
        ] + [
            _Range(epoch, first, stop, cursor if epoch == cursor.epoch else Cursor(epoch))
            for epoch, first, stop in saved
        ]
