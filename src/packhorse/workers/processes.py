"""A pool of worker processes, in which one that dies is replaced and its items are made again."""

import contextlib
import os
import queue
import shutil
import signal
import tempfile
import threading
from collections import deque
from typing import Any

from packhorse.errors import WorkerError
from packhorse.messages import described, show
from packhorse.util.machine import spare_memory
from packhorse.workers import shared_memory
from packhorse.workers.channel import Message, MessageKind
from packhorse.workers.job import Job, Pool, Ticket, WorkersUnavailable
from packhorse.workers.launch import Fork, Process, Spawn
from packhorse.workers.serialization import SharedPickle, serialize
from packhorse.workers.snapshot import Snapshot

MOST_DEATHS = 3
_ITEM_BYTES = 500
"""About what a worker comes to copy for each item of a long list, as it touches their counts."""

_Events = queue.SimpleQueue[tuple["_WorkerHandle", Message | None]]


class _WorkerHandle:
    """The trainer's end of one worker. Two threads move its bytes, so the trainer never blocks."""

    def __init__(self, number: int, process: Process, events: _Events) -> None:
        self.number, self.process = number, process
        self.tickets: deque[Ticket] = deque()
        self.starting = self.deadlocked = False
        self.outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._channel = process.channel
        self._threads = [
            threading.Thread(target=self._send, name="packhorse-send", daemon=True),
            threading.Thread(
                target=self._receive, args=(events,), name="packhorse-receive", daemon=True
            ),
        ]
        for thread in self._threads:
            thread.start()

    def _send(self) -> None:
        while (message := self.outbox.get()) is not None:
            with contextlib.suppress(OSError):  # The receiving thread reports its death.
                self._channel.send(message)
            if message.kind == MessageKind.ITEM and isinstance(message.payload.block, int):
                message.payload.release()

    def _receive(self, events: _Events) -> None:
        while (message := self._channel.receive()) is not None:
            events.put((self, message))
        events.put((self, None))

    def retire(self) -> None:
        """End the threads, once the process is gone."""
        self.outbox.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(1.0)
        self._channel.close()


class ProcessPool(Pool):
    """A pool of processes, which start as they are needed. An item goes to the one with the fewest.

    They are forks, unless the system has none that is safe or they are to ``spawn``. Forks are made
    anew for each loop, unless they are ``persistent``. Workers that outlast a loop are replaced if
    the user's program has changed. Any method raises WorkersUnavailable if processes can't run the
    job.
    """

    name = "processes"

    def __init__(
        self,
        job: Job,
        size: int,
        *,
        within_memory: bool = False,
        spawn: bool = False,
        persistent: bool = False,
    ) -> None:
        super().__init__(job, size)
        spawn = spawn or shared_memory.portable()
        self._folder = tempfile.mkdtemp(prefix="packhorse-") if spawn else None
        self._lasting, self._within_memory = spawn or persistent, within_memory
        self._events: _Events = queue.SimpleQueue()
        self._workers: dict[int, _WorkerHandle] = {}
        self._failed_starts = 0
        self._snapshot = Snapshot(None)
        self._job_payload: SharedPickle | None = None
        """The job, as new interpreters are sent it."""

    def _start(self) -> None:
        """Take a snapshot of the user's program, and start all workers if they are new interpreters."""
        job = self.job
        self._snapshot = snapshot = Snapshot(job if job.user_code else None, lasting=self._lasting)
        if snapshot.reach.running:
            label = snapshot.reach.running[0]
            raise WorkersUnavailable(
                f"{label} is a running thread or process, which workers can't share"
            )
        if self._within_memory:
            self.size = max(1, min(self.size, spare_memory() // (_ITEM_BYTES * snapshot.items + 1)))
        if self._folder is not None:
            try:
                sent = job, snapshot.settings if job.user_code else {}
                self._job_payload = serialize(sent, self._folder, reopen_files=True)
            except Exception as error:
                raise WorkersUnavailable(
                    f"it can't be sent to a process ({described(error)})"
                ) from error
            for number in range(self.size):  # They take long, so they start side by side.
                self._launch(number)

    def _launch(self, number: int) -> None:
        try:
            if self._folder is None:
                process: Process = Fork(self.job, self._snapshot, number, self.size)
            else:
                process = Spawn(number, self.size, self._folder)
        except OSError as error:
            raise WorkersUnavailable(f"a process can't be started ({described(error)})") from error
        worker = self._workers[number] = _WorkerHandle(number, process, self._events)
        if self._job_payload is not None:
            worker.starting = True
            worker.outbox.put(Message(MessageKind.JOB, self._job_payload))

    def renew(self) -> bool:
        if not self.job.user_code or (self._workers and self._snapshot.is_current()):
            return False
        self._end_workers()
        return True

    def pause(self) -> None:
        if self.job.user_code and not self._lasting:
            self._end_workers()

    def find_change(self, *, thorough: bool) -> str | None:
        if not self._workers:
            return None
        if (name := self._snapshot.quick_change()) is not None:
            return name
        if (name := self._snapshot.slow_change(now=thorough)) is not None:
            raise WorkerError(
                f"The contents of {show(name)} were changed in the middle of a loop. Worker processes "
                "have a copy from before, so the latest batches may be out of date. Change it between "
                f"loops, or {self.job.remedy}."
            )
        return None

    def submit(self, item: Any) -> Ticket:
        if not self._workers:
            self._start()
        ticket = Ticket(item)
        self._assign(ticket)
        return ticket

    def _assign(self, ticket: Ticket) -> None:
        workers, number = self._workers, self.job.worker_for(ticket.item)
        if number is None:  # One that has not started comes after one that is idle.
            number = min(
                range(self.size), key=lambda n: len(workers[n].tickets) if n in workers else 0.5
            )
        if number not in workers:
            self._launch(number)
        worker = workers[number]
        worker.outbox.put(Message(MessageKind.ITEM, serialize(ticket.item, self._folder)))
        worker.tickets.append(ticket)

    def collect(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._handle(*self._events.get(timeout=seconds))
            while True:
                self._handle(*self._events.get_nowait())

    def _handle(self, worker: _WorkerHandle, message: Message | None) -> None:
        """Take in one message from a worker. None means that the worker has died."""
        if message is None:
            self._replace(worker)
        elif message.kind == MessageKind.READY:
            worker.starting, self._failed_starts = False, 0
        elif message.kind == MessageKind.BROKEN:
            raise message.payload.open(last=True)
        else:
            ticket = worker.tickets.popleft()
            try:
                value = message.payload.open(last=True)
            except Exception as error:
                ticket.error = error
            else:
                if message.kind == MessageKind.DONE:
                    ticket.result = value
                else:
                    ticket.error = value
            ticket.done = True

    def recover(self) -> None:
        for worker in self._workers.values():
            worker.deadlocked = bool(worker.tickets) and worker.process.is_deadlocked()
            if worker.deadlocked or worker.process.has_ended():
                worker.process.stop()

    def _replace(self, worker: _WorkerHandle) -> None:
        """Start a worker in place of one that has died, and give up an item that keeps killing them."""
        worker.process.stop()
        how = _describe_exit(worker.process.wait())
        worker.retire()
        del self._workers[worker.number]
        self._failed_starts += worker.starting
        if self._failed_starts >= MOST_DEATHS * self.size:
            raise WorkersUnavailable(f"its processes keep ending as they start ({how})")
        if worker.tickets and not worker.starting:
            ticket = worker.tickets[0]
            ticket.deaths += 1
            if ticket.deaths >= MOST_DEATHS:
                if worker.deadlocked:
                    raise WorkersUnavailable(
                        "it waits for threads of this process, which a fork lacks"
                    )
                where = self.job.describe_item(ticket.item, worker.process.mark[0])
                worker.tickets.popleft().done = True
                ticket.error = WorkerError(
                    f"{where}: a worker has died here {MOST_DEATHS} times ({how}). Leave the row "
                    "out, or pass workers=0 to see the crash in this process."
                )
        self.replaced += 1
        self._launch(worker.number)
        for ticket in worker.tickets:
            self._assign(ticket)

    def blocking_item(self, ticket: Ticket) -> tuple[Ticket, int] | None:
        worker = next(worker for worker in self._workers.values() if ticket in worker.tickets)
        return None if worker.starting else (worker.tickets[0], worker.process.mark[0])

    def _end_workers(self) -> None:
        workers, self._workers = self._workers.values(), {}
        for worker in workers:
            worker.process.stop()
        for worker in workers:
            worker.process.wait()
            worker.retire()
        events, self._events = self._events, queue.SimpleQueue()
        while not events.empty():
            if (message := events.get()[1]) is not None:
                message.payload.release()
        if self._job_payload is not None:
            self._job_payload.release()
        self._job_payload, self._snapshot = None, Snapshot(None)

    def close(self) -> None:
        if os.getpid() == self.owner:  # A fork of the trainer has no say over its workers.
            self._end_workers()
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    hint = ", which often means too little memory" if name == "SIGKILL" else ""
    return f"killed by {name}{hint}"
