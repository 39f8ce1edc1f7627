"""The Pipeline, which says what the batches are: their rows, order and shape, not their delivery."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from packhorse.collate.base import Collated, Collator
from packhorse.collate.limits import SampleLimits
from packhorse.collate.rows import SingleRowCollator
from packhorse.errors import PipelineError
from packhorse.plan.batchers import Batcher, Packer
from packhorse.plan.blocks import BlockShuffle
from packhorse.plan.buckets import Bucketer
from packhorse.plan.epoch import Epoch
from packhorse.plan.keys import derive
from packhorse.plan.laned import BlockRuns, LanedEpoch
from packhorse.plan.order import AppliedShuffle, Order, Shuffle
from packhorse.plan.overflow import kept_lengths
from packhorse.plan.plan import Plan
from packhorse.plan.rest import Rest, RowsAt
from packhorse.plan.sample import Sample
from packhorse.sources.base import Source
from packhorse.sources.block_source import is_redrawn
from packhorse.sources.prefix import Outline, outline_of
from packhorse.sources.randomness import seeded
from packhorse.sources.read_once import ReadOnce
from packhorse.sources.selected import Selected
from packhorse.sources.sequences import sequences_of
from packhorse.sources.visit import Trace, Visit
from packhorse.sources.windows import WindowShape
from packhorse.util.arrays import TOKENS, Ints
from packhorse.util.hashing import digest_bytes

T = TypeVar("T")
_HELD_OUT = re.compile(r"(?<![a-z])(val(id(ation)?)?|test(ing)?|dev|eval(uation)?)(?![a-z])", re.I)


@dataclass(frozen=True)
class Pipeline:
    """All that a Dataset or a stream is told, from which any process can plan and make a batch."""

    source: Source
    order: Order = Order()  # noqa: RUF009
    windows: WindowShape | None = None
    batcher: Batcher = Batcher()  # noqa: RUF009
    collator: Collator = SingleRowCollator()  # noqa: RUF009
    size: int | None = None
    """The units in a batch. It is None without a ``.batch()``, when each comes by itself."""
    drop_last: bool = False
    costs: Ints | None = None
    """The lengths that rows are batched by, where they are not those of token ids."""
    whole: Source | None = None
    """The data that a subset was first taken from."""
    split: str | None = None
    """The name of the split that the rows are, such as "train"."""
    cost_column: str | None = None
    """The column in which a stream finds the costs of each window."""
    overflows: tuple[tuple[str, str], ...] = ()
    """The sources of a mixture that have overflow rules of their own, each with its rule."""
    lanes: int = 1
    """The number of lanes, which the Loader sets."""
    limits: SampleLimits | None = None
    """The budgets of rows that have labels or images."""
    copies: int = 1
    """How many times each row comes, by ``repeat_each``."""
    unit_copies: int = 1
    """How many of those copies make one unit, so that a batch has ``size * unit_copies`` rows."""
    stages: tuple[tuple[int, int | None, int], ...] = ()
    """The ``schedule=`` of ``batch``: each count, and the length and the size that hold from it on."""
    rest: Rest | None = None
    """In a run that has changed, what is left of the epoch in which it has."""

    @property
    def length(self) -> int | None:
        """The length of the packs or the windows, if the units are such."""
        if isinstance(self.batcher, Packer):
            return self.batcher.length
        return None if self.windows is None else self.windows.length

    dropped: tuple[Callable[[], Any], ...] = ()
    """For each operator that has cleaned the rows, a function for the table of what it dropped."""

    @property
    def packed(self) -> bool:
        """Whether the units are packs."""
        return isinstance(self.batcher, Packer)

    @property
    def isolated(self) -> bool:
        """Whether batches have the keys that keep documents apart, as packs or as windows."""
        return self.packed or (self.windows is not None and self.windows.isolate)

    @property
    def rows_in_batch(self) -> int | None:
        """How many rows or packs a full batch has, or None if that is not fixed."""
        units = self.batcher.size if isinstance(self.batcher, Bucketer) else self.size
        return units and units * self.unit_copies

    @property
    def pad_id(self) -> int:
        """The id that pads token ids: the one that was asked for, else the tokenizer's."""
        given = self.collator.pad_id
        return self.source.info.vocabulary.pad_id if given is None else given

    @property
    def pads(self) -> bool:
        """Whether each row of token ids is padded by itself, so that a model may look for the id."""
        return self.collator.padding is not None and TOKENS in self.source.schema

    @property
    def held_out(self) -> bool:
        """Whether the rows are a split whose name says that they are for evaluation."""
        return _HELD_OUT.search(self.split or "") is not None

    @cached_property
    def ordering(self) -> Order:
        """The order as it applies: a shuffle of data in blocks keeps few of them open."""
        order, blocks = self.order, self.source.blocks
        if not isinstance(order, Shuffle) or blocks.bounds is None or len(blocks.bounds) < 2:
            return order
        several = self.lanes > 1
        return (BlockRuns if self.packed and blocks.packs_by_block else BlockShuffle)(
            seed=order.seed,
            bounds=blocks.bounds,
            open_blocks=blocks.width(order),
            lanes=self.lanes,
            size=(self.size or 1) if several else 1,
            levelled=several and blocks.opener is not None and not self.drop_last,
        )

    def check_copies(self, batches: int = 1) -> None:
        """Refuse copies of rows that an optimiser step of so many batches can't keep together."""
        if self.copies > 1 and self.size is None:
            raise PipelineError(f"The copies come in batches. Follow with .batch({self.copies}).")
        if batches % (needed := self.copies // self.unit_copies):
            raise PipelineError(
                f"The {self.copies:,} copies of a row fill {needed:,} batches, and an optimiser step "
                f"has {batches:,} over all ranks. Make the ranks times accumulate= a multiple of "
                f"{needed:,}, or use .batch({self.copies})."
            )

    def epoch(self, number: int) -> Epoch:
        """Return the units of one epoch, which are planned a window at a time."""
        lengths = partial(_lengths, self.source) if self.costs is None else self.costs.__getitem__
        fit = None if self.fitting is None else partial(self.fitting.fit, self.source)
        rows, order = len(self.source), self.ordering
        rest = self.rest if self.rest is not None and self.rest.epoch == number else None
        if rest is not None:
            rows = rest.size
            if rest.bounds is not None and rows and isinstance(order, BlockShuffle):
                order = replace(order, bounds=rest.bounds)
            else:
                order = (AppliedShuffle if order.shuffled else Order)(order.seed)
        kind = LanedEpoch if isinstance(order, BlockRuns) else Epoch
        return kind(number, rows, order, self.batcher, lengths, fit, rest)

    def order_of(self, rows: range, epoch: int) -> RowsAt:
        """Return the function from positions to rows for an epoch over only a run of the rows."""
        if not rows:
            return np.asarray
        some = Pipeline(Selected(self.source, rows), self.order)
        rows_at = some.ordering.epoch(len(rows), epoch)
        return lambda positions: rows.start + rows_at(positions)

    @property
    def fitting(self) -> SampleLimits | None:
        """The limits, if the plan depends on them."""
        return None if self.batcher == Batcher() else self.limits

    def packed_tokens(self, source: str, lengths: Ints) -> Ints:
        """Return how many tokens of each document go into packs, for one source of a mixture."""
        assert isinstance(self.batcher, Packer)
        limits = self.limits
        usual = self.batcher.overflow if limits is None else limits.overflow or "split"
        rule = dict(self.overflows).get(source, usual)
        if rule == "split" and limits is not None and source in limits.chats:
            rule = "drop"
        return kept_lengths(lengths, self.batcher.length, rule)

    @cached_property
    def first_epoch(self) -> Epoch:
        """Epoch 0, which is what a dataset shows when it is looked at without a Loader."""
        return self.epoch(0)

    @cached_property
    def user_code(self) -> bool:
        """Whether making a batch runs code of the user's."""
        return self.source.info.user_code or self.collator.user_code

    @cached_property
    def may_draw(self) -> bool:
        """Whether a row may be another at each visit."""
        return self.user_code or bool(self.source.info.random) or is_redrawn(self.source)

    @cached_property
    def batch_code(self) -> bool:
        """Whether making a batch runs code of the user's, other than when a block is opened."""
        if (opener := self.source.blocks.opener) is None:
            return self.user_code
        return len(self.source.info.calls) > len(opener.info.calls) or self.collator.user_code

    def make(self, plan: Plan, epoch: int, trace: Trace | None = None, model: int = 0) -> Collated:
        """Make the batch that a plan describes. An empty plan makes a filler like row ``model``."""
        seed = self.order.seed
        if len(plan.rows):
            visit = Visit(seed, epoch, plan.draws, trace)
            if not self.batch_code:
                return self.collator(self.source, plan, visit)
            work = partial(self._collate, plan, visit)
        else:
            visit = Visit(seed, epoch, np.array([model]), trace)
            work = partial(self.collator.filler, self.source, visit)
        return self.repeatably(work, visit)

    def _collate(self, plan: Plan, visit: Visit) -> Collated:
        source = self.source
        if source.info.user_code and (self.copies > 1 or self.collator.kept):
            source = ReadOnce(source, plan.rows, visit)
        return self.collator(source, plan, visit)

    def repeatably(self, work: Callable[[], T], visit: Visit) -> T:
        """Do the work of one visit with the global generators seeded by it, if it may use them."""
        if not self.user_code or (visit.trace is not None and not visit.trace.owns_generators):
            return work()
        draws = visit.draws
        ends = (draws.item(0) << 32) ^ draws.item(-1) if len(draws) else 0
        key = derive(visit.seed, "globals", visit.epoch, ends)
        # A read outside a plan may come from a thread that the user's code is waiting for.
        return seeded(key, work, wait=visit.trace is not None)

    @cached_property
    def description(self) -> dict[str, Any]:
        """All that decides which unit stands where, by the name that an error would give it."""
        return {
            "data": self.source.fingerprint,
            "rows": len(self.source),
            **({} if self.windows is None else self.windows.describe()),
            **self.ordering.describe(),
            **self.batcher.describe(),
            **({} if self.copies == 1 else {"copies": self.copies}),
            **({} if self.limits is None else self.limits.describe()),
            **({} if self.costs is None else {"lengths": digest_bytes(self.costs)[:16]}),
        }

    @cached_property
    def outlines(self) -> dict[str, Outline]:
        """What a state holds of a Dataset's rows, to know them again once files have been added."""
        outline = None if isinstance(self.order, Sample) else outline_of(self.source)
        return {} if outline is None else {"": outline}

    @property
    def plans_by_labels(self) -> bool:
        """Whether labels bear on the plan, as a truncated chat is kept only if it has some left."""
        rules = [rule for _, rule in self.overflows]
        return self.limits is not None and "truncate" in (self.limits.overflow, *rules)

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"whole": None, "dropped": (), "rest": None}


def _lengths(source: Source, rows: Ints) -> Ints:
    return sequences_of(source).lengths(rows)
