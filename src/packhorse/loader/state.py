"""The loader state: one JSON string under one key, which every checkpoint format keeps whole."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from packhorse import limits, plan
from packhorse.errors import StateError
from packhorse.loader.skips import Saved
from packhorse.messages import printable, show
from packhorse.plan.deal import Cursor
from packhorse.util.hashing import digest

KEY = "packhorse"
VERSION = 2
"""A state without skipped steps is written as version 1."""
_MOST, _MOST_LANES = 2**62, 2**20


class _Versions(msgspec.Struct):
    version: int = 0
    planner: int = 0
    dataloader: int = 0
    stream: int = 0


class _State(msgspec.Struct, omit_defaults=True):
    version: int
    planner: int
    lanes: int
    pipeline: dict[str, str | int | bool]
    cursor: Cursor
    check: str = ""
    skipped: Saved = []

    def checksum(self) -> str:
        fields = msgspec.to_builtins(self)
        fields.pop("check", None)
        # A state that is not within a bucket may lack these two.
        for name in ("spent", "begun"):
            if not fields["cursor"].get(name):
                fields["cursor"].pop(name, None)
        return digest(fields)[:8]


def dump(pipeline: dict[str, Any], lanes: int, cursor: Cursor, skipped: Saved) -> dict[str, str]:
    """The state of a pipeline, given by its description, at a cursor."""
    state = _State(
        VERSION if skipped else 1, plan.VERSION, lanes, pipeline, cursor, skipped=skipped
    )
    state.check = state.checksum()
    return {KEY: msgspec.json.encode(state).decode()}


def parse(saved: object) -> _State:
    """A state, checked for its form."""
    text = text_of(saved)
    try:
        versions = msgspec.json.decode(text, type=_Versions)
        if versions.dataloader:
            raise StateError("The state is a ph.DataLoader's, and this is a ph.Loader.")
        if versions.stream:
            raise StateError("The state is a stream's. Build the pipeline as it was.")
        if versions.version > VERSION or versions.planner > plan.VERSION:
            raise StateError(
                f"The state is from a newer Packhorse (format {versions.version}, planner "
                f"{versions.planner}; this one reads up to {VERSION} and {plan.VERSION}). "
                "Upgrade Packhorse."
            )
        state = msgspec.json.decode(text, type=_State)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(error) from None
    if state.check != state.checksum():
        raise damaged("it does not match its checksum")
    check_numbers(state.lanes, [state.cursor], state.skipped)
    return state


def check_numbers(lanes: int, cursors: Iterable[Cursor], skipped: Saved) -> None:
    """Refuse numbers that no loader saves, and that the planner would follow out of its arrays."""
    check_range("lanes", lanes, 1, _MOST_LANES)
    for cursor in cursors:
        for name in ("epoch", "window", "offset", "unit", "batches", "units", "spent", "begun"):
            check_range(name, getattr(cursor, name))
    for epoch, *ends in skipped:
        check_range("epoch of skipped steps", epoch)
        for end in ends:
            check_range("end of skipped steps", end, -_MOST)


def check_range(name: str, value: int, least: int = 0, most: int = _MOST) -> None:
    """Refuse one such number."""
    if not least <= value <= most:
        raise damaged(f"its {name} must be from {least:,} to {most:,}, found {show(value)}")


def another_pipeline(then: Mapping[str, object], now: Mapping[str, object]) -> StateError:
    """The error for a state whose description is not this pipeline's."""
    return StateError(
        f"The state is from another pipeline: {'; '.join(differences(then, now))}. "
        "Build the pipeline as it was, or go on without the state."
    )


def text_of(saved: object) -> str:
    """The JSON in a state."""
    text = saved.get(KEY) if isinstance(saved, Mapping) else None
    if not isinstance(text, str):
        raise StateError(
            f'This is not a Packhorse loader state: expected {{"{KEY}": "..."}}, found '
            f"{show(saved)}. Pass what loader.state_dict() returned."
        )
    if len(text) > (limit := limits.STATE_BYTES).value:
        raise StateError(f"A loader state may have at most {limit}. {limit.remedy}")
    return text


def damaged(how: object) -> StateError:
    """The error for a state that is not whole."""
    return StateError(f"The state is damaged: {printable(how)}. Load an earlier checkpoint.")


def differences(
    then: Mapping[str, object], now: Mapping[str, object], form: str = "was {} and is now {}"
) -> list[str]:
    """What is not the same in two descriptions, in words."""

    def said(value: object) -> str:
        return "not set" if value is None else show(value)

    return [
        "the data differs, in its contents, its tokenizer or the rows chosen"
        if name == "data"
        else "the weights differ"
        if name == "weights" and isinstance(now.get(name), list)
        else f"{printable(name)} {form.format(said(then.get(name)), said(now.get(name)))}"
        for name in {**then, **now}
        if then.get(name) != now.get(name)
    ]
