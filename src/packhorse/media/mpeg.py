"""Finding the length of an MP3 that does not state it rightly, by counting its frames.

libsndfile takes the length from the Xing frame, or else guesses it from the first frame's bit rate,
and reads no further than that.
"""

import io
import re
from typing import IO, Any

import numpy as np

from packhorse.util.arrays import Array
from packhorse.util.jit import kernel

_XING = re.compile(rb"\xff.{12,37}?(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", re.DOTALL)
_LARGEST_FRAME = 2881
_RATES = np.array([44100, 48000, 32000])
_KILOBITS = np.array(  # Layers I, II and III of MPEG 1, and then of MPEG 2.
    [
        [0, 32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448, 0],
        [0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0],
        [0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0],
        [0, 32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256, 0],
        [0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0],
        [0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0],
    ]
)


def recount_mp3(stream: IO[bytes]) -> tuple[Any, int] | None:
    """Return a stream that libsndfile reads to the end and its samples, or None if none is needed."""
    size, start = stream.seek(0, io.SEEK_END), 0
    stream.seek(0)
    while (head := stream.read(64)).startswith(b"ID3") and len(head) >= 10:
        start += 10 + sum(byte << 7 * (3 - at) for at, byte in enumerate(head[6:10]))
        stream.seek(start)
    xing = _XING.match(head)
    if xing and xing[1][0] & 3 == 3 and size - start <= int.from_bytes(xing[3]) + 128:
        return None  # The 128 bytes may be a tag.
    stream.seek(start)
    data = stream.read()
    frames, samples, first, second, end = _count_frames(
        np.frombuffer(data, np.uint8), _RATES, _KILOBITS
    )
    if frames < 0:
        raise ValueError("its rate or its channels change part of the way through")
    if xing := _XING.match(data, first):  # Files that were joined have that of the first alone.
        if xing[1][0] & 1 and frames <= int.from_bytes(xing[2]) + 2:
            return None
        frames, first = frames - 1, second
    if frames < 2:  # Such as a free bit rate, which is constant.
        return None
    return _OversizedStream(data[first:end], (frames + 1) * _LARGEST_FRAME), frames * samples


class _OversizedStream(io.BytesIO):
    """Bytes that claim a larger size, so that a guess of their length can't fall short."""

    def __init__(self, data: bytes, size: int) -> None:
        super().__init__(data)
        self._size = size

    def seek(self, offset: int, whence: int = 0, /) -> int:
        if whence == io.SEEK_END:
            return super().seek(self._size + offset)
        return super().seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        if self.tell() != self._size - 128:
            return super().readinto(buffer)
        buffer[:] = bytes(len(buffer))  # The decoder looks for a tag here, and must find bytes.
        return len(buffer)


@kernel
def _count_frames(data: Array, rates: Array, kilobits: Array) -> tuple[int, int, int, int, int]:
    """Return the count of whole frames, the samples in each, where two begin and where all end.

    The two are the first and the second. The count is -1 if the frames are not all of one kind.
    """
    frames = samples = first = second = end = at = kind = 0
    while at + 4 <= len(data):
        one, two = np.int64(data[at + 1]), np.int64(data[at + 2])
        version, layer, rate = one >> 3 & 3, 3 - (one >> 1 & 3), two >> 2 & 3
        size = each = 0
        if data[at] == 255 and one >= 224 and version != 1 and layer < 3 and rate < 3:
            each = 384 if layer == 0 else 576 if layer == 2 and version < 3 else 1152
            slot, hertz = 4 if layer == 0 else 1, rates[rate] >> min(2, 3 - version)
            bits = kilobits[layer + 3 * (version < 3), two >> 4]
            size = (each * 125 * bits // slot // hertz + (two >> 1 & 1)) * slot if bits else 0
        valid = size > 0 and at + size <= len(data)
        frame_kind = (one & 30) << 8 | rate << 1 | (data[at + 3] >= 192)
        if valid and (at != end or frame_kind != kind):
            # A tag may hold what looks like a header, but not two in a row.
            after = at + size
            valid = after + 3 <= len(data) and data[after] == 255 and data[after + 1] == one
            valid = valid and data[after + 2] >> 2 & 3 == rate
        if not valid:
            at += 1
            continue
        if not frames:
            samples, first, second, kind = each, at, at + size, frame_kind
        elif frame_kind != kind:
            return -1, 0, 0, 0, 0
        frames, at, end = frames + 1, at + size, at + size
    return frames, samples, first, second, end
