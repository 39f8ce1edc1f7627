"""Rows that are cut from large items. Each item is a block, which a Loader opens ahead of its use."""

import copy
from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.messages import byte_size
from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.blocks import BlockCache, Blocks
from packhorse.sources.operators import before_operators, rebased
from packhorse.sources.root import Root
from packhorse.sources.selected import Selected
from packhorse.sources.visit import Trace, Visit
from packhorse.util.arrays import Ints

_MOST_OPEN = 32
"""Under a limit in bytes. More would delay the first batch, and mix little better."""


class BlockError(DataError):
    """The error of a block that could not be opened, and whose rows are to be skipped."""


class BlockSource(Root):
    """A source whose rows are cut from large items, such as the slices of scans.

    Block ``b`` has rows ``bounds[b] .. bounds[b + 1]``, and takes about ``weights[b]`` bytes.
    """

    random = False
    """Whether the rows are cut at other places in each epoch."""
    at_each_visit = False
    """Whether those places change with each visit of a row, as it may come many times an epoch."""

    def __init__(self, bounds: Ints, weights: Ints, in_place: bool) -> None:
        self.in_place = in_place
        """Whether opening a block costs nothing, so that all stay open and rows come in any order."""
        self.bounds, self._ends = bounds, bounds[1:]
        self.weights = weights
        self.recent: BlockCache[Any] = BlockCache(len(weights) if in_place else 1)
        """For the reads that no Loader has planned."""
        self.drew = False
        """Whether the code that opens a block has been seen to draw from a global generator."""

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def blocks(self) -> Blocks:
        return Blocks(None if self.in_place else self.bounds, (self.recent,), opener=self)

    def blocks_of(self, rows: Ints) -> Ints:
        """Return the block of each of some rows."""
        return self._ends.searchsorted(rows, "right")

    @abstractmethod
    def open(self, block: int, seed: int, epoch: int, trace: Trace) -> Any:
        """Decode one block. The result has ``nbytes``, can be pickled, and is never written to."""

    @abstractmethod
    def block_name(self, block: int) -> str:
        """Name a block for an error message."""

    @abstractmethod
    def check_one_shape(self, blocks: Ints) -> None:
        """Refuse blocks whose rows are known to be too unlike to be stacked."""

    def opened(self, blocks: list[int], visit: Visit) -> list[Any]:
        """Return some blocks: those that the Loader has opened for this batch, or else decoded now."""
        trace = visit.trace
        lent = {} if trace is None or trace.opened_blocks is None else trace.opened_blocks
        found = [lent[b].value if b in lent else self._recent(b, visit) for b in blocks]
        if BlockError in map(type, found):
            raise next(each for each in found if type(each) is BlockError).with_traceback(None)
        return found

    def _recent(self, block: int, visit: Visit) -> Any:
        varies = self.drew or self.info.random
        key = (block, visit.seed, visit.epoch) if varies else block
        alone = Trace(owns_generators=visit.trace is None or visit.trace.owns_generators)
        return self.recent.get(key, lambda: self.open(block, visit.seed, visit.epoch, alone))

    def width_within(self, open_bytes: int, most: int | None) -> int:
        """Return how many blocks a lane can have open in so much memory."""
        largest = int(self.weights.max(initial=1))
        if (room := open_bytes // largest) < 1:
            raise PipelineError(
                f"open_bytes is {byte_size(open_bytes)}, and the largest scan takes "
                f"{byte_size(largest)}. Raise it."
            )
        # A quarter of the room is for reading ahead.
        return min(most or _MOST_OPEN, max(1, room - -(-room // 4)))


class Regrouped(Selected):
    """Rows that a selection has taken out of their blocks' order, put back in it for a shuffle."""

    def __init__(self, inner: Source, opener: BlockSource) -> None:
        blocks = blocks_under(inner, opener)
        order = np.argsort(blocks, kind="stable")
        super().__init__(inner, order)
        self._bounds = np.flatnonzero(np.diff(blocks[order], prepend=-1, append=-1))

    @cached_property
    def info(self) -> SourceInfo:
        return self.inner.info


def in_blocks(source: Source) -> Source:
    """Return the same rows in an order in which those of a block are together."""
    bounds, opener = source.blocks.bounds, source.blocks.opener
    return Regrouped(source, opener) if opener is not None and bounds is None else source


def blocks_under(source: Source, opener: BlockSource) -> Ints:
    """Return the block of each row of a source that began with ``opener``."""
    return opener.blocks_of(source.provenance.numbers(np.arange(len(source))))


def is_redrawn(source: Source) -> bool:
    """Return whether the rows are cut at other places in each epoch, as random patches are."""
    return (opener := source.blocks.opener) is not None and opener.random


def redrawn_at_each_visit(source: Source) -> Source:
    """Return the same rows for an order that may repeat them. Random patches then don't repeat."""
    opener = source.blocks.opener
    if opener is None or not opener.random or opener is not before_operators(source):
        return source
    fresh = copy.copy(opener)
    fresh.at_each_visit, fresh.recent = True, BlockCache(opener.recent.room)
    return rebased(source, fresh)


def check_repeatable(source: Source, call: str) -> None:
    """Refuse several passes in one epoch over blocks that a random map makes once for each epoch."""
    if (opener := source.blocks.opener) is not None and opener.info.random:
        raise PipelineError(
            f"A random map before the cut is drawn once an epoch, so {call} would give one draw "
            "again and again. Put the map after the cut, or count steps with loader.take(steps)."
        )
