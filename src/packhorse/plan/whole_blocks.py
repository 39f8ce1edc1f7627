"""Batches for evaluation that keep each block on one rank."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.plan.batchers import Batcher
from packhorse.plan.overflow import LeftOut
from packhorse.plan.plan import BucketPlan, Plan
from packhorse.util.arrays import Ints, offsets_of, runs


@dataclass(frozen=True, kw_only=True, eq=False)
class WholeBlocks(Batcher):
    """The batcher that gives each rank whole blocks in order, and empty batches once it has run out.

    The largest blocks are dealt first, each to the rank that has the fewest rows.
    """

    window: int = 2**62
    bounds: Ints
    size: int
    ranks: int = 1

    @cached_property
    def shares(self) -> list[Ints]:
        """The rows of each rank."""
        sizes = np.diff(self.bounds)
        loads, owners = [(0, rank) for rank in range(self.ranks)], np.empty(len(sizes), np.int64)
        for block in np.argsort(-sizes, kind="stable").tolist():
            load, owners[block] = loads[0]
            heapq.heapreplace(loads, (load + int(sizes[block]), loads[0][1]))
        order = np.argsort(owners, kind="stable")
        ends = np.cumsum([load for load, _ in sorted(loads, key=lambda each: each[1])])
        return np.split(runs(self.bounds[order], sizes[order]), ends[:-1])

    def plan(
        self, drawn: Plan, lengths_of: Callable[[Ints], Ints], key: int | None
    ) -> tuple[Plan, LeftOut]:
        counts = np.array([len(share) for share in self.shares])
        starts = np.arange(0, counts.max(), self.size)[:, None]
        sizes = (counts - starts).clip(0, self.size).reshape(-1)
        places = runs((offsets_of(counts)[:-1] + starts).reshape(-1), sizes)
        rows = np.concatenate(self.shares)[places]
        return BucketPlan(drawn.rows[rows], drawn.draws[rows], offsets_of(sizes)), Counter()

    def count(self, rows: int) -> int | None:
        return None

    def describe(self) -> dict[str, Any]:
        return {"units": "batches of whole scans", "batch size": self.size}
