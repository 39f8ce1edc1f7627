"""Encoding the words that are met for the first time: normalizing, splitting, and then the model.

What becomes of each character is asked of ``tokenizers``, so its version of Unicode holds. Words
that the kernels can't vouch for, such as those with an added token, go to the reference.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import pre_tokenizers

from packhorse.store.layout import bytes_in, offsets_in
from packhorse.text.characters import CharacterTable
from packhorse.text.encoder import rows_with, with_rows
from packhorse.text.reference import ReferenceTokenizer
from packhorse.text.subwords import SubwordModel, subword_model
from packhorse.text.tokenizer_json import Spec, stages
from packhorse.text.word_normalizer import WordNormalizer
from packhorse.util.arrays import Array, Ints, Ragged
from packhorse.util.jit import kernel

_GAP, _ALONE, _LETTER, _SIGN = 1, 2, 3, 4
"""A splitter drops a character, or sets it apart, or leaves it with its like."""
_KINDS = {2: _GAP, 4: _ALONE, 1: _LETTER, 3: _SIGN}
"""By how many pieces it makes of a character that stands twice between letters."""


def new_word_encoder(tokenizer: Any, spec: Spec, added: list[str]) -> Callable[[pa.Array], Ragged]:
    """Return the quickest way to encode distinct words, for a tokenizer that goes by words."""
    after = [stage["type"] for stage in stages(spec, "pre_tokenizer")[1:]]
    model = subword_model(tokenizer) if after in ([], ["Metaspace"]) else None
    if model is None:
        return ReferenceTokenizer(tokenizer).encode_words
    return _NewWords(tokenizer, spec, added, model)


class _NewWords:
    def __init__(self, tokenizer: Any, spec: Spec, added: list[str], model: SubwordModel) -> None:
        self._reference, self._model = ReferenceTokenizer(tokenizer), model
        first, *rest = stages(spec, "pre_tokenizer")
        split = getattr(pre_tokenizers, first["type"])().pre_tokenize_str
        self._table = CharacterTable(lambda new: [_KINDS[len(split(f"a{c}{c}a"))] for c in new])
        prefix = tokenizer.pre_tokenizer.pre_tokenize_str("a")[0][0].removesuffix("a")
        self._prefix = np.frombuffer(prefix.encode(), np.uint8)

        self._normalizer = WordNormalizer(tokenizer.normalizer)
        spellings = [*added, model.unknown, *(stage["replacement"] for stage in rest)]
        self._spelled = _any_of(spellings)
        self._spelled_normally = _any_of([*spellings, *map(self._normalizer.one, added)])

    def __call__(self, words: pa.Array) -> Ragged:
        normal = self._normalizer(words)
        data, bounds = bytes_in(normal), offsets_in(normal)
        kinds = self._table(data)
        values, offsets, firsts = _split_pieces(data, bounds - bounds[0], kinds, self._prefix)
        ids = self._model(Ragged(values, offsets))
        ids = Ragged(ids.values, ids.offsets[firsts])
        doubtful = pc.or_(
            pc.match_substring_regex(words, self._spelled),
            pc.match_substring_regex(normal, self._spelled_normally),
        )
        rows = np.flatnonzero(doubtful.to_numpy(False))
        if self._model.doubtful_id is not None:
            rows = np.union1d(rows, rows_with(ids, ids.values == self._model.doubtful_id))
        return with_rows(ids, rows, lambda: self._reference.encode_words(words.take(rows)))


def _any_of(texts: list[str]) -> str:
    """Return a pattern that finds at least the texts. Of very many, it has only the beginnings."""
    size = 64
    while len("".join(found := {text[:size] for text in texts if text})) > 20_000 and size > 1:
        size //= 2
    return "|".join(map(re.escape, sorted(found))) or r"\z."


@kernel
def _split_pieces(
    data: Array, bounds: Ints, kinds: Array, prefix: Array
) -> tuple[Array, Ints, Ints]:
    """Return the bytes of the pieces, each after ``prefix``, their offsets, and each word's first."""
    values = np.empty(len(data) * (1 + len(prefix)), np.uint8)
    offsets, firsts = np.empty(len(data) + 1, np.int64), np.empty(len(bounds), np.int64)
    pieces = used = 0
    for word in range(len(bounds) - 1):
        firsts[word], kind = pieces, _GAP
        for at in range(bounds[word], min(bounds[word + 1], len(data))):
            if kinds[at] and kinds[at] != _GAP and (kinds[at] != kind or kind == _ALONE):
                offsets[pieces] = used
                pieces += 1
                for byte in range(len(prefix)):
                    values[used + byte] = prefix[byte]
                used += len(prefix)
            kind = kinds[at] or kind
            if kind != _GAP:
                values[used] = data[at]
                used += 1
    firsts[-1], offsets[pieces] = pieces, used
    return values[:used], offsets[: pieces + 1], firsts
