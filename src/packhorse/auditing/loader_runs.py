"""Running a loader for some epochs, and noting what can be seen of it.

A DataLoader is copied, and the copy's ``collate_fn`` and sampler are watched. Of any other loader there
are only the batches.
"""

import contextlib
import gc
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from packhorse.auditing.loader_generators import (
    Drawn,
    Nudges,
    State,
    global_generators,
    held_generators,
)
from packhorse.auditing.loader_rows import Seen, of_batch, of_rows
from packhorse.collate.batch import BatchFacts
from packhorse.errors import PipelineError
from packhorse.loader.loader import Loader
from packhorse.messages import show
from packhorse.util.arrays import Ints
from packhorse.workers import torch_internals

_DRAINED = 200_000
"""The most batches of indices that are drawn after the last batch that is read."""
_END = object()


@dataclass
class Epoch:
    """``indices`` are the rows' numbers in the dataset, where those are known."""

    batches: list[Seen]
    whole: bool
    """Whether it was read to its end."""
    indices: Ints | None = None
    ended: bool = False
    """Whether whatever decides the order has come to its end, and so could prepare the next."""

    @property
    def rows(self) -> int:
        """How many were seen."""
        return sum(batch.size for batch in self.batches)

    @cached_property
    def fields(self) -> dict[str, Ints]:
        """Each field that all batches have, over the epoch."""
        batches = [batch for batch in self.batches if batch.size]
        names = batches[0].fields if batches else ()
        shared = [name for name in names if all(name in batch.fields for batch in batches)]
        return {name: np.concatenate([b.fields[name] for b in batches]) for name in shared}

    def kind(self, name: str) -> str | None:
        """What a field holds."""
        return next((batch.kinds[name] for batch in self.batches if name in batch.kinds), None)

    @cached_property
    def workers(self) -> list["Epoch"]:
        """The batches of each process."""
        makers = dict.fromkeys(batch.maker for batch in self.batches)
        return [Epoch([b for b in self.batches if b.maker == m], self.whole) for m in makers]

    @property
    def steady(self) -> bool:
        """Whether it was seen that no generator is in use."""
        return bool(self.drawn) and not any(d.reached for each in self.drawn.values() for d in each)

    @cached_property
    def drawn(self) -> dict[str, list[Drawn]]:
        """For each generator, what each process drew from it."""
        found: dict[str, list[Drawn]] = {}
        for worker in self.workers:
            batches = sorted(worker.batches, key=lambda batch: batch.made)
            for name in dict.fromkeys(name for batch in batches for name in batch.states):
                states = [batch.states[name] for batch in batches if name in batch.states]
                found.setdefault(name, []).append(Drawn(states))
        return found


@dataclass
class Run:
    """Some epochs of one loader."""

    epochs: list[Epoch] = field(default_factory=list)
    watched: bool = False
    """Whether it is known which process made each batch, and what that drew."""
    workers: int | None = None
    shuffles: bool | None = None
    """Whether its order is meant to be random, if it says."""
    before: dict[str, State] = field(default_factory=dict)
    """The dataset's own generators, before the first epoch."""


class _Collate:
    """Gives what is seen of a batch in its place, from the process that has made it."""

    def __init__(self, loader: Any) -> None:
        # A worker gets this and the dataset in one piece, so this is the worker's own dataset.
        self.roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        self._batched = loader.batch_sampler is not None
        # An iterable's workers may rely on drawing alike, which a further draw would upset.
        self._nudges = None if _is_iterable(loader) else Nudges()

    def __call__(self, rows: Any) -> Seen:
        listed = self._batched and isinstance(rows, list)
        seen = of_rows(rows) if listed else of_batch(rows) if self._batched else of_rows([rows])
        self.roots["collate_fn"](rows)
        generators = global_generators() | held_generators(self.roots)
        seen.states = {name: State(generator) for name, generator in generators.items()}
        if self._nudges is not None and threading.current_thread() is threading.main_thread():
            seen.states |= {name: self._nudges.state(name) for name in global_generators()}
        return seen


def _is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)


class _Sampler:
    """Keeps what a sampler has given since it last began."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.given: list[Any] = []
        self.rest: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        self.given, self.rest = [], iter(self._sampler)
        return (self.given.append(each) or each for each in self.rest)  # type: ignore[func-returns-value]

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def finish(self, epoch: Epoch) -> None:
        """Note the indices, and go to the sampler's end, where some move on to their next order."""
        with contextlib.suppress(TypeError, ValueError):  # Keys need not be numbers.
            given = [np.ravel(each) for each in self.given[: len(epoch.batches)]]
            epoch.indices = np.concatenate(given, dtype=np.int64)
        deque(islice(self.rest, _DRAINED), 0)
        epoch.ended = next(self.rest, _END) is _END


def can_be_watched(loader: Any) -> bool:
    """Whether it is torch's DataLoader or ours. A subclass with its own loop may need its batches."""
    homes = ("torch.utils.data", "packhorse.integrations.dataloader")
    kinds = [getattr(sys.modules.get(home), "DataLoader", None) for home in homes]
    loop = getattr(type(loader), "__iter__", None)
    return any(isinstance(loader, kind) and loop is kind.__iter__ for kind in filter(None, kinds))


def run(
    loader: Any,
    again: Callable[[], Any],
    set_epoch: Callable[[Any, int], object] | None,
    size: tuple[int, int],
    workers: int | None = None,
) -> Run:
    """``size`` is the epochs, and the most batches of each. ``again`` replaces a spent iterator.

    A DataLoader is run on so many ``workers``, if they are given.
    """
    if isinstance(loader, str | bytes | dict) or not (
        isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    ):
        raise PipelineError(f"make_loader must return a loader, and returned {show(loader)}.")
    found, used, sampler = Run(), loader, None
    if can_be_watched(loader):
        used, sampler = _watched(loader, found, workers)
    elif not isinstance(loader, Loader):
        found.shuffles = _shuffles(getattr(loader, "sampler", None))
    ours = isinstance(loader, Loader)
    start = loader.epoch if ours else 0
    try:
        for number in range(size[0]):
            if number and isinstance(used, Iterator):
                _close(used)
                loader = used = again()
            if ours:  # A chosen epoch is not taken for training that a later Loader replays.
                loader.set_epoch(start + number)
            if set_epoch is not None:
                set_epoch(loader, number)
            found.epochs.append(epoch := _epoch(used, size[1]))
            if sampler is not None:
                sampler.finish(epoch)
            epoch.ended = epoch.ended or epoch.whole or ours
        if ours:
            found.shuffles, found.workers = loader._pipeline.order.shuffled, loader.stats().workers
    finally:
        _close(torch_internals.persistent_iterator(used))
        _close(used)
        del loader, used
        if not (found.watched or ours):  # It may hold workers that end only when it is freed.
            gc.collect()
    return found


def _watched(loader: Any, found: Run, workers: int | None) -> tuple[Any, _Sampler | None]:
    twin = torch_internals.copy_loader(loader, collate_fn=_Collate(loader), pin_memory=False)
    if workers is not None:
        vars(twin).update(num_workers=workers, _auto=False)
    found.watched, found.workers = True, twin.num_workers
    held = held_generators(twin.collate_fn.roots)
    found.before = {name: State(generator) for name, generator in held.items()}
    if _is_iterable(loader):
        # Such as a shuffled one of ``datasets``, which draws from copies of its generator.
        found.shuffles = (bool(held) and hasattr(loader.dataset, "set_epoch")) or None
        return twin, None
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    found.shuffles = _shuffles(getattr(sampler, "sampler", sampler))
    watched = _Sampler(sampler)
    return torch_internals.copy_loader(twin, **{name: watched}), watched


def _shuffles(sampler: Any) -> bool | None:
    if isinstance(said := getattr(sampler, "shuffle", None), bool):
        return said
    return (
        True if any(hasattr(sampler, name) for name in ("generator", "seed", "set_epoch")) else None
    )


def _epoch(loader: Any, most: int) -> Epoch:
    batches, numbers = [], []
    iterator = iter(loader)
    try:
        for batch in islice(iterator, most):
            if isinstance(batch, BatchFacts):
                if batch.filler:
                    continue
                numbers.append(batch.rows)
            batches.append(batch if isinstance(batch, Seen) else of_batch(batch))
        whole = next(iterator, _END) is _END
    finally:
        if iterator is not torch_internals.persistent_iterator(loader):
            _close(iterator)
    indices = np.concatenate(numbers) if numbers else None
    return Epoch(batches, whole, indices if indices is not None and len(indices) else None)


def _close(thing: Any) -> None:
    torch_internals.end_workers(thing)
    if callable(close := getattr(thing, "close", None)):
        close()
