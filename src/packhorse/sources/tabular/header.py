"""Finding a table's header among the first rows of a file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from packhorse import limits
from packhorse.errors import DataError
from packhorse.messages import count, listing, printable, show

Header: TypeAlias = Literal["auto"] | bool | int | tuple[str, ...]
Record: TypeAlias = tuple[int, Sequence[str]]
"""The line on which a row begins, and its cells."""
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_MOST_TITLES = 50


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


def find_layout(name: str, sample: list[Record], header: Header) -> Layout:
    """The layout of a file that begins with the rows of ``sample``."""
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
        return Layout(_names([*given] or [""] * len(rows[0][1]), rows), 1, None)
    if header == "auto":
        at = _below_titles(name, rows)
        _check_is_header(name, rows[at], rows[at + 1 :])
    else:
        above = 0 if header is True else header
        at = next((i for i, (line, _) in enumerate(rows) if line > above), len(rows))
        if at == len(rows):
            raise DataError(f"{printable(name)}: header={header} lies past the table. Lower it.")
    line, cells = rows[at]
    first = next((begins for begins, _ in sample if begins > line), 2**62)
    return Layout(_names(cells, rows[at + 1 :]), first, line, at)


def _names(cells: Sequence[str], rows: list[Record]) -> tuple[str | None, ...]:
    names: list[str | None] = []
    taken = {cell.strip(" \t\n\r\xa0\ufeff") for cell in cells}
    seen: Counter[str] = Counter()
    for number, cell in enumerate(cells):
        name = cell.strip(" \t\n\r\xa0\ufeff")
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
    numeric = _numeric(rows[max(at, 1) + 1 :], len(cells))
    labelled = any(cells[i].strip() and not _NUMBER.fullmatch(cells[i]) for i in numeric)
    if at == 0 and numeric:  # An empty line stands under the first, which is as wide as the rest.
        return int(all(not _NUMBER.fullmatch(cells[i]) for i in numeric))
    sentence = extent(title) == 1 and not re.fullmatch(r"\s*\w+\s*", title[0])
    if at == 0 or not (line > above + 1 or labelled or sentence):
        raise DataError(
            f"{printable(name)}, line {rows[0][0]:,}: {listing(rows[0][1], 3)} may be the header or "
            f"a title. Pass header={rows[0][0] - 1} if it is the header, or header={line - 1} if "
            f"line {line:,} is. If the values are not cut where they should be, pass delimiter=."
        )
    return at


def _numeric(rows: list[Record], width: int) -> list[int]:
    """The columns that mostly hold numbers."""
    found = []
    for number in range(min(width, 200)):
        cells = [row[number] for _, row in rows[:100] if number < len(row) and row[number].strip()]
        if 2 * sum(_NUMBER.fullmatch(cell) is not None for cell in cells) > len(cells):
            found.append(number)
    return found


def _check_is_header(name: str, record: Record, rows: list[Record]) -> None:
    line, cells = record
    over = [cells[i].strip() for i in _numeric(rows, len(cells)) if cells[i].strip()]
    # Such as years, or the 0, 1, 2 that pandas writes for columns without names.
    counted = all(map(str.isdecimal, over)) and len(over) > 1
    counted = counted and list(map(int, over)) == [*range(int(over[0]), int(over[0]) + len(over))]
    counted = counted and (int(over[0]) == 0 or 1800 < int(over[0]) < 2200)
    suspects = [] if counted or not all(map(_NUMBER.fullmatch, over)) else over
    if not over and len(cells) > 1:
        others = [row for _, row in rows if row != cells and len(row) == len(cells)]
        suspects = [
            cell
            for i, cell in enumerate(cells[:200])
            if cell.strip() and 20 * sum(row[i] == cell for row in others) > max(20, len(others))
        ]
    if suspects:
        raise DataError(
            f"{printable(name)}, line {line:,}: expected the names of the columns, found "
            f"{show(suspects[0])}, which looks like a value. If the table has no header, pass "
            f"header=False or a list of names. If this is its header, pass header={line - 1}."
        )
