"""The operator behind ``map``, which runs a function of the user's whenever rows are read."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.messages import count, show
from packhorse.plan.keys import derive
from packhorse.sources.base import Call, Source, SourceInfo, StepInfo, as_columns
from packhorse.sources.box_maps import minding_boxes
from packhorse.sources.code_digest import digest_settings
from packhorse.sources.columns import (
    Column,
    Columns,
    Fetched,
    NonNumericValues,
    NullableValues,
    RaggedValues,
    UntypedNumbers,
    count_of,
    restore_label_lists,
    rows_of,
    user_view,
    with_label_arrays,
)
from packhorse.sources.copies import own_copy
from packhorse.sources.operators import Operator, before_user_code
from packhorse.sources.randomness import generators
from packhorse.sources.schema import Schema
from packhorse.sources.sequences import Sequences
from packhorse.sources.torchvision_rows import minding_images, on_column
from packhorse.sources.user import UserCode
from packhorse.sources.visit import Visit
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Ints, Ragged, is_array
from packhorse.util.hashing import digest, digest_bytes, stronger

if TYPE_CHECKING:
    from packhorse.sources.arrow_rows import ArrowRows


def _keep_kind(before: Column, now: Column) -> Column:
    """Give a column that a map has passed through what was known of it, such as that it is ragged."""
    numbers = before.numbers if isinstance(before, UntypedNumbers) else before
    if now is numbers:
        return before
    if not isinstance(now, list):
        return now
    if isinstance(before, NonNumericValues):
        return NonNumericValues(now)
    if isinstance(before, NullableValues):
        return type(before)(now, before.dtype)
    if isinstance(numbers, Ragged):
        return RaggedValues(
            now, numbers.values.dtype if isinstance(before, UntypedNumbers) else None
        )
    return NullableValues(now, before.numbers.dtype) if isinstance(before, UntypedNumbers) else now  # type: ignore[union-attr]


def _keep_ragged(before: Column, now: Column) -> Column:
    """Keep sound that a map has changed ragged, so that it has a mask even in a batch of one row."""
    sound = (
        isinstance(before, RaggedValues)
        and isinstance(now, list)
        and all(map(is_array, (now[0], before[0])))
    )
    return RaggedValues(now) if sound and now[0].ndim == before[0].ndim else now  # type: ignore[arg-type, index]


class Mapped(UserCode, Operator):
    """The rows of ``inner`` after a function of each row, or of many rows at once."""

    _rebuilt = (*Operator._rebuilt, "_function")

    def __init__(self, inner: Source, call: Call) -> None:
        Operator.__init__(self, inner)
        self._call = call
        self.stage = call.stage
        self._depth = len(inner.info.calls)

    @cached_property
    def info(self) -> SourceInfo:
        call = self._call
        description = f"mapped by {call.stage}" + ", at random" * call.random
        step = StepInfo(description, f"map {call.stage}" if call.random else None, call)
        return self.inner.info.after(step, user_code=True)

    @cached_property
    def schema(self) -> Schema:
        # Asking the maps beneath for their schemas would run each of them once more.
        beneath, _ = before_user_code(self, np.arange(0))
        return self._inferred(None if beneath.info.user_code else beneath.schema)

    def sequences(self, column: str) -> Sequences | None:
        """Give the lengths beneath the map with what it says it adds. ``Planned`` holds it to them."""
        if (inner := self.inner.sequences(column)) is None:
            return None
        lengths = inner.lengths
        if column == TOKENS and self._call.adds:
            lengths = partial(self._changed_lengths, lengths)
        return Sequences.by_reading(self, column, lengths)._replace(known=False)

    def _changed_lengths(self, beneath: Callable[[Ints], Ints], rows: Ints) -> Ints:
        before = beneath(rows)
        after = before + self._added(before)
        if after.min(initial=0) < 0:
            at = after.argmin()
            raise DataError(
                f"{self.provenance.place(int(rows[at]))}: it has {count(before[at], 'token')}, and "
                f"adds= says that {self.stage} takes {before[at] - after[at]:,} away. Pass a "
                "function of the lengths, as in adds=lambda lengths: -1 * (lengths > 0)."
            )
        return after

    def _added(self, lengths: Ints) -> Ints | int:
        """Return how many tokens the map adds to documents of some lengths."""
        if not callable(adds := self._call.adds):
            return adds
        found = np.asarray(adds(lengths.copy()))
        if found.shape not in ((), lengths.shape) or found.dtype.kind not in "biu":
            raise PipelineError(
                "adds= is given an array of lengths, and must return a whole number for each, as "
                f"lambda lengths: 3 * (lengths >= 8) does; found {show(found)}."
            )
        return found.astype(np.int64)

    @property
    def fingerprint(self) -> str:
        if not self._call.adds:
            return self.inner.fingerprint
        # Other lengths make another plan. A function is known by what it says of the usual ones.
        lengths = np.arange(1 << 16)
        return digest(self.inner.fingerprint, "adds", digest_bytes(lengths + self._added(lengths)))

    @property
    def arrow(self) -> "ArrowRows":
        from packhorse.sources.arrow_rows import ArrowRows

        return ArrowRows.of(self, self.inner.arrow.sizes)

    @property
    def cache_key(self) -> str | None:
        call = self._call
        inner = None if call.key is None else self.inner.cache_key
        if inner is None:
            return None
        key = digest(inner, call.key, call.batched, call.removed)
        key = key if call.column is None else digest(key, "column", call.column)
        return stronger(key, digest_settings(call.function))

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        if (lent := self.info.map_only_column) is None or visit.for_map:
            return self._fetch(rows, visit)
        found = self._fetch(rows, replace(visit, for_map=True))
        if isinstance(found, dict):
            found.pop(lent, None)
        return found

    def _fetch(self, rows: Ints, visit: Visit) -> Fetched:
        given = self.inner.fetch(rows, replace(visit, deferred=False) if visit.deferred else visit)
        if not count_of(given):
            return given
        batched = self._call.batched
        shown = with_label_arrays(given, not batched) if isinstance(given, dict) else given
        inputs, results = self.apply(shown, rows, visit)
        if batched:
            made: Fetched = self._merge_columns(given, inputs, results, rows, visit)
        else:
            made = self._merge_rows(given, inputs, results, rows)
        if shown is not given and isinstance(made, dict):
            restore_label_lists(made, given, shown)  # type: ignore[arg-type]
        return made

    @cached_property
    def _function(self) -> Callable[..., Any]:
        """What is called with each row, or with the columns."""
        call, about = self._call, self.inner.info.about
        if not about.images:
            return (
                call.function
                if call.column is None
                else partial(on_column, call.function, call.column)
            )
        function = minding_images(call, about.normalized)
        return minding_boxes(function, call, about) if about.boxes and not call.column else function

    def apply(self, given: Fetched, rows: Ints, visit: Visit) -> tuple[Any, Any]:
        """Call the function, and return its inputs and its results: one batch, or lists of rows."""
        call, function, size = self._call, self._function, count_of(given)
        if size != len(rows):  # An earlier map has changed their number, so none can be named.
            rows = np.repeat(rows[:1], size)
            visit = Visit(visit.seed, visit.epoch, rows, visit.trace)
        extra = []
        if call.random:
            key = derive(visit.seed, "map", self._depth, visit.epoch)
            extra.append(generators(key, visit.draws[:1] if call.batched else visit.draws))
        if call.batched:
            owned = isinstance(given, dict) or self._depth
            columns = as_columns(self, given if owned else list(map(own_copy, given)), rows)
            columns = with_label_arrays(columns, fixed=False)
            batch = {name: user_view(name, column) for name, column in columns.items()}
            arguments = (batch, *(each[0] for each in extra))
            return batch, self._once(function, arguments, rows, visit)
        inputs = rows_of(given)
        if isinstance(given, list) and not self._depth:
            inputs = list(map(own_copy, inputs))
        if not extra:
            return inputs, self._each(function, inputs, rows, visit)
        pairs = zip(inputs, *extra, strict=True)
        return inputs, self._each(lambda pair: function(*pair), pairs, rows, visit)

    def _merge_rows(
        self, given: Fetched, inputs: list[Any], results: list[Any], rows: Ints
    ) -> Fetched:
        merged = []
        for number, (row, result) in enumerate(zip(inputs, results, strict=True)):
            if result is None:
                raise DataError(
                    f"{self.provenance.place(int(rows[min(number, len(rows) - 1)]))}: {self.stage} "
                    "returned None. Return the row, or a dict of the columns that change. To leave "
                    "rows out, use .filter()."
                )
            update = result is not row and isinstance(row, Mapping) and isinstance(result, Mapping)
            merged.append({**row, **result} if update else result)
        if not isinstance(merged[0], Mapping) and not self._call.removed:
            return merged
        columns = as_columns(self, merged, rows)
        written = set().union(*results)
        if isinstance(given, dict):
            for name in (given.keys() & columns.keys()) - written:
                columns[name] = _keep_kind(given[name], columns[name])
            for name in given.keys() & columns.keys() & written:
                columns[name] = _keep_ragged(given[name], columns[name])
        fresh = set() if results[0] is inputs[0] else written
        return self._without_removed(columns, fresh, given[0] if isinstance(given, list) else given)

    def _merge_columns(
        self, given: Fetched, batch: Any, result: Any, rows: Ints, visit: Visit
    ) -> Columns:
        if not isinstance(result, Mapping):
            raise DataError(
                f"With batched=True, {self.stage} must return a dict of columns, found {show(result)}."
            )
        before = as_columns(self, given, rows)
        columns = {name: self._as_column(name, v) for name, v in {**batch, **result}.items()}
        fresh = set() if result is batch else set(result)
        for name in (before.keys() & columns.keys()) - fresh:
            columns[name] = _keep_kind(before[name], columns[name])
        columns = self._without_removed(columns, fresh, before)
        size = len(next(iter(columns.values()), ())) if visit.resizable else len(rows)
        for name, column in columns.items():
            if len(column) != size:
                raise DataError(
                    f"{self.stage} was given {count(count_of(given), 'row')}, and column {show(name)} "
                    f"now has {len(column):,} instead of {size:,}. A map that changes the number "
                    "of rows needs .cache() straight after it, and remove_columns= for the columns "
                    "that it does not return."
                )
        return columns

    def _as_column(self, name: str, values: Any) -> Any:
        if isinstance(values, np.ndarray) and values.ndim and values.dtype.kind in "biufc":
            return values
        if (
            isinstance(values, str | bytes | Mapping)
            or not isinstance(values, Iterable)
            or getattr(values, "ndim", 1) == 0
        ):
            raise DataError(
                f"With batched=True, {self.stage} must return one value a row in column "
                f"{show(name)}, found {show(values)}."
            )
        return values.tolist() if isinstance(values, np.ndarray) else list(values)

    def _without_removed(self, columns: Columns, fresh: set[str], before: Iterable[str]) -> Columns:
        """Leave out ``remove_columns``, except one that the function has made anew."""
        for name in self._call.removed:
            checks.has_column(name, before)
        gone = set(self._call.removed) - fresh
        return {name: column for name, column in columns.items() if name not in gone}


def kept_rows(mapped: Mapped, given: Any, rows: Ints, visit: Visit) -> Ints:
    """Return the rows for which the function of a map is true, as ``filter`` does."""
    call = mapped.info.calls[-1]
    _, answers = mapped.apply(given, rows, visit)
    if not call.batched:
        # A dict is the answer of a function that was written for .map().
        answers = [answer if isinstance(answer, dict) else bool(answer) for answer in answers]
    kept = np.asarray(answers)
    if kept.shape != rows.shape or kept.dtype.kind not in "biu":
        raise DataError(
            f"{call.stage} must return true or false for each of the {count(len(rows), 'row')} that "
            f"it is given, found {show(answers)}."
        )
    chosen: Ints = rows[kept.astype(bool)]
    return chosen
