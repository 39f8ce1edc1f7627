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
from packhorse.preparing.cuts import InputPiece
from packhorse.preparing.line_numbers import lines_before, lines_in, renumber_message
from packhorse.preparing.locations import Location
from packhorse.preparing.preparers import PrepareOptions, Preparer
from packhorse.preparing.upload import Extents, extents_of
from packhorse.sources.base import Source
from packhorse.sources.selected import Selected
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.read import Store
from packhorse.util.background import side_by_side

VERSION = 1
"""Of what a shelf holds. It is part of the shelf's name, so pieces of another version are not read."""

BEGUN = "begun"


class PieceSummary(msgspec.Struct):
    """What the join needs to know of a piece before it fetches any."""

    fingerprint: str
    rows: int
    schema: bytes
    extents: Extents
    lines: int
    """Of a span of JSON Lines, how many lines begin in it."""
    found: list[str]
    """What ``Preparer.piece`` has given with it."""


@dataclass(frozen=True)
class PieceFolder:
    """The pieces of one input, cut in one way and read with one set of types."""

    place: Location

    def done(self) -> set[int]:
        """The numbers of the finished pieces."""
        return {int(name) for name in (self.place / "done").names() if name.isdecimal()}

    def has(self, piece: InputPiece) -> bool:
        """Whether a piece is finished."""
        return (self.place / "done").read(str(piece.number)) is not None

    def keep(self, piece: InputPiece, store: Store, receipt: PieceSummary) -> None:
        """Copy a piece in, and then its receipt."""
        self.of(piece).put(store.folder)
        (self.place / "done").write(str(piece.number), msgspec.json.encode(receipt))

    def of(self, piece: InputPiece) -> Location:
        """Where a piece's store is."""
        return self.place / str(piece.number)

    def receipts(self, pieces: list[InputPiece]) -> list[PieceSummary]:
        """Those of finished pieces."""

        def one(piece: InputPiece) -> PieceSummary:
            try:
                text = (self.place / "done").read(str(piece.number))
                return msgspec.json.decode(text or b"", type=PieceSummary)
            except msgspec.DecodeError:
                raise self.spoiled(piece) from None

        return side_by_side(one, pieces)

    def spoiled(self, piece: InputPiece) -> StoreError:
        """Take back a damaged piece, and give the error for it."""
        (self.place / "done").remove([str(piece.number)])
        return StoreError(
            f"The piece for {piece}, in {self.of(piece)}, is damaged. Run this again to rebuild it."
        )


@dataclass(frozen=True)
class ParseSettings:
    """How any of the files is read as it would be among all of them."""

    about: DatasetMetadata
    format: Format
    columns: tuple[str, ...] | None
    leading: list[str]
    sure: bool


@dataclass
class PieceJob:
    """All that a machine needs to build any piece."""

    source: ParseSettings | Source
    asked: PrepareOptions
    identity: str
    shelf: PieceFolder

    @cached_property
    def work(self) -> Preparer:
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

    def __call__(self, piece: InputPiece) -> None:
        """Build a piece unless it is finished. TypeMismatch means that the guessed types don't fit."""
        if self.shelf.place.read(BEGUN) is None:
            raise StoreError(
                f"A worker does not find {self.shelf.place}. It has been removed, or it is not in "
                "storage that all nodes share. Choose a shared folder or a URL, and run this again."
            )
        if self.shelf.has(piece):
            return
        if isinstance(self.source, ParseSettings):
            store, found, lines = self._from_files(self.source, piece)
        else:
            store, found = self.work.piece(Selected(self.source, range(piece.start, piece.stop)))
            lines = 0
        manifest, schema = store.manifest, store.schema.serialize().to_pybytes()
        extents = extents_of(store, store.schema)
        receipt = PieceSummary(manifest.fingerprint, manifest.rows, schema, extents, lines, found)
        self.shelf.keep(piece, store, receipt)

    def _from_files(
        self, reading: ParseSettings, piece: InputPiece
    ) -> tuple[Store, list[str], int]:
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
            raise DataError(renumber_message(str(error), format, shards[0], before)) from None
        return store, found, lines_in(format, shards[0], excerpt.last_line)
