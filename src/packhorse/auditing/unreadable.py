"""Finding rows that can't be read, such as a broken image, so that the rest can be audited.

Sound data is read once. Only after a fault does the work begin again, with a pass that finds them.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from packhorse.errors import (
    DataError,
    PipelineError,
    RemoteError,
    StoreError,
    WorkerError,
)
from packhorse.messages import described
from packhorse.passes.job import Pass, with_progress
from packhorse.pipeline import Pipeline
from packhorse.sources.base import Source
from packhorse.sources.operators import rebased
from packhorse.sources.randomness import seeded
from packhorse.sources.stored import StoreSource
from packhorse.sources.visit import Visit
from packhorse.store.build import Build
from packhorse.store.cache import cached
from packhorse.store.metadata import ORIGIN
from packhorse.store.parts import Part, Position
from packhorse.streams import build
from packhorse.streams.base import FlowContext
from packhorse.util.arrays import Ints

T = TypeVar("T")
Faults = list[tuple[int, str]]
"""Rows, each with what is wrong with it."""

_NOTE = "While reading the rows for an audit."
_NOT_OF_A_ROW = (
    *(MemoryError, ConnectionError, TimeoutError, ImportError, Warning),
    *(PipelineError, RemoteError, StoreError, WorkerError),
)
_TRIED = 16
_PIECE = 64


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Mark an error as one that some row may have caused."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, _NOT_OF_A_ROW) and _NOTE not in getattr(error, "__notes__", ()):
            error.add_note(_NOTE)
        raise


def retry_without_faults(work: Callable[[bool], T]) -> T:
    """Return ``work(False)``, or if a row can't be read, ``work(True)``, which leaves such rows out."""
    try:
        return work(False)
    except Exception as error:
        if _NOTE not in getattr(error, "__notes__", ()):
            raise
    return work(True)


def read_rows(source: Source, rows: Ints, visit: Visit) -> pa.Table:
    """Read some rows as a table without their origins, and mark an error as one of a row."""
    with reading():
        table = source.arrow.table(rows, visit)
    return table.drop_columns([name for name in ORIGIN if name in table.column_names])


def read_sample(source: Source, rows: Ints) -> pa.Table:
    """Read a few rows outside a pass, so that the user's code leaves the global generators alone."""
    return seeded(0, partial(read_rows, source, rows, Visit(0, 0, rows)))


def _fault(source: Source, rows: Ints) -> Exception | None:
    """Return the error that reading some rows raises, unless no row could be its cause."""
    try:
        seeded(0, partial(source.fetch, rows, Visit(0, 0, rows)))
    except _NOT_OF_A_ROW:
        raise
    except Exception as error:  # The user's own code raises every kind for a damaged file.
        return error
    return None


def _faults_among(source: Source, rows: Ints, visit: Visit | None = None) -> Faults:
    if _fault(source, rows) is None:
        return []
    opener, found, block_errors = source.blocks.opener, [], dict[int, Exception | None]()
    for row in rows[:, None]:
        error = None
        if opener is not None:  # A broken scan is not decoded again for each of its slices.
            block = int(opener.blocks_of(number := source.provenance.numbers(row))[0])
            error = block_errors[block] = block_errors.get(block) or _fault(opener, number)
        if (error := error or _fault(source, row)) is not None:
            cause = str(error) if type(error) is DataError else described(error)
            found.append((int(row[0]), cause))
    return found


def faults_in(source: Source) -> Faults:
    """Find the rows that can't be read. If all of a sample fail, raise the pipeline's fault."""
    tried = np.unique(np.arange(_TRIED) * len(source) // _TRIED)[: len(source), None]
    if len(tried) and all(_fault(source, row) for row in tried):
        opener, error = source.blocks.opener, _fault(source, tried[0])
        files = len(source) if opener is None else len(opener.weights)
        info = source.info
        media = info.about.images or info.about.rates or info.max_read_rows <= _TRIED
        if error and not (media and isinstance(error, DataError) and files < _TRIED):
            raise error
    runs = Pass(source, partial(_faults_among, source)).run()
    runs = with_progress("Looking for broken rows in", source, runs)
    return [fault for _, faults in runs for fault in faults]


def readable_rows(pipeline: Pipeline, most: int, faults: Faults) -> Source:
    """Cache and return those of a stream's first rows that can be read. Others go into ``faults``."""

    def tables() -> Iterator[pa.Table]:
        done = 0
        pieces = build.ordered_flow(pipeline).pieces(
            FlowContext(skip=True, piece_rows=_PIECE), None
        )
        with contextlib.closing(pieces):
            for piece in pieces:
                faults.extend((done, cause) for cause in piece.skipped)
                source = rebased(pipeline.source, piece.rows)
                for start in range(0, min(len(source), most - done), _PIECE):
                    rows = np.arange(start, min(start + _PIECE, len(source)))[: most - done]
                    broken = _faults_among(source, rows)
                    faults.extend((done + row - start, cause) for row, cause in broken)
                    done += len(rows)
                    if len(rows := np.setdiff1d(rows, [row for row, _ in broken])):
                        yield read_sample(source, rows)
                if done >= most:
                    return

    def parts(_: Position) -> Iterator[Part]:
        faults.clear()
        ahead = tables()
        if (table := next(ahead, None)) is None:
            raise DataError(
                faults[0][1] if faults else f"{pipeline.source.info.label} has no rows."
            )
        for number, following in enumerate(ahead, 1):
            yield Part(table, (number,), 0.0)
            table = following
        yield Part(table, None, 1.0)

    return StoreSource(
        cached(Build("Storing", None, parts, pipeline.source.info.about, (), quiet=True))
    )
