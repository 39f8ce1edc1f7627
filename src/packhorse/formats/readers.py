"""From the options of ``ph.read`` to the reader of a format, with each option checked."""

import codecs
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from packhorse.errors import PipelineError
from packhorse.formats.arrow import Arrow
from packhorse.formats.base import Format
from packhorse.formats.jsonl import JsonLines
from packhorse.formats.npy import NumPy
from packhorse.formats.options import Asked
from packhorse.formats.parquet import Parquet
from packhorse.formats.tabular.cells import TYPES
from packhorse.formats.tabular.delimited import Delimited
from packhorse.formats.tabular.format import Tabular
from packhorse.formats.tabular.header import Header
from packhorse.formats.tabular.sheets import Sheets
from packhorse.formats.tabular.survey import Options
from packhorse.formats.tar import Tar
from packhorse.formats.text import Text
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


def decoding_for(asked: Asked) -> Decoding:
    """How the bytes of files are to become text."""
    checks.one_of("line_ends", asked.line_ends, ("unify", "keep"))
    limit = checks.whole("max_row_bytes", asked.max_row_bytes)
    return Decoding(_codec(asked.encoding), asked.line_ends == "keep", limit)


def reader_for(format: str, decoding: Decoding, asked: Asked) -> Format:
    """The reader of a format that is parsed."""
    if format == "text":
        checks.one_of("rows", asked.rows, (None, "file", "line", "paragraph"))
        checks.one_of("blank_lines", asked.blank_lines, (None, "drop", "keep"))
        if asked.blank_lines is not None and asked.rows != "line":
            raise PipelineError('blank_lines= is for rows="line". Leave it out.')
        return replace(_text(decoding, asked.rows, asked.separator), blank=asked.blank_lines)
    if format == "jsonl":
        return JsonLines(decoding)
    if format == "tar":
        return Tar(decoding.max_row_bytes)
    if format not in ("csv", "xlsx"):
        return {"parquet": Parquet(), "arrow": Arrow(), "npy": NumPy()}[format]
    checks.one_of("extra_rows", asked.extra_rows, (None, "drop", "keep"))
    checks.one_of("decimal", asked.decimal, (None, ".", ","))
    types, missing, header = _types(asked.types), _markers(asked.missing), _header(asked.header)
    markers = frozenset[str]().union(*missing.values())
    if format == "xlsx":
        if asked.decimal == ",":
            raise PipelineError(
                "A spreadsheet's numbers have no decimal mark, so leave out decimal=. Make numbers "
                "of any cells that are text."
            )
        return Tabular(
            Sheets(asked.sheet, header, asked.extra_rows, markers), Options(types, missing, ".")
        )
    delimiter = "\t" if asked.format == "tsv" and asked.delimiter is None else asked.delimiter
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    quote = asked.quote or None
    for name, mark in (("delimiter", delimiter), ("quote", None if quote == "auto" else quote)):
        single = isinstance(mark, str) and len(mark.encode(errors="replace")) == 1
        if mark is not None and (
            not single or mark in "\0\r\n" or delimiter == (quote or "").replace("auto", '"')
        ):
            raise PipelineError(
                f"{name} must be one ASCII character of its own, found {show(mark)}."
            )
    grid = Delimited(decoding, delimiter, quote, header, asked.extra_rows, markers)
    return Tabular(grid, Options(types, missing, asked.decimal))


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


def _text(decoding: Decoding, rows: str | None, separator: str | None) -> Text:
    if separator is not None:
        if rows is not None:
            raise PipelineError("rows= and separator= both say what a row is. Pass one of them.")
        if not isinstance(separator, str) or not separator:
            raise PipelineError(f"separator must be some text, found {show(separator)}.")
        if not decoding.keep_line_ends:
            separator = separator.replace("\r\n", "\n").replace("\r", "\n")
        return Text(decoding, separator.encode(errors="surrogateescape"))
    if rows in (None, "file"):
        return Text(decoding, None)
    if decoding.keep_line_ends:
        raise PipelineError(f'rows="{rows}" cuts at line ends, so leave out line_ends="keep".')
    return Text(decoding, b"\n") if rows == "line" else Text(decoding, b"\n\n", paragraphs=True)


def _codec(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        "".encode(encoding)  # Also refuses the codecs that are not for text.
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, TypeError, ValueError):
        raise PipelineError(
            f'encoding must name an encoding, such as "utf-8" or "cp1252", found {show(encoding)}.'
        ) from None
