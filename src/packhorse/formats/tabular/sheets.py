"""Spreadsheets, cut into cells. A sheet is held in memory whole, as calamine reads it."""

import datetime
import io
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, Any, TypeAlias

from packhorse import limits
from packhorse.errors import DataError
from packhorse.formats.base import Block, ParsedBlock
from packhorse.formats.tabular.grid import GridReader, NumberHints, columns_of, tidy
from packhorse.formats.tabular.header import (
    ExtraRows,
    Header,
    Record,
    TableLayout,
    find_layout,
    used_width,
)
from packhorse.io.file import File, open_stream, unreadable
from packhorse.messages import listing, printable, show
from packhorse.store import revisions

Merge: TypeAlias = tuple[tuple[int, int], tuple[int, int]]
"""A range of merged cells: the row and the column, from 0, of its first and of its last cell."""
_ROWS, _LAST_ROWS = 4096, 100
_SPANNED = re.compile(rb'number-rows-spanned="(?!1")')
_DIMENSION = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]+)(\d{1,12})')
_ROW, _FAR_COLUMN = re.compile(rb'row r="(\d{1,12})"'), re.compile(rb'c r="([A-Z]{2,6})\d+"')


@dataclass(frozen=True)
class Sheets(GridReader):
    """The reader of the cells of one sheet of a workbook.

    ``sheet`` is a name, a number from 0, or None for the only sheet that holds a table.
    """

    sheet: str | int | None
    header: Header
    extra: ExtraRows
    markers: frozenset[str]

    unit = "row"

    @property
    def key(self) -> str:
        return f"Sheets(sheet={self.sheet!r}, header={self.header!r})"

    def open(
        self, file: File, hints: Mapping[str, NumberHints]
    ) -> tuple[dict[str, Any], Iterator[Block]]:
        import python_calamine as calamine

        _check_bytes(file, file.size)
        try:
            with open_stream(file) as (stream, _):
                contents = io.BytesIO()
                while contents.write(stream.read(1 << 20)):
                    _check_bytes(file, contents.tell())
                _check_size(file, contents)
                merges = not _is_open_document(file, contents)
            contents.seek(0)
            with calamine.load_workbook(contents) as book:
                sheet = self._choose(file, book, calamine, merges)
        except calamine.CalamineError as error:
            raise unreadable(file.name, error) from None
        ranges = sheet.merged_cell_ranges if merges else []
        sample, merged = list(islice(_records(sheet, ranges), 1000)), set()
        for (top, left), (_, right) in ranges:
            cells = sample[top][1] if top < len(sample) else ()
            if right > left and sum(map(bool, cells)) > 1:
                merged.add(top + 1)
        layout = find_layout(file.name, sample, self.header, self.extra, self.markers, merged)
        facts = {"sheet": sheet.name, "header_row": layout.header, "title_rows": layout.titles}
        return facts, _blocks(file, sheet, ranges, layout)

    def _choose(self, file: File, book: Any, calamine: Any, merges: bool) -> Any:
        """Load the sheet that was asked for, or else the only one that holds a table."""
        names, load = book.sheet_names, partial(book.get_sheet_by_name, load_merged_cells=merges)
        if self.sheet is not None:
            if self.sheet not in [*names, *range(len(names))]:
                raise DataError(
                    f"{printable(file.name)} has no sheet {show(self.sheet)}. "
                    f"Its sheets are: {listing(names)}."
                )
            return load(self.sheet if self.sheet in names else names[self.sheet])
        sheets = [
            load(about.name)
            for about in book.sheets_metadata
            if about.typ == calamine.SheetTypeEnum.WorkSheet
            and about.visible == calamine.SheetVisibleEnum.Visible
        ]
        filled = [sheet for sheet in sheets if sheet.height]
        # A few lines in one column are notes.
        tables = [sheet for sheet in filled if sheet.width > 1 or sheet.height > 10] or filled
        if len(tables) > 1:
            raise DataError(
                f"{printable(file.name)} has tables on the sheets "
                f"{listing(sheet.name for sheet in tables)}. Choose one, as in "
                f"sheet={show(tables[0].name)}."
            )
        return tables[0] if tables else load(names[0])


def _check_size(file: File, contents: io.BytesIO) -> None:
    """Refuse a workbook that would take all memory, as one stray cell far from the table does."""
    if not zipfile.is_zipfile(contents):
        return
    with zipfile.ZipFile(contents) as archive:
        _check_bytes(file, sum(member.file_size for member in archive.infolist()))
        for name in filter(re.compile(r"xl/worksheets/[^/]+").fullmatch, archive.namelist()):
            with archive.open(name) as stream:
                letters, rows = _last_cell(stream)
            columns = sum((code - 64) * 26**place for place, code in enumerate(letters[::-1]))
            if columns * rows > (limit := limits.SHEET_CELLS).value:
                raise DataError(
                    f"{printable(file.name)}: a sheet may span at most {limit} cells, and one "
                    f"reaches {letters.decode()}{rows}. Delete the rows and columns beyond the "
                    f"table, or save it as CSV. {limit.remedy}"
                )


def _is_open_document(file: File, contents: io.BytesIO) -> bool:
    """Return whether a workbook is OpenDocument, and refuse one with cells merged over rows.

    calamine does not tell which cells of such a workbook are merged.
    """
    if not zipfile.is_zipfile(contents):
        return False
    with zipfile.ZipFile(contents) as archive:
        if "content.xml" not in archive.namelist():
            return False
        if _SPANNED.search(archive.read("content.xml")):
            raise DataError(
                f"{printable(file.name)} has cells that are merged over rows, which would be read as "
                "blanks. Save it as .xlsx, in which they are filled."
            )
    return True


def _last_cell(sheet: IO[bytes]) -> tuple[bytes, int]:
    """Find a sheet's last column and row. Its header may be wrong or absent, so cells count too."""
    text = sheet.read(1 << 20)
    declared = _DIMENSION.search(text, 0, 4096)
    columns, rows = ({declared[1]}, int(declared[2])) if declared else ({b"Z"}, 0)
    while text:
        columns.update(_FAR_COLUMN.findall(text))
        rows = max([rows, *map(int, _ROW.findall(text))])
        text = (more := sheet.read(1 << 20)) and text[-32:] + more
    return max(columns, key=lambda letters: (len(letters), letters)), rows


def _check_bytes(file: File, size: int) -> None:
    if size > (limit := limits.WORKBOOK_BYTES).value:
        raise DataError(
            f"{printable(file.name)}: a workbook may hold at most {limit}. Save the table as CSV. "
            f"{limit.remedy}"
        )


def _text(value: Any) -> str:
    """Spell a cell as a delimited file would. A date has no spelling of its own, so it gets ISO's."""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else repr(value)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return str(value)


def _records(sheet: Any, merges: list[Merge]) -> Iterator[Record]:
    """Yield the rows, with a merged cell's value in each of its places unless it is a title or note."""
    if not sheet.height:
        return
    waiting, shift = sorted(merges, reverse=True), sheet.start[1]
    running: list[tuple[int, slice, str]] = []
    for number, row in enumerate(sheet.iter_rows()):
        cells = list(map(_text, row))
        while waiting and waiting[-1][0][0] <= number:
            (_, left), (bottom, right) = waiting.pop()
            if 0 <= left - shift < len(cells) and (left == right or sum(map(bool, cells)) > 1):
                running.append(
                    (bottom, slice(left - shift, right - shift + 1), cells[left - shift])
                )
        for _, span, value in (running := [each for each in running if each[0] >= number]):
            cells[span] = [value] * len(cells[span])
        # The collector leaves tuples of text alone, and many rows wait to be parsed.
        yield number + 1, tuple(cells)


def _blocks(file: File, sheet: Any, merges: list[Merge], layout: TableLayout) -> Iterator[Block]:
    def parse(records: list[Record]) -> ParsedBlock:
        parsed = tidy(file, "row", *columns_of(file, "row", records, layout), layout)
        parsed.counts.update([revisions.VALUES_CHANGED] * bool(merges))
        return parsed

    rows = (
        each for each in _records(sheet, merges) if each[0] >= layout.first and used_width(each[1])
    )
    records = list(islice(rows, _ROWS))
    while records:
        following = list(islice(rows, _ROWS))
        if len(following) < _LAST_ROWS:  # Totals and notes are told by the rows above them.
            records, following = records + following, []
        done = file.size * min(records[-1][0], sheet.height - 1) // sheet.height
        size = 8 * len(records) * sheet.width
        yield Block(size, done if following else file.size, partial(parse, records))
        records = following
    yield Block(0, file.size, partial(parse, []))
