"""The Runner: a job's results in order, from whichever executor is asked for or is seen to win.

The inline executor is the reference. Before ``auto`` moves the user's code to processes, one of
them makes a batch that was also made inline, and the two must be equal. That catches code which
depends on something that only the trainer's process has, such as a module's changed setting.
"""

import copy
import os
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal, TypeAlias

from packhorse import checks, machine
from packhorse.collate.batch import size_of
from packhorse.columns import Trace
from packhorse.compare import frozen
from packhorse.errors import PipelineError, WorkerError, warn
from packhorse.messages import show
from packhorse.run.workers.job import Job, Pool, Ticket, Unavailable
from packhorse.run.workers.threads import Threads
from packhorse.run.workers.tuner import LIGHT_SECONDS, Tuner

Workers: TypeAlias = int | Literal["auto"]
Executor: TypeAlias = Literal["auto", "threads", "processes"]

PREFETCH_BYTES = 256 << 20
_UNWATCHED = 7
_END = object()


@dataclass(frozen=True)
class Settings:
    """How results are to be made. ``depth`` is the most that may be under way for each worker."""

    workers: Workers = "auto"
    executor: Executor = "auto"
    prefetch: int = PREFETCH_BYTES
    timeout: float | None = None
    depth: int = 4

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
    """Its workers last from one run to the next, until ``stop`` or garbage collection."""

    def __init__(self, job: Job, settings: Settings) -> None:
        self.job = job
        self.executor, self.workers, self.replaced = "inline", 0, 0
        """What made the latest result, and how many workers have been replaced."""
        self.settings = settings
        self._pool: Pool | None = None
        self._closer: weakref.finalize[[], Runner] | None = None
        self._trial: tuple[Ticket, Any] | None = None
        self._tuner = Tuner()
        self._barred = "workers=0" if settings.workers == 0 else ""
        self._size = 0
        self._eager = (settings.workers, settings.executor, settings.timeout) != (
            "auto",
            "auto",
            None,
        )

    @property
    def reason(self) -> str:
        """Why it runs where it does."""
        if self.executor == "inline":
            return self._barred or ("workers are starting" if self._trial else self._tuner.reason)
        return "as asked" if self._eager else "loading took a noticeable share of the time"

    def run(self, items: Iterator[Any]) -> Generator[tuple[Any, Any], None, None]:
        """Each item with its result. An item's error is raised at its turn. One run at a time.

        If ``items`` has a method ``ready``, none is taken ahead of its turn unless that says so.
        """
        rest: list[Any] = []  # What workers were given before it turned out that they can't run.
        while True:
            self._start_as_asked()
            if self._pool is None or self._trial is not None:
                more = yield from self._run_inline(chain(rest, items) if rest else items)
            else:
                more = yield from self._run_pool(self._pool, rest, items)
            if not more:
                return

    def _start_as_asked(self) -> None:
        if self._eager and self._pool is None and not self._barred:
            self._start(self.size)

    @property
    def size(self) -> int:
        """How many workers were asked for, or have started; 0 if it must stay inline."""
        if self._barred or self._pool is not None:
            return 0 if self._pool is None else self._pool.size
        return self._cores if self.settings.workers == "auto" else int(self.settings.workers)

    @cached_property
    def _cores(self) -> int:
        """Asked once: it reads several files, and after each it waits for any thread that is busy."""
        return machine.cores()

    def submit(self, item: Any) -> Ticket:
        """Begin one item outside of a run. Without workers it waits for ``finish``."""
        self._start_as_asked()
        self.poll()
        ticket = Ticket(item) if self._pool is None else self._pool.submit(item)
        ticket.pool = self._pool
        return ticket

    def poll(self) -> None:
        """Take in what has been finished."""
        try:
            if self._pool is not None:
                self._pool.collect(0)
        except Unavailable as error:
            self._give_up(error)

    def finish(self, ticket: Ticket) -> None:
        """Wait for the result or the error of what was submitted."""
        if (pool := self._pool) is not None and ticket.pool is pool:
            try:
                self._wait(pool, ticket)
                self._note(pool)
            except Unavailable as error:
                self._give_up(error)
        if not ticket.done:
            ticket.done, ticket.pool = True, None
            try:
                ticket.result = self.job(ticket.item, Trace())
            except Exception as error:
                ticket.error = error

    def _note(self, pool: Pool) -> None:
        self.executor, self.workers = pool.name, pool.size
        self.replaced, pool.replaced = self.replaced + pool.replaced, 0

    def facts(self) -> dict[str, Any]:
        """Its part of ``Stats``."""
        return {
            "executor": self.executor,
            "workers": self.workers,
            "reason": self.reason,
            "replaced_workers": self.replaced,
        }

    def _run_inline(self, items: Iterator[Any]) -> Generator[Any, None, bool]:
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
            if self._trial is not None:
                self._judge_trial()
            elif not self._barred and self._tuner.due(cost, time.thread_time() - cpu, step):
                self._consider(item, result)
            ended = clock()
            yield item, result
            del result
            if self._pool is None:
                # Watching has a cost of its own, which light work would feel.
                unwatched = _UNWATCHED if cost < LIGHT_SECONDS / 2 else 0
            elif self._trial is None:
                return True
        return False

    def _consider(self, item: Any, result: Any) -> None:
        self._size = size_of(self.job.essence(result))
        if workers := self._tuner.choose(self._size, self._cores):
            self._start(workers)
            if self._pool is not None and self.job.user_code:
                self._trial = self._pool.submit(copy.copy(item)), frozen(self.job.essence(result))

    def _judge_trial(self) -> None:
        assert self._pool is not None
        assert self._trial is not None
        ticket, expected = self._trial
        try:
            self._pool.collect(0)
        except Unavailable as error:
            return self._give_up(error)
        if not ticket.done:
            return None
        self._trial = None
        if ticket.error is not None:
            return self.bar(f"it fails in a process ({show(ticket.error)})")
        try:
            same = bool(frozen(self.job.essence(ticket.result)) == expected)
        except (TypeError, ValueError, RuntimeError):
            same = False
        if not same:
            self.bar("a process makes other batches, so the code has a state of its own")
        return None

    def _start(self, workers: int) -> None:
        executor = self.settings.executor
        try:
            if executor == "threads" or (executor == "auto" and not self.job.user_code):
                pool: Pool = Threads(self.job, workers)
            else:
                from packhorse.run.workers.processes import Processes

                pool = Processes(self.job, workers, within_memory=self.settings.workers == "auto")
        except Unavailable as error:
            self._give_up(error)
        else:
            self._pool, self._closer = pool, weakref.finalize(self, pool.close)

    def _give_up(self, error: Unavailable) -> None:
        """Stay inline, unless processes were asked for by name."""
        if self.settings.executor == "processes":
            self.stop()
            raise WorkerError(
                f"The pipeline needs workers, but {error}. Open files and locks inside the function "
                f"that uses them, or {self.job.remedy}."
            ) from error.__cause__
        self.bar(str(error))
        if self._eager:
            warn(f"The pipeline runs in this process, with no workers and no timeout: {error}.")

    def bar(self, reason: str) -> None:
        """Stay inline from now on."""
        self.stop()
        self._barred, self.executor, self.workers = reason, "inline", 0

    def _run_pool(
        self, pool: Pool, rest: list[Any], items: Iterator[Any]
    ) -> Generator[Any, None, bool]:
        tickets: deque[Ticket] = deque()
        clock, leaving, ended = time.perf_counter, False, time.perf_counter()

        ready = getattr(items, "ready", None)

        def top_up(needed: bool = False) -> None:
            room = self.settings.prefetch // self._size if self._size else pool.size
            while len(tickets) < max(1, min(room, self.settings.depth * pool.size)) and not leaving:
                if ready is not None and (tickets or not needed) and not ready():
                    return
                if (item := next(items, _END)) is _END:
                    return
                tickets.append(pool.submit(item))

        top_up(needed=True)
        while tickets:
            began = clock()
            try:
                self._wait(pool, tickets[0])
            except Unavailable as error:
                rest.extend(ticket.item for ticket in tickets)
                self._give_up(error)
                return True
            ticket = tickets.popleft()
            if ticket.error is not None:
                raise ticket.error
            # The estimate follows a larger result at once, and a smaller one slowly.
            self._size = max(size_of(self.job.essence(ticket.result)), self._size * 15 // 16, 1)
            self._note(pool)
            leaving |= not self._eager and self._tuner.lost(
                clock() - began, began - ended, pool.size
            )
            top_up()
            ended = clock()
            yield ticket.item, ticket.result
            del ticket
            if ready is not None:
                top_up(needed=True)
        if leaving:
            self.bar(f"{pool.name} were tried, and were slower")
        return leaving

    def _wait(self, pool: Pool, ticket: Ticket) -> None:
        timeout, since = self.settings.timeout, time.monotonic()
        if pool.owner != os.getpid():
            raise WorkerError(
                "This process was forked from the one that started the loader's workers, and can't "
                "reach them. Make the loader after the fork."
            )
        pool.collect(0)
        while not ticket.done:
            pool.collect(0.1)
            if timeout is None or ticket.done:
                continue
            if (busy := pool.at_work(ticket)) is None:
                since = time.monotonic()
            elif time.monotonic() - since > timeout:
                where = self.job.where(busy[0].item, busy[1])
                raise WorkerError(
                    f"{where}: no result after {timeout:g} s. Mend or leave out what is stuck, or "
                    "raise timeout=."
                )

    def replace_job(self, job: Job) -> None:
        """Run another job from now on, in the same processes."""
        self.job = job
        if self._pool is not None:
            try:
                self._pool.replace_job(job)
            except Unavailable as error:
                self._give_up(error)

    def refresh(self) -> bool:
        """Send the workers the job again if the user has changed it, and say whether that was so."""
        stale = self._pool is not None and self.job.user_code and self._pool.is_stale()
        if stale:
            self.replace_job(self.job)
        return stale

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.job, self.settings)

    def stop(self) -> None:
        """End the workers. They start again if they are needed."""
        closer, self._closer, self._pool, self._trial = self._closer, None, None, None
        if closer is not None:
            closer()
            self._tuner = Tuner()
