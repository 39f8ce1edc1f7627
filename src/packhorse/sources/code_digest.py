"""The settings that a user's function or dataset reads, as part of a cache key.

Of an object it takes only the attributes that the code names. So ``args.n`` counts, and the
``args.output_dir`` that is new in every run does not. What the code writes to is no setting.

Packhorse's own classes, code and private attributes never count, as a release may change them. An
object of Packhorse's that holds data says what stands for it, in a method ``_contents``.
"""

import contextlib
import enum
import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from datetime import date, timedelta
from numbers import Number
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import msgspec
import numpy as np

from packhorse.sources import bytecode_internals
from packhorse.sources.code_names import is_ours, is_users
from packhorse.util.arrays import as_numpy
from packhorse.util.hashing import digest, digest_array, digest_bytes

_DEEPEST, _MOST_ITEMS = 16, 1000
_PLAIN = (str, bytes, Number, PurePath, range, date, timedelta, enum.Enum, np.dtype, type(None))
_CALLED = {"__call__", "__getitem__", "__getitems__", "__getattr__", "__wrapped__", "forward"}
_PACKAGE = PurePath(__file__).parents[1]
_asked: ContextVar[tuple[int, ...]] = ContextVar("asked", default=())
"""The ids of the objects whose contents are being found."""


def digest_settings(value: Any) -> str:
    """Digest an object, the user's code that it reaches, and the values that this code reads.

    >>> from argparse import Namespace
    >>> def key(**options):
    ...     args = Namespace(**options)
    ...     return digest_settings(lambda row: row * args.n)
    >>> key(n=1, out="a") == key(n=1, out="b") != key(n=2, out="a")
    True
    """
    walk = _Walk()
    while True:  # Code that is found late may name attributes of an object that was passed early.
        known = len(walk.read), len(walk.written)
        walk.done.clear()
        found = walk.describe(value, 0)
        if known == (len(walk.read), len(walk.written)):
            return digest(found)


class _Walk:
    def __init__(self) -> None:
        self.read, self.written = set(_CALLED), set[str]()
        # Each value is kept beside its description, so that no other gets its id.
        self.done: dict[int, tuple[Any, Any]] = {}
        self._data: dict[int, tuple[Any, Any]] = {}
        self._contents: dict[int, object] = {}

    def describe(self, value: Any, depth: int) -> Any:
        if issubclass(type(value), _PLAIN):
            return repr(value)
        if id(value) not in self._data:
            self._data[id(value)] = value, _as_data(value)
        if (data := self._data[id(value)][1]) is not None or depth > _DEEPEST:
            return data
        if id(value) not in self.done:
            self.done[id(value)] = value, None
            parts: list[Any] = []
            with contextlib.suppress(Exception):  # A proxy may raise anything when it is looked at.
                parts.extend(self.describe(part, depth + 1) for part in self._parts(value, depth))
            order = sorted(map(str, parts)) if issubclass(type(value), set | frozenset) else parts
            name = "packhorse" if is_ours(type(value).__module__) else type(value).__name__
            self.done[id(value)] = value, digest(name, order)
        return self.done[id(value)][1]

    def _parts(self, value: Any, depth: int) -> Iterator[Any]:
        if isinstance(value, dict | list | tuple | set | frozenset | np.ndarray):
            yield from _items(value)
        if isinstance(value, CodeType):
            yield from (value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType | BuiltinMethodType):
            yield from (getattr(value, "__func__", value.__name__), value.__self__)
        elif isinstance(value, property | staticmethod | classmethod | functools.cached_property):
            yield from (getattr(value, name, None) for name in ("fget", "__func__", "func"))
        elif isinstance(value, FunctionType):
            yield value.__name__
            # By its file, as a wrapper of the user's may have taken one of our modules' names.
            ours = PurePath(value.__code__.co_filename).is_relative_to(_PACKAGE)
            if is_users(value.__module__) or (depth < 2 and not ours):
                yield from self._function(value)
            yield vars(value).get("__wrapped__")
        elif isinstance(value, ModuleType | type):
            yield value.__name__
            if is_users(value.__name__ if isinstance(value, ModuleType) else value.__module__):
                yield from self._attributes(value)
        elif isinstance(value, re.Pattern):
            yield from (value.pattern, value.flags)
        elif type(value).__module__ != "builtins":
            yield from self._attributes(value)
            if is_ours(_module_of(type(value), "_contents")):
                if id(value) not in self._contents:
                    self._contents[id(value)] = _contents_of(value)
                yield self._contents[id(value)]

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        read, written = bytecode_internals.read_and_written(code)
        self.read |= read
        self.written |= written
        outer = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
        loaded = bytecode_internals.globals_in(code) | set(code.co_freevars)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                outer[name] = cell.cell_contents
        yield from (code, function.__defaults__, function.__kwdefaults__)
        yield from (outer[name] for name in sorted(outer.keys() & loaded - self.written))

    def _attributes(self, value: Any) -> Iterator[Any]:
        """Yield the attributes that the code names. No property is run, as it may do anything."""
        kind, names = type(value), self.read
        own = {} if isinstance(value, type) else getattr(value, "__dict__", {})
        classes = value.__mro__ if isinstance(value, type) else kind.__mro__
        if isinstance(value, Mapping):  # Such as the configuration objects of Hydra.
            for name in sorted(names) if not isinstance(value, dict) else ():
                with contextlib.suppress(Exception):
                    yield (name, value[name]) if name in value else None
        elif hasattr(kind, "__len__") and not is_users(home := _module_of(kind, "__getitem__")):
            # A library's dataset, whose code is not looked into.
            names = names | {name for name in own if not (is_ours(home) and name.startswith("_"))}
        for name in sorted(names - self.written):
            if name in own:
                yield from (name, own[name])
                continue
            # Every class that has the name counts, since a method may call super().
            for base in (base for base in classes if name in vars(base)):
                found = vars(base)[name]
                if inspect.ismemberdescriptor(found) and not name.startswith("__"):
                    yield from (name, getattr(value, name, None))
                elif is_users(base.__module__):
                    yield from (name, found)


def _contents_of(value: Any) -> object:
    # After ``data = data.map(function)``, a function that names ``data`` is part of its contents.
    if id(value) in _asked.get():
        return None
    before = _asked.set((*_asked.get(), id(value)))
    try:
        return value._contents()
    finally:
        _asked.reset(before)


def _as_data(value: Any) -> str | None:
    """Digest an array, a table or a long container of plain values. Return None for anything else."""
    library = str(type(value).__module__).partition(".")[0]
    with contextlib.suppress(Exception):  # What can't be hashed at once is gone through.
        if library == "pandas" and hasattr(value, "iloc"):
            hashes = sys.modules["pandas"].util.hash_pandas_object(value).to_numpy()
            return digest(digest_bytes(hashes), list(map(str, getattr(value, "columns", ()))))
        tensor = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
        if tensor or isinstance(value, np.ndarray | np.generic):
            array = np.atleast_1d(as_numpy(value))
            if not array.dtype.hasobject:
                return digest(array.dtype.str, array.shape, digest_array(array))
        elif isinstance(value, dict | list | tuple | set | frozenset) and len(value) > _MOST_ITEMS:
            items = sorted(value.items()) if isinstance(value, dict) else value
            return digest_bytes(_encode(items))
    return None


def _as_plain(value: Any) -> Any:
    if isinstance(value, np.generic | PurePath):
        return str(value)
    if (data := _as_data(value)) is None:
        raise TypeError
    return data


_encode = msgspec.msgpack.Encoder(enc_hook=_as_plain, order="deterministic").encode


def _items(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        value = value.reshape(-1)
    items = list(value.items() if isinstance(value, dict) else value)
    whole = isinstance(value, set | frozenset)  # It has no order by which to choose some.
    return [len(items), *(items if whole else items[:: -(-len(items) // _MOST_ITEMS) or 1])]


def _module_of(kind: type, name: str) -> str:
    """Return the module of the class that gives a method, or the user's if no class does."""
    return next((base.__module__ for base in kind.__mro__ if name in vars(base)), "__main__")
