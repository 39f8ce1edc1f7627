"""Many arrays behind one, so that NumPy and the kernels reach any of them without a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from packhorse.arrays import Array, Ints, Ragged, offsets_of, read_only
from packhorse.jit import kernel, prefetch
from packhorse.sources.base import changed_underneath, lengths_in, sound_lengths


class _Stretch:
    """Memory as NumPy takes it. It keeps the arrays that lie in it alive."""

    def __init__(self, pieces: list[Array], address: int, length: int) -> None:
        self.pieces = pieces
        self.__array_interface__ = {
            "version": 3,
            "typestr": pieces[0].dtype.str,
            "shape": (length,),
            "data": (address, True),
        }


def spanning(pieces: Sequence[Array]) -> tuple[Array, Ints]:
    """One read-only array from the first of some flat arrays in memory to the last, and their starts.

    What lies between them may be unmapped. So the array is never read as a whole, or pickled, and an
    index into it is first checked against its own piece.

    >>> values, starts = spanning([np.array([1, 2]), np.array([3])])
    >>> values[starts].tolist()
    [1, 3]
    """
    held = [np.require(piece, pieces[0].dtype, ["C", "A"]) for piece in pieces]
    sizes = np.fromiter(map(len, held), np.int64, len(held))
    if len(held) == 1 or not sizes.any():
        return read_only(held[0]), np.zeros(len(held), np.int64)
    addresses = np.array([piece.__array_interface__["data"][0] for piece in held], np.int64)
    first = int(addresses[sizes > 0].min())
    starts = np.where(sizes > 0, (addresses - first) // held[0].itemsize, 0)
    return np.asarray(_Stretch(held, first, int((starts + sizes).max()))), starts


class Scattered:
    """Documents whose ``offsets`` count through some pieces in turn. None lies in two of them."""

    def __init__(self, pieces: Sequence[Array], offsets: Ints) -> None:
        pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
        self.offsets = offsets
        self._values, starts = spanning(pieces)
        self._bounds = offsets_of(np.fromiter(map(len, pieces), np.int64, len(pieces)))
        self._shifts = starts - self._bounds[:-1]
        self.runs = Ragged(self._values, offsets) if len(pieces) == 1 else None
        """All the documents, if they lie end to end."""

    def lengths(self, rows: Ints) -> Ints:
        """How many tokens each of the rows has."""
        return lengths_in(self.offsets, rows, int(self._bounds[-1]))

    def locate(self, rows: Ints) -> tuple[Ragged, Ints]:
        """As ``Source.locate``. Of several pieces, every other run is a row, and the rest are gaps."""
        if self.runs is not None:
            return self.runs, rows
        edges = np.zeros(max(1, 2 * len(rows)), np.int64)
        if not _place(self.offsets, rows, self._bounds, self._shifts, edges):
            raise changed_underneath()
        # Read-only like a store's, or the kernels would be compiled a second time.
        edges.flags.writeable = False
        return Ragged(self._values, edges), np.arange(0, 2 * len(rows), 2)

    def take(self, rows: Ints) -> Ragged:
        """A copy of the given rows."""
        runs, index = self.locate(rows)
        sound_lengths(runs, index)
        return runs.take(index)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a view of mapped files can't be pickled")


@kernel
def _place(offsets: Ints, rows: Ints, bounds: Ints, shifts: Ints, edges: Ints) -> bool:
    """False if a row is not within one piece."""
    for row in rows:
        prefetch(offsets, row, row + 1)
    for i in range(len(rows)):
        if not 0 <= rows[i] < len(offsets) - 1:
            return False
        start, stop = offsets[rows[i]], offsets[rows[i] + 1]
        piece = min(np.searchsorted(bounds, start, side="right"), len(shifts)) - 1
        if not 0 <= start <= stop <= bounds[piece + 1]:
            return False
        edges[2 * i], edges[2 * i + 1] = start + shifts[piece], stop + shifts[piece]
    return True
