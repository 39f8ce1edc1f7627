"""The private parts of Lightning and of TorchMetrics that Packhorse uses.

Lightning has no public way to ask how far a resumed epoch has come, to give a step no weight in
logged means and metrics, or to say which rows a prediction is for unless a BatchSampler chose them.

If a release renames a loop's counter or list, the DataModule raises AttributeError. If it changes
how logged values are kept, means over ranks with unequal batches are silently a little off.
"""

import contextlib
import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from packhorse.errors import require
from packhorse.integrations.adapter import swap_attribute


def _progress(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress.current


def batches_begun(trainer: Any) -> int:
    """Return how many training batches of this epoch have been fetched, also before a resume."""
    return int(_progress(trainer).ready)


def is_within_step(trainer: Any) -> bool:
    """Return whether a training batch has been fetched whose step has not ended."""
    return bool(_progress(trainer).ready > _progress(trainer).processed)


def is_resuming(trainer: Any) -> bool:
    """Return whether training is about to go on from a checkpoint."""
    return bool(trainer.fit_loop.restarting)


def rewind_count(trainer: Any, batches: int) -> None:
    """Lower the Trainer's count of this epoch's batches, by which it times the optimiser's steps."""
    _progress(trainer).increment_by(-batches)


def set_predicted_rows(trainer: Any, loader: int, rows: list[int], *, kept: bool) -> None:
    """Tell a BasePredictionWriter the rows of this batch, and of the epoch if the batch is kept."""
    trainer.predict_loop.current_batch_indices = rows
    if kept:
        trainer.predict_loop.epoch_batch_indices[loader].append(rows)


def drop_prediction(trainer: Any, loader: int, step: int) -> None:
    """Remove one step's output from what ``trainer.predict`` will return."""
    del trainer.predict_loop._predictions[loader][step : step + 1]


@contextlib.contextmanager
def rows_counted_in_floats(trainer: Any) -> Iterator[None]:
    """Keep Lightning from rounding down the mean of the ranks' counts of rows, after this step."""
    results = trainer._results
    try:
        yield
    finally:
        for logged in (results or {}).values():
            if hasattr(logged, "cumulated_batch_size"):
                logged.cumulated_batch_size = logged.cumulated_batch_size.float()


@contextlib.contextmanager
def zero_weight(module: Any) -> Iterator[None]:
    """Give no weight to what a step logs or measures. It must still log, as other ranks do."""
    kind = require("torchmetrics", "The DataModule").Metric
    states = [
        (metric, {name: copy.deepcopy(value) for name, value in metric.metric_state.items()})
        for metric in module.modules()
        if isinstance(metric, kind)
    ]
    with swap_attribute(module, "log", partial(_log_nothing, module.log, kind)):
        yield
    for metric, state in states:
        vars(metric).update(state, _computed=None)


def _log_nothing(log: Any, kind: type, name: str, value: Any, *args: Any, **options: Any) -> None:
    if not isinstance(value, kind):
        reduce = options.get("reduce_fx", "mean")
        value = {"max": -math.inf, "min": math.inf}.get(getattr(reduce, "__name__", reduce), 0.0)
    log(name, value, *args, **options | {"batch_size": 0})
