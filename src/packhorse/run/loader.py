"""The Loader: deals a pipeline's batches to one rank, and owns the cursor."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Literal, Self

from packhorse import checks
from packhorse.dataset import Dataset
from packhorse.errors import DataError, PipelineError, warn
from packhorse.messages import show
from packhorse.plan.deal import Cursor
from packhorse.run import state as states
from packhorse.run.deliver import Delivery
from packhorse.run.position import Position
from packhorse.run.ranks import find_rank
from packhorse.run.replay import ReplayWatch
from packhorse.run.schedule import Schedule
from packhorse.run.stats import Stats, Tally


class Loader:
    """Gives one rank its batches, an epoch for each loop, and resumes exactly.

    The rank and the world size come from the process group or the environment unless they are
    given. ``accumulate`` is the number of batches to an optimiser step.

    >>> import packhorse as ph
    >>> loader = ph.Loader(ph.from_dict({"x": range(5)}).batch(2), tensors="numpy")
    >>> [batch["x"].tolist() for batch in loader], loader.epoch
    ([[0, 1], [2, 3], [4]], 1)
    """

    def __init__(
        self,
        batches: Dataset,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int = 1,
        epoch: int | None = None,
        tensors: Literal["torch", "numpy"] = "torch",
    ) -> None:
        if not isinstance(batches, Dataset):
            raise PipelineError(
                f"A Loader takes a Packhorse dataset, found {show(batches)}. Begin with ph.read(), "
                "ph.from_dict() or ph.from_tokens()."
            )
        checks.one_of("tensors", tensors, ("torch", "numpy"))
        self._pipeline = batches._pipeline
        self._rank = None if rank is None else checks.whole("rank", rank, least=0)
        self._world_size = (
            None if world_size is None else checks.whole("world_size", world_size, most=2**20)
        )
        if rank is not None and world_size is not None:
            find_rank(self._rank, self._world_size)
        self._accumulate = checks.whole("accumulate", accumulate, most=2**20)
        self._watch = ReplayWatch(self._pipeline, placed=epoch is not None)
        self._position = Position(checks.whole("epoch", epoch or 0, least=0), self._watch)
        self._origin = self._position.start
        self._deliver = Delivery(self._pipeline, tensors)
        self._tally = Tally()
        self._known_schedule: Schedule | None = None
        self._counted = False

    @property
    def _schedule(self) -> Schedule:
        rank, world_size = find_rank(self._rank, self._world_size)
        known = self._known_schedule
        if known is None or (known.rank, known.world_size) != (rank, world_size):
            known = self._known_schedule = Schedule(
                self._pipeline, rank, world_size, self._accumulate
            )
        return known

    @property
    def _epoch_origin(self) -> Cursor:
        """Where this run entered the current epoch, which decides how its steps are numbered."""
        return self._origin if self._origin.epoch == self.epoch else Cursor(self.epoch)

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. Handing over an epoch's last batch moves it on."""
        return self._position.start.epoch

    @property
    def step(self) -> int:
        """The number, within the epoch, of the step after the last one handed over."""
        return self._schedule.step(self._position.now)

    def __len__(self) -> int:
        """The full number of steps in the current epoch. It is the same on every rank."""
        self._counted = True
        return self._schedule.steps(self._epoch_origin)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """The rest of one epoch, from its beginning or from a position that was loaded."""
        iterator = self._epoch(going_on=False)
        self._position.opened(iterator)
        return iterator

    def take(self, steps: int) -> Iterator[Any]:
        """So many batches, going on from the last one handed over, and across epochs."""
        steps = checks.whole("steps", steps, least=0)
        self._position.opened(None)
        return islice(self._endless(), steps)

    def _endless(self) -> Iterator[Any]:
        while True:
            yield from self._epoch(going_on=True)

    def _epoch(self, *, going_on: bool) -> Iterator[Any]:
        position, tally, schedule = self._position, self._tally, self._schedule
        cursor = position.begin(going_on=going_on)
        start, moves, handed, stretch = position.start, position.moves, position.handed, None
        for task in schedule.tasks(cursor):
            collated = self._pipeline.make(task.plan, task.epoch)
            batch = self._deliver(task, collated)
            if task.stretch is not stretch:
                stretch = task.stretch
                tally.leave_out(task.epoch, schedule.left_out(stretch))
            tally.count(len(task.plan.rows), collated)
            handed += 1
            position.advance(task, handed)
            if handed == 1 and not going_on:
                # A trainer that counts steps leaves an epoch of one batch just as a peek does.
                if not (task.last and task.step == 0 and self._counted):
                    position.may_be_peek(start)
                yield batch
                position.no_peek()
                self._watch.under_way((schedule.rank, schedule.world_size))
            else:
                if handed == 2:
                    self._watch.under_way((schedule.rank, schedule.world_size))
                yield batch
            if position.moves != moves and not task.last:
                raise PipelineError(
                    "The loader was moved by set_epoch(), seek() or load_state_dict() in the "
                    "middle of this loop. Begin a new loop after moving it."
                )
        if stretch is None:
            self._end_empty(cursor, going_on)

    def _end_empty(self, cursor: Cursor, going_on: bool) -> None:
        """Move past an epoch that has no batch left. One that never had any is a mistake."""
        self._tally.leave_out(cursor.epoch, self._schedule.leftovers(cursor))
        if cursor.unit + cursor.units == 0:
            cause = "there are no rows, or none with tokens that fit"
            if self._pipeline.drop_last:
                cause = "drop_last=True needs a whole batch for every rank and accumulation step"
            if going_on:
                raise DataError(f"The epoch has no batches: {cause}.")
            warn(f"The epoch has no batches: {cause}.")
        self._position.finish(cursor.epoch)

    def __getitem__(self, step: int) -> Any:
        """This rank's batch at a step of the current epoch. The loader does not move."""
        schedule = self._schedule
        cursor = schedule.seek(self._epoch_origin, checks.whole("step", step, least=-(2**62)))
        task = next(schedule.tasks(cursor))
        return self._deliver(task, self._pipeline.make(task.plan, task.epoch))

    def seek(self, step: int) -> None:
        """Make a step of the current epoch the next. ``seek(len(loader))`` ends the epoch."""
        step, schedule, origin = (
            checks.whole("step", step, least=0),
            self._schedule,
            self._epoch_origin,
        )
        if step == 0:
            self._origin = cursor = Cursor(self.epoch)
        elif step == schedule.steps(origin):
            cursor = Cursor(self.epoch + 1)
        else:
            cursor = schedule.seek(origin, step)
            if step < schedule.step(origin):
                self._origin = cursor
        self._position.place(cursor)

    def set_epoch(self, epoch: int) -> None:
        """Go to the beginning of an epoch. For the current epoch, a loaded position is kept."""
        epoch = checks.whole("epoch", epoch, least=0)
        if epoch != self.epoch:
            self._origin = Cursor(epoch)
            self._position.place(self._origin)
        else:
            self._position.confirm()

    def state_dict(self) -> dict[str, str]:
        """The position after the last batch handed over. It is the same on every rank."""
        return states.dump(self._pipeline.description, self._position.now)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, which may be from another world size or another batch size."""
        self._origin = states.load(state, self._pipeline.description)
        self._position.place(self._origin)

    def stats(self) -> Stats:
        """What has been handed over and left out so far."""
        return self._tally.stats()

    def close(self) -> None:
        """Let go of the plans that the loader holds. It keeps its position, and can be used again."""
        self._known_schedule = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
