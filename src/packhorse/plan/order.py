"""Orders: which row stands at each position of an epoch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from packhorse.plan.keys import derive
from packhorse.plan.permutation import Permutation
from packhorse.util.arrays import Ints


@dataclass(frozen=True)
class Order:
    """The order that leaves the rows as they lie in every epoch, and the base of the others."""

    seed: int = 0
    lanes: int | None = field(default=None, kw_only=True)
    """How many runs of blocks or shards the ranks read apart, if that is not left to the Loader."""

    @property
    def shuffled(self) -> bool:
        """Whether the order changes from epoch to epoch."""
        return False

    def length(self, rows: int) -> int:
        """Return how many positions an epoch over so many rows has."""
        return rows

    def epoch(self, size: int, epoch: int) -> Callable[[Ints], Ints]:
        """Return the function from positions to rows for one epoch of ``size`` rows."""
        return lambda positions: positions

    def describe(self) -> dict[str, Any]:
        """Return the settings that a loader state must agree with."""
        return {"order": "none"}


@dataclass(frozen=True)
class AppliedShuffle(Order):
    """The order of rows that come shuffled already, as those of a mixture do."""

    @property
    def shuffled(self) -> bool:
        return True


@dataclass(frozen=True)
class Shuffle(Order):
    """The order that is a new permutation of the rows in each epoch.

    ``prearranged`` says that the rows already lie in the order of epoch 0, as they do in a subset
    that was taken after the shuffle. The rest is for streams, and for data in blocks.
    """

    prearranged: bool = False
    buffer: int | None = None
    open_blocks: int | None = None
    open_bytes: int | None = None

    @property
    def shuffled(self) -> bool:
        return True

    def permutation(self, size: int, epoch: int) -> Permutation:
        """Return the permutation of one epoch."""
        return Permutation(size, derive(self.seed, "shuffle", epoch, size))

    def epoch(self, size: int, epoch: int) -> Callable[[Ints], Ints]:
        if epoch == 0 and self.prearranged:
            return super().epoch(size, epoch)
        return self.permutation(size, epoch)

    def describe(self) -> dict[str, Any]:
        name = "shuffle, then subset" if self.prearranged else "shuffle"
        return {"order": name, "seed": self.seed}
