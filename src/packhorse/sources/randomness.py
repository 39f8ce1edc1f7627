"""Random numbers for the user's code, which depend on the visit and never on the worker."""

import ctypes
import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from packhorse.arrays import Array, Ints
from packhorse.plan.keys import words_at

T = TypeVar("T")

_legacy: Any = np.random  # Its type stubs lack two public functions.
_MERSENNE_BYTES = 625 * 4
"""NumPy's ``mt19937_state``: 624 words and a position."""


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


def _numpy_snapshot() -> Any:
    """The bit generator's state. ``get_state`` would take 50 microseconds, and this takes one."""
    bits = _legacy.get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return repr(bits.state)
    return ctypes.string_at(bits.ctypes.state_address, _MERSENNE_BYTES)


def _hold_numpy() -> Callable[[], object]:
    """A function that puts NumPy's global generator back as it is now."""
    bits = _legacy.get_bit_generator()
    if type(bits) is not np.random.MT19937:
        state = np.random.get_state(legacy=False)
        return lambda: np.random.set_state(state)
    before = _numpy_snapshot()
    # Normals are made in pairs. If this one moves no bits, it is one that was being kept.
    normal = np.random.standard_normal()
    if _numpy_snapshot() == before:
        words = np.frombuffer(before, np.uint32)
        return lambda: np.random.set_state(("MT19937", words[:-1], int(words[-1]), 1, normal))

    def restore() -> None:
        _legacy.set_bit_generator(bits)  # Forgets any normal that is being kept.
        ctypes.memmove(bits.ctypes.state_address, before, _MERSENNE_BYTES)

    return restore


def _torch_generator() -> Any:
    # Only the CPU's: torch.manual_seed would also visit every kind of accelerator.
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seeded(key: int, work: Callable[[], T], *, repeatable: bool = True) -> T:
    """Do some work with the global generators of ``random``, NumPy and torch seeded by ``key``.

    They are put back afterwards. Work that imports torch has drawn from it unseeded, and is done
    again if it is ``repeatable``.
    """
    torch = _torch_generator()
    python_state, restore_numpy = random.getstate(), _hold_numpy()
    torch_state = None if torch is None else torch.get_state()
    try:
        random.seed(key)
        np.random.seed(key & 0xFFFFFFFF)
        if torch is not None:
            # Other bits than NumPy's, since the two would otherwise give the same stream.
            torch.manual_seed(key >> 32)
        result = work()
    finally:
        random.setstate(python_state)
        restore_numpy()
        if torch is not None:
            torch.set_state(torch_state)
    if torch is None and repeatable and _torch_generator() is not None:
        return seeded(key, work)
    return result


def snapshot() -> tuple[object, ...]:
    """Something that changes whenever a global generator is drawn from."""
    torch = _torch_generator()
    torch_state = None if torch is None else torch.get_state().numpy().tobytes()
    return random.getstate(), _numpy_snapshot(), torch_state
