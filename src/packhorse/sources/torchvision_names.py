"""Knowing torchvision's transforms by their names, so as never to import it."""

import functools
import re
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from packhorse.sources.code_names import is_users, referred_to

_GEOMETRIC = re.compile(
    "(?i)flip|crop|resize|rotat|affine|perspective|elastic|pad|zoom|scalejitter|shortestsize"
    "|augment|augmix"
)
_MOVING = re.compile("flip(lr|ud)?|mirror|rot(ate|90)|FLIP_[A-Z_]+|ROTATE_180")
"""The names in Pillow and NumPy of what moves pixels and may keep an image's size."""
_FIRST_VERSION = ("torchvision.transforms.transforms", "torchvision.transforms.autoaugment")
_MOST_PARTS = 10_000


def is_transform(function: Any) -> bool:
    """Return whether a function is one of torchvision's transforms."""
    return bool(_library_classes(function))


def takes_only_images(function: Any) -> bool:
    """Return whether a transform begins with one of torchvision's v1, which can't take a dict."""
    steps = getattr(function, "transforms", None) if _library_classes(function) else None
    if type(function).__name__ == "Sequential" and isinstance(function, Iterable):
        steps = function
    if isinstance(steps, Iterable):
        return takes_only_images(next(iter(steps), None))
    return type(function).__module__ in _FIRST_VERSION and type(function).__name__ != "Lambda"


def find_geometric(function: Any) -> str | None:
    """Name what moves pixels in torchvision, Pillow or NumPy, if a function is, holds or calls it."""
    for value in _reached(function):
        names = [*filter(_GEOMETRIC.search, _library_names(value))]
        if isinstance(value, FunctionType):
            used = value.__code__.co_names if is_users(value.__module__) else [value.__name__]
            names += filter(_MOVING.fullmatch, used)
        if names:
            return names[0]
    return None


def may_name(function: Any, column: str) -> bool:
    """Return whether a function, or code of the user's that it calls, spells a column's name."""
    functions = (each for each in _reached(function) if isinstance(each, FunctionType))
    constants = (value for each in functions for value in each.__code__.co_consts)
    return any(column in (value if type(value) is tuple else (value,)) for value in constants)


def _reached(function: Any) -> Iterator[Any]:
    """Yield a function, and all that it holds or may call."""
    waiting, seen = [function], dict[int, Any]()
    while waiting and len(seen) < _MOST_PARTS:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            yield value
            waiting += _parts(value)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] == "torchvision"


def _library_classes(value: Any) -> list[str]:
    kind = value if isinstance(value, type) else type(value)
    return [base.__name__ for base in kind.__mro__ if _is_library(base.__module__)]


def _library_names(value: Any) -> list[str]:
    if isinstance(value, FunctionType):
        return [value.__name__] * _is_library(value.__module__)
    return _library_classes(value)


def _parts(value: Any) -> list[Any]:
    """Return what a value may call."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(filter(callable, items)) if len(value) < _MOST_PARTS else []
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        if not is_users(value.__module__):
            return []
        found, names = [value.__defaults__, *referred_to(value)], value.__code__.co_names
        # The list grows, so that `transforms.functional.hflip` is followed to its end.
        for each in found:
            if isinstance(each, ModuleType) and _is_library(each.__name__):
                named = (vars(each)[name] for name in names if name in vars(each))
                found += [part for part in named if not any(part is old for old in found)]
        return found
    if not callable(value) or isinstance(value, type):
        return []
    methods = (getattr(type(value), name, None) for name in ("__call__", "forward"))
    return [*methods, *getattr(value, "__dict__", {}).values()]
