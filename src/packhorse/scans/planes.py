"""Copying planes of voxels, whichever way they lie in their file."""

import numpy as np

from packhorse.util.arrays import Array, Ints
from packhorse.util.jit import copy_tile, kernel, prefetch

_SMALL = 1024


@kernel
def _turn(source: Array, shifts: Ints, targets: Array) -> None:
    """By bands of columns, so that the cache holds a band and its lines of the target are filled whole.

    The last tile of each row and column overlaps the one before.
    """
    rows, columns = source.shape
    band = 256 if targets.itemsize < 4 else 32 if rows <= 256 else 16
    for number in range(len(shifts)):
        target, shift = targets[number], shifts[number]
        for left in range(0, columns, band):
            right = min(left + band, columns)
            # The next band is fetched bit by bit meanwhile, which keeps the memory evenly busy.
            later, start = right, shift // source.itemsize
            if right == columns:
                later, start = 0, shifts[min(number + 1, len(shifts) - 1)] // source.itemsize
            width = min(band, columns - later)
            for row in range(0, rows, 8):
                for column in range(width * row // rows, min(width, width * (row + 8) // rows)):
                    prefetch(source[:, later + column], start, start + rows)
                for column in range(left, right, 8):
                    copy_tile(source, target, min(row, rows - 8), min(column, columns - 8), shift)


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
    _copy_stack(source[None], target[None])


def copy_box(source: Array, target: Array) -> None:
    """The same for three axes, by planes that hold the fastest axis of each array."""
    if abs(source.strides[0]) < abs(source.strides[1]):
        source, target = source.swapaxes(0, 1), target.swapaxes(0, 1)
    _copy_stack(source, target)


def _copy_stack(source: Array, target: Array) -> None:
    if source.strides[1] < 0:
        source, target = source[:, ::-1], target[:, ::-1]
    if lies_by_columns(first := source[0]) and target.strides[2] == target.itemsize:
        copy_planes(first, np.arange(len(source)) * source.strides[0], target)
    else:
        np.copyto(target, source, "unsafe")
