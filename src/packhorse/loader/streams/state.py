"""The state of a stream: positions and digests, and never a row."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from packhorse import plan
from packhorse.errors import StateError
from packhorse.loader.envelope import (
    SavedState,
    check_range,
    check_unchanged,
    checksum_of,
    damaged,
    too_new,
)
from packhorse.loader.rank_sync import group_store
from packhorse.loader.state import SavedSkips, another_pipeline, check_numbers
from packhorse.loader.streams.lane import MOST_WINDOWS, UNCUT, Mark
from packhorse.loader.streams.schedule import Spread, StreamSchedule
from packhorse.plan.deal import Cursor
from packhorse.streams.base import unpack
from packhorse.streams.mixed import ERAS, PHASES, SOURCE, WEIGHTS, has_put_back
from packhorse.util.hashing import as_stored

VERSION = 3
"""A state is written as the first version that can hold it.

Version 2 has skipped steps. Version 3 has mixtures whose weights change at a step.
"""
_SINCE_3 = ("weights", "uncut", "changes", "phase", "first")


class StreamState(SavedState, omit_defaults=True):
    """A place in a stream: a ``mark`` on one lane, a ``spread`` on several, or an epoch's beginning.

    ``stream`` is the version. The checksum covers the JSON as it is written, and is added to that.
    """

    stream: int
    planner: int
    lanes: int
    pipeline: dict[str, Any]
    epoch: int
    mark: Mark | None
    spread: Spread | None
    skipped: SavedSkips = []  # noqa: RUF012

    def encode(self) -> str:
        fields = json.loads(msgspec.json.encode(self))
        if self.stream < 3:
            several = fields["spread"] or {"marks": {}}
            for each in (fields["mark"] or {}, several, *several["marks"].values()):
                for name in _SINCE_3:
                    each.pop(name, None)
        return json.dumps(fields | {"check": checksum_of(fields)}, separators=(",", ":"))

    @classmethod
    def check_header(cls, text: str) -> None:
        fields = json.loads(text)
        if not isinstance(fields, dict) or "stream" not in fields:
            raise StateError("The state is not a stream's. Build the pipeline as it was.")
        if fields["stream"] > VERSION or fields["planner"] > plan.VERSION:
            raise too_new()
        check_unchanged(fields.pop("check"), checksum_of(fields))

    def check_fields(self) -> None:
        spread, marks = self.spread or Spread(self.epoch), [self.mark] if self.mark else []
        marks += spread.marks.values()
        check_numbers(self.lanes, [Cursor(self.epoch), spread, *marks], self.skipped)
        for steps in (spread.steps, *spread.ended.values()):
            check_range("number of steps", steps)
        for phase, slots, weights in [
            *spread.changes,
            (spread.phase, 0, self.pipeline.get(WEIGHTS)),
        ]:
            check_range("phase", phase, most=len(_phases(weights)) - 1)
            check_range("number of slots", slots)
        for mark in marks:
            check_range("window", mark.window, most=MOST_WINDOWS)
            for weights in (mark.weights, *(era[1] for era in unpack(mark.eras, ERAS, []))):
                _phases(weights)
            for number in (mark.changes, mark.phase, mark.first, mark.uncut[0] + 1, mark.uncut[1]):
                check_range("place among the changes of weights", number)
            # A stream is read up to these, and may have no end at which they would be found wrong.
            size, group = (mark.dealing.size, mark.dealing.group) if mark.dealing else (0, 0)
            check_range("offset", mark.offset, most=mark.unit)
            check_range("batches", mark.batches, most=2 * group)
            check_range("units", mark.units, most=mark.batches * size)


def dump(schedule: StreamSchedule, cursor: Cursor, skipped: SavedSkips) -> dict[str, str]:
    """The state at a cursor."""
    if not schedule.flow.replayable:
        raise StateError(
            "An iterator can be read only once, so a state could not find its place in it again. "
            "Pass a function that makes it to ph.from_generator()."
        )
    mark = cursor if isinstance(cursor, Mark) else None
    spread = cursor if isinstance(cursor, Spread) else None
    remixed = mark and (mark.weights or has_put_back(mark.position))
    reweighted = schedule.flow.scheduled or remixed or (spread and spread.changes)
    version = 3 if reweighted else 2 if skipped else 1
    head = version, plan.VERSION, schedule.lanes, schedule.description
    return StreamState(*head, cursor.epoch, mark, spread, skipped).dump()


def _phases(weights: Any) -> Any:
    phases = unpack(weights, PHASES, [(0, {"": 1})])
    if not phases or phases[0][0] or not all(any(each.values()) for _, each in phases):
        raise damaged("its weights are not those of a mixture")
    return phases


def cursor_of(state: StreamState, schedule: StreamSchedule, remix: bool) -> Cursor:
    """A state's cursor, if it is of this pipeline. With ``remix``, a mixture may have changed."""
    then, now = state.pipeline, json.loads(json.dumps(schedule.description))
    now = as_stored(then, now)
    cursor = state.mark or state.spread or Cursor(state.epoch)
    if then != now:
        _check_remix(then, now, remix)
    scheduled = schedule.flow.scheduled or len(then.get(WEIGHTS, ())) > 1
    # The lanes of the rank that saved it were up to date, and those of an endless flow never end.
    level = schedule.flow.endless and state.stream < 3
    if level and isinstance(cursor, Spread) and not schedule.current_lanes(cursor):
        raise damaged("its number of steps is that of none of its lanes")
    # What an earlier version had planned is finished as it was, unless the weights change.
    uncut = scheduled and state.stream < 3
    if then == now and not uncut:
        return cursor
    if isinstance(cursor, Spread):
        marks = cursor.marks
        if uncut:
            lanes = (lane for lane in range(state.lanes) if lane not in cursor.ended)
            marks = {n: replace(marks.get(n, Mark(cursor.epoch)), uncut=UNCUT) for n in lanes}
        changes = [*cursor.changes, (cursor.phase, cursor.unit, _phases(then[WEIGHTS]))]
        return replace(cursor.entering(0), marks=marks, changes=changes)
    if isinstance(cursor, Mark):
        cursor = replace(cursor, uncut=UNCUT) if uncut else cursor
        return replace(cursor, weights=cursor.weights or then[WEIGHTS])
    return cursor


def _check_remix(then: dict[str, Any], now: dict[str, Any], remix: bool) -> None:
    changes = {
        k: v for k, v in now.items() if k == WEIGHTS or (k.startswith(SOURCE) and k not in then)
    }
    if WEIGHTS not in then or then | changes != now:
        raise another_pipeline(then, now)
    if not remix:
        raise StateError(
            "The state is from a mixture with other weights, or with fewer sources. To go on under "
            "the new ones from the next step, pass remix=True to load_state_dict()."
        )


def gathered(schedule: StreamSchedule, cursor: Cursor) -> Cursor:
    """The cursor with every rank's lanes in it. All ranks must ask, after the same step."""
    store = group_store(schedule.world_size)
    if not isinstance(cursor, Spread) or store is None:
        return cursor
    key = f"{schedule.key}/state/{cursor.epoch}/{cursor.steps}/{len(cursor.changes)}"
    marks: dict[int, Mark] = {}
    ended: dict[int, int] = {}
    try:
        store.set(f"{key}/{schedule.rank}", msgspec.json.encode(schedule.own_part(cursor)))
        for rank in range(schedule.world_size):
            part = msgspec.json.decode(store.get(f"{key}/{rank}"), type=Spread)
            marks, ended = marks | part.marks, ended | part.ended
    except RuntimeError:
        raise StateError(
            "Another rank has not given its part of the state. Call state_dict(gather=True) on "
            "every rank, after the same step."
        ) from None
    return replace(cursor, marks=_in_order(marks), ended=_in_order(ended))


def _in_order(lanes: Mapping[int, Any]) -> dict[int, Any]:
    return dict(sorted(lanes.items()))
