"""Fast copies of scattered rows of a large array, which asks memory for all rows before it copies."""

import functools
from collections.abc import Callable

import numpy as np

from packhorse.plan.permutation import SORTED_UP_TO
from packhorse.sources.sequences import checked_lengths, misplaced_tokens
from packhorse.util.arrays import Array, Ints, Ragged, offsets_of, read_only
from packhorse.util.jit import kernel
from packhorse.util.numba_internals import prefetch

_FEW_ROWS = 16
_WIDE_BYTES = 1024
_AHEAD = 256


def taker(array: Array) -> Callable[[Ints], Array]:
    """Return the fastest function that copies some rows of an array."""
    size = array[:1].nbytes
    # Smaller data is shuffled with no kernel, and is not worth loading Numba for.
    large = len(array) > SORTED_UP_TO and array.flags.c_contiguous and array.flags.aligned
    if not large or not 8 < size <= _WIDE_BYTES or array.itemsize > 8:
        return functools.partial(array.take, axis=0)
    word = np.dtype(f"u{array.itemsize}")
    words = read_only(array.reshape(len(array), -1).view(word))
    width, dtype, shape = words.shape[1], array.dtype, (-1, *array.shape[1:])

    def take(rows: Ints) -> Array:
        if len(rows) >= _FEW_ROWS and _gather(
            words, rows, out := np.empty((len(rows), width), word)
        ):
            return out.view(dtype) if len(shape) == 2 else out.view(dtype).reshape(shape)
        return array.take(rows, axis=0)

    return take


def runs_taker(runs: Ragged) -> Callable[[Ints], Ragged]:
    """Return the fastest function that copies some ragged rows, and that checks their offsets."""
    values, size = runs.values, runs.values[:1].nbytes
    large = len(runs) > SORTED_UP_TO and values.flags.c_contiguous and size > 0
    data = read_only(values.reshape(-1).view(np.uint8)) if large else None

    def take(rows: Ints) -> Ragged:
        lengths = checked_lengths(runs, rows)
        if data is None or len(rows) < _FEW_ROWS:
            return runs.take(rows)
        offsets = offsets_of(lengths)
        out = np.empty((offsets[-1], *values.shape[1:]), values.dtype)
        if not _gather_runs(
            data, runs.offsets.take(rows), offsets, size, out.reshape(-1).view(np.uint8)
        ):
            raise misplaced_tokens()
        return Ragged(out, offsets)

    return take


@kernel
def _gather_runs(data: Array, starts: Ints, offsets: Ints, size: int, out: Array) -> bool:
    """Copy runs of values of ``size`` bytes end to end. Return False if one is out of bounds."""
    for i in range(len(starts)):
        length = (offsets[i + 1] - offsets[i]) * size
        if not 0 <= starts[i] * size <= len(data) - length:
            return False
        prefetch(data, starts[i] * size, starts[i] * size + min(length, 256))
    for i in range(len(starts)):
        into, run = out[offsets[i] * size : offsets[i + 1] * size], data[starts[i] * size :]
        for j in range(len(into)):
            into[j] = run[j]
    return True


@kernel
def _gather(array: Array, rows: Ints, out: Array) -> bool:
    """Copy some rows of an array. Return False if one is out of bounds."""
    width, flat = array.shape[1], array.reshape(-1)
    for first in range(0, len(rows), _AHEAD):
        for i in range(first, min(first + _AHEAD, len(rows))):
            if not 0 <= rows[i] < len(array):
                return False
            prefetch(flat, rows[i] * width, (rows[i] + 1) * width - 1 + 64 // flat.itemsize)
        for i in range(first, min(first + _AHEAD, len(rows))):
            row = np.uint64(rows[i])  # Unsigned, which spares the check for a negative index.
            for j in range(width):
                out[i, j] = array[row, j]
    return True
