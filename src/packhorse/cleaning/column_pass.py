"""Running kernels over some columns of every row: on threads, or in pieces on a Ray cluster."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from packhorse.passes.job import Pass, RunResults
from packhorse.sources.arrow_rows import part_of, read_table
from packhorse.sources.base import Source
from packhorse.sources.runs import read_in_runs
from packhorse.sources.schema import Role
from packhorse.sources.selected import Projected
from packhorse.sources.trials import run_trial
from packhorse.sources.visit import Visit
from packhorse.store.build import Build
from packhorse.store.cache import cached
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.parts import Part, Position
from packhorse.store.read import Store
from packhorse.util.arrays import Ints
from packhorse.util.background import thread_map
from packhorse.util.hashing import digest
from packhorse.workers.cluster import RayCluster

PIECE_BYTES = 64 << 20
"""About how much input makes one task on a cluster."""
_RUN_ROWS, _RUN_BYTES, _AHEAD = 1 << 14, 2 << 20, 12
_PART_BYTES, _PART_SECONDS = 2 << 20, 2.0
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class RowSpan:
    """The rows of one task on a cluster."""

    start: int
    stop: int

    def __str__(self) -> str:
        return f"rows {self.start:,} to {self.stop - 1:,}"


@dataclass(frozen=True)
class ColumnPass:
    """A function that is applied to some columns of every run of rows, and that gives a table.

    ``work`` gets the rows' numbers, and their table from each of the ``sources``, which are equally
    long. It must give the same wherever the runs end. ``verb`` is the method that keeps the result.
    """

    sources: tuple[Source, ...]
    columns: list[str]
    work: Callable[..., pa.Table]
    verb: str

    def results(self, start: int, cluster: RayCluster | None) -> RunResults[pa.Table]:
        """Yield each run from the row ``start`` on, in their order, with its table."""
        total = len(self.sources[0])
        if cluster is None:
            yield from self._results_here(RowSpan(start, total), alone=False)
            return
        step = self._piece_rows()
        spans = [RowSpan(first, min(first + step, total)) for first in range(start, total, step)]
        with closing(cluster.run(self, spans, in_order=True)) as finished:
            for span, table in finished:
                yield np.arange(span.start, span.stop), table

    def parts(self, cluster: RayCluster | None, position: Position) -> Iterator[Part]:
        """Yield the tables as the parts of a store, from which a pass that was killed goes on."""
        tables, size, began, total = [], 0, time.monotonic(), len(self.sources[0])
        with closing(self.results(position[0] if position else 0, cluster)) as results:
            for rows, table in results:
                tables.append(table)
                size += table.nbytes
                full = size >= _PART_BYTES or time.monotonic() - began > _PART_SECONDS
                if full or rows[-1] + 1 == total:
                    yield part_of(pa.concat_tables(tables), rows, total)
                    tables, size, began = [], 0, time.monotonic()

    def __call__(self, span: RowSpan) -> pa.Table:
        """Do one task of a cluster."""
        tables = [table for _, table in self._results_here(span, alone=True)]
        return pa.concat_tables(tables).combine_chunks()

    def _results_here(
        self, span: RowSpan, alone: bool
    ) -> Generator[tuple[Ints, pa.Table], None, None]:
        """Yield the results of some rows. If ``alone``, this process has only one core to itself."""
        source = self.sources[0]

        def work(run: tuple[Ints, list[pa.Table]]) -> tuple[Ints, pa.Table]:
            return run[0], self.work(run[0], *run[1])

        if source.info.user_code:  # Its workers may be forked at any time, so no thread is begun.
            job = Pass(source, self._read, verb=self.verb)
            with closing(job.run(span.start, 0 if alone else "auto")) as runs:
                yield from map(work, islice(runs, -(-(span.stop - span.start) // job.size)))
            return
        size = min(_RUN_ROWS, source.info.max_read_rows)
        runs = read_in_runs(
            source, self._read, start=span.start, stop=span.stop, size=size, most_bytes=_RUN_BYTES
        )
        yield from map(work, runs) if alone else thread_map(work, runs, _AHEAD)

    def _read(self, rows: Ints, visit: Visit) -> list[pa.Table]:
        return [_reader(source, self.columns)(rows, visit) for source in self.sources]

    def _piece_rows(self) -> int:
        """Return how many rows make a task. It holds whole runs of the user's code."""
        source = self.sources[0]
        sample = np.arange(0, len(source), max(1, len(source) // _SAMPLED_ROWS))
        rows = PIECE_BYTES * len(sample) // int(source.arrow.sizes(sample).sum() + 64 * len(sample))
        unit = Pass(source, self._read).size if source.info.user_code else 1
        return max(1, rows // unit) * unit


def _reader(source: Source, columns: list[str]) -> Callable[[Ints, Visit], pa.Table]:
    """Return a function that reads some columns as a table, and decodes no media beside them."""
    chosen = Projected(source, {name: name for name in columns})
    media = not source.info.user_code and any(map(source.schema.having, (Role.IMAGE, Role.SOUND)))
    return partial(read_table, chosen) if media else chosen.arrow.table


def kept_result(
    title: str, source: Source, key: object, parts: Callable[[Position], Iterator[Part]]
) -> Store:
    """Find or build in the cache what a pass finds in a source. ``key`` stands for the pass."""
    identity = source.cache_key
    recipe = None if identity is None else {"input": identity, "comparison": digest(title, key)}
    about = DatasetMetadata(source.info.label)
    return cached(Build(title, recipe, parts, about, (), trial=partial(run_trial, source)))
