"""Transformers' Trainer, with a pipeline or a Loader as its ``train_dataset`` or ``eval_dataset``."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packhorse.arrays import IGNORE
from packhorse.errors import NoLengthError, PipelineError, StateError, require, warn
from packhorse.integrations.accelerate import placement
from packhorse.integrations.evaluation import Evaluation
from packhorse.integrations.rounds import KEY, Rounds
from packhorse.integrations.serving import Served, pipeline_of, with_facts
from packhorse.messages import printable
from packhorse.run.loader import Loader
from packhorse.view import Described

torch = require("torch", "The Trainer")
require("accelerate", "The Trainer")
_transformers = require("transformers", "The Trainer")
_utils = require("transformers.trainer_utils", "The Trainer")

if TYPE_CHECKING:
    from transformers import Trainer as _Mixed
    from transformers import Trainer as _Trainer
else:
    _Mixed, _Trainer = object, _transformers.Trainer

STATE_FILE = "packhorse_state.json"
_PREPARED = "_is_accelerate_prepared"


class _Counted(Rounds):
    """The Trainer counts an epoch's steps itself, and has ``done`` of them behind it."""

    done = 0

    def set_epoch(self, epoch: int) -> None:
        self.round = epoch

    def _begin(self) -> int:
        self._step, self._out_of, self.done = self.done, len(self), 0
        return super()._begin()


class _Scored(Evaluation):
    """One evaluation and its sums. To Accelerate, it is the dataloader that is under way."""

    remainder = -1
    end_of_dataloader = False
    batch: Any = None
    loss: Any = None
    """The latest batch's, until it has been gathered."""
    sums: Any = None
    """The loss times its labels, the labels, and the rows."""

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        ahead = next(batches, None)
        while ahead is not None:
            self.batch, ahead = ahead, next(batches, None)
            self.end_of_dataloader = ahead is None
            yield self.batch

    def collect(self, values: Any) -> Any:
        """The Trainer's ``gather_function``. It is first given the loss, repeated by the wrong size."""
        if self.loss is not None:
            values, self.loss = self.loss.repeat(_rows(self.batch)), None
        return self.gather(self.batch, values)


@dataclass
class _Training:
    data: Any
    rounds: _Counted
    start: dict[str, str] | None
    before: tuple[int, dict[str, str]] | None = None
    """An optimiser step, and the state before its batches were taken."""


class TrainerMixin(_Mixed):  # type: ignore[misc]
    """Put it before any Trainer class. Data that is not Packhorse's is handled as before.

    The pipeline's ``.batch()`` sets the batch size. Checkpoints hold the data's position.
    """

    _training: _Training | None = None
    _scoring: _Scored | None = None

    def _placement(self, data: Any) -> dict[str, Any]:
        """Where batches go, once it is clear that this Trainer can take them."""
        pipeline = pipeline_of(data)
        if not hasattr(_Trainer, "get_resumed_dataloader"):
            raise PipelineError(
                f"The Trainer of Transformers {_transformers.__version__} can't resume without "
                'replaying its data. Run `pip install "transformers>=5.27"`.'
            )
        if pipeline.size is None:
            raise PipelineError(
                "The pipeline makes the batches here, and this one has none. End it with "
                f".batch({self.args.per_device_train_batch_size})."
            )
        if self.args.auto_find_batch_size:
            raise PipelineError(
                "auto_find_batch_size can't change a pipeline's batches. Leave it out, and set the "
                "size with .batch()."
            )
        if pipeline.packed and self.args.n_gpu > 1:
            raise PipelineError(
                f"The Trainer would split each batch over {self.args.n_gpu} GPUs, which breaks the "
                "bounds of packed documents. Start one process for each GPU with torchrun."
            )
        return placement(self.accelerator, self.get_tp_size())

    def get_train_dataloader(self) -> Any:
        data = self.train_dataset
        if not _is_ours(data):
            return super().get_train_dataloader()
        if self._training is None or self._training.data is not data:
            accumulate = self.args.gradient_accumulation_steps
            rounds = _Counted(data, accumulate=accumulate, **self._placement(data))
            try:
                len(rounds)
            except NoLengthError:  # The Trainer has made sure of max_steps.
                rounds = _Counted(rounds, steps=self.args.max_steps * accumulate)
            self._training = _Training(data, rounds, None)
            with contextlib.suppress(StateError):  # An iterator that runs once has none.
                self._training.start = rounds.state_dict(gather=False)
        return self._training.rounds

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _Counted):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.done = num_batches
        return dataloader

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(self.train_dataset):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        self.get_train_dataloader()
        assert self._training is not None
        rounds, start, folder = self._training.rounds, self._training.start, resume_from_checkpoint
        if start is not None and (rounds.round or rounds.step):
            rounds.load_state_dict(start)  # After a look at a batch, or another trial of a search.
        if folder is True:
            folder = _utils.get_last_checkpoint(self.args.output_dir)
        if folder and os.path.isdir(folder):
            self._restore(rounds, Path(folder, STATE_FILE))
        with rounds:
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _restore(self, rounds: Rounds, path: Path) -> None:
        try:
            if not path.is_file():
                raise StateError("There is no such file, so the data's position is not known.")
            rounds.load_state_dict({KEY: path.read_text(encoding="utf-8", errors="replace")})
        except StateError as error:
            problem = f"{printable(path)}: {error}"
            if not self.args.ignore_data_skip:
                raise StateError(
                    f"{problem} To resume the model and begin the data anew, set "
                    "ignore_data_skip=True."
                ) from None
            warn(f"{problem} As ignore_data_skip is set, the data begins anew.")

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._training is not None and getattr(self.args, "enable_jit_checkpoint", False):
            # A signal may save a checkpoint within the step, and on one rank alone.
            state = self._training.rounds.state_dict(gather=False)
            self._training.before = self.state.global_step, state
        return super().get_batch_samples(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        training, step = self._training, self.state.global_step
        if training is not None and training.data is self.train_dataset:
            if training.before is None:
                state = training.rounds.state_dict()
            else:
                within, state = training.before[0] == step, training.before[1]
                state = state if within else training.rounds.state_dict(gather=False)
            if self.args.should_save:  # First, so that a whole checkpoint never lacks it.
                folder = Path(self._get_output_dir(trial), f"{_utils.PREFIX_CHECKPOINT_DIR}-{step}")
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STATE_FILE).write_text(state[KEY], encoding="utf-8")
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def num_examples(self, dataloader: Any) -> Any:
        if not isinstance(dataloader, _Counted | _Scored):
            return super().num_examples(dataloader)
        return len(dataloader) * dataloader.world_size * (pipeline_of(dataloader).size or 1)

    def _prepare_inputs(self, inputs: Any) -> Any:
        return with_facts(super()._prepare_inputs(inputs), inputs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        if self._scoring is not None:
            count = super()._get_num_items_in_batch(batch_samples, device)
            # It has divided by the peers that share a batch, though it did not add up their counts.
            count = count if count is None else count * self.get_tp_size()
        elif _is_ours(self.train_dataset):
            count = super()._get_num_items_in_batch(list(map(_uncounted, batch_samples)), device)
        else:
            return super()._get_num_items_in_batch(batch_samples, device)
        return count + (count == 0) if torch.is_tensor(count) else count  # 0 / 0 is NaN.

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._training is None or not _is_filler(inputs):
            return super().training_step(model, inputs, *args, **kwargs)
        # The model must run, to keep the ranks in step. A subclass may have a loss of its own.
        inputs, loss = _runnable(inputs, self._training.rounds), self.compute_loss
        with _swapped(self, "compute_loss", lambda *args, **kwargs: loss(*args, **kwargs) * 0):
            return super().training_step(model, inputs, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not _is_ours(data):
            return super().get_eval_dataloader(eval_dataset)
        return _Scored(data, **self._placement(data))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not _is_ours(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return _Scored(test_dataset, **self._placement(test_dataset))

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _Scored):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        dataloader.sums = torch.zeros(3, dtype=torch.float64)
        prepared = (
            hasattr(self.model, _PREPARED) or self.is_fsdp_enabled or self.is_deepspeed_enabled
        )
        step = partial(self._scored_step, self.prediction_step)  # Around a subclass's own, too.
        self.accelerator.gradient_state._add_dataloader(dataloader)
        try:
            with (
                dataloader,
                _swapped(self, "_scoring", dataloader),
                _swapped(self, "gather_function", dataloader.collect),
                _swapped(self, "prediction_step", step),
            ):
                output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.accelerator.gradient_state._remove_dataloader(dataloader)
            if not prepared and self.model_wrapped is self.model:
                # Or else a later train() takes it for wrapped in DDP, and each rank trains alone.
                self.model.__dict__.pop(_PREPARED, None)
        # As bytes, since not every device has float64.
        mine = dataloader.sums.view(torch.uint8)[None].to(self.args.device)
        # From peers too, as under context parallelism each has the loss of a part of the batch.
        sums = self.accelerator.gather(mine).cpu().view(torch.float64)
        loss, labels, rows = sums.sum(0).tolist()
        name = f"{kwargs.get('metric_key_prefix', args[3] if len(args) > 3 else 'eval')}_loss"
        if labels:
            output.metrics[name] = loss / labels
        return output._replace(num_samples=int(rows) * dataloader.world_size // len(sums))

    def _scored_step(self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        scoring = self._scoring
        assert scoring is not None
        if _is_filler(inputs):
            inputs, rows, labels = _runnable(inputs, scoring), 0, 0
        else:
            rows, labels = _rows(inputs), self._labels_in(inputs)
        # Each batch's own mean, with nothing from other ranks, as it is weighted here.
        with _swapped(self.args, "average_tokens_across_devices", False):
            loss, *rest = step(model, inputs, *args, **kwargs)
        labels = 0 if loss is None else labels
        scoring.sums += scoring.sums.new_tensor([labels and loss.item() * labels, labels, rows])
        scoring.loss = loss
        return loss, *rest

    def _labels_in(self, batch: Any) -> int:
        """How many labels a batch's loss is the mean of."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if not torch.is_tensor(labels):
            return _rows(batch)
        shifted = self._loss_shifts_labels and "shift_labels" not in batch and labels.ndim > 1
        return int(((labels[..., 1:] if shifted else labels) != IGNORE).sum())


class Trainer(TrainerMixin, _Trainer):  # type: ignore[misc]
    """Transformers' own Trainer with the mixin."""


def _is_ours(data: Any) -> bool:
    return isinstance(data, Described | Loader | Served)


def _is_filler(batch: Any) -> bool:
    return bool(getattr(batch, "filler", False))


def _rows(batch: Any) -> int:
    return int(_transformers.trainer_pt_utils.find_batch_size(batch) or 0)


def _uncounted(batch: Any) -> Any:
    """A filler may be the copy of a row, whose labels must not count."""
    if not _is_filler(batch):
        return batch
    names = [name for name in ("labels", "shift_labels") if torch.is_tensor(batch.get(name))]
    return {name: torch.full_like(batch[name], IGNORE, dtype=torch.int64) for name in names}


def _runnable(filler: Any, served: Served) -> Any:
    """A filler on which any model has a finite loss, to be thrown away: NaN would spread."""
    if not _rows(filler):
        with Loader(Described(pipeline_of(served)), world_size=1, epoch=0, workers=0) as loader:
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


@contextlib.contextmanager
def _swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute of one object, for a while."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
