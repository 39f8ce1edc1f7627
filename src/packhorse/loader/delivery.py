"""Turning what workers have made into the caller's batches, and keeping that going between loops."""

import contextlib
import os
import sys
from collections.abc import Generator, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from packhorse.collate.base import Collated
from packhorse.collate.batch import BatchFacts, as_batch, map_leaves
from packhorse.errors import PipelineError, require
from packhorse.loader.device import mover_for
from packhorse.loader.schedule import Schedule
from packhorse.loader.tasks import Task, is_epoch_start
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor
from packhorse.plan.plan import PackPlan
from packhorse.plan.positions import RowPositions
from packhorse.sources.operators import operators
from packhorse.sources.provenance import file_keys
from packhorse.workers.runner import Runner

_Batches: TypeAlias = Generator[tuple[Task, Collated, Any], None, None]
"""Each task with what was made for it, and its batch."""


class Delivery:
    """The last step of a batch: tensors without a copy, on the device, with ``rows`` and the like."""

    def __init__(self, pipeline: Pipeline, tensors: str, device: Any) -> None:
        self._kind, self._causal = pipeline.collator.kind, pipeline.collator.causal
        self._source = pipeline.source
        self._selected = bool(pipeline.source.provenance.numbering)
        self._model = pipeline.source.info.vocabulary.model
        self._source_names = pipeline.source.info.source_names
        self._arguments = pipeline, tensors, device
        self._from_numpy = None
        if tensors == "torch":
            self._from_numpy = require("torch", "A Loader", ', or pass tensors="numpy"').from_numpy
        elif device is not None:
            raise PipelineError(
                'NumPy arrays have no device. Leave out device= or tensors="numpy".'
            )
        self._mover = None if device is None else mover_for(device)
        self.moves = self._mover is not None
        self.to_accelerator = self._mover is not None and self._mover.device.type != "cpu"
        if pipeline.collator.dtype == "bfloat16" and tensors != "torch":
            raise PipelineError(
                'NumPy has no bfloat16. Leave out tensors="numpy", or use "float16".'
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Delivery, self._arguments

    @cached_property
    def _positions(self) -> RowPositions | None:
        if self._source.info.streamed:
            return None
        shown = Pipeline(self._source, self._arguments[0].order)  # It has no packs and no lanes.
        unskipped = next((len(op.inner) for op in operators(self._source) if op.skips_rows), None)
        return RowPositions(shown.ordering, len(self._source), file_keys(self._source), unskipped)

    def deliver(self, task: Task, collated: Collated) -> Any:
        """Return the batch for one task."""
        values = self._convert(collated.values)
        if self._mover is not None:
            values = self._mover.move(values)
        return self._finish(task, collated, values)

    def deliver_each(self, made: Iterator[tuple[Task, Collated]]) -> _Batches:
        """Yield each task with what was made for it, and its batch."""
        if self._mover is None:
            for task, collated in made:
                yield task, collated, self._finish(task, collated, self._convert(collated.values))
        else:
            converted = ((task, each, self._convert(each.values)) for task, each in made)
            for task, collated, values in self._mover.stream(converted):
                yield task, collated, self._finish(task, collated, values)

    def _convert(self, values: Any) -> Any:
        """Turn a batch's arrays into tensors, or for NumPy output, the user's tensors into arrays."""
        if self._from_numpy is None:
            return map_leaves(_as_array, values) if self._source.info.user_code else values
        if type(values) is not dict:
            return map_leaves(self._leaf, values)
        batch, array, tensor = self._kind(values), None, None
        for name, value in values.items():
            kind = type(value)
            if kind is np.ndarray:
                if value is not array:
                    try:
                        array, tensor = value, self._from_numpy(value)
                    except (TypeError, ValueError):
                        array, tensor = value, self._leaf(value)
                batch[name] = tensor
            elif kind is not int and kind is not bool:
                batch[name] = map_leaves(self._leaf, value)
        return batch

    def _leaf(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        assert self._from_numpy is not None
        try:
            return self._from_numpy(value)
        except TypeError:  # Text, dates and objects have no tensor type.
            return value
        except ValueError:  # Its strides are negative, or its bytes are in another order.
            return self._from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))

    def _finish(self, task: Task, collated: Collated, values: Any) -> Any:
        """Return the values as a batch that has its rows, its epoch and its step as attributes."""
        batch = values
        if collated.unfinished:
            for name, levels in collated.unfinished.items():
                values[name] = map_leaves(
                    partial(levels.finish, sys.modules["torch"]), values[name]
                )
        if not isinstance(values, BatchFacts):
            batch = self._kind(values) if type(values) is dict else as_batch(values)
        if isinstance(batch, BatchFacts):
            batch.__dict__ = self.facts(task, collated)
        else:
            _attach(batch, self.facts(task, collated))
        return batch

    def facts(self, task: Task, collated: Collated) -> dict[str, Any]:
        """Return the attributes of a task's batch."""
        plan = task.plan.without(collated.skipped) if collated.skipped else task.plan
        window = task.window_rows
        if window is not None:
            rows = window.numbers(plan.rows)
        elif self._selected:
            rows = self._source.provenance.numbers(plan.rows)
        else:
            rows = plan.rows.copy()
        facts: dict[str, Any] = {
            "rows": rows,
            "epoch": task.epoch,
            "step": task.step,
            "filler": not len(plan.rows),
            "_lengths": collated.lengths,
            "_draws": plan.draws,
            "_planned": plan.rows,
            "_positions": self._positions,
            "_model": self._model,
            "_causal": self._causal,
            "_from_numpy": self._from_numpy,
            "_step_targets": task.targets,
        }
        if collated.alignment is not None:
            facts["_alignment"] = collated.alignment
        if collated.dummy_image:
            facts["dummy_image"] = True
        if window is not None:
            facts["sources"] = window.source_names(plan.rows)
            if self._source_names:
                facts["source_names"] = self._source_names
                facts["_spans"] = plan.lengths if isinstance(plan, PackPlan) else None
        return facts


def _as_array(value: Any) -> Any:
    """Return a tensor as an array if NumPy has its type, and anything else as it is."""
    with contextlib.suppress(TypeError, RuntimeError):
        return value.numpy() if hasattr(value, "detach") else value
    return value


def _attach(batch: Any, facts: dict[str, Any]) -> None:
    """Give the facts to an object of another class, as far as it takes them and has none of its own."""
    facts["step_targets"] = facts["_step_targets"]
    # They can't be found lazily here, so they are left out where that would cost training time.
    if (known := facts["_positions"]) is not None and (known.is_plain or not facts["epoch"]):
        with contextlib.suppress(PipelineError):
            facts["positions"] = known.of(facts["_planned"], facts["_draws"], facts["epoch"])
    for name, value in facts.items():
        if not name.startswith("_") and value is not None and not hasattr(batch, name):
            with contextlib.suppress(AttributeError, TypeError):
                object.__setattr__(batch, name, value)


class Feed:
    """The supply of batches for a loader's loops, which runs on over the ends of epochs.

    A loop that begins where the last one ended goes on with it, and so keeps the batches made ahead.
    """

    def __init__(self, runner: Runner, delivery: Delivery) -> None:
        self.runner = runner
        self.deliver_by(delivery)
        self.reader: object = None
        """The loop that has the feed."""
        self.latest: Task | None = None
        """The last task that was handed over or skipped, after which the feed goes on."""
        self.handed: Task | None = None
        """The task of the last batch that the caller got."""
        self.skipped_draws: Iterable[int] = ()
        """The draws that were left out of that batch, because their rows failed."""
        self._schedule: Schedule | None = None
        self._owner = os.getpid()
        self._batches: _Batches | None = None

    def deliver_by(self, delivery: Delivery) -> None:
        """Choose the delivery, and tell the job where its batches go. No worker may be running."""
        self.delivery = delivery
        self.runner.job.for_device = delivery.to_accelerator

    def open(self, reader: object, schedule: Schedule, cursor: Cursor) -> _Batches:
        """Give the feed to a loop, and return the batches from a cursor on."""
        latest = self.latest
        there = latest is not None and latest.cursor_after == cursor
        if is_epoch_start(cursor):
            self.runner.job.forget_generators()
        self.runner.begin_loop()
        # In a fork, the threads that were reading ahead are gone.
        forked, self._owner = self._owner != os.getpid(), os.getpid()
        if self._batches is None or schedule is not self._schedule or not there or forked:
            self._drop()
            self._batches = self.delivery.deliver_each(schedule.results(self.runner, cursor))
        self.reader, self._schedule = reader, schedule
        return self._batches

    def _drop(self) -> None:
        batches, self._batches, self.reader, self.latest = self._batches, None, None, None
        if batches is not None and not batches.gi_running:  # type: ignore[attr-defined]
            batches.close()

    def close(self) -> None:
        """Drop what is under way, and end the workers."""
        self._drop()
        self.runner.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return Feed, (self.runner, self.delivery)
