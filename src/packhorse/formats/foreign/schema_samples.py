"""A few rows that show all that is irregular in a column.

Whether numbers come with a mask, or as floats, depends on their whole column, and must not change
from batch to batch. Rows that are read together with these come out as they would from a store.
"""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from packhorse.sources.column_data import ArrowColumn
from packhorse.sources.columns import Column

Facts: TypeAlias = Iterable[tuple[str, int]]
"""What is so of some values, such as a type or an axis, each with a length or else 0."""


class SchemaSamples:
    """Has seen up to two lengths for each fact, as two are enough to make it ragged."""

    def __init__(self) -> None:
        self._seen: dict[str, set[int]] = {}

    def lack(self, facts: Facts) -> bool:
        """Whether any of the facts is news."""
        return any(
            len(seen := self._seen.get(name, ())) < 2 and length not in seen
            for name, length in facts
        )

    def admit(self, facts: Facts) -> bool:
        """Whether a row with these facts is needed. If so, it counts as seen."""
        facts = list(facts)
        if not self.lack(facts):
            return False
        for name, length in facts:
            self._seen.setdefault(name, set()).add(length)
        return True


def after(witnesses: int, field: pa.Field, array: pa.Array) -> Column:
    """The column of the rows that follow so many witnesses."""
    return ArrowColumn(field, array).take(np.arange(witnesses, len(array)))
