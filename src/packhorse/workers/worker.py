"""The program that a worker process runs."""

import contextlib
import os
import queue
import shutil
import sys
import threading
from collections.abc import Iterable
from typing import Any, NoReturn

from packhorse.errors import WorkerError
from packhorse.messages import described
from packhorse.sources.visit import Trace
from packhorse.util.compare import same
from packhorse.workers import shared_memory
from packhorse.workers.channel import Channel, Message, MessageKind
from packhorse.workers.job import OWN_STATE, Job, WorkersUnavailable
from packhorse.workers.serialization import SharedPickle, serialize
from packhorse.workers.snapshot import ModuleSettings, Snapshot, module_settings, setting_difference

_REPEATS = 2
"""How many items are made twice, once the code is seen to change what it reads."""


class Worker:
    """The worker's side of a process, which answers the trainer's messages.

    It also checks that its results are those that an inline run would give.
    """

    def __init__(
        self, channel: Channel, mark: Any, folder: str | None, number: int, workers: int
    ) -> None:
        self.channel, self._mark, self._folder = channel, mark, folder
        self._number, self._workers = number, workers
        self._repeats = _REPEATS
        self._settings: ModuleSettings = {}
        """In a new interpreter, the settings that the trainer's modules have."""
        self._compared: set[str] = set()
        """The modules whose settings have been found to agree with those."""

    def begin(self, job: Job, snapshot: Snapshot) -> None:
        """Take up a job."""
        self._job, self._snapshot = job, snapshot
        job.start_worker(self._number, self._workers)

    def serve(self, messages: Iterable[Message | None]) -> NoReturn:
        """Answer each message, until the trainer has gone."""
        folder, status = self._folder, 1
        try:
            for message in filter(None, messages):
                self._mark[0] = -1
                try:
                    handle = self._load if message.kind == MessageKind.JOB else self._make
                    answer = handle(message)
                except BaseException as error:
                    broken = isinstance(error, WorkersUnavailable)
                    kind = MessageKind.BROKEN if broken else MessageKind.FAILED
                    answer = Message(kind, _serialize_error(error, folder))
                flush_output()  # It may be killed at any time.
                self.channel.send(answer)
                if folder is None:
                    answer.payload.release()
        except OSError:
            status = 0
            _remove_folder(folder)
        finally:
            os._exit(status)

    def _load(self, message: Message) -> Message:
        """Take up the job that a new interpreter is sent."""
        try:
            job, self._settings = message.payload.open(last=False)
            self.begin(job, Snapshot(job if job.user_code else None))
        except Exception as error:
            raise WorkersUnavailable(f"a process can't load it ({described(error)})") from error
        self._compare_settings()
        return Message(MessageKind.READY, serialize(None, self._folder))

    def _make(self, message: Message) -> Message:
        """Make one item, and make it twice if the code may keep a state of its own."""
        job, item = self._job, message.payload.open(last=True)
        try:
            result = job(item, Trace(self._mark))
        finally:
            self._compare_settings()  # The code may have imported another module.
        answer = Message(MessageKind.DONE, serialize(result, self._folder))
        if self._repeats and job.user_code and job.repeatable and self._may_have_changed():
            self._repeats -= 1
            with contextlib.suppress(Exception):
                if same(
                    job.comparable_part(result), job.comparable_part(job(item, Trace(self._mark)))
                ):
                    return answer
            answer.payload.release()
            raise WorkersUnavailable(OWN_STATE)
        return answer

    def _may_have_changed(self) -> bool:
        """Return whether the code may have changed something that it reads."""
        snapshot = self._snapshot
        return (
            snapshot.reach.iterators or snapshot.has_drawn() or snapshot.quick_change() is not None
        )

    def _compare_settings(self) -> None:
        """Refuse to work if a newly imported module's settings are not those that the trainer has."""
        if self._settings and len(sys.modules) != len(self._compared):
            found = module_settings(skip=self._compared)
            if (difference := setting_difference(self._settings, found)) is not None:
                raise WorkersUnavailable(difference)
            self._compared.update(found)


def main(setup: dict[str, Any]) -> NoReturn:
    """Run a new interpreter as the worker that ``launch`` has described."""
    try:
        mark = shared_memory.attach(setup["mark"], 8, private=False).cast("q")
    except FileNotFoundError:  # The trainer has ended its workers while this one was starting.
        os._exit(1)
    # The pipes are ours, and what the user's code prints goes to standard error.
    channel = Channel(open(os.dup(0), "rb", 0), open(os.dup(1), "wb", 0))  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox, setup["folder"]), daemon=True).start()
    worker = Worker(channel, mark, setup["folder"], setup["number"], setup["workers"])
    worker.serve(iter(inbox.get, None))


def flush_output() -> None:
    """Write out what has been printed so far, even if the user has closed or replaced a stream."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _listen(channel: Channel, inbox: "queue.SimpleQueue[Message]", folder: str | None) -> None:
    """Pass the trainer's messages on, and end this process once the trainer has gone."""
    while (message := channel.receive()) is not None:
        inbox.put(message)
    _remove_folder(folder)
    os._exit(0)


def _remove_folder(folder: str | None) -> None:
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)


def _serialize_error(error: BaseException, folder: str | None) -> SharedPickle:
    """Serialize an exception with its traceback; without its attributes if need be, or as text."""
    import traceback

    from tblib import pickling_support

    text = "".join(traceback.format_exception(error))
    for _ in range(2):
        with contextlib.suppress(Exception):
            pickling_support.install(error)
            payload = serialize(error, folder)
            if payload.block is None:
                payload.open(last=True)
            return payload
        with contextlib.suppress(Exception):
            notes = getattr(error, "__notes__", [])
            error.args, error.__cause__, error.__context__ = (str(error),), None, None
            error.__dict__ = {"__notes__": notes}
    return serialize(
        WorkerError(f"An exception in a worker can't be sent as it is:\n{text}"), folder
    )
