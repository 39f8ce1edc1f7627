"""The job of a Loader's workers, which is to make the arrays of one planned batch."""

import contextlib
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from packhorse.collate.base import Collated
from packhorse.errors import is_rows_fault
from packhorse.loader.tasks import Task
from packhorse.messages import described, listing
from packhorse.pipeline import Pipeline
from packhorse.plan.keys import derive
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.block_source import BlockError
from packhorse.sources.operators import rebased
from packhorse.sources.visit import Trace
from packhorse.util.buffer_pool import BufferPool
from packhorse.workers.job import Job

if TYPE_CHECKING:
    from packhorse.streams.rows import StreamRows

_KEPT_BUFFERS = 4
"""How many finished batches of images leave their memory for later ones."""
_FILLER_TRIES = 32
"""How many rows are tried as the model for a filler."""


@dataclass(eq=False)
class BatchJob(Job):
    """The job that turns a task into a collated batch.

    With ``skip``, a row that fails is left out of its batch, and no other batch changes.
    """

    pipeline: Pipeline
    skip: bool
    known: dict[int, Source] | None = None
    """For a stream, the datasets that its rows refer to."""
    for_device: bool = False
    _buffers: BufferPool = field(default_factory=partial(BufferPool, _KEPT_BUFFERS))
    _latest: "tuple[StreamRows, BatchJob] | None" = None

    @property
    def user_code(self) -> bool:
        return self.pipeline.batch_code

    @property
    def suits_threads(self) -> bool:
        source = self.pipeline.source
        return (source.info.about.images or source.blocks.opener is not None) and not self.user_code

    @property
    def has_few_items(self) -> bool:
        source = self.pipeline.source
        return self.user_code and source.info.max_read_rows == 1 and len(source) > 2

    def __call__(self, item: Task, trace: Trace) -> Collated:
        trace.buffers, trace.for_device = self._buffers, self.for_device
        if not self.generators or not trace.owns_generators:
            return self._make(item, trace)
        trace.own_generators = self.generators
        key = derive(self.pipeline.order.seed, "own", item.epoch, *item.plan.draws[:1].tolist())
        return self.generators.seeded(key, partial(self._make, item, trace))

    def _make(self, item: Task, trace: Trace) -> Collated:
        if self.known is not None:
            if item.window_rows is None:
                # A slot whose lane has ended is made elsewhere, if it turns out to be needed.
                return Collated(None)
            return self._for_window(item.window_rows, item.late_columns)._make(item, trace)
        began, trace.opened_blocks, trace.needs_image = (
            time.perf_counter(),
            item.blocks,
            item.needs_image,
        )
        try:
            if self.skip:
                collated = self._make_skipping_failures(item, trace)
            else:
                collated = self.pipeline.make(item.plan, item.epoch, trace, item.filler_row)
        except Exception as error:
            error.add_note(f"While making step {item.step:,} of epoch {item.epoch:,}.")
            raise
        finally:
            trace.opened_blocks, trace.seeds_each_row = None, False
        collated.seconds = time.perf_counter() - began
        if trace.times:
            collated.times, trace.times = trace.times, {}
        return collated

    def pipeline_for(self, item: Task) -> Pipeline:
        """Return the pipeline whose rows a task's plan numbers. For a stream, those are a window's."""
        if item.window_rows is None:
            return self.pipeline
        return self._for_window(item.window_rows, item.late_columns).pipeline

    def _for_window(self, rows: "StreamRows", late: tuple[str, ...]) -> "BatchJob":
        """Return the job for some rows of a stream. The latest is kept, as many batches share them."""
        latest = self._latest
        if latest is None or latest[0] is not rows:
            # Only a stream's workers need PyArrow.
            from packhorse.streams.drift import apply_template

            rows.bind(self.known or {})
            template, user_collates = self.pipeline.source, self.pipeline.collator.user_code
            source = (
                rebased(template, rows) if user_collates else apply_template(template, rows, late)
            )
            latest = self._latest = rows, BatchJob(replace(self.pipeline, source=source), self.skip)
        return latest[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchJob, (self.pipeline, self.skip, self.known, self.for_device)

    def _make_skipping_failures(self, item: Task, trace: Trace) -> Collated:
        """Make a batch again and again, each time without the rows that have failed."""
        plan, epoch = item.plan, item.epoch
        skipped: dict[int, str] = {}
        while len(plan.rows):
            trace.mark[0] = -1
            try:
                collated = self.pipeline.make(plan, epoch, trace)
                break
            except Exception as error:
                if not is_rows_fault(error):
                    raise
                draw = int(trace.mark[0])
                failed = {draw: error}
                if draw not in plan.draws:
                    failed = self._failing_draws(plan, epoch, trace)
                if not failed:
                    error.add_note(
                        'No row fails by itself, so on_error="skip" has none to leave out.'
                    )
                    raise
                if (
                    skipped
                    and not trace.seeds_each_row
                    and self._passes_alone(plan, draw, epoch, trace)
                ):
                    # Each row would inherit the random numbers that the one before it failed on.
                    trace.seeds_each_row = True
                    continue
            for draw, cause in failed.items():
                if isinstance(cause, BlockError):
                    skipped[draw] = str(cause)
                else:
                    skipped[draw] = f"{self._place(plan, draw)}: {described(cause)}"
            plan = plan.without(failed)
        else:
            if item.narrowed:
                collated = Collated(None, wants_filler=True)
            else:
                collated = self._make_filler(plan, epoch, trace, item.filler_row)
        collated.skipped = skipped or None
        return collated

    def _passes_alone(self, plan: Plan, draw: int, epoch: int, trace: Trace) -> bool:
        """Return whether a draw that has failed in its batch passes by itself."""
        return draw in plan.draws and not self._failing_draws(
            plan.only(plan.draws == draw), epoch, trace
        )

    def _failing_draws(self, plan: Plan, epoch: int, trace: Trace) -> dict[int, Exception]:
        """Return the draws of a plan that fail by themselves, each with its error."""
        failed = {}
        for draw in np.unique(plan.draws).tolist():
            try:
                self.pipeline.make(plan.only(plan.draws == draw), epoch, trace)
            except Exception as error:
                if not is_rows_fault(error):
                    raise
                failed[draw] = error
        return failed

    def _make_filler(self, empty: Plan, epoch: int, trace: Trace, first: int) -> Collated:
        """Make a filler like row ``first``, or if that row fails, like one of some others."""
        rows = len(self.pipeline.source)
        *others, last = dict.fromkeys([first, *range(0, rows, -(-rows // _FILLER_TRIES))])
        for row in others:
            with contextlib.suppress(Exception):
                return self.pipeline.make(empty, epoch, trace, row)
        return self.pipeline.make(empty, epoch, trace, last)

    def _place(self, plan: Plan, draw: int) -> str:
        return self.pipeline.source.provenance.place(int(plan.rows[np.argmax(plan.draws == draw)]))

    def describe_item(self, item: Task, draw: int) -> str:
        if self.known is not None and item.window_rows is not None:
            return self._for_window(item.window_rows, item.late_columns).describe_item(item, draw)
        plan, step = item.plan, f"step {item.step:,} of epoch {item.epoch:,}"
        if draw in plan.draws:
            return f"{self._place(plan, draw)}, in {step}"
        numbers = self.pipeline.source.provenance.numbers(plan.rows)
        return f"Rows {listing(numbers.tolist())}, in {step}"

    def ends_epoch(self, item: Task) -> bool:
        return item.last

    def has_skipped_rows(self, result: Collated) -> bool:
        return bool(result.skipped)

    def comparable_part(self, result: Collated) -> Any:
        return result.values
