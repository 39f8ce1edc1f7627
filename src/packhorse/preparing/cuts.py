"""Cutting the input into pieces, from its sizes alone, so that every machine finds the same ones."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from packhorse.formats.base import Format
from packhorse.formats.files import as_files
from packhorse.io.file import File
from packhorse.messages import printable
from packhorse.sources.base import Source

LEAST_BYTES, MOST_BYTES = 16 << 20, 256 << 20
"""The size of a piece lies between these, and as near as it can to a 1,024th of the input."""

_WANTED_PIECES = 1024
_FILE_OVERHEAD = 4096
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class InputPiece:
    """A run of the input's files, or of its rows if it is not read from files, that is built alone.

    ``start`` and ``stop`` number those files or rows. One large file is divided among several pieces,
    of which this is number ``share`` of ``shares``.
    """

    number: int
    start: int
    stop: int
    share: int = 0
    shares: int = 1
    files: tuple[File, ...] = ()

    def __str__(self) -> str:
        if not self.files:
            return f"rows {self.start:,} to {self.stop - 1:,}"
        name = printable(self.files[0].name)
        if self.shares > 1:
            return f"share {self.share + 1:,} of {self.shares:,} of {name}"
        return name + (f" and {len(self.files) - 1:,} more" if len(self.files) > 1 else "")

    def shards(self, format: Format) -> list[File]:
        """Return the files to read. A share of a Parquet file is the row groups that begin in it."""
        if self.shares == 1:
            return list(self.files)
        (file,) = self.files
        return format.share_of(file, self.share, self.shares)


def cut_into_pieces(data: Source) -> list[InputPiece]:
    """Return the pieces of a source, in order. There is at least one."""
    if (source := as_files(data)) is None:
        return _by_rows(data)
    size = _piece_bytes(sum(file.size + _FILE_OVERHEAD for file in source.files))
    runs: list[tuple[int, int, int, int]] = []
    room = 0
    for number, file in enumerate(source.files):
        if file.size > size and source.format.is_divisible(file):
            shares, room = -(-file.size // size), 0
            runs += [(number, number + 1, share, shares) for share in range(shares)]
            continue
        if file.size + _FILE_OVERHEAD > room:
            runs.append((number, number, 0, 1))
            room = size
        runs[-1] = runs[-1][0], number + 1, 0, 1
        room -= file.size + _FILE_OVERHEAD
    return [
        InputPiece(number, *run, files=tuple(source.files[run[0] : run[1]]))
        for number, run in enumerate(runs)
    ]


def _piece_bytes(total: int) -> int:
    return min(max(total // _WANTED_PIECES, LEAST_BYTES), MOST_BYTES)


def _by_rows(source: Source) -> list[InputPiece]:
    """Cut a source into equal runs of rows, by the size of a sample of them."""
    rows = len(source)
    sample = np.arange(0, rows, max(1, rows // _SAMPLED_ROWS))
    total = int(source.arrow.sizes(sample).sum()) * rows // max(1, len(sample))
    pieces = max(1, min(rows, -(-total // _piece_bytes(total))))
    bounds = [rows * number // pieces for number in range(pieces + 1)]
    return [InputPiece(number, *run) for number, run in enumerate(pairwise(bounds))]
