"""The arithmetic of token windows."""

import numpy as np

from packhorse.util import checks
from packhorse.util.arrays import Ints


def window_count(tokens: int, length: int, stride: int | None = None) -> int:
    """Count the complete windows in a run of tokens.

    A window's targets are its inputs moved on by one, so it spans `length + 1` tokens.

    Args:
        tokens: The number of tokens.
        length: The inputs in a window.
        stride: The distance between windows, by default `length`.

    Example:
        >>> window_count(10, length=4, stride=2)
        3
    """
    tokens = checks.whole("tokens", tokens, least=0)
    length = checks.whole("length", length)
    stride = length if stride is None else checks.whole("stride", stride)
    return int(counts(np.array([tokens]), length, stride)[0])


def counts(tokens: Ints, length: int, stride: int, pad_span: int | None = None) -> Ints:
    """Return the number of windows in each run of tokens.

    With ``pad_span``, the number of tokens that a window uses, there is one more wherever it would
    hold a new token and a label.
    """
    complete = np.maximum(0, 1 + (tokens - (length + 1)) // stride)
    if pad_span is None:
        return complete
    reached = np.where(complete > 0, (complete - 1) * stride + pad_span, 0)
    padded: Ints = complete + ((reached < tokens) & (complete * stride + 1 < tokens))
    return padded


def covered(tokens: Ints, windows: Ints, span: int, stride: int) -> Ints:
    """Return how many tokens of each run are in one of its windows, each of which uses ``span``."""
    last = np.minimum(span, tokens - (windows - 1) * stride)
    return np.where(windows > 0, (windows - 1) * min(stride, span) + last, 0)
