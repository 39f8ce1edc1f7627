"""Finding texts that are nearly the same, by MinHash over runs of five characters.

A signature keeps one byte of each of 120 minima. Texts that share one of its 20 bands are compared,
which finds 92% of pairs whose Jaccard similarity is 0.7, and all but 0.2% of those at 0.8.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.auditing.value_hashes import bounds_of, text_bytes
from packhorse.plan.keys import words
from packhorse.util.arrays import Array, Ints
from packhorse.util.background import on_cores
from packhorse.util.jit import kernel

_BANDS, _BAND = 20, 6
WIDTH = _BANDS * _BAND
SHORTEST, LONGEST = 30, 20_000
"""Texts with fewer characters get no signature, and only so many of a longer one count."""
_KEYS = (words(3, 2 * WIDTH).astype(np.uint32) | np.uint32(1)).reshape(2, WIDTH)
_NEIGHBOURS = 4


def signatures(texts: pa.Array) -> tuple[Ints, Array]:
    """Return which texts are long enough, and their signatures. Case and spacing do not count."""
    texts = texts.fill_null("")
    if np.diff(bounds_of(texts)).max(initial=0) > LONGEST:
        texts = pc.utf8_slice_codeunits(texts, 0, LONGEST)
    texts = pc.utf8_lower(texts)
    rows = np.flatnonzero(pc.utf8_length(texts).to_numpy() >= SHORTEST)
    data, bounds = text_bytes(texts)
    parts = on_cores(lambda a, b: _sign(data, bounds, rows[a:b], _KEYS[0], _KEYS[1]), len(rows))
    return rows, np.concatenate(parts)


def nearest(signed: Array, threshold: float) -> Ints:
    """Return for each signature the first earlier one that is found to be so similar, or itself."""
    found = np.arange(len(signed))
    least = int(np.ceil(WIDTH * (threshold + (1 - threshold) / 256)))  # Bytes agree by chance too.
    for band in range(_BANDS):
        _compare(signed, band, least, found)
    return found


@kernel
def _sign(data: Array, bounds: Ints, rows: Ints, factors: Array, terms: Array) -> Array:
    signed = np.empty((len(rows), WIDTH), np.uint8)
    least = np.empty(WIDTH, np.uint32)
    shingles = np.empty(4 * LONGEST, np.uint32)
    for number in range(len(rows)):
        text = data[bounds[rows[number]] : bounds[rows[number] + 1]][: 4 * LONGEST]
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
                mixed = window * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
                shingles[seen] = np.uint32(mixed >> np.uint64(32))
                seen += 1
            code, spaced = np.uint64(0), blank
        least[:] = 0xFFFFFFFF
        # Four at a time, so that the minima are stored less often. The first four are not yet runs.
        for at in range(4, seen, 4):
            a, b = shingles[at], shingles[min(at + 1, seen - 1)]
            c, d = shingles[min(at + 2, seen - 1)], shingles[min(at + 3, seen - 1)]
            for i in range(WIDTH):
                factor, term = factors[i], terms[i]
                first = min(np.uint32(a * factor + term), np.uint32(b * factor + term))
                second = min(np.uint32(c * factor + term), np.uint32(d * factor + term))
                least[i] = min(least[i], first, second)
        for i in range(WIDTH):
            signed[number, i] = np.uint32(least[i] * np.uint32(0x85EBCA6B)) >> np.uint32(24)
    return signed


@kernel
def _compare(signed: Array, band: int, least: int, found: Ints) -> None:
    """Lower ``found`` for the signatures that share one band and agree in ``least`` bytes.

    Each is compared with the first few of its bucket and the last few before it, not with all.
    """
    bits = 1
    while 1 << bits < 2 * len(signed):
        bits += 1
    # A hash table of each bucket's first row. A bucket is a ring, so its last is before its first.
    firsts, keys = np.full(1 << bits, -1, np.int64), np.zeros(len(signed), np.uint64)
    before, after = np.arange(len(signed)), np.arange(len(signed))
    for row in range(len(signed)):
        for at in range(_BAND):
            keys[row] |= np.uint64(signed[row, band * _BAND + at]) << np.uint64(8 * at)
    for row in range(len(signed)):
        slot = np.int64(keys[row] * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
        while firsts[slot] >= 0 and keys[firsts[slot]] != keys[row]:
            slot = (slot + 1) % len(firsts)
        if firsts[slot] < 0:
            firsts[slot] = row
            continue
        first, last = firsts[slot], before[firsts[slot]]
        for other, links in ((first, after), (last, before)):
            for _ in range(_NEIGHBOURS):
                if other < found[row]:
                    same = np.uint8(0)
                    for i in range(WIDTH):
                        same = np.uint8(same + (signed[row, i] == signed[other, i]))
                    if same >= least:
                        found[row] = other
                other = links[other]
        before[row], after[row], after[last], before[first] = last, first, row, row
