"""Documents that the user's code makes, held to the lengths that their batches were planned by."""

from functools import cached_property

from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.operators import Operator
from packhorse.sources.schema import IMAGES
from packhorse.sources.sequences import Sequences, sequences_of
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
