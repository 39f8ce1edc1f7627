"""Worker processes. One that dies is replaced, and its items are made again."""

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
from packhorse.machine import spare_memory
from packhorse.messages import described
from packhorse.run.workers import shared
from packhorse.run.workers.channel import Kind, Message
from packhorse.run.workers.job import Job, Pool, Ticket, Unavailable
from packhorse.run.workers.launch import Group, preloads
from packhorse.run.workers.parcel import Parcel, pickled, wrap
from packhorse.run.workers.worker import DRAW

MOST_DEATHS = 3
_ROOM = 12

_Events = queue.SimpleQueue[tuple["_Worker", Message | None]]


class _Worker:
    """The trainer's end of one worker. Two threads move its bytes, so the trainer never blocks."""

    def __init__(self, number: int, group: Group, index: int, events: _Events) -> None:
        self.number, self.group, self.index = number, group, index
        self.tickets: deque[Ticket] = deque()
        self.starting = 0
        """How many jobs it has been sent and has not loaded yet."""
        self.outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._channel = group.channels[index]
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
            if message.kind == Kind.ITEM and isinstance(message.parcel.block, int):
                message.parcel.release()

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


class Processes(Pool):
    """An item goes to the worker that has the fewest. Raises Unavailable if the job can't be sent."""

    name = "processes"

    def __init__(self, job: Job, size: int, *, within_memory: bool = False) -> None:
        super().__init__(job, size)
        self._folder = tempfile.mkdtemp(prefix="packhorse-") if shared.portable() else None
        self._events: _Events = queue.SimpleQueue()
        self._groups: list[Group] = []
        self._workers: dict[int, _Worker] = {}
        self._failed_starts = 0
        self._sent: list[Parcel] = []
        """The current job, and earlier ones that a worker may yet open."""
        try:
            self._wrap(job)
            if within_memory:
                # Objects take several times the room of their pickle, and each worker has its own.
                self.size = max(1, min(size, spare_memory() // (_ROOM * len(self._parcel.pickled))))
            self._launch(list(range(self.size)))
        except BaseException:
            self.close()
            raise

    def _wrap(self, job: Job) -> None:
        try:
            parcel = wrap(job, self._folder, reopen_files=True)
        except Exception as error:
            raise Unavailable(f"it can't be sent to a process ({described(error)})") from error
        self.job, self._parcel = job, parcel
        self._sent.append(parcel)

    def is_stale(self) -> bool:
        try:
            return pickled(self.job, reopen_files=True)[0] != self._parcel.pickled
        except Exception:
            # It has come to hold an open file, which the workers open for themselves.
            return False

    def replace_job(self, job: Job) -> None:
        self.collect(0)
        while self._sent and not any(worker.starting for worker in self._workers.values()):
            self._sent.pop().release()
        self._wrap(job)
        for worker in self._workers.values():
            self._send_job(worker)

    def _send_job(self, worker: _Worker) -> None:
        worker.starting += 1
        worker.outbox.put(Message(Kind.JOB, self._parcel))

    def _launch(self, numbers: list[int]) -> None:
        preload = preloads(self._parcel.modules)
        for ids in [numbers] if self._folder is None else [[number] for number in numbers]:
            try:
                group = Group(ids, self.size, preload, self._folder)
            except OSError as error:
                raise Unavailable(f"a process can't be started ({described(error)})") from error
            self._groups.append(group)
            for index, number in enumerate(ids):
                self._workers[number] = _Worker(number, group, index, self._events)
                self._send_job(self._workers[number])

    def submit(self, item: Any) -> Ticket:
        ticket = Ticket(item)
        self._assign(ticket)
        return ticket

    def _assign(self, ticket: Ticket) -> None:
        owner = self.job.owner(ticket.item)
        if owner is None:
            worker = min(self._workers.values(), key=lambda worker: len(worker.tickets))
        else:
            worker = self._workers[owner]
        worker.outbox.put(Message(Kind.ITEM, wrap(ticket.item, self._folder)))
        worker.tickets.append(ticket)

    def collect(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._handle(*self._events.get(timeout=seconds))
            while True:
                self._handle(*self._events.get_nowait())

    def _handle(self, worker: _Worker, message: Message | None) -> None:
        if message is None:
            self._replace(worker)
        elif message.kind == Kind.READY:
            worker.starting -= 1
            self._failed_starts = 0
        elif message.kind == Kind.BROKEN:
            error = message.parcel.open(last=True)
            raise Unavailable(f"a process can't load it ({described(error)})") from error
        else:
            ticket = worker.tickets.popleft()
            try:
                value = message.parcel.open(last=True)
            except Exception as error:
                ticket.error = error
            else:
                ticket.result, ticket.error = (
                    (value, None) if message.kind == Kind.DONE else (None, value)
                )
            ticket.done = True

    def _replace(self, worker: _Worker) -> None:
        how = _ending(worker.group.status(worker.index))
        worker.retire()
        del self._workers[worker.number]
        if all(other.group is not worker.group for other in self._workers.values()):
            self._groups.remove(worker.group)
            worker.group.stop()
            worker.group.wait()
        self._failed_starts += worker.starting > 0
        if self._failed_starts >= MOST_DEATHS * self.size:
            raise Unavailable(f"its processes keep ending as they start ({how})")
        if worker.tickets and not worker.starting:
            ticket = worker.tickets[0]
            ticket.deaths += 1
            if ticket.deaths >= MOST_DEATHS:
                where = self.job.where(ticket.item, worker.group.slots[worker.index][DRAW])
                worker.tickets.popleft().done = True
                ticket.error = WorkerError(
                    f"{where}: a worker has died here {MOST_DEATHS} times ({how}). Leave the row "
                    "out, or pass workers=0 to see the crash in this process."
                )
        self.replaced += 1
        self._launch([worker.number])
        for ticket in worker.tickets:
            self._assign(ticket)

    def at_work(self, ticket: Ticket) -> tuple[Ticket, int] | None:
        worker = next(worker for worker in self._workers.values() if ticket in worker.tickets)
        return (
            None if worker.starting else (worker.tickets[0], worker.group.slots[worker.index][DRAW])
        )

    def close(self) -> None:
        if os.getpid() != self.owner:  # A fork of the trainer has no say over its workers.
            return
        groups, workers, self._groups, self._workers = self._groups, self._workers, [], {}
        for group in groups:
            group.stop()
        for group in groups:
            group.wait()
        for worker in workers.values():
            worker.retire()
        while self._sent:
            self._sent.pop().release()
        while not self._events.empty():
            if (message := self._events.get()[1]) is not None:
                message.parcel.release()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


def _ending(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"killed by {name}" + (
        ", which often means too little memory" if name == "SIGKILL" else ""
    )
