"""Building one piece, and the shelf on which the finished ones are kept.

A piece is a store, and is finished once it has a receipt. Building it twice, even at once, writes the
same bytes. The shelf's name is a digest of all that decides its pieces, so no others are found there.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec

from packhorse.errors import DataError, StoreError, TokenizerError
from packhorse.formats.base import Format
from packhorse.formats.files import Excerpt
from packhorse.formats.jsonl import JsonLines
from packhorse.preparing.cuts import Piece
from packhorse.preparing.lines import lines_before, lines_in, relocated
from packhorse.preparing.places import Place
from packhorse.preparing.upload import Extents, extents_of
from packhorse.preparing.work import Asked, Work
from packhorse.sources.base import Source
from packhorse.sources.selected import Selected
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.read import Store
from packhorse.util.background import side_by_side

VERSION = 1
"""Of what a shelf holds. It is part of the shelf's name, so pieces of another version are not read."""

BEGUN = "begun"


class Receipt(msgspec.Struct):
    """What the join needs to know of a piece before it fetches any."""

    fingerprint: str
    rows: int
    schema: bytes
    extents: Extents
    lines: int
    """Of a span of JSON Lines, how many lines begin in it."""
    found: list[str]
    """What ``Work.piece`` has given with it."""


@dataclass(frozen=True)
class Shelf:
    """The pieces of one input, cut in one way and read with one set of types."""

    place: Place

    def done(self) -> set[int]:
        """The numbers of the finished pieces."""
        return {int(name) for name in (self.place / "done").names() if name.isdecimal()}

    def has(self, piece: Piece) -> bool:
        """Whether a piece is finished."""
        return (self.place / "done").read(str(piece.number)) is not None

    def keep(self, piece: Piece, store: Store, receipt: Receipt) -> None:
        """Copy a piece in, and then its receipt."""
        self.of(piece).put(store.folder)
        (self.place / "done").write(str(piece.number), msgspec.json.encode(receipt))

    def of(self, piece: Piece) -> Place:
        """Where a piece's store is."""
        return self.place / str(piece.number)

    def receipts(self, pieces: list[Piece]) -> list[Receipt]:
        """Those of finished pieces."""

        def one(piece: Piece) -> Receipt:
            try:
                text = (self.place / "done").read(str(piece.number))
                return msgspec.json.decode(text or b"", type=Receipt)
            except msgspec.DecodeError:
                raise self.spoiled(piece) from None

        return side_by_side(one, pieces)

    def spoiled(self, piece: Piece) -> StoreError:
        """Take back a damaged piece, and give the error for it."""
        (self.place / "done").remove([str(piece.number)])
        return StoreError(
            f"The piece for {piece}, in {self.of(piece)}, is damaged. Run this again to rebuild it."
        )


@dataclass(frozen=True)
class Reading:
    """How any of the files is read as it would be among all of them."""

    about: DatasetMetadata
    format: Format
    columns: tuple[str, ...] | None
    leading: list[str]
    sure: bool


@dataclass
class Job:
    """All that a machine needs to build any piece."""

    source: Reading | Source
    asked: Asked
    identity: str
    shelf: Shelf

    @cached_property
    def work(self) -> Work:
        """Loaded once in each process."""
        work = self.asked.load()
        if work.identity != self.identity:
            raise TokenizerError(
                "A worker has loaded another tokenizer or template under the same name, so its ids "
                "would differ. Save the tokenizer in a folder that all nodes share, and name that."
            )
        return work

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"asked": self.asked.for_elsewhere()}
        return {name: value for name, value in state.items() if name != "work"}

    def __call__(self, piece: Piece) -> None:
        """Build a piece unless it is finished. TypeMismatch means that the guessed types don't fit."""
        if self.shelf.place.read(BEGUN) is None:
            raise StoreError(
                f"A worker does not find {self.shelf.place}. It has been removed, or it is not in "
                "storage that all nodes share. Choose a shared folder or a URL, and run this again."
            )
        if self.shelf.has(piece):
            return
        if isinstance(self.source, Reading):
            store, found, lines = self._from_files(self.source, piece)
        else:
            store, found = self.work.piece(Selected(self.source, range(piece.start, piece.stop)))
            lines = 0
        manifest, schema = store.manifest, store.schema.serialize().to_pybytes()
        extents = extents_of(store, store.schema)
        receipt = Receipt(manifest.fingerprint, manifest.rows, schema, extents, lines, found)
        self.shelf.keep(piece, store, receipt)

    def _from_files(self, reading: Reading, piece: Piece) -> tuple[Store, list[str], int]:
        format, shards = reading.format, piece.shards(reading.format)
        excerpt = Excerpt(
            reading.about, shards, format, reading.columns, reading.leading, reading.sure
        )
        if piece.shares == 1 or not isinstance(format, JsonLines):
            return *self.work.piece(excerpt), 0
        try:
            store, found = self.work.piece(excerpt)
        except DataError as error:
            before = partial(lines_before, format, shards[0])
            raise DataError(relocated(str(error), format, shards[0], before)) from None
        return store, found, lines_in(format, shards[0], excerpt.last_line)
