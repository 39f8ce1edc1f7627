"""Worker threads. They are daemons, so that one which is stuck can't keep the program alive."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from packhorse.sources.visit import Trace
from packhorse.workers.job import Job, Pool, Ticket

_GRACE_SECONDS = 1.0


class _SharedWork:
    """Calls of one function, of which each thread that joins in takes the next."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self._function, self._left = function, deque(enumerate(items))
        self._results: list[Any] = [None] * len(items)
        self._errors: dict[int, BaseException] = {}
        self._busy, self._changed = 0, threading.Condition()

    def join_in(self) -> None:
        """Make calls until none is left, or one has failed."""
        with self._changed:
            self._busy += 1
        with contextlib.suppress(IndexError):
            while True:
                at, item = self._left.popleft()
                try:
                    self._results[at] = self._function(item)
                except BaseException as error:
                    self._errors[at] = error
                    self._left.clear()
        item = None  # It may be a view of the batch, whose memory is used again once it is free.
        with self._changed:
            self._busy -= 1
            self._changed.notify()

    def results(self) -> list[Any]:
        """Wait for the calls under way, and return all results, or raise the first item's error."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)
        if self._errors:
            raise self._errors[min(self._errors)]
        results, self._results = self._results, []
        return results


class ThreadPool(Pool):
    """A pool of threads, each of which takes the next item that is waiting."""

    name = "threads"

    def __init__(self, job: Job, size: int) -> None:
        super().__init__(job, size)
        self._waiting: queue.SimpleQueue[Ticket | _SharedWork | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._running: dict[Ticket, Trace] = {}
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, name=f"packhorse-{number}", daemon=True)
            for number in range(size)
        ]
        for thread in self._threads:
            thread.start()

    def _work(self) -> None:
        while (ticket := self._waiting.get()) is not None and not self._closed:
            if isinstance(ticket, _SharedWork):
                ticket.join_in()
                continue
            trace = self._running[ticket] = Trace(owns_generators=False, share=self._share)
            try:
                ticket.result = self.job(ticket.item, trace)
            except BaseException as error:
                ticket.error = error
            ticket.done = True
            del self._running[ticket], ticket
            self._finished.put(None)

    def _share(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Work through some items, and let the threads that have no ticket join in."""
        work = _SharedWork(function, items)
        for _ in range(min(self.size, len(items)) - 1):
            self._waiting.put(work)
        work.join_in()
        return work.results()

    def submit(self, item: Any) -> Ticket:
        ticket = Ticket(item)
        self._waiting.put(ticket)
        return ticket

    def collect(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._finished.get(timeout=seconds)
            while True:
                self._finished.get_nowait()

    def blocking_item(self, ticket: Ticket) -> tuple[Ticket, int] | None:
        trace = self._running.get(ticket)
        return ticket, -1 if trace is None else trace.mark[0]

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._waiting.put(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
