"""The Source: a length, a read of many rows at once, and a fingerprint."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import IN_MEMORY, listing, printable, show
from packhorse.plan.blocks import OPEN_BLOCKS
from packhorse.plan.order import Shuffle
from packhorse.plan.permutation import Permutation
from packhorse.sources.columns import Columns, Fetched
from packhorse.sources.randomness import seeded
from packhorse.sources.visit import Visit
from packhorse.store.metadata import Vocabulary
from packhorse.util.arrays import TOKENS, Ints, Ragged

if TYPE_CHECKING:
    import pyarrow as pa

    from packhorse.sources.watch import Watch
    from packhorse.store.metadata import About
    from packhorse.store.parts import Part, Position

T = TypeVar("T")
SCAN_ROWS = 1 << 18
_GLANCES = 8
_MANY_ROWS = 4096

Index: TypeAlias = range | Permutation | Ints
"""A selection of rows. A range or a permutation takes no memory."""


def pick(index: Index, rows: Ints) -> Ints:
    """The entries of a selection at the given positions."""
    if isinstance(index, range):
        return index.start + rows * index.step
    return index(rows) if isinstance(index, Permutation) else index[rows]


@dataclass(frozen=True)
class Call:
    """A user's function, and how it is to be called. ``key`` vouches for it between runs."""

    function: Callable[..., Any]
    stage: str
    batched: bool
    random: bool = False
    removed: tuple[str, ...] = ()
    key: str | None = None


class Source(ABC):
    """Rows that can be read in any order. Row numbers that reach a source are always in range."""

    most_rows = SCAN_ROWS
    """Of a root: how many rows a pass may read at once, as some are very large."""
    random: str | None = None
    """Of a root: what to say if its rows change from epoch to epoch."""
    lends: str | None = None
    """Of a root: a column that maps see, and that goes no further."""
    packs_by_block = False
    """Of a root: whether its blocks are cut so that each makes many packs."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def column_names(self) -> list[str]:
        """The columns, in order."""

    @abstractmethod
    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        """The given columns, or all, of the given rows. The result belongs to the caller."""

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        """The whole of the given rows, which need not be dicts."""
        return self.read(rows, None, visit)

    def look(self, rows: Ints, columns: Sequence[str] | None = None) -> Columns:
        """A read outside any batch. The user's code leaves the global generators as they were."""
        read = partial(self.read, rows, columns, Visit(0, 0, rows))
        return seeded(0, read) if self.user_code else read()

    def glance(self, read: Callable[[Ints], T]) -> T:
        """What ``read`` gives for the first row, to show what rows are like.

        If the user's code fails there, the next few are tried: that row may be one to be skipped.
        """
        try:
            return read(np.arange(min(1, len(self))))
        except Exception:
            for row in range(1, min(len(self), _GLANCES) if self.user_code else 0):
                with contextlib.suppress(Exception):
                    return read(np.array([row]))
            raise

    def columns_of(self, fetched: Fetched, rows: Ints) -> Columns:
        """Rows that were fetched, as columns. They must be dicts with the same keys."""
        if isinstance(fetched, dict):
            return fetched
        names = fetched[0].keys() if fetched and isinstance(fetched[0], Mapping) else {}.keys()
        for number, row in enumerate(fetched):
            if (type(row) is dict or isinstance(row, Mapping)) and row.keys() == names:
                continue
            place = self.place(int(rows[min(number, len(rows) - 1)]))
            if isinstance(row, Mapping):
                raise DataError(
                    f"{place}: its keys are {listing(row)}, and another row's are {listing(names)}. "
                    "Give every row the same keys."
                )
            raise DataError(
                f"{place}: this needs rows that are dicts, found {show(row)}. Name the parts, as in "
                '.map(lambda row: {"x": row[0], "y": row[1]}).'
            )
        return {name: [row[name] for row in fetched] for name in names}

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """What a loader state knows the data by. It does not change when the data is moved."""

    @property
    def user_code(self) -> bool:
        """Whether reading runs code of the user's."""
        return False

    @property
    def calls(self) -> tuple[Call, ...]:
        """The maps that reading runs, the first first."""
        return ()

    @property
    def identity(self) -> str | None:
        """A cache key that changes whenever a row does, or None if there can be none."""
        return None

    def trial(self, number: int) -> dict[str, str] | None:
        """Digests of a few rows that the user's code makes now, to check what was cached by."""
        from packhorse.sources.trials import trial

        return trial(self, number)

    @property
    def about(self) -> "About":
        """What a store of these rows says of them."""
        from packhorse.store.metadata import About

        return About(self.label, self.vocabulary)

    @property
    def label(self) -> str:
        """A name for the data in progress lines and listings."""
        return IN_MEMORY

    @property
    def blocks(self) -> Ints | None:
        """If rows are decoded a block at a time: where each block begins, and where the last ends."""
        return None

    def width(self, order: Shuffle) -> int:
        """Of a root: how many blocks a lane has open under a shuffle."""
        return order.open_blocks or OPEN_BLOCKS

    def keep_open(self, blocks: int) -> None:  # noqa: B027
        """Be ready to read from so many blocks in turn."""

    def add_files(self, watch: "Watch") -> None:
        """Tell a watch the files that reading uses where they lie."""
        if self.root is not self:
            self.root.add_files(watch)

    def rebased(self, root: "Source") -> "Source":
        """The same operators over other rows."""
        return root

    def sources(self, rows: Ints) -> list[str] | None:
        """In a mixture, the name of each row's source."""
        return None

    def apart(self, rows: Ints) -> list[tuple["Source", Ints, Ints]]:
        """The sources that some rows are really of: each, which of the rows, and its own numbers."""
        return [(self, np.arange(len(rows)), rows)]

    def described(self) -> dict[str, Any]:
        """The format, the number of files and the dialect of a source that ``ph.read`` has opened."""
        return {"format": "store", "files": len(self.file_names), "dialect": {}}

    @property
    def root(self) -> "Source":
        """The source that the operators beneath this one began with."""
        return self

    @property
    def choice(self) -> object:
        """Which rows of ``root`` these are, as something to compare that costs no reading."""
        return None

    @property
    def counts(self) -> Counter[str]:
        """What was counted while the data was read or tokenized."""
        return Counter()

    @property
    def left_out(self) -> Counter[str]:
        """What this source leaves out of every epoch."""
        return Counter()

    @property
    def numbering(self) -> tuple[Index, ...]:
        """The selections between these rows and the data as it was opened, the last first."""
        return ()

    def numbers(self, rows: Ints) -> Ints:
        """The rows' numbers in the data as it was opened."""
        for index in self.numbering:
            rows = pick(index, rows)
        return rows

    @property
    def file_names(self) -> Sequence[str]:
        """The files that the rows came from."""
        return ()

    def origins(self, rows: Ints) -> "pa.Table | None":
        """The two hidden columns that say where the rows came from, if there are any."""
        return None

    def origin(self, row: int) -> str | None:
        """The file and line that a row came from, if that is known."""
        origins = self.origins(np.array([row]))
        return None if origins is None else self.origin_in(origins, 0)

    def origin_in(self, table: "pa.Table", row: int) -> str | None:
        """The same for a row of a table that came from this source."""
        from packhorse.store.manifest import FILE, LINE

        file = table[FILE][row].as_py() if FILE in table.column_names else None
        if file is None or not 0 <= file < len(self.file_names):  # The names may be damaged.
            return None
        name, unit = printable(self.file_names[file]), self.about.origin_unit
        return name if unit == "file" else f"{name}, {unit} {table[LINE][row].as_py():,}"

    def place(self, row: int) -> str:
        """Where a row is, for an error message."""
        return self.origin(row) or self.root.name_of(int(self.numbers(np.array([row]))[0]))

    def place_each(self, rows: Ints) -> list[str]:
        """The same for many rows."""
        origins = self.origins(rows) if len(rows) else None
        known = (origins and self.origin_in(origins, at) for at in range(len(rows)))
        return [each or self.place(row) for each, row in zip(known, rows.tolist(), strict=True)]

    def groups(self, stable: bool) -> Callable[[Ints], list[Any]] | None:
        """Of a root: the keys by which a split groups rows unless it is told otherwise."""
        return None

    def name_of(self, number: int) -> str:
        """Of a root: a row that came from no line of a file."""
        return f"Row {number:,}"

    @property
    def vocabulary(self) -> Vocabulary:
        """What is known of the tokenizer."""
        return Vocabulary()

    def runs(self, column: str = TOKENS) -> Ragged | None:
        """Every row's token ids, if they lie end to end in one read-only array."""
        return None

    @property
    def has_lengths(self) -> bool:
        """Whether the rows are documents whose lengths are known without reading them."""
        return self.runs() is not None

    def lengths(self, rows: Ints, column: str = TOKENS) -> Ints:
        """How many tokens each of the rows has."""
        return sound_lengths(self._runs(column), rows)

    def locate(self, rows: Ints, visit: Visit, column: str = TOKENS) -> tuple[Ragged, Ints]:
        """Token ids without a copy: read-only runs, and which of them is each row's."""
        return self._runs(column), rows

    def _runs(self, column: str) -> Ragged:
        runs = self.runs(column)
        if runs is None:
            raise no_tokens(self, column)
        return runs

    def scan_lengths(self) -> Iterator[tuple[int, Ints]]:
        """Every row's length, in bounded memory: a first row, and the lengths from it on."""
        for start in range(0, len(self), SCAN_ROWS):
            yield start, self.lengths(np.arange(start, min(start + SCAN_ROWS, len(self))))

    def sizes(self, rows: Ints) -> Ints:
        """About how many bytes each of the rows takes."""
        return np.full(len(rows), 32 << 10)

    def table(self, rows: Ints, visit: Visit) -> "pa.Table":
        """The rows in the form in which they are stored, with their origins if they have any."""
        from packhorse.sources.arrow_rows import table_of

        return table_of(self.read(rows, None, visit), self.origins(rows))

    def parts(self, position: "Position") -> "Iterator[Part]":
        """All rows from a position on, in parts of bounded size."""
        from packhorse.sources.arrow_rows import parts_of

        return parts_of(self, position)


def no_tokens(source: Source, column: str = TOKENS) -> DataError:
    """The error for data that has no token ids where they are needed."""
    if column in source.column_names:
        return DataError(f"Column {show(column)} must hold a list of whole numbers in each row.")
    return DataError(
        f'This needs token ids, and there is no column "{TOKENS}". The columns are: '
        f"{listing(source.column_names)}. Call .tokenize(tokenizer) first."
    )


def sound_lengths(runs: Ragged, rows: Ints) -> Ints:
    """The lengths of some rows, whose offsets are checked here as they were too many to at first."""
    return lengths_in(runs.offsets, rows, len(runs.values))


def lengths_in(offsets: Ints, rows: Ints, total: int) -> Ints:
    """The same by offsets alone, which must lie within ``total`` values."""
    if len(rows) > _MANY_ROWS and offsets.dtype == np.int64 and offsets.flags.c_contiguous:
        # A row's two offsets are fetched as one 16-byte number, so that it misses the cache once.
        pairs = np.ndarray(len(offsets) - 1, np.complex128, offsets, strides=(8,))
        starts, stops = pairs[rows].view(np.int64).reshape(-1, 2).T
    else:
        starts, stops = offsets.take(rows), offsets[1:].take(rows)
    lengths: Ints = stops - starts
    if len(rows) and (min(starts.min(), lengths.min()) < 0 or stops.max() > total):
        raise changed_underneath()
    return lengths


def changed_underneath() -> DataError:
    """The error for tokens that are not where the plan has them."""
    return DataError(
        "The token ids are not where they should be: their store is damaged, "
        "or their arrays were changed. ph.read(folder, verify=True) checks a store."
    )


class Operator(Source):
    """A source on top of another. Unless it says otherwise, it has the same rows and columns."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner

    def beneath(self, rows: Ints) -> Ints:
        """The rows of the inner source that the given rows stand for."""
        return rows

    def __len__(self) -> int:
        return len(self.inner)

    @property
    def blocks(self) -> Ints | None:
        return self.inner.blocks

    def add_files(self, watch: "Watch") -> None:
        self.inner.add_files(watch)

    def rebased(self, root: Source) -> Source:
        operator = copy.copy(self)
        operator.inner = self.inner.rebased(root)
        return operator

    def numbers(self, rows: Ints) -> Ints:
        return self.inner.numbers(self.beneath(rows))

    @property
    def column_names(self) -> list[str]:
        return self.inner.column_names

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        return self.inner.read(self.beneath(rows), columns, visit)

    @property
    def fingerprint(self) -> str:
        return self.inner.fingerprint

    @property
    def user_code(self) -> bool:
        return self.inner.user_code

    @property
    def calls(self) -> tuple[Call, ...]:
        return self.inner.calls

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.inner.fetch(self.beneath(rows), visit)

    @property
    def about(self) -> "About":
        return self.inner.about

    @property
    def label(self) -> str:
        return self.inner.label

    @property
    def root(self) -> Source:
        return self.inner.root

    @property
    def choice(self) -> object:
        return self.inner.choice

    @property
    def counts(self) -> Counter[str]:
        return self.inner.counts

    @property
    def left_out(self) -> Counter[str]:
        return self.inner.left_out

    @property
    def numbering(self) -> tuple[Index, ...]:
        return self.inner.numbering

    @property
    def file_names(self) -> Sequence[str]:
        return self.inner.file_names

    def origins(self, rows: Ints) -> "pa.Table | None":
        return self.inner.origins(self.beneath(rows))

    def place_each(self, rows: Ints) -> list[str]:
        return self.inner.place_each(self.beneath(rows))

    @property
    def vocabulary(self) -> Vocabulary:
        return self.inner.vocabulary

    @property
    def has_lengths(self) -> bool:
        return self.inner.has_lengths

    def lengths(self, rows: Ints, column: str = TOKENS) -> Ints:
        return self.inner.lengths(self.beneath(rows), column)

    def locate(self, rows: Ints, visit: Visit, column: str = TOKENS) -> tuple[Ragged, Ints]:
        return self.inner.locate(self.beneath(rows), visit, column)

    def sizes(self, rows: Ints) -> Ints:
        return self.inner.sizes(self.beneath(rows))

    def table(self, rows: Ints, visit: Visit) -> "pa.Table":
        return self.inner.table(self.beneath(rows), visit)
