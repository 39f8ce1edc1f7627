"""How large the sources of a mixture are, where that is known without reading a token."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from packhorse.pipeline import Pipeline
from packhorse.plan.sample import Sample
from packhorse.sources.base import PASS_ROWS
from packhorse.sources.sequences import contiguous_tokens, has_lengths, sequences_of
from packhorse.streams.base import Flow
from packhorse.streams.operators import GatherFlow
from packhorse.streams.shards import DatasetShards
from packhorse.util.arrays import Ints

_MANY_ROWS = 1 << 22
"""Beyond so many rows, no pass over their lengths is made just to find the empty ones."""
KeptTokens: TypeAlias = Callable[[str, Ints], Ints] | None
"""For packs, the function that gives how much of each document of a source goes into them."""


@dataclass(frozen=True)
class SourceSize:
    """One epoch of a source: its rows, those of them that packs keep, and the tokens that are kept."""

    rows: int
    kept_rows: int
    tokens: int | None


def kept_tokens_of(pipeline: Pipeline) -> KeptTokens:
    """Return the rule by which a pipeline's packs keep tokens, or None if it has no packs."""
    return pipeline.packed_tokens if pipeline.packed else None


def dataset_in(flow: Flow) -> Pipeline | None:
    """Return the Dataset whose rows a flow gives unchanged, in whatever order, if there is one."""
    while isinstance(flow, GatherFlow):
        flow = flow.inner
    if isinstance(flow.shards, DatasetShards):
        return Pipeline(flow.datasets[0])
    return flow.dataset_pipeline


def is_measurable(flow: Flow, by_tokens: bool) -> bool:
    """Return whether a flow's size is known, in tokens or else in rows."""
    dataset = dataset_in(flow)
    return dataset is not None and (not by_tokens or has_lengths(dataset.source))


def size_of(name: str, flow: Flow, kept_tokens: KeptTokens) -> SourceSize | None:
    """Return the size of a source, or None for one that only reading would measure."""
    dataset = dataset_in(flow)
    if dataset is None:
        return None
    source, sampled = dataset.source, isinstance(dataset.order, Sample)
    rows = dataset.order.length(len(source))
    if not has_lengths(source):
        return SourceSize(rows, rows, None)
    keep = np.asarray if kept_tokens is None else partial(kept_tokens, name)
    keeps_all = keep(np.array([2**40]))[0] == 2**40
    runs = contiguous_tokens(source) if keeps_all and not sampled and rows > _MANY_ROWS else None
    if runs is not None:
        return SourceSize(rows, rows, int(runs.offsets[-1] - runs.offsets[0]))
    rows_at = dataset.order.epoch(len(source), 0) if sampled else np.asarray
    kept_rows = tokens = 0
    for start in range(0, rows, PASS_ROWS):
        some = rows_at(np.arange(start, min(start + PASS_ROWS, rows)))
        kept = keep(sequences_of(source).lengths(some))
        kept_rows += len(kept) if kept_tokens is None else int(np.count_nonzero(kept))
        tokens += int(kept.sum())
    return SourceSize(rows, kept_rows, tokens)
