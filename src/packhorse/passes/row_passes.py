"""Passes that read whole rows, to filter them, measure their lengths, or store them."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.passes.job import Pass, check_not_random, with_progress
from packhorse.plan.keys import derive
from packhorse.sources.base import Call, Source
from packhorse.sources.columns import Columns, count_images, plain_values
from packhorse.sources.mapped import Mapped, kept_rows
from packhorse.sources.operators import Operator
from packhorse.sources.planned import Planned
from packhorse.sources.randomness import seeded
from packhorse.sources.runs import read_in_runs
from packhorse.sources.schema import IMAGES, SPANS
from packhorse.sources.sequences import has_lengths, no_tokens, sequences_of, token_runs
from packhorse.sources.visit import Visit
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Ints
from packhorse.workers.runner import Workers, WorkerSettings

if TYPE_CHECKING:
    from packhorse.sources.arrow_rows import ArrowRows
    from packhorse.store.parts import Part, Position

_PART_SECONDS = 2.0
_CHAT_ROWS = 1024
_TRIED_ROWS = 8


def _gather(title: str, job: Pass, workers: Workers = "auto") -> Ints:
    """Run a pass whose results are whole numbers, and join them."""
    runs = with_progress(title, job.source, job.run(workers=workers))
    return np.concatenate([np.empty(0, np.int64), *(numbers for _, numbers in runs)])


def filter_rows(source: Source, call: Call, workers: Workers) -> Ints:
    """Return the rows for which a function of the user's is true."""
    check_not_random(source, "filter")
    judge = partial(kept_rows, Mapped(source, call))
    job = Pass(source, source.fetch, judge, verb="filter", batched=call.batched)
    return _gather("Filtering", job, workers)


def measure_lengths(source: Source) -> Ints:
    """Return the number of tokens in each row, by reading them all."""
    if TOKENS not in source.schema:
        raise no_tokens(source)
    return _gather("Measuring", Pass(source, partial(_lengths, source)))


def _lengths(source: Source, rows: Ints, visit: Visit) -> Ints:
    return token_runs(source, source.read(rows, [TOKENS], visit)[TOKENS], rows).lengths()


def copy_lengths(source: Source, lengths: Any, name: str = "lengths") -> Ints:
    """Check that the user has given one length for each row, and return a copy of them."""
    known = checks.integers(name, lengths).copy()
    if len(known) != len(source) or known.min(initial=0) < 0:
        raise PipelineError(
            f"{name} must have one number, not negative, for each of the {len(source):,} rows; "
            f"found {len(known):,}, of which the least is {known.min(initial=0):,}."
        )
    return known


def with_lengths(source: Source, lengths: Any) -> Source:
    """Return the source with lengths to plan batches by: given, from beneath its maps, or measured."""
    if lengths is not None:
        return Planned(source, copy_lengths(source, lengths))
    if source.blocks.bounds is not None and not (
        has_lengths(source) or has_lengths(source.provenance.root)
    ):
        return Planned(source, measure_lengths(source))
    if not source.info.user_code or has_lengths(source):
        return source
    return Planned(source, measure_lengths(source) if source.sequences(TOKENS) is None else None)


def has_random_tokens(source: Source) -> bool:
    """Return whether the user's code gives an early document other tokens under another seed."""
    for row in np.arange(min(len(source), _TRIED_ROWS) if source.info.user_code else 0)[:, None]:
        read = partial(source.read, row, [TOKENS], Visit(0, 0, row))
        with suppress(Exception):  # Its batch will raise that, or skip the row.
            one, other = (
                plain_values(seeded(derive(n, "trial", *row.tolist()), read)[TOKENS])
                for n in (0, 1)
            )
            if one != other:
                return True
    return False


def with_lengths_and_images(source: Source, lengths: Any, images: Any) -> Source:
    """Return the source with each row's numbers of tokens and of images. One pass measures both."""
    counts = None if images is None else copy_lengths(source, images, "images")
    schema = source.schema
    if counts is None and source.info.user_code and IMAGES in schema and SPANS not in schema:
        job = Pass(source, partial(_costs, source))
        measured, counts = _gather("Measuring", job).reshape(-1, 2).T.copy()
        lengths = measured if lengths is None else lengths
    known = with_lengths(source, lengths)
    if counts is None:
        return known
    return Planned(source, sequences_of(known).lengths(np.arange(len(source))), counts)


def _costs(source: Source, rows: Ints, visit: Visit) -> Ints:
    """Return the rows' numbers of tokens and of images, interleaved."""
    found = source.read(rows, [TOKENS, IMAGES], visit)
    lengths = token_runs(source, found[TOKENS], rows).lengths()
    return np.stack([lengths, count_images(found[IMAGES])], 1).reshape(-1)


def read_for_chats(source: Source, start: int) -> Iterator[tuple[Ints, Columns]]:
    """Yield the columns that chats are made from, from the row ``start`` on, in bounded runs."""
    from packhorse.store.parts import PART_BYTES

    read = partial(_columns, source)
    if source.info.user_code:
        return Pass(source, read, verb="chat").run(start)
    return read_in_runs(source, read, start=start, most_bytes=PART_BYTES, piece_rows=_CHAT_ROWS)


def _columns(source: Source, rows: Ints, visit: Visit) -> Columns:
    return source.read(rows, None, visit)


def evaluate_on_workers(source: Source, verb: str, workers: Workers) -> Source:
    """Return a source of the same rows that runs the user's code on workers when it is stored."""
    WorkerSettings(workers)  # A wrong number is refused even if no worker is needed.
    check_not_random(source, verb)
    return _EvaluatedOnWorkers(source, verb, workers) if source.info.user_code else source


def _table(source: Source, rows: Ints, visit: Visit) -> Any:
    return source.arrow.table(rows, visit)


class _EvaluatedOnWorkers(Operator):
    """Rows of the user's code, whose parts for a store are made on workers."""

    def __init__(self, inner: Source, verb: str, workers: Workers) -> None:
        super().__init__(inner)
        self._job = Pass(inner, partial(_table, inner), verb=verb, resizable=True)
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
        with closing(self._job.run(position[0] if position else 0, self._workers)) as runs:
            for rows, table in runs:
                tables.append(table)
                size += table.nbytes + 4096
                # Slow code ends a part by the clock, for its progress to show and to outlast a kill.
                full = size >= parts.PART_BYTES or time.monotonic() - began > _PART_SECONDS
                if full or rows[-1] + 1 == len(self):
                    yield part_of(concat(tables), rows, len(self))
                    tables, size, began = [], 0, time.monotonic()
