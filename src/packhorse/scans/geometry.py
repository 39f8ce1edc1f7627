"""The geometry of voxel grids: flips and swaps of axes, and how far two grids are apart."""

import itertools
from dataclasses import dataclass

import numpy as np

from packhorse.util.arrays import Array

TOLERANCE = 0.1
"""Grids whose corners are within so many voxels are the same."""

PLANES = {"sagittal": 0, "coronal": 1, "axial": 2}
"""The axis of RAS that each kind of slice is across."""

_LETTERS = ("RL", "AP", "SI")


@dataclass(frozen=True, slots=True)
class Reorientation:
    """A flip and a swap of a scan's axes, which resamples no voxel.

    New axis ``i`` is old axis ``axes[i]``, reversed if ``flips[i]``.
    """

    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the new shape of the three axes of space."""
        return tuple(shape[axis] for axis in self.axes)

    def array(self, voxels: Array) -> Array:
        """Return a reoriented view of an array whose first three axes are those of space."""
        turned = voxels.transpose(*self.axes, *range(3, voxels.ndim))
        return turned[tuple(slice(None, None, -1 if flip else 1) for flip in self.flips)]

    def affine(self, affine: Array, shape: tuple[int, ...]) -> Array:
        """Return the affine that keeps each voxel at its place in the patient."""
        old = np.zeros((4, 4))
        old[3, 3] = 1
        for new, (axis, flip) in enumerate(zip(self.axes, self.flips, strict=True)):
            old[axis, new], old[axis, 3] = (-1, shape[axis] - 1) if flip else (1, 0)
        return affine @ old

    @property
    def inverse(self) -> "Reorientation":
        """The reorientation that undoes this one."""
        axes = tuple(map(self.axes.index, range(3)))
        return Reorientation(axes, tuple(self.flips[axis] for axis in axes))


def reorientation_to(affine: Array, wanted: Array) -> Reorientation:
    """Return the reorientation that brings a grid's axes nearest to those of another.

    >>> reorientation_to(np.diag([-2.0, 2, 2, 1]), np.eye(4))
    Reorientation(axes=(0, 1, 2), flips=(True, False, False))
    """
    old, new = (each[:3, :3] / spacing_of(each) for each in (affine, wanted))
    near = (new.T @ old).tolist()
    axes = max(
        itertools.permutations(range(3)),
        key=lambda order: sum(abs(row[axis]) for row, axis in zip(near, order, strict=True)),
    )
    return Reorientation(axes, tuple(row[axis] < 0 for row, axis in zip(near, axes, strict=True)))


def orientation_of(affine: Array) -> str:
    """Return the letters that say where a grid's axes point.

    >>> orientation_of(np.diag([-2.0, -2, 3, 1])[:, [1, 2, 0, 3]])
    'PSL'
    """
    turn = reorientation_to(np.eye(4), affine)
    return "".join(_LETTERS[axis][flip] for axis, flip in zip(turn.axes, turn.flips, strict=True))


def orientation_affine(orientation: object) -> Array | None:
    """Return the affine whose axes point as letters such as "RAS" say, or None for anything else."""
    letters = orientation.upper() if isinstance(orientation, str) else ""
    frame = np.diag([0.0, 0, 0, 1])
    for new, letter in enumerate(letters[:3]):
        for axis, pair in enumerate(_LETTERS):
            frame[axis, new] = (letter == pair[0]) - (letter == pair[1])
    return frame if len(letters) == 3 and np.linalg.det(frame) else None


def spacing_of(affine: Array) -> Array:
    """Return the distance between voxels along each axis."""
    return np.asarray(np.sqrt((affine[:3, :3] ** 2).sum(axis=0)))


def grid_distance(affine: Array, other: Array, shape: tuple[int, ...]) -> float:
    """Return how many voxels apart two affines put a corner of the grid, at most."""
    ends = [(0, max(1, size - 1)) if size > 1 else (0,) for size in shape[:3]]
    corners = np.array(list(itertools.product(*ends, (1,)))).T
    return float(np.abs(np.linalg.solve(affine, other @ corners) - corners).max())
