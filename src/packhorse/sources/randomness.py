"""Random numbers for the user's code, which depend on the visit and never on the worker."""

import os
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from packhorse.plan.keys import derive, words_at
from packhorse.sources import random_internals
from packhorse.util.arrays import Array, Ints
from packhorse.util.hashing import digest_bytes

T = TypeVar("T")
_PATIENCE_SECONDS = 10.0


class _Turns:
    """The lock by which threads take turns in code that has seeded the global generators.

    A thread whose turn outlasts another's patience may be waiting for that very one, so it is not
    waited for again.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holder = threading.current_thread()
        self._slow: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def take(self, wait: bool = True) -> bool:
        """Begin a turn. If the result is true, it must be given back."""
        if not self._lock.acquire(False):
            if not wait or (holder := self._holder) in self._slow:
                return False
            if not self._lock.acquire(timeout=_PATIENCE_SECONDS):
                self._slow.add(holder)
                return False
        self._holder = threading.current_thread()
        return True

    def give_back(self) -> None:
        self._lock.release()


turns = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=turns.__init__)  # type: ignore[misc]


class _Seed(ISpawnableSeedSequence):
    """A seed whose words are hashed already, which spares the 15 microseconds of a SeedSequence."""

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
    """Make one NumPy generator for each draw, from a key."""
    seeds = words_at(key, draws[:, None] * 4 + np.arange(4))
    return [np.random.Generator(np.random.PCG64(_Seed(seed))) for seed in seeds]  # type: ignore[arg-type]


def _torch_generator() -> Any:
    # Only the CPU's: torch.manual_seed would also visit every kind of accelerator.
    return getattr(sys.modules.get("torch"), "default_generator", None)


def save() -> tuple[Any, Any, Any]:
    """Return the states of the global generators of ``random``, NumPy and torch, for ``restore``.

    A ``restore`` must follow, as saving disturbs NumPy's.
    """
    torch = _torch_generator()
    return (
        random_internals.save_python(),
        random_internals.save_numpy(),
        torch and torch.get_state(),
    )


def restore(state: tuple[Any, Any, Any]) -> None:
    """Put back what ``save`` gave."""
    random_internals.restore_python(state[0])
    random_internals.restore_numpy(state[1])
    if state[2] is not None:
        _torch_generator().set_state(state[2])


def seeded(key: int, work: Callable[[], T], *, again: bool = True, wait: bool = True) -> T:
    """Do some work with the global generators seeded by ``key``, and put them back afterwards.

    If the work imports torch it is done once more, unless it can't be done ``again``. If another
    thread has seeded them and this one is not to ``wait``, the work draws from them as they are.
    """
    if not (mine := turns.take(wait)) and not wait:
        return work()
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
        if mine:
            turns.give_back()
    if again and torch is None and _torch_generator() is not None:
        return seeded(key, work)  # It has imported torch, and so has drawn from it unseeded.
    return result


def fresh_epoch() -> int:
    """Draw an epoch for a read that no plan has numbered, from torch's generator or else NumPy's."""
    if (generator := _torch_generator()) is None:
        return int(np.random.randint(2**31 - 1))
    return int(sys.modules["torch"].randint(2**62, (), generator=generator, device="cpu"))


def is_own_generator(value: Any) -> bool:
    """Return whether a value is a generator of ``random``, NumPy or torch, but no global one."""
    kinds = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
    if not issubclass(type(value), (*kinds, getattr(sys.modules.get("torch"), "Generator", ()))):
        return False
    shared = (random.random.__self__, np.random.random.__self__, _torch_generator())  # type: ignore[attr-defined]
    return not isinstance(value, random.SystemRandom) and all(value is not one for one in shared)


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return _bits(generator).state
    return generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        _bits(generator).state = state
    else:
        generator.set_state(state)


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits = _bits(generator)
        bits.state = type(bits)(key).state
    else:  # The generators of NumPy's old kind and of torch use only 32 bits.
        getattr(generator, "manual_seed", generator.seed)(key >> 32)


def state_of(generator: Any) -> str:
    """Digest the state of one of the user's own generators."""
    state = _state(generator)
    return digest_bytes(state.numpy() if hasattr(state, "numpy") else pickle.dumps(state, 5))


class OwnGenerators:
    """The generators that the user's code has made for itself, treated as the global ones are.

    Each worker has a copy of them, and would draw what the others draw. So they are seeded for each
    batch, from its key and from the state that the user gave them, and are put back afterwards.
    """

    def __init__(self, found: Sequence[Any]) -> None:
        self._found = [(each, int(state_of(each)[:15], 16)) for each in found]

    def __bool__(self) -> bool:
        return bool(self._found)

    def seeded(self, key: int, work: Callable[[], T]) -> T:
        """Do some work with them seeded by ``key``."""
        mine = turns.take()
        before = [_state(generator) for generator, _ in self._found]
        try:
            for number, (generator, start) in enumerate(self._found):
                _seed(generator, derive(key, "own generator", start, number))
            return work()
        finally:
            for (generator, _), state in zip(self._found, before, strict=True):
                _set_state(generator, state)
            if mine:
                turns.give_back()


def detect_draws(work: Callable[[], T]) -> tuple[T, bool]:
    """Do some work, and return its result and whether it has drawn from a global generator."""
    before = snapshot()
    return work(), snapshot() != before


def snapshot() -> tuple[object, ...]:
    """Return a value that changes whenever a global generator is drawn from."""
    restore(state := save())
    return state[0], state[1], None if state[2] is None else state[2].numpy().tobytes()
