"""Samples as batches: packed or padded, with their labels and their images."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from packhorse.collate.base import Collated, Collator
from packhorse.collate.batch import Batch
from packhorse.collate.form import ShapeProbe, has_sequences
from packhorse.collate.limits import SampleLimits, targets_of
from packhorse.collate.packs import BOUNDS, PackedBatch, packed, segments_of
from packhorse.collate.padding import PaddingRule, fill_of, pad_ragged, positions_of
from packhorse.collate.rows import places
from packhorse.collate.segments import Segments, gather
from packhorse.collate.stack import numbers_of
from packhorse.collate.vision import LLAVA, OWN, QWEN, Pixels, dummy, laid_out, rope_positions
from packhorse.plan.plan import PackPlan, Plan
from packhorse.sources.base import Source
from packhorse.sources.columns import take_rows
from packhorse.sources.schema import IMAGES, LABELS
from packhorse.sources.sequences import has_lengths, sequences_of
from packhorse.sources.visit import Visit
from packhorse.store.metadata import Vision
from packhorse.util.arrays import IGNORE, TOKENS, Array, Ints, Ragged, as_ragged, offsets_of, runs

_NONE = np.empty(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class Samples(Collator):
    """With ``dummy_image``, a batch that lacks an image in a step that has one gets a row for it."""

    limits: SampleLimits
    pad_id: int
    vision: Vision | None
    dummy_image: bool
    own: bool
    """Whether the model is the user's own, and takes ``images``."""

    @property
    def _family(self) -> str:
        return OWN if self.vision is None else self.vision.family

    def image_counts(self, source: Source, plan: Plan) -> Ints | None:
        return self.limits.fit(source, plan.rows).images if self.dummy_image else None

    def targets(self, source: Source, plan: Plan) -> Ints | None:
        tokens = self.tokens(source, plan)
        if tokens is None:
            return None
        starts = plan.starts if isinstance(plan, PackPlan) else np.zeros_like(tokens)
        return targets_of(source, plan.rows, starts, tokens)

    def _with_dummy(self, segments: Segments, visit: Visit) -> tuple[Segments, bool]:
        wanted = self.dummy_image and (visit.trace is None or visit.trace.needs_image)
        if not wanted or self.vision is None or any(segments.images):
            return segments, False
        pixels = dummy(self.vision)
        return Segments.join(
            [segments, _unlearned(self.vision.token, pixels.tokens, [pixels])]
        ), True

    def _finished(self, values: dict[str, Any], rows: list[list[Pixels]]) -> dict[str, Any]:
        values |= laid_out(self._family, rows)
        vision = self.vision
        if self.own and IMAGES not in values:
            values[IMAGES] = np.empty((0, 3, *(vision.size or ())) if vision else 0, np.float32)
        if vision is not None and vision.family == QWEN:
            values["mm_token_type_ids"] = (values[TOKENS] == vision.token).astype(np.int64)
        if values[LABELS].max() == IGNORE:  # A mean over no labels would be NaN.
            values["num_items_in_batch"] = 1
        return values


def _unlearned(token: int, length: int, images: list[Pixels]) -> Segments:
    """One segment of one token over and over, or none at all."""
    offsets = np.array([0, length] if length else [0])
    ids, labels = (Ragged(np.full(length, each), offsets) for each in (token, IGNORE))
    entries = np.full(len(ids), -1)
    return Segments(ids, labels, entries, entries > 0, [images] * len(ids), {})


@dataclass(frozen=True, kw_only=True)
class SamplePacks(Samples):
    """One row a pack, or with ``flat`` a single row."""

    length: int
    flat: bool

    @property
    def kind(self) -> type[Batch]:
        return PackedBatch

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        assert isinstance(plan, PackPlan)
        segments = gather(source, plan.rows, plan.starts, plan.lengths, visit, False)
        return self._batch(
            segments, segments.entries.searchsorted(plan.bounds - plan.bounds[0]), visit
        )

    def filler(self, source: Source, visit: Visit) -> Collated:
        return self._batch(_unlearned(0, 0, []), np.zeros(1, np.int64), visit)

    def _batch(self, segments: Segments, bounds: Ints, visit: Visit) -> Collated:
        tokens = len(segments.ids.values)
        segments, added = self._with_dummy(segments, visit)
        count = len(segments.ids)
        if added or not count:
            bounds = np.append(bounds, count)
        lengths = segments.ids.lengths()
        width = max(self.length, int(lengths.max(initial=0)))
        if self.flat and count:
            width, bounds = len(segments.ids.values), np.array([0, count])
        spans = np.arange(count), np.zeros(count, np.int64), lengths, bounds
        values, used, _ = packed(segments.ids, *spans, width, self.pad_id)
        values[LABELS][np.arange(width) < used[:, None]] = segments.labels.values
        values[LABELS].put(values["cu_seq_lens_q"][:-1], IGNORE)  # Where each segment begins.
        edges = bounds.tolist()
        rows = [
            [image for images in segments.images[start:stop] for image in images]
            for start, stop in pairwise(edges)
        ]
        values = self._finished(values, rows)
        if self._family == QWEN:
            assert self.vision is not None
            values["position_ids"] = rope_positions(
                values["position_ids"],
                values["mm_token_type_ids"],
                values.get("image_grid_thw"),
                self.vision.patch,
            )
        if self._family == LLAVA or (self._family == QWEN and self.flat):
            # These hand the text's bounds on to their vision towers. One row needs none.
            values = {name: value for name, value in values.items() if name not in BOUNDS}
        if self.own:
            values["segment_ids"] = segments_of(values["position_ids"], used)
        return Collated(values, used, tokens, values[TOKENS].size, dummy_image=added)

    def tokens(self, source: Source, plan: Plan) -> Ints:
        assert isinstance(plan, PackPlan)
        return plan.lengths


@dataclass(frozen=True, kw_only=True)
class SingleSamplePack(SamplePacks):
    """One pack as a row, for a pipeline that has no ``.batch()``."""

    @property
    def kind(self) -> type[Batch]:
        return Batch

    def _batch(self, segments: Segments, bounds: Ints, visit: Visit) -> Collated:
        batch, row = super()._batch(segments, bounds, visit), {}
        for name, value in batch.values.items():
            if name == "position_ids":
                row[name] = value[..., 0, :]
            elif name in (TOKENS, LABELS, "seq_idx", "segment_ids", "mm_token_type_ids"):
                row[name] = value[0]
            elif name not in (*BOUNDS, "use_cache", "num_items_in_batch"):
                row[name] = value
        return replace(batch, values=row)


@dataclass(frozen=True, kw_only=True)
class ChatCollator(Samples):
    """One row a sample. Of pairs, the chosen sides come first, and then the rejected in that order."""

    padding: PaddingRule
    probe: ShapeProbe

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        lengths = np.full(len(plan.rows), 2**62)
        if self.limits.overflow == "truncate":
            lengths = self.limits.fit(source, plan.rows).lengths
        segments = gather(source, plan.rows, np.zeros_like(lengths), lengths, visit, True)
        if segments.rejected.any():
            segments = segments.take(np.argsort(segments.rejected, kind="stable"))
        batch, place = self._batch(segments, visit), places(source, plan)
        # A dummy's row has the other columns of the first.
        entries = np.append(segments.entries, np.zeros(int(batch.dummy_image), np.int64))
        others = {
            name: numbers_of(name, take_rows(column, entries), lambda at: place(entries[at]))
            for name, column in segments.others.items()
            if name not in batch.values
        }
        if has_sequences(others):
            form, width = self.probe.form(source, visit.trace), batch.values[TOKENS].shape[1]
            form.with_empty_rows(others)
            for name in form.beside(TOKENS):
                if name in others:
                    column = _of_segments(as_ragged(others.pop(name)), segments)
                    batch.values[name] = self.padding.padded(column, fill_of(name, column), width)[
                        0
                    ]
            others = pad_ragged(others, self.padding)
            form.steady(others, lambda at: place(entries[at]))
        batch.values |= others
        return batch

    def filler(self, source: Source, visit: Visit) -> Collated:
        return self._batch(_unlearned(0, 0, []), visit)

    def _batch(self, segments: Segments, visit: Visit) -> Collated:
        tokens = len(segments.ids.values)
        segments, added = self._with_dummy(segments, visit)
        ids, labels, rows = segments.ids, segments.labels, segments.images
        if not rows:
            ids = labels = Ragged(_NONE, np.zeros(2, np.int64))
        lengths = ids.lengths()
        longest = int(lengths.max(initial=1))
        width = max(longest, self.padding.width(longest))
        padded, real = self.padding.padded(_wide(ids), self.pad_id, width)
        targets = _wide(labels)
        targets.values[labels.offsets[:-1][lengths > 0]] = IGNORE
        values: dict[str, Any] = {TOKENS: padded, "attention_mask": real.astype(np.int64)}
        values[LABELS] = self.padding.padded(targets, IGNORE, width)[0]
        if self.padding.left and self._family != QWEN:  # That one makes its own from the mask.
            values["position_ids"] = positions_of(real)
        return Collated(
            self._finished(values, rows), lengths, tokens, padded.size, dummy_image=added
        )

    def tokens(self, source: Source, plan: Plan) -> Ints | None:
        if self.limits.overflow == "truncate":
            return self.limits.fit(source, plan.rows).lengths
        return sequences_of(source).lengths(plan.rows) if has_lengths(source) else None


def _of_segments(column: Ragged, segments: Segments) -> Ragged:
    """The part of a value for each token that belongs to each segment. A dummy's row has none."""
    whole, lengths = column.lengths(), np.zeros(len(column), np.int64)
    count = len(segments.ids)
    lengths[:count] = np.minimum(segments.ids.lengths(), whole[:count])
    starts = column.offsets[:-1].copy()
    starts[:count] += (whole - lengths)[:count] * segments.rejected
    return Ragged(column.values[runs(starts, lengths)], offsets_of(lengths))


def _wide(runs: Ragged) -> Ragged:
    values: Array = runs.values.astype(np.int64)
    return Ragged(values, runs.offsets)
