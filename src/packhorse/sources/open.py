"""Choosing the reader for some paths and options."""

import codecs
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

from packhorse import checks
from packhorse.errors import PipelineError
from packhorse.messages import listing, printable, show
from packhorse.sources.arrow import Arrow
from packhorse.sources.base import Source
from packhorse.sources.decode import Decoding
from packhorse.sources.discover import FORMATS, MEDIA, discover, is_data, spelled
from packhorse.sources.files import Files
from packhorse.sources.folders import Folders
from packhorse.sources.formats import Format
from packhorse.sources.in_place import InPlace
from packhorse.sources.jsonl import JsonLines
from packhorse.sources.npy import NumPy
from packhorse.sources.opening import File
from packhorse.sources.parquet import Parquet
from packhorse.sources.remote.client import Remote, public
from packhorse.sources.remote.hub import HUB, hub_files
from packhorse.sources.remote.listing import list_url
from packhorse.sources.selected import Projected
from packhorse.sources.stored import Stored
from packhorse.sources.tabular.cells import TYPES
from packhorse.sources.tabular.delimited import Delimited
from packhorse.sources.tabular.format import Tabular
from packhorse.sources.tabular.header import Header
from packhorse.sources.tabular.sheets import Sheets
from packhorse.sources.tabular.survey import Options
from packhorse.sources.tar import Tar
from packhorse.sources.text import Text
from packhorse.store.manifest import is_store
from packhorse.store.read import Store

_ALIASES = {"tsv": "csv", "json": "jsonl", "npz": "npy", "webdataset": "tar"}
_CELLS = ("header", "types", "missing", "decimal")
_TAKES = {
    "text": ("text", "rows", "separator", "encoding"),
    "jsonl": ("JSON Lines", "encoding"),
    "csv": ("CSV", "encoding", "delimiter", "quote", *_CELLS),
    "xlsx": ("a spreadsheet", "sheet", *_CELLS),
    "parquet": ("Parquet", "cache"),
    "tar": ("WebDataset tars",),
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
    cache: bool = True
    max_block_bytes: int = 2_000_000_000
    storage_options: Any = None
    retries: int = 6
    timeout: float = 60.0
    disk_cache: int = 0
    split: str | None = None
    config: str | None = None
    revision: str | None = None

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
    **{(format, "cache"): "Only Parquet is read in place; use ph.stream()." for format in _TAKES},
    ("csv", "separator"): "What stands between its values is delimiter=.",
    ("text", "delimiter"): 'To read a table, pass format="csv" too.',
}


@dataclass(frozen=True)
class Found:
    """Files, with the reader for them unless they are media or a store."""

    label: str
    paths: list[str]
    files: list[File]
    format: str
    reader: Format | None
    columns: tuple[str, ...] | None


def find_paths(paths: Any, asked: Asked) -> Found:
    """What the arguments of ``ph.read`` or ``ph.stream`` name."""
    checks.one_of("format", asked.format, (None, *FORMATS, *_ALIASES))
    checks.one_of("rows", asked.rows, (None, "file", "line", "paragraph"))
    checks.one_of("line_ends", asked.line_ends, ("unify", "keep"))
    limit = checks.whole("max_row_bytes", asked.max_row_bytes)
    decoding = Decoding(_codec(asked.encoding), asked.line_ends == "keep", limit)
    wanted = None if asked.columns is None else tuple(checks.names("columns", asked.columns))

    names = [_local(name) for name in spelled(paths)]
    choice = asked.split, asked.config, asked.revision
    if any(choice) and not all(map(HUB.fullmatch, names)):
        raise PipelineError("split=, config= and revision= are for hf://datasets/owner/name.")
    more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    label = printable(public("".join(names[:1])) + more)
    if stores := [name for name in names if os.path.isdir(name) and is_store(Path(name))]:
        if len(names) > 1:
            raise PipelineError(
                f"A store is read by itself, found {listing(stores)} among other paths."
            )
        asked.check_for("store")
        if asked.format is not None:
            raise PipelineError("format= does not apply to a store. Leave it out.")
        return Found(label, names, [], "store", None, wanted)

    remote = _remote(asked)

    def afar(url: str) -> tuple[list[File], str | None]:
        if HUB.fullmatch(url):
            return hub_files(url, remote, choice, is_data), "hf://datasets"
        return list_url(url, remote)

    files, format = discover(names, _ALIASES.get(asked.format or "", asked.format), afar)
    asked.check_for(format)
    reader = None if format in MEDIA else _reader(format, decoding, asked)
    return Found(label, names, files, format, reader, wanted)


def source_of(found: Found, asked: Asked) -> Source:
    """The source for ``ph.read``. Media are not yet decoded."""
    label, files, wanted = found.label, found.files, found.columns
    if found.format == "store":
        return _chosen(Stored(Store(Path(found.paths[0]), verify=asked.verify or None)), wanted)
    if found.reader is None:
        return _chosen(Folders(label, found.paths, files, found.format.removesuffix("s")), wanted)
    if not asked.cache:
        return InPlace(label, files, wanted, checks.whole("max_block_bytes", asked.max_block_bytes))
    return Files(label, files, found.format, found.reader, wanted)


def _local(path: str) -> str:
    return url2pathname(path[7:]) if path.lower().startswith("file://") else path


def _remote(asked: Asked) -> Remote:
    options, timeout = asked.storage_options, asked.timeout
    if not (options is None or isinstance(options, Mapping) or callable(options)):
        raise PipelineError("storage_options must be a dict, or a function that gives one.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise PipelineError(f"timeout must be some seconds, found {show(timeout)}.")
    retries = checks.whole("retries", asked.retries, least=0)
    return Remote(options, retries, timeout, checks.whole("disk_cache", asked.disk_cache, least=0))


def _chosen(source: Source, wanted: tuple[str, ...] | None) -> Source:
    for name in wanted or ():
        checks.has_column(name, source.column_names)
    return source if wanted is None else Projected(source, {name: name for name in wanted})


def _reader(format: str, decoding: Decoding, asked: Asked) -> Format:
    if format == "text":
        return _text(decoding, asked.rows, asked.separator)
    if format == "jsonl":
        return JsonLines(decoding)
    if format == "tar":
        return Tar(decoding.max_row_bytes)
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
