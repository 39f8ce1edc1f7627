"""A pipeline's prompts in the form in which TRL generates from them, for training and evaluation.

TRL takes a list of records on each rank. The lists must be equally long, and when they are joined
rank after rank, the copies of each prompt must follow each other.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from packhorse.collate.base import Collated, Collator
from packhorse.collate.batch import Batch
from packhorse.errors import DataError, PipelineError, StateError, require
from packhorse.integrations.adapter import LoaderAdapter, pipeline_of
from packhorse.integrations.transformers import TrainerEvaluation, TrainerRounds
from packhorse.loader.loader import Controls, Loader
from packhorse.plan.order import Shuffle
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.columns import rows_of
from packhorse.sources.visit import Visit
from packhorse.util.arrays import TOKENS, is_array


class PromptRows:
    """Rows as plain Python values. It is no list, so that nothing makes tensors of what it holds."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows


@dataclass(frozen=True, kw_only=True)
class RecordCollator(Collator):
    """Leaves the rows as they are, since reward functions take neither padding nor float32."""

    @property
    def user_code(self) -> bool:
        return True  # As with collate=, the columns of a stream need not have one type.

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        rows = [
            {name: value.tolist() if is_array(value) else value for name, value in row.items()}
            for row in rows_of(source.fetch(plan.rows, visit))
        ]
        return Collated({"records": PromptRows(rows)})

    def filler(self, source: Source, visit: Visit) -> Collated:
        return Collated({"records": PromptRows([])})


def _loader_of_records(data: Any, drop_last: bool, **options: Any) -> Loader:
    """Return a Loader of the same rows as PromptRows, at the same position."""
    given = LoaderAdapter(data, **options).loader
    controls = Controls(given)
    pipeline = replace(controls.pipeline, collator=RecordCollator(), drop_last=drop_last)
    order = pipeline.order
    if pipeline.source.info.streamed and isinstance(order, Shuffle):
        if (order.lanes or 1) > 1:
            raise PipelineError(
                "A lane that ends early would leave a rank with no prompts. Leave out lanes=."
            )
        pipeline = replace(pipeline, order=replace(order, lanes=1))
    loader = controls.replan(pipeline)
    if given is data and (given.epoch or given.step or given.skipped):
        loader.load_state_dict(given.state_dict())
    return loader


def _rows_of_all_ranks(batches: list[Any], adapter: LoaderAdapter) -> list[dict[str, Any]]:
    """Return the rows of some steps in the order in which they were dealt."""
    gather = require("accelerate.utils", "GRPO").gather_object
    by_rank = dict(gather([(adapter.rank, [batch["records"].rows for batch in batches])]))
    steps = zip(*(by_rank[rank] for rank in sorted(by_rank)), strict=True)
    return [row for step in steps for rows in step for row in rows]


def _share_of(rows: list[dict[str, Any]], adapter: LoaderAdapter, weight: int) -> Batch:
    """Return this rank's equal part of some rows, which count ``weight`` times in an evaluation."""
    size = len(rows) // adapter.world_size
    rows = rows[adapter.rank * size :][:size]
    lengths = require("torch", "GRPO").tensor([len(row[TOKENS]) for row in rows])
    return Batch(records=PromptRows(rows), lengths=lengths, weight=weight)


class Generations(TrainerRounds):
    """Rounds in which the prompts of ``batches`` steps come together, once for each step they serve.

    That is ``batches * iterations`` times. The rows that don't fill an epoch's last generation are
    left out, as in TRL. A round ends where both a generation and an optimiser step do.
    """

    def __init__(
        self, data: Any, batches: int, iterations: int, accumulate: int, most: int, **place: Any
    ) -> None:
        loader = _loader_of_records(data, True, accumulate=batches, **place)
        self._batches_each, self._turns = batches, batches * iterations
        streamed = pipeline_of(data).source.info.streamed
        steps = most * accumulate if streamed else Controls(loader).first_length() * iterations
        whole = math.lcm(self._turns, accumulate, Controls(loader).ranks.accumulate)
        super().__init__(loader, steps=-(-steps // whole) * whole or whole)
        self._splits = accumulate % self._turns > 0
        self._before: dict[str, str] | None = None

    def _batches(self) -> Iterator[Any]:
        pipeline, left = pipeline_of(self), self._begin()
        wanted = self._batches_each * self.world_size * (pipeline.rows_in_batch or 1)
        generations = -(-left // self._turns)
        batches = self.loader.take(generations * self._batches_each)
        for _ in range(generations):
            before = None
            if self._splits:
                with contextlib.suppress(StateError):
                    before = super().state_dict(gather=False)
            rows = _rows_of_all_ranks([next(batches) for _ in range(self._batches_each)], self)
            if len(rows) != wanted:
                raise DataError(
                    f"A generation needs {wanted:,} rows, and only {len(rows):,} are left. Pass "
                    'on_error="skip" to .chat() and not to the Loader.'
                )
            batch = _share_of(rows, self, 1)
            for turn in reversed(range(self._turns - self._step % self._turns)):
                self._before = before if turn else None
                self._step += 1
                if self._step == len(self):
                    self.round, self._step = self.round + 1, 0
                yield batch

    def state_dict(self, *, gather: bool = True) -> dict[str, str]:
        """The state, which within a generation is the one before it, so that its prompts come again."""
        return self._before or super().state_dict(gather=gather)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._before = None
        super().load_state_dict(*args, **kwargs)


class PromptEvaluation(TrainerEvaluation):
    """An evaluation of every prompt, in which all ranks have equally many rows at each step.

    A last prompt whose copies can't be shared equally is asked several times, and counts once.
    """

    def __init__(self, data: Any, **place: Any) -> None:
        super().__init__(_loader_of_records(data, pipeline_of(data).drop_last, **place), False)

    def _served(self) -> Iterator[Any]:
        copies, rows = pipeline_of(self).copies, []
        least = math.lcm(copies, self.world_size)
        for batch in super()._served():
            rows += _rows_of_all_ranks([batch], self)
            if ready := len(rows) // least * least:
                yield _share_of(rows[:ready], self, ready // copies)
                del rows[:ready]
        for start in range(0, len(rows), copies):
            yield _share_of(rows[start : start + copies] * (least // copies), self, 1)
