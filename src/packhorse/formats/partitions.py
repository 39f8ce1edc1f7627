"""Columns that are kept in the names of folders, as in ``label=a/part-0.parquet``."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from urllib.parse import unquote

import pyarrow as pa

from packhorse.errors import DataError
from packhorse.formats.base import Block, Format, ParsedBlock
from packhorse.io.file import File
from packhorse.io.remote.client import is_url
from packhorse.messages import printable
from packhorse.store import revisions

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PATTERN = re.compile(r"[*?[{]")
_WHOLE = re.compile(r"-?[0-9]{1,10}")
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/version-hint.text": "Iceberg"}


def add_partitions(paths: list[str], files: list[File], format: Format) -> list[File]:
    """Return the files that some paths name, each with the columns that its folders give."""
    if not any("=" in file.name for file in files):
        return files
    skipped = _depth(paths, files)
    pairs = [(each.partition("=") for each in _path_parts(file.name)[skipped:-1]) for file in files]
    found = [{_unescape(k): _unescape(v) for k, mark, v in each if k and mark} for each in pairs]
    names = dict.fromkeys(name for each in found for name in each)
    if names:
        with contextlib.suppress(DataError):  # A damaged file is reported when it is read.
            in_file = format.column_names(files[0])
            names = {name: None for name in names if name not in in_file}
    values = {name: _parse_values({each.get(name, _NULL) for each in found}) for name in names}
    return [
        replace(file, partition=tuple((n, values[n][each.get(n, _NULL)]) for n in names))
        for file, each in zip(files, found, strict=True)
    ]


def _unescape(name: str) -> str:
    return printable(name) if not name.isprintable() else unquote(name)


def _path_parts(path: str) -> list[str]:
    path = path.rstrip("/") if is_url(path) else os.path.normpath(path)
    return path.replace(os.sep, "/").split("/")


def _depth(paths: list[str], files: list[File]) -> int:
    """Count the leading parts of the files' names, which say where the data is and are no columns."""
    levels = zip(*(_path_parts(file.name)[:-1] for file in files), strict=False)
    common = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    if len(paths) == 1:
        path = paths[0]
        fixed = [path] if os.path.exists(path) else _PATTERN.split(path)
        if len(fixed) == 1:  # As for PyArrow, a folder or file that is named alone is the table.
            return min(len(common), 0 if _path_parts(path) == ["."] else len(_path_parts(path)))
        common = common[: fixed[0].replace(os.sep, "/").count("/")]
    depth = len(common)
    while depth and "=" in common[depth - 1]:
        depth -= 1
    return depth


def _parse_values(texts: set[str]) -> dict[str, pa.Scalar]:
    """Parse a column's values as int32, as PyArrow does, unless that fails or merges 7 and 07."""
    given = texts - {_NULL}
    numbers = {text: int(text) for text in given if _WHOLE.fullmatch(text)}
    whole = len({n for n in numbers.values() if -(2**31) <= n < 2**31}) == len(given)
    kind = pa.int32() if whole else pa.large_string()
    values = numbers if whole else {text: text for text in given}
    return {text: pa.scalar(values.get(text), kind) for text in texts}


def check_no_log(paths: list[str]) -> None:
    """Refuse a table such as Delta Lake's, whose log says which of its files and rows count."""
    for path in paths:
        folder = path if os.path.exists(path) else os.path.dirname(_PATTERN.split(path)[0])
        for log, kind in _LOGS.items() if os.path.isdir(folder or ".") else ():
            if not is_url(path) and os.path.exists(os.path.join(folder, log)):
                raise DataError(
                    f"{printable(folder or '.')} is a table of {kind}, which keeps the files of rows "
                    "that were changed or deleted. Export it as plain Parquet; or if it has no "
                    "deleted rows within files, pass a list of its current files."
                )


def partitions_of(files: list[File]) -> list[list[object]]:
    """List the folders' columns and values for a cache key, as links may give a file many names."""
    return [[name, value.as_py()] for file in files for name, value in file.partition]


def with_partition(schema: pa.Schema, file: File) -> pa.Schema:
    """Return a file's schema with the columns that its folders give."""
    for name, value in file.partition:
        if name not in schema.names:
            schema = schema.append(pa.field(name, value.type))
    return schema


def columns_within(file: File, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """Return those of the wanted columns that are to be read from within a file, or None for all."""
    given = dict(file.partition)
    return tuple(name for name in columns or () if name not in given) or None


def blocks_in(format: Format, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
    """Yield the blocks of a file, with the columns that its folders give."""
    blocks = format.blocks(file, columns_within(file, columns))
    with contextlib.closing(blocks):  # type: ignore[type-var]
        yield from map(partial(_add_columns, file, columns), blocks) if file.partition else blocks


def _add_columns(file: File, columns: tuple[str, ...] | None, block: Block) -> Block:
    """Return a block whose rows will have the columns that the file's folders give."""

    def parse() -> ParsedBlock:
        parsed = block.parse()
        arrays = dict(zip(parsed.table.column_names, parsed.table.columns, strict=True))
        for name, value in file.partition:
            arrays.setdefault(name, pa.repeat(value, len(parsed.lines)))
        table = pa.table({name: arrays[name] for name in columns or arrays if name in arrays})
        added = Counter(
            {revisions.VALUES_CHANGED: int(table.num_columns > parsed.table.num_columns)}
        )
        return replace(parsed, table=table, counts=parsed.counts + added)

    def split_rows() -> Iterator[Block]:
        assert block.row_blocks is not None
        return map(partial(_add_columns, file, columns), block.row_blocks())

    return replace(block, parse=parse, row_blocks=block.row_blocks and split_rows)
