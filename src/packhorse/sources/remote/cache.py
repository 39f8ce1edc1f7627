"""A disk cache of fetched bytes, which the processes of one machine share."""

import contextlib
import os
import re
import time

import filelock
import xxhash

from packhorse.store.cache import cache_folder

_OURS = re.compile(r"[0-9a-f]{32}\.fetched(\.unfinished)?")
_CHECK_BYTES = 8


class DiskCache:
    """Holds up to ``limit`` bytes, and removes what was used longest ago. A fault is only a miss."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._folder = cache_folder() / "remote"

    def get(self, key: str) -> bytes | None:
        """The bytes under a key, if they are there and whole."""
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
        """Remove entries until at most ``limit`` bytes are left. Returns how many bytes that freed."""
        entries = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as scan:
            entries = [
                (e.stat(follow_symlinks=False), e.path) for e in scan if _OURS.fullmatch(e.name)
            ]
        total = left = sum(facts.st_size for facts, _ in entries)
        for facts, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
            if left <= limit:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            left -= facts.st_size
        return total - left
