"""Line numbers of a whole JSON Lines file, from those of a span, which counts from its own start."""

import re
from collections.abc import Callable
from dataclasses import replace

from packhorse.formats.jsonl import JsonLines
from packhorse.io.decoding import chunks_of
from packhorse.io.file import File
from packhorse.messages import printable

_TAIL_BYTES = 64 << 10


def lines_in(format: JsonLines, span: File, last_row: int) -> int:
    """Count the lines that begin in a span, given the line of its last row, or 0 if it has none.

    Only blank lines follow that row, so the end of the span is usually all that is read again.
    """
    assert span.span is not None
    start, stop = span.span
    if format.dialect(replace(span, span=None)) != {"encoding": "utf-8", "layout": "lines"}:
        return 0  # The first span has the whole file.
    tail = _TAIL_BYTES
    while last_row and tail < stop - start:
        chunks = chunks_of(replace(span, span=(stop - tail, stop)), format.decoding)
        text = b"".join(chunk for chunk, _ in chunks)
        if filled := text.rstrip():
            return last_row - 1 + text.count(b"\n", len(filled))
        tail *= 16
    return _line_ends(format, span)


def lines_before(format: JsonLines, span: File) -> int:
    """Count the lines that a file has before a span. This reads them all."""
    assert span.span is not None
    return _line_ends(format, replace(span, span=(0, span.span[0])))


def _line_ends(format: JsonLines, span: File) -> int:
    return sum(chunk.count(b"\n") for chunk, _ in chunks_of(span, format.decoding))


def renumber_message(message: str, format: JsonLines, span: File, before: Callable[[], int]) -> str:
    """Make a message about a span name the whole file, and a line of that file.

    ``before`` gives the number of lines before the span. It is called only if a line is named.
    """
    span_name, file_name = printable(format.shard_name(span)), printable(span.name)
    if span_name == file_name:
        return message

    def place(found: re.Match[str]) -> str:
        if found[1] is None:
            return file_name
        return f"{file_name}{found[1]}{before() + int(found[2].replace(',', '')):,}"

    pattern = re.escape(span_name) + r"(?:(, (?:from )?line )(\d+(?:,\d{3})*))?"
    return re.sub(pattern, place, message, count=1)
