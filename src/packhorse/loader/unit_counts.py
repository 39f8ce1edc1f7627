"""Counting the packs or buckets in each window of a large epoch: on threads, among ranks, and once.

Ranks claim runs of windows from a counter in their process group's key-value store, and add their
counts to a list there. No rank needs another: it counts whatever has not come after a short wait.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np

from packhorse.loader.rank_sync import group_store
from packhorse.pipeline import Pipeline
from packhorse.plan.epoch import Epoch
from packhorse.sources.base import PASS_ROWS, Source
from packhorse.sources.sequences import has_lengths, sequences_of
from packhorse.store.cache_folder import cached_answer
from packhorse.util import machine
from packhorse.util.arrays import Ints
from packhorse.util.background import thread_map
from packhorse.util.hashing import digest, digest_bytes
from packhorse.util.progress import Progress

_MANY_ROWS = 1 << 22
"""Fewer are planned in about a second, so their counts are neither shared nor cached."""
_RUN_ROWS = 1 << 20
"""A thread counts the windows of about so many rows at a time."""
_PATIENCE_SECONDS = 2.0
"""How long a rank waits for others' counts, beyond twice the time that its own have taken."""


def is_many(rows: int) -> bool:
    """Return whether so many rows take long enough to plan for their count to be cached."""
    return rows >= _MANY_ROWS


def with_counter(epoch: Epoch, pipeline: Pipeline, world_size: int = 1) -> Epoch:
    """Have a pipeline's own epoch counted here if it is large, by as many ranks as ask."""
    if epoch.counter is None and is_many(pipeline.order.length(len(pipeline.source))):
        # A copy, as a cycle through first_epoch would keep the source's files open.
        epoch.counter = partial(_count_units, replace(pipeline), world_size)
    return epoch


def _count_units(pipeline: Pipeline, world_size: int, epoch: Epoch) -> Ints:
    """Return the number of units in each window."""
    rows = pipeline.order.length(len(pipeline.source))
    each = max(1, _RUN_ROWS * epoch.windows // rows)
    runs = [range(at, min(at + each, epoch.windows)) for at in range(0, epoch.windows, each)]

    with Progress(f"Counting the steps of {pipeline.source.info.label}") as progress:
        key = key_of(pipeline, epoch.number)

        def count() -> str:
            epoch.count_window(0)  # Whatever is made at first use is then not made by each thread.
            store = group_store(world_size) if key else None
            ledger = _Ledger(store, f"packhorse/units/{key}", len(runs))
            found = ledger.fill(lambda run: list(map(epoch.count_window, runs[run])), progress)
            return ",".join(str(units) for run in range(len(runs)) for units in found[run])

        counts = count() if key is None else cached_answer(key, count)
    return np.array(counts.split(","), np.int64)


def key_of(pipeline: Pipeline, number: int) -> str | None:
    """Digest all that decides an epoch's counts, or return None if that can't be known.

    The fingerprint in a description may be of samples, so the lengths themselves are digested.
    """
    source, order = pipeline.source, pipeline.ordering
    contents: list[str | None] = []
    if pipeline.costs is None:  # Otherwise the description has their digest.
        contents.append(_digest_lengths(source) if has_lengths(source) else source.cache_key)
    if pipeline.fitting is not None:  # Labels and images decide too.
        contents.append(source.cache_key)
    if pipeline.rest is not None and pipeline.rest.epoch == number:
        contents.append(pipeline.rest.key)
    if None in contents:
        return None
    settings = (getattr(order, field.name) for field in fields(order))
    tables = [digest_bytes(each) for each in settings if isinstance(each, np.ndarray)]
    epoch = number if order.shuffled else 0
    return digest("units", pipeline.description, pipeline.lanes, epoch, contents, tables)[:32]


def _digest_lengths(source: Source) -> str:
    """Digest the length of every document, by the table of their offsets if there is one."""
    tokens, rows = sequences_of(source), len(source)
    table = tokens.offsets and tokens.offsets()
    table = table if tokens.contiguous is None else tokens.contiguous.offsets

    def digest_from(start: int) -> str:
        stop = min(start + 4 * PASS_ROWS, rows)
        some = tokens.lengths(np.arange(start, stop)) if table is None else table[start : stop + 1]
        return digest_bytes(some)

    tokens.lengths(np.arange(1))  # A source may measure its rows at the first call.
    return digest(list(thread_map(digest_from, range(0, rows, 4 * PASS_ROWS), machine.cores())))


class _Ledger:
    """The counts of so many runs of windows, which the ranks that have a ``store`` fill in together."""

    def __init__(self, store: Any, key: str, runs: int) -> None:
        self._store, self._key, self._runs = store, key, runs
        self._found: dict[int, list[int]] = {}
        self._longest = 0.0

    def fill(self, count: Callable[[int], list[int]], progress: Progress) -> dict[int, list[int]]:
        """Return the counts of every run. ``count`` makes those that no other rank gives."""
        if self._store is not None:
            for run in self._count(count, self._claims()):
                with contextlib.suppress(RuntimeError):  # The rank that served the store has gone.
                    entry = json.dumps([run, self._found[run]])
                    self._store.append(f"{self._key}/counts", f"{entry}\n")
                    progress.update(self._add("done", 1) / self._runs)
            with contextlib.suppress(RuntimeError):
                self._collect()
        for _ in self._count(count, [run for run in range(self._runs) if run not in self._found]):
            progress.update(len(self._found) / self._runs)
        return self._found

    def _add(self, name: str, amount: int) -> int:
        return int(self._store.add(f"{self._key}/{name}", amount))

    def _claims(self) -> Iterator[int]:
        """Yield runs that no other rank has taken, while there are any."""
        with contextlib.suppress(RuntimeError):
            while (run := self._add("claimed", 1) - 1) < self._runs:
                yield run

    def _count(self, count: Callable[[int], list[int]], runs: Iterable[int]) -> Iterator[int]:
        """Count some runs on this rank's cores, and yield each one's number when it is done."""

        def timed(run: int) -> tuple[int, list[int], float]:
            began = time.monotonic()
            return run, count(run), time.monotonic() - began

        for run, self._found[run], seconds in thread_map(timed, runs, machine.cores()):
            self._longest = max(self._longest, seconds)
            yield run

    def _collect(self) -> None:
        """Take the other ranks' counts, and wait for more as long as they keep coming."""
        done, heard, patience = -1, 0.0, _PATIENCE_SECONDS + 2 * self._longest
        while True:
            if done != (done := self._add("done", 0)):
                heard = time.monotonic()
            if done >= self._runs or time.monotonic() > heard + patience:
                break
            time.sleep(0.02)
        if done:  # Otherwise get() would wait for the key.
            self._found.update(map(json.loads, self._store.get(f"{self._key}/counts").splitlines()))
