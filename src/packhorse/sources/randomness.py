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


def seeded(key: int, work: Callable[[], T], *, repeatable: bool = True) -> T:
    """Do some work with the global generators of ``random``, NumPy and torch seeded by ``key``.

    They are put back afterwards. Work that imports torch has drawn from it unseeded, and is done
    again if it is ``repeatable``.
    """
    torch = _torch_generator()
    python_state, numpy_state = twisters.save_python(), twisters.save_numpy()
    torch_state = None if torch is None else torch.get_state()
    try:
        random.seed(key)
        np.random.seed(key & 0xFFFFFFFF)
        if torch is not None:
            # Other bits than NumPy's, since the two would otherwise give the same stream.
            torch.manual_seed(key >> 32)
        result = work()
    finally:
        twisters.restore_python(python_state)
        twisters.restore_numpy(numpy_state)
        if torch is not None:
            torch.set_state(torch_state)
    if torch is None and repeatable and _torch_generator() is not None:
        return seeded(key, work)
    return result


def snapshot() -> tuple[object, ...]:
    """Something that changes whenever a global generator is drawn from."""
    torch, numpy_state = _torch_generator(), twisters.save_numpy()
    twisters.restore_numpy(numpy_state)
    torch_state = None if torch is None else torch.get_state().numpy().tobytes()
    return twisters.save_python(), numpy_state, torch_state
