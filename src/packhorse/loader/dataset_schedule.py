"""The schedule of a Dataset, whose rows can be read in any order.

Data in blocks is shuffled in lanes, so that ranks open different blocks. Slices and patches are cut
from scans, which are blocks that are opened ahead of their batches.
"""

import copy
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from packhorse.collate.base import Collated
from packhorse.errors import PipelineError, StateError
from packhorse.loader.batch_job import BatchJob
from packhorse.loader.prefetcher import BlockPrefetcher
from packhorse.loader.schedule import (
    Earlier,
    LoaderOptions,
    PlainSchedule,
    check_lanes,
    with_lanes,
)
from packhorse.loader.state import DatasetState, SavedSkips, pipeline_mismatch
from packhorse.loader.tasks import Dealer, RankPlace, Task, is_epoch_start
from packhorse.loader.unit_counts import with_counter
from packhorse.messages import count
from packhorse.pipeline import Pipeline
from packhorse.plan import deal
from packhorse.plan.batchers import Batcher
from packhorse.plan.blocks import OPEN_BLOCKS, BlockShuffle, lanes_for
from packhorse.plan.deal import Cursor, Stretch
from packhorse.plan.epoch import Epoch
from packhorse.plan.laned import BlockRuns
from packhorse.plan.overflow import LeftOut
from packhorse.plan.whole_blocks import WholeBlocks
from packhorse.sources.joined_windows import windows_after
from packhorse.sources.planned import with_split_length
from packhorse.sources.sequences import sequences_of
from packhorse.util.hashing import as_stored, digest
from packhorse.workers.runner import Runner

_MOST_OPEN = 512


class DatasetSchedule(Dealer, PlainSchedule):
    """The schedule of a Dataset. For slices and patches, ``open_scans`` are open at a time."""

    def __init__(
        self, pipeline: Pipeline, place: RankPlace, lanes: int, open_scans: int | None = None
    ) -> None:
        Dealer.__init__(self, pipeline, place)
        PlainSchedule.__init__(self, pipeline, place, lanes)
        self._open_scans = open_scans
        self._epochs: dict[int, Epoch] = {}
        self._described = pipeline

    @classmethod
    def of(
        cls, pipeline: Pipeline, options: LoaderOptions, place: RankPlace, lanes: int | None = None
    ) -> Self:
        world = place.world_size
        if (whole := _whole_scans(pipeline)) is not None:
            # These batches depend on the world size, which a state keeps as its lanes.
            _check_whole_scans(place, lanes)
            dealt = replace(pipeline, batcher=replace(whole, ranks=world))
            return cls(dealt, place, world, 1 if _is_cut(pipeline) else None)
        cut = _is_cut(pipeline)
        if (order := _laned_order(pipeline)) is None:
            lanes = 1
        else:
            # Every rank has a lane of scans, even where there are fewer scans than ranks.
            usual = world if cut else lanes_for(world, len(order.bounds) - 1)
            lanes = lanes or pipeline.order.lanes or usual
        rank_lanes = lanes // math.gcd(lanes, world)
        if cut:
            return cls(
                with_lanes(pipeline, lanes), place, lanes, _open_scans(pipeline) * rank_lanes
            )
        _keep_blocks_open(pipeline, rank_lanes)
        return cls(with_lanes(pipeline, lanes), place, lanes)

    @classmethod
    def runner(cls, pipeline: Pipeline, options: LoaderOptions) -> Runner:
        job = BatchJob(pipeline, options.skip)
        return (BlockPrefetcher if _is_cut(pipeline) else Runner)(job, options.settings)

    @classmethod
    def dump(
        cls,
        pipeline: Pipeline,
        schedule_of: Callable[[], Self],
        cursor: Cursor,
        skipped: SavedSkips,
        gather: bool,
    ) -> dict[str, str]:
        description, lanes = pipeline.description, 1
        if _laned_order(pipeline) is not None or _whole_scans(pipeline) is not None:
            description, lanes = schedule_of().description, schedule_of().lanes
        return DatasetState.at(cursor, description, lanes, skipped, pipeline.outlines).dump()

    @classmethod
    def parse(cls, saved: object) -> DatasetState:
        return DatasetState.parse(saved)

    @classmethod
    def load(
        cls, pipeline: Pipeline, options: LoaderOptions, state: DatasetState
    ) -> tuple[int | None, Cursor]:
        description = as_stored(state.pipeline, with_lanes(pipeline, state.lanes).description)
        if _laned_order(pipeline) is not None:
            check_lanes(pipeline, state.lanes)
        values_changed = pipeline.source.provenance.root.values_changed
        then = state.pipeline.get("data")
        if values_changed and not pipeline.plans_by_labels and "~" not in str(then):
            # The first release's fingerprint covers values that are no longer made.
            description["data"] = then
        if state.pipeline != description:
            raise pipeline_mismatch(state.pipeline, description)
        cursor = state.cursor
        if _whole_scans(pipeline) is not None and is_epoch_start(cursor):
            return None, cursor  # Any number of ranks can begin an epoch.
        return state.lanes, cursor

    def following(self, earlier: Earlier) -> Self:
        before, cursor = earlier.end()
        assert isinstance(before, DatasetSchedule)
        after = copy.copy(self)
        after.pipeline, after._epochs = before.left_to(self.pipeline, cursor), {}
        return after

    def left_to(self, pipeline: Pipeline, cursor: Cursor) -> Pipeline:
        """Return another pipeline, with only the rows that this one has left at a cursor in its epoch.

        Rows that its data has gained are spread among those.
        """
        first, gone = cursor.unit - cursor.offset, cursor.offset + cursor.units
        rest = self._epoch(cursor.epoch).rest_after(cursor.window, first, gone, cursor.begun)
        if (joined := windows_after(pipeline.source, self.pipeline.source, rest)) is not None:
            return replace(pipeline, source=joined)
        known, rows = len(self.pipeline.source), len(pipeline.source)
        added = pipeline.order_of(range(known, rows), cursor.epoch)
        rest = rest.with_added(rows - known, added, pipeline.order.shuffled)
        if isinstance(order := pipeline.ordering, BlockShuffle):
            rest = rest.in_blocks(order.bounds)
        source = pipeline.source
        if len(rest.begun) and pipeline.length:  # Their later pieces must come from the same draw.
            shortest = int(sequences_of(source).lengths(rest.begun[:, 0]).min())
            source = with_split_length(source, min(shortest - 1, pipeline.length))
        earlier = self.pipeline.rest and self.pipeline.rest.key
        key = digest(earlier, self.description, self.lanes, cursor.window, gone, cursor.begun)
        return replace(pipeline, source=source, rest=replace(rest, key=key))

    @property
    def description(self) -> dict[str, Any]:
        return self._described.description

    def _epoch(self, number: int) -> Epoch:
        if number not in self._epochs:
            self._epochs = {n: epoch for n, epoch in self._epochs.items() if abs(n - number) == 1}
            epoch = self.pipeline.epoch(number)
            self._epochs[number] = with_counter(epoch, self.pipeline, self.world_size)
        return self._epochs[number]

    def stretches(self, cursor: Cursor) -> Iterator[Stretch]:
        return deal.stretches(self._epoch(cursor.epoch), cursor, self._dealing)

    def steps(self, origin: Cursor) -> int:
        return self.steps_of(origin, self._epoch(origin.epoch).units)

    def _cursor_before(self, origin: Cursor, step: int) -> Cursor:
        origin = origin.under(self._dealing, self.world_size)
        return deal.seek(self._epoch(origin.epoch), origin, self._dealing, step * self.world_size)

    def tasks(self, cursor: Cursor) -> Generator[Task, None, None]:
        tasks = super().tasks(cursor)
        return tasks if self._open_scans is None else self._with_filler_rows(tasks)

    def _with_filler_rows(self, tasks: Iterator[Task]) -> Generator[Task, None, None]:
        """Model each filler on this rank's last row, so that it opens no further scan."""
        for task in tasks:
            if not len(task.plan.rows):
                task.filler_row = self._last_row(task.epoch)
            yield task

    def _last_row(self, epoch: int) -> int:
        """Return the last row that this rank gets in an epoch."""
        batcher, last = self.pipeline.batcher, self._epoch(epoch).draws - 1
        if isinstance(batcher, WholeBlocks):
            return int(batcher.shares[self.rank][-1:].sum())
        # There are fillers only where each of the last batches is one row.
        position = max(0, last - (last - self.rank) % self.world_size)
        return int(self._epoch(epoch).real_rows_at(np.array([position]))[0])

    def results(self, runner: Runner, cursor: Cursor) -> Iterator[tuple[Task, Collated]]:
        if self._open_scans is None:
            return runner.run(self._tasks_across_epochs(cursor))
        assert isinstance(runner, BlockPrefetcher)
        return runner.run_with_blocks(self._tasks_across_epochs(cursor), self._open_scans)

    def _tasks_across_epochs(self, cursor: Cursor) -> Iterator[Task]:
        """Yield the tasks of every epoch from a cursor on, up to the first epoch that has none."""
        task: Task | None = None
        while True:
            before = task
            for task in self.tasks(cursor):
                if self.unwanted is None or task.last or not self.unwanted(task.epoch, task.step):
                    yield task
            if task is before:
                return
            cursor = Cursor(cursor.epoch + 1)

    def leftovers(self, cursor: Cursor) -> dict[object, LeftOut]:
        *_, last = self.stretches(cursor.under(self._dealing, self.world_size))
        return self.left_out(last)


def _is_cut(pipeline: Pipeline) -> bool:
    """Return whether the rows are slices or patches of scans that have to be decoded."""
    return pipeline.source.blocks.prefetched


def _whole_scans(pipeline: Pipeline) -> WholeBlocks | None:
    """Return the pipeline's batcher if it deals each scan to one rank, and else None."""
    batcher = pipeline.batcher
    return batcher if isinstance(batcher, WholeBlocks) else None


def _check_whole_scans(place: RankPlace, lanes: int | None) -> None:
    """Refuse accumulation, and a state from another number of ranks, if scans are dealt whole."""
    if place.accumulate > 1:
        raise PipelineError("whole_scans= is for evaluation, so leave out accumulate=.")
    if lanes not in (None, place.world_size):
        raise StateError(
            f"The state is from the middle of an epoch in which whole scans were dealt to "
            f"{count(lanes or 1, 'rank')}. Finish it on as many, or begin the epoch again."
        )


def _laned_order(pipeline: Pipeline) -> BlockShuffle | None:
    """Return the pipeline's order if it is a shuffle of blocks that can have lanes, and else None.

    Lanes need batches of one size, made of rows or of packs that keep to their blocks.
    """
    order = pipeline.ordering
    even = pipeline.batcher == Batcher() or isinstance(order, BlockRuns)
    return order if isinstance(order, BlockShuffle) and even else None


def _open_scans(pipeline: Pipeline) -> int:
    """Return how many scans one lane has open at a time."""
    if isinstance(order := pipeline.ordering, BlockShuffle):
        return order.open_blocks
    return OPEN_BLOCKS if pipeline.source.blocks.bounds is None else 1


def _keep_blocks_open(pipeline: Pipeline, rank_lanes: int) -> None:
    """Have the data keep as many blocks decoded as a rank that reads so many lanes comes back to."""
    blocks, bounds = pipeline.source.blocks, pipeline.source.blocks.bounds
    if (order := _laned_order(pipeline)) is not None:
        blocks.keep_open(rank_lanes * order.most_open)
    elif bounds is not None and blocks.packs_by_block:  # A window's rows come in any order.
        spanned = pipeline.batcher.window * len(bounds) // max(1, int(bounds[-1]))
        blocks.keep_open(min(_MOST_OPEN, 2 * (spanned + OPEN_BLOCKS)))
