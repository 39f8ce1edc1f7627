"""Copying a plane of voxels into a batch, whichever way it lies in its file."""

import numpy as np

from packhorse.arrays import Array
from packhorse.jit import copy_tile, kernel, prefetch

_SMALL = 1024


@kernel
def _turn(source: Array, target: Array) -> None:
    """Both have at least 8 rows and columns. The last tile of each overlaps the one before."""
    rows, columns = target.shape
    for left in range(0, columns, 32):
        for column in range(left + 32, min(left + 64, columns)):
            prefetch(source[:, column], 0, rows)
        for row in range(0, rows, 8):
            for column in range(left, min(left + 32, columns), 8):
                copy_tile(source, target, min(row, rows - 8), min(column, columns - 8))


def copy_plane(source: Array, target: Array) -> None:
    """Copy a matrix into one of the same shape and the same type, or float32, or int64.

    Scans lie by columns and batches by rows, and NumPy turns a matrix one number at a time.
    """
    size = source.itemsize
    down, across = source.strides
    if down == -size:
        source, target, down = source[::-1], target[::-1], size
    crossed = down == size != abs(across) and target.strides[1] == target.itemsize
    if (
        crossed
        and source.size >= _SMALL
        and min(shape := source.shape) >= 8
        and shape == target.shape
    ):
        _turn(source, target)
    else:
        np.copyto(target, source, "unsafe")
