"""TRL's KTOTrainer, on padded chats that are each marked as good or bad."""

from typing import TYPE_CHECKING, Any

from packhorse.errors import DataError, PipelineError
from packhorse.integrations.adapter import is_filler
from packhorse.integrations.trl.base import torch, trl
from packhorse.integrations.trl.pairs import RowMeanMixin, place_in
from packhorse.messages import show
from packhorse.pipeline import Pipeline
from packhorse.sources.schema import ATTENTION, CHOSEN, IMAGES, LABELS
from packhorse.util.arrays import IGNORE, TOKENS

if TYPE_CHECKING:
    from trl import KTOTrainer as _KTOTrainer
else:
    _KTOTrainer = trl.KTOTrainer


class KTOTrainer(RowMeanMixin, _KTOTrainer):  # type: ignore[misc]
    """TRL's trainer for KTO, which learns from answers that are rated good or bad.

    It takes TRL's arguments. `train_dataset` and `eval_dataset` may also be a pipeline or a Loader
    of padded chats, as in `rated.chat(model, fields={"label": None}).batch(4)`. The column must be
    named `label`, and hold true and false or 1 and 0. Pairs need no `label`: a chosen side is good,
    and a rejected one is bad.

    To estimate the KL term, each prompt gets the completion of the row before it in the batch. The
    config's default `max_length` cuts only those mismatched rows. Packs, images, batches of one row
    and `precompute_ref_log_probs` are refused.
    """

    def _check_pipeline(self, pipeline: Pipeline) -> None:
        schema = pipeline.source.schema
        if pipeline.collator.padding is None or pipeline.source.info.about.chat is None:
            raise PipelineError(
                'KTO takes one chat in each row. Use .chat(model, fields={"label": None}) and '
                ".batch(size) or .bucket(size), without .pack() or collate=."
            )
        if LABELS not in schema:
            raise PipelineError("KTO learns from answers, so leave out generation=True.")
        if IMAGES in schema:
            raise PipelineError("KTO takes no images from a pipeline. Give it a datasets.Dataset.")
        if pipeline.rows_in_batch == 1 and self.calculate_KL and CHOSEN not in schema:
            raise PipelineError(
                "KTO compares each answer with another of its batch, so a batch needs two rows or "
                'more. Use .batch(2), or loss_type="apo_zero_unpaired".'
            )
        if self.args.precompute_ref_log_probs:
            raise PipelineError(
                "precompute_ref_log_probs=True needs batches that are the same in every epoch. Leave "
                "it out; with peft_config=, no second model is kept in memory either."
            )

    def _weight_of(self, batch: Any) -> int:
        return len(batch[TOKENS])

    def _inputs_of(self, batch: Any) -> Any:
        if is_filler(batch):  # TRL needs a token to predict.
            ones = batch[TOKENS].new_ones(1, 2)
            ids, seen, learned, good = ones, ones, ones > 0, ones[0, :1] > 0
        else:
            given = super()._inputs_of(batch)
            ids, seen, learned = given[TOKENS], given[ATTENTION], given[LABELS] != IGNORE
            good = _labels_of(batch, self._current_pipeline())
        # TRL passes no positions, so the padding must be on the right.
        width = ids.shape[1]
        order = (torch.arange(width, device=ids.device) + seen.argmax(1, keepdim=True)) % width
        ids, seen, learned = (each.gather(1, order) for each in (ids, seen, learned.long()))
        inputs = {TOKENS: ids, ATTENTION: seen, "completion_mask": learned}
        if self.calculate_KL:
            padding = self._current_pipeline().collator.padding
            assert padding is not None
            most = self.args.max_length
            limit = padding.limit or (most and max(most, width))
            inputs |= _mismatched(inputs, limit, padding.multiple)
        return inputs | {"label": good}


def _labels_of(batch: Any, pipeline: Pipeline) -> Any:
    """Return whether each row's answer is a good one. Of pairs, the first half is."""
    ids, label = batch[TOKENS], batch.get("label")
    if len(ids) == 2 * len(batch.rows):
        return torch.arange(len(ids), device=ids.device) < len(batch.rows)
    if label is None:
        raise DataError(
            'KTO needs a column "label" that says whether an answer is good, and the rows have none. '
            'If it has another name, use .rename_columns({"name": "label"}).'
        )
    numbers = torch.is_tensor(label) and label.ndim == 1
    odd = (label != 0) & (label != 1) if numbers else torch.ones(1)
    if odd.any():
        at = int(odd.long().argmax())
        found = label[at].tolist() if torch.is_tensor(label) else label[at]
        raise DataError(
            f'{place_in(batch, at, pipeline)}, column "label": expected true or false, found '
            f"{show(found)}. Turn the column into truth values with .map()."
        )
    return label.bool()


def _mismatched(inputs: dict[str, Any], limit: int | None, multiple: int) -> dict[str, Any]:
    """Return each row's prompt with the completion of the row before it, in at most ``limit`` tokens.

    A completion is all that follows the prompt, from the first learned token on.
    """
    starts = inputs["completion_mask"].argmax(1, keepdim=True)
    lengths = starts + (inputs[ATTENTION].sum(1, keepdim=True) - starts).roll(1, 0)
    lengths = lengths.clamp(max=limit) if limit else lengths
    positions = torch.arange(-(-int(lengths.max()) // multiple) * multiple, device=starts.device)
    rows = torch.arange(len(starts), device=starts.device)[:, None]
    in_prompt, seen = positions < starts, positions < lengths
    rows = torch.where(in_prompt, rows, rows.roll(1, 0))
    columns = torch.where(in_prompt, positions, positions - starts + starts.roll(1, 0)) * seen
    return {f"KL_{name}": each[rows, columns] * seen for name, each in inputs.items()}
