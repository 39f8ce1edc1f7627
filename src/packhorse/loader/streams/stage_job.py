"""Running a stream's maps and filters on the same kinds of workers as batches."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from packhorse.sources.visit import Trace
from packhorse.streams.base import WorkMap, run_inline
from packhorse.streams.stages import Evaluate, StageWork
from packhorse.workers.job import Job
from packhorse.workers.runner import Runner, WorkerSettings


@dataclass(frozen=True)
class _StageJob(Job):
    """The job that passes one piece of a stream through its stages."""

    work: StageWork

    @property
    def user_code(self) -> bool:
        return self.work.user_code

    @property
    def suits_threads(self) -> bool:
        return not self.user_code

    def __call__(self, item: Any, trace: Trace) -> Any:
        return self.work(item, trace)

    def describe_item(self, item: Any, draw: int) -> str:
        rows, _, draws = item
        return str(rows.place(int((draws == draw).argmax()))) + (" or after" if draw < 0 else "")

    def comparable_part(self, result: Any) -> Any:
        rows = result[0]
        rows.bind(self.work.datasets)
        return rows.data, rows.row_origins.numbers


def stage_runner(settings: WorkerSettings, threads: bool = False) -> WorkMap:
    """Return the function with which a stream runs its stages under a loader's settings.

    With ``threads``, stages without the user's code that decode images get workers too.
    """
    return partial(_run, settings, threads)


def _run(
    settings: WorkerSettings, threads: bool, work: StageWork, items: Iterator[Any]
) -> Generator[Any, None, None]:
    threads = threads and all(isinstance(stage, Evaluate) for stage in work.stages)
    if not (work.user_code or threads):  # A tokenizer has threads of its own.
        yield from run_inline(work, items)
        return
    runner = Runner(_StageJob(work), replace(settings, depth=16 if work.user_code else 2))
    try:
        for _, (rows, skipped) in runner.run(items):
            rows.bind(work.datasets)
            yield rows, skipped
    finally:
        runner.stop()
