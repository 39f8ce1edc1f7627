"""``ph.DataLoader``, which is torch's DataLoader with Packhorse's workers and a state."""

import time
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from typing import Any, Self

from packhorse.errors import DataError, PipelineError, StateError, WorkerError, require, warn
from packhorse.loader.position import call_site
from packhorse.loader.stats import Stats, Tally
from packhorse.util import machine
from packhorse.util.compare import frozen
from packhorse.workers import torch_internals
from packhorse.workers.runner import Executor, Runner, WorkerSettings

torch = require("torch", "ph.DataLoader")

from packhorse.integrations import torch_state as states  # noqa: E402
from packhorse.integrations.torch_jobs import IterableJob, MapStyleJob, TorchJob, quick_collate  # noqa: E402

_NO_LIMIT = 2**62


@dataclass
class _TorchEpoch:
    """One ``iter()`` over a DataLoader: what it began from, and how far it has come."""

    generators: list[bytes]
    global_states: states.GlobalStates
    seed: int = 0
    indices: Iterator[Any] = field(default_factory=lambda: iter(()))
    steps: int = 0
    waiting: deque[Any] = field(default_factory=deque)
    """The indices of the batches that are under way."""
    latest: Any = None
    """The indices of the last batch that was handed over, or for an iterable a sample of its values."""
    expected: int | None = None
    """The saved checksum of ``latest``, until a resumed iterable has been read that far."""
    over: bool = False
    peek: bool = False
    """Whether it was made by ``next(iter(loader))``, and so is no part of the state."""
    iterator: "weakref.ref[_Iterator] | None" = None
    outer: "_TorchEpoch | None" = None
    """The epoch that was under way as this one began."""

    @property
    def running(self) -> bool:
        """Whether the epoch has batches left, and something still holds its iterator."""
        return not self.over and self.iterator is not None and self.iterator() is not None


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[name-defined,misc]
    """Takes torch's arguments, and gives torch's batches in torch's order.

    It adds a state, and workers that need no main guard and no shared-memory quota, and run
    lambdas. Random transforms give the same batches on any number of workers.

    Args:
        dataset: An indexed or an iterable dataset. DataPipes are refused.
        batch_size: As in torch.
        shuffle: As in torch. Each `iter()` has a new order.
        sampler: As in torch. Only a sampler divides the data among ranks.
        batch_sampler: As in torch.
        num_workers: A number, or `"auto"`, which starts workers only where they win. A dataset that
            workers can't run is loaded inline with a warning, or refused if there is a
            `worker_init_fn`.
        collate_fn: As in torch.
        pin_memory: As in torch.
        drop_last: As in torch.
        timeout: The seconds to wait for a batch, or 0 for no limit. The error is a `WorkerError`
            that names the row.
        worker_init_fn: Runs as in torch. For an indexed dataset, any seeding in it is overridden.
        multiprocessing_context: `"spawn"` and `"forkserver"` give new interpreters, which can use
            CUDA. The default on Linux is `"fork"`.
        generator: As in torch. It is saved in the state, so later epochs repeat after a resume.
        prefetch_factor: As in torch. Nothing is read ahead across epochs.
        persistent_workers: Keeps the processes, also after a `break`, until `close()` or garbage
            collection. They are replaced when you have changed your dataset, a module of your own,
            the environment, or a library's setting. Without it, each epoch has new ones.
        pin_memory_device: Has no effect, as batches are pinned for the current accelerator.
        in_order: Has no effect, as batches always come in order.

    Example:
        >>> list(DataLoader(range(5), batch_size=3))
        [tensor([0, 1, 2]), tensor([3, 4])]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int | str = 0,
        collate_fn: Any = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Any = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        self._auto = isinstance(num_workers, str)
        if self._auto and num_workers != "auto":
            raise PipelineError(f'num_workers must be a number or "auto", found "{num_workers}".')
        if isinstance(dataset, torch.utils.data.IterDataPipe | torch.utils.data.MapDataPipe):
            raise PipelineError(
                "DataPipes are seeded and sharded by torch's own loader. Keep that one for them."
            )
        super().__init__(
            **arguments | {"num_workers": machine.cores() if self._auto else num_workers}
        )
        self._iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        self._idle_runner: Runner | None = None
        self._latest_runner: Runner | None = None
        self._tally = Tally(0)
        self._epoch: _TorchEpoch | None = None
        self._loaded: states.DataLoaderState | None = None

    def check_worker_number_rationality(self) -> None:
        """Leave out torch's warning, as more workers than cores is no mistake for data that sleeps."""

    @property
    def _workers(self) -> Any:
        # Whatever tells workers apart has to have them from the first batch on.
        if self._auto and not self._iterable and self.worker_init_fn is None:
            return "auto"
        return 0 if self._auto and self._iterable else self.num_workers

    def __iter__(self) -> "_Iterator":
        loaded = self._loaded
        if loaded is not None:
            for generator, encoded in zip(self._generators, loaded.generators, strict=True):
                states.set_generator(generator, states.decode(encoded))
        if loaded is None or loaded.steps is None:
            epoch = self._begin()
        else:
            epoch = self._resume(loaded, loaded.steps)
        iterator = _Iterator(self, epoch)
        epoch.iterator, epoch.peek = weakref.ref(iterator), call_site().peeks
        if not epoch.peek:
            outer = self._current
            epoch.outer = outer if outer is not None and outer.running else None
            self._epoch, self._loaded = epoch, None
        return iterator

    @property
    def _current(self) -> _TorchEpoch | None:
        """The epoch that a state is of. One that was begun and left within a loop is not."""
        epoch = self._epoch
        while epoch is not None and epoch.outer is not None and epoch.outer.running:
            if epoch.running and epoch.steps != 1:
                break
            epoch = epoch.outer
        return epoch

    def _begin(self) -> _TorchEpoch:
        """Draw from the generators just as torch does, so that one seed gives its order."""
        epoch = _TorchEpoch(
            list(map(states.generator_bytes, self._generators)), states.global_states()
        )
        if not self._iterable:
            epoch.indices = iter(self._index_sampler)
        epoch.seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
        return epoch

    def _resume(self, state: states.DataLoaderState, steps: int) -> _TorchEpoch:
        """Begin a state's epoch again, and run its sampler past the steps that were taken."""
        with states.globals_set_to(states.decode_globals(state.shared)):
            epoch = self._begin()
            epoch.latest = next(islice(epoch.indices, steps - 1, None), None) if steps else None
            # A sampler may draw its seed only when it is first asked.
            epoch.indices = chain(list(islice(epoch.indices, 1)), epoch.indices)
        if self._iterable:
            epoch.expected = state.check
        elif states.checksum(epoch.latest) != state.check:
            raise StateError(
                "The sampler does not give the order that it gave before the state was saved. Call "
                "its set_epoch() first if it has one, or seed the generator that it uses."
            )
        epoch.seed, epoch.steps = state.seed, steps
        return epoch

    def _batches(self, epoch: _TorchEpoch) -> Generator[Any, None, None]:
        """Yield the rest of an epoch's batches, and then keep or end the workers."""
        runner, pin = self._runner(), self._pins()
        make = self._iterable_batches if self._iterable else self._map_style_batches
        began, first = time.perf_counter(), epoch.steps
        self._latest_runner = runner
        try:
            for batch in make(runner, epoch):
                epoch.steps += 1
                if not epoch.peek:
                    self._epoch = epoch
                elif epoch.steps > first + 1:
                    self._epoch, self._loaded, epoch.peek = epoch, None, False
                if pin:
                    batch = torch_internals.pinned(batch)
                ended = time.perf_counter()
                self._tally.batches += 1
                self._tally.waited += ended - began
                yield batch
                began = time.perf_counter()
                self._tally.stepped += began - ended
        except BaseException as error:
            left = isinstance(error, GeneratorExit)
            # A trainer that counts steps leaves after the last batch, without asking for more.
            if not (left and self._is_complete(epoch)):
                if left and self.persistent_workers:
                    self._idle_runner = runner
                else:
                    runner.stop()
                raise
        epoch.over, self._idle_runner = True, runner

    def _is_complete(self, epoch: _TorchEpoch) -> bool:
        try:
            return not self._iterable and epoch.steps == len(self)
        except TypeError:
            return False

    def _map_style_batches(self, runner: Runner, epoch: _TorchEpoch) -> Iterator[Any]:
        """Yield the batches of a map-style dataset, in the sampler's order."""

        def items() -> Iterator[tuple[int, int, Any]]:
            steps, earlier = epoch.steps, list(epoch.waiting)
            yield from ((epoch.seed, *item) for item in enumerate(earlier, steps))
            for number, indices in enumerate(epoch.indices, steps + len(earlier)):
                epoch.waiting.append(indices)
                yield epoch.seed, number, indices

        try:
            for _, batch in runner.run(items()):
                epoch.latest = epoch.waiting.popleft()
                yield batch
        except Exception:
            # As in torch, a caller that catches this goes on with the next batch.
            if epoch.waiting:
                epoch.latest, epoch.steps = epoch.waiting.popleft(), epoch.steps + 1
            raise

    def _iterable_batches(self, runner: Runner, epoch: _TorchEpoch) -> Iterator[Any]:
        """Yield each worker's batches in turn.

        Those that were handed over before a resume are made again, and dropped.
        """
        alive = list(range(self._workers or 1))

        def items() -> Iterator[tuple[int, int, int]]:
            for number in count():
                if not alive:
                    return
                yield from ((epoch.seed, number, worker) for worker in list(alive))

        def batches() -> Iterator[Any]:
            first, copies, sharded = None, set(), False
            for (_, number, worker), (batch, identified) in runner.run(items()):
                if sharded and runner.executor == "inline":
                    raise WorkerError(
                        f"The workers can't finish their shards, as {runner.reason}. Mend that, or "
                        "pass num_workers=0."
                    )
                sharded = runner.executor != "inline"
                if batch and (name := runner.find_change(thorough=False)) is not None:
                    raise WorkerError(
                        f"{name} was changed in the middle of a loop, and the workers are iterating "
                        "over a copy from before. Change it between loops, or pass num_workers=0."
                    )
                # A worker_init_fn may shard by its argument alone, so only the batches can tell.
                if number == 0 and not identified and len(alive) > 1:
                    first = frozen(batch) if worker == 0 else first
                    copies |= {worker} if worker and frozen(batch) == first else set()
                if identified and copies and self.worker_init_fn is not None:
                    raise DataError(
                        "The workers began with the same rows, so one of them went on alone; and now "
                        "the dataset shards. Call get_worker_info() at the start of __iter__."
                    )
                if (not batch or worker in copies) and worker in alive:
                    alive.remove(worker)
                yield from () if worker in copies else batch

        rest = batches()
        for batch in islice(rest, epoch.steps):
            epoch.latest = states.sample_of(batch)
        if epoch.expected not in (None, states.checksum(epoch.latest)):
            raise StateError(
                "The dataset does not give the batches that it gave before the state was saved. Call "
                "its set_epoch() first if it has one, or seed the generator that it uses."
            )
        epoch.expected = None
        for batch in rest:
            epoch.latest = states.sample_of(batch)
            yield batch

    def _runner(self) -> Runner:
        """Return the last epoch's runner, or a new one if the dataset or a setting was replaced."""
        runner, self._idle_runner = self._idle_runner, None
        is_default = self.collate_fn is torch.utils.data.default_collate
        collate = quick_collate if is_default else self.collate_fn
        common = (self.dataset, collate, self._auto_collation, self.worker_init_fn)
        job: TorchJob = MapStyleJob(*common)
        if self._iterable:
            job = IterableJob(*common, size=self.batch_size or 1, drop_last=self.drop_last)
        settings = WorkerSettings(self._workers, "auto", _NO_LIMIT, None, self.prefetch_factor or 2)
        if self._workers != 0:
            context = self.multiprocessing_context
            executor: Executor = "auto" if self.worker_init_fn is None else "processes"
            settings = replace(
                settings,
                executor=executor,
                timeout=self.timeout or None,
                spawn=context is not None and context.get_start_method() != "fork",
                persistent=self.persistent_workers,
                follow=not self._iterable,
            )
        if runner is None or runner.settings != settings or not job.is_like(runner.job):
            return Runner(job, settings)
        if not self.persistent_workers and settings.workers != "auto":
            runner.stop()  # Each epoch has a fresh copy of the dataset, as in torch.
        runner.job.forget_generators()
        runner.begin_loop()
        return runner

    def _pins(self) -> bool:
        """Return whether to pin batches, and warn if that was asked for and can't be done."""
        if not self.pin_memory:
            return False
        accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        if not accelerator or accelerator.type == "mps":
            warn("pin_memory=True has no effect, as there is no accelerator that pins memory.")
            return False
        return True

    @property
    def _generators(self) -> list[Any]:
        """The torch generators of the loader and of its samplers, each once."""
        samplers = (self.sampler, getattr(self.batch_sampler, "sampler", None), self.batch_sampler)
        found = [self.generator, *(getattr(sampler, "generator", None) for sampler in samplers)]
        return list(
            {id(each): each for each in found if isinstance(each, torch.Generator)}.values()
        )

    @property
    def _setting(self) -> dict[str, int | bool | None]:
        """The settings that a state must agree with."""
        return {
            "the number of rows": len(self.dataset) if hasattr(self.dataset, "__len__") else None,
            "batch_size": self.batch_size,
            "drop_last": bool(self.drop_last),
            "the number of generators": len(self._generators),
            "num_workers": self._workers if self._iterable else None,
        }

    def state_dict(self) -> dict[str, str]:
        """Return the position after the last batch that the latest iterator has handed over.

        It holds the random generators as the epoch began, and takes about 14 kB. A peek by
        `next(iter(loader))` is no part of it.
        """
        if self._loaded is not None:
            return self._loaded.dump()
        epoch = self._current
        if epoch is not None and self._is_complete(epoch):
            epoch.over = next(epoch.indices, epoch) is epoch  # A sampler may draw as it ends.
        if epoch is None or epoch.over:
            now = [
                states.encode(states.generator_bytes(generator)) for generator in self._generators
            ]
            return states.DataLoaderState(states.VERSION, self._setting, now).dump()
        generators = list(map(states.encode, epoch.generators))
        shared = states.encode_globals(epoch.global_states)
        check = states.checksum(epoch.latest) if epoch.expected is None else epoch.expected
        fields = generators, shared, epoch.seed, epoch.steps, check
        return states.DataLoaderState(states.VERSION, self._setting, *fields).dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next `iter()` give the rest of a state's epoch, or the next epoch if it was over.

        For an indexed dataset, the sampler is run again without reading any row, and the number of
        workers may differ. An iterable dataset is read again up to the saved batch, and needs the
        same number of workers. If either gives something else than it gave before, the loop raises
        a `StateError`.

        Args:
            state: What `state_dict` returned.
        """
        self._loaded = states.load(state, self._setting, self._generators)

    def stats(self) -> Stats:
        """Whether the model is waiting for data, and where batches are made and why."""
        return self._tally.stats(self._latest_runner)

    def close(self) -> None:
        """End the workers that are kept between epochs."""
        if self._idle_runner is not None:
            self._idle_runner.stop()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_runner": None, "_latest_runner": None, "_epoch": None}


class _Iterator:
    """An iterator over an epoch. Like torch's, it has a length and goes on after an error."""

    def __init__(self, loader: DataLoader, epoch: _TorchEpoch) -> None:
        self._loader, self._epoch = loader, epoch
        self._batches = loader._batches(epoch)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except Exception:
            # An iterable is read again up to the same batch, so its error is never taken for its end.
            self._batches = self._loader._batches(self._epoch)
            raise

    def __len__(self) -> int:
        return len(self._loader)
