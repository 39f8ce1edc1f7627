"""The state of a run that changes, and loading a state under a pipeline that is not its own."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import msgspec

from packhorse.errors import StateError
from packhorse.loader import envelope
from packhorse.loader.changes.variants import Variant, resized, variants
from packhorse.loader.kinds import schedule_class_for
from packhorse.loader.schedule import LoaderOptions
from packhorse.loader.state import (
    DatasetState,
    PipelineMismatch,
    SavedSkips,
    check_numbers,
    differences,
)
from packhorse.loader.streams.state import StreamState
from packhorse.loader.tasks import is_epoch_start
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor
from packhorse.sources.schema import WEIGHTS
from packhorse.streams.build import flow_in
from packhorse.util import checks
from packhorse.util.hashing import digest

VERSION = 1
Changes: TypeAlias = str | Iterable[str]
"""The argument ``allow``: some of "weights", "length" and "appended"."""
_NOT_APPENDED = (
    "The rows that the state knows are not the first rows of this data. Name the earlier files first, "
    "as in ph.read([earlier, added]), and do not follow that with .split(), which would choose other "
    "rows. A store at a URL can't grow: there, or in any case, put the added files into ph.mix() as a "
    'source of their own, and pass allow=["weights"].'
)


@dataclass(frozen=True, eq=False)
class Leg:
    """A part of an epoch in which nothing changes, from the cursor ``start`` of its own schedule on."""

    pipeline: Pipeline
    lanes: int | None
    start: Cursor
    count: int
    """The count of the stages at ``start``."""
    batches: int | None = None
    """The batches of all ranks in the epoch's optimiser steps before, if its schedule counts others."""
    earlier: tuple[str, ...] = ()
    """The state at which each earlier leg of the epoch has ended."""
    founder: str = ""
    """The source of the mixture that the first of those were of, if they were of only one."""
    outdated: bool = False
    """Whether the run is to change as soon as the optimiser step is whole."""

    def at(self, inner: Cursor) -> "LegCursor":
        """Return a cursor of the leg's own schedule as one of the run."""
        gone = bool(self.batches or inner.unit + inner.units)
        return LegCursor(inner.epoch, unit=int(gone), leg=self, inner=inner)


@dataclass(frozen=True, kw_only=True)
class LegCursor(Cursor):
    """A cursor in a leg. Its own ``unit`` only says whether any of the epoch is gone."""

    leg: Leg
    inner: Cursor


class _RunHeader(msgspec.Struct):
    run: int = 0
    stream: int = 0


class RunState(envelope.SavedState):
    """The saved state of a run that changes. ``run`` is its version.

    ``states`` has the state at which each leg of the epoch has ended, and last that of the current
    one, whose batches have ``size`` units. For each name in ``allow=``, ``accepted`` has digests of
    those settings of the pipeline that saved it: a change that is still on its way there is allowed.
    """

    run: int
    states: list[str]
    size: int | None
    batches: int
    count: int
    founder: str
    outdated: bool
    accepted: dict[str, list[str]]
    skipped: SavedSkips
    check: str = ""

    @classmethod
    def at(
        cls,
        pipeline: Pipeline,
        leg: Leg,
        states: list[str],
        batches: int,
        count: int,
        skipped: SavedSkips,
    ) -> "RunState":
        """Return the state of a pipeline that is in a leg."""
        facts = leg.pipeline.size, batches, count, leg.founder, leg.outdated
        state = cls(VERSION, states, *facts, _keys_of(pipeline), skipped)
        state.check = state.checksum()
        return state

    def checksum(self) -> str:
        """Return the value that ``check`` must have."""
        return envelope.checksum_of(msgspec.structs.astuple(self)[:-1])

    @classmethod
    def check_header(cls, text: str) -> None:
        if (version := _header(text).run) > VERSION:
            raise envelope.newer_state(f"format {version}; this one reads up to {VERSION}")

    def check_fields(self) -> None:
        envelope.check_unchanged(self.check, self.checksum())
        envelope.check_range("number of changes", len(self.states), 1)
        envelope.check_range("batch size", self.size or 1, 1, 2**31)
        for name in ("batches", "count"):
            envelope.check_range(name, getattr(self, name))
        check_numbers(1, [], self.skipped)


def _header(text: object) -> _RunHeader:
    """Return which kind a state is. What is wrong with any other text is said when it is parsed."""
    try:
        return msgspec.json.decode(text, type=_RunHeader) if type(text) is str else _RunHeader()
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return _RunHeader()


def _keys_of(pipeline: Pipeline) -> dict[str, list[str]]:
    """Return digests of the settings that each name in ``allow=`` is about."""
    flow = flow_in(pipeline)
    mixed = {} if flow is None else flow.describe()
    settings: dict[str, Iterable[object]] = {
        "weights": [(mixed.get(WEIGHTS), mixed.get("stop"))],
        "length": [(pipeline.length, pipeline.size, pipeline.stages)],
        "appended": (flow or pipeline).outlines.values(),
    }
    return {name: [digest(each)[:8] for each in some] for name, some in settings.items()}


class Saved(NamedTuple):
    """The state of one leg, as a cursor of the pipeline that it was saved by."""

    variant: Variant
    lanes: int | None
    cursor: Cursor
    state: DatasetState | StreamState
    differences: str
    """How the pipeline has changed since, in words."""


def reopen(
    pipeline: Pipeline, options: LoaderOptions, text: Any, allowed: Iterable[str] = ()
) -> Saved:
    """Find the variant of a pipeline that has saved a state, or raise a StateError."""
    saved, streamed = {envelope.KEY: text}, bool(_header(text).stream)
    try:
        state = (kind := schedule_class_for(pipeline)).parse(saved)
        return Saved(Variant(pipeline), *kind.load(pipeline, options, state), state, "")
    except PipelineMismatch as error:
        refusal = error
    state = (StreamState if streamed else DatasetState).parse(saved)
    changed = "; ".join(differences(*refusal.descriptions)) or "one source has become a mixture"
    for variant in variants(pipeline, state.pipeline, state.outlines, streamed):
        try:
            kind = schedule_class_for(variant.pipeline)
            return Saved(variant, *kind.load(variant.pipeline, options, state), state, changed)
        except PipelineMismatch as error:
            refusal = refusal if variant.founder else error
    then, now = refusal.descriptions
    other_data = any(
        k.startswith(("data", "source ")) and now.get(k, v) != v for k, v in then.items()
    )
    if "appended" in allowed and other_data:
        if state.outlines:
            raise StateError(_NOT_APPENDED)
        raise StateError(
            "The state does not say which rows the data had. That is known for rows from files and for "
            "token ids, without .take() or .skip() on a stream. A state of an earlier release gains it "
            "if you load it without the added files, and save it again."
        )
    raise StateError(*refusal.args)


def allowed_changes(allow: Changes) -> frozenset[str]:
    """Check the argument ``allow``, and return its names."""
    names = checks.names("allow", allow) if allow else []
    for name in names:
        checks.one_of("Each name in allow", name, ("weights", "length", "appended"))
    return frozenset(names)


def load_state(
    pipeline: Pipeline, options: LoaderOptions, saved: object, allowed: frozenset[str]
) -> tuple[int | None, Cursor, SavedSkips]:
    """Return the lanes, cursor and skipped steps of any Loader's state, with the allowed changes."""
    text = envelope.text_of(saved)
    run = RunState.parse(saved) if _header(text).run else None
    found = reopen(pipeline, options, text if run is None else run.states[-1], allowed)
    (was, changes, founder), cursor, state = found.variant, found.cursor, found.state
    if run is not None:
        keys = _keys_of(pipeline).items()
        allowed |= {name for name, now in keys if {*run.accepted.get(name, "?")} <= {*now}}
    if not changes <= allowed:
        raise StateError(
            f"The state is from another pipeline: {found.differences}. To go on with that change from "
            f"the next optimiser step, pass allow={json.dumps(sorted(changes))}. Otherwise build the "
            "pipeline as it was, or go on without the state."
        )
    begun = not is_epoch_start(cursor) or bool(run and run.batches)
    if not begun and changes and cursor.epoch:
        _check_budget(pipeline, state.pipeline)
    lanes = None if founder and not was.source.info.streamed else found.lanes
    skipped = state.skipped if run is None else run.skipped
    kind = schedule_class_for(was)
    outdated = begun and bool(
        changes - {"length"} or kind.is_outdated(cursor) or (run and run.outdated)
    )
    if not pipeline.stages and not (begun and (run or changes or outdated)):
        return lanes, cursor, skipped
    if not begun:  # No row is gone, so nothing is left of an earlier pipeline.
        return lanes, Leg(pipeline, lanes, cursor, run.count if run else 0).at(cursor), skipped
    if run is None:
        was = resized(was, None, cursor.dealing.size if cursor.dealing else None)
        count = kind.units_gone(was, cursor) * (was.length or 1)
        leg = Leg(was, found.lanes, cursor, count, founder=founder)
    else:
        facts = run.count, run.batches, tuple(run.states[:-1]), run.founder or founder
        leg = Leg(resized(was, None, run.size), found.lanes, cursor, *facts)
    return lanes, replace(leg, outdated=outdated).at(cursor), skipped


def _check_budget(pipeline: Pipeline, then: Mapping[str, Any]) -> None:
    """Refuse to take the end of a budget for the middle of a longer run."""
    flow = flow_in(pipeline)
    stop = None if flow is None else flow.describe().get("stop")
    if type(then.get("stop")) is int and stop != then["stop"]:
        raise StateError(
            f"The state is from after the last batch of a budget of {then['stop']:,}, so the next "
            "epoch would begin every source again. To go on to another budget, load an earlier state."
        )
