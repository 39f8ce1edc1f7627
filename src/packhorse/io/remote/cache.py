"""Fetched bytes that are kept: on the disk for all processes of a machine, or briefly in memory."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable

import filelock
import xxhash

from packhorse.store.cache_folder import cache_folder

_OURS = re.compile(r"[0-9a-f]{32}\.fetched(\.unfinished)?")
_CHECK_BYTES = 8
_FIRST_BYTES = 256 << 20


class FirstBytes:
    """An in-memory cache of the first 256 MB that a stream fetches, until it is well past them.

    A stream's beginning is read several times: for its columns, by a Loader's checks, and by the loop.
    Any other reader keeps 8 MB, for the headers that it looks at first.
    """

    def __init__(self) -> None:
        self._pieces: dict[str, bytes] = {}
        self._locks: dict[tuple[str, int], threading.Lock] = {}
        self._bytes = 0

    def get(self, key: str, fetch: Callable[[], bytes], stream: bool) -> bytes:
        """Return the bytes under a key. They are fetched unless they are here, or on their way."""
        if self._bytes > 5 * _FIRST_BYTES:
            self._pieces, self._locks = {}, {}
            return fetch()
        # A fork lacks the threads that were fetching, so it has locks of its own.
        with self._locks.setdefault((key, os.getpid()), threading.Lock()):
            if (data := self._pieces.get(key)) is None:
                data = fetch()
                self._bytes += max(len(data), 4096)
                if self._bytes <= (_FIRST_BYTES if stream else _FIRST_BYTES // 32):
                    self._pieces[key] = data
            return data


class DiskCache:
    """A cache of up to ``limit`` fetched bytes on the disk, which removes what was used longest ago.

    A failure to read or write it is only a miss.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._folder = cache_folder() / "remote"

    def get(self, key: str) -> bytes | None:
        """Return the bytes under a key, if they are there and whole."""
        path = self._folder / f"{key}.fetched"
        try:
            stored = path.read_bytes()
            os.utime(path, ns=(now := time.time_ns(), now))
        except OSError:
            return None
        data = stored[_CHECK_BYTES:]
        return data if xxhash.xxh3_64_digest(data) == stored[:_CHECK_BYTES] else None

    def put(self, key: str, data: bytes) -> None:
        """Keep some bytes, if they fit."""
        size = len(data) + _CHECK_BYTES
        if size > self._limit:
            return
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._folder / "lock"):
                self.trim(self._limit - size)
                unfinished = self._folder / f"{key}.fetched.unfinished"
                unfinished.write_bytes(xxhash.xxh3_64_digest(data) + data)
                os.replace(unfinished, unfinished.with_suffix(""))

    def trim(self, limit: int) -> int:
        """Remove entries until at most ``limit`` bytes are left, and return the bytes freed."""
        entries = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as found:
            entries = [
                (e.stat(follow_symlinks=False), e.path) for e in found if _OURS.fullmatch(e.name)
            ]
        total = left = sum(stat.st_size for stat, _ in entries)
        for stat, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
            if left <= limit:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            left -= stat.st_size
        return total - left
