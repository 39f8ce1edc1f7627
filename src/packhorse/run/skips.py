"""Ranges of steps that a Loader passes over.

A range is held in units from a cursor, and not in steps, so that it names the same rows on another
world size. Where its ends then fall within an optimiser step, the whole of that step is passed over.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from packhorse.plan.deal import Cursor

if TYPE_CHECKING:
    from packhorse.run.schedule import Schedule

Saved: TypeAlias = list[tuple[int, int, int]]
"""Each range's epoch, and how many units after the state's cursor it begins and ends."""


@dataclass(frozen=True)
class _Range:
    anchor: Cursor
    first: int
    stop: int

    def steps(self, schedule: "Schedule") -> range:
        at, each, whole = schedule.step(self.anchor), schedule.step_units, schedule.accumulate
        first, stop = max(0, at + self.first // each), max(0, at - (-self.stop // each))
        return range(first - first % whole, stop + -stop % whole)


class Skips:
    """They are made steps only when the world size is known."""

    def __init__(self) -> None:
        self._ranges: list[_Range] = []

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def add(self, schedule: "Schedule", anchor: Cursor, steps: range) -> None:
        """Pass over some steps of the anchor's epoch."""
        at, each = schedule.step(anchor), schedule.step_units
        self._ranges.append(_Range(anchor, (steps.start - at) * each, (steps.stop - at) * each))

    def steps(self, schedule: "Schedule") -> list[tuple[int, range]]:
        """Each range's epoch, and its steps under a schedule."""
        found = {(each.anchor.epoch, each.steps(schedule)) for each in self._ranges}
        return sorted(
            (each for each in found if each[1]), key=lambda e: (e[0], e[1].start, e[1].stop)
        )

    def has(self, schedule: "Schedule", epoch: int, step: int) -> bool:
        """Whether a step is passed over."""
        return any(e.anchor.epoch == epoch and step in e.steps(schedule) for e in self._ranges)

    def dump(self, schedule: "Schedule", now: Cursor) -> Saved:
        """The ranges of this epoch and of later ones."""
        saved, each = [], schedule.step_units
        for epoch, steps in self.steps(schedule):
            if epoch >= now.epoch:
                at = schedule.step(now) if epoch == now.epoch else 0
                saved.append((epoch, (steps.start - at) * each, (steps.stop - at) * each))
        return saved

    def load(self, saved: Saved, cursor: Cursor) -> None:
        """Take a state's ranges in place of these."""
        self._ranges = [
            _Range(cursor if epoch == cursor.epoch else Cursor(epoch), first, stop)
            for epoch, first, stop in saved
        ]
