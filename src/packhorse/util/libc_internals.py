"""The calls that Packhorse makes to the C library through ctypes, with raw addresses.

Python's ``mmap`` keeps a descriptor open for each mapping, and advises only on mappings of its own,
one call at a time. Conda's Python is built without ``os.memfd_create``, and none has ``prctl`` or
``mallopt``. Windows has no such library, and calls nothing here.

A C library may lack ``memfd_create`` or ``mallopt``. A temporary file then serves in place of the
first, and workers are slower without the second.
"""

import ctypes
import functools
import mmap
import os
import weakref
from collections import deque
from itertools import repeat
from typing import Any

import numpy as np

_CLOSE_ON_EXEC, _SET_NAME = 1, 15
_MMAP_THRESHOLD, _TRIM_THRESHOLD = -3, -1


@functools.cache
def _libc() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    library.mmap.restype = ctypes.c_ssize_t
    library.mmap.argtypes = [*span, *[ctypes.c_int] * 3, ctypes.c_int64]
    library.munmap.argtypes = span
    library.madvise.argtypes = [*span, ctypes.c_int]
    return library


def memory_file() -> int | None:
    """Open a file that lives in memory and has no name. None if the system has no such files."""
    call = getattr(_libc(), "memfd_create", None)
    descriptor = -1 if call is None else int(call(b"packhorse", _CLOSE_ON_EXEC))
    return descriptor if descriptor >= 0 else None


def map_file(descriptor: int, size: int, private: bool) -> memoryview:
    """Map a file and hold no descriptor for it, since a caller may keep thousands of batches.

    If ``private``, writes stay in this process.
    """
    sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, size)).data


class _Mapping:
    """Mapped memory as NumPy takes it. It is unmapped when the last view of it is gone."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


def will_need(addresses: list[int], sizes: list[int]) -> None:
    """Have the kernel begin to read some ranges of mapped files. Any addresses are harmless."""
    deque(map(_libc().madvise, addresses, sizes, repeat(mmap.MADV_WILLNEED)), maxlen=0)


def name_process(name: bytes) -> None:
    """Set the name that ``ps`` and ``top`` show for this process, on Linux."""
    _libc().prctl(_SET_NAME, name, 0, 0, 0)


def keep_freed_memory() -> None:
    """Keep glibc from giving each batch's memory back to the system and faulting it in again."""
    if hasattr(_libc(), "mallopt"):
        _libc().mallopt(_MMAP_THRESHOLD, 32 << 20)
        _libc().mallopt(_TRIM_THRESHOLD, 64 << 20)
