"""Where the rows of some delimited text are, and whether Arrow can be trusted to read them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.arrays import Array, Ints
from packhorse.jit import kernel
from packhorse.sources.tabular.dialect import Dialect

SMALL_BYTES = 32 << 10
"""Text up to this size is read sooner by the ``csv`` module than Numba is loaded."""
_WIDEST = 1 << 17


@dataclass(frozen=True)
class Rows:
    """The complete rows, which take ``size`` bytes and so many ``lines``."""

    size: int
    lines: int
    begins: Ints
    """The line, from 0, on which each row that is not empty begins."""
    spelled: Array
    """For each column, whether a cell begins with a padding zero, a plus or a space."""


def scan(text: bytes, size: int, dialect: Dialect) -> Rows | None:
    """The rows in ``size`` bytes that end with a line. None unless every quote is around a value."""
    odd = dialect.spaced or b"\r" in text or text.startswith(b"\xef\xbb\xbf")
    if odd or size <= SMALL_BYTES:
        return None
    data = np.frombuffer(text, np.uint8, size)
    quote, spelled = (
        -1 if dialect.quote is None else ord(dialect.quote),
        np.zeros(min(size, _WIDEST), bool),
    )
    unquoted = size > 2 and (quote < 0 or text.find(quote) < 0)
    if unquoted and (lines := _plain_lines(data, np.uint8(ord(dialect.delimiter)))):
        return Rows(size, lines, np.arange(lines), spelled)
    begins = np.empty(size // 2 + 1, np.int64)
    rows, size, lines = _scan(data, ord(dialect.delimiter), quote, begins, spelled)
    return None if rows < 0 else Rows(size, lines, begins[:rows].copy(), spelled)


@kernel
def _plain_lines(data: Array, delimiter: np.uint8) -> int:
    """The number of lines, or 0 if one may be empty or have a cell that is spelled.

    It has no branch, and so runs on vectors: ten times as fast as ``_scan``.
    """
    u8 = np.uint8
    lines, odd = 1, u8(data[0] in (9, 10, 32, 43) or (data[0] == 48 and data[1] >= 48))
    before, here, after = data[:-2], data[1:-1], data[2:]
    for start in range(0, len(here), 128):
        count = u8(0)
        for i in range(np.uint64(start), np.uint64(min(start + 128, len(here)))):
            a, b, c = before[i], here[i], after[i]
            begins, newline = (a == delimiter) | (a == u8(10)), b == u8(10)
            padded = (b == u8(48)) & (c >= u8(48)) & (c != delimiter) & (begins | (a == u8(45)))
            blank = (b == u8(43)) | (((b == u8(32)) | (b == u8(9))) & (b != delimiter))
            odd = u8(odd | u8(padded | (begins & blank) | (newline & (a == u8(10)))))
            count = u8(count + u8(newline))
        lines += np.int64(count)  # type: ignore[assignment]
    return 0 if odd or data[-2] == 10 else lines


@kernel
def _scan(
    data: Array, delimiter: int, quote: int, begins: Ints, spelled: Array
) -> tuple[int, Any, int]:
    """``data`` ends with a newline, which stops every search but that for a closing quote."""
    one, end = np.uint64(1), np.uint64(len(data))  # Unsigned, which spares checks of the index.
    at = start = np.uint64(0)
    rows = line = lines = column = 0
    while at < end:
        quoted = data[at] == quote
        at += np.uint64(quoted)
        first = data[at]
        digit = at + np.uint64(first == 45)
        after = data[min(digit + one, end - one)]
        padded = (data[digit] == 48) & (after >= 48) & (after != delimiter)
        blank = (first == 32) | ((first == 9) & (quoted | (delimiter != 9)))
        if padded | blank | (first == 43):
            spelled[min(column, len(spelled) - 1)] = True
        while quoted:
            while at < end and data[at] != quote:
                line += data[at] == 10
                at += one
            if at == end:
                return rows, np.int64(start), lines
            at += one
            quoted = data[at] == quote
            if not quoted and data[at] != delimiter and data[at] != 10:
                return -1, 0, 0
            at += np.uint64(quoted)
        while data[at] != delimiter and data[at] != 10:
            at += one
        column += 1
        if data[at] == 10:
            if at > start:
                begins[rows] = lines
                rows += 1
            line += 1
            start, lines, column = at + one, line, 0
        at += one
    return rows, np.int64(start), lines
