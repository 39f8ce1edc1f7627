"""Remembering what has become of short pieces of text, so that each distinct one costs work once."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from packhorse.text.encoder import as_texts, in_slices, take_rows
from packhorse.util.arrays import Array, Ints, Ragged
from packhorse.util.jit import kernel

_FIRST_PLACES = 1 << 12
_MOST_BYTES = 16 << 20
_SLICE_BYTES = 1 << 20


class PieceMemo:
    """Gives what ``convert`` makes of each piece of some UTF-8, and calls it only for new pieces.

    It begins afresh once it has 16 MB of them.
    """

    def __init__(self, convert: Callable[[pa.Array], Ragged], dtype: type[np.integer]) -> None:
        self._convert, self._dtype = convert, dtype
        self._forget()

    def _forget(self) -> None:
        self._pieces, self._results = _GrowingRows(np.uint8), _GrowingRows(self._dtype)
        self._table = np.zeros(_FIRST_PLACES, np.int32)

    def __call__(self, data: Array, cuts: Ints, firsts: Ints) -> Ragged:
        """Return the results of the pieces between ``cuts``, in rows that begin at ``firsts``."""
        try:
            numbers = self._number(data, cuts)
            for some in in_slices(as_texts(self._pieces.rows)[self._results.count :], _SLICE_BYTES):
                self._results.add(self._convert(some))
        except BaseException:  # Some pieces may have their numbers, and no results.
            self._forget()
            raise
        results = take_rows(self._results.rows, numbers)
        if len(self._pieces.rows.values) > _MOST_BYTES:
            self._forget()
        return Ragged(results.values, results.offsets[firsts])

    def _number(self, data: Array, cuts: Ints) -> Ints:
        """Return each piece's place among those that are known, to which the new ones are added."""
        numbers, done = np.empty(len(cuts) - 1, np.int64), 0
        while True:
            pieces, table = self._pieces, self._table
            pieces.reserve(len(table) // 2 - pieces.count, len(data))
            known = pieces.values, pieces.offsets, pieces.count
            more, pieces.count = _number_pieces(data, cuts[done:], numbers[done:], table, *known)
            done += more
            if done == len(numbers):
                return numbers
            self._pieces, self._table = _GrowingRows(np.uint8), np.zeros(4 * len(table), np.int32)
            old = pieces.rows
            old.values.flags.writeable = data.flags.writeable  # Or the kernel is compiled twice.
            self._number(old.values, old.offsets)


class _GrowingRows:
    """Rows of different lengths, with room for more after the first ``count``."""

    def __init__(self, dtype: type[np.integer]) -> None:
        self.values, self.offsets, self.count = np.empty(0, dtype), np.zeros(1, np.int64), 0

    @property
    def rows(self) -> Ragged:
        return Ragged(self.values[: self.offsets[self.count]], self.offsets[: self.count + 1])

    def reserve(self, rows: int, values: int) -> None:
        self.values = _with_room(self.values, self.offsets[self.count], values)
        self.offsets = _with_room(self.offsets, self.count + 1, rows)

    def add(self, rows: Ragged) -> None:
        self.reserve(len(rows), len(rows.values))
        used = self.offsets[self.count]
        self.values[used : used + len(rows.values)] = rows.values
        self.offsets[self.count : self.count + len(rows) + 1] = used + rows.offsets
        self.count += len(rows)


def _with_room(array: Array, used: int, more: int) -> Array:
    if used + more <= len(array):
        return array
    larger = np.empty(2 * used + more, array.dtype)
    larger[:used] = array[:used]
    return larger


@kernel
def _number_pieces(
    data: Array, cuts: Ints, numbers: Ints, table: Array, known: Array, ends: Ints, count: int
) -> tuple[int, int]:
    """Look pieces up until the table is half full. Return how many, and how many are then known."""
    mask = len(table) - 1
    for piece in range(len(numbers)):
        if 2 * count >= len(table):
            return piece, count
        start, size, code = cuts[piece], cuts[piece + 1] - cuts[piece], 0
        for at in range(start, start + size):
            code = (code + data[at] + 1) * 0x2545F4914F6CDD1D
        place = (code >> 32) & mask
        while table[place]:
            first, same = ends[table[place] - 1], 0
            if ends[table[place]] - first == size:
                while same < size and known[first + same] == data[start + same]:
                    same += 1
                if same == size:
                    break
            place = (place + 1) & mask
        if not table[place]:
            first = ends[count]
            for at in range(size):
                known[first + at] = data[start + at]
            count += 1
            table[place], ends[count] = count, first + size
        numbers[piece] = table[place] - 1
    return len(numbers), count
