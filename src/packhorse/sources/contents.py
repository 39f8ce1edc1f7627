"""Digests of what files hold, for the keys that sizes and times do not make safe."""

import time
from collections.abc import Sequence
from functools import partial

from packhorse import hashing
from packhorse.background import side_by_side
from packhorse.errors import DataError
from packhorse.hashing import digest, digest_stream
from packhorse.sources.opening import File, open_raw, reading, sample_of
from packhorse.store.cache import remembered

_SAMPLED_FILES, _STRETCHES = 64, 128
_QUICK_BYTES, _QUICK_FILES = 16 << 20, 200
_TICK, _SLOW_TICK = 50_000_000, 2_000_000_000


def contents_of(files: Sequence[File], share: float = 1.0) -> str:
    """A digest of all bytes of some local files, or above 1 GB of samples of each.

    It is remembered until a file is touched. ``share`` is how much of all the data the files are.
    """
    size = sum(file.size for file in files)
    whole = size <= hashing.ALL_BYTES * share

    def found() -> str:
        if whole:
            return digest(list(map(_whole, files)))
        stretches = min(64, max(2, int(4096 * share) // len(files)))
        # To seek in a zip's member unpacks it, and the archive lists a checksum anyway.
        return digest([file.checksum or _sample(stretches, file) for file in files])

    quick = size <= _QUICK_BYTES and len(files) <= _QUICK_FILES
    if quick or any(map(_may_change_unseen, files)):
        return found()
    stamps = [(file.real, file.size, file.modified, file.touched, file.inode) for file in files]
    return remembered(digest("contents", whole, stamps), found)


def _may_change_unseen(file: File) -> bool:
    """Whether the file system's clock may not have moved on since the file was touched."""
    tick = _TICK if file.touched % 10**9 else _SLOW_TICK
    return abs(time.time_ns() - file.touched) < tick


def digest_file(file: File) -> str:
    """A digest of every byte of a file."""
    with reading(file.name), open_raw(file) as stream:
        return digest_stream(stream)


def few_of(files: Sequence[File]) -> list[File]:
    """Up to 64 of some files, evenly spaced."""
    return list(files[:: -(-len(files) // _SAMPLED_FILES) or 1])


def samples_of(files: Sequence[File]) -> str | None:
    """A digest of 128 stretches of some files. It is the same wherever they lie, a server included."""
    if not (few := few_of(files)):
        return None
    sample = partial(_sample, min(64, _STRETCHES // len(few)))
    return digest(side_by_side(sample, few) if few[0].remote else list(map(sample, few)))


def _whole(file: File) -> str:
    try:
        return digest_file(file)
    except DataError:  # Whoever reads its rows reports that, or skips them.
        return ""


def _sample(stretches: int, file: File) -> str:
    try:
        return sample_of(file, stretches)
    except DataError:
        return ""
