"""The audit's one pass over a split, which keeps some numbers for each row and none of its values."""

import contextlib
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.auditing.audited_columns import AuditedColumns, is_string
from packhorse.auditing.columns import ColumnCounts
from packhorse.auditing.containment import ContainedTexts
from packhorse.auditing.splits import Split
from packhorse.auditing.tokens import TokenCounts
from packhorse.cleaning import minhash
from packhorse.cleaning.texts import chats_as_texts, join_texts
from packhorse.cleaning.value_hashes import bounds_of, combine_hashes, hashes
from packhorse.plan.keys import Words
from packhorse.sources.sampling import has_unshifted_labels
from packhorse.store.layout import single
from packhorse.store.values import to_python
from packhorse.util.arrays import Array, Ints
from packhorse.util.background import on_cores

MOST_CLASSES = 50_000
_SHORTEST, _LONGEST = 30, 20_000
"""Texts with fewer characters get no signature, and only so many of a longer one count."""


class SplitProfile:
    """The hashes and counts of one split that all checks work from. Making it reads every row.

    Up to ``near_rows`` texts get a MinHash signature. ``limit`` is the most tokens that a row may have.
    """

    def __init__(
        self,
        split: Split,
        audited: AuditedColumns,
        near_rows: int,
        limit: int | None,
        contained: ContainedTexts | None = None,
    ) -> None:
        self.split, self.audited, self.contained = split, audited, contained
        self.columns = ColumnCounts(audited)
        self.tokens = TokenCounts(limit, causal=not has_unshifted_labels(split.source))
        self.tokenized: Split | None = None
        """The split after tokenizing, if ``tokens`` was counted in that and not in ``split``."""
        self.label_values: dict[int, Any] = {}
        """Each label by its hash, unless they are too many to be classes."""
        self.near_rows = min(near_rows, len(split)) if audited.only_text else 0
        self.of_scan_pieces = split.source.blocks.opener is not None
        """Whether the rows are pieces of scans. Those are not compared, as empty ones are all equal."""
        self._hashes: dict[str, Words] = defaultdict(lambda: np.zeros(len(split), np.uint64))
        self._signatures: list[tuple[Ints, Array]] = []
        self._near_sample = (
            split.spaced_rows(self.near_rows) if self.near_rows < len(split) else None
        )
        for rows, table in split.tables():
            self._add(rows, {name: single(table[name]) for name in table.column_names})

    def _add(self, rows: Ints, table: dict[str, pa.Array]) -> None:
        audited, here, known = self.audited, slice(rows[0], rows[-1] + 1), {}

        for chat in set(audited.chats).intersection(table):
            self.columns.types.setdefault(chat, "json")
            table[chat], empty = chats_as_texts(table[chat])
            self.columns.empty_answers[chat].add(rows, empty)

        def hashed(name: str) -> tuple[Words, Words]:
            if name not in known:
                known[name] = hashes(table.get(name, pa.nulls(len(rows))))
            return known[name]

        for kind, names in (("row", audited.compared), ("image", audited.images)):
            if names and not self.of_scan_pieces:
                exact, normalized = map(combine_hashes, zip(*map(hashed, names), strict=True))
                self._hashes[f"exact {kind}"][here], self._hashes[kind][here] = exact, normalized
        for kind, name in (("label", audited.label), ("group", audited.group)):
            if name in table:  # As text, since one file's 7 may be another's "7".
                self._hashes[kind][here] = hashes(_as_text(table[name]))[kind == "group"]
        if audited.label in table and len(self.label_values) <= MOST_CLASSES:
            keys, firsts = np.unique(self._hashes["label"][here], return_index=True)
            values = to_python(table[audited.label].take(firsts))
            self.label_values.update(zip(keys.tolist(), values, strict=True))
        self.columns.add(rows, table, hashed)
        self.tokens.add(rows, table)
        if self.contained is not None:
            self.contained.add(rows, table)
        if self.near_rows:
            self._sign(rows, table)

    def _sign(self, rows: Ints, table: dict[str, pa.Array]) -> None:
        """Keep the MinHash signatures of those rows of a run that are in the sample."""
        texts = join_texts([table.get(name, pa.nulls(len(rows))) for name in self.audited.compared])
        if self._near_sample is not None:
            chosen = self._near_sample[
                slice(*np.searchsorted(self._near_sample, [rows[0], rows[-1] + 1]))
            ]
            rows, texts = chosen, texts.take(chosen - rows[0])
        if np.diff(bounds_of(texts)).max(initial=0) > _LONGEST:
            texts = pc.utf8_slice_codeunits(texts, 0, _LONGEST)
        long = np.flatnonzero(pc.utf8_length(texts).fill_null(0).to_numpy() >= _SHORTEST)
        parts = on_cores(lambda start, stop: minhash.signatures(texts[start:stop]), len(texts))
        self._signatures.append((rows[long], np.concatenate(parts)[long]))

    def hashes(self, kind: str) -> Words:
        """Return one hash for each row, which is 0 where it has no value.

        ``kind`` is "row", "exact row", "image", "exact image", "label" or "group".
        """
        return self._hashes[kind]

    def has(self, kind: str) -> bool:
        """Return whether the split has hashes of one kind."""
        return kind in self._hashes

    def take_signatures(self) -> list[tuple[Ints, Array]]:
        """Return some rows with their MinHash signatures, and forget these, as they are large."""
        signed, self._signatures = self._signatures, []
        return signed


def _as_text(array: pa.Array) -> pa.Array:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if pa.types.is_boolean(array.type) or pa.types.is_floating(array.type):
        with contextlib.suppress(pa.ArrowException):  # True is 1, and so is 1.0.
            array = array.cast(pa.int64())
    plain = is_string(array.type) or pa.types.is_primitive(array.type) or array.type == pa.null()
    return array.cast(pa.large_string()) if plain else array
