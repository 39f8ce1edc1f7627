"""Copy planes of voxels, whichever way they lie in their file.

Scans lie by columns and batches by rows, and NumPy turns a matrix one number at a time. A kernel is
faster, but a call for each plane would cost more than a small plane does. So the kernel is given one
plane and the distance in bytes to each of the others, which may be in other arrays. That is raw
memory: a wrong distance would read anything, so all distances are worked out and checked here.
"""

import sys
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from packhorse.util.arrays import Array, Ints
from packhorse.util.jit import kernel
from packhorse.util.numba_internals import copy_tile, prefetch

PlaneLayout: TypeAlias = tuple[str | None, int, int, int]
"""A stack of planes in this process: its form, or None unless it lies by columns; the address of the
first plane; the step to the next; and their number."""

_SMALL = 1024


@kernel
def _transpose_planes(source: Array, shifts: Ints, targets: Array) -> None:
    """Copy column-major planes, which lie ``shifts`` bytes from ``source``, into row-major targets.

    It goes by bands of columns, so that the cache holds a band and its lines of the target are filled
    whole. The last tile of each row and column overlaps the one before.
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


def _is_column_major(plane: Array) -> bool:
    """Return whether a matrix lies by columns and is large enough, so that the kernel takes it."""
    down, across = plane.strides
    return down == plane.itemsize != abs(across) and plane.size >= _SMALL and min(plane.shape) >= 8


def layout_of(planes: Array, *traits: object) -> PlaneLayout:
    """Say where a stack of planes lies. Stacks have one form only if their ``traits`` agree too."""
    form = planes.dtype.str, planes.shape[1:], planes.strides[1:], traits
    name = sys.intern(repr(form)) if _is_column_major(planes[0]) else None
    return name, planes.ctypes.data, planes.strides[0], len(planes)


def copy_planes(
    first: Array, layout: PlaneLayout, wanted: Iterable[tuple[PlaneLayout, int]], targets: Array
) -> None:
    """Copy the ``wanted`` planes, each given by its stack and its number, in one call.

    ``first`` is plane 0 of the stack that ``layout`` describes. The caller must hold all the stacks.
    """
    form, origin, _, _ = layout
    shifts = [
        address - origin + step * number
        for (its_form, address, step, count), number in wanted
        if its_form == form and 0 <= number < count
    ]
    fits = targets.shape == (len(shifts), *first.shape) and targets.strides[2] == targets.itemsize
    if form is None or not fits:
        raise AssertionError("The planes do not fit their targets.")
    _transpose_planes(first, np.array(shifts), targets)


def copy_plane(source: Array, target: Array) -> None:
    """Copy any matrix into one of the same shape and the same type, or float32, or int64."""
    _copy_stack(source[None], target[None])


def copy_box(source: Array, target: Array) -> None:
    """Copy an array of three axes into another, by planes that hold the fastest axis of each."""
    if abs(source.strides[0]) < abs(source.strides[1]):
        source, target = source.swapaxes(0, 1), target.swapaxes(0, 1)
    _copy_stack(source, target)


def _copy_stack(source: Array, target: Array) -> None:
    if source.strides[1] < 0:
        source, target = source[:, ::-1], target[:, ::-1]
    fits = target.shape == source.shape and target.strides[2] == target.itemsize
    if _is_column_major(first := source[0]) and fits:
        _transpose_planes(first, np.arange(len(source)) * source.strides[0], target)
    else:
        np.copyto(target, source, "unsafe")
