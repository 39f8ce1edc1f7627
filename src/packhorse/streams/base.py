"""The Flow, which yields a stream's rows in pieces, and the source that stands for it in a pipeline."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from packhorse.errors import DataError, StateError
from packhorse.messages import printable
from packhorse.pipeline import Pipeline
from packhorse.plan.order import Shuffle
from packhorse.plan.rest import Rest
from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.columns import Columns, Fetched
from packhorse.sources.prefix import Outline
from packhorse.sources.root import Root
from packhorse.sources.schema import Schema
from packhorse.sources.sequences import Sequences, sequences_of
from packhorse.sources.visit import Trace, Visit
from packhorse.sources.watch import Watch
from packhorse.store.manifest import Count
from packhorse.store.metadata import DatasetMetadata
from packhorse.streams.rows import StreamRows
from packhorse.streams.used import NO_SPANS, UsedRows
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest

if TYPE_CHECKING:
    from packhorse.streams.shards import Shards

FlowPosition: TypeAlias = Any
"""Where a flow goes on: lists of numbers and texts that only the flow understands. None begins."""
Pieces: TypeAlias = Generator["Piece", None, None]
WorkMap: TypeAlias = Callable[[Any, Iterator[Any]], Generator[Any, None, None]]
"""A function that yields ``work(item, trace)`` for each item in order, perhaps from workers."""


def parse_position(position: FlowPosition, form: Any, beginning: Any) -> Any:
    """Check that a position, which may come from a state, has a ``form``. None gives ``beginning``."""
    try:
        return beginning if position is None else msgspec.convert(position, form)
    except msgspec.ValidationError as error:
        raise position_error(error) from None


def position_error(how: object) -> StateError:
    """Return the error for a position that the flow can't have given."""
    return StateError(
        f"The state is damaged: its position is not in this stream ({printable(how)}). "
        "Load an earlier checkpoint."
    )


@dataclass(frozen=True)
class Piece:
    """Some rows of a flow, and the position after them.

    A flow yields at least one piece, and flags its last.
    """

    rows: StreamRows
    after: FlowPosition
    last: bool
    check: str = ""
    """A digest of the rows as they were read, by which a replay knows them."""
    left_out: Counter[str] = field(default_factory=Counter)
    skipped: tuple[str, ...] = ()
    """Why rows or shards were skipped."""
    serial: int = 0
    """In a mixture, the number of its last window that is in this piece."""
    drawn: int = 0
    """How many rows or tokens the mixture had drawn by then."""
    source_sizes: dict[str, int] = field(default_factory=dict)
    """The lane's rows or tokens of each source that the mixture has been through by then."""
    partial_spans: Ints = field(default_factory=lambda: NO_SPANS)
    """The spans that are left of rows which were handed over in part before a remix."""


def run_inline(work: Any, items: Iterator[Any]) -> Generator[Any, None, None]:
    """Run ``work`` on each item in this thread. It is the ``WorkMap`` that uses no workers."""
    return (work(item, Trace()) for item in items)


@dataclass(frozen=True)
class FlowContext:
    """The settings of one pass over a flow: its epoch, its lane, and how the work is done."""

    epoch: int = 0
    lane: int = 0
    lanes: int = 1
    skip: bool = False
    """Whether rows and shards that can't be read are skipped."""
    run: WorkMap = run_inline
    threads: bool = False
    """Whether files may be read side by side."""
    piece_rows: int = 1024
    """The most rows that a piece of a shard may have."""
    preview: bool = False
    """Whether the rows are to show what all are like, and so have only the first rows' columns."""
    by_labels: bool = False
    """Whether the rows' labels decide which rows are kept."""
    is_replay: bool = False
    """Whether the pass is a replay of epoch 0, by which ``take`` or ``skip`` chooses its rows."""
    eras: Sequence[Any] = ()
    """A mixture's earlier weights, each with its last window, from a state before version 3."""
    loose_until: int = 0
    """Up to this window, a mixture may shuffle a few draws across a change of its weights."""
    kept_tokens: Callable[[str, Ints], Ints] | None = None
    """For a mixture: how many tokens of each document of a source will be trained on."""
    grown: Container[str] = ()
    """For a mixture whose position is to be cut: the sources to which files have been added."""
    earlier_sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Each source's rows or shards before files were added in this epoch, as ``outlines`` names it."""
    founder: "Founder | None" = None
    """For a mixture: the source that was trained on by itself earlier in this epoch."""
    rest: Callable[[], Rest | None] | None = None
    """For the first pass over such a source: what it had left of the epoch, if it is a Dataset."""


@dataclass(frozen=True)
class Founder:
    """A source that a run had by itself before it was put into a mixture, and how far that had come."""

    name: str
    rest: Callable[[], Rest | None]
    """Gives what is left of its epoch, if it was loaded as a Dataset."""
    place: Callable[[], tuple[FlowPosition, Ints]]
    """Gives its position if it was a stream, and the spans that are left of the used rows ahead."""


class Flow(ABC):
    """A stream's rows as a sequence of pieces, which can be resumed after any of them.

    A flow holds no position, and yields the same pieces every time.
    """

    about: DatasetMetadata
    shard_count: int = 1
    shards: "Shards | None" = None
    """The shards that this flow itself reads, if it is at the bottom and has any."""
    dataset_pipeline: Pipeline | None = None
    """The pipeline of the Dataset that this flow itself reads in its order, if it is such a flow."""
    mixed_sources: Mapping[str, "Flow"] = {}
    """If the rows are drawn from a mixture, the flow of each of its sources, by name."""
    user_code: bool = False
    """Whether making the pieces runs code of the user's."""
    datasets: tuple[Source, ...] = ()
    """The sources of the Datasets that its pieces refer to."""
    sized: bool = False
    """Whether it ends, and can be counted without reading."""
    endless: bool = False
    replayable: bool = True
    """Whether it can be read more than once, which an iterator can't."""
    scheduled: bool = False
    """Whether it is drawn from a mixture whose weights change."""
    has_user_shards: bool = False
    """Whether the user's code opens several shards, of which a rank may have only its own at hand."""
    skips_across_shards: bool = False
    """Whether a ``skip`` has fixed the order of several shards, which a shuffle then can't permute."""
    is_subset: bool = False
    """Whether its last operator is ``take`` or ``skip``."""
    size: int = 0
    """The number of its rows or shards, if it is at the bottom and files can be added to those."""

    @property
    def bottom(self) -> "Flow":
        """The flow beneath all the operators: one of shards, of a Dataset or of a mixture."""
        return self

    @abstractmethod
    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        """Yield the pieces from a position on."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the settings that a loader state must agree with."""

    def position_without(
        self, context: FlowContext, position: FlowPosition, used: UsedRows
    ) -> FlowPosition:
        """Return a position from which, under any weights, only the rows that are not ``used`` come.

        The result is None if those can't be put back into a mixture's sources.
        """
        return None

    @property
    def outlines(self) -> dict[str, Outline]:
        """What a state holds of the data, to know it again once files have been added."""
        return {}

    def as_outlined(self, outline: Outline) -> "Flow | None":
        """Return the prefix of this bottom flow that had an outline, if it has only grown since."""
        return None

    def prefix(self, size: int) -> "Flow":
        """Return this bottom flow as it was when it had so many rows or shards."""
        raise position_error("it is one in data that has grown")

    def carried(self, position: FlowPosition, grown: bool) -> FlowPosition:
        """Return a position after a piece, as the flow takes it with other windows, or ``grown``."""
        return position

    @property
    def datasets_by_id(self) -> dict[int, Source]:
        """The ``datasets`` by their ids, by which pieces find them again in a worker."""
        return {id(source): source for source in self.datasets}

    @property
    def lazy(self) -> bool:
        """Whether reading a piece's rows runs code of the user's."""
        return any(source.info.user_code for source in self.datasets)

    @property
    def code_outlines(self) -> list[str]:
        """An outline of each function of the user's that decides which rows there are."""
        return []

    def digest_first_rows(self) -> list[str]:
        """Return a digest of each generator's first row, as nothing else shows what it yields."""
        return []

    def with_shuffle(self, shuffle: Shuffle) -> "Flow":
        """Return this flow with its shards in a new order each epoch, where it decides their order."""
        return self

    def wrap_passes(self, wrap: Callable[["Flow"], "Flow"]) -> "Flow":
        """Return this flow with ``wrap`` applied to each pass over the data, beneath any repeat."""
        return wrap(self)

    @property
    def needs_buffer(self) -> bool:
        """Whether ``with_shuffle`` leaves neighbouring rows together, so a buffer must mix them."""
        return True


_FACTS = (
    "about",
    "shard_count",
    "mixed_sources",
    "user_code",
    "datasets",
    "sized",
    "endless",
    "replayable",
    "scheduled",
    "has_user_shards",
    "skips_across_shards",
)


@dataclass(frozen=True, eq=False)
class FlowOperator(Flow):
    """A flow on top of another, whose facts it shares unless ``_facts`` says otherwise."""

    inner: Flow

    def __post_init__(self) -> None:
        for name in _FACTS:
            vars(self)[name] = getattr(self.inner, name)
        vars(self).update(self._facts())

    def _facts(self) -> dict[str, Any]:
        """Return the facts that differ from those of ``inner``."""
        return {}

    def position_without(
        self, context: FlowContext, position: FlowPosition, used: UsedRows
    ) -> FlowPosition:
        count, position = parse_position(position, tuple[Count, Any], (0, None))
        position = self.inner.position_without(context, position, used)
        return position and [count, position]

    @property
    def outlines(self) -> dict[str, Outline]:
        return self.inner.outlines

    def carried(self, position: FlowPosition, grown: bool) -> FlowPosition:
        return position and [position[0], self.inner.carried(position[1], grown)]

    def _with_step(self, step: str) -> dict[str, Any]:
        """Return the description of ``inner`` with one more step."""
        inner = self.inner.describe()
        return inner | {"steps": f"{inner.get('steps', '')} {step}".strip()}

    @property
    def bottom(self) -> Flow:
        return self.inner.bottom

    @property
    def lazy(self) -> bool:
        return self.inner.lazy

    @property
    def code_outlines(self) -> list[str]:
        return self.inner.code_outlines

    def digest_first_rows(self) -> list[str]:
        return self.inner.digest_first_rows()

    def with_shuffle(self, shuffle: Shuffle) -> Flow:
        return replace(self, inner=self.inner.with_shuffle(shuffle))

    @property
    def needs_buffer(self) -> bool:
        return self.inner.needs_buffer


class StreamPlaceholder(Root):
    """The source that stands for a flow in a Stream's pipeline, until a window takes its place.

    It holds the flow's first rows, which are read only if an operator asks for them.
    """

    _rebuilt = (*Root._rebuilt, "rows")

    def __init__(self, flow: Flow) -> None:
        self.flow, self._source_names = flow, tuple(flow.mixed_sources)
        self._about, self._lazy = flow.about, flow.lazy

    @cached_property
    def info(self) -> SourceInfo:
        return SourceInfo(
            self._about.source,
            self._about,
            user_code=self._lazy,
            streamed=True,
            source_names=self._source_names,
        )

    @property
    def is_read(self) -> bool:
        """Whether the first rows have been read already."""
        return "rows" in vars(self)

    @cached_property
    def rows(self) -> StreamRows:
        """The rows of the first piece that has any."""
        faults: list[str] = []
        with closing(
            self.flow.pieces(FlowContext(skip=True, piece_rows=64, preview=True), None)
        ) as pieces:
            for piece in pieces:
                faults += piece.skipped
                if len(piece.rows):
                    return piece.rows
                if len(faults) > 100:
                    break
        raise DataError(faults[0] if faults else f"{self.info.label} has no rows.")

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def schema(self) -> Schema:
        return self.rows.schema

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        return self.rows.read(rows, columns, visit)

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.rows.fetch(rows, visit)

    def sequences(self, column: str) -> Sequences:
        return Sequences.deferred(lambda: sequences_of(self.rows, column))

    def origins(self, rows: Ints) -> Any:
        return self.rows.origins(rows)

    def origin(self, row: int) -> str | None:
        return self.rows.origin(row)

    def add_files(self, watch: Watch) -> None:
        for source in self.flow.datasets:  # Streamed files are checked as each block is read.
            watch.add_source(source)

    @property
    def file_names(self) -> Sequence[str]:
        return self.rows.file_names

    @property
    def fingerprint(self) -> str:
        return digest(self.flow.describe())
