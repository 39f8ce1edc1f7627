"""The private parts of Transformers' Trainer that Packhorse overrides, reads or replaces.

The Trainer has no public hook that runs before a checkpoint is written, after it rebuilds a batch,
or on its count of labels. Its evaluation loop can be told how to gather and weigh results only by
replacing the attributes that it calls. These are replaced on one Trainer, and only for a while.

If a release renames a method that is overridden here, the override is silently not called:
checkpoints lack the data's position, and are refused on resuming; batches lose their attributes; a
step with no labels has a loss of NaN. If the loop stops calling a replaced attribute, an evaluation
reports other numbers.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packhorse.integrations.adapter import swap_attribute, with_facts

if TYPE_CHECKING:
    from transformers import Trainer as _Mixed
else:
    _Mixed = object


class TrainerHooks(_Mixed):  # type: ignore[misc]
    """A mixin that turns private methods of the Trainer into hooks with names of Packhorse's own."""

    def _before_checkpoint(self, folder: Path) -> None:
        """Do what must come before the Trainer writes a checkpoint to ``folder``, on every rank."""

    def _corrected_count(self, count: Any) -> Any:
        """Return the number to divide the loss by, given the Trainer's count of a step's labels."""
        return count

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        prefix = sys.modules["transformers.trainer_utils"].PREFIX_CHECKPOINT_DIR
        name = f"{prefix}-{self.state.global_step}"
        self._before_checkpoint(Path(self._get_output_dir(trial), name))
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        return with_facts(super()._prepare_inputs(inputs), inputs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        return self._corrected_count(super()._get_num_items_in_batch(batch_samples, device))


@contextlib.contextmanager
def evaluating_with(trainer: Any, gather: Any, step: Any, metrics: Any) -> Iterator[None]:
    """Have the evaluation loop call these in place of the Trainer's own functions meanwhile."""
    with (
        swap_attribute(trainer, "gather_function", gather),
        swap_attribute(trainer, "prediction_step", step),
        swap_attribute(trainer, "compute_metrics", metrics),
    ):
        yield


def zero_loss(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Multiply the loss by zero meanwhile, even if a subclass computes it."""
    loss: Callable[..., Any] = trainer.compute_loss
    return swap_attribute(
        trainer, "compute_loss", lambda *args, **kwargs: loss(*args, **kwargs) * 0
    )


def shifts_labels(trainer: Any) -> bool:
    """Return whether the model's loss predicts each label from the tokens before it."""
    return bool(trainer._loss_shifts_labels)


def has_own_sampler(trainer: Any) -> bool:
    """Return whether a subclass of the Trainer chooses the order of the training rows."""
    return not trainer._get_train_sampler.__module__.startswith(("transformers.", "trl."))


def batch_size_of(batch: Any) -> int:
    """Return how many rows the Trainer takes a batch to have."""
    return int(sys.modules["transformers.trainer_pt_utils"].find_batch_size(batch) or 0)
