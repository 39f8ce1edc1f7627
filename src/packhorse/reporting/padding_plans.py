"""What one way of batching costs in an epoch, from its plan. No token is read."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from packhorse.collate.chats import ChatCollator
from packhorse.collate.limits import image_counts, planned_column
from packhorse.display.grid import LINES, BatchGrid
from packhorse.loader.dataset_schedule import DatasetSchedule
from packhorse.loader.schedule import LoaderOptions
from packhorse.loader.tasks import RankPlace
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor, Stretch
from packhorse.plan.plan import PackPlan
from packhorse.sources.columns import values_of
from packhorse.sources.schema import CHOSEN, IMAGES
from packhorse.sources.sequences import sequences_of
from packhorse.util.arrays import Ints, offsets_of

_DRAWN_BATCHES = 3


@dataclass(frozen=True)
class Strategy:
    """One way of batching, over epoch 0 on all ranks. ``code`` makes it of ``data``."""

    name: str
    title: str
    code: str
    waste: float
    """The share of the room for tokens that is padding."""
    steps: int
    balance: float
    """The mean rank's tokens and padding over the busiest rank's, each summed over the steps."""
    image_balance: float | None
    """The mean rank's images over the busiest rank's, if there are any."""
    tokens: int
    dropped_rows: int
    truncated_rows: int
    dropped_tokens: int
    batches: tuple[BatchGrid, ...]
    """The first batches that are dealt, for the picture."""
    reason: str | None = None
    """Why it is recommended, if it is."""

    @property
    def useful(self) -> float:
        """The share of the ranks' time that goes to real tokens, if every cell takes the same."""
        return (1 - self.waste) * self.balance

    def __repr__(self) -> str:
        return f"<Strategy: {self.title}, {self.waste:.1%} wasted>"


@dataclass(frozen=True)
class _BatchLayout:
    """Where the documents lie in some batches.

    ``lengths`` and ``images`` are each document's. ``rows`` cuts the documents into rows, and
    ``batches`` cuts the rows into batches. ``widths`` has each batch's padded width, or is None
    without padding. ``cut`` counts what is truncated.
    """

    lengths: Ints
    images: Ints
    rows: Ints
    batches: Ints
    widths: Ints | None
    cut: Counter[str]

    def totals(self, each: Ints) -> Ints:
        """Sum a number that each document has over each batch."""
        return np.diff(offsets_of(each)[self.rows[self.batches]])

    @property
    def cells(self) -> Ints:
        """The room for tokens in each batch, padding included."""
        if self.widths is None:
            return self.totals(self.lengths)
        return np.diff(self.batches) * self.widths

    def grids(self) -> list[BatchGrid]:
        """Return the first batches, as many as a picture has lines for."""
        found: list[BatchGrid] = []
        for batch in np.flatnonzero(np.diff(self.batches))[:_DRAWN_BATCHES].tolist():
            start, stop = self.batches[batch : batch + 2].tolist()
            if found and sum(len(grid.rows) for grid in found) + stop - start > LINES:
                break
            spans = list(pairwise(self.rows[start : min(stop, start + LINES) + 1].tolist()))
            lengths, images = (
                [each[a:b].tolist() for a, b in spans] for each in (self.lengths, self.images)
            )
            width = None if self.widths is None else int(self.widths[batch])
            found.append(BatchGrid(lengths, width, images if self.images.any() else None))
        return found


def measure(name: str, title: str, code: str, pipeline: Pipeline, world_size: int) -> Strategy:
    """Measure a pipeline's padding, balance and losses on the schedule that a Loader would have."""
    schedule = DatasetSchedule.of(pipeline, LoaderOptions(), RankPlace(0, world_size))
    sums: Counter[str] = Counter()
    left_out: dict[object, Counter[str]] = {}
    grids: list[BatchGrid] = []
    for stretch in schedule.stretches(Cursor(0)):
        left_out |= schedule.left_out(stretch)
        if not len(stretch):
            continue
        layout = (_packed_layout if pipeline.packed else _padded_layout)(pipeline, stretch)
        grids = grids or layout.grids()
        sums.update(layout.cut, steps=len(stretch) // world_size, tokens=int(layout.lengths.sum()))
        for what, each in {"cells": layout.cells, "images": layout.totals(layout.images)}.items():
            sums[what] += int(each.sum())
            sums[f"most {what}"] += int(each.reshape(-1, world_size).max(axis=1).sum()) * world_size
    for lost in left_out.values():
        sums.update(lost)
    return Strategy(
        name,
        title,
        code,
        waste=1 - sums["tokens"] / sums["cells"] if sums["cells"] else 0.0,
        steps=sums["steps"],
        balance=sums["cells"] / sums["most cells"] if sums["cells"] else 1.0,
        image_balance=sums["images"] / sums["most images"] if sums["images"] else None,
        tokens=sums["tokens"],
        dropped_rows=sums["dropped_rows"],
        truncated_rows=sums["truncated_rows"],
        dropped_tokens=sums["dropped_tokens"],
        batches=tuple(grids),
    )


def _dealt_plan(pipeline: Pipeline, stretch: Stretch) -> tuple[Any, Ints]:
    """Return the part of a stretch's plan that is in its batches, and the images of each entry."""
    plan, source = stretch.plan.cut(0, int(stretch.cuts[-1])), pipeline.source
    if IMAGES not in source.schema:
        return plan, np.zeros(len(plan.rows), np.int64)
    if pipeline.limits is None:
        return plan, image_counts(source, plan.rows)
    return plan, pipeline.limits.fit(source, plan.rows).images


def _packed_layout(pipeline: Pipeline, stretch: Stretch) -> _BatchLayout:
    collator: Any = pipeline.collator
    plan, images = _dealt_plan(pipeline, stretch)
    assert isinstance(plan, PackPlan)
    widths = None if collator.flat else np.full(len(stretch), collator.length)
    return _BatchLayout(
        plan.lengths, images, plan.bounds - plan.bounds[0], stretch.cuts, widths, Counter()
    )


def _padded_layout(pipeline: Pipeline, stretch: Stretch) -> _BatchLayout:
    collator: Any = pipeline.collator
    source, padding = pipeline.source, collator.padding
    plan, images = _dealt_plan(pipeline, stretch)
    batches, cut = plan.spans_before(stretch.cuts), Counter[str]()
    if isinstance(collator, ChatCollator):
        lengths = collator.tokens(source, plan)
        assert lengths is not None
        if (chosen := planned_column(source, plan.rows, CHOSEN)) is not None:
            # Each side of a pair is a row, and a batch has its chosen sides first.
            first = np.array(values_of(CHOSEN, chosen), np.int64)
            owners = np.repeat(np.arange(len(stretch)), np.diff(batches))
            order = np.argsort(np.tile(owners, 2), kind="stable")
            lengths, batches = np.append(first, lengths - first)[order], 2 * batches
            images = np.append(images // 2, images - images // 2)[order]
    else:
        whole = sequences_of(source).lengths(plan.rows)
        lengths = np.minimum(whole, padding.limit)
        cut["truncated_rows"] = int(np.count_nonzero(lengths < whole))
        cut["dropped_tokens"] = int((whole - lengths).sum())
    longest, filled = np.ones(len(stretch), np.int64), np.diff(batches) > 0
    longest[filled] = np.maximum(1, np.maximum.reduceat(lengths, batches[:-1][filled]))
    distinct, which = np.unique(longest, return_inverse=True)
    widths = np.array([padding.width(each) for each in distinct.tolist()])[which]
    return _BatchLayout(lengths, images, np.arange(len(lengths) + 1), batches, widths, cut)
