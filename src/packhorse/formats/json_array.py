"""Cutting a file that is one JSON array into its items, without holding it in memory."""

from collections.abc import Iterator

import numpy as np

from packhorse.errors import DataError
from packhorse.io.decoding import TextBuffer
from packhorse.io.file import File
from packhorse.messages import byte_size, printable, show
from packhorse.util.arrays import Array, Ints
from packhorse.util.jit import kernel

_OPENING, _EXPECTING, _AFTER, _CLOSED = range(4)


def items_of(
    file: File, chunks: Iterator[tuple[bytes, int]], limit: int
) -> Iterator[tuple[list[bytes], Ints, int]]:
    """Yield runs of the array's objects, the line on which each begins, and the bytes read so far."""
    uncut, line, state = TextBuffer(limit), 1, _OPENING
    for chunk, done in chunks:
        if not uncut.add(chunk) and done < file.size:
            continue
        text = uncut.take()
        data = np.frombuffer(text, np.uint8)
        spans, stop, state, wrong = _find_objects(data, state, text.count(b"}"))
        if (long := spans[spans[:, 1] - spans[:, 0] > limit]).size:
            raise _too_long(file, line + text.count(b"\n", 0, long[0, 0]), limit)
        newlines = np.flatnonzero(data[:stop] == 10)
        items = list(map(text.__getitem__, map(slice, *spans.T.tolist())))
        yield items, line + np.searchsorted(newlines, spans[:, 0]), done
        uncut.keep(text[stop:])
        line += len(newlines)
        place = f"{printable(file.name)}, line {line:,}"
        if wrong:
            found = show(text[stop : stop + 40].decode(errors="replace").partition("\n")[0])
            expected = {_AFTER: "a comma", _CLOSED: "the end of the file"}.get(state, "an object")
            raise DataError(
                f"{place}: expected {expected}, found {found}. A file must be one array of JSON "
                'objects, as in [{"text": "..."}], or have one object on each line.'
            )
        if uncut.size > limit:
            raise _too_long(file, line, limit)
    if state != _CLOSED:
        raise DataError(
            f"{printable(file.name)}, line {line:,}: the file ends before its array does. "
            "It may have been cut short; copy it again."
        )


def _too_long(file: File, line: int, limit: int) -> DataError:
    return DataError(
        f"{printable(file.name)}, line {line:,}: a row may have at most {byte_size(limit)}. "
        "Raise max_row_bytes=."
    )


@kernel
def _find_objects(data: Array, state: int, braces: int) -> tuple[Ints, int, int, bool]:
    """Find the spans of the whole objects in some text, of which there are at most ``braces``.

    Return them, where the search stopped, its state there, and whether the byte there is wrong.
    """
    spans = np.empty((braces, 2), np.int64)
    items = depth = start = 0
    quoted = escaped = False
    for at in range(len(data)):
        byte = data[at]
        if quoted:
            quoted, escaped = escaped or byte != 34, not escaped and byte == 92
        elif depth:
            quoted = byte == 34
            depth += (byte == 123) - (byte == 125)
            if not depth:
                spans[items, 0], spans[items, 1] = start, at + 1
                items, state = items + 1, _AFTER
        elif byte == 123 and state == _EXPECTING:
            depth, start = 1, at
        elif (byte == 91 and state == _OPENING) or (byte == 44 and state == _AFTER):
            state = _EXPECTING
        elif byte == 93 and state in (_EXPECTING, _AFTER):
            state = _CLOSED
        elif byte not in (9, 10, 13, 32):
            return spans[:items], at, state, True
    return spans[:items], start if depth else len(data), state, False
