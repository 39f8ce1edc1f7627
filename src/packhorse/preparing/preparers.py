"""What ``ph.prepare`` does to the rows: it stores them as they are, as tokens, or as chats."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.api import arguments, chat_options
from packhorse.chat import stored as chat_store
from packhorse.chat.fields import OPTIONAL, check_named
from packhorse.errors import DataError, PipelineError, StoreError, warn
from packhorse.formats.files import as_files
from packhorse.messages import listing
from packhorse.passes import row_passes
from packhorse.sources.base import Source
from packhorse.sources.selected import Selected
from packhorse.sources.sequences import all_lengths
from packhorse.sources.steps import Derived
from packhorse.sources.stored import StoreSource, copy_build, save
from packhorse.store import manifest as mf
from packhorse.store.build import Build, build_at, find_finished
from packhorse.store.cache import cached
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.parts import Part, Position
from packhorse.store.read import Store
from packhorse.text import tokenize
from packhorse.text.tokenization import Tokenization, TokenizeOptions
from packhorse.util.hashing import digest


@dataclass(frozen=True)
class PrepareOptions:
    """The user's arguments for tokenizing. Unlike a loaded tokenizer, they can be sent to workers."""

    tokenizer: Any = None
    column: str = "text"
    eos: object = True
    version: str | int | None = None
    chat: Any = None
    chat_options: Mapping[str, Any] = field(default_factory=dict)
    special_tokens: bool | None = None

    def check(self) -> None:
        """Refuse arguments that contradict each other."""
        if self.chat is not None and self.tokenizer is not None:
            raise PipelineError("chat= uses the model's own tokenizer, so leave out tokenizer=.")
        if self.tokenizer is None and self.special_tokens is not None:
            raise PipelineError(
                "special_tokens= goes with tokenizer=. For chats, it is one of the chat_options=."
            )
        if self.chat is None and self.chat_options:
            raise PipelineError("chat_options= are for chats. Name the model with chat=.")

    def make_preparer(self) -> "Preparer":
        """Load the tokenizer, if there is one, and return the preparer for these options."""
        if self.chat is not None:
            return _ChatPreparer(self)
        return Preparer(self) if self.tokenizer is None else _TextPreparer(self)

    def with_absolute_paths(self) -> "PrepareOptions":
        """Return a copy that also holds in a process with another working folder."""
        options = dict(self.chat_options)
        if options.get("root") is not None:
            options["root"] = _absolute(options["root"])
        tokenizer = self.tokenizer if self.tokenizer == "bytes" else _absolute(self.tokenizer)
        return replace(self, tokenizer=tokenizer, chat=_absolute(self.chat), chat_options=options)


def _absolute(name: Any) -> Any:
    """Make a name absolute if it is a path that exists, and leave any other value as it is."""
    local = isinstance(name, str | os.PathLike) and os.path.exists(os.path.expanduser(name))
    return os.path.abspath(os.path.expanduser(name)) if local else name


def _temporary_store(build: Build) -> Store:
    """Build a store on this machine's disk that lasts while it is in use."""
    return cached(replace(build, recipe=None, quiet=True))


class Preparer:
    """Turns a source into a store, whole or piece by piece. This base stores the rows as they are."""

    identity = ""
    """A digest of what was loaded, which must be the same on every machine."""

    def __init__(self, options: PrepareOptions) -> None:
        self.options = options

    def build(self, source: Source) -> Build:
        """Describe the build of a whole source in one process. A join makes the same store."""
        return copy_build(source, "Saving")

    def save_whole(self, source: Source, folder: Path, overwrite: bool) -> None:
        """Make the store in this process, without pieces, and warn of what was found."""
        save(source, folder, overwrite)

    def build_piece(self, source: Source) -> tuple[Store, list[str]]:
        """Build one piece, and return its store and the column names that ``check_whole`` needs."""
        return _temporary_store(replace(self.build(source), file_names=())), []

    def check_columns(self, names: list[str]) -> None:
        """Refuse input whose first rows lack the columns that are needed."""

    def check_whole(self, label: str, rows: int, found: Sequence[list[str]]) -> None:
        """Refuse pieces that together are not what one process would have made."""

    def report(self, manifest: mf.Manifest) -> None:
        """Warn of what was found when the store was built. This is done on every run."""
        for note in manifest.about.notes:
            warn(note)


class _TextPreparer(Preparer):
    """Tokenizes a column of text."""

    def __init__(self, options: PrepareOptions) -> None:
        super().__init__(options)
        encoder = arguments.encoder_for(options.tokenizer, options.version)
        columns = TokenizeOptions((options.column,))
        self._work = Tokenization(encoder, columns, options.eos, options.special_tokens)
        self._framing = self._work.framing
        self.identity = digest(self._framing.cache_key, self._framing.vocabulary.size)

    def build(self, source: Source) -> Build:
        return tokenize.token_build(source, self._work)

    def save_whole(self, source: Source, folder: Path, overwrite: bool) -> None:
        store = tokenize.build_in_folder(
            folder, self.build(source), self._framing.encoder, overwrite
        )
        self.report(store.manifest)

    def check_columns(self, names: list[str]) -> None:
        self._work.check_columns(names)

    def report(self, manifest: mf.Manifest) -> None:
        super().report(manifest)
        tokenize.report_counts(manifest, self._framing)


class _ChatPreparer(Preparer):
    """Tokenizes chats. It keeps only those that have something to learn, and counts the others."""

    def __init__(self, options: PrepareOptions) -> None:
        super().__init__(options)
        self._encoder = chat_options.encoder_of(options.chat, **options.chat_options)
        self.identity = digest(self._encoder.recipe)

    def build(self, source: Source) -> Build:
        encoder, identity = self._encoder, source.cache_key
        recipe = None if identity is None else {"input": identity, **encoder.recipe}
        parts = partial(
            chat_store.chat_parts, source, partial(row_passes.read_for_chats, source), encoder
        )
        return Build(
            "Tokenizing",
            recipe,
            parts,
            encoder.about(source.info.about),
            source.provenance.file_names,
        )

    def save_whole(self, source: Source, folder: Path, overwrite: bool) -> None:
        with contextlib.suppress(StoreError):  # It may have been made in pieces.
            if (existing := find_finished(folder, self.build(source).recipe, False)) is not None:
                self.report(existing.manifest)
                return
        made = chat_store.store_chats(
            source, partial(row_passes.read_for_chats, source), self._encoder
        )
        build_at(folder, _copy_with_counts(made, made.provenance.counts, ()), overwrite=overwrite)

    def build_piece(self, source: Source) -> tuple[Store, list[str]]:
        notes: tuple[str, ...] = ()
        if as_files(source) is not None:
            source = StoreSource(_temporary_store(copy_build(source, "Reading")))
            notes = source.info.about.notes
        if not len(source):
            return _empty_store(source.info.about, Counter(), notes), []
        every = StoreSource(_temporary_store(self.build(source)))
        kept = [start + np.flatnonzero(lengths) for start, lengths in all_lengths(every)]
        made: Source = Selected(every, np.concatenate(kept))
        notes += every.info.about.notes
        if self._encoder.takes_images:
            if not len(made):  # With no rows to go by, its images would get another type.
                return _empty_store(source.info.about, every.counts, notes), source.schema.names
            made = Derived(made, chat_store.ResolveImagePaths(self._encoder.root_of(source)))
        return _temporary_store(_copy_with_counts(made, every.counts, notes)), source.schema.names

    def check_columns(self, names: list[str]) -> None:
        self._encoder.reader.columns(names)

    def check_whole(self, label: str, rows: int, found: Sequence[list[str]]) -> None:
        if not rows:
            raise DataError(
                f"{label}: none of its chats has anything to learn. Check that they have answers, "
                'or pass learn="all".'
            )
        fields_of = self._encoder.reader.columns
        every = list(dict.fromkeys(name for names in found for name in names))
        check_named(self._encoder.reader.fields, every)
        whole = fields_of(every)
        for names in dict.fromkeys(map(tuple, filter(None, found))):
            fields = fields_of(list(names))
            if whole.keys() - fields.keys() - OPTIONAL or any(
                not set(columns) <= set(whole.get(name, ())) for name, columns in fields.items()
            ):
                raise DataError(
                    f"{label}: some of its chats have the fields {listing(fields)}, and others have "
                    f"{listing(whole)}. Prepare the two forms apart, or choose one with columns=."
                )

    def report(self, manifest: mf.Manifest) -> None:
        super().report(manifest)
        for note in chat_store.chat_warnings(Counter(manifest.counts)):
            warn(f"{manifest.about.source}: {note}")


def _copy_with_counts(source: Source, counts: Counter[str], notes: tuple[str, ...]) -> Build:
    """Describe a copy of some rows that also keeps the counts and warnings of the rows left out."""

    def parts(position: Position) -> Iterator[Part]:
        for part in source.arrow.parts(position):
            yield replace(part, counts=counts, notes=notes) if part.next is None else part

    return replace(copy_build(source, "Saving"), parts=parts)


def _empty_store(about: DatasetMetadata, counts: Counter[str], notes: tuple[str, ...]) -> Store:
    """Build a piece that has no rows, but only counts and warnings."""
    part = Part(pa.table({}), None, 1.0, counts, notes)
    return _temporary_store(Build("Saving", None, lambda _: iter([part]), about, ()))
