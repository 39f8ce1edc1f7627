"""The saved state of a Loader over a stream, which holds positions and digests, and never a row."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from packhorse import plan
from packhorse.errors import StateError
from packhorse.loader.envelope import (
    SavedState,
    check_range,
    check_unchanged,
    checksum_of,
    damaged_state,
    newer_state,
)
from packhorse.loader.state import (
    Outlines,
    PipelineMismatch,
    SavedSkips,
    check_numbers,
    pipeline_mismatch,
)
from packhorse.loader.streams.lane import MOST_WINDOWS, UNCUT, LaneCursor
from packhorse.plan.deal import Cursor
from packhorse.plan.mix import is_schedule
from packhorse.streams.base import Flow, parse_position
from packhorse.streams.mixture import ERAS, PHASES, WEIGHTS, has_returned_rows
from packhorse.util.hashing import as_stored

VERSION = 3
"""A state is written as the first version that can hold it.

Version 2 has skipped steps. Version 3 has mixtures whose weights change at a step, and the
lanes of a run that has changed.
"""
_SINCE_3 = ("uncut", "phase", "first")


@dataclass(frozen=True)
class MultiLaneCursor(Cursor):
    """A cursor over several lanes. ``steps`` steps are gone, and ``unit`` slots of the ``phase``.

    ``marks`` has the latest that is known of a lane, which may be behind the cursor. ``ended`` has
    the number of batches in this phase of each lane that has given its last.
    """

    steps: int = 0
    marks: dict[int, LaneCursor] = field(default_factory=dict)
    ended: dict[int, int] = field(default_factory=dict)
    phase: int = 0

    def entering(self, phase: int) -> "MultiLaneCursor":
        """Return this position as the first slot of a phase. ``units`` counts the slots before it."""
        ended = dict.fromkeys(self.ended, 0)
        return replace(self, phase=phase, unit=0, units=self.units + self.unit, ended=ended)


class StreamState(SavedState, omit_defaults=True):
    """The saved state of a Loader over a stream.

    The position is a ``mark`` on one lane, a ``spread`` on several, or else the epoch's beginning.

    ``stream`` is the version. The checksum covers the JSON as it is written, and is added to that.
    """

    stream: int
    planner: int
    lanes: int
    pipeline: dict[str, Any]
    epoch: int
    mark: LaneCursor | None
    spread: MultiLaneCursor | None
    skipped: SavedSkips = []  # noqa: RUF012
    outlines: Outlines = {}  # noqa: RUF012

    @classmethod
    def at(
        cls, cursor: Cursor, flow: Flow, pipeline: dict[str, Any], lanes: int, skipped: SavedSkips
    ) -> "StreamState":
        """Return the state at a cursor in a flow, whose pipeline has the given description."""
        if not flow.replayable:
            raise StateError(
                "An iterator can be read only once, so a state could not find its place in it again. "
                "Pass a function that makes it to ph.from_generator()."
            )
        mark = cursor if isinstance(cursor, LaneCursor) else None
        spread = cursor if isinstance(cursor, MultiLaneCursor) else None
        marks = [*filter(None, [mark]), *(spread.marks.values() if spread else ())]
        changed = any(m.first or m.uncut[0] >= 0 or has_returned_rows(m.position) for m in marks)
        version = 3 if flow.scheduled or changed else 2 if skipped else 1
        place = cursor.epoch, mark, spread
        return cls(version, plan.VERSION, lanes, pipeline, *place, skipped, flow.outlines)

    def encode(self) -> str:
        fields = json.loads(msgspec.json.encode(self))
        several = fields["spread"] or {"marks": {}}
        for each in (fields["mark"] or {}, several, *several["marks"].values()):
            for name in _SINCE_3 * (self.stream < 3) + ("tally",) * (each.get("tally") is None):
                each.pop(name, None)
        return json.dumps(fields | {"check": checksum_of(fields)}, separators=(",", ":"))

    @classmethod
    def check_header(cls, text: str) -> None:
        fields = json.loads(text)
        if not isinstance(fields, dict) or "stream" not in fields:
            raise PipelineMismatch("The state is not a stream's. Build the pipeline as it was.")
        if fields["stream"] > VERSION or fields["planner"] > plan.VERSION:
            raise newer_state()
        check_unchanged(fields.pop("check"), checksum_of(fields))

    def check_fields(self) -> None:
        spread, marks = self.spread or MultiLaneCursor(self.epoch), [self.mark] if self.mark else []
        marks += spread.marks.values()
        check_numbers(self.lanes, [Cursor(self.epoch), spread, *marks], self.skipped)
        for steps in (spread.steps, *spread.ended.values()):
            check_range("number of steps", steps)
        check_range("phase", spread.phase, most=len(checked_phases(self.pipeline.get(WEIGHTS))) - 1)
        for mark in marks:
            check_range("window", mark.window, most=MOST_WINDOWS)
            for _, weights in parse_position(mark.eras, ERAS, []):
                checked_phases(weights)
            for number in (mark.phase, mark.first, mark.uncut[0] + 1, mark.uncut[1]):
                check_range("place among the changes of weights", number)
            # A stream is read up to these, and may have no end at which they would be found wrong.
            size, group = (mark.dealing.size, mark.dealing.group) if mark.dealing else (0, 0)
            check_range("offset", mark.offset, most=mark.unit)
            check_range("batches", mark.batches, most=2 * group)
            check_range("units", mark.units, most=mark.batches * size)


def without_tallies(cursor: Cursor) -> Cursor:
    """Return a cursor without its tallies, which only a run with a budget or a change saves."""
    if isinstance(cursor, MultiLaneCursor):
        return replace(cursor, marks={n: replace(m, tally=None) for n, m in cursor.marks.items()})
    return replace(cursor, tally=None) if isinstance(cursor, LaneCursor) else cursor


def checked_phases(weights: Any) -> Any:
    """Return the phases of a mixture from a state's weights, and refuse any that no mixture has."""
    phases = parse_position(weights, PHASES, [(0, {"": 1})])
    if not is_schedule(phases):
        raise damaged_state("its weights are not those of a mixture")
    return phases


def load_cursor(
    state: StreamState,
    flow: Flow,
    description: dict[str, Any],
    current_lanes: Callable[[MultiLaneCursor], list[int]],
) -> Cursor:
    """Return a state's cursor, or refuse a state that is not of the described pipeline.

    ``current_lanes`` gives the lanes whose marks are up to date in a cursor.
    """
    then, now = state.pipeline, json.loads(json.dumps(description))
    now = as_stored(then, now)
    cursor = state.mark or state.spread or Cursor(state.epoch)
    if then != now:
        raise pipeline_mismatch(then, now)
    # The lanes of the rank that saved it were up to date, and those of an endless flow never end.
    level = flow.endless and state.stream < 3
    if level and isinstance(cursor, MultiLaneCursor) and not current_lanes(cursor):
        raise damaged_state("its number of steps is that of none of its lanes")
    # What an earlier version had planned is finished as it was, unless the weights change.
    if not flow.scheduled or state.stream >= 3:
        return cursor
    if isinstance(cursor, MultiLaneCursor):
        lanes, fresh = set(range(state.lanes)).difference(cursor.ended), LaneCursor(cursor.epoch)
        marks = {n: replace(cursor.marks.get(n, fresh), uncut=UNCUT) for n in sorted(lanes)}
        return replace(cursor, marks=marks)
    return replace(cursor, uncut=UNCUT) if isinstance(cursor, LaneCursor) else cursor
