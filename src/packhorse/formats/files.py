"""The source for files that are parsed, which converts them into the cache at their first use.

Tokenizing takes its parts straight from the files, so a large corpus is never copied as text.
"""

import json
import os
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.formats.base import (
    JSON_NAME,
    Block,
    Format,
    ParsedBlock,
    SparsityCheck,
    TypeMismatch,
)
from packhorse.formats.partitions import blocks_in, columns_within, partitions_of
from packhorse.io.file import File, check_unchanged
from packhorse.io.file_digests import digest_contents, digest_file
from packhorse.messages import printable
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.columns import Columns
from packhorse.sources.root import Root
from packhorse.sources.schema import Schema
from packhorse.sources.sequences import Sequences
from packhorse.sources.stored import StoreSource, copy_build, repeat_warnings
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.store import parts, revisions
from packhorse.store.cache import cached
from packhorse.store.cache_folder import cached_answer
from packhorse.store.metadata import FILE, LINE, ORIGIN, DatasetMetadata
from packhorse.store.parts import Part, Position, StartOver
from packhorse.store.types import concat
from packhorse.util import checks
from packhorse.util.arrays import Ints, offsets_of
from packhorse.util.background import Ahead, thread_map
from packhorse.util.hashing import digest, stronger

_SMALL_BYTES = 32 << 20
_SMALL_FILES = 2000
_FILE_OVERHEAD = 4096
_CUT_AHEAD = 32


class Files(Root):
    """The rows of some files of one format, which are read from a copy in the cache, the ``store``.

    ``small`` files are converted at once. Unless ``exact`` is set, the columns' types may be guessed
    from the first rows, and the conversion starts over if the guess was wrong.
    """

    files: list[File]
    _info: SourceInfo | None = None
    _converted = False

    def __init__(
        self,
        label: str,
        files: list[File],
        name: str,
        format: Format,
        columns: tuple[str, ...] | None,
    ) -> None:
        self._label = label
        self.files = files
        self._name = name
        self.format = format
        self.columns = columns
        self._base = base_of(files)
        self._bytes = sum(file.size for file in files)
        self.small = self._bytes <= _SMALL_BYTES and len(files) <= _SMALL_FILES
        self._remote = files[0].remote is not None
        self.exact = self.small and not self._remote
        self._typed: dict[bool, Format] = {}
        if self.small:  # It costs little, and a mistake is then raised by the line that made it.
            len(self)

    @cached_property
    def store(self) -> StoreSource:
        """The rows in the cache. The first use converts the files, unless an earlier run has."""
        store = repeat_warnings(StoreSource(cached(copy_build(self, "Reading"))))
        self._converted = True
        return store

    @cached_property
    def cache_key(self) -> str:
        found = [(file.real, file.size, file.modified) for file in self.files]
        # A quick edit, or a tool that sets times, can leave both size and time as they were.
        contents = list(map(digest_file, self.files)) if self.small and not self._remote else None
        key = digest(revisions.FILES, found, contents, self.format.key, self.columns)
        key = stronger(key, self.format.revision)
        # A COCO file must be refused, and not be served as the one row that was cached for it.
        key = stronger(key, revisions.JSON if JSON_NAME.search(self.files[0].name) else None)
        key = stronger(key, partitions_of(self.files) or None)
        return key if contents else stronger(key, digest_contents(self.files))

    @property
    def is_pending(self) -> bool:
        return not self._converted

    @property
    def info(self) -> SourceInfo:
        return self._info or SourceInfo(self._label, self._metadata)

    def _metadata(self) -> DatasetMetadata:
        about = DatasetMetadata(self._label, origin_unit=self.format.unit, base=self._base)
        about = about.changed(classes=dict(self.format.classes), respelled=self._respelled)
        self._info = SourceInfo(self._label, about)
        return about

    @cached_property
    def _respelled(self) -> dict[str, tuple[str, bool]]:
        """The columns of numbers that lose their spelling. That takes a pass, so it is cached."""
        if (known := self.format.respelled) is not None:
            return dict(known)

        def found() -> str:
            return json.dumps(self.typed_format(self.exact).respelled).encode().hex()

        saved = json.loads(bytes.fromhex(cached_answer(digest("spellings", self.cache_key), found)))
        return {name: tuple(each) for name, each in saved.items()}

    def __len__(self) -> int:
        return len(self.store)

    @property
    def schema(self) -> Schema:
        return self.store.schema

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        return self.store.read(rows, columns, visit)

    def fetch(self, rows: Ints, visit: Visit) -> Columns:
        return self.store.fetch(rows, visit)

    @property
    def fingerprint(self) -> str:
        return self.store.fingerprint

    def sequences(self, column: str) -> Sequences | None:
        return self.store.sequences(column)

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows(
            lambda rows: self.store.arrow.sizes(rows),
            lambda rows, visit: self.store.arrow.table(rows, visit),
            self._parts,
        )

    def _parts(self, position: Position) -> Iterator[Part]:
        # Small files are always in the store, and large ones always read afresh, so that a
        # position means one thing.
        if self.small and not self.is_pending:
            return self.store.arrow.parts(position)
        return self._read_parts(position)

    @property
    def counts(self) -> Counter[str]:
        return self.store.counts

    def origins(self, rows: Ints) -> pa.Table | None:
        return self.store.origins(rows)

    def add_files(self, watch: Watch) -> None:
        self.store.add_files(watch)

    @property
    def is_remote(self) -> bool:
        return self._remote and self.is_pending

    @property
    def values_changed(self) -> bool:
        return self.store.values_changed

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.store.__reduce__()

    def described(self) -> dict[str, Any]:
        dialect = self.typed_format(self.exact).dialect(self.files[0])
        return {"format": self._name, "files": len(self.files), "dialect": dialect}

    def typed_format(self, exact: bool) -> Format:
        """Return the format with the types of all the files: ``exact``, or guessed from their start."""
        if exact not in self._typed:
            within = columns_within(self.files[0], self.columns)
            self._typed[exact] = self.format.with_types(self.files, within, exact)
        return self._typed[exact]

    def _read_parts(self, position: Position) -> Iterator[Part]:
        """Parse the files into parts. A position is a file, a block, and whether types are exact."""
        *start, exact = position or (0, 0, self.exact)
        format = self.typed_format(bool(exact))
        done = offsets_of(np.array([file.size for file in self.files])).tolist()
        gathered: list[tuple[int, ParsedBlock]] = []
        size, first, share = 0, not position, 0.0
        sparsity = SparsityCheck(self._label)
        try:
            for (number, index, length, reached), parsed in _parse_blocks(
                self._blocks(format, start), format.parallel
            ):
                sparsity.add(parsed.table, length)
                if size >= parts.PART_BYTES:
                    yield self._part(gathered, (number, index, int(exact)), share, first)
                    gathered, size, first = [], 0, False
                gathered.append((number, parsed))
                size += max(length, parsed.table.nbytes) + _FILE_OVERHEAD
                share = (done[number] + reached) / max(1, self._bytes)
        except TypeMismatch as mismatch:
            if exact:
                raise DataError(
                    f"{self._label} changed while it was read. Wait until it is complete."
                ) from None
            raise self._after_wrong_guess(mismatch) from None
        yield self._part(gathered, None, 1.0, first)

    def _after_wrong_guess(self, mismatch: TypeMismatch) -> Exception:
        """Return what to raise when a value does not fit the guessed types."""
        self.exact = True
        return StartOver()

    def _blocks(
        self, format: Format, start: list[int]
    ) -> Generator[tuple[int, int, Block], None, None]:
        """Yield each block from ``start`` on, after the number of its file and its number there."""
        for number, file in enumerate(self.files[start[0] :], start[0]):
            for index, block in enumerate(blocks_in(format, file, self.columns)):
                if [number, index] >= start:
                    yield number, index, block
            if file.remote is None:  # A remote one is checked with each request.
                check_unchanged(file)

    def _part(
        self,
        gathered: list[tuple[int, ParsedBlock]],
        next: Position | None,
        share: float,
        first: bool,
    ) -> Part:
        """Join parsed blocks into one part of a store, with the file and the line of each row."""
        tables = [
            pa.Table.from_arrays(
                [*parsed.table.columns, np.full(len(parsed.lines), file, np.int32), parsed.lines],
                [*parsed.table.column_names, *ORIGIN],
            )
            for file, parsed in gathered
        ]
        for file, parsed in gathered:
            if set(ORIGIN).intersection(parsed.table.column_names):
                raise DataError(
                    f"{printable(self.files[file].name)}: the column names {FILE} and "
                    f"{LINE} are reserved. Leave them out with columns=."
                )
        table = concat(tables)
        names = [name for name in table.column_names if name not in ORIGIN]
        if first:
            if next is None and not len(table):
                raise DataError(f"{printable(self._label)} has no rows.")
            unread = [name for _, parsed in gathered for name in parsed.unread]
            for name in self.columns or ():
                checks.has_column(name, dict.fromkeys(names + unread))
            names = list(self.columns or names)
        counts = sum((parsed.counts for _, parsed in gathered), Counter[str]())
        notes = tuple(dict.fromkeys(note for _, parsed in gathered for note in parsed.notes))
        return Part(table.select([*names, *ORIGIN]), next, share, counts, notes)


class Excerpt(Files):
    """Some files of larger data, or shards of one file, which are read as they are in the whole.

    ``format`` has the types of the whole, and ``leading`` are the columns that the whole begins with.
    An excerpt can be read once, in parts. ``TypeMismatch`` means that the whole needs exact types.
    """

    cache_key = None  # type: ignore[assignment]

    def __init__(
        self,
        about: DatasetMetadata,
        shards: list[File],
        format: Format,
        columns: tuple[str, ...] | None,
        leading: Sequence[str],
        exact: bool,
    ) -> None:
        self._label, self._base, self._bytes = about.source, about.base, 0
        self.files, self.format, self.columns = shards, format, columns
        self.small, self.exact, self._typed = False, exact, {exact: format}
        self._leading = pa.table(dict.fromkeys(leading, pa.nulls(0)))
        self.last_line = 0
        """The line of the last row that has been read."""

    @property
    def file_names(self) -> Sequence[str]:
        return list(map(self.format.shard_name, self.files))

    def _after_wrong_guess(self, mismatch: TypeMismatch) -> Exception:
        return mismatch  # To start over would take the types from these files alone.

    def _part(
        self,
        gathered: list[tuple[int, ParsedBlock]],
        next: Position | None,
        share: float,
        first: bool,
    ) -> Part:
        nothing = 0, ParsedBlock(self._leading, np.zeros(0, np.int64))
        part = super()._part([nothing, *gathered], next, 0.0, False)
        if len(part.table):
            self.last_line = part.table[LINE][-1].as_py()
        return part


def as_files(source: Source) -> Files | None:
    """Return a source as files that can be parsed without a copy in the cache, if it is such."""
    return source if isinstance(source, Files) else None


def base_of(files: Sequence[File]) -> str:
    """Return the folder that the files' names are relative to, or "" if all are absolute or URLs."""
    return "" if all(file.remote or os.path.isabs(file.name) for file in files) else os.getcwd()


_BlockPlace: TypeAlias = tuple[int, int, int, int]
"""A block's file, its number there, its size, and how far into the file it reaches."""


def _parse_blocks(
    blocks: Generator[tuple[int, int, Block], None, None], parallel: bool
) -> Iterator[tuple[_BlockPlace, ParsedBlock]]:
    """Yield each block's rows. Threads keep about a part ahead, so they work while one is written.

    No block is kept once it is parsed, as its text or its cells may take far more room than its rows.
    """

    def parse(found: tuple[int, int, Block]) -> tuple[_BlockPlace, ParsedBlock]:
        number, index, block = found
        return (number, index, block.size, block.done), block.parse()

    if not parallel:
        yield from map(parse, blocks)
        return
    with closing(Ahead(blocks, _CUT_AHEAD)) as cutting:
        yield from thread_map(
            parse, cutting, parts.PART_BYTES, weight=lambda found: found[2].size + _FILE_OVERHEAD
        )
