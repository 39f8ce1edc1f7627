"""Running a normalizer of ``tokenizers`` on many words, with one call for each distinct cluster.

A cluster is a letter with the marks after it. The normalizers that go by letter look no further, and a
script has few clusters, however many words it has.
"""

import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.store.layout import bytes_in, offsets_in
from packhorse.text.characters import CharacterTable
from packhorse.text.encoder import as_texts, rows_with, with_rows
from packhorse.text.memo import PieceMemo
from packhorse.util.arrays import Array, Ints, Ragged
from packhorse.util.jit import kernel

_BASE, _MARK, _LINK = 1, 2, 3
"""A character begins a cluster, or stays with the one before, or holds the next base as well."""
_LINKING_LETTERS = re.compile("[\u0d4e\u1100-\u11ff\ua960-\ua97f\ud7b0-\ud7ff]")
"""Malayalam's dot reph, and Hangul's jamo."""
_VIRAMA = 9
_UNMAPPED = 255


class WordNormalizer:
    """Normalizes each of many words, as ``one`` does a single text."""

    def __init__(self, normalizer: Any) -> None:
        self.one = one = str if normalizer is None else normalizer.normalize_str
        self._ascii = np.full(256, _UNMAPPED, np.uint8)
        for code in set(range(128)) - {ord("\r")}:  # That may be taken together with a "\n".
            if len(normal := one(chr(code)).encode()) == 1:
                self._ascii[code] = normal[0]

        def each(clusters: pa.Array) -> Ragged:
            texts = pa.array(list(map(one, clusters.to_pylist())), pa.large_string())
            return Ragged(bytes_in(texts), offsets_in(texts))

        self._memo = PieceMemo(each, np.uint8)
        self._table = CharacterTable(lambda new: list(map(_kind_of, new)))

    def __call__(self, words: pa.Array) -> pa.Array:
        bounds = offsets_in(words)
        mapped = Ragged(self._ascii[bytes_in(words)], bounds - bounds[0])
        rows = rows_with(mapped, mapped.values == _UNMAPPED)
        return as_texts(with_rows(mapped, rows, lambda: self._by_clusters(words.take(rows))))

    def _by_clusters(self, words: pa.Array) -> Ragged:
        data, bounds = bytes_in(words), offsets_in(words)
        return self._memo(data, *_split_clusters(self._table(data), bounds - bounds[0]))


def _kind_of(character: str) -> int:
    """Return a character's part in a cluster. One in doubt links, which costs only time."""
    category, first = unicodedata.category(character), unicodedata.normalize("NFKD", character)[0]
    if character > "\uffff" or _LINKING_LETTERS.search(character + first):
        return _LINK
    if category[0] == "M":
        return _LINK if unicodedata.combining(character) == _VIRAMA else _MARK
    return _BASE if {category[0], unicodedata.category(first)[0]} <= set("LNPZ") else _LINK


@kernel
def _split_clusters(kinds: Array, bounds: Ints) -> tuple[Ints, Ints]:
    """Return where each cluster begins, and each word's first cluster."""
    cuts, firsts = np.empty(len(kinds) + 1, np.int64), np.empty(len(bounds), np.int64)
    clusters = 0
    for word in range(len(bounds) - 1):
        firsts[word], linked = clusters, False
        for at in range(bounds[word], min(bounds[word + 1], len(kinds))):
            if at == bounds[word] or (kinds[at] == _BASE and not linked):
                cuts[clusters] = at
                clusters += 1
            linked = kinds[at] == _LINK or (linked and kinds[at] != _BASE)
    firsts[-1], cuts[clusters] = clusters, len(kinds)
    return cuts[: clusters + 1], firsts
