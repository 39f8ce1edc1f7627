"""The format of tables of text cells: a grid, with the types that a survey finds.

To survey a large table would be to parse it twice. So its types are guessed from its first block,
and every later cell is held to them. Only if one does not fit is all of it surveyed.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from packhorse import checks
from packhorse.errors import DataError
from packhorse.messages import printable, show
from packhorse.sources.formats import Block, Format, Misfit, Parsed
from packhorse.sources.opening import File
from packhorse.sources.tabular.cells import MARKERS, TYPES
from packhorse.sources.tabular.grid import Grid, Hints
from packhorse.sources.tabular.survey import Options, Survey, Types
from packhorse.store.layout import single

_FIRST_BLOCKS = 2
_TITLES = 20
"""A block that begins below this line is taken not to be the first of its file."""
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)
_EXPECTED = {"int": "a whole number", "float": "a number", "bool": "true or false"}


@dataclass(frozen=True)
class Tabular(Format):
    """It gives blocks once it is settled."""

    grid: Grid
    options: Options
    types: Types | None = field(default=None, repr=False)
    guessed: bool = field(default=False, repr=False)

    parallel = True

    @property
    def unit(self) -> Literal["line", "row"]:
        return self.grid.unit

    def settled(self, files: Sequence[File], columns: tuple[str, ...] | None, sure: bool) -> Format:
        survey = Survey(self.options, self.unit)
        found: dict[str, None] = {}
        named = [name for name in (*self.options.types, *self.options.missing) if name is not None]
        for file in files:
            dialect, blocks = self.grid.open(file, {})
            for block in blocks:
                cells = block.parse()
                found |= dict.fromkeys(cells.table.column_names)
                survey.add(file.name, dialect.get("delimiter", ""), _chosen(cells, columns))
                if not sure and len(cells.lines):
                    if (guess := survey.types(False)).firm and found.keys() >= set(named):
                        return replace(self, types=guess, guessed=True)
                    sure = True
        for name in named:
            checks.has_column(name, found, "It is named in types= or missing=.")
        return replace(self, types=survey.types(True))

    def begun(self, file: File, columns: tuple[str, ...] | None) -> Format:
        survey, (dialect, blocks) = Survey(self.options, self.unit), self.grid.open(file, {})
        for block in islice(blocks, _FIRST_BLOCKS):
            survey.add(file.name, dialect.get("delimiter", ""), _chosen(block.parse(), columns))
        return replace(self, types=survey.types(True))

    def dialect(self, file: File) -> dict[str, Any]:
        dialect = self.grid.open(file, {})[0]
        readings = self.types.readings if self.types else {}
        marks = {
            each.mark
            for (key, _), each in readings.items()
            if each and key == dialect.get("delimiter", "")
        }
        return dialect | {"decimal": "," if "," in marks else "."}

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        dialect, blocks = self.grid.open(file, self._hints)
        for block in blocks:
            parse = partial(self._typed, file, dialect.get("delimiter", ""), block, columns)
            yield replace(block, parse=parse)

    @cached_property
    def _hints(self) -> dict[str, Hints]:
        assert self.types is not None
        hints: dict[str, Hints] = {}
        markers = self.options.missing.get(None, MARKERS)
        for (delimiter, name), reading in self.types.readings.items():
            if reading and reading.kind in ("int", "float") and name not in self.options.missing:
                known = hints.setdefault(delimiter, Hints({}, markers, reading.mark))
                known.types[name] = TYPES[reading.kind]
        return hints

    def _typed(
        self, file: File, delimiter: str, block: Block, columns: tuple[str, ...] | None
    ) -> Parsed:
        assert self.types is not None
        whole = block.parse()
        parsed = _chosen(whole, columns)
        arrays = {
            name: self.options.unmarked(name, self._column(file, delimiter, name, parsed))
            for name in parsed.table.column_names
        }
        if len(whole.table) and block.done >= file.size and whole.table.num_columns > 1:
            last = whole.table.column(0)[-1].as_py()
            sums = (_ends_in_sum(each, whole.lines[0] > _TITLES) for each in arrays.values())
            if _TOTAL.fullmatch(str(last)) and any(sums):
                raise DataError(
                    f"{printable(file.name)}, {self.unit} {whole.lines[-1]:,}: the last row begins "
                    f"with {show(last)} and adds up the others, so it is no row of the data. Remove "
                    "it from the file."
                )
        return replace(parsed, table=pa.table(arrays), notes=self.types.notes)

    def _column(self, file: File, delimiter: str, name: str, parsed: Parsed) -> pa.Array:
        assert self.types is not None
        cells = single(parsed.table[name])
        if cells.type != pa.large_string() or not len(cells):
            return cells if len(cells) else pa.nulls(0)

        def place(row: int) -> str:
            return f"{printable(file.name)}, {self.unit} {parsed.lines[row]:,}, column {show(name)}"

        if (delimiter, name) not in self.types.readings:
            raise Misfit(
                f"{place(0)}: the first file has no such column, or another delimiter. Name the "
                "columns to read with columns=, or stream the files apart."
            )
        reading = self.types.readings[delimiter, name]
        cells, markers = self.options.marked(name, cells)
        if reading is None:
            filled = pc.indices_nonzero(pc.binary_length(pc.utf8_trim(cells, " ")))
            if not len(filled):
                return pa.nulls(len(cells))
            row, expected = filled[0].as_py(), "nothing"
        else:
            # A separator that the first block did not have may be ambiguous.
            reading = replace(reading, plain=self.guessed and reading.mark == ".")
            if (values := reading.read(cells, markers)) is not None:
                return values
            row, expected = reading.first_misfit(cells, markers), _EXPECTED[reading.kind]
        found = f"found {show(cells[row].as_py())}"
        if self.guessed or reading is None or not reading.declared:
            raise Misfit(
                f"{place(row)}: expected {expected}, as in the first rows, {found}. Give the column "
                f'a type that holds both, as in types={{{show(name)}: "string"}}.'
            )
        raise DataError(
            f"{place(row)}: expected {expected}, {found}. Pass "
            f'types={{{show(name)}: "string"}} to keep this column as text, or name the value in '
            "missing=."
        )


def _ends_in_sum(values: pa.Array, partly: bool) -> bool:
    """Whether the last number is the sum of the others; or at least that, if they are only some."""
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        return False
    numbers = values.cast(pa.float64(), safe=False)
    last, others = numbers[-1].as_py(), pc.sum(numbers[:-1]).as_py() or 0
    return bool(last) and (math.isclose(last, others, rel_tol=0.01) or (partly and last >= others))


def _chosen(parsed: Parsed, columns: tuple[str, ...] | None) -> Parsed:
    if columns is None:
        return parsed
    names = parsed.table.column_names
    unread = tuple(name for name in names if name not in columns)
    return replace(parsed, table=parsed.table.drop_columns(list(unread)), unread=unread)
