"""A pipeline: rows, order, shape, batches. It says what the batches are, not how they arrive."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.collate.base import Collated, Collator
from packhorse.collate.rows import Custom, only_row
from packhorse.columns import Visit
from packhorse.plan.batchers import Batcher, Packer
from packhorse.plan.epoch import Epoch
from packhorse.plan.order import Order
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.windows import WindowShape


@dataclass(frozen=True)
class Pipeline:
    """``size`` is None until there is a ``.batch()``; till then each unit comes by itself."""

    source: Source
    order: Order = Order()  # noqa: RUF009
    windows: WindowShape | None = None
    batcher: Batcher = Batcher()  # noqa: RUF009
    collator: Collator = Custom(only_row)  # noqa: RUF009
    size: int | None = None
    drop_last: bool = False

    @property
    def packed(self) -> bool:
        """Whether the units are packs."""
        return isinstance(self.batcher, Packer)

    def epoch(self, number: int) -> Epoch:
        """The units of one epoch."""
        return Epoch(number, len(self.source), self.order, self.batcher, self.source.lengths)

    @cached_property
    def first_epoch(self) -> Epoch:
        """Epoch 0, which is what a dataset shows when it is looked at without a Loader."""
        return self.epoch(0)

    def make(self, plan: Plan, epoch: int) -> Collated:
        """The batch that a plan describes. An empty plan makes a filler."""
        if len(plan.rows):
            return self.collator(self.source, plan, Visit(self.order.seed, epoch, plan.draws))
        return self.collator.filler(
            self.source, Visit(self.order.seed, epoch, np.zeros(1, np.int64))
        )

    @cached_property
    def description(self) -> dict[str, Any]:
        """All that decides which unit stands where, by the name that an error would give it."""
        shape = self.windows
        windows = {} if shape is None else {f"window {k}": v for k, v in vars(shape).items()}
        return {
            "data": self.source.fingerprint,
            "rows": len(self.source),
            **windows,
            **self.order.describe(),
            **self.batcher.describe(),
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "first_epoch"}
