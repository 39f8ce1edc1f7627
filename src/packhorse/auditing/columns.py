"""Checks for columns that have missing or non-finite values, empty texts, or one value throughout."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from packhorse.auditing.audited_columns import AuditedColumns, is_string
from packhorse.auditing.findings import Finding
from packhorse.auditing.splits import Split
from packhorse.cleaning.value_hashes import bounds_of
from packhorse.formats.tabular.cells import MARKERS
from packhorse.messages import count, show
from packhorse.plan.keys import Words
from packhorse.sources.schema import LABELS, SPANS
from packhorse.store.layout import items_in
from packhorse.store.types import canonical, is_list
from packhorse.store.values import JSON
from packhorse.util.arrays import TOKENS, Array, Ints, offsets_of

_LEAST_ROWS = 10
_MAY_BE_CONSTANT = (TOKENS, LABELS, "targets", SPANS, "shape", "spacing", "affine", "corner")
"""Columns that the library makes, which may well be constant."""


class RowTally:
    """The rows that have some fault, and their count."""

    def __init__(self) -> None:
        self.count = 0
        self._runs: list[Ints] = []

    def add(self, rows: Ints, chosen: Array) -> None:
        """Add the rows that a mask chooses."""
        if len(rows := rows[chosen]):
            self.count += len(rows)
            self._runs.append(rows)

    @property
    def rows(self) -> Ints:
        """The rows, in their order."""
        return np.concatenate([np.empty(0, np.int64), *self._runs])


class ColumnCounts:
    """The type of each column of a split, and counts of its missing and non-finite values."""

    def __init__(self, audited: AuditedColumns) -> None:
        self._audited = audited
        self.types: dict[str, str] = {}
        self.missing: dict[str, RowTally] = defaultdict(RowTally)
        self.empty_answers: dict[str, RowTally] = defaultdict(RowTally)
        """The chats that have an empty answer."""
        self._infinite: dict[str, RowTally] = defaultdict(RowTally)
        self._sole_value: dict[str, int | None] = {}
        """The hash of each column's one value, or None once it has shown a second."""

    def add(
        self, rows: Ints, table: dict[str, pa.Array], hashed: Callable[[str], tuple[Words, Words]]
    ) -> None:
        """Count one run of rows. ``hashed`` gives a column's exact and normalized hashes."""
        for name, array in table.items():
            if self.types.get(name, "null") == "null":
                self.types[name] = "json" if array.type == JSON else str(canonical(array.type))
            gaps = array.is_null().to_numpy(zero_copy_only=False)
            if name in (*self._audited.texts, *self._audited.chats):
                gaps = hashed(name)[1] == 0
            elif is_string(array.type):
                marks = pa.array(["", *MARKERS], pa.large_string())
                marked = pc.is_in(array.cast(pa.large_string()), marks)
                # A class may be called "None".
                blank = hashed(name)[1] == 0 if name == self._audited.label else marked
                gaps = gaps | np.asarray(blank)
            self.missing[name].add(rows, gaps)
            if (bad := _not_finite(array)) is not None:
                self._infinite[name].add(rows, bad)
            if self._sole_value.get(name, 0) is not None:
                keys = hashed(name)[0]
                first = self._sole_value.setdefault(name, int(keys[0]))
                self._sole_value[name] = first if (keys == first).all() else None

    def findings(self, split: Split) -> Iterator[Finding]:
        """Yield what is wrong with the columns, once all rows have been added."""
        for name in self.types:
            gaps, bad = self.missing[name], self._infinite[name]
            subject = f"Column {show(name)}"
            if gaps.count:
                yield self._missing_finding(split, name, gaps)
            if (empty := self.empty_answers[name]).count:
                yield split.finding(
                    "empty-rows",
                    "warning",
                    f"{subject} has an empty answer in {count(empty.count, 'row')}.",
                    "They teach the model to say nothing. Leave them out with .filter().",
                    empty.rows,
                    name,
                )
            if bad.count:
                yield split.finding(
                    "non-finite",
                    "serious",
                    f"{subject} has NaN or infinity in {count(bad.count, 'row')}.",
                    "One such value makes every weight NaN. Mend those rows, or leave them out with "
                    ".filter(); .fill_missing() and .drop_missing() take NaN.",
                    bad.rows,
                    name,
                )
            constant = self._sole_value[name] is not None and not gaps.count + bad.count
            expected = name in (*_MAY_BE_CONSTANT, self._audited.group)
            if constant and len(split) >= _LEAST_ROWS and not expected:
                yield split.finding(
                    "constant",
                    "serious" if name == self._audited.label and not split.evaluated else "note",
                    f"{subject} has one value in all {count(len(split), 'row')}.",
                    "Nothing can be learned from it. Check how it was made, or leave it out with "
                    ".remove_columns().",
                    split.all_rows,
                    name,
                    shown=[0],
                )

    def _missing_finding(self, split: Split, name: str, gaps: RowTally) -> Finding:
        share = f"{count(gaps.count, 'row')} ({gaps.count / len(split):.1%})"
        text, label = name in self._audited.texts, name == self._audited.label
        return split.finding(
            "empty-rows" if text else "missing",
            "serious" if label and not split.evaluated else "warning",
            f"Column {show(name)} is {'empty' if text else 'missing'} in {share}.",
            f"Leave them out with .filter(lambda row: (row[{name!r}] or '').strip())."
            if text
            else "Leave them out with .drop_missing(), or fill them in with .fill_missing(). In a "
            'column of text, a marker such as NA is missing only with ph.read(missing="NA").',
            gaps.rows,
            name,
        )


def _not_finite(array: pa.Array) -> Array | None:
    """Return a mask of the rows that hold NaN or infinity, or None for a type that can't."""
    if array.type == JSON:
        texts, word = array.storage.fill_null(""), "NaN|Infinity"
        if pc.any(pc.match_substring_regex(texts, word)).as_py():
            bare = pc.replace_substring_regex(texts, r'"([^"\\]|\\.)*"', "")
            return np.asarray(pc.match_substring_regex(bare, word))
        return None
    if types.is_struct(array.type):
        found = [each for each in map(_not_finite, array.flatten()) if each is not None]
        return np.asarray(np.any(found, axis=0)) if found else None
    if types.is_floating(array.type):
        values = array.to_numpy(zero_copy_only=False)
        return np.asarray(~np.isfinite(values) & np.asarray(array.is_valid()))
    if not is_list(array.type) or (inner := _not_finite(items_in(array))) is None:
        return None
    if not inner.any():
        return np.zeros(len(array), bool)
    return np.diff(offsets_of(inner)[bounds_of(array)]) > 0
