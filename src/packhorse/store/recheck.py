"""Whether a store that was found by its key holds what its build would make now."""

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
"""Makes the few rows of a numbered trial afresh, and gives a digest of each column, if it can."""

_SECONDS = 0.2
_COMPARED_ROWS = 256


def trials_of(trial: Trial) -> list[Digests]:
    """As many trials as are quick, for a store to keep."""
    began, found = time.monotonic(), []
    for number in count():
        if time.monotonic() - began > _SECONDS or (digests := trial(number)) is None:
            break
        found.append(digests)
    return found


def passes_trials(store: Store, trial: Trial) -> bool:
    """Whether the user's code gives the rows that it gave when the store was built."""
    kept = enumerate(store.manifest.trials)
    return all(_agrees(then, lambda: trial(number)) for number, then in kept)  # noqa: B023


def begins_alike(store: Store, parts: Callable[[Position], Iterator[Part]]) -> bool:
    """Whether a store begins with a build's first part. It is for stores that have no trials."""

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


def _agrees(then: Digests, make: Callable[[], Digests | None]) -> bool:
    """A column that differs each time it is made, such as a time or a model's answer, says nothing."""
    now = make()
    if now is None or now == then or (again := make()) is None:
        return True
    return not any(then.get(name) != now.get(name) == again.get(name) for name in then | now)
