"""Giving every batch the same keys, whichever rows it got, by the shapes that a sample has shown.

One batch can't tell whether a column varies in length, or has a value for each token, since its rows
may agree by chance. ``sources/sampling.py`` finds both.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from packhorse.collate.stack import numbers_of, stack_rows
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.base import Source, as_columns
from packhorse.sources.columns import Columns, RaggedValues
from packhorse.sources.randomness import seeded
from packhorse.sources.sampling import (
    ColumnPath,
    ColumnShapes,
    ImpliedMask,
    is_blank,
    sample_shapes,
    sequences_in,
)
from packhorse.sources.schema import LABELS
from packhorse.sources.steps import Place
from packhorse.sources.visit import Trace, Visit
from packhorse.util.arrays import Ints, Ragged, as_numpy, is_array


@dataclass(frozen=True)
class ShapeProbe:
    """Samples the shapes of columns when a batch first needs them, and keeps the result.

    So the user's code runs only in the processes that make batches, where it may open its files.
    """

    declared: tuple[str | int, ...] = ()
    """The columns, or the parts of tuples, that the user calls ragged."""
    labels: str | None = None
    """The column that is called "labels" in a batch."""
    needed: bool = False
    """Whether even a column that comes as one array may be ragged in other rows."""
    single: bool = False
    """Whether each batch has one row, so that a part of a tuple is padded only if it is declared."""
    last: tuple[str, ...] = ()
    """The declared columns that are ragged along their last axis."""
    found: list[ColumnShapes] = field(default_factory=list, compare=False)

    def shapes(self, source: Source, trace: Trace | None = None) -> ColumnShapes:
        """Return the shapes of a source's columns. Ask a stream before it is read in windows."""
        if not self.found:
            untimed = (
                Trace()
                if trace is None
                else Trace(owns_generators=trace.owns_generators, guard=trace.guard)
            )
            batch_of = partial(self._batch_of_one, source, untimed)
            sample = partial(sample_shapes, source, self.declared, batch_of, self.last)
            may_seed = source.info.user_code and untimed.owns_generators
            self.found.append(seeded(0, sample) if may_seed else sample())
        return self.found[0]

    def is_time_last(self, source: Source, name: str) -> bool:
        """Return whether a column is padded along its last axis."""
        return name in self.shapes(source).time_last

    def _batch_of_one(self, source: Source, trace: Trace, rows: Ints) -> Any:
        fetched = source.fetch(rows, Visit(0, 0, rows, trace, shapes_only=not source.info.calls))
        if isinstance(fetched, list) and not isinstance(fetched[0], Mapping):
            return stack_rows(fetched, str, ragged=True)
        row = {}
        for given, column in as_columns(source, fetched, rows).items():
            name = LABELS if given == self.labels else given
            row[name] = numbers = numbers_of(name, column, str)
            if isinstance(numbers, Ragged):
                row[name] = numbers.split()[0][None]
                row.setdefault(f"{name}_mask", ImpliedMask())
        return row


def turn_time_first(
    columns: Columns, probe: ShapeProbe, shapes: Callable[[], ColumnShapes], place: Place
) -> list[str]:
    """Turn features such as (80, T) so that they are padded as other columns are, and name them."""
    turned = []
    for name, column in columns.items():
        is_features = isinstance(column, list) and getattr(column[0], "ndim", 0) > 1
        is_features |= probe.needed and getattr(column, "ndim", 0) > 2
        if is_features and name in shapes().time_last:
            rows = list(map(as_numpy, column))  # type: ignore[arg-type]
            for at in (at for at, row in enumerate(rows) if row.shape[:-1] != rows[0].shape[:-1]):
                raise DataError(
                    f"{place(at)}, column {show(name)}: its shape is {rows[at].shape}, and another "
                    f"row's is {rows[0].shape}. Only its last axis is padded. Give the others one "
                    "size, or pass collate= to .batch()."
                )
            columns[name] = RaggedValues(np.moveaxis(row, -1, 0) for row in rows)
            turned.append(name)
    return turned


def settle_masks(
    shapes: ColumnShapes, values: Any, place: Place, settled: tuple[str, ...] = ()
) -> None:
    """Add the masks that a batch lacks because its rows are of one length, and refuse any others."""
    for holder, key, path in list(sequences_in(values)):
        mask: Any = holder.get(f"{key}_mask")
        if path[0] in settled:
            continue
        if path in shapes.ragged or key in shapes.declared:
            if mask is None and is_array(holder.get(key)):
                holder[f"{key}_mask"] = np.ones(holder[key].shape[:2], bool)
        elif mask is not None and _is_unexpected(shapes, mask, path):
            lengths = mask.sum(1)
            usual = max(shapes.lengths[path].values()) if shapes.sampled else lengths[0]
            if mask.all():
                del holder[f"{key}_mask"]
                continue
            row = int(np.argmax(lengths != usual))
            raise DataError(
                f"{place(row)}, column {show(key)}: its length is {lengths[row]:,}, and another "
                f"row's is {usual:,}. The column was not known to be ragged, so other batches "
                f"would have no {show(key + '_mask')}. Pass ragged={show(key)} to .batch() or "
                ".bucket()."
            )


def _is_unexpected(shapes: ColumnShapes, mask: Any, path: ColumnPath) -> bool:
    """Return whether a mask comes from padding a column that was taken to have one length."""
    if shapes.sampled and path not in shapes.lengths:
        return False
    made = isinstance(mask, np.ndarray) and mask.ndim == 2 and mask.dtype == bool
    return made and (*path[:-1], f"{path[-1]}_mask") not in shapes.lengths


def type_blank_columns(shapes: ColumnShapes, values: dict[str, Any]) -> None:
    """Give their type to the columns in which every row of a batch is an empty list."""
    for name, column in values.items():
        if is_blank(column) and ((name,) in shapes.empty or name in shapes.declared):
            none = shapes.empty.get((name,), np.empty(0, np.int64))
            values[name] = Ragged(none, np.zeros(len(column) + 1, np.int64))
