"""The decoded voxels of one column of one scan, as they are stored, with their scale to real units."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.errors import Fault
from packhorse.plan.keys import words
from packhorse.scans.planes import PlaneLayout, copy_box, layout_of
from packhorse.util import buffer_pool
from packhorse.util.arrays import IGNORE, Array, Ints, Ragged, offsets_of, read_only, runs

_NEARLY = 0.01
"""A scale that a writer has fitted to the values leaves labels a little off whole numbers."""
_POSITIONS = 10_000
"""How many voxels of each class are noted, for patches to be centred on."""


@dataclass(frozen=True)
class VolumeChannel:
    """One channel of a Volume. ``voxels`` has an axis of time, which may be 1, and three of space."""

    voxels: Array
    slope: float = 1.0
    intercept: float = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return VolumeChannel, (self.voxels, self.slope, self.intercept)

    @cached_property
    def layout(self) -> PlaneLayout:
        """Where its planes lie in memory. A series in time has no form, so is copied plane by plane."""
        layout = layout_of(self.voxels[0], self.slope, self.intercept)
        return layout if len(self.voxels) == 1 else (None, *layout[1:])

    @property
    def _is_exact(self) -> bool:
        """Whether the slope is a power of two, which needs no wider type than float32."""
        return math.frexp(self.slope)[0] == 0.5

    def to_real(self, copied: Array) -> None:
        """Scale, in place, float32 values that were copied from here."""
        if self.slope != 1:
            kind = np.float32 if self._is_exact else np.float64
            np.multiply(copied, self.slope, copied, dtype=kind, casting="same_kind")
        if self.intercept:
            copied += self.intercept

    def copy_real(self, box: Array, target: Array) -> None:
        """Copy a box of these voxels, in real units, into a target of float32 or int64."""
        if box.itemsize >= target.itemsize or box.strides[2] == box.itemsize:
            copy_box(box, target)
            return self.to_real(target)
        # Turning scatters the writes, so it is done in the narrow type, which the cache can hold.
        copy_box(box, turned := np.empty(box.shape, box.dtype))
        if self.slope == 1 or not self._is_exact:
            np.copyto(target, turned, "unsafe")
            return self.to_real(target)
        np.multiply(turned, np.float32(self.slope), target)
        if self.intercept:
            target += self.intercept

    def real(self) -> Array:
        """Copy the voxels to float32 in real units, in the order in which they lie in memory."""
        self.to_real(copied := self.voxels.astype(np.float32))
        return copied

    def ignoring(self, label: int) -> "VolumeChannel":
        """Return a mask's channel with a label replaced by the one that torch's losses pass over."""
        voxels = self.voxels.astype(np.result_type(self.voxels, np.int8))
        voxels[self.voxels == label] = IGNORE
        return VolumeChannel(read_only(voxels))

    def narrowed(self) -> "VolumeChannel":
        """Return the same values in 16 bits if those can hold them all, and else in at most 32."""
        if self.voxels.itemsize <= 2:
            return self
        values = self.voxels.astype(np.float32, copy=False)
        if step := _step_of_16_bits(values):
            scaled = values / step
            narrow = scaled.astype(np.int16)
            if (narrow.astype(np.float32).view(np.int32) == scaled.view(np.int32)).all():
                return VolumeChannel(narrow, self.slope * step, self.intercept)
        return replace(self, voxels=values)


@dataclass(frozen=True, slots=True)
class Volume:
    """The decoded channels of one column of one scan, which all have one shape.

    A mask (``Role.MASK``) holds class ids, and has no scale. It reaches a batch as whole numbers,
    which are padded with 0 and resized by nearest neighbour.
    """

    channels: tuple[VolumeChannel, ...]
    is_mask: bool
    classes: Ragged | None = None
    """What ``class_positions`` gives, if the cache has it."""

    @classmethod
    def of(cls, parts: Iterable[tuple[Array, float, float]], is_mask: bool) -> "Volume":
        """Build a volume from arrays of time, channels and space, each with its slope and intercept."""
        channels = []
        for voxels, slope, intercept in parts:
            voxels = _in_native_type(voxels)
            if is_mask:
                voxels, slope, intercept = _as_class_ids(voxels, slope, intercept), 1.0, 0.0
            channels += [
                VolumeChannel(each, slope, intercept) for each in read_only(voxels).swapaxes(0, 1)
            ]
        return cls(tuple(channels), is_mask)

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of its three axes of space."""
        return self.channels[0].voxels.shape[1:]

    @property
    def times(self) -> int:
        """The length of its axis of time."""
        return max(len(channel.voxels) for channel in self.channels)

    @property
    def nbytes(self) -> int:
        """The number of bytes that its voxels take."""
        return sum(channel.voxels.nbytes for channel in self.channels)

    @property
    def dtype(self) -> Any:
        """The type in which it reaches a batch."""
        return np.int64 if self.is_mask else np.float32

    @property
    def narrow_dtype(self) -> Any:
        """The narrowest type that holds its values in real units."""
        if not self.is_mask:
            return np.float32
        return np.result_type(*(each.voxels for each in self.channels))

    def narrowed(self) -> "Volume":
        """Return the same values in the narrowest types that hold them."""
        if not self.is_mask:
            return replace(self, channels=tuple(each.narrowed() for each in self.channels))
        narrow = (VolumeChannel(_in_narrowest_type(each.voxels)) for each in self.channels)
        return replace(self, channels=tuple(narrow))

    def viewing(self, whole: Array) -> "Volume":
        """Return this volume as views of an array that ``to_array`` has given with its axis of time."""
        views = read_only(whole.reshape(len(whole), -1, *self.shape)).swapaxes(0, 1)
        return Volume(tuple(map(VolumeChannel, views)), self.is_mask)

    def to_array(self, timed: bool, dtype: Any = None) -> Array:
        """Copy the voxels in real units, with axes of time if ``timed``, of channels, and of space.

        A mask with one channel gets no axis of channels.
        """
        out = buffer_pool.empty((self.times, len(self.channels), *self.shape), dtype or self.dtype)
        for channel, out_channel in zip(self.channels, out.swapaxes(0, 1), strict=True):
            for time, target in enumerate(out_channel):
                copy_box(channel.voxels[time % len(channel.voxels)], target)
            channel.to_real(out_channel)
        out = out[:, 0] if self.is_mask and len(self.channels) == 1 else out
        return out if timed else out[0]

    def with_axis_first(self, axis: int, planes: Ints | None, copies: bool) -> "Volume":
        """Return this volume with one axis of space first, and only some planes if they are given.

        Where that axis is the fastest, each plane would touch all the memory, so with ``copies`` it
        is rearranged.
        """
        channels = []
        for channel in self.channels:
            voxels = np.moveaxis(channel.voxels, axis + 1, 1)
            if planes is not None:
                voxels = np.stack([voxels[:, plane].mT for plane in planes.tolist()], 1).mT
            elif copies and abs(voxels.strides[1]) < min(map(abs, voxels.strides[2:])):
                original, voxels = voxels.mT, buffer_pool.empty(voxels.mT.shape, voxels.dtype).mT
                for source, target in zip(original, voxels.mT, strict=True):
                    copy_box(source, target)
            channels.append(replace(channel, voxels=read_only(voxels)))
        return Volume(tuple(channels), self.is_mask)

    def foreground(self) -> Array:
        """Return which voxels of a mask are above 0 at any time or in any channel."""
        found = (each > 0 for channel in self.channels for each in channel.voxels)
        marked: Array = next(found)
        for more in found:
            marked |= more
        return marked

    def labels(self) -> set[int]:
        """Return the labels above 0 that a mask has."""
        each = (channel.voxels.ravel("K") for channel in self.channels)
        return {label for flat in each for label in np.unique(flat[flat > 0]).tolist()}

    def class_positions(self) -> Ragged:
        """Return some voxels of each class above 0 of a mask, counted with the first axis fastest.

        Each channel has classes of its own. A large class gives voxels from all over it.
        """
        if self.classes is not None:
            return self.classes
        found, counts = [], []
        for channel in self.channels:
            flat = channel.voxels.transpose(0, 3, 2, 1).reshape(-1)
            places = np.flatnonzero(flat > 0)
            labels = flat[places]
            order = np.argsort(labels, kind="stable")
            firsts = np.flatnonzero(np.diff(labels[order], prepend=labels.dtype.type(0)))
            sizes = np.diff(firsts, append=len(labels))
            counts.append(kept := sizes.clip(max=_POSITIONS))
            # One by chance from each equal part of a class, as a fixed stride may match its rows.
            part, (size, parts) = runs(0 * kept, kept), np.repeat([sizes, kept], kept, axis=1)
            ranks = (part * size + (words(0, len(part)) >> 1).astype(np.int64) % size) // parts
            found.append(places[order[np.repeat(firsts, kept) + ranks]] % math.prod(self.shape))
        return Ragged(np.concatenate(found), offsets_of(np.concatenate(counts)))


def _step_of_16_bits(values: Array) -> float:
    """Return the least power of two whose multiples in int16 reach all the values, or else 0."""
    reach = float(np.maximum(values.max(), -values.min())) or 1.0
    return 2.0 ** math.ceil(math.log2(reach / 32767)) if 1e-20 < reach < 1e20 else 0.0


def round_to_16_bits(values: Array, coarsest: float) -> None:
    """Round float32 values in place so that ``narrowed`` can hold them, unless that is too coarse.

    >>> round_to_16_bits(values := np.array([1000, 0.1], np.float32), 1.0)
    >>> values.tolist()
    [1000.0, 0.09375]
    """
    if 0 < (step := _step_of_16_bits(values)) <= coarsest:
        values /= step
        np.rint(values, out=values)
        values *= step
        values += 0.0  # Whole numbers have no -0.


def _in_native_type(voxels: Array) -> Array:
    """Return the voxels in a type and a byte order that kernels know."""
    dtype = voxels.dtype
    if dtype.kind == "b":
        return voxels.view(np.uint8)
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return voxels.astype(np.float32)
    return voxels if dtype.isnative else voxels.astype(dtype.newbyteorder("="))


def _as_class_ids(voxels: Array, slope: float, intercept: float) -> Array:
    """Return a mask's values as integers of the narrowest type, unless they are narrow already."""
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
    return _in_narrowest_type(voxels)


def _in_narrowest_type(voxels: Array) -> Array:
    low, high = int(voxels.min()), int(voxels.max())
    if high >= 2**63:
        raise Fault(f"a label must fit int64, found {high:,}. Number the labels from 0.")
    return voxels.astype(np.min_scalar_type(min(low, -high - 1) if low < 0 else high), copy=False)
