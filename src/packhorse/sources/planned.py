"""Documents that the user's code makes, held to the lengths that their batches were planned by."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import count, show
from packhorse.sources.base import Operator, Source
from packhorse.sources.columns import Column, Loose, values_of
from packhorse.sources.visit import Visit
from packhorse.util.arrays import (
    TOKENS,
    Array,
    Ints,
    Ragged,
    as_numpy,
    as_ragged,
    offsets_of,
    read_only,
)
from packhorse.util.hashing import digest, digest_bytes


class Planned(Operator):
    """``lengths`` were given or measured. If None, they are those of the ids beneath the code.

    So were the numbers of ``images``, if there are any.
    """

    def __init__(self, inner: Source, lengths: Ints | None, images: Ints | None = None) -> None:
        super().__init__(inner)
        self._lengths, self.images = lengths, images

    @property
    def has_lengths(self) -> bool:
        return True

    @cached_property
    def fingerprint(self) -> str:
        inner = self.inner.fingerprint
        costs = [digest_bytes(each) for each in (self._lengths, self.images) if each is not None]
        return digest(inner, *costs) if costs else inner

    def lengths(self, rows: Ints, column: str = TOKENS) -> Ints:
        return self.inner.lengths(rows, column) if self._lengths is None else self._lengths[rows]

    def locate(self, rows: Ints, visit: Visit, column: str = TOKENS) -> tuple[Ragged, Ints]:
        found = runs_of(self.inner, self.inner.read(rows, [column], visit)[column], rows)
        check_lengths(self, rows, found.lengths())
        return found, np.arange(len(rows))


def check_lengths(source: Source, rows: Ints, real: Ints) -> None:
    """Refuse documents that do not have the lengths that they were planned with."""
    planned = source.lengths(rows)
    if (changed := np.flatnonzero(planned != real)).size:
        at = changed[0]
        raise DataError(
            f"{source.place(int(rows[at]))}: it was planned with {count(planned[at], 'token')}, "
            f"and has {real[at]:,}. A lazy map must keep each document's length. Put .cache() "
            "after the map, or pass the right lengths=."
        )


def runs_in(name: str, column: Column, place: Callable[[int], str] | None = None) -> Ragged:
    """A column of lists of whole numbers, in whatever form it came. ``place`` names one of its rows."""
    numbers = column.numbers if isinstance(column, Loose) else column
    if isinstance(numbers, np.ndarray) and numbers.ndim == 2:
        numbers = as_ragged(numbers)
    if isinstance(numbers, Ragged) and _are_whole(numbers.values):
        return numbers
    values = values_of(name, column)
    rows = [as_numpy(() if value is None else value) for value in values]
    if (
        bad := next((at for at, row in enumerate(rows) if not _are_whole(row, 0)), None)
    ) is not None:
        raise _not_whole(name, values[bad], None if place is None else place(bad))
    flat = np.concatenate([np.empty(0), *rows], dtype=np.int64, casting="unsafe")
    return Ragged(flat, offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))


def _are_whole(values: Array, or_size: int = -1) -> bool:
    return values.ndim == 1 and (values.dtype.kind in "iu" or values.size == or_size)


def _not_whole(name: str, value: object, place: str | None) -> DataError:
    where = "Column" if place is None else f"{place}, column"
    rule = "a flat list of whole numbers" + ", none negative" * (name == TOKENS)
    return DataError(f"{where} {show(name)}: expected {rule}, found {show(value)}.")


def runs_of(source: Source, column: Column, rows: Ints) -> Ragged:
    """Token ids in any form that the user's code gives them, end to end from 0, as int64."""
    runs = runs_in(TOKENS, column, lambda at: source.place(int(rows[at])))
    first, offsets = runs.offsets[0], runs.offsets - runs.offsets[0]
    values = runs.values[first : runs.offsets[-1]].astype(np.int64, copy=False)
    if values.min(initial=0) < 0:
        at = int(np.searchsorted(offsets, np.argmax(values < 0), "right")) - 1
        raise _not_whole(TOKENS, values_of(TOKENS, column)[at], source.place(int(rows[at])))
    return Ragged(read_only(np.ascontiguousarray(values)), read_only(offsets))
