"""Building one piece of a store, and the folder in which the finished pieces are kept.

A piece is itself a store, and is finished once its summary is written. Building it twice, even at once,
writes the same bytes. The folder's name is a digest of all that decides its pieces, so no others are
found there.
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
"""The version of a piece folder's layout. It goes into the name, so no other version is read."""

BEGUN = "begun"
"""The marker file by which a worker knows that it sees the same folder as the coordinator."""


class PieceSummary(msgspec.Struct):
    """What the join needs to know of a piece before it fetches any. Its fields are stored format."""

    fingerprint: str
    rows: int
    schema: bytes
    extents: Extents
    lines: int
    """How many lines begin in the piece, if it is a span of JSON Lines."""
    found: list[str]
    """The column names that ``Preparer.build_piece`` has returned, for ``check_whole``."""


@dataclass(frozen=True)
class PieceFolder:
    """The folder of the pieces of one input, cut in one way and read with one set of types."""

    location: Location

    @property
    def _summary_folder(self) -> Location:
        return self.location / "done"

    def finished_numbers(self) -> set[int]:
        """Return the numbers of the finished pieces."""
        return {int(name) for name in self._summary_folder.names() if name.isdecimal()}

    def has(self, piece: InputPiece) -> bool:
        """Return whether a piece is finished."""
        return self._summary_folder.read(str(piece.number)) is not None

    def keep(self, piece: InputPiece, store: Store, summary: PieceSummary) -> None:
        """Copy a piece's store in, and then write its summary, which marks it as finished."""
        self.store_location(piece).put(store.folder)
        self._summary_folder.write(str(piece.number), msgspec.json.encode(summary))

    def store_location(self, piece: InputPiece) -> Location:
        """Return where a piece's store is kept."""
        return self.location / str(piece.number)

    def summaries(self, pieces: list[InputPiece]) -> list[PieceSummary]:
        """Read the summaries of some finished pieces."""

        def read(piece: InputPiece) -> PieceSummary:
            try:
                text = self._summary_folder.read(str(piece.number))
                return msgspec.json.decode(text or b"", type=PieceSummary)
            except msgspec.DecodeError:
                raise self.discard_damaged(piece) from None

        return side_by_side(read, pieces)

    def discard_damaged(self, piece: InputPiece) -> StoreError:
        """Mark a damaged piece as unfinished, and return the error to raise for it."""
        self._summary_folder.remove([str(piece.number)])
        return StoreError(
            f"The piece for {piece}, in {self.store_location(piece)}, is damaged. Run this again to "
            "rebuild it."
        )


@dataclass(frozen=True)
class ParseSettings:
    """What it takes to parse any one file of the input as it would be parsed among all of them."""

    about: DatasetMetadata
    format: Format
    columns: tuple[str, ...] | None
    leading: list[str]
    """The columns that the whole input begins with."""
    exact: bool
    """Whether the format's column types come from all rows, and not from the first ones."""


@dataclass
class PieceJob:
    """A function that builds any piece, and that can be pickled and sent to another machine."""

    source: ParseSettings | Source
    options: PrepareOptions
    identity: str
    """The coordinator's ``Preparer.identity``, which each worker's must equal."""
    folder: PieceFolder

    @cached_property
    def preparer(self) -> Preparer:
        """The preparer, which is loaded once in each process."""
        preparer = self.options.make_preparer()
        if preparer.identity != self.identity:
            raise TokenizerError(
                "A worker has loaded another tokenizer or template under the same name, so its ids "
                "would differ. Save the tokenizer in a folder that all nodes share, and name that."
            )
        return preparer

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"options": self.options.with_absolute_paths()}
        return {name: value for name, value in state.items() if name != "preparer"}

    def __call__(self, piece: InputPiece) -> None:
        """Build a piece unless it is finished. Raise TypeMismatch if guessed types don't fit."""
        if self.folder.location.read(BEGUN) is None:
            raise StoreError(
                f"A worker does not find {self.folder.location}. It has been removed, or it is not in "
                "storage that all nodes share. Choose a shared folder or a URL, and run this again."
            )
        if self.folder.has(piece):
            return
        if isinstance(self.source, ParseSettings):
            store, found, lines = self._from_files(self.source, piece)
        else:
            rows, lines = Selected(self.source, range(piece.start, piece.stop)), 0
            store, found = self.preparer.build_piece(rows)
        manifest, schema = store.manifest, store.schema.serialize().to_pybytes()
        extents = extents_of(store, store.schema)
        summary = PieceSummary(manifest.fingerprint, manifest.rows, schema, extents, lines, found)
        self.folder.keep(piece, store, summary)

    def _from_files(
        self, settings: ParseSettings, piece: InputPiece
    ) -> tuple[Store, list[str], int]:
        """Build a piece of files, and return its store, its column names and its number of lines."""
        format, shards = settings.format, piece.shards(settings.format)
        excerpt = Excerpt(
            settings.about, shards, format, settings.columns, settings.leading, settings.exact
        )
        if piece.shares == 1 or not isinstance(format, JsonLines):
            return *self.preparer.build_piece(excerpt), 0
        try:
            store, found = self.preparer.build_piece(excerpt)
        except DataError as error:
            before = partial(lines_before, format, shards[0])
            raise DataError(renumber_message(str(error), format, shards[0], before)) from None
        return store, found, lines_in(format, shards[0], excerpt.last_line)
