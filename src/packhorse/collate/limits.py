"""What samples cost, and what becomes of those over a budget. A sample has labels or images."""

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
from packhorse.sources.sequences import is_promised, runs_in, sequences_of
from packhorse.sources.visit import Visit
from packhorse.util.arrays import IGNORE, Array, Ints, Ragged
from packhorse.util.jit import kernel


def _beneath_maps(source: Source, rows: Ints, name: str) -> tuple[Source, Ints] | None:
    """Where a column is found without the user's code. Any maps above must keep it."""
    source, rows = before_user_code(source, rows)
    return None if source.info.user_code or name not in source.schema.names else (source, rows)


def planned_column(source: Source, rows: Ints, name: str) -> Column | None:
    """A column as it is beneath any lazy map, which is how the planner knows it."""
    found = _beneath_maps(source, rows, name)
    return None if found is None else read_unplanned(found[0], found[1], [name])[name]


def _labels_of(source: Source, rows: Ints) -> tuple[Ragged, Ints]:
    """Runs of labels, and which of them the rows have. Stored ones are not copied."""
    if not source.info.user_code:
        with contextlib.suppress(DataError):  # They are lists, and do not lie end to end.
            return sequences_of(source, LABELS).locate(rows, Visit(0, 0, rows))
    return runs_in(LABELS, read_unplanned(source, rows, [LABELS])[LABELS]), np.arange(len(rows))


def image_counts(source: Source, rows: Ints) -> Ints:
    """The same, without running the user's code."""
    if is_promised(source, IMAGES):
        return sequences_of(source, IMAGES).lengths(rows)
    if (spans := planned_column(source, rows, SPANS)) is not None:
        return runs_in(SPANS, spans).lengths() // 2
    images = planned_column(source, rows, IMAGES)
    return np.zeros(len(rows), np.int64) if images is None else count_images(images)


@dataclass(frozen=True)
class SampleLimits:
    """``overflow`` is None for the default: samples are dropped with a warning, and documents split.

    ``rules`` are those of a mixture's sources, and ``chats`` names the sources that are such. Unless
    ``packed``, a pair's sides are rows of their own.
    """

    tokens: int | None
    images: int | None
    overflow: str | None
    packed: bool
    rules: tuple[tuple[str, str], ...] = ()
    chats: tuple[str, ...] = ()
    _warned: list[bool] = field(default_factory=list, compare=False)

    def describe(self) -> dict[str, Any]:
        """What a loader state must agree with."""
        return {} if self.tokens is None else {"overflow of samples": self.overflow or "drop"}

    def fit(self, source: Source, rows: Ints) -> KeptRows:
        """What is kept of each row."""
        fit = KeptRows(
            np.ones(len(rows), bool),
            np.zeros(len(rows), np.int64),
            np.zeros(len(rows), np.int64),
            Counter(),
        )
        rules = np.full(len(rows), self.overflow, object)
        for name, own_rule in self.rules:
            rules[np.array(source.provenance.source_names(rows), object) == name] = own_rule
        for part, at, own in by_source(source, rows):
            for rule in dict.fromkeys(rules[at].tolist()) if self.rules else [self.overflow]:
                some = rules[at] == rule if self.rules else slice(None)
                found = self._part(part, own[some], rule, fit.left_out)
                fit.kept[at[some]], fit.lengths[at[some]], fit.images[at[some]] = found
                fit.unasked += int((~found[0]).sum()) * (rule is None)
        return fit

    def _part(
        self, source: Source, rows: Ints, rule: str | None, lost: Counter[str]
    ) -> tuple[Array, Ints, Ints]:
        whole, images = sequences_of(source).lengths(rows), image_counts(source, rows)
        lengths, chosen = whole.copy(), planned_column(source, rows, CHOSEN)
        if chosen is not None and not self.packed:
            first = np.array(values_of(CHOSEN, chosen))
            lengths = np.maximum(first, whole - first)
        limit, most = self.tokens or 2**62, 2**62 if self.images is None else self.images
        over, kept = np.flatnonzero((lengths > limit) | (images > most)), np.ones(len(rows), bool)
        if not len(over):
            return kept, lengths, images
        plain = LABELS not in source.schema.names and not images.any()
        if rule == "error":
            at = over[0]
            found = f"at most {limit:,} tokens, found {lengths[at]:,}"
            if lengths[at] <= limit:
                found = f"at most {count(most, 'image')}, found {images[at]:,}"
            raise DataError(
                f"{source.provenance.place(int(rows[at]))}: a sample may have {found}. Raise the "
                "limit, or pass "
                'overflow="drop" or "truncate".'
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
            lengths[over], images[over] = _cut(source, rows[over], limit, most)
        kept[over] = lengths[over] > 0
        lost.update(count_lost(whole[over], lengths[over]))
        return kept, lengths, images * kept

    def check(self, source: Source) -> None:
        """Raise or warn now, for all of a Dataset."""
        if self.tokens is not None and self.overflow in (None, "error"):
            starts = range(0, len(source), PASS_ROWS)
            runs = (np.arange(start, min(start + PASS_ROWS, len(source))) for start in starts)
            dropped = sum(self.fit(source, rows).unasked for rows in runs)
            self.note(dropped, f"of {len(source):,}")

    def note(self, dropped: int, among: str) -> None:
        """Warn, once, of samples that are dropped only because that is the default."""
        if dropped and not self._warned:
            self._warned.append(True)
            images = "" if self.images is None else f" or {count(self.images, 'image')}"
            warn(
                f"Samples with more than {count(self.tokens or 0, 'token')}{images} are dropped: "
                f'{dropped:,} {among}. Raise the limit, or pass overflow="truncate" or "drop".'
            )


def check_rule(overflow: str | None, pairs: bool) -> None:
    """Refuse a rule that can't be applied to samples."""
    if overflow == "split":
        raise PipelineError('A chat is never split. Pass overflow="drop", "truncate" or "error".')
    if overflow == "truncate" and pairs:
        raise PipelineError(
            'A pair is never truncated, as that favours one side. Pass overflow="drop".'
        )


def _cut(source: Source, rows: Ints, limit: int, most: int) -> tuple[Ints, Ints]:
    """Each sample up to its last label within both budgets, or 0; and its images up to there.

    No token of an image is a label, so every image stays whole or goes.
    """
    spans = planned_column(source, rows, SPANS)
    if spans is None and (pictured := image_counts(source, rows) > 0).any():
        raise DataError(
            f"{source.provenance.place(int(rows[pictured.argmax()]))}: it can't be truncated, as it is "
            "not known "
            'where its images are. Pass overflow="drop".'
        )
    labels, index = _labels_of(*_beneath_maps(source, rows, LABELS) or (source, rows))
    none = np.zeros(len(rows) + 1, np.int64)
    edges = Ragged(none, none) if spans is None else runs_in(SPANS, spans)
    return _ends(labels.values, labels.offsets, index, edges.values, edges.offsets, limit, most)


@kernel
def _ends(
    labels: Array, offsets: Ints, rows: Ints, edges: Array, bounds: Ints, limit: int, most: int
) -> tuple[Ints, Ints]:
    lengths, images = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
    for at in range(len(rows)):
        own = labels[offsets[rows[at]] : offsets[rows[at] + 1]]
        starts = edges[bounds[at] : bounds[at + 1] : 2]
        end = min(limit, len(own), np.int64(starts[most]) if len(starts) > most else limit)
        while end > 1 and own[end - 1] == IGNORE:
            end -= 1
        if end > 1:
            lengths[at] = end
            for start in starts:
                images[at] += start < end
    return lengths, images


def targets_of(source: Source, rows: Ints, starts: Ints, lengths: Ints) -> Ints | None:
    """How many labels some spans of rows have, unless the user's code decides that."""
    targets = count_targets(source, rows, starts, lengths)
    if targets is None:
        return None
    for part, at, own in by_source(source, rows):
        if LABELS in part.schema.names and not masks_in(part.schema.names):
            if part.info.user_code:
                return None
            labels, index = _labels_of(part, own)
            targets[at] = _count(labels.values, labels.offsets, index, lengths[at])
    return targets


@kernel
def _count(values: Array, offsets: Ints, rows: Ints, lengths: Ints) -> Ints:
    counts = np.zeros(len(rows), np.int64)
    for at in range(len(rows)):
        start = offsets[rows[at]]
        labels, found = values[start + 1 : min(start + lengths[at], offsets[rows[at] + 1])], 0
        for i in range(len(labels)):
            found += labels[i] != IGNORE
        counts[at] = found
    return counts
