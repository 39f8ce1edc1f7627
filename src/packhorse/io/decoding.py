"""Turning a text file, however it was saved, into clean UTF-8 that is cut into whole records."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from packhorse.errors import DataError
from packhorse.io.file import File, open_stream, unreadable
from packhorse.messages import byte_size, printable

BLOCK_BYTES = 1 << 20

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Decoding:
    """How the bytes of a file become text."""

    encoding: str | None
    keep_line_ends: bool
    max_row_bytes: int

    @property
    def key(self) -> str:
        """The options as text for cache keys. It is stored, and does not follow a rename."""
        return (
            f"Decoding(encoding={self.encoding!r}, keep_line_ends={self.keep_line_ends!r}, "
            f"max_row_bytes={self.max_row_bytes!r})"
        )


@dataclass(frozen=True)
class Records:
    """Consecutive records of a file, without their separators. They may not be valid UTF-8."""

    records: list[bytes]
    line: int
    """The line on which the first record begins, counted from 1."""
    size: int
    done: int
    """How many bytes of the file, as it lies on the disk, have been read."""


class TextBuffer:
    """Text that has been read, and is not yet cut into rows. A row may have ``limit`` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.keep(b"")

    def add(self, chunk: bytes) -> bool:
        """Append a chunk, and return whether it is time to cut.

        A long row must double in size before it is searched again, which keeps the cost linear.
        """
        self._chunks.append(chunk)
        self.size += len(chunk)
        return self.size >= 2 * self._searched or self.size > self._limit

    def take(self) -> bytes:
        """Return all the text, and empty the buffer."""
        text = b"".join(self._chunks)
        self.keep(b"")
        return text

    def keep(self, rest: bytes) -> None:
        """Begin again with what is left after the last whole row."""
        self._chunks, self.size, self._searched = [rest] if rest else [], len(rest), len(rest)


def read_records(
    file: File,
    chunks: Iterator[tuple[bytes, int]],
    limit: int,
    split: Callable[[bytes], list[bytes]] | None,
) -> Iterator[Records]:
    """Yield a file's records, a block at a time. ``split`` cuts from the left; None makes one."""
    line, buffer, done = 1, TextBuffer(limit), 0
    if split is None and file.compression is None and file.size > limit:
        raise _too_long(file, line, limit)
    for chunk, done in chunks:
        if buffer.add(chunk) and split is not None and done < file.size:
            text = buffer.take()
            *records, rest = split(text)
            size = len(text) - len(rest)
            lines = _line_ends(text, size)
            buffer.keep(rest)
            _check_sizes(file, text, records, line, limit)
            del chunk, text  # A stream waits below, in each of its open shards.
            if records:
                yield Records(records, line, size, done)
                line += lines
        if buffer.size > limit and (split is None or done < file.size):
            raise _too_long(file, line, limit)
    text = buffer.take()
    records = split(text) if split else [text]
    _check_sizes(file, text, records, line, limit)
    yield Records(records, line, len(text), done)


def _line_ends(text: bytes, stop: int) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8, stop) == 10))


def _check_sizes(file: File, text: bytes, records: list[bytes], line: int, limit: int) -> None:
    if len(text) > limit and max(map(len, records), default=0) > limit:
        long = next(record for record in records if len(record) > limit)
        raise _too_long(file, line + _line_ends(text, max(0, text.find(long))), limit)


def _too_long(file: File, line: int, limit: int) -> DataError:
    return DataError(
        f"{printable(file.name)}, from line {line:,}: a row may have at most {byte_size(limit)}. "
        'Cut text into rows with rows="line", rows="paragraph" or separator=, or raise '
        "max_row_bytes=."
    )


def chunks_of(file: File, decoding: Decoding) -> Iterator[tuple[bytes, int]]:
    """Yield a file's text as chunks of UTF-8, each with how many of the file's bytes are read.

    The text has no byte-order mark, and has plain line ends unless ``decoding`` keeps them.
    """
    with open_stream(file) as (stream, tell):
        chunk = stream.read(max(BLOCK_BYTES, 4096))
        encoding = _encoding(file, chunk, decoding.encoding)
        if encoding == "utf-8":
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
        decoder = None if encoding == "utf-8" else _Recoder(file, encoding)
        pending_cr = b""
        while chunk:
            following = stream.read(BLOCK_BYTES)
            if decoder is not None:
                chunk = decoder.recode(chunk, final=not following)
            if not decoding.keep_line_ends and (pending_cr or b"\r" in chunk):
                chunk = pending_cr + chunk
                pending_cr = b"\r" if following and chunk.endswith(b"\r") else b""
                chunk = chunk.removesuffix(pending_cr).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield chunk, min(tell(), file.size - 1) if following else file.size
            chunk = following


def encoding_of(file: File, decoding: Decoding) -> str:
    """Return the encoding in which a file is read."""
    with open_stream(file) as (stream, _):
        return _encoding(file, stream.read(4096), decoding.encoding)


def _encoding(file: File, start: bytes, declared: str | None) -> str:
    """Choose the encoding by a byte-order mark, or else the declared one, or else UTF-8."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    if declared is not None:
        return declared
    if start.count(0, 0, 4096) > max(2, min(len(start), 4096) // 20):  # They are valid in UTF-8.
        raise not_text(file, 1 + start.count(b"\n", 0, start.index(0)), 0, "UTF-8")
    return "utf-8"


class _Recoder:
    """Turns another encoding into UTF-8, chunk by chunk."""

    def __init__(self, file: File, encoding: str) -> None:
        self._file = file
        self._encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._line = 1

    def recode(self, chunk: bytes, final: bool) -> bytes:
        """Return the next chunk as UTF-8. ``final`` says that no more follows."""
        try:
            text = self._decoder.decode(chunk, final)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(
                error.encoding.replace("charmap", "latin-1"), "replace"
            )
            raise not_text(
                self._file,
                self._line + before.count("\n"),
                error.object[error.start],
                self._encoding,
            ) from None
        except UnicodeError as error:
            raise unreadable(self._file.name, error) from None
        self._line += text.count("\n")
        return text.encode(errors="surrogatepass")


def decode_record(file: File, record: bytes, line: int) -> str:
    """Decode a record that begins on ``line``, or raise an error that says where it is not UTF-8."""
    try:
        return record.decode()
    except UnicodeDecodeError as error:
        line += record.count(b"\n", 0, error.start)
        raise not_text(file, line, record[error.start], "UTF-8") from None


def not_text(file: File, line: int, byte: int, encoding: str) -> DataError:
    """Return the error for a byte that does not belong to the encoding."""
    return DataError(
        f"{printable(file.name)}, line {line:,}: expected {encoding} text, found the byte "
        f"0x{byte:02X}. Pass the file's encoding as encoding=."
    )
