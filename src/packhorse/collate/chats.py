"""Chats and prompts as padded batches, with their labels and their images."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.collate.base import Collated
from packhorse.collate.fillers import empty_batch
from packhorse.collate.limits import SampleLimits, count_sample_targets
from packhorse.collate.padding import PaddingRule, pad_ragged, positions_of
from packhorse.collate.segments import SegmentCollator, Segments, gather
from packhorse.collate.shapes import ShapeProbe, settle_masks, type_blank_columns
from packhorse.collate.stack import numbers_of
from packhorse.collate.vision import QWEN
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.columns import take_rows
from packhorse.sources.loss_masks import not_per_token
from packhorse.sources.provenance import places
from packhorse.sources.sampling import has_sequences
from packhorse.sources.schema import ATTENTION, LABELS, WEIGHTS, fill_of
from packhorse.sources.sequences import has_lengths, sequences_of
from packhorse.sources.steps import Place
from packhorse.sources.visit import Visit
from packhorse.util.arrays import IGNORE, TOKENS, Ints, Ragged, as_ragged

_NONE = np.empty(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class ChatCollator(SegmentCollator):
    """Pads each chat in a row of its own. Of pairs, all chosen sides come before the rejected."""

    limits: SampleLimits
    padding: PaddingRule
    probe: ShapeProbe

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        lengths = np.full(len(plan.rows), 2**62)
        if self.limits.overflow == "truncate":
            lengths = self.limits.fit(source, plan.rows).lengths
        segments = gather(source, plan.rows, np.zeros_like(lengths), lengths, visit, True)
        if segments.rejected.any():
            segments = segments.take(np.argsort(segments.rejected, kind="stable"))
        batch, place = self._lay_out(segments, visit), places(source, plan.rows)
        # A dummy's row has the other columns of the first.
        entries = np.append(segments.entries, np.zeros(int(batch.dummy_image), np.int64))
        others = {
            name: numbers_of(name, take_rows(column, entries), lambda at: place(entries[at]))
            for name, column in segments.others.items()
            if name not in batch.values
        }
        if has_sequences(others):
            shapes, width = self.probe.shapes(source, visit.trace), batch.values[TOKENS].shape[1]
            type_blank_columns(shapes, others)
            for name in (*shapes.aligned_with(TOKENS), *[WEIGHTS] * _has_weights(source)):
                if name in others:
                    column = _of_segments(name, as_ragged(others.pop(name)), segments, place)
                    batch.values[name], _ = self.padding.pad(column, fill_of(name, column), width)
            others = pad_ragged(others, self.padding)
            settle_masks(shapes, others, lambda at: place(entries[at]))
        batch.values |= others
        return batch

    def filler(self, source: Source, visit: Visit) -> Collated:
        filler = self._lay_out(Segments.unlearned(0, 0, []), visit)
        if _has_weights(source):
            filler.values[WEIGHTS] = np.zeros(filler.values[TOKENS].shape, np.float32)
        if self.limits.prompts:  # A loop reads the other columns too, so they are there, and empty.
            real = self(source, Plan(visit.draws, visit.draws), visit).values
            others = {n: real[n] for n in real if n.removesuffix("_mask") in source.schema}
            filler.values = empty_batch(others) | filler.values
        return filler

    def _lay_out(self, segments: Segments, visit: Visit) -> Collated:
        tokens = len(segments.per_token[TOKENS].values)
        segments, added = self._add_dummy(segments, visit)
        ids, labels = segments.per_token[TOKENS], segments.per_token[LABELS]
        if not segments.images:
            ids = labels = Ragged(_NONE, np.zeros(2, np.int64))
        lengths = ids.lengths()
        longest = int(lengths.max(initial=1))
        width = max(longest, self.padding.width(longest))
        padded, real = self.padding.pad(_int64_copy(ids), self.pad_id, width)
        targets = _int64_copy(labels)
        targets.values[labels.offsets[:-1][lengths > 0]] = IGNORE
        values: dict[str, Any] = {TOKENS: padded, ATTENTION: real.astype(np.int64)}
        values[LABELS] = np.full(real.shape, IGNORE, np.int64)
        values[LABELS][real] = targets.values
        # Qwen2-VL makes its own positions from the mask.
        if self.padding.left and (self.vision is None or self.vision.family != QWEN):
            values["position_ids"] = positions_of(real)
        self._finish(values, segments.images)
        if self.limits.prompts:  # ``generate`` takes the positions from the mask.
            for name in (LABELS, "position_ids", "num_items_in_batch"):
                values.pop(name, None)
        return Collated(values, lengths, tokens, padded.size, dummy_image=added)

    def tokens(self, source: Source, plan: Plan) -> Ints | None:
        if self.limits.overflow == "truncate":
            return self.limits.fit(source, plan.rows).lengths
        return sequences_of(source).lengths(plan.rows) if has_lengths(source) else None

    def targets(self, source: Source, plan: Plan) -> Ints | None:
        if self.limits.prompts or (tokens := self.tokens(source, plan)) is None:
            return None
        return count_sample_targets(source, plan.rows, np.zeros_like(tokens), tokens)


def _has_weights(source: Source) -> bool:
    chat = source.info.about.chat
    return chat is not None and chat.weights and WEIGHTS in source.schema


def _of_segments(name: str, column: Ragged, segments: Segments, place: Place) -> Ragged:
    """Cut a column with a value for each token as the segments are cut. A dummy's row has none."""
    whole, lengths = column.lengths(), np.zeros(len(column), np.int64)
    count = len(segments.entries)
    if (odd := whole[:count] != segments.whole).any():
        at = int(odd.argmax())
        row = place(int(segments.entries[at]))
        raise not_per_token(row, name, int(segments.whole[at]), int(whole[at]))
    lengths[:count] = segments.per_token[TOKENS].lengths()
    starts = column.offsets[:-1].copy()
    starts[:count] += (whole - lengths)[:count] * segments.rejected
    return column.spans(starts, lengths)


def _int64_copy(runs: Ragged) -> Ragged:
    return Ragged(runs.values.astype(np.int64), runs.offsets)
