"""TRL's DPOTrainer, on the preference pairs that ``.chat()`` makes."""

from typing import TYPE_CHECKING, Any

from packhorse.integrations.trainer_arguments import Unmet
from packhorse.integrations.trl.base import trl
from packhorse.integrations.trl.pairs import PairMixin
from packhorse.pipeline import Pipeline
from packhorse.sources.schema import LABELS
from packhorse.util.arrays import IGNORE

if TYPE_CHECKING:
    from trl import DPOTrainer as _DPOTrainer
else:
    _DPOTrainer = trl.DPOTrainer


class DPOTrainer(PairMixin, _DPOTrainer):  # type: ignore[misc]
    """TRL's trainer for direct preference optimisation. A side's labels mark its completion.

    It takes TRL's arguments. `train_dataset` and `eval_dataset` may also be a pipeline or a Loader
    of padded pairs, as in `pairs.chat(model).batch(4)`. Packs and a column `margin` are refused.
    """

    _loss_columns = ("ref_chosen_logps", "ref_rejected_logps")
    _unread_columns = (*PairMixin._unread_columns, "margin")

    def _unmet_options(self, pipeline: Pipeline, training: bool) -> Unmet:
        has_them = all(name in pipeline.source.schema for name in self._loss_columns)
        return {
            **super()._unmet_options(pipeline, training),
            "precompute_ref_log_probs=True": (
                self.args.precompute_ref_log_probs and not has_them,
                'give its records the columns "ref_chosen_logps" and "ref_rejected_logps"',
            ),
            "padding_free=True": (
                self.args.padding_free,
                "end it with .bucket(max_tokens=), which leaves little padding",
            ),
        }

    def _from_labels(self, inputs: dict[str, Any]) -> dict[str, Any]:
        inputs["completion_mask"] = (inputs.pop(LABELS) != IGNORE).long()
        return inputs
