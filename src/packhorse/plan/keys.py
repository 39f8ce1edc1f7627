"""The planner's own random numbers: 64-bit keys from the SplitMix64 mixing function."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

Words = npt.NDArray[np.uint64]

_MASK = 2**64 - 1
_STEP = 0x9E3779B97F4A7C15


def _mix(word: Any) -> Any:
    """Mix an int, or each of an array of words."""
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB & _MASK
    return word ^ (word >> 31)


def derive(seed: int, stage: str, *numbers: int) -> int:
    """Return the key for one use of a seed. The parts are hashed in turn, so none can offset another.

    >>> derive(0, "shuffle", 1) == derive(1, "shuffle", 0)
    False
    """
    key = _stage_key(seed, stage)
    for number in numbers:
        key = _mix(((key + _STEP) ^ number) & _MASK)
    return key


@functools.lru_cache(maxsize=64)
def _stage_key(seed: int, stage: str) -> int:
    key = 0
    for part in (seed, len(stage), *stage.encode()):
        key = _mix(((key + _STEP) ^ part) & _MASK)
    return key


def words(key: int, count: int) -> Words:
    """Return the first ``count`` random words of a key. All differ, as every step can be undone."""
    return words_at(key, np.arange(count))


def words_at(key: int, positions: npt.NDArray[np.int64]) -> Words:
    """Return the random words of a key at the given positions."""
    mixed: Words = _mix(_mix((positions + 1).view(np.uint64) * _STEP) ^ key)
    return mixed
