"""Columns that hold a list in each row, such as token ids, whose lengths batches are planned by."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import count, listing, show
from packhorse.sources.base import PASS_ROWS, Source
from packhorse.sources.columns import Column, UntypedNumbers, values_of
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

_MANY_ROWS = 4096


class Sequences(NamedTuple):
    """The capability of giving a column's lengths without a read, and its numbers without a copy."""

    lengths: Callable[[Ints], Ints]
    """Gives the length of each of some rows."""
    locate: Callable[[Ints, Visit], tuple[Ragged, Ints]]
    """Gives read-only runs of whole numbers that hold some rows, and which run is each row's."""
    known: bool = True
    """False if the lengths are those beneath a map that may change them, or take a read to find."""
    contiguous: Ragged | None = None
    """All rows, if they lie end to end in one read-only array."""
    offsets: Callable[[], Ints] | None = None
    """Gives where each row would begin if all lay end to end, if the source has such a table."""
    spans: Callable[[Ints, Ints, int], tuple[Array, Ints, Ints] | None] | None = None
    """Finds spans of those joined rows where they lie, if none of them runs on into another file."""
    in_place: Callable[[Ints], tuple[Ragged, Ints]] | None = None
    """Does as ``locate`` for numbers of any type, if they lie in one array in memory."""

    @classmethod
    def of(cls, runs: Ragged) -> "Sequences":
        """Describe rows that lie end to end in one read-only array."""
        return cls(
            partial(checked_lengths, runs),
            lambda rows, _: (runs, rows),
            contiguous=runs,
            in_place=lambda rows: (runs, rows),
        )

    @classmethod
    def of_numbers(cls, column: str, numbers: Ragged) -> "Sequences":
        """Describe rows in one array that are not flat lists of whole numbers, such as weights."""
        runs = Ragged(read_only(numbers.values), read_only(numbers.offsets))
        return cls(
            runs.lengths,
            lambda rows, _: (integer_runs(column, runs.take(rows)), np.arange(len(rows))),
            in_place=lambda rows: (runs, rows),
        )

    @classmethod
    def by_reading(
        cls, source: Source, column: str, lengths: Callable[[Ints], Ints]
    ) -> "Sequences":
        """Describe a column whose lengths are known, but whose values must be read to be found."""

        def locate(rows: Ints, visit: Visit) -> tuple[Ragged, Ints]:
            found = source.read(rows, [column], visit)[column]
            if column != TOKENS:
                return integer_runs(column, found), np.arange(len(rows))
            ids = token_runs(source, found, rows)
            check_lengths(source, rows, ids.lengths())
            return ids, np.arange(len(rows))

        return cls(lengths, locate)

    @classmethod
    def deferred(cls, find: Callable[[], "Sequences"]) -> "Sequences":
        """Describe a column that is costly to look at, and so is looked at only if it is used."""
        return cls(lambda rows: find().lengths(rows), lambda *given: find().locate(*given), False)

    def select(self, inner_rows: Callable[[Ints], Ints]) -> "Sequences":
        """Describe the same column for a selection, given the function that maps its rows to these."""
        lengths, locate, in_place = self.lengths, self.locate, self.in_place
        return Sequences(
            lambda rows: lengths(inner_rows(rows)),
            lambda rows, visit: locate(inner_rows(rows), visit),
            self.known,
            in_place=in_place and (lambda rows: in_place(inner_rows(rows))),
        )


def sequences_of(source: Source, column: str = TOKENS) -> Sequences:
    """Return the sequences of a column that must have them, or raise the error for the user."""
    if (found := source.sequences(column)) is None:
        raise no_tokens(source, column)
    return found


def has_lengths(source: Source) -> bool:
    """Return whether the rows are documents whose lengths are known without reading them."""
    return (tokens := source.sequences(TOKENS)) is not None and tokens.known


def contiguous_tokens(source: Source) -> Ragged | None:
    """Return every row's token ids, if they lie end to end in one read-only array."""
    return None if (tokens := source.sequences(TOKENS)) is None else tokens.contiguous


def all_lengths(source: Source) -> Iterator[tuple[int, Ints]]:
    """Yield every document's length in bounded memory: a first row, and the lengths from it on."""
    for start in range(0, len(source), PASS_ROWS):
        rows = np.arange(start, min(start + PASS_ROWS, len(source)))
        yield start, sequences_of(source).lengths(rows)


def no_tokens(source: Source, column: str = TOKENS) -> DataError:
    """Make the error for data that has no token ids where they are needed."""
    if column in source.schema.names:
        return DataError(f"Column {show(column)} must hold a list of whole numbers in each row.")
    return DataError(
        f'This needs token ids, and there is no column "{TOKENS}". The columns are: '
        f"{listing(source.schema.names)}. Call .tokenize(tokenizer) first."
    )


def checked_lengths(runs: Ragged, rows: Ints) -> Ints:
    """Return the lengths of some rows, and check their offsets, as opening a store checks none."""
    return lengths_in(runs.offsets, rows, len(runs.values))


def lengths_in(offsets: Ints, rows: Ints, total: int) -> Ints:
    """Return the lengths of some rows from their offsets, which must lie within ``total`` values."""
    if len(rows) > _MANY_ROWS and offsets.dtype == np.int64 and offsets.flags.c_contiguous:
        # A row's two offsets are fetched as one 16-byte number, so that it misses the cache once.
        pairs = np.ndarray(len(offsets) - 1, np.complex128, offsets, strides=(8,))
        starts, stops = pairs[rows].view(np.int64).reshape(-1, 2).T
    else:
        starts, stops = offsets.take(rows), offsets[1:].take(rows)
    lengths: Ints = stops - starts
    if len(rows) and (min(starts.min(), lengths.min()) < 0 or stops.max() > total):
        raise misplaced_tokens()
    return lengths


def misplaced_tokens() -> DataError:
    """Make the error for tokens that are not where the plan has them."""
    return DataError(
        "The token ids are not where they should be: their store is damaged, "
        "or their arrays were changed. ph.read(folder, verify=True) checks a store."
    )


def check_lengths(source: Source, rows: Ints, real: Ints) -> None:
    """Refuse documents that do not have the lengths that they were planned with."""
    planned = sequences_of(source).lengths(rows)
    if (changed := np.flatnonzero(planned != real)).size:
        at = changed[0]
        raise DataError(
            f"{source.provenance.place(int(rows[at]))}: it was planned with "
            f"{count(planned[at], 'token')}, and has {real[at]:,}. A lazy map must keep each "
            "document's length, or say how many tokens it adds, as in .map(function, adds=3). If "
            "that differs from draw to draw, put .repeat(1) after the map, to plan by what it has "
            "made. If it is not random, you can also put .cache() there, or pass the right lengths=."
        )


def integer_runs(name: str, column: Column, place: Callable[[int], str] | None = None) -> Ragged:
    """Convert a column of lists of whole numbers to runs. ``place`` names a row for an error."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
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


def token_runs(source: Source, column: Column, rows: Ints) -> Ragged:
    """Check token ids in any form that the user's code gives, and return them as int64 runs from 0."""
    runs = integer_runs(TOKENS, column, lambda at: source.provenance.place(int(rows[at])))
    first, offsets = runs.offsets[0], runs.offsets - runs.offsets[0]
    values = runs.values[first : runs.offsets[-1]].astype(np.int64, copy=False)
    if values.min(initial=0) < 0:
        at = int(np.searchsorted(offsets, np.argmax(values < 0), "right")) - 1
        raise _not_whole(
            TOKENS, values_of(TOKENS, column)[at], source.provenance.place(int(rows[at]))
        )
    return Ragged(read_only(np.ascontiguousarray(values)), read_only(offsets))
