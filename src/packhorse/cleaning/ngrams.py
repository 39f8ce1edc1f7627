"""Finding runs of words from test items within other texts, in any script.

Only letters and digits are compared, so a copy is found however it is spaced and punctuated. An item's
words decide how long its runs are, and a run must begin and end where the text has a break. Where a
script has no spaces, each character counts as part of a word, and has a break on either side.

A run is looked for by an *anchor*: the hash of a few of its middle letters, which is tried at every
place in the text. So the time grows with the text, and hardly with the number of items.
"""

import functools
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packhorse.cleaning.folding import CODE_POINTS, fold, in_pieces
from packhorse.plan.keys import Words
from packhorse.util.arrays import Array, Ints, offsets_of
from packhorse.util.jit import kernel

LEAST_WORDS = 5
"""An item with fewer words would be found by chance, so it matches only a text that is all of it."""
_WORD = 12
_UNSPACED = {
    8: [(0x3005, 0x3008), (0x3400, 0xA000), (0xF900, 0xFB00), (0x20000, 0x40000)],  # Han.
    4: [(0x3040, 0x3130), (0x31F0, 0x3200), (0xA000, 0xA490)],  # Kana, Bopomofo and Yi.
    # Thai, Lao, Myanmar, Khmer, the Tai scripts, Balinese and Javanese.
    3: [(0xE00, 0xF00), (0x1000, 0x10A0), (0x1780, 0x1800), (0x1950, 0x1B80), (0xA980, 0xAAE0)],
}
"""The scripts without spaces, by how many twelfths of a word a character counts as."""
_ANCHORS = np.array([1, 3, 9, 27])
"""The lengths of anchors. A run has the longest that fits in it."""
_OPEN_LETTERS = 16
"""A run so long may touch other letters where it begins or ends with its item."""
_STEP = np.uint64(0x9E3779B97F4A7C15)
_BREAK_BEFORE, _BREAK_AFTER, _WHOLE_TEXT = 1, 2, 4


class Ngrams(NamedTuple):
    """The runs of words in some items, in the items' order. Each field has one entry for a run."""

    items: Ints
    keys: Words
    """The hash of its letters, plus the breaks that it needs."""
    anchors: Words
    shapes: Ints
    """Four times its number of letters, plus the breaks that it needs; or 0 if it is too short."""

    @classmethod
    def joined(cls, parts: Iterable["Ngrams"]) -> "Ngrams":
        """Return the runs of several parts as one. There must be at least one part."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, which: Array) -> "Ngrams":
        """Return the runs that some places or a mask choose."""
        return Ngrams(self.items[which], self.keys[which], self.anchors[which], self.shapes[which])


@functools.cache
def _weights() -> Array:
    """Return how many twelfths of a word each code point begins. What is no letter or digit has 0."""
    weights = np.full(CODE_POINTS, _WORD, np.uint8)
    for weight, ranges in _UNSPACED.items():
        for start, stop in ranges:
            weights[start:stop] = weight
    kinds = "".join(map(unicodedata.category, map(chr, range(0x20000))))[::2]
    weights[:0x20000] *= np.isin(np.frombuffer(kinds.encode(), np.uint8), list(b"LMN"))
    return weights


def ngrams_of(texts: pa.Array, words: int | None) -> Ngrams:
    """Return each run of so many words in some texts, or the whole of one that is shorter.

    With None, every text is one run. A text without letters has no run.
    """
    parts = ((piece.start, _ngrams(texts[piece], words)) for piece in in_pieces(texts))
    return Ngrams.joined(part._replace(items=part.items + first) for first, part in parts)


def _ngrams(texts: pa.Array, words: int | None) -> Ngrams:
    codes, code_bounds = fold(texts)
    sums, begun, bounds = _letters(codes, code_bounds, _weights())
    places = np.flatnonzero(begun)  # Where each word begins, and where the last ends.
    before, firsts = offsets_of(begun[places[:-1]]), np.searchsorted(places, bounds)
    sizes = np.diff(before[firsts])
    wanted = int(before[-1]) + 1 if words is None else words * _WORD
    items = np.flatnonzero((sizes > 0) & (sizes < wanted))
    starts, stops = bounds[items], bounds[items + 1]
    if words is not None:
        owners = np.repeat(np.arange(len(texts)), np.diff(firsts))
        ends = np.searchsorted(before, before[:-1] + wanted)
        fitting = np.flatnonzero(ends <= firsts[owners + 1])
        items = np.append(items, owners[fitting])
        starts, stops = np.append(starts, places[fitting]), np.append(stops, places[ends[fitting]])
        order = np.argsort(items, kind="stable")
        items, starts, stops = items[order], starts[order], stops[order]

    def hashed(starts: Ints, lengths: Ints) -> Words:
        return np.asarray(sums[starts + lengths] - sums[starts] * _powers(lengths))

    lengths = stops - starts
    long = lengths >= _OPEN_LETTERS
    open_start = long & (starts == bounds[items]) & (_weights()[codes[code_bounds[items]]] > 0)
    open_end = long & (stops == bounds[items + 1])
    open_end &= _weights()[codes[code_bounds[items + 1] - 1]] > 0
    breaks = _BREAK_BEFORE * ~open_start + _BREAK_AFTER * ~open_end
    within = sizes[items] >= _WORD * min(LEAST_WORDS, words or LEAST_WORDS)
    widths = _anchor_lengths(lengths)
    return Ngrams(
        items,
        hashed(starts, lengths) + np.where(within, breaks, _WHOLE_TEXT).astype(np.uint64),
        hashed(starts + (lengths - widths) // 2, widths),
        (4 * lengths + breaks) * within,
    )


def _powers(lengths: Ints) -> Words:
    return np.asarray(np.power(_STEP, lengths.astype(np.uint64)))


def _anchor_lengths(lengths: Ints) -> Ints:
    return _ANCHORS[np.searchsorted(_ANCHORS, lengths, "right") - 1]


def _directory(keys: Words) -> Ints:
    """Return where the ascending keys with each value of the top bits begin."""
    bits = max(1, len(keys).bit_length())
    tops = (keys >> np.uint64(64 - bits)).astype(np.int64)
    return offsets_of(np.bincount(tops, minlength=1 << bits))


class NgramIndex:
    """Some runs of words, arranged to be looked for. Of equal runs, only the first is ever found."""

    def __init__(self, ngrams: Ngrams) -> None:
        self._keys, self._firsts = np.unique(ngrams.keys, return_index=True)
        self._key_starts = _directory(self._keys)
        anchors, shapes = ngrams.anchors[self._firsts], ngrams.shapes[self._firsts]
        self._has_short = not shapes.all()
        # Runs with one anchor and one shape are tried together, by one look for a key.
        order = np.lexsort((shapes, anchors))
        anchors, shapes = anchors[order], shapes[order]
        new = shapes > 0
        new[1:] &= (anchors[1:] != anchors[:-1]) | (shapes[1:] != shapes[:-1])
        self._anchors, self._shapes = anchors[new], shapes[new]
        self._anchor_starts, self._powers = _directory(self._anchors), _powers(self._shapes // 4)
        self._widths = np.unique(_anchor_lengths(self._shapes // 4))
        # A Bloom filter of two bits in one word, which turns nearly every place away.
        bits, one = max(10, len(self._anchors).bit_length() - 1), np.uint64(1)
        self._sieve = np.zeros(1 << bits, np.uint64)
        low, high = (self._anchors >> np.uint64(shift) & np.uint64(63) for shift in (24, 30))
        np.bitwise_or.at(
            self._sieve, self._anchors >> np.uint64(64 - bits), one << low | one << high
        )

    def search(self, texts: pa.Array) -> tuple[Ints, Ints]:
        """Return a text's place and a run's place for each time that one holds the other."""
        found = [np.empty((0, 2), np.int64)]
        for piece in in_pieces(texts) if len(self._keys) else ():
            sums, begun, bounds = _letters(*fold(texts[piece]), _weights())
            anchors = self._sieve, self._anchor_starts, self._anchors, self._shapes, self._powers
            pairs = _search(
                sums, begun, bounds, self._widths, *anchors, self._key_starts, self._keys
            )
            if self._has_short:
                whole = sums[bounds[1:]] - sums[bounds[:-1]] * _powers(np.diff(bounds))
                whole += np.uint64(_WHOLE_TEXT)
                at = np.searchsorted(self._keys[:-1], whole)
                rows = np.flatnonzero(self._keys[at] == whole)
                pairs = np.concatenate([pairs, np.stack([rows, at[rows]], axis=1)])
            found.append(pairs + np.array([piece.start, 0]))
        rows, keys = np.concatenate(found).T
        return rows, self._firsts[keys]


@kernel
def _letters(codes: Array, bounds: Ints, weights: Array) -> tuple[Words, Array, Ints]:
    """Return the hash of the letters before each, the weight of a word that it begins, and bounds."""
    sums, begun = np.empty(len(codes) + 1, np.uint64), np.empty(len(codes) + 1, np.uint8)
    ends, size, total = np.zeros(len(bounds), np.int64), np.uint64(0), np.uint64(0)
    for row in range(len(bounds) - 1):
        in_word = False
        for code in codes[bounds[row] : bounds[row + 1]]:
            weight = weights[code]
            sums[size], begun[size] = total, weight * (not (in_word & (weight == _WORD)))
            total = (total + np.uint64(code)) * _STEP if weight else total
            size += np.uint64(weight > 0)
            in_word = weight == _WORD
        ends[row + 1] = size
    sums[size], begun[size] = total, _WORD
    return sums[: ends[-1] + 1], begun[: ends[-1] + 1], ends


@kernel
def _search(
    sums: Words,
    begun: Array,
    bounds: Ints,
    widths: Ints,
    sieve: Words,
    anchor_starts: Ints,
    anchors: Words,
    shapes: Ints,
    powers: Words,
    key_starts: Ints,
    keys: Words,
) -> Ints:
    """Return pairs of a text and the place of a key that it holds."""
    sieve_shift = np.uint64(64 - round(np.log2(len(sieve))))
    anchor_shift = np.uint64(64 - round(np.log2(len(anchor_starts) - 1)))
    key_shift = np.uint64(64 - round(np.log2(len(key_starts) - 1)))
    six, passed = np.uint64(63), np.empty(len(sums), np.int64)
    found = [np.int64(0) for _ in range(0)]
    for width in widths:
        power, size, row = np.uint64(1), np.uint64(0), 0
        for _ in range(width):
            power *= _STEP
        later = sums[width:]
        for at in range(len(later)):
            anchor = later[at] - sums[at] * power
            word = sieve[anchor >> sieve_shift]
            low, high = anchor >> np.uint64(24) & six, anchor >> np.uint64(30) & six
            if word >> low & word >> high & np.uint64(1):
                passed[size] = at
                size += np.uint64(1)
        for at in passed[:size]:
            while bounds[row + 1] <= at:
                row += 1
            anchor = later[at] - sums[at] * power
            top = np.int64(anchor >> anchor_shift)
            for entry in range(anchor_starts[top], anchor_starts[top + 1]):
                length, breaks = shapes[entry] >> 2, shapes[entry] & 3
                start = at - (length - width) // 2
                stop = start + length
                if anchors[entry] != anchor or start < bounds[row] or stop > bounds[row + 1]:
                    continue
                if breaks & (
                    _BREAK_BEFORE * (begun[start] == 0) + _BREAK_AFTER * (begun[stop] == 0)
                ):
                    continue
                key = sums[stop] - sums[start] * powers[entry] + np.uint64(breaks)
                top = np.int64(key >> key_shift)
                for place in range(key_starts[top], key_starts[top + 1]):
                    if keys[place] == key:
                        found.append(np.int64(row))
                        found.append(np.int64(place))
    return np.array(found).reshape(-1, 2)
