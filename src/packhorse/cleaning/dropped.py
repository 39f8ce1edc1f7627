"""The record of the rows that an operator has dropped, and the table in which users see it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.messages import count, printable
from packhorse.sources.base import PASS_ROWS, Source
from packhorse.store.metadata import FILE, LINE
from packhorse.store.read import Store
from packhorse.util.arrays import Array, Ints, offsets_of

REASONS = ("exact", "normalized", "near", "contaminated")
EXACT, NORMALIZED, NEAR, CONTAMINATED = range(len(REASONS))
_SAID = ("exact", "the same after normalizing", "nearly the same", "with a test item")
_TEXT = pa.large_string()
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "origin": _TEXT,
        "reason": _TEXT,
        "matched_row": pa.int64(),
        "matched_origin": _TEXT,
        "similarity": pa.float64(),
    }
)


def drops(rows: Ints, matched: Ints, reasons: Array | int, similarity: Array | float) -> pa.Table:
    """Return some dropped rows in the form in which they are kept in the cache."""
    return pa.table(
        {
            "row": rows,
            "matched": matched,
            "reason": np.full(len(rows), reasons, np.uint8),
            "similarity": np.full(len(rows), similarity, np.float64),
        }
    )


@dataclass(frozen=True)
class DroppedRows:
    """The rows of ``source`` that were dropped, which ``store`` lists as ``drops`` gives them.

    The rows that they matched are numbered through all of ``others``, each of which has a name that
    stands in for an origin, or None.
    """

    source: Source
    store: Store
    others: Sequence[tuple[Source, str | None]]

    def _column(self, name: str) -> Array:
        return np.asarray(self.store.column(name).to_numpy())

    def kept(self) -> Ints:
        """Return the rows that are left."""
        left = np.ones(len(self.source), bool)
        left[self._column("row")] = False
        return np.flatnonzero(left)

    def summary(self) -> str:
        """Say in a phrase how many rows were dropped, and why."""
        reasons, total = self._column("reason"), len(self.source)
        said = f"dropped {len(reasons):,} of {count(total, 'row')} of {self.source.info.label}"
        if not len(reasons):
            return said
        sizes = [np.count_nonzero(reasons == reason) for reason in range(len(REASONS))]
        why = ", ".join(f"{size:,} {way}" for size, way in zip(sizes, _SAID, strict=True) if size)
        return f"{said} ({why}; .dropped lists them)"

    def table(self) -> pa.Table:
        """Return each dropped row with its origin, the reason, and the row that it matched."""
        starts = range(0, self.store.manifest.rows, PASS_ROWS)
        parts = (self._table(slice(start, start + PASS_ROWS)) for start in starts)
        return pa.concat_tables([SCHEMA.empty_table(), *parts])

    def _table(self, some: slice) -> pa.Table:
        rows, matched = self._column("row")[some], self._column("matched")[some]
        bounds = offsets_of(np.array([len(other) for other, _ in self.others]))
        which = np.searchsorted(bounds, matched, "right") - 1
        numbers, origins = np.empty(len(rows), np.int64), []
        for number, (other, name) in enumerate(self.others):
            theirs = matched[which == number] - bounds[number]
            numbers[which == number] = other.provenance.numbers(theirs)
            origins.append(_origins(other, theirs).fill_null(pa.scalar(name, _TEXT)))
        columns = [
            self.source.provenance.numbers(rows),
            _origins(self.source, rows),
            pa.array(REASONS, _TEXT).take(self._column("reason")[some]),
            numbers,
            pa.concat_arrays(origins).take(np.argsort(np.argsort(which, kind="stable"))),
            pa.array(self._column("similarity")[some], from_pandas=True),
        ]
        return pa.table(columns, schema=SCHEMA)


def _origins(source: Source, rows: Ints) -> pa.Array:
    """Return what ``Provenance.origin`` gives for each of many rows."""
    provenance = source.provenance
    found = provenance.origins(rows) if len(rows) else None
    if found is None:
        return pa.nulls(len(rows), _TEXT)
    files, names = found[FILE].combine_chunks(), provenance.file_names
    used = [file for file in files.unique().drop_null().to_pylist() if 0 <= file < len(names)]
    shown = pa.array([printable(names[file]) for file in used], _TEXT)
    shown = shown.take(pc.index_in(files, pa.array(used, files.type)))
    if (unit := provenance.root.info.about.origin_unit) == "file":
        return shown
    backwards = pc.ascii_reverse(found[LINE].combine_chunks().cast(_TEXT))
    lines = pc.ascii_ltrim(
        pc.ascii_reverse(pc.replace_substring_regex(backwards, r"\d{3}", r"\0,")), ","
    )
    return pc.binary_join_element_wise(shown, lines, pa.scalar(f", {unit} ", _TEXT))
