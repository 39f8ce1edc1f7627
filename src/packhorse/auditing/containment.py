"""Finding the texts of a later split that stand whole within a row of an earlier one.

The splits are read from the last to the first, so each is searched for those that are known by then.
"""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from packhorse.auditing.audited_columns import AuditedColumns
from packhorse.auditing.splits import Split
from packhorse.cleaning.ngrams import NgramIndex, Ngrams, ngrams_of
from packhorse.cleaning.texts import join_texts
from packhorse.cleaning.value_hashes import first_equals
from packhorse.util.arrays import Ints, offsets_of
from packhorse.util.background import on_cores

NOWHERE = 2**62


class ContainedTexts:
    """One split's texts, each with the first row that holds it, and the search of it for later ones.

    Rows are numbered through all splits, and this one's begin at ``start``. Each list in ``items``
    names the columns that together make one text.
    """

    def __init__(self, start: int, items: list[list[str]], later: list["ContainedTexts"]) -> None:
        self.columns = [name for names in items for name in names]
        self._start, self._items, self._later = start, items, later
        self._parts = [ngrams_of(pa.array([], pa.large_string()), None)] if start else []

    def add(self, rows: Ints, table: dict[str, pa.Array]) -> None:
        """Keep the hashes of one run's texts, and look in it for the texts of later splits."""

        def joined(names: list[str]) -> pa.Array:
            return join_texts([table.get(name, pa.nulls(len(rows))) for name in names])

        for names in self._items if self._start else ():
            self._parts += on_cores(partial(_whole_texts, joined(names), rows), len(rows))
        for later in self._later if self.columns else ():
            search = partial(_search, later._index, joined(self.columns))
            for places, texts in on_cores(search, len(rows)):
                np.minimum.at(later._holders, texts, self._start + rows[places])

    @cached_property
    def _texts(self) -> Ngrams:
        found, self._parts = Ngrams.joined(self._parts), []
        return found.take(found.shapes > 0)

    @cached_property
    def _index(self) -> NgramIndex:
        return NgramIndex(self._texts)

    @cached_property
    def _holders(self) -> Ints:
        return np.full(len(self._texts.keys), NOWHERE)

    def holders(self, rows: int) -> Ints:
        """Return for each of the split's rows the first that holds one of its texts, or ``NOWHERE``."""
        found = np.full(rows, NOWHERE)
        if self._start:
            np.minimum.at(found, self._texts.items, self._holders[first_equals(self._texts.keys)])
        return found


def _whole_texts(texts: pa.Array, rows: Ints, start: int, stop: int) -> Ngrams:
    found = ngrams_of(texts[start:stop], None)
    return found._replace(items=rows[start + found.items])


def _search(index: NgramIndex, texts: pa.Array, start: int, stop: int) -> tuple[Ints, Ints]:
    places, found = index.search(texts[start:stop])
    return start + places, found


def plan_search(splits: Sequence[Split], chosen: Sequence[AuditedColumns]) -> list[ContainedTexts]:
    """Return a search for each split.

    Splits that are compared by the same columns go by whole rows, as one field may rightly repeat.
    Where they differ, as documents do from questions and answers, each field of text is looked for.
    """
    alike = len({tuple(each.compared) for each in chosen if each.compared}) < 2
    starts, found = offsets_of(np.array(list(map(len, splits)))).tolist(), list[ContainedTexts]()
    for start, audited in reversed(list(zip(starts, chosen, strict=False))):
        whole = [audited.compared] if audited.only_text else []
        items = whole if alike else [[name] for name in (*audited.texts, *audited.chats)]
        found.append(ContainedTexts(start, items, [each for each in found if each._start]))
    return found[::-1]
