"""Choosing the reader for some paths and options."""

import codecs
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from packhorse import checks
from packhorse.errors import PipelineError
from packhorse.messages import listing, printable, show
from packhorse.sources.arrow import Arrow
from packhorse.sources.base import Source
from packhorse.sources.decode import Decoding
from packhorse.sources.discover import FORMATS, MEDIA, discover, spelled
from packhorse.sources.files import Files
from packhorse.sources.folders import Folders
from packhorse.sources.formats import Format
from packhorse.sources.jsonl import JsonLines
from packhorse.sources.npy import NumPy
from packhorse.sources.parquet import Parquet
from packhorse.sources.selected import Projected
from packhorse.sources.stored import Stored
from packhorse.sources.tabular.cells import TYPES
from packhorse.sources.tabular.delimited import Delimited
from packhorse.sources.tabular.format import Tabular
from packhorse.sources.tabular.header import Header
from packhorse.sources.tabular.sheets import Sheets
from packhorse.sources.tabular.survey import Options
from packhorse.sources.text import Text
from packhorse.store.manifest import is_store
from packhorse.store.read import Store

_ALIASES = {"tsv": "csv", "json": "jsonl", "npz": "npy"}
_CELLS = ("header", "types", "missing", "decimal")
_TAKES = {
    "text": ("text", "rows", "separator", "encoding"),
    "jsonl": ("JSON Lines", "encoding"),
    "csv": ("CSV", "encoding", "delimiter", "quote", *_CELLS),
    "xlsx": ("a spreadsheet", "sheet", *_CELLS),
    "parquet": ("Parquet",),
    "arrow": ("Arrow",),
    "npy": ("NumPy files",),
    "images": ("images", "classes", "size", "mode", "fit"),
    "audio": ("audio", "classes", "rate", "mono"),
    "store": ("a store",),
}
"""For each format, its name in messages and the options that only some formats take."""
_TYPE_NAMES: dict[Any, str] = {
    **{name: name for name in TYPES},
    **dict.fromkeys((str, "str", "text"), "string"),
    **dict.fromkeys((int, "int64", "integer"), "int"),
    **dict.fromkeys((float, "float32", "float64", "number"), "float"),
    bool: "bool",
}


@dataclass(frozen=True)
class Asked:
    """The options of ``ph.read``."""

    format: str | None = None
    columns: Any = None
    line_ends: str = "unify"
    max_row_bytes: int = 1_000_000_000
    verify: bool = False
    rows: str | None = None
    separator: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quote: str | None = "auto"
    header: Any = "auto"
    types: Any = None
    missing: Any = None
    decimal: Any = None
    sheet: str | int | None = None
    classes: Any = None
    size: Any = None
    mode: Any = "RGB"
    fit: Any = "crop"
    rate: int | None = None
    mono: bool = True

    def check_for(self, format: str) -> None:
        """Refuse an option that a format does not take."""
        what, *taken = _TAKES[format]
        for field in fields(self):
            special = any(field.name in options[1:] for options in _TAKES.values())
            value = getattr(self, field.name)
            given = value is not field.default and not (
                isinstance(value, str) and value == field.default
            )
            if special and given and field.name not in taken:
                hint = _HINTS.get((format, field.name), "Leave it out.")
                raise PipelineError(f"{field.name}= does not apply to {what}. {hint}")


_HINTS = {
    ("csv", "separator"): "What stands between its values is delimiter=.",
    ("text", "delimiter"): 'To read a table, pass format="csv" too.',
}


def open_paths(paths: Any, asked: Asked) -> tuple[Source, str]:
    """The source for the arguments of ``ph.read``, and its format. Media are not yet decoded."""
    checks.one_of("format", asked.format, (None, *FORMATS, *_ALIASES))
    checks.one_of("rows", asked.rows, (None, "file", "line", "paragraph"))
    checks.one_of("line_ends", asked.line_ends, ("unify", "keep"))
    limit = checks.whole("max_row_bytes", asked.max_row_bytes)
    decoding = Decoding(_codec(asked.encoding), asked.line_ends == "keep", limit)
    wanted = None if asked.columns is None else tuple(checks.names("columns", asked.columns))

    names = spelled(paths)
    if len(names) == 1 and is_store(Path(names[0])):
        asked.check_for("store")
        if asked.format is not None:
            raise PipelineError("format= does not apply to a store. Leave it out.")
        return _chosen(Stored(Store(Path(names[0]), verify=asked.verify or None)), wanted), "store"
    if stores := [name for name in names if os.path.isdir(name) and is_store(Path(name))]:
        raise PipelineError(
            f"A store is read by itself, found {listing(stores)} among other paths."
        )

    files, format = discover(names, _ALIASES.get(asked.format or "", asked.format))
    asked.check_for(format)
    label = printable(names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else ""))
    if format in MEDIA:
        return _chosen(Folders(label, names, files, format.removesuffix("s")), wanted), format
    return Files(label, files, format, _reader(format, decoding, asked), wanted), format


def _chosen(source: Source, wanted: tuple[str, ...] | None) -> Source:
    for name in wanted or ():
        checks.has_column(name, source.column_names)
    return source if wanted is None else Projected(source, {name: name for name in wanted})


def _reader(format: str, decoding: Decoding, asked: Asked) -> Format:
    if format == "text":
        return _text(decoding, asked.rows, asked.separator)
    if format == "jsonl":
        return JsonLines(decoding)
    if format not in ("csv", "xlsx"):
        return {"parquet": Parquet(), "arrow": Arrow(), "npy": NumPy()}[format]
    checks.one_of("decimal", asked.decimal, (None, ".", ","))
    types, missing, header = _types(asked.types), _markers(asked.missing), _header(asked.header)
    if format == "xlsx":
        if asked.decimal == ",":
            raise PipelineError(
                "A spreadsheet's numbers have no decimal mark, so leave out decimal=. Make numbers "
                "of any cells that are text."
            )
        return Tabular(Sheets(asked.sheet, header), Options(types, missing, "."))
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
    grid = Delimited(decoding, delimiter, quote, header)
    return Tabular(grid, Options(types, missing, asked.decimal))


def _header(header: Any) -> Header:
    if header is None or isinstance(header, bool):
        return bool(header)
    if isinstance(header, str):
        checks.one_of("header, if not a number or a list of names,", header, ("auto", True, False))
        return "auto"
    if isinstance(header, Iterable):
        names = list(header)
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
