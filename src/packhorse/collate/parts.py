"""Padding the ragged parts of rows that are tuples, dataclasses or bare arrays.

Such a row has no name to put a mask under, so the part becomes a pair: ``(ids, label)`` gives
``((ids, mask), labels)``. A sample of the rows says which parts do, so that all batches have one form.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from packhorse.collate.base import Collated
from packhorse.collate.padding import PaddingRule
from packhorse.collate.shapes import ShapeProbe
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.sampling import ColumnPath, ColumnShapes, is_blank, may_be_ids, parts_in
from packhorse.sources.steps import Place
from packhorse.util.arrays import Ragged, as_ragged


def pad_parts(
    parts: Any,
    probe: ShapeProbe,
    shapes: Callable[[], ColumnShapes],
    padding: PaddingRule,
    pad_id: int,
    place: Place,
) -> Collated:
    """Make the batch of stacked parts. ``pad_id`` pads the first ragged one, and 0 the others."""
    batch, fill = Collated(parts), pad_id
    for path, part in list(parts_in(parts)):
        key = path[0] if path else 0
        name = parts._fields[key] if hasattr(parts, "_fields") else key
        declared = key in probe.declared or name in probe.declared
        if isinstance(part, Ragged):
            if not declared and path not in shapes().ragged:
                raise _unexpected(part, name, place)
        elif not declared and (probe.single or not may_be_ids(part) or path not in shapes().ragged):
            continue
        elif is_blank(part):
            none = shapes().empty.get(path, np.empty(0, np.int64))
            part = Ragged(none, np.zeros(len(part) + 1, np.int64))
        elif not isinstance(part, np.ndarray) or part.ndim < 2:
            continue
        kept, cut = padding.cut(str(name), as_ragged(part), place)
        batch.values = _with_part(batch.values, path, padding.pad(kept, fill))
        batch.cut, fill = batch.cut or cut, 0
    return batch


def _with_part(whole: Any, path: ColumnPath, part: Any) -> Any:
    """Return a tuple or a dataclass with another value at the end of a path."""
    if not path:
        return part
    key = path[0]
    if dataclasses.is_dataclass(whole):
        whole = copy.copy(whole)
        object.__setattr__(whole, key, _with_part(getattr(whole, key), path[1:], part))
        return whole
    items = [*whole[:key], _with_part(whole[key], path[1:], part), *whole[key + 1 :]]
    return getattr(whole, "_make", tuple)(items)


def _unexpected(part: Ragged, name: str | int, place: Place) -> DataError:
    lengths = part.lengths()
    row = int(np.argmax(lengths != lengths[0]))
    return DataError(
        f"{place(row)}, part {show(name)}: its length is {lengths[row]:,}, and another row's is "
        f"{lengths[0]:,}. The part was not known to be ragged, so other batches would have no mask "
        f"for it. Pass ragged={show(name)} to .batch() or .bucket(), to get it as (values, mask)."
    )
