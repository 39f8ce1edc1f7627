"""Rows that are cut from large items. Each item is a block, which a Loader opens ahead of its use."""

from abc import abstractmethod
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.messages import byte_size
from packhorse.plan.order import Shuffle
from packhorse.sources.base import Source
from packhorse.sources.recent import Recent
from packhorse.sources.selected import Selected
from packhorse.sources.visit import Trace, Visit
from packhorse.util.arrays import Ints

_MOST_OPEN = 32
"""Under a limit in bytes. More would delay the first batch, and mix little better."""


class Unopened(DataError):
    """A block that has failed, and whose rows are to be skipped. The message names it."""


class Cut(Source):
    """Block ``b`` has rows ``bounds[b] .. bounds[b + 1]``, and takes about ``weights[b]`` bytes."""

    most_rows = 16

    def __init__(self, bounds: Ints, weights: Ints) -> None:
        self.bounds, self._ends = bounds, bounds[1:]
        self.weights = weights
        self.recent: Recent[Any] = Recent(1)
        """For the reads that no Loader has planned."""
        self.drew = False
        """Whether the code that opens a block has been seen to draw from a global generator."""

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def blocks(self) -> Ints:
        return self.bounds

    def blocks_of(self, rows: Ints) -> Ints:
        """The block of each row."""
        return self._ends.searchsorted(rows, "right")

    def keep_open(self, blocks: int) -> None:
        self.recent.room = max(self.recent.room, blocks)

    @abstractmethod
    def open(self, block: int, seed: int, epoch: int, trace: Trace) -> Any:
        """A decoded block. It has ``nbytes``, can be pickled, and is never written to."""

    @abstractmethod
    def block_name(self, block: int) -> str:
        """A block, for an error message."""

    @abstractmethod
    def check_one_shape(self, blocks: Ints) -> None:
        """Refuse blocks whose rows are known to be too unlike to be stacked."""

    def opened(self, blocks: list[int], visit: Visit) -> list[Any]:
        """Some blocks, as the Loader has lent them, or else as they are decoded now."""
        trace = visit.trace
        lent = {} if trace is None or trace.lent is None else trace.lent
        found = [lent[b].value if b in lent else self._recent(b, visit) for b in blocks]
        if Unopened in map(type, found):
            raise next(each for each in found if type(each) is Unopened).with_traceback(None)
        return found

    def _recent(self, block: int, visit: Visit) -> Any:
        varies = self.drew or any(call.random for call in self.calls)
        key = (block, visit.seed, visit.epoch) if varies else block
        alone = Trace(alone=visit.trace is None or visit.trace.alone)
        return self.recent.get(key, lambda: self.open(block, visit.seed, visit.epoch, alone))

    def width(self, order: Shuffle) -> int:
        if order.open_bytes is None:
            return super().width(order)
        largest = int(self.weights.max(initial=1))
        if (room := order.open_bytes // largest) < 1:
            raise PipelineError(
                f"open_bytes is {byte_size(order.open_bytes)}, and the largest scan takes "
                f"{byte_size(largest)}. Raise it."
            )
        # A quarter of the room is for reading ahead.
        return min(order.open_blocks or _MOST_OPEN, max(1, room - -(-room // 4)))


class Regrouped(Selected):
    """Rows that a selection has taken out of their blocks' order, put back in it for a shuffle."""

    def __init__(self, inner: Source, root: Cut) -> None:
        blocks = root.blocks_of(inner.numbers(np.arange(len(inner))))
        order = np.argsort(blocks, kind="stable")
        super().__init__(inner, order)
        self.blocks = np.flatnonzero(np.diff(blocks[order], prepend=-1, append=-1))


def in_blocks(source: Source) -> Source:
    """The same rows, in an order in which those of a block are together."""
    root = source.root
    return Regrouped(source, root) if isinstance(root, Cut) and source.blocks is None else source


def blocks_under(source: Source, root: Cut) -> Ints:
    """The block of each row of a source that began with ``root``."""
    return root.blocks_of(source.numbers(np.arange(len(source))))
