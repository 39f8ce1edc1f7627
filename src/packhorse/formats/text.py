"""Text files: one row a file, a line, a paragraph, or a piece between separators."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import PipelineError
from packhorse.formats.base import Block, Format, ParsedBlock
from packhorse.formats.parallel_text import check_aligned
from packhorse.io.decoding import (
    Decoding,
    Records,
    chunks_of,
    decode_record,
    encoding_of,
    read_records,
)
from packhorse.io.file import File
from packhorse.messages import show
from packhorse.store import revisions
from packhorse.util import checks
from packhorse.util.arrays import Ints, offsets_of

COLUMN = "text"
_BLANK_LINE = re.compile(rb"\n[ \t]*\n")


@dataclass(frozen=True)
class Text(Format):
    """The reader of text files, which gives the one column ``text``.

    ``separator`` stands between rows, and is None for whole files. With ``paragraphs`` it stands for
    any blank line.
    """

    decoding: Decoding
    separator: bytes | None
    paragraphs: bool = False
    blank: Literal["drop", "keep"] | None = None
    """What is done with blank lines. None drops them, unless that shifts a parallel text."""

    @property
    def key(self) -> str:
        return (
            f"Text(decoding={self.decoding.key}, separator={self.separator!r}, "
            f"paragraphs={self.paragraphs!r})"
        )

    @property
    def revision(self) -> object:
        return (revisions.TEXT_LINES, self.blank) if self.separator == b"\n" else None

    @property
    def unit(self) -> Literal["file", "line"]:
        return "file" if self.separator is None else "line"

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        for name in columns or ():
            checks.has_column(name, [COLUMN])
        split: Callable[[bytes], list[bytes]] | None = None
        if self.separator is not None:
            split = (
                _BLANK_LINE.split if self.paragraphs else partial(bytes.split, sep=self.separator)
            )
        chunks = chunks_of(file, self.decoding)
        for block in read_records(file, chunks, self.decoding.max_row_bytes, split):
            yield Block(block.size, block.done, partial(self._parse, file, block))

    def dialect(self, file: File) -> dict[str, Any]:
        return {"encoding": encoding_of(file, self.decoding)}

    def _parse(self, file: File, block: Records) -> ParsedBlock:
        raw = pa.array(block.records, pa.large_binary())
        lines = np.array([block.line])
        if self.separator is not None:
            steps = np.full(len(raw), self.separator.count(b"\n"))
            if self.separator != b"\n":
                steps += _line_ends(raw)
            lines = block.line + offsets_of(steps)[:-1]
        texts = raw.view(pa.large_string())
        try:
            texts.validate(full=True)
        except pa.ArrowInvalid:
            for record, line in zip(block.records, lines.tolist(), strict=True):
                decode_record(file, record, line)
            raise
        if self.separator is None:
            return ParsedBlock(pa.table({COLUMN: texts}), lines)

        if self.paragraphs:
            trimmed = pc.replace_substring_regex(texts, r"^([ \t]*\n)+", "", max_replacements=1)
            lines += _line_ends(texts) - _line_ends(trimmed)
            texts = pc.replace_substring_regex(trimmed, r"\n[ \t]*$", "", max_replacements=1)
        filled = pc.match_substring_regex(texts, r"[^ \t\r\n]").to_numpy(False, writable=True)
        # What follows the last separator of a file is no document, and neither is a wide gap.
        blank = ~filled[:-1] if block.done == file.size else ~filled
        if self.blank == "keep":
            filled[: len(blank)], blank = True, blank[:0]
        elif self.separator == b"\n" and self.blank is None and file.remote is None and blank.any():
            check_aligned(file, self.decoding)
        counts = Counter(blank_skipped=0 if self.paragraphs else int(blank.sum()))
        return ParsedBlock(pa.table({COLUMN: texts.filter(filled)}), lines[filled], counts)


def make_reader(
    decoding: Decoding, *, rows: str | None, separator: str | None, blank_lines: Any
) -> Text:
    """Make the reader of text that is cut into rows as the options say."""
    checks.one_of("rows", rows, (None, "file", "line", "paragraph"))
    checks.one_of("blank_lines", blank_lines, (None, "drop", "keep"))
    if blank_lines is not None and rows != "line":
        raise PipelineError('blank_lines= is for rows="line". Leave it out.')
    if separator is not None:
        if rows is not None:
            raise PipelineError("rows= and separator= both say what a row is. Pass one of them.")
        if not isinstance(separator, str) or not separator:
            raise PipelineError(f"separator must be some text, found {show(separator)}.")
        if not decoding.keep_line_ends:
            separator = separator.replace("\r\n", "\n").replace("\r", "\n")
        return Text(decoding, separator.encode(errors="surrogateescape"))
    if rows in (None, "file"):
        return Text(decoding, None)
    if decoding.keep_line_ends:
        raise PipelineError(f'rows="{rows}" cuts at line ends, so leave out line_ends="keep".')
    if rows == "line":
        return Text(decoding, b"\n", blank=blank_lines)
    return Text(decoding, b"\n\n", paragraphs=True)


def _line_ends(texts: pa.Array) -> Ints:
    """Count the line ends in each text."""
    counts: Ints = pc.count_substring(texts, "\n").to_numpy()
    return counts
