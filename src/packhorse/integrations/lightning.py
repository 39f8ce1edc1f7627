"""The adapters for Lightning: a DataModule for its Trainer, and two functions for Fabric."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from packhorse.collate.batch import BatchFacts
from packhorse.errors import PipelineError, StateError, require
from packhorse.integrations import lightning_internals
from packhorse.integrations.adapter import is_filler, pipeline_of, with_facts
from packhorse.integrations.evaluation import Evaluation
from packhorse.integrations.model_checks import checked_step
from packhorse.integrations.rounds import Rounds
from packhorse.loader.changes.state import Changes, allowed_changes
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningDataModule
else:
    _lightning = require("lightning.pytorch", "The DataModule")
    Callback, LightningDataModule = _lightning.Callback, _lightning.LightningDataModule


def setup(
    fabric: Any,
    data: Any,
    *,
    steps: int | None = None,
    accumulate: int | None = None,
    allow: Changes = (),
) -> Rounds:
    """Return training batches on Fabric's device, in place of `fabric.setup_dataloaders`.

    Put them in the state that you give to `fabric.save` and `fabric.load`.

    Args:
        fabric: A launched Fabric, which gives the data-parallel rank and the device.
        data: A pipeline that ends in `.batch()` or `.bucket()`, or a Loader of one.
        steps: The batches in a round, on each rank. The default is the number in epoch 0. A stream
            needs it.
        accumulate: The number of batches to an optimiser step.
        allow: What may have changed in the data since the checkpoint, as for
            `Loader.load_state_dict`.
    """
    options = _placement(fabric.strategy) | {"accumulate": accumulate, "device": fabric.device}
    return Rounds(data, steps=steps, allow=allow, **options)


def setup_evaluation(fabric: Any, data: Any) -> Evaluation:
    """Return batches for evaluation on Fabric's device.

    Args:
        fabric: A launched Fabric, which gives the data-parallel rank and the device.
        data: A pipeline that ends in `.batch()` or `.bucket()`, or a Loader of one.
    """
    return Evaluation(data, device=fabric.device, **_placement(fabric.strategy))


def _placement(strategy: Any) -> dict[str, Any]:
    """Return the data-parallel rank and world size, which tensor parallelism makes smaller."""
    found = getattr(strategy, "distributed_sampler_kwargs", None) or {"rank": 0, "num_replicas": 1}
    return {"rank": found["rank"], "world_size": found["num_replicas"]}


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Gives pipelines or Loaders to Lightning's Trainer, and keeps their position in checkpoints.

    A subclass may set `self.train` and the others in `setup`. Attributes such as `batch.epoch`
    reach the step, though precision plugins and DDP rebuild the batch. With manual optimisation,
    pass a Loader that has its `accumulate=`.

    The Trainer's `limit_train_batches` shortens each of its epochs, and the next goes on with the
    next batch. If it is no multiple of `accumulate_grad_batches`, `batch.step_targets` raises.
    `overfit_batches` is refused.

    Args:
        train: A pipeline that ends in `.batch()` or `.bucket()`, or a Loader of one.
        val: The same for validation, or a list of them. A filler's step runs, but adds nothing to
            `self.log` or to the module's TorchMetrics.
        test: The same for testing.
        predict: The same for prediction. Predictions come in the order of the data, without
            fillers. On several ranks each has its own, and a `BasePredictionWriter` gets their
            places as `batch_indices`.
        steps: The batches in each of the Trainer's epochs, on each rank. The default is the number
            in epoch 0. A stream needs it.
        resume: With False, a checkpoint restores all but the data, which begins anew. Otherwise a
            checkpoint without this module's state is refused.
        allow: What may have changed in the data since the checkpoint, as for
            `Loader.load_state_dict`.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        steps: int | None = None,
        resume: bool = True,
        allow: Changes = (),
    ) -> None:
        super().__init__()
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self._steps, self._resume, self._allowed = steps, resume, allowed_changes(allow)
        self._rounds: _LightningRounds | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._evaluations: list[_LightningEvaluation] = []

    def train_dataloader(self) -> Rounds:
        before = self._rounds if self._rounds and self._rounds.trainer is self.trainer else None
        if self._rounds is None or before is None or before.given is not self.train:
            options = self._options("train")
            if self.trainer.overfit_batches:
                raise PipelineError(
                    "overfit_batches can't hold a pipeline to the same batches. Leave it out, and "
                    "begin the pipeline with .take(rows)."
                )
            if self.trainer.lightning_module.automatic_optimization:
                options["accumulate"] = self.trainer.accumulate_grad_batches
            rounds = _LightningRounds(self.train, steps=self._steps, **options)
            len(rounds)  # Lightning would take a stream's lack of one for an endless epoch.
            rounds.trainer, rounds.given = self.trainer, self.train
            rounds.pending, rounds.restored = _queue(), not self._resume
            self._rounds = rounds
            if before is not None:
                before.close()
                rounds.restored = before.restored
                with contextlib.suppress(StateError):  # The same data, built again, goes on.
                    Rounds.load_state_dict(rounds, before.state_dict())
            self._restore()
        return self._rounds

    def val_dataloader(self) -> Any:
        return [] if self.val is None else self._evaluation("val")

    def test_dataloader(self) -> Any:
        return self._evaluation("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation("predict")

    def _evaluation(self, name: str) -> list[Evaluation]:
        """Return an Evaluation for each pipeline of ``val``, ``test`` or ``predict``."""
        data, options = getattr(self, name), self._options(name)
        made = [
            _LightningEvaluation(each, name == "predict", **options)
            for each in (data if isinstance(data, list | tuple) else [data])
        ]
        self._evaluations += made
        return list(made)

    def _options(self, name: str) -> dict[str, Any]:
        """Return the rank and world size for some data, and see that the Trainer has the callback."""
        trainer = self.trainer
        if getattr(self, name) is None:
            raise PipelineError(f"The DataModule has no data for this. Pass {name}=.")
        if trainer is None:
            raise PipelineError(
                "The DataModule gets its rank from the Trainer, so pass it as datamodule=. To look "
                "at a batch, use ph.Loader(batches)[0]."
            )
        if not any(isinstance(callback, _StepCallback) for callback in trainer.callbacks):
            trainer.callbacks = [_StepCallback(), *trainer.callbacks]
        return _placement(trainer.strategy)

    def state_dict(self) -> dict[str, Any]:
        if self.train is not None and self.trainer is not None and self.trainer.state.fn == "fit":
            self.train_dataloader()  # The Tuner saves before its trial steps, to undo them.
        return dict(self._loaded or {}) if self._rounds is None else self._rounds.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing the best checkpoint must not move the training data.
        if self._resume and (self.trainer is None or self.trainer.state.fn == "fit"):
            self._loaded = state_dict
            self._restore()

    def _restore(self) -> None:
        """Load the checkpoint's state once the loader is there too. Strategies differ in the order."""
        rounds = self._rounds
        if self._loaded is not None and rounds is not None and rounds.trainer is self.trainer:
            Rounds.load_state_dict(rounds, self._loaded, allow=self._allowed)
            self._loaded, rounds.restored = None, True

    def teardown(self, stage: str) -> None:
        for adapter in filter(None, [self._rounds, *self._evaluations]):
            adapter.close()
        self._evaluations = []


def _queue() -> deque[Any]:
    """Return a queue for batches whose step is to come. Without a length, Lightning reads one ahead."""
    return deque(maxlen=2)


def _enqueue_each(batches: Iterator[Any], pending: deque[Any]) -> Iterator[Any]:
    """Yield the batches, and queue each so that its step can find it as it was handed over."""
    pending.clear()
    for batch in batches:
        pending.append(batch)
        yield batch


class _LightningRounds(Rounds):
    """Rounds that follow Lightning's Trainer, which counts an epoch's steps and may end it early."""

    trainer: Any
    pending: deque[Any]
    """The batches that were handed over, and whose step is still to come."""
    given: Any
    """The DataModule's ``train``, from which these rounds were made."""
    restored: bool
    """Whether a checkpoint has given the position, or none is wanted from it."""
    sampler = None
    _before: Cursor | None = None
    _miscounted: str | None = None

    def _batches(self) -> Iterator[Any]:
        self._before = self._controls.cursor()
        for batch in _enqueue_each(super()._batches(), self.pending):
            has_count = isinstance(batch, BatchFacts) and batch._step_targets is not None
            if self._miscounted and has_count:
                batch._step_targets = self._miscounted
            yield batch
            self._before = self._controls.cursor()

    def take_back(self) -> None:
        """Have a batch come again if an exception has cut its step short."""
        if self._before is not None and lightning_internals.is_within_step(self.trainer):
            self._controls.go_back(self._before)

    def _begin(self) -> int:
        done = lightning_internals.batches_begun(self.trainer)
        self.round, self._step, self._out_of = self.trainer.current_epoch, done, len(self)
        steps, self._miscounted = int(self.trainer.num_training_batches), None
        if steps % self.accumulate and not self.trainer.fast_dev_run:
            self._miscounted = (
                f"limit_train_batches gives {steps:,} batches, which is no multiple of "
                f"accumulate_grad_batches={self.accumulate:,}, so batch.step_targets would not count "
                "the batches of the Trainer's optimiser steps. Make it a multiple."
            )
        return max(0, steps - done)

    def load_state_dict(self, state: Mapping[str, Any], **options: Any) -> None:
        """Left to the DataModule, since Lightning calls this only for some checkpoints."""

    def check(self) -> None:
        """Before the first step, refuse an unknown position, and see that optimiser steps are whole."""
        trainer = self.trainer
        if trainer.ckpt_path is not None and not self.restored:
            raise StateError(
                f"{trainer.ckpt_path} has no state of this DataModule, so the data's position is not "
                "known. To resume the model and begin the data anew, pass resume=False to it."
            )
        begun, steps = lightning_internals.batches_begun(trainer), trainer.num_training_batches
        whole_steps = steps % self.accumulate == 0
        if whole_steps and lightning_internals.is_resuming(trainer) and begun < steps:
            # The count may be from a run with another accumulation.
            lightning_internals.rewind_count(trainer, (begun - self.loader.step) % self.accumulate)


class _LightningEvaluation(Evaluation):
    """An Evaluation for Lightning's Trainer. Only predictions need the order of the data."""

    def __init__(self, data: Any, predicts: bool, **options: Any) -> None:
        self._predicts = predicts
        super().__init__(data, **options)
        self.pending = _queue()

    def _needs_order(self, pipeline: Pipeline) -> bool:
        return self._predicts

    def __iter__(self) -> Iterator[Any]:
        return _enqueue_each(super().__iter__(), self.pending)


class _StepCallback(Callback):  # type: ignore[misc]
    """A callback that checks the model, keeps fillers out of results, and restores batch attributes.

    The precision plugins rebuild a batch before the hooks, and DDP and FSDP on a GPU after them.
    """

    _hook: Any = None
    _step: contextlib.ExitStack | None = None
    _filler = False
    _fillers: list[tuple[int, int]]
    """The loader and the step of each filler among the predictions."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if isinstance(trainer.train_dataloader, _LightningRounds):
            trainer.train_dataloader.check()

    def _begin_step(self, trainer: Any, module: Any, batch: Any, loaders: Any, index: int) -> Any:
        """Begin a step, and return the batch as it was handed over, if it is the DataModule's."""
        self._end_step()
        loader = loaders[index] if isinstance(loaders, list) else loaders
        if not isinstance(loader, _LightningRounds | _LightningEvaluation) or not loader.pending:
            return None
        original = loader.pending.popleft()
        if type(batch) is type(original):
            with_facts(batch, original)

        def before_step(_: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
            self._unhook()
            return (with_facts(args[0], batch), *args[1:]) if args else args

        if trainer.strategy.model is not module:  # Its wrapper calls the step as `forward`.
            self._hook = module.register_forward_pre_hook(before_step)
        self._step, self._filler = contextlib.ExitStack(), is_filler(original)
        self._step.enter_context(checked_step([module], pipeline_of(loader), original))
        self._step.enter_context(lightning_internals.rows_counted_in_floats(trainer))
        if self._filler and (trainer.evaluating or trainer.sanity_checking):
            self._step.enter_context(lightning_internals.zero_weight(module))
        return original

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _end_step(self, *_: Any, error: BaseException | None = None, **__: Any) -> None:
        self._unhook()
        step, self._step, self._filler = self._step, None, False
        if step is not None:
            step.__exit__(None if error is None else type(error), error, None)

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = _end_step
    on_predict_batch_end = _end_step

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if self._filler:
            exception.add_note("The batch is a filler, which may have no rows: see batch.filler.")
        self._end_step(error=exception)
        if isinstance(trainer.train_dataloader, _LightningRounds):
            trainer.train_dataloader.take_back()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._begin_step(trainer, module, batch, trainer.train_dataloader, 0)

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._begin_step(trainer, module, batch, trainer.val_dataloaders, dataloader_idx)

    def on_test_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._begin_step(trainer, module, batch, trainer.test_dataloaders, dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        loaders = trainer.predict_dataloaders
        original = self._begin_step(trainer, module, batch, loaders, dataloader_idx)
        if self._filler:
            self._fillers.append((dataloader_idx, batch_idx))
        if isinstance(original, BatchFacts):
            indexed = not pipeline_of(loaders[dataloader_idx]).source.info.streamed
            rows = (original._draws if indexed else original.rows).tolist()
            lightning_internals.set_predicted_rows(
                trainer, dataloader_idx, rows, kept=not self._filler
            )

    def on_predict_start(self, trainer: Any, module: Any) -> None:
        self._fillers = []

    def on_predict_epoch_end(self, trainer: Any, module: Any) -> None:
        for loader, step in reversed(self._fillers):
            lightning_internals.drop_prediction(trainer, loader, step)
