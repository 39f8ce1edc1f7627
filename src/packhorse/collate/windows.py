"""Windows as batches. Their source gives them in their final form."""

from dataclasses import dataclass

from packhorse.arrays import TOKENS, Ints
from packhorse.collate.base import Collated, Collator, padding_row
from packhorse.columns import Visit
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.windows import WindowShape


@dataclass(frozen=True)
class Windowed(Collator):
    """``input_ids`` with ``targets``, or with ``labels``."""

    shape: WindowShape

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        cells = len(plan) * self.shape.length
        lengths = source.lengths(plan.rows) if self.shape.pad else None
        tokens = cells if lengths is None else int(lengths.sum())
        return Collated(source.read(plan.rows, None, visit), lengths, tokens, cells)

    def filler(self, source: Source, visit: Visit) -> Collated:
        return Collated(padding_row(source, self.shape.length, self.shape.second))

    def tokens(self, source: Source, plan: Plan) -> Ints:
        return source.lengths(plan.rows, TOKENS)

    def targets(self, source: Source, plan: Plan) -> Ints:
        return source.lengths(plan.rows, self.shape.second)
