"""What can be told from series of values. Equality counts only where chance can't explain it."""

import numpy as np

from packhorse.util.arrays import Ints

FEWEST = 8
"""Fewer rows than this are no evidence of anything."""
_RUN = 16


def distinct(values: Ints) -> int:
    """How many different values there are."""
    return len(np.unique(values))


def names_rows(values: Ints) -> bool:
    """Whether most values are different, as ids, texts and random floats are, and labels are not."""
    return distinct(values) >= max(FEWEST, 0.6 * len(values))


def telling(values: Ints) -> bool:
    """The same, or else whether few values come in an order that has no pattern."""
    if names_rows(values):
        return True
    if len(values) < 3 * _RUN:
        return False
    runs = np.lib.stride_tricks.sliding_window_view(values[:2000], _RUN)
    return len(np.unique(runs, axis=0)) >= 0.9 * len(runs)


def alike(first: Ints, second: Ints) -> bool:
    """Whether two series are the same as far as both go, and that means something."""
    size = min(len(first), len(second))
    return np.array_equal(first[:size], second[:size]) and telling(first[:size])


def scrambled(values: Ints) -> bool:
    """Whether numbers come in no simple order, such as counting, or taking turns among workers."""
    if len(values) < FEWEST:
        return False
    jumps = np.diff(np.argsort(values, kind="stable"))
    return distinct(jumps) >= max(5, 0.3 * len(values))


def moved(first: Ints, second: Ints) -> bool:
    """Whether the second series has the values of the first, in other places."""
    size = min(len(first), len(second))
    elsewhere = np.isin(second[:size], first) & (first[:size] != second[:size])
    return names_rows(first) and bool(elsewhere.mean() > 0.5)
