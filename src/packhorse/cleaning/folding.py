"""Texts as arrays of code points, in which spellings that a reader takes for the same are the same.

Folding is NFKD in lower case, without accents and other combining marks, joiners and invisible
characters. Digits become ASCII, the Arabic forms of letters the Persian ones, and each run of white
space one space. A character folds the same wherever it stands, so a part of a text stays a part.
"""

import functools
import unicodedata
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from packhorse.cleaning.value_hashes import CHANGING, text_bytes
from packhorse.plan.keys import Words
from packhorse.store import revisions
from packhorse.util.arrays import Array, Ints, read_only
from packhorse.util.jit import kernel

RULES = (revisions.CLEANING, unicodedata.unidata_version)
"""What stands for the rules of comparing texts in a cache key."""
CODE_POINTS = 0x110000
_PIECE_BYTES = 1 << 17
"""How much text is folded at once. What is made of so much stays in the processor's cache."""
_VARIANTS = {
    0x00: " ",
    0x131: "i",  # The capital of a dotless i is I.
    0x640: "",  # Tatweel only stretches a word.
    0x643: "\u06a9",
    0x649: "\u06cc",
    0x64A: "\u06cc",
    0x6C1: "\u0647",
    0x6D5: "\u0647",
    0x9CE: "\u09a4",  # Khanda ta is also written as ta, a hasanta and a joiner.
    **dict.fromkeys(range(0xFE00, 0xFE10), ""),  # Variation selectors.
}


def _folded(character: str) -> str:
    """Return what one character folds to."""
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(
        " " if part.isspace() else str(int(part)) if part.isdecimal() else part
        for part in parts.translate(_VARIANTS)
        if not unicodedata.combining(part) and unicodedata.category(part) != "Cf"
    )


@functools.cache
def _table() -> Words:
    """Return what each code point folds to: up to three others, in 21 bits each."""
    table = np.arange(CODE_POINTS, dtype=np.uint64)
    table[0xE0000:0xE01F0] = 0  # Tags, and more variation selectors.
    for character in map(chr, chain(*CHANGING)):
        kind, same = unicodedata.category(character), unicodedata.is_normalized("NFKD", character)
        if same and kind in ("Lo", "Cn", "Co") and ord(character) not in _VARIANTS:
            continue
        # The few that stand for whole words stay as they are.
        if len(parts := _folded(character)) <= 3:
            table[ord(character)] = sum(ord(part) << 21 * at for at, part in enumerate(parts))
    return table


def fold(texts: pa.Array) -> tuple[Array, Ints]:
    """Return the folded code points of some texts, and the bounds of each text among them.

    >>> codes, bounds = fold(pa.array([" Ça\\n va ", None, "৪২"], pa.large_string()))
    >>> "".join(map(chr, codes)), bounds.tolist()
    ('ca va42', [0, 5, 5, 7])
    """
    data, bounds = text_bytes(texts.fill_null("") if texts.null_count else texts)
    return _fold(read_only(data), bounds, _table())


def in_pieces(texts: pa.Array) -> Iterator[slice]:
    """Cut texts into runs that are small enough to fold at once. There is at least one."""
    bounds = text_bytes(texts)[1]
    cuts = np.searchsorted(bounds[:-1], np.arange(_PIECE_BYTES, bounds[-1], _PIECE_BYTES))
    starts = np.unique(np.append(cuts[cuts < len(texts)], 0)).tolist()
    return map(slice, starts, [*starts[1:], len(texts)])


@kernel
def _fold(data: Array, bounds: Ints, table: Words) -> tuple[Array, Ints]:
    # No character folds to more than three for two bytes, unless its bytes are damaged.
    codes, ends = np.empty(3 * len(data) + 1, np.uint32), np.zeros(len(bounds), np.int64)
    zero, one, space, size = np.uint64(0), np.uint64(1), np.uint64(32), np.uint64(0)
    for row in range(len(bounds) - 1):
        at, end = np.uint64(bounds[row]), np.uint64(bounds[row + 1])
        first, spaced = size, True
        while at < end:
            code = np.uint64(data[at])
            at += one
            if code >= 0xC0:
                more = 1 if code < 0xE0 else 2 if code < 0xF0 else 3
                code &= np.uint64(0x3F >> more)
                for _ in range(more):
                    if at < end:
                        code = code << np.uint64(6) | np.uint64(data[at] & 0x3F)
                        at += one
                code = min(code, np.uint64(CODE_POINTS - 1))
            parts = table[code]
            while parts != zero:
                part = parts & np.uint64(0x1FFFFF)
                codes[size] = part
                size += np.uint64(not (spaced & (part == space)))
                parts, spaced = parts >> np.uint64(21), part == space
        size -= np.uint64(spaced & (size > first))
        ends[row + 1] = size
    return codes[: ends[-1]], ends
