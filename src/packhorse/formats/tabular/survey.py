"""The type of each column, from all its cells in all files: the first that every cell fits."""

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
from packhorse.formats.tabular.cells import MARKERS, NUMBER, Reading, without
from packhorse.messages import printable, show
from packhorse.store.layout import bytes_in, offsets_in, single

_INT, _FLOAT, _BOOL = Reading("int"), Reading("float"), Reading("bool")
_COMMA_INT, _COMMA_FLOAT = Reading("int", ","), Reading("float", ",")
_NUMBER_LIKE = f"^{NUMBER.pattern}$"
_AMOUNT = r"^\s*-?(\p{Sc} ?-?\d[\d.,]*|\d[\d.,]*.?[%\p{Sc}])\s*$"
_RESPELLED = r"^\s*(\+\d|-?[.,]\d|-0$)|[.,](\d+0)?\s*$|\dE|\de\d"
"""A number that would not be written so again, such as +44, .5, 250.10 or 1E5."""
_CODE = r"^\s*[-+]?(0\d[\d.]*|\d{7,}|\d+(,\d+){2,}|\d+(\.\d+){2,}|\d+[eE]\d{3,})\s*$"


@dataclass(frozen=True)
class Options:
    """What the user has said of the values. In ``types`` and ``missing``, None is every column."""

    types: Mapping[str | None, str]
    missing: Mapping[str | None, tuple[str, ...]]
    decimal: Literal[".", ","] | None

    @property
    def key(self) -> str:
        """The options as they are written in ``Format.key``."""
        return f"Options(types={self.types!r}, missing={self.missing!r}, decimal={self.decimal!r})"

    def declared(self, name: str) -> str | None:
        """A column's type, if it was given."""
        return self.types.get(name, self.types.get(None))

    def marked(self, name: str, cells: pa.Array) -> tuple[pa.Array, tuple[str, ...]]:
        """The cells with the user's markers made null, and what else is missing among numbers."""
        markers = self.missing.get(name, self.missing.get(None))
        return (cells, MARKERS) if markers is None else (without(cells, markers), markers)

    def unmarked(self, name: str, values: pa.Array) -> pa.Array:
        """Floats with the markers that are numbers made null, however they were spelled."""
        markers = self.missing.get(name, self.missing.get(None, ()))
        numbers = [float(each) for each in markers if re.fullmatch(r"-?\d+(\.\d*)?", each)]
        return without(values, numbers) if numbers and values.type == pa.float64() else values


@dataclass
class _Evidence:
    """What has been seen of one column, in the files that have one delimiter."""

    possible: list[Reading]
    values: int = 0
    words: bool = False
    """Whether any cell is not empty."""
    commas: bool = False
    example: str = ""
    """A place and a value that is no plain whole number."""
    stray: str = ""
    """The same for a value that has made text of a column of numbers."""
    respelled: str = ""
    """The same for a number whose spelling its value does not keep."""
    merges: bool = False
    """Whether one number has been seen in two spellings."""


@dataclass(frozen=True)
class Types:
    """The reading of each column under each delimiter. None is a column with nothing in it."""

    readings: dict[tuple[str, str], Reading | None]
    notes: tuple[str, ...]
    firm: bool
    """Whether more rows can change it only by not fitting."""
    respelled: dict[str, tuple[str, bool]]
    """As in a store's ``About``."""


@dataclass
class Survey:
    """Gathers evidence, block by block."""

    options: Options
    unit: str
    _seen: dict[tuple[str, str], _Evidence] = field(default_factory=dict)

    def add(self, file: str, delimiter: str, parsed: ParsedBlock) -> None:
        """Take in a block of cells."""
        for name in parsed.table.column_names:
            kind = self.options.declared(name)
            readings = [
                replace(reading, declared=kind is not None)
                for reading in (_INT, _FLOAT, _COMMA_INT, _COMMA_FLOAT, _BOOL)
                if kind in (None, reading.kind)
                and (reading is _BOOL or self.options.decimal in (None, reading.mark))
            ]
            seen = self._seen.setdefault((delimiter, name), _Evidence(readings))
            if seen.possible and len(parsed.lines):
                self._narrow(seen, file, name, parsed)

    def _narrow(self, seen: _Evidence, file: str, name: str, parsed: ParsedBlock) -> None:
        cells, markers = self.options.marked(name, single(parsed.table[name]))

        def found(row: int) -> str:
            place = f"{printable(file)}, {self.unit} {parsed.lines[row]:,}, column {show(name)}"
            return f"{place}: found {show(cells[row].as_py())}"

        before = seen.possible
        digits = replace(_INT, plain=True).read(cells, markers)
        if digits is not None and abs(pc.max(pc.abs(digits)).as_py() or 0) < 10**15:
            empty = digits.null_count == len(digits)
            results = [digits if empty or each.kind != "bool" else None for each in before]
        else:
            results = [reading.read(cells, markers) for reading in before]
            seen.commas = seen.commas or ord(",") in bytes_in(cells)
            if digits is None and not seen.example:
                seen.example = found(replace(_INT, plain=True).first_misfit(cells, markers))
        seen.possible = [each for each, got in zip(before, results, strict=True) if got is not None]
        seen.words = seen.words or bool(pc.max(pc.binary_length(pc.utf8_trim(cells, " "))).as_py())
        if digits is None and not seen.respelled and any(e.kind != "bool" for e in seen.possible):
            row = _first_respelled(cells)
            seen.respelled = "" if row < 0 else found(row)
        if (values := next((got for got in results if got is not None), None)) is not None:
            seen.values += len(values) - values.null_count
            seen.merges = seen.merges or bool(seen.respelled and _merges(cells, values))
            return
        filled = without(cells, ["", *markers]).drop_null()
        numbers = pc.match_substring_regex(filled, f"{_NUMBER_LIKE}|{_AMOUNT}").true_count
        row = max(reading.first_misfit(cells, markers) for reading in before)
        code = pc.match_substring_regex(cells[row : row + 1], _NUMBER_LIKE).true_count
        code = code and pc.match_substring_regex(cells, _CODE).true_count
        if not code and 5 * (seen.values + numbers) >= 3 * (seen.values + len(filled)):
            seen.stray = found(row)

    def types(self, whole: bool) -> Types:
        """The types so far. Only the ``whole`` of the data can be found ambiguous."""
        notes: list[str] = []
        marks = {delimiter: self._mark(delimiter, notes, whole) for delimiter, _ in self._seen}
        firm, readings, respelled = not notes, {}, {}
        columns: dict[str, dict[str, _Evidence]] = {}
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
                notes += _strays(name, every)
            for key, seen in evidence.items():
                grouped = kind == "int" or marks[key] == ","
                lost = seen.respelled or (seen.example if grouped else "")
                if lost and declared is None and kind in ("int", "float"):
                    respelled[name] = lost, seen.merges
                reading = kind and Reading(kind, marks[key], declared is not None)
                readings[key, name] = reading or None
        return Types(readings, tuple(dict.fromkeys(notes)), firm, respelled)

    def _mark(self, delimiter: str, notes: list[str], whole: bool) -> str:
        """The decimal mark that most columns show."""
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
        doubt, either = (
            None,
            'Pass decimal="," or decimal=".", or keep the column as text with types=.',
        )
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
    """The first cell that is spelled otherwise than its value, or as 250.0 beside 250; or -1."""
    lost = pc.match_substring_regex(cells, _RESPELLED)
    if (pointed := pc.ends_with(cells, ".0")).true_count:
        lost = pc.or_(
            lost, pc.and_(pointed, pc.is_in(pc.utf8_slice_codeunits(cells, 0, -2), cells))
        )
    return int(pc.index(lost, True).as_py())


def _merges(cells: pa.Array, values: pa.Array) -> bool:
    """Whether two cells are spelled apart and have one value."""
    cells = cells.filter(values.is_valid()) if values.null_count else cells
    points = pc.find_substring(cells, ".").to_numpy()
    decimals = np.diff(offsets_in(cells)) - points
    fixed = len(cells) and points.min() > 0 and decimals.min() == decimals.max()
    text = bytes_in(cells).tobytes()
    if fixed and not any(mark in text for mark in b"+eE,"):
        return False  # A program has written them, and counting takes long.
    spellings = pc.count_distinct(pc.utf8_trim(cells, " "))
    return bool(spellings.as_py() > pc.count_distinct(values).as_py())


def _vote(seen: _Evidence) -> str:
    """The decimal mark that a column shows, or the kind of number that would take either."""
    possible = {replace(reading, declared=False) for reading in seen.possible}
    point, comma = bool(possible & {_INT, _FLOAT}), _COMMA_FLOAT in possible
    if not point:
        return "," if comma and _COMMA_INT not in possible else ""
    if not comma:
        return "."
    if seen.commas:
        return "1,234"
    return "1.234" if _COMMA_INT in possible and _INT not in possible else ""


def _strays(name: str, evidence: list[_Evidence]) -> list[str]:
    """A warning, if a column of text is all but one of numbers."""
    causes = [seen.stray for seen in evidence if seen.stray]
    if all(seen.possible for seen in evidence):  # Its decimal mark is not that of the others.
        causes = [seen.example for seen in evidence if seen.example and _vote(seen)]
    return [
        f"{cause} among numbers, so the column is read as text. Mend it, or name it in missing=; "
        f'or pass types={{{show(name)}: "string"}} if the column is text.'
        for cause in causes[:1]
    ]
