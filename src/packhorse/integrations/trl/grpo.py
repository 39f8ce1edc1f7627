"""TRL's GRPOTrainer, on prompts that the pipeline has tokenized and repeated."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from packhorse.errors import PipelineError
from packhorse.integrations.adapter import is_ours, pipeline_of, swap_attribute
from packhorse.integrations.trainer_arguments import Unmet
from packhorse.integrations.trl import trl_internals
from packhorse.integrations.trl.base import TRLMixin, trl
from packhorse.integrations.trl.generations import Generations, PromptEvaluation, PromptRows
from packhorse.pipeline import Pipeline
from packhorse.plan.buckets import Bucketer
from packhorse.sources.sampling import is_prompts
from packhorse.sources.schema import IMAGES
from packhorse.util.arrays import TOKENS

if TYPE_CHECKING:
    from trl import GRPOTrainer as _GRPOTrainer
else:
    _GRPOTrainer = trl.GRPOTrainer


class GRPOTrainer(TRLMixin, _GRPOTrainer):  # type: ignore[misc]
    """TRL's trainer for GRPO, in which the model generates from exactly the pipeline's ids.

    It takes TRL's arguments. `train_dataset` and `eval_dataset` may also be a pipeline or a Loader,
    as in `data.chat(model, generation=True).repeat_each(n).batch(size)`. `n` is then the
    `num_generations`, and `size` the `per_device_train_batch_size`.

    It reads a copy of a Loader that you give it, and a stream in one lane. For statistics, call
    `trainer.get_train_dataloader().loader.stats()`.

    Images are refused. So are `tools`, `environment_factory` and `rollout_func`, with which TRL
    makes the ids itself.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(_GRPOTrainer).bind(*args, **kwargs)
        given = call.arguments
        data: Any = given.get("train_dataset")
        if is_ours(data):
            _check_prompts(pipeline_of(data))
            name = getattr(given["model"], "name_or_path", given["model"]).split("/")[-1]
            config = given.get("args") or trl.GRPOConfig(f"{name}-GRPO")
            given["args"] = _with_sizes(config, pipeline_of(data))
        super().__init__(*call.args, **call.kwargs)

    def _constructing(self, given: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        ours = is_ours(given.get("train_dataset"))
        return trl_internals.template_optional() if ours else contextlib.nullcontext()

    def _check_pipeline(self, pipeline: Pipeline) -> None:
        _check_prompts(pipeline)
        for name, given in {
            "environment_factory": self.environment_factories,
            "tools": self.tools,
            "rollout_func": self.rollout_func,
        }.items():
            if given:
                raise PipelineError(
                    f"With {name}=, TRL makes the prompts' ids itself, and would not use the "
                    "pipeline's. Leave it out, or pass the rows without .chat(), as .to_datasets()."
                )

    def _unmet_options(self, pipeline: Pipeline, training: bool) -> Unmet:
        args = self.args
        copies = args.num_generations if training else args.num_generations_eval
        return {
            f"num_generations{'' if training else '_eval'}={copies}": (
                copies not in (None, pipeline.copies),
                f"give it .repeat_each({copies})",
            ),
            f"per_device_train_batch_size={args.per_device_train_batch_size}": (
                training and args.per_device_train_batch_size != pipeline.rows_in_batch,
                f"end it with .batch({args.per_device_train_batch_size})",
            ),
            "shuffle_dataset=False": (
                training and pipeline.order.shuffled and not args.shuffle_dataset,
                "give it no .shuffle()",
            ),
            "chat_template_kwargs": (
                args.chat_template_kwargs,
                "pass them to .chat() as template_options=",
            ),
            "remove_unused_columns=True": (args.remove_unused_columns, "use .remove_columns()"),
        }

    def _rounds_of(self, data: Any) -> Generations:
        args = self.args
        return Generations(
            data,
            args.steps_per_generation,
            args.num_iterations,
            args.gradient_accumulation_steps,
            args.max_steps,
            **self._placement(data),
        )

    def _evaluation_of(self, data: Any) -> PromptEvaluation:
        self._check_data(data, training=False)
        return PromptEvaluation(data, **self._placement(data))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if is_ours(self.train_dataset):
            trl_internals.forget_generation(self)
        return super().train(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._generating_from(inputs) as records:
            return super().training_step(model, records, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        with (
            swap_attribute(self, "num_generations_eval", pipeline_of(self._evaluation).copies),
            trl_internals.weighted_metrics(self, inputs["weight"]),
            self._generating_from(inputs) as records,
        ):
            return super().prediction_step(model, records, *args, **kwargs)

    def _labels_in(self, batch: Any) -> int:
        return int(batch["weight"])

    @contextlib.contextmanager
    def _generating_from(self, inputs: Any) -> Iterator[Any]:
        """Give TRL a batch's records, and meanwhile their ids in place of those it would make."""
        records = inputs.get("records") if isinstance(inputs, dict) else None
        if not isinstance(records, PromptRows):
            yield inputs
            return
        with trl_internals.prompt_ids(self, [row[TOKENS] for row in records.rows]):
            yield [{name: row[name] for name in row if name != TOKENS} for row in records.rows]


def _check_prompts(pipeline: Pipeline) -> None:
    """Refuse a pipeline that is not prompts of text, in batches of one size."""
    batched = pipeline.size is not None and not isinstance(pipeline.batcher, Bucketer)
    if not is_prompts(pipeline.source) or not batched or pipeline.collator.user_code:
        raise PipelineError(
            "GRPO takes prompts in batches of one size, which it pads itself. Use "
            ".chat(model, generation=True).repeat_each(n).batch(size), without collate=."
        )
    if IMAGES in pipeline.source.schema:
        raise PipelineError("GRPO takes no images from a pipeline. Give it a datasets.Dataset.")


def _with_sizes(given: Any, pipeline: Pipeline) -> Any:
    """Return a GRPOConfig in which the sizes that were left at their defaults are the pipeline's."""
    args, size, copies = copy.copy(given), pipeline.rows_in_batch or 1, pipeline.copies
    if copies < 2:
        raise PipelineError(
            "GRPO compares several answers to each prompt. Put "
            f".repeat_each({args.num_generations}) before .batch()."
        )
    if args.num_generations == type(args).num_generations:
        args.num_generations = copies
    if args.per_device_train_batch_size == type(args).per_device_train_batch_size != size:
        if args.steps_per_generation != args.gradient_accumulation_steps:
            raise PipelineError(
                "The config has worked out the size of a generation from its default batch size. Set "
                f"per_device_train_batch_size={size} and num_generations={copies} in it."
            )
        args.per_device_train_batch_size = size
        args.generation_batch_size = size * args.world_size * args.steps_per_generation
    if args.generation_batch_size % copies:
        raise PipelineError(
            f"A generation has {args.generation_batch_size:,} rows over all ranks, which is not a "
            f"multiple of the {copies:,} copies of a prompt. Use .batch({copies})."
        )
    return args
