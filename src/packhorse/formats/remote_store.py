"""A store at a URL as a source, whose rows are fetched a block at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError, RemoteError
from packhorse.io.file import File, open_raw
from packhorse.io.remote.client import Remote, public_name, version_of
from packhorse.io.remote.listing import remote_file
from packhorse.messages import byte_size, printable
from packhorse.sources.arrow_rows import ArrowRows, arrow_field, table_from
from packhorse.sources.blocks import BlockCache, Blocks, by_block
from packhorse.sources.chunked import ChunkedSequences
from packhorse.sources.column_data import ArrowColumn
from packhorse.sources.columns import Column, Columns, UntypedNumbers, join_columns, take_rows
from packhorse.sources.schema import Schema
from packhorse.sources.sequences import Sequences, no_tokens
from packhorse.sources.stored import ManifestSource
from packhorse.sources.visit import Visit
from packhorse.store import layout
from packhorse.store import manifest as mf
from packhorse.store.metadata import FILE, ORIGIN
from packhorse.store.remote import RemoteStore
from packhorse.store.types import holds_ids
from packhorse.util.arrays import TOKENS, Ints, Ragged, as_ragged, offsets_of, read_only
from packhorse.util.background import side_by_side

BLOCK_BYTES = 2 << 20
_BLOCK_ROWS = 1 << 14
_LENGTHS_AT_ONCE = 1 << 20

_Piece = tuple[int, ArrowColumn, Ints]
"""A block's number, one of its columns, and the rows of it that are wanted."""


@dataclass(frozen=True)
class _FetchedFile(File):
    """A file whose contents are at hand, because it had to be read to find the others."""

    text: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class _RangeReader:
    """A function that reads a range of bytes of a store's file, as it was when it was opened."""

    files: dict[str, File]

    def __call__(self, name: str, start: int, stop: int) -> bytes:
        if isinstance(file := self.files[name], _FetchedFile):
            return file.text[start:stop]
        with open_raw(file, None) as raw:
            raw.seek(start)
            return raw.read(stop - start)


def store_files(
    url: str, remote: Remote, listed: Callable[[str], tuple[list[File], str | None]]
) -> list[File] | None:
    """Return the files of the store that a URL names, or None if it names something else."""
    base = url.rstrip("/")
    if not url.lower().startswith(("http://", "https://")):
        files, folder = listed(url)
        depth = base.partition("://")[2].strip("/").count("/") + 1
        direct = [f for f in files if f.name.partition("://")[2].strip("/").count("/") == depth]
        marked = any(file.name.endswith(f"/{mf.SCHEMA}.npy") for file in direct)
        return direct if folder == base and marked else None
    if base == url:  # A web server lists nothing, so only a final slash says that it is a folder.
        return None

    def found(name: str) -> File:
        facts = remote.info(f"{base}/{name}")
        return remote_file(f"{base}/{name}", facts.get("size") or 0, version_of(facts), remote)

    try:
        manifest = found(mf.NAME)
    except RemoteError:
        return None
    mf.check_length(public_name(base), manifest.size)
    text = _RangeReader({mf.NAME: manifest})(mf.NAME, 0, manifest.size)
    names = [f"{name}.npy" for name in mf.parse_manifest(public_name(base), text).files]
    return [_FetchedFile(**vars(manifest), text=text), *side_by_side(found, names)]


class RemoteStoreSource(ManifestSource):
    """The source for a store at a URL, which keeps the blocks that it read last for each column.

    ``limit`` is the most bytes that a block of token ids may take.
    """

    def __init__(self, files: list[File], limit: int, verify: bool) -> None:
        self.files = files
        self.fetches_file_names = True
        named = {file.name.rpartition("/")[2]: file for file in files}
        sizes = {name: file.size for name, file in named.items()}
        self._store = RemoteStore(files[0].name.rpartition("/")[0], sizes, _RangeReader(named))
        self._limit = limit
        self._caches = {name: BlockCache[ArrowColumn](2) for name in self._store.stems}
        self._ragged: dict[str, bool] = {}
        self._located: dict[str, ChunkedSequences] = {}
        if verify:
            self._store.verify()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_located": {}}

    @property
    def manifest(self) -> mf.Manifest:
        return self._store.manifest

    @cached_property
    def schema(self) -> Schema:
        fields = (arrow_field(each) for each in self._store.schema if each.name not in ORIGIN)
        return Schema.of(fields, self.manifest.about)

    @property
    def file_names(self) -> Sequence[str]:
        return self._store.file_names

    @cached_property
    def _row_bytes(self) -> int:
        """The mean size of a row, in just the columns that the fingerprint covers.

        The blocks, and so the order of a shuffle, follow from it.
        """
        stems, files = {self._store.stems[n] for n in self.schema.names}, self._store.manifest.files
        size = sum(file.nbytes for name, file in files.items() if name.partition(".")[0] in stems)
        return 1 + size // max(1, len(self))

    @property
    def blocks(self) -> Blocks:
        return Blocks(self._bounds, tuple(self._caches.values()), packs_by_block=True)

    @cached_property
    def _bounds(self) -> Ints:
        """The bounds of the blocks, which hold about equal numbers of tokens, or else of rows."""
        rows = max(1, min(_BLOCK_ROWS, BLOCK_BYTES // self._row_bytes))
        cuts = np.arange(0, len(self), rows)
        if self._holds_ids(TOKENS) and len(self):
            offsets = self.offsets(TOKENS)
            tokens = max(1, int(offsets[-1]) * rows // len(self))
            cuts = np.searchsorted(offsets[:-1], np.arange(0, max(1, offsets[-1]), tokens))
        return np.unique(np.append(cuts, [0, len(self)]))

    def _holds_lists(self, column: str) -> bool:
        known = column in self.schema
        return known and bool(pa.types.is_large_list(self._store.schema.field(column).type))

    def _holds_ids(self, column: str) -> bool:
        return self._holds_lists(column) and holds_ids(self._store.schema.field(column).type)

    def offsets(self, column: str = TOKENS) -> Ints:
        """Return where each row of a column of lists begins, and where the last ends."""
        if not self._holds_lists(column) or (offsets := self._store.offsets(column)) is None:
            raise no_tokens(self, column)
        return offsets

    def sequences(self, column: str) -> Sequences | None:
        if not self._holds_lists(column):
            return None
        return Sequences(
            partial(self._lengths, column),
            partial(self._locate, column),
            known=self._holds_ids(column),
            offsets=partial(self.offsets, column),
        )

    def _lengths(self, column: str, rows: Ints) -> Ints:
        offsets = self.offsets(column)
        lengths: Ints = offsets[1:][rows] - offsets[rows]
        if lengths.min(initial=0) < 0:
            raise mf.damaged(self._store.url, f"the offsets of {column} do not ascend")
        return lengths

    def _pieces(self, name: str, rows: Ints) -> tuple[list[_Piece], Ints]:
        """Fetch the blocks that hold some rows. Return them, and the order that puts the rows back."""
        bounds, cache = self._bounds, self._caches[name]

        def piece(wanted: tuple[int, Ints]) -> _Piece:
            block, within = wanted
            start, stop = bounds.item(block), bounds.item(block + 1)
            # A window that runs on from the block before needs only the first rows of this one.
            if (
                block not in cache
                and not within[0]
                and within[-1] < min(len(within), (stop - start) // 2)
            ):
                return block, self._fetch_rows(name, start, start + within.item(-1) + 1), within
            return block, cache.get(block, partial(self._fetch_rows, name, start, stop)), within

        if not len(rows):
            return [(0, self._fetch_rows(name, 0, 0), rows)], rows
        wanted, back = by_block(bounds, rows)
        one_by_one = sum(block not in cache for block, _ in wanted) <= 1
        return list(map(piece, wanted)) if one_by_one else side_by_side(piece, wanted, 16), back

    def _fetch_rows(self, name: str, start: int, stop: int) -> ArrowColumn:
        store = self._store
        if name == TOKENS and self._holds_ids(TOKENS):
            offsets, kind = self.offsets(name), store.schema.field(name).type
            if (offsets[stop] - offsets[start]) * kind.value_type.byte_width > self._limit:
                raise DataError(
                    f"{printable(store.url)}, row {stop:,}: a block may take at most "
                    f"{byte_size(self._limit)}. Copy the store to a disk, or raise max_block_bytes=."
                )
        data = ArrowColumn(store.schema.field(name), store.rows(name, start, stop))
        if name != TOKENS and self._has_nulls(name):
            data.numbers = None  # As for the whole column, though these rows may have none.
        return data

    def _has_nulls(self, name: str) -> bool:
        stem, files = self._store.stems[name] + ".", self._store.manifest.files
        return any(each.startswith(stem) and each.endswith(layout.VALID) for each in files)

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        names = self.schema.names if columns is None else columns
        return {name: self._column(name, rows) for name in names}

    def _column(self, name: str, rows: Ints) -> Column:
        pieces, back = self._pieces(name, rows)
        column = take_rows(
            join_columns(name, [data.take(within) for _, data, within in pieces]), back
        )
        numbers = column.numbers if isinstance(column, UntypedNumbers) else column
        if isinstance(numbers, np.ndarray) and self._is_ragged(name):
            # Rows that happen to have one length must give the batch the same keys as others do.
            ragged = as_ragged(numbers)
            return UntypedNumbers(ragged) if isinstance(column, UntypedNumbers) else ragged
        return column

    def _is_ragged(self, name: str) -> bool:
        """Return whether any two rows of the whole column differ in length."""
        if not self._holds_lists(name):
            return False
        if name not in self._ragged:
            width = self._lengths(name, np.arange(min(1, len(self)))).sum()
            steps = (
                np.arange(start, min(start + _LENGTHS_AT_ONCE, len(self)))
                for start in range(0, len(self), _LENGTHS_AT_ONCE)
            )
            self._ragged[name] = any((self._lengths(name, rows) != width).any() for rows in steps)
        return self._ragged[name]

    def _locate(self, column: str, rows: Ints, visit: Visit) -> tuple[Ragged, Ints]:
        known = self._located.get(column)
        if known is not None and (found := known.find(rows)) is not None:
            return found
        if not self._holds_ids(column):
            raise no_tokens(self, column)
        if not len(rows):  # It is asked for the type alone.
            kind = layout.numpy_type(self._store.schema.field(column).type.value_type)
            return Ragged(read_only(np.empty(0, kind)), read_only(offsets_of(rows))), rows
        wanted = {block: data for block, data, _ in self._pieces(column, rows)[0]}
        blocks = sorted((self._caches[column].at_hand() | wanted).items())
        runs = {block: data.runs for block, data in blocks if data.runs is not None}
        if wanted.keys() - runs.keys():
            raise no_tokens(self, column)
        offsets = self.offsets(column)
        firsts = offsets[self._bounds[list(runs)]] - [each.offsets[0] for each in runs.values()]
        # The next batches are mostly of the same blocks, and then cost one kernel.
        known = self._located[column] = ChunkedSequences(
            [r.values for r in runs.values()], offsets, firsts
        )
        return known.locate(rows)

    def _stored_table(self, names: Sequence[str], rows: Ints) -> pa.Table:
        columns = []
        for name in names:
            pieces, back = self._pieces(name, rows)
            array = pa.concat_arrays([data.stored(within)[1] for _, data, within in pieces])
            columns.append((self._store.schema.field(name), array.take(back)))
        return table_from(columns)

    def origins(self, rows: Ints) -> pa.Table | None:
        return self._stored_table(ORIGIN, rows) if FILE in self._store.stems else None

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(
            self,
            lambda rows: np.full(len(rows), self._row_bytes),
            lambda rows, _: self._stored_table(list(self._store.stems), rows),
        )
