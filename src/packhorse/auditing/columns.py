"""Columns that have missing or non-finite values, empty texts, or one value throughout."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from packhorse.auditing.findings import EXAMPLES, Finding
from packhorse.auditing.keys import bounds_of
from packhorse.auditing.roles import AuditedColumns, is_string
from packhorse.auditing.splits import Split
from packhorse.formats.tabular.cells import MARKERS
from packhorse.messages import count, show
from packhorse.plan.keys import Words
from packhorse.store.layout import items_in
from packhorse.store.types import canonical, is_list
from packhorse.store.values import JSON
from packhorse.util.arrays import TOKENS, Array, Ints, offsets_of

_LEAST_ROWS = 10
_OWN = (TOKENS, "labels", "targets", "image_spans", "shape", "spacing", "affine", "corner")
"""Columns that the library makes, which may well be constant."""


class Marked:
    """How many rows are of some kind, and the first few."""

    def __init__(self) -> None:
        self.count = 0
        self.first: list[int] = []

    def add(self, rows: Ints, chosen: Array) -> None:
        """Count the rows that a mask chooses."""
        self.count += int(np.count_nonzero(chosen))
        if len(self.first) < min(EXAMPLES, self.count):
            self.first = [*self.first, *rows[chosen][:EXAMPLES].tolist()][:EXAMPLES]


class ColumnCounts:
    """What has been seen in each column."""

    def __init__(self, roles: AuditedColumns) -> None:
        self._roles = roles
        self.types: dict[str, str] = {}
        self.missing: dict[str, Marked] = defaultdict(Marked)
        self.mute: dict[str, Marked] = defaultdict(Marked)
        """The chats that have an empty answer."""
        self._infinite: dict[str, Marked] = defaultdict(Marked)
        self._only: dict[str, int | None] = {}

    def add(
        self, rows: Ints, table: dict[str, pa.Array], hashed: Callable[[str], tuple[Words, Words]]
    ) -> None:
        """Look at some rows."""
        for name, array in table.items():
            if self.types.get(name, "null") == "null":
                self.types[name] = "json" if array.type == JSON else str(canonical(array.type))
            gaps = array.is_null().to_numpy(zero_copy_only=False)
            if name in (*self._roles.texts, *self._roles.chats):
                gaps = hashed(name)[1] == 0
            elif is_string(array.type):
                marks = pa.array(["", *MARKERS], pa.large_string())
                marked = pc.is_in(array.cast(pa.large_string()), marks)
                # A class may be called "None".
                blank = hashed(name)[1] == 0 if name == self._roles.label else marked
                gaps = gaps | np.asarray(blank)
            self.missing[name].add(rows, gaps)
            if (bad := _not_finite(array)) is not None:
                self._infinite[name].add(rows, bad)
            if self._only.get(name, 0) is not None:
                keys = hashed(name)[0]
                first = self._only.setdefault(name, int(keys[0]))
                self._only[name] = first if (keys == first).all() else None

    def findings(self, split: Split) -> Iterator[Finding]:
        """What is wrong with them."""
        for name in self.types:
            gaps, bad = self.missing[name], self._infinite[name]
            said = f"Column {show(name)}"
            if gaps.count:
                yield self._gaps(split, name, gaps)
            if (mute := self.mute[name]).count:
                yield split.finding(
                    "empty-rows",
                    "warning",
                    f"{said} has an empty answer in {count(mute.count, 'row')}.",
                    "They teach the model to say nothing. Leave them out with .filter().",
                    mute.first,
                    name,
                    count=mute.count,
                )
            if bad.count:
                yield split.finding(
                    "non-finite",
                    "serious",
                    f"{said} has NaN or infinity in {count(bad.count, 'row')}.",
                    "One such value makes every weight NaN. Mend those rows, or leave them out with "
                    ".filter(); .fill_missing() and .drop_missing() take NaN.",
                    bad.first,
                    name,
                    count=bad.count,
                )
            lone = self._only[name] is not None and not gaps.count + bad.count
            if lone and len(split) >= _LEAST_ROWS and name not in (*_OWN, self._roles.group):
                yield split.finding(
                    "constant",
                    "serious" if name == self._roles.label and not split.evaluated else "note",
                    f"{said} has one value in all {count(len(split), 'row')}.",
                    "Nothing can be learned from it. Check how it was made, or leave it out with "
                    ".remove_columns().",
                    [0],
                    name,
                    count=len(split),
                )

    def _gaps(self, split: Split, name: str, gaps: Marked) -> Finding:
        share = f"{count(gaps.count, 'row')} ({gaps.count / len(split):.1%})"
        text, label = name in self._roles.texts, name == self._roles.label
        return split.finding(
            "empty-rows" if text else "missing",
            "serious" if label and not split.evaluated else "warning",
            f"Column {show(name)} is {'empty' if text else 'missing'} in {share}.",
            f"Leave them out with .filter(lambda row: (row[{name!r}] or '').strip())."
            if text
            else "Leave them out with .drop_missing(), or fill them in with .fill_missing(). In a "
            'column of text, a marker such as NA is missing only with ph.read(missing="NA").',
            gaps.first,
            name,
            count=gaps.count,
            examples=tuple(split.example(row, [name]) for row in gaps.first),
        )


def _not_finite(array: pa.Array) -> Array | None:
    """Which rows hold NaN or infinity, or None for a type that can't."""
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
