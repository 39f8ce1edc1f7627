"""Checks of class labels, and of how each split is ordered and drawn."""

from collections.abc import Iterator, Sequence

import numpy as np

from packhorse.auditing.findings import Finding
from packhorse.auditing.profile import MOST_CLASSES, SplitProfile
from packhorse.auditing.splits import Split
from packhorse.messages import count, listing, show
from packhorse.plan.sample import Sample

_IMBALANCE, _FEW = 10, 20
_SHIFT = 0.15
"""The share of rows that would have to change class to make two splits alike."""


class ClassCounts:
    """The number of rows of each class in one split, the largest class first.

    ``sizes`` is empty if the split's label is not a class, but a quantity or a free text.
    """

    def __init__(self, profile: SplitProfile) -> None:
        self._profile, self.split, self.label = profile, profile.split, profile.audited.label
        self.sizes: dict[str, int] = {}
        self._keys: dict[str, int] = {}
        values = profile.label_values.values()
        if not 0 < len(values) <= MOST_CLASSES or any(isinstance(v, list | dict) for v in values):
            return
        if any(isinstance(value, float) and not value.is_integer() for value in values):
            return
        guessed = "label" not in profile.audited.named
        numeric_name = (self.label or "").lower() in ("target", "y")
        if guessed and len(values) > _FEW and (len(values) > len(self.split) / 5 or numeric_name):
            return  # It is a quantity or a free text.
        if self.split.evaluated and list(values) == [-1]:
            return  # Its labels are withheld.
        named = self.split.source.info.about.classes.get(self.label or "")
        keys, sizes = np.unique(profile.hashes("label"), return_counts=True)
        found = []
        for key, size in zip(keys.tolist(), sizes.tolist(), strict=True):
            value = profile.label_values[key]
            if named and isinstance(value, int) and 0 <= value < len(named):
                value = named[value]
            if key:
                name = str(int(value) if isinstance(value, float | bool) else value)
                found.append((-size, name, key))
        for size, name, key in sorted(found):
            self.sizes[name], self._keys[name] = -size, key

    def _rows(self, names: Sequence[str]) -> list[int]:
        keys = np.array([self._keys[name] for name in names], np.uint64)
        return list(np.flatnonzero(np.isin(self._profile.hashes("label"), keys)))

    def findings(self, training: "ClassCounts") -> Iterator[Finding]:
        """Yield what is wrong with the classes, alone and beside those of the training split."""
        split, sizes = self.split, self.sizes
        if len(sizes) > 1 and not split.evaluated:
            yield from self._training_findings()
        if self is training or not sizes or not training.sizes:
            return
        if absent := [name for name in sizes if name not in training.sizes]:
            rows = self._rows(absent)
            yield split.finding(
                "absent-classes",
                "serious",
                f"{count(len(rows), 'row')} of {show(split.name)}: of a class that "
                f"{show(training.split.name)} does not have: {listing(absent, 8)}.",
                "They can't be predicted. Check their spelling, or split with "
                f"stratify={self.label!r}.",
                rows,
                self.label,
                sampled=split.sampled or training.split.sampled,
            )
        names = list(sizes | training.sizes)
        here, there = (np.array([each.sizes.get(n, 0) for n in names]) for each in (self, training))
        gaps = np.abs(here / here.sum() - there / there.sum())
        chance = np.sqrt(len(names) * (1 / here.sum() + 1 / there.sum()))
        if gaps.sum() / 2 > max(_SHIFT, chance):
            at = int(gaps.argmax())
            yield split.finding(
                "class-shift",
                "warning",
                f"The classes have other shares than in {show(training.split.name)}: "
                f"{show(names[at])} is {here[at] / here.sum():.0%} here and "
                f"{there[at] / there.sum():.0%} there.",
                f"Unless that is meant, split with stratify={self.label!r}.",
                self._rows([names[at] if here[at] else next(iter(sizes))]),
                self.label,
            )

    def _training_findings(self) -> Iterator[Finding]:
        """Yield findings of classes that are out of balance, or that come in sorted order."""
        split, sizes, order = self.split, self.sizes, self.split.pipeline.order
        (top, most), *_, (rarest, least) = sizes.items()
        if most >= _IMBALANCE * least and not isinstance(order, Sample):
            rare = [name for name, size in sizes.items() if most >= _IMBALANCE * size]
            yield split.finding(
                "class-balance",
                "warning",
                f"{show(top)} has {count(most, 'row')}, and {show(rarest)} has {least:,}. "
                f"{len(rare):,} of {len(sizes):,} classes have a tenth of the largest or less.",
                f"Draw them evenly with .sample(balance={self.label!r}), or weigh the loss with "
                "ph.class_weights; and measure each class, not only accuracy.",
                self._rows(rare),
                self.label,
            )
        labels, shares = self._profile.hashes("label"), np.array(list(sizes.values())) / len(split)
        changes = np.flatnonzero(labels[1:] != labels[:-1])
        expected = len(split) * (1 - (shares**2).sum())
        sorted_like = len(changes) < len(sizes) and expected >= 3 * len(changes) + 2
        unshuffled = split.streamed or not order.shuffled
        if unshuffled and (sorted_like or len(changes) < expected / 5 - 2):
            yield split.finding(
                "sorted",
                "warning" if split.pipeline.size is None else "serious",
                f"The rows are sorted by {show(self.label)}, and are not shuffled through: it changes "
                f"{count(len(changes), 'time')}, where a shuffle would give about {expected:,.0f}.",
                "Each batch would hold one class, and the model would end on the last. Add "
                ".shuffle(seed); on a stream, with a buffer= that spans the classes.",
                split.all_rows,
                self.label,
                shown=[0, *(changes + 1).tolist()[:2]],
            )


def check_evaluation(split: Split) -> Iterator[Finding]:
    """Yield what makes a metric on a held-out split vary between runs, or describe other data."""
    if not split.evaluated or not len(split):
        return
    name, rows = show(split.name), split.spaced_rows(3)
    if split.random:
        yield split.finding(
            "augmented-evaluation",
            "serious",
            f"The rows of {name} are changed by {split.random}.",
            "Split first, and then augment only the training split.",
            split.all_rows,
            shown=rows,
        )
    if isinstance(split.pipeline.order, Sample):
        yield split.finding(
            "resampled-evaluation",
            "serious",
            f"The rows of {name} are drawn by .sample(), so some count twice and some never.",
            "Sample only the training split.",
            split.all_rows,
            shown=rows,
        )
