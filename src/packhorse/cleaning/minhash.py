"""Finding texts that are nearly the same, by MinHash over runs of five folded characters.

A signature keeps one byte of each of 120 minima. Texts that share one of its 20 bands are compared,
which finds 92% of pairs whose Jaccard similarity is 0.7, and all but 0.2% of those at 0.8. With 30
narrower bands, it finds 86% at 0.5 and 98% at 0.6.
"""

import math

import numpy as np
import pyarrow as pa

from packhorse.cleaning.folding import fold, in_pieces
from packhorse.cleaning.value_hashes import first_equals
from packhorse.plan.keys import Words, words
from packhorse.util.arrays import Array, Ints, read_only
from packhorse.util.jit import kernel

WIDTH = 120
RUN, _LONG_RUN = 5, 25
_KEYS = (words(3, 2 * WIDTH).astype(np.uint32) | np.uint32(1)).reshape(2, WIDTH)
_NEIGHBOURS = 4


def signatures(texts: pa.Array) -> Array:
    """Return a signature for each text. It is all zeros if the text is shorter than one run."""
    signed = np.zeros((len(texts), WIDTH), np.uint8)
    for piece in in_pieces(texts):
        codes, bounds = fold(texts[piece])
        _sign(_hash_each_run(codes, RUN), bounds, _KEYS[0], _KEYS[1], signed[piece])
    return signed


def nearest(signed: Array, rows: Ints, threshold: float, *, generous: bool = False) -> Ints:
    """Return for each of some rows the place among them of an earlier one like it, or its own.

    That is the first whose similarity is estimated at ``threshold`` or more. If ``generous``, it is
    the likeliest that may be so similar, since the caller will measure it.
    """
    share = threshold + (1 - threshold) / 256  # Bytes agree by chance too.
    doubt = 3 * math.sqrt(WIDTH * share * (1 - share)) if generous else 0
    least, enough = (min(WIDTH, math.ceil(WIDTH * share + each)) for each in (-doubt, doubt))
    width = 4 if generous and threshold < 0.75 else 6
    found, agreed = np.arange(len(rows)), np.full(len(rows), least, np.uint8)
    signed = read_only(signed)
    for start in range(0, WIDTH, width):
        firsts = first_equals(_band(signed, rows, start, width))
        _compare(signed, rows, firsts, enough, found, agreed)
    return found


def similarities(texts: pa.Array, others: pa.Array) -> Array:
    """Return the Jaccard similarity of the runs of five characters in each pair of texts.

    Long texts in few characters, such as tables of numbers, share most such runs whatever they say.
    So texts that repeat a third of their runs get at most four times their similarity by runs of 25.
    """
    found = np.zeros(len(texts))
    for piece in in_pieces(texts):
        found[piece], repetitive = _similarities(texts[piece], others[piece], RUN)
        if len(some := piece.start + np.flatnonzero(repetitive)):
            longer, _ = _similarities(texts.take(some), others.take(some), _LONG_RUN)
            found[some] = np.minimum(found[some], 4 * longer)
    return found


def _similarities(texts: pa.Array, others: pa.Array, run: int) -> tuple[Array, Array]:
    (ours, our_bounds), (theirs, their_bounds) = fold(texts), fold(others)
    runs = _hash_each_run(np.concatenate([ours, theirs]), run)
    return _overlaps(runs, np.stack([our_bounds, their_bounds + len(ours)]), run)


@kernel
def _hash_each_run(codes: Array, run: int) -> Words:
    """Hash the run of characters that ends at each place, whether or not it lies within one text."""
    found, step = np.empty(len(codes), np.uint64), np.uint64(0x9E3779B97F4A7C15)
    total, leaving = np.uint64(0), np.uint64(1)
    for _ in range(run):
        leaving *= step
    for at in range(len(codes)):
        left = np.uint64(codes[np.uint64(at - run)]) * leaving if at >= run else np.uint64(0)
        total = (total + (np.uint64(codes[at]) - left)) * step
        found[at] = (total ^ total >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
    return found


@kernel
def _sign(runs: Words, bounds: Ints, factors: Array, terms: Array, signed: Array) -> None:
    least, half = np.empty(WIDTH, np.uint32), np.uint64(32)
    for row in range(len(signed)):
        first, last = bounds[row] + RUN - 1, bounds[row + 1] - 1
        if first > last:
            continue
        least[:] = 0xFFFFFFFF
        # Four at a time, so that the minima are stored less often.
        for at in range(first, last + 1, 4):
            a, b = np.uint32(runs[at] >> half), np.uint32(runs[min(at + 1, last)] >> half)
            c = np.uint32(runs[min(at + 2, last)] >> half)
            d = np.uint32(runs[min(at + 3, last)] >> half)
            for i in range(WIDTH):
                factor, term = factors[i], terms[i]
                one = min(np.uint32(a * factor + term), np.uint32(b * factor + term))
                other = min(np.uint32(c * factor + term), np.uint32(d * factor + term))
                least[i] = min(least[i], one, other)
        for i in range(WIDTH):
            signed[row, i] = np.uint32(least[i] * np.uint32(0x85EBCA6B)) >> np.uint32(24)


@kernel
def _band(signed: Array, rows: Ints, start: int, width: int) -> Words:
    """Return one band of some signatures as keys. A text that has no signature gets 0."""
    keys = np.empty(len(rows), np.uint64)
    for at in range(len(rows)):
        key = np.uint64(0)
        for i in range(start, start + width):
            key = key << np.uint64(8) | np.uint64(signed[rows[at], i])
        keys[at] = key
    return keys


@kernel
def _compare(
    signed: Array, rows: Ints, firsts: Ints, enough: int, found: Ints, agreed: Array
) -> None:
    """Improve ``found`` by the signatures that share a bucket, whose first member ``firsts`` gives.

    The better of two agrees in more bytes, up to ``enough``, or else is earlier. Each is compared with
    the first few of its bucket and the last few before it, not with all.
    """
    # A bucket is a ring, so its last is before its first.
    before, after = np.arange(len(rows)), np.arange(len(rows))
    for at in range(len(rows)):
        first, own = firsts[at], rows[at]
        if first == at:
            continue
        last = before[first]
        for end in range(2):
            other = last if end else first
            for _ in range(_NEIGHBOURS):
                later = other > found[at]
                if other != found[at] and not (later and agreed[at] >= enough):
                    same, row = np.uint8(0), rows[other]
                    for i in range(WIDTH):
                        same = np.uint8(same + (signed[own, i] == signed[row, i]))
                    if same >= agreed[at] + later:
                        found[at] = other
                        agreed[at] = min(same, enough)
                other = before[other] if end else after[other]
        before[at], after[at], after[last], before[first] = last, first, at, at


@kernel
def _overlaps(runs: Words, bounds: Ints, run: int) -> tuple[Array, Array]:
    """Return the Jaccard similarity of each pair of texts, and whether it repeats many of its runs."""
    pairs = bounds.shape[1] - 1
    found, repetitive = np.zeros(pairs), np.zeros(pairs, np.bool_)
    for pair in range(pairs):
        size = bounds[0, pair + 1] - bounds[0, pair] + bounds[1, pair + 1] - bounds[1, pair]
        bits = 1
        while 1 << bits < 2 * size:
            bits += 1
        # The two low bits of an entry say which of the texts have the run.
        table, mask = np.zeros(1 << bits, np.uint64), np.uint64((1 << bits) - 1)
        total = distinct = union = 0
        for side in range(2):
            mark = np.uint64(side + 1)
            for at in range(bounds[side, pair] + run - 1, bounds[side, pair + 1]):
                key = runs[at] & ~np.uint64(3)
                slot = key >> np.uint64(64 - bits)
                while (table[slot] != 0) & (table[slot] ^ key > 3):
                    slot = (slot + np.uint64(1)) & mask
                total += 1
                union += table[slot] == 0
                distinct += table[slot] & mark == 0
                table[slot] |= key | mark
        found[pair], repetitive[pair] = (distinct - union) / max(1, union), 3 * distinct < 2 * total
    return found, repetitive
