"""Numba kernels that cost nothing until they are called."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile ``function`` at its first call, and keep the machine code on disk.

    A kernel checks no array bounds by itself, and can't call another kernel.
    """

    @functools.cache
    def compiled() -> Callable[P, R]:
        import numba

        try:
            return numba.njit(function, nogil=True, cache=True)  # type: ignore[no-any-return]
        except RuntimeError:  # No folder can be written to, as in some containers.
            return numba.njit(function, nogil=True)  # type: ignore[no-any-return]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return compiled()(*args, **kwargs)

    return call
