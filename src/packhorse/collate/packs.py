"""Packs as batches in which no document can see another.

Transformers keeps documents apart when the positions restart, ``use_cache`` is False and there is
no ``attention_mask``; a 2D mask would undo it. Flash attention reads the four ``cu_seq_lens`` and
``max_length`` keys instead, which span the flattened batch, padding included. Convolutions
and state-space layers read ``seq_idx``, which numbers the stretches between those bounds.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from packhorse.collate.base import Collated, Collator, padding_row
from packhorse.collate.batch import Batch
from packhorse.errors import PipelineError, require
from packhorse.plan.plan import PackPlan, Plan
from packhorse.sources.base import Source
from packhorse.sources.loss_masks import count_targets, marked, unmark
from packhorse.sources.sequences import changed_underneath, sequences_of
from packhorse.sources.visit import Visit
from packhorse.store import paging
from packhorse.util import checks
from packhorse.util.arrays import IGNORE, TOKENS, Array, Ints, Ragged
from packhorse.util.jit import kernel
from packhorse.util.numba_internals import prefetch

PACK_COLUMNS = (TOKENS, "labels", "position_ids", "seq_idx")
BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
Window: TypeAlias = int | EllipsisType | None


def sliding_window(config: Mapping[str, Any]) -> int | None:
    """How many tokens some layers see, its own included, by a config of Transformers."""
    config = config.get("text_config") or config
    slides = "sliding" in str(config.get("layer_types") or "sliding")
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    return window if slides and isinstance(window, int) and window > 0 else None


def segments_of(positions: Any, lengths: Any) -> Any:
    """Each token's document, counted from 1 in its row, and 0 on padding. Arrays or tensors."""
    if isinstance(positions, np.ndarray):
        real = np.arange(positions.shape[1]) < lengths[:, None]
    else:
        columns = require("torch", "A tensor").arange(positions.shape[1])
        real = (columns < lengths[:, None]).to(positions.device)
    return (positions == 0).cumsum(1) * real


class PackedBatch(Batch):
    """A batch of packs, which can also describe its documents to models that need a mask."""

    def segment_ids(self) -> Any:
        """B x L: the number of each token's document within its row, from 1, and 0 on padding."""
        positions = self["position_ids"]
        positions = positions[0] if positions.ndim == 3 else positions  # Qwen2-VL has four planes.
        return segments_of(positions, self.lengths)

    def _reach(self, window: Window, length: int) -> int:
        """How many tokens each may see. A mask takes the place of the model's own window."""
        if window is not ...:
            return length if window is None else checks.whole("window", window)
        if (own := sliding_window(self._model or {})) is not None and own < length:
            raise PipelineError(
                f"The config beside the tokenizer has a sliding window of {own:,} tokens, which this "
                "mask would erase. Give a model of Transformers no mask, as it makes its own. For "
                f"another, pass window={own}, or window=None for layers that see a whole document."
            )
        return length

    def dense_mask(self, dtype: Any = None, *, window: Window = ...) -> Any:
        """B x 1 x L x L: causal within each document. Padding sees only padding.

        It is additive, 0 where attention is allowed, which every Transformers backend reads rightly;
        a boolean mask is silently misread by the eager one. ``dtype=bool`` gives True where allowed.
        With ``window``, a token sees so many, its own included.
        """
        segments = self.segment_ids()
        reach = self._reach(window, segments.shape[1])
        allowed = (segments[:, :, None] == segments[:, None, :])[:, None]
        if isinstance(allowed, np.ndarray):
            dtype = np.dtype(dtype or np.float32)
            allowed = np.triu(np.tril(allowed), 1 - reach)
            return allowed if dtype.kind == "b" else np.where(allowed, 0, np.finfo(dtype).min)
        torch = require("torch", "A tensor")
        allowed = allowed.tril().triu(1 - reach)
        if dtype in (bool, torch.bool):
            return allowed
        blocked = torch.finfo(dtype or torch.float32).min
        return torch.full_like(allowed, blocked, dtype=dtype or torch.float32).masked_fill(
            allowed, 0
        )

    def flex_mask(self, *, window: Window = ...) -> Any:
        """The same mask as a FlexAttention ``BlockMask``, on the batch's device."""
        segments = self.segment_ids()
        if isinstance(segments, np.ndarray):
            raise PipelineError('FlexAttention takes tensors. Use tensors="torch".')
        flex = require("torch.nn.attention.flex_attention", "A FlexAttention mask")
        reach = self._reach(window, segments.shape[1])

        def allowed(row: Any, head: Any, query: Any, key: Any) -> Any:
            near = (query >= key) & (query - key < reach)
            return near & (segments[row, query] == segments[row, key])

        rows, length = segments.shape
        return flex.create_block_mask(allowed, rows, None, length, length, device=segments.device)


@dataclass(frozen=True, kw_only=True)
class PackCollator(Collator):
    """One row a pack, or with ``flat`` all packs in a single row that has no padding."""

    length: int
    flat: bool
    pad_id: int
    masked: bool = True
    """False if the rows are known to have no masks. A stream's are not known beforehand."""

    @property
    def kind(self) -> type[Batch]:
        return PackedBatch

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        assert isinstance(plan, PackPlan)
        found = marked(source, plan.rows, visit) if self.masked else None
        tokens_of = source.sequences(TOKENS) or sequences_of(source)
        if found is None and tokens_of.contiguous is not None:
            runs, rows = tokens_of.contiguous, plan.rows
        else:
            runs, rows = found or tokens_of.locate(plan.rows, visit)
        width, bounds = self.length, plan.bounds
        if self.flat:
            width, bounds = int(plan.lengths.sum()), np.array([0, len(rows)])
        values, used, tokens = packed(
            runs, rows, plan.starts, plan.lengths, bounds, width, self.pad_id
        )
        if found:
            unmark(values[TOKENS], values["labels"])
        # Documents of one token have no labels either, and a mean of none is NaN.
        if values["labels"].max() == IGNORE if found else tokens == len(rows):
            values["num_items_in_batch"] = 1
        return Collated(values, used, tokens, len(used) * width)

    def filler(self, source: Source, visit: Visit) -> Collated:
        values = padding_row(self.pad_id, self.length, "labels")
        edges = np.array([0, self.length], np.int32)
        positions = np.arange(self.length)[None]
        values["seq_idx"] = np.zeros((1, self.length), np.int32)
        return Collated(_with_bounds(values, positions, edges, self.length), np.zeros(1, np.int64))

    def tokens(self, source: Source, plan: Plan) -> Ints:
        assert isinstance(plan, PackPlan)
        return plan.lengths

    def targets(self, source: Source, plan: Plan) -> Ints | None:
        assert isinstance(plan, PackPlan)
        if self.masked:
            return count_targets(source, plan.rows, plan.starts, plan.lengths)
        return plan.lengths - 1


@dataclass(frozen=True, kw_only=True)
class SinglePack(PackCollator):
    """One pack as a row, for a pipeline that has no ``.batch()``."""

    @property
    def kind(self) -> type[Batch]:
        return Batch

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        return _as_row(super().__call__(source, plan, visit))

    def filler(self, source: Source, visit: Visit) -> Collated:
        return _as_row(super().filler(source, visit))


def packed(
    runs: Ragged, rows: Ints, starts: Ints, lengths: Ints, bounds: Ints, width: int, pad_id: int
) -> tuple[dict[str, Any], Ints, int]:
    """Spans of some runs in rows of ``width``: the batch's keys, each row's tokens, and their sum."""
    if paging.needs_prefetch():
        paging.prefetch(runs.values, runs.offsets[rows] + starts, lengths)
    shape = len(bounds) - 1, width
    ids, labels = np.empty(shape, np.int64), np.empty(shape, np.int64)
    positions, used = np.empty(shape, np.int64), np.empty(shape[0], np.int64)
    numbers, edges = np.empty(shape, np.int32), np.empty(len(rows) + shape[0] + 1, np.int32)
    segments, longest, tokens = _fill(
        runs.values,
        runs.offsets,
        rows,
        starts,
        lengths,
        bounds,
        pad_id,
        ids,
        labels,
        positions,
        numbers,
        edges,
        used,
    )
    if segments < 0:
        raise changed_underneath()
    values = {TOKENS: ids, "labels": labels, "seq_idx": numbers}
    return _with_bounds(values, positions, edges[: segments + 1], longest), used, tokens


def _as_row(batch: Collated) -> Collated:
    return replace(batch, values={name: batch.values[name][0] for name in PACK_COLUMNS})


def _with_bounds(
    values: dict[str, Any], positions: Ints, edges: Array, longest: int
) -> dict[str, Any]:
    values["position_ids"] = positions
    values["cu_seq_lens_q"] = values["cu_seq_lens_k"] = edges
    values["max_length_q"] = values["max_length_k"] = longest
    values["use_cache"] = False
    return values


@kernel
def _fill(
    values: Array,
    offsets: Ints,
    rows: Ints,
    starts: Ints,
    lengths: Ints,
    bounds: Ints,
    pad_id: int,
    ids: Ints,
    labels: Ints,
    positions: Ints,
    numbers: Array,
    edges: Array,
    used: Ints,
) -> tuple[int, int, int]:
    """Returns the number of segments, or -1 if a span is out of bounds; the longest; the tokens."""
    width = ids.shape[1]
    segments = longest = tokens = 0
    edges[0] = 0
    for row in rows:
        prefetch(offsets, row, row + 1)
    for span in range(len(rows)):
        begin = offsets[rows[span]] + starts[span]
        prefetch(values, begin, begin + 64)
    for pack in range(len(bounds) - 1):
        at = 0
        for span in range(bounds[pack] - bounds[0], bounds[pack + 1] - bounds[0]):
            if span + 2 < len(rows):
                begin = offsets[rows[span + 2]] + starts[span + 2]
                prefetch(values, begin, begin + min(lengths[span + 2], 2048))
            row, length = rows[span], lengths[span]
            begin = offsets[row] + starts[span]
            if not 0 <= begin < begin + length <= min(offsets[row + 1], len(values)):
                return -1, 0, 0
            if at + length > width:
                return -1, 0, 0
            source = values[begin : begin + length]
            into, targets = ids[pack, at : at + length], labels[pack, at : at + length]
            places, owners = positions[pack, at : at + length], numbers[pack, at : at + length]
            # A loop for each, as stores to several places in turn are a tenth slower.
            for i in range(length):
                into[i] = source[i]
            for i in range(length):
                targets[i] = source[i]
            for i in range(length):
                places[i] = i
            for i in range(length):
                owners[i] = segments
            targets[0] = IGNORE
            at += length
            segments += 1
            edges[segments] = pack * width + at
            longest = max(longest, length)
        used[pack] = at
        tokens += at
        if at < width:
            for i in range(width - at):
                ids[pack, at + i] = pad_id
                labels[pack, at + i] = IGNORE
                positions[pack, at + i] = i
                numbers[pack, at + i] = segments
            segments += 1
            edges[segments] = (pack + 1) * width
            longest = max(longest, width - at)
    return segments, longest, tokens
