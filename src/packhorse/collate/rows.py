"""Rows as batches: each column stacked, and token ids padded to the longest."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from packhorse import checks
from packhorse.arrays import IGNORE, TOKENS, Ints, Ragged, as_ragged, is_array
from packhorse.collate.base import Collated, Collator
from packhorse.collate.batch import map_leaves
from packhorse.collate.images import stack_alike, stack_images
from packhorse.collate.padding import Padding, pad_ragged
from packhorse.collate.stack import numbers_of, stack_rows
from packhorse.columns import Fetched, Visit, rows_of
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source, no_tokens
from packhorse.sources.code import name_of
from packhorse.sources.derived import Place
from packhorse.sources.planned import check_lengths

_PER_TOKEN = {"attention_mask": 0, "token_type_ids": 0, "position_ids": 0, "labels": IGNORE}
"""Columns that Transformers takes beside token ids, and what pads each. They get no mask."""


@dataclass(frozen=True)
class Stacked(Collator):
    """``labels`` is True to learn the tokens themselves, or the column that holds the labels.

    With ``images``, Pillow images become arrays. With ``planned``, the batch was planned by its
    documents' lengths, and they are held to them.
    """

    labels: bool | str = False
    padding: Padding = Padding()  # noqa: RUF009
    images: bool = False
    planned: bool = False

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        if isinstance(self.labels, str) and not source.user_code:
            fetched: Fetched = source.read(plan.rows, self._wanted(source.column_names), visit)
        else:
            fetched = source.fetch(plan.rows, visit)
        if self._bare and type(fetched) is dict and TOKENS not in fetched:
            for column in fetched.values():
                if type(column) is not np.ndarray:
                    break
            else:
                return Collated(fetched)
        place = places(source, plan)
        if isinstance(fetched, list) and not isinstance(fetched[0], Mapping) and not self.labels:
            parts = stack_rows(fetched, place)
            return Collated(stack_images(parts, place) if self.images else parts)
        columns = source.columns_of(fetched, plan.rows)
        if isinstance(self.labels, str):
            checks.has_column(self.labels, columns)
            columns = {name: columns[name] for name in self._wanted(list(columns))}
        if TOKENS in columns and _has_lists_of_images(columns):
            return self._with_images(source, plan, dict(columns), place)
        values = {name: numbers_of(name, column, place) for name, column in columns.items()}
        if self.images:
            values = stack_images(values, place)
        if isinstance(self.labels, str):
            values["labels"] = values.pop(self.labels)
            if isinstance(values["labels"], list):
                raise DataError(
                    f"{place(0)}, column {show(self.labels)}: labels must be numbers or the names of "
                    f"classes, found {show(values['labels'][0])}. Give each row one class."
                )
        if self.labels is True or (TOKENS in values and getattr(values[TOKENS], "ndim", 2) == 2):
            return self._with_tokens(source, plan, values, place)
        return self._padded(values, place)

    def _with_images(self, source: Source, plan: Plan, columns: Any, place: Place) -> Collated:
        """Samples with any number of images each, which lie end to end as their placeholders do."""
        images = [image for row in columns.pop("images") for image in row]
        values = {name: numbers_of(name, column, place) for name, column in columns.items()}
        batch = self._with_tokens(source, plan, values, place)
        if batch.cut and images:
            raise DataError(
                f"{place(0)}: a sample in its batch can't be truncated, as it is not known where its "
                'images are. Pass overflow="drop".'
            )
        batch.values["images"] = stack_alike(images)
        return batch

    @cached_property
    def _bare(self) -> bool:
        """Whether columns that are arrays already make the batch as they are."""
        return self.labels is False and self.padding.column is None

    def _wanted(self, names: list[str]) -> list[str]:
        """The columns that a classifier takes."""
        inputs = [TOKENS, *(name for name in _PER_TOKEN if name != "labels"), self.labels]
        return [name for name in names if name in inputs or TOKENS not in names]

    def _padded(self, values: dict[str, Any], place: Place) -> Collated:
        """The batch of columns that are not token ids. Its lengths are of the one that is limited."""
        padding = self.padding
        name = padding.column
        if name is None or name == TOKENS:
            return Collated(pad_ragged(values, padding))
        name = "labels" if name == self.labels else name
        runs = _as_ragged(values.get(name))
        if runs is None:
            return Collated(pad_ragged(values, padding))
        values[name], cut = padding.limited(name, runs, place)
        out, lengths = pad_ragged(values, padding, name), values[name].lengths()
        return Collated(out, lengths, int(lengths.sum()), out[f"{name}_mask"].size, cut)

    def _with_tokens(
        self, source: Source, plan: Plan, values: dict[str, Any], place: Place
    ) -> Collated:
        runs = _as_runs(values.pop(TOKENS, None))
        if runs is None:
            raise no_tokens(source)
        whole = runs.lengths()
        if self.planned:
            check_lengths(source, plan.rows, whole)
        padding = self.padding if self.padding.column in (None, TOKENS) else self.padding.plain
        runs, cut = padding.limited(TOKENS, runs, place)
        width = padding.width(int(whole.max(initial=1)))
        ids, real = padding.padded(runs, source.vocabulary.pad_id, width)
        out: dict[str, Any] = {TOKENS: ids, "attention_mask": real.astype(np.int64)}
        for name, fill in _PER_TOKEN.items():
            beside = _as_runs(values.get(name))
            if beside is None:
                continue
            if np.array_equal(beside.lengths(), whole):
                out[name] = padding.padded(padding.limited(name, beside, place)[0], fill, width)[0]
            elif name == "labels":  # Such as a translation, which has lengths of its own.
                out[name] = Padding().padded(beside, fill)[0]
            else:
                row = int(np.argmax(beside.lengths() != whole))
                raise DataError(
                    f"{place(row)}, column {show(name)}: expected one value for each of the "
                    f"{whole[row]:,} tokens, found {beside.lengths()[row]:,}. Leave the column "
                    "out with .remove_columns()."
                )
            del values[name]
        others = self._padded(values, place)
        out |= others.values
        seen = out["attention_mask"] > 0
        if self.labels is True:
            # Nothing comes before a document's first token to predict it from.
            out["labels"] = np.full(ids.shape, IGNORE, np.int64)
            np.copyto(out["labels"][:, 1:], ids[:, 1:], where=seen[:, 1:] & seen[:, :-1])
            if min(whole.max(), width) <= 1:  # There are no labels, and a mean of none is NaN.
                out["num_items_in_batch"] = 1
        lengths = np.count_nonzero(seen, axis=1)
        return Collated(out, lengths, int(lengths.sum()), ids.size, cut or others.cut)

    def filler(self, source: Source, visit: Visit) -> Collated:
        real = self(source, Plan(visit.draws, visit.draws), visit)
        values = real.values
        if real.lengths is None or TOKENS not in values:
            return Collated(emptied(values))
        values[TOKENS][:] = source.vocabulary.pad_id
        values["attention_mask"][:] = 0
        if "images" in values and "images_mask" not in values:
            values["images"] = values["images"][:0]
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
            limit = self.padding.limit if self.padding.column == TOKENS else None
            return None if tokens is None else np.clip(tokens, 1, limit) - 1
        return None


def _has_lists_of_images(columns: dict[str, Any]) -> bool:
    rows = columns.get("images")
    if not isinstance(rows, list) or not all(isinstance(row, list | tuple) for row in rows):
        return False
    return all(is_array(image) or hasattr(image, "getbands") for row in rows for image in row)


def _as_ragged(column: object) -> Ragged | None:
    """A column of lists or arrays as runs, even if they are all of one length."""
    rows = isinstance(column, Ragged) or (isinstance(column, np.ndarray) and column.ndim > 1)
    return as_ragged(column) if rows else None  # type: ignore[arg-type]


def _as_runs(values: object) -> Ragged | None:
    """A column of lists of whole numbers as int64 runs, or None for any other column."""
    column = _as_ragged(values)
    if column is None or column.values.ndim != 1:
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
