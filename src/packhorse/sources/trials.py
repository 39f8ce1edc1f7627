"""A few rows that the user's code makes afresh, to tell whether what was cached from it still holds."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from packhorse.sources.base import Source
from packhorse.sources.columns import rows_of
from packhorse.sources.randomness import seeded
from packhorse.sources.visit import Visit
from packhorse.util.compare import spelled
from packhorse.util.hashing import digest

_PLACES = ((0, 15), (5, 10), (2, 7, 8, 13), (1, 3, 4, 6, 9, 11, 12, 14))
"""The rows of each trial, in fifteenths of the data. Slow code gets only the first trials."""


def run_trial(source: Source, number: int) -> dict[str, str] | None:
    """Digest each column of one trial's rows. Return None if there is no such trial, or it fails."""
    if number >= len(_PLACES) or not source.info.user_code or not len(source):
        return None
    *earlier, own = (
        {(len(source) - 1) * at // 15 for at in each} for each in _PLACES[: number + 1]
    )
    rows = np.array(sorted(own.difference(*earlier)), np.int64)
    if not len(rows):
        return {}
    try:
        found = rows_of(seeded(0, partial(source.fetch, rows, Visit(0, 0, rows, resizable=True))))
        columns: dict[str, list[str | None]] = {}
        for row in found:
            for name, value in row.items() if isinstance(row, Mapping) else [("", row)]:
                columns.setdefault(str(name), []).append(spelled(value, ""))
    except Exception:  # The code may need a device or a service that only the build had.
        return None
    return {name: digest(values)[:16] for name, values in columns.items()}
