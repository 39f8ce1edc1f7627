"""The rule for when a Series of pandas may be paired with rows by position."""

import sys
from typing import Any

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.sources.base import Source
from packhorse.util.arrays import Ints


def is_series(values: Any) -> bool:
    """Return whether something is a Series of pandas, without importing that."""
    return hasattr(values, "iloc") and getattr(values, "ndim", 0) == 1


def check_index(name: str, values: Any, source: Source, rows: Ints | None = None) -> None:
    """Refuse a Series whose index may stand for other rows than those of a source, or than ``rows``.

    Rows are labelled by the index of the frame that they came from, or else by their numbers. The
    Series passes if it has those labels; if it only counts, and the labels are not those numbers in
    another order; or if it is what a filter leaves of a frame, and the labels only count.
    """
    if not is_series(values):
        return
    pandas, provenance, index = sys.modules["pandas"], source.provenance, values.index
    numbers = provenance.numbers(np.arange(len(source)) if rows is None else rows)
    own, counting = provenance.root.pandas_index, pandas.RangeIndex(len(numbers))
    labels = pandas.Index(numbers) if own is None else own.take(numbers)
    if index.equals(labels):
        return
    if index.equals(counting):
        moved = len(provenance.root) == len(numbers) and (np.diff(numbers) < 0).any()
        if not moved and not (labels.dtype.kind in "iu" and labels.sort_values().equals(counting)):
            return
        cause = "the rows have been shuffled or sorted since they were read"
    else:
        rising = index.dtype.kind in "iu" and index.is_monotonic_increasing and index.is_unique
        whole = len(provenance.root) == len(numbers) and labels.equals(counting)
        if rising and whole and index.name is None:
            return
        cause = f"its index begins {show(index[:4].tolist())} and is not that of the rows"
    raise PipelineError(
        f"{name} is a pandas Series, and {cause}, so its values may belong to other rows. If they "
        "are in the order of these rows, pass series.to_numpy(). If not, pair by a key with .join()."
    )
