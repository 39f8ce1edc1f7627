"""One pass over some scans that keeps a few numbers for each, in the cache where it can."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.passes.row_passes import check_not_random
from packhorse.plan.keys import derive
from packhorse.sources.base import Source
from packhorse.sources.randomness import seeded
from packhorse.sources.trials import trial
from packhorse.sources.visit import Trace, Visit
from packhorse.store.build import Build
from packhorse.store.cache import cached
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.parts import Part, Position
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest
from packhorse.util.progress import Progress
from packhorse.workers.job import Job
from packhorse.workers.runner import Runner, WorkerSettings


@dataclass(frozen=True)
class _Look(Job):
    source: Source
    look: Callable[[int, Visit], Ints]

    @property
    def user_code(self) -> bool:
        return self.source.info.user_code

    def __call__(self, item: int, trace: Trace) -> Ints:
        work = partial(self.look, item, Visit(0, 0, np.array([item]), trace))
        return seeded(derive(0, "pass", item), work) if self.user_code else work()

    def describe_item(self, item: int, draw: int) -> str:
        return self.source.provenance.place(item)


def survey(
    source: Source, verb: str, look: Callable[[int, Visit], Ints], key: Any, *, retried: bool = True
) -> list[Ints]:
    """What a function finds in each row. ``key`` tells it from any other function.

    If ``retried``, a cached result is used only while a few rows still come out as they did.
    """
    check_not_random(source, "slices")

    def each(start: int) -> Generator[Ints, None, None]:
        runner = Runner(_Look(source, look), WorkerSettings(depth=1))
        try:
            yield from (found for _, found in runner.run(iter(range(start, len(source)))))
        finally:
            runner.stop()

    def parts(position: Position) -> Iterator[Part]:
        start = position[0] if position else 0
        with closing(each(start)) as rows:
            for done, found in enumerate(rows, start + 1):
                table = pa.table({"found": pa.array([found], pa.large_list(pa.int64()))})
                yield Part(table, (done,) if done < len(source) else None, done / len(source))

    identity = source.cache_key
    if identity is None or not len(source):
        with Progress(f"{verb} {source.info.label}") as progress:
            results = []
            for found in each(0):
                results.append(found)
                progress.update(len(results) / len(source))
        return results
    recipe = {"input": identity, "survey": digest(verb, key)}
    check = partial(trial, source) if retried else lambda _: None
    store = cached(Build(verb, recipe, parts, DatasetMetadata(source.info.label), (), trial=check))
    return [np.array(found, np.int64) for found in store.column("found").to_pylist()]
