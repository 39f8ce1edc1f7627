"""Find what the user's code can read: the objects, globals and attributes that a job leads to.

The walk follows the names that the user's functions mention. So a setting that a map reads is found,
and a counter of steps that only lies beside it is not. A library's object is taken whole, because
the library's code is not read.
"""

import argparse
import array
import functools
import gc
import io
import logging
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from packhorse.sources import bytecode_internals
from packhorse.sources.code_names import is_ours, is_users
from packhorse.sources.randomness import is_own_generator

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MOST_OBJECTS = 20_000
_MOST_ITEMS, _MOST_INSTANCES = 256, 4096
"""A longer container is not walked. One of instances, such as datasets, may be longer."""

_IMPLICIT_METHODS = (
    "__call__",
    "__getattr__",
    "__getitem__",
    "__getitems__",
    "__iter__",
    "__len__",
    "__next__",
)
_LEAF_TYPES = (
    CodeType,
    FrameType,
    io.IOBase,
    logging.Filterer,
    np.dtype,
    np.generic,
    os.PathLike,
    range,
)
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)


@dataclass
class Namespace:
    """The attributes of an object, or the globals of a function, and those that the code reads."""

    label: str
    values: Any
    open: bool = True
    """Whether any name that the user's code mentions counts, and not only those in ``names``."""
    names: set[str] = field(default_factory=set)
    foreign: bool = False
    """Whether it is a library's module, in which only settings and other modules are followed."""


class Reach:
    """The objects of the user's program that a job can read, found by following its references.

    They are listed by kind, the nearest first. Most lists pair each object with a label for messages.
    """

    def __init__(self, job: Any) -> None:
        self.namespaces: list[Namespace] = []
        self.containers: list[tuple[str, Any]] = []
        self.bulk: list[tuple[str, Any]] = []
        """Arrays, tensors, and the containers that are too long to walk."""
        self.tables: list[tuple[str, Any]] = []
        """Other libraries' data, such as pandas' tables and Pillow's images, which can't be walked."""
        self.environment = False
        """Whether the code reads environment variables."""
        self.records: list[tuple[str, Any]] = []
        """Closures' cells and instances with slots."""
        self.generators: list[Any] = []
        self.iterators = False
        """Whether there is an iterator, whose position can't be seen."""
        self.running: list[str] = []
        """Threads and subprocesses, which a fork would lose or share."""
        self.names = set(_IMPLICIT_METHODS)
        self._seen: dict[int, Any] = {}
        self._queue: deque[tuple[str, Any, bool]] = deque([("the data", job, True)])
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        while self._queue and len(self._seen) < _MOST_OBJECTS:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._follow_names()

    def _add(self, label: str, values: Iterable[Any], private: bool = False) -> None:
        """Queue values. What is ``private`` to a library may change by itself, and is not listed."""
        self._queue.extend((label, each, private) for each in values if type(each) not in SCALARS)

    def _follow_names(self) -> None:
        """Queue the attributes that have a name which the user's code has been seen to mention."""
        for space in self.namespaces:
            if space.open:
                self._read(space, (space.values.keys() & self.names) - space.names)

    def _read(self, space: Namespace, names: Iterable[str]) -> None:
        for name in sorted(names):
            value = space.values.get(name)
            if not space.foreign or type(value) is ModuleType:
                self._add(f"{space.label}{name}", [value])
            if not space.foreign or type(value) in SCALARS:
                space.names.add(name)
        if space.foreign:
            self._queue = deque(each for each in self._queue if id(each[1]) not in self._seen)

    def _visit(self, label: str, value: Any, private: bool) -> None:
        """Put a value in the list for its kind, and queue what it leads to."""
        if id(value) in self._seen:
            return
        self._seen[id(value)], kind = value, type(value)
        if issubclass(kind, _LEAF_TYPES):
            return
        if issubclass(kind, (np.ndarray, self._tensor)):
            self.bulk.append((label, value))
        elif _is_table(kind):
            if not private:
                self.tables.append((label, value))
        elif is_own_generator(value):
            self.generators.append(value)
        elif issubclass(kind, threading.Thread | subprocess.Popen):
            is_thread = isinstance(value, threading.Thread)
            if (value.is_alive() if is_thread else value.poll() is None) and not private:
                self.running.append(label)
        elif issubclass(kind, ModuleType):
            self._module(value)
        elif issubclass(kind, type):
            self._class(value)
        elif kind is FunctionType:
            self._function(value, label)
        elif kind is MethodType and is_users(getattr(value.__func__, "__module__", None)):
            self._add(label, [value.__func__])
            self._instance(label, value.__self__, private=False, whole=False)
        elif kind is MethodType or kind is functools.partial:
            self._add(label, gc.get_referents(value), private)
        else:
            if issubclass(kind, _CONTAINERS):
                self._container(label, value, private)
            if kind not in _CONTAINERS:
                self._instance(label, value, private, whole=True)

    def _module(self, module: ModuleType) -> None:
        name = str(vars(module).get("__name__"))
        if not is_ours(name):
            self.namespaces.append(Namespace(f"{name}.", vars(module), foreign=not is_users(name)))

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base is kind and is_users(kind.__module__):
                self.namespaces.append(Namespace(f"{kind.__name__}.", vars(kind)))
            elif is_users(base.__module__):
                self._add("", [base])

    def _function(self, function: FunctionType, label: str) -> None:
        users = is_users(function.__globals__.get("__name__"))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:  # A library's wrapper may hold a function of the user's.
            if users:
                self.records.append((name, cell))
            self._add(name, gc.get_referents(cell), private=not users)
        if users:
            attributes, globals_, imported = bytecode_internals.names_by_kind(function.__code__)
            self.names |= attributes
            self.environment |= not {"environ", "getenv"}.isdisjoint(attributes | globals_)
            self._add(label, [function.__defaults__, function.__kwdefaults__])
            self._add(label, map(sys.modules.get, imported))
            self.namespaces.append(space := Namespace("", function.__globals__, open=False))
            self._read(space, globals_)

    def _container(self, label: str, value: Any, private: bool) -> None:
        base: Any = next(base for base in _CONTAINERS if isinstance(value, base))
        items = dict.values(value) if base is dict else base.__iter__(value)
        size, first = base.__len__(value), next(iter(items), None)
        if size <= (_MOST_INSTANCES if hasattr(first, "__dict__") else _MOST_ITEMS):
            self._add(label, [first, *items], private)
            if not private and base not in (tuple, frozenset):
                self.containers.append((label, value))
        elif not private:
            self.bulk.append((label, value))

    def _instance(self, label: str, value: Any, private: bool, whole: bool) -> None:
        kind = type(value)
        users = is_users(kind.__module__)
        self.iterators |= isinstance(value, Iterator) and not private
        self._add(label, [kind])
        if is_ours(kind.__module__):
            self._add(label, _state_of(value), private=True)
            return
        try:
            values = object.__getattribute__(value, "__dict__")
        except AttributeError:
            if users:
                self.records.append((label, value))
            self._add(label, gc.get_referents(value), private=not users)
            return
        space = Namespace(f"{kind.__name__}.", values)
        self.namespaces.append(space)
        libraries = [
            base
            for base in kind.__mro__
            if not is_users(base.__module__)
            and "__init__" in vars(base)
            and base not in (object, argparse.Namespace, SimpleNamespace, *_CONTAINERS)
        ]
        if whole and libraries:
            if users:  # The library calls the methods that the user has overridden.
                overridden = set(vars(kind)) & set(chain(*map(vars, libraries)))
                self.names |= overridden - {"__init__"}
            self._read(space, [name for name in list(values) if not str(name).startswith("_")])
            self._add(label, list(values.values()), private=True)


def _is_table(kind: type) -> bool:
    """Return whether a library's type holds data outside its attributes that can change in place."""
    package = kind.__module__.partition(".")[0]
    if package in ("pandas", "polars", "xarray", "PIL"):
        return hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")
    return issubclass(kind, array.array | bytearray)


def _state_of(value: Any) -> list[Any]:
    """Return what one of Packhorse's objects holds, without the caches that its pickle leaves out."""
    try:
        reduced = value.__reduce_ex__(5)
    except Exception:
        return gc.get_referents(value)
    return list(reduced[1:3]) if isinstance(reduced, tuple) else []
