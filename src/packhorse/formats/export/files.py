"""Saving rows as one file: whole or not at all, in bounded memory, and never over their own input."""

import bz2
import contextlib
import filecmp
import gzip
import lzma
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from packhorse.errors import DataError, PipelineError, StoreError
from packhorse.formats.export.tables import as_plain, plain_schema, with_class_names
from packhorse.formats.export.writers import WRITERS, Place
from packhorse.formats.files import Files
from packhorse.formats.options import ReadOptions
from packhorse.formats.registry import ALIASES, FORMATS
from packhorse.io.file import COMPRESSIONS, file_from_stat
from packhorse.messages import printable
from packhorse.sources.base import Source
from packhorse.store.files import sync
from packhorse.store.lock import hidden_sibling
from packhorse.store.manifest import is_store
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.types import common_schema, conform
from packhorse.util.progress import Progress

_ENDINGS = {f".{name}": name for name in WRITERS} | {".pq": "parquet", ".ndjson": "jsonl"}
_COMPRESSORS: dict[str | None, Callable[[IO[bytes]], Any]] = {
    None: contextlib.nullcontext,
    "gzip": lambda raw: gzip.GzipFile("", "wb", 6, raw, mtime=0),  # The same rows, the same bytes.
    "bz2": partial(bz2.open, mode="wb"),
    "xz": partial(lzma.open, mode="wb"),
    "zstd": lambda raw: pa.CompressedOutputStream(raw, "zstd"),
}


@dataclass(frozen=True)
class RowsToSave:
    """The rows for a file, with what is known of them."""

    tables: Callable[[], Iterator[pa.Table]]
    """Yields the rows, in tables of bounded size whose types may differ."""
    once: bool
    """Whether ``tables`` may be called only once, as for a stream or the user's code."""
    about: DatasetMetadata
    inputs: list[str]
    """The local files that the rows came from."""
    identity: str
    """A digest by which ranks know that they are saving the same rows."""
    place: Place = "Row {:,}".format


def format_by_ending(path: Any) -> str | None:
    """Return the format of file that a path's ending asks for, if any."""
    name = Path(os.fsdecode(path).lower() if isinstance(path, str | os.PathLike) else "")
    return _ENDINGS.get(Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix)


def check_target(path: Path, format: str, inputs: Iterable[str]) -> None:
    """Refuse a path that no file may be saved as, even with ``overwrite``."""
    name, real = printable(path), Path(os.path.realpath(path))
    if real.is_dir() and is_store(real):
        raise StoreError(
            f'{name} is a store, and its ending asks for a file. Pass format="store" to save a store '
            "there, or choose another name."
        )
    if real.exists() and not real.is_file():
        raise StoreError(f"{name} exists and is not a file. Choose another name.")
    if real.parent.is_dir() and is_store(real.parent):
        raise StoreError(f"{name} is in a store, which is never changed. Choose another folder.")
    if real.exists() and any(os.path.exists(each) and real.samefile(each) for each in inputs):
        raise StoreError(
            f"{name} is a file that these rows came from, which is never replaced. Choose another name."
        )
    if format == "parquet" and path.suffix.lower() in COMPRESSIONS:
        raise PipelineError(f"Parquet is compressed within, so leave out {path.suffix}.")


def write_file(rows: RowsToSave, path: Path, format: str, overwrite: bool) -> None:
    """Write a file whose lock is held. One that has just these bytes already is left as it is."""
    real = Path(os.path.realpath(path))
    staging, compress = hidden_sibling(real, "building"), COMPRESSIONS.get(path.suffix.lower())
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        with Progress(f"Saving {printable(path)}") as progress:
            schema, tables = _with_one_schema(rows, format, staging, progress)
            with open(staging / "file", "wb") as raw, _COMPRESSORS[compress](raw) as file:
                WRITERS[format](file, schema, tables, rows.place)
        if real.exists():
            if filecmp.cmp(staging / "file", real, shallow=False):
                return
            if not overwrite:
                raise StoreError(
                    f"{printable(path)} exists, and holds other data. Choose another name, or replace "
                    "it with overwrite=True."
                )
            shutil.copymode(real, staging / "file")
        sync(staging / "file")
        os.replace(staging / "file", real)
    except OSError as error:
        if error.filename is not None and staging.name not in os.fsdecode(error.filename):
            raise  # It is about a file of the user's code.
        if error.errno is None:
            raise
        raise StoreError(
            f"Can't write {printable(path)}: {printable(error.strerror)}. Choose another place."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _with_one_schema(
    rows: RowsToSave, format: str, staging: Path, progress: Progress
) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """Return the schema that holds all rows, and the rows in it. Finding that takes a pass."""
    schemas, total, kept = dict[pa.Schema, None](), 0, list[str]()
    for table in rows.tables():
        schemas[table.schema.remove_metadata()], total = None, total + len(table)
        if rows.once:
            kept.append(os.fspath(staging / str(len(kept))))
            with pa.ipc.new_stream(kept[-1], table.schema) as writer:
                writer.write_table(table)
    if not total or not len(common := common_schema(schemas)):
        raise DataError(f"{rows.about.source} has no {'columns' if total else 'rows'} to save.")

    def again() -> Iterator[pa.Table]:
        return map(_read_kept, kept) if rows.once else rows.tables()

    schema = with_class_names(
        plain_schema(common, () if format == "jsonl" else again()), rows.about
    )

    def conformed() -> Iterator[pa.Table]:
        done = 0
        for table in again():
            yield as_plain(conform(table, common), schema)
            progress.update((done := done + len(table)) / total)

    return schema, conformed()


def _read_kept(path: str) -> pa.Table:
    with pa.OSFile(path) as file:
        return pa.ipc.open_stream(file).read_all()


def open_file(path: Path, format: str) -> Source:
    """Open a file that was saved as ``ph.read`` does, though its name may look like a pattern."""
    file, spec = file_from_stat(os.fspath(path), path.stat()), FORMATS[ALIASES.get(format, format)]
    reader = ReadOptions(format).reader(spec).with_classes(file, None)
    return Files(printable(path), [file], spec.name, reader, None)
