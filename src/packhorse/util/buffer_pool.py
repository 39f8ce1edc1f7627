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
"""How many free buffers of other sizes are kept when a new one is allocated."""

_current: ContextVar["BufferPool | None"] = ContextVar("buffer_pool", default=None)


class BufferPool:
    """Large buffers of which no view is left. They are freed with the pool, and never pickled.

    It keeps the ``most`` that came back first.
    """

    def __init__(self, most: int = 2**62) -> None:
        self._most = most
        self._free: list[Array] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._most,)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make ``empty`` draw on this pool, in this thread, within a ``with`` block."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Make an array as ``np.empty`` does, in one of the buffers if it is large."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return (
            np.empty(shape, dtype) if size < _SMALL else np.ndarray(shape, dtype, self._take(size))
        )

    def _take(self, size: int) -> Array:
        """Return bytes that go back to the pool when their last view is gone."""
        with self._lock:
            fitting = [at for at, each in enumerate(self._free) if size <= len(each) < 2 * size]
            if fitting:
                buffer = self._free.pop(min(fitting, key=lambda at: len(self._free[at])))
            else:
                del self._free[:-_KEPT]
                buffer = np.empty(size, np.uint8)
        # Past a memoryview, NumPy makes every view hold this array, and not the buffer under it.
        view = np.frombuffer(buffer.data, np.uint8, size)
        weakref.finalize(view, _give_back, weakref.ref(self), buffer).atexit = False
        return view


def _give_back(owner: weakref.ref[BufferPool], buffer: Array) -> None:
    """Return a buffer to its pool, with no lock: the garbage collector may run under that lock."""
    if (pool := owner()) is not None and len(pool._free) < pool._most:
        pool._free.append(buffer)


def empty(shape: tuple[int, ...], dtype: Any = np.uint8) -> Array:
    """Make an array as ``np.empty`` does, but in a buffer of the active pool if there is one."""
    pool = _current.get()
    return np.empty(shape, dtype) if pool is None else pool.empty(shape, dtype)
