"""Memory that two processes share, and that is gone when both have let go of it.

On Linux it is an anonymous file, passed by descriptor, which does not count against ``/dev/shm``.
Elsewhere it is a temporary file, passed by name.
"""

import contextlib
import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, TypeAlias

from packhorse.util.libc_internals import map_file, memory_file

Handle: TypeAlias = int | str


def portable() -> bool:
    """Return whether to work as on macOS and Windows, which the environment can ask for anywhere."""
    return sys.platform != "linux" or os.environ.get("PACKHORSE_PORTABLE_WORKERS") == "1"


def _anonymous() -> int:
    """Open a file that has no name."""
    if (descriptor := memory_file()) is not None:
        return descriptor
    with tempfile.TemporaryFile(prefix="packhorse-") as file:
        return os.dup(file.fileno())


def create(pieces: Sequence[tuple[int, Any]], size: int, folder: str | None) -> Handle:
    """Create shared memory with each piece at its offset: a file in ``folder``, if one is given."""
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
        return map_file(handle, size, private)
    flags = os.O_RDWR | getattr(os, "O_BINARY", 0) | (getattr(os, "O_TEMPORARY", 0) * last)
    descriptor = os.open(handle, flags)
    try:
        if sys.platform == "win32":
            access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
            return memoryview(mmap.mmap(descriptor, size, access=access))
        if last:
            os.unlink(handle)
        return map_file(descriptor, size, private)
    finally:
        os.close(descriptor)


def release(handle: Handle) -> None:
    """Let go of a handle. Mappings of it stay valid."""
    with contextlib.suppress(OSError):
        os.close(handle) if isinstance(handle, int) else os.unlink(handle)
