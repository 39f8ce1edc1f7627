"""Notice when the user's program has changed since worker processes got their copy of it."""

import contextlib
import copy
import gc
import math
import mmap
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import is_
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from packhorse.messages import show
from packhorse.sources.code_names import is_users
from packhorse.sources.pillow_internals import is_undecoded
from packhorse.sources.randomness import state_of
from packhorse.util.hashing import digest_bytes, digest_sample
from packhorse.workers import torch_internals
from packhorse.workers.reach import SCALARS, Namespace, Reach
from packhorse.workers.serialization import Pickler

_QUICK_BYTES = 2 << 20
"""How much is compared before every batch. It takes about a tenth of a millisecond."""
_PROBE_BYTES, _ITEM_BYTES, _EQUAL_BYTES, _PICKLED_BYTES = 10_000, 400, 40, 10_000
"""The cost of a probe, and of an item that is compared in each of three ways, as bytes hashed."""
_PAUSE_FACTOR = 100
"""What is too large for that is compared after a pause of so many times what it took."""
_WHOLE_TENSOR_BYTES = 256 << 20
"""A larger tensor may be a mapped file, so it is known by its version and by samples."""
_PILLOW = ("PIL.Image", "PIL.ImageFile", "PIL.PngImagePlugin")
_NOT_COMPARED = ("packhorse", "__main__", "__mp_main__")

ModuleSettings = dict[str, dict[str, str]]


@dataclass(slots=True)
class _WatchedValues:
    """Some values of the user's program, each with its label, and the way to read them again."""

    labels: list[str]
    read: Callable[[], list[Any]]
    values: list[Any]

    def change(self) -> str | None:
        """Return the label of the first value that has changed, or None."""
        now = self.read()
        if len(now) != len(self.values):
            return self.labels[-1]
        if not all(map(is_, now, self.values)):
            for number, (new, old) in enumerate(zip(now, self.values, strict=True)):
                equal = type(new) is type(old) and type(new) in SCALARS and new == old
                if new is not old and not equal:
                    return self.labels[min(number, len(self.labels) - 1)]
        return None


class Snapshot:
    """A record of all that a job can read, against which later changes are found.

    Each comparison returns the name of a change, or None. A ``lasting`` snapshot is for workers that
    outlive a loop, and also has every module's settings.
    """

    def __init__(self, job: Any, *, lasting: bool = False) -> None:
        began, self.reach = time.perf_counter(), Reach(job)
        self.items = 0
        """How many items its long containers have."""
        self._quick: list[_WatchedValues] = []
        self._slow: list[_WatchedValues] = []
        room = _QUICK_BYTES
        for labels, read, cost in self._readers():
            fits = cost + _PROBE_BYTES <= room
            room -= (cost + _PROBE_BYTES) * fits
            (self._quick if fits else self._slow).append(_WatchedValues(labels, read, read()))
        self._generator_states = list(map(state_of, self.reach.generators))
        self._postpone(began)
        self.settings = module_settings() if lasting else {}
        self._surroundings_then = self._surroundings() if lasting else None

    def _readers(self) -> Iterator[tuple[list[str], Callable[[], list[Any]], int]]:
        """Yield the labels of each group of values to watch, a function that reads it, and its cost."""
        reach = self.reach
        pillow = [
            Namespace(f"{name}.", values, False, set(filter(str.isupper, values)), True)
            for name in _PILLOW
            if (values := getattr(sys.modules.get(name), "__dict__", None))
        ]
        for space in (*reach.namespaces, *pillow):
            names = [
                n for n in space.names if not space.foreign or type(space.values[n]) in SCALARS
            ]
            later = reach.names - space.values.keys() if space.open and not space.foreign else set()
            if names or later:
                labels = [*(f"{space.label}{name}" for name in names), f"{space.label}*"]
                yield (
                    labels,
                    partial(_named_values, space.values, names, later),
                    len(names) * _ITEM_BYTES,
                )
        for label, record in reach.records:
            yield [label], partial(gc.get_referents, record), 0
        for label, value in reach.containers:
            yield [label], partial(_items, value), len(value) * _ITEM_BYTES
        if reach.environment:
            yield ["os.environ"], lambda: [*chain(*os.environ.items())], 0
        for label, value in reach.tables:
            yield [label], partial(_digests_of, value), _cost_of(value)
        for label, value in sorted(reach.bulk, key=lambda pair: getattr(pair[1], "nbytes", 0)):
            if hasattr(value, "nbytes"):
                if _is_private(value):
                    yield [label], partial(_contents, value), value.nbytes
                continue
            self.items += len(value)
            kinds = set(map(type, items := _items(value)))
            if kinds == {tuple}:  # Such as the paths and classes of a folder of images.
                kinds = set(map(type, chain.from_iterable(items)))
            flat = all(kind in SCALARS or issubclass(kind, os.PathLike) for kind in kinds)
            if flat and type(value) in (list, dict, tuple, set, frozenset):
                yield [label], partial(_equals, value, copy.copy(value)), len(value) * _EQUAL_BYTES
            else:
                yield [label], partial(_pickle_digest, value), len(value) * _PICKLED_BYTES
            yield [label], partial(_length, value), 0

    def _postpone(self, began: float) -> None:
        """Put off the next slow comparison, in proportion to how long this one took."""
        now = time.perf_counter()
        self._due = now + _PAUSE_FACTOR * (now - began)

    def quick_change(self) -> str | None:
        """Compare settings, and small arrays and containers."""
        return next(filter(None, map(_WatchedValues.change, self._quick)), None)

    def slow_change(self, *, now: bool) -> str | None:
        """Compare all else, if it is asked for ``now`` or has not been done for a while."""
        if not self._slow or not (now or time.perf_counter() > self._due):
            return None
        began = time.perf_counter()
        found = next(filter(None, map(_WatchedValues.change, self._slow)), None)
        self._postpone(began)
        return found

    def has_drawn(self) -> bool:
        """Return whether one of the code's own generators has been drawn from."""
        return list(map(state_of, self.reach.generators)) != self._generator_states

    def is_current(self) -> bool:
        """Return whether workers that began with this snapshot may serve another loop."""
        if self._surroundings_then is None:
            return False
        if self.quick_change() or self.slow_change(now=True) or self.has_drawn():
            return False
        same_surroundings = self._surroundings_then == self._surroundings()
        return same_surroundings and not setting_difference(self.settings, module_settings())

    def _surroundings(self) -> list[Any]:
        """Return the environment, and the plain attributes that code may read by computed names."""
        spaces = [each.values for each in self.reach.namespaces if each.open and not each.foreign]
        plain = [{k: v for k, v in list(each.items()) if type(v) in SCALARS} for each in spaces]
        return [dict(os.environ), os.getcwd(), plain]


def _named_values(values: Any, names: list[str], later: set[str]) -> list[Any]:
    """Return the values of some names, and whether the names that were absent still are."""
    return [*map(values.get, names), values.keys().isdisjoint(later)]


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    return list.copy(container) if isinstance(container, list) else list(container)


def _length(container: Any) -> list[Any]:
    return [len(container)]


def _equals(container: Any, before: Any) -> list[Any]:
    """Compare a container with its copy. Unlike a walk, this writes to no page that forks share."""
    with contextlib.suppress(ValueError, RuntimeError):  # An item has become an array.
        return [container == before]
    return [False]


def _pickle_digest(container: Any) -> list[Any]:
    return [_digest(container)]


def _digests_of(table: Any) -> list[Any]:
    """Return digests of another library's table or image.

    A DataFrame's pickle depends on how pandas has grouped its columns, so they are taken apart.
    """
    if hasattr(table, "iloc") and table.ndim == 2:
        return [_digest(table.index), *(_digest((name, c.array)) for name, c in table.items())]
    if hasattr(table, "iloc"):
        return [_digest(table.index), _digest(table.array)]
    # To pickle an image that is still in its file would decode it.
    return [None if hasattr(table, "getbands") and is_undecoded(table) else _digest(table)]


def _cost_of(table: Any) -> int:
    """Estimate the cost of ``_digests_of``, as a number of bytes hashed."""
    if hasattr(table, "getbands"):
        return int(table.width * table.height * 4)
    rows, *others = getattr(table, "shape", None) or [sys.getsizeof(table) // 8]
    return int((rows * _EQUAL_BYTES + _PICKLED_BYTES) * math.prod(others))


def _is_private(array: Any) -> bool:
    """Return whether an array can change here without changing in a worker."""
    if not isinstance(array, np.ndarray):
        return bool(array.is_cpu and not array.is_sparse and not array.is_shared())
    while isinstance(array.base, np.ndarray):
        array = array.base
    return bool(array.flags.writeable) and not isinstance(array.base, mmap.mmap | memoryview)


def _contents(array: Any) -> list[Any]:
    """Return values that change whenever the contents of an array or a tensor do."""
    if not isinstance(array, np.ndarray):
        try:
            values = array.detach().numpy()
        except (TypeError, RuntimeError):  # NumPy lacks its type.
            return [torch_internals.times_changed(array)]
        if values.nbytes > _WHOLE_TENSOR_BYTES:
            return [torch_internals.times_changed(array), digest_sample(values)]
        return _contents(values)
    array = np.asarray(array)
    if isinstance(array.base, np.ndarray) and array.base.nbytes < array.nbytes:  # A broadcast.
        array = array.base
    array = array.T if array.flags.f_contiguous else array
    return [digest_bytes(array.tobytes() if array.dtype.hasobject else array)]


def _digest(value: Any, *, alike: bool = False) -> str:
    """Return a digest of a value's pickle. If ``alike``, equal values share it in every process."""
    total, buffers = xxhash.xxh3_64(), list[memoryview]()
    sink: Any = SimpleNamespace(write=total.update)
    pickler = pickle.Pickler(sink, 5) if alike else Pickler(sink, buffers, reopen_files=True)
    pickler.fast = alike
    try:
        pickler.dump(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)
    except Exception:
        return f"a {type(value).__name__}"
    for buffer in buffers:
        total.update(buffer)
    return f"a {type(value).__name__} with the digest {total.hexdigest()[:8]}"


def module_settings(skip: Any = ()) -> ModuleSettings:
    """Return the settings of each imported module that is not in ``skip``, as text.

    They are all that a module of the user's holds, and a library's plain values that are named in
    capitals or lie in a module for configuration.
    """
    found: ModuleSettings = {}
    for name, module in list(sys.modules.items()):
        if name in skip:
            continue
        values, package = dict(getattr(module, "__dict__", {})), name.partition(".")[0]
        texts = found.setdefault(name, {})
        if package in sys.stdlib_module_names or package in _NOT_COMPARED:
            continue
        if is_users(name):
            texts.update(_users_settings(values, name))
        elif "._" not in f".{name}":
            every = name.endswith(("config", "settings"))
            for key, value in values.items():
                if type(value) in SCALARS and key[:1] != "_" and (every or key.isupper()):
                    texts[key] = repr(value)
    with contextlib.suppress(KeyError, AttributeError):
        torch, found["torch"]["get_default_dtype()"] = sys.modules["torch"], ""
        found["torch"]["get_default_dtype()"] = str(torch.get_default_dtype())
        found["torch"]["distributed.is_initialized()"] = str(torch.distributed.is_initialized())
    return found


def _users_settings(values: Any, module: str, within: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name of each value in a module of the user's or in its classes, and its text."""
    for key, value in list(values.items()):
        if key.startswith(("__", "@", "_abc")) or isinstance(value, ModuleType):
            continue
        if type(value) is FunctionType:
            yield within + key, f"the function {value.__module__}.{value.__qualname__}"
        elif isinstance(value, type) and value.__module__ == module and not within:
            yield from _users_settings(vars(value), module, f"{key}.")
        else:
            short = type(value) in SCALARS and sys.getsizeof(value) < 100
            yield within + key, show(value) if short else _digest(value, alike=True)


def setting_difference(trainers: ModuleSettings, others: ModuleSettings) -> str | None:
    """Describe the first setting that differs in a module that both have, if there is one."""
    for module in trainers.keys() & others.keys():
        ours, theirs = trainers[module], others[module]
        names = ours.keys() | theirs.keys() if is_users(module) else ours.keys() & theirs.keys()
        for name in names:
            if (here := ours.get(name, "not set")) != (there := theirs.get(name, "not set")):
                return f"{module}.{name} is {here} in this process and {there} in a new one"
    return None
