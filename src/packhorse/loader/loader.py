"""The Loader, which hands a pipeline's batches to one rank and keeps its position in the data."""

import copy
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NoReturn, Self

from packhorse.collate.base import Collated
from packhorse.errors import DataError, PipelineError, warn
from packhorse.loader.bursts import Bursts
from packhorse.loader.changes.schedule import ChangingSchedule
from packhorse.loader.changes.state import Changes, LegCursor, allowed_changes, load_state
from packhorse.loader.delivery import Delivery, Feed
from packhorse.loader.kinds import schedule_class_for
from packhorse.loader.position import LoaderPosition, Loop, call_site, warn_if_replayed
from packhorse.loader.rank_sync import RankCheck
from packhorse.loader.ranks import RankConfig, rank_in_group
from packhorse.loader.schedule import LoaderOptions, Schedule
from packhorse.loader.skips import Skips
from packhorse.loader.stats import Stats, Tally
from packhorse.loader.tasks import RankPlace, Task, is_epoch_start
from packhorse.loader.view import Loadable
from packhorse.messages import printable, show
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor
from packhorse.plan.per_class import PerClass
from packhorse.sources.visit import Trace
from packhorse.sources.watch import Watch
from packhorse.streams.build import flow_in
from packhorse.streams.mixture import MixtureFlow
from packhorse.util import checks
from packhorse.util.wrong_arguments import explains_arguments
from packhorse.workers.runner import PREFETCH_BYTES, Executor, Workers, WorkerSettings


class Loader:
    """Gives one rank its batches, an epoch for each loop, and resumes exactly.

    Workers, prefetch and the device never change a batch. A new Loader begins at epoch 0, so make
    one for the whole run.

    With `workers="auto"`, batches are made inline at first. They stay inline if a batch takes under
    a millisecond, or less than handing it over would; if loading takes under 2% of the time; or if
    the work needs a core and this rank has only one. Otherwise the Loader starts as many workers as
    keep up with your loop. The most is this rank's share of the cores, given CPU affinity, the
    container's quota and the other ranks on the machine. For code that mostly sleeps it is four
    times that, up to 16. Before processes take over, one of them repeats a batch. If that batch
    differs, or the workers turn out slower, loading stays inline and `stats().reason` says why.

    Args:
        batches: A Dataset or a Stream. If it has no `.batch()` or `.bucket()`, the Loader gives one
            row or pack at a time.
        workers: `"auto"`, or a number. With 0, batches are made inline, in your own process.
        executor: `"auto"` uses processes for your own code, which may not be thread-safe, and
            threads for the library's. `"threads"` or `"processes"` starts that kind at once.
        prefetch: The bytes of batches that may be under way, 256 MiB by default. There is always at
            least one batch, and at most four a worker. Until their size is known, there is one a
            worker. Prefetch runs over the end of an epoch only where none of your code runs.
        rank: This process's rank. By default it comes from the process group, or else from `RANK`,
            and is looked up when it is first needed.
        world_size: The number of ranks, found in the same way, or from `WORLD_SIZE`. With 1, this
            process gets all the data.
        accumulate: The number of batches to an optimiser step.
        epoch: The epoch to begin with, 0 by default. If you give it, there is no warning that
            another Loader has given the same shuffled epoch.
        device: Where batches arrive. For CUDA, each is pinned and copied on a side stream, one
            batch ahead. Any other device gets a plain move.
        tensors: `"torch"`, or `"numpy"` for arrays, which needs no PyTorch.
        on_error: With `"skip"`, a row that raises is left out of its batch, logged and counted.
        max_skipped: The most rows that one rank may skip in an epoch. One more is an error.
        timeout: The seconds to wait for a batch before a `WorkerError` names the row that is stuck.
            It needs workers, so it starts them at once.
        group: A DeviceMesh, or the process group of the data-parallel ranks. It takes the place of
            `rank` and `world_size`.
        check_ranks: Whether to compare the pipeline and the position with those of the other ranks,
            and raise if they differ.

    Example:
        >>> import packhorse as ph
        >>> loader = ph.Loader(ph.from_dict({"x": range(5)}).batch(2), tensors="numpy")
        >>> [batch["x"].tolist() for batch in loader], loader.epoch
        ([[0, 1], [2, 3], [4]], 1)
    """

    @explains_arguments
    def __init__(
        self,
        batches: Loadable,
        *,
        workers: Workers = "auto",
        executor: Executor = "auto",
        prefetch: int = PREFETCH_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int = 1,
        epoch: int | None = None,
        device: Any = None,
        tensors: Literal["torch", "numpy"] = "torch",
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: int = 100,
        timeout: float | None = None,
        group: Any = None,
        check_ranks: bool = True,
    ) -> None:
        if not isinstance(batches, Loadable):
            raise PipelineError(
                f"A Loader takes a Packhorse dataset, found {show(batches)}. Begin with ph.read(), "
                "ph.from_dict(), or ph.from_dataset() for a dataset of your own."
            )
        checks.one_of("tensors", tensors, ("torch", "numpy"))
        self._pipeline = batches._pipeline
        members = None
        if group is not None:
            if rank is not None or world_size is not None:
                raise PipelineError("group= gives the rank, so leave out rank= and world_size=.")
            rank, world_size, members = rank_in_group(group)
        alone = world_size == 1 and group is None
        self._rank_check = RankCheck(members) if check_ranks and not alone else None
        self._ranks = RankConfig.of(rank, world_size, accumulate)
        self._may_replay = epoch is None and self._pipeline.order.shuffled
        checks.one_of("on_error", on_error, ("raise", "skip"))
        settings, skip = WorkerSettings(workers, executor, prefetch, timeout), on_error == "skip"
        budget = checks.whole("max_skipped", max_skipped, least=0)
        self._options = LoaderOptions(settings, skip, budget)
        self._tensors, self._device = tensors, device
        self._begin(checks.whole("epoch", epoch or 0, least=0))

    def _begin(self, epoch: int) -> None:
        """Set the loader up at the beginning of an epoch, with nothing handed over."""
        pipeline = self._pipeline
        self._position = LoaderPosition(epoch, pipeline.order.shuffled or pipeline.may_draw)
        self._origin = self._position.start
        self._schedule_class: type[Schedule] = schedule_class_for(pipeline)
        if pipeline.stages:
            self._schedule_class = ChangingSchedule
        self._lanes: int | None = None
        runner = self._schedule_class.runner(pipeline, self._options)
        self._feed = Feed(runner, Delivery(pipeline, self._tensors, self._device))
        self._tally = Tally(self._options.max_skipped)
        self._known_schedule: Schedule | None = None
        self._length_was_read = False
        self._skips = Skips()

    @property
    def _schedule(self) -> Schedule:
        """This rank's schedule, which is made again if a launcher has changed the rank."""
        rank, world_size = self._ranks.resolve()
        known = self._known_schedule
        if known is None or (known.rank, known.world_size) != (rank, world_size):
            place = RankPlace(rank, world_size, self._ranks.accumulate)
            known = self._schedule_class.of(self._pipeline, self._options, place, self._lanes)
            self._known_schedule = known
            self._pass_skips_on()
        return known

    @property
    def _epoch_origin(self) -> Cursor:
        """The cursor at which this run entered the current epoch, by which its steps are numbered."""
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
        """The full number of steps in the current epoch, or after a `break` in the next loop.

        It is the same on every rank, and gives `tqdm(loader)` the right total. A stream whose
        length is not known raises `NoLengthError`.
        """
        origin = self._position.next_loop or self._epoch_origin
        steps, self._length_was_read = self._schedule.steps(origin), True
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """Give one epoch, from its beginning or from a position that was loaded.

        A loop that is left early has used up its epoch. `epoch` moves on when the next loop begins.
        There are two exceptions. Data that is not shuffled and runs none of your code begins again
        in the same epoch. A loop that is left after its first batch counts as a look at the data,
        so the next loop gives that batch again; only if the same line does so twice does it get a
        new epoch.

        `next(iter(loader))` is a peek, which changes no loop and no state. Peeks in a row go on
        through the data.
        """
        return self._loop(Loop(call_site()), None)

    def take(self, steps: int) -> Iterator[Any]:
        """Give so many batches, going on from the last one handed over, and across epochs.

        Args:
            steps: The number of batches.

        Example:
            >>> import packhorse as ph
            >>> loader = ph.Loader(ph.from_dict({"x": range(4)}).batch(2), tensors="numpy")
            >>> [(batch.epoch, batch.step) for batch in loader.take(3)]
            [(0, 0), (0, 1), (1, 0)]
        """
        steps = checks.whole("steps", steps, least=0)
        return self._loop(Loop(), steps) if steps else iter(())

    def _loop(self, loop: Loop, steps: int | None) -> Iterator[Any]:
        """Yield the batches of one epoch, or so many. Leaving early, or an error, ends the workers.

        What is done for every batch is written out here, as each call would cost every step.
        """
        position, tally, feed, skips = self._position, self._tally, self._feed, self._skips
        clock, skipping_rows = time.perf_counter, self._options.skip
        began, schedule, across_epochs = clock(), self._schedule, steps is not None
        files, moves = Watch(self._pipeline.source), position.moves
        bursts = Bursts(self._pipeline, schedule, feed, tally)
        handed, stretch, done = 0, None, False
        cursor = position.begin(loop)
        try:
            self._enter(loop, schedule, cursor)
            batches, expected = feed.open(loop, schedule, cursor), schedule.step(cursor)
            while not done:
                made = next(batches, None)
                if made is None:  # The epoch has no batch from the cursor on.
                    feed.close()
                    cursor = position.now if handed or not loop.quiet else cursor
                    self._end_empty(cursor, across_epochs)
                    if not loop.quiet:
                        position.finish(cursor.epoch)
                    done = not across_epochs
                    batches, expected = feed.open(loop, schedule, position.now), 0
                    continue
                task, collated, batch = made
                if task.stretch is not stretch:
                    stretch = task.stretch
                    if across_epochs and task.epoch:
                        _check_not_spent(self._pipeline)
                    tally.leave_out(task.epoch, schedule.left_out(stretch))

                # Steps that .skip() names are mostly not made at all, and then leave a gap.
                passed = False
                if skips:
                    passed = skips.has(schedule, task.epoch, task.step)
                    tally.skipped_steps += max(0, task.step - expected) + passed
                expected = 0 if task.last else task.step + 1
                if passed:
                    position.advance(loop, task)
                    feed.latest, done = task, task.last and not across_epochs
                    continue

                # The position moves before the batch is handed over, so a state saved then is after it.
                steps = None if steps is None else steps - 1
                if steps == 0 or task.last:
                    files.check_all()
                    feed.runner.find_change(thorough=True)
                    done = not steps
                if skipping_rows and task.targets is not None:
                    batch._step_targets = schedule.targets_left(task, collated.skipped or ())
                tally.count(task, collated)
                handed += 1
                position.advance(loop, task)
                feed.latest = feed.handed = task
                feed.skipped_draws = collated.skipped or ()
                if done:
                    # A trainer that counts steps leaves an epoch of one batch as a look does.
                    only_batch = handed == 1 and not across_epochs
                    if only_batch and self._length_was_read and not loop.quiet:
                        position.keep(loop, task)
                    position.end(loop)

                ended = clock()
                tally.batches += 1
                tally.waited += ended - began
                yield batch
                began = clock()
                tally.stepped += began - ended

                # The caller wants another batch, and may have used the loader in the meantime.
                model = collated if not done and bursts.may_follow(task, collated) else None
                del made, collated, batch
                if handed == 1 and position.moves == moves:
                    position.keep(loop, task)
                    self._check_loop(task, across_epochs)
                if began > files.due:
                    files.check()
                if model and feed.reader is loop and position.moves == moves and not skips:
                    for batch in bursts.after(task, model, steps and steps - 1):
                        handed, expected, steps = handed + 1, expected + 1, steps and steps - 1
                        position.advance(loop, task)
                        ended = clock()
                        tally.batches += 1
                        tally.waited += ended - began
                        tally.seconds += ended - began
                        yield batch
                        began = clock()
                        tally.stepped += began - ended
                        if began > files.due:
                            files.check()
                        if feed.reader is not loop or position.moves != moves or skips:
                            break
                if (feed.reader is not loop or position.moves != moves) and not done:
                    resumed = self._resume_cursor(task, moves, across_epochs)
                    batches = feed.open(loop, schedule, resumed)
        except BaseException:
            if feed.reader is loop and not done:
                feed.close()
            raise
        finally:
            position.end(loop)

    def _enter(self, loop: Loop, schedule: Schedule, cursor: Cursor) -> None:
        """Note where a loop begins, and compare the pipeline with those of the other ranks."""
        if is_epoch_start(cursor) and not loop.quiet:
            self._origin = Cursor(cursor.epoch)
        self._skips.begin(cursor.epoch)
        if self._rank_check is not None:
            self._rank_check.compare_pipeline(
                lambda: self._pipeline_facts(schedule) | schedule.sampled_facts()
            )

    def _check_loop(self, task: Task, across_epochs: bool) -> None:
        """Compare a loop that has gone beyond its first batch with other ranks and earlier loaders."""
        position, pipeline, schedule = self._position, self._pipeline, self._schedule
        if self._rank_check is not None:
            left = position.left_early * pipeline.order.shuffled
            facts = partial(self._position_facts, task)
            again = pipeline.order.shuffled and not across_epochs
            self._rank_check.compare_position(
                (position.moves, left), facts, left if again else None
            )
        if self._may_replay:
            self._may_replay = False
            facts = partial(self._pipeline_facts, schedule)
            warn_if_replayed([pipeline.source.info.label, facts(), schedule.rank])

    def _pipeline_facts(self, schedule: Schedule) -> dict[str, Any]:
        """Return all that decides the batches, which must be the same on every rank."""
        return schedule.description | {
            "batch size": self._pipeline.size,
            "drop_last": self._pipeline.drop_last,
            "accumulate": self._ranks.accumulate,
            "world size": schedule.world_size,
        }

    def _position_facts(self, task: Task) -> dict[str, Any]:
        """Return what the ranks must agree on about the position of a task."""
        lanes, skipped = self._schedule.lanes, str(self.skipped)
        # Where a loop that is left moves the epoch but no row, ranks need not agree on the epoch.
        same_rows = self._position.left_early * (not self._pipeline.order.shuffled)
        epoch = task.epoch - same_rows
        return {"epoch": epoch, "step": task.step, "lanes": lanes, "skipped": skipped}

    def _resume_cursor(self, latest: Task, moves: int, across_epochs: bool) -> Cursor:
        """Return where a loop goes on after something else has used the loader."""
        position = self._position
        if position.moves != moves:
            raise PipelineError(
                "The loader was moved by set_epoch(), seek() or load_state_dict() in the middle of "
                "this loop. Begin a new loop after moving it."
            )
        return position.now if across_epochs else latest.cursor_after

    def _end_empty(self, cursor: Cursor, across_epochs: bool) -> None:
        """Count what an epoch with no batch left leaves out, and complain if it never had one."""
        self._tally.leave_out(cursor.epoch, self._schedule.leftovers(cursor))
        if is_epoch_start(cursor):
            cause = "there are no rows, or none with tokens that fit"
            if self._pipeline.drop_last:
                cause = "drop_last=True needs a whole batch for every rank and accumulation step"
            if isinstance(self._pipeline.order, PerClass):
                cause = "every rank and accumulation step needs one, so raise size= in .sample()"
            if across_epochs:
                raise DataError(f"The epoch has no batches: {cause}.")
            warn(f"The epoch has no batches: {cause}.")

    def __getitem__(self, step: int) -> Any:
        """This rank's batch at a step of the current epoch. The loader does not move."""
        task = self._task(step)
        collated = self._make(task)
        if self._options.skip and task.targets is not None:
            task.targets = self._schedule.targets_left(task, collated.skipped or ())
        return self._feed.delivery.deliver(task, collated)

    def _task(self, step: int) -> Task:
        """Return this rank's task at a step of the current epoch."""
        schedule = self._schedule
        cursor = schedule.seek(self._epoch_origin, checks.whole("step", step, least=-(2**62)))
        return next(schedule.tasks(cursor))

    def _make(self, task: Task) -> Collated:
        made: Collated = self._schedule.job_for(task, self._feed.runner)(task, Trace())
        return made

    def origins(self, step: int | None = None) -> list[str]:
        """Return the file and line of each of a batch's `rows`.

        A row that came from no file is given by its number. A window of tokens is given by its
        document, and the token at which it begins.

        Args:
            step: A step of the current epoch. Without it, the batch is the last that was handed
                over, which works for streams too.
        """
        task, skipped_draws = self._feed.handed, self._feed.skipped_draws
        if step is not None:
            task, skipping = self._task(step), self._options.skip
            skipped_draws = (self._make(task).skipped or ()) if skipping else ()
        if task is None:
            raise PipelineError("No batch has been handed over yet. Pass a step.")
        return self._schedule.origins(replace(task, plan=task.plan.without(skipped_draws)))

    def skip(self, start: int, stop: int, *, epoch: int | None = None) -> None:
        """Pass over some steps. Call it on every rank.

        The other steps keep their batches and their numbers, and `len` does not change.
        `stats().skipped_steps` counts the steps, and the state keeps the range. A Dataset does not
        read skipped batches, except an epoch's last.

        On another world size, a state's ranges name the same rows, widened to whole optimiser
        steps. An epoch's last two optimiser steps are then divided among the ranks anew, so some of
        the skipped rows in them may come after all.

        Args:
            start: The first step to pass over, a multiple of `accumulate`.
            stop: The step at which batches come again, also a multiple. A range ends with its
                epoch.
            epoch: The epoch of the steps, by default the current one. On a loader that has given no
                batch yet, the default is the epoch in which the run begins, so you may call this
                before or after loading a checkpoint.

        Example:
            >>> import packhorse as ph
            >>> loader = ph.Loader(ph.from_dict({"x": range(10)}).batch(2), tensors="numpy")
            >>> loader.skip(1, 3)
            >>> [batch.step for batch in loader]
            [0, 3, 4]
        """
        start = checks.whole("start", start, least=0, most=2**40)
        stop = checks.whole("stop", stop, least=start + 1, most=2**40)
        accumulate = self._ranks.accumulate
        if start % accumulate or stop % accumulate:
            raise PipelineError(
                f"Whole optimiser steps are skipped, so start and stop must be multiples of "
                f"accumulate={accumulate}, found {start:,} and {stop:,}."
            )
        floating = epoch is None and not self._tally.batches
        epoch = self.epoch if epoch is None else checks.whole("epoch", epoch, least=0)
        self._skips.add(epoch, range(start, stop), floating)
        self._pass_skips_on()

    def _pass_skips_on(self) -> None:
        """Tell the schedule which steps are skipped, so that their batches are not made."""
        if self._skips and (known := self._known_schedule) is not None:
            # By a proxy, so that the schedule is freed with its last user.
            known.unwanted = partial(self._skips.has, weakref.proxy(known))

    @property
    def skipped(self) -> list[tuple[int, range]]:
        """The steps that are passed over, each range with its epoch."""
        return self._skips.steps(self._schedule) if self._skips else []

    def seek(self, step: int) -> None:
        """Make a step of the current epoch the next.

        Args:
            step: The step. `len(loader)` ends the epoch.
        """
        step = checks.whole("step", step, least=0)
        schedule, origin = self._schedule, self._epoch_origin
        if step == 0:
            self._origin = cursor = Cursor(self.epoch)
        elif step == schedule.steps(origin):
            cursor = Cursor(self.epoch + 1)
        else:
            cursor = schedule.seek(origin, step)
            if step < schedule.step(origin):
                self._origin = cursor
        self._move_to(cursor)

    def _move_to(self, cursor: Cursor) -> None:
        self._may_replay = False
        self._position.move_to(cursor)

    def set_epoch(self, epoch: int) -> None:
        """Go to the beginning of an epoch. Loops move on by themselves, so this is seldom needed.

        Args:
            epoch: The epoch. For the current one, a position that was loaded is kept.
        """
        epoch = checks.whole("epoch", epoch, least=0)
        if epoch != self.epoch:
            self._origin = Cursor(epoch)
            self._move_to(self._origin)
        else:
            self._may_replay = False
            self._position.confirm()

    def state_dict(self, *, gather: bool = False) -> dict[str, str]:
        """Return the position after the last batch that was handed over.

        Save it where all ranks have taken the same number of steps. It is one JSON string under one
        key, and is the same on every rank, except for a stream on several lanes.

        Args:
            gather: For such a stream, pass True on every rank. That gives one state, from which no
                rank has to read another's finished shards.

        Example:
            >>> import packhorse as ph
            >>> batches = ph.from_dict({"x": range(6)}).batch(2)
            >>> loader, resumed = (ph.Loader(batches, tensors="numpy") for _ in range(2))
            >>> first = list(loader.take(1))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [batch["x"].tolist() for batch in resumed]
            [[2, 3], [4, 5]]
        """
        now = self._position.now
        skipped = self._skips.dump(self._schedule, now) if self._skips else []
        return self._schedule_class.dump(
            self._pipeline, lambda: self._schedule, now, skipped, gather
        )

    def load_state_dict(
        self, state: Mapping[str, Any], *, allow: Changes = (), remix: bool = False
    ) -> None:
        """Go on from a state. No row is lost or repeated.

        The state may be from another world size, `accumulate` or batch size. One of other data,
        another seed or another shape raises a `StateError` that says what differs.

        Args:
            state: What `state_dict` returned.
            allow: What else may differ, from the next optimiser step on: a mixture's `"weights"`
                and sources, the `"length"` of packs or windows, or files that were `"appended"`.
            remix: Short for `allow=["weights"]`.
        """
        allowed = allowed_changes(allow) | allowed_changes("weights" if remix else ())
        self._lanes, self._origin, skipped = load_state(
            self._pipeline, self._options, state, allowed
        )
        known = self._known_schedule
        if isinstance(self._origin, LegCursor):
            self._schedule_class, self._known_schedule = ChangingSchedule, None
        if skipped or self._skips or (known is not None and known.lanes != self._lanes):
            self._known_schedule = None
        self._skips.load(skipped, self._origin)
        self._move_to(self._origin)

    def stats(self) -> Stats:
        """Whether the model is waiting for data, and what has been handed over and left out."""
        stats = self._tally.stats(self._feed.runner)
        if not self._pipeline.source.info.source_names:
            return stats
        progress, handed = self._position.progress, self._feed.handed
        # Until the next epoch has a batch, the sources' totals are those of the one that has ended.
        if handed is not None and progress == Cursor(handed.epoch + 1):
            progress = handed.stretch, handed.dealt
        sources, note = self._schedule.source_totals(progress)
        return replace(stats, sources=sources, sources_note=note)

    def close(self) -> None:
        """End the workers. The loader keeps its position, and starts them again if it is used."""
        self._feed.close()

    @property
    def sampler(self) -> NoReturn:
        """There is none. Lightning's Trainer looks for one, which is the chance to warn."""
        message = (
            "A Loader has no sampler, as it deals to the ranks itself. Under Lightning's Trainer, "
            "which would cut or replay its epochs, use "
            "packhorse.integrations.lightning.DataModule(batches). Elsewhere, use it as it is."
        )
        warn(message)
        raise AttributeError(message)

    def __getitems__(self, steps: object) -> NoReturn:
        """Refuse a torch DataLoader, which calls this when it is about to batch these batches again."""
        raise PipelineError(
            "A Loader gives whole batches, so it is no dataset for a DataLoader. Loop over it; for "
            "Transformers, use packhorse.integrations.transformers.Trainer."
        )

    def __repr__(self) -> str:
        return f"<Loader: {printable(self._pipeline.source.info.label)}; epoch {self.epoch:,}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known_schedule": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_not_spent(pipeline: Pipeline) -> None:
    """Refuse to run on into a second epoch of a mixture whose sources may not be repeated so often."""
    flow = flow_in(pipeline)
    if flow is not None and isinstance(flow.bottom, MixtureFlow) and flow.bottom.max_epochs:
        raise PipelineError(
            "The mixture's budget is spent, and more steps would begin it again, beyond max_epochs. "
            "Ask for no more steps than len(loader), or raise stop=."
        )


class Controls:
    """The access to a Loader that the adapters for trainers need beyond its public names."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_defaults(
        self, rank: int | None, world_size: int | None, accumulate: int | None, device: Any
    ) -> None:
        """Give the loader the settings that it lacks. It keeps whatever the user has set."""
        loader = self._loader
        ranks = loader._ranks.with_defaults(rank, world_size, accumulate)
        if device is not None and loader._device is None:
            loader.close()
            loader._feed.deliver_by(Delivery(loader._pipeline, loader._tensors, device))
            loader._device = device
        if ranks != loader._ranks:
            loader._ranks, loader._known_schedule = ranks, None

    @property
    def pipeline(self) -> Pipeline:
        """The pipeline whose batches the loader hands over."""
        return self._loader._pipeline

    @property
    def ranks(self) -> RankConfig:
        """The loader's rank, world size and accumulation."""
        return self._loader._ranks

    def replan(self, pipeline: Pipeline) -> Loader:
        """Return a new Loader with the same options, at epoch 0 of another plan of the same rows."""
        old, new = self._loader, copy.copy(self._loader)
        new._pipeline, new._may_replay = pipeline, False
        new._begin(0)
        if old._rank_check is not None:
            new._rank_check = RankCheck(old._rank_check.members)
        return new

    def first_length(self) -> int:
        """Return the number of steps in epoch 0, whatever the position."""
        return self._loader._schedule.steps(Cursor(0))

    @property
    def has_changed(self) -> bool:
        """Whether the loaded state is from an epoch in which the run has changed, or is to change."""
        origin = self._loader._origin
        return isinstance(origin, LegCursor) and not is_epoch_start(origin)

    def cursor(self) -> Cursor:
        """Return the loader's position, far more cheaply than as a state."""
        return self._loader._position.now

    def go_back(self, cursor: Cursor) -> None:
        """Return to a position that ``cursor`` gave, so that the batches since then come again."""
        self._loader._move_to(cursor)
