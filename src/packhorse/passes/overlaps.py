"""Finding the rows of a manifest whose segments share sound, so that a split keeps them together."""

import numpy as np

from packhorse.media.segments import ROUNDING, SegmentColumns
from packhorse.passes.column_passes import read_columns
from packhorse.sources.base import Source
from packhorse.sources.columns import plain_values
from packhorse.sources.operators import operators
from packhorse.sources.selected import Selected
from packhorse.util.arrays import Array, Ints

_FOREVER = 1e9
"""More seconds than a segment may have."""


def overlapping_segments(source: Source) -> list[str] | None:
    """Return a key for each row, shared by segments that overlap, or None if no two do."""
    rows = np.arange(len(source))
    for each in operators(source):
        step = getattr(each, "step", None)
        times: SegmentColumns | None = getattr(step, "segments", None)
        if step is not None and times is not None and times.offset is not None and len(rows):
            return _keys(Selected(each.inner, rows), step.inputs[0], times)
        rows = each.inner_rows(rows)
    return None


def _keys(manifest: Source, column: str, times: SegmentColumns) -> list[str] | None:
    names = [column, *times.columns]
    runs = [found for _, found in read_columns(manifest, names, "Comparing segments", raw=True)]
    values = {name: [v for run in runs for v in plain_values(run[name])] for name in names}
    if not all(isinstance(path, str) for path in values[column]):  # Bytes are each row's own.
        return None
    try:
        start, duration, end = (
            np.nan_to_num(np.array(values.get(name or "", 0), float))
            for name in (times.offset, times.duration, times.end)
        )
    except (TypeError, ValueError):  # Decoding names the row whose time is no number.
        return None
    stop = np.where(duration > 0, start + duration, np.where(end > 0, end, _FOREVER))
    paths, files = np.unique(values[column], return_inverse=True)
    first = _first_of_each_chain(files, start, stop)
    if (first == np.arange(len(first))).all():
        return None
    return [f"{paths[files[row]]} at {start[row]}" for row in first.tolist()]


def _first_of_each_chain(files: Ints, start: Array, stop: Array) -> Ints:
    """Return for each segment the earliest one that a chain of overlaps joins it to.

    >>> start = np.array([1.0, 0, 3, 1])
    >>> _first_of_each_chain(np.array([0, 0, 0, 1]), start, start + 2).tolist()
    [1, 1, 2, 3]
    """
    order = np.lexsort((start, files))
    # The ranks of the times keep their order, and let each file's follow those of the one before.
    ranks = np.unique([start + ROUNDING, stop], return_inverse=True)[1].reshape(2, -1)
    begins, ends = (ranks + files * ranks.size)[:, order]
    is_first = np.append(True, begins[1:] >= np.maximum.accumulate(ends)[:-1])
    found = np.empty_like(order)
    found[order] = order[is_first][is_first.cumsum() - 1]
    return found
