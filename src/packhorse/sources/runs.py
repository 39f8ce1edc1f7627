"""Going through all rows of a source in bounded memory, one run of consecutive rows at a time.

Every such pass uses this file. One that may run the user's code goes through ``passes/job.py``.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

import numpy as np

from packhorse.sources.base import PASS_ROWS, Source
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.util.arrays import Ints

T = TypeVar("T")


def read_in_runs(
    source: Source,
    read: Callable[[Ints, Visit], T],
    *,
    start: int = 0,
    stop: int | None = None,
    size: int = PASS_ROWS,
    most_bytes: int | None = None,
    next_size: Callable[[Ints, T], int] | None = None,
    piece_rows: int | None = None,
) -> Generator[tuple[Ints, T], None, None]:
    """Cut the rows from ``start`` to ``stop`` into runs, and yield each with what ``read`` gives.

    A run has at most ``size`` rows, and only as many as the source expects to fit in ``most_bytes``,
    but at least one. ``next_size`` gives a new ``size`` from the last run and its result. With
    ``piece_rows``, each run is divided evenly into shorter ones. If there are no rows there is one
    empty run, which can still show the columns. The source's files are watched throughout.
    """
    end = len(source) if stop is None else min(stop, len(source))

    def results(start: int, size: int) -> Iterator[tuple[Ints, T]]:
        while True:
            run = np.arange(start, min(start + size, end))
            if most_bytes is not None:
                fitting = np.searchsorted(np.cumsum(source.arrow.sizes(run)), most_bytes, "right")
                run = run[: max(1, int(fitting))]
            pieces = 1 if piece_rows is None else max(1, -(-len(run) // piece_rows))
            for rows in np.array_split(run, pieces):
                yield rows, (result := read(rows, Visit(0, 0, rows)))
            if (start := start + len(run)) >= end:
                return
            size = size if next_size is None else next_size(rows, result)

    return watch_runs(source, results(start, size))


def watch_runs(
    source: Source, runs: Iterable[tuple[Ints, T]]
) -> Generator[tuple[Ints, T], None, None]:
    """Yield runs that are being read, and refuse to go on if a file of the source is rewritten."""
    watch = Watch(source)
    for rows, result in runs:
        # The caller may finish a store with the last run, so every file is checked before it.
        if not len(rows) or rows[-1] + 1 == len(source):
            watch.check_all()
        yield rows, result
        if time.perf_counter() > watch.due:
            watch.check()
