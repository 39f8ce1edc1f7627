"""Files of bare token ids, with offsets that say where the documents are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.formats.foreign.base import Foreign
from packhorse.io.file import File
from packhorse.messages import printable
from packhorse.sources.chunked import Scattered
from packhorse.sources.columns import Column, Loose
from packhorse.store.metadata import Vocabulary
from packhorse.util.arrays import TOKENS, Array, Ints


class Tokens(Foreign):
    """``documents`` is the column ``input_ids``."""

    documents: Scattered
    dtype: np.dtype[Any]

    def column(self, name: str, rows: Ints) -> Column:
        return Loose(self.documents.take(rows))

    @property
    def vocabulary(self) -> Vocabulary:
        return self.about.vocabulary

    def scattered(self, column: str = TOKENS) -> Scattered | None:
        return self.documents if column == TOKENS and column in self.column_names else None

    def sizes(self, rows: Ints) -> Ints:
        return self.documents.lengths(rows) * self.dtype.itemsize


def one_type(files: Sequence[File], ids: Sequence[Array]) -> np.dtype[Any]:
    """The type that the ids of all the files have."""
    for file, some in zip(files, ids, strict=True):
        if some.dtype != ids[0].dtype:
            raise DataError(
                f"{printable(file.name)} holds {some.dtype}, and {printable(files[0].name)} holds "
                f"{ids[0].dtype}. Read them apart, and join them with ph.mix()."
            )
    return ids[0].dtype
