"""The program of a worker process.

On Linux the process that is started is a template: it imports the large libraries that the job
needs, and forks the workers, which then share those pages and start at once. It has run none of the
user's code and has no threads, so that is safe, as forking the trainer would not be.
"""

import contextlib
import importlib
import os
import queue
import shutil
import signal
import socket
import threading
from typing import Any, NoReturn

from packhorse.columns import Trace
from packhorse.errors import WorkerError
from packhorse.run.workers import shared
from packhorse.run.workers.channel import Channel, Kind, Message
from packhorse.run.workers.parcel import Parcel, wrap

DRAW, STATUS, SLOT = range(3)
"""A worker's two numbers in the memory that it shares with the trainer, and their count."""


def main(setup: dict[str, Any]) -> NoReturn:
    """Run the workers that ``launch`` has described."""
    try:
        slots = shared.attach(setup["slots"], 8 * SLOT * len(setup["ids"]), private=False).cast("q")
    except FileNotFoundError:  # The trainer has ended its workers while this one was starting.
        os._exit(1)
    if setup["folder"] is not None:
        # The pipes are ours, and what the user's code prints goes to standard error.
        channel = Channel(open(os.dup(0), "rb", 0), open(os.dup(1), "wb", 0))  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        _serve(channel, slots, setup["ids"][0], setup)

    _hold_lifeline(setup["lifeline"])
    for name in setup["preload"]:
        with contextlib.suppress(Exception):  # The worker will meet the error, and report it.
            importlib.import_module(name)
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # From here on it ends when its children have.
    children = {}
    for index, descriptor in enumerate(setup["sockets"]):
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGIO, signal.SIG_DFL)
            for other in set(setup["sockets"]) - {descriptor}:
                os.close(other)
            connection = socket.socket(fileno=descriptor)
            connection.set_inheritable(False)
            _serve(Channel.over(connection), slots[SLOT * index :], setup["ids"][index], setup)
        children[pid] = index
    while children:
        pid, status = os.wait()
        if (index := children.pop(pid, -1)) >= 0:
            slots[SLOT * index + STATUS] = os.waitstatus_to_exitcode(status)
            # Shut down, since a process that the worker had forked would keep it open.
            with (
                socket.socket(fileno=setup["sockets"][index]) as connection,
                contextlib.suppress(OSError),
            ):
                connection.shutdown(socket.SHUT_RDWR)
    os._exit(0)


def _hold_lifeline(descriptor: int) -> None:
    """Have the kernel end this group when the trainer is gone, even in code that never yields."""
    import fcntl

    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


def _serve(channel: Channel, slot: Any, number: int, setup: dict[str, Any]) -> NoReturn:
    folder, status = setup["folder"], 1
    inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox, folder), daemon=True).start()
    try:
        job = None
        while True:
            message = inbox.get()
            slot[DRAW], is_job = -1, message.kind == Kind.JOB
            try:
                if is_job:
                    job = message.parcel.open(last=False)
                    job.begin(number, setup["workers"])
                    answer = Message(Kind.READY, wrap(None, folder))
                else:
                    assert job is not None
                    result = job(message.parcel.open(last=True), Trace(slot))
                    answer, result = Message(Kind.DONE, wrap(result, folder)), None
            except BaseException as error:
                answer = Message(Kind.BROKEN if is_job else Kind.FAILED, _wrap_error(error, folder))
            channel.send(answer)
            if folder is None:
                answer.parcel.release()
    except OSError:  # The trainer has gone.
        status = 0
        _tidy(folder)
    finally:
        os._exit(status)


def _listen(channel: Channel, inbox: "queue.SimpleQueue[Message]", folder: str | None) -> None:
    while (message := channel.receive()) is not None:
        inbox.put(message)
    _tidy(folder)
    os._exit(0)


def _tidy(folder: str | None) -> None:
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)


def _wrap_error(error: BaseException, folder: str | None) -> Parcel:
    """An exception with its traceback; without its attributes if need be, or at worst as text."""
    import traceback

    from tblib import pickling_support

    text = "".join(traceback.format_exception(error))
    for _ in range(2):
        with contextlib.suppress(Exception):
            pickling_support.install(error)
            parcel = wrap(error, folder)
            if parcel.block is None:
                parcel.open(last=True)
            return parcel
        with contextlib.suppress(Exception):
            notes = getattr(error, "__notes__", [])
            error.args, error.__cause__, error.__context__ = (str(error),), None, None
            error.__dict__ = {"__notes__": notes}
    return wrap(WorkerError(f"An exception in a worker can't be sent as it is:\n{text}"), folder)
