"""A remote object as a file."""

import io
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from packhorse.background import later

BLOCK_BYTES = 2 << 20
_AHEAD = 3


class Reader(io.RawIOBase):
    """With ``stop``, it reads blocks, ahead up to there. Without, it fetches just what is asked for."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, stop: int | None) -> None:
        self._fetch = fetch
        self._size = size
        self._stop = stop
        self._at = self._read_blocks = 0
        self._blocks: dict[int, Future[bytes]] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._at + size, self._size)
        start, self._at = self._at, max(self._at, stop)
        if self._stop is None or start >= stop:
            return self._fetch(start, stop)
        return b"".join(
            self._block(number)[max(0, start - number * BLOCK_BYTES) : stop - number * BLOCK_BYTES]
            for number in range(start // BLOCK_BYTES, (stop - 1) // BLOCK_BYTES + 1)
        )

    def _block(self, number: int) -> bytes:
        assert self._stop is not None
        if number - 1 in self._blocks or not self._blocks:
            self._read_blocks += 1
        # A reader that wants only the beginning must not pay for more.
        ahead = min(_AHEAD, 2 * (self._read_blocks - 1))
        last = max(number, min(number + ahead, (self._stop - 1) // BLOCK_BYTES))
        self._blocks = {
            each: self._blocks.get(each)
            or later(self._fetch, each * BLOCK_BYTES, (each + 1) * BLOCK_BYTES)
            for each in range(number, last + 1)
        }
        return self._blocks[number].result()
