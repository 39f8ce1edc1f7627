"""What the trainers of preference pairs share: the form of their batches, and each pair's weight."""

from typing import Any

from packhorse.collate.chats import ChatCollator
from packhorse.errors import DataError, PipelineError
from packhorse.integrations.adapter import is_filler, is_ours
from packhorse.integrations.transformers_internals import batch_size_of
from packhorse.integrations.trl.base import torch
from packhorse.integrations.trl.labelled import LabelledMixin
from packhorse.messages import show
from packhorse.pipeline import Pipeline
from packhorse.sources.schema import ATTENTION, CHOSEN, LABELS
from packhorse.util.arrays import TOKENS


class RowMeanMixin(LabelledMixin):
    """The base of the trainers whose loss is the mean of one batch's pairs or rows.

    It is weighted here so that all those of an optimiser step count alike, however they are dealt
    to ranks and batches.
    """

    def _labels_in(self, batch: Any) -> int:
        return self._weight_of(batch)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        if is_ours(self.train_dataset):
            mine = sum(self._weight_of(batch) for batch in batches if not is_filler(batch))
            count = max(self._sum_over_ranks(mine), 1)
        return batches, count

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if not self.model.training or num_items_in_batch is None or not is_ours(self.train_dataset):
            return result
        # The Trainer and DDP divide by the number of batches in the step.
        batches = self.current_gradient_accumulation_steps * self.accelerator.num_processes
        share = self._weight_of(inputs) * batches / num_items_in_batch
        return (result[0] * share, result[1]) if return_outputs else result * share


class PairMixin(RowMeanMixin):
    """The base of the trainers whose batch is the chosen sides and then the rejected ones."""

    def _check_pipeline(self, pipeline: Pipeline) -> None:
        name, collator = type(self).__name__, pipeline.collator
        if collator.function is not None:
            return
        if CHOSEN not in pipeline.source.schema:
            raise PipelineError(
                f'{name} needs preference pairs. Give .chat(model) to records with "chosen" and '
                '"rejected", or name those columns with its fields=.'
            )
        if not isinstance(collator, ChatCollator) or collator.dummy_image:
            raise PipelineError(
                f"{name} takes a row for each side of a pair, and no other. End the pipeline with "
                ".batch(size) or .bucket(max_tokens=), without .pack(), labels= and dummy_image=."
            )

    def _weight_of(self, batch: Any) -> int:
        return batch_size_of(batch) // 2

    def _inputs_of(self, batch: Any) -> Any:
        pipeline = self._current_pipeline()
        if pipeline.collator.function is not None:
            return super()._inputs_of(batch)
        if is_filler(
            batch
        ):  # It has one row, and a loss needs two sides with something to predict.
            ones = batch[TOKENS].new_ones(2, 2)
            inputs = {
                TOKENS: ones * pipeline.pad_id,
                ATTENTION: ones,
                LABELS: ones * pipeline.pad_id,
            }
            columns = (name for name in self._loss_columns if name in pipeline.source.schema)
            return self._from_labels(inputs | dict.fromkeys(columns, ones[0, :1].float()))
        inputs = super()._inputs_of(batch)
        for name in inputs.keys() & set(self._loss_columns):
            inputs[name] = _number_of_each_pair(batch, name, pipeline)
        return self._from_labels(inputs)

    def _from_labels(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Replace the labels by what TRL's loss reads in their place."""
        del inputs[LABELS]
        return inputs


def _number_of_each_pair(batch: Any, name: str, pipeline: Pipeline) -> Any:
    """Return a column's number for each pair. The batch has it for each side."""
    column, pairs = batch[name], batch_size_of(batch) // 2
    is_numbers = torch.is_tensor(column) and column.ndim == 1
    if is_numbers and column.isfinite().all():
        return column[:pairs].float()
    at = int(column.isfinite().int().argmin()) if is_numbers else 0
    place = place_in(batch, at, pipeline)
    raise DataError(
        f"{place}, column {show(name)}: each pair needs one finite number, found "
        f"{show(column[at].tolist() if torch.is_tensor(column) else column[at])}. Fill it in with "
        f".map(), or drop the column with .remove_columns({show(name)})."
    )


def place_in(batch: Any, at: int, pipeline: Pipeline) -> str:
    """Describe where one of a batch's rows came from, for an error message."""
    source = pipeline.source
    if source.info.streamed:
        return source.info.label
    return source.provenance.root.provenance.place(int(batch.rows[at]))
