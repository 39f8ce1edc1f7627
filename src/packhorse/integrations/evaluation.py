"""Evaluation: the same whole pass each time, and its results from all ranks with each row once."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from packhorse.collate.batch import map_leaves
from packhorse.errors import PipelineError
from packhorse.integrations.adapter import LoaderAdapter, is_filler
from packhorse.loader.loader import Controls
from packhorse.loader.ranks import process_group
from packhorse.pipeline import Pipeline
from packhorse.plan.buckets import Bucketer
from packhorse.plan.order import Shuffle
from packhorse.plan.whole_blocks import WholeBlocks
from packhorse.util.arrays import IGNORE


class Evaluation(LoaderAdapter):
    """Gives every loop the whole of epoch 0, however the last loop ended.

    The rows come in the order of the data on any number of ranks. That is their order before
    `.batch()` or `.bucket()`, and for shuffled data the order of epoch 0. Buckets therefore keep
    their limits but are not sorted, and have more padding. A plain Loader sorts them, and tells the
    rows in `batch.rows`.

    Args:
        data: A pipeline that ends in `.batch()` or `.bucket()`, or a Loader of one.
            `drop_last=True` is refused.
        **options: `rank`, `world_size`, `accumulate` and `device`, as for a Loader.

    Example:
        >>> import packhorse as ph
        >>> rows = ph.from_dict({"x": range(3)}).shuffle().batch(3)
        >>> held_out = Evaluation(ph.Loader(rows, tensors="numpy"))
        >>> [batch.epoch for _ in range(2) for batch in held_out]
        [0, 0]
    """

    def __init__(self, data: Any, **options: Any) -> None:
        super().__init__(data, **options)
        pipeline = given = self._controls.pipeline
        if pipeline.drop_last:
            raise PipelineError(
                "drop_last=True would leave rows out of this evaluation, and more of them on more "
                "ranks. Leave it out: the last batches are levelled without it."
            )
        if isinstance(pipeline.batcher, Bucketer) and self._needs_order(pipeline):
            pipeline = replace(pipeline, batcher=replace(pipeline.batcher, sort=False))
        in_blocks = pipeline.source.info.streamed or pipeline.source.blocks.bounds is not None
        if isinstance(pipeline.order, Shuffle) and in_blocks and self._needs_order(pipeline):
            pipeline = replace(pipeline, order=replace(pipeline.order, lanes=1))
        if pipeline is not given:
            self.loader = self._controls.replan(pipeline)
            self._controls = Controls(self.loader)

    def _needs_order(self, pipeline: Pipeline) -> bool:
        """Return whether results can be matched to their rows only by coming in the data's order."""
        return True

    def __len__(self) -> int:
        """The number of steps, which is the same on every rank. A stream has none."""
        return self._controls.first_length()

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(0)
        self.loader.seek(0)
        yield from self.loader

    def gather(self, batch: Any, values: Any) -> Any:
        """Join one step's results from all ranks, in the order of the data.

        Every rank must call it at every step. Fillers give no rows, and ranks that share a batch
        give it once. Rows of different widths are padded with -100. Batches of `whole_scans=True`
        on several ranks are refused.

        Args:
            batch: This rank's batch.
            values: A tensor with a row for each of the batch's, or a dict, list or tuple of them.
        """
        pipeline = self._controls.pipeline
        dealt = isinstance(pipeline.batcher, WholeBlocks) and self.world_size > 1
        if dealt and self._needs_order(pipeline):
            raise PipelineError(
                "whole_scans=True gives each rank scans of its own, so a step's rows are not in the "
                "order of the data. Leave it out to gather rows, or join scans with ph.Assembler."
            )
        filler = is_filler(batch)
        return map_leaves(lambda tensor: gather_tensor(tensor, self.rank, filler), values)


def gather_tensor(tensor: Any, rank: int, filler: bool) -> Any:
    """Join one tensor's rows from all ranks, without fillers, and once for ranks that share it."""
    if tensor is None:
        return None
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        raise PipelineError(f"gather() takes tensors, found a {type(tensor).__name__}.")
    tensor = torch.atleast_1d(tensor.detach())[: 0 if filler else None]
    if (distributed := process_group()) is None:
        return tensor

    def from_all(mine: Any) -> list[Any]:
        found = [torch.empty_like(mine) for _ in range(distributed.get_world_size())]
        distributed.all_gather(found, mine)
        return found

    heads = torch.stack(from_all(torch.tensor([rank, *tensor.shape], device=tensor.device))).cpu()
    real = heads[heads[:, 1] > 0, 1:]
    if not len(real):
        return tensor
    padded = tensor.new_full(real.amax(0).tolist(), IGNORE if tensor.is_signed() else 0)
    if len(tensor):
        padded[tuple(map(slice, tensor.shape))] = tensor
    parts = zip(heads.tolist(), from_all(padded), strict=True)
    by_rank = {head[0]: part[: head[1]] for head, part in parts}
    return torch.cat([by_rank[number] for number in sorted(by_rank)])
