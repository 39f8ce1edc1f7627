"""Orders for data that is decoded a block at a time, and the lanes that keep ranks apart in it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.plan.keys import derive, words
from packhorse.plan.level import level
from packhorse.plan.order import Order
from packhorse.plan.permutation import Permutation
from packhorse.util.arrays import Ints, offsets_of, runs

OPEN_BLOCKS = 10
WHOLE = 1 << 16
"""A lane's share of a shard is counted in so many parts."""
_NEAR = 50


def lanes_for(world_size: int, blocks: int) -> int:
    """Return the most lanes that have a block each, and as many ranks as each other.

    >>> lanes_for(4, 100), lanes_for(8, 5)
    (4, 4)
    """
    return max(n for n in range(1, max(1, min(world_size, blocks)) + 1) if world_size % n == 0)


def lane_shares(weights: Ints, lane: int, lanes: int) -> list[tuple[int, int, int]]:
    """Return a lane's shards, each with the parts of ``WHOLE`` from and up to which the lane has it.

    The lanes are equal runs of ``weights``. A cut within a fiftieth of a run of the end of a shard is
    moved there.

    >>> lane_shares(np.array([1, 1, 1]), 1, 2)
    [(1, 32768, 65536), (2, 0, 65536)]
    """
    ends = offsets_of(np.maximum(weights, 1))
    total = int(ends[-1])

    def cut(number: int) -> tuple[int, int]:
        shard = int(np.searchsorted(ends, total * number // lanes, side="right")) - 1
        if shard == len(weights):
            return shard, 0
        before = total * number - int(ends[shard]) * lanes
        after = int(ends[shard + 1]) * lanes - total * number
        if min(before, after) * _NEAR <= total:
            return shard + (after < before), 0
        return shard, before * WHOLE // (before + after)

    (first, low), (last, high) = cut(lane), cut(lane + 1)
    shares = [
        (shard, low if shard == first else 0, high if shard == last else WHOLE)
        for shard in range(first, last + 1)
    ]
    return [share for share in shares if share[1] < share[2]]


def in_share(rows: Ints, low: int, high: int) -> Ints:
    """Return which of a shard's rows a share has. They are spread evenly, whatever its length."""
    parts = rows * 40503 % WHOLE  # The golden ratio of WHOLE.
    return np.flatnonzero((low <= parts) & (parts < high))


@dataclass(frozen=True, kw_only=True, eq=False)
class BlockShuffle(Order):
    """A shuffle that keeps only a few blocks open at a time.

    Blocks are permuted, and cut into ``lanes`` runs whose batches of ``size`` come in turn.

    Within a lane, a *turn* is a stretch of rows during which the same ``open_blocks`` blocks are
    open. One is replaced for each turn, and a block's rows are dealt evenly among its turns.

    With ``levelled``, the last batches have the sizes that levelling gives them on a rank a lane, so
    that no rank has to open another's blocks for its last step.
    """

    bounds: Ints
    open_blocks: int
    lanes: int
    size: int
    levelled: bool = False

    @property
    def shuffled(self) -> bool:
        return True

    @property
    def most_open(self) -> int:
        """The number of blocks that a lane may need at a time."""
        return self.open_blocks + 2

    def epoch(self, size: int, epoch: int) -> Callable[[Ints], Ints]:
        key, lanes, batch = derive(self.seed, "blocks", epoch, size), self.lanes, self.size
        order = Permutation(len(self.bounds) - 1, key)(np.arange(len(self.bounds) - 1))
        starts, line = self.bounds[order], offsets_of(np.diff(self.bounds)[order])
        rounds = max(0, size // (lanes * batch) - 1)
        whole, rest = divmod(size - rounds * lanes * batch, batch)
        sizes = [batch] * whole + [rest] * (rest > 0)
        sizes = level(sizes, lanes) if self.levelled else sizes
        tail = np.array(sizes + [0] * (-len(sizes) % lanes), np.int64).reshape(-1, lanes)
        cuts, ends = offsets_of(rounds * batch + tail.sum(axis=0)), offsets_of(tail.reshape(-1))
        before = (np.cumsum(tail, axis=0) - tail).reshape(-1)

        @functools.cache
        def lane_at(number: int) -> _BlockLane:
            within = np.clip(line, cuts[number], cuts[number + 1])
            kept = np.flatnonzero(np.diff(within))
            firsts = (starts + within[:-1] - line[:-1])[kept]
            return _BlockLane(
                firsts, np.diff(within)[kept], self.open_blocks, derive(key, "lane", number)
            )

        def rows_at(positions: Ints) -> Ints:
            batches, offsets = np.divmod(positions, batch)
            places, late = batches // lanes * batch + offsets, batches >= rounds * lanes
            beyond = positions[late] - rounds * lanes * batch
            batches[late] = last = np.searchsorted(ends, beyond, side="right") - 1
            places[late] = rounds * batch + before[last] + beyond - ends[last]
            return _by_group(batches % lanes, places, lambda n, at: lane_at(n)(at))

        return rows_at

    def describe(self) -> dict[str, Any]:
        size = {"batch size": self.size} if self.lanes > 1 else {}
        size |= {"drop_last": False} if self.levelled else {}
        return {"order": "blocks", "seed": self.seed, "open_blocks": self.open_blocks, **size}


def _by_group(groups: Ints, values: Ints, function: Callable[[int, Ints], Ints]) -> Ints:
    """Call ``function`` once for each group with its values, and put the results in their places."""
    order, results = np.argsort(groups, kind="stable"), np.empty(len(values), np.int64)
    for some in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else ():
        results[some] = function(int(groups[some[0]]), values[some])
    return results


class _BlockLane:
    """The function from positions to rows within one lane.

    A *slice* is every n-th row of a block that is open for n turns.
    """

    def __init__(self, firsts: Ints, sizes: Ints, open_blocks: int, key: int) -> None:
        blocks, turns = np.arange(len(sizes)), max(1, len(sizes) - open_blocks + 1)
        opened = np.maximum(0, blocks - open_blocks + 1)
        spans = np.minimum(blocks, turns - 1) - opened + 1
        block, turn = np.repeat(blocks, spans), runs(opened, spans)
        # Which rows fall in which turn changes with the epoch.
        phase = (turn + (words(key, len(sizes)) >> 33).astype(np.int64)[block]) % spans[block]
        order = np.argsort(turn, kind="stable")
        self._firsts, self._steps = (firsts[block] + phase)[order], spans[block][order]
        self._slices = offsets_of((-(-(sizes[block] - phase) // spans[block]))[order])
        self._turns = self._slices[np.searchsorted(turn[order], np.arange(turns + 1))]
        self._key = key

    def __call__(self, positions: Ints) -> Ints:
        turns = np.searchsorted(self._turns, positions, side="right") - 1
        places = _by_group(turns, positions, self._shuffle_turn)
        slices = np.searchsorted(self._slices, places, side="right") - 1
        steps = (places - self._slices[slices]) * self._steps[slices]
        return np.asarray(self._firsts[slices] + steps)

    def _shuffle_turn(self, turn: int, positions: Ints) -> Ints:
        start, stop = self._turns[turn : turn + 2].tolist()
        mixed = Permutation(stop - start, derive(self._key, "turn", turn))(positions - start)
        return np.asarray(start + mixed)
