"""Batchers that keep rows together or apart: copies of one row, and rows that share a key."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packhorse.plan.batchers import Batcher, KeptRows
from packhorse.plan.buckets import Bucketer
from packhorse.plan.keys import Words
from packhorse.plan.overflow import LeftOut
from packhorse.plan.permutation import Permutation
from packhorse.plan.plan import BucketPlan, Plan
from packhorse.util.arrays import Ints, offsets_of, runs
from packhorse.util.jit import kernel


@dataclass(frozen=True, kw_only=True)
class Repeater(Batcher):
    """The batcher that makes ``times`` units of each row, for copies that fill several batches."""

    times: int

    def plan(
        self, drawn: Plan, lengths_of: Callable[[Ints], Ints], key: int | None
    ) -> tuple[Plan, LeftOut]:
        plan, left_out = super().plan(drawn, lengths_of, key)
        return plan.repeated(self.times), left_out

    def count(self, rows: int) -> int | None:
        return None

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"batches of each row": self.times}


@dataclass(frozen=True, kw_only=True)
class UniqueBatcher(Bucketer):
    """The batcher whose unit is a batch of up to ``size`` rows, of which no two share a key.

    ``keys`` has a hash for each row and each of the ``columns``, and 0 for a missing value. A row
    waits for the first batch that has room after the last with one of its keys. Without ``sort``, no
    row overtakes another, so a batch ends where a key comes again.
    """

    columns: tuple[str, ...]
    keys: Words | None = field(default=None, compare=False)
    """A stream finds them for each window."""
    digest: str | None = None

    def plan(
        self, drawn: Plan, lengths_of: Callable[[Ints], Ints], key: int | None
    ) -> tuple[Plan, LeftOut]:
        drawn, left_out = Batcher.plan(self, drawn, lengths_of, key)
        return self._batches(drawn, left_out, key)

    def plan_fitted(self, drawn: Plan, fit: KeptRows, key: int | None) -> tuple[Plan, LeftOut]:
        return self._batches(drawn.only(fit.kept), fit.left_out.copy(), key)

    def _batches(self, drawn: Plan, left_out: LeftOut, key: int | None) -> tuple[Plan, LeftOut]:
        assert self.keys is not None
        assert self.size is not None
        keys = self.keys[drawn.rows]
        codes = np.unique(keys, return_inverse=True)[1].reshape(keys.shape)
        batches = _first_fit(np.where(keys == 0, -1, codes), self.size, self.sort)
        order, sizes = np.argsort(batches, kind="stable"), np.bincount(batches)
        turns = np.arange(len(sizes))
        if key is not None and self.sort:  # Otherwise the short batches would all come last.
            turns = Permutation(len(sizes), key)(turns)
        if self.drop_last:
            turns = turns[sizes[turns] == self.size]
            left_out.update(dropped_rows=len(drawn) - len(turns) * self.size)
        order = order[runs(offsets_of(sizes)[turns], sizes[turns])]
        return BucketPlan(drawn.rows[order], drawn.draws[order], offsets_of(sizes[turns])), left_out

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"unique": " ".join(self.columns), "keys": self.digest or ""}


@kernel
def _first_fit(codes: Ints, size: int, overtake: bool) -> Ints:
    """Return each row's batch. ``codes`` numbers the keys of each row, with -1 for a missing one."""
    batches, filled = np.empty(len(codes), np.int64), np.zeros(len(codes) + 1, np.int64)
    # For each key, the batch after its last; and for each batch, one from it on that may have room.
    free, onward, latest = np.zeros(codes.size, np.int64), np.arange(len(codes) + 1), 0
    for row in range(len(codes)):
        batch = 0 if overtake else latest
        for code in codes[row]:
            if code >= 0:
                batch = max(batch, free[code])
        while onward[batch] != batch:
            onward[batch] = onward[onward[batch]]
            batch = onward[batch]
        batches[row] = latest = batch
        filled[batch] += 1
        onward[batch] += filled[batch] == size
        for code in codes[row]:
            if code >= 0:
                free[code] = batch + 1
    return batches
