"""The one pass over a split, which keeps some numbers for each row and none of its values."""

import contextlib
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.auditing import chats, minhash
from packhorse.auditing.columns import ColumnCounts
from packhorse.auditing.keys import combined, hashes
from packhorse.auditing.roles import AuditedColumns, is_string
from packhorse.auditing.splits import Split
from packhorse.auditing.tokens import TokenCounts
from packhorse.plan.keys import Words
from packhorse.store.layout import single
from packhorse.store.values import to_python
from packhorse.util.arrays import Array, Ints

MOST_CLASSES = 50_000


class Survey:
    """``near_rows`` of text get a MinHash signature, and ``limit`` is the most tokens in a row."""

    def __init__(
        self, split: Split, roles: AuditedColumns, near_rows: int, limit: int | None
    ) -> None:
        self.split, self.roles = split, roles
        self.columns = ColumnCounts(roles)
        self.tokens = TokenCounts(limit)
        self.tokenized: Split | None = None
        """The split that ``tokens`` is of, if that is another."""
        self.names: dict[int, Any] = {}
        """Each label by its hash, unless they are too many to be classes."""
        wordy = roles.compared and {*roles.compared} <= {*roles.texts, *roles.chats}
        self.near_rows = min(near_rows, len(split)) if wordy else 0
        self.cut = split.source.blocks.opener is not None
        """Pieces of scans are not compared, as empty ones are equal in all patients."""
        self._hashes: dict[str, Words] = defaultdict(lambda: np.zeros(len(split), np.uint64))
        self._signed: list[tuple[Ints, Array]] = []
        self._wanted = split.spread(self.near_rows) if self.near_rows < len(split) else None
        for rows, table in split.tables():
            self._add(rows, {name: single(table[name]) for name in table.column_names})

    def _add(self, rows: Ints, table: dict[str, pa.Array]) -> None:
        roles, here, known = self.roles, slice(rows[0], rows[-1] + 1), {}

        for spoken in set(roles.chats).intersection(table):
            self.columns.types.setdefault(spoken, "json")
            table[spoken], mute = chats.as_texts(table[spoken])
            self.columns.mute[spoken].add(rows, mute)

        def of(name: str) -> tuple[Words, Words]:
            if name not in known:
                known[name] = hashes(table.get(name, pa.nulls(len(rows))))
            return known[name]

        for kind, names in (("row", roles.compared), ("image", roles.images)):
            if names and not self.cut:
                exact, loose = map(combined, zip(*map(of, names), strict=True))
                self._hashes[f"exact {kind}"][here], self._hashes[kind][here] = exact, loose
        for kind, name in (("label", roles.label), ("group", roles.group)):
            if name in table:  # As text, since one file's 7 may be another's "7".
                self._hashes[kind][here] = hashes(_as_text(table[name]))[kind == "group"]
        if roles.label in table and len(self.names) <= MOST_CLASSES:
            keys, firsts = np.unique(self._hashes["label"][here], return_index=True)
            values = to_python(table[roles.label].take(firsts))
            self.names.update(zip(keys.tolist(), values, strict=True))
        self.columns.add(rows, table, of)
        self.tokens.add(rows, table)
        if self.near_rows:
            self._sign(rows, table)

    def _sign(self, rows: Ints, table: dict[str, pa.Array]) -> None:
        names = self.roles.compared
        parts = [_as_text(table.get(name, pa.nulls(len(rows)))).fill_null("") for name in names]
        if self._wanted is not None:
            chosen = self._wanted[slice(*np.searchsorted(self._wanted, [rows[0], rows[-1] + 1]))]
            rows, parts = chosen, [each.take(chosen - rows[0]) for each in parts]
        texts = pc.binary_join_element_wise(*parts, pa.scalar(" ", pa.large_string()))
        long, signed = minhash.signatures(texts)
        self._signed.append((rows[long], signed))

    def hashes(self, kind: str) -> Words:
        """For each row: "row" or "image", also after "exact "; "label"; or "group". 0 is none."""
        return self._hashes[kind]

    def has(self, kind: str) -> bool:
        """Whether there are such hashes."""
        return kind in self._hashes

    def signatures(self) -> list[tuple[Ints, Array]]:
        """Some rows with their signatures. They are given away, since they are large."""
        signed, self._signed = self._signed, []
        return signed


def _as_text(array: pa.Array) -> pa.Array:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if pa.types.is_boolean(array.type) or pa.types.is_floating(array.type):
        with contextlib.suppress(pa.ArrowException):  # True is 1, and so is 1.0.
            array = array.cast(pa.int64())
    plain = is_string(array.type) or pa.types.is_primitive(array.type) or array.type == pa.null()
    return array.cast(pa.large_string()) if plain else array
