"""Passes that read whole rows, to filter them, measure their lengths, or store them."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.passes.job import Pass, check_not_random, with_progress
from packhorse.plan.keys import derive
from packhorse.plan.permutation import Permutation
from packhorse.sources.base import Call, Source
from packhorse.sources.columns import Columns, count_images, plain_values
from packhorse.sources.mapped import Mapped, kept_rows
from packhorse.sources.operators import Operator
from packhorse.sources.pandas_index import check_index
from packhorse.sources.planned import Planned
from packhorse.sources.randomness import seeded
from packhorse.sources.runs import read_in_runs
from packhorse.sources.schema import IMAGES, SPANS
from packhorse.sources.sequences import has_lengths, no_tokens, sequences_of, token_runs
from packhorse.sources.steps import has_steps
from packhorse.sources.visit import Visit
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Ints
from packhorse.util.hashing import digest
from packhorse.workers.runner import Workers, WorkerSettings

if TYPE_CHECKING:
    from packhorse.sources.arrow_rows import ArrowRows
    from packhorse.store.jpeg import JpegEncoder
    from packhorse.store.parts import Part, Position

_PART_SECONDS = 2.0
_CHAT_ROWS = 1024
_TRIED_ROWS = 8
_SAMPLED_ROWS, _SAMPLED_BYTES = 32, 128 << 20
_RUN_BYTES = 8 << 20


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
    check_index(f"{name}=", lengths, source)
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


def evaluate_on_workers(
    source: Source, verb: str, workers: Workers, jpeg: "JpegEncoder | None" = None
) -> Source:
    """Return the same rows, whose images and user's code are run on workers when they are stored."""
    WorkerSettings(workers)  # A wrong number is refused even if no worker is needed.
    check_not_random(source, verb)
    decodes = source.info.about.images and has_steps(source)
    if source.info.user_code or ((decodes or jpeg) and len(source)):
        return _EvaluatedOnWorkers(source, verb, workers, jpeg)
    return source


def _table(source: Source, jpeg: "JpegEncoder | None", rows: Ints, visit: Visit) -> Any:
    table = source.arrow.table(rows, visit)
    return table if jpeg is None else jpeg(table)


class _EvaluatedOnWorkers(Operator):
    """Rows of the user's code or with images, whose parts for a store are made on workers."""

    def __init__(
        self, inner: Source, verb: str, workers: Workers, jpeg: "JpegEncoder | None"
    ) -> None:
        super().__init__(inner)
        self._verb, self._workers, self._jpeg = verb, workers, jpeg

    @property
    def cache_key(self) -> str | None:
        key, jpeg = self.inner.cache_key, self._jpeg
        return (
            key if key is None or jpeg is None else digest(key, "jpeg", jpeg.columns, jpeg.quality)
        )

    @property
    def arrow(self) -> "ArrowRows":
        # The user's code may keep a state, which a sample would disturb.
        total = None if self.info.user_code else lambda: self._sample[0] * len(self)
        return self.inner.arrow._replace(parts=self._parts, total=total)

    @cached_property
    def _sample(self) -> tuple[float, int]:
        """The mean bytes of some rows from all over the data as stored, and the most when raw."""
        # Rows from all over data in blocks would have every block decoded.
        among = len(self) if self.blocks.bounds is None else min(len(self), _SAMPLED_ROWS)
        rows = Permutation(among, 0)(np.arange(min(among, _SAMPLED_ROWS)))
        raw, stored = [], []
        for row in rows[:, None]:
            table = self.inner.arrow.table(row, Visit(0, 0, row))
            raw.append(table.nbytes)
            stored.append((table if self._jpeg is None else self._jpeg(table)).nbytes)
            if sum(raw) > _SAMPLED_BYTES and len(raw) >= _TRIED_ROWS:
                break
        return sum(stored) / len(stored), max(raw)

    @property
    def _job(self) -> Pass:
        """The pass over all rows. Its runs are short where images are large, to bound its memory."""
        inner, rows = self.inner, None
        if not self.info.user_code:
            rows = max(1, _RUN_BYTES // max(1, self._sample[1]))
        elif self.info.about.images:
            rows = max(1, 4 * _RUN_BYTES // max(1, int(inner.arrow.sizes(np.arange(1))[0])))
        read = partial(_table, inner, self._jpeg)
        return Pass(inner, read, verb=self._verb, resizable=True, image_rows=rows)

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
