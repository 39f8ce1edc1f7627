"""What lets any of TRL's trainers take a pipeline: its constructor, its checks and its metrics."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from packhorse.collate.batch import BatchFacts, map_leaves
from packhorse.errors import PipelineError, require
from packhorse.integrations.adapter import is_filler, is_ours, pipeline_of, swap_attribute
from packhorse.integrations.evaluation import gather_tensor
from packhorse.integrations.trainer_arguments import Unmet, refuse_unmet
from packhorse.integrations.transformers import TrainerMixin
from packhorse.integrations.trl import trl_internals
from packhorse.integrations.trl.trl_internals import PreparationHooks
from packhorse.pipeline import Pipeline

trl = require("trl", "A trainer of TRL")
torch = require("torch", "A trainer of TRL")
_datasets = require("datasets", "A trainer of TRL")
_transformers = require("transformers", "A trainer of TRL")

_DATA = ("train_dataset", "eval_dataset")


class TRLMixin(TrainerMixin, PreparationHooks):
    """A mixin that lets one of TRL's trainers take Packhorse's data. Put it before that class.

    TRL's constructor gets a dataset of one row in place of each pipeline. A trainer says what that
    row is, which options a pipeline does not meet, and how a batch becomes the inputs of TRL's loss.
    """

    _own_collator: Any = None
    """The collator that TRL has made by itself. It is kept for data that is not Packhorse's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(super().__init__).bind(*args, **kwargs)
        given = dict(call.arguments)
        self._stand_ins: list[Any] = []
        call.arguments.update({n: self._stand_in_for(given[n]) for n in _DATA if n in given})
        multiple = getattr(given.get("args"), "pad_to_multiple_of", "auto")
        with self._constructing(given):
            super().__init__(*call.args, **call.kwargs)
        if given.get("data_collator") is None:
            self._own_collator = self.data_collator
        if self._stand_ins and multiple == "auto" and hasattr(self.args, "pad_to_multiple_of"):
            self.args.pad_to_multiple_of = multiple  # TRL's choice would pass for the user's.
        for name in _DATA:
            setattr(self, name, self._put_back(given.get(name), getattr(self, name), name))
        needs_length = is_ours(self.train_dataset) and self.args.max_steps <= 0
        if needs_length and not _transformers.trainer_utils.has_length(self.train_dataset):
            raise PipelineError("A stream has no length, so set max_steps in the config.")

    def _stand_in_row(self, pipeline: Pipeline) -> dict[str, Any]:
        """Return a record from which TRL's constructor can tell whether the data is chats."""
        chat = pipeline.source.info.about.chat is not None
        return {"prompt": [{"role": "user", "content": ""}] if chat else ""}

    def _constructing(self, given: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Wrap TRL's constructor, given the user's arguments by name."""
        return contextlib.nullcontext()

    def _check_pipeline(self, pipeline: Pipeline) -> None:
        """Refuse a pipeline whose batches TRL's loss would misread."""

    def _unmet_options(self, pipeline: Pipeline, training: bool) -> Unmet:
        """Return the options that bear on the data, and whether the pipeline fails to meet each."""
        return {}

    def _inputs_of(self, batch: Any) -> Any:
        """Return a batch as TRL's collator would have made it."""
        return batch

    def _weight_of(self, batch: Any) -> int:
        """Return how much a batch that is no filler counts in the means of the metrics."""
        return 1

    def _to_gather(self, tensor: Any, batch: Any) -> Any:
        """Return what this rank contributes when TRL gathers a tensor for its metrics."""
        return tensor

    def _stand_in_for(self, data: Any) -> Any:
        if isinstance(data, dict) and any(map(is_ours, data.values())):
            return {name: self._stand_in_for(each) for name, each in data.items()}
        if not is_ours(data):
            return data
        self._stand_ins.append(_datasets.Dataset.from_list([self._stand_in_row(pipeline_of(data))]))
        return self._stand_ins[-1]

    def _put_back(self, given: Any, prepared: Any, name: str) -> Any:
        """Return what TRL has prepared, with each pipeline checked and in its stand-in's place."""
        if isinstance(given, dict) and any(map(is_ours, given.values())):
            return {key: self._put_back(each, prepared[key], name) for key, each in given.items()}
        if not is_ours(given):
            return prepared
        self._check_data(given, training=name == "train_dataset")
        return given

    def _is_ready(self, data: Any) -> bool:
        return is_ours(data) or any(data is each for each in self._stand_ins)

    def _check_data(self, data: Any, training: bool) -> None:
        self._placement(data)
        self._check_pipeline(pipeline_of(data))
        refuse_unmet(self._unmet_options(pipeline_of(data), training))

    def _placement(self, data: Any) -> dict[str, Any]:
        own = self.data_collator is self._own_collator
        with swap_attribute(self, "data_collator", None if own else self.data_collator):
            return super()._placement(data)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if is_ours(self.train_dataset):  # It may have been replaced.
            self._check_data(self.train_dataset, training=True)
        return super().train(*args, **kwargs)

    def _evaluation_of(self, data: Any) -> Any:
        self._check_data(data, training=False)
        return super()._evaluation_of(data)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        parts = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        if any(map(is_ours, parts)):  # TRL's own only prepares the data first.
            return _transformers.Trainer.evaluate(self, eval_dataset, *args, **kwargs)
        return super().evaluate(eval_dataset, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, BatchFacts) or not isinstance(inputs, Mapping):
            return super().compute_loss(model, inputs, *args, **kwargs)
        with self._metrics_without_fillers(inputs):
            return super().compute_loss(model, self._inputs_of(inputs), *args, **kwargs)

    def _sum_over_ranks(self, count: int) -> int:
        if self.accelerator.num_processes == 1:
            return count
        return int(self.accelerator.gather(torch.tensor([count], device=self.args.device)).sum())

    @contextlib.contextmanager
    def _metrics_without_fillers(self, batch: Any) -> Iterator[None]:
        """Have TRL gather its metrics from batches of any size meanwhile, and from no filler."""
        weight = self._sum_over_ranks(0 if is_filler(batch) else self._weight_of(batch))
        # If all are fillers their metrics are thrown away, but TRL needs values to reduce.
        rank, left_out = self.accelerator.process_index, is_filler(batch) and weight > 0

        def gather(values: Any) -> Any:
            return map_leaves(
                lambda tensor: gather_tensor(self._to_gather(tensor, batch), rank, left_out), values
            )

        with (
            swap_attribute(self.accelerator, "gather", gather),
            swap_attribute(self.accelerator, "gather_for_metrics", gather),
            trl_internals.weighted_metrics(self, weight),
        ):
            yield
