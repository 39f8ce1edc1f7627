"""Counting the rows and tokens of each source of a mixture: in a plan, or before a position."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias

import numpy as np

from packhorse.errors import DataError
from packhorse.pipeline import Pipeline
from packhorse.plan.plan import PackPlan, Plan
from packhorse.sources.sequences import has_lengths, sequences_of
from packhorse.store.manifest import Count
from packhorse.streams.base import Flow, FlowContext, FlowPosition, parse_position
from packhorse.streams.mixture import MixtureFlow
from packhorse.streams.operators import GatherFlow
from packhorse.streams.rows import StreamRows, count_by_source
from packhorse.streams.sizes import size_of
from packhorse.streams.stages import StagedFlow
from packhorse.streams.used import NO_SPANS, decode_spans
from packhorse.streams.windows import WindowFlow
from packhorse.util.arrays import Ints

Counts: TypeAlias = dict[str, tuple[int, int | None]]
"""The rows and the tokens of each source. Tokens are None where they are not known."""
UNCOUNTED = "uncounted"
"""What stands for a position before which nothing can be counted, as the run has changed since."""
_MOST_MEASURED = 1 << 22
"""Beyond so many documents of a source, their tokens are estimated from an even sample."""


def added(first: Counts, second: Counts, sign: int = 1) -> Counts:
    """Return the sum of two counts, or with a ``sign`` of -1, their difference.

    >>> added({"a": (1, 5)}, {"a": (2, 7), "b": (1, None)})
    {'a': (3, 12), 'b': (1, None)}
    """
    total = dict(first)
    for name, (rows, tokens) in second.items():
        had_rows, had = total.get(name, (0, 0))
        total[name] = had_rows + sign * rows, None if None in (had, tokens) else had + sign * tokens  # type: ignore[operator]
    return total


def counts_in(rows: StreamRows, plan: Plan, names: Sequence[str], measure: bool) -> Counts:
    """Count what a plan has of each source. A row counts where its first token is.

    Rows that are not packed or cut into windows have their tokens counted only with ``measure``.
    """
    if not len(plan.rows):
        return {}
    origins, known = rows.row_origins, True
    if origins.window_counts is not None:
        found = origins.window_counts[plan.rows].sum(axis=0)
    else:
        if isinstance(plan, PackPlan):
            begins, lengths = plan.starts == 0, plan.lengths
        else:
            measured = _lengths(rows, plan.rows) if measure else None
            begins, known = np.ones(len(plan.rows), bool), measured is not None
            lengths = begins if measured is None else measured
        found = count_by_source(
            origins.source_numbers(names)[plan.rows], begins, lengths, len(names)
        )
    return _named(names, found, known)


def _named(names: Sequence[str], found: Ints, known: bool = True) -> Counts:
    each = zip(names, *found.tolist(), strict=True)
    return {name: (rows, tokens if known else None) for name, rows, tokens in each}


def _lengths(rows: StreamRows, some: Ints) -> Ints | None:
    try:
        return sequences_of(rows).lengths(some) if has_lengths(rows) else None
    except DataError:  # Whether such ids are an error is for the batch to say.
        return None


def counts_before(flow: Flow, context: FlowContext, position: FlowPosition) -> Counts | None:
    """Work out what a lane had given before a position, or return None if only reading would tell."""
    if position is None:
        return {}
    if position == UNCOUNTED:
        return None
    if isinstance(flow, MixtureFlow):
        return _drawn_before(flow, context, position)
    if isinstance(flow, WindowFlow):
        begin, position, _ = parse_position(position, tuple[Count, Any, Count], None)
        if (before := counts_before(flow.inner, context, position)) is None or not begin:
            return before
        with closing(flow.inner.pieces(context, position)) as pieces:
            found = flow.counts_up_to(next(pieces), begin)
        return added(before, _named(list(flow.mixed_sources), found))
    if isinstance(flow, StagedFlow) and all(each.keeps_rows for each in flow.stages):
        flow, position = GatherFlow(flow.inner, 1), _inner(position)
    return (
        counts_before(flow.inner, context, _inner(position))
        if isinstance(flow, GatherFlow)
        else None
    )


def _inner(position: FlowPosition) -> FlowPosition:
    return parse_position(position, tuple[Count, Any], (0, None))[1]


def _drawn_before(mixture: MixtureFlow, context: FlowContext, position: Any) -> Counts | None:
    """Count what a mixture of Datasets had drawn, from their places and their rows' lengths."""
    counts: Counts = {}
    places: Mapping[str, Any]
    places, used = mixture.places_at(position)
    for name, flow in mixture.flows.items():
        if name not in places:
            continue
        passes, before, offset = places[name][:3]
        if flow.dataset_pipeline is None or not isinstance(before, int | None):
            return None
        ahead = (
            NO_SPANS if name not in used else decode_spans(used[name][0]) - [used[name][1], 0, 0]
        )
        lane = _DatasetLane(name, flow, flow.dataset_pipeline, context)
        counts[name] = lane.drawn(passes, (before or 0) + offset, ahead[ahead[:, 0] >= 0])
    return counts


class _DatasetLane:
    """One lane's part of a Dataset that is mixed, in the order of each pass."""

    def __init__(self, name: str, flow: Flow, dataset: Pipeline, context: FlowContext) -> None:
        self._name, self._flow, self._dataset, self._context = name, flow, dataset, context
        self._rows = len(
            range(context.lane, dataset.order.length(len(dataset.source)), context.lanes)
        )

    def drawn(self, passes: int, rows: int, ahead: Ints) -> tuple[int, int | None]:
        """Count whole passes, some rows of the next, and what a remix has used of the rows ahead."""
        size = size_of(self._name, self._flow, self._context.kept_tokens)
        assert size is not None
        turns, firsts = np.unique(ahead[:, 0], return_index=True)
        begun = (ahead[firsts, 1] > 0) | (ahead[firsts, 2] == 0)
        if size.tokens is None or not self._rows:
            return passes * self._rows + rows + int(begun.sum()), None if self._rows else 0
        whole = passes * self._rows / size.rows
        sample = self._lengths(passes, np.arange(0, rows, max(1, -(-rows // _MOST_MEASURED))))
        scale = rows / max(1, len(sample))
        kept = len(sample) if self._context.kept_tokens is None else np.count_nonzero(sample)
        later, at = np.divmod(rows + turns, self._rows)
        lengths = np.zeros(len(turns), np.int64)
        for number in np.unique(later).tolist():
            lengths[later == number] = self._lengths(passes + number, at[later == number])
        used = int(lengths.sum() - (ahead[:, 2] - ahead[:, 1]).sum())
        return (
            round(whole * size.kept_rows + scale * kept) + int(np.count_nonzero(lengths[begun])),
            round(whole * size.tokens + scale * int(sample.sum())) + used,
        )

    def _lengths(self, number: int, turns: Ints) -> Ints:
        """Return the tokens that are kept of the lane's rows at some turns of a pass."""
        context, dataset = self._context, self._dataset
        rows_at = dataset.epoch((context.epoch << 32) + number).rows_at
        lengths = sequences_of(dataset.source).lengths(
            rows_at(turns * context.lanes + context.lane)
        )
        return lengths if context.kept_tokens is None else context.kept_tokens(self._name, lengths)
