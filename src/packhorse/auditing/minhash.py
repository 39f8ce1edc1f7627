"""Texts that are nearly the same, by MinHash over runs of five characters.

A signature keeps one byte of each of 120 minima. Texts that share one of its 20 bands are compared,
which finds 92% of pairs whose Jaccard similarity is 0.7, and all but 0.2% of those at 0.8.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.arrays import Array, Ints
from packhorse.auditing.keys import spans
from packhorse.jit import kernel
from packhorse.plan.keys import words

_BANDS, _BAND = 20, 6
WIDTH = _BANDS * _BAND
SHORTEST, LONGEST = 30, 20_000
"""Texts with fewer characters get no signature, and only so many of a longer one count."""
_KEYS = (words(3, 2 * WIDTH).astype(np.uint32) | np.uint32(1)).reshape(2, WIDTH)
_NEIGHBOURS = 4


def signatures(texts: pa.Array) -> tuple[Ints, Array]:
    """Which texts are long enough, and their signatures. Case and spacing do not count."""
    texts = pc.utf8_lower(pc.utf8_slice_codeunits(texts.fill_null(""), 0, LONGEST))
    rows = np.flatnonzero(pc.utf8_length(texts).to_numpy() >= SHORTEST)
    return rows, _sign(*spans(texts), rows, _KEYS[0], _KEYS[1])


def nearest(signed: Array, threshold: float) -> Ints:
    """For each signature, the first one before it that was found to be as similar, or itself."""
    found = np.arange(len(signed))
    least = int(np.ceil(WIDTH * (threshold + (1 - threshold) / 256)))  # Bytes agree by chance too.
    keys = np.zeros((len(signed), 8), np.uint8)
    for band in range(_BANDS):
        keys[:, :_BAND] = signed[:, band * _BAND : (band + 1) * _BAND]
        flat = keys.view(np.uint64)[:, 0]
        _compare(signed, flat, np.argsort(flat, kind="stable"), least, found)
    return found


@kernel
def _sign(data: Array, bounds: Ints, rows: Ints, factors: Array, terms: Array) -> Array:
    signed = np.empty((len(rows), WIDTH), np.uint8)
    least = np.empty(WIDTH, np.uint32)
    for number in range(len(rows)):
        text = data[bounds[rows[number]] : bounds[rows[number] + 1]]
        least[:] = 0xFFFFFFFF
        window = code = np.uint64(0)
        seen, spaced = 0, True
        for at in range(len(text)):
            code = code * np.uint64(67) + np.uint64(max(text[at], 32))
            if at + 1 < len(text) and text[at + 1] & 0xC0 == 0x80:
                continue
            blank = code == 32
            if not (blank and spaced):
                # Twelve bits for each of the last five characters.
                window = (window << np.uint64(12) | code % np.uint64(4093)) & np.uint64(2**60 - 1)
                seen += 1
                if seen >= 5:
                    mixed = window * np.uint64(0x9E3779B97F4A7C15)
                    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
                    shingle = np.uint32(mixed >> np.uint64(32))
                    for i in range(WIDTH):
                        least[i] = min(least[i], np.uint32(shingle * factors[i] + terms[i]))
            code, spaced = np.uint64(0), blank
        for i in range(WIDTH):
            signed[number, i] = np.uint32(least[i] * np.uint32(0x85EBCA6B)) >> np.uint32(24)
    return signed


@kernel
def _compare(signed: Array, keys: Array, order: Ints, least: int, found: Ints) -> None:
    """Each is compared with the first few of its bucket and the last few before it, not with all."""
    first = 0
    for at in range(len(order)):
        row = order[at]
        if keys[row] != keys[order[first]]:
            first = at
        for turn in range(min(at - first, 2 * _NEIGHBOURS)):
            other = order[first + turn if turn < _NEIGHBOURS else at - 1 - (turn - _NEIGHBOURS)]
            if other < found[row]:
                same = 0
                for i in range(WIDTH):
                    same += signed[row, i] == signed[other, i]
                if same >= least:
                    found[row] = other
