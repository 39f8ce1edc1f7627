"""Starting and ending worker processes: fresh interpreters that never import the main script."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from types import ModuleType
from typing import Any

from packhorse.run.workers import shared
from packhorse.run.workers.channel import Channel
from packhorse.run.workers.worker import SLOT, STATUS

_BOOT = (
    "import json, os, sys; setup = json.loads(os.environ.pop('PACKHORSE_WORKER')); "
    "sys.path[:], sys.argv[:] = setup['path'], setup['argv']; "
    "from packhorse.run.workers.worker import main; main(setup)"
)
_ONE_THREAD = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
"""Without these, glibc hands each batch's memory back to the kernel and faults it in again."""

_FORK_SAFE = {"torch": "torch", "torchvision": "torchvision", "PIL": "PIL.Image"}
"""Large libraries that start no thread and open no file when they are imported."""

_GRACE_SECONDS = 2.0


def preloads(modules: set[str]) -> list[str]:
    """What a template should import for a job that refers to the given modules."""
    seen = set(modules)
    for name in modules:
        if not name.startswith(("packhorse", "numpy", "__main__")):
            for value in list(vars(sys.modules.get(name, object)).values()):
                if type(value) in (type, ModuleType):
                    seen.add(value.__name__ if type(value) is ModuleType else str(value.__module__))
    packages = {name.partition(".")[0] for name in seen}
    ours = sorted(
        name for name in modules if name.startswith(("packhorse.run", "packhorse.pipeline"))
    )
    return [module for package, module in _FORK_SAFE.items() if package in packages] + ours


class Group:
    """One process that was started, and the workers in it: one on the portable route, else any."""

    def __init__(
        self, ids: list[int], workers: int, preload: list[str], folder: str | None
    ) -> None:
        self._process: subprocess.Popen[bytes]
        self._lifeline: int | None = None
        handle = shared.create([], 8 * SLOT * len(ids), folder)
        memory = shared.attach(handle, 8 * SLOT * len(ids), private=False).cast("q")
        self.slots = [memory[SLOT * index :] for index in range(len(ids))]
        path = [os.fspath(entry) or os.getcwd() for entry in sys.path]
        setup = {"path": path, "argv": sys.argv, "ids": ids, "workers": workers}
        setup |= {"slots": handle, "folder": folder, "preload": preload}
        if folder is not None:
            process = self._start(setup, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            assert process.stdout is not None
            assert process.stdin is not None
            self.channels = [Channel(process.stdout, process.stdin)]
            return
        with contextlib.ExitStack() as theirs:
            theirs.callback(shared.release, handle)
            lifeline, self._lifeline = os.pipe()
            theirs.callback(os.close, lifeline)
            pairs = [socket.socketpair() for _ in ids]
            sockets = [theirs.enter_context(far).fileno() for _, far in pairs]
            self.channels = [Channel.over(near) for near, _ in pairs]
            setup |= {"sockets": sockets, "lifeline": lifeline}
            self._start(setup, stdin=subprocess.DEVNULL, pass_fds=[handle, lifeline, *sockets])

    def _start(self, setup: dict[str, Any], **options: Any) -> "subprocess.Popen[bytes]":
        environment = _KEEP_FREED_MEMORY | dict(os.environ) | dict.fromkeys(_ONE_THREAD, "1")
        environment["PACKHORSE_WORKER"] = json.dumps(setup)
        # Apart from the terminal's group, so that Ctrl-C reaches only the trainer.
        apart: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        command = [sys.executable, "-u", "-c", _BOOT, "packhorse-worker"]
        self._process = subprocess.Popen(command, env=environment, **apart, **options)
        return self._process

    def status(self, index: int) -> int:
        """The exit status of a worker whose channel has closed; minus the signal that killed it."""
        if self._lifeline is not None and self.slots[index][STATUS]:
            return int(self.slots[index][STATUS])
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_GRACE_SECONDS if self._lifeline is None else 0.05)
        return 0

    def stop(self) -> None:
        """Have the workers end now, and whatever they have started."""
        if self._lifeline is None:
            self._signal(getattr(signal, "SIGKILL", signal.SIGTERM))
        else:
            self._signal(signal.SIGIO)  # The template outlives this, to collect its children.
        for channel in self.channels:
            channel.interrupt()

    def wait(self) -> None:
        """Wait until they have ended."""
        try:
            self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._signal(getattr(signal, "SIGKILL", signal.SIGTERM))
            self._process.wait()
        if self._lifeline is not None:
            os.close(self._lifeline)

    def _signal(self, number: int) -> None:
        # Once it has been collected, its number may be another process's.
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    self._process.kill()
                else:
                    os.killpg(self._process.pid, number)
