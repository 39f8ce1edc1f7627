"""Windows as batches. Their source gives them in their final form, or as spans to pack."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from packhorse.collate.base import Collated, Collator, LightBatch, padding_row
from packhorse.collate.batch import Batch
from packhorse.collate.fillers import empty_batch
from packhorse.collate.packs import PackCollator
from packhorse.collate.stack import stack_rows
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.columns import rows_of
from packhorse.sources.loss_masks import unmark
from packhorse.sources.operators import descend
from packhorse.sources.provenance import by_source, places
from packhorse.sources.schema import LABELS
from packhorse.sources.sequences import sequences_of
from packhorse.sources.visit import Visit
from packhorse.sources.windows import DocumentSpans, WindowShape
from packhorse.util.arrays import IGNORE, TOKENS, Array, Ints

_SLICED_CELLS = 4096
"""Smaller batches are made faster as slices of a larger one."""


@dataclass(frozen=True)
class WindowCollator(Collator):
    """Makes a batch of windows: ``input_ids`` with ``targets``, or with ``labels``."""

    shape: WindowShape
    mapped: bool
    """Whether the user's code has had the windows."""

    @property
    def causal(self) -> bool:
        return self.shape.labels

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        cells = len(plan.rows) * self.shape.length
        lengths = sequences_of(source).lengths(plan.rows) if self.shape.pad else None
        tokens = cells if lengths is None else int(lengths.sum())
        if not self.mapped:
            values: dict[str, Any] = source.read(plan.rows, None, visit)
            plain = lengths is None
            if self.shape.labels and not _each_has_a_label(values["labels"]):
                plain = False
                if _has_no_labels(values["labels"]):
                    values["num_items_in_batch"] = 1  # A mean over no labels would be NaN.
            return Collated(values, lengths, tokens, cells, is_plain=plain)
        # A map has had the windows, and may have made anything of them.
        fetched = source.fetch(plan.rows, visit)
        return Collated(
            stack_rows(rows_of(fetched), places(source, plan.rows)), lengths, tokens, cells
        )

    def burst(
        self, source: Source, plan: Plan, firsts: Ints, size: int, convert: Callable[[Any], Any]
    ) -> Iterator[LightBatch] | None:
        read: Any = source.direct_reader() if hasattr(source, "direct_reader") else None
        rows, second, cells = plan.rows, self.shape.second, size * self.shape.length

        def batches() -> Iterator[LightBatch]:
            for first in firsts.tolist():
                inputs, targets, fits = read(rows[first : first + size])
                if not fits:
                    return
                batch = Batch()
                batch[TOKENS], batch[second] = convert(inputs), convert(targets)
                yield batch, None, cells, cells

        return None if read is None or cells < _SLICED_CELLS else batches()

    def with_length(self, length: int) -> Self:
        return replace(self, shape=replace(self.shape, length=length, stride=length))

    def filler(self, source: Source, visit: Visit) -> Collated:
        padding = padding_row(source.info.vocabulary.pad_id, self.shape.length, self.shape.second)
        if not self.mapped:
            return Collated(padding)
        real = self(source, Plan(visit.draws, visit.draws), visit).values
        kept = isinstance(real, dict) and {TOKENS, self.shape.second} <= real.keys()
        return Collated(real | padding if kept else empty_batch(real))

    def tokens(self, source: Source, plan: Plan) -> Ints:
        return sequences_of(source, TOKENS).lengths(plan.rows)

    def targets(self, source: Source, plan: Plan) -> Ints | None:
        learned = None if self.mapped else source.sequences(self.shape.second)
        return None if learned is None else learned.lengths(plan.rows)


@dataclass(frozen=True, kw_only=True)
class IsolatedWindowCollator(PackCollator):
    """Makes a batch of isolated windows, as the packs of the spans of documents that they hold."""

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        documents, spans, marked = _document_spans(source, plan.rows)
        batch = super().__call__(documents, spans, replace(visit, draws=visit.draws[spans.draws]))
        batch.is_plain = False
        if marked:
            unmark(batch.values[TOKENS], batch.values[LABELS])
            if _has_no_labels(batch.values[LABELS]):
                batch.values["num_items_in_batch"] = 1
        return batch

    def tokens(self, source: Source, plan: Plan) -> Ints:
        return sequences_of(source, TOKENS).lengths(plan.rows)

    def targets(self, source: Source, plan: Plan) -> Ints | None:
        learned = source.sequences(LABELS)
        return None if learned is None else learned.lengths(plan.rows)


def _document_spans(source: Source, rows: Ints) -> DocumentSpans:
    """Ask the windows beneath any subsets, or beneath a stream that repeats them, for their spans."""
    ((source, _, rows),) = by_source(source, rows)
    windows: Any
    windows, rows = descend(source, rows, lambda each: not hasattr(each, "document_spans"))
    spans: DocumentSpans = windows.document_spans(rows)
    return spans


def _each_has_a_label(labels: Array) -> bool:
    """Return whether the first label that counts is there in every row, as it is without masks."""
    return labels.shape[1] > 1 and IGNORE not in labels[:, 1].tolist()


def _has_no_labels(labels: Array) -> bool:
    """Return whether masks leave a batch nothing to learn."""
    return bool(labels[:, 1:].max(initial=IGNORE) == IGNORE)
