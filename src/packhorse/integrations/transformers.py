"""Transformers' Trainer, with a pipeline or a Loader as its ``train_dataset`` or ``eval_dataset``."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from packhorse.collate.batch import map_leaves
from packhorse.errors import NoLengthError, PipelineError, StateError, require, warn
from packhorse.integrations import accelerate_internals, transformers_internals
from packhorse.integrations.accelerate import placement
from packhorse.integrations.adapter import (
    LoaderAdapter,
    is_filler,
    is_ours,
    pipeline_of,
    swap_attribute,
    with_facts,
)
from packhorse.integrations.evaluation import Evaluation
from packhorse.integrations.model_checks import checked_step
from packhorse.integrations.rounds import KEY, Rounds
from packhorse.integrations.trainer_arguments import check_arguments, check_training_arguments
from packhorse.integrations.transformers_internals import TrainerHooks, batch_size_of
from packhorse.loader.changes.state import Changes, allowed_changes
from packhorse.loader.loader import Controls, Loader
from packhorse.loader.view import Loadable
from packhorse.messages import printable
from packhorse.pipeline import Pipeline
from packhorse.plan.buckets import Bucketer
from packhorse.plan.whole_blocks import WholeBlocks
from packhorse.sources.schema import CHOSEN
from packhorse.util.arrays import IGNORE

torch = require("torch", "The Trainer")
require("accelerate", "The Trainer")
_transformers = require("transformers", "The Trainer")
_utils = require("transformers.trainer_utils", "The Trainer")

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = _transformers.Trainer

STATE_FILE = "packhorse_state.json"


class TrainerRounds(Rounds):
    """Rounds that follow the Trainer, which counts an epoch's steps and has ``done`` behind it."""

    done = 0

    def set_epoch(self, epoch: int) -> None:
        """Begin the round that the Trainer names."""
        self.round = epoch

    def _begin(self) -> int:
        self._step, self._out_of, self.done = self.done, len(self), 0
        return super()._begin()


class TrainerEvaluation(Evaluation):
    """One evaluation by the Trainer, with its sums. Accelerate takes it for the active dataloader."""

    remainder = -1
    end_of_dataloader = False
    batch: Any = None
    loss: Any = None
    """The latest batch's loss, until it has been gathered."""
    sums: Any = None
    """The loss times its labels, the labels, and the rows."""
    positions: list[Any]
    """Where the rows of each step stand in the data, if they come in another order."""

    def __init__(self, data: Any, joined: bool, **options: Any) -> None:
        self._joined = joined
        super().__init__(data, **options)

    def _needs_order(self, pipeline: Pipeline) -> bool:
        """Return False, which keeps the faster buckets, if results are joined and one a row."""
        collator = pipeline.collator
        if not isinstance(pipeline.batcher, Bucketer | WholeBlocks) or not self._joined:
            return True
        if collator.user_code or collator.dummy_image:
            return True
        return pipeline.source.info.streamed or CHOSEN in pipeline.source.schema

    def gather_positions(self, device: Any) -> None:
        """Learn from all ranks which rows are in the current step."""
        if not self._needs_order(pipeline_of(self)):
            mine = torch.tensor(self.batch._draws, dtype=torch.int64, device=device)
            self.positions.append(self.gather(self.batch, mine).cpu().numpy())

    def in_order(self, results: Any) -> Any:
        """Put the joined results of all steps in the order of the data."""
        if not self.positions:
            return results
        order = np.argsort(np.concatenate(self.positions))

        def arranged(part: Any) -> Any:
            return part[order] if part is not None and len(part) == len(order) else part

        return map_leaves(arranged, results)

    def _served(self) -> Iterator[Any]:
        return super().__iter__()

    def __iter__(self) -> Iterator[Any]:
        batches, self.positions = self._served(), []
        ahead = next(batches, None)
        while ahead is not None:
            self.batch, ahead = ahead, next(batches, None)
            self.end_of_dataloader = ahead is None
            yield self.batch

    def collect(self, values: Any) -> Any:
        """Gather values from all ranks, as the Trainer's ``gather_function``.

        Its first call in a step is for the loss, which the Trainer has repeated by the wrong batch
        size.
        """
        if self.loss is not None:
            values, self.loss = self.loss.repeat(batch_size_of(self.batch)), None
        return self.gather(self.batch, values)


@dataclass
class _TrainingData:
    """A Trainer's ``train_dataset``, the rounds made of it, and their state at the ``start``."""

    data: Any
    rounds: TrainerRounds
    start: dict[str, str] | None
    before: tuple[int, dict[str, str]] | None = None
    """An optimiser step, and the state before its batches were taken."""


class TrainerMixin(TrainerHooks):
    """Lets any Trainer class take Packhorse's data: `class Mine(TrainerMixin, Seq2SeqTrainer)`.

    `train_dataset` and `eval_dataset` may be pipelines that end in `.batch()` or `.bucket()`,
    Loaders or Rounds. Data that is not Packhorse's is handled as before.

    Batches go to the model with all their keys, and have their attributes in `compute_loss`. Ranks
    that share a model by tensor or context parallelism get the same batches. A filler of any form
    adds nothing to the gradient. In evaluation, buckets are still sorted, and their results are put
    back in the order of the data.

    These are refused:

    - `auto_find_batch_size`, DeepSpeed's sequence parallelism, and packs in one process that has
      several GPUs.
    - `per_device_train_batch_size`, `dataloader_drop_last`, `data_seed`, `train_sampling_strategy`
      and `split_batches`, where they are set and the pipeline does otherwise.
    - A subclass's own `_get_train_sampler`.
    - A `data_collator` that the pipeline does not have, unless it is one of Transformers' own that
      only pad.
    """

    _training: _TrainingData | None = None
    _evaluation: TrainerEvaluation | None = None

    def _placement(self, data: Any) -> dict[str, Any]:
        """Refuse a Trainer that can't take the batches, and return their rank and device."""
        if not hasattr(_Trainer, "get_resumed_dataloader"):
            raise PipelineError(
                f"The Trainer of Transformers {_transformers.__version__} can't resume without "
                'replaying its data. Run `pip install "transformers>=5.27"`.'
            )
        check_arguments(self, pipeline_of(data))
        return placement(self.accelerator, self.get_tp_size())

    def get_train_dataloader(self) -> Any:
        data = self.train_dataset
        if not is_ours(data):
            return super().get_train_dataloader()
        if self._training is None or self._training.data is not data:
            rounds = self._rounds_of(data)
            check_training_arguments(self, pipeline_of(rounds))
            self._training = _TrainingData(data, rounds, None)
            with contextlib.suppress(StateError):  # An iterator that runs once has none.
                self._training.start = rounds.state_dict(gather=False)
        return self._training.rounds

    def _rounds_of(self, data: Any) -> TrainerRounds:
        accumulate = self.args.gradient_accumulation_steps
        rounds = TrainerRounds(data, accumulate=accumulate, **self._placement(data))
        try:
            len(rounds)
        except NoLengthError:  # The Trainer has made sure of max_steps.
            return TrainerRounds(rounds, steps=self.args.max_steps * accumulate)
        return rounds

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, TrainerRounds):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.done = num_batches
        return dataloader

    def train(
        self, resume_from_checkpoint: Any = None, *args: Any, allow: Changes = (), **kwargs: Any
    ) -> Any:
        """Train, and on a resume go on with the batch after the checkpoint's.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last one. One that lacks
                `packhorse_state.json`, or is of other data, is refused. With
                `ignore_data_skip=True` it is accepted, and the data begins anew.
            *args: As for the Trainer's own `train`.
            allow: What may have changed in the data since the checkpoint, as for
                `Loader.load_state_dict`.
            **kwargs: As for the Trainer's own `train`.
        """
        allowed = allowed_changes(allow)
        if not is_ours(self.train_dataset):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        self.get_train_dataloader()
        assert self._training is not None
        rounds, start, folder = self._training.rounds, self._training.start, resume_from_checkpoint
        if start is not None and (rounds.round or rounds.step):
            rounds.load_state_dict(start)  # After a look at a batch, or another trial of a search.
        if folder is True:
            folder = _utils.get_last_checkpoint(self.args.output_dir)
        if folder and os.path.isdir(folder):
            self._restore(rounds, Path(folder, STATE_FILE), allowed)
            self._check_steps(rounds, Path(folder))
        with rounds:
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _check_steps(self, rounds: Rounds, checkpoint: Path) -> None:
        """Refuse to count in epochs after a change, as the Trainer takes all its steps to be alike."""
        if self.args.max_steps > 0 or not Controls(rounds.loader).has_changed:
            return
        done = _transformers.TrainerState.load_from_json(
            checkpoint / "trainer_state.json"
        ).global_step
        left = (len(rounds.loader) - rounds.loader.step) // rounds.accumulate
        raise PipelineError(
            "The data has changed in this epoch, so num_train_epochs would end the run too early or "
            "too "
            f"late. Set max_steps: {done + left} ends with epoch {rounds.loader.epoch:,} of the data, "
            f"and each further epoch has about {len(rounds) // rounds.accumulate:,} steps."
        )

    def _restore(self, rounds: Rounds, path: Path, allow: Changes) -> None:
        """Load the data's position from a checkpoint. With ``ignore_data_skip``, a fault only warns."""
        try:
            if not path.is_file():
                raise StateError("There is no such file, so the data's position is not known.")
            rounds.load_state_dict(
                {KEY: path.read_text(encoding="utf-8", errors="replace")}, allow=allow
            )
        except StateError as error:
            problem = f"{printable(path)}: {error}"
            if not self.args.ignore_data_skip:
                raise StateError(
                    f"{problem} To resume the model and begin the data anew, set "
                    "ignore_data_skip=True."
                ) from None
            warn(f"{problem} As ignore_data_skip is set, the data begins anew.")

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._training is not None and self.args.enable_jit_checkpoint:
            # A signal may save a checkpoint within the step, and on one rank alone.
            state = self._training.rounds.state_dict(gather=False)
            self._training.before = self.state.global_step, state
        return super().get_batch_samples(*args, **kwargs)

    def _before_checkpoint(self, folder: Path) -> None:
        """Save the data's position first, so that a whole checkpoint never lacks it."""
        training = self._training
        if training is None or training.data is not self.train_dataset:
            return
        if training.before is None:
            state = training.rounds.state_dict()
        else:
            within, state = training.before[0] == self.state.global_step, training.before[1]
            state = state if within else training.rounds.state_dict(gather=False)
        if self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(state[KEY], encoding="utf-8")

    def num_examples(self, dataloader: Any) -> Any:
        if not isinstance(dataloader, TrainerRounds | TrainerEvaluation):
            return super().num_examples(dataloader)
        return len(dataloader) * dataloader.world_size * (pipeline_of(dataloader).size or 1)

    def _corrected_count(self, count: Any) -> Any:
        if self._evaluation is not None:
            # It has divided by the peers that share a batch, though it did not add up their counts.
            count = count if count is None else count * self.get_tp_size()
        elif not is_ours(self.train_dataset):
            return count
        return count + (count == 0) if torch.is_tensor(count) else count  # 0 / 0 is NaN.

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._training is None or self._training.data is not self.train_dataset:
            return super().training_step(model, inputs, *args, **kwargs)
        with checked_step([model], pipeline_of(self._training.rounds), inputs):
            if not is_filler(inputs):
                return super().training_step(model, inputs, *args, **kwargs)
            # The model must run, to keep the ranks in step.
            inputs = _runnable_filler(inputs, self._training.rounds)
            with transformers_internals.zero_loss(self):
                return super().training_step(model, inputs, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not is_ours(data):
            return super().get_eval_dataloader(eval_dataset)
        return self._evaluation_of(data)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not is_ours(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return self._evaluation_of(test_dataset)

    def _evaluation_of(self, data: Any) -> TrainerEvaluation:
        return TrainerEvaluation(data, self.args.eval_do_concat_batches, **self._placement(data))

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, TrainerEvaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        dataloader.sums = torch.zeros(3, dtype=torch.float64)
        sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        prepared = sharded or accelerate_internals.is_prepared(self.model)
        step = partial(self._evaluation_step, self.prediction_step)  # Around a subclass's own, too.
        metrics = self.compute_metrics
        if metrics is not None and not self.args.batch_eval_metrics:
            metrics = partial(_metrics_in_order, metrics, dataloader)
        try:
            with (
                accelerate_internals.as_active_dataloader(self.accelerator, dataloader),
                dataloader,
                swap_attribute(self, "_evaluation", dataloader),
                transformers_internals.evaluating_with(self, dataloader.collect, step, metrics),
            ):
                output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            if not prepared and self.model_wrapped is self.model:
                # Or else a later train() takes it for wrapped in DDP, and each rank trains alone.
                accelerate_internals.forget_prepared(self.model)
        # As bytes, since not every device has float64.
        mine = dataloader.sums.view(torch.uint8)[None].to(self.args.device)
        # From peers too, as under context parallelism each has the loss of a part of the batch.
        sums = self.accelerator.gather(mine).cpu().view(torch.float64)
        loss, labels, rows = sums.sum(0).tolist()
        name = f"{kwargs.get('metric_key_prefix', args[3] if len(args) > 3 else 'eval')}_loss"
        if labels:
            output.metrics[name] = loss / labels
        return output._replace(
            predictions=dataloader.in_order(output.predictions),
            label_ids=dataloader.in_order(output.label_ids),
            num_samples=int(rows) * dataloader.world_size // len(sums),
        )

    def _evaluation_step(
        self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run the Trainer's prediction step, and add its loss, weighted by its labels, to the sums."""
        evaluation = self._evaluation
        assert evaluation is not None
        if is_filler(inputs):
            inputs, rows, labels = _runnable_filler(inputs, evaluation), 0, 0
        else:
            rows, labels = batch_size_of(inputs), self._labels_in(inputs)
        # Each batch's own mean, with nothing from other ranks, as it is weighted here.
        with (
            swap_attribute(self.args, "average_tokens_across_devices", False),
            checked_step([model], pipeline_of(evaluation), inputs),
        ):
            loss, *rest = step(model, inputs, *args, **kwargs)
        evaluation.gather_positions(self.args.device)
        labels = 0 if loss is None else labels
        evaluation.sums += evaluation.sums.new_tensor(
            [labels and loss.item() * labels, labels, rows]
        )
        evaluation.loss = loss
        return loss, *rest

    def _labels_in(self, batch: Any) -> int:
        """Return how many labels a batch's loss is the mean of."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if not torch.is_tensor(labels):
            return batch_size_of(batch)
        shifts = transformers_internals.shifts_labels(self)
        shifted = shifts and "shift_labels" not in batch and labels.ndim > 1
        return int(((labels[..., 1:] if shifted else labels) != IGNORE).sum())


class Trainer(TrainerMixin, _Trainer):  # type: ignore[misc]
    """Transformers' own Trainer, which also takes pipelines, as `TrainerMixin` describes."""


def _metrics_in_order(metrics: Any, evaluation: TrainerEvaluation, prediction: Any) -> Any:
    names = "predictions", "label_ids", "inputs", "losses"
    return metrics(type(prediction)(*(evaluation.in_order(getattr(prediction, n)) for n in names)))


def _runnable_filler(filler: Any, adapter: LoaderAdapter) -> Any:
    """Return a filler on which any model has a finite loss, as zero times NaN is still NaN."""
    if not batch_size_of(filler):
        with Loader(Loadable(pipeline_of(adapter)), world_size=1, epoch=0, workers=0) as loader:
            values = dict(next(loader.take(1)))
    else:
        values = {name: value for name, value in filler.items() if name != "num_items_in_batch"}
        labels: Any = values.get("labels")
        mask: Any = values.get("attention_mask")
        if torch.is_tensor(labels) and (labels == IGNORE).all():
            values["labels"] = torch.zeros_like(labels)
        if torch.is_tensor(mask) and not mask.any():
            values["attention_mask"] = torch.ones_like(mask)
    return with_facts(values, filler)
