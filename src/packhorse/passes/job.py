"""Running a function over all rows of a source, on workers where the user's code is involved."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import listing
from packhorse.plan.keys import derive
from packhorse.sources.base import Source
from packhorse.sources.block_source import is_redrawn
from packhorse.sources.randomness import detect_draws, seeded
from packhorse.sources.runs import read_in_runs, watch_runs
from packhorse.sources.visit import Trace, Visit
from packhorse.util.arrays import Ints
from packhorse.util.progress import Progress
from packhorse.workers.job import Job
from packhorse.workers.runner import Runner, Workers, WorkerSettings

T = TypeVar("T")
RunResults = Generator[tuple[Ints, T], None, None]
"""Runs of consecutive rows in their order, each with what a function has made of it."""

_ROWS, _BATCHED_ROWS = 64, 1024
"""How many rows are made at once. It is fixed, since a batched map's output may depend on it."""


@dataclass(frozen=True)
class Pass(Job):
    """A function that workers apply to every run of a source's rows. An item is a run's first row.

    The global generators are seeded by that row, so the results do not depend on the workers.
    """

    source: Source
    read: Callable[[Ints, Visit], Any]
    then: Callable[[Any, Ints, Visit], Any] | None = None
    """A function of the user's that gets what was read, and that may always be random."""
    verb: str | None = None
    """The method that will keep the results, if ``read`` must therefore draw no random numbers."""
    batched: bool = False
    """Whether ``then`` is a batched function."""
    resizable: bool = False
    """Whether the user's maps may give another number of rows than they were given."""
    scans: bool = False
    """Whether the rows are whole scans. A worker has one at a time, as they are large."""
    image_rows: int | None = None
    """If the rows have images, how many a run may have. They are made on workers, with any code."""

    @property
    def user_code(self) -> bool:
        return not (self.scans or self.image_rows) or self.source.info.user_code

    @property
    def suits_threads(self) -> bool:
        return bool(self.image_rows or self.scans) and not self.user_code

    @property
    def has_few_items(self) -> bool:
        return self.scans and self.user_code and len(self.source) > 2

    @cached_property
    def size(self) -> int:
        """The number of rows in every run but the last."""
        batched = self.batched or any(call.batched for call in self.source.info.calls)
        size = min(
            _BATCHED_ROWS if batched else min(_ROWS, self.image_rows or _ROWS),
            self.source.info.max_read_rows,
        )
        return 1 if self.scans else size

    def run(self, start: int = 0, workers: Workers = "auto") -> RunResults[Any]:
        """Yield each run from the row ``start`` on, with its result. Closing it ends the workers."""
        firsts = iter(range(start, len(self.source), self.size))
        runner = Runner(
            self, WorkerSettings(workers, depth=1) if self.scans else WorkerSettings(workers)
        )
        try:
            results = ((self._rows(first), result) for first, result in runner.run(firsts))
            yield from watch_runs(self.source, results)
        finally:
            runner.stop()

    def _rows(self, first: int) -> Ints:
        return np.arange(first, min(first + self.size, len(self.source)))

    def __call__(self, item: int, trace: Trace) -> Any:
        rows = self._rows(item)
        visit = Visit(0, 0, rows, trace, resizable=self.resizable)
        if not self.user_code:
            return self.read(rows, visit)

        def work() -> tuple[Any, bool]:
            made, drew = detect_draws(partial(self.read, rows, visit))
            return made if self.then is None else self.then(made, rows, visit), drew

        result, drew = seeded(derive(0, "pass", item), work)
        if drew and self.verb is not None:
            raise _fixed_draw(
                "Your code draws from the global generator of random, NumPy or torch", self.verb
            )
        return result

    def describe_item(self, item: int, draw: int) -> str:
        if self.scans or draw >= 0:
            return self.source.provenance.place(item if self.scans else draw)
        return f"Rows {listing(self.source.provenance.numbers(self._rows(item)).tolist(), 5)}"


def read_all(
    source: Source, read: Callable[[Ints, Visit], T], title: str, **sizes: Any
) -> RunResults[T]:
    """Yield every run of rows with what ``read`` gives for it, and show the progress.

    The user's code runs as a ``Pass``. Other rows are read here, by ``read_in_runs`` with ``sizes``.
    """
    if source.info.user_code:
        yield from with_progress(title, source, Pass(source, read).run())
    elif len(source):
        yield from with_progress(title, source, read_in_runs(source, read, **sizes))


def with_progress(title: str, source: Source, runs: RunResults[T]) -> RunResults[T]:
    """Yield the runs of a pass under a progress line, which has the title and the data's name."""
    with Progress(f"{title} {source.info.label}") as progress, closing(runs):
        for rows, result in runs:
            yield rows, result
            progress.update(int(rows[-1]) / len(source))


def check_not_random(source: Source, verb: str) -> None:
    """Refuse to let the method ``verb`` keep one draw of a random step for every epoch."""
    if is_redrawn(source):
        raise PipelineError(
            f"The patches are random, so .{verb}() would fix one draw for every epoch. Put it "
            f"before the cut, as in scans.{verb}(...).patches(size), or cut the patches on a grid."
        )
    if source.info.random:
        raise _fixed_draw(
            f"The {source.info.random[0]} is random", verb, as_map=bool(source.info.calls)
        )


def _fixed_draw(cause: str, verb: str, as_map: bool = True) -> PipelineError:
    packs = (
        " To pack the rows of a map that changes their lengths, leave out .cache() and say how many "
        "tokens it adds, as in .map(function, adds=3); or if that differs from draw to draw, write "
        ".repeat(1) in its place."
    )
    return PipelineError(
        f"{cause}, so .{verb}() would fix one draw for every epoch. Put the random step after "
        f".{verb}(){', as a .map()' * as_map}.{packs * (as_map and verb == 'cache')}"
    )
