"""Files of bare token ids, with offsets that say where the documents are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.formats.foreign.base import ForeignSource
from packhorse.io.file import File
from packhorse.messages import printable
from packhorse.sources.base import Source
from packhorse.sources.chunked import ChunkedSequences
from packhorse.sources.columns import Column, UntypedNumbers
from packhorse.sources.schema import Field
from packhorse.util.arrays import TOKENS, Array, Ints


class TokenFiles(ForeignSource):
    """The base class of sources whose column ``input_ids`` is their mapped ``documents``."""

    documents: ChunkedSequences
    dtype: np.dtype[Any]

    def column(self, name: str, rows: Ints) -> Column:
        return UntypedNumbers(self.documents.take(rows))

    def field(self, name: str) -> Field:
        return Field(name, dtype=self.dtype if name == TOKENS else np.dtype(np.int32), ndim=1)

    def chunked(self, column: str = TOKENS) -> ChunkedSequences | None:
        return self.documents if column == TOKENS and column in self._names else None

    def sizes(self, rows: Ints) -> Ints:
        return self.documents.lengths(rows) * self.dtype.itemsize


def is_token_file(source: Source) -> bool:
    """Return whether a source is files of bare token ids, of which one row may be a whole file."""
    return isinstance(source, TokenFiles)


def one_type(files: Sequence[File], ids: Sequence[Array]) -> np.dtype[Any]:
    """Return the type of the ids, and refuse files that differ in it."""
    for file, some in zip(files, ids, strict=True):
        if some.dtype != ids[0].dtype:
            raise DataError(
                f"{printable(file.name)} holds {some.dtype}, and {printable(files[0].name)} holds "
                f"{ids[0].dtype}. Read them apart, and join them with ph.mix()."
            )
    return ids[0].dtype
