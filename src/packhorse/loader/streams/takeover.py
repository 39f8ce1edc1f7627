"""Where each lane of a stream goes on after its pipeline has changed.

The windows that a lane was in are planned again as they were. Their rows that were not handed over go
back to their sources, if those are a mixture's. Otherwise they make a window of their own, the
*opening*, after which the flow goes on.
"""

import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from packhorse.errors import StateError
from packhorse.loader.dataset_schedule import DatasetSchedule
from packhorse.loader.schedule import Earlier
from packhorse.loader.streams.lane import OPENING, Handover, LaneCursor, StreamLane
from packhorse.loader.streams.lane_tally import LaneTally
from packhorse.pipeline import Pipeline
from packhorse.plan.rest import Rest
from packhorse.streams.appended import held
from packhorse.streams.base import Flow, FlowPosition, Founder, Piece
from packhorse.streams.budget import check_repeats
from packhorse.streams.mixture import NO_WAY_BACK, SOURCE, WEIGHTS, MixtureFlow, schedules_agree
from packhorse.streams.sizes import kept_tokens_of
from packhorse.streams.tallies import UNCOUNTED, added, counts_before
from packhorse.streams.used import NO_SPANS, UsedRows
from packhorse.streams.windows import window_flow_in
from packhorse.util.arrays import Ints


class LaneStart(NamedTuple):
    """A lane's first cursor after a change, or None if it has ended, and any opening."""

    mark: LaneCursor | None
    opening: Piece | None = None


class Takeover:
    """The start of a stream's lanes in what an earlier schedule has left of an epoch.

    Nothing of that is read until a lane needs it, which one that has moved on since does not.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        flow: Flow,
        description: dict[str, Any],
        earlier: Earlier,
    ) -> None:
        self._pipeline, self._flow, self._now = pipeline, flow, description
        self._earlier: Any = earlier.end
        self._founder = earlier.founder if flow.mixed_sources else ""
        self.sizes: dict[str, list[int]] = {}
        """The numbers of rows or shards that each source of a stream has had in this epoch."""
        for state in map(json.loads, earlier.states):
            for name, (size, *_) in state.get("outlines", {}).items() if "stream" in state else ():
                name = name or self._founder
                self.sizes[name] = sorted({*self.sizes.get(name, ()), size})
        self._starts: dict[int, LaneStart] = {}

    def founder(self, lane: int) -> Founder | None:
        """Return the source that the run had by itself, as a lane of the mixture is to know it."""
        if not self._founder:
            return None
        return Founder(self._founder, lambda: self.rest, partial(self._founders_place, lane))

    @cached_property
    def rest(self) -> Rest | None:
        """What the founder had left of the epoch, if it was loaded as a Dataset."""
        before, cursor = self._earlier()
        if not isinstance(before, DatasetSchedule):
            return before.founding_rest()  # type: ignore[no-any-return]
        dataset = self._flow.mixed_sources[self._founder].bottom.dataset_pipeline
        assert dataset is not None
        if (rest := before.left_to(dataset, cursor).rest) is None:
            raise StateError(
                "Windows that have changed their length in this epoch can't be put into a mixture. "
                "Begin the mixture between two epochs, by a new Loader with epoch=."
            )
        return rest

    def _founders_place(self, lane: int) -> tuple[FlowPosition, Ints]:
        """Return where a lane had come to in the founder, and what is left of its used rows ahead."""
        before, _ = self._earlier()
        if isinstance(before, DatasetSchedule):
            return None, NO_SPANS
        if before.flow.mixed_sources:
            return before._takeover._founders_place(lane)  # type: ignore[no-any-return]
        found = self.lane_before(lane, True)
        assert found is not None
        old, mark = found
        if mark.position == OPENING:
            raise StateError(
                "The stream is still among the rows that were under way at its last change. Make the "
                "mixture from a later state."
            )
        done = old.progress_at(mark)
        spans = np.concatenate([done.partial_spans, np.outer(done.gone, [1, 0, 0])])
        # The position is that of the windows, which holds the one of the rows beneath them.
        flow, position = old.flow.inner, mark.position and mark.position[1]  # type: ignore[attr-defined]
        if flow.describe() != self._flow.mixed_sources[self._founder].describe():
            with closing(flow.pieces(done.context, position)) as pieces:
                rows = accumulate(len(piece.rows) for piece in pieces)
                count = next(n for n, read in enumerate(rows, 1) if read >= len(done.rows))
            position = held(flow, position, count)
        return position, spans[np.argsort(spans[:, 0], kind="stable")]

    def lane_before(self, lane: int, replay: bool) -> tuple[StreamLane, LaneCursor] | None:
        """Return a lane as it was and its cursor at the change, as ``StreamSchedule.lane_at`` does."""
        before, cursor = self._earlier()
        return before.lane_at(lane, cursor, replay)  # type: ignore[no-any-return]

    def start(self, lane: int) -> LaneStart:
        """Return how a lane begins."""
        if lane not in self._starts:
            self._starts[lane] = self._find_start(lane)
        return self._starts[lane]

    def _find_start(self, lane: int) -> LaneStart:
        before, cursor = self._earlier()
        if self._founder and not (before.pipeline.source.info.source_names):
            self._check_repeats({})
            return LaneStart(LaneCursor(cursor.epoch))
        then, now = before.description, self._now
        changed = {key for key in now if then.get(key) != now[key]}
        data = (key for key in changed if key.startswith((SOURCE, "data")) and key in then)
        grown = {key.removeprefix(SOURCE) for key in data}
        # A lane that has ended may have more to give now.
        if (found := self.lane_before(lane, bool(grown or changed & {WEIGHTS, "stop"}))) is None:
            return LaneStart(None)
        old, mark = found
        done = old.progress_at(mark)
        drawn = done.latest.drawn * done.context.lanes
        agree = WEIGHTS not in now or schedules_agree(then[WEIGHTS], now[WEIGHTS], drawn)
        agree = agree and not ("stop" in changed and (done.latest.last or _is_spent(now, drawn)))
        tally = self._tally(old, done, agree)
        same_units = old.pipeline.length == self._pipeline.length
        if agree and same_units and not grown and not (done.latest.last and WEIGHTS in changed):
            mark = replace(mark, uncut=min(mark.uncut, (done.window, done.latest.serial)))
            return LaneStart(mark, old.opening() if mark.position == OPENING else None)
        following = LaneCursor(mark.epoch, done.window + 1, tally=tally)
        used = _used_rows(done, same_units) if WEIGHTS in now and mark.position != OPENING else None
        context = replace(done.context, grown=grown)
        if position := used and old.flow.position_without(context, mark.position, used):
            return LaneStart(replace(following, position=position))
        if not agree:
            raise StateError(
                f"The weights can't be changed before {drawn:,} rows or tokens, which have been "
                f"drawn: {NO_WAY_BACK}. Keep the weights as they were, and give the new ones in "
                "schedule=, from a higher count on."
            )
        following = replace(following, position=OPENING, eras=mark.eras, uncut=mark.uncut)
        return LaneStart(following, self._opening(old, done, bool(grown)))

    def _tally(self, old: StreamLane, done: Handover, same_weights: bool) -> LaneTally | None:
        """Return what a lane has given of each source, and hold new weights to ``max_epochs``."""
        tally, mixture = done.tally, self._flow.bottom
        if tally is None or not isinstance(mixture, MixtureFlow):
            return None
        if tally.since is not None:  # Only the flow as it was can tell what came before a position.
            if (base := counts_before(old.flow, done.context, tally.since)) is None:
                return replace(tally, since=UNCOUNTED)
            tally = LaneTally(added(tally.counts, base), tally.sizes)
        if not same_weights:
            lanes = done.context.lanes
            gone = {k: (each[mixture.by_tokens] or 0) * lanes for k, each in tally.counts.items()}
            self._check_repeats(gone)
        return tally

    def _check_repeats(self, drawn: dict[str, int]) -> None:
        """Hold the rest of the mixture to ``max_epochs``, after what its sources have given."""
        mixture, before = self._flow.bottom, {}
        assert isinstance(mixture, MixtureFlow)
        if self._founder in mixture.max_epochs and (rest := self.rest) is not None:
            before[self._founder] = 1 - rest.size / mixture.flows[self._founder].bottom.size
        check_repeats(mixture, kept_tokens_of(self._pipeline), drawn, before)

    def _opening(self, old: StreamLane, done: Handover, grown: bool) -> Piece:
        """Return the piece of a lane's rows that are not gone, and the position after their windows."""
        left = np.setdiff1d(np.arange(len(done.rows)), done.gone)
        rows, spans, lost = done.rows.subset(left), done.partial_spans.copy(), Counter[str]()
        spans[:, 0] = np.searchsorted(left, spans[:, 0])
        windows, length = window_flow_in(self._flow), old.pipeline.length
        if windows is not None and length not in (None, self._pipeline.length) and len(rows):
            rows, lost["dropped_tokens"] = windows.recut(rows, length or 0)
        after, last = old.flow.carried(done.latest.after, grown), done.latest.last and not grown
        facts = {"left_out": lost, "skipped": (), "partial_spans": spans}
        return replace(done.latest, rows=rows, after=after, last=last, **facts)  # type: ignore[arg-type]


def _is_spent(description: dict[str, Any], drawn: int) -> bool:
    """Return whether a mixture's budget, if it has one, ends within so many rows or tokens."""
    return isinstance(description["stop"], int) and description["stop"] <= drawn


def _used_rows(done: Handover, same_units: bool) -> UsedRows | None:
    """Return what is gone of a mixture's rows by their tickets, or None if they have lost those.

    At another length, the rows that the plan has left out are still to come too, as they may fit.
    """
    rows = done.planned if same_units else np.arange(len(done.rows))
    tickets = done.rows.row_origins.tickets if len(done.rows) else rows
    if tickets is None or (tickets[rows] < 0).any():
        return None
    known, spans = np.unique(tickets[rows]), done.partial_spans.copy()
    left = tickets[np.setdiff1d(rows, done.gone)]
    spans[:, 0] = tickets[spans[:, 0]]
    return UsedRows(known, ~np.isin(known, left), spans, done.latest.serial)
