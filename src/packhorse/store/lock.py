"""The lock on one store, which dies with the process that holds it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from packhorse.store.files import writing
from packhorse.util.progress import QUIET_SECONDS, notify


def hidden_sibling(folder: Path, ending: str) -> Path:
    """Return the hidden path beside a store's folder that has the given ending."""
    return folder.with_name(f".{folder.name}.{ending}")


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold the lock on a store. Gives False at once if it is taken and ``wait`` is not set."""
    path = hidden_sibling(folder, "lock")
    lock = filelock.FileLock(path, thread_local=False)
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=QUIET_SECONDS if wait else 0)
        except filelock.Timeout:
            if wait:
                notify(f"waiting for another process to build {folder}")
                lock.acquire()
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            # A waiter notices that the file it has locked is gone, and locks a new one.
            with contextlib.suppress(OSError):
                path.unlink()
            lock.release()
