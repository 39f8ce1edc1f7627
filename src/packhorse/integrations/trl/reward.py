"""TRL's RewardTrainer, on the preference pairs that ``.chat()`` makes."""

from typing import TYPE_CHECKING, Any

from packhorse.integrations.trl.base import trl
from packhorse.integrations.trl.pairs import PairMixin

if TYPE_CHECKING:
    from trl import RewardTrainer as _RewardTrainer
else:
    _RewardTrainer = trl.RewardTrainer


class RewardTrainer(PairMixin, _RewardTrainer):  # type: ignore[misc]
    """TRL's trainer for reward models. A column `margin` is how far a chosen side must lead.

    It takes TRL's arguments. `train_dataset` and `eval_dataset` may also be a pipeline or a Loader
    of pairs, padded with the tokenizer's `pad_token_id`.
    """

    _loss_columns = ("margin",)

    def _to_gather(self, tensor: Any, batch: Any) -> Any:
        # TRL takes the mean of the ranks' means, which is that of all pairs only if each has as many.
        is_mean = tensor.ndim == 0 and tensor.is_floating_point()
        return tensor.repeat(max(self._weight_of(batch), 1)) if is_mean else tensor
