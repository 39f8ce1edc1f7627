"""The Runner, which gives a job's results in order, from the executor that is asked for or wins.

The inline executor is the reference. Worker processes have a copy of the user's program, so they get
a new one for each loop, and again if it is seen to change. Before ``auto`` moves the user's code to
processes, one of them makes a batch that was also made inline, and the two must be equal.
"""

import copy
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal, TypeAlias

from packhorse.errors import PipelineError, WorkerError, warn
from packhorse.messages import show
from packhorse.sources.visit import Trace
from packhorse.util import checks, machine
from packhorse.util.arrays import size_of
from packhorse.util.compare import frozen, same
from packhorse.workers.job import OWN_STATE, Job, Pool, Ticket, WorkersUnavailable
from packhorse.workers.threads import ThreadPool
from packhorse.workers.tuner import LIGHT_SECONDS, PATIENCE_SECONDS, Tuner

Workers: TypeAlias = int | Literal["auto"]
Executor: TypeAlias = Literal["auto", "threads", "processes"]

PREFETCH_BYTES = 256 << 20
_UNWATCHED = 7
_START_SECONDS = 0.5
_MOST_RESTARTS = 3
"""How often in a row workers may be out of date before they have been of any use."""
_END = object()


@dataclass(frozen=True)
class WorkerSettings:
    """The settings that say where results are made, and how far ahead.

    ``depth`` is the most items that may be under way for each worker. With ``spawn``, processes are
    new interpreters and not forks. ``persistent`` ones outlast a loop. Without ``follow``, items
    can't be made again, and the caller has to call ``find_change``.
    """

    workers: Workers = "auto"
    executor: Executor = "auto"
    prefetch: int = PREFETCH_BYTES
    timeout: float | None = None
    depth: int = 4
    spawn: bool = False
    persistent: bool = False
    follow: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.workers, str) and self.workers == "auto"):
            checks.whole('workers, if not "auto",', self.workers, least=0, most=1024)
        checks.one_of("executor", self.executor, ("auto", "threads", "processes"))
        checks.whole("prefetch", self.prefetch, least=0)
        if self.timeout is not None:
            if not isinstance(self.timeout, int | float) or not self.timeout > 0:
                raise PipelineError(f"timeout must be some seconds, found {show(self.timeout)}.")
            if self.workers == 0:
                raise PipelineError(
                    "timeout= needs a worker to wait for, as this process can't leave code that is "
                    "stuck. Pass workers=1."
                )


class Runner:
    """The driver of one job, which runs it inline or on a pool of workers.

    Its workers last from one run to the next, until ``stop`` or garbage collection.
    """

    def __init__(self, job: Job, settings: WorkerSettings) -> None:
        self.job = job
        self.executor, self.workers, self.replaced = "inline", 0, 0
        """What made the latest result, and how many workers have been replaced."""
        self.settings = settings
        self._pool: Pool | None = None
        self._closer: weakref.finalize[[], Runner] | None = None
        self._trial: tuple[Ticket, Any] | None = None
        self._tuner = Tuner()
        self._inline_reason = "workers=0" if settings.workers == 0 else ""
        self._result_bytes = self._generation = self._restarts = 0
        self._loop_results = self._generation_results = 0
        """How many results this loop has had, and how many the workers' copy has given."""
        self._renewal_due = self._proven = False
        choices = settings.workers, settings.executor, settings.timeout
        self._explicit = choices != ("auto", "auto", None)
        """Whether the settings call for workers, so that they start at once and are not judged."""

    @property
    def reason(self) -> str:
        """The reason for the present executor, as ``Stats`` reports it."""
        if self.executor == "inline":
            return self._inline_reason or (
                "workers are starting" if self._trial else self._tuner.reason
            )
        return "as asked" if self._explicit else "loading took a noticeable share of the time"

    def run(
        self, items: Iterator[Any], ready: Callable[[], bool] | None = None
    ) -> Generator[tuple[Any, Any], None, None]:
        """Yield each item with its result, and raise an item's error at its turn.

        Only one run may be under way at a time.

        With ``ready``, an item is taken ahead of its turn only while that returns True.
        """
        waiting: deque[Any] = deque()  # Items that have been taken, and that no worker has.
        while True:
            self._start_if_explicit()
            if self._pool is None or self._trial is not None:
                rest = (waiting.popleft() for _ in range(len(waiting)))
                more = yield from self._run_inline(chain(rest, items) if waiting else items)
            else:
                more = yield from self._run_pool(self._pool, waiting, items, ready)
            if not more:
                return

    def _start_if_explicit(self) -> None:
        if self._explicit and self._pool is None and not self._inline_reason:
            self._start(self.size)

    @property
    def size(self) -> int:
        """The number of workers that were asked for or have started, or 0 if it must stay inline."""
        if self._inline_reason or self._pool is not None:
            return 0 if self._pool is None else self._pool.size
        return self._cores if self.settings.workers == "auto" else int(self.settings.workers)

    @cached_property
    def _cores(self) -> int:
        """The cores that this rank may use.

        They are counted once, as that reads several files, and after each waits for any busy thread.
        """
        return machine.cores()

    def submit(self, item: Any) -> Ticket:
        """Begin one item outside of a run. Without workers it waits for ``finish``."""
        self._start_if_explicit()
        self.poll()
        try:
            if (pool := self._pool) is not None:
                self._renew(pool)
                ticket = pool.submit(item)
                ticket.pool, ticket.generation = pool, self._generation
                return ticket
        except WorkersUnavailable as error:
            self._give_up(error)
        return Ticket(item)

    def poll(self) -> None:
        """Take in what has been finished."""
        try:
            if self._pool is not None:
                self._pool.collect(0)
        except WorkersUnavailable as error:
            self._give_up(error)

    def finish(self, ticket: Ticket) -> None:
        """Wait for the result or the error of what was submitted."""
        if (pool := self._pool) is not None and ticket.pool is pool:
            try:
                self._renew_if_changed(pool)
                if ticket.generation == self._generation:
                    self._wait(pool, ticket)
                    self._count_result(pool)
                else:
                    ticket.done, ticket.error = False, None
            except WorkersUnavailable as error:
                self._give_up(error)
        if not ticket.done:
            ticket.done, ticket.pool = True, None
            try:
                ticket.result = self.job(ticket.item, Trace())
            except Exception as error:
                ticket.error = error

    def _count_result(self, pool: Pool) -> None:
        self.executor, self.workers = pool.name, pool.size
        self._loop_results += 1
        self._generation_results += 1
        self.replaced, pool.replaced = self.replaced + pool.replaced, 0

    def stats_fields(self) -> dict[str, Any]:
        """Return the fields of ``Stats`` that describe the executor."""
        return {
            "executor": self.executor,
            "workers": self.workers,
            "reason": self.reason,
            "replaced_workers": self.replaced,
        }

    def _run_inline(self, items: Iterator[Any]) -> Generator[Any, None, bool]:
        """Yield results made in this thread, and return True if a pool is to make the rest."""
        job, clock = self.job, time.perf_counter
        ended, trace, unwatched = clock(), Trace(), 0
        self.executor, self.workers = "inline", 0
        for item in items:
            if unwatched:
                result, unwatched = job(item, trace), unwatched - 1
                ended = ended if unwatched else clock()
                yield item, result
                continue
            cpu, began = time.thread_time(), clock()
            result, step = job(item, trace), began - ended
            cost = clock() - began
            self.note_inline(item, result, cost, time.thread_time() - cpu, step)
            ended = clock()
            yield item, result
            del result
            if self._pool is None:
                # Watching has a cost of its own, which light work would feel.
                unwatched = _UNWATCHED if cost < LIGHT_SECONDS / 2 else 0
            elif self._trial is None:
                return True
        return False

    def note_inline(self, item: Any, result: Any, cost: float, busy: float, step: float) -> None:
        """Take note of a result that was made inline, and start or judge workers if it is time to.

        It took ``cost`` seconds, ``busy`` of them on a core, and came ``step`` after the last.
        """
        slow = self.job.has_few_items and cost >= PATIENCE_SECONDS
        due = not self._inline_reason and self._tuner.due(cost, busy, step, slow)
        self._loop_results += 1
        # Processes start anew for each loop, so loops of one batch are better off without.
        if self._loop_results > 1 or not self.job.user_code or slow:
            if self._trial is not None:
                # The worker began when this item did, and may make it twice to look for a state.
                self._judge_trial(2 * cost + _START_SECONDS if slow else 0)
            elif due:
                self._consider_workers(item, result)

    @property
    def on_trial(self) -> bool:
        """Whether a worker is repeating an inline result, and has not yet been judged."""
        return self._trial is not None

    @property
    def proven_workers(self) -> int:
        """The number of workers, once one has repeated an inline result, and else 0."""
        return self._pool.size if self._pool is not None and self._proven else 0

    def _consider_workers(self, item: Any, result: Any) -> None:
        """Start workers if the tuner wants any, and have them repeat an item of the user's code."""
        self._result_bytes = size_of(self.job.comparable_part(result))
        copied = 0 if self.job.suits_threads else self._result_bytes
        if workers := self._tuner.choose(copied, self._cores):
            self._start(workers)
            if self._pool is not None and self.job.user_code:
                try:
                    ticket = self._pool.submit(copy.copy(item))
                except WorkersUnavailable as error:
                    return self._give_up(error)
                self._trial = ticket, frozen(self.job.comparable_part(result))
        return None

    def _judge_trial(self, patience: float) -> None:
        """Stay inline if the workers' repeat of an item differs from the inline result.

        The repeat is awaited for ``patience`` seconds. If it takes longer, it is judged another time.
        """
        assert self._pool is not None
        assert self._trial is not None
        ticket, expected = self._trial
        try:
            deadline = time.monotonic() + patience
            self._pool.recover()
            self._pool.collect(0)
            while not ticket.done and time.monotonic() < deadline:
                self._pool.collect(0.1)
        except WorkersUnavailable as error:
            return self._give_up(error)
        if not ticket.done:
            return None
        self._trial = None
        if ticket.error is not None:
            return self.stay_inline(f"it fails in a process ({show(ticket.error)})")
        if not same(frozen(self.job.comparable_part(ticket.result)), expected):
            return self.stay_inline(OWN_STATE)
        self._renewal_due = self._proven = True  # The loop has gone on since that worker began.
        return None

    def _start(self, workers: int) -> None:
        settings, executor = self.settings, self.settings.executor
        if executor == "threads" or (executor == "auto" and not self.job.user_code):
            pool: Pool = ThreadPool(self.job, workers)
        else:
            from packhorse.workers.processes import ProcessPool

            pool = ProcessPool(
                self.job,
                workers,
                within_memory=settings.workers == "auto",
                spawn=settings.spawn,
                persistent=settings.persistent,
            )
        self._pool, self._closer = pool, weakref.finalize(self, pool.close)

    def _give_up(self, error: WorkersUnavailable) -> None:
        """Stay inline, unless processes were asked for by name."""
        if self.settings.executor == "processes":
            self.stop()
            raise WorkerError(
                f"Worker processes were asked for, but {error}. Mend that, or {self.job.remedy}."
            ) from error.__cause__
        self.stay_inline(str(error))
        if self._explicit:
            warn(f"The pipeline runs in this process, with no workers and no timeout: {error}.")

    def stay_inline(self, reason: str) -> None:
        """End the workers and make all later results in this process, for the given reason."""
        self.stop()
        self._inline_reason, self.executor, self.workers = reason, "inline", 0

    def _run_pool(
        self,
        pool: Pool,
        waiting: deque[Any],
        items: Iterator[Any],
        ready: Callable[[], bool] | None,
    ) -> Generator[Any, None, bool]:
        """Yield results made by a pool, and return True if the rest are to be made another way."""
        tickets: deque[Ticket] = deque()
        job, clock, leaving, ended = self.job, time.perf_counter, False, time.perf_counter()
        follows, paused = job.user_code and self.settings.follow, False

        def top_up(needed: bool = False) -> None:
            """Submit items until as many are under way as the settings allow."""
            nonlocal paused
            room = self.settings.prefetch // self._result_bytes if self._result_bytes else pool.size
            while len(tickets) < max(1, min(room, self.settings.depth * pool.size)) and not paused:
                if not waiting:
                    if leaving or (ready is not None and (tickets or not needed) and not ready()):
                        return
                    if (item := next(items, _END)) is _END:
                        return
                    waiting.append(item)
                tickets.append(pool.submit(waiting[0]))
                # The user may change the program between epochs, so nothing is made beyond one.
                paused = job.ends_epoch(waiting.popleft()) and job.user_code

        def take_back() -> None:
            """Put the items that are under way back in line, as their tickets are void."""
            nonlocal paused
            waiting.extendleft(ticket.item for ticket in reversed(tickets))
            tickets.clear()
            paused = False

        try:
            while True:
                began = clock()
                if self._pool is not pool:
                    take_back()
                    return True
                if self._renew(pool):
                    take_back()
                top_up(needed=True)
                if not tickets:
                    break
                if follows and self._renew_if_changed(pool):
                    take_back()
                    top_up(needed=True)
                self._wait(pool, tickets[0])
                self._check_first_failure(pool, tickets[0])
                ticket = tickets.popleft()
                if ticket.error is not None:
                    raise ticket.error
                # The estimate follows a larger result at once, and a smaller one slowly.
                self._result_bytes = max(
                    size_of(job.comparable_part(ticket.result)), self._result_bytes * 15 // 16, 1
                )
                self._count_result(pool)
                if not self._explicit:
                    leaving |= self._tuner.lost(clock() - began, began - ended, pool.size)
                try:
                    top_up()
                except WorkersUnavailable:
                    tickets.appendleft(ticket)
                    raise
                if follows and not tickets and (paused or ready is None):
                    pool.find_change(thorough=True)
                if paused and not tickets:
                    paused, self._renewal_due = False, True
                    pool.pause()
                ended = clock()
                yield ticket.item, ticket.result
                del ticket
        except GeneratorExit:  # At the interpreter's exit, the name below may be gone.
            raise
        except WorkersUnavailable as error:
            take_back()
            self._give_up(error)
            return True
        if leaving:
            self.stay_inline(f"{pool.name} were tried, and were slower")
        return leaving

    def _renew(self, pool: Pool) -> bool:
        """Give the workers a new copy of the user's program, if one is due. It voids their tickets."""
        if pool.owner != os.getpid():
            raise WorkerError(
                "This process was forked in the middle of a loop, and can't reach its workers. Begin "
                "a new loop after the fork."
            )
        due, self._renewal_due = self._renewal_due, False
        if not due or not pool.renew():
            return False
        self._generation, self._generation_results = self._generation + 1, 0
        return True

    def _renew_if_changed(self, pool: Pool) -> bool:
        """Renew the workers if the user's program is seen to have changed."""
        if (name := pool.find_change(thorough=False)) is None:
            return False
        self._restarts = self._restarts + 1 if self._generation_results <= 2 * pool.size else 1
        if self._restarts > _MOST_RESTARTS and self.settings.executor != "processes":
            raise WorkersUnavailable(f"{name} keeps changing during the loop")
        self.job.forget_generators()
        self._renewal_due = True
        return self._renew(pool)

    def _check_first_failure(self, pool: Pool, ticket: Ticket) -> None:
        """Find out whether the processes are the cause, if their first result is a failure."""
        if self._proven or pool.name != "processes" or self.settings.executor == "processes":
            return
        self._proven, job = True, self.job
        if isinstance(ticket.error, WorkerError):
            return
        if ticket.error is not None or job.has_skipped_rows(ticket.result):
            try:
                fine = not job.has_skipped_rows(job(ticket.item, Trace()))
            except Exception:
                return
            if fine:
                raise WorkersUnavailable(
                    f"it fails in a process ({show(ticket.error or 'in some rows')})"
                )

    def find_change(self, *, thorough: bool) -> str | None:
        """Name what has changed in the user's program since the workers got their copy of it."""
        if self._pool is None or self._trial is not None or self._renewal_due:
            return None
        return self._pool.find_change(thorough=thorough)

    def _wait(self, pool: Pool, ticket: Ticket) -> None:
        """Wait for a ticket, replacing stuck workers meanwhile, and raise at the timeout."""
        timeout = self.settings.timeout
        began = since = time.monotonic()
        pool.collect(0)
        while not ticket.done:
            pool.collect(0.1)
            if ticket.done:
                break
            if time.monotonic() - began > 0.1:
                pool.recover()
            if timeout is None:
                continue
            if (busy := pool.blocking_item(ticket)) is None:
                since = time.monotonic()
            elif time.monotonic() - since > timeout:
                where = self.job.describe_item(busy[0].item, busy[1])
                raise WorkerError(
                    f"{where}: no result after {timeout:g} s. Mend or leave out what is stuck, or "
                    "raise timeout=."
                )

    def begin_loop(self) -> None:
        """Have all results from now on come from the user's program as it is now."""
        pool = self._pool
        unused = pool is not None and self._trial is None and self._loop_results < 2
        moved_by_auto = not self._explicit and self.job.user_code
        if pool is not None and (pool.owner != os.getpid() or (unused and moved_by_auto)):
            self.stop()
        self._renewal_due, self._loop_results = True, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.job, self.settings)

    def stop(self) -> None:
        """End the workers. They start again if they are needed."""
        closer, self._closer, self._pool, self._trial = self._closer, None, None, None
        if closer is not None:
            closer()
            self._tuner = Tuner()
