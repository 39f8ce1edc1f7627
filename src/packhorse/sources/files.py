"""Files as a source: converted into the cache at the first use of their rows.

Tokenizing takes its parts straight from the files, so a large corpus is never copied as text.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse import checks
from packhorse.arrays import TOKENS, Ragged
from packhorse.columns import Vocabulary
from packhorse.errors import DataError
from packhorse.hashing import digest, digest_stream
from packhorse.messages import printable
from packhorse.sources.base import Call, Index, Operator, Source
from packhorse.sources.discover import File, check_unchanged, unreadable
from packhorse.sources.formats import Format, Parsed
from packhorse.sources.stored import Stored, copy_of
from packhorse.store import manifest as mf
from packhorse.store import parts
from packhorse.store.cache import cached
from packhorse.store.parts import Part, Position
from packhorse.store.types import concat

_READERS = 1
"""Raised when a reader's results change, so that what the old one cached is not used."""

_SMALL_BYTES = 32 << 20
_SMALL_FILES = 2000
_FILE_OVERHEAD = 4096


class Files(Operator):
    """The rows of some files of one format, in order."""

    def __init__(
        self, label: str, files: list[File], format: Format, columns: tuple[str, ...] | None
    ) -> None:
        self._label = label
        self._files = files
        self._format = format
        self._columns = columns
        self._bytes = sum(file.size for file in files)
        self._small = self._bytes <= _SMALL_BYTES and len(files) <= _SMALL_FILES
        if self._small:  # It costs little, and a mistake is then raised by the line that made it.
            len(self)

    @cached_property
    def inner(self) -> Stored:  # type: ignore[override]
        return Stored(cached(copy_of(self, "Reading")))

    @cached_property
    def identity(self) -> str:
        found = [(file.real, file.size, file.modified) for file in self._files]
        # A quick edit can leave both size and time as they were.
        contents = list(map(_digest_file, self._files)) if self._small else None
        return digest(_READERS, found, contents, repr(self._format), self._columns)

    @property
    def about(self) -> mf.About:
        return mf.About(self._label, origin_unit=self._format.unit)

    @property
    def label(self) -> str:
        return self._label

    @property
    def root(self) -> Source:
        return self

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary()

    @property
    def file_names(self) -> Sequence[str]:
        return [file.name for file in self._files]

    # These are answered here, since asking ``inner`` would convert the files.

    @property
    def numbering(self) -> tuple[Index, ...]:
        return ()

    @property
    def user_code(self) -> bool:
        return False

    @property
    def calls(self) -> tuple[Call, ...]:
        return ()

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.inner.__reduce__()

    def runs(self, column: str = TOKENS) -> Ragged | None:
        return self.inner.runs(column)

    def parts(self, position: Position) -> Iterator[Part]:
        # Small files are always in the store, and large ones always read afresh, so that a
        # position means one thing.
        if self._small and "inner" in vars(self):
            return self.inner.parts(position)
        return self._read_parts(position)

    def _read_parts(self, position: Position) -> Iterator[Part]:
        first_file, first_block = position or (0, 0)
        done = sum(file.size for file in self._files[:first_file])
        gathered: list[tuple[int, Parsed]] = []
        size, first, share = 0, not position, 0.0
        for number, file in enumerate(self._files[first_file:], first_file):
            for index, block in enumerate(self._format.blocks(file, self._columns)):
                if (number, index) < (first_file, first_block):
                    continue
                if size >= parts.PART_BYTES:
                    yield self._part(gathered, (number, index), share, first)
                    gathered, size, first = [], 0, False
                gathered.append((number, block.parse()))
                size += max(block.size, gathered[-1][1].table.nbytes) + _FILE_OVERHEAD
                share = (done + block.done) / max(1, self._bytes)
            check_unchanged(file)
            done += file.size
        yield self._part(gathered, None, 1.0, first)

    def _part(
        self, gathered: list[tuple[int, Parsed]], next: Position | None, share: float, first: bool
    ) -> Part:
        tables = [
            pa.Table.from_arrays(
                [*parsed.table.columns, np.full(len(parsed.lines), file, np.int32), parsed.lines],
                [*parsed.table.column_names, *mf.ORIGIN],
            )
            for file, parsed in gathered
        ]
        for file, parsed in gathered:
            if set(mf.ORIGIN).intersection(parsed.table.column_names):
                raise DataError(
                    f"{printable(self._files[file].name)}: the column names {mf.FILE} and "
                    f"{mf.LINE} are reserved. Leave them out with columns=."
                )
        table = concat(tables)
        names = [name for name in table.column_names if name not in mf.ORIGIN]
        if first:
            if next is None and not len(table):
                raise DataError(f"{printable(self._label)} has no rows.")
            unread = [name for _, parsed in gathered for name in parsed.unread]
            for name in self._columns or ():
                checks.has_column(name, dict.fromkeys(names + unread))
            names = list(self._columns or names)
        counts = sum((parsed.counts for _, parsed in gathered), Counter[str]())
        return Part(table.select([*names, *mf.ORIGIN]), next, share, counts)


def _digest_file(file: File) -> str:
    try:
        with open(file.real, "rb") as stream:
            return digest_stream(stream)
    except OSError as error:
        raise unreadable(file.name, error) from None
