"""Checking that a store that was found by its key holds what its build would make now."""

import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from packhorse.store.layout import single
from packhorse.store.metadata import ORIGIN
from packhorse.store.parts import Part, Position
from packhorse.store.read import Store
from packhorse.store.values import to_python
from packhorse.util.compare import spelled
from packhorse.util.hashing import digest

Digests: TypeAlias = dict[str, str]
Trial: TypeAlias = Callable[[int], Digests | None]
"""A function that makes the few rows of a numbered trial afresh, and digests each column.

It gives None if it can't, or if there is no such trial.
"""

_SECONDS = 0.2
_COMPARED_ROWS = 256


def run_trials(trial: Trial) -> list[Digests]:
    """Run as many trials as are quick, and return their digests for a store to keep."""
    began, found = time.monotonic(), []
    for number in count():
        if time.monotonic() - began > _SECONDS or (digests := trial(number)) is None:
            break
        found.append(digests)
    return found


def passes_trials(store: Store, trial: Trial) -> bool:
    """Return whether the user's code gives the rows that it gave when the store was built."""
    kept = enumerate(store.manifest.trials)
    return all(_agrees(stored, lambda: trial(number)) for number, stored in kept)  # noqa: B023


def begins_like_build(store: Store, parts: Callable[[Position], Iterator[Part]]) -> bool:
    """Return whether a store begins with a build's first part. This is for stores without trials."""

    def first() -> pa.Table | None:
        try:
            return next(parts(())).table
        except Exception:  # As with a trial that fails, nothing is known.
            return None

    if (table := first()) is None or not len(table):
        return True
    stored, tables = store.table(), iter([table])
    rows = np.unique(
        np.linspace(0, len(table) - 1, min(len(table), _COMPARED_ROWS), dtype=np.int64)
    )
    # A later part may have shown that a column of a table which began with numbers is text.
    texts = {field.name for field in stored.schema if field.type == pa.large_string()}
    names = [
        field.name
        for field in table.schema
        if field.name not in ORIGIN and (field.name not in texts or field.type == pa.large_string())
    ]

    def digests(table: pa.Table | None) -> Digests | None:
        if table is None:
            return None
        some = table.take(rows[rows < len(table)])
        present = set(names).intersection(some.column_names)
        return {name: digest(spelled(to_python(single(some[name])), "")) for name in present}

    return _agrees(digests(stored) or {}, lambda: digests(next(tables, None) or first()))


def _agrees(stored: Digests, make: Callable[[], Digests | None]) -> bool:
    """Return whether the digests that ``make`` gives agree with the stored ones.

    A column that differs each time it is made, such as a time or a model's answer, is ignored.
    """
    now = make()
    if now is None or now == stored or (again := make()) is None:
        return True
    return not any(stored.get(name) != now.get(name) == again.get(name) for name in stored | now)
