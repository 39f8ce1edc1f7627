"""Copy a row, so that a map may change it in place without changing the source that holds it."""

import contextlib
import copy
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from packhorse.sources.pillow_internals import is_undecoded, reopened

_UNCHANGING = {type(None), bool, int, float, str, bytes}


def own_copy(value: Any, *, objects: bool = True) -> Any:
    """Copy a row's containers, arrays and images, and with ``objects`` its other objects too.

    An object that another object refers to, such as a tokenizer, is taken to be shared on purpose.
    """
    kind: Any = type(value)
    if kind in _UNCHANGING:
        return value
    if kind is dict:
        return {key: own_copy(item, objects=objects) for key, item in value.items()}
    if kind is list and set(map(type, value)) <= _UNCHANGING:
        return value.copy()
    if kind is tuple or kind is list:
        return kind([own_copy(item, objects=objects) for item in value])
    if isinstance(value, np.ndarray):
        return copy.deepcopy(value) if value.dtype.hasobject else value.copy()
    if hasattr(kind, "clone"):
        return value.clone()
    if hasattr(kind, "getbands"):
        return _image_copy(value)
    if kind in (set, bytearray) or hasattr(kind, "iloc"):
        return value.copy()
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(own_copy(tuple(value), objects=objects))
    # A second object with a finalizer would close what the first still needs.
    plain = objects and not hasattr(kind, "__del__") and not callable(value)
    if isinstance(value, MutableMapping | list) or hasattr(kind, "__dataclass_fields__") or plain:
        with contextlib.suppress(TypeError):  # It holds something that can't be copied.
            return _object_copy(value)
    return value


def _object_copy(value: Any) -> Any:
    if (fresh := copy.copy(value)) is value:
        return value
    if isinstance(value, dict):
        dict.update(fresh, own_copy(dict(value)))
    elif isinstance(value, list):
        list.__init__(fresh, own_copy(list(value)))
    for name in [*getattr(fresh, "__dict__", ()), *getattr(fresh, "__dataclass_fields__", ())]:
        object.__setattr__(fresh, name, own_copy(getattr(value, name), objects=False))
    return fresh


def _image_copy(image: Any) -> Any:
    """Copy an image. One that is not decoded yet, or has several frames, is opened again instead."""
    if is_undecoded(image) or getattr(image, "is_animated", False):
        with contextlib.suppress(OSError, AttributeError, ValueError, EOFError):
            fresh = reopened(image)
            if (fresh.size, fresh.mode) == (image.size, image.mode):
                return fresh
    fresh = image.copy()
    fresh.format, fresh.filename = image.format, getattr(image, "filename", "")
    return fresh
