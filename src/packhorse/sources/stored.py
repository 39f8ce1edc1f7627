"""Stores as sources, and the functions that write a source's rows to a store."""

import contextlib
import os
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from packhorse.errors import StoreError, warn
from packhorse.io.file import file_from_stat
from packhorse.sources.arrow_rows import ArrowRows, arrow_field, parts_of, table_from
from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.column_data import ArrowColumn, ColumnData
from packhorse.sources.provenance import Index
from packhorse.sources.root import Root
from packhorse.sources.schema import Field, Role, Schema
from packhorse.sources.table import ColumnarSource
from packhorse.sources.trials import run_trial
from packhorse.sources.watch import Watch
from packhorse.store import manifest as mf
from packhorse.store import revisions
from packhorse.store.build import Build, build_at
from packhorse.store.cache import cached
from packhorse.store.files import sync
from packhorse.store.metadata import FILE, ORIGIN, DatasetMetadata, Vocabulary
from packhorse.store.parts import Part, Position
from packhorse.store.read import Store
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest, stronger


class ManifestSource(Root):
    """A source that takes its facts from a store's manifest, wherever the store lies."""

    @property
    @abstractmethod
    def manifest(self) -> mf.Manifest:
        """The store's manifest."""

    def __len__(self) -> int:
        return self.manifest.rows

    @property
    def fingerprint(self) -> str:
        return stronger(
            self.manifest.fingerprint, revisions.VALUES_CHANGED if self.values_changed else None
        )

    @property
    def values_changed(self) -> bool:
        return (
            revisions.VALUES_CHANGED in self.manifest.counts
            and revisions.ROWS_CHANGED not in self.manifest.counts
        )

    @property
    def cache_key(self) -> str:
        checksums = {name: file.checksum for name, file in self.manifest.files.items()}
        about = self.info.about
        chat = [] if about.chat is None else [about.chat.key]
        made: list[Any] = [[name, each.identity] for name, each in about.tokenized.items()]
        made += [["boxes", about.boxes, about.boxes_on, about.category_ids]] if about.boxes else []
        made += [each for each in about.folders.items() if each[1] != ""]
        return digest(
            checksums, about.vocabulary.identity, about.classes, about.rates, *chat, *made
        )

    @cached_property
    def info(self) -> SourceInfo:
        return SourceInfo(self.manifest.about.source, self.manifest.about)

    @property
    def recipe(self) -> dict[str, str] | None:
        return self.manifest.recipe

    def described(self) -> dict[str, Any]:
        return super().described() | {"format": "store"}

    @property
    def counts(self) -> Counter[str]:
        counts = self.manifest.counts.items()
        return Counter({name: n for name, n in counts if name not in revisions.MARKS})


class StoreSource(ManifestSource, ColumnarSource):
    """The rows of a store on this machine, which are mapped and never loaded whole.

    ``numbering`` is that of the source that they were made from. ``vocabulary`` is what is known of
    their tokenizer now: models that share one share a store, whose manifest speaks only of the first.
    """

    def __init__(
        self, store: Store, numbering: tuple[Index, ...] = (), vocabulary: Vocabulary | None = None
    ) -> None:
        self.store = store
        self._about = _updated(store.manifest.about, vocabulary)
        self._numbering = numbering
        self._held: dict[str, ColumnData] = {}

    @property
    def manifest(self) -> mf.Manifest:
        return self.store.manifest

    @cached_property
    def info(self) -> SourceInfo:
        return SourceInfo(self._about.source, self._about)

    @cached_property
    def schema(self) -> Schema:
        fields = (arrow_field(each) for each in self.store.schema if each.name not in ORIGIN)
        return Schema.of(map(self._with_mask_role, fields), self._about)

    def _with_mask_role(self, field: Field) -> Field:
        """Tell masks from other images, which only their mode does."""
        if field.role is not Role.IMAGE or not len(self):
            return field
        (first,) = self.column_data(field.name).take_deferred(np.arange(1))  # type: ignore[misc]
        return replace(field, role=Role.MASK) if getattr(first, "mode", "") in ("P", "I") else field

    @property
    def stored_names(self) -> list[str]:
        return list(self.store.schema.names)

    def column_data(self, name: str) -> ColumnData:
        if name not in self._held:
            store = self.store
            check = partial(store.check_offsets, name)
            self._held[name] = ArrowColumn(store.schema.field(name), store.column(name), check)
        return self._held[name]

    @property
    def numbering(self) -> tuple[Index, ...]:
        return self._numbering

    @property
    def file_names(self) -> Sequence[str]:
        return self.store.file_names

    def add_files(self, watch: Watch) -> None:
        watch.add(file_from_stat(path, found) for path, found in self.store.stats.items())

    def origins(self, rows: Ints) -> pa.Table | None:
        if FILE not in self.stored_names:
            return None
        return table_from([self.column_data(name).stored(rows) for name in ORIGIN])

    def local_paths(self) -> list[str]:
        return [*super().local_paths(), os.fspath(self.store.folder)]

    @property
    def arrow(self) -> ArrowRows:
        return super().arrow._replace(parts=self._parts)

    def _parts(self, position: Position) -> Iterator[Part]:
        for part in parts_of(self, position):
            # The counts go with the rows, once.
            yield replace(part, counts=self.counts) if part.next is None else part

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreSource, (self.store, self._numbering, self.info.vocabulary)


def _updated(about: DatasetMetadata, vocabulary: Vocabulary | None) -> DatasetMetadata:
    """Return metadata with newer facts of the tokenizer, but with its first name, which keys hold."""
    if vocabulary is None:
        return about
    old = about.vocabulary
    model = vocabulary.model or (old.model if vocabulary.name == old.name else {})
    return about.changed(vocabulary=replace(vocabulary, name=old.name, model=model))


def update_tokenizer_facts(store: Store, vocabulary: Vocabulary) -> None:
    """Bring what a folder's manifest says of its tokenizer up to date, for those who only read it."""
    about = _updated(store.manifest.about, vocabulary)
    if about == store.manifest.about:
        return
    manifest = msgspec.structs.replace(store.manifest, about=about)
    written = store.folder / f".{mf.NAME}.{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):  # The folder may be read-only.
        written.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        sync(written)
        written.replace(store.folder / mf.NAME)


def copy_build(source: Source, verb: str) -> Build:
    """Describe the build that stores a source's rows as they are."""
    identity = source.cache_key
    recipe = None if identity is None else {"input": identity}
    return Build(
        verb,
        recipe,
        source.arrow.parts,
        source.info.about,
        source.provenance.file_names,
        trial=partial(run_trial, source),
    )


def _checked_build(source: Source, verb: str) -> Build:
    """Describe the same build for ``cache`` and ``save``, which say what images will take."""
    return replace(copy_build(source, verb), checks_room=True, total=source.arrow.total)


def open_made_store(
    source: Source, store: Store, vocabulary: Vocabulary | None = None
) -> StoreSource:
    """Open a store that was made from a source, whose row numbers it keeps if they are as many."""
    numbering = (
        source.provenance.numbering
    )  # First, as the length of large files costs converting them.
    kept = numbering if numbering and store.manifest.rows == len(source) else ()
    return repeat_warnings(StoreSource(store, kept, vocabulary))


def repeat_warnings(source: StoreSource) -> StoreSource:
    """Repeat the warnings that were given when a store's rows were read from their files."""
    for note in source.info.about.notes:
        warn(note)
    return source


def cache(source: Source) -> StoreSource:
    """Put a source's rows into the cache unless they are there, and return them as a source."""
    return open_made_store(
        source, cached(_checked_build(source, "Caching")), source.info.vocabulary
    )


def save(source: Source, folder: Path, overwrite: bool) -> StoreSource:
    """Write a source's rows to a folder, unless just those are there already."""
    with contextlib.suppress(StoreError):
        if (
            mf.is_store(folder)
            and StoreSource(there := Store(folder)).cache_key == source.cache_key
        ):
            update_tokenizer_facts(there, source.info.vocabulary)
            return StoreSource(there, (), source.info.vocabulary)
    store = build_at(folder, _checked_build(source, "Saving"), overwrite=overwrite)
    update_tokenizer_facts(store, source.info.vocabulary)
    return repeat_warnings(StoreSource(store, (), source.info.vocabulary))
