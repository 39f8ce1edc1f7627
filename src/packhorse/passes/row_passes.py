"""One pass over all rows of a source that runs the user's code: to store, filter or measure them."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.messages import listing
from packhorse.plan.keys import derive
from packhorse.sources.base import Call, Source
from packhorse.sources.block_source import is_redrawn
from packhorse.sources.columns import Columns, count_images
from packhorse.sources.mapped import Mapped, kept_rows
from packhorse.sources.operators import Operator
from packhorse.sources.planned import Planned
from packhorse.sources.randomness import drawing, seeded
from packhorse.sources.schema import IMAGES, SPANS
from packhorse.sources.sequences import has_lengths, no_tokens, runs_of, sequences_of
from packhorse.sources.visit import Trace, Visit
from packhorse.sources.watch import Watch
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Ints
from packhorse.util.progress import Progress
from packhorse.workers.job import Job
from packhorse.workers.runner import Runner, Workers, WorkerSettings

if TYPE_CHECKING:
    from packhorse.sources.arrow_rows import ArrowRows
    from packhorse.store.parts import Part, Position

_ROWS, _BATCHED_ROWS = 64, 1024
"""How many rows are made at once. It is fixed, since a batched map's output may depend on it."""

_PART_SECONDS = 2.0
_RUN_ROWS = 1024


@dataclass(frozen=True)
class _Pass(Job):
    """An item is the first of some rows. ``verb`` names the operator that wants no randomness."""

    source: Source
    make: Callable[[Ints, Visit], Any]
    then: Callable[[Any, Ints, Visit], Any] | None
    verb: str | None
    size: int
    resizable: bool = False

    @property
    def user_code(self) -> bool:
        return True

    def rows(self, first: int) -> Ints:
        return np.arange(first, min(first + self.size, len(self.source)))

    def __call__(self, item: int, trace: Trace) -> Any:
        rows = self.rows(item)
        visit = Visit(0, 0, rows, trace, resizable=self.resizable)

        def work() -> tuple[Any, bool]:
            made, drew = drawing(partial(self.make, rows, visit))
            return made if self.then is None else self.then(made, rows, visit), drew

        result, drew = seeded(derive(0, "pass", item), work)
        if drew and self.verb is not None:
            raise _random(
                "Your code draws from the global generator of random, NumPy or torch", self.verb
            )
        return result

    def describe_item(self, item: int, draw: int) -> str:
        if draw >= 0:
            return self.source.provenance.place(draw)
        return f"Rows {listing(self.source.provenance.numbers(self.rows(item)).tolist(), 5)}"


def _random(what: str, verb: str) -> PipelineError:
    return PipelineError(
        f"{what}, so .{verb}() would fix one draw for every epoch. Put the random step after "
        f".{verb}(), as a .map()."
    )


def check_not_random(source: Source, verb: str) -> None:
    """Refuse an operator that would keep one draw of a random map."""
    if is_redrawn(source):
        raise PipelineError(
            f"The patches are random, so .{verb}() would fix one draw for every epoch. Leave it out, "
            "or cut the patches on a grid."
        )
    if source.info.random:
        raise _random(f"The {source.info.random[0]} is random", verb)


def _size(source: Source, *more: Call) -> int:
    batched = any(call.batched for call in (*source.info.calls, *more))
    return min(_BATCHED_ROWS if batched else _ROWS, source.info.max_read_rows)


def _run(job: _Pass, start: int, workers: Workers) -> Generator[tuple[int, Any], None, None]:
    watch, runner = Watch(job.source), Runner(job, WorkerSettings(workers))
    try:
        for first, made in runner.run(iter(range(start, len(job.source), job.size))):
            if first + job.size >= len(job.source):
                watch.check_all()
            yield first, made
            if time.perf_counter() > watch.due:
                watch.check()
    finally:
        runner.stop()


def each_run(
    source: Source, make: Callable[[Ints, Visit], Any]
) -> Generator[tuple[Ints, Any], None, None]:
    """Every run of rows, with what a function makes of it."""
    job = _Pass(source, make, None, None, _size(source))
    with closing(_run(job, 0, "auto")) as results:
        yield from ((job.rows(first), made) for first, made in results)


def _gather(title: str, job: _Pass, workers: Workers) -> Ints:
    pieces = [np.empty(0, np.int64)]
    with (
        Progress(f"{title} {job.source.info.label}") as progress,
        closing(_run(job, 0, workers)) as results,
    ):
        for first, piece in results:
            pieces.append(piece)
            progress.update(first / len(job.source))
    return np.concatenate(pieces)


def kept_by(source: Source, call: Call, workers: Workers) -> Ints:
    """The rows for which a function is true."""
    check_not_random(source, "filter")
    judge = partial(kept_rows, Mapped(source, call))
    return _gather(
        "Filtering",
        _Pass(source, source.fetch, judge, "filter", _size(source, call)),
        workers,
    )


def measure(source: Source) -> Ints:
    """How many tokens each row has."""
    if TOKENS not in source.schema.names:
        raise no_tokens(source)
    make = partial(_lengths, source)
    return _gather("Measuring", _Pass(source, make, None, None, _size(source)), "auto")


def _lengths(source: Source, rows: Ints, visit: Visit) -> Ints:
    return runs_of(source, source.read(rows, [TOKENS], visit)[TOKENS], rows).lengths()


def given_lengths(source: Source, lengths: Any, name: str = "lengths") -> Ints:
    """A copy of one length for each row."""
    known = checks.integers(name, lengths).copy()
    if len(known) != len(source) or known.min(initial=0) < 0:
        raise PipelineError(
            f"{name} must have one number, not negative, for each of the {len(source):,} rows; "
            f"found {len(known):,}, of which the least is {known.min(initial=0):,}."
        )
    return known


def planned(source: Source, lengths: Any) -> Source:
    """A source whose documents have known lengths: given, or those beneath its maps, or measured."""
    if lengths is not None:
        return Planned(source, given_lengths(source, lengths))
    if source.blocks.bounds is not None and not (
        has_lengths(source) or has_lengths(source.provenance.root)
    ):
        return Planned(source, measure(source))
    if not source.info.user_code or has_lengths(source):
        return source
    return Planned(source, measure(source) if source.sequences(TOKENS) is None else None)


def planned_samples(source: Source, lengths: Any, images: Any) -> Source:
    """The same, with the numbers of their images too. One pass measures both."""
    counts = None if images is None else given_lengths(source, images, "images")
    names = source.schema.names
    if counts is None and source.info.user_code and IMAGES in names and SPANS not in names:
        job = _Pass(source, partial(_costs, source), None, None, _size(source))
        measured, counts = _gather("Measuring", job, "auto").reshape(-1, 2).T.copy()
        lengths = measured if lengths is None else lengths
    known = planned(source, lengths)
    return (
        known
        if counts is None
        else Planned(source, sequences_of(known).lengths(np.arange(len(source))), counts)
    )


def _costs(source: Source, rows: Ints, visit: Visit) -> Ints:
    found = source.read(rows, [TOKENS, IMAGES], visit)
    lengths = runs_of(source, found[TOKENS], rows).lengths()
    return np.stack([lengths, count_images(found[IMAGES])], 1).reshape(-1)


def runs_from(source: Source, start: int) -> Iterator[tuple[Ints, Columns]]:
    """Runs of rows of bounded size, with their columns. The user's code runs in parallel."""
    from packhorse.sources.arrow_rows import spans_of

    if not source.info.user_code:
        for span in spans_of(source, start):
            for rows in np.array_split(span, -(-len(span) // _RUN_ROWS)):
                yield rows, _columns(source, rows, Visit(0, 0, rows))
        return
    job = _Pass(source, partial(_columns, source), None, "chat", _size(source))
    with closing(_run(job, start, "auto")) as results:
        yield from ((job.rows(first), columns) for first, columns in results)


def _columns(source: Source, rows: Ints, visit: Visit) -> Columns:
    return source.read(rows, None, visit)


def evaluated(source: Source, verb: str, workers: Workers) -> Source:
    """The same rows, for a store to be built from, with the user's code run in parallel."""
    WorkerSettings(workers)
    check_not_random(source, verb)
    return _Evaluated(source, verb, workers) if source.info.user_code else source


def _table(source: Source, rows: Ints, visit: Visit) -> Any:
    return source.arrow.table(rows, visit)


class _Evaluated(Operator):
    def __init__(self, inner: Source, verb: str, workers: Workers) -> None:
        super().__init__(inner)
        self._job = _Pass(inner, partial(_table, inner), None, verb, _size(inner), resizable=True)
        self._workers = workers

    @property
    def cache_key(self) -> str | None:
        return self.inner.cache_key

    @property
    def arrow(self) -> "ArrowRows":
        return self.inner.arrow._replace(parts=self._parts)

    def _parts(self, position: "Position") -> "Iterator[Part]":
        from packhorse.sources.arrow_rows import part_of
        from packhorse.store import parts
        from packhorse.store.types import concat

        if not len(self):
            raise DataError(
                "There are no rows to run your code on, so their columns can't be known."
            )
        tables, size, began = [], 0, time.monotonic()
        with closing(_run(self._job, position[0] if position else 0, self._workers)) as results:
            for first, table in results:
                tables.append(table)
                size += table.nbytes + 4096
                rows = self._job.rows(first)
                # Slow code ends a part by the clock, for its progress to show and to outlast a kill.
                full = size >= parts.PART_BYTES or time.monotonic() - began > _PART_SECONDS
                if full or rows[-1] + 1 == len(self):
                    yield part_of(concat(tables), rows, len(self))
                    tables, size, began = [], 0, time.monotonic()
