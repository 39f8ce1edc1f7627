"""Writing a report's files: whole or not at all, and never over the data."""

import contextlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packhorse.errors import DataError, PipelineError
from packhorse.formats.discover import format_of
from packhorse.messages import printable, show
from packhorse.store.manifest import is_store

_REPORT_SUFFIXES = (".html", ".htm", ".md", ".markdown")


def destination(path: Any, inputs: Iterable[str]) -> Path:
    """Return the file to write, and refuse one that is data or would be taken for data."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in os.fsdecode(path):
        raise PipelineError("A report is written to a local file. Name one, such as report.html.")
    target = Path(os.path.realpath(os.path.expanduser(os.fsdecode(path))))
    name = printable(os.fsdecode(path))
    if os.path.isdir(target):
        raise PipelineError(f"{name} is a folder. Name a file in it, such as report.html.")
    if os.path.isdir(target.parent) and is_store(target.parent):
        raise PipelineError(f"{name} is in a store, which is never changed. Choose another folder.")
    inputs, exists = list(inputs), os.path.exists(target)
    if exists and any(os.path.exists(each) and os.path.samefile(each, target) for each in inputs):
        raise PipelineError(
            f"{name} is part of the data, which is never changed. Choose another name."
        )
    if (folders := set(map(str, target.parents)).intersection(inputs)) and _has_text_files(inputs):
        raise PipelineError(
            f"{name} is in {printable(min(folders))}, and would be taken for data when that folder "
            "is next read. Choose another folder, or read the data by a pattern."
        )
    if not exists:
        return target
    # Data may name further files, such as images, and a user's own code may read any.
    if not target.is_file() or (
        target.suffix.lower() not in _REPORT_SUFFIXES and target.stat().st_size
    ):
        raise PipelineError(
            f"{name} exists and may be data: only a file that ends in .html or .md is replaced, found "
            f"{show(target.suffix)}. Choose another name."
        )
    return target


def _has_text_files(inputs: list[str]) -> bool:
    """Return whether any input is a file of text, beside which a page would be read as data.

    Among files of another format, a page is left out or is refused by the reader.
    """
    return any(format_of(each) == "text" and os.path.isfile(each) for each in inputs)


def write(target: Path, text: str) -> None:
    """Replace a file's content by a text, in one step."""
    unfinished = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(text, encoding="utf-8", newline="\n")
        os.replace(unfinished, target)
    except OSError as error:
        raise DataError(f"Can't write {printable(target)}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def read(target: Path) -> str:
    """Return what a file holds now, which is nothing if it is not there."""
    try:
        return target.read_text(encoding="utf-8")
    except FileNotFoundError:
        return ""
    except (OSError, UnicodeError) as error:
        raise DataError(f"Can't read {printable(target)}, to keep its answers: {error}.") from None
