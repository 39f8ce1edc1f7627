"""Files that are mapped without keeping a descriptor, and written so that they outlast a crash."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from packhorse.errors import StoreError
from packhorse.messages import printable
from packhorse.store import paging
from packhorse.util.arrays import Array


def map_file(path: Path) -> Array:
    """Map a file's bytes, read-only. The mapping outlives the descriptor, and on POSIX the file."""
    with pa.memory_map(os.fspath(path)) as file:
        data = np.frombuffer(file.read_buffer(), np.uint8)
    paging.track_mapping(data)
    return data


def sync(path: Path) -> None:
    """Wait until a file is on the disk."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn a failure to write under ``folder`` into an error that says what to do."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, getattr(errno, "EDQUOT", None), errno.EFBIG)
        cause = "the disk is full" if full else printable(error.strerror or error)
        remedy = (
            "Free some space (`packhorse cache` lists what is cached), or" if full else "Please"
        )
        raise StoreError(
            f"Can't write the store in {printable(folder)}: {cause}. {remedy} choose another "
            "place; PACKHORSE_CACHE moves the cache."
        ) from error
