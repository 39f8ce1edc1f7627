"""The Job, which is work that a worker can do, and the Pool, which is workers that do it."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from packhorse.errors import WorkerError
from packhorse.sources.randomness import OwnGenerators
from packhorse.sources.visit import Trace
from packhorse.workers.reach import Reach

OWN_STATE = (
    "the code keeps a state of its own, such as a counter, and each process would have a copy"
)


class Job(ABC):
    """A function from items to results that can be run by a worker."""

    remedy = 'pass workers=0, or executor="threads" if the code is thread-safe'
    """What else to do if processes can't run it."""
    for_device = False
    """Whether the results go to an accelerator."""

    @property
    @abstractmethod
    def user_code(self) -> bool:
        """Whether the job runs code of the user's, which may not be safe on threads."""

    @property
    def suits_threads(self) -> bool:
        """Whether its work is outside the GIL, so that threads pay however large its results are."""
        return False

    @property
    def has_few_items(self) -> bool:
        """Whether items are few and long, as scans are, so that one slow item is cause for workers."""
        return False

    @property
    def repeatable(self) -> bool:
        """Whether an item must give the same result when it is made again."""
        return True

    @cached_property
    def generators(self) -> OwnGenerators:
        """The user's own generators. A job that draws from them unseeded has to stay inline."""
        return OwnGenerators(Reach(self).generators if self.user_code else [])

    def forget_generators(self) -> None:
        """Have the user's generators looked for again when they are next needed."""
        vars(self).pop("generators", None)

    @abstractmethod
    def __call__(self, item: Any, trace: Trace) -> Any:
        """Return the result for one item."""

    @abstractmethod
    def describe_item(self, item: Any, draw: int) -> str:
        """Name an item's row at ``draw`` for an error message, or all its rows for -1."""

    def start_worker(self, worker: int, workers: int) -> None:  # noqa: B027
        """Set up a worker process, before its first item. This must not run the user's code."""

    def worker_for(self, item: Any) -> int | None:
        """Return the worker that must take an item, or None if any may."""
        return None

    def ends_epoch(self, item: Any) -> bool:
        """Return whether the user's loop ends with an item, so that the program may change after it."""
        return False

    def has_skipped_rows(self, result: Any) -> bool:
        """Return whether rows have failed and were left out of a result."""
        return False

    def comparable_part(self, result: Any) -> Any:
        """Return the part of a result that must be the same wherever it is made."""
        return result


@dataclass(slots=True, eq=False)
class Ticket:
    """An item that a pool has been given, and in time its result or its error."""

    item: Any
    done: bool = False
    result: Any = None
    error: BaseException | None = None
    deaths: int = 0
    pool: Any = None
    """For a ticket from ``Runner.submit``, the pool that has it."""
    generation: int = 0
    """Which of the Runner's copies of the user's program the item was given to."""


class Pool(ABC):
    """Workers that run one job. Only the thread that drives the pool may call it."""

    name: str

    def __init__(self, job: Job, size: int) -> None:
        self.job = job
        self.size = size
        self.replaced = 0
        self.owner = os.getpid()

    def renew(self) -> bool:
        """Have later items see the user's program as it is now, and return whether tickets are void."""
        return self.job.user_code

    def pause(self) -> None:  # noqa: B027
        """Note that no item is under way, and that ``renew`` will come before the next."""

    def find_change(self, *, thorough: bool) -> str | None:
        """Name what has changed in the user's program, if the workers still have it as it was.

        Large arrays and containers are compared only now and then, unless it is ``thorough``. Results
        have been used meanwhile, so a change in one of them raises.
        """
        return None

    def recover(self) -> None:  # noqa: B027
        """Replace workers that will never give their result. This is called while one is late."""

    @abstractmethod
    def submit(self, item: Any) -> Ticket:
        """Hand an item to a worker."""

    @abstractmethod
    def collect(self, seconds: float) -> None:
        """Take in what the workers have finished, waiting so long at most for the first."""

    @abstractmethod
    def blocking_item(self, ticket: Ticket) -> tuple[Ticket, int] | None:
        """Return the ticket that holds another up and its draw, or None while its worker starts."""

    @abstractmethod
    def close(self) -> None:
        """End the workers now."""


class WorkersUnavailable(WorkerError):
    """The error for a job that can't be run in a worker process."""
