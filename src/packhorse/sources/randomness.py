"""Random numbers for the user's code, which depend on the visit and never on the worker."""

import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from packhorse.arrays import Array, Ints
from packhorse.plan.keys import words_at
from packhorse.sources import twisters

T = TypeVar("T")


class _Seed(ISpawnableSeedSequence):
    """Words that are hashed already, which spares the 15 microseconds of a SeedSequence."""

    def __init__(self, words: Array) -> None:
        self._words = words
        self._parent: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        words: Array = self._words.view(dtype)
        return words[:n_words]

    def spawn(self, n_children: int) -> list[Any]:
        self._parent = self._parent or np.random.SeedSequence(self._words.tolist())
        return self._parent.spawn(n_children)


def generators(key: int, draws: Ints) -> list[np.random.Generator]:
    """One generator for each draw."""
    seeds = words_at(key, draws[:, None] * 4 + np.arange(4))
    return [np.random.Generator(np.random.PCG64(_Seed(seed))) for seed in seeds]  # type: ignore[arg-type]


def _torch_generator() -> Any:
    # Only the CPU's: torch.manual_seed would also visit every kind of accelerator.
    return getattr(sys.modules.get("torch"), "default_generator", None)


def save() -> tuple[Any, Any, Any]:
    """The global generators of ``random``, NumPy and torch. It must be followed by a ``restore``."""
    torch = _torch_generator()
    return twisters.save_python(), twisters.save_numpy(), torch and torch.get_state()


def restore(state: tuple[Any, Any, Any]) -> None:
    """Put back what ``save`` gave."""
    twisters.restore_python(state[0])
    twisters.restore_numpy(state[1])
    if state[2] is not None:
        _torch_generator().set_state(state[2])


def seeded(key: int, work: Callable[[], T], *, again: bool = True) -> T:
    """Do some work with the global generators seeded by ``key``, and put them back afterwards.

    If the work imports torch it is done once more, unless it can't be done ``again``.
    """
    torch, before = _torch_generator(), save()
    try:
        random.seed(key)
        np.random.seed(key & 0xFFFFFFFF)
        if torch is not None:
            # Other bits than NumPy's, since the two would otherwise give the same stream.
            torch.manual_seed(key >> 32)
        result = work()
    finally:
        restore(before)
    if again and torch is None and _torch_generator() is not None:
        return seeded(key, work)  # It has imported torch, and so has drawn from it unseeded.
    return result


def drawing(work: Callable[[], T]) -> tuple[T, bool]:
    """What some work gives, and whether it has drawn from a global generator."""
    before = snapshot()
    return work(), snapshot() != before


def snapshot() -> tuple[object, ...]:
    """Something that changes whenever a global generator is drawn from."""
    restore(state := save())
    return state[0], state[1], None if state[2] is None else state[2].numpy().tobytes()
