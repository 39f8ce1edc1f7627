"""Numba kernels that cost nothing until they are called."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from packhorse.util.numba_internals import cached_kernel, extended_numba

P = ParamSpec("P")
R = TypeVar("R")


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
                compiled = cached_kernel(function)
            except RuntimeError:  # No folder can be written to, as in some containers.
                compiled = extended_numba().njit(function, nogil=True)
        return compiled(*args)

    return call  # type: ignore[return-value]
