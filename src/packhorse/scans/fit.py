"""Bringing slices of different sizes to one, and predictions back from it."""

from dataclasses import dataclass

import numpy as np

from packhorse.scans.planes import copy_plane
from packhorse.scans.volume import Layer
from packhorse.util.arrays import Array

FITS = ("pad", "crop", "resize")


def overlap(shape: tuple[int, ...], size: tuple[int, ...]) -> tuple[tuple[slice, ...], ...]:
    """What two arrays have in common if their centres meet: its place in the one, and in the other.

    >>> overlap((5,), (2,))
    ((slice(1, 3, None),), (slice(0, 2, None),))
    """
    common = list(map(min, shape, size))
    return tuple(
        tuple(slice((n - c) // 2, (n - c) // 2 + c) for n, c in zip(each, common, strict=True))
        for each in (shape, size)
    )


def resized(plane: Array, size: tuple[int, ...]) -> Array:
    """Real numbers bilinearly, with antialiasing; whole numbers by nearest neighbour."""
    if plane.dtype.kind != "f":
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(plane.shape, size, strict=True)
        )
        return np.asarray(plane.take(rows, 0).take(columns, 1))
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
    return np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR))


@dataclass(frozen=True)
class Fit:
    """Every slice becomes ``size``. To crop is also to pad, where a slice is smaller."""

    how: str
    size: tuple[int, int]

    def put(self, plane: Array, layer: Layer, target: Array, fill: float) -> None:
        """Copy a plane of a layer, in real units, into one of ``size``."""
        if self.how == "resize":
            whole = np.empty(plane.shape, target.dtype)
            copy_plane(plane, whole)
            layer.to_real(whole)
            target[...] = resized(whole, self.size)
            return
        kept, place = overlap(plane.shape, self.size)
        if target[place].shape != self.size:
            target.fill(fill)
        copy_plane(plane[kept], target[place])
        layer.to_real(target[place])

    def undo(self, planes: Array, shape: tuple[int, ...]) -> Array:
        """Planes of ``size`` as planes of ``shape``. What was cropped away is 0."""
        if self.how == "resize":
            return np.stack([resized(plane, shape) for plane in planes])
        kept, place = overlap(shape, self.size)
        whole = np.zeros((len(planes), *shape), planes.dtype)
        whole[:, *kept] = planes[:, *place]
        return whole
