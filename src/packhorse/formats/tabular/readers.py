"""Make the readers of delimited files and spreadsheets, checking each option of ``ph.read``."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from packhorse.errors import PipelineError
from packhorse.formats.tabular.cells import TYPES
from packhorse.formats.tabular.delimited import Delimited
from packhorse.formats.tabular.format import Tabular
from packhorse.formats.tabular.header import ExtraRows, Header
from packhorse.formats.tabular.sheets import Sheets
from packhorse.formats.tabular.survey import ValueOptions
from packhorse.io.decoding import Decoding
from packhorse.messages import listing, show
from packhorse.util import checks

_TYPE_NAMES: dict[Any, str] = {
    **{name: name for name in TYPES},
    **dict.fromkeys((str, "str", "text"), "string"),
    **dict.fromkeys((int, "int64", "integer"), "int"),
    **dict.fromkeys((float, "float32", "float64", "number"), "float"),
    bool: "bool",
}


def make_csv_reader(
    decoding: Decoding,
    *,
    delimiter: Any,
    quote: Any,
    header: Any,
    extra_rows: ExtraRows,
    **values: Any,
) -> Tabular:
    """Make the reader of delimited files."""
    checks.one_of("extra_rows", extra_rows, (None, "drop", "keep"))
    options, header = _value_options(**values), _header(header)
    delimiter, quote = "\t" if delimiter in ("\\t", "tab") else delimiter, quote or None
    for name, mark in (("delimiter", delimiter), ("quote", None if quote == "auto" else quote)):
        single = isinstance(mark, str) and len(mark.encode(errors="replace")) == 1
        if mark is not None and (
            not single or mark in "\0\r\n" or delimiter == (quote or "").replace("auto", '"')
        ):
            raise PipelineError(
                f"{name} must be one ASCII character of its own, found {show(mark)}."
            )
    grid = Delimited(decoding, delimiter, quote, header, extra_rows, _all_markers(options))
    return Tabular(grid, options)


def make_sheet_reader(
    decoding: Decoding,
    *,
    sheet: str | int | None,
    header: Any,
    extra_rows: ExtraRows,
    **values: Any,
) -> Tabular:
    """Make the reader of spreadsheets."""
    checks.one_of("extra_rows", extra_rows, (None, "drop", "keep"))
    options, header = _value_options(**values), _header(header)
    if options.decimal == ",":
        raise PipelineError(
            "A spreadsheet's numbers have no decimal mark, so leave out decimal=. Make numbers "
            "of any cells that are text."
        )
    grid = Sheets(sheet, header, extra_rows, _all_markers(options))
    return Tabular(grid, replace(options, decimal="."))


def _value_options(types: Any, missing: Any, decimal: Any) -> ValueOptions:
    checks.one_of("decimal", decimal, (None, ".", ","))
    return ValueOptions(_types(types), _markers(missing), decimal)


def _all_markers(options: ValueOptions) -> frozenset[str]:
    return frozenset[str]().union(*options.missing.values())


def _header(header: Any) -> Header:
    if header is None or isinstance(header, bool):
        return bool(header)
    if isinstance(header, str):
        checks.one_of("header, if not a number or a list of names,", header, ("auto", True, False))
        return "auto"
    if isinstance(header, Iterable):
        names = list(header)
        if names and all(type(each) is int for each in names):
            if names != list(lines := range(max(0, names[0]), names[0] + len(names))):
                raise PipelineError(f"A header's rows follow each other, found {listing(names)}.")
            return lines
        if len(checks.names("header", names)) < len(names):
            raise PipelineError(f"Column names must differ, found {listing(names)}.")
        return tuple(names)
    return checks.whole("header", header, least=0)


def _by_column(value: Any) -> dict[str | None, Any]:
    """Return an option as a dict from columns to values, in which None stands for every column."""
    return {} if value is None else dict(value) if isinstance(value, Mapping) else {None: value}


def _types(types: Any) -> dict[str | None, str]:
    for kind in _by_column(types).values():
        if kind not in list(_TYPE_NAMES):
            checks.one_of("A type", kind, TYPES)
    return {name: _TYPE_NAMES[kind] for name, kind in _by_column(types).items()}


def _markers(missing: Any) -> dict[str | None, tuple[str, ...]]:
    def spellings(value: Any) -> tuple[str, ...]:
        several = isinstance(value, Iterable) and not isinstance(value, str)
        return tuple(sorted(map(str, value if several else [value])))

    return {name: spellings(value) for name, value in _by_column(missing).items()}
