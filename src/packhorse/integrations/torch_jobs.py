"""The jobs of a DataLoader's workers, which do what torch's do, with seeds of their own."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from packhorse.messages import listing, show
from packhorse.plan.keys import derive
from packhorse.sources import randomness
from packhorse.sources.visit import Trace
from packhorse.workers import torch_internals
from packhorse.workers.job import Job, WorkersUnavailable
from packhorse.workers.reach import Reach

_COLLATE = torch_internals.collate_functions()


def quick_collate(rows: Sequence[Any]) -> Any:
    """Return what ``default_collate`` does, with its commonest cases done a column at a time."""
    kind = type(rows[0])
    if kind in (tuple, int, np.ndarray) and len(set(map(type, rows))) == 1:
        try:
            if kind is int:
                return torch.from_numpy(np.fromiter(rows, np.int64, len(rows)))
            if kind is tuple and len(set(map(len, rows))) == 1:
                return [quick_collate(part) for part in zip(*rows, strict=False)]
            if kind is np.ndarray and len({row.dtype for row in rows}) == 1:
                return torch.from_numpy(np.array(rows))
        except (TypeError, ValueError, OverflowError):  # torch has its own words for these.
            pass
    if kind is dict:
        return {key: quick_collate([row[key] for row in rows]) for key in rows[0]}
    if kind is torch.Tensor:
        return _COLLATE[kind](rows, collate_fn_map=_COLLATE)
    return torch.utils.data.default_collate(rows)


@dataclass
class TorchJob(Job):
    """The base of the jobs that make a DataLoader's batches.

    An item is an epoch's seed, a batch's number, and what the kind of dataset needs.
    """

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    init: Callable[[int], object] | None
    info: torch_internals.WorkerInfo | None = None
    initialised: bool = False

    remedy = "pass num_workers=0"

    @property
    def user_code(self) -> bool:
        return True

    def is_like(self, other: Job) -> bool:
        """Return whether another job was made from the very same objects."""
        names = ("dataset", "collate", "batched", "init")
        return all(getattr(self, name) is getattr(other, name) for name in names)

    def start_worker(self, worker: int, workers: int) -> None:
        self.info = torch_internals.WorkerInfo(worker, workers, self.dataset)
        torch_internals.become_worker(self.info)

    def _initialise(self, seed: int) -> None:
        """Seed the global generators and call ``worker_init_fn``, as torch does as a worker starts."""
        worker = 0 if self.info is None else self.info.number
        random.seed(seed + worker)
        np.random.seed(derive(seed, "numpy", worker) >> 32)
        torch.default_generator.manual_seed(seed + worker)
        if self.info is not None:
            self.info.seed = seed + worker
            if self.init is not None and not self.initialised:
                self.init(worker)
        self.initialised = True


@dataclass
class MapStyleJob(TorchJob):
    """The job for a map-style dataset. An item's last part is an index, or a list of them."""

    @property
    def repeatable(self) -> bool:
        """False for code that tells workers apart, which is meant to have a state in each."""
        return self.init is None and not (self.info is not None and self.info.identified)

    def __call__(self, item: tuple[int, int, Any], trace: Trace) -> Any:
        seed, number, indices = item
        if self.info is not None and not self.initialised:
            self._initialise(seed)
            self.forget_generators()
        key, work = derive(seed, "", number), partial(self._fetch, indices, trace.mark)
        if self.generators:
            work = partial(self.generators.seeded, key, work)
        try:
            return randomness.seeded(key, work)
        except Exception as error:
            error.add_note(f"{self.describe_item(item, trace.mark[0])}.")
            raise

    def _fetch(self, indices: Any, mark: Any) -> Any:
        dataset, mark[0] = self.dataset, -1
        if not self.batched:
            return self.collate(dataset[indices])
        if getattr(dataset, "__getitems__", None):
            return self.collate(dataset.__getitems__(indices))
        rows = [dataset[index] for mark[0], index in enumerate(indices)]
        mark[0] = -1
        return self.collate(rows)

    def describe_item(self, item: tuple[int, int, Any], draw: int) -> str:
        _, number, indices = item
        if not self.batched or draw >= 0:
            row = list(indices)[draw] if self.batched else indices
            return f"Row {show(row)}, in step {number:,}"
        return f"Rows {listing(indices)}, in step {number:,}"


@dataclass
class IterableJob(TorchJob):
    """The job for an IterableDataset. An item's last part is the worker.

    A result is a list of one batch or none, and whether the dataset has asked for its worker. An
    iterator's draws depend on its earlier ones, so it is seeded once and keeps generators of its own.
    A worker that finds itself behind, having replaced one that died, makes the earlier batches again.
    """

    size: int = 1
    drop_last: bool = False
    rows: Iterator[Any] | None = None
    global_states: Any = None
    """The global generators, as the iterator has left them."""
    seed: int | None = None
    made: int = 0
    redundant: bool = False
    """Whether this worker would only repeat the first one's rows, and so gives none."""
    inherited: Sequence[tuple[Any, str]] = ()
    """In a worker, the dataset's own generators, each with the state that it came in."""

    @property
    def repeatable(self) -> bool:
        return False

    def start_worker(self, worker: int, workers: int) -> None:
        super().start_worker(worker, workers)
        generators = Reach(self).generators if self.init is None else []
        self.inherited = [(generator, randomness.state_of(generator)) for generator in generators]

    def worker_for(self, item: tuple[int, int, int]) -> int:
        return item[2]

    def __call__(self, item: tuple[int, int, int], trace: Trace) -> tuple[list[Any], bool]:
        seed, number, worker = item
        if self.info is None and worker:
            # There are no workers after all, so the first does it all.
            return [], True
        mine, outer = randomness.turns.take(), randomness.save()
        try:
            if seed != self.seed or number < self.made:
                self.rows, self.seed, self.made = None, seed, 0
                self._initialise(seed)
            else:
                randomness.restore(self.global_states)
            batch = self._catch_up(number, worker)
        finally:
            self.global_states = randomness.save()
            randomness.restore(outer)
            if mine:
                randomness.turns.give_back()
        # Such a generator can't be seeded for each worker, since the shards may depend on it.
        if any(randomness.state_of(generator) != state for generator, state in self.inherited):
            raise WorkersUnavailable(
                "the dataset draws from a generator that it holds, which every worker and epoch "
                "would repeat (make it in __iter__)"
            )
        return batch, self.info is None or self.info.identified

    def _catch_up(self, number: int, worker: int) -> list[Any]:
        """Make this worker's batches up to the one with a number, and return that in a list, if any."""
        batch: list[Any] = []
        while self.made <= number and not self.redundant:
            batch = self._next()
            self.made += 1
            if self.info is not None and not self.info.identified and self.init is None:
                # Every worker would give the same rows, so the first gives them, as the only one.
                self.redundant, self.info.num_workers = worker > 0, 1
        return [] if self.redundant else batch

    def _next(self) -> list[Any]:
        if self.rows is None:
            self.rows = iter(self.dataset)
        rows = list(islice(self.rows, self.size))
        if len(rows) < self.size:
            self.rows = iter(())
            if not rows or self.drop_last:
                return []
        return [self.collate(rows if self.batched else rows[0])]

    def describe_item(self, item: tuple[int, int, int], draw: int) -> str:
        return f"Batch {item[1]:,} of worker {item[2]}"
