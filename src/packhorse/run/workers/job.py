"""What an executor runs, and what a pool of workers offers."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from packhorse.columns import Trace
from packhorse.errors import WorkerError


class Job(ABC):
    """A function from items to results that can be sent to a worker."""

    remedy = 'pass executor="threads" if the code is thread-safe'
    """What else to do if it can't be sent."""

    @property
    @abstractmethod
    def user_code(self) -> bool:
        """Whether it runs code of the user's, which may not be safe on threads."""

    @abstractmethod
    def __call__(self, item: Any, trace: Trace) -> Any:
        """The result for one item."""

    @abstractmethod
    def where(self, item: Any, draw: int) -> str:
        """The row of an item that ``Trace.mark`` names, or all its rows for -1."""

    def begin(self, worker: int, workers: int) -> None:  # noqa: B027
        """Called in each worker process, before its first item. It must not run user code."""

    def owner(self, item: Any) -> int | None:
        """The worker that must take an item, if it matters."""
        return None

    def essence(self, result: Any) -> Any:
        """The part of a result that must be the same wherever it is made."""
        return result


@dataclass(slots=True, eq=False)
class Ticket:
    """An item that a pool has been given."""

    item: Any
    done: bool = False
    result: Any = None
    error: BaseException | None = None
    deaths: int = 0
    pool: Any = None
    """For one from ``Runner.submit``, the pool that has it."""


class Pool(ABC):
    """Workers that run one job. Only the thread that drives the pool may call it."""

    name: str

    def __init__(self, job: Job, size: int) -> None:
        self.job = job
        self.size = size
        self.replaced = 0
        self.owner = os.getpid()

    def is_stale(self) -> bool:
        """Whether the job has changed here since the workers were given their copies of it."""
        return False

    def replace_job(self, job: Job) -> None:
        """Have the items that are submitted from now on run by another job."""
        self.job = job

    @abstractmethod
    def submit(self, item: Any) -> Ticket:
        """Hand an item to a worker."""

    @abstractmethod
    def collect(self, seconds: float) -> None:
        """Take in what the workers have finished, waiting so long at most for the first."""

    @abstractmethod
    def at_work(self, ticket: Ticket) -> tuple[Ticket, int] | None:
        """What holds a ticket up, and the draw that it is at. None while its worker is starting."""

    @abstractmethod
    def close(self) -> None:
        """End the workers now."""


class Unavailable(WorkerError):
    """The job can't be run in a worker process."""
