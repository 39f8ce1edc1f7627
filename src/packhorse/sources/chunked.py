"""Index many arrays as if they lay end to end, so that NumPy and the kernels reach any without a copy.

This is raw memory. Beneath is one array that runs from the first piece in memory to the last, and
what lies between two pieces may be unmapped or belong to something else. So every index is checked
here against its own piece, and that array leaves this module only as ``_Fenced``, which refuses
whatever would read across a gap. ``np.asarray`` can't be refused, and neither can a kernel: give the
values that are found here only to code that reads just the spans that came with them.

The safe design is a table of pieces, from which each batch's spans are first copied to one buffer.
That makes packs as fast, but batches of 32 windows of 4,096 tokens 7 to 8% slower, because waiting
for the tokens no longer overlaps with writing the batch.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from packhorse.sources.sequences import Sequences, checked_lengths, lengths_in, misplaced_tokens
from packhorse.util.arrays import Array, Ints, Ragged, offsets_of, read_only
from packhorse.util.jit import kernel
from packhorse.util.numba_internals import prefetch

_FACTS = {
    "__class__",
    "__dict__",
    "ctypes",
    "dtype",
    "flags",
    "itemsize",
    "ndim",
    "shape",
    "strides",
}


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise TypeError("these values lie apart in memory, so they must be taken row by row")


class _AddressRange:
    """A range of addresses in the form that NumPy takes. It keeps the arrays that lie there alive."""

    def __init__(self, arrays: list[Array], address: int, length: int) -> None:
        self.arrays = arrays
        self.__array_interface__ = {
            "version": 3,
            "typestr": arrays[0].dtype.str,
            "shape": (length,),
            "data": (address, True),
        }


def _spanning(arrays: Sequence[Array]) -> tuple[Array, Ints]:
    """Return one read-only array that spans some flat arrays in memory, and where each begins in it."""
    held = [np.require(array, arrays[0].dtype, ["C", "A"]) for array in arrays]
    sizes = np.fromiter(map(len, held), np.int64, len(held))
    if len(held) == 1 or not sizes.any():
        return read_only(held[0]), np.zeros(len(held), np.int64)
    addresses = np.array([array.__array_interface__["data"][0] for array in held], np.int64)
    first = int(addresses[sizes > 0].min())
    starts = np.where(sizes > 0, (addresses - first) // held[0].itemsize, 0)
    return np.asarray(_AddressRange(held, first, int((starts + sizes).max()))), starts


class _Fenced(np.ndarray[Any, Any]):
    """A spanning array that a kernel may index, but that gives Python only slices of one piece."""

    def __getattribute__(self, name: str) -> Any:
        if name not in _FACTS:
            raise AttributeError(f"values that lie apart in memory have no {name}")
        return super().__getattribute__(name)

    def __getitem__(self, span: Any) -> Any:
        if not isinstance(span, slice) or span.step is not None:
            _refuse()
        start, stop, _ = span.indices(len(self))
        memory, starts, stops = vars(self)["pieces"]
        if start < stop and not ((starts <= start) & (stop <= stops)).any():
            _refuse()
        return memory[start:stop]

    def __repr__(self) -> str:
        return f"<{self.dtype} in {len(vars(self)['pieces'][1]):,} pieces>"

    __str__ = __repr__
    __array_ufunc__ = __array_function__ = __iter__ = __contains__ = __buffer__ = _refuse


class ChunkedArray:
    """Flat arrays of one type, indexed as if they were joined. ``bounds`` says where each begins.

    >>> pieces = ChunkedArray([np.array([1, 2]), np.array([3, 4, 5])])
    >>> pieces.at(np.array([4, 0])), pieces.take(np.array([2, 1]), np.array([4, 2])).split()
    (array([5, 1]), [array([3, 4]), array([2])])
    """

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.bounds = offsets_of(np.fromiter(map(len, arrays), np.int64, len(arrays)))
        self._memory, starts = _spanning(arrays)
        self._shifts = starts - self.bounds[:-1]

    def _shifts_of(self, starts: Ints, stops: Ints) -> Ints:
        """Return how far some spans lie from their places in memory. Each must be within one piece."""
        pieces = np.searchsorted(self.bounds[1:-1], starts, "right")
        if ((starts < 0) | (stops < starts) | (stops > self.bounds[pieces + 1])).any():
            raise misplaced_tokens()
        return self._shifts[pieces]

    def at(self, places: Ints) -> Array:
        """Copy the values at some places."""
        return self._memory.take(places + self._shifts_of(places, places + 1))

    def take(self, starts: Ints, stops: Ints) -> Ragged:
        """Copy some spans, each of which must lie within one piece."""
        shifts = self._shifts_of(starts, stops)
        edges = np.stack([starts + shifts, stops + shifts], 1).ravel()
        return Ragged(self._memory, edges).take(np.arange(0, len(edges), 2))

    __reduce__ = _refuse


class ChunkedSequences:
    """Documents that lie in several arrays, such as several files, with none in two of them.

    ``offsets`` count through the arrays as if they were joined. If only some of the arrays are at
    hand, ``firsts`` says at which offset each begins. They must ascend.
    """

    def __init__(self, arrays: Sequence[Array], offsets: Ints, firsts: Ints | None = None) -> None:
        sizes = np.fromiter(map(len, arrays), np.int64, len(arrays))
        filled = np.flatnonzero(sizes) if sizes.any() else np.arange(1)
        memory, starts = _spanning([arrays[number] for number in filled.tolist()])
        self.offsets = offsets
        self.runs = Ragged(memory, offsets) if len(filled) == 1 and firsts is None else None
        """All the documents, if they lie end to end."""
        firsts, sizes = (offsets_of(sizes) if firsts is None else firsts)[filled], sizes[filled]
        self._table = np.stack([firsts, firsts + sizes, starts - firsts])
        self._fenced = memory.view(_Fenced)
        vars(self._fenced)["pieces"] = memory, starts, starts + sizes

    @property
    def sequences(self) -> Sequences:
        """The capability by which a source offers these documents."""
        return Sequences(
            self.lengths,
            lambda rows, _: self.locate(rows),
            contiguous=self.runs,
            offsets=lambda: self.offsets,
            spans=self.spans,
        )

    def lengths(self, rows: Ints) -> Ints:
        """Return how many tokens each of some rows has."""
        return lengths_in(self.offsets, rows, self._table.item(1, -1))

    def find(self, rows: Ints) -> tuple[Ragged, Ints] | None:
        """Find some rows as ``Sequences.locate`` does, or return None if one is not at hand."""
        if self.runs is not None:
            return self.runs, rows
        edges = np.zeros(max(1, 2 * len(rows)), np.int64)
        if not _place(self.offsets, rows, self._table, edges):
            return None
        # Read-only like a store's, or the kernels would be compiled a second time.
        edges.flags.writeable = False
        return _Located(self._fenced, edges), np.arange(0, 2 * len(rows), 2)

    def locate(self, rows: Ints) -> tuple[Ragged, Ints]:
        """Find some rows as ``Sequences.locate`` does, and raise if one is in none of the arrays."""
        if (found := self.find(rows)) is None:
            raise misplaced_tokens()
        return found

    def spans(self, begins: Ints, ends: Ints, most: int) -> tuple[Array, Ints, Ints] | None:
        """Return the values for a kernel, and where some spans of up to ``most`` tokens lie in them.

        One end may stand for all. The result is None if a span is not within one piece.
        """
        starts, stops = np.empty_like(begins), np.empty_like(begins)
        placed = _place_spans(begins, ends, most, self._table, starts, stops)
        return (self._fenced, starts, stops) if placed else None

    def take(self, rows: Ints) -> Ragged:
        """Copy some rows."""
        runs, index = self.locate(rows)
        checked_lengths(runs, index)
        return runs.take(index)

    __reduce__ = _refuse


class _Located(Ragged):
    """Rows within a spanning array, in which every other run is a row and the rest are gaps."""

    def take(self, rows: Ints) -> Ragged:
        if ((rows < 0) | (rows % 2 == 1)).any():
            _refuse()
        return Ragged(vars(self.values)["pieces"][0], self.offsets).take(rows)


@kernel
def _place(offsets: Ints, rows: Ints, table: Ints, edges: Ints) -> bool:
    """Write where each row lies in memory to ``edges``. Return False if one is not within one piece.

    ``table`` has where the pieces begin and end, and how far they lie from their offsets.
    """
    firsts, lasts, shifts = table[0], table[1], table[2]
    for row in rows:
        prefetch(offsets, row, row + 1)
    for i in range(len(rows)):
        if not 0 <= rows[i] < len(offsets) - 1:
            return False
        edges[2 * i] = offsets[rows[i]]
    pieces, width = np.zeros(len(rows), np.int64), len(firsts)
    while width > 1:  # The searches go in step, so that none waits for the one before.
        half = width >> 1
        for i in range(len(rows)):
            pieces[i] += half * (firsts[pieces[i] + half] <= edges[2 * i])
        width -= half
    for i in range(len(rows)):
        start, stop, edges[2 * i] = edges[2 * i], offsets[rows[i] + 1], 0
        if start == stop:  # It needs no piece.
            continue
        piece = pieces[i]
        if not firsts[piece] <= start < stop <= lasts[piece]:
            return False
        edges[2 * i], edges[2 * i + 1] = start + shifts[piece], stop + shifts[piece]
    return True


@kernel
def _place_spans(
    begins: Ints, ends: Ints, most: int, table: Ints, starts: Ints, stops: Ints
) -> bool:
    firsts, lasts, shifts = table[0], table[1], table[2]
    for i in range(len(begins)):
        start, stop = begins[i], min(ends[min(i, len(ends) - 1)], begins[i] + most)
        piece = max(0, np.searchsorted(firsts, start, side="right") - 1)
        if not firsts[piece] <= start < stop <= lasts[piece]:
            return False
        starts[i], stops[i] = start + shifts[piece], stop + shifts[piece]
    return True
