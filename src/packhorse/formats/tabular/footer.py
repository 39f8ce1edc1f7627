"""Finding the rows at the end of a table that are no data: totals, and notes.

    region   sales
    North       10
    South       20
    Total       30      a total: it adds up the rows above it

    Source: census      a note: prose in a nearly empty row that is set apart from the table

These are heuristics, so what they find is refused unless the user has passed ``extra_rows=``.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.formats.base import ParsedBlock
from packhorse.formats.tabular.cells import NUMBER, CellType
from packhorse.store.layout import single
from packhorse.util.arrays import Array

_MAYBE_TOTAL = (
    r"(?i)^\s*((grand|sub)[ -]?)?(tota(le?s?|al)|summ?[ae]?|gesamt\w*|insgesamt|all|average|mean"
    r"|итого|всего|[合总總小][计計]|합계)($|[\s:(].{0,30}$)"
)
"""The labels that make a row a total if its numbers add up."""
_SURELY_TOTAL = (
    r"^\s*((Grand|GRAND) [Tt]otal|Totals?|(GRAND )?TOTALS?|Gesamt|Итого|[合总總][计計]|합계):?\s*$"
)
"""The labels that make the last row a total whatever its numbers are."""
_NOTE = re.compile(r"\s*([*#©†]|(notes?|sources?|generated|exported|created)\b)", re.IGNORECASE)
_MOST_NOTES, _MOST_COLUMNS, _MOST_TOTALS = 30, 200, 500


def begins_as_note(cell: str) -> bool:
    """Return whether a cell begins as notes do, such as with a star or with "Source"."""
    return _NOTE.match(cell) is not None


def is_note(cell: str) -> bool:
    """Return whether a cell that is alone in its row is prose."""
    return begins_as_note(cell) or re.search(r"[^\W\d_]\S*\s+\S", cell) is not None


def extra_rows(parsed: ParsedBlock, whole: bool) -> dict[int, str]:
    """Return the rows of a file's last block that are no data, each with the reason.

    ``whole`` says that the block is also the first, so that all that a total adds up is in it.
    """
    columns = list(map(single, parsed.table.columns[:_MOST_COLUMNS]))
    if len(columns) < 2 or len(parsed.lines) < 2:
        return {}
    filled = np.array(list(map(_is_filled, columns)))
    notes = _find_notes(columns, filled, parsed.lines)
    end = min(notes, default=len(parsed.lines))
    return _find_totals([column[:end] for column in columns], filled[:, :end], whole) | notes


def _is_filled(column: pa.Array) -> Array:
    """Return which cells are neither missing nor blank."""
    if column.type == pa.large_string():
        column = pc.if_else(pc.equal(pc.utf8_trim(column, " "), ""), None, column)
    return np.asarray(column.is_valid())


def _find_notes(columns: list[pa.Array], filled: Array, lines: Array) -> dict[int, str]:
    """Return the last rows, from the highest that is prose and stands out from the table.

    The search goes up from the end, and stops at the first row that is too full to be a note.
    ``filled`` says for each column which of its cells have a value.
    """
    counts, found = filled.sum(0), dict[int, str]()
    for row in range(len(counts) - 1, max(0, len(counts) - _MOST_NOTES), -1):
        first_column = columns[int(filled[:, row].argmax())]
        cell = str(first_column[row].as_py())
        # Such as "Source:", with its text in a second cell.
        pair = begins_as_note(cell) and counts[row] == 2 and (len(columns) > 3 or cell[-1] == ":")
        no_numbers = not any(NUMBER.fullmatch(str(each[row].as_py())) for each in columns)
        few_words = no_numbers and 3 * counts[row] <= len(columns)
        if counts[row] > 1 and not pair and not few_words:
            break
        # A value with a line break in it also makes the next row begin more than a line later.
        spans_lines = "\\n" in str([each[row - 1] for each in columns])
        after_gap = lines[row] > lines[row - 1] + 1 and not spans_lines
        # In a sparse table, any row may have a single value.
        as_empty = np.count_nonzero(counts[:row] <= counts[row])
        unusual = as_empty <= _MOST_NOTES // 10 + row // 1000
        unusual &= counts[:row].max() > counts[row] or bool(pair)
        unlike_column = _is_unlike(cell, first_column[:row], len(columns), bool(found))
        prose = is_note(cell) or (found and no_numbers)
        if prose and (after_gap or (unlike_column and unusual)):
            found = dict.fromkeys(range(row, len(counts)), "is a note under the table")
    return found


def _is_unlike(cell: str, above: pa.Array, width: int, over_note: bool) -> bool:
    """Return whether a cell of prose is unlike the values above it, in a table of some width."""
    if begins_as_note(cell) or _as_numbers(above) is not None:
        return True
    if width <= 2 or above.type != pa.large_string():
        return False
    longest = pc.max(pc.utf8_length(above)).as_py() or 0
    return over_note or (cell.count(" ") > 1 and len(cell) > 1.5 * longest)


def _as_numbers(column: pa.Array) -> Array | None:
    """Return a column's numbers, with 0 for a gap, or None if it has none or anything else."""
    values = column
    if column.type == pa.large_string():
        tried = (CellType("float", mark).read(column, ("NA", "-")) for mark in ".,")
        values = next((each for each in tried if each is not None), None)
    if values is None or values.null_count == len(values):
        return None
    return np.asarray(values.cast(pa.float64(), safe=False).fill_null(0))


def _find_totals(columns: list[pa.Array], filled: Array, whole: bool) -> dict[int, str]:
    """Return the rows that are totals.

    The candidates are the rows with a label such as "Total" in their first three cells, and a last
    row that lacks a value which all others have. One is a total if most of its numbers add up.
    """
    size = filled.shape[1]
    labelled, surely = np.zeros((2, size), bool)
    for column in columns[:3]:
        if column.type == pa.large_string():
            labelled |= np.asarray(pc.match_substring_regex(column, _MAYBE_TOTAL))
            surely |= np.asarray(pc.match_substring_regex(column, _SURELY_TOTAL))
    candidates = np.flatnonzero(labelled)[-_MOST_TOTALS:].tolist()
    if size > 3 and not labelled[-1] and (filled[:, :-1].all(1) & ~filled[:, -1]).any():
        candidates.append(size - 1)
    if not candidates:
        return {}

    label_rows = pa.array(labelled)
    converted = (_as_numbers(_without_labels(column, label_rows)) for column in columns)
    numbers = [values for values in converted if values is not None]
    is_data = ~np.isin(np.arange(size), candidates)
    found, start = {}, 0
    for row in candidates:
        adds_up = [
            _adds_up(values, row, start, is_data, whole, bool(labelled[row]))
            for values in numbers
            if values[row]
        ]
        # For a labelled row at the very end, one column that adds up is enough.
        closes_table = labelled[row] and row == candidates[-1] and row >= size - 3
        if 2 * sum(adds_up) > len(adds_up) or (closes_table and any(adds_up)):
            found[row] = "adds up other rows"
        start = row + 1
    # A plain total may be a rate, or count rows that are not listed.
    if numbers and surely[-1] and surely.sum() == 1:
        return found | {size - 1: "is a total"}
    # A class may be called "all" or "total", and then few of its rows add up.
    return found if 2 * len(found) >= len(candidates) else {}


def _without_labels(column: pa.Array, rows: pa.Array) -> pa.Array:
    """Make the words in some rows null, since a total's label may stand in a column of numbers."""
    if column.type != pa.large_string():
        return column
    return pc.if_else(pc.and_(rows, pc.match_substring_regex(column, r"\pL")), None, column)


def _adds_up(
    values: Array, row: int, start: int, is_data: Array, whole: bool, labelled: bool
) -> bool:
    """Return whether a row's number is the sum of those above it.

    In a ``labelled`` row it may be rounded, and may also be their mean, a subtotal of the rows from
    ``start`` on, or in the first row the sum of all below.
    """
    value, above = values[row], values[:row][is_data[:row]]
    if not whole and row == len(values) - 1 and (labelled or len(above) > 20):
        # The rows of earlier blocks are not at hand, so it can only be seen to be large enough.
        return bool(value >= above.sum() > 0)
    expected = [above.sum()] if len(above) > 1 else []
    if labelled and row > start:
        expected.append(values[start:row].sum())
    if labelled and whole and row == 0 and is_data.sum() > 1:
        expected.append(values[is_data].sum())
    if labelled and len(above) > 2 and np.ptp(above):
        expected.append(above.mean())
    return bool(np.isclose(value, expected, rtol=0.005 if labelled else 1e-6, atol=0).any())
