"""Batchers: one window of rows and their costs to a Plan."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from packhorse.arrays import Ints, offsets_of, runs
from packhorse.plan.packers import METHODS
from packhorse.plan.permutation import Permutation
from packhorse.plan.plan import PackPlan, Plan

WINDOW = 1 << 16
OVERFLOWS = ("split", "truncate", "drop", "error")

LeftOut: TypeAlias = Counter[str]
"""Counts of ``dropped_rows``, ``truncated_rows``, ``empty_rows`` and ``dropped_tokens``."""


@dataclass(frozen=True, kw_only=True)
class Batcher:
    """Every row is a unit, unless it is longer than ``limit``. Other batchers derive from it."""

    window: int = WINDOW
    limit: int | None = None

    def plan(
        self, drawn: Plan, lengths_of: Callable[[Ints], Ints], key: int | None
    ) -> tuple[Plan, LeftOut]:
        """Plan the rows of one window. ``key`` seeds it, and is None for unshuffled data."""
        if self.limit is None:
            return drawn, Counter()
        lengths = lengths_of(drawn.rows)
        long = lengths > self.limit
        dropped = Counter(dropped_rows=int(long.sum()), dropped_tokens=int(lengths[long].sum()))
        return drawn.only(~long), dropped

    def count(self, rows: int) -> int | None:
        """How many units so many rows make, where that is known without planning them."""
        return rows if self.limit is None else None

    def describe(self) -> dict[str, Any]:
        """What a loader state must agree with."""
        limit = {} if self.limit is None else {"longest row": self.limit}
        return {"units": "rows", "planning window": self.window, **limit}


@dataclass(frozen=True, kw_only=True)
class Packer(Batcher):
    """Documents fill packs of ``length`` tokens. Each piece of a split document is a document."""

    length: int
    method: str
    overflow: str

    def plan(
        self, drawn: Plan, lengths_of: Callable[[Ints], Ints], key: int | None
    ) -> tuple[Plan, LeftOut]:
        documents, starts, lengths, left_out = self._pieces(lengths_of(drawn.rows))
        packs = METHODS[self.method](lengths, self.length)
        items, bounds = packs.items, packs.bounds
        if key is not None and self.method != "greedy":
            # Otherwise each window would run from the longest documents to the shortest.
            order = Permutation(len(packs), key)(np.arange(len(packs)))
            sizes = np.diff(bounds)[order]
            items, bounds = items[runs(bounds[order], sizes)], offsets_of(sizes)
        documents = documents[items]
        rows, draws = drawn.rows[documents], drawn.draws[documents]
        return PackPlan(rows, draws, starts[items], lengths[items], bounds), left_out

    def _pieces(self, lengths: Ints) -> tuple[Ints, Ints, Ints, LeftOut]:
        """The document, start and length of each piece that is to be packed."""
        left_out = Counter(empty_rows=int(np.count_nonzero(lengths == 0)))
        long = lengths > self.length
        if self.overflow == "split":
            pieces = (lengths + (self.length - 1)) // self.length
        elif self.overflow == "truncate":
            pieces = np.minimum(lengths, 1)
            left_out["truncated_rows"] = int(long.sum())
        else:
            pieces = np.where(long, 0, np.minimum(lengths, 1))
            left_out["dropped_rows"] = int(long.sum())
        documents = np.repeat(np.arange(len(lengths)), pieces)
        starts = (np.arange(len(documents)) - offsets_of(pieces)[documents]) * self.length
        kept = np.minimum(lengths[documents] - starts, self.length)
        left_out["dropped_tokens"] = int(lengths.sum() - kept.sum())
        return documents, starts, kept, left_out

    def count(self, rows: int) -> int | None:
        return None

    def describe(self) -> dict[str, Any]:
        return {
            "units": "packs",
            "planning window": self.window,
            "pack length": self.length,
            "pack method": self.method,
            "overflow": self.overflow,
        }
