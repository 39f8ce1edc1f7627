"""Worker threads. They are daemons, so that one which is stuck can't keep the program alive."""

import contextlib
import queue
import threading
import time
from typing import Any

from packhorse.sources.visit import Trace
from packhorse.workers.job import Job, Pool, Ticket

_GRACE_SECONDS = 1.0


class ThreadPool(Pool):
    """A pool of threads, each of which takes the next item that is waiting."""

    name = "threads"

    def __init__(self, job: Job, size: int) -> None:
        super().__init__(job, size)
        self._waiting: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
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
            trace = self._running[ticket] = Trace(owns_generators=False)
            try:
                ticket.result = self.job(ticket.item, trace)
            except BaseException as error:
                ticket.error = error
            ticket.done = True
            del self._running[ticket], ticket
            self._finished.put(None)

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
