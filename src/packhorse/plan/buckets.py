"""Buckets: batches of rows of similar length. A window costs two sorts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.plan.batchers import Batcher
from packhorse.plan.keys import derive, words
from packhorse.plan.overflow import LeftOut
from packhorse.plan.permutation import Permutation
from packhorse.plan.plan import BucketPlan, Plan
from packhorse.util.arrays import Ints, offsets_of, runs
from packhorse.util.jit import kernel

_FINE = 1 << 10
"""Jitter is counted in this many steps to a batch."""


@dataclass(frozen=True, kw_only=True)
class Bucketer(Batcher):
    """The batcher whose unit is a batch of at most ``size`` rows, and ``max_tokens`` cells once padded.

    A row is padded to a ``multiple``, and cut to ``widest``. When shuffled, it may move ``jitter``
    batches from its sorted place. Without ``sort``, the rows keep their order.
    """

    size: int | None
    max_tokens: int | None
    jitter: float
    multiple: int = 1
    widest: int | None = None
    drop_last: bool = False
    sort: bool = True

    def widths(self, lengths: Ints) -> Ints:
        """Return the width of a padded batch whose longest row has each of these lengths."""
        padded: Ints = -(-np.maximum(lengths, 1) // self.multiple) * self.multiple
        return padded if self.widest is None else np.minimum(padded, self.widest)

    def plan(
        self, drawn: Plan, lengths_of: Callable[[Ints], Ints], key: int | None
    ) -> tuple[Plan, LeftOut]:
        drawn, left_out = super().plan(drawn, lengths_of, key)
        lengths = lengths_of(drawn.rows)
        if self.drop_last and self.size is not None and self.max_tokens is None:
            # Before the sort, or it would always be the longest rows that are never seen.
            kept = len(drawn) - len(drawn) % self.size
            left_out.update(
                dropped_rows=len(drawn) - kept, dropped_tokens=int(lengths[kept:].sum())
            )
            lengths = lengths[:kept]
        order = np.argsort(lengths, kind="stable") if self.sort else np.arange(len(lengths))
        key = key if self.sort else None
        if key is not None and self.jitter:
            order = order[self._jitter_order(self.widths(lengths[order]), key)]
        if self.max_tokens is None:
            bounds = np.append(np.arange(0, len(order), self.size), len(order))
        else:
            bounds = _fill(self.widths(lengths[order]), self.size or len(order), self.max_tokens)
        if key is not None:
            turns = Permutation(len(bounds) - 1, key)(np.arange(len(bounds) - 1))
            sizes = np.diff(bounds)[turns]
            order, bounds = order[runs(bounds[turns], sizes)], offsets_of(sizes)
        return BucketPlan(drawn.rows[order], drawn.draws[order], bounds), left_out

    def _jitter_order(self, widths: Ints, key: int) -> Ints:
        """Return a new order of sorted rows, each delayed by a random share of its batch's size."""
        room = np.full(len(widths), min(self.size or len(widths), len(widths)))
        if self.max_tokens is not None:
            room = np.minimum(room, np.maximum(1, self.max_tokens // widths))
        shares = (words(derive(key, "jitter"), len(widths)) >> 54).astype(np.int64)
        delays = shares * room * round(self.jitter * _FINE) // _FINE
        return np.argsort(np.arange(len(widths)) * _FINE + delays, kind="stable")

    def count(self, rows: int) -> int | None:
        return None

    def describe(self) -> dict[str, Any]:
        settings = {
            "units": "buckets",
            "bucket size": self.size,
            "max_tokens": self.max_tokens,
            "jitter": str(self.jitter),
            "pad_to": self.max_tokens and self.multiple,
            "max_length": self.max_tokens and self.widest,
            "drop_last": self.drop_last,
            "sorted": None if self.sort else False,
        }
        return super().describe() | {k: v for k, v in settings.items() if v is not None}


@kernel
def _fill(widths: Ints, size: int, cells: int) -> Ints:
    """Begin a new batch whenever the next row would take this one past either limit."""
    bounds = np.zeros(len(widths) + 1, np.int64)
    batches = rows = widest = 0
    for i in range(len(widths)):
        rows, widest = rows + 1, max(widest, widths[i])
        if i == 0 or rows > size or rows * widest > cells:
            batches, rows, widest = batches + 1, 1, widths[i]
        bounds[batches] = i + 1
    return bounds[: batches + 1]
