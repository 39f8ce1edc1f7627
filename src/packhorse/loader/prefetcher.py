"""Decoding blocks, such as scans, ahead of the batches that are cut from them.

Workers of their own decode each block once, and its batches share it. A block is let go of after its
last batch, which makes room for the next. Nothing is read ahead over the end of an epoch, so no scan
is held while the trainer does something else.
"""

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from packhorse.errors import DataError, WorkerError, is_rows_fault, warn
from packhorse.loader.batch_job import BatchJob
from packhorse.loader.stats import BACKGROUND, DECODING
from packhorse.loader.tasks import Task
from packhorse.messages import byte_size, described
from packhorse.plan.leases import BlockLease, BlockLeases
from packhorse.plan.order import Shuffle
from packhorse.sources.block_source import BlockError, BlockSource
from packhorse.sources.visit import Trace
from packhorse.util import machine
from packhorse.util.buffer_pool import BufferPool
from packhorse.workers.job import Job, Ticket
from packhorse.workers.runner import Runner, WorkerSettings
from packhorse.workers.serialization import SharedBlock
from packhorse.workers.tuner import PATIENCE_SECONDS

_MOST_THREADS = 8
_MOST_TASKS_AHEAD = 1 << 16
"""How many batches ahead a block's next use is looked for."""

_DecodeItem: TypeAlias = tuple[int, int, BufferPool]
"""A block, its epoch, and the buffers that the epoch's earlier blocks have left."""


@dataclass(frozen=True)
class _DecodeJob(Job):
    """The job that decodes one block. With a ``guard``, threads take turns in the user's code."""

    source: BlockSource
    seed: int
    guard: Any = None

    @property
    def user_code(self) -> bool:
        return self.source.info.user_code

    @property
    def has_few_items(self) -> bool:
        return True

    def comparable_part(self, result: Any) -> Any:
        return result[0]

    def __call__(self, item: _DecodeItem, trace: Trace) -> tuple[Any, dict[str, float], float]:
        block_trace, began = (
            Trace(trace.mark, trace.owns_generators, guard=self.guard),
            time.perf_counter(),
        )
        block, epoch, buffers = item
        with buffers.activate():
            opened = self.source.open(block, self.seed, epoch, block_trace)
        return opened, block_trace.times, time.perf_counter() - began - block_trace.queued

    def __reduce__(self) -> tuple[Any, ...]:
        return _DecodeJob, (self.source, self.seed)

    def describe_item(self, item: _DecodeItem, draw: int) -> str:
        return self.source.block_name(item[0])


class BlockPrefetcher(Runner):
    """The runner for slices and patches, which has a second runner to decode their scans.

    The settings are for those decoders, and for any code after the cut. By default it decodes on
    threads, where the user's code runs one call at a time. Its first calls are made inline. If they
    are slow, and a process repeats one with the same result, processes take over. Otherwise code
    that uses the global generators stays inline, as only the trainer's thread may use them.
    """

    def __init__(self, job: BatchJob, settings: WorkerSettings) -> None:
        opener, seed = job.pipeline.source.blocks.opener, job.pipeline.order.seed
        assert opener is not None
        self._user_settings, self.source = settings, opener
        self.pipeline, self.skip = job.pipeline, job.skip
        alone = settings.workers == 0
        super().__init__(
            job, settings if job.user_code or alone else WorkerSettings(prefetch=settings.prefetch)
        )
        user_code = opener.info.user_code
        automatic = (settings.workers, settings.executor) == ("auto", "auto")
        on_threads = automatic and not (user_code and settings.timeout)
        self._guarded = self._untried = on_threads and user_code
        self._probe = Runner(_DecodeJob(opener, seed), settings)
        """The runner that judges, from the first blocks, whether processes are to decode the rest."""
        if on_threads:
            threads = min(machine.cores(), _MOST_THREADS)
            settings = replace(settings, workers=threads, executor="threads")
        guard = threading.Lock() if self._guarded else None
        self.decoders = Runner(_DecodeJob(opener, seed, guard), settings)
        self.counts: Counter[str] = Counter()
        self.times: Counter[str] = Counter()

    def run_with_blocks(
        self, tasks: Iterator[Task], width: int
    ) -> Generator[tuple[Task, Any], None, None]:
        """Yield each task with its result, for tasks whose order has ``width`` blocks open."""
        with_blocks = _TasksWithBlocks(self, tasks, width)
        with contextlib.closing(self.run(with_blocks, with_blocks.ready)) as made:
            for task, collated in made:
                with_blocks.done(task)
                yield task, collated

    def start_decode(self, item: _DecodeItem) -> Ticket:
        """Have a block decoded. The first are decoded here, to see what the user's code needs."""
        self.counts["decodes"] += 1
        if not self._untried:
            return self.decoders.submit(item)
        ticket, cpu = Ticket(item, done=True), time.thread_time()
        try:
            ticket.result = self._probe.job(item, Trace())
        except Exception as error:
            ticket.error = error
            return ticket
        self._choose_decoders(ticket, time.thread_time() - cpu)
        return ticket

    def _choose_decoders(self, ticket: Ticket, busy: float) -> None:
        """Settle where blocks are decoded, unless the one that was just decoded here leaves it open.

        No thread is in the user's code until then, so a fork can't inherit a lock that one holds.
        """
        probe, (_, times, seconds) = self._probe, ticket.result
        # A first call may be slow only as it imports something, so the second must be slow too.
        if sum(times.values()) >= PATIENCE_SECONDS:
            with contextlib.suppress(TypeError):  # Its values can't be compared.
                probe.note_inline(ticket.item, ticket.result, seconds, busy, 0.0)
            if probe.on_trial:
                return
        workers, self._untried = min(probe.proven_workers, _MOST_THREADS), False
        probe.stop()
        if workers:
            self.decoders = Runner(probe.job, replace(probe.settings, workers=workers))
        elif self.source.drew:
            self.decoders.stay_inline("the code before the cut draws from a global generator")

    def finish_decode(self, ticket: Ticket) -> None:
        """Wait for a block. Code that fails on a worker but works here stays here."""
        decoders = self.decoders
        decoders.finish(ticket)
        failed = isinstance(ticket.error, Exception) and not isinstance(ticket.error, WorkerError)
        if self._guarded and ticket.pool is not None and failed:
            with contextlib.suppress(Exception):
                ticket.result, ticket.error = decoders.job(ticket.item, Trace()), None
                place = "on another thread" if ticket.pool.name == "threads" else "in a process"
                decoders.stay_inline(f"the code before the cut fails {place}")

    def stats_fields(self) -> dict[str, Any]:
        facts = super().stats_fields() if self.job.user_code else self.decoders.stats_fields()
        counts = self.counts
        if self._user_settings.workers == "auto" and not self.job.user_code and facts["workers"]:
            facts["reason"] = BACKGROUND
        return facts | {
            "replaced_workers": self.replaced + self.decoders.replaced,
            "decodes": counts["decodes"],
            "decodes_per_volume": counts["decodes"] / (counts["volumes"] or 1),
            "peak_bytes": counts["peak"],
            "stages": dict(self.times),
        }

    def stop(self) -> None:
        super().stop()
        self.decoders.stop()
        self._probe.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockPrefetcher, (self.job, self._user_settings)


@dataclass(slots=True)
class _Decode:
    """The state of a block whose decoding has begun: first its ``ticket``, and then the ``block``."""

    ticket: Ticket | None
    nbytes: int
    block: SharedBlock | None = None


class _TasksWithBlocks:
    """An iterator that gives each task its decoded blocks, and looks ahead to start on later ones."""

    def __init__(self, prefetcher: BlockPrefetcher, tasks: Iterator[Task], width: int) -> None:
        self._prefetcher, self._source = prefetcher, prefetcher.source
        self._tasks, self._width = tasks, width
        provenance, order = prefetcher.pipeline.source.provenance, prefetcher.pipeline.order
        self._numbers = provenance.numbers if provenance.numbering else None
        self._limit = (order.open_bytes if isinstance(order, Shuffle) else None) or 2**62
        self._ahead: deque[tuple[Task, dict[int, BlockLease]]] = deque()
        self._handed: deque[dict[int, BlockLease]] = deque()
        self._waiting: deque[BlockLease] = deque()
        self._holds, self._seen = BlockLeases(width), set[int]()
        self._ended, self._epoch = True, 0
        self._live = self._bytes = 0
        self._buffers = BufferPool()
        self._excess = 1.0
        """How much larger than planned a block has turned out."""

    def _plan_next(self) -> bool:
        """Take one more task of this epoch and note its blocks. Return whether there was one."""
        if self._ended or len(self._ahead) >= _MOST_TASKS_AHEAD:
            return False
        task = next(self._tasks, None)
        if task is None:
            self._ended = True
            return False
        rows = task.plan.rows if len(task.plan.rows) else np.array([task.filler_row])
        rows = rows if self._numbers is None else self._numbers(rows)
        holds = self._holds.take(self._source.blocks_of(rows).tolist(), self._waiting)
        self._ahead.append((task, holds))
        self._ended, self._epoch = task.last, task.epoch
        return True

    def _start(self) -> None:
        """Begin to decode the block that is needed soonest."""
        hold, counts = self._waiting.popleft(), self._prefetcher.counts
        counts["volumes"] += hold.block not in self._seen
        self._seen.add(hold.block)
        ticket = self._prefetcher.start_decode((hold.block, self._epoch, self._buffers))
        hold.state = _Decode(ticket, self._expected_bytes(hold))
        self._live, self._bytes = self._live + 1, self._bytes + hold.state.nbytes

    def _expected_bytes(self, hold: BlockLease) -> int:
        return int(self._source.weights[hold.block] * self._excess)

    def _read_ahead(self) -> None:
        """Begin to decode later blocks, as far as the workers and ``open_bytes`` allow."""
        while (
            workers := self._prefetcher.decoders.size
        ) and self._live < self._width + workers + 1:
            while not self._waiting:
                if not self._plan_next():
                    return
            if self._bytes + self._expected_bytes(self._waiting[0]) > self._limit:
                return
            self._start()

    def ready(self) -> bool:
        """Return whether the next task can be had without waiting for a block.

        An error is not ready, since the batches before it come first.
        """
        if not self._ahead and not self._plan_next():
            return False
        for hold in self._ahead[0][1].values():
            if (state := hold.state) is None:
                return False
            if (ticket := state.ticket) is not None:
                self._prefetcher.decoders.poll()
                if not ticket.done or ticket.error is not None:
                    return False
        return True

    def __iter__(self) -> Iterator[Task]:
        return self

    def __next__(self) -> Task:
        if not self._ahead:
            if self._ended:
                self._holds, self._seen, self._ended = BlockLeases(self._width), set(), False
                self._source.recent.clear()
                self._prefetcher.decoders.begin_loop()
            if not self._plan_next():
                raise StopIteration
        task, holds = self._ahead[0]
        blocks = task.blocks = {}
        for block, hold in holds.items():
            if hold.state is None or hold.state.ticket:
                self._await_block(task, holds, hold)
            blocks[block] = hold.state.block
        self._ahead.popleft()
        self._handed.append(holds)
        return task

    def _await_block(self, task: Task, holds: dict[int, BlockLease], hold: BlockLease) -> None:
        """Wait until a hold's block is decoded, and put it, or its error, in the hold's state."""
        while any(each.state is None for each in holds.values()):
            self._start()
        self._read_ahead()
        prefetcher, state = self._prefetcher, hold.state
        ticket, state.ticket = state.ticket, None
        prefetcher.finish_decode(ticket)
        if (error := ticket.error) is not None:
            if not prefetcher.skip or not is_rows_fault(error):
                error.add_note(f"While making step {task.step:,} of epoch {task.epoch:,}.")
                raise error
            cause = str(error)
            if not isinstance(error, DataError):
                cause = f"{self._source.block_name(hold.block)}: {described(error)}"
            state.block = SharedBlock(BlockError(cause))
            return
        (opened, times, seconds), ticket.result = ticket.result, None
        prefetcher.times.update(times | {DECODING: max(0.0, seconds - sum(times.values()))})
        self._bytes, state.nbytes = self._bytes + opened.nbytes - state.nbytes, opened.nbytes
        self._excess = max(self._excess, opened.nbytes / self._source.weights[hold.block])
        if prefetcher.counts["peak"] <= self._limit < self._bytes:
            warn(
                f"The open scans take {byte_size(self._bytes)}, which is more than open_bytes: one "
                "batch needs many, or your code makes them larger. Lower open_blocks=."
            )
        prefetcher.counts["peak"] = max(prefetcher.counts["peak"], self._bytes)
        state.block = SharedBlock(opened)

    def done(self, task: Task) -> None:
        """Let go of the blocks that only the oldest task needed, now that it has been made."""
        task.blocks, freed = None, False
        for hold in self._handed.popleft().values():
            while hold.uses == 1 and not hold.closed and self._plan_next():
                pass
            hold.uses -= 1
            if not hold.uses:
                self._live, self._bytes = self._live - 1, self._bytes - hold.state.nbytes
                hold.closed, hold.state, freed = True, None, True
        if task.last:
            self._buffers = BufferPool()
        if freed:
            self._read_ahead()
