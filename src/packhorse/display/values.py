"""Users' values as they are needed for looking at them: on the host, and of bounded length."""

import unicodedata
from typing import Any

import numpy as np

from packhorse.messages import redacted
from packhorse.util.arrays import Array


def on_host(array: Any) -> Array:
    """Return an array, or a tensor from any device, in NumPy. Floats that it lacks become float32."""
    if hasattr(array, "detach"):
        array = array.detach().cpu().to_dense()
        if array.is_floating_point() and array.element_size() < 4:
            array = array.float()
    return np.asarray(array)


def clip_text(value: str, most: int, lines: int = 12) -> str:
    """Return the start of a text, which does not end between a letter and its marks.

    >>> clip_text("abcdef", 4)
    'abcd...'
    """
    value = redacted(value[: most + 2000]) + value[most + 2000 :][:most]
    end = len("\n".join(value[:most].split("\n")[:lines]))
    if end >= len(value):
        return value
    while end > max(1, most - 8) and unicodedata.category(value[end]).startswith("M"):
        end -= 1
    return value[:end] + "..."
