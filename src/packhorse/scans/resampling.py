"""Cropping a scan and resampling it to another spacing, and undoing both for a prediction."""

from dataclasses import dataclass, replace

import numpy as np

from packhorse.scans.geometry import spacing_of
from packhorse.scans.header import require_library
from packhorse.scans.volume import Volume, VolumeChannel, round_to_16_bits
from packhorse.util.arrays import Array, Ints, read_only

_SAME = 1e-4
"""Spacings that differ by less than this share are one. Headers hold them as float32."""


@dataclass(frozen=True, eq=False)
class Resampling:
    """The way from a scan's ``whole`` grid to a new one of ``shape``.

    The box from ``start`` to ``stop`` is cut out. The new grid has the same centre as that box, and
    its voxels are ``steps`` of the old ones apart.
    """

    whole: tuple[int, ...]
    start: Ints
    stop: Ints
    steps: Array
    shape: tuple[int, ...]

    @classmethod
    def of(
        cls, whole: tuple[int, ...], affine: Array, box: Ints, spacing: Array | None
    ) -> "Resampling":
        """Plan it for a ``box`` of three starts and three stops, and a spacing in millimetres.

        >>> box, spacing = np.array([0, 0, 1, 4, 4, 4]), np.array([2, 1, 0.5])
        >>> Resampling.of((4, 4, 4), np.eye(4), box, spacing).shape
        (2, 4, 6)
        """
        steps = np.ones(3) if spacing is None else spacing / spacing_of(affine)
        steps[np.abs(steps - 1) < _SAME] = 1
        sizes = np.rint((box[3:] - box[:3]) / steps).clip(1, 2**40).astype(np.int64)
        return cls(whole, box[:3], box[3:], steps, tuple(sizes.tolist()))

    @property
    def _box(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start.tolist(), self.stop.tolist()))

    @property
    def _origin(self) -> Array:
        """Where in the box the first new voxel lies."""
        spare = self.stop - self.start - 1 - self.steps * (np.array(self.shape) - 1)
        return np.asarray(spare / 2)

    @property
    def matrix(self) -> Array:
        """The affine from the new voxels to those of the whole grid."""
        matrix = np.diag([*self.steps, 1.0])
        matrix[:3, 3] = self.start + self._origin
        return matrix

    def apply(self, volume: Volume) -> Volume:
        """Bring a volume to the new grid: an image linearly, and a mask by nearest neighbour."""
        return replace(volume, channels=tuple(self._channel(c, volume) for c in volume.channels))

    def _channel(self, channel: VolumeChannel, volume: Volume) -> VolumeChannel:
        voxels = channel.voxels[:, *self._box]
        if (self.steps == 1).all():
            return replace(channel, voxels=voxels)
        made = [
            _sample(each, self._origin, self.steps, self.shape, volume.is_mask).T for each in voxels
        ]
        stacked = made[0][None] if len(made) == 1 else np.stack(made)
        if not volume.is_mask and voxels.itemsize <= 2:
            # That is still as fine as the file's own numbers, and the cache holds it in half the room.
            round_to_16_bits(stacked, 1.0)
        return replace(channel, voxels=read_only(stacked.transpose(0, 3, 2, 1)))

    def undo(self, voxels: Array) -> Array:
        """Bring three axes of space back to the whole grid. What was cropped away is 0.

        Real numbers are interpolated linearly, and whole numbers by nearest neighbour.
        """
        if (self.steps != 1).any():
            shape, nearest = tuple((self.stop - self.start).tolist()), voxels.dtype.kind != "f"
            voxels = _sample(voxels, -self._origin / self.steps, 1 / self.steps, shape, nearest)
        if voxels.shape == self.whole:
            return voxels
        whole = np.zeros(self.whole, voxels.dtype, order="F")
        whole[self._box] = voxels
        return whole


def _sample(
    voxels: Array, origin: Array, steps: Array, shape: tuple[int, ...], nearest: bool
) -> Array:
    """Return the values at ``origin + steps * index``, with the first axis fastest as in a file.

    Beyond the outermost voxels' centres, their values go on.

    >>> _sample(np.array([[[0, 10]]]), np.zeros(3), np.array([1, 1, 0.5]), (1, 1, 4), False).tolist()
    [[[0.0, 5.0, 10.0, 10.0]]]
    """
    if nearest:
        found = voxels.T
        for axis in range(3):
            # Rounding errors must not decide a place that lies half way between two voxels.
            places = np.floor(origin[axis] + steps[axis] * np.arange(shape[axis]) + 0.500001)
            found = found.take(places.astype(np.int64), 2 - axis, mode="clip")
        return found.T
    ndimage = require_library("scipy.ndimage", "Resampling scans")
    made: Array = ndimage.affine_transform(
        voxels.T, steps[::-1], origin[::-1], shape[::-1], np.float32, order=1, mode="nearest"
    )
    return made.T


def nonzero_box(marked: Array) -> Ints:
    """Return the starts and the stops of the smallest box around the marked voxels, or around all.

    >>> nonzero_box(np.array([[[False, True, True, False]]])).tolist()
    [0, 0, 1, 1, 1, 3]
    """
    if not marked.any():
        return np.array([0, 0, 0, *marked.shape])
    found = [np.flatnonzero(marked.any(axis=tuple({0, 1, 2} - {axis}))) for axis in range(3)]
    return np.array([each[0] for each in found] + [each[-1] + 1 for each in found])
