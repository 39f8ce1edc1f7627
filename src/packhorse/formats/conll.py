"""CoNLL files, which have a word with its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import DataError, PipelineError
from packhorse.formats.base import Block, Format, ParsedBlock
from packhorse.io.decoding import (
    Decoding,
    Records,
    chunks_of,
    decode_record,
    encoding_of,
    read_records,
)
from packhorse.io.file import File
from packhorse.messages import count, printable, show
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints

_UNIVERSAL = ("", "words", "lemmas", "upos", "xpos", "feats", "heads", "deprels", "deps", "misc")
_BETWEEN = {3: ("pos",), 4: ("pos", "chunks")}
"""The columns between the words and the tags in the shared tasks, by the number of all columns."""
_BLANK_LINE = re.compile(rb"\n[ \t\r]*\n")
_DOCUMENT = r"^-DOCSTART-([ \t]|$)"
_NOTE = r"^#( ?[\w.:-]+ =( |$)| (id|newdoc|newpar|sent_id)[ \t:=]| (newdoc|newpar)$)"
_NO_WORD = r"^[0-9]+[-.][0-9]+\t"
"""A range of words that are written as one, or an empty node."""


class _Fields(NamedTuple):
    """How the lines of one file are cut. A field whose name is empty is left out."""

    names: tuple[str, ...]
    tabs: bool = False
    numbered: bool = False
    """Whether each line begins with the word's number, so that one with ``#`` is a comment."""


@dataclass(frozen=True)
class Conll(Format):
    """The reader of CoNLL files. A row is a sentence, and each column is a list with a value a word."""

    decoding: Decoding
    header: tuple[str, ...] | None

    @property
    def key(self) -> str:
        return f"Conll(decoding={self.decoding.key}, header={self.header!r})"

    @property
    def unit(self) -> Literal["line"]:
        return "line"

    def dialect(self, file: File) -> dict[str, Any]:
        return {"encoding": encoding_of(file, self.decoding)}

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        chunks, fields = chunks_of(file, self.decoding), None
        for block in read_records(file, chunks, self.decoding.max_row_bytes, _BLANK_LINE.split):
            fields = fields or self._fields_of(file, block)
            known = fields or _Fields(self.header or ("words", "tags"))
            yield Block(block.size, block.done, partial(_parse, file, block, known, columns))

    def _fields_of(self, file: File, block: Records) -> _Fields | None:
        """Work out the fields from the first words of a file, or return None if a block has none."""
        lines = _lines_of(file, block)
        plain = ~_matches(lines, rf"^#|^$|{_DOCUMENT}")
        if not plain.any():
            plain = ~_matches(lines, rf"^# |^$|{_DOCUMENT}")
        first = lines.filter(plain)[:64].to_pylist()
        if not first:
            return None
        tabs = "\t" in first[0]
        rows = _split(pa.array(first, pa.large_string()), tabs).to_pylist()
        width = len(rows[0])
        numbered = width > 2 and all(re.fullmatch(r"[0-9]+([-.][0-9]+)?", row[0]) for row in rows)
        numbered &= re.match(r"[01]($|[-.])", rows[0][0]) is not None
        if self.header is not None:
            return _Fields(self.header, tabs, numbered)
        if numbered and width == len(_UNIVERSAL):
            return _Fields(_UNIVERSAL, tabs, numbered)
        if numbered:
            raise DataError(
                f"{printable(file.name)}, line {block.line + int(plain.argmax()):,}: the words are "
                f"numbered, and there are {width} fields where CoNLL-U has 10, so it is not known "
                'which are the tags. Name each field, as in header=["ids", "words", "tags"].'
            )
        between = _BETWEEN.get(width, tuple(f"field_{n}" for n in range(2, width)))
        return _Fields(("words", *between, "tags")[:width], tabs)


def _lines_of(file: File, block: Records) -> pa.Array:
    """Return all lines of a block, without the white space at their ends."""
    text = decode_record(file, b"\n\n".join(block.records), block.line)
    lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
    return pc.ascii_rtrim(lines, " \t\r")


def _matches(lines: pa.Array, pattern: str) -> Array:
    return np.array(pc.match_substring_regex(lines, pattern).to_numpy(False))


def _split(lines: pa.Array, tabs: bool) -> pa.Array:
    if tabs:
        return pc.split_pattern(lines, "\t")
    return pc.ascii_split_whitespace(pc.ascii_ltrim(lines, " \t"))


def _parse(
    file: File, block: Records, fields: _Fields, columns: tuple[str, ...] | None
) -> ParsedBlock:
    lines, width = _lines_of(file, block), len(fields.names)
    cells = _split(lines, fields.tabs)
    widths = pc.list_value_length(cells).to_numpy()
    gaps = _matches(lines, rf"^$|{_DOCUMENT}")
    sentences, hashed = gaps.cumsum(), _matches(lines, "^#")
    if fields.numbered:
        no_words = _matches(lines, _NO_WORD)
        skipped = gaps | hashed | no_words
    else:
        # "#" is a word too, so only what stands before a sentence's words may be a comment.
        no_words = np.zeros(len(lines), bool)
        notes = _matches(lines, _NOTE) | (_matches(lines, "^# ") & (widths != width))
        before = (~notes & ~gaps).cumsum()
        skipped = gaps | (notes & (before == np.maximum.accumulate(before * gaps)))
    kept = np.flatnonzero(~skipped)
    for at in kept[widths[kept] != width][:1].tolist():
        raise DataError(
            f"{printable(file.name)}, line {block.line + at:,}: expected {count(width, 'field')} "
            f"with {'tabs' if fields.tabs else 'spaces'} between them, found {widths[at]:,} in "
            f'{show(lines[at].as_py())}. Mend the line, or pass format="text" to read the file as text.'
        )
    firsts = np.flatnonzero(np.diff(sentences[kept], prepend=-1))
    values, offsets = cells.take(kept).flatten(), np.append(firsts, len(kept))
    table, names = {}, [name for name in fields.names if name]
    for name in names if columns is None else [name for name in columns if name in names]:
        column = values.take(np.arange(fields.names.index(name), len(values), width))
        if fields.names is _UNIVERSAL and name == "heads":
            column = _heads(file, column, block.line + kept)
        table[name] = pa.LargeListArray.from_arrays(offsets, column)
    counts = Counter(ranges_and_empty_nodes=int(no_words.sum()))
    unread = tuple(name for name in names if name not in table)
    return ParsedBlock(pa.table(table), block.line + kept[firsts], counts, unread)


def _heads(file: File, heads: pa.Array, lines: Ints) -> pa.Array:
    """Return the number of each word's head, which is -100 where the file does not give it."""
    for at in np.flatnonzero(~_matches(heads, "^([0-9]{1,9}|_)$"))[:1].tolist():
        raise DataError(
            f"{printable(file.name)}, line {lines[at]:,}: expected the number of the word's head, "
            f'found {show(heads[at].as_py())}. Mend the line, or leave "heads" out with columns=.'
        )
    return pc.replace_substring(heads, "_", "-100").cast(pa.int64())


def make_reader(decoding: Decoding, *, header: Any) -> Conll:
    """Make the reader of CoNLL files, whose fields ``header`` may name."""
    if isinstance(header, str) and header == "auto":
        return Conll(decoding, None)
    if not isinstance(header, list | tuple) or len(checks.names("header", header)) < len(header):
        raise PipelineError(
            f"For CoNLL, header must list another name for each field, found {show(header)}."
        )
    return Conll(decoding, tuple(header))
