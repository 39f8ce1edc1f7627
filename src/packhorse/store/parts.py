"""The finished parts of a build, from which it goes on after a kill."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import pyarrow as pa

from packhorse.store.files import sync

PART_BYTES = 32 << 20
"""About how much input makes one part, which bounds the memory of a build."""

Position: TypeAlias = tuple[int, ...]
"""Where a source goes on reading. Only the source knows what the numbers mean; ``()`` begins."""


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a source. ``next`` is None for its last part."""

    table: pa.Table
    next: Position | None
    share: float
    counts: Counter[str] = field(default_factory=Counter)


class Parts:
    """The parts so far. Each but the last is an Arrow file that is either whole or absent."""

    def __init__(self, folder: Path, recipe: dict[str, str] | None) -> None:
        self.position: Position = ()
        self.counts: Counter[str] = Counter()
        self.schemas: dict[pa.Schema, None] = {}
        self.written = 0
        self._folder = folder
        self._last: pa.Table | None = None

        # Parts of another recipe, or of code that can't be identified, are of no use.
        note, wanted = folder / "recipe.json", json.dumps(recipe, sort_keys=True).encode()
        if recipe is None or not note.is_file() or note.read_bytes() != wanted:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            note.write_bytes(wanted)
        while (part := self._read(self.written)) is not None:
            self._count(part)

    def add(self, part: Part) -> None:
        """Keep one more part."""
        if part.next is None:
            self._last = part.table
        else:
            facts = json.dumps({"next": part.next, "counts": part.counts})
            table = part.table.replace_schema_metadata({"packhorse": facts})
            unfinished = self._folder / "unfinished"
            with open(unfinished, "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table)
            sync(unfinished)
            os.replace(unfinished, self._path(self.written))
        self._count(part)

    def tables(self) -> Iterator[pa.Table]:
        """Every part's rows, in order."""
        for number in range(self.written):
            yield self._table(number)
        if self._last is not None:
            yield self._last

    def _count(self, part: Part) -> None:
        self.counts.update(part.counts)
        self.schemas[part.table.schema.remove_metadata()] = None
        if part.next is not None:
            self.position = part.next
            self.written += 1

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:08d}.arrow"

    def _table(self, number: int) -> pa.Table:
        with pa.memory_map(os.fspath(self._path(number))) as file:
            return pa.ipc.open_file(file).read_all()

    def _read(self, number: int) -> Part | None:
        try:
            table = self._table(number)
        except (OSError, pa.ArrowException):
            return None
        facts = json.loads(table.schema.metadata[b"packhorse"])
        return Part(table, tuple(facts["next"]), 0.0, Counter(facts["counts"]))
