"""The format of tables of text cells: a grid, with the types that a survey finds.

To survey a large table would be to parse it twice. So its types are guessed from its first block,
and every later cell is held to them. Only if one does not fit is all of it surveyed.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import DataError
from packhorse.formats.base import Block, Format, ParsedBlock, TypeMismatch
from packhorse.formats.tabular import escaped
from packhorse.formats.tabular.cells import MARKERS, TYPES
from packhorse.formats.tabular.footer import extra_rows
from packhorse.formats.tabular.grid import GridReader, NumberHints
from packhorse.formats.tabular.survey import ColumnTypes, TypeSurvey, ValueOptions
from packhorse.io.file import File
from packhorse.messages import printable, show
from packhorse.store import revisions
from packhorse.store.layout import single
from packhorse.util import checks

_FIRST_BLOCKS = 2
_EXPECTED = {"int": "a whole number", "float": "a number", "bool": "true or false"}


@dataclass(frozen=True)
class Tabular(Format):
    """The reader of a table of text cells, which gives blocks once it has its columns' ``types``."""

    grid: GridReader
    options: ValueOptions
    types: ColumnTypes | None = field(default=None, repr=False)
    guessed: bool = False
    streamed: bool = False
    """Whether a new column, or a fraction among whole numbers, is left for the stream to judge."""

    parallel = True

    @property
    def unit(self) -> Literal["line", "row"]:
        return self.grid.unit

    @property
    def key(self) -> str:
        return f"Tabular(grid={self.grid.key}, options={self.options.key})"

    @property
    def revision(self) -> object:
        return revisions.TABLES, self.grid.extra

    @property
    def respelled(self) -> Mapping[str, tuple[str, bool]] | None:
        return None if self.types is None else self.types.respelled

    def _open(
        self, file: File, hints: dict[str, NumberHints]
    ) -> tuple[dict[str, Any], Iterator[Block]]:
        """Return the grid's dialect and blocks, without the rows at the end that are no data."""
        dialect, blocks = self.grid.open(file, hints)
        if dialect.get("escaped"):
            return dialect, (replace(each, parse=partial(self._unescape, each)) for each in blocks)

        def trimmed() -> Iterator[Block]:
            for number, block in enumerate(blocks):
                if block.done >= file.size and self.grid.extra != "keep":
                    block = replace(
                        block, parse=partial(self._without_footer, file, block, not number)
                    )
                yield block

        return dialect, trimmed()

    def _unescape(self, block: Block) -> ParsedBlock:
        """Parse a block that ``.save()`` has written. Only columns in ``types=`` stay cells."""
        parsed, columns = block.parse(), {}
        for name in parsed.table.column_names:
            cells = single(parsed.table[name])
            if self.options.declared(name) is not None:
                columns[name] = escaped.unescaped(cells)
                continue
            if self.options.missing:
                kept = self.options.mask_cells(name, escaped.unescaped(cells))[0].is_valid()
                cells = pc.if_else(kept, cells, None)
            columns[name] = escaped.typed(cells)
        return replace(parsed, table=pa.table(columns))

    def _without_footer(self, file: File, block: Block, whole: bool) -> ParsedBlock:
        """Parse a file's last block, and drop or refuse its totals and notes."""
        parsed = block.parse()
        if not (found := extra_rows(parsed, whole)):
            return parsed
        if self.grid.extra is None:
            row = min(found)
            first = next(filter(None, parsed.table.slice(row, 1).to_pylist()[0].values()), "")
            raise DataError(
                f"{printable(file.name)}, {self.unit} {parsed.lines[row]:,}: the row that begins "
                f"with {show(first)} {found[row]}, so it is no row of the data. Pass "
                'extra_rows="drop" to leave such rows out, or extra_rows="keep" if it is data.'
            )
        kept = ~np.isin(np.arange(len(parsed.lines)), list(found))
        counts = parsed.counts + Counter(extra_rows=len(found))
        return ParsedBlock(parsed.table.filter(kept), parsed.lines[kept], counts)

    def with_types(
        self, files: Sequence[File], columns: tuple[str, ...] | None, exact: bool
    ) -> Format:
        survey = TypeSurvey(self.options, self.unit)
        found: dict[str, None] = {}
        named = [name for name in (*self.options.types, *self.options.missing) if name is not None]
        for file in files:
            dialect, blocks = self._open(file, {})
            for block in blocks:
                cells = block.parse()
                found |= dict.fromkeys(cells.table.column_names)
                survey.add(file.name, dialect.get("delimiter", ""), _select(cells, columns))
                if not exact and len(cells.lines):
                    if (guess := survey.types(False)).firm and found.keys() >= set(named):
                        return replace(self, types=guess, guessed=True)
                    exact = True
        for name in named:
            checks.has_column(name, found, "It is named in types= or missing=.")
        return replace(self, types=survey.types(True))

    def for_stream(self, file: File, columns: tuple[str, ...] | None) -> Format:
        survey, (dialect, blocks) = TypeSurvey(self.options, self.unit), self._open(file, {})
        for block in islice(blocks, _FIRST_BLOCKS):
            survey.add(file.name, dialect.get("delimiter", ""), _select(block.parse(), columns))
        return replace(self, types=survey.types(True), streamed=True)

    def dialect(self, file: File) -> dict[str, Any]:
        dialect = self.grid.open(file, {})[0]
        cell_types = self.types.cell_types if self.types else {}
        marks = {
            each.mark
            for (key, _), each in cell_types.items()
            if each and key == dialect.get("delimiter", "")
        }
        return dialect | {"decimal": "," if "," in marks else "."}

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        dialect, blocks = self._open(file, self._hints)
        for block in blocks:
            parse = partial(self._convert, file, dialect.get("delimiter", ""), block, columns)
            yield replace(block, parse=parse)

    @cached_property
    def _hints(self) -> dict[str, NumberHints]:
        """The columns of numbers under each delimiter, which the grid may convert as it parses."""
        assert self.types is not None
        hints: dict[str, NumberHints] = {}
        markers = self.options.missing.get(None, MARKERS)
        for (delimiter, name), cell_type in self.types.cell_types.items():
            if (
                cell_type
                and cell_type.kind in ("int", "float")
                and name not in self.options.missing
            ):
                known = hints.setdefault(delimiter, NumberHints({}, markers, cell_type.mark))
                known.types[name] = TYPES[cell_type.kind]
        return hints

    def _convert(
        self, file: File, delimiter: str, block: Block, columns: tuple[str, ...] | None
    ) -> ParsedBlock:
        """Parse a block, and convert its cells to the columns' types."""
        assert self.types is not None
        parsed = _select(block.parse(), columns)
        arrays = {
            name: self.options.mask_floats(
                name, self._convert_column(file, delimiter, name, parsed)
            )
            for name in parsed.table.column_names
        }
        return replace(parsed, table=pa.table(arrays), notes=self.types.notes)

    def _convert_column(
        self, file: File, delimiter: str, name: str, parsed: ParsedBlock
    ) -> pa.Array:
        """Convert one column's cells, or raise the error for the first that does not fit."""
        assert self.types is not None
        cells = single(parsed.table[name])
        if cells.type != pa.large_string() or not len(cells):
            return cells if len(cells) else pa.nulls(0)

        def place(row: int) -> str:
            return f"{printable(file.name)}, {self.unit} {parsed.lines[row]:,}, column {show(name)}"

        known = self.types.cell_types
        if (delimiter, name) not in known:
            names = parsed.table.column_names
            if self.streamed and any((delimiter, each) in known for each in names):
                return cells
            raise TypeMismatch(
                f"{place(0)}: the first file has no such column, or another delimiter. Name the "
                "columns to read with columns=, or stream the files apart."
            )
        cell_type = known[delimiter, name]
        cells, markers = self.options.mask_cells(name, cells)
        if cell_type is None:
            filled = pc.indices_nonzero(pc.binary_length(pc.utf8_trim(cells, " ")))
            if not len(filled):
                return pa.nulls(len(cells))
            row, expected = filled[0].as_py(), "nothing"
        else:
            # A separator that the first block did not have may be ambiguous.
            cell_type = replace(cell_type, plain=self.guessed and cell_type.mark == ".")
            if (values := cell_type.read(cells, markers)) is not None:
                return values
            if self.streamed and cell_type.kind == "int" and not cell_type.declared:
                wider = replace(cell_type, kind="float", plain=cell_type.mark == ".")
                if (values := wider.read(cells, markers)) is not None:
                    return values
            row, expected = cell_type.first_mismatch(cells, markers), _EXPECTED[cell_type.kind]
        found = f"found {show(cells[row].as_py())}"
        if self.guessed or cell_type is None or not cell_type.declared:
            raise TypeMismatch(
                f"{place(row)}: expected {expected}, as in the first rows, {found}. Give the column "
                f'a type that holds both, as in types={{{show(name)}: "string"}}.'
            )
        raise DataError(
            f"{place(row)}: expected {expected}, {found}. Pass "
            f'types={{{show(name)}: "string"}} to keep this column as text, or name the value in '
            "missing=."
        )


def _select(parsed: ParsedBlock, columns: tuple[str, ...] | None) -> ParsedBlock:
    if columns is None:
        return parsed
    names = parsed.table.column_names
    unread = tuple(name for name in names if name not in columns)
    return replace(parsed, table=parsed.table.drop_columns(list(unread)), unread=unread)
