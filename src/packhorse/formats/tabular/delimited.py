"""Cutting CSV and TSV into cells.

Arrow reads a block whose quotes are regular and whose rows have one width. It would pass over a
stray quote, and it gives no line numbers, so any other block goes to the strict ``csv`` module.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from packhorse.errors import DataError
from packhorse.formats.base import Block, ParsedBlock
from packhorse.formats.tabular.cells import is_exact
from packhorse.formats.tabular.dialect import Dialect, check_first_line, records_of, sniff
from packhorse.formats.tabular.escaped import open_escaped
from packhorse.formats.tabular.grid import GridReader, NumberHints, columns_of, tidy
from packhorse.formats.tabular.header import ExtraRows, Header, Record, TableLayout, find_layout
from packhorse.formats.tabular.row_bounds import RowBounds, find_rows, joined_line
from packhorse.io.decoding import Decoding, TextBuffer, chunks_of, decode_record, encoding_of
from packhorse.io.file import File
from packhorse.messages import byte_size, printable
from packhorse.store.layout import single

_SAMPLE_BYTES, _LONGEST_SAMPLE = 256 << 10, 16 << 20
_SAMPLE_ROWS = 3
_LINE_END = re.compile(rb"\r\n?|\n")


@dataclass(frozen=True)
class Delimited(GridReader):
    """The reader of the cells of CSV and TSV.

    ``delimiter`` is None and ``quote`` is "auto" where they are to be found.
    """

    decoding: Decoding
    delimiter: str | None
    quote: str | None
    header: Header
    extra: ExtraRows
    markers: frozenset[str]

    unit = "line"

    @property
    def key(self) -> str:
        return (
            f"Delimited(decoding={self.decoding.key}, delimiter={self.delimiter!r}, "
            f"quote={self.quote!r}, header={self.header!r})"
        )

    def open(
        self, file: File, hints: Mapping[str, NumberHints]
    ) -> tuple[dict[str, Any], Iterator[Block]]:
        chunks, wanted = chunks_of(file, self.decoding), _SAMPLE_BYTES
        text, done = _read_more(b"", 0, chunks, wanted)
        if text.startswith(b'"') and (saved := self._open_escaped(file)) is not None:
            return saved
        while True:
            text, done = _read_more(text, done, chunks, wanted)
            check_first_line(file.name, text, self.delimiter)
            whole = len(text) <= wanted
            sample = text if whole else text[: _whole_lines(text[:wanted])]
            dialect, records = sniff(
                file.name, decode_record(file, sample, 1), whole, self.delimiter, self.quote
            )
            if whole or len(records) >= _SAMPLE_ROWS or wanted > self.decoding.max_row_bytes:
                break
            if records and wanted >= _LONGEST_SAMPLE:  # A quote may be open to the file's end.
                break
            wanted = min(4 * wanted, self.decoding.max_row_bytes + 1)
        layout = find_layout(file.name, records, self.header, self.extra, self.markers)
        if not layout.names and text.strip():
            _BlockCutter(file, dialect, layout).parse_strictly(
                sample, 1, True
            )  # It names the cause.
        facts = {
            "encoding": encoding_of(file, self.decoding),
            **asdict(dialect),
            "header_line": layout.header,
            "title_lines": layout.titles,
        }
        first = (
            min(layout.first, records[-1][0] + 1 + _count_line_ends(records[-1][1]))
            if records
            else 1
        )
        rest = chain([(text[_line_start(text, first) :], done)], chunks)
        quote_guessed = self.quote == "auto" and dialect.quote is not None
        reader = _BlockCutter(file, dialect, layout, hints.get(dialect.delimiter), quote_guessed)
        return facts, reader.blocks(rest, first, self.decoding.max_row_bytes)

    def _open_escaped(self, file: File) -> tuple[dict[str, Any], Iterator[Block]] | None:
        """Open a file that ``.save()`` has written, unless the options ask for another layout."""
        usual = self.header is not False and self.header in ("auto", True, 0)
        found = open_escaped(file, self.decoding) if usual and self.quote in ("auto", '"') else None
        if found is None:
            return None
        layout = {"header_line": 1, "title_lines": 0, "escaped": True}
        return {"encoding": "utf-8", **asdict(Dialect(found[0])), **layout}, found[1]


def _read_more(
    text: bytes, done: int, chunks: Iterator[tuple[bytes, int]], wanted: int
) -> tuple[bytes, int]:
    """Add chunks to some text until it is longer than ``wanted``. Return it, and the bytes read."""
    parts, size = [text], len(text)
    while size <= wanted and (chunk := next(chunks, None)):
        parts.append(chunk[0])
        size, done = size + len(chunk[0]), chunk[1]
    return b"".join(parts), done


def _count_line_ends(cells: Sequence[str]) -> int:
    return len(_LINE_END.findall(",".join(cells).encode()))


def _whole_lines(text: bytes) -> int:
    """Count the bytes in complete lines. A last carriage return may be half of a line end."""
    newline = text.rfind(b"\n")
    return max(newline, text.rfind(b"\r", newline + 1, -1)) + 1


def _line_start(text: bytes, line: int) -> int:
    """Return the byte at which a line, counted from 1, begins."""
    ends = (match.end() for match in _LINE_END.finditer(text))
    return next((at for number, at in enumerate(chain([0], ends), 1) if number == line), len(text))


@dataclass(frozen=True)
class _BlockCutter:
    """The reader of the rows below one file's header, once its dialect and its layout are known."""

    file: File
    dialect: Dialect
    layout: TableLayout
    hints: NumberHints | None = None
    quote_guessed: bool = False
    """Whether quotes are only taken to stand around values, as the user has not said so."""

    def blocks(self, chunks: Iterator[tuple[bytes, int]], line: int, limit: int) -> Iterator[Block]:
        """Yield blocks of whole rows from text that begins on ``line``. ``limit`` bounds a row."""
        uncut = TextBuffer(limit)
        for chunk, done in chunks:
            if uncut.add(chunk):
                text = uncut.take()
                if len(text) > limit:
                    self._check_lines(text, line, limit)
                block, lines = self._block(text, _whole_lines(text), line, done, False)
                if block.size:
                    yield block
                uncut.keep(text[block.size :])
                line += lines
            if uncut.size > limit:
                raise self._too_long(line, limit)
        uncut.add(b"\n")
        text = uncut.take()
        yield self._block(text, len(text), line, self.file.size, True)[0]

    def _check_lines(self, text: bytes, line: int, limit: int) -> None:
        """Refuse a line that is too long, though it may end within the text."""
        start = 0
        while len(text) - start > limit:
            end = max(text.rfind(mark, start, start + limit + 1) for mark in b"\n\r")
            if end < 0:
                raise self._too_long(line + text.count(b"\n", 0, start), limit)
            start = end + 1

    def _too_long(self, line: int, limit: int) -> DataError:
        return DataError(
            f"{printable(self.file.name)}, line {line:,}: a row may have at most "
            f"{byte_size(limit)}. Close its quote, or raise max_row_bytes=."
        )

    def _block(self, text: bytes, size: int, line: int, done: int, last: bool) -> tuple[Block, int]:
        """Return the block of the complete rows in ``size`` bytes of lines, and its number of lines."""
        rows = find_rows(text, size, self.dialect)
        if rows is None or (last and rows.size < size):
            records, stop = self.parse_strictly(text[:size], line, last)
            size = size if stop is None else _line_start(text, stop - line + 1)
            lines = len(_LINE_END.findall(text, 0, size))
            begins = np.array([at - line for at, cells in records if cells], np.int64)
            rows = RowBounds(size, lines, begins, begins[:0])
            parse = partial(self._from_records, records, done >= self.file.size)
        else:
            parse = partial(self._parse_with_arrow, text, rows, line, done >= self.file.size)
        return Block(
            rows.size, done, partial(self._check_and_parse, text, rows, line, parse)
        ), rows.lines

    def _check_and_parse(
        self, text: bytes, rows: RowBounds, line: int, parse: Callable[[], ParsedBlock]
    ) -> ParsedBlock:
        """Parse a block, unless a guessed quote has joined lines that could each be a row."""
        width = len(self.layout.names) * self.quote_guessed
        if (joined := joined_line(text, rows, self.dialect.delimiter, width)) is not None:
            raise DataError(
                f"{printable(self.file.name)}, line {line + joined:,}: a quote runs over several "
                "lines, each of which could be a row. Pass quote=None if they are rows, or "
                "quote='\"' if they are one value."
            )
        return parse()

    def _parse_with_arrow(self, text: bytes, rows: RowBounds, line: int, last: bool) -> ParsedBlock:
        """Parse a block with Arrow: with its numbers converted where that is safe, or else as text."""
        names, hints, lines = self.layout.names, self.hints, line + rows.begins
        if hints is not None:
            suspect = rows.spelled
            types = {
                str(number): hints.types[name]
                for number, name in enumerate(names)
                if name in hints.types and not suspect[number : number + 1].any()
            }
            cells = self._read(text, rows, replace(hints, types=types)) if types else None
            if cells is not None and all(map(is_exact, cells)):
                parsed = tidy(self.file, "line", cells, lines, self.layout)
                if len(parsed.lines) == len(lines):  # Or else it may be markers that seem blank.
                    return parsed
        cells = self._read(text, rows, NumberHints({}, (), "."))
        if cells is None:
            return self._from_records(self.parse_strictly(text[: rows.size], line, True)[0], last)
        return tidy(self.file, "line", cells, lines, self.layout)

    def _read(self, text: bytes, rows: RowBounds, hints: NumberHints) -> list[pa.Array] | None:
        """Return Arrow's columns for a block, or None if it fails or finds other rows than ``rows``."""
        names, dialect = list(map(str, range(len(self.layout.names)))), self.dialect
        try:
            table = csv.read_csv(
                pa.py_buffer(text)[: rows.size],
                csv.ReadOptions(use_threads=False, block_size=rows.size + 1, column_names=names),
                csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char=dialect.quote or False,
                    newlines_in_values=False,  # There is one block, so none has to be cut.
                ),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.large_string()) | hints.types,
                    null_values=["", *hints.markers],
                    decimal_point=hints.mark,
                ),
            )
        except (pa.ArrowInvalid, OverflowError):
            return None
        return (
            list(map(single, table.columns)) if names and len(table) == len(rows.begins) else None
        )

    def parse_strictly(self, text: bytes, line: int, last: bool) -> tuple[list[Record], int | None]:
        """Return the complete rows by the ``csv`` module, and the line on which any other begins."""
        records, fault = records_of(decode_record(self.file, text, line), self.dialect, line)
        if fault is not None and (last or not fault.unclosed):
            found = "one that is never closed" if fault.unclosed else "text after a closing one"
            raise DataError(
                f"{printable(self.file.name)}, line {fault.line:,}: expected quotes around whole "
                f"values, found {found}. Mend the line, or pass quote=None if quotes are ordinary "
                "text in this file."
            )
        return records, None if fault is None else fault.line

    def _from_records(self, records: list[Record], last: bool) -> ParsedBlock:
        cells, lines = columns_of(self.file, "line", records, self.layout, last)
        return tidy(self.file, "line", cells, lines, self.layout)
