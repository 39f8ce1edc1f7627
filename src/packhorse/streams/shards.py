"""Shards, the parts of a stream that can be read separately: of generators, iterables and Datasets."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from packhorse import limits
from packhorse.errors import DataError, PipelineError
from packhorse.io.file import File
from packhorse.io.remote.client import public_name
from packhorse.messages import show
from packhorse.plan.keys import derive
from packhorse.sources.base import Source
from packhorse.sources.code_names import code_outline, name_of
from packhorse.sources.columns import rows_of
from packhorse.sources.copies import own_copy
from packhorse.sources.randomness import seeded
from packhorse.sources.visit import Visit
from packhorse.store.metadata import DatasetMetadata
from packhorse.streams.datasets_internals import can_be_sharded
from packhorse.streams.rows import Chunk, DatasetRows, RowOrigins, StreamRows
from packhorse.util.arrays import Ints
from packhorse.util.compare import spelled
from packhorse.util.hashing import digest

SHARD_BITS = 32
"""A row's number is its shard's, shifted by this, plus its place in the shard."""
_GENERATED_ROWS = 64
_KEPT_ROWS = 16_384


@dataclass(frozen=True)
class SkippedRow:
    """What a shard yields in place of a row that can't be read."""

    cause: str


ShardRuns = Generator[StreamRows | SkippedRow, None, None]


class Shards(ABC):
    """The data at the bottom of a stream, in parts that can be read separately.

    ``weights`` says about how much each shard holds.
    """

    about: DatasetMetadata
    weights: Ints
    user_code: bool = False
    is_remote: bool = False
    """Whether reading mostly waits for the network."""
    threaded: bool = False
    """Whether reading several at once is faster."""
    replayable: bool = True
    datasets: tuple[Source, ...] = ()
    code_outlines: tuple[str, ...] = ()
    files: Sequence[File] = ()
    """The files that the shards are read from, if there is no Dataset in between."""
    can_preview: bool = False
    """Whether the first rows cost so little to read that a notebook may show them."""
    piece_rows: int = 1 << 30
    """The most rows that should be asked for at once."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """The digest by which a loader state knows the data."""

    @abstractmethod
    def name(self, shard: int) -> str:
        """Return a shard's name for a message."""

    @abstractmethod
    def read(self, shard: int, epoch: int, skip: bool) -> ShardRuns:
        """Yield a shard's rows in runs of any size, and only with ``skip`` any ``SkippedRow``."""

    def check(self, rows: StreamRows) -> str:
        """Return a digest by which a replay knows some rows: by default, of the first and last."""
        return digest_rows(rows, np.array([0, len(rows) - 1]))


def digest_rows(rows: StreamRows, chosen: Ints) -> str:
    """Return a digest of the values of some rows, as far as they can be written as text."""
    values = rows_of(rows.fetch(chosen, Visit(0, 0, chosen)))
    try:
        return digest(list(map(partial(spelled, unknown=""), values)))
    except RecursionError:
        raise DataError(f"A row has a value that is nested too deeply. {limits.DEEPER}") from None


class GeneratorShards(Shards):
    """Shards whose rows ``function(shard)`` yields, or a single one from ``function()``."""

    user_code = True
    piece_rows = _GENERATED_ROWS

    def __init__(
        self,
        function: Callable[..., Iterable[Any]],
        shards: Sequence[Any] | None,
        fingerprint: str | None,
        label: str | None = None,
    ) -> None:
        self._function, self._shards, self._given = function, shards, fingerprint
        self.about = DatasetMetadata(label or name_of(function), origin_unit="row")
        self.weights = np.ones(1 if shards is None else len(shards), np.int64)
        self.code_outlines = (code_outline(function),)

    @property
    def fingerprint(self) -> str:
        # Of a path only its last part, so that the data may be moved.
        names = [
            os.path.basename(public_name(os.fsdecode(shard)))
            if isinstance(shard, str | os.PathLike)
            else spelled(shard, "")
            for shard in self._shards or ()
        ]
        return digest("generated", names, self._given)

    def name(self, shard: int) -> str:
        # Not by its value, which may be a URL that holds a secret.
        return self.about.source + ("" if self._shards is None else f", shard {shard:,}")

    def check(self, rows: StreamRows) -> str:
        return digest_rows(rows, np.arange(len(rows)))

    def _rows(self, shard: int) -> Generator[Any, None, None]:
        made = self._function() if self._shards is None else self._function(self._shards[shard])
        if not isinstance(made, Iterable) or isinstance(made, dict | str):
            raise PipelineError(f"{self.name(shard)} must yield rows, and returned {show(made)}.")
        yield from made

    def read(self, shard: int, epoch: int, skip: bool) -> ShardRuns:
        rows, name = self._rows(shard), self.name(shard)

        def some() -> tuple[list[Any], Exception | None]:
            found: list[Any] = []
            try:  # A generator may fill the same array again for each row.
                found.extend(map(own_copy, itertools.islice(rows, _GENERATED_ROWS)))
            except Exception as error:
                return found, error
            return found, None

        try:
            for start in itertools.count(0, _GENERATED_ROWS):
                found, error = seeded(
                    derive(0, "generator", epoch, shard, start), some, again=False
                )
                at = np.arange(start, start + len(found))
                yield Chunk(
                    found, RowOrigins.of((shard << SHARD_BITS) + at, at + 1, name), self.about
                )
                if error is not None:
                    error.add_note(
                        f"{name}, row {start + len(found) + 1:,}: raised in its generator."
                    )
                    raise error
                if len(found) < _GENERATED_ROWS:
                    break
        finally:
            rows.close()


class _OneShotIterator:
    """An iterator that keeps its first rows, so that it can be looked at before it is read."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._first: list[Any] | None = []
        self._reader: object = None

    def __call__(self) -> Iterator[Any]:
        me = self._reader = object()
        if self._first is None:
            raise PipelineError(
                "The iterator has been read, and can't begin again. Pass a function that makes it to "
                "ph.from_generator(), or an object that can be iterated more than once."
            )
        yield from self._first[:]
        while self._reader is me:
            try:
                row = own_copy(next(self._iterator))
            except StopIteration:
                break
            except BaseException:
                self._first = None  # It would now seem to have ended.
                raise
            if self._first is not None:
                self._first.append(row)
                self._first = self._first if len(self._first) <= _KEPT_ROWS else None
            yield row
        else:
            raise PipelineError("The iterator is being read by another loop. Give each its own.")


def iterable_shards(iterable: Any, fingerprint: str | None) -> Shards:
    """Return the shards of a ``datasets`` iterable. Any other iterable is one shard."""
    label, count = type(iterable).__name__, getattr(iterable, "num_shards", 1)
    if isinstance(iterable, Iterator):
        shards = GeneratorShards(_OneShotIterator(iterable), None, fingerprint, label)
        shards.replayable = False
        return shards
    if can_be_sharded(iterable) and count > 1:
        return GeneratorShards(partial(iterable.shard, count), range(count), fingerprint, label)
    if not isinstance(iterable, Iterable):
        raise DataError(
            f"Expected paths or something that can be iterated, found {show(iterable)}."
        )
    return GeneratorShards(partial(iter, iterable), None, fingerprint, label)


class DatasetShards(Shards):
    """Shards that are equal runs of the rows of a Dataset."""

    def __init__(self, source: Source, shards: int) -> None:
        self._source = source
        self._bounds = [len(source) * number // shards for number in range(shards + 1)]
        self.about, self.weights, self.datasets = (
            source.info.about,
            np.diff(self._bounds),
            (source,),
        )

    @property
    def fingerprint(self) -> str:
        return digest(self._source.fingerprint, len(self.weights))

    def name(self, shard: int) -> str:
        return f"{self._source.info.label}, shard {shard:,}"

    def check(self, rows: StreamRows) -> str:
        return ""

    def read(self, shard: int, epoch: int, skip: bool) -> ShardRuns:
        start, stop = self._bounds[shard : shard + 2]
        for first in range(start, stop, 8192):
            yield DatasetRows(self._source, np.arange(first, min(first + 8192, stop)), self.about)
