"""Reading voxels that lie end to end in a file: mapped if they are plain, and else inflated at once."""

import bz2
import math
import mmap
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, Literal, TypeAlias

import numpy as np
from isal import igzip, isal_zlib

from packhorse.errors import Fault
from packhorse.scans.deflate_internals import inflate
from packhorse.scans.header import FileStamp
from packhorse.util import buffer_pool
from packhorse.util.arrays import Array

VoxelCompression: TypeAlias = Literal["gzip", "zlib", "bzip2"] | None

GZIP = b"\x1f\x8b\x08"
_MEMBER = re.compile(re.escape(GZIP) + rb"[\x00-\x1f]")
BEST_RATIO = 1032
"""No deflate stream packs tighter."""
_CHUNK = 1 << 20
_BZIP2_END = 0x177245385090
DECOMPRESSION_ERRORS: tuple[Any, ...] = (EOFError, OSError, isal_zlib.error, zlib.error)


@dataclass(frozen=True, slots=True)
class RawVoxels:
    """A function that reads voxels which lie end to end in a file, compressed or not.

    The stream begins at ``start`` in the file, and the voxels at ``skip`` in the decompressed stream.
    The first axis of ``shape`` is the fastest. ``axes`` brings them into the order of a ScanHeader's.
    """

    file: FileStamp
    start: int
    compression: VoxelCompression
    skip: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    axes: tuple[int, ...] = (0, 1, 2, 3)

    @property
    def _end(self) -> int:
        return self.skip + math.prod(self.shape) * self.dtype.itemsize

    def check(self) -> None:
        """Refuse a file that is too short. It is inflated only if its trailer suggests that."""
        room = self.file.size - self.start
        if min(self.start, self.skip) < 0 or (self.compression is None and room < self._end):
            raise self._too_short(max(0, room))
        if self.compression in ("gzip", "zlib") and room * BEST_RATIO < self._end:
            raise self._too_short(None)
        if self.compression is None and room - self._end >= max(64, self._end - self.skip):
            raise self._too_long()
        if self.compression in ("gzip", "bzip2") and not self._looks_whole():
            for _ in self._chunks():
                pass

    def _looks_whole(self) -> bool:
        """Return whether the end of a compressed file suggests that none of it is missing."""
        with open(self.file.path, "rb", buffering=0) as file:
            if self.compression == "bzip2":
                # Its end mark and its checksum are not aligned to bytes.
                file.seek(max(0, self.file.size - 11))
                bits = int.from_bytes(file.read(), "big")
                return any(bits >> (32 + spare) & (2**48 - 1) == _BZIP2_END for spare in range(8))
            file.seek(max(0, self.file.size - 4))
            last = int.from_bytes(file.read(4), "little")
            if last >= self._end or last == self._end % 2**32:
                return last == self._end % 2**32
            # The trailer of a file with several members has the size of the last one only.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _MEMBER.search(data, self.start + 1) is not None

    def _too_long(self) -> Fault:
        return Fault(
            f"it holds far more than the {self._end:,} bytes that its header needs, so the header is "
            "damaged. Export it again."
        )

    def _too_short(self, found: int | None) -> Fault:
        holds = "can't hold that many" if found is None else f"holds {found:,}"
        return Fault(
            f"its header needs {self._end:,} bytes, and the file {holds}, so it is truncated or "
            "damaged. Copy or export it again."
        )

    def __call__(self) -> Array:
        data: Any = None
        if self.compression is None:
            data = np.memmap(self.file.path, np.uint8, "r", self.start, self._end)
        elif self.compression != "bzip2":
            data = inflate(self.file, self.start, self.compression, self._end)
        if data is None:
            data, at = buffer_pool.empty((self._end,)), 0
            for chunk in self._chunks():
                data[at : at + len(chunk)] = np.frombuffer(chunk, np.uint8)
                at += len(chunk)
        voxels: Array = np.ndarray(self.shape, self.dtype, data, self.skip, order="F")
        return voxels.transpose(self.axes)

    def _chunks(self) -> Iterator[bytes]:
        """Yield the stream up to the last voxel. What follows is read too, to reach the checksum."""
        at, end = 0, self._end
        with open(self.file.path, "rb") as file:
            file.seek(self.start)
            try:
                for chunk in decompress(file, self.compression):
                    if at < end:
                        yield chunk[: end - at]
                    if (at := at + len(chunk)) > 2 * end + _CHUNK:
                        raise self._too_long()
            except DECOMPRESSION_ERRORS:
                raise Fault(
                    "its compressed data is truncated or damaged. Copy or export it again."
                ) from None
        if at < end:
            raise self._too_short(at)


def decompress(
    file: IO[bytes], compression: VoxelCompression, size: int = _CHUNK
) -> Iterator[bytes]:
    """Yield the contents of a compressed stream, in pieces of at most ``size`` bytes."""
    if compression != "zlib":
        opener: Any = bz2.open if compression == "bzip2" else igzip.open
        stream = opener(file)
        while chunk := stream.read(size):
            yield chunk
        return
    inflater = isal_zlib.decompressobj()
    while not inflater.eof:
        data = inflater.unconsumed_tail or file.read(size)
        chunk = inflater.decompress(data, size)
        if not data and not chunk:
            raise EOFError
        yield chunk
