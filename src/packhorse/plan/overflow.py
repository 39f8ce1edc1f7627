"""The overflow rule: what becomes of a row that is longer than a limit, and how its loss is counted."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from packhorse.util.arrays import Ints

OVERFLOWS = ("split", "truncate", "drop", "error")

LeftOut: TypeAlias = Counter[str]
"""Counts of ``dropped_rows``, ``truncated_rows``, ``empty_rows`` and ``dropped_tokens``."""


def kept_lengths(lengths: Ints, limit: int, rule: str) -> Ints:
    """Return how much of each row a rule keeps. A row that is split, or is an error, loses nothing.

    >>> [kept_lengths(np.array([3, 9]), 4, rule).tolist() for rule in ("split", "truncate", "drop")]
    [[3, 9], [3, 4], [3, 0]]
    """
    if rule == "truncate":
        return np.minimum(lengths, limit)
    return lengths * (lengths <= limit) if rule == "drop" else lengths


def count_lost(whole: Ints, kept: Ints) -> LeftOut:
    """Count what some rows that are over a limit lose, from their lengths before and after.

    >>> dict(count_lost(np.array([9, 6, 7]), np.array([4, 0, 7])))
    {'truncated_rows': 1, 'dropped_rows': 1, 'dropped_tokens': 11}
    """
    return Counter(
        truncated_rows=int(np.count_nonzero((kept > 0) & (kept < whole))),
        dropped_rows=int(np.count_nonzero(kept == 0)),
        dropped_tokens=int((whole - kept).sum()),
    )


def first_too_long(parts: Iterable[tuple[int, Ints]], limit: int) -> tuple[int, int] | None:
    """Return the number and the length of the row that the rule "error" refuses, if there is one.

    Each of ``parts`` is the number of a row, and the lengths from that row on.
    """
    for start, lengths in parts:
        if (long := np.flatnonzero(lengths > limit)).size:
            return start + int(long[0]), int(lengths[long[0]])
    return None
