"""Checks that each setting of Transformers' Trainer that bears on the data is met by the pipeline."""

from typing import Any, TypeAlias

from packhorse.errors import PipelineError
from packhorse.integrations.transformers_internals import has_own_sampler
from packhorse.pipeline import Pipeline
from packhorse.plan.buckets import Bucketer
from packhorse.util.arrays import IGNORE

Unmet: TypeAlias = dict[str, tuple[Any, str]]
"""For each setting, whether it is set and not met, and how to have it in the pipeline."""

_ONLY_PAD = (
    "default_data_collator",
    "DefaultDataCollator",
    "DataCollatorWithPadding",
    "DataCollatorForSeq2Seq",
    "DataCollatorForTokenClassification",
)
"""Transformers' collators whose work the pipeline has done."""


def check_arguments(trainer: Any, pipeline: Pipeline) -> None:
    """Refuse settings of the Trainer that would change any of the pipeline's batches."""
    args, collator = trainer.args, trainer.data_collator
    if pipeline.size is None:
        raise PipelineError(
            "The pipeline makes the batches here, and this one has none. End it with "
            f".batch({args.per_device_train_batch_size})."
        )
    if args.auto_find_batch_size:
        raise PipelineError(
            "auto_find_batch_size can't change a pipeline's batches. Leave it out, and set the "
            "size with .batch()."
        )
    if pipeline.isolated and args.n_gpu > 1:
        raise PipelineError(
            f"The Trainer would split each batch over {args.n_gpu} GPUs, which breaks the "
            "bounds of packed documents. Start one process for each GPU with torchrun."
        )
    if not _is_redundant(collator, pipeline):
        name = getattr(collator, "__name__", type(collator).__name__)
        packing = ".pack()" if pipeline.packed else "isolate="
        rows = f"leave out {packing} and " if pipeline.isolated else ""
        raise PipelineError(
            f"The pipeline makes the batches here, so the data_collator, {name}, would never run. To "
            f"have it make them, {rows}pass it to the pipeline: .batch(size, collate=collator). If "
            "the batches are right as they are, set trainer.data_collator = None."
        )


def _is_redundant(collator: Any, pipeline: Pipeline) -> bool:
    """Return whether the pipeline's batches are what a Trainer's collator would make."""
    if collator is None or collator == pipeline.collator.function:
        return True
    kind = collator if hasattr(collator, "__name__") else type(collator)
    if not str(getattr(kind, "__module__", "")).startswith("transformers."):
        return False
    if kind.__name__ == "DataCollatorForLanguageModeling":
        learned = pipeline.isolated or pipeline.collator.labels is True
        return learned and not collator.mlm
    return kind.__name__ in _ONLY_PAD and getattr(collator, "label_pad_token_id", IGNORE) == IGNORE


def check_training_arguments(trainer: Any, pipeline: Pipeline) -> None:
    """Refuse a size or an order of the training batches that is not the pipeline's."""
    args, batcher, order = trainer.args, pipeline.batcher, pipeline.order
    bucketed, strategy = isinstance(batcher, Bucketer), args.train_sampling_strategy
    size = pipeline.rows_in_batch
    given_size, seed = args.per_device_train_batch_size, args.data_seed
    usual = type(args).train_sampling_strategy
    unmet: Unmet = {
        # The default can't be told from no argument.
        f"per_device_train_batch_size={given_size}": (
            given_size not in (size, type(args).per_device_train_batch_size),
            f"end it with .batch({given_size})",
        ),
        "dataloader_drop_last=True": (
            args.dataloader_drop_last and not pipeline.drop_last,
            "pass drop_last=True to its .batch() or .bucket()",
        ),
        f"data_seed={seed}": (
            seed is not None and (not order.shuffled or seed != order.seed),
            f"give it .shuffle(seed={seed})",
        ),
        f'train_sampling_strategy="{strategy}"': (
            (order.shuffled or bucketed, "give it no .shuffle() or .bucket()")
            if strategy == "sequential" != usual
            else (strategy not in ("random", usual) and not bucketed, "end it with .bucket(size)")
        ),
        "split_batches=True": (
            args.accelerator_config.split_batches and args.world_size > 1,
            "give its .batch() the size for one rank",
        ),
        "The Trainer's own _get_train_sampler": (
            has_own_sampler(trainer),
            "give it an order with .shuffle() or .sample()",
        ),
    }
    refuse_unmet(unmet)


def refuse_unmet(unmet: Unmet) -> None:
    """Refuse the first setting that the pipeline does not meet."""
    for name, (ignored, remedy) in unmet.items():
        if ignored:
            raise PipelineError(
                f"{name} would have no effect, as the pipeline makes the batches. Leave it out of "
                f"the Trainer; to have it in the pipeline, {remedy}."
            )
