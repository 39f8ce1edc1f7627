"""Save and restore the global generators of ``random`` and NumPy by copying their raw memory.

Their own methods convert 624 words one by one, and together cost more than a light batch. So the
words are copied as they lie in memory, in about a microsecond, once that memory is seen to equal
what the methods give. If a release lays it out otherwise, the methods are used.

NumPy also has no public way to its global RandomState, or to the bits beneath any. If a release
renames those, ``audit_loader`` raises.
"""

import _random
import ctypes
import functools
import pickle
import random
import struct
import sys
from typing import Any

import numpy as np

_WORDS = 624
_BYTES = 4 * (_WORDS + 1)
_legacy: Any = np.random  # Its type stubs lack two public functions.
_python: Any = getattr(random.random, "__self__", None)


def _window(address: int, *expected: int) -> Any:
    memory = (ctypes.c_char * _BYTES).from_address(address)
    return memory if memory.raw == struct.pack(f"{_WORDS + 1}I", *expected) else None


@functools.cache
def _python_memory() -> Any:
    fits = _random.Random.__basicsize__ >= object.__basicsize__ + _BYTES
    if sys.implementation.name != "cpython" or not fits or not isinstance(_python, random.Random):
        return None
    *words, position = _python.getstate()[1]
    return _window(id(_python) + object.__basicsize__, position, *words)


@functools.lru_cache(maxsize=1)
def _numpy_memory(bits: Any) -> Any:
    if type(bits) is not np.random.MT19937:
        return None
    state = bits.state["state"]
    return _window(bits.ctypes.state_address, *state["key"].tolist(), state["pos"])


def save_python() -> Any:
    """Return the state of ``random``."""
    memory = _python_memory()
    return random.getstate() if memory is None else (memory.raw, _python.gauss_next)


def restore_python(state: Any) -> None:
    """Put back what ``save_python`` gave."""
    if (memory := _python_memory()) is None:
        random.setstate(state)
    else:
        memory.raw, _python.gauss_next = state


def save_numpy() -> Any:
    """Return the state of NumPy's global generator, which this disturbs until it is restored."""
    bits = _legacy.get_bit_generator()
    if (memory := _numpy_memory(bits)) is None:
        return bits, pickle.dumps(np.random.get_state(legacy=False)), None
    words = memory.raw
    # Normals are made in pairs. If this one moves no bits, it is one that was being kept.
    normal = np.random.standard_normal()
    return bits, words, normal if memory.raw == words else None


def restore_numpy(state: Any) -> None:
    """Put back what ``save_numpy`` gave."""
    bits, words, normal = state
    _legacy.set_bit_generator(bits)  # Forgets any normal that is being kept.
    if (memory := _numpy_memory(bits)) is None:
        np.random.set_state(pickle.loads(words))
    elif normal is None:
        memory.raw = words
    else:
        *key, position = struct.unpack(f"{_WORDS + 1}I", words)
        np.random.set_state(("MT19937", np.array(key, np.uint32), position, 1, normal))


def global_random_state() -> np.random.RandomState:
    """Return the RandomState whose methods are the functions of ``np.random``."""
    state: np.random.RandomState = _legacy.mtrand._rand
    return state


def bit_generator_of(generator: Any) -> Any:
    """Return the BitGenerator beneath a Generator or a RandomState, or the one that is given."""
    if isinstance(generator, np.random.RandomState):
        return generator._bit_generator
    return getattr(generator, "bit_generator", generator)
