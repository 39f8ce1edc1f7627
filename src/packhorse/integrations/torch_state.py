"""The state of a DataLoader: the generators as its epoch began, and how far it has come.

A sampler is the user's code, so its order is found again by running it from the same generators.
"""

import base64
import contextlib
import math
import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from packhorse.collate.batch import map_leaves
from packhorse.errors import StateError
from packhorse.loader.envelope import SavedState, check_range, damaged_state, newer_state
from packhorse.messages import described, show
from packhorse.util.arrays import is_array

VERSION = 1


class _DataLoaderHeader(msgspec.Struct):
    dataloader: int = 0


class DataLoaderState(SavedState):
    """The saved state of a DataLoader: its generators as the epoch began, and the ``steps`` since.

    ``generators`` are the loader's and the sampler's own, and ``shared`` the global ones. With
    ``steps`` of None no epoch is under way, and ``generators`` are as the next will find them.
    """

    dataloader: int
    setting: dict[str, int | bool | None]
    generators: list[str]
    shared: list[str] = []  # noqa: RUF012
    seed: int = 0
    steps: int | None = None
    check: int = 0
    """A checksum of the indices in the last batch that was handed over."""

    @classmethod
    def check_header(cls, text: str) -> None:
        version = msgspec.json.decode(text, type=_DataLoaderHeader).dataloader
        if not version:
            raise StateError("The state is a ph.Loader's, and this is a ph.DataLoader.")
        if version > VERSION:
            raise newer_state(f"format {version}", upgrade="it")


def load(saved: object, setting: Mapping[str, object], generators: list[Any]) -> DataLoaderState:
    """Parse a saved state, and refuse one that is not of a loader with this setting and generators."""
    state = DataLoaderState.parse(saved)
    for name, value in setting.items():
        if state.setting.get(name) != value:
            raise StateError(
                f"The state is from another loader: {name} was {show(state.setting.get(name))} and "
                f"is now {show(value)}. Make the loader as it was, or go on without the state."
            )
    check_range("seed", state.seed, most=2**63 - 1)
    check_range("steps", state.steps or 0)
    _check_generators(state, generators)
    return state


def _check_generators(state: DataLoaderState, generators: list[Any]) -> None:
    """Try a state's generators, so that a damaged state is refused before it has moved anything."""
    try:
        for generator, encoded in zip(generators, state.generators, strict=True):
            set_generator(generator.clone_state(), decode(encoded))
        if state.steps is not None:
            states = decode_globals(state.shared)
            # NumPy takes any position, and then reads its words from there.
            check_range("NumPy generator's position", states[1]["state"].get("pos", 0), most=624)
            with globals_set_to(states):
                pass
    except StateError:
        raise
    except Exception as error:  # Three libraries parse these, each with errors of its own.
        raise damaged_state(f"a generator can't be restored ({described(error)})") from None


def encode(data: bytes) -> str:
    """Compress bytes, and return them as text."""
    return base64.b64encode(zlib.compress(data)).decode()


def decode(text: str) -> bytes:
    """Return the bytes that ``encode`` was given."""
    return zlib.decompressobj().decompress(base64.b64decode(text), 1 << 16)


def sample_of(batch: Any) -> list[Any]:
    """Return a few values from each part of a batch, by which to know it again."""
    found: list[Any] = []

    def note(leaf: Any) -> None:
        if is_array(leaf):
            found.append(leaf.reshape(-1)[:: max(1, math.prod(leaf.shape) // 16)].tolist())
        elif isinstance(leaf, str | bytes | int | float | list):
            found.append(repr(leaf)[:200])

    map_leaves(
        note, batch, lists=not (isinstance(batch, list) and all(type(s) is str for s in batch))
    )
    return found


def checksum(indices: Any) -> int:
    """Return a checksum of one batch's indices, or of its sample."""
    return zlib.crc32(repr(indices).encode())


def generator_bytes(generator: Any) -> bytes:
    """Return the state of a torch generator."""
    return bytes(generator.get_state().numpy())


def set_generator(generator: Any, data: bytes) -> None:
    """Put a torch generator into a state."""
    generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))


GlobalStates = tuple[Any, Any, bytes]


def global_states() -> GlobalStates:
    """Return the states of the global generators of ``random``, NumPy and torch."""
    numpy = np.random.get_state(legacy=False)
    return random.getstate(), numpy, generator_bytes(torch.default_generator)


def encode_globals(states: GlobalStates) -> list[str]:
    """Return the states of the global generators as text."""
    as_json = [
        msgspec.json.encode(part, enc_hook=lambda array: array.tolist()) for part in states[:2]
    ]
    return [encode(data) for data in (*as_json, states[2])]


def decode_globals(encoded: list[str]) -> GlobalStates:
    """Return the states that ``encode_globals`` was given."""
    python, numpy, torch_state = map(decode, encoded)
    version, words, normal = msgspec.json.decode(python)
    return (version, tuple(words), normal), msgspec.json.decode(numpy), torch_state


@contextlib.contextmanager
def globals_set_to(states: GlobalStates) -> Iterator[None]:
    """Run with the global generators as they once were, and put them back."""
    now = global_states()
    try:
        _set_globals(states)
        yield
    finally:
        _set_globals(now)


def _set_globals(states: GlobalStates) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    set_generator(torch.default_generator, states[2])
