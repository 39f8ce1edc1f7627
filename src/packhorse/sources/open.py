"""Choosing the reader for some paths and options."""

import codecs
import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

import numpy as np

from packhorse import checks
from packhorse.background import side_by_side
from packhorse.errors import PipelineError
from packhorse.messages import listing, printable, show
from packhorse.sources.arrow import Arrow
from packhorse.sources.base import Source
from packhorse.sources.decode import Decoding
from packhorse.sources.discover import FORMATS, MEDIA, discover, format_of, is_data, spelled
from packhorse.sources.far_store import FarStored, store_files
from packhorse.sources.files import Files
from packhorse.sources.folders import Folders
from packhorse.sources.foreign import layouts
from packhorse.sources.foreign.base import can_map
from packhorse.sources.foreign.flat import Flat
from packhorse.sources.foreign.mds import Finder, open_mds
from packhorse.sources.foreign.megatron import Megatron
from packhorse.sources.foreign.saved import open_saved
from packhorse.sources.foreign.tars import Tars
from packhorse.sources.formats import Format
from packhorse.sources.in_place import InPlace
from packhorse.sources.jsonl import JsonLines
from packhorse.sources.npy import NumPy
from packhorse.sources.opening import File
from packhorse.sources.parquet import Parquet
from packhorse.sources.remote.client import Remote, is_url, public
from packhorse.sources.remote.hub import HUB, hub_files
from packhorse.sources.remote.listing import list_url
from packhorse.sources.selected import Projected
from packhorse.sources.stored import Stored, cache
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
_ALIASES |= {"nanogpt": "bin", "llm.c": "bin"}
_BARE = {"bin", "other"}
"""What the names of files may suggest, for dtype= alone to say that they hold token ids."""
_CELLS = ("header", "types", "missing", "decimal")
_TAKES = {
    "text": ("text", "rows", "separator", "encoding"),
    "jsonl": ("JSON Lines", "encoding"),
    "csv": ("CSV", "encoding", "delimiter", "quote", *_CELLS),
    "xlsx": ("a spreadsheet", "sheet", *_CELLS),
    "parquet": ("Parquet", "cache"),
    "tar": ("WebDataset tars", "cache"),
    "megatron": ("Megatron's files", "rows", "cache"),
    "bin": ("the files of nanoGPT and llm.c", "dtype", "eos", "eos_at", "cache"),
    "mds": ("MDS", "cache"),
    "datasets": ("a folder of datasets", "cache"),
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
    dtype: Any = None
    eos: int | None = None
    eos_at: str | None = None
    cache: bool | None = None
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
            given = given and not (field.name == "cache" and value)  # Anything can be cached.
            if special and given and field.name not in taken:
                hint = _HINTS.get((format, field.name), "Leave it out.")
                raise PipelineError(f"{field.name}= does not apply to {what}. {hint}")


_HINTS = {
    **{
        (
            format,
            "cache",
        ): "Only Parquet and other training tools' files are read in place; use ph.stream()."
        for format in _TAKES
    },
    **{("megatron", name): "Its .idx says that." for name in ("dtype", "eos", "eos_at")},
    ("text", "dtype"): 'If the file holds token ids, pass format="bin" too.',
    ("bin", "rows"): "The token that marks their documents is eos=.",
    ("csv", "separator"): "What stands between its values is delimiter=.",
    ("text", "delimiter"): 'To read a table, pass format="csv" too.',
}


@dataclass(frozen=True)
class Found:
    """Files, with the reader for them unless they are only read in place."""

    label: str
    paths: list[str]
    files: list[File]
    format: str
    reader: Format | None
    columns: tuple[str, ...] | None
    indexes: list[tuple[File, Finder]] | None = None
    """Of MDS: each folder's index, and the way to its shards."""


def find_paths(paths: Any, asked: Asked) -> Found:
    """What the arguments of ``ph.read`` or ``ph.stream`` name."""
    checks.one_of("format", asked.format, (None, *FORMATS, *_ALIASES))
    checks.one_of("line_ends", asked.line_ends, ("unify", "keep"))
    limit = checks.whole("max_row_bytes", asked.max_row_bytes)
    decoding = Decoding(_codec(asked.encoding), asked.line_ends == "keep", limit)
    wanted = None if asked.columns is None else tuple(checks.names("columns", asked.columns))

    names = [_local(name) for name in spelled(paths)]
    given = _ALIASES.get(asked.format or "", asked.format)
    urls = bool(names) and all(map(is_url, names))
    folders = None if urls or not names else layouts.folders_in(names, given)
    choice = asked.split, asked.config, asked.revision
    saved = folders is not None and folders[0] == "datasets"
    if any(choice[saved:]) and not all(map(HUB.fullmatch, names)):
        raise PipelineError(
            "split=, config= and revision= are for hf://datasets/owner/name, and split= also for "
            "the folder of a DatasetDict."
        )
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
    if folders is not None:
        asked.check_for(folders[0])
        indexes = None if saved else list(map(layouts.local_mds, folders[1]))
        return Found(label, folders[1], [], folders[0], None, wanted, indexes)

    remote = _remote(asked)

    @functools.cache
    def afar(url: str) -> tuple[list[File], str | None]:
        if HUB.fullmatch(url):
            return hub_files(url, remote, choice, is_data), "hf://datasets"
        return list_url(url, remote)

    far = len(names) == 1 and is_url(names[0]) and not HUB.fullmatch(names[0])
    if far and asked.format is None and (own := store_files(names[0], remote, afar)):
        asked.check_for("store")
        return Found(label, names, own, "store", None, wanted)

    if urls and given in ("bin", "megatron", "datasets"):
        raise layouts.on_a_disk(names[0], given)
    looked = urls and given in (None, "mds")
    if looked and (indexes := layouts.remote_mds(names, list(side_by_side(afar, names)), given)):
        asked.check_for("mds")
        return Found(label, names, [], "mds", None, wanted, indexes)

    tokens = given == "megatron" or (given is None and asked.dtype is not None)
    files, format = discover(layouts.with_prefixes(names, given), "bin" if tokens else given, afar)
    if format == "bin":
        if given is None and (other := {format_of(file.name) for file in files} - _BARE):
            asked.check_for(min(other))
        format, files = layouts.token_files(files, given)
    asked.check_for(format)
    reader = None if format in (*MEDIA, "bin", "megatron") else _reader(format, decoding, asked)
    return Found(label, names, files, format, reader, wanted)


def source_of(found: Found, asked: Asked) -> Source:
    """The source for ``ph.read``. Media are not yet decoded."""
    label, files, wanted = found.label, found.files, found.columns
    if found.format == "store" and files:
        limit = checks.whole("max_block_bytes", asked.max_block_bytes)
        return _chosen(FarStored(files, limit, bool(asked.verify)), wanted)
    if found.format == "store":
        return _chosen(Stored(Store(Path(found.paths[0]), verify=asked.verify or None)), wanted)
    if (foreign := _foreign(found, asked)) is not None:
        return cache(foreign) if asked.cache else foreign
    if found.reader is None:
        return _chosen(Folders(label, found.paths, files, found.format.removesuffix("s")), wanted)
    if found.format == "parquet" and asked.cache is not None and not asked.cache:
        return InPlace(label, files, wanted, checks.whole("max_block_bytes", asked.max_block_bytes))
    return Files(label, files, found.format, found.reader, wanted)


def _foreign(found: Found, asked: Asked) -> Source | None:
    """The source that reads another tool's files in place, if they are such."""
    label, files, wanted = found.label, found.files, found.columns
    if found.indexes is not None:
        limit = checks.whole("max_block_bytes", asked.max_block_bytes)
        return open_mds(label, found.indexes, wanted, limit)
    if found.format == "datasets":
        return open_saved(label, found.paths, wanted, asked.split)
    if found.format == "megatron":
        checks.one_of("rows", asked.rows, (None, "document", "sequence"))
        pairs = list(zip(files[::2], files[1::2], strict=True))
        return Megatron(label, pairs, wanted, asked.rows == "sequence")
    if found.format == "bin":
        checks.one_of("eos_at", asked.eos_at, (None, "start", "end"))
        if asked.eos is None and asked.eos_at is not None:
            raise PipelineError("eos_at= says where the token eos= stands, so pass that too.")
        eos = None if asked.eos is None else checks.whole("eos", asked.eos, least=0)
        return Flat(label, files, wanted, _id_type(asked.dtype), eos, asked.eos_at)
    if found.format != "tar" or asked.cache:
        return None
    if (other := next((file for file in files if not can_map(file)), None)) is None:
        return Tars(label, files, wanted, asked.max_row_bytes)
    if asked.cache is not None:
        raise PipelineError(
            f"{printable(other.name)} is compressed or not on a disk, so it can't be read in place. "
            "Leave out cache=False, or use ph.stream()."
        )
    return None


def _id_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found.kind not in "iu" or found.byteorder == ">":
        raise PipelineError(
            'dtype must be a little-endian type of whole numbers, such as "uint16", found '
            f"{show(dtype)}."
        )
    return str(found.str)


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
        checks.one_of("rows", asked.rows, (None, "file", "line", "paragraph"))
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
