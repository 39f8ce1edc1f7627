"""Documents that the user's code makes, held to the lengths that their batches were planned by."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from packhorse.errors import PipelineError
from packhorse.plan.keys import derive
from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.columns import Columns, join_columns, plain_values, take_rows
from packhorse.sources.operators import Operator
from packhorse.sources.randomness import seeded
from packhorse.sources.schema import IMAGES
from packhorse.sources.sequences import Sequences, sequences_of
from packhorse.sources.visit import Trace, Visit
from packhorse.util.arrays import TOKENS, Ints
from packhorse.util.hashing import digest, digest_bytes


class Planned(Operator):
    """Rows with a promise of how many tokens, and perhaps how many ``images``, each will have.

    The ``lengths`` were given or measured. If they are None, they are those beneath the user's maps.
    """

    def __init__(self, inner: Source, lengths: Ints | None, images: Ints | None = None) -> None:
        super().__init__(inner)
        self._lengths, self._images = lengths, images

    @cached_property
    def info(self) -> SourceInfo:
        promised = (TOKENS,) if self._images is None else (TOKENS, IMAGES)
        return self.inner.info.after(None, promised=promised)

    @cached_property
    def fingerprint(self) -> str:
        inner = self.inner.fingerprint
        costs = [digest_bytes(each) for each in (self._lengths, self._images) if each is not None]
        return digest(inner, *costs) if costs else inner

    def sequences(self, column: str) -> Sequences | None:
        given = self._lengths if column == TOKENS else self._images if column == IMAGES else None
        if given is None and column != TOKENS:
            return self.inner.sequences(column)
        lengths = sequences_of(self.inner).lengths if given is None else given.__getitem__
        return Sequences.by_reading(self, column, lengths)


class SplitDocuments(Operator):
    """Documents of the user's code, of which those over ``length`` are split among packs.

    Each piece is cut from a run of the code of its own, perhaps on another rank. So a long document is
    made by itself, with every generator seeded by its draw and not by the batch.
    """

    def __init__(self, inner: Source, length: int) -> None:
        super().__init__(inner)
        self._length = length

    def sequences(self, column: str) -> Sequences | None:
        inner = self.inner.sequences(column)
        return inner and Sequences.by_reading(self, column, inner.lengths)._replace(
            known=inner.known
        )

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        long = sequences_of(self.inner).lengths(rows) > self._length
        if not long.any():
            return self.inner.read(rows, columns, visit)
        short, pieces = np.flatnonzero(~long), np.flatnonzero(long)
        _, firsts, documents = np.unique(visit.draws[pieces], True, True)
        parts = [
            self._read_alone(rows[at], columns, replace(visit, draws=visit.draws[at]))
            for at in pieces[firsts, None]
        ]
        if len(short):
            some = replace(visit, draws=visit.draws[short])
            parts.append(self.inner.read(rows[short], columns, some))
        order = np.empty(len(rows), np.int64)
        order[pieces], order[short] = documents, len(firsts) + np.arange(len(short))
        return {
            name: take_rows(join_columns(name, [part[name] for part in parts]), order)
            for name in parts[0]
        }

    def _read_alone(self, row: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        read, trace = partial(self.inner.read, row, columns, visit), visit.trace or Trace()
        if trace.owns_generators:
            key = derive(visit.seed, "split document", visit.epoch, visit.draws.item(0))
            if trace.own_generators:
                read = partial(trace.own_generators.seeded, key, read)
            return seeded(key, read, wait=visit.trace is not None)
        # Threads share the generators, so all that can be done is to notice a draw.
        found = read()
        if TOKENS in found and plain_values(found[TOKENS]) != plain_values(read()[TOKENS]):
            raise PipelineError(
                f"{self.provenance.place(row.item(0))}: it is split among packs, and your code gives "
                "it other tokens each time, so its pieces would not fit together. Draw from the "
                'generator of .map(function, random=True), or leave out executor="threads".'
            )
        return found


def with_split_length(source: Source, length: int) -> Source:
    """Return a source in which documents that are split, if any are, are those over ``length``."""
    return SplitDocuments(source.inner, length) if isinstance(source, SplitDocuments) else source
