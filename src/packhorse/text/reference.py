"""Encoding with ``tokenizers``, which defines the ids, on all cores and in bounded memory."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.errors import TokenizerError
from packhorse.messages import printable
from packhorse.text.encoder import concatenate_ids, in_slices, join_ids
from packhorse.util.arrays import Ragged, offsets_of

PIECE_CHARACTERS = 1 << 16
_SLICE_BYTES = 1 << 20
_CONTEXT = 256
_WORDS_A_GROUP = 256
_BETWEEN_WORDS = re.compile(r"(?<=\S)(?= \w)|(?<=\S\n)(?=\w)")


class ReferenceTokenizer:
    """Encodes with ``tokenizers`` itself, whose ids are right by definition.

    That holds about 100 bytes a token, so it is given a megabyte of text at a time.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, texts: pa.Array) -> Ragged:
        """Return the ids of each text, with no special tokens."""
        return concatenate_ids(map(self._encode_slice, in_slices(texts, _SLICE_BYTES)))

    def encode_words(self, words: pa.Array) -> Ragged:
        """Return the ids of many very short texts, which go in groups to spare an object for each."""
        return concatenate_ids(map(self._encode_groups, in_slices(words, _SLICE_BYTES)))

    def encode_lists(self, texts: list[str]) -> list[list[int]]:
        """Return the ids of a few short texts as lists, with no special tokens."""
        return [encoding.ids for encoding in _encodings(self._tokenizer.encode_batch_fast, texts)]

    def _encode_groups(self, texts: pa.Array) -> Ragged:
        words, firsts = texts.to_pylist(), range(0, len(texts), _WORDS_A_GROUP)
        if max(map(len, words)) > 2 * PIECE_CHARACTERS:
            return self._encode_slice(texts)
        groups = [words[first : first + _WORDS_A_GROUP] for first in firsts]
        encodings = _encodings(self._tokenizer.encode_batch, groups, is_pretokenized=True)
        places = join_ids([encoding.word_ids for encoding in encodings], np.int64)
        owners = places.values + np.repeat(firsts, places.lengths())
        ids = join_ids([encoding.ids for encoding in encodings])
        return Ragged(ids.values, offsets_of(np.bincount(owners, minlength=len(words))))

    def _encode_slice(self, texts: pa.Array) -> Ragged:
        strings = texts.to_pylist()
        if max(map(len, strings)) <= 2 * PIECE_CHARACTERS:
            return join_ids(self.encode_lists(strings))
        cut = [list(self._pieces(text)) for text in strings]
        pieces = pa.array([piece for text in cut for piece in text], pa.large_string())
        ids = concatenate_ids(
            join_ids(self.encode_lists(some.to_pylist()))
            for some in in_slices(pieces, _SLICE_BYTES)
        )
        return Ragged(ids.values, ids.offsets[offsets_of(np.array(list(map(len, cut))))])

    def _pieces(self, text: str) -> Iterator[str]:
        """Cut a long text, only where the tokenizer is seen to give the same ids with the cut."""
        start = 0
        for near in range(PIECE_CHARACTERS, len(text) - PIECE_CHARACTERS, PIECE_CHARACTERS):
            gaps = _BETWEEN_WORDS.finditer(text, near, near + PIECE_CHARACTERS // 2)
            for match in islice(gaps, 4):
                at = match.start()
                before, after = text[max(0, at - _CONTEXT) : at], text[at : at + _CONTEXT]
                left, right, both = self.encode_lists([before, after, before + after])
                if left + right == both:
                    yield text[start:at]
                    start = at
                    break
        yield text[start:]


def _encodings(encode: Callable[..., list[Any]], texts: list[Any], **options: bool) -> list[Any]:
    try:
        return encode(texts, add_special_tokens=False, **options)
    except Exception as error:  # The library raises nothing narrower.
        raise TokenizerError(f"The tokenizer has failed: {printable(error)}.") from None
