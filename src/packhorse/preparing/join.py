"""Joining finished pieces into the store that one process would have made."""

import contextlib
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from packhorse.errors import StoreError
from packhorse.formats.files import as_files
from packhorse.formats.jsonl import JsonLines
from packhorse.preparing.cuts import InputPiece
from packhorse.preparing.line_numbers import renumber_message
from packhorse.preparing.locations import LocalFolder, Location, UrlPrefix
from packhorse.preparing.pieces import PieceFolder
from packhorse.preparing.preparers import Preparer
from packhorse.preparing.upload import Extents, UrlWriter, extents_of, tables_of
from packhorse.sources.base import Source
from packhorse.store import manifest as mf
from packhorse.store.build import MOST_NOTES, Build, build_at
from packhorse.store.metadata import FILE, LINE, ORIGIN
from packhorse.store.parts import Part, Position, schema_of
from packhorse.store.read import Store
from packhorse.store.types import conform
from packhorse.util.progress import Progress


class Join:
    """Writes finished pieces, in order, into one store. Only one piece is open at a time."""

    def __init__(
        self, source: Source, pieces: list[InputPiece], folder: PieceFolder, preparer: Preparer
    ) -> None:
        self._source, self._pieces, self._folder = source, pieces, folder
        self._summaries = summaries = folder.summaries(pieces)
        rows = sum(summary.rows for summary in summaries)
        preparer.check_whole(source.info.label, rows, [summary.found for summary in summaries])
        self._schemas = {
            text: pa.ipc.read_schema(pa.py_buffer(text))
            for text in dict.fromkeys(summary.schema for summary in summaries)
        }
        self._schema = schema_of(self._schemas.values())
        self._lines_before = [0]
        for piece, earlier in zip(pieces[1:], summaries, strict=False):
            self._lines_before.append(self._lines_before[-1] + earlier.lines if piece.share else 0)

    def into(self, out: Location, build: Build, overwrite: bool) -> None:
        """Make the store that ``build`` describes, at the location ``out``."""
        if isinstance(out, LocalFolder):
            via = str(self._folder.location)
            joining = replace(build, verb="Joining the pieces of", parts=self._parts, via=via)
            build_at(out.path, joining, overwrite=overwrite)
            return
        assert isinstance(out, UrlPrefix)
        old = out.read(mf.NAME)  # Read first, as one that appears later is another join's.
        if out.find_finished(build.recipe, overwrite) is None:
            if old is not None:  # So that nobody opens a store that is half replaced.
                out.remove([mf.NAME])
            self._upload(out, build)

    def _upload(self, out: UrlPrefix, build: Build) -> None:
        """Write the store straight to a URL, with no copy on the local disk."""
        counts, notes = Counter[str](), dict[str, None]()
        with Progress(f"Joining the pieces of {build.about.source}") as progress:
            extents = list(map(self._extents, self._pieces))
            upload = UrlWriter(out, self._schema, extents, build.file_names)
            try:
                with contextlib.closing(self._parts(())) as parts:
                    for part in parts:
                        upload.add(part.table)
                        counts += part.counts
                        notes |= dict.fromkeys(part.notes)
                        progress.update(part.share)
                about = build.about.changed(notes=tuple(notes)[:MOST_NOTES])
                upload.finish(about, build.file_names, counts, build.recipe)
            finally:
                upload.abandon()

    def _extents(self, piece: InputPiece) -> Extents:
        """Return how many values a piece adds to each flat array of the store.

        The piece is fetched for this only if the store has other columns or types than it has.
        """
        summary = self._summaries[piece.number]
        if self._schemas[summary.schema].equals(self._schema):
            return summary.extents
        with self._open_piece(piece) as store:
            return extents_of(store, self._schema)

    @contextlib.contextmanager
    def _open_piece(self, piece: InputPiece) -> Iterator[Store]:
        """Open a piece's store and check all of it. A damaged piece is discarded, and raises."""
        with contextlib.ExitStack() as stack:
            try:
                store = stack.enter_context(self._folder.store_location(piece).open_store())
                for name in store.schema.names:
                    store.validated_column(name)
            except StoreError as error:
                if isinstance(error.__cause__, OSError):  # It is this machine's disk.
                    raise
                raise self._folder.discard_damaged(piece) from None
            if store.manifest.fingerprint != self._summaries[piece.number].fingerprint:
                raise self._folder.discard_damaged(piece)
            yield store

    def _parts(self, position: Position) -> Generator[Part, None, None]:
        first, start = position or (0, 0)
        for piece in self._pieces[first:]:
            with self._open_piece(piece) as store:
                for table, stop in tables_of(store, start):
                    table = self._renumber_origins(conform(table, self._schema), piece)
                    part = Part(table, (piece.number, stop), piece.number / len(self._pieces))
                    is_last = stop >= store.manifest.rows
                    yield self._last_part(part, piece, store) if is_last else part
            start = 0

    def _last_part(self, part: Part, piece: InputPiece, store: Store) -> Part:
        """Give a piece's last part the piece's counts and warnings, and the next piece's position."""
        source, following = self._source, piece.number + 1
        counts, notes = Counter(store.manifest.counts), store.manifest.about.notes
        if (files := as_files(source)) is None:
            if following == len(self._pieces) and source.provenance.root is source:
                counts += source.provenance.counts
        elif piece.share and isinstance(format := files.format, JsonLines):
            before = partial(self._lines_before.__getitem__, piece.number)
            span = piece.shards(format)[0]
            notes = tuple(renumber_message(note, format, span, before) for note in notes)
        if files is not None and files.small:  # Opening them has already given their notes.
            notes = tuple(note for note in notes if note not in files.store.info.about.notes)
        next = (following, 0) if following < len(self._pieces) else None
        return Part(part.table, next, following / len(self._pieces), counts, notes)

    def _renumber_origins(self, table: pa.Table, piece: InputPiece) -> pa.Table:
        """Return a piece's rows with their files and lines numbered as in the whole input."""
        if not piece.files:
            return table
        files, lines = (table[name].to_numpy() for name in ORIGIN)
        # A share of a file has counted each of its row groups as a file.
        files = files + piece.start if piece.shares == 1 else np.full_like(files, piece.start)
        for name, values in ((FILE, files), (LINE, lines + self._lines_before[piece.number])):
            at = table.schema.get_field_index(name)
            table = table.set_column(at, table.field(at), pa.array(values, table.field(at).type))
        return table
