"""Scattered reads of mapped files that are too large for the page cache.

The kernel answers a page fault by reading up to megabytes around it. That soon has a small file in
memory, but of a large one it reads hundreds of times what a batch needs, one fault after another.
So once the mapped files are too many to keep, it is told a batch's pages first. It then reads just
those, all at once.
"""

import functools
import mmap
import sys
import weakref

import numpy as np

from packhorse.util import libc_internals, machine
from packhorse.util.arrays import Array, Ints

_SMALL_BYTES = 1 << 16
_NEAR_BYTES = 128 << 20
"""The distance within which reads gain from the kernel's own reading ahead."""

_mapped: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def track_mapping(data: Array) -> None:
    """Count a mapped file towards this process's total, for as long as it stays mapped."""
    if data.nbytes > _SMALL_BYTES:
        _mapped[id(data)] = data
        needs_prefetch.cache_clear()


@functools.cache
def needs_prefetch() -> bool:
    """Return whether this process has mapped more than half of what the page cache can hold."""
    size = sum(getattr(each(), "nbytes", 0) for each in _mapped.valuerefs())
    return sys.platform == "linux" and size > _NEAR_BYTES and 2 * size > machine.free_memory()


def prefetch(array: Array, starts: Ints, lengths: Ints | int) -> None:
    """Have the kernel begin to read some runs of an array's rows. Any numbers are harmless."""
    step = array.strides[0]
    if not len(starts) or int(np.ptp(starts)) * step < _NEAR_BYTES:
        return
    firsts = array.ctypes.data + starts.clip(0, len(array)) * step
    stops = array.ctypes.data + (starts + lengths).clip(0, len(array)) * step
    firsts -= firsts % mmap.PAGESIZE
    sizes = np.maximum(stops - firsts, 0)
    libc_internals.will_need(firsts.tolist(), sizes.tolist())
