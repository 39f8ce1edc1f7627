"""A store as a source, and a source into a store."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from packhorse.arrays import Ints
from packhorse.columns import Vocabulary
from packhorse.errors import StoreError
from packhorse.hashing import digest
from packhorse.messages import printable
from packhorse.sources.base import Source
from packhorse.sources.held import ArrowColumn, Held
from packhorse.sources.table import Table
from packhorse.store import manifest as mf
from packhorse.store.build import Build, build_at
from packhorse.store.parts import Part, Position
from packhorse.store.read import Store


class Stored(Table):
    """The rows of a store. ``selection`` is the source that they were made from, row for row."""

    def __init__(self, store: Store, selection: Source | None = None) -> None:
        self.store = store
        self._selection = selection
        self._names = [name for name in store.schema.names if name not in mf.ORIGIN]
        self._held: dict[str, Held] = {}

    def __len__(self) -> int:
        return self.store.manifest.rows

    @property
    def column_names(self) -> list[str]:
        return self._names

    @property
    def stored_names(self) -> list[str]:
        return list(self.store.schema.names)

    def held(self, name: str) -> Held:
        if name not in self._held:
            store = self.store
            check = partial(store.check_offsets, name)
            self._held[name] = ArrowColumn(store.schema.field(name), store.column(name), check)
        return self._held[name]

    @property
    def fingerprint(self) -> str:
        return self.store.manifest.fingerprint

    @property
    def identity(self) -> str:
        manifest = self.store.manifest
        checksums = {name: file.checksum for name, file in manifest.files.items()}
        return digest(checksums, vars(self.vocabulary))

    @property
    def about(self) -> mf.About:
        return self.store.manifest.about

    @property
    def label(self) -> str:
        return self.about.source

    @property
    def vocabulary(self) -> Vocabulary:
        return self.about.vocabulary

    @property
    def counts(self) -> Counter[str]:
        return Counter(self.store.manifest.counts)

    def numbers(self, rows: Ints) -> Ints:
        return rows if self._selection is None else self._selection.numbers(rows)

    @property
    def file_names(self) -> Sequence[str]:
        return self.store.file_names

    def origin(self, row: int) -> str | None:
        if mf.FILE not in self.stored_names:
            return None
        origins = pa.table({name: self.store.column(name).slice(row, 1) for name in mf.ORIGIN})
        return origin_in(origins, 0, self)

    def parts(self, position: Position) -> Iterator[Part]:
        for part in super().parts(position):
            # The counts go with the rows, once.
            yield replace(part, counts=self.counts) if part.next is None else part

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.store, self._selection)


def origin_in(table: pa.Table, row: int, source: Source) -> str | None:
    """The file and line of one row of a table that came from ``source``, if the table has them."""
    if mf.FILE not in table.column_names:
        return None
    file, line = table[mf.FILE][row].as_py(), table[mf.LINE][row].as_py()
    name, unit = printable(source.file_names[file]), source.about.origin_unit
    return name if unit == "file" else f"{name}, {unit} {line:,}"


def copy_of(source: Source, verb: str) -> Build:
    """The build that stores a source's rows as they are."""
    identity = source.identity
    recipe = None if identity is None else {"input": identity}
    return Build(verb, recipe, source.parts, source.about, source.file_names)


def save(source: Source, folder: Path, overwrite: bool) -> Stored:
    """Write a source's rows to a folder, unless just those are there already."""
    with contextlib.suppress(StoreError):
        if mf.is_store(folder) and (there := Stored(Store(folder))).identity == source.identity:
            return there
    return Stored(build_at(folder, copy_of(source, "Saving"), overwrite=overwrite))
