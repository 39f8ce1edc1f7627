"""Finding a table's header among the first rows of a file.

    Sales in 2024              a title, which ``_skip_titles`` passes over
             North   North     a header of several rows, which ``_header_rows`` finds, and
    item     spring  autumn    whose names ``_join_levels`` joins, as in "North_spring"
             kg      kg        units, which ``_skip_units`` drops or refuses
    apples   10      12        the first row of data

``find_layout`` takes these steps in turn, and the functions after them judge whether one row holds
names or values. Where the rows leave a doubt, the error says which ``header=`` settles it.
Throughout, ``rows`` are the rows that are not blank, and ``at`` and ``stop`` are indexes into them.
"""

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
_MOST_TITLES, _MOST_LEVELS = 50, 4
_SPACES = " \t\n\r\xa0\ufeff"

Header: TypeAlias = Literal["auto"] | bool | int | range | tuple[str, ...]
"""The option ``header=``. A number counts the lines above it, and a range does for each of its rows."""
ExtraRows: TypeAlias = Literal["drop", "keep"] | None
"""What is done with rows that seem to be no data. None refuses them."""
Record: TypeAlias = tuple[int, Sequence[str]]
"""The line on which a row begins, and its cells."""


@dataclass(frozen=True)
class TableLayout:
    """The place of a table in its file, and its columns. One named None must be empty."""

    names: tuple[str | None, ...]
    first: int
    """The line on which the rows may begin."""
    header: int | None
    """The line of the header."""
    titles: int = 0
    """How many rows above the header are not empty."""


def used_width(cells: Sequence[str]) -> int:
    """Count a row's cells, up to its last that is not blank."""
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
    extra: ExtraRows,
    markers: Collection[str],
    merged: Collection[int] = (),
) -> TableLayout:
    """Find the header and the first row of data of a file that begins with ``sample``.

    ``markers`` are the user's for missing values. In ``merged`` lines, a cell spans several columns.
    """
    rows = [record for record in sample if used_width(record[1])]
    if not rows:
        return TableLayout((), 1, None)
    check_width(name, max(len(cells) for _, cells in rows))
    if header is False or isinstance(header, tuple):
        return TableLayout(_names_without_header(name, rows, header or ()), 1, None)
    if header == "auto":
        at, stop = _guess_header(name, rows, merged)
    else:
        at, stop = _locate_header(name, rows, 0 if header is True else header)
    cells = _join_levels(rows[at:stop], merged)
    if stop == at + 1 and _has_row_names(rows[at:], declared=header != "auto"):
        cells = ["", *cells]
    if extra != "keep":
        # The user's markers of missing values must not be taken for units.
        masked: list[Record] = [
            (line, ["NA" if cell in markers else cell for cell in row])
            for line, row in rows
            if markers
        ]
        stop = _skip_units(name, masked or rows, at, stop, extra)
    first = next((line for line, _ in sample if line > rows[stop - 1][0]), 2**62)
    return TableLayout(_unique_names(cells, rows[stop:]), first, rows[at][0], at)


def _names_without_header(name: str, rows: list[Record], given: Cells) -> tuple[str | None, ...]:
    """Name the columns of a table that has no header: as they are ``given``, or by number."""
    width = max(used_width(cells) for _, cells in rows)
    if given and not width <= len(given) <= max(len(cells) for _, cells in rows):
        raise DataError(
            f"{printable(name)}: header= has {count(len(given), 'name')}, and the table has "
            f"{count(width, 'column')}. Give each column one name."
        )
    return _unique_names([each.strip(_SPACES) for each in given] or [""] * len(rows[0][1]), rows)


def _guess_header(name: str, rows: list[Record], merged: Collection[int]) -> tuple[int, int]:
    """Return where the header starts and stops, and refuse one that looks like a row of data."""
    at = 0 if _has_row_names(rows, declared=False) else _skip_titles(name, rows)
    at, stop = _header_rows(name, rows, at, merged)
    line, cells = rows[at]
    if stop == at + 1 and (value := _value_in(cells, _cells(rows[stop:]))) is not None:
        raise DataError(
            f"{printable(name)}, line {line:,}: expected the names of the columns, found "
            f"{show(value)}, which looks like a value. If the table has no header, pass header="
            f"False or a list of names. If this is its header, pass header={line - 1}."
        )
    return at, stop


def _locate_header(name: str, rows: list[Record], header: int | range) -> tuple[int, int]:
    """Return where the header starts and stops, given the number of lines above it."""
    above = header if isinstance(header, range) else [header]
    at = next((i for i, (line, _) in enumerate(rows) if line > above[0]), None)
    if at is None:
        raise DataError(f"{printable(name)}: header={above[0]} lies past the table. Lower it.")
    return at, max(at + 1, sum(line <= above[-1] + 1 for line, _ in rows))


def _cells(rows: list[Record]) -> list[Sequence[str]]:
    return [cells for _, cells in rows]


def _has_row_names(rows: list[Record], declared: bool) -> bool:
    """Return whether each row has one cell more than the header, which R writes for the row's name.

    Unless the user has ``declared`` the first row to be the header, it must also look like one.
    """
    (line, names), body = rows[0], _cells(rows[1:])
    if not body or {len(cells) for cells in body} != {len(names) + 1}:
        return False
    firsts, lasts = {cells[0].strip() for cells in body}, [cells[-1] for cells in body]
    # A space after the last delimiter alone shows a comma in a text that lacks its quotes.
    spaced = any(cell[:1] == " " for cell in body[0][1:])
    all_differ = len(firsts - {""}) == len(body)
    mostly_filled = 2 * sum(map(bool, lasts)) > len(body)
    if spaced or not all_differ or not mostly_filled:
        return False
    if declared:
        return True
    like_names = all(map(str.strip, names)) and (len(names) > 1 or " " not in names[0].strip())
    data_follows = rows[1][0] == line + 1 and _value_in(body[0], body[1:] or body) is not None
    return like_names and data_follows and _value_in(["", *names], body) is None


def _header_rows(
    name: str, rows: list[Record], at: int, merged: Collection[int]
) -> tuple[int, int]:
    """Widen the header at ``at`` to all its rows, where one name stands over several columns.

    Return where it starts and stops. The signs of another row are merged cells, and names that
    repeat.
    """

    def repeats(start: int, stop: int) -> bool:
        names = list(filter(None, _join_levels(rows[start:stop], merged)))
        return len(set(names)) < len(names)

    def adjacent(upper: int) -> bool:
        return 0 <= upper < len(rows) - 1 and rows[upper + 1][0] == rows[upper][0] + 1

    start, stop = at, at + 1
    # Go down while the row above has merged cells, unless this one holds values.
    while stop - start < _MOST_LEVELS and adjacent(stop - 1) and rows[stop - 1][0] in merged:
        (above, upper), (line, lower) = rows[stop - 1 : stop + 1]
        below = _cells(rows[stop + 1 :])
        pairs = [(a.strip(), b.strip()) for a, b in zip(upper, lower, strict=True) if b.strip()]
        tall = any(a == b for a, b in pairs)  # A cell is merged over both rows.
        if not tall and _value_in(lower, below) is not None:
            break
        if not tall and all(a for a, _ in pairs) and _word_over_numbers(lower, below) is None:
            raise DataError(
                f"{printable(name)}, line {line:,}: it stands under merged cells, and may hold names "
                f"or values. Pass header={list(range(rows[at][0] - 1, line))} if it is a part of the "
                f"header, or header={above - 1} if not."
            )
        stop += 1
    # Go up while the row above has merged cells, or has names while those so far repeat.
    while stop - start < _MOST_LEVELS and adjacent(start - 1):
        line, upper = rows[start - 1]
        if line not in merged and not (repeats(start, stop) and sum(map(bool, upper)) > 1):
            break
        start -= 1
    # Text has no merged cells: two rows that each repeat names may together tell the columns apart.
    if stop == start + 1 and adjacent(at):
        pair = repeats(at, stop) and repeats(stop, stop + 1) and not repeats(at, stop + 1)
        if pair and _word_over_numbers(rows[stop][1], _cells(rows[stop + 1 :])) is not None:
            stop += 1
    # The upper of two rows may be a title, if the names under it need no more.
    spare_row = stop - start == 2 and rows[start][0] in merged and not repeats(start + 1, stop)
    if spare_row and _is_merged_title(*_cells(rows[start:stop])):
        start += 1
    return start, stop


def _is_merged_title(upper: Cells, lower: Cells) -> bool:
    """Return whether a row's only merged cell begins in the first column, over a row of names."""
    spans = {left for left, right in pairwise(upper) if left and left == right}
    in_both = (set(upper) & set(lower)) - {""}
    return spans == {upper[0]} and all(lower[: used_width(upper)]) and not in_both


def _join_levels(levels: list[Record], merged: Collection[int]) -> list[str]:
    """Join each column's names from all rows of a header.

    In a text file a merged cell is a name and then blanks, so a blank takes the name to its left.
    """
    width, rows = max(len(cells) for _, cells in levels), []
    for number, (line, cells) in enumerate(levels, 1):
        row = [*(cell.strip(_SPACES) for cell in cells), *[""] * (width - len(cells))]
        if number < len(levels) and line not in merged:
            last = max(used_width(each) for _, each in levels)
            for column in range(1, last):
                row[column] = row[column] or row[column - 1]
        rows.append(row)
    return ["_".join(dict.fromkeys(filter(None, parts))) for parts in zip(*rows, strict=True)]


def _skip_units(name: str, rows: list[Record], at: int, stop: int, extra: ExtraRows) -> int:
    """Return the first row of data, past any rows of words that stand over columns of numbers.

    Such rows may be units, more of the header, or the real header under a note. They are dropped only
    if they may be units and ``extra`` says so, and are otherwise refused.
    """
    after_gaps = [i for i in range(stop + 1, min(stop + 8, len(rows))) if _follows_gap(rows, i)]
    for start in [stop, *after_gaps]:
        end, word = start, None
        while end + 2 < len(rows) and (
            label := _word_over_numbers(rows[end][1], _cells(rows[end + 1 :]))
        ):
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


def _unique_names(cells: Sequence[str], rows: list[Record]) -> tuple[str | None, ...]:
    """Make a header's cells into names that differ. A column with no name and no value gets None."""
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


def _follows_gap(rows: list[Record], at: int) -> bool:
    """Return whether an empty line stands above a row, and not just a value of several lines."""
    above, cells = rows[at - 1]
    return rows[at][0] > above + 1 and "\n" not in "".join(cells)


def _first_full_row(rows: list[Record]) -> int:
    """Return the first row that is as wide as most are and has most of its cells, or else 0."""
    widths = sorted(used_width(cells) for _, cells in rows[:200])
    usual = widths[len(widths) // 2]
    counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows[:_MOST_TITLES]]
    for at, filled in enumerate(counts):
        mostly_filled = 2 * filled > max(counts) or filled == max(counts) - 1
        if mostly_filled and used_width(rows[at][1]) >= usual:
            return at
    return 0


def _skip_titles(name: str, rows: list[Record]) -> int:
    """Return the first row that spans the table, if all above it are plainly no part of it."""
    at = _first_full_row(rows)
    first_is_apart = len(rows) > 2 and _follows_gap(rows, 1) and rows[2][0] == rows[1][0] + 1
    if at == 0 and not first_is_apart:
        return 0
    candidate = max(at, 1)
    (above, title), (line, cells) = rows[candidate - 1 : candidate + 1]
    numbers = _number_columns(_cells(rows[candidate + 1 :]), len(cells))
    if at == 0 and numbers:  # An empty line stands under the first, which is as wide as the rest.
        return int(all(not NUMBER.fullmatch(cells[i]) for i in numbers))
    names_numbers = any(cells[i].strip() and not NUMBER.fullmatch(cells[i]) for i in numbers)
    under_sentence = used_width(title) == 1 and not re.fullmatch(r"\s*\w+\s*", title[0])
    if at == 0 or not (line > above + 1 or names_numbers or under_sentence):
        raise DataError(
            f"{printable(name)}, line {rows[0][0]:,}: {listing(rows[0][1], 3)} may be the header or "
            f"a title. Pass header={rows[0][0] - 1} if it is the header, or header={line - 1} if "
            f"line {line:,} is. If the values are not cut where they should be, pass delimiter=."
        )
    return at


# The rest judges whether a row at the top holds names, or values like those of the rows below it.


def _column(rows: Sequence[Cells], number: int) -> list[str]:
    """Return the cells of one column that are not blank."""
    return [cell for row in rows if number < len(row) and (cell := row[number].strip())]


def _number_columns(rows: Sequence[Cells], width: int) -> list[int]:
    """Return the indexes of the columns that mostly hold numbers."""
    columns = (_column(rows[:_MOST_ROWS], number) for number in range(min(width, _MOST_COLUMNS)))
    return [
        number
        for number, cells in enumerate(columns)
        if 2 * sum(NUMBER.fullmatch(cell) is not None for cell in cells) > len(cells)
    ]


def _word_over_numbers(cells: Cells, rows: Sequence[Cells]) -> str | None:
    """Return a word or unit that a row has over a column of numbers, unless it has a number there."""
    found = None
    for number in _number_columns(rows, len(cells)):
        if (cell := cells[number].strip()) and cell not in MARKERS:
            if NUMBER.fullmatch(cell):
                return None
            if re.search(r"[^\W\d_]|[%°$€£¥]", cell) and not re.match(r"\W*\d[\d.,]*( |$)", cell):
                found = found or (None if cell in _column(rows, number) else cell)
    return found


def _value_in(cells: Cells, rows: Sequence[Cells]) -> str | None:
    """Return a cell that shows a row to be like the ``rows`` below it, or None if it may be names.

    The first kind of evidence that the table has decides: numbers, a value that occurs again,
    categories, ids and paths, sentences, and last of all phrases.
    """
    over_numbers = [cell for i in _number_columns(rows, len(cells)) if (cell := cells[i].strip())]
    if over_numbers:
        are_values = not _count_up(over_numbers) and all(map(NUMBER.fullmatch, over_numbers))
        return over_numbers[0] if are_values else None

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
    if any(_names_answers(*each) for each in columns):
        return None
    if ids := [(cell, column) for cell, column in columns if _mostly(_shape_of, column)]:
        # A name over ids or paths settles it, and so does one more of them.
        alike = all(_shape_of(top) and _shape_of(top) in map(_shape_of, rest) for top, rest in ids)
        return ids[0][0] if alike else None
    prose = [cell for cell, column in columns if _mostly(_SENTENCE.match, column)]
    if prose and all(map(_SENTENCE.match, prose)):
        return prose[0]
    phrases = len(columns) > 1 and all(_is_phrase(*each) for each in columns)
    return columns[0][0] if phrases else None


def _count_up(cells: list[str]) -> bool:
    """Return whether cells are successive years, or the 0, 1, 2 that pandas writes for no names."""
    if len(cells) < 2 or not all(map(str.isdecimal, cells)):
        return False
    first = int(cells[0])
    successive = list(map(int, cells)) == list(range(first, first + len(cells)))
    return successive and (first == 0 or 1800 < first < 2200)


def _names_answers(cell: str, column: list[str]) -> bool:
    """Return whether a cell is a question over answers, or stands over a few other categories."""
    question = cell.endswith("?") and not any(each.endswith("?") for each in column)
    categories = cell not in column and 5 * len(set(column)) <= len(column)
    return len(column) >= 10 and (question or categories)


def _mostly(test: Callable[[str], object], column: list[str]) -> bool:
    """Return whether at least two thirds of a column's cells pass a test."""
    return 3 * sum(map(bool, map(test, column))) >= 2 * len(column)


def _shape_of(cell: str) -> str:
    """Return the pattern of an id, a date or a path, as "A0-0" is that of "AB12-3"; or else ""."""
    if location := _LOCATION.search(cell):
        return location[0]
    if re.fullmatch(r"[\da-f-]{12,}", cell) and re.search("[a-f]", cell):
        return "hash"
    if cell.count(" ") > 1 or not re.search(r"\d", cell):
        return ""
    return re.sub(r"\d+", "0", re.sub("[A-Z]+", "A", re.sub("[a-z]+", "a", cell)))


def _is_phrase(cell: str, column: list[str]) -> bool:
    """Return whether a cell is some words, not written as a title, and as long as those below it."""
    sizes = sorted(map(len, column))
    usual = sizes[len(sizes) // 10] - 2 <= len(cell) <= sizes[-1 - len(sizes) // 10] + 2
    plain = not _WORD.fullmatch(cell) and not cell.istitle() and not cell.isupper()
    return usual and plain and _mostly(lambda each: " " in each, column)
