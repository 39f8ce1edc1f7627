"""Rows as batches: each column stacked, and token ids padded to the longest."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse import checks
from packhorse.arrays import IGNORE, TOKENS, Ints, Ragged
from packhorse.collate.base import Collated, Collator
from packhorse.collate.batch import map_leaves
from packhorse.collate.stack import Place, numbers_of, pad_ragged, padded, stack_rows
from packhorse.columns import Fetched, Visit, rows_of
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source, no_tokens
from packhorse.sources.code import name_of

_PER_TOKEN = {"attention_mask": 0, "token_type_ids": 0, "position_ids": 0, "labels": IGNORE}
"""Columns that Transformers takes beside token ids, and what pads each. They get no mask."""


@dataclass(frozen=True)
class Stacked(Collator):
    """``labels`` is True to learn the tokens themselves, or the column that holds the labels."""

    labels: bool | str = False

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        place = places(source, plan)
        if isinstance(self.labels, str) and not source.user_code:
            fetched: Fetched = source.read(plan.rows, self._wanted(source.column_names), visit)
        else:
            fetched = source.fetch(plan.rows, visit)
        if isinstance(fetched, list) and not isinstance(fetched[0], Mapping) and not self.labels:
            return Collated(stack_rows(fetched, place))
        columns = source.columns_of(fetched, plan.rows)
        if isinstance(self.labels, str):
            checks.has_column(self.labels, columns)
            columns = {name: columns[name] for name in self._wanted(list(columns))}
        values = {name: numbers_of(name, column, place) for name, column in columns.items()}
        if isinstance(self.labels, str):
            values["labels"] = values.pop(self.labels)
            if isinstance(values["labels"], list):
                raise DataError(
                    f"{place(0)}, column {show(self.labels)}: labels must be numbers, found "
                    f"{show(values['labels'][0])}. Give each class a number."
                )
        if self.labels is True or (TOKENS in values and getattr(values[TOKENS], "ndim", 2) == 2):
            return self._with_tokens(source, values, place)
        return Collated(pad_ragged(values))

    def _wanted(self, names: list[str]) -> list[str]:
        """The columns that a classifier takes."""
        inputs = [TOKENS, *(name for name in _PER_TOKEN if name != "labels"), self.labels]
        return [name for name in names if name in inputs or TOKENS not in names]

    def _with_tokens(self, source: Source, values: dict[str, Any], place: Place) -> Collated:
        runs = _as_runs(values.pop(TOKENS, None))
        if runs is None:
            raise no_tokens(source)
        lengths = runs.lengths()
        width = int(lengths.max(initial=1))
        ids, real = padded(runs, source.vocabulary.pad_id, width)
        out: dict[str, Any] = {TOKENS: ids, "attention_mask": real.astype(np.int64)}
        for name, fill in _PER_TOKEN.items():
            beside = _as_runs(values.get(name))
            if beside is None:
                continue
            if np.array_equal(beside.lengths(), lengths):
                out[name] = padded(beside, fill, width)[0]
            elif name == "labels":  # Such as a translation, which has lengths of its own.
                out[name] = padded(beside, fill)[0]
            else:
                row = int(np.argmax(beside.lengths() != lengths))
                raise DataError(
                    f"{place(row)}, column {show(name)}: expected one value for each of the "
                    f"{lengths[row]:,} tokens, found {beside.lengths()[row]:,}. Leave the column "
                    "out with .remove_columns()."
                )
            del values[name]
        out |= pad_ragged(values)
        if self.labels is True:
            out["labels"] = np.where(out["attention_mask"] > 0, ids, IGNORE)
            out["labels"][:, 0] = IGNORE
            if width == 1:  # There are no labels, and a mean of none is NaN.
                out["num_items_in_batch"] = 1
        lengths = np.count_nonzero(out["attention_mask"], axis=1)
        return Collated(out, lengths, int(lengths.sum()), ids.size)

    def filler(self, source: Source, visit: Visit) -> Collated:
        real = self(source, Plan(visit.draws, visit.draws), visit)
        values = real.values
        if real.lengths is None:
            return Collated(emptied(values))
        values[TOKENS][:] = source.vocabulary.pad_id
        values["attention_mask"][:] = 0
        if "labels" in values and not isinstance(values["labels"], list):
            if values["labels"].dtype.kind in "iu":
                values["labels"] = np.full(values["labels"].shape, IGNORE, np.int64)
            values["num_items_in_batch"] = 1
        return Collated(values, np.zeros(1, np.int64))

    def tokens(self, source: Source, plan: Plan) -> Ints | None:
        known = source.has_lengths and "attention_mask" not in source.column_names
        return source.lengths(plan.rows) if known else None

    def targets(self, source: Source, plan: Plan) -> Ints | None:
        if self.labels is True:
            tokens = self.tokens(source, plan)
            return None if tokens is None else np.maximum(tokens - 1, 0)
        return None


def _as_runs(column: object) -> Ragged | None:
    """A column of lists of whole numbers as int64 runs, or None for any other column."""
    if isinstance(column, np.ndarray) and column.ndim == 2:
        column = Ragged(column.reshape(-1), np.arange(len(column) + 1) * column.shape[1])
    if not isinstance(column, Ragged) or column.values.ndim != 1:
        return None
    if column.values.size and column.values.dtype.kind not in "biu":
        return None
    return Ragged(column.values.astype(np.int64, copy=False), column.offsets)


def emptied(values: Any) -> Any:
    """A batch of the same form with no rows."""
    return map_leaves(lambda column: column[:0], values, lists=False)


def places(source: Source, plan: Plan) -> Place:
    """Names the rows of a batch, for error messages."""
    return lambda row: source.place(int(plan.rows[row]))


@dataclass(frozen=True)
class Custom(Collator):
    """The user's function, given a list of rows. Its filler is a copy of a row."""

    function: Callable[[list[Any]], Any]

    @property
    def user_code(self) -> bool:
        return True

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        rows, began = rows_of(source.fetch(plan.rows, visit)), time.perf_counter()
        batch = self.function(rows)
        if visit.trace is not None:
            visit.trace.leave(name_of(self.function), time.perf_counter() - began)
        return Collated(batch)

    def filler(self, source: Source, visit: Visit) -> Collated:
        return self(source, Plan(visit.draws, visit.draws), visit)


@dataclass(frozen=True)
class SingleRow(Collator):
    """One row as it is, for a pipeline that has no ``.batch()``. Its filler is a copy of a row."""

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        (row,) = rows_of(source.fetch(plan.rows, visit))
        # The user's code may give the very objects that it holds.
        return Collated(copy.deepcopy(row) if source.user_code else row)

    def filler(self, source: Source, visit: Visit) -> Collated:
        return self(source, Plan(visit.draws, visit.draws), visit)
