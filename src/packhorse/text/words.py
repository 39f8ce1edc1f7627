"""Splitting text into words: runs of letters, marks and digits, with each other sign by itself."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.text.encoder import Encoder, concatenate_ids, in_slices
from packhorse.text.normalize import Normalizer
from packhorse.util.arrays import Ragged, offsets_of
from packhorse.util.hashing import digest

PAD, UNKNOWN = "<pad>", "<unk>"
RULES = 1
"""The version of ``words_of``. Saved vocabularies name it, so its results must never change."""
# Direction marks, soft hyphens and byte-order marks can't be seen, and would make two words of one.
_UNSEEN = r"[\x{AD}\x{61C}\x{200E}\x{200F}\x{202A}-\x{202E}\x{2060}\x{2066}-\x{2069}\x{FEFF}]"
_GAP = r"\pZ\p{Cc}\x{200B}"
_JOINERS = "\u200c\u200d"
_ALONE = rf"([^\pL\pM\pN_{_JOINERS}{_GAP}]|[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}])\pM*"


def words_of(texts: pa.Array, normalizer: Normalizer) -> tuple[pa.Array, np.ndarray]:
    """Return the words of all the texts, end to end, and how many each text has."""
    texts = pc.replace_substring_regex(texts, _UNSEEN, "")
    texts = pa.array(normalizer(texts.to_pylist()), pa.large_string())
    texts = pc.replace_substring_regex(texts, r"[^\PZ ]|[\p{Cc}\x{200B}]", " ")
    pieces = pc.split_pattern(pc.replace_substring_regex(texts, _ALONE, r" \0 "), " ")
    words = pc.utf8_ltrim(pieces.flatten(), _JOINERS)  # There, they join nothing.
    real = pc.binary_length(words).to_numpy() > 0
    return words.filter(real), np.diff(offsets_of(real)[pieces.offsets.to_numpy()])


class Words(Encoder):
    """The encoder of a Vocab. A word's id is its place in ``tokens``, after padding and unknown."""

    def __init__(self, tokens: Sequence[str], normalizer: Normalizer) -> None:
        self.name = "Vocab"
        self.size = len(tokens)
        self.pad_id = 0
        self.specials = {}
        self.cache_key = digest(RULES, tokens, normalizer.options)
        self.sample = digest(tokens)[:12]
        self.splitting = self.cache_key[:12]
        self._tokens = pa.array(tokens, pa.large_string())
        self._normalizer = normalizer

    def encode(self, texts: pa.Array) -> Ragged:
        return concatenate_ids(map(self._encode_slice, in_slices(texts, 4 << 20)))

    def _encode_slice(self, texts: pa.Array) -> Ragged:
        words, lengths = words_of(texts, self._normalizer)
        ids = pc.index_in(words, self._tokens).fill_null(1).to_numpy()
        return Ragged(ids.astype(np.uint32), offsets_of(lengths))

    def end_id(self) -> None:
        return None
