"""Finding the characters of a text that are new, so that ``tokenizers`` is asked once about each.

Each library knows another version of Unicode, so only ``tokenizers`` can say what it takes for a digit.
"""

from collections.abc import Callable

import numpy as np

from packhorse.util.arrays import Array, Ints
from packhorse.util.jit import kernel

CODE_POINTS = 0x110000


class CharacterTable:
    """Holds a number from 1 to 255 for each character that has been met, which ``judge`` gives."""

    def __init__(self, judge: Callable[[list[str]], list[int]]) -> None:
        self._judge = judge
        self._kinds = np.zeros(CODE_POINTS, np.uint8)
        self._kinds[:128] = judge(list(map(chr, range(128))))

    def __call__(self, data: Array) -> Array:
        """Return for each byte of some UTF-8 the number of the character that it begins, or else 0."""
        if new := new_characters(data, self._kinds):
            self._kinds[new] = self._judge(list(map(chr, new)))
        return _look_up(data, self._kinds)


def new_characters(data: Array, known: Array) -> list[int]:
    """Return the code points beyond ASCII in some valid UTF-8 for which ``known`` has 0."""
    return sorted(_find_characters(data, known).tolist())


@kernel
def _look_up(data: Array, kinds: Array) -> Array:
    found = np.zeros(len(data), np.uint8)
    for at in range(len(data)):
        lead = np.int64(data[at])
        if lead < 0x80:
            found[at] = kinds[lead]
        elif lead >= 0xC0:
            more = 1 if lead < 0xE0 else 2 if lead < 0xF0 else 3
            code = lead & (0x3F >> more)
            for after in range(at + 1, min(at + 1 + more, len(data))):
                code = (code << 6) | (data[after] & 0x3F)
            found[at] = kinds[code] if code < len(kinds) else 0
    return found


@kernel
def _find_characters(data: Array, known: Array) -> Ints:
    found, count = np.empty(min(len(data), len(known)), np.int64), 0
    listed = np.zeros(len(known) // 8 + 1, np.uint8)
    for start in range(0, len(data), 64):
        block = data[start : start + 64]
        bits = np.uint8(0)
        for i in range(len(block)):
            bits = np.uint8(bits | block[i])
        if bits < 0x80:
            continue
        for at in range(start, start + len(block)):
            lead = np.int64(data[at])
            if lead >= 0xC0:
                more = 1 if lead < 0xE0 else 2 if lead < 0xF0 else 3
                code = lead & (0x3F >> more)
                for after in range(at + 1, min(at + 1 + more, len(data))):
                    code = (code << 6) | (data[after] & 0x3F)
                if (
                    code < len(known)
                    and not known[code]
                    and not listed[code >> 3] >> (code & 7) & 1
                ):
                    listed[code >> 3] |= 1 << (code & 7)
                    found[count] = code
                    count += 1
    return found[:count]
