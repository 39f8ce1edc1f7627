"""The budgets of tokens and images for samples, which are rows with labels or images."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError, warn
from packhorse.messages import count
from packhorse.plan.batchers import KeptRows
from packhorse.plan.overflow import count_lost, kept_lengths
from packhorse.sources.base import PASS_ROWS, Source, read_unplanned
from packhorse.sources.columns import Column, count_images, values_of
from packhorse.sources.loss_masks import count_targets
from packhorse.sources.operators import before_user_code
from packhorse.sources.provenance import by_source
from packhorse.sources.schema import CHOSEN, IMAGES, LABELS, SPANS, masks_in
from packhorse.sources.sequences import integer_runs, sequences_of
from packhorse.sources.visit import Visit
from packhorse.util.arrays import IGNORE, Array, Ints, Ragged
from packhorse.util.jit import kernel


def _beneath_maps(source: Source, rows: Ints, name: str) -> tuple[Source, Ints] | None:
    """Find the source and the rows that have a column without the user's code. Maps must keep it."""
    source, rows = before_user_code(source, rows)
    return None if source.info.user_code or name not in source.schema else (source, rows)


def planned_column(source: Source, rows: Ints, name: str) -> Column | None:
    """Read a column as it is beneath any lazy map, which is how the planner knows it."""
    found = _beneath_maps(source, rows, name)
    return None if found is None else read_unplanned(found[0], found[1], [name])[name]


def _labels_of(source: Source, rows: Ints) -> tuple[Ragged, Ints]:
    """Return runs of labels, and which of them the rows have. Stored ones are not copied."""
    if not source.info.user_code:
        with contextlib.suppress(DataError):  # They are lists, and do not lie end to end.
            return sequences_of(source, LABELS).locate(rows, Visit(0, 0, rows))
    return integer_runs(LABELS, read_unplanned(source, rows, [LABELS])[LABELS]), np.arange(
        len(rows)
    )


def image_counts(source: Source, rows: Ints) -> Ints:
    """Count the images of each row, without running the user's code."""
    if IMAGES in source.info.promised:
        return sequences_of(source, IMAGES).lengths(rows)
    if (spans := planned_column(source, rows, SPANS)) is not None:
        return integer_runs(SPANS, spans).lengths() // 2
    images = planned_column(source, rows, IMAGES)
    return np.zeros(len(rows), np.int64) if images is None else count_images(images)


@dataclass(frozen=True)
class SampleLimits:
    """The most tokens and images that a sample may have, and what becomes of one that has more."""

    tokens: int | None
    images: int | None
    overflow: str | None
    """The rule, or None for the default: samples are dropped with a warning, and documents split."""
    packed: bool
    """Whether the samples are packed. If not, each side of a pair is a row of its own."""
    rules: tuple[tuple[str, str], ...] = ()
    """The sources of a mixture that have rules of their own, each with its rule."""
    chats: tuple[str, ...] = ()
    """The sources of a mixture that are chats."""
    prompts: bool = False
    """Whether the samples are prompts for generation, which have no labels and are never cut."""
    _warned: list[bool] = field(default_factory=list, compare=False)

    def describe(self) -> dict[str, Any]:
        """Return the settings that a loader state must agree with."""
        return {} if self.tokens is None else {"overflow of samples": self.overflow or "drop"}

    def fit(self, source: Source, rows: Ints) -> KeptRows:
        """Find which of some rows are kept, and with how many tokens and images."""
        fit = KeptRows(
            np.ones(len(rows), bool),
            np.zeros(len(rows), np.int64),
            np.zeros(len(rows), np.int64),
            Counter(),
        )
        rules = np.full(len(rows), self.overflow, object)
        for name, source_rule in self.rules:
            rules[np.array(source.provenance.source_names(rows), object) == name] = source_rule
        for part, at, part_rows in by_source(source, rows):
            for rule in dict.fromkeys(rules[at].tolist()) if self.rules else [self.overflow]:
                some = rules[at] == rule if self.rules else slice(None)
                found = self._fit_part(part, part_rows[some], rule, fit.left_out)
                fit.kept[at[some]], fit.lengths[at[some]], fit.images[at[some]] = found
                fit.unasked += int((~found[0]).sum()) * (rule is None)
        return fit

    def _fit_part(
        self, source: Source, rows: Ints, rule: str | None, lost: Counter[str]
    ) -> tuple[Array, Ints, Ints]:
        """Apply one rule to rows of one source, and add what they lose to ``lost``."""
        whole, images = sequences_of(source).lengths(rows), image_counts(source, rows)
        lengths, chosen = whole.copy(), planned_column(source, rows, CHOSEN)
        if chosen is not None and not self.packed:
            first = np.array(values_of(CHOSEN, chosen))
            lengths = np.maximum(first, whole - first)
        limit, most = self.tokens or 2**62, 2**62 if self.images is None else self.images
        over, kept = np.flatnonzero((lengths > limit) | (images > most)), np.ones(len(rows), bool)
        if not len(over):
            return kept, lengths, images
        plain = LABELS not in source.schema and not images.any()
        if rule == "error":
            at = over[0]
            found = f"at most {limit:,} tokens, found {lengths[at]:,}"
            if lengths[at] <= limit:
                found = f"at most {count(most, 'image')}, found {images[at]:,}"
            rules = '"drop"' if self.prompts else '"drop" or "truncate"'
            raise DataError(
                f"{source.provenance.place(int(rows[at]))}: a sample may have {found}. Raise the "
                f"limit, or pass overflow={rules}."
            )
        if plain and rule in (None, "split") and self.packed:
            return kept, lengths, images
        if not (self.chats and rule == "split"):  # In a mixture, that rule is for the documents.
            check_rule(rule, chosen is not None)
        if rule != "truncate":
            lengths[over] = 0
        elif plain:
            lengths = kept_lengths(lengths, limit, rule)
        else:
            lengths[over], images[over] = _truncate(source, rows[over], limit, most)
        kept[over] = lengths[over] > 0
        lost.update(count_lost(whole[over], lengths[over]))
        return kept, lengths, images * kept

    def check(self, source: Source) -> None:
        """Refuse or warn of a Dataset's long samples now, before the first step."""
        if self.tokens is not None and self.overflow in (None, "error"):
            starts = range(0, len(source), PASS_ROWS)
            runs = (np.arange(start, min(start + PASS_ROWS, len(source))) for start in starts)
            dropped = sum(self.fit(source, rows).unasked for rows in runs)
            self.warn_of_dropped(dropped, f"of {len(source):,}")

    def warn_of_dropped(self, dropped: int, among: str) -> None:
        """Warn, once, of samples that are dropped only because that is the default."""
        if dropped and not self._warned:
            self._warned.append(True)
            images = "" if self.images is None else f" or {count(self.images, 'image')}"
            rules = '"drop"' if self.prompts else '"truncate" or "drop"'
            warn(
                f"Samples with more than {count(self.tokens or 0, 'token')}{images} are dropped: "
                f"{dropped:,} {among}. Raise the limit, or pass overflow={rules}."
            )


def check_rule(overflow: str | None, pairs: bool) -> None:
    """Refuse a rule that can't be applied to samples."""
    if overflow == "split":
        raise PipelineError('A chat is never split. Pass overflow="drop", "truncate" or "error".')
    if overflow == "truncate" and pairs:
        raise PipelineError(
            'A pair is never truncated, as that favours one side. Pass overflow="drop".'
        )


def _truncate(source: Source, rows: Ints, limit: int, most: int) -> tuple[Ints, Ints]:
    """Return each sample's length up to its last label within both budgets, or 0, and its images.

    No token of an image is a label, so every image stays whole or goes.
    """
    spans = planned_column(source, rows, SPANS)
    if spans is None and (pictured := image_counts(source, rows) > 0).any():
        raise DataError(
            f"{source.provenance.place(int(rows[pictured.argmax()]))}: it can't be truncated, as it is "
            'not known where its images are. Pass overflow="drop".'
        )
    labels, index = _labels_of(*_beneath_maps(source, rows, LABELS) or (source, rows))
    none = np.zeros(len(rows) + 1, np.int64)
    edges = Ragged(none, none) if spans is None else integer_runs(SPANS, spans)
    return _truncated_ends(
        labels.values, labels.offsets, index, edges.values, edges.offsets, limit, most
    )


@kernel
def _truncated_ends(
    labels: Array, offsets: Ints, rows: Ints, edges: Array, bounds: Ints, limit: int, most: int
) -> tuple[Ints, Ints]:
    lengths, images = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
    for at in range(len(rows)):
        row = labels[offsets[rows[at]] : offsets[rows[at] + 1]]
        starts = edges[bounds[at] : bounds[at + 1] : 2]
        end = min(limit, len(row), np.int64(starts[most]) if len(starts) > most else limit)
        while end > 1 and row[end - 1] == IGNORE:
            end -= 1
        if end > 1:
            lengths[at] = end
            for start in starts:
                images[at] += start < end
    return lengths, images


def count_sample_targets(source: Source, rows: Ints, starts: Ints, lengths: Ints) -> Ints | None:
    """Count the labels in some spans of samples, unless the user's code decides that."""
    targets = count_targets(source, rows, starts, lengths)
    if targets is None:
        return None
    for part, at, part_rows in by_source(source, rows):
        if LABELS in part.schema and not masks_in(part.schema.names):
            if part.info.user_code:
                return None
            labels, index = _labels_of(part, part_rows)
            targets[at] = _count_labels(labels.values, labels.offsets, index, lengths[at])
    return targets


@kernel
def _count_labels(values: Array, offsets: Ints, rows: Ints, lengths: Ints) -> Ints:
    counts = np.zeros(len(rows), np.int64)
    for at in range(len(rows)):
        start = offsets[rows[at]]
        labels, found = values[start + 1 : min(start + lengths[at], offsets[rows[at] + 1])], 0
        for i in range(len(labels)):
            found += labels[i] != IGNORE
        counts[at] = found
    return counts
