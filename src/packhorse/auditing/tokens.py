"""Checks of token ids: what a limit on length would cost, rows that teach nothing, a doubled start."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from packhorse.auditing.columns import RowTally
from packhorse.auditing.findings import Finding
from packhorse.auditing.splits import Split
from packhorse.cleaning.value_hashes import bounds_of
from packhorse.messages import count
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Packer
from packhorse.sources.schema import LABELS
from packhorse.store.layout import items_in
from packhorse.store.types import holds_ids
from packhorse.util.arrays import IGNORE, TOKENS, Array, Ints, offsets_of

_PERCENTILES = {"least": 0, "median": 50, "90%": 90, "99%": 99, "most": 100}


def limit_of(pipeline: Pipeline) -> int | None:
    """Return the length beyond which a pipeline loses tokens. Splitting a document loses none."""
    batcher = pipeline.batcher
    if pipeline.limits is not None and pipeline.source.info.about.chat is not None:
        return pipeline.limits.tokens
    if isinstance(batcher, Packer):
        return None if batcher.overflow == "split" else batcher.length
    padding = pipeline.collator.padding
    return batcher.limit or (None if padding is None else padding.limit)


class TokenCounts:
    """The lengths of a split's token ids, if it has any, and counts of the rows with faults."""

    def __init__(self, limit: int | None, causal: bool) -> None:
        self._limit, self._causal = limit, causal
        self._lengths: list[Array] = []
        self._unlabelled, self._unlabelled_if_cut = RowTally(), RowTally()
        self._starts, self._repeated = Counter[int](), set[int]()
        self._doubled: dict[int, RowTally] = defaultdict(RowTally)

    def add(self, rows: Ints, table: dict[str, pa.Array]) -> None:
        """Count one run of rows."""
        if TOKENS not in table or not holds_ids(table[TOKENS].type):
            return
        bounds = bounds_of(table[TOKENS])
        starts, lengths = bounds[:-1], np.diff(bounds)
        self._lengths.append(lengths)
        labels = table.get(LABELS)
        if labels is not None and holds_ids(labels.type):
            edges = bounds_of(labels)
            # In a causal model, nothing predicts the first token of a row.
            shifted = self._causal and np.array_equal(edges, bounds)
            firsts = np.minimum(edges[:-1] + shifted, edges[1:])
            before = offsets_of(np.asarray(items_in(labels)) != IGNORE)
            unlabelled = before[edges[1:]] == before[firsts]
            if self._limit is not None:
                stops = np.minimum(edges[1:], edges[:-1] + self._limit)
                self._unlabelled_if_cut.add(rows, ~unlabelled & (before[stops] == before[firsts]))
            self._unlabelled.add(rows, unlabelled)
        else:
            self._unlabelled.add(rows, lengths == 0)
        self._count_starts(rows, np.asarray(items_in(table[TOKENS])), starts, lengths)

    def _count_starts(self, rows: Ints, ids: Array, starts: Ints, lengths: Ints) -> None:
        """Count the rows that begin with one token twice.

        A start token begins most rows, and is nowhere else seen twice running.
        """
        rows, starts, lengths = (each[lengths > 1] for each in (rows, starts, lengths))
        if not len(rows):
            return
        firsts, twice = ids[starts], np.append(ids[1:] == ids[:-1], False)
        values, sizes = np.unique(firsts, return_counts=True)
        self._starts.update(dict(zip(values.tolist(), sizes.tolist(), strict=True)))
        doubled = twice[starts]
        for value in np.unique(firsts[doubled]).tolist():
            self._doubled[value].add(rows, doubled & (firsts == value))
        lasts = np.zeros(len(ids), bool)
        lasts[starts + lengths - 1] = lasts[starts[starts > 0] - 1] = True
        twice[lasts] = twice[starts] = twice[starts + 1] = False
        # A run that ends its row is padding.
        ends, within = np.flatnonzero(~twice), np.flatnonzero(twice)
        twice[within[lasts[ends[np.searchsorted(ends, within)]]]] = False
        self._repeated.update(np.unique(ids[twice]).tolist())

    @property
    def lengths(self) -> Array | None:
        """The number of tokens in each row, or None if there are no token ids."""
        if len(self._lengths) > 1:
            self._lengths = [np.concatenate(self._lengths)]
        return self._lengths[0] if self._lengths else None

    def percentiles(self) -> dict[str, int]:
        """Return some percentiles of the lengths, by their names."""
        if (lengths := self.lengths) is None:
            return {}
        found = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
        return dict(zip(_PERCENTILES, map(int, found), strict=True))

    def findings(self, split: Split) -> Iterator[Finding]:
        """Yield what is wrong with the token ids, once all rows have been added."""
        if (lengths := self.lengths) is None:
            return
        limit, total = self._limit, int(lengths.sum())
        if limit is not None and len(long := np.flatnonzero(lengths > limit)):
            dropped = int(lengths[long].sum())
            cut = dropped - limit * len(long)
            yield split.finding(
                "over-limit",
                "serious" if 2 * cut > total else "warning",
                f"{count(len(long), 'row')} ({len(long) / len(lengths):.1%}) would be over "
                f"{count(limit, 'token')}. Cutting them loses {count(cut, 'token')} "
                f"({cut / total:.1%}), and dropping them {dropped:,} ({dropped / total:.1%}).",
                f"A limit of {self.percentiles()['99%']:,} keeps 99% of the rows whole. Documents lose "
                'nothing to .pack(length, overflow="split").',
                long,
                TOKENS,
            )
        if self._unlabelled.count:
            yield split.finding(
                "nothing-to-learn",
                "serious" if 10 * self._unlabelled.count > len(lengths) else "warning",
                f"No token has a label in {count(self._unlabelled.count, 'row')}.",
                "A batch of only such rows has a loss of NaN. Check how the labels were made, and "
                "leave these rows out with .filter().",
                self._unlabelled.rows,
                TOKENS,
            )
        if self._unlabelled_if_cut.count:
            yield split.finding(
                "nothing-to-learn",
                "warning",
                f"In {count(self._unlabelled_if_cut.count, 'row')}, every label lies beyond the first "
                f"{count(limit or 0, 'token')}.",
                "Raise the limit. Such a chat is dropped and counted, even under truncation.",
                self._unlabelled_if_cut.rows,
                TOKENS,
            )
        for start, size in self._starts.most_common(1):
            doubled = self._doubled[start]
            of_bytes = split.source.info.vocabulary.name == "bytes"
            usual = size >= 0.9 * self._starts.total() and not of_bytes
            if doubled.count and usual and start not in self._repeated:
                yield split.finding(
                    "doubled-start",
                    "serious",
                    f"The start token, id {start}, is there twice in {count(doubled.count, 'row')}.",
                    "A template has written it, and the tokenizer has added another. Tokenize rendered "
                    "text with add_special_tokens=False, or use .chat(model).",
                    doubled.rows,
                    TOKENS,
                )
