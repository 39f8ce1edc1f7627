"""Choosing the reader for some paths and options."""

import codecs
import os
from pathlib import Path
from typing import Any

from packhorse import checks
from packhorse.errors import PipelineError
from packhorse.messages import listing, printable, show
from packhorse.sources.base import Source
from packhorse.sources.decode import Decoding
from packhorse.sources.discover import discover, spelled
from packhorse.sources.files import Files
from packhorse.sources.formats import Format
from packhorse.sources.jsonl import JsonLines
from packhorse.sources.parquet import Parquet
from packhorse.sources.selected import Projected
from packhorse.sources.stored import Stored
from packhorse.sources.text import Text
from packhorse.store.manifest import is_store
from packhorse.store.read import Store

FORMATS = ("text", "jsonl", "parquet")


def open_paths(
    paths: Any,
    *,
    format: str | None,
    columns: Any,
    rows: str | None,
    separator: str | None,
    encoding: str | None,
    line_ends: str,
    max_row_bytes: int,
    verify: bool,
) -> Source:
    """The source for the arguments of ``ph.read``."""
    checks.one_of("format", format, (None, *FORMATS))
    checks.one_of("rows", rows, (None, "file", "line", "paragraph"))
    checks.one_of("line_ends", line_ends, ("unify", "keep"))
    limit = checks.whole("max_row_bytes", max_row_bytes)
    decoding = Decoding(_codec(encoding), line_ends == "keep", limit)
    wanted = None if columns is None else tuple(checks.names("columns", columns))
    names = spelled(paths)

    if len(names) == 1 and is_store(Path(names[0])):
        _refuse("a store", format=format, rows=rows, separator=separator, encoding=encoding)
        store = Stored(Store(Path(names[0]), verify=verify or None))
        for name in wanted or ():
            checks.has_column(name, store.column_names)
        return store if wanted is None else Projected(store, {name: name for name in wanted})

    if stores := [name for name in names if os.path.isdir(name) and is_store(Path(name))]:
        raise PipelineError(
            f"A store is read by itself, found {listing(stores)} among other paths."
        )
    files, format = discover(names, format)
    reader: Format
    if format == "text":
        reader = _text(decoding, rows, separator)
    elif format == "jsonl":
        _refuse("JSON Lines", rows=rows, separator=separator)
        reader = JsonLines(decoding)
    else:
        _refuse("Parquet", rows=rows, separator=separator, encoding=encoding)
        reader = Parquet()
    label = names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
    return Files(printable(label), files, reader, wanted)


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


def _refuse(what: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise PipelineError(f"{name}= does not apply to {what}. Leave it out.")
