"""Blocks: runs of rows that are decoded together, such as row groups, shards and scans."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from packhorse.plan.blocks import OPEN_BLOCKS
from packhorse.plan.order import Shuffle
from packhorse.util.arrays import Ints

if TYPE_CHECKING:
    from packhorse.sources.block_source import BlockSource

T = TypeVar("T")


class Blocks(NamedTuple):
    """How a source's rows lie in blocks. The default is for rows that can each be read alone."""

    bounds: Ints | None = None
    """Where each block begins, and where the last ends. None if the rows are in no such order."""
    caches: "tuple[BlockCache[Any], ...]" = ()
    """Where the blocks that were decoded last are kept."""
    packs_by_block: bool = False
    """Whether each block makes so many packs that a rank can pack its own blocks alone."""
    opener: "BlockSource | None" = None
    """The source of the blocks, if the rows are cut from large items such as scans."""

    @property
    def prefetched(self) -> bool:
        """Whether the blocks cost so much to open that a Loader does it ahead of their use."""
        return self.opener is not None and not self.opener.in_place

    def width(self, order: Shuffle) -> int:
        """Return how many blocks a lane has open at a time under a shuffle."""
        if self.opener is not None and order.open_bytes is not None:
            return self.opener.width_within(order.open_bytes, order.open_blocks)
        return order.open_blocks or OPEN_BLOCKS

    def keep_open(self, blocks: int) -> None:
        """Make room in the caches, so that reading from so many blocks in turn decodes each once."""
        for cache in self.caches:
            cache.room = max(cache.room, blocks)


def by_block(bounds: Ints, rows: Ints) -> tuple[list[tuple[int, Ints]], Ints]:
    """Group some rows by block, and return the groups with the index that restores the rows' order.

    Each group is a block's number, and its rows counted from the block's first.

    >>> by_block(np.array([0, 10, 20, 30]), np.array([25, 3, 21]))
    ([(0, array([3])), (2, array([1, 5]))], array([2, 0, 1]))
    """
    order = np.argsort(rows, kind="stable")
    ascending = rows[order]
    blocks = np.searchsorted(bounds, ascending, "right") - 1
    within = ascending - bounds[blocks]
    cuts = [0, *(np.flatnonzero(blocks[1:] != blocks[:-1]) + 1).tolist(), len(rows)]
    found = [(blocks.item(a), within[a:b]) for a, b in pairwise(cuts) if a < b]
    return found, np.argsort(order)


class BlockCache(Generic[T]):
    """A cache of the ``room`` decoded blocks that were used last.

    Threads that want the same block wait for a single decode. A pickle is empty.
    """

    def __init__(self, room: int) -> None:
        self.room = room
        self._open: OrderedDict[Hashable, Future[T]] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self.room,)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._open

    def get(self, key: Hashable, decode: Callable[[], T]) -> T:
        """Return a block from the cache, or decode it now and keep it."""
        with self._lock:
            mine = None
            if (future := self._open.get(key)) is None:
                future = mine = self._open[key] = Future()
            self._open.move_to_end(key)
            while len(self._open) > self.room:
                self._open.popitem(last=False)
        if mine is not None:
            try:
                mine.set_result(decode())
            except BaseException as error:
                with self._lock:
                    self._open.pop(key, None)
                mine.set_exception(error)
        return future.result()

    def at_hand(self) -> dict[Any, T]:
        """Return the blocks whose decoding has finished, by their keys."""
        with self._lock:
            return {k: f.result() for k, f in self._open.items() if f.done() and not f.exception()}

    def clear(self) -> None:
        """Let go of every block."""
        with self._lock:
            self._open.clear()
