"""Copying a plane of voxels into a batch, whichever way it lies in its file."""

import numpy as np

from packhorse.arrays import Array, Ints
from packhorse.jit import copy_tile, kernel, prefetch

_SMALL = 1024
_HERE = np.zeros(1, np.int64)


@kernel
def _turn(source: Array, shifts: Ints, targets: Array) -> None:
    """The last tile of each row and column overlaps the one before."""
    rows, columns = source.shape
    for number in range(len(shifts)):
        target, shift = targets[number], shifts[number]
        for left in range(0, columns, 8):
            for row in range(0, rows, 8):
                # Each tile fetches one line of a later one, which keeps the memory evenly busy.
                start = row // 64 * 64 + shift // source.itemsize
                prefetch(source[:, min(left + 32 + row // 8 % 8, columns - 1)], start, start + 64)
                copy_tile(source, target, min(row, rows - 8), min(left, columns - 8), shift)


def lies_by_columns(plane: Array) -> bool:
    """Whether a matrix is such as ``copy_planes`` takes."""
    down, across = plane.strides
    return down == plane.itemsize != abs(across) and plane.size >= _SMALL and min(plane.shape) >= 8


def copy_planes(source: Array, shifts: Ints, targets: Array) -> None:
    """Copy matrices that lie as ``source`` does, each so many bytes after it. They must all exist.

    Scans lie by columns and batches by rows, and NumPy turns a matrix one number at a time.
    """
    if targets.shape != (len(shifts), *source.shape) or targets.strides[2] != targets.itemsize:
        raise AssertionError("The planes do not fit their targets.")
    _turn(source, shifts, targets)


def copy_plane(source: Array, target: Array) -> None:
    """Copy any matrix into one of the same shape and the same type, or float32, or int64."""
    if source.strides[0] < 0:
        source, target = source[::-1], target[::-1]
    if lies_by_columns(source) and target.strides[1] == target.itemsize:
        copy_planes(source, _HERE, target[None])
    else:
        np.copyto(target, source, "unsafe")
