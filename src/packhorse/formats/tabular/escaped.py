"""The CSV that ``.save()`` writes: safe to open in a spreadsheet, and read back without a guess.

Text is always in quotes, and a missing value is an empty cell without them. Text that a spreadsheet
would run or convert has an apostrophe before it, and so has text that begins with one.

Apostrophes in other people's files must stay, so such a file has a mark that no reader shows. It has a
byte-order mark, its names are all in quotes, and its header ends in CRLF while its rows end in LF.
"""

import codecs
import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from packhorse.errors import DataError
from packhorse.formats.base import Block, ParsedBlock
from packhorse.formats.tabular.header import check_width
from packhorse.io.decoding import Decoding, TextBuffer, chunks_of, decode_record
from packhorse.io.file import File, head_of, open_stream
from packhorse.messages import byte_size, printable
from packhorse.store.layout import bytes_in, single
from packhorse.util.arrays import Ints

_TEXT = pa.large_string()
_MONTH = (
    "(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec"
    "|january|february|march|april|june|july|august|september|october|november|december)"
)
_FIGURES = rf"([^\pL]|{_MONTH}|[ap]m?)*"
_NOT_LEFT_AS_TEXT = "(?i)^(" + "|".join([
    r"['\t\r\n]",
    r"[\s\pZ\pC]*[-=+@－＝＋＠]",  # A formula.
    rf"{_FIGURES}\pN({_FIGURES}|[^\pL]*[et][^\pL]*\pNz?\s*)$",  # A number, an amount, a date or a time.
    r"\s*(true|false|inf|nan|#n/a|#[a-z/0]+[!?])\s*$",
]) + ")"  # fmt: skip
_SPELLINGS = {
    pa.int64(): r"^-?(0|[1-9]\d*)$",
    pa.float64(): r"^(-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?|inf|nan)$",
    pa.bool_(): "^(true|false)$",
}
_NAME = r'"((?:[^"]++|"")*+)"'
_HEADER = re.compile(rf"{_NAME}(?:(?P<delimiter>[,\t]){_NAME})*\r\n")


def header_of(names: list[str], delimiter: str) -> bytes:
    """Return what a file with these columns begins with."""
    cells = _cells_of(pa.array(names, _TEXT)).to_pylist()
    return codecs.BOM_UTF8 + delimiter.join(cells).encode() + b"\r\n"


def lines_of(table: pa.Table, delimiter: str) -> memoryview:
    """Return the rows of a table of text, numbers and truth values as the lines of a file."""
    cells = [_cells_of(single(column)).fill_null("") for column in table.columns]
    return bytes_in(_joined(_joined(*cells, between=delimiter), "\n")).data


def _joined(*parts: pa.Array | str, between: str = "") -> pa.Array:
    texts = (pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in parts)
    return pc.binary_join_element_wise(*texts, pa.scalar(between, _TEXT))


def _cells_of(values: pa.Array) -> pa.Array:
    if pa.types.is_floating(values.type):
        cells = values.cast(pa.float64()).cast(_TEXT)
        cells = pc.if_else(pc.match_substring_regex(cells, r"^-?\d+$"), _joined(cells, ".0"), cells)
        return pc.replace_substring(cells, "-inf", "-1e999")  # A word after a minus is a formula.
    if values.type != _TEXT:
        return values.cast(_TEXT)
    risky = pc.match_substring_regex(values, _NOT_LEFT_AS_TEXT)
    opening = pc.if_else(risky, pa.scalar("\"'", _TEXT), pa.scalar('"', _TEXT))
    return _joined(opening, pc.replace_substring(values, '"', '""'), '"')


def unescaped(cells: pa.Array) -> pa.Array:
    """Return cells as the text that they were written from."""
    marked = pc.starts_with(cells, "'")
    return (
        pc.if_else(marked, pc.utf8_slice_codeunits(cells, 1), cells) if marked.true_count else cells
    )


def typed(cells: pa.Array) -> pa.Array:
    """Return cells as their values. Text gets the type ``string``, which tells it from cells."""
    if cells.null_count == len(cells):
        return pa.nulls(len(cells))
    for kind, spelling in _SPELLINGS.items():
        matches = (pc.match_substring_regex(some, spelling) for some in (cells[:32], cells))
        if not any(each.false_count for each in matches):
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(kind)
            break
    return unescaped(cells).cast(pa.string())


def open_escaped(file: File, decoding: Decoding) -> tuple[str, Iterator[Block]] | None:
    """Return a file's delimiter and its blocks of cells, or None if it lacks the mark."""
    if not _head(file).startswith(codecs.BOM_UTF8 + b'"'):
        return None
    runs = _whole_rows(file, replace(decoding, keep_line_ends=True))
    text, ends = b"", np.empty(0, np.int64)
    try:
        while len(ends) < 2:
            more, done = next(runs)
            ends = _row_ends(text := text + more)[0]
    except (StopIteration, DataError):
        return None
    start = int(ends[0]) + 1
    header = _HEADER.fullmatch(decode_record(file, text[:start], 1))
    if header is None or text[ends[1] - 1] == ord("\r"):
        return None
    cells = [name.replace('""', '"') for name in re.findall(_NAME, header[0])]
    check_width(file.name, len(cells))
    names, delimiter = unescaped(pa.array(cells, _TEXT)).to_pylist(), header["delimiter"] or ","
    if len(set(names)) < len(names):
        return None

    def blocks() -> Iterator[Block]:
        line = 1 + text.count(b"\n", 0, start)
        for rows, reached in chain([(text[start:], done)], runs):
            yield Block(len(rows), reached, partial(_parse, file, rows, line, names, delimiter))
            line += rows.count(b"\n")

    return delimiter, blocks()


def _head(file: File) -> bytes:
    if file.compression is None:
        return head_of(file)
    with open_stream(file) as (stream, _):
        return stream.read(4)


def _row_ends(text: bytes) -> tuple[Ints, Ints]:
    """Return the newlines that are outside quotes: where each is, and which of all newlines it is."""
    data = np.frombuffer(text, np.uint8)
    newlines, quotes = np.flatnonzero(data == ord("\n")), np.flatnonzero(data == ord('"'))
    outside = np.flatnonzero(np.searchsorted(quotes, newlines) % 2 == 0)
    return newlines[outside], outside


def _whole_rows(file: File, decoding: Decoding) -> Iterator[tuple[bytes, int]]:
    """Yield a file's text in runs of whole rows, each with how many of its bytes have been read."""
    uncut = TextBuffer(limit := decoding.max_row_bytes)
    for chunk, done in chunks_of(file, decoding):
        if uncut.add(chunk):
            size = int(_row_ends(text := uncut.take())[0].max(initial=-1)) + 1
            uncut.keep(text[size:])
            if size:
                yield text[:size], done
        if uncut.size > limit:
            raise DataError(
                f"{printable(file.name)}: a row may have at most {byte_size(limit)}. Close its "
                "quote, or raise max_row_bytes=."
            )
    if rest := uncut.take():
        if rest.count(b'"') % 2:
            raise DataError(f"{printable(file.name)}: its last quote is never closed. Mend it.")
        yield rest if rest.endswith(b"\n") else rest + b"\r\n", file.size


def _parse(file: File, text: bytes, line: int, names: list[str], delimiter: str) -> ParsedBlock:
    """Parse whole rows that begin on ``line`` into cells. One that is empty and unquoted is null."""
    ends, numbers = _row_ends(text)
    filled = np.diff(ends, prepend=-1) > 1 + (np.frombuffer(text, np.uint8)[ends - 1] == ord("\r"))
    lines = line + np.append(0, numbers + 1)[:-1][filled]
    if not len(lines):
        return ParsedBlock(pa.table(dict.fromkeys(names, pa.array([], _TEXT))), lines)
    try:
        table = csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            csv.ParseOptions(delimiter=delimiter),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, _TEXT),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        if len(table) == len(lines):
            return ParsedBlock(table, lines)
        cause = "a quote is not around a whole value"
    except pa.ArrowInvalid as error:
        cause = str(error)[:200]
    raise DataError(
        f"{printable(file.name)}, in the rows from line {line:,} on: {printable(cause)}. The file "
        "has been changed since it was saved. Mend it, or save it again."
    )
