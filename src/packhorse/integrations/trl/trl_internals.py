"""The private parts of TRL's trainers that Packhorse overrides or replaces.

Their constructors take only the classes of ``datasets``, and prepare them with no public way to say
that it has been done. Their losses add to private lists of metrics, of which they log the means.

If a release renames a method that is overridden here, TRL prepares the one row that stands in for a
pipeline, which is then thrown away. If it renames the metrics, the first step raises AttributeError.

GRPO's trainer has no public way to be given ids, and keeps its latest generation between runs.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from packhorse.integrations.adapter import swap_attribute

if TYPE_CHECKING:
    from transformers import Trainer as _Mixed
else:
    _Mixed = object


class PreparationHooks(_Mixed):  # type: ignore[misc]
    """A mixin that keeps TRL from preparing the data that ``_is_ready`` accepts."""

    def _is_ready(self, data: Any) -> bool:
        """Return whether TRL must leave a dataset as it is."""
        return False

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_ready(dataset):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_ready(dataset):
            return dataset
        return super()._precompute_ref_logps(dataset, *args, **kwargs)


@contextlib.contextmanager
def weighted_metrics(trainer: Any, weight: int) -> Iterator[None]:
    """Have the metrics that TRL notes meanwhile count ``weight`` times in the means that it logs."""
    kept, tokens = trainer._metrics, getattr(trainer, "_total_train_tokens", 0)
    noted: dict[str, Any] = {mode: defaultdict(list) for mode in kept}
    with swap_attribute(trainer, "_metrics", noted):
        yield
    if not weight:
        trainer._total_train_tokens = tokens
        return
    for mode, metrics in noted.items():
        for name, values in metrics.items():
            if name == "num_tokens":  # A running total.
                kept[mode][name] = values
            else:
                kept[mode][name] += values * weight


def prompt_ids(trainer: Any, ids: list[list[int]]) -> contextlib.AbstractContextManager[None]:
    """Have a GRPOTrainer generate from these ids meanwhile, and not tokenize its prompts."""
    assert trainer._tokenize_prompts  # If it were renamed, TRL would make its own ids in silence.
    return swap_attribute(trainer, "_tokenize_prompts", lambda prompts: (ids, None))


def template_optional() -> contextlib.AbstractContextManager[None]:
    """Let a GRPOTrainer be made for chats though its tokenizer has no template, as a pipeline may."""
    module, name = sys.modules["trl.trainer.grpo_trainer"], "get_chat_template_end_of_turn_token_id"
    find = getattr(module, name)

    def end_of_turn(tokenizer: Any, **options: Any) -> Any:
        return find(tokenizer, **options) if tokenizer.chat_template else None

    return swap_attribute(module, name, end_of_turn)


def forget_generation(trainer: Any) -> None:
    """Have a GRPOTrainer generate at its next step, even if its last run ended within a generation."""
    trainer._step, trainer._buffered_inputs = 0, None
