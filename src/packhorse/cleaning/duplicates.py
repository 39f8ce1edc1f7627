"""Finding the rows that repeat an earlier row, exactly or nearly.

One pass keeps each row's hashes in the cache, where they are compared. For near copies it keeps a
signature too, and a second pass reads each row that has a likely match, to measure their similarity.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from packhorse.cleaning import minhash
from packhorse.cleaning.column_pass import ColumnPass, kept_result
from packhorse.cleaning.dropped import EXACT, NEAR, NORMALIZED, DroppedRows, drops
from packhorse.cleaning.folding import RULES
from packhorse.cleaning.texts import compared_values, texts_in
from packhorse.cleaning.value_hashes import combine_hashes, first_equals, hashes
from packhorse.passes.job import with_progress
from packhorse.sources.arrow_rows import part_of
from packhorse.sources.base import Source
from packhorse.sources.selected import Selected
from packhorse.store.layout import items_in
from packhorse.store.parts import Part, Position
from packhorse.store.values import from_numpy
from packhorse.util.arrays import Array, Ints
from packhorse.workers.cluster import RayCluster

_VERB = "drop_duplicates"
_PART_ROWS = 1 << 16


def find_duplicates(
    source: Source, columns: list[str], near: float | None, cluster: RayCluster | None
) -> DroppedRows:
    """Return the rows that equal an earlier one in some columns, or are ``near`` enough to one."""
    parts = partial(_parts, source, columns, near, cluster)
    store = kept_result("Finding the copies in", source, [RULES, columns, near], parts)
    return DroppedRows(source, store, [(source, None)])


def _parts(
    source: Source,
    columns: list[str],
    near: float | None,
    cluster: RayCluster | None,
    position: Position,
) -> Iterator[Part]:
    signed = near is not None
    job = ColumnPass((source,), columns, partial(_hash_rows, source, columns, signed), _VERB)
    hashed = kept_result("Hashing", source, [RULES, columns, signed], partial(job.parts, cluster))
    exact, keys = (hashed.column(name).to_numpy() for name in ("exact", "key"))
    firsts, alike, similarities = first_equals(keys), np.empty(0, np.int64), np.empty(0)
    if near is not None:
        signatures = items_in(hashed.column("signature")).to_numpy().reshape(-1, minhash.WIDTH)
        distinct = np.flatnonzero(firsts == np.arange(len(firsts)))
        others = distinct[minhash.nearest(signatures, distinct, near, generous=True)]
        alike, others = distinct[others != distinct], others[others != distinct]
        similarities = _measure(source, columns, alike, others, cluster)
        sure = similarities >= near
        alike, similarities = alike[sure], similarities[sure]
        firsts[alike] = others[sure]
    for start in range(position[0] if position else 0, len(source), _PART_ROWS):
        run = np.arange(start, min(start + _PART_ROWS, len(source)))
        rows = run[firsts[run] != run]
        matched = firsts[rows]
        reasons = np.where(exact[rows] == exact[matched], EXACT, NORMALIZED)
        shares, within = np.ones(len(rows)), slice(*np.searchsorted(alike, [start, run[-1] + 1]))
        at = np.searchsorted(rows, alike[within])
        reasons[at], shares[at] = NEAR, similarities[within]
        yield part_of(drops(rows, matched, reasons, shares), run, len(source))


def _hash_rows(
    source: Source, columns: list[str], signed: bool, rows: Ints, table: pa.Table
) -> pa.Table:
    hashed = (hashes(compared_values(table, name)) for name in columns)
    exact, keys = map(combine_hashes, zip(*hashed, strict=True))
    # The exact hash only tells two reasons apart, for which half of it is enough.
    found = {"key": keys, "exact": (exact >> np.uint64(32)).astype(np.uint32)}
    if signed:
        found["signature"] = from_numpy(minhash.signatures(texts_in(table, columns, source, rows)))
    return pa.table(found)


def _measure(
    source: Source, columns: list[str], rows: Ints, others: Ints, cluster: RayCluster | None
) -> Array:
    """Return the similarity of each of some rows to the other of its pair."""
    if not len(rows):
        return np.empty(0)
    pairs = Selected(source, rows), Selected(source, others)
    job = ColumnPass(pairs, columns, partial(_measure_pairs, pairs, columns), _VERB)
    results = with_progress("Measuring the likely copies in", pairs[0], job.results(0, cluster))
    return np.concatenate([table["similarity"].to_numpy() for _, table in results])


def _measure_pairs(
    pairs: tuple[Source, Source], columns: list[str], rows: Ints, *tables: pa.Table
) -> pa.Table:
    sides = (
        texts_in(table, columns, side, rows) for table, side in zip(tables, pairs, strict=True)
    )
    return pa.table({"similarity": minhash.similarities(*sides)})
