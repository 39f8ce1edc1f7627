"""Inflate with libdeflate, through the C functions in the ``deflate`` package's private extension.

The package's own functions stop after the first member of a gzip file without a word, and give a
bytearray. This goes through every member, into an array that NumPy has put on huge pages.

If a release stops exporting those functions, scans are inflated as streams, which is slower.
"""

import ctypes
import functools
import importlib
from typing import Any

import numpy as np

from packhorse.scans.header import FileStamp
from packhorse.util import buffer_pool
from packhorse.util.arrays import Array


@functools.cache
def _library() -> Any:
    """Load libdeflate, or return None if it is absent or lacks these functions, as on Windows."""
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    try:
        library = ctypes.CDLL(importlib.import_module("deflate._deflate").__file__)
        library.libdeflate_alloc_decompressor.restype = pointer
        library.libdeflate_free_decompressor.argtypes = [pointer]
        for function in (
            library.libdeflate_gzip_decompress_ex,
            library.libdeflate_zlib_decompress_ex,
        ):
            function.argtypes = [pointer, pointer, size, pointer, size, pointer, pointer]
    except (ImportError, OSError, AttributeError):
        return None
    return library


def inflate(file: FileStamp, start: int, compression: str, size: int) -> Array | None:
    """Inflate a file's "gzip" or "zlib" stream, or return None unless it gives just ``size`` bytes."""
    if (library := _library()) is None:
        return None
    packed, out = buffer_pool.empty((file.size - start,)), buffer_pool.empty((size,))
    with open(file.path, "rb") as stream:
        stream.seek(start)
        packed = packed[: stream.readinto(packed.data)]
    function = getattr(library, f"libdeflate_{compression}_decompress_ex")
    if not (state := library.libdeflate_alloc_decompressor()):
        raise MemoryError
    counts = np.zeros(2, np.uintp)
    source, target, used = packed.ctypes.data, out.ctypes.data, counts.ctypes.data
    read = written = 0
    try:
        while written < size:
            rest = source + read, len(packed) - read, target + written, size - written
            if function(state, *rest, used, used + counts.itemsize):
                return None
            read, written = read + int(counts[0]), written + int(counts[1])
    finally:
        library.libdeflate_free_decompressor(state)
    return out
