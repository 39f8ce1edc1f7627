"""Memory that two processes share, and that is gone when both have let go of it.

On Linux it is an anonymous file, passed by descriptor, which does not count against ``/dev/shm``.
Elsewhere it is a temporary file, passed by name.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from packhorse.util.machine import libc

Handle: TypeAlias = int | str
_CLOSE_ON_EXEC = 1


def portable() -> bool:
    """Whether to take the route for macOS and Windows, which the environment can ask for anywhere."""
    return sys.platform != "linux" or os.environ.get("PACKHORSE_PORTABLE_WORKERS") == "1"


def _anonymous() -> int:
    """A file with no name. Conda's Python is built without ``os.memfd_create``, so libc is asked."""
    call = getattr(libc(), "memfd_create", None)
    if call is not None and (descriptor := int(call(b"packhorse", _CLOSE_ON_EXEC))) >= 0:
        return descriptor
    with tempfile.TemporaryFile(prefix="packhorse-") as file:
        return os.dup(file.fileno())


def create(pieces: Sequence[tuple[int, Any]], size: int, folder: str | None) -> Handle:
    """New memory with each piece at its offset. ``folder`` is for the portable route."""
    name = None
    if folder is None:
        descriptor = _anonymous()
    else:
        descriptor, name = tempfile.mkstemp(dir=folder)
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.truncate(size)
            for offset, piece in pieces:
                file.seek(offset)
                file.write(piece)
    except BaseException:
        os.close(descriptor)
        raise
    if name is None:
        return descriptor
    os.close(descriptor)
    return name


def attach(handle: Handle, size: int, *, private: bool, last: bool = False) -> memoryview:
    """Map the memory. If ``private``, writes stay in this process. The ``last`` to map it frees it."""
    if isinstance(handle, int):
        return _map(handle, size, private)
    flags = os.O_RDWR | getattr(os, "O_BINARY", 0) | (getattr(os, "O_TEMPORARY", 0) * last)
    descriptor = os.open(handle, flags)
    try:
        if sys.platform == "win32":
            access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
            return memoryview(mmap.mmap(descriptor, size, access=access))
        if last:
            os.unlink(handle)
        return _map(descriptor, size, private)
    finally:
        os.close(descriptor)


def release(handle: Handle) -> None:
    """Let go of a handle. Mappings of it stay valid."""
    with contextlib.suppress(OSError):
        os.close(handle) if isinstance(handle, int) else os.unlink(handle)


def _map(descriptor: int, size: int, private: bool) -> memoryview:
    # Python's own mmap keeps a descriptor open, and a caller may keep thousands of batches.
    sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, size)).data


class _Mapping:
    """Unmapped when the last view of it is gone."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, libc().munmap, address, size).atexit = False
