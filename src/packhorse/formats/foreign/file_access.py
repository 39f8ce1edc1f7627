"""Mapping, sampling and checking the files of other tools, and reading the JSON that lists them."""

import os
from collections.abc import Sequence
from typing import TypeVar

import msgspec
import numpy as np

from packhorse import limits
from packhorse.errors import DataError
from packhorse.io.file import File, check_unchanged, open_raw, reading
from packhorse.messages import printable, show
from packhorse.store.files import map_file
from packhorse.util.arrays import Array
from packhorse.util.hashing import WHOLE_BYTES, digest_bytes, digest_sample

T = TypeVar("T")

_FEW_FILES = 16
_SAMPLE_BYTES = 4096
_MOST_MAPS = 8192


def damaged(file: File, how: object) -> DataError:
    """Return the error for a file that is not as its format has it."""
    return DataError(
        f"{printable(file.name)} is damaged or cut short: {printable(how)}. Copy or write it again."
    )


def can_map(file: File) -> bool:
    """Return whether a file lies uncompressed on a disk, so that it can be mapped into memory."""
    return file.remote is None and file.compression is None and os.path.isfile(file.real)


def mapped(file: File) -> Array:
    """Map a file's bytes into memory, and refuse it if it has changed since it was found."""
    with reading(file.name):
        data = map_file(file.real)  # type: ignore[arg-type]
    check_unchanged(file)
    return data


class MappedFiles:
    """Files that are mapped as they are needed. A process may have only so many mappings."""

    def __init__(self, files: list[File]) -> None:
        self._files = files
        self._open: dict[int, Array] = {}

    def __getitem__(self, number: int) -> Array:
        if (data := self._open.get(number)) is None:
            if len(self._open) >= _MOST_MAPS:
                self._open = {}
            data = self._open[number] = mapped(self._files[number])
        return data


def sample_files(files: Sequence[File]) -> list[tuple[int, str]]:
    """Return each file's size and a digest: of all bytes if they are few, and otherwise of some."""
    whole = sum(file.size for file in files) <= WHOLE_BYTES

    def sample(data: Array) -> str:
        if whole or len(files) <= _FEW_FILES:
            return digest_bytes(data) if whole else digest_sample(data)
        starts = 0, len(data) // 2, max(0, len(data) - _SAMPLE_BYTES)
        return digest_bytes(np.concatenate([data[at : at + _SAMPLE_BYTES] for at in starts]))

    return [(file.size, sample(mapped(file))) for file in files]


def read_json(file: File, kind: type[T]) -> T:
    """Read a file of JSON, and check that it has the form of ``kind``."""
    if file.size > (limit := limits.INDEX_BYTES).value:
        raise DataError(
            f"{printable(file.name)}: an index may have at most {limit}. {limit.remedy}"
        )
    with reading(file.name), open_raw(file) as stream:
        text = stream.read()
    try:
        return msgspec.json.decode(text.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(file, f"expected its tool's JSON, in UTF-8 ({error})") from None


def checked_name(index: File, name: str) -> str:
    """Return a file's name as an index gives it, and refuse one that leads out of its folder."""
    parts = name.replace("\\", "/").split("/")
    if not name.isprintable() or {"", ".."}.intersection(parts) or ":" in parts[0]:
        raise damaged(index, f"{show(name)} is not the name of a file in its folder")
    return "/".join(part for part in parts if part != ".")
