"""Start and end worker processes: forks of the trainer on Linux, and new interpreters elsewhere."""

import contextlib
import functools
import gc
import json
import mmap
import os
import signal
import socket
import stat
import subprocess
import sys
import time
import warnings
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import threadpoolctl

from packhorse.util import libc_internals
from packhorse.workers import shared_memory
from packhorse.workers.channel import Channel
from packhorse.workers.job import Job
from packhorse.workers.multiprocessing_internals import run_after_fork_hooks
from packhorse.workers.snapshot import Snapshot
from packhorse.workers.worker import Worker, flush_output

_BOOT = (
    "import json, os, sys; setup = json.loads(os.environ.pop('PACKHORSE_WORKER')); "
    "sys.path[:], sys.argv[:] = setup['path'], setup['argv']; "
    "from packhorse.workers.worker import main; main(setup)"
)
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1"
) | {"TOKENIZERS_PARALLELISM": "false"}

_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_FUTEX_CALLS, _PRIVATE = {"x86_64": "202", "aarch64": "98"}, 128
_STILL_SECONDS = 0.3


class Process(ABC):
    """One worker process, as the trainer starts, watches and ends it.

    ``mark[0]`` is the draw that it is at, which can be read after it has died.
    """

    channel: Channel
    mark: Any

    @abstractmethod
    def stop(self) -> None:
        """End the process now, with whatever it has started."""

    @abstractmethod
    def wait(self) -> int:
        """Wait until the process has ended, and return its exit status, or minus the signal."""

    def has_ended(self) -> bool:
        """Return whether it has died, even if a process that it began keeps its channel open."""
        return False

    def is_deadlocked(self) -> bool:
        """Return whether the process is seen to wait for a thread that it does not have."""
        return False


class Fork(Process):
    """A worker that is a copy of the trainer as it is now, and so has every setting of the user's."""

    def __init__(self, job: Job, snapshot: Snapshot, number: int, workers: int) -> None:
        self.mark = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._status: int | None = None
        self._asleep: tuple[list[str], float] | None = None
        flush_output()  # Or the fork would print the same again.
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        try:
            self._pid = _fork()
        except OSError:
            ours.close()
            os.close(self._lifeline)
            raise
        else:
            if self._pid == 0:
                try:
                    os.close(self._lifeline)
                    _leave_trainer(lifeline, theirs.fileno())
                    worker = Worker(Channel.over(theirs), self.mark, None, number, workers)
                    worker.begin(job, snapshot)
                    worker.serve(iter(worker.channel.receive, None))
                finally:
                    os._exit(1)
        finally:
            theirs.close()
            os.close(lifeline)
        self.channel = Channel.over(ours)

    def stop(self) -> None:
        if self._status is None:  # Once it has been collected, its number may be another's.
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(OSError):
                    kill(self._pid, _KILL)
        self.channel.interrupt()

    def wait(self) -> int:
        if self._status is None:
            self._status = 0
            with contextlib.suppress(ChildProcessError):
                self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            os.close(self._lifeline)
        return self._status

    def has_ended(self) -> bool:
        with contextlib.suppress(ChildProcessError):
            return os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        return True

    def is_deadlocked(self) -> bool:
        """Return whether all its threads wait for ever on its own locks, at two looks in a row."""
        try:
            calls = [path.read_text() for path in Path(f"/proc/{self._pid}/task").glob("*/syscall")]
            stuck = bool(calls) and all(
                words[0] == _FUTEX_CALLS.get(os.uname().machine)
                and int(words[2], 16) & _PRIVATE
                and not int(words[4], 16)
                for words in map(str.split, calls)
            )
        except (OSError, IndexError):
            stuck = False
        if not stuck or self._asleep is None or self._asleep[0] != calls:
            self._asleep = (calls, time.monotonic()) if stuck else None
            return False
        return time.monotonic() - self._asleep[1] > _STILL_SECONDS


def _fork() -> int:
    """Make a fork in which BLAS and OpenMP use one thread, as the workers fill the cores."""
    with warnings.catch_warnings(action="ignore"):  # Python warns of threads, which are seen to.
        limits, pid = _thread_pools(len(sys.modules)).limit(limits=1), -1
        try:
            return (pid := os.fork())
        finally:
            if pid:
                limits.restore_original_limits()


@functools.lru_cache(maxsize=1)
def _thread_pools(modules: int) -> Any:
    """Find the native libraries' thread pools. That takes long, so it is done after imports only."""
    return threadpoolctl.ThreadpoolController()


def _leave_trainer(lifeline: int, channel: int) -> None:
    """Let go, in a new fork, of what is the trainer's alone."""
    import fcntl

    gc.freeze()  # The trainer's garbage may have finalizers, such as one that removes a folder.
    os.setsid()  # So that Ctrl-C reaches only the trainer.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGIO:
            signal.signal(number, signal.SIG_DFL)
    # The kernel ends this group when the trainer is gone, even in code that never yields.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    libc_internals.name_process(b"packhorse")
    _unshare_descriptors(channel)
    os.environ.update(_ONE_THREAD)
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)  # Its pool of threads did not come along, and would be waited for.
    run_after_fork_hooks()
    libc_internals.keep_freed_memory()


def _unshare_descriptors(channel: int) -> None:
    """Give open files a position of their own, and cut the trainer's connections.

    Otherwise workers would move each other's position between a seek and a read, or read each
    other's answers, and get another row's data. Clients take a cut connection for a dropped one.
    """
    import fcntl

    cut, other = socket.socketpair()
    other.close()
    outputs = set()
    for name in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            found, flags = os.fstat(name), fcntl.fcntl(name, fcntl.F_GETFL)
            inherits = os.get_inheritable(name)
            if name <= 2 or name in (channel, cut.fileno()):
                outputs.add((found.st_dev, found.st_ino))
            elif (found.st_dev, found.st_ino) in outputs:
                continue
            elif stat.S_ISREG(found.st_mode) and not flags & (os.O_WRONLY | os.O_APPEND):
                reopened = os.open(f"/proc/self/fd/{name}", flags & ~os.O_NOFOLLOW & ~os.O_TMPFILE)
                os.lseek(reopened, os.lseek(name, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(reopened, name, inherits)
                os.close(reopened)
            elif stat.S_ISSOCK(found.st_mode):
                connection = socket.socket(fileno=name)
                stream = connection.type == socket.SOCK_STREAM
                connection.detach()
                if stream:
                    os.dup2(cut.fileno(), name, inherits)
    cut.close()


class Spawn(Process):
    """A worker that is a new interpreter. It never imports the main script, and is sent its job."""

    def __init__(self, number: int, workers: int, folder: str) -> None:
        handle = shared_memory.create([], 8, folder)
        self.mark = shared_memory.attach(handle, 8, private=False).cast("q")
        path = [os.fspath(entry) or os.getcwd() for entry in sys.path]
        setup = {"path": path, "argv": sys.argv, "number": number, "workers": workers}
        setup |= {"mark": handle, "folder": folder}
        # Apart from the terminal's group, so that Ctrl-C reaches only the trainer.
        detached: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            detached = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOT, "packhorse-worker"],
            env=dict(os.environ) | _ONE_THREAD | {"PACKHORSE_WORKER": json.dumps(setup)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            **detached,
        )
        self.channel = Channel(self._process.stdout, self._process.stdin)

    def stop(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    self._process.kill()
                else:
                    os.killpg(self._process.pid, _KILL)

    def wait(self) -> int:
        return self._process.wait()
