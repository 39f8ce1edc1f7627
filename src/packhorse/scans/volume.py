"""One column of one scan, decoded: its voxels in their stored type, and the way to real units."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.errors import Fault
from packhorse.scans.planes import PlaneLayout, copy_box, layout_of
from packhorse.util import buffer_pool
from packhorse.util.arrays import Array, Ints, read_only

_NEARLY = 0.01
"""A scale that a writer has fitted to the values leaves labels a little off whole numbers."""


@dataclass(frozen=True)
class VolumeChannel:
    """One channel. ``voxels`` has an axis of time, which may be 1, and three of space."""

    voxels: Array
    slope: float = 1.0
    intercept: float = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return VolumeChannel, (self.voxels, self.slope, self.intercept)

    @cached_property
    def lying(self) -> PlaneLayout:
        """Where its planes lie in memory. A series in time has no form, so is copied plane by plane."""
        layout = layout_of(self.voxels[0], self.slope, self.intercept)
        return layout if len(self.voxels) == 1 else (None, *layout[1:])

    def to_real(self, copied: Array) -> None:
        """Scale, in place, float32 values that were copied from here."""
        if self.slope != 1:
            np.multiply(copied, self.slope, copied, dtype=np.float64, casting="same_kind")
        if self.intercept:
            copied += self.intercept


@dataclass(frozen=True, slots=True)
class Volume:
    """Channels of one shape. Those of ``is_mask`` hold whole numbers, and have no scale."""

    layers: tuple[VolumeChannel, ...]
    is_mask: bool

    @classmethod
    def of(cls, parts: Iterable[tuple[Array, float, float]], is_mask: bool) -> "Volume":
        """From arrays of time, channels and space, each with its slope and intercept."""
        layers = []
        for voxels, slope, intercept in parts:
            voxels = _in_native_type(voxels)
            if is_mask:
                voxels, slope, intercept = _as_class_ids(voxels, slope, intercept), 1.0, 0.0
            layers += [
                VolumeChannel(each, slope, intercept) for each in read_only(voxels).swapaxes(0, 1)
            ]
        return cls(tuple(layers), is_mask)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its three axes of space."""
        return self.layers[0].voxels.shape[1:]

    @property
    def times(self) -> int:
        """The length of its axis of time."""
        return max(len(layer.voxels) for layer in self.layers)

    @property
    def nbytes(self) -> int:
        """The room that it takes."""
        return sum(layer.voxels.nbytes for layer in self.layers)

    @property
    def dtype(self) -> Any:
        """The type in which it reaches a batch."""
        return np.int64 if self.is_mask else np.float32

    @property
    def narrow(self) -> Any:
        """The least type that holds its real units."""
        return (
            np.result_type(*(each.voxels for each in self.layers)) if self.is_mask else np.float32
        )

    def over(self, whole: Array) -> "Volume":
        """The same, as views of what ``whole`` has given with its axis of time."""
        channels = read_only(whole.reshape(len(whole), -1, *self.shape)).swapaxes(0, 1)
        return Volume(tuple(map(VolumeChannel, channels)), self.is_mask)

    def whole(self, timed: bool, dtype: Any = None) -> Array:
        """A copy in real units: time if ``timed``, channels unless it is one of labels, and space."""
        out = buffer_pool.empty((self.times, len(self.layers), *self.shape), dtype or self.dtype)
        for layer, channel in zip(self.layers, out.swapaxes(0, 1), strict=True):
            for time, target in enumerate(channel):
                copy_box(layer.voxels[time % len(layer.voxels)], target)
            layer.to_real(channel)
        out = out[:, 0] if self.is_mask and len(self.layers) == 1 else out
        return out if timed else out[0]

    def across(self, axis: int, planes: Ints | None, copies: bool) -> "Volume":
        """With an axis first, and only some of its planes if they are given.

        Where that axis is the fastest, each plane would touch all the memory, so with ``copies`` it
        is rearranged.
        """
        layers = []
        for layer in self.layers:
            voxels = np.moveaxis(layer.voxels, axis + 1, 1)
            if planes is not None:
                voxels = np.stack([voxels[:, plane].mT for plane in planes.tolist()], 1).mT
            elif copies and abs(voxels.strides[1]) < min(map(abs, voxels.strides[2:])):
                lying, voxels = voxels.mT, buffer_pool.empty(voxels.mT.shape, voxels.dtype).mT
                for source, target in zip(lying, voxels.mT, strict=True):
                    copy_box(source, target)
            layers.append(replace(layer, voxels=read_only(voxels)))
        return Volume(tuple(layers), self.is_mask)

    def marked(self) -> Array:
        """For labels, which voxels are above 0 at any time or in any channel."""
        found = (each > 0 for layer in self.layers for each in layer.voxels)
        marked: Array = next(found)
        for more in found:
            marked |= more
        return marked


def _in_native_type(voxels: Array) -> Array:
    """In a type that kernels know."""
    dtype = voxels.dtype
    if dtype.kind == "b":
        return voxels.view(np.uint8)
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return voxels.astype(np.float32)
    return voxels if dtype.isnative else voxels.astype(dtype.newbyteorder("="))


def _as_class_ids(voxels: Array, slope: float, intercept: float) -> Array:
    """Labels in the narrowest type that holds them, unless they are narrow already."""
    if (slope, intercept) != (1, 0):
        voxels = voxels * np.float32(slope) + np.float32(intercept)
    if voxels.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            near = np.rint(voxels)
            good = (np.abs(voxels - near) <= _NEARLY) & (np.abs(near) < 2**62)
        if not good.all():
            raise Fault(
                f"labels must be whole numbers, found {voxels[~good][0]:g}, as after interpolating. "
                "Resample masks by nearest neighbour, or leave this column out of labels=."
            )
        voxels = near
    elif voxels.itemsize <= 2:
        return voxels
    low, high = int(voxels.min()), int(voxels.max())
    if high >= 2**63:
        raise Fault(f"a label must fit int64, found {high:,}. Number the labels from 0.")
    return voxels.astype(np.min_scalar_type(min(low, -high - 1) if low < 0 else high))
