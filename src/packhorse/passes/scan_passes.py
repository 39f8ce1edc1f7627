"""The pass over medical scans that keeps a few numbers for each, in the cache where it can."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.passes.job import Pass, check_not_random, with_progress
from packhorse.sources.arrow_rows import part_of
from packhorse.sources.base import Source
from packhorse.sources.trials import run_trial
from packhorse.sources.visit import Visit
from packhorse.store.build import Build
from packhorse.store.cache import cached
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.parts import Part, Position
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest


def measure_scans(
    source: Source,
    verb: str,
    measure: Callable[[int, Visit], Ints],
    key: Any,
    *,
    retried: bool = True,
) -> list[Ints]:
    """Return the numbers that ``measure`` finds in each scan. ``key`` stands for it in the cache.

    If ``retried``, a cached result is used only while a few rows still come out as they did.
    """
    check_not_random(source, "slices")
    job = Pass(source, partial(_measure_one, measure), scans=True)

    def parts(position: Position) -> Iterator[Part]:
        with closing(job.run(position[0] if position else 0)) as runs:
            for rows, found in runs:
                table = pa.table({"found": pa.array([found], pa.large_list(pa.int64()))})
                yield part_of(table, rows, len(source))

    identity = source.cache_key
    if identity is None or not len(source):
        return [found for _, found in with_progress(verb, source, job.run())]
    recipe = {"input": identity, "survey": digest(verb, key)}
    check = partial(run_trial, source) if retried else lambda _: None
    store = cached(Build(verb, recipe, parts, DatasetMetadata(source.info.label), (), trial=check))
    return [np.array(found, np.int64) for found in store.column("found").to_pylist()]


def _measure_one(measure: Callable[[int, Visit], Ints], rows: Ints, visit: Visit) -> Ints:
    return measure(int(rows[0]), visit)
