"""The number of steps of a mixture with a budget, which is known only once all of it is planned.

The cache keeps the number of units in an epoch, which is the same for any ranks, with a digest of
each window's beginning. A resumed run whose window is among those goes on along the same plan.
"""

from typing import Any

import msgspec

from packhorse import plan
from packhorse.loader.streams.lane import LaneCursor, LaneStretch, StreamLane
from packhorse.loader.unit_counts import is_many, key_of
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor
from packhorse.plan.groups import UniqueBatcher
from packhorse.store.cache_folder import cached_answer
from packhorse.streams.base import Flow
from packhorse.streams.mixture import MixtureFlow
from packhorse.util.hashing import digest, digest_bytes
from packhorse.util.progress import Progress

_TOKENS_A_ROW = 256
"""A guess, which only decides whether a budget of tokens is large enough to be cached."""


def count_units(lane: StreamLane, origin: Cursor, description: dict[str, Any] | None) -> int:
    """Return the number of units in the epoch of a single lane that goes on from ``origin``.

    Nothing is cached without a ``description``, which must have all the settings of the lane.
    """
    mixture, key = lane.flow.bottom, None
    mark = origin if isinstance(origin, LaneCursor) else LaneCursor(origin.epoch)
    if description and isinstance(mixture, MixtureFlow) and isinstance(mixture.stop, int):
        as_planned = not mark.eras and mark.uncut == LaneCursor.uncut
        if as_planned and is_many(mixture.stop // (_TOKENS_A_ROW if mixture.by_tokens else 1)):
            key = _budget_key(lane.pipeline, mixture, description, origin.epoch)
    if key is not None:
        whole = cached_answer(key, lambda: ",".join(_walk(lane, Cursor(origin.epoch))))
        if _beginning(origin.window, origin.unit - origin.offset, mark.position) in whole:
            return int(whole.rpartition(",")[2])
    return int(_walk(lane, origin)[-1])


def _walk(lane: StreamLane, origin: Cursor) -> list[str]:
    """Plan the rest of an epoch. Return the beginning of each window, and then the number of units."""
    found: dict[int, str] = {}
    mixture = lane.flow.bottom
    with Progress(f"Counting the steps of {lane.pipeline.source.info.label}") as progress:
        for stretch in lane.stretches(origin):
            assert isinstance(stretch, LaneStretch)
            for window, at in stretch.marks:
                found[window] = _beginning(
                    window, stretch.unit + at, stretch.windows[window].before
                )
            if isinstance(mixture, MixtureFlow) and isinstance(mixture.stop, int) and stretch.tally:
                drawn = sum(each[mixture.by_tokens] or 0 for each in stretch.tally.counts.values())
                progress.update(min(1, drawn / mixture.stop))
            units = len(stretch.plan) if stretch.buckets is None else len(stretch.buckets) - 1
    return [*found.values(), str(stretch.unit + units)]


def _beginning(window: int, unit: int, position: Any) -> str:
    return digest_bytes(msgspec.json.encode([window, unit, position], order="sorted"))[:16]


def _budget_key(
    pipeline: Pipeline, mixture: Flow, description: dict[str, Any], epoch: int
) -> str | None:
    """Digest all that decides an epoch's units, or return None if that can't be known."""
    contents = _dataset_keys(mixture)
    by_columns = pipeline.cost_column is not None or isinstance(pipeline.batcher, UniqueBatcher)
    if by_columns or pipeline.fitting is not None:
        contents += [source.cache_key for source in mixture.datasets]
    if None in contents:
        return None
    settings = description, pipeline.ordering.describe(), pipeline.cost_column
    return digest("budget", plan.VERSION, settings, epoch, contents)


def _dataset_keys(flow: Flow) -> list[str | None]:
    if flow.mixed_sources:
        return [key for each in flow.mixed_sources.values() for key in _dataset_keys(each)]
    dataset = flow.bottom.dataset_pipeline
    return [None if dataset is None else key_of(dataset, 0)]
