"""The Source, which is how the rest of the library sees any data. Read this file first.

A source has a length and a schema, and reads many rows at once. A ``Root`` (``root.py``) is data as
it was opened: files, a store, or arrays in memory. An ``Operator`` (``operators.py``) selects, renames
or maps the rows of another source. Code outside a source's own package uses only the members below.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import listing, show
from packhorse.sources.columns import Columns, Fetched
from packhorse.sources.randomness import seeded
from packhorse.sources.visit import Visit
from packhorse.store.metadata import DatasetMetadata, Vocabulary
from packhorse.util.arrays import Ints

if TYPE_CHECKING:
    from packhorse.sources.arrow_rows import ArrowRows
    from packhorse.sources.blocks import Blocks
    from packhorse.sources.provenance import Provenance
    from packhorse.sources.schema import Schema
    from packhorse.sources.sequences import Sequences

T = TypeVar("T")
PASS_ROWS = 1 << 18
"""The most rows that a pass over a whole source handles at once."""
_TRIED_ROWS = 8


class Source(ABC):
    """Rows that can be read in any order. Row numbers that reach a source are always in range.

    A source never changes, and is pickled without its data, so that any worker can read any rows.
    """

    _rebuilt: ClassVar[tuple[str, ...]] = ("info",)
    """The cached attributes that a copy or a pickle leaves behind, such as views of mapped files."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def info(self) -> "SourceInfo":
        """The facts that are known without reading a row, such as whether the user's code runs."""

    @property
    @abstractmethod
    def schema(self) -> "Schema":
        """The columns in order, each with its type and its role. Finding them may read a row."""

    @abstractmethod
    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        """Read some columns, or all, of some rows. The result belongs to the caller."""

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        """Read whole rows. Unlike ``read``, it also gives rows that have no columns, such as tuples."""
        return self.read(rows, None, visit)

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """The digest by which a saved state knows the data. Moving the data does not change it."""

    @property
    def cache_key(self) -> str | None:
        """A digest that changes whenever a row does, or None if the rows must not be cached."""
        return None

    @property
    @abstractmethod
    def provenance(self) -> "Provenance":
        """Where each row came from, for error messages, reports and stores."""

    @abstractmethod
    def sequences(self, column: str) -> "Sequences | None":
        """Access to a column of lists by their lengths, or None if only reading it shows them."""

    @property
    @abstractmethod
    def blocks(self) -> "Blocks":
        """The runs of rows that are decoded together, which a shuffle must keep together."""

    @property
    @abstractmethod
    def arrow(self) -> "ArrowRows":
        """The rows as Arrow tables, which is the form that stores are built from."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._rebuilt}


@dataclass(frozen=True)
class Call:
    """A function that the user has given to ``map`` or ``filter``, and how it is to be called.

    ``stage`` is its name in messages and timings. ``key`` vouches for it from one run to the next.
    """

    function: Callable[..., Any]
    stage: str
    batched: bool
    random: bool = False
    removed: tuple[str, ...] = ()
    key: str | None = None
    adds: int | Callable[[Ints], Any] = 0
    """How many tokens it adds to a document, or a function that gives that for an array of lengths."""
    column: str | None = None
    """The column whose value it takes and returns, if it is not given the whole row."""


@dataclass(frozen=True)
class StepInfo:
    """One thing that is done to the rows on their way from the files to the caller."""

    description: str
    """What a report says of it, such as "mapped by clean"."""
    random: str | None = None
    """If it gives a row other values at each visit, its name for a message, such as "map crop"."""
    call: Call | None = None
    """The user's function, if the step is a map."""


@dataclass(frozen=True)
class SourceInfo:
    """The facts about a source, as one value that each operator passes on with its own changes."""

    label: str
    """The name of the data in messages and progress lines."""
    given_about: DatasetMetadata | Callable[[], DatasetMetadata] | None = None
    """The value of ``about``, or a function for it if it takes a look at the files."""
    steps: tuple[StepInfo, ...] = ()
    user_code: bool = False
    """Whether reading runs code of the user's."""
    streamed: bool = False
    """Whether the rows only stand for a stream, whose windows will take their place in turn."""
    source_names: tuple[str, ...] = ()
    """If that stream is a mixture, the names of its sources."""
    max_read_rows: int = PASS_ROWS
    """How many rows a pass may read at once. It is small where rows are very large."""
    map_only_column: str | None = None
    """The name of a column that ``map`` functions can read, but that is left out of batches."""
    promised: tuple[str, ...] = ()
    """The columns whose lengths the user's code must keep, because batches are planned by them."""
    left_out: Counter[str] = field(default_factory=Counter)
    """What is left out of every epoch, such as the tokens after the last window."""

    @cached_property
    def about(self) -> DatasetMetadata:
        """What a store of these rows would say of them, such as their tokenizer and their classes."""
        if self.given_about is None:
            return DatasetMetadata(
                self.label, Vocabulary()
            )  # A manifest leaves out only the default itself.
        return self.given_about() if callable(self.given_about) else self.given_about

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """What is known of the tokenizer that made the token ids."""
        return self.about.vocabulary

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        """The user's maps that reading runs, in their order."""
        return tuple(step.call for step in self.steps if step.call is not None)

    @cached_property
    def random(self) -> tuple[str, ...]:
        """The names of the random steps. A Dataset refuses to cache or filter after one."""
        return tuple(step.random for step in self.steps if step.random is not None)

    def after(
        self,
        step: StepInfo | None,
        about: Callable[[DatasetMetadata], DatasetMetadata] | None = None,
        **changes: Any,
    ) -> "SourceInfo":
        """Return the facts after one more step. The function ``about`` makes its new metadata."""
        return replace(
            self,
            given_about=lambda: self.about if about is None else about(self.about),
            steps=self.steps if step is None else (*self.steps, step),
            **changes,
        )


def read_unplanned(source: Source, rows: Ints, columns: Sequence[str] | None = None) -> Columns:
    """Read rows outside any batch, so that the user's code leaves the global generators alone."""
    read = partial(source.read, rows, columns, Visit(0, 0, rows))
    return seeded(0, read) if source.info.user_code else read()


def from_first_row(source: Source, read: Callable[[Ints], T]) -> T:
    """Return what ``read`` gives for the first row, which shows what the rows are like.

    If the user's code fails there, the next few rows are tried, as that one may be skipped later.
    """
    try:
        return read(np.arange(min(1, len(source))))
    except Exception:
        for row in range(1, min(len(source), _TRIED_ROWS) if source.info.user_code else 0):
            with contextlib.suppress(Exception):
                return read(np.array([row]))
        raise


def as_columns(source: Source, fetched: Fetched, rows: Ints) -> Columns:
    """Turn what ``fetch`` gave for some rows into columns. They must be dicts with the same keys."""
    if isinstance(fetched, dict):
        return fetched
    names = fetched[0].keys() if fetched and isinstance(fetched[0], Mapping) else {}.keys()
    for number, row in enumerate(fetched):
        if (type(row) is dict or isinstance(row, Mapping)) and row.keys() == names:
            continue
        place = source.provenance.place(int(rows[min(number, len(rows) - 1)]))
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
