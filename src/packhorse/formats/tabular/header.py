"""Finding a table's header among the first rows of a file."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, TypeAlias

from packhorse import limits
from packhorse.errors import DataError
from packhorse.formats.tabular.cells import MARKERS, NUMBER
from packhorse.messages import count, listing, printable, show

Cells: TypeAlias = Sequence[str]
_WORD = re.compile(r"[^\W\d][\w.-]*")
_LOCATION = re.compile(r"^\w+://|@(?=\S+\.\w+$)|(?<=\S)\.[a-z]\w{1,3}$")
_SENTENCE = re.compile(r"(\S+\s+){3}\S|.*[^\W\d_].?[.!?。！？؟।]$|[^\0-\u2e7f]{12}", re.DOTALL)
_MOST_COLUMNS, _MOST_ROWS = 200, 100

Header: TypeAlias = Literal["auto"] | bool | int | range | tuple[str, ...]
"""A number is how many lines are above the header, and a range has that for each of its rows."""
Extra: TypeAlias = Literal["drop", "keep"] | None
"""What is done with rows that seem to be no data. None refuses them."""
Record: TypeAlias = tuple[int, Sequence[str]]
"""The line on which a row begins, and its cells."""
_MOST_TITLES, _MOST_LEVELS = 50, 4
_SPACES = " \t\n\r\xa0\ufeff"


@dataclass(frozen=True)
class Layout:
    """Where a table is. A column without a name is None in ``names``, and must be empty."""

    names: tuple[str | None, ...]
    first: int
    """The line on which the rows may begin."""
    header: int | None
    """The line of the header."""
    titles: int = 0
    """How many rows above the header are not empty."""

    @property
    def kept(self) -> list[str]:
        """The names of the columns."""
        return [name for name in self.names if name is not None]


def extent(cells: Sequence[str]) -> int:
    """How many cells a row has, up to its last that is not blank."""
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def check_width(name: str, columns: int) -> None:
    """Refuse a table of too many columns."""
    if columns > (limit := limits.COLUMNS).value:
        raise DataError(
            f"{printable(name)}: a table may have at most {limit} columns. If its lines "
            f'are not rows of a table, pass format="text". {limit.remedy}'
        )


def find_layout(
    name: str,
    sample: list[Record],
    header: Header,
    extra: Extra,
    markers: Collection[str],
    merged: Collection[int] = (),
) -> Layout:
    """The layout of a file that begins with ``sample``.

    ``markers`` are the user's for missing values. In ``merged`` lines, a cell spans several columns.
    """
    rows = [record for record in sample if extent(record[1])]
    if not rows:
        return Layout((), 1, None)
    check_width(name, max(len(cells) for _, cells in rows))
    if header is False or isinstance(header, tuple):
        given, width = header or (), max(extent(cells) for _, cells in rows)
        if given and not width <= len(given) <= max(len(cells) for _, cells in rows):
            raise DataError(
                f"{printable(name)}: header= has {count(len(given), 'name')}, and the table has "
                f"{count(width, 'column')}. Give each column one name."
            )
        names = [each.strip(_SPACES) for each in given] or [""] * len(rows[0][1])
        return Layout(_names(names, rows), 1, None)
    if header == "auto":
        at = 0 if _has_row_names(rows, sure=False) else _below_titles(name, rows)
        at, stop = _levels(name, rows, at, merged)
        if stop == at + 1 and (value := _value_in(rows[at][1], _cells(rows[stop:]))) is not None:
            raise DataError(
                f"{printable(name)}, line {rows[at][0]:,}: expected the names of the columns, found "
                f"{show(value)}, which looks like a value. If the table has no header, pass header="
                f"False or a list of names. If this is its header, pass header={rows[at][0] - 1}."
            )
    else:
        above = header if isinstance(header, range) else [0 if header is True else header]
        at = next((i for i, (line, _) in enumerate(rows) if line > above[0]), len(rows))
        if at == len(rows):
            raise DataError(f"{printable(name)}: header={above[0]} lies past the table. Lower it.")
        stop = max(at + 1, sum(line <= above[-1] + 1 for line, _ in rows))
    cells = _joined(rows[at:stop], merged)
    if stop == at + 1 and _has_row_names(rows[at:], sure=header != "auto"):
        cells = ["", *cells]
    if extra != "keep":
        marked: list[Record] = [
            (line, ["NA" if cell in markers else cell for cell in row])
            for line, row in rows
            if markers
        ]
        stop = _below_labels(name, marked or rows, at, stop, extra)
    first = next((begins for begins, _ in sample if begins > rows[stop - 1][0]), 2**62)
    return Layout(_names(cells, rows[stop:]), first, rows[at][0], at)


def _cells(rows: list[Record]) -> list[Sequence[str]]:
    return [cells for _, cells in rows]


def _has_row_names(rows: list[Record], sure: bool) -> bool:
    """Whether each row has one cell more than the header, which R writes for the row's name."""
    (line, names), body = rows[0], _cells(rows[1:])
    if not body or {len(cells) for cells in body} != {len(names) + 1}:
        return False
    firsts, lasts = {cells[0].strip() for cells in body}, [cells[-1] for cells in body]
    # A space after the last delimiter alone shows a comma in a text that lacks its quotes.
    loose = any(cell[:1] == " " for row in body[:1] for cell in row[1:])
    if len(firsts - {""}) < len(body) or loose or 2 * sum(map(bool, lasts)) <= len(body):
        return False
    if sure:
        return True
    named = all(map(str.strip, names)) and (len(names) > 1 or " " not in names[0].strip())
    below = rows[1][0] == line + 1 and _value_in(body[0], body[1:] or body) is not None
    return named and below and _value_in(["", *names], body) is None


def _levels(name: str, rows: list[Record], at: int, merged: Collection[int]) -> tuple[int, int]:
    """The rows of a header in which a name stands over several columns, or else the one row."""

    def repeats(start: int, stop: int) -> bool:
        names = list(filter(None, _joined(rows[start:stop], merged)))
        return len(set(names)) < len(names)

    def adjacent(upper: int) -> bool:
        return 0 <= upper < len(rows) - 1 and rows[upper + 1][0] == rows[upper][0] + 1

    start, stop = at, at + 1
    while stop - start < _MOST_LEVELS and adjacent(stop - 1) and rows[stop - 1][0] in merged:
        (above, upper), (line, lower) = rows[stop - 1 : stop + 1]
        below = _cells(rows[stop + 1 :])
        pairs = [(a.strip(), b.strip()) for a, b in zip(upper, lower, strict=True) if b.strip()]
        tall = any(a == b for a, b in pairs)
        if not tall and _value_in(lower, below) is not None:
            break
        if not tall and all(a for a, _ in pairs) and _label_in(lower, below) is None:
            raise DataError(
                f"{printable(name)}, line {line:,}: it stands under merged cells, and may hold names "
                f"or values. Pass header={list(range(rows[at][0] - 1, line))} if it is a part of the "
                f"header, or header={above - 1} if not."
            )
        stop += 1
    while stop - start < _MOST_LEVELS and adjacent(start - 1):
        line, upper = rows[start - 1]
        if line not in merged and not (repeats(start, stop) and sum(map(bool, upper)) > 1):
            break
        start -= 1
    if stop == start + 1 and repeats(at, stop) and adjacent(at) and not repeats(at, stop + 1):
        stop += (
            repeats(stop, stop + 1)
            and _label_in(rows[stop][1], _cells(rows[stop + 1 :])) is not None
        )
    # One merged cell from the first column on is a title, if the names under it need no more.
    titled = stop - start == 2 and rows[start][0] in merged and not repeats(start + 1, stop)
    if titled:
        upper, lower = _cells(rows[start:stop])
        spans = {left for left, right in pairwise(upper) if left and left == right}
        titled = (
            spans == {upper[0]} and all(lower[: extent(upper)]) and not {*upper} & {*lower} - {""}
        )
    return start + titled, stop


def _joined(levels: list[Record], merged: Collection[int]) -> list[str]:
    """Each column's name from all rows of a header. In text, merged cells are a name and blanks."""
    width, rows = max(len(cells) for _, cells in levels), []
    for number, (line, cells) in enumerate(levels, 1):
        row = [*(cell.strip(_SPACES) for cell in cells), *[""] * (width - len(cells))]
        if number < len(levels) and line not in merged:
            last = max(extent(each) for _, each in levels)
            for column in range(1, last):
                row[column] = row[column] or row[column - 1]
        rows.append(row)
    return ["_".join(dict.fromkeys(filter(None, parts))) for parts in zip(*rows, strict=True)]


def _below_labels(name: str, rows: list[Record], at: int, stop: int, extra: Extra) -> int:
    """The first row under those of units or other words, which stand over columns of numbers."""
    gaps = [i for i, (a, b) in enumerate(pairwise(rows[: stop + 8]), 1) if b[0] > a[0] + 1]
    for start in [stop, *(i for i in gaps if i > stop and "\n" not in "".join(rows[i - 1][1]))]:
        end, word = start, None
        while end + 2 < len(rows) and (label := _label_in(rows[end][1], _cells(rows[end + 1 :]))):
            if "".join(rows[end][1]).strip(_SPACES) == "".join(rows[at][1]).strip(_SPACES):
                break  # The header again is left out wherever it stands.
            end, word = end + 1, label
        if word is None:
            continue
        line, cells = rows[end - 1]
        # Units stand right under the header, and name no column that it does not.
        units = start == stop and sum(map(bool, cells)) <= sum(map(bool, rows[at][1]))
        if units and extra == "drop":
            return end
        both = f"header={list(range(rows[at][0] - 1, line))} if all of them make the names; "
        raise DataError(
            f"{printable(name)}, line {line:,}: found {show(word)} over a column of numbers. Pass "
            f"header={line - 1} if this line is the header, and what is above it a note; "
            + both * (start == stop)
            + 'extra_rows="drop" if it holds units; ' * units
            + 'or extra_rows="keep" if it is data.'
        )
    return stop


def _names(cells: Sequence[str], rows: list[Record]) -> tuple[str | None, ...]:
    names: list[str | None] = []
    taken = set(cells)
    seen: Counter[str] = Counter()
    for number, name in enumerate(cells):
        if not name and not any(number < len(row) and row[number].strip() for _, row in rows):
            names.append(None)
            continue
        seen[name] += 1
        if not name or seen[name] > 1:
            name = f"{name}_{seen[name]}" if name else f"column_{number + 1}"
            while name in taken:
                name += "_"
            taken.add(name)
        names.append(name)
    return tuple(names)


def _below_titles(name: str, rows: list[Record]) -> int:
    """The first row that spans the table, if all above it are plainly no part of it."""
    extents = sorted(extent(cells) for _, cells in rows[:200])
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows[:_MOST_TITLES]]
    usual = extents[len(extents) // 2]
    at = next(
        (
            i
            for i, cells in enumerate(filled)
            if extent(rows[i][1]) >= usual and (2 * cells > max(filled) or cells == max(filled) - 1)
        ),
        0,
    )
    gap = len(rows) > 2 and rows[1][0] > rows[0][0] + 1 and rows[2][0] == rows[1][0] + 1
    if at == 0 and not (gap and "\n" not in "".join(rows[0][1])):
        return 0
    (line, cells), (above, title) = rows[max(at, 1)], rows[max(at, 1) - 1]
    numbers = _numeric(_cells(rows[max(at, 1) + 1 :]), len(cells))
    labelled = any(cells[i].strip() and not NUMBER.fullmatch(cells[i]) for i in numbers)
    if at == 0 and numbers:  # An empty line stands under the first, which is as wide as the rest.
        return int(all(not NUMBER.fullmatch(cells[i]) for i in numbers))
    sentence = extent(title) == 1 and not re.fullmatch(r"\s*\w+\s*", title[0])
    if at == 0 or not (line > above + 1 or labelled or sentence):
        raise DataError(
            f"{printable(name)}, line {rows[0][0]:,}: {listing(rows[0][1], 3)} may be the header or "
            f"a title. Pass header={rows[0][0] - 1} if it is the header, or header={line - 1} if "
            f"line {line:,} is. If the values are not cut where they should be, pass delimiter=."
        )
    return at


# Whether a row at the top holds names, or values like those of the rows below it.


def _column(rows: Sequence[Cells], number: int) -> list[str]:
    return [cell for row in rows if number < len(row) and (cell := row[number].strip())]


def _numeric(rows: Sequence[Cells], width: int) -> list[int]:
    """The columns that mostly hold numbers."""
    columns = (_column(rows[:_MOST_ROWS], number) for number in range(min(width, _MOST_COLUMNS)))
    return [
        number
        for number, cells in enumerate(columns)
        if 2 * sum(NUMBER.fullmatch(cell) is not None for cell in cells) > len(cells)
    ]


def _label_in(cells: Cells, rows: Sequence[Cells]) -> str | None:
    """A word over a column of numbers, if the row has such words and no numbers there."""
    found = None
    for number in _numeric(rows, len(cells)):
        if (cell := cells[number].strip()) and cell not in MARKERS:
            if NUMBER.fullmatch(cell):
                return None
            if re.search(r"[^\W\d_]|[%°$€£¥]", cell) and not re.match(r"\W*\d[\d.,]*( |$)", cell):
                found = found or (None if cell in _column(rows, number) else cell)
    return found


def _value_in(cells: Cells, rows: Sequence[Cells]) -> str | None:
    """A cell that shows the row to be one of the rows below it, and not their header."""
    over = [cells[i].strip() for i in _numeric(rows, len(cells)) if cells[i].strip()]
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
