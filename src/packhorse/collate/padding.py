"""Padding rows of different lengths into one array, with a mask that is made from their lengths."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.schema import fill_of
from packhorse.sources.steps import Place
from packhorse.util.arrays import Array, Ints, Ragged, offsets_of, runs


@dataclass(frozen=True)
class PaddingRule:
    """How a batch's rows are padded and cut.

    ``column`` is padded to a ``multiple``, and is no longer than ``limit``. ``left`` is for all.
    """

    column: str | None = None
    multiple: int = 1
    limit: int | None = None
    truncate: bool = True
    left: bool = False

    @property
    def plain(self) -> "PaddingRule":
        """The rule for the columns other than ``column``."""
        return PaddingRule(left=self.left)

    def width(self, longest: int) -> int:
        """Return the width of a batch whose longest row is so long."""
        width = -(-max(longest, self.multiple > 1) // self.multiple) * self.multiple
        return width if self.limit is None else min(width, self.limit)

    def cut(
        self, name: str, rows: Ragged, place: Place, closing: Ints | None = None
    ) -> tuple[Ragged, tuple[int, int] | None]:
        """Cut rows to the limit. If any was cut, also return how many, and how much they lost.

        A row keeps its beginning, and so many of its last entries as ``closing`` says.
        """
        if self.limit is None or (lengths := rows.lengths()).max() <= self.limit:
            return rows, None
        if not self.truncate:
            row = int(np.argmax(lengths > self.limit))
            raise too_long(place(row), name, self.limit, int(lengths[row]))
        kept = np.minimum(lengths, self.limit)
        cut = int(np.count_nonzero(kept < lengths)), int((lengths - kept).sum())
        index, offsets = runs(rows.offsets[:-1], kept), offsets_of(kept)
        if closing is not None:
            index[runs(offsets[1:] - closing, closing)] = runs(rows.offsets[1:] - closing, closing)
        return Ragged(rows.values[index], offsets), cut

    def pad(self, rows: Ragged, fill: int, width: int | None = None) -> tuple[Array, Array]:
        """Return the rows padded, and the mask of what is not padding."""
        lengths = rows.lengths()
        columns = np.arange(self.width(int(lengths.max(initial=0))) if width is None else width)
        mask = (columns[::-1] if self.left else columns) < lengths[:, None]
        dtype = np.int64 if fill < 0 and rows.values.dtype.kind == "u" else rows.values.dtype
        out = np.full(mask.shape + rows.values.shape[1:], fill, dtype)
        out[mask] = rows.values
        return out, mask


def positions_of(mask: Array) -> Ints:
    """Number the tokens of each row without its padding, which a model would otherwise count."""
    return np.asarray(np.maximum(mask.cumsum(1, dtype=np.int64) - 1, 0))


def too_long(place: str, name: str, limit: int, length: int) -> DataError:
    """Return the error for a row that is longer than ``max_length``."""
    return DataError(
        f"{place}, column {show(name)}: a row may have a length of at most {limit:,}, found "
        f'{length:,}. Raise max_length=, or pass overflow="truncate" or "drop".'
    )


def pad_ragged(
    values: dict[str, Any], padding: PaddingRule | None = None, limited: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Pad each ragged column, and put its mask after it. Only the ``limited`` follow the whole rule."""
    out: dict[str, Any] = {}
    for name, column in values.items():
        if not isinstance(column, Ragged):
            out[name] = column
        elif f"{name}_mask" in values:
            raise DataError(
                f"Column {show(name)} is padded, and its mask would replace the column "
                f"{show(name + '_mask')}. Rename one with .rename_columns()."
            )
        else:
            rule = (
                PaddingRule() if padding is None else padding if name in limited else padding.plain
            )
            out[name], out[f"{name}_mask"] = rule.pad(
                column, fill_of(name, column, with_tokens=False)
            )
    return out
