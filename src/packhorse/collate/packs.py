"""Packs as batches in which no document can see another.

Transformers keeps documents apart when the positions restart, ``use_cache`` is False and there is
no ``attention_mask``; a 2D mask would undo it. Flash attention reads the four ``cu_seq_lens`` and
``max_length`` keys instead, which span the flattened batch, padding included. Convolutions
and state-space layers read ``seq_idx``, which numbers the stretches between those bounds.

With ``align``, a stretch is a document and its padding, so those keys mean the same. Megatron's two
keys then give the same bounds, and the sums of the real lengths.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from types import EllipsisType
from typing import Any, Self, TypeAlias

import numpy as np

from packhorse.collate.base import Collated, LightBatch, padding_row
from packhorse.collate.batch import Batch
from packhorse.collate.kept import KeptColumn
from packhorse.collate.limits import count_sample_targets
from packhorse.collate.segments import SegmentCollator, Segments, gather
from packhorse.collate.shards import Alignment, like
from packhorse.collate.vision import LLAVA, QWEN, rope_positions
from packhorse.errors import PipelineError, require
from packhorse.plan.plan import PackPlan, Plan
from packhorse.sources.base import Source
from packhorse.sources.loss_masks import count_targets, locate_marked, unmark
from packhorse.sources.schema import LABELS
from packhorse.sources.sequences import misplaced_tokens, sequences_of
from packhorse.sources.visit import Visit
from packhorse.store import paging
from packhorse.util import checks
from packhorse.util.arrays import (
    IGNORE,
    TOKENS,
    Array,
    Ints,
    Ragged,
    offsets_of,
    read_only,
    round_up,
)
from packhorse.util.arrays import runs as ranges
from packhorse.util.jit import kernel
from packhorse.util.numba_internals import prefetch

PACK_COLUMNS = (TOKENS, LABELS, "position_ids", "seq_idx")
BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
ALIGNED_BOUNDS = ("cu_seqlens", "cu_seqlens_padded")
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_AHEAD = 4
"""How many spans ahead of the copy memory is asked for."""
Window: TypeAlias = int | EllipsisType | None


def sliding_window(config: Mapping[str, Any]) -> int | None:
    """Return how many tokens some layers see, their own included, by a config of Transformers."""
    config = config.get("text_config") or config
    slides = "sliding" in str(config.get("layer_types") or "sliding")
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    return window if slides and isinstance(window, int) and window > 0 else None


def segments_of(positions: Any, real: Array) -> Any:
    """Number each token's document from 1 in its row, with 0 on padding. Takes arrays or tensors."""
    return (positions == 0).cumsum(1) * like(real, positions)


def aligned_pairs_error() -> PipelineError:
    """Return the error for preference pairs that are to be packed with ``align``."""
    return PipelineError(
        "A pair is planned as one row, so align= can't pad each of its sides. Leave out .pack(), "
        "and pad each side in a row of its own: .batch(size, pad_to=n)."
    )


class PackedBatch(Batch):
    """A batch of packs, which can also describe its documents to a model of your own.

    Give a model of Transformers none of these masks, as it makes each layer's mask itself.

    Example:
        >>> import packhorse as ph
        >>> packs = ph.from_tokens([[1, 2, 3], [4, 5]]).pack(6).batch(1)
        >>> ph.Loader(packs, tensors="numpy")[0].segment_ids().tolist()
        [[1, 1, 1, 2, 2, 0]]
    """

    _packed = True

    def segment_ids(self) -> Any:
        """B x L: the number of each token's document within its row, from 1, and 0 on padding."""
        positions = self["position_ids"]
        positions = positions[0] if positions.ndim == 3 else positions  # Qwen2-VL has four planes.
        return segments_of(positions, self._real(positions.shape[1]))

    def _reach(self, window: Window, length: int) -> int:
        """Return how many tokens each may see. A mask takes the place of the model's own window."""
        if window is not ...:
            return length if window is None else checks.whole("window", window)
        if (size := sliding_window(self._model or {})) is not None and size < length:
            raise PipelineError(
                f"The config beside the tokenizer has a sliding window of {size:,} tokens, which this "
                "mask would erase. Give a model of Transformers no mask, as it makes its own. For "
                f"another, pass window={size}, or window=None for layers that see a whole document."
            )
        return length

    def dense_mask(self, dtype: Any = None, *, window: Window = ...) -> Any:
        """Return a mask of B x 1 x L x L that is causal within each document.

        Padding sees only padding.

        Args:
            dtype: The type of the mask. A mask of floats is additive, with 0 where attention is
                allowed. `bool` gives True where it is allowed, which Transformers' eager attention
                silently misreads.
            window: How many tokens each token sees, its own included. If the config beside the
                tokenizer has a sliding window shorter than the row, you must pass that, or None.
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
        """Return the mask of `dense_mask` as a FlexAttention `BlockMask`, on the batch's device.

        Args:
            window: As for `dense_mask`.
        """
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
class PackCollator(SegmentCollator):
    """Makes a batch of packs of documents or of samples: a row for each, or with ``flat`` one for all.

    Documents are copied straight from where they lie. Samples, which have labels or images, are
    gathered as segments first. One kernel lays out both.
    """

    length: int
    flat: bool
    align: int | None = None
    packed_columns: tuple[str, ...]
    kept_columns: tuple[KeptColumn, ...] = ()
    batched: bool = False
    """False until there is a ``.batch()``. Till then each pack comes by itself, as a row."""

    @cached_property
    def kept(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(column.name for column in self.kept_columns)

    @property
    def kind(self) -> type[Batch]:
        return PackedBatch if self.batched else Batch

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        assert isinstance(plan, PackPlan)
        if self.limits is not None:
            segments = gather(source, plan.rows, plan.starts, plan.lengths, visit, False)
            if self.align and segments.rejected.any():
                raise aligned_pairs_error()
            bounds = segments.entries.searchsorted(plan.bounds - plan.bounds[0])
            batch = self._lay_out(segments, bounds, visit)
            if self.kept_columns:
                self._add_kept(batch, source, plan, segments.entries, visit)
            return batch if self.batched else self._as_row(batch)
        marked = locate_marked(source, plan.rows, visit) if len(self.packed_columns) > 1 else None
        if marked is not None:
            runs, rows = marked
        elif (ids := source.sequences(TOKENS) or sequences_of(source)).contiguous is not None:
            runs, rows = ids.contiguous, plan.rows
        else:
            runs, rows = ids.locate(plan.rows, visit)
        width, bounds = self.length, plan.bounds
        if self.flat:
            width, bounds = int(self._padded(plan.lengths).sum()), np.array([0, len(rows)])
        values, used, tokens = fill_packs(
            runs, rows, plan.starts, plan.lengths, bounds, width, self.pad_id, self.align or 1
        )
        if marked is not None:
            unmark(values[TOKENS], values[LABELS])
        # Documents of one token have no labels either, and a mean of none is NaN.
        if tokens == len(rows) if marked is None else values[LABELS].max() == IGNORE:
            values["num_items_in_batch"] = 1
        batch = Collated(values, used, tokens, len(used) * width)
        batch.is_plain = self._is_plain
        if self.align:
            batch.alignment = self._add_aligned_bounds(values, plan.lengths, bounds)
        if self.kept_columns:
            self._add_kept(batch, source, plan, None, visit)
        return batch if self.batched else self._as_row(batch)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether a batch is made of token ids alone, by the one kernel."""
        extras = self.align or self.kept_columns or len(self.packed_columns) > 1
        return self.batched and not extras

    def burst(
        self, source: Source, plan: Plan, firsts: Ints, size: int, convert: Callable[[Any], Any]
    ) -> Iterator[LightBatch]:
        """Make each batch by itself, as one fills the processor's cache, but look up all at once."""
        assert isinstance(plan, PackPlan)
        documents, one = sequences_of(source), Visit(0, 0, plan.draws[:1])
        runs, again = (documents.locate(plan.rows[:1], one)[0] for _ in range(2))
        if runs is not again or paging.needs_prefetch():  # They are copied, or may be on the disk.
            return
        starts = plan.spans_before(firsts)
        counts = plan.spans_before(firsts + size) - starts
        spans = ranges(starts, counts)
        lengths, stops = plan.lengths[spans], counts.cumsum()
        runs, rows = documents.locate(plan.rows[spans], Visit(0, 0, plan.draws[spans]))
        if runs is not again:
            return
        begins = _begins(runs, rows, plan.starts[spans], lengths)
        if self.flat:
            bounds, packs = np.append(0, stops), 1
            widths = np.add.reduceat(lengths, bounds[:-1]).tolist()
        else:
            units = ranges(firsts, np.full_like(firsts, size))
            sizes = plan.bounds[units + 1] - plan.bounds[units]
            bounds, packs, widths = offsets_of(sizes), size, [self.length] * len(firsts)
        values, pad_id, empty = runs.values, self.pad_id, np.empty
        for number, (count, width) in enumerate(zip(counts.tolist(), widths, strict=True)):
            shape = packs, width
            ids, labels, positions = (
                empty(shape, _INT64),
                empty(shape, _INT64),
                empty(shape, _INT64),
            )
            numbers, edges = empty(shape, _INT32), empty(count + packs + 1, _INT32)
            used, first = empty(packs, _INT64), number * packs
            segments, longest, tokens = _fill(
                values, begins, lengths, bounds, first, pad_id, 1,
                ids, labels, positions, numbers, edges, used,
            )  # fmt: skip
            if segments < 0 or tokens == count:
                return
            edges = convert(edges[: segments + 1])
            batch = PackedBatch(
                input_ids=convert(ids),
                labels=convert(labels),
                seq_idx=convert(numbers),
                position_ids=convert(positions),
                cu_seq_lens_q=edges,
                cu_seq_lens_k=edges,
                max_length_q=longest,
                max_length_k=longest,
                use_cache=False,
            )
            yield batch, used, tokens, packs * width

    def _padded(self, lengths: Ints) -> Ints:
        return round_up(lengths, self.align) if self.align else lengths

    def _add_aligned_bounds(self, values: dict[str, Any], lengths: Ints, bounds: Ints) -> Alignment:
        """Add Megatron's bounds to a batch. Its row ``r`` has ``lengths`` from ``bounds[r]`` on."""
        assert self.align
        edges, real = values["cu_seq_lens_q"], np.zeros(values[TOKENS].shape, bool)
        values["cu_seqlens"] = _mark_real(lengths, bounds, edges, real)
        values["cu_seqlens_padded"] = edges
        return Alignment(self.align, edges.copy(), real)

    def _add_kept(
        self, batch: Collated, source: Source, plan: PackPlan, entries: Ints | None, visit: Visit
    ) -> None:
        """Add the kept columns. ``entries`` has each segment's row, unless each row is one segment."""
        values, bounds = batch.values, np.array([0, len(plan.rows)]) if self.flat else plan.bounds
        for column in self.kept_columns:
            if column.per_token:
                values[column.name] = (
                    column.for_tokens(source, plan, bounds, values[TOKENS].shape, visit)
                    if batch.alignment is None
                    else column.for_aligned_tokens(source, plan, batch.alignment.real, visit)
                )
                continue
            # The stretches that begin with padding are no segments, and a dummy image's comes last.
            numbers, used = values["seq_idx"], batch.lengths
            assert used is not None
            owners = np.full(numbers.item(-1) + 1, -1)
            if batch.alignment is None:
                padded = np.flatnonzero(used < numbers.shape[1])
                real = np.delete(np.arange(len(owners)), numbers[padded, used[padded]])
            else:
                real = np.flatnonzero(batch.alignment.real.take(batch.alignment.edges[:-1]))
            given = np.arange(len(plan.rows)) if entries is None else entries
            owners[real[: len(given)]] = given
            values[column.name] = column.for_documents(source, plan, owners, visit)

    def _lay_out(self, segments: Segments, bounds: Ints, visit: Visit) -> Collated:
        """Make the batch in which pack ``p`` has the segments from ``bounds[p]`` to the next bound."""
        tokens, added = len(segments.per_token[TOKENS].values), False
        if self.dummy_image:
            segments, added = self._add_dummy(segments, visit)
        ids, count = segments.per_token[TOKENS], len(segments.entries)
        if added or not count:
            bounds = np.append(bounds, count)
        lengths = ids.offsets[1:] - ids.offsets[:-1]
        width = max(self.length, int(self._padded(lengths).max(initial=0)))
        if self.flat and count:
            width, bounds = int(self._padded(lengths).sum()), np.array([0, count])
        spans = np.arange(count), np.zeros(count, np.int64), lengths, bounds
        # Read-only, as stored ids are, so that the kernel is not compiled once more.
        runs = Ragged(read_only(ids.values), read_only(ids.offsets))
        values, used, _ = fill_packs(runs, *spans, width, self.pad_id, self.align or 1)
        alignment = self._add_aligned_bounds(values, lengths, bounds) if self.align else None
        real = np.arange(width) < used[:, None] if alignment is None else alignment.real
        values[LABELS][real] = segments.per_token[LABELS].values
        values[LABELS].put(values["cu_seq_lens_q"][:-1], IGNORE)  # Where each segment begins.
        edges = pairwise(bounds.tolist()) if any(segments.images) else ()
        self._finish(values, [list(chain(*segments.images[start:stop])) for start, stop in edges])
        vision = self.vision
        if vision is not None and vision.family == QWEN:
            is_image, grids = values["mm_token_type_ids"], values.get("image_grid_thw")
            values["position_ids"] = rope_positions(
                values["position_ids"], is_image, grids, vision.patch
            )
        if vision is not None and (vision.family == LLAVA or (vision.family == QWEN and self.flat)):
            # These hand the text's bounds on to their vision towers. One row needs none.
            values = {name: value for name, value in values.items() if name not in BOUNDS}
        if vision is not None and vision.family in (LLAVA, QWEN):
            values = {name: value for name, value in values.items() if name not in ALIGNED_BOUNDS}
        if self.own_model:
            values["segment_ids"] = segments_of(values["position_ids"], real)
        return Collated(values, used, tokens, real.size, dummy_image=added, alignment=alignment)

    def _as_row(self, batch: Collated) -> Collated:
        """Take the batch axis off a batch of one pack, and leave out the keys that describe a batch."""
        # The keys of a pack of documents come in this order.
        row = dict.fromkeys(PACK_COLUMNS if self.limits is None else ())
        for name, value in batch.values.items():
            if any(column.name == name and column.per_token for column in self.kept_columns):
                row[name] = value[0]
            elif name in (*PACK_COLUMNS, "segment_ids", "mm_token_type_ids"):
                row[name] = value[..., 0, :]  # The positions of Qwen2-VL have four planes.
            elif name not in (*BOUNDS, *ALIGNED_BOUNDS, "use_cache", "num_items_in_batch"):
                row[name] = value
        return replace(batch, values=row)

    def with_length(self, length: int) -> Self:
        limits = self.limits and replace(self.limits, tokens=length)
        return replace(self, length=length, limits=limits)

    def filler(self, source: Source, visit: Visit) -> Collated:
        if self.limits is not None:
            batch = self._lay_out(Segments.unlearned(0, 0, []), np.zeros(1, np.int64), visit)
        else:
            values = padding_row(self.pad_id, self.length, LABELS)
            values["seq_idx"] = np.zeros((1, self.length), np.int32)
            edges, positions = np.array([0, self.length], np.int32), np.arange(self.length)[None]
            batch = Collated(
                _with_bounds(values, positions, edges, self.length), np.zeros(1, np.int64)
            )
            if self.align:
                none, bounds = np.empty(0, np.int64), np.zeros(2, np.int64)
                batch.alignment = self._add_aligned_bounds(values, none, bounds)
        for column in self.kept_columns:
            numbers = batch.values["seq_idx"]
            batch.values[column.name] = column.blank(numbers.shape, numbers.item(-1) + 1)
        return batch if self.batched else self._as_row(batch)

    def tokens(self, source: Source, plan: Plan) -> Ints:
        assert isinstance(plan, PackPlan)
        return plan.lengths

    def targets(self, source: Source, plan: Plan) -> Ints | None:
        assert isinstance(plan, PackPlan)
        if len(self.packed_columns) == 1:
            return plan.lengths - 1
        counter = count_targets if self.limits is None else count_sample_targets
        return counter(source, plan.rows, plan.starts, plan.lengths)


def fill_packs(
    runs: Ragged,
    rows: Ints,
    starts: Ints,
    lengths: Ints,
    bounds: Ints,
    width: int,
    pad_id: int,
    align: int = 1,
) -> tuple[dict[str, Any], Ints, int]:
    """Copy spans into rows of ``width``. Return the batch's keys, each row's tokens, and their sum."""
    begins = _begins(runs, rows, starts, lengths)
    if paging.needs_prefetch():
        paging.prefetch(runs.values, begins, lengths)
    shape = len(bounds) - 1, width
    ids, labels = np.empty(shape, np.int64), np.empty(shape, np.int64)
    positions, used = np.empty(shape, np.int64), np.empty(shape[0], np.int64)
    numbers, edges = np.empty(shape, np.int32), np.empty(len(rows) + shape[0] + 1, np.int32)
    segments, longest, tokens = _fill(
        runs.values, begins, lengths, bounds, 0, pad_id, align,
        ids, labels, positions, numbers, edges, used,
    )  # fmt: skip
    if segments < 0:
        raise misplaced_tokens()
    values = {TOKENS: ids, LABELS: labels, "seq_idx": numbers}
    return _with_bounds(values, positions, edges[: segments + 1], longest), used, tokens


def _begins(runs: Ragged, rows: Ints, starts: Ints, lengths: Ints) -> Ints:
    """Return where spans begin among the values of their runs, which they must not reach beyond."""
    begins: Ints = runs.offsets.take(rows) + starts
    if (begins + lengths > runs.offsets.take(rows + 1)).any():
        raise misplaced_tokens()
    return begins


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
    begins: Ints,
    lengths: Ints,
    bounds: Ints,
    first: int,
    pad_id: int,
    align: int,
    ids: Ints,
    labels: Ints,
    positions: Ints,
    numbers: Array,
    edges: Array,
    used: Ints,
) -> tuple[int, int, int]:
    """Fill the arrays with the packs from ``first`` on.

    Returns the segments (-1 for a span out of bounds), the longest of them, and the tokens.
    """
    width = ids.shape[1]
    segments = longest = tokens = 0
    edges[0] = 0
    for span in range(min(0 if first else _AHEAD, len(begins))):
        prefetch(values, begins[span], begins[span] + min(lengths[span], 2048))
    for pack in range(len(ids)):
        at = real = 0
        for span in range(bounds[first + pack] - bounds[0], bounds[first + pack + 1] - bounds[0]):
            later = span + _AHEAD
            if later < len(begins):
                prefetch(values, begins[later], begins[later] + min(lengths[later], 2048))
            begin, length = begins[span], lengths[span]
            if not 0 <= begin < begin + length <= len(values):
                return -1, 0, 0
            padded = length if align == 1 else length + -length % align
            if at + padded > width:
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
            for i in range(length, padded):
                ids[pack, at + i] = pad_id
                labels[pack, at + i] = IGNORE
                positions[pack, at + i] = i
                numbers[pack, at + i] = segments
            at += padded
            real += length
            segments += 1
            edges[segments] = pack * width + at
            longest = max(longest, padded)
        used[pack] = real
        tokens += real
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


@kernel
def _mark_real(lengths: Ints, bounds: Ints, edges: Array, real: Array) -> Array:
    """Mark the tokens of the spans that ``_fill`` has placed, and count those before each edge."""
    before, stretch, width = np.zeros(len(edges), np.int32), 0, real.shape[1]
    for pack in range(len(bounds) - 1):
        for span in range(bounds[pack] - bounds[0], bounds[pack + 1] - bounds[0]):
            at = edges[stretch] - pack * width
            real[pack, at : at + lengths[span]] = True
            before[stretch + 1] = before[stretch] + lengths[span]
            stretch += 1
        if edges[stretch] < (pack + 1) * width:  # The row's padding.
            before[stretch + 1] = before[stretch]
            stretch += 1
    return before
