"""The rows at the end of a table that are no data: totals, and notes."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.formats.base import ParsedBlock
from packhorse.formats.tabular.cells import NUMBER, Reading
from packhorse.store.layout import single
from packhorse.util.arrays import Array

_TOTAL = (
    r"(?i)^\s*((grand|sub)[ -]?)?(tota(le?s?|al)|summ?[ae]?|gesamt\w*|insgesamt|all|average|mean"
    r"|итого|всего|[合总總小][计計]|합계)($|[\s:(].{0,30}$)"
)
_PLAINLY = (
    r"^\s*((Grand|GRAND) [Tt]otal|Totals?|(GRAND )?TOTALS?|Gesamt|Итого|[合总總][计計]|합계):?\s*$"
)
_NOTE = re.compile(r"\s*([*#©†]|(notes?|sources?|generated|exported|created)\b)", re.IGNORECASE)
_MOST_NOTES, _MOST_COLUMNS, _MOST_TOTALS = 30, 200, 500


def is_keyed(cell: str) -> bool:
    """Whether a cell begins as notes do."""
    return _NOTE.match(cell) is not None


def is_note(cell: str) -> bool:
    """Whether a cell that is alone in its row is prose."""
    return is_keyed(cell) or re.search(r"[^\W\d_]\S*\s+\S", cell) is not None


def extra_rows(parsed: ParsedBlock, whole: bool) -> dict[int, str]:
    """Which rows of a file's last block are no data, and why. A ``whole`` one is also the first."""
    columns = list(map(single, parsed.table.columns[:_MOST_COLUMNS]))
    if len(columns) < 2 or len(parsed.lines) < 2:
        return {}
    filled = np.array(list(map(_filled, columns)))
    notes = _notes(columns, filled, parsed.lines)
    rows = min(notes, default=len(parsed.lines))
    return _totals([column[:rows] for column in columns], filled[:, :rows], whole) | notes


def _filled(column: pa.Array) -> Array:
    if column.type == pa.large_string():
        column = pc.if_else(pc.equal(pc.utf8_trim(column, " "), ""), None, column)
    return np.asarray(column.is_valid())


def _notes(columns: list[pa.Array], filled: Array, lines: Array) -> dict[int, str]:
    """The last rows, from one that has little but prose and is set apart from the table."""
    counts, found = filled.sum(0), dict[int, str]()
    for row in range(len(counts) - 1, max(0, len(counts) - _MOST_NOTES), -1):
        number = int(filled[:, row].argmax())
        cell, above = str(columns[number][row].as_py()), str([each[row - 1] for each in columns])
        keyed = is_keyed(cell) and counts[row] == 2 and (len(columns) > 3 or cell[-1] == ":")
        words = not any(NUMBER.fullmatch(str(each[row].as_py())) for each in columns)
        if counts[row] > 1 and not keyed and not (words and 3 * counts[row] <= len(columns)):
            break
        apart = lines[row] > lines[row - 1] + 1 and "\\n" not in above
        # In a sparse table, any row may have a single value.
        unusual = np.count_nonzero(counts[:row] <= counts[row]) <= _MOST_NOTES // 10 + row // 1000
        unusual &= counts[:row].max() > counts[row] or bool(keyed)
        column = columns[number][:row]
        said = is_keyed(cell) or _numbers(column) is not None
        if not said and len(columns) > 2 and column.type == pa.large_string():
            longest = pc.max(pc.utf8_length(column)).as_py() or 0
            said = bool(found) or (cell.count(" ") > 1 and len(cell) > 1.5 * longest)
        if (is_note(cell) or (found and words)) and (apart or (said and unusual)):
            found = dict.fromkeys(range(row, len(counts)), "is a note under the table")
    return found


def _numbers(column: pa.Array) -> Array | None:
    """A column's numbers, with 0 for a gap, if it has nothing else."""
    values = column
    if column.type == pa.large_string():
        readings = (Reading("float", mark).read(column, ("NA", "-")) for mark in ".,")
        values = next((each for each in readings if each is not None), None)
    if values is None or values.null_count == len(values):
        return None
    return np.asarray(values.cast(pa.float64(), safe=False).fill_null(0))


def _totals(columns: list[pa.Array], filled: Array, whole: bool) -> dict[int, str]:
    """The rows that add up others, and say so or, in the last row, lack what the others have."""
    size = filled.shape[1]
    named, plainly = np.zeros((2, size), bool)
    for column in columns[:3]:
        if column.type == pa.large_string():
            named |= np.asarray(pc.match_substring_regex(column, _TOTAL))
            plainly |= np.asarray(pc.match_substring_regex(column, _PLAINLY))
    lacking = size > 3 and (filled[:, :-1].all(1) & ~filled[:, -1]).any() and not named[-1]
    rows = np.flatnonzero(named)[-_MOST_TOTALS:].tolist() + [size - 1] * bool(lacking)
    if not rows:
        return {}
    blank = pa.array(named)
    numbers = [
        values
        for column in columns
        if (values := _numbers(_without_words(column, blank))) is not None
    ]
    found, start = {}, 0
    data = ~np.isin(np.arange(size), rows)
    for row in rows:
        sums = [
            _adds_up(values, row, start, data, whole, bool(named[row]))
            for values in numbers
            if values[row]
        ]
        if 2 * sum(sums) > len(sums) or (named[row] and row == rows[-1] >= size - 3 and any(sums)):
            found[row] = "adds up other rows"
        start = row + 1
    # A plain total may be a rate, or count rows that are not listed.
    if numbers and plainly[-1] and plainly.sum() == 1:
        return found | {size - 1: "is a total"}
    # A class may be called "all" or "total", and then few of its rows add up.
    return found if 2 * len(found) >= len(rows) else {}


def _without_words(column: pa.Array, rows: pa.Array) -> pa.Array:
    if column.type != pa.large_string():
        return column
    return pc.if_else(pc.and_(rows, pc.match_substring_regex(column, r"\pL")), None, column)


def _adds_up(values: Array, row: int, start: int, data: Array, whole: bool, named: bool) -> bool:
    """Whether a number is the sum or the mean of those above it, or of those since ``start``."""
    value, above = values[row], values[:row][data[:row]]
    if not whole and row == len(values) - 1 and (named or len(above) > 20):
        return bool(value >= above.sum() > 0)
    sums = [above.sum()] * (len(above) > 1) + [values[start:row].sum()] * (named and row > start)
    sums += [values[data].sum()] * (named and whole and not row and int(data.sum()) > 1)
    means = [above.mean()] if named and len(above) > 2 and np.ptp(above) else []
    return bool(np.isclose(value, sums + means, 0.005 if named else 1e-6, 0).any())
