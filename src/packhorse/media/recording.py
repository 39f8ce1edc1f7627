"""Opening a sound file, to learn its true length and to read any stretch of its samples."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from packhorse.errors import require
from packhorse.media.mpeg import recount_mp3
from packhorse.messages import count
from packhorse.util.arrays import Array

_OGG_PAGE = re.compile(rb"OggS\0([\0-\7])(.{8})(.{4})", re.DOTALL)
"""A page's flags, the number of samples up to its end, and the id of its stream."""
_LARGEST_PAGE = 65_307
_RUN_UP = {"VORBIS": 8192, "MPEG_LAYER_I": 4608, "MPEG_LAYER_II": 4608, "MPEG_LAYER_III": 50_000}
"""The samples that a decoder needs after a seek. An MP3's frame draws on the bits of earlier ones."""
_CUT_SHORT = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be", re.MULTILINE)


@dataclass(frozen=True)
class Recording:
    """A sound file that is open for reading.

    ``frames`` is the number of samples in each channel. No seek may go beyond ``last_seek``.
    """

    file: Any
    frames: int
    last_seek: int

    def read(self, start: int, stop: int) -> Array:
        """Decode a stretch to float32, as samples by channels. This can be done only once."""
        file = self.file
        # libsndfile reads what there is of a file that was cut short, and only notes it in its log.
        # Recorders that can't seek write a size of 0, or the largest.
        log = file.extra_info
        if "should be" in log and any(0 < int(n) < 0x7F000000 for n in _CUT_SHORT.findall(log)):
            raise ValueError("it is shorter than its header says")
        begin = max(0, min(start, self.last_seek) - _RUN_UP.get(file.subtype, 0))
        if begin:
            file.seek(begin)
        # This is one call, because soundfile seeks after each.
        short = file.subtype == "PCM_16" and file.format == "WAV"  # NumPy converts these faster.
        samples: Array = file.read(
            stop - begin, dtype="int16" if short else "float32", always_2d=True
        )
        if short:
            samples = samples * np.float32(2**-15)
        if begin + len(samples) < stop - file.samplerate // 4:  # An MP3 may lack a frame or so.
            raise ValueError(
                f"it ends after {begin + len(samples):,} of {count(self.frames, 'sample')}"
            )
        return samples[start - begin :].copy() if begin < start else samples


@contextmanager
def open_recording(stream: IO[bytes]) -> Iterator[Recording]:
    """Open a file of any format that libsndfile reads."""
    opener = require("soundfile", "Audio").SoundFile
    with opener(_path_for(stream) or stream) as file:
        frames, recounted = file.frames, None
        last_seek = frames if file.seekable() else 0
        if file.format in ("OGG", "MP3"):
            place = stream.tell()
            if file.format == "OGG":  # libsndfile misplaces the samples of the last page.
                last_seek -= _last_page_samples(stream, frames)
            else:
                recounted = recount_mp3(stream)
            stream.seek(place)
        if recounted is None:
            yield Recording(file, frames, last_seek)
            return
    with opener(recounted[0]) as file:
        yield Recording(file, recounted[1], recounted[1])


def _path_for(stream: IO[bytes]) -> bytes | None:
    """Return the path of a WAV or FLAC file on disk, which libsndfile then reads without the GIL."""
    if os.name != "posix" or not isinstance(stream, io.BufferedReader):
        return None
    name = getattr(stream, "name", None)
    plain = isinstance(name, str) and stream.peek(4)[:4] in (b"RIFF", b"fLaC")
    return os.fsencode(stream.name) if plain else None


def _last_page_samples(stream: IO[bytes], frames: int) -> int:
    """Count the samples in the last page of an Ogg file, and refuse files that were joined."""
    stream.seek(0)
    head = _OGG_PAGE.findall(stream.read(4096))
    stream.seek(max(0, stream.seek(0, io.SEEK_END) - 2 * _LARGEST_PAGE))
    tail = _OGG_PAGE.findall(stream.read())
    if {id for _, _, id in tail} - {id for _, _, id in head}:
        raise ValueError("it is several Ogg streams in a row, so split it or encode it again")
    ends = sorted({int.from_bytes(end, "little", signed=True) for _, end, _ in tail} - {-1})
    return ends[-1] - ends[-2] if len(ends) > 1 else frames
