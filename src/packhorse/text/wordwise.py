"""Encoding each distinct word once, for tokenizers that never look across a space.

Those of BERT, T5 and XLM-R first split at white space and drop it, so a text's ids are its words'
ids end to end. It costs one hash for each word, and the model for each distinct one.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.store.layout import bytes_in, offsets_in
from packhorse.text.encoder import concatenate_ids, in_slices
from packhorse.text.memo import PieceMemo
from packhorse.text.new_words import new_word_encoder
from packhorse.text.tokenizer_json import stages
from packhorse.util.arrays import Array, Ints, Ragged
from packhorse.util.jit import kernel

_SLICE_BYTES = 1 << 20
_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_WITHIN_WORDS = {"Digits", "Metaspace", "Punctuation", *_SPLITTERS}
_BY_LETTER = {"BertNormalizer", "Lowercase", "Precompiled", "StripAccents"}
_BY_LETTER |= {"NFC", "NFD", "NFKC", "NFKD"}


def goes_by_words(spec: dict[str, Any]) -> bool:
    """Return whether every stage of a ``tokenizer.json`` is known to take each word by itself."""
    splits = stages(spec, "pre_tokenizer")
    added = [token["content"] for token in spec.get("added_tokens") or ()]
    return (
        bool(splits)
        and splits[0]["type"] in _SPLITTERS
        and all(stage["type"] in _WITHIN_WORDS for stage in splits)
        and all(stage.get("prepend_scheme") != "first" for stage in splits)
        and all(s["type"] in _BY_LETTER for s in stages(spec, "normalizer"))
        # Beyond ASCII, a normalizer may make a space of a character.
        and all(text.isascii() and text.isprintable() and " " not in text for text in added)
    )


class WordwiseTokenizer:
    """Gives the ids of each text, with no special tokens."""

    def __init__(self, tokenizer: Any, spec: dict[str, Any], added: list[str]) -> None:
        self._memo = PieceMemo(new_word_encoder(tokenizer, spec, added), np.uint32)

    def __call__(self, texts: pa.Array) -> Ragged:
        return concatenate_ids(map(self._encode_slice, in_slices(texts, _SLICE_BYTES)))

    def _encode_slice(self, texts: pa.Array) -> Ragged:
        data, bounds = bytes_in(texts), offsets_in(texts)
        return self._memo(data, *_split_words(data, bounds - bounds[0]))


@kernel
def _split_words(data: Array, bounds: Ints) -> tuple[Ints, Ints]:
    """Return where each word begins, with the space before it, and each text's first word."""
    most = len(bounds)
    for byte in data:
        most += (byte == 32) | (byte == 10)
    cuts, firsts = np.empty(most, np.int64), np.empty(len(bounds), np.int64)
    words = 0
    for text in range(len(bounds) - 1):
        firsts[text], first, stop = words, bounds[text], min(bounds[text + 1], len(data))
        for at in range(first, stop):
            byte, before, after = data[at], data[max(first, at - 1)], data[min(stop - 1, at + 1)]
            # An indent is a word of its own, or each depth of it would make other words.
            begins = ((byte == 32) & (after > 32)) | (((byte == 32) | (byte == 10)) & (before > 32))
            cuts[words] = at
            words += begins | (at == first)
    firsts[-1], cuts[words] = words, len(data)
    return cuts[: words + 1], firsts
