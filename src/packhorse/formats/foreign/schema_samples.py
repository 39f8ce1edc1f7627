"""Choosing a few sample rows that show everything that is irregular in a column.

Whether numbers come with a mask, or as floats, depends on their whole column, and must not change
from batch to batch. Rows that are read together with the samples come out as they would from a store.
"""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from packhorse.sources.column_data import ArrowColumn
from packhorse.sources.columns import Column

Facts: TypeAlias = Iterable[tuple[str, int]]
"""The traits of some values, such as a type, a gap or an axis, each with a length or else 0."""


class SchemaSamples:
    """The facts that the samples so far show. Two lengths of an axis suffice to make it ragged."""

    def __init__(self) -> None:
        self._seen: dict[str, set[int]] = {}

    def is_new(self, facts: Facts) -> bool:
        """Return whether any of the facts shows something that the samples do not."""
        return any(
            len(seen := self._seen.get(name, ())) < 2 and length not in seen
            for name, length in facts
        )

    def admit(self, facts: Facts) -> bool:
        """Return whether a row with these facts is needed as a sample, and if so count it as one."""
        facts = list(facts)
        if not self.is_new(facts):
            return False
        for name, length in facts:
            self._seen.setdefault(name, set()).add(length)
        return True


def without_samples(samples: int, field: pa.Field, array: pa.Array) -> Column:
    """Make a column of an array that begins with a number of ``samples``, and leave those out."""
    return ArrowColumn(field, array).take(np.arange(samples, len(array)))
