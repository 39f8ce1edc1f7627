"""The arithmetic of token windows."""

import numpy as np

from packhorse import checks
from packhorse.arrays import Ints


def window_count(tokens: int, length: int, stride: int | None = None) -> int:
    """Count the complete windows in a run of tokens. ``stride`` defaults to ``length``.

    A window's targets are its inputs moved on by one, so it spans ``length + 1`` tokens.

    >>> window_count(10, length=4, stride=2)
    3
    """
    tokens = checks.whole("tokens", tokens, least=0)
    length = checks.whole("length", length)
    stride = length if stride is None else checks.whole("stride", stride)
    return int(counts(np.array([tokens]), length, stride, pad=False)[0])


def counts(tokens: Ints, length: int, stride: int, pad: bool) -> Ints:
    """The number of windows in each run. ``pad`` adds one where it would hold a new target."""
    complete = np.maximum(0, 1 + (tokens - (length + 1)) // stride)
    if not pad:
        return complete
    reached = np.where(complete > 0, (complete - 1) * stride + length + 1, 0)
    padded: Ints = complete + ((reached < tokens) & (complete * stride + 1 < tokens))
    return padded


def covered(tokens: Ints, windows: Ints, length: int, stride: int) -> Ints:
    """How many tokens of each run are in one of its windows, as input or as target."""
    last = np.minimum(length + 1, tokens - (windows - 1) * stride)
    return np.where(windows > 0, (windows - 1) * min(stride, length + 1) + last, 0)
