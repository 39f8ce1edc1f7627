"""TRL's SFTTrainer, on chats or documents that are padded or packed."""

import contextlib
from typing import TYPE_CHECKING, Any

from packhorse.collate.packs import PackedBatch
from packhorse.errors import PipelineError
from packhorse.integrations.adapter import is_filler, is_ours, swap_attribute
from packhorse.integrations.trainer_arguments import Unmet, refuse_unmet
from packhorse.integrations.trl.base import torch, trl
from packhorse.integrations.trl.labelled import LabelledMixin
from packhorse.integrations.trl.options import is_set, unmet_packing
from packhorse.pipeline import Pipeline
from packhorse.sources.sampling import has_unshifted_labels, is_prompts
from packhorse.sources.schema import ATTENTION, CHOSEN, LABELS
from packhorse.util.arrays import IGNORE, TOKENS

if TYPE_CHECKING:
    from trl import SFTTrainer as _SFTTrainer
else:
    _SFTTrainer = trl.SFTTrainer


class SFTTrainer(LabelledMixin, _SFTTrainer):  # type: ignore[misc]
    """TRL's trainer for supervised fine-tuning. The pipeline's `labels` say what is learned.

    It takes TRL's arguments. `train_dataset` and `eval_dataset` may also be a pipeline or a Loader:
    of chats, or of documents with `pack` or `batch(size, labels=True)`.
    """

    _formats = False
    """Whether there is a ``formatting_func``, and no data that TRL would apply it to."""
    _checked_labels: tuple[Pipeline, ...] = ()

    def _stand_in_row(self, pipeline: Pipeline) -> dict[str, Any]:
        # For chats, TRL makes the end of a turn one of the tokens at which generation stops.
        chat = pipeline.source.info.about.chat is not None
        return {"messages": [{"role": "user", "content": ""}]} if chat else {"text": ""}

    def _constructing(self, given: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        held_out = given.get("eval_dataset")
        parts = held_out.values() if isinstance(held_out, dict) else [held_out]
        all_ours = all(
            each is None or is_ours(each) for each in (given.get("train_dataset"), *parts)
        )
        self._formats = all_ours and given.get("formatting_func") is not None
        if all_ours and getattr(given.get("args"), "assistant_only_loss", False):
            # TRL would ask for {% generation %} markers in a template that it never renders.
            return swap_attribute(given["args"], "assistant_only_loss", False)
        return contextlib.nullcontext()

    def _check_pipeline(self, pipeline: Pipeline) -> None:
        if CHOSEN in pipeline.source.schema:
            raise PipelineError(
                "The rows are preference pairs, whose rejected answers SFTTrainer would learn too. "
                'Pass fields={"completion": "chosen"} to .chat(), or use DPOTrainer.'
            )
        if has_unshifted_labels(pipeline.source):
            raise PipelineError(
                f'The "{LABELS}" are those of target=, word_labels= or .mask_tokens(), and '
                "SFTTrainer would take them for the next tokens of a text. Use Transformers' "
                "Trainer, as packhorse.integrations.transformers has it. To teach a causal model to "
                'answer one column with another, use .chat(model, template="plain").'
            )
        if is_prompts(pipeline.source) and pipeline.collator.function is None:
            raise PipelineError(
                "The rows are prompts, which have no answers for SFTTrainer to learn. Leave out "
                "generation=True, or use GRPOTrainer."
            )

    def _unmet_options(self, pipeline: Pipeline, training: bool) -> Unmet:
        args = self.args
        return {
            **unmet_packing(args, pipeline, training),
            **super()._unmet_options(pipeline, training),
            "dataset_text_field": (
                training and is_set(args, "dataset_text_field"),
                f'pass column="{args.dataset_text_field}" to its .tokenize()',
            ),
            "formatting_func": (self._formats, "give it a .map() before .tokenize()"),
        }

    def _inputs_of(self, batch: Any) -> Any:
        if TOKENS not in batch or LABELS not in batch:
            raise PipelineError(
                f'SFTTrainer needs batches with "{TOKENS}" and "{LABELS}". Give chats with answers '
                ".chat(), and documents .tokenize() and then .pack() or .batch(size, labels=True)."
            )
        pipeline = self._current_pipeline()
        if not is_filler(batch) and not any(pipeline is each for each in self._checked_labels):
            self._check_labels(batch)
            self._checked_labels = (*self._checked_labels[-7:], pipeline)
        inputs = super()._inputs_of(batch)
        if ATTENTION not in inputs and "position_ids" not in inputs:  # TRL counts tokens by these.
            inputs[ATTENTION] = torch.ones_like(inputs[TOKENS])
        return inputs

    def _check_labels(self, batch: Any) -> None:
        """Refuse options on what is learned that a first batch belies, by its prompts' labels."""
        assistant, completion = self.args.assistant_only_loss, self.args.completion_only_loss
        if not assistant and completion is None:
            return
        # No document's first token is learned, so its second tells.
        if isinstance(batch, PackedBatch):
            positions = batch["position_ids"]
            positions = positions[0] if positions.ndim == 3 else positions
            second = (positions == 1) & (batch.segment_ids() > 0)
        else:
            real = batch.get(ATTENTION, torch.ones_like(batch[TOKENS]))
            second = (real.cumsum(1) == 2) & (real != 0)
        learned = batch[LABELS][second] != IGNORE
        everything = len(learned) and learned.all()
        remedy = 'make it with .chat(), and without learn="all"'
        refuse_unmet(
            {
                "assistant_only_loss=True": (assistant and everything, remedy),
                "completion_only_loss=True": (completion and everything, remedy),
                "completion_only_loss=False": (
                    completion is False and not assistant and len(learned) and not learned.any(),
                    'pass learn="all" to its .chat()',
                ),
            }
        )
