"""The Schedule, which gives a Loader one rank's batches from any cursor on, and their states.

There are two plain schedules: ``DatasetSchedule``, and ``StreamSchedule`` in ``loader.streams``. That
of a run that changes, in ``loader.changes``, uses them in turn.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from packhorse.collate.base import Collated
from packhorse.errors import OutOfRangeError
from packhorse.loader.state import SavedSkips, pipeline_mismatch
from packhorse.loader.tasks import RankPlace, Task
from packhorse.messages import count
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor, Stretch
from packhorse.plan.mix import SourceTotal
from packhorse.plan.overflow import LeftOut
from packhorse.sources.base import Source
from packhorse.sources.operators import rebased
from packhorse.workers.job import Job
from packhorse.workers.runner import Runner, WorkerSettings

_UNCOUNTED = (
    'With on_error="skip", other batches of this optimiser step may have lost rows, so its labels '
    "can't be counted beforehand. Count them in the training loop, or leave the bad rows out with "
    ".filter()."
)


@dataclass(frozen=True)
class LoaderOptions:
    """The options of a Loader that its schedule needs.

    These are the workers' settings, whether rows that fail are skipped, and how many of them at most.
    """

    settings: WorkerSettings = WorkerSettings(0)  # noqa: RUF009
    skip: bool = False
    max_skipped: int = 0


class Schedule(ABC):
    """The plan of one rank's steps. It holds no position.

    A launcher may set the rank after the Loader is made, so what comes before that is a class method.
    """

    def __init__(self, pipeline: Pipeline, place: RankPlace, lanes: int) -> None:
        self.rank, self.world_size, self.accumulate = place
        self.lanes = lanes
        self.step_units = place.world_size * (pipeline.size or 1)
        self.unwanted: Callable[[int, int], bool] | None = None
        """Whether a step of an epoch will not be handed over, and so need not be made."""
        self.pipeline = pipeline

    @classmethod
    @abstractmethod
    def of(
        cls, pipeline: Pipeline, options: LoaderOptions, place: RankPlace, lanes: int | None = None
    ) -> Self:
        """Return one rank's schedule, on the ``lanes`` of a loaded state or else on the usual ones."""

    @classmethod
    @abstractmethod
    def runner(cls, pipeline: Pipeline, options: LoaderOptions) -> Runner:
        """Return the runner that makes the batches of a pipeline's tasks."""

    @classmethod
    @abstractmethod
    def dump(
        cls,
        pipeline: Pipeline,
        schedule_of: Callable[[], Self],
        cursor: Cursor,
        skipped: SavedSkips,
        gather: bool,
    ) -> dict[str, str]:
        """Return the state at a cursor. ``schedule_of`` is called only if the rank bears on it."""

    @property
    @abstractmethod
    def description(self) -> dict[str, Any]:
        """All that decides the batches, by the name that an error would give it."""

    def sampled_facts(self) -> dict[str, Any]:
        """Return what the ranks must also agree on, and only reading the data shows."""
        return {}

    @abstractmethod
    def step(self, cursor: Cursor) -> int:
        """Return the number of the step that comes next at a cursor."""

    @abstractmethod
    def steps(self, origin: Cursor) -> int:
        """Return the full number of steps of the epoch in which a run began at ``origin``."""

    def seek(self, origin: Cursor, step: int) -> Cursor:
        """Return the cursor just before a step of ``origin``'s epoch, or from its end if negative."""
        steps = self.steps(origin)
        if not -steps <= step < steps:
            raise OutOfRangeError(
                f"There is no step {step:,}: epoch {origin.epoch:,} has {count(steps, 'step')}."
            )
        return self._cursor_before(origin, step % steps)

    @abstractmethod
    def _cursor_before(self, origin: Cursor, step: int) -> Cursor:
        """Return the cursor just before a step that is in range and is not negative."""

    @abstractmethod
    def tasks(self, cursor: Cursor) -> Generator[Task, None, None]:
        """Yield this rank's tasks from a cursor to the end of its epoch."""

    @abstractmethod
    def results(self, runner: Runner, cursor: Cursor) -> Iterator[tuple[Task, Collated]]:
        """Yield each task from a cursor on, across epochs, with what a runner makes of it."""

    @abstractmethod
    def left_out(self, stretch: Stretch) -> dict[object, LeftOut]:
        """Return what a stretch leaves out, under keys that are unique in its epoch."""

    @abstractmethod
    def leftovers(self, cursor: Cursor) -> dict[object, LeftOut]:
        """Return what is left out of an epoch that has no batch from a cursor on."""

    def source_totals(
        self, progress: tuple[Stretch, int] | Cursor
    ) -> tuple[dict[str, SourceTotal], str]:
        """Return what each source of a mixture has given, and what that covers.

        That is up to so many batches of a stretch, or up to a cursor.
        """
        return {}, ""

    def job_for(self, task: Task, runner: Runner) -> Job:
        """Return the job that makes a task's batch, which is mostly the runner's."""
        return runner.job

    def origins(self, task: Task) -> list[str]:
        """Return the file and line that each row of a batch came from."""
        return self._source_of(task).provenance.place_each(task.plan.rows)

    def _source_of(self, task: Task) -> Source:
        """Return the source whose rows a task's plan numbers."""
        source = self.pipeline.source
        return source if task.window_rows is None else rebased(source, task.window_rows)

    def targets_left(self, task: Task, skipped_draws: Iterable[int]) -> int | str | None:
        """Return the number of labels in a task's optimiser step, when rows that fail are skipped.

        If other batches of the step may have lost rows, return the reason why it is not known.
        """
        pipeline = self.pipeline
        if self.world_size * self.accumulate > 1:
            chat = pipeline.source.info.about.chat
            has_images = chat is not None and chat.vision is not None
            may_fail = skipped_draws or pipeline.batch_code or has_images
            return _UNCOUNTED if may_fail else task.targets
        if not skipped_draws:
            return task.targets
        plan = task.plan.without(skipped_draws)
        if not len(plan.rows):
            return 0
        each = pipeline.collator.targets(self._source_of(task), plan)
        return None if each is None else int(each.sum())


class Earlier(NamedTuple):
    """What has come before a change in an epoch."""

    states: tuple[str, ...]
    """The state at each change, this one included."""
    end: Callable[[], tuple["PlainSchedule", Cursor]]
    """Gives the schedule before this change, and its cursor at the change."""
    founder: str
    """If the run began with only one source of a mixture, the name of that."""


class PlainSchedule(Schedule):
    """The schedule of one pipeline, which may take over an epoch from that of another."""

    @classmethod
    @abstractmethod
    def parse(cls, saved: object) -> Any:
        """Decode a state of this kind of schedule."""

    @classmethod
    @abstractmethod
    def load(
        cls, pipeline: Pipeline, options: LoaderOptions, state: Any
    ) -> tuple[int | None, Cursor]:
        """Return the lanes and the cursor of a decoded state, which must be of this pipeline."""

    @abstractmethod
    def following(self, earlier: Earlier) -> Self:
        """Return the schedule that begins an epoch with what an earlier one has left of it."""

    def first_cursor(self, epoch: int) -> Cursor:
        """Return the cursor at which the result of ``following`` begins."""
        return Cursor(epoch)

    @classmethod
    def units_gone(cls, pipeline: Pipeline, cursor: Cursor) -> int:
        """Return how many rows, windows or packs of the epoch lie before a cursor, on all ranks."""
        return cursor.unit + cursor.units

    @classmethod
    def is_outdated(cls, cursor: Cursor) -> bool:
        """Return whether a cursor is from an earlier release, which has planned in another way."""
        return False

    def is_ahead(self, key: Any, cursor: Cursor) -> bool:
        """Return whether a key of ``left_out`` is of rows that a change at a cursor plans again."""
        return bool(key == "end" or (key != "source" and key >= cursor.window))

    def gathered(self, state: str) -> str:
        """Return the state of an earlier leg with what the other ranks know of it."""
        return state


def with_lanes(pipeline: Pipeline, lanes: int) -> Pipeline:
    """Return the pipeline as it is planned on so many lanes."""
    return pipeline if lanes == 1 else replace(pipeline, lanes=lanes)


def check_lanes(pipeline: Pipeline, lanes: int) -> None:
    """Refuse a state that was saved on other lanes than the pipeline's shuffle asks for."""
    if pipeline.order.lanes not in (None, lanes):
        raise pipeline_mismatch({"lanes": lanes}, {"lanes": pipeline.order.lanes})
