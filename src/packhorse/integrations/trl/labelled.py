"""What the trainers that learn from a batch's own tokens share: the inputs that the model gets."""

import inspect
from typing import Any

from packhorse.errors import PipelineError, warn
from packhorse.integrations.adapter import pipeline_of
from packhorse.integrations.trainer_arguments import Unmet
from packhorse.integrations.trl.base import TRLMixin
from packhorse.integrations.trl.options import is_set, length_limit, unmet_shapes
from packhorse.messages import show
from packhorse.pipeline import Pipeline
from packhorse.sources.schema import LABEL_COLUMNS, MODEL_INPUTS, WEIGHTS
from packhorse.util.arrays import TOKENS

_INPUTS = (TOKENS, *MODEL_INPUTS, *LABEL_COLUMNS)


class LabelledMixin(TRLMixin):
    """The base of the trainers whose batches are token ids with labels, and other columns."""

    _loss_columns: tuple[str, ...] = ()
    """The other columns that TRL's loss reads."""
    _unread_columns: tuple[str, ...] = (WEIGHTS,)
    """The columns that are meant for a loss, and that TRL's would pass over."""
    _warned_of_length = False

    def _unmet_options(self, pipeline: Pipeline, training: bool) -> Unmet:
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        return unmet_shapes(self.args, pipeline, tokenizer)

    def _current_pipeline(self) -> Pipeline:
        return pipeline_of(self._evaluation or self.train_dataset)

    def _inputs_of(self, batch: Any) -> Any:
        pipeline, inputs = self._current_pipeline(), batch.copy()
        self._warn_of_length(pipeline, batch[TOKENS].shape[1])
        for name in batch.keys() & set(self._unread_columns):
            raise PipelineError(
                f"The batches have a column {show(name)}, which the loss of {type(self).__name__} "
                f"does not read. Drop it with .remove_columns({show(name)}), or take it out of the "
                "inputs in a compute_loss of your own."
            )
        if self.args.remove_unused_columns and pipeline.collator.function is None:
            model = getattr(self.model, "get_base_model", lambda: self.model)()
            used = {*_INPUTS, *self._loss_columns, *inspect.signature(model.forward).parameters}
            for name in set(pipeline.source.schema.names) - used:
                inputs.pop(name, None)
                if f"{name}_mask" not in used:
                    inputs.pop(f"{name}_mask", None)
        return inputs

    def _warn_of_length(self, pipeline: Pipeline, width: int) -> None:
        """Warn once of rows that TRL would have cut, as its default can't be told from a choice."""
        most = self.args.max_length
        if self._warned_of_length or not most or width <= most or is_set(self.args, "max_length"):
            return
        if length_limit(pipeline) is None:
            self._warned_of_length = True
            warn(
                f"A batch has rows of {width:,} tokens. The config's max_length={most} is not applied, "
                f"as the pipeline makes the batches. Pass max_length={most} to its .batch() or "
                ".bucket(), or set max_length=None in the config."
            )
