"""Naming a user's function, for people and for cache keys."""

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from types import CodeType
from typing import Any

import numpy as np

from packhorse.sources import bytecode_internals
from packhorse.util.hashing import digest, digest_sample

_MOST_ITEMS = 1000


def name_of(function: Any) -> str:
    """Return a function's name, and for a lambda the place where it is written."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        code = function.__code__
        return f"lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return str(name)


def code_outline(function: Any) -> str:
    """Digest a function's own code, and the plain values that it is given or refers to.

    Ranks compare it, and stored keys hold it, so it must not change. ``settings_of`` sees further.
    """
    return digest(_describe(function, 4))


def _describe(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, bool | int | float | str | bytes | PurePath):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return [value.dtype.str, value.shape, digest_sample(np.atleast_1d(value))]
    if isinstance(value, tuple):
        return [_describe(item, depth) for item in value]
    if isinstance(value, list | dict) and depth:
        items = value.items() if isinstance(value, dict) else value
        return [len(value), _describe(tuple(islice(items, _MOST_ITEMS)), depth - 1)]
    if isinstance(value, set | frozenset):
        return sorted(str(_describe(item, depth)) for item in value)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _describe(value.co_consts, depth)]
    if not depth or not callable(value) or isinstance(value, type):
        return None
    parts: tuple[Any, ...]
    if isinstance(value, functools.partial):
        parts = (value.func, value.args, tuple(sorted(value.keywords.items())))
    elif hasattr(value, "__func__"):
        parts = (value.__func__, _attributes(value.__self__))
    elif hasattr(value, "__code__"):
        defaults = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
        parts = (value.__code__, defaults, tuple(referred_to(value)))
    else:
        parts = (name_of(value), type(value).__call__, _attributes(value))
    return _describe(parts, depth - 1)


def _attributes(instance: Any) -> tuple[Any, ...]:
    return tuple(getattr(instance, "__dict__", {}).items())


def referred_to(function: Any) -> Iterator[Any]:
    """Yield the values of the outer names that a function reads and does not write."""
    code = function.__code__
    read, written = bytecode_internals.outer_names(code)
    yield from (function.__globals__.get(name) for name in read if name not in written)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name not in written:
            try:
                yield cell.cell_contents
            except ValueError:  # It is not assigned yet.
                yield None


def is_ours(module: object) -> bool:
    """Return whether a module of this name is Packhorse's."""
    return str(module).partition(".")[0] == "packhorse"


def is_users(module: object) -> bool:
    """Return whether a module is the user's, and not an installed library or Python's own."""
    if not isinstance(module, str) or is_ours(module):
        return module is None  # Code that was given to exec() has no module.
    if module == "__main__" or (found := sys.modules.get(module)) is None:
        return module.partition(".")[0] not in sys.modules or module == "__main__"
    path = getattr(found, "__dict__", {}).get("__file__")
    return isinstance(path, str) and path.endswith(".py") and not path.startswith(_installed())


@functools.cache
def _installed() -> tuple[str, ...]:
    """Return the folders of Python's own modules and of installed libraries."""
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    folders += [path for path in sys.path if str(path).endswith(("site-packages", "dist-packages"))]
    return tuple(os.path.join(folder, "") for folder in folders)
