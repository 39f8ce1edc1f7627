"""Bursts: runs of light batches that are handed over with almost no work for each.

The way through the runner costs a light batch more than its copy does. So a batch that was made
inline and quickly is followed by a burst of the next ones, straight from the plan. Small batches of
rows are made many at a time, and are slices of arrays that fit the processor's cache.

A burst never holds the first or the last batches of a stretch, nor a filler, and it ends before a
batch that fails. All that is unusual therefore takes the ordinary way, which stays the reference.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from packhorse.collate.base import Collated, LightBatch
from packhorse.loader.batch_job import BatchJob
from packhorse.loader.delivery import Feed
from packhorse.loader.schedule import Schedule
from packhorse.loader.stats import Tally
from packhorse.loader.tasks import Task
from packhorse.pipeline import Pipeline
from packhorse.plan.plan import BucketPlan, Plan
from packhorse.sources.visit import Visit
from packhorse.util.arrays import runs
from packhorse.workers.tuner import LIGHT_SECONDS

_MOST_BATCHES = 128
"""After so many, one takes the ordinary way again, so that the runner sees if they become slow."""
_BYTES = 1 << 18
"""The size of the arrays that small batches are sliced from. A batch that is kept keeps them."""
_OBJECT_BYTES = 64
"""What a value of a list, such as a text, counts towards that."""


class Bursts:
    """The bursts of one loop. After one has failed there are no more, as each try costs a batch."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule, feed: Feed, tally: Tally) -> None:
        self._feed, self._tally = feed, tally
        self._rank, self._world_size = schedule.rank, schedule.world_size
        one_by_one = pipeline.user_code or pipeline.unit_copies > 1 or feed.delivery.moves
        # More rows at once would span more blocks than are kept open.
        in_blocks = pipeline.source.blocks.caches or pipeline.source.blocks.bounds is not None
        self._possible = not (one_by_one or in_blocks or pipeline.source.info.source_names)

    def may_follow(self, task: Task, collated: Collated) -> bool:
        """Return whether a batch that has just been handed over shows that a burst can follow."""
        plain = collated.is_plain and not collated.skipped and collated.seconds < LIGHT_SECONDS / 2
        at_hand = task.window_rows is None or task.window_rows.in_memory
        return plain and self._possible and task.is_newest and at_hand

    def after(self, task: Task, collated: Collated, most: int | None) -> Iterator[Any]:
        """Yield at most so many of the batches after a task's.

        Each moves ``task`` on to its own step, and is counted. The schedule goes on after that step.
        """
        job, tally, world_size = self._feed.runner.job, self._tally, self._world_size
        stretch, size = task.stretch, task.stretch.dealing.size
        plan, group = stretch.plan, stretch.dealing.group
        # Levelling changes only the last two groups.
        end = len(stretch) - (2 * group if stretch.last else world_size)
        count = _MOST_BATCHES if most is None else min(most, _MOST_BATCHES)
        firsts = stretch.cuts[task.dealt + self._rank : max(0, end) : world_size][:count]
        if not len(firsts) or isinstance(plan, BucketPlan):
            return
        starts = plan.spans_before(firsts)
        sizes = plan.spans_before(firsts + size) - starts
        own = runs(starts, sizes) if world_size > 1 else slice(starts[0], starts[0] + sizes.sum())
        planned, draws = plan.rows[own], plan.draws[own]
        assert isinstance(job, BatchJob)
        pipeline, window = job.pipeline_for(task), task.window_rows
        rows = np.array((pipeline.source.provenance if window is None else window).numbers(planned))
        facts = self._feed.delivery.facts(task, collated)
        convert = facts["_from_numpy"] or np.asarray
        made = pipeline.collator.burst(pipeline.source, plan, firsts, size, convert)
        if made is None:
            visit = Visit(pipeline.order.seed, task.epoch, draws)
            made = _sliced(pipeline, Plan(planned, draws), visit, size, collated, convert)
        start, targets = 0, task.step_targets
        try:
            for stop, (batch, lengths, tokens, cells) in zip(
                sizes.cumsum().tolist(), made, strict=True
            ):
                batch.__dict__ = known = facts.copy()
                known["rows"], known["_lengths"] = rows[start:stop], lengths
                known["_planned"] = its_rows = planned[start:stop]
                known["_draws"] = its_draws = draws[start:stop]
                known["_step_targets"] = task.targets = targets[task.dealt // group]
                known["step"] = task.step = task.step + 1
                task.plan = Plan(its_rows, its_draws)
                task.dealt += world_size
                tally.rows += stop - start
                tally.tokens += tokens
                tally.cells += cells
                start = stop
                yield batch
        except Exception:  # The ordinary way makes this batch, and raises or skips in its turn.
            self._possible = False


def _sliced(
    pipeline: Pipeline,
    plan: Plan,
    visit: Visit,
    size: int,
    model: Collated,
    convert: Callable[[Any], Any],
) -> Iterator[LightBatch]:
    """Make batches of ``size`` rows each, as slices of larger ones that have the form of ``model``."""
    collator, source, kind = pipeline.collator, pipeline.source, pipeline.collator.kind
    form, counts = _form(model), (None, model.tokens, model.cells)
    row_bytes = sum(getattr(each[:1], "nbytes", _OBJECT_BYTES) for each in model.values.values())
    at_once = size * max(1, _BYTES // max(1, size * row_bytes))
    rows, draws = plan.rows, plan.draws
    for first in range(0, len(rows), at_once):
        visit.draws = draws[first : first + at_once]
        large = collator(source, Plan(rows[first : first + at_once], visit.draws), visit)
        if not large.is_plain or _form(large) != form:
            return
        columns = [(n, c, list if type(c) is list else convert) for n, c in large.values.items()]
        for start in range(0, len(visit.draws), size):
            batch = kind()
            for name, column, finish in columns:
                batch[name] = finish(column[start : start + size])
            yield batch, *counts


def _form(batch: Collated) -> list[Any]:
    return [(n, type(c) is list or (c.dtype, c.shape[1:])) for n, c in batch.values.items()]
