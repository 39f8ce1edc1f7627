"""Batchers, which turn one window of rows and their lengths into a Plan."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packhorse.plan.overflow import LeftOut, count_lost, kept_lengths
from packhorse.plan.packers import fill
from packhorse.plan.plan import PackPlan, Plan
from packhorse.util.arrays import Array, Ints, round_up
from packhorse.util.jit import kernel

WINDOW = 1 << 16


@dataclass
class KeptRows:
    """Which of some rows are kept under a pipeline's limits, and their tokens and images then."""

    kept: Array
    lengths: Ints
    images: Ints
    left_out: LeftOut
    unasked: int = 0
    """How many are dropped only because that is the default."""


@dataclass(frozen=True, kw_only=True)
class Batcher:
    """The batcher that makes a unit of each row no longer than ``limit``, and the base of the rest."""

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
        lost = lengths[long]
        return drawn.only(~long), count_lost(lost, np.zeros_like(lost))

    def plan_fitted(self, drawn: Plan, fit: KeptRows, key: int | None) -> tuple[Plan, LeftOut]:
        """Plan the rows of one window, given which of them the pipeline's limits keep."""
        kept = np.flatnonzero(fit.kept)
        plan, left_out = self._plan_kept(Plan(kept, drawn.draws[kept]), fit, key)
        return replace(plan, rows=drawn.rows[plan.rows]), left_out + fit.left_out

    def _plan_kept(self, kept: Plan, fit: KeptRows, key: int | None) -> tuple[Plan, LeftOut]:
        return self.plan(kept, fit.lengths.__getitem__, key)

    def count(self, rows: int) -> int | None:
        """Return how many units so many rows make, or None if only planning them shows it."""
        return rows if self.limit is None else None

    def describe(self) -> dict[str, Any]:
        """Return the settings that a loader state must agree with."""
        limit = {} if self.limit is None else {"longest row": self.limit}
        return {"units": "rows", "planning window": self.window, **limit}


@dataclass(frozen=True, kw_only=True)
class Packer(Batcher):
    """The batcher that fills packs of ``length`` tokens with documents, or with their pieces."""

    length: int
    method: str
    overflow: str
    max_images: int | None = None
    align: int | None = None
    """The multiple that each piece is padded to. It divides ``length``."""

    def plan(
        self, drawn: Plan, lengths_of: Callable[[Ints], Ints], key: int | None
    ) -> tuple[Plan, LeftOut]:
        return self._packed(drawn, lengths_of(drawn.rows), None, key)

    def _plan_kept(self, kept: Plan, fit: KeptRows, key: int | None) -> tuple[Plan, LeftOut]:
        return self._packed(kept, fit.lengths[kept.rows], fit.images[kept.rows], key)

    def _packed(
        self, drawn: Plan, whole: Ints, images: Ints | None, key: int | None
    ) -> tuple[Plan, LeftOut]:
        documents, starts, lengths, left_out = self._pieces(whole)
        images = None if images is None else images[documents]
        padded = round_up(lengths, self.align) if self.align else lengths
        packs = fill(self.method, padded, self.length, images, self.max_images, key)
        items, bounds = packs.items, packs.bounds
        documents = documents.take(items)
        rows, draws = drawn.rows.take(documents), drawn.draws.take(documents)
        return PackPlan(rows, draws, starts.take(items), lengths.take(items), bounds), left_out

    def _pieces(self, lengths: Ints) -> tuple[Ints, Ints, Ints, LeftOut]:
        """Return the document, start and length of each piece that is to be packed."""
        long = lengths[lengths > self.length]
        kept = kept_lengths(long, self.length, self.overflow)
        left_out = count_lost(long, kept)
        left_out["empty_rows"] = int(np.count_nonzero(lengths == 0))
        return *_cut(lengths, self.length, -(-kept // self.length)), left_out

    def count(self, rows: int) -> int | None:
        return None

    def describe(self) -> dict[str, Any]:
        return {
            "units": "packs",
            "planning window": self.window,
            "pack length": self.length,
            "pack method": self.method,
            "overflow": self.overflow,
            **({} if self.max_images is None else {"max_images": self.max_images}),
            **({} if self.align in (None, 1) else {"align": self.align}),
        }


@kernel
def _cut(lengths: Ints, capacity: int, pieces: Ints) -> tuple[Ints, Ints, Ints]:
    """Cut documents into pieces. ``pieces`` says how many are kept of each above ``capacity``."""
    most = len(lengths) + pieces.sum()
    documents, starts = np.empty(most, np.int64), np.zeros(most, np.int64)
    kept = np.empty(most, np.int64)
    made = long = 0
    for document, length in enumerate(lengths):
        if length <= capacity:
            documents[made], kept[made] = document, length
            made += length != 0
            continue
        for start in range(0, pieces[long] * capacity, capacity):
            documents[made], starts[made] = document, start
            kept[made] = min(length - start, capacity)
            made += 1
        long += 1
    return documents[:made], starts[:made], kept[:made]
