"""Finding the rows that share a run of words with an item of some test sets."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from packhorse.cleaning.column_pass import ColumnPass, kept_result
from packhorse.cleaning.dropped import CONTAMINATED, DroppedRows, drops
from packhorse.cleaning.folding import RULES
from packhorse.cleaning.ngrams import LEAST_WORDS, NgramIndex, Ngrams, ngrams_of
from packhorse.cleaning.texts import holds_text, items_of, texts_in
from packhorse.errors import DataError
from packhorse.messages import count, listing
from packhorse.sources.base import Source
from packhorse.store.layout import single
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest, digest_bytes
from packhorse.workers.cluster import RayCluster

_VERB = "decontaminate"


class Contaminants:
    """The runs of ``words`` words in some test sets, which are looked for in the ``columns`` of rows.

    The items are in those same columns of a set that has them all, and else in all that hold text.
    """

    def __init__(self, sets: Sequence[Source], columns: list[str], words: int) -> None:
        self.columns, self._words = columns, words
        self._used: dict[str, None] = {}
        parts, first = [], 0
        for source in sets:
            parts += [found._replace(items=found.items + first) for found in self._read(source)]
            first += len(source)
        ngrams = Ngrams.joined(parts)
        order = np.argsort(ngrams.items, kind="stable")
        self._ngrams, self._rows = ngrams.take(order), first
        self.key = digest(RULES, columns, list(map(digest_bytes, self._ngrams)))
        """A digest of all that decides which rows are found."""

    def _read(self, source: Source) -> list[Ngrams]:
        """Return the runs in one set, each under the number of its row."""
        names = source.schema.names
        shared = {*self.columns} <= {*names}

        def work(rows: Ints, table: pa.Table) -> pa.Table:
            return table

        job, parts = ColumnPass((source,), self.columns if shared else names, work, _VERB), []
        for rows, table in job.results(0, None) if len(source) else ():
            for name in job.columns:
                if holds_text(values := single(table[name])):
                    texts, owners = items_of(values)
                    found = ngrams_of(texts, self._words)
                    parts.append(found._replace(items=rows[owners[found.items]]))
                    self._used[name] = None
        if not any(len(part.items) for part in parts):
            raise DataError(
                f"{source.info.label} has no text to look for in {count(len(source), 'row')} of "
                f"{listing(job.columns)}. Give the test set as it is before tokenizing."
            )
        return parts

    def __str__(self) -> str:
        said = f"against {listing(self._used, 6)} of {count(self._rows, 'test row')}"
        if short := np.count_nonzero(self._ngrams.shapes == 0):
            texts = count(int(short), "text")
            said += f", where {texts} of under {LEAST_WORDS} words can match only whole rows"
        return said

    @cached_property
    def _index(self) -> NgramIndex:
        return NgramIndex(self._ngrams)

    def find(self, source: Source, rows: Ints, table: pa.Table) -> tuple[Ints, Ints]:
        """Return those of some rows that hold a run, each with the first test row that has one."""
        places, runs = self._index.search(texts_in(table, self.columns, source, rows))
        matched = np.full(len(rows), self._rows)
        np.minimum.at(matched, places, self._ngrams.items[runs])
        return rows[matched < self._rows], matched[matched < self._rows]


def find_contaminated(
    source: Source, sets: Sequence[Source], sought: Contaminants, cluster: RayCluster | None
) -> DroppedRows:
    """Return the rows that hold a run of words from the ``sets``, which ``sought`` was made of."""
    job = ColumnPass((source,), sought.columns, partial(_drops, source, sought), _VERB)
    store = kept_result(
        "Looking for test items in", source, sought.key, partial(job.parts, cluster)
    )
    names = [f"against[{number}]" if len(sets) > 1 else None for number in range(len(sets))]
    return DroppedRows(source, store, list(zip(sets, names, strict=True)))


def _drops(source: Source, sought: Contaminants, rows: Ints, table: pa.Table) -> pa.Table:
    return drops(*sought.find(source, rows, table), CONTAMINATED, np.nan)
