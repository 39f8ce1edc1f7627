"""Documents that the user's code makes, held to the lengths that their batches were planned by."""

from functools import cached_property

import numpy as np

from packhorse.arrays import TOKENS, Ints, Ragged, as_numpy, offsets_of, read_only
from packhorse.columns import Column, Visit, values_of
from packhorse.errors import DataError
from packhorse.hashing import digest, digest_bytes
from packhorse.messages import count, show
from packhorse.sources.base import Operator, Source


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


def runs_of(source: Source, column: Column, rows: Ints) -> Ragged:
    """Token ids in any form that the user's code gives them, end to end."""
    documents = []
    for row, value in zip(rows.tolist(), values_of(TOKENS, column), strict=True):
        ids = as_numpy(() if value is None else value)
        if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0)):
            raise DataError(
                f'{source.place(row)}, column "{TOKENS}": expected a flat list of whole numbers, '
                f"none negative, found {show(value)}."
            )
        documents.append(ids)
    values = np.concatenate([np.empty(0), *documents], dtype=np.int64, casting="unsafe")
    offsets = offsets_of(np.fromiter(map(len, documents), np.int64, len(documents)))
    return Ragged(read_only(values), read_only(offsets))
