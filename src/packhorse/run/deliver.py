"""From collated arrays to the batch that the caller gets."""

import contextlib
from typing import Any

import numpy as np

from packhorse.collate.base import Collated
from packhorse.collate.batch import Facts, carrier, map_leaves
from packhorse.errors import require
from packhorse.pipeline import Pipeline
from packhorse.run.schedule import Task


class Delivery:
    """Turns arrays into tensors, without a copy, and attaches the facts."""

    def __init__(self, pipeline: Pipeline, tensors: str) -> None:
        self._kind = pipeline.collator.kind
        self._numbers = pipeline.source.numbers
        self._from_numpy = None
        if tensors == "torch":
            self._from_numpy = require("torch", "A Loader", ', or pass tensors="numpy"').from_numpy

    def __call__(self, task: Task, collated: Collated) -> Any:
        values, rows, from_numpy = collated.values, task.plan.rows, self._from_numpy
        if type(values) is dict:
            batch: Any = self._kind(values)
            if from_numpy is not None:
                array = tensor = None
                for name, value in values.items():
                    if type(value) is np.ndarray:
                        if value is not array:
                            array, tensor = value, self._tensor(value)
                        batch[name] = tensor
                    elif not isinstance(value, int):
                        batch[name] = map_leaves(self._leaf, value)
        else:
            batch = carrier(values if from_numpy is None else map_leaves(self._leaf, values))
        facts = {
            "rows": self._numbers(rows.copy()),
            "epoch": task.epoch,
            "step": task.step,
            "filler": not len(rows),
            "_lengths": collated.lengths,
            "_from_numpy": from_numpy,
            "_step_targets": task.targets,
        }
        if isinstance(batch, Facts):
            batch.__dict__ = facts
        else:
            _attach(batch, facts)
        return batch

    def _leaf(self, value: Any) -> Any:
        return self._tensor(value) if isinstance(value, np.ndarray) else value

    def _tensor(self, array: Any) -> Any:
        assert self._from_numpy is not None
        try:
            return self._from_numpy(array)
        except TypeError:  # Text, dates and objects have no tensor type.
            return array
        except ValueError:  # Its strides are negative, or its bytes are in another order.
            return self._from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _attach(batch: Any, facts: dict[str, Any]) -> None:
    """Give the facts to an object of another class, as far as it takes them and has none of its own."""
    facts["step_targets"] = facts["_step_targets"]
    for name, value in facts.items():
        if not name.startswith("_") and value is not None and not hasattr(batch, name):
            with contextlib.suppress(AttributeError):
                setattr(batch, name, value)
