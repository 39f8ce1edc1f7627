"""Compressed or remote MDS as a stream, which decodes each file once and needs none of the others."""

from collections.abc import Iterator

import numpy as np

from packhorse.errors import DataError
from packhorse.formats.foreign.mds import Mds
from packhorse.messages import printable
from packhorse.sources.visit import Visit
from packhorse.streams.rows import Chunk, RowOrigins
from packhorse.streams.shards import ShardRuns, Shards, SkippedRow
from packhorse.util.arrays import Ints


class MdsShards(Shards):
    """Shards that are each one file of an MDS dataset, which is read whole."""

    threaded = True

    def __init__(self, source: Mds) -> None:
        bounds = np.unique(source.bounds)
        self._source, self._bounds = source, bounds
        self.files = source.all_files
        self._file_numbers = source.files_of(bounds[:-1])
        self.about, self.weights = source.info.about, np.diff(bounds)
        self.is_remote = source.files[0].remote is not None

    @property
    def fingerprint(self) -> str:
        return self._source.fingerprint

    def name(self, shard: int) -> str:
        return printable(self._source.file_names[self._file_numbers[shard]])

    def read(self, shard: int, epoch: int, skip: bool) -> ShardRuns:
        rows = np.arange(*self._bounds[shard : shard + 2])
        if skip:  # A fault of the whole block is not to be counted for each of its rows.
            self._source.check_file(int(self._file_numbers[shard]))
        yield from self._read_rows(shard, rows, skip)

    def _read_rows(self, shard: int, rows: Ints, skip: bool) -> Iterator[Chunk | SkippedRow]:
        """Yield some rows. With ``skip``, they are halved until each faulty row is alone."""
        try:
            columns = self._source.read(rows, None, Visit(0, 0, rows))
        except DataError as error:
            if not skip:
                raise
            if len(rows) == 1:
                yield SkippedRow(str(error))
                return
            for half in np.array_split(rows, 2):
                yield from self._read_rows(shard, half, skip)
        else:
            name = self._source.file_names[self._file_numbers[shard]]
            yield Chunk(
                columns, RowOrigins.of(rows, rows - self._bounds[shard] + 1, name), self.about
            )
