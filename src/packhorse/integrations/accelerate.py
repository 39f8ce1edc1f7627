"""The adapter for Accelerate, whose own ``prepare`` gives a Loader no device and no checkpoint."""

from collections.abc import Iterator
from typing import Any

from packhorse.errors import PipelineError
from packhorse.integrations import accelerate_internals
from packhorse.integrations.adapter import pipeline_of
from packhorse.integrations.evaluation import Evaluation
from packhorse.integrations.model_checks import checked_step
from packhorse.integrations.rounds import Rounds
from packhorse.loader.changes.state import Changes


def prepare(
    accelerator: Any, data: Any, *, steps: int | None = None, allow: Changes = ()
) -> Rounds:
    """Return training batches on the accelerator's device, which its checkpoints resume.

    Use it in place of `accelerator.prepare` for the data. After `load_state`, loop on from
    `rounds.round`. A prepared scheduler is made to move once for each optimiser step, and not once
    for each process. The prepared models are checked in the first step.

    Args:
        accelerator: It gives the data-parallel rank, the device and the gradient accumulation.
        data: A pipeline that ends in `.batch()` or `.bucket()`, or a Loader of one.
        steps: The batches in a round, on each rank. The default is the number in epoch 0. A stream
            needs it.
        allow: What may have changed in the data since the checkpoint, as for
            `Loader.load_state_dict`.
    """
    accumulate = accelerator.gradient_accumulation_steps
    rounds = _AccelerateRounds(
        data, steps=steps, allow=allow, accumulate=accumulate, **placement(accelerator)
    )
    rounds.accelerator = accelerator
    accelerator.register_for_checkpointing(rounds)
    return rounds


def prepare_evaluation(accelerator: Any, data: Any) -> Evaluation:
    """Return batches for evaluation. Use their `gather` in place of `gather_for_metrics`.

    Args:
        accelerator: It gives the data-parallel rank and the device.
        data: A pipeline that ends in `.batch()` or `.bucket()`, or a Loader of one.
    """
    evaluation = _AccelerateEvaluation(data, **placement(accelerator))
    evaluation.accelerator = accelerator
    return evaluation


def placement(accelerator: Any, tensor_parallel: int | None = None) -> dict[str, Any]:
    """Return a Loader's rank, world size and device under an accelerator.

    Processes that share a batch are neighbours in the mesh, and get the same rank.
    """
    config = accelerator.parallelism_config
    if getattr(config, "sp_size", 1) > 1:
        raise PipelineError(
            "DeepSpeed's sequence parallelism deals batches in its own way, which Packhorse does not "
            f"follow, found sp_size={config.sp_size}. Use context parallelism (cp_size=)."
        )
    if tensor_parallel is None:
        in_deepspeed = accelerate_internals.deepspeed_tensor_parallel(accelerator)
        tensor_parallel = in_deepspeed or getattr(config, "tp_size", 1)
    peers = tensor_parallel * getattr(config, "cp_size", 1)
    return {
        "rank": accelerator.process_index // peers,
        "world_size": accelerator.num_processes // peers,
        "device": accelerator.device,
    }


def _check_first_step(
    batches: Iterator[Any], adapter: "_AccelerateRounds | _AccelerateEvaluation"
) -> Iterator[Any]:
    """Yield the batches, and check in the first step the models that have been prepared by then."""
    for batch in batches:
        models = accelerate_internals.prepared_models(adapter.accelerator)
        with checked_step(models, pipeline_of(adapter), batch):
            yield batch
        break
    yield from batches


class _AccelerateEvaluation(Evaluation):
    """An Evaluation that checks the accelerator's models in its first step."""

    accelerator: Any

    def __iter__(self) -> Iterator[Any]:
        return _check_first_step(super().__iter__(), self)


class _AccelerateRounds(Rounds):
    """Rounds that check the accelerator's models, and keep its count of steps in line."""

    accelerator: Any

    def _batches(self) -> Iterator[Any]:
        return _check_first_step(super()._batches(), self)

    def _begin(self) -> int:
        # Here, so that the scheduler may be prepared before or after the data.
        for scheduler in accelerate_internals.prepared_schedulers(self.accelerator):
            scheduler.split_batches = True
        # Its count says when to step, and may be from a run with another accumulation.
        self.accelerator.step -= (self.accelerator.step - self.loader.step) % self.accumulate
        return super()._begin()
