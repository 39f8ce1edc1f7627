"""Numba kernels that cost nothing until they are called."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from packhorse.arrays import Array

P = ParamSpec("P")
R = TypeVar("R")


def prefetch(array: Array, start: int, stop: int) -> None:
    """In a kernel, have the processor fetch part of a flat array. Any range is harmless.

    Shuffled rows lie far apart, and asking for many at once lets their waits overlap.
    """


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile ``function`` at its first call, and keep the machine code on disk.

    A kernel checks no array bounds by itself, and can't call another kernel.
    """
    compiled: Any = None

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            try:
                compiled = _numba().njit(function, nogil=True, cache=True)
            except RuntimeError:  # No folder can be written to, as in some containers.
                compiled = _numba().njit(function, nogil=True)
        return compiled(*args)

    return call  # type: ignore[return-value]


@functools.cache
def _numba() -> Any:
    """Numba, once it knows ``prefetch``."""
    import numba
    from llvmlite import ir
    from numba.core import cgutils
    from numba.extending import intrinsic, overload

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # To be read; into the second-level cache; data.
        builder.call(hint, [builder.inttoptr(arguments[0], pointer), word(0), word(2), word(1)])

    line = intrinsic(lambda context, address: (numba.void(numba.intp), emit))

    def lines(array: Any, start: Any, stop: Any) -> None:
        base = numba.intp(array.ctypes.data)
        for address in range(base + start * array.itemsize, base + stop * array.itemsize, 64):
            line(address)

    overload(prefetch, strict=False)(lambda array, start, stop: lines)
    return numba
