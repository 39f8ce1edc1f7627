"""WordPiece and Unigram as kernels, which cut a word into the tokens that ``tokenizers`` does.

Both walk a trie of the vocabulary's bytes. It is one hash table, in which a node is known by its
place. The entry there has the node's parent and its byte, and below those its token's id plus 1.
"""

from typing import Any, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
from tokenizers import models

from packhorse.store.layout import bytes_in, offsets_in
from packhorse.util.arrays import Array, Ints, Ragged
from packhorse.util.jit import kernel

_ID_BITS = 28
_ID_MASK = (1 << _ID_BITS) - 1
_SCATTER = 0x2545F4914F6CDD1D
_UNKNOWN_PENALTY = 10.0


class _ScoredToken(msgspec.Struct, array_like=True, gc=False):
    text: str
    score: float


class _SavedUnigram(msgspec.Struct):
    vocab: list[_ScoredToken]
    unk_id: int | None
    byte_fallback: bool = False


class _SavedTokenizer(msgspec.Struct):
    model: _SavedUnigram


class WordPieceModel:
    """Takes the longest token at each place. A word in which some place has none is unknown."""

    doubtful_id = None

    def __init__(self, model: Any, vocabulary: dict[str, int]) -> None:
        self.unknown: str = model.unk_token
        tokens = [model.continuing_subword_prefix, *vocabulary]
        self._trie, self._inner = _trie_of(tokens, np.array([-1, *vocabulary.values()]))
        self._limits = vocabulary[self.unknown], model.max_input_chars_per_word

    def __call__(self, words: Ragged) -> Ragged:
        trie = self._trie, self._inner
        return Ragged(*_longest_first(words.values, words.offsets, *trie, *self._limits))


class UnigramModel:
    """Takes the tokens whose scores have the greatest sum. A run of unknown characters is one token.

    ``doubtful_id`` stands where ``tokenizers`` would go on to spell those in bytes.
    """

    def __init__(self, model: _SavedUnigram) -> None:
        tokens = [token.text for token in model.vocab]
        assert model.unk_id is not None
        self.unknown, self._unknown_id = tokens[model.unk_id], model.unk_id
        self.doubtful_id = model.unk_id if model.byte_fallback else None
        self._trie, _ = _trie_of(tokens, np.arange(len(tokens)))
        self._scores = np.array([token.score for token in model.vocab])
        self._unknown_score = self._scores.min() - _UNKNOWN_PENALTY

    def __call__(self, words: Ragged) -> Ragged:
        model = self._trie, self._scores, self._unknown_id, self._unknown_score
        return Ragged(*_best_paths(words.values, words.offsets, *model))


SubwordModel: TypeAlias = WordPieceModel | UnigramModel


def subword_model(tokenizer: Any) -> SubwordModel | None:
    """Return the model of a Tokenizer, if there is a kernel for it."""
    if isinstance(model := tokenizer.model, models.WordPiece):
        vocabulary = tokenizer.get_vocab(with_added_tokens=False)
        usable = model.unk_token in vocabulary and max(vocabulary.values()) < _ID_MASK
        return WordPieceModel(model, vocabulary) if usable else None
    if not isinstance(model, models.Unigram):
        return None
    # It may have read a score one bit off, which can break a tie.
    saved = msgspec.json.decode(tokenizer.to_str(), type=_SavedTokenizer).model
    # With scores so high, unknown characters could beat a token that spells them.
    usable = saved.unk_id is not None and any(t.score < _UNKNOWN_PENALTY for t in saved.vocab)
    return UnigramModel(saved) if usable else None


def _trie_of(tokens: list[str], ids: Ints) -> tuple[Ints, int]:
    """Return the trie of some tokens, and the node of the first. Its root is the node past its end."""
    texts = pa.array(tokens, pa.large_string())
    data = bytes_in(texts)
    trie = np.zeros(1 << (len(data) * 5 // 4 + 1).bit_length(), np.int64)
    return trie, _insert_tokens(data, offsets_in(texts), ids, trie)


@kernel
def _insert_tokens(data: Array, bounds: Ints, ids: Ints, trie: Ints) -> int:
    first = root = len(trie)
    for token in range(len(ids)):
        node = root
        for at in range(bounds[token], bounds[token + 1]):
            key = (node + 1) << 8 | data[at]
            node = (key * _SCATTER >> 32) & (root - 1)
            while trie[node] and trie[node] >> _ID_BITS != key:
                node = (node + 1) & (root - 1)
            trie[node] |= key << _ID_BITS
        if node != root:
            trie[node] = (trie[node] & ~_ID_MASK) | (ids[token] + 1)
        first = first if token else node
    return first


@kernel
def _longest_first(
    data: Array, bounds: Ints, trie: Ints, inner: int, unknown: int, most_characters: int
) -> tuple[Array, Ints]:
    ids, offsets = np.empty(len(data), np.uint32), np.zeros(len(bounds), np.int64)
    count, root = 0, len(trie)
    for word in range(len(bounds) - 1):
        start, stop, characters = bounds[word], bounds[word + 1], 0
        for at in range(start, stop):
            characters += data[at] & 0xC0 != 0x80
        while start < stop:
            node, id, end = root if start == bounds[word] else inner, -1, start
            for at in range(start, stop if characters <= most_characters else start):
                key = (node + 1) << 8 | data[at]
                node = (key * _SCATTER >> 32) & (root - 1)
                while trie[node] and trie[node] >> _ID_BITS != key:
                    node = (node + 1) & (root - 1)
                if not trie[node]:
                    break
                if trie[node] & _ID_MASK:
                    id, end = (trie[node] & _ID_MASK) - 1, at + 1
            if id < 0:
                count, id, end = offsets[word], unknown, stop
            ids[count], start = id, end
            count += 1
        offsets[word + 1] = count
    return ids[:count], offsets


@kernel
def _best_paths(
    data: Array, bounds: Ints, trie: Ints, scores: Array, unknown: int, unknown_score: float
) -> tuple[Array, Ints]:
    ids, offsets = np.empty(len(data), np.uint32), np.zeros(len(bounds), np.int64)
    count, root, room = 0, len(trie), 1
    for word in range(len(bounds) - 1):
        room = max(room, bounds[word + 1] - bounds[word] + 1)
    # For each place in a word: the best sum up to there, its last token, and where that begins.
    sums, lasts, origins = np.zeros(room), np.empty(room, np.int64), np.empty(room, np.int64)
    for word in range(len(bounds) - 1):
        first, size, start = bounds[word], bounds[word + 1] - bounds[word], 0
        for at in range(size + 1):
            origins[at] = -1
        while start < size:
            after, node, known = start + 1, root, False
            while after < size and data[first + after] & 0xC0 == 0x80:
                after += 1
            for end in range(start + 1, size + 1):
                key = (node + 1) << 8 | data[first + end - 1]
                node = (key * _SCATTER >> 32) & (root - 1)
                while trie[node] and trie[node] >> _ID_BITS != key:
                    node = (node + 1) & (root - 1)
                if not trie[node]:
                    break
                id = (trie[node] & _ID_MASK) - 1
                if id >= 0:
                    known |= end == after
                    total = scores[id] + sums[start]
                    if origins[end] < 0 or total > sums[end]:
                        sums[end], lasts[end], origins[end] = total, id, start
            total = unknown_score + sums[start]
            if not known and (origins[after] < 0 or total > sums[after]):
                sums[after], lasts[after], origins[after] = total, unknown, start
            start = after
        while size:
            if count == offsets[word] or lasts[size] != unknown or ids[count - 1] != unknown:
                ids[count] = lasts[size]
                count += 1
            size = origins[size]
        for at in range((count - offsets[word]) // 2):
            left, right = offsets[word] + at, count - 1 - at
            ids[left], ids[right] = ids[right], ids[left]
        offsets[word + 1] = count
    return ids[:count], offsets
