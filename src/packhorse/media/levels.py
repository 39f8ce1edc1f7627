"""The numbers that pixels become in a batch: scaled to 0 to 1, normalised, and of a chosen type."""

import functools
from typing import Any, NamedTuple

import numpy as np

from packhorse.util.arrays import Array

DTYPES = ("float32", "float16", "bfloat16", "uint8")


class Levels(NamedTuple):
    """The rule by which an image's bytes become the numbers of a batch.

    NumPy has no bfloat16, so its arrays hold the bits of those as int16.
    """

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    dtype: str = "float32"

    @property
    def numpy_type(self) -> np.dtype[Any]:
        """The type of the array that holds the numbers."""
        return np.dtype("int16" if self.dtype == "bfloat16" else self.dtype)

    def of_floats(self, planes: Array) -> Array:
        """Convert floats from 0 to 1, whose first axis is the channels."""
        if self.mean:
            mean, std = np.array([self.mean, self.std], np.float32)
            planes = ((planes.T - mean) / std).T
        if self.dtype != "bfloat16":
            return np.ascontiguousarray(planes, self.dtype)
        bits = np.ascontiguousarray(planes, np.float32).view(np.uint32)
        nearest = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.int16)
        return np.where(np.isnan(planes), np.int16(0x7FC0), nearest)

    def table(self, channels: int) -> Array:
        """Return the rule as ``resample`` takes it. The array is shared, and must not be changed."""
        return _table(self, channels)

    def finish(self, torch: Any, tensor: Any) -> Any:
        """Convert a batch of bytes on its device as ``of_floats`` would, or give bits their type."""
        if tensor.dtype != torch.uint8:
            return tensor.view(torch.bfloat16)
        # On CUDA, dividing by a Python number multiplies by its inverse, which rounds otherwise.
        white, mean, std = _constants(torch, self, tensor.device)
        floats = tensor.to(torch.float32).div_(white)
        return (floats.sub_(mean).div_(std) if self.mean else floats).to(getattr(torch, self.dtype))


BYTES = Levels(dtype="uint8")


@functools.lru_cache(maxsize=64)
def _table(levels: Levels, channels: int) -> Array:
    if levels.dtype == "float32":
        pairs = np.array([levels.mean or [0], levels.std or [1]], np.float32).T
        return np.array(np.broadcast_to(pairs, (channels, 2)), order="C")
    every = np.tile(np.arange(256, dtype=np.uint8), (channels, 1))
    return every if levels == BYTES else levels.of_floats(every / np.float32(255))


@functools.lru_cache(maxsize=64)
def _constants(torch: Any, levels: Levels, device: Any) -> list[Any]:
    each = ((255.0,), levels.mean, levels.std)
    return [torch.tensor(some, dtype=torch.float32, device=device)[:, None, None] for some in each]
