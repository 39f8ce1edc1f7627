"""Large buffers that are used again, since the system clears every page of a new one.

For a CT scan, that clearing can cost half as much as inflating it.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from packhorse.util.arrays import Array

_SMALL = 1 << 20
_KEPT = 2
"""How many spares of other sizes outlast a new buffer."""

_current: ContextVar["BufferPool | None"] = ContextVar("spares", default=None)


class BufferPool:
    """The buffers of which no view is left. They are freed with this, and never pickled."""

    def __init__(self) -> None:
        self._free: list[Array] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Meanwhile, ``empty`` draws on these in this thread."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _take(self, size: int) -> Array:
        with self._lock:
            apart = [abs(math.log2(len(each) / size)) for each in self._free]
            if min(apart, default=1) < 1:
                buffer = self._free.pop(apart.index(min(apart)))
            else:
                del self._free[:-_KEPT]
                buffer = np.empty(size, np.uint8)
        try:
            buffer.resize(size)
        except ValueError:  # Something still refers to it, such as a debugger, so it must not move.
            buffer = np.empty(size, np.uint8)
        # Past a memoryview, NumPy makes every view hold this array, and not the buffer under it.
        lent = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(lent, _give_back, weakref.ref(self), buffer).atexit = False
        return lent


def _give_back(owner: weakref.ref[BufferPool], buffer: Array) -> None:
    """It takes no lock, as the garbage collector may call it under that very lock."""
    if (spares := owner()) is not None:
        spares._free.append(buffer)


def empty(shape: tuple[int, ...], dtype: Any = np.uint8) -> Array:
    """As ``np.empty``, but in a spare buffer if some are being used."""
    spares, size = _current.get(), math.prod(shape) * np.dtype(dtype).itemsize
    if spares is None or size < _SMALL:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, spares._take(size))
