"""Running a loader for some epochs, and noting what can be seen of its batches and generators.

A DataLoader is copied, and the copy's ``collate_fn`` and sampler are watched. Of any other loader there
are only the batches.
"""

import contextlib
import gc
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from packhorse.auditing.loader_generators import (
    GeneratorDraws,
    GeneratorState,
    ReseedDetector,
    find_generators,
    global_generators,
)
from packhorse.collate.batch import BatchFacts
from packhorse.display.values import on_host
from packhorse.errors import PipelineError
from packhorse.loader.loader import Loader
from packhorse.messages import show
from packhorse.util.arrays import Ints, is_array
from packhorse.util.compare import spelled
from packhorse.workers import torch_internals

_MOST_FIELDS, _MOST_PARTS, _DEEPEST = 64, 8, 5
_SHOWN = 120
WHOLE, REAL, OTHER = "whole", "real", "other"
"""What a field holds: one whole number, which stands for itself; floats; or anything else."""

_DRAINED = 200_000
"""The most batches of indices that are drawn after the last batch that is read."""
_END = object()


class ObservedBatch:
    """One batch as a number for each field of each row, which is equal where the values are.

    ``states`` are those of the generators in the ``process`` that made the batch, just afterwards.
    It is no dataclass, since a loader would look into that.
    """

    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        names = list(islice(dict.fromkeys(name for row in rows for name in row), _MOST_FIELDS))
        self.size = len(rows)
        self.fields: dict[str, Ints] = {
            name: np.array([_number(row.get(name)) for row in rows], np.int64) for name in names
        }
        self.kinds = {name: _kind(value) for name, value in (rows[0] if rows else {}).items()}
        self.first = _brief(rows[0]) if rows else ""
        self.process, self.time_ns = os.getpid(), time.perf_counter_ns()
        self.states: dict[str, GeneratorState] = {}

    def __eq__(self, other: object) -> bool:
        # ph.DataLoader compares its workers' first batches, and must find what it would have.
        return (
            isinstance(other, ObservedBatch)
            and self.fields.keys() == other.fields.keys()
            and all(np.array_equal(each, other.fields[name]) for name, each in self.fields.items())
        )


def observe_rows(rows: Sequence[Any]) -> ObservedBatch:
    """Observe a batch from rows that have not been collated."""
    return ObservedBatch([dict(_fields("", row)) for row in rows])


def observe_batch(batch: Any) -> ObservedBatch:
    """Observe a collated batch, whose rows are along the first axis that most parts agree on."""
    if isinstance(batch, list) and len(batch) and not _is_columns(batch):
        return observe_rows(batch)
    parts = dict(_fields("", batch, batched=True))
    sizes = {name: len(part) for name, part in parts.items() if _has_rows(part)}
    if not sizes:
        return ObservedBatch([parts])
    size = Counter(sizes.values()).most_common(1)[0][0]
    columns = {name: _on_host(parts[name]) for name in sizes if sizes[name] == size}
    return ObservedBatch(
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    )


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or (is_array(value) and len(value.shape) > 0)


def _is_columns(parts: Sequence[Any]) -> bool:
    """Return whether a list is the parts of a batch, as torch collates tuples, and not its rows."""
    if len(parts) > _MOST_PARTS or not any(map(_has_rows, parts)):
        return False
    lengths = {len(part) for part in parts if _has_rows(part)}
    return len(lengths) == 1 and all(_has_rows(p) or isinstance(p, Mapping) for p in parts)


def _fields(
    name: str, value: Any, batched: bool = False, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of a row or a batch, each with the dotted path to it."""
    items: Any = None
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple | list) and len(value) <= _MOST_PARTS:
        # A short list of plain values is one value, such as a row's token ids or a batch's texts.
        plain = all(isinstance(item, str | int | float) for item in value)
        if (isinstance(value, tuple) and not name and not (batched and plain)) or (
            not plain and (not batched or _is_columns(value))
        ):
            items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif not is_array(value) and not hasattr(value, "tobytes") and hasattr(value, "__dict__"):
        items = vars(value).items()
    if items is None or depth == _DEEPEST:
        yield name or "the row", value
    else:
        for key, item in islice(items, _MOST_FIELDS):
            yield from _fields(f"{name}.{key}" if name else str(key), item, batched, depth + 1)


def _on_host(value: Any) -> Any:
    """Return a tensor in NumPy, or a nested one as its rows. Any other value stays as it is."""
    if not hasattr(value, "detach"):
        return value
    return value.unbind() if value.is_nested else on_host(value)


def _kind(value: Any) -> str:
    if not is_array(value):
        first = value[0] if isinstance(value, list | tuple) and value else value
        return WHOLE if isinstance(value, int) else REAL if isinstance(first, float) else OTHER
    kind = str(value.dtype)
    return REAL if "float" in kind else WHOLE if "int" in kind and not value.shape else OTHER


def _number(value: Any) -> int:
    if _kind(value) == WHOLE and abs(whole := int(value)) < 2**62:
        return whole
    text = spelled(_on_host(value), "") or ""
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) >> 2


def _brief(row: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        if hasattr(value, "getbands"):
            return "an image"
        if is_array(value) and not hasattr(value := _on_host(value), "shape"):
            return "tensors"
        if is_array(value):
            return np.array2string(np.asarray(value).ravel()[:4], precision=3)[1:-1]
        return str(value[:_SHOWN] if isinstance(value, str | bytes | list) else value)

    return "; ".join(f"{name}: {shown(value)}" for name, value in islice(row.items(), 4))[:_SHOWN]


@dataclass
class ObservedEpoch:
    """The batches that were seen in one epoch, or those that one worker made of them."""

    batches: list[ObservedBatch]
    whole: bool
    """Whether it was read to its end."""
    indices: Ints | None = None
    """The rows' numbers in the dataset, where those are known."""
    ended: bool = False
    """Whether whatever decides the order has come to its end, and so could prepare the next."""

    @property
    def rows(self) -> int:
        """The number of rows that were seen."""
        return sum(batch.size for batch in self.batches)

    @cached_property
    def fields(self) -> dict[str, Ints]:
        """The numbers of each field that all batches have, joined over the epoch."""
        batches = [batch for batch in self.batches if batch.size]
        names = batches[0].fields if batches else ()
        shared = [name for name in names if all(name in batch.fields for batch in batches)]
        return {name: np.concatenate([b.fields[name] for b in batches]) for name in shared}

    def kind(self, name: str) -> str | None:
        """Return what a field holds: ``WHOLE``, ``REAL`` or ``OTHER``."""
        return next((batch.kinds[name] for batch in self.batches if name in batch.kinds), None)

    @cached_property
    def workers(self) -> list["ObservedEpoch"]:
        """The batches of each process."""
        processes = dict.fromkeys(batch.process for batch in self.batches)
        return [
            ObservedEpoch([b for b in self.batches if b.process == m], self.whole)
            for m in processes
        ]

    @property
    def draws_nothing(self) -> bool:
        """Whether it was seen that no generator is in use."""
        return bool(self.drawn) and not any(d.reached for each in self.drawn.values() for d in each)

    @cached_property
    def drawn(self) -> dict[str, list[GeneratorDraws]]:
        """For each generator, what each process drew from it."""
        found: dict[str, list[GeneratorDraws]] = {}
        for worker in self.workers:
            batches = sorted(worker.batches, key=lambda batch: batch.time_ns)
            for name in dict.fromkeys(name for batch in batches for name in batch.states):
                states = [batch.states[name] for batch in batches if name in batch.states]
                found.setdefault(name, []).append(GeneratorDraws(states))
        return found


@dataclass
class LoaderRun:
    """What was seen of one loader over some epochs."""

    epochs: list[ObservedEpoch] = field(default_factory=list)
    watched: bool = False
    """Whether it is known which process made each batch, and what that drew."""
    workers: int | None = None
    shuffles: bool | None = None
    """Whether its order is meant to be random, if it says."""
    before: dict[str, GeneratorState] = field(default_factory=dict)
    """The dataset's own generators, before the first epoch."""


class _ObservingCollate:
    """A ``collate_fn`` that returns what it sees of a batch, from the process that has made it."""

    def __init__(self, loader: Any) -> None:
        # A worker gets this and the dataset in one piece, so this is the worker's own dataset.
        self.roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        self._batched = loader.batch_sampler is not None
        # An iterable's workers may rely on drawing alike, which a further draw would upset.
        self._reseeding = None if _is_iterable(loader) else ReseedDetector()

    def __call__(self, rows: Any) -> ObservedBatch:
        listed = self._batched and isinstance(rows, list)
        seen = (
            observe_rows(rows)
            if listed
            else observe_batch(rows)
            if self._batched
            else observe_rows([rows])
        )
        self.roots["collate_fn"](rows)
        generators = global_generators() | find_generators(self.roots)
        seen.states = {name: GeneratorState(generator) for name, generator in generators.items()}
        if self._reseeding is not None and threading.current_thread() is threading.main_thread():
            seen.states |= {name: self._reseeding.state(name) for name in global_generators()}
        return seen


def _is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)


class _RecordingSampler:
    """A wrapper of a sampler that keeps the indices that it has given since it last began."""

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

    def finish(self, epoch: ObservedEpoch) -> None:
        """Note the indices, and go to the sampler's end, where some move on to their next order."""
        with contextlib.suppress(TypeError, ValueError):  # Keys need not be numbers.
            given = [np.ravel(each) for each in self.given[: len(epoch.batches)]]
            epoch.indices = np.concatenate(given, dtype=np.int64)
        deque(islice(self.rest, _DRAINED), 0)
        epoch.ended = next(self.rest, _END) is _END


def can_be_watched(loader: Any) -> bool:
    """Return whether a loader is torch's DataLoader or ours, whose ``collate_fn`` can be replaced.

    A subclass with a loop of its own is not, since that may need the real batches.
    """
    homes = ("torch.utils.data", "packhorse.integrations.dataloader")
    kinds = [getattr(sys.modules.get(home), "DataLoader", None) for home in homes]
    loop = getattr(type(loader), "__iter__", None)
    return any(isinstance(loader, kind) and loop is kind.__iter__ for kind in filter(None, kinds))


def run_loader(
    loader: Any,
    again: Callable[[], Any],
    set_epoch: Callable[[Any, int], object] | None,
    size: tuple[int, int],
    workers: int | None = None,
) -> LoaderRun:
    """Run a loader for ``size``, which is the number of epochs and the most batches of each.

    ``again`` replaces a spent iterator. A DataLoader is run on so many ``workers``, if they are given.
    """
    if isinstance(loader, str | bytes | dict) or not (
        isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    ):
        raise PipelineError(f"make_loader must return a loader, and returned {show(loader)}.")
    found, used, sampler, ours = LoaderRun(), loader, None, isinstance(loader, Loader)
    if can_be_watched(loader):
        used, sampler = _watched_copy(loader, found, workers)
    elif not ours:
        found.shuffles = _shuffles(getattr(loader, "sampler", None))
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
            found.epochs.append(epoch := _observe_epoch(used, size[1]))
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


def _watched_copy(
    loader: Any, found: LoaderRun, workers: int | None
) -> tuple[Any, _RecordingSampler | None]:
    """Return a copy of a DataLoader that reports on its batches, and its sampler if it has one."""
    copied = torch_internals.copy_loader(
        loader, collate_fn=_ObservingCollate(loader), pin_memory=False
    )
    if workers is not None:
        vars(copied).update(num_workers=workers, _auto=False)
    found.watched, found.workers = True, copied.num_workers
    generators = find_generators(copied.collate_fn.roots)
    found.before = {name: GeneratorState(generator) for name, generator in generators.items()}
    if _is_iterable(loader):
        # Such as a shuffled one of ``datasets``, which draws from copies of its generator.
        found.shuffles = (bool(generators) and hasattr(loader.dataset, "set_epoch")) or None
        return copied, None
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    found.shuffles = _shuffles(getattr(sampler, "sampler", sampler))
    watched = _RecordingSampler(sampler)
    return torch_internals.copy_loader(copied, **{name: watched}), watched


def _shuffles(sampler: Any) -> bool | None:
    """Return whether a sampler is meant to be random, or None if it does not show that."""
    if isinstance(declared := getattr(sampler, "shuffle", None), bool):
        return declared
    return any(hasattr(sampler, name) for name in ("generator", "seed", "set_epoch")) or None


def _observe_epoch(loader: Any, most: int) -> ObservedEpoch:
    batches, numbers = [], []
    iterator = iter(loader)
    try:
        for batch in islice(iterator, most):
            if isinstance(batch, BatchFacts):
                if batch.filler:
                    continue
                numbers.append(batch.rows)
            batches.append(batch if isinstance(batch, ObservedBatch) else observe_batch(batch))
        whole = next(iterator, _END) is _END
    finally:
        if iterator is not torch_internals.persistent_iterator(loader):
            _close(iterator)
    indices = np.concatenate(numbers) if numbers else None
    return ObservedEpoch(batches, whole, indices if indices is not None and len(indices) else None)


def _close(thing: Any) -> None:
    torch_internals.end_workers(thing)
    if callable(close := getattr(thing, "close", None)):
        close()
