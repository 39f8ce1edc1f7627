"""The small sources that hold the rows of a stream's pieces. Each can be subset, and joined."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.formats.base import check_sparsity
from packhorse.messages import listing, printable
from packhorse.sources.base import Source, SourceInfo, as_columns, read_unplanned
from packhorse.sources.columns import Columns, Fetched, UntypedNumbers, count_of, join_columns
from packhorse.sources.provenance import SourceRows, by_source
from packhorse.sources.root import Root
from packhorse.sources.schema import Schema, inferred
from packhorse.sources.sequences import Sequences, has_lengths, token_runs
from packhorse.sources.visit import Visit
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.streams.held import Held, as_column, bulk_held, join_held, take_held
from packhorse.streams.used import TURN_BITS
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Array, Ints, Ragged, read_only
from packhorse.util.hashing import digest, digest_bytes

SAME_COLUMNS = "Give all rows the same, as with .select_columns()."


@dataclass(frozen=True)
class RowOrigins:
    """Where some rows came from: each one's number, and its line in the file ``names[file]``."""

    numbers: Ints
    files: Ints
    lines: Ints
    names: Sequence[str]
    sources: Array | None = None
    """In a mixture, the name of each row's source."""
    tickets: Ints | None = None
    """In a mixture, what each row is known by, or -1 where a map has lost track of it."""
    phases: Ints | None = None
    """In a mixture, a number that grows wherever a schedule changes the weights."""
    window_counts: Ints | None = None
    """For windows over a mixture, the rows and the tokens of each source that each window adds."""
    mismatches: Mapping[tuple[str, str], Array] = field(default_factory=dict)
    """Which rows differ from the stream's first rows, by the column and the kind of value that those
    have in it. The kind is "" for a column that they lack."""

    @classmethod
    def of(cls, numbers: Ints, lines: Ints, name: str) -> "RowOrigins":
        """Return the origins of rows from one file."""
        return cls(numbers, np.zeros(len(numbers), np.int64), lines, (name,))

    def take(self, rows: Ints) -> "RowOrigins":
        """Return the origins of some of the rows."""
        drawn = [None if each is None else each[rows] for each in self._mixture_fields]
        numbers, files, lines = (
            self.numbers.take(rows),
            self.files.take(rows),
            self.lines.take(rows),
        )
        mismatches = {key: marked[rows] for key, marked in self.mismatches.items()}
        return RowOrigins(numbers, files, lines, self.names, *drawn, mismatches=mismatches)  # type: ignore[misc, arg-type]

    @property
    def late_columns(self) -> list[str]:
        """The columns that the stream's first rows lack."""
        return [name for name, kind in self.mismatches if not kind]

    @property
    def _mixture_fields(self) -> tuple[Array | None, ...]:
        return self.sources, self.tickets, self.phases, self.window_counts

    def source_numbers(self, names: Sequence[str]) -> Ints:
        """Return the place of each document's source among the names of its mixture's sources."""
        if self.tickets is not None and self.tickets.min(initial=0) >= 0:
            return self.tickets >> TURN_BITS
        numbers = np.zeros(len(self.numbers), np.int64)
        for number, name in enumerate(names):
            numbers[self.sources == name] = number
        return numbers

    @classmethod
    def join(cls, parts: Sequence["RowOrigins"]) -> "RowOrigins":
        """Join the origins of several runs of rows end to end."""
        names = {name: None for origins in parts for name in origins.names}
        places = dict(zip(names, range(len(names)), strict=True))
        files = [np.array([places[name] for name in t.names])[t.files] for t in parts]
        drawn = [
            [a for a in each if a is not None]
            for each in zip(*(t._mixture_fields for t in parts), strict=True)
        ]
        mismatches = {
            key: np.concatenate(
                [t.mismatches.get(key, np.zeros(len(t.numbers), bool)) for t in parts]
            )
            for key in dict.fromkeys(key for origins in parts for key in origins.mismatches)
        }
        joined = RowOrigins(
            np.concatenate([origins.numbers for origins in parts]),
            np.concatenate(files),
            np.concatenate([origins.lines for origins in parts]),
            list(names),
            *(np.concatenate(each) if each else None for each in drawn),  # type: ignore[arg-type]
        )
        return replace(joined, mismatches=mismatches) if mismatches else joined


class StreamRows(Root):
    """A source of a few rows of a stream, such as those of one piece or one window."""

    _about: DatasetMetadata
    in_memory: ClassVar[bool] = False
    """Whether its values are at hand, so that a join copies them. Others are read when needed."""
    is_mixture: ClassVar[bool] = False
    """Whether its rows stay with several sources, which may each have other columns."""
    left_out: Counter[str] | None = None
    """What the stages that made these rows have left out."""

    @property
    def data(self) -> Fetched | None:
        """The rows' values if they are in memory."""
        return None

    @abstractmethod
    def subset(self, rows: Ints) -> "StreamRows":
        """Return a source of only the given rows."""

    @classmethod
    @abstractmethod
    def join(cls, parts: Sequence[Any]) -> "StreamRows":
        """Join several of this class, each of which has rows, end to end."""

    @property
    @abstractmethod
    def row_origins(self) -> RowOrigins:
        """Where the rows came from."""

    @property
    def bulk(self) -> int:
        """The number of characters, bytes and numbers that it holds in memory."""
        return 0

    def bind(self, datasets: Mapping[int, Source]) -> None:
        """Find the datasets again that were left behind when it was sent to a worker."""

    @property
    def lazy(self) -> bool:
        """Whether reading the rows runs code of the user's."""
        return False

    @cached_property
    def info(self) -> SourceInfo:
        return SourceInfo(self._about.source, self._about, user_code=self.lazy)

    @property
    def fingerprint(self) -> str:
        return digest(self._about.source, digest_bytes(self.row_origins.numbers))

    def numbers(self, rows: Ints) -> Ints:
        return self.row_origins.numbers[rows]

    def source_names(self, rows: Ints) -> list[str] | None:
        names = self.row_origins.sources
        return None if names is None else list(names[rows].tolist())


def count_by_source(sources: Ints, begins: Array, lengths: Array, size: int) -> Ints:
    """Return the rows that some spans begin, and their tokens, for each of so many sources.

    >>> count_by_source(np.array([1, 1]), np.array([True, False]), np.array([4, 3]), 2).tolist()
    [[0, 1], [0, 7]]
    """
    return np.array([np.bincount(sources, each, size) for each in (begins, lengths)], np.int64)


def join_rows(parts: Sequence[StreamRows]) -> StreamRows:
    """Join any rows of one flow end to end. Parts may be empty."""
    filled = [part for part in parts if len(part)]
    return type(filled[0]).join(filled) if len(filled) > 1 else (filled or parts)[0]


class Chunk(StreamRows):
    """A stream's rows in memory, as columns or as a list of rows that are not dicts."""

    in_memory = True
    _rebuilt = (*StreamRows._rebuilt, "schema", "tokens")

    def __init__(
        self, data: dict[str, Held] | list[Any], origins: RowOrigins, about: DatasetMetadata
    ) -> None:
        self._row_origins, self._about = origins, about
        self.held: dict[str, Held] | list[Any] = []
        if isinstance(data, list) and data and isinstance(data[0], Mapping):
            data = as_columns(self, data, np.arange(len(data)))
        self.held = data

    def __getstate__(self) -> dict[str, Any]:
        # A view of an Arrow array would be sent with all that it was cut from.
        return super().__getstate__() | {"held": self.data}

    @property
    def data(self) -> Fetched:
        held = self.held
        return {name: as_column(held[name]) for name in held} if isinstance(held, dict) else held

    @classmethod
    def empty(cls, about: DatasetMetadata) -> "Chunk":
        """Return a Chunk with no rows."""
        none = np.empty(0, np.int64)
        return cls([], RowOrigins.of(none, none, ""), about)

    def __len__(self) -> int:
        return len(self._row_origins.numbers)

    @property
    def row_origins(self) -> RowOrigins:
        return self._row_origins

    @property
    def bulk(self) -> int:
        return sum(map(bulk_held, self.held.values())) if isinstance(self.held, dict) else 0

    @cached_property
    def schema(self) -> Schema:
        held = self.held if isinstance(self.held, dict) else {}
        firsts = {n: as_column(c[:1]) if isinstance(c, pa.Array) else c for n, c in held.items()}
        return inferred(firsts, self._about)

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        if isinstance(self.held, dict):
            return self.read(rows, None, visit)
        return list(map(self.held.__getitem__, rows.tolist()))

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        held = self.held
        if not isinstance(held, dict):
            return as_columns(self, self.fetch(rows, visit), rows) or {n: [] for n in columns or ()}
        for name in columns or ():
            checks.has_column(name, held)
        return {name: as_column(take_held(held[name], rows)) for name in columns or held}

    def subset(self, rows: Ints) -> "Chunk":
        held, origins = self.held, self._row_origins.take(rows)
        if isinstance(held, dict):
            return Chunk({name: take_held(held[name], rows) for name in held}, origins, self._about)
        return Chunk(self.fetch(rows, Visit(0, 0, rows)), origins, self._about)

    @classmethod
    def join(cls, parts: Sequence["Chunk"]) -> "Chunk":
        origins, first = RowOrigins.join([part.row_origins for part in parts]), parts[0]
        return Chunk(join_fetched(parts, [part.held for part in parts]), origins, first.info.about)

    def sequences(self, column: str) -> Sequences | None:
        runs = self.tokens if column == TOKENS else self._runs_in(column)
        return None if runs is None else Sequences.of(runs)

    @cached_property
    def tokens(self) -> Ragged | None:
        """The token ids of all the rows, end to end, if they have any."""
        if not len(self):
            return Ragged(read_only(np.empty(0, np.uint8)), read_only(np.zeros(1, np.int64)))
        return self._runs_in(TOKENS)

    def _runs_in(self, name: str) -> Ragged | None:
        """Return a column as runs of whole numbers, or None if it holds something else."""
        if not isinstance(self.held, dict) or name not in self.held:
            return None
        column = self.held[name]
        runs = column.numbers if isinstance(column, UntypedNumbers) else column
        if isinstance(runs, Ragged) and runs.values.ndim == 1 and runs.values.dtype.kind in "iu":
            return Ragged(read_only(runs.values), read_only(runs.offsets))
        return token_runs(self, column, np.arange(len(self))) if name == TOKENS else None

    @property
    def file_names(self) -> Sequence[str]:
        return self._row_origins.names

    def origins(self, rows: Ints) -> pa.Table:
        return pa.table(
            [self._row_origins.files[rows].astype(np.int32), self._row_origins.lines[rows]], ORIGIN
        )

    def origin(self, row: int) -> str | None:
        origins, unit = self._row_origins, self._about.origin_unit
        name = printable(origins.names[origins.files[row]])
        if not name:
            return None
        return name if unit == "file" else f"{name}, {unit} {origins.lines[row]:,}"


class WorkerPlaceholder(Chunk):
    """An empty source that stands beneath a template that is sent to workers."""

    def __init__(self, about: DatasetMetadata, user_code: bool) -> None:
        super().__init__([], Chunk.empty(about).row_origins, about)
        self._user_code = user_code

    @property
    def lazy(self) -> bool:
        return self._user_code


def join_fetched(
    owners: Sequence[StreamRows], parts: Sequence[Fetched], remedy: str = SAME_COLUMNS
) -> Fetched:
    """Join what has been fetched from each of ``owners`` end to end.

    All must have the same columns, but one that a stream's first rows lack is None where it is absent.
    """
    tables = [part for part in parts if isinstance(part, dict)]
    if len(tables) == len(parts) and any(each.keys() != tables[0].keys() for each in tables):
        late = [
            n
            for owner, each in zip(owners, tables, strict=True)
            for n in owner.row_origins.late_columns
            if n in each
        ]
        filled = sum(len(each) * count_of(each) for each in tables)
        width, rows = len(set[str]().union(*tables)), sum(map(count_of, tables))
        check_sparsity(owners[0].info.about.source, rows, width, filled, 4 * filled)
        parts = [
            each | {name: [None] * count_of(each) for name in late if name not in each}
            for each in tables
        ]
    first = parts[0]
    for owner, part in zip(owners, parts, strict=True):
        names = [list(each) if isinstance(each, dict) else [] for each in (part, first)]
        if set(names[0]) != set(names[1]):
            raise DataError(
                f"{owner.place(0)}: its columns are {listing(names[0])}, and another row's are "
                f"{listing(names[1])}. {remedy}"
            )
    if not isinstance(first, dict):
        return list(chain.from_iterable(parts))
    return {name: join_held(name, [part[name] for part in parts]) for name in first}  # type: ignore[call-overload]


class DatasetRows(StreamRows):
    """Rows of a Dataset, which are read when they are needed.

    Token ids whose lengths the Dataset does not know are read once, and then go with the rows.
    """

    def __init__(
        self,
        source: Source,
        rows: Ints,
        about: DatasetMetadata,
        key: int | None = None,
        tokens: Ragged | None = None,
    ) -> None:
        self.source, self._rows, self._about, self._tokens = source, rows, about, tokens
        self._key = id(source) if key is None else key

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_rows", "_about", "_key", "_tokens")}

    def bind(self, datasets: Mapping[int, Source]) -> None:
        if "source" not in vars(self):
            self.source = datasets[self._key]

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def row_origins(self) -> RowOrigins:
        return RowOrigins.of(self.source.provenance.numbers(self._rows), self._rows, "")

    def subset(self, rows: Ints) -> "DatasetRows":
        tokens = None if self._tokens is None else self._tokens.take(rows)
        return DatasetRows(self.source, self._rows[rows], self._about, self._key, tokens)

    @classmethod
    def join(cls, parts: Sequence["DatasetRows"]) -> "DatasetRows":
        first, rows = parts[0], np.concatenate([part._rows for part in parts])
        read = [part._tokens for part in parts if part._tokens is not None]
        tokens: Any = join_columns(TOKENS, read) if len(read) == len(parts) else None
        return DatasetRows(first.source, rows, first.info.about, first._key, tokens)

    @property
    def schema(self) -> Schema:
        return self.source.schema

    @property
    def lazy(self) -> bool:
        return self.source.info.user_code

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.source.fetch(self._rows[rows], replace(visit, resizable=False))

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        return self.source.read(self._rows[rows], columns, replace(visit, resizable=False))

    @property
    def _unmeasured(self) -> bool:
        """Whether the Dataset has token ids whose lengths only reading them shows."""
        source = self.source
        return not (has_lengths(source) or source.info.user_code) and TOKENS in source.schema

    def sequences(self, column: str) -> Sequences | None:
        if column == TOKENS and self._unmeasured:
            return Sequences.deferred(self._read_tokens)
        found = self.source.sequences(column)
        return None if found is None else found.select(self._rows.__getitem__)

    def _read_tokens(self) -> Sequences:
        if self._tokens is None:
            ids = read_unplanned(self.source, self._rows, [TOKENS])[TOKENS] if len(self) else []
            self._tokens = token_runs(self.source, ids, self._rows)
        return Sequences.of(Ragged(read_only(self._tokens.values), read_only(self._tokens.offsets)))

    def divide(self, rows: Ints) -> list[SourceRows] | None:
        return None if self._unmeasured else by_source(self.source, self._rows[rows])

    def origin(self, row: int) -> str | None:
        return self.source.provenance.origin(int(self._rows[row]))
