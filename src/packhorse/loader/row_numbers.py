"""Checks of what the user lines up with the rows by position: masks, and new columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import count, show
from packhorse.pipeline import Pipeline
from packhorse.sources.pandas_index import check_index, is_series
from packhorse.util import checks
from packhorse.util.arrays import Ints

_FEW_ROWS = 16


def check_lined_up(name: str, values: Any, pipeline: Pipeline, total: int) -> None:
    """Refuse values that are not one for each of ``total`` rows, or whose index names other rows."""
    if len(values) != total:
        raise PipelineError(
            f"{name} must have one value for each of the {count(total, 'row')}, found "
            f"{len(values):,}. Make it from these very rows, or pair by a key with .join()."
        )
    if is_series(values):
        check_index(name, values, pipeline.source, pipeline.first_epoch.rows_at(np.arange(total)))


def chosen_rows(given: Any, pipeline: Pipeline, total: int) -> Ints:
    """Return the row numbers that were given, or those at which a mask is true."""
    given = list(given) if isinstance(given, Iterator) else given
    try:
        array = np.asarray(given)
    except (TypeError, ValueError):
        array = np.empty(())
    kinds = set(map(type, array)) if array.ndim == 1 and array.dtype == object else set()
    if array.ndim == 1 and (array.dtype == bool or kinds & {bool, np.bool_}):
        check_lined_up("A mask", given, pipeline, total)
        if kinds - {bool, np.bool_}:
            row = next(at for at, each in enumerate(array) if type(each) not in (bool, np.bool_))
            raise PipelineError(
                f"A mask must be True or False for each row, found {show(array[row])} for row "
                f"{row:,}. Say which it is, as in mask.fillna(False)."
            )
        return np.flatnonzero(array)
    numbers = checks.integers("The row numbers", given)
    if len(numbers) == total >= _FEW_ROWS and (numbers.min(), numbers.max()) == (0, 1):
        raise PipelineError(
            "The row numbers are a 0 or a 1 for each row, as in a mask. Pass a mask as bools, with "
            "np.array(mask, bool). To repeat the first two rows, write .take(2).select(numbers)."
        )
    return numbers
