"""The finished parts of a build, from which it goes on after a kill.

Parts are appended to the store's own files, and a journal notes their lengths and checksums. A part
that needs a wider type begins another *segment*. Only then are the rows written a second time, when
the segments are joined.
"""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import msgspec
import pyarrow as pa

from packhorse.errors import StoreError
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.store.read import Store
from packhorse.store.types import common_schema
from packhorse.store.write import FolderWriter, WriterCheckpoint

PART_BYTES = 32 << 20
"""About how much input makes one part, which bounds the memory of a build."""

Position: TypeAlias = tuple[int, ...]
"""Where a source goes on reading. Only the source knows what the numbers mean; ``()`` begins."""


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a source, with what was counted and warned of while they were read.

    ``next`` is the position that follows them, or None for the last part. ``share`` is how much of the
    source has been read, from 0 to 1.
    """

    table: pa.Table
    next: Position | None
    share: float
    counts: Counter[str] = field(default_factory=Counter)
    notes: tuple[str, ...] = ()


class StartOver(Exception):
    """A signal that a source takes back its parts, and is to be read again from its beginning."""


def schema_of(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return the schema that holds parts of these schemas. The origin columns always come last."""
    return pa.schema(sorted(common_schema(schemas), key=lambda column: column.name in ORIGIN))


class _Journal(msgspec.Struct):
    """The record from which a build goes on after a kill. Its fields are stored format."""

    recipe: dict[str, str] | None
    position: Position = ()
    counts: dict[str, int] = {}
    notes: list[str] = []
    segments: list[list[int]] = []
    """The number of rows in each part of each segment."""
    schema: bytes = b""
    mark: WriterCheckpoint | None = None


class Parts:
    """The parts that a build has written so far, including any that an earlier run has left."""

    def __init__(self, folder: Path, recipe: dict[str, str] | None) -> None:
        self._folder = folder
        self._writer: FolderWriter | None = None
        try:
            self._journal = self._recover(recipe)
        except (OSError, ValueError, StoreError, msgspec.DecodeError):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            self._journal = _Journal(recipe)

    def _recover(self, recipe: dict[str, str] | None) -> _Journal:
        """Read an earlier run's journal and reopen its writer, or raise if they can't be used."""
        journal = msgspec.json.decode((self._folder / "journal").read_bytes(), type=_Journal)
        if recipe is None or journal.recipe != recipe:
            raise ValueError("the parts are of other data, or of code that can't be identified")
        *closed, last = (self._folder / str(number) for number in range(len(journal.segments)))
        for path in self._folder.iterdir():
            if path.is_dir() and path not in (*closed, last):
                shutil.rmtree(path)
        for path in closed:
            Store(path)
        schema = pa.ipc.read_schema(pa.py_buffer(journal.schema))
        self._writer = FolderWriter(last, schema, journal.mark)
        return journal

    @property
    def position(self) -> Position:
        """The position from which the source is to go on."""
        return self._journal.position

    @property
    def written(self) -> int:
        """The number of finished parts."""
        return sum(map(len, self._journal.segments))

    @property
    def counts(self) -> dict[str, int]:
        """The sum of the parts' counts."""
        return self._journal.counts

    @property
    def notes(self) -> list[str]:
        """The parts' warnings, each once."""
        return self._journal.notes

    def add(self, part: Part) -> None:
        """Write one more part, and note it in the journal."""
        journal, writer = self._journal, self._writer
        schema = schema_of([*([] if writer is None else [writer.schema]), part.table.schema])
        if writer is None or not schema.equals(writer.schema, check_metadata=True):
            if writer is not None:
                writer.finish(DatasetMetadata("a segment"))
            writer = self._writer = FolderWriter(self._folder / str(len(journal.segments)), schema)
            journal.segments.append([])
            journal.schema = schema.serialize().to_pybytes()
        writer.add(part.table)
        journal.segments[-1].append(len(part.table))
        journal.counts = dict(Counter(journal.counts) + part.counts)
        journal.notes = list(dict.fromkeys([*journal.notes, *part.notes]))
        if part.next is not None:
            journal.position, journal.mark = part.next, writer.checkpoint()
            (unfinished := self._folder / "unfinished").write_bytes(msgspec.json.encode(journal))
            os.replace(unfinished, self._folder / "journal")

    def joined(self, progress: Callable[[float], None]) -> FolderWriter:
        """Return a writer that holds every part, and is still to be finished."""
        assert self._writer is not None
        if len(self._journal.segments) == 1:
            return self._writer
        self._writer.finish(DatasetMetadata("a segment"))
        writer, done = FolderWriter(self._folder / "joined", self._writer.schema), 0
        for number, sizes in enumerate(self._journal.segments):
            table, start = Store(self._folder / str(number), verify=False).table(), 0
            for size in sizes:
                writer.add(table.slice(start, size))
                start, done = start + size, done + 1
                progress(done / self.written)
        return writer
