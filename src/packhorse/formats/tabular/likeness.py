"""Whether a row at the top of a table holds names, or values like those of the rows below it."""

import re
from collections.abc import Callable, Sequence

from packhorse.formats.tabular.cells import MARKERS

Cells = Sequence[str]
NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_WORD = re.compile(r"[^\W\d][\w.-]*")
_LOCATION = re.compile(r"^\w+://|@(?=\S+\.\w+$)|(?<=\S)\.[a-z]\w{1,3}$")
_SENTENCE = re.compile(r"(\S+\s+){3}\S|.*[^\W\d_].?[.!?。！？؟।]$|[^\0-\u2e7f]{12}", re.DOTALL)
_MOST_COLUMNS, _MOST_ROWS = 200, 100


def _column(rows: Sequence[Cells], number: int) -> list[str]:
    return [cell for row in rows if number < len(row) and (cell := row[number].strip())]


def numeric(rows: Sequence[Cells], width: int) -> list[int]:
    """The columns that mostly hold numbers."""
    columns = (_column(rows[:_MOST_ROWS], number) for number in range(min(width, _MOST_COLUMNS)))
    return [
        number
        for number, cells in enumerate(columns)
        if 2 * sum(NUMBER.fullmatch(cell) is not None for cell in cells) > len(cells)
    ]


def label_in(cells: Cells, rows: Sequence[Cells]) -> str | None:
    """A word over a column of numbers, if the row has such words and no numbers there."""
    found = None
    for number in numeric(rows, len(cells)):
        if (cell := cells[number].strip()) and cell not in MARKERS:
            if NUMBER.fullmatch(cell):
                return None
            if re.search(r"[^\W\d_]|[%°$€£¥]", cell) and not re.match(r"\W*\d[\d.,]*( |$)", cell):
                found = found or (None if cell in _column(rows, number) else cell)
    return found


def value_in(cells: Cells, rows: Sequence[Cells]) -> str | None:
    """A cell that shows the row to be one of the rows below it, and not their header."""
    over = [cells[i].strip() for i in numeric(rows, len(cells)) if cells[i].strip()]
    if over:
        # Such as years, or the 0, 1, 2 that pandas writes for columns without names.
        counted = all(map(str.isdecimal, over)) and len(over) > 1
        first = int(over[0]) if counted else -1
        counted = counted and list(map(int, over)) == [*range(first, first + len(over))]
        counted = counted and (first == 0 or 1800 < first < 2200)
        return over[0] if not counted and all(map(NUMBER.fullmatch, over)) else None
    others = [row for row in rows if row != cells and len(row) == len(cells)]
    columns = [
        (cell.strip(), column)
        for number, cell in enumerate(cells[:_MOST_COLUMNS])
        if cell.strip() and (column := _column(others, number))
    ]
    for cell, column in columns if len(cells) > 1 else ():
        if 20 * column.count(cell) > max(20, len(others)):
            return cell
    columns = [(cell, column[:_MOST_ROWS]) for cell, column in columns]
    for cell, column in columns:  # Such as a survey's question, over the answers that it allows.
        asks = cell.endswith("?") and not any(each.endswith("?") for each in column)
        if len(column) >= 10 and (
            asks or (cell not in column and 5 * len({*column}) <= len(column))
        ):
            return None
    if coded := [(cell, column) for cell, column in columns if _mostly(_form, column)]:
        # A name over ids or paths settles it, and so does one more of them.
        alike = all(_form(cell) and _form(cell) in map(_form, column) for cell, column in coded)
        return coded[0][0] if alike else None
    prose = [cell for cell, column in columns if _mostly(_SENTENCE.match, column)]
    if prose and all(map(_SENTENCE.match, prose)):
        return prose[0]
    return (
        columns[0][0] if len(columns) > 1 and all(_is_phrase(*each) for each in columns) else None
    )


def _mostly(test: Callable[[str], object], column: list[str]) -> bool:
    return 3 * sum(map(bool, map(test, column))) >= 2 * len(column)


def _form(cell: str) -> str:
    """The pattern of an id, a date or a path, which is empty for any other text."""
    if location := _LOCATION.search(cell):
        return location[0]
    if re.fullmatch(r"[\da-f-]{12,}", cell) and re.search("[a-f]", cell):
        return "hash"
    if cell.count(" ") > 1 or not re.search(r"\d", cell):
        return ""
    return re.sub(r"\d+", "0", re.sub("[A-Z]+", "A", re.sub("[a-z]+", "a", cell)))


def _is_phrase(cell: str, column: list[str]) -> bool:
    """Whether a cell is some words, not written as a title, and as long as those below it."""
    sizes = sorted(map(len, column))
    usual = sizes[len(sizes) // 10] - 2 <= len(cell) <= sizes[-1 - len(sizes) // 10] + 2
    plain = not _WORD.fullmatch(cell) and not cell.istitle() and not cell.isupper()
    return usual and plain and _mostly(lambda each: " " in each, column)
