"""Rows as batches: each column stacked, and token ids padded to the longest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse import checks
from packhorse.arrays import IGNORE, TOKENS, Array, Ints, Ragged
from packhorse.collate.base import Collated, Collator
from packhorse.collate.stack import Place, numbers_of, padded
from packhorse.columns import Visit, rows_of
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source, no_tokens

_PER_TOKEN = {"attention_mask": 0, "token_type_ids": 0, "position_ids": 0, "labels": IGNORE}
"""Columns that Transformers takes beside token ids, and what pads each. They get no mask."""


@dataclass(frozen=True)
class Stacked(Collator):
    """``labels`` is True to learn the tokens themselves, or the column that holds the labels."""

    labels: bool | str = False

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        def place(row: int) -> str:
            return source.place(int(plan.rows[row]))

        wanted = None
        if isinstance(self.labels, str) and TOKENS in source.column_names:
            inputs = [TOKENS, *(name for name in _PER_TOKEN if name != "labels"), self.labels]
            wanted = [name for name in source.column_names if name in inputs]
        columns = source.read(plan.rows, wanted, visit)
        if isinstance(self.labels, str):
            checks.has_column(self.labels, columns)
        values = {name: numbers_of(name, column, place) for name, column in columns.items()}
        if isinstance(self.labels, str):
            values["labels"] = values.pop(self.labels)
            if isinstance(values["labels"], list):
                raise DataError(
                    f"{place(0)}, column {show(self.labels)}: labels must be numbers, found "
                    f"{show(values['labels'][0])}. Give each class a number."
                )
        if TOKENS in values:
            return self._with_tokens(source, values, place)
        return Collated(_pad_ragged(values))

    def _with_tokens(self, source: Source, values: dict[str, Any], place: Place) -> Collated:
        runs = _as_runs(values.pop(TOKENS))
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
        out |= _pad_ragged(values)
        if self.labels is True:
            out["labels"] = np.where(out["attention_mask"] > 0, ids, IGNORE)
            out["labels"][:, 0] = IGNORE
            if width == 1:  # There are no labels, and a mean of none is NaN.
                out["num_items_in_batch"] = 1
        lengths = np.count_nonzero(out["attention_mask"], axis=1)
        return Collated(out, lengths, int(lengths.sum()), ids.size)

    def filler(self, source: Source, visit: Visit) -> Collated:
        values = self(source, Plan(visit.draws, visit.draws), visit).values
        if TOKENS not in values:
            return Collated({name: column[:0] for name, column in values.items()})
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


def _pad_ragged(values: dict[str, Any]) -> dict[str, Array | list[Any]]:
    out: dict[str, Array | list[Any]] = {}
    for name, column in values.items():
        if not isinstance(column, Ragged):
            out[name] = column
        elif f"{name}_mask" in values:
            raise DataError(
                f"Column {show(name)} is padded, and its mask would replace the column "
                f"{show(name + '_mask')}. Rename one with .rename_columns()."
            )
        else:
            out[name], out[f"{name}_mask"] = padded(column, 0)
    return out


@dataclass(frozen=True)
class Custom(Collator):
    """The user's function, given a list of rows. Its filler is a copy of the first row."""

    function: Callable[[list[Any]], Any]

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        return Collated(self.function(rows_of(source.read(plan.rows, None, visit))))

    def filler(self, source: Source, visit: Visit) -> Collated:
        return self(source, Plan(visit.draws, visit.draws), visit)


def only_row(rows: list[Any]) -> Any:
    """The collate function of a pipeline that has no ``.batch()``."""
    return rows[0]
