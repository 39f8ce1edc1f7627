"""The batches that are under way, which outlast any one loop over them."""

import os
from collections.abc import Generator, Iterable
from typing import Any

from packhorse.collate.base import Collated
from packhorse.loader.deliver import Delivery
from packhorse.loader.schedule import Schedule
from packhorse.loader.tasks import Task
from packhorse.plan.deal import Cursor
from packhorse.workers.runner import Runner


class Feed:
    """Runs on over the ends of epochs. A loop that begins where the last one ended goes on with it."""

    def __init__(self, runner: Runner, delivery: Delivery) -> None:
        self.runner = runner
        self.delivery = delivery
        self.reader: object = None
        """The loop that has the feed."""
        self.latest: Task | None = None
        self.handed: Task | None = None
        self.holes: Iterable[int] = ()
        """The last batch that the caller got, and the draws that were left out of it."""
        self._schedule: Schedule | None = None
        self._owner = os.getpid()
        self._batches: Generator[tuple[Task, Collated, Any], None, None] | None = None

    def open(
        self, reader: object, schedule: Schedule, cursor: Cursor
    ) -> Generator[tuple[Task, Collated, Any], None, None]:
        """The batches from a cursor on."""
        latest = self.latest
        there = latest is not None and latest.stretch.cursor(latest.dealt) == cursor
        if cursor.unit + cursor.units == 0:
            self.runner.job.forget_generators()
        self.runner.begin_loop()
        # In a fork, the threads that were reading ahead are gone.
        forked, self._owner = self._owner != os.getpid(), os.getpid()
        if self._batches is None or schedule is not self._schedule or not there or forked:
            self._drop()
            self._batches = self.delivery.all(schedule.made(self.runner, cursor))
        self.reader, self._schedule = reader, schedule
        return self._batches

    def _drop(self) -> None:
        batches, self._batches, self.reader, self.latest = self._batches, None, None, None
        if batches is not None and not batches.gi_running:  # type: ignore[attr-defined]
            batches.close()

    def close(self) -> None:
        """Drop what is under way, and end the workers."""
        self._drop()
        self.runner.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return Feed, (self.runner, self.delivery)
