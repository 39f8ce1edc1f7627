"""What delimited files and spreadsheets share: turning rows of cells into named columns of text."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import DataError
from packhorse.formats.base import Block, ParsedBlock
from packhorse.formats.tabular.footer import begins_as_note, is_note
from packhorse.formats.tabular.header import ExtraRows, Record, TableLayout, used_width
from packhorse.io.file import File
from packhorse.messages import count, printable, show
from packhorse.store.layout import bytes_in, offsets_in
from packhorse.util.arrays import Ints

_SPACES = " \t\xa0\ufeff"


@dataclass(frozen=True)
class NumberHints:
    """The columns that are known to hold numbers. A grid may give any of them parsed."""

    types: dict[str, pa.DataType]
    markers: tuple[str, ...]
    mark: str


class GridReader(ABC):
    """The base class of the ways to cut files into cells, each a frozen dataclass of its options."""

    unit: ClassVar[Literal["line", "row"]]
    extra: ExtraRows

    @property
    @abstractmethod
    def key(self) -> str:
        """The grid and its options as they are written in ``Format.key``."""

    @abstractmethod
    def open(
        self, file: File, hints: Mapping[str, NumberHints]
    ) -> tuple[dict[str, Any], Iterator[Block]]:
        """Return a file's dialect and its blocks. ``hints`` has an entry for each delimiter."""


def columns_of(
    file: File, unit: str, records: Sequence[Record], layout: TableLayout, last: bool = False
) -> tuple[list[pa.Array], Ints]:
    """Turn rows of cells into columns, and return those and the rows' lines. Blank rows are left out.

    If they are a file's ``last``, they may end in notes, which have no delimiters to fill them up.
    """
    width, rows, lines = len(layout.names), [], []
    least = max((i + 1 for i, name in enumerate(layout.names) if name is not None), default=0)
    notes = _notes_from(records, width) if last else math.inf
    for line, cells in records:
        if len(cells) != width:
            if not used_width(cells):
                continue
            if used_width(cells) > width or (len(cells) < least and line < notes):
                raise DataError(
                    f"{printable(file.name)}, {unit} {line:,}: expected {count(least, 'value')}, "
                    f"found {len(cells):,}, beginning with {show(cells[0][:40])}. Mend the {unit}, "
                    "or pass delimiter= or header= if the file is misread."
                )
            cells = [*cells, *[""] * width][:width]
        rows.append(cells)
        lines.append(line)
    columns = zip(*rows, strict=True) if rows else [()] * width
    return [pa.array(cells, pa.large_string()) for cells in columns], np.array(lines, np.int64)


def _notes_from(records: Sequence[Record], width: int) -> float:
    """Return the line of the first short row that is a note, if only short ones follow it."""
    found = math.inf
    for at in reversed(range(1, len(records))):
        line, cells = records[at]
        if used_width(cells) > min(2, width - 1):
            break
        if used_width(cells) and (begins_as_note(cells[0]) or not used_width(records[at - 1][1])):
            found = line if is_note(cells[0]) else found
    return found


def tidy(
    file: File, unit: str, cells: list[pa.Array], lines: Ints, layout: TableLayout
) -> ParsedBlock:
    """Name the columns, and leave out blank rows and repeats of the header."""
    named = {}
    lines = lines if cells else lines[:0]
    for number, (name, column) in enumerate(zip(layout.names, cells, strict=True)):
        if name is not None:
            named[name] = column
        elif len(filled := np.delete(np.arange(len(column)), _rows_equal_to(column, ""))):
            raise DataError(
                f"{printable(file.name)}, {unit} {lines[filled[0]]:,}: column {number + 1:,} has no "
                f"name, and holds {show(column[filled[0]].as_py())}. Name it in the header."
            )
    blank = _rows_matching(named, dict.fromkeys(named, ""))
    if len(cells) == 1 and len(blank):  # There, a missing value is written as two quotes.
        blank = blank[np.diff(offsets_in(cells[0]))[blank] > 0]
    again = blank[:0]
    if layout.header is not None and len(named) > 1:  # As in files that were joined.
        again = _rows_matching(named, {name: name for name in named})
    table = pa.table(named)
    if len(blank) or len(again):
        kept = np.ones(len(lines), bool)
        kept[blank] = kept[again] = False
        table, lines = table.filter(kept), lines[kept]
    return ParsedBlock(table, lines, Counter(repeated_headers=len(again)))


def _rows_equal_to(column: pa.Array, text: str) -> Ints:
    """Return the rows that have just some text, but for spaces. A null number may have been blank."""
    if column.type != pa.large_string():
        return np.flatnonzero(column.is_null() if column.null_count and not text else [])
    offsets, data = offsets_in(column), bytes_in(column)
    starts = np.zeros(256, bool)
    starts[[each.encode()[0] for each in _SPACES + text[:1]]] = True
    likely = offsets[1:] == offsets[:-1]
    if len(data):
        likely |= starts[data.take(offsets[:-1] - offsets[0], mode="clip")]
    if not (rows := np.flatnonzero(likely)).size:
        return rows
    return rows[np.flatnonzero(pc.equal(pc.utf8_trim(column.take(rows), _SPACES), text))]


def _rows_matching(columns: dict[str, pa.Array], texts: dict[str, str]) -> Ints:
    """Return the rows that have the given text in every column, testing only those still left."""
    rows = None
    for name, column in columns.items():
        like = _rows_equal_to(column if rows is None else column.take(rows), texts[name])
        rows = like if rows is None else rows[like]
        if not len(rows):
            break
    return np.empty(0, np.int64) if rows is None else rows
