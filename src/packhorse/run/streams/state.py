"""The state of a stream: positions and digests, and never a row."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from packhorse import plan
from packhorse.errors import StateError
from packhorse.flows.base import unpack
from packhorse.flows.mixed import ERAS, SOURCE, WEIGHTS
from packhorse.hashing import digest
from packhorse.plan.deal import Cursor
from packhorse.run import state as states
from packhorse.run.meeting import group_store
from packhorse.run.skips import Saved
from packhorse.run.streams.lane import MOST_WINDOWS, Mark
from packhorse.run.streams.schedule import Spread, StreamSchedule

VERSION = 2
"""A state without skipped steps is written as version 1."""


class _State(msgspec.Struct, omit_defaults=True):
    stream: int
    planner: int
    lanes: int
    pipeline: dict[str, Any]
    epoch: int
    mark: Mark | None
    spread: Spread | None
    skipped: Saved = []


def dump(schedule: StreamSchedule, cursor: Cursor, skipped: Saved) -> dict[str, str]:
    """The state at a cursor."""
    if not schedule.flow.replayable:
        raise StateError(
            "An iterator can be read only once, so a state could not find its place in it again. "
            "Pass a function that makes it to ph.from_generator()."
        )
    mark = cursor if isinstance(cursor, Mark) else None
    spread = cursor if isinstance(cursor, Spread) else None
    head = VERSION if skipped else 1, plan.VERSION, schedule.lanes, schedule.description
    state = _State(*head, cursor.epoch, mark, spread, skipped)
    fields = json.loads(msgspec.json.encode(state))
    return {states.KEY: json.dumps(fields | {"check": digest(fields)[:8]}, separators=(",", ":"))}


def parse(saved: object) -> _State:
    """A state, checked for its form."""
    text = states.text_of(saved)
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or "stream" not in fields:
            raise StateError("The state is not a stream's. Build the pipeline as it was.")
        if fields["stream"] > VERSION or fields["planner"] > plan.VERSION:
            raise StateError("The state is from a newer Packhorse. Upgrade Packhorse.")
        if fields.pop("check") != digest(fields)[:8]:
            raise states.damaged("it does not match its checksum")
        state = msgspec.json.decode(text, type=_State)
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.MsgspecError) as error:
        raise states.damaged(error) from None
    _check_numbers(state)
    return state


def _check_numbers(state: _State) -> None:
    spread, marks = state.spread or Spread(state.epoch), [state.mark] if state.mark else []
    marks += spread.marks.values()
    states.check_numbers(state.lanes, [Cursor(state.epoch), spread, *marks], state.skipped)
    for steps in (spread.steps, *spread.ended.values()):
        states.check_range("number of steps", steps)
    for mark in marks:
        states.check_range("window", mark.window, most=MOST_WINDOWS)
        unpack(mark.eras, ERAS, [])
        # A stream is read up to these, and may have no end at which they would be found wrong.
        size, group = (mark.dealing.size, mark.dealing.group) if mark.dealing else (0, 0)
        states.check_range("offset", mark.offset, most=mark.unit)
        states.check_range("batches", mark.batches, most=2 * group)
        states.check_range("units", mark.units, most=mark.batches * size)


def cursor_of(state: _State, schedule: StreamSchedule, remix: bool) -> Cursor:
    """A state's cursor, if it is of this pipeline. With ``remix``, a mixture may have changed."""
    then, now = state.pipeline, json.loads(json.dumps(schedule.description))
    cursor = state.mark or state.spread or Cursor(state.epoch)
    if then != now:
        cursor = _remixed(cursor, then, now, schedule, remix)
    # The lanes of the rank that saved it were up to date, and those of an endless flow never end.
    if isinstance(cursor, Spread) and schedule.flow.endless and not schedule.current_lanes(cursor):
        raise states.damaged("its number of steps is that of none of its lanes")
    return cursor


def _remixed(
    cursor: Cursor, then: dict[str, Any], now: dict[str, Any], schedule: StreamSchedule, remix: bool
) -> Cursor:
    changes = {
        k: v for k, v in now.items() if k == WEIGHTS or (k.startswith(SOURCE) and k not in then)
    }
    if WEIGHTS not in then or then | changes != now:
        raise states.another_pipeline(then, now)
    if not remix:
        raise StateError(
            "The state is from a mixture with other weights, or with fewer sources. To go on under "
            "the new ones from the next window, pass remix=True to load_state_dict()."
        )

    def remixed(mark: Mark) -> Mark:
        return replace(mark, eras=[*mark.eras, [mark.serial, then[WEIGHTS]]])

    if isinstance(cursor, Spread):
        if len(schedule.current_lanes(cursor)) < schedule.lanes:
            raise StateError(
                "A mixture on several lanes can be changed only from a state that knows them all. "
                "Load this one as it is, take a step, and save state_dict(gather=True)."
            )
        return replace(cursor, marks={lane: remixed(mark) for lane, mark in cursor.marks.items()})
    return remixed(cursor) if isinstance(cursor, Mark) else cursor


def gathered(schedule: StreamSchedule, cursor: Cursor) -> Cursor:
    """The cursor with every rank's lanes in it. All ranks must ask, after the same step."""
    store = group_store(schedule.world_size)
    if not isinstance(cursor, Spread) or store is None:
        return cursor
    key = f"{schedule.key}/state/{cursor.epoch}/{cursor.unit}"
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
