"""Digests of what files and lists hold, for the keys that sizes and times do not make safe."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from datetime import date
from functools import partial
from itertools import islice
from numbers import Number
from typing import Any

from packhorse.errors import DataError
from packhorse.io.file import File, open_raw, reading, sample_of
from packhorse.io.remote.client import public_name
from packhorse.store.cache_folder import cached_answer
from packhorse.util import hashing
from packhorse.util.arrays import is_array
from packhorse.util.background import side_by_side
from packhorse.util.compare import spelled
from packhorse.util.hashing import digest, digest_stream

_SAMPLED_FILES, _STRETCHES, _SAMPLED_VALUES = 64, 128, 256
_QUICK_BYTES, _QUICK_FILES = 16 << 20, 200
_SAMPLED_BYTES = 4 << 20
_TICK, _SLOW_TICK = 50_000_000, 2_000_000_000


def digest_contents(files: Sequence[File], share: float = 1.0) -> str | None:
    """Digest all bytes of some files, or above 1 GB samples of each.

    The digest is cached until a file is touched. ``share`` is how much of all the data the files are.
    Remote files are known by their versions, and by samples only if their server gives none.
    """
    if not files or files[0].remote is not None:
        return digest_file_samples([file for file in files if file.modified == ""])
    size = sum(file.size for file in files)
    whole = size <= hashing.ALL_BYTES * share

    def compute() -> str:
        if whole:
            return digest(list(map(_digest_or_blank, files)))
        stretches = min(64, max(2, int(4096 * share) // len(files)))
        # To seek in a zip's member unpacks it, and the archive lists a checksum anyway.
        return digest([file.checksum or _sample_or_blank(stretches, file) for file in files])

    quick = size <= _QUICK_BYTES and len(files) <= _QUICK_FILES
    if quick or any(map(_may_change_unseen, files)):
        return compute()
    stamps = [(file.real, file.size, file.modified, file.ctime, file.inode) for file in files]
    return cached_answer(digest("contents", whole, stamps), compute)


def _may_change_unseen(file: File) -> bool:
    """Return whether the file system's clock may not have moved on since the file was touched."""
    tick = _TICK if file.ctime % 10**9 else _SLOW_TICK
    return abs(time.time_ns() - file.ctime) < tick


def digest_file(file: File) -> str:
    """Digest every byte of a file."""
    with reading(file.name), open_raw(file) as stream:
        return digest_stream(stream)


def spaced_files(files: Sequence[File]) -> list[File]:
    """Return up to 64 of some files, evenly spaced."""
    return list(files[:: -(-len(files) // _SAMPLED_FILES) or 1])


def digest_file_samples(files: Sequence[File]) -> str | None:
    """Digest up to 4 MB of some files, in the same way wherever they lie, a server included."""
    if not (few := spaced_files(files)):
        return None
    stretches = min(16, _STRETCHES // len(few))
    sample = partial(_sample_or_blank, stretches, whole=_SAMPLED_BYTES // len(few))
    return digest(side_by_side(sample, few) if few[0].remote else list(map(sample, few)))


def _digest_or_blank(file: File) -> str:
    try:
        return digest_file(file)
    except DataError:  # Whoever reads its rows reports that, or skips them.
        return ""


def _sample_or_blank(stretches: int, file: File, whole: int = 0) -> str:
    try:
        return sample_of(file, stretches, whole)
    except DataError:
        return ""


def digest_values(values: Sequence[Any]) -> str:
    """Digest up to 256 values of any kind, in the same way in every process and place."""
    return digest(
        [_portable(value, 4) for value in values[:: -(-len(values) // _SAMPLED_VALUES) or 1]]
    )


def _portable(value: Any, depth: int) -> Any:
    """Return what JSON can hold of a value, leaving out what depends on the process or the folder."""
    if isinstance(value, str | os.PathLike):  # Of a path only its last part, as data may be moved.
        return os.path.basename(public_name(os.fsdecode(value)))
    if isinstance(value, bytes | Number | date) or is_array(value) or hasattr(value, "tobytes"):
        with contextlib.suppress(OSError):  # An image that is damaged is reported with its row.
            return spelled(value, "")
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, dict | list | tuple) and depth:
        items = map(value.get, sorted(value, key=str)) if isinstance(value, dict) else value
        return [_portable(item, depth - 1) for item in islice(items, _SAMPLED_VALUES)]
    return None
