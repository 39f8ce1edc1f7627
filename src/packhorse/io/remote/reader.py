"""Reading a remote object through Python's interface for files."""

import io
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from packhorse.util.background import start_call

BLOCK_BYTES = 2 << 20
_AHEAD = 3
_LINE_BYTES = 64 << 10


class RemoteReader(io.RawIOBase):
    """A seekable file whose bytes come from ``fetch``.

    With ``stop``, it fetches whole blocks, and reads ahead up to there. Without, it fetches just what
    is asked for.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, stop: int | None) -> None:
        self._fetch = fetch
        self._size = size
        self.stop = stop
        self._at, self._current, self._read_blocks = 0, -1, 0
        self._blocks: list[tuple[int, int, Future[bytes]]] = []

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
        if self.stop is None or start >= stop:
            return self._fetch(start, stop)
        pieces = []
        while start < stop:
            first, data = self._block(start, stop)
            pieces.append(data[start - first : stop - first])
            start = first + len(data)
        return b"".join(pieces)

    def _block(self, start: int, wanted: int) -> tuple[int, bytes]:
        """Return where the block that has the byte ``start`` begins, and the block's bytes."""
        assert self.stop is not None
        # A shard looks for its first line, and then steps back to it.
        self._blocks = [block for block in self._blocks if block[1] > start - _LINE_BYTES]
        if not any(first <= start < stop for first, stop, _ in self._blocks):
            # Past the stop there is only the rest of a line, and the next shard fetches it too.
            past = min(max(wanted, start + _LINE_BYTES), self._size)
            begin = 0 if start < min(_LINE_BYTES, BLOCK_BYTES, self.stop) else start
            self._blocks = [self._request_block(begin, self.stop if start < self.stop else past)]
        at = sum(stop <= start for _, stop, _ in self._blocks)
        first, _, block = self._blocks[at]
        if first > self._current:
            self._read_blocks += 1
        self._current = first
        # A reader that wants only the beginning must not pay for more.
        ahead = min(_AHEAD, 2 * (self._read_blocks - 1))
        while len(self._blocks) <= at + ahead and self._blocks[-1][1] < self.stop:
            self._blocks.append(self._request_block(self._blocks[-1][1], self.stop))
        return first, block.result()

    def _request_block(self, start: int, stop: int) -> tuple[int, int, Future[bytes]]:
        """Begin to fetch one block, and return its start, its stop and its future bytes."""
        stop = min(stop, (start // BLOCK_BYTES + 1) * BLOCK_BYTES)
        return start, stop, start_call(self._fetch, start, stop)
