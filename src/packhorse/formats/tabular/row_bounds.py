"""Finding the rows of some delimited text, and whether Arrow can be trusted to read them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.formats.tabular.dialect import Dialect
from packhorse.util.arrays import Array, Ints
from packhorse.util.jit import kernel

SMALL_BYTES = 32 << 10
"""Text up to this size is read sooner by the ``csv`` module than Numba is loaded."""
_WIDEST = 1 << 17
_USUAL_ROWS = 1 << 20
"""Text that has more rows is gone through twice: first to count them."""
_TILE_BYTES = 256 << 10
"""Masks of this size stay in the processor's cache, and are not given back to the system."""


@dataclass(frozen=True)
class RowBounds:
    """The complete rows of some text, which take ``size`` bytes and so many ``lines``."""

    size: int
    lines: int
    begins: Ints
    """The line, from 0, on which each row that is not empty begins."""
    spelled: Array
    """For each column, whether a cell begins with a padding zero, a plus or a space."""


def find_rows(text: bytes, size: int, dialect: Dialect) -> RowBounds | None:
    """Find the rows in ``size`` bytes that end with a line, or return None to leave them to ``csv``.

    That is the answer for little text, for an unusual dialect, and if a quote is not around a value.
    """
    odd = dialect.spaced or b"\r" in text or text.startswith(b"\xef\xbb\xbf")
    if odd or size <= SMALL_BYTES:
        return None
    quote = -1 if dialect.quote is None else ord(dialect.quote)
    spelled = np.zeros(min(size, _WIDEST), bool)
    unquoted = size > 2 and (quote < 0 or text.find(quote) < 0)
    if unquoted and (lines := _plain_lines(text, size, ord(dialect.delimiter))):
        return RowBounds(size, lines, np.arange(lines), spelled)
    data, begins = np.frombuffer(text, np.uint8, size), np.empty(_USUAL_ROWS, np.int64)
    rows, size, lines = _find_row_starts(data, ord(dialect.delimiter), quote, begins, spelled)
    if rows > len(begins):
        _find_row_starts(
            data, ord(dialect.delimiter), quote, begins := np.empty(rows, np.int64), spelled
        )
    return None if rows < 0 else RowBounds(size, lines, begins[:rows].copy(), spelled)


def joined_line(text: bytes, rows: RowBounds, delimiter: str, width: int) -> int | None:
    """Return the line, from 0, of the first row whose quotes hold lines that could each be a row.

    Two quotes in text that was written without quoting would make one value of the rows between them.
    Commas and semicolons occur in prose, so it takes more such lines to show that.
    """
    least = 2 if delimiter in "\t|" else 10
    if width < 2 or rows.lines - len(rows.begins) < least - 1:
        return None
    if np.diff(rows.begins, append=rows.lines).max(initial=0) < least:  # No row has so many lines.
        return None
    data = np.frombuffer(text, np.uint8, rows.size)
    ends = np.flatnonzero(data == ord("\n"))
    if len(ends) != rows.lines:  # Its lines end in carriage returns.
        return None
    cells = 1 + np.diff(np.searchsorted(np.flatnonzero(data == ord(delimiter)), ends), prepend=0)
    full, blank = cells == width, np.diff(ends, prepend=-1) <= 1 + (data[ends - 1] == ord("\r"))
    joined = np.add.reduceat(full, rows.begins, dtype=int) >= least
    joined &= np.logical_and.reduceat(full | blank, rows.begins)
    return int(rows.begins[joined.argmax()]) if joined.any() else None


def _plain_lines(text: bytes, size: int, delimiter: int) -> int:
    """Count the lines, or return 0 if one may be empty or have a number after a space, + or 0.

    It is faster than ``_find_row_starts``, and spares such a table the second that Numba takes to load.
    """
    if text[0] in b"\t\n +" or (text[0] == ord("0") and text[1] >= ord("0")):
        return 0
    blanks, lines = [byte for byte in b"\t +" if byte != delimiter and byte in text], 0
    for start in range(0, size, _TILE_BYTES):
        data = np.frombuffer(text, np.uint8, min(_TILE_BYTES + 2, size - start), start)
        ends = data == ord("\n")
        lines += int(np.count_nonzero(ends[:_TILE_BYTES]))
        empty = (ends[:-1] & ends[1:]).any()
        ends |= data == delimiter
        padded = (ends[:-2] | (data[:-2] == ord("-"))) & (data[1:-1] == ord("0"))
        padded &= (data[2:] >= ord("0")) & ~ends[2:]
        if empty or padded.any() or any((ends[:-1] & (data[1:] == b)).any() for b in blanks):
            return 0
    return lines


@kernel
def _find_row_starts(
    data: Array, delimiter: int, quote: int, begins: Ints, spelled: Array
) -> tuple[int, Any, int]:
    """Find where each row begins, and count the complete rows, their bytes and their lines.

    The rows are -1 if text follows a closing quote. ``data`` ends with a newline, which stops every
    search but that for a closing quote.
    """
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
                if rows < len(begins):
                    begins[rows] = lines
                rows += 1
            line += 1
            start, lines, column = at + one, line, 0
        at += one
    return rows, np.int64(start), lines
