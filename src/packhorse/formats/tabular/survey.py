"""Finding each column's type from its cells in all files: the first type that every cell fits."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import DataError
from packhorse.formats.base import ParsedBlock
from packhorse.formats.tabular.cells import MARKERS, NUMBER, CellType, null_markers
from packhorse.messages import printable, show
from packhorse.store.layout import bytes_in, offsets_in, single

_INT, _FLOAT, _BOOL = CellType("int"), CellType("float"), CellType("bool")
_COMMA_INT, _COMMA_FLOAT = CellType("int", ","), CellType("float", ",")
_NUMBER_LIKE = f"^{NUMBER.pattern}$"
_AMOUNT = r"^\s*-?(\p{Sc} ?-?\d[\d.,]*|\d[\d.,]*.?[%\p{Sc}])\s*$"
_RESPELLED = r"^\s*(\+\d|-?[.,]\d|-0$)|[.,](\d+0)?\s*$|\dE|\de\d"
"""A number that would not be written so again, such as +44, .5, 250.10 or 1E5."""
_CODE = r"^\s*[-+]?(0\d[\d.]*|\d{7,}|\d+(,\d+){2,}|\d+(\.\d+){2,}|\d+[eE]\d{3,})\s*$"


@dataclass(frozen=True)
class ValueOptions:
    """The options for a table's values. In ``types`` and ``missing``, None stands for every column."""

    types: Mapping[str | None, str]
    missing: Mapping[str | None, tuple[str, ...]]
    decimal: Literal[".", ","] | None

    @property
    def key(self) -> str:
        """The options as they are written in ``Format.key``."""
        return f"Options(types={self.types!r}, missing={self.missing!r}, decimal={self.decimal!r})"

    def declared(self, name: str) -> str | None:
        """Return a column's type, if the user has given one."""
        return self.types.get(name, self.types.get(None))

    def mask_cells(self, name: str, cells: pa.Array) -> tuple[pa.Array, tuple[str, ...]]:
        """Make the user's markers null. Return the cells, and the markers that hold among numbers."""
        markers = self.missing.get(name, self.missing.get(None))
        return (cells, MARKERS) if markers is None else (null_markers(cells, markers), markers)

    def mask_floats(self, name: str, values: pa.Array) -> pa.Array:
        """Make those floats null that equal a marker, however they were spelled."""
        markers = self.missing.get(name, self.missing.get(None, ()))
        numbers = [float(each) for each in markers if re.fullmatch(r"-?\d+(\.\d*)?", each)]
        return null_markers(values, numbers) if numbers and values.type == pa.float64() else values


@dataclass
class _ColumnEvidence:
    """What has been seen of one column, in the files that have one delimiter."""

    possible: list[CellType]
    """The types that every cell so far fits."""
    values: int = 0
    """How many cells have been read as values, and not as missing."""
    words: bool = False
    """Whether any cell is not empty."""
    commas: bool = False
    example: str = ""
    """The place and the text of a value that is no plain whole number, for a message."""
    stray: str = ""
    """The place and the text of a value that has made text of a column of numbers."""
    respelled: str = ""
    """The place and the text of a number whose spelling its value does not keep."""
    merges: bool = False
    """Whether one number has been seen in two spellings."""


@dataclass(frozen=True)
class ColumnTypes:
    """The type of each column under each delimiter. None is a column with nothing in it."""

    cell_types: dict[tuple[str, str], CellType | None]
    notes: tuple[str, ...]
    firm: bool
    """Whether more rows can change the types only by not fitting them."""
    respelled: dict[str, tuple[str, bool]]
    """The columns of numbers that lose their spelling, as ``DatasetMetadata`` has them."""


@dataclass
class TypeSurvey:
    """The evidence for each column's type, gathered block by block."""

    options: ValueOptions
    unit: str
    _seen: dict[tuple[str, str], _ColumnEvidence] = field(default_factory=dict)

    def add(self, file: str, delimiter: str, parsed: ParsedBlock) -> None:
        """Take in a block of cells."""
        for name in parsed.table.column_names:
            if len(parsed.lines) and parsed.table[name].type != pa.large_string():
                continue  # The file has said what its type is.
            kind = self.options.declared(name)
            cell_types = [
                replace(cell_type, declared=kind is not None)
                for cell_type in (_INT, _FLOAT, _COMMA_INT, _COMMA_FLOAT, _BOOL)
                if kind in (None, cell_type.kind)
                and (cell_type is _BOOL or self.options.decimal in (None, cell_type.mark))
            ]
            seen = self._seen.setdefault((delimiter, name), _ColumnEvidence(cell_types))
            if seen.possible and len(parsed.lines):
                self._narrow(seen, file, name, parsed)

    def _narrow(self, seen: _ColumnEvidence, file: str, name: str, parsed: ParsedBlock) -> None:
        """Rule out the types that a block of a column does not fit, and note examples for messages."""
        cells, markers = self.options.mask_cells(name, single(parsed.table[name]))

        def found(row: int) -> str:
            place = f"{printable(file)}, {self.unit} {parsed.lines[row]:,}, column {show(name)}"
            return f"{place}: found {show(cells[row].as_py())}"

        before = seen.possible
        digits = replace(_INT, plain=True).read(cells, markers)
        if digits is not None and abs(pc.max(pc.abs(digits)).as_py() or 0) < 10**15:
            empty = digits.null_count == len(digits)
            results = [digits if empty or each.kind != "bool" else None for each in before]
        else:
            results = [cell_type.read(cells, markers) for cell_type in before]
            seen.commas = seen.commas or ord(",") in bytes_in(cells)
            if digits is None and not seen.example:
                seen.example = found(replace(_INT, plain=True).first_mismatch(cells, markers))
        seen.possible = [each for each, got in zip(before, results, strict=True) if got is not None]
        seen.words = seen.words or bool(pc.max(pc.binary_length(pc.utf8_trim(cells, " "))).as_py())
        if digits is None and not seen.respelled and any(e.kind != "bool" for e in seen.possible):
            row = _first_respelled(cells)
            seen.respelled = "" if row < 0 else found(row)
        if (values := next((got for got in results if got is not None), None)) is not None:
            seen.values += len(values) - values.null_count
            seen.merges = seen.merges or bool(seen.respelled and _merges(cells, values))
            return
        filled = null_markers(cells, ["", *markers]).drop_null()
        numbers = pc.match_substring_regex(filled, f"{_NUMBER_LIKE}|{_AMOUNT}").true_count
        row = max(cell_type.first_mismatch(cells, markers) for cell_type in before)
        code = pc.match_substring_regex(cells[row : row + 1], _NUMBER_LIKE).true_count
        code = code and pc.match_substring_regex(cells, _CODE).true_count
        if not code and 5 * (seen.values + numbers) >= 3 * (seen.values + len(filled)):
            seen.stray = found(row)

    def types(self, whole: bool) -> ColumnTypes:
        """Return the types so far. Only the ``whole`` of the data can be refused as ambiguous."""
        notes: list[str] = []
        marks = {
            delimiter: self._decimal_mark(delimiter, notes, whole) for delimiter, _ in self._seen
        }
        firm, cell_types, respelled = not notes, {}, {}
        columns: dict[str, dict[str, _ColumnEvidence]] = {}
        for (delimiter, name), seen in self._seen.items():
            columns.setdefault(name, {})[delimiter] = seen
        for name, evidence in columns.items():
            every = list(evidence.values())
            kinds = [
                {each.kind for each in seen.possible if each.mark == marks[key] or each == _BOOL}
                for key, seen in evidence.items()
            ]
            kind = declared = self.options.declared(name)
            if declared is None and any(seen.words for seen in every):
                fitting = set.intersection(*kinds) if any(seen.values for seen in every) else set()
                kind = next((k for k in ("int", "float", "bool") if k in fitting), "string")
            if kind == "string" and declared is None:
                firm = firm and not all(seen.possible for seen in every)
                notes += _stray_warnings(name, every)
            for key, seen in evidence.items():
                grouped = kind == "int" or marks[key] == ","
                lost = seen.respelled or (seen.example if grouped else "")
                if lost and declared is None and kind in ("int", "float"):
                    respelled[name] = lost, seen.merges
                cell_type = kind and CellType(kind, marks[key], declared is not None)
                cell_types[key, name] = cell_type or None
        return ColumnTypes(cell_types, tuple(dict.fromkeys(notes)), firm, respelled)

    def _decimal_mark(self, delimiter: str, notes: list[str], whole: bool) -> str:
        """Return the decimal mark that most columns show. A doubt is raised, or added to ``notes``."""
        if self.options.decimal is not None:
            return self.options.decimal
        votes: Counter[str] = Counter()
        examples = {}
        for (key, _), seen in self._seen.items():
            if key == delimiter and seen.values and seen.example:
                vote = _vote(seen)
                votes[vote] += 1
                examples[vote] = seen.example
        comma = votes[","] > votes["."] or (votes[","] == votes["."] > 0 and delimiter == ";")
        either = 'Pass decimal="," or decimal=".", or keep the column as text with types=.'
        doubt = None
        if comma and votes[","] == 1 and delimiter != ";":
            doubt = f"{examples[',']}, whose comma may mark decimals or divide a list. {either}"
        elif votes["1,234"] and not (comma or votes["."]):
            doubt = f"{examples['1,234']}, whose comma may mark decimals or thousands. {either}"
        elif votes["1.234"] and (comma or (delimiter == ";" and not votes["."])):
            doubt = f"{examples['1.234']}, whose point may mark decimals or thousands. {either}"
        if doubt is not None:
            if whole:
                raise DataError(doubt)
            notes.append(doubt)
        return "," if comma else "."


def _first_respelled(cells: pa.Array) -> int:
    """Find the first cell that is spelled otherwise than its value, or as 250.0 beside 250; or -1."""
    lost = pc.match_substring_regex(cells, _RESPELLED)
    if (pointed := pc.ends_with(cells, ".0")).true_count:
        also_whole = pc.is_in(pc.utf8_slice_codeunits(cells, 0, -2), cells)
        lost = pc.or_(lost, pc.and_(pointed, also_whole))
    return int(pc.index(lost, True).as_py())


def _merges(cells: pa.Array, values: pa.Array) -> bool:
    """Return whether two cells are spelled differently and have one value."""
    cells = cells.filter(values.is_valid()) if values.null_count else cells
    points = pc.find_substring(cells, ".").to_numpy()
    decimals = np.diff(offsets_in(cells)) - points
    fixed = len(cells) and points.min() > 0 and decimals.min() == decimals.max()
    text = bytes_in(cells).tobytes()
    if fixed and not any(mark in text for mark in b"+eE,"):
        return False  # A program has written them, and counting takes long.
    spellings = pc.count_distinct(pc.utf8_trim(cells, " "))
    return bool(spellings.as_py() > pc.count_distinct(values).as_py())


def _vote(seen: _ColumnEvidence) -> str:
    """Return the decimal mark that a column shows, or the kind of number that would take either."""
    possible = {replace(cell_type, declared=False) for cell_type in seen.possible}
    point, comma = bool(possible & {_INT, _FLOAT}), _COMMA_FLOAT in possible
    if not point:
        return "," if comma and _COMMA_INT not in possible else ""
    if not comma:
        return "."
    if seen.commas:
        return "1,234"
    return "1.234" if _COMMA_INT in possible and _INT not in possible else ""


def _stray_warnings(name: str, evidence: list[_ColumnEvidence]) -> list[str]:
    """Return a warning if a column is text only because of a few cells among its numbers."""
    causes = [seen.stray for seen in evidence if seen.stray]
    if all(seen.possible for seen in evidence):  # Its decimal mark is not that of the others.
        causes = [seen.example for seen in evidence if seen.example and _vote(seen)]
    return [
        f"{cause} among numbers, so the column is read as text. Mend it, or name it in missing=; "
        f'or pass types={{{show(name)}: "string"}} if the column is text.'
        for cause in causes[:1]
    ]
