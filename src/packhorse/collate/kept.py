"""The columns that ``pack(keep=)`` carries: a value for each token, or for each document."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.collate.stack import numbers_of
from packhorse.errors import DataError, PipelineError
from packhorse.messages import show
from packhorse.plan.plan import PackPlan
from packhorse.sources.base import Source, from_first_row, read_unplanned
from packhorse.sources.columns import RaggedValues
from packhorse.sources.loss_masks import not_per_token
from packhorse.sources.provenance import places
from packhorse.sources.schema import fill_of
from packhorse.sources.sequences import all_lengths, has_lengths, sequences_of
from packhorse.sources.visit import Visit
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints, Ragged, as_numpy, as_ragged, is_array
from packhorse.util.jit import kernel
from packhorse.util.numba_internals import prefetch


@dataclass(frozen=True)
class KeptColumn:
    """One column that packs carry."""

    name: str
    empty: Any
    """The column for no token or document, which shows its type: an array, or a list for text."""
    per_token: bool
    fill: int = 0
    in_place: bool = False
    """Whether it can be copied from where it lies, as all its lengths have been checked."""

    @classmethod
    def of(cls, source: Source, name: str) -> "KeptColumn":
        """Find out what a column is like from the first row, and check all rows where that is cheap."""
        remedy = "Name columns that all rows have in keep=."
        if source.info.source_names:
            remedy += (
                " Add it to each source that lacks it before ph.mix(), as in .map(lambda row: "
                f'{{{show(name)}: [1.0] * len(row["input_ids"])}}).'
            )
        checks.has_column(name, source.schema.names, remedy)
        rows, column = from_first_row(
            source, lambda r: (r, read_unplanned(source, r, [name])[name])
        )
        first = _numbers(name, column, places(source, rows))
        if isinstance(first, list):
            return cls(name, [], per_token=False)
        if not isinstance(first, Ragged):
            return cls(name, first[:0], per_token=False)
        empty, found = first.values[:0], source.sequences(name)
        stored = not source.info.streamed and has_lengths(source) and found is not None
        for start, tokens in all_lengths(source) if stored and found and found.known else ():
            rows = np.arange(start, start + len(tokens))
            _check_lengths(source, name, rows, sequences_of(source, name).lengths(rows), tokens)
        in_place = False
        if stored and found is not None and found.in_place is not None:
            values = found.in_place(rows[:0])[0].values
            # The kernel knows no float16, and would not notice a uint64 that is too large.
            in_place = values.flags.c_contiguous and values.dtype.char in "fdbhilBHI"
        return cls(name, empty, True, fill_of(name, first), in_place)

    def for_tokens(
        self, source: Source, plan: PackPlan, bounds: Ints, shape: tuple[int, ...], visit: Visit
    ) -> Array:
        """Lay the column out as the tokens are. Row ``r`` has the spans from ``bounds[r]`` on."""
        out = np.empty(shape + self.empty.shape[1:], self.empty.dtype)
        flat, spans = out.reshape(len(out), -1), (plan.starts, plan.lengths, bounds)
        width = flat.shape[1] // shape[1]
        if self.in_place:
            runs, rows = sequences_of(source, self.name).in_place(plan.rows)  # type: ignore[misc]
            if _place(runs.values.reshape(-1), runs.offsets, rows, *spans, width, self.fill, flat):
                return out
        # This way also names the row in which the kernel has met a missing or too large number.
        column, place = (
            source.read(plan.rows, [self.name], visit)[self.name],
            places(source, plan.rows),
        )
        found = self._like_first(_numbers(self.name, column, place), source, plan)
        tokens = sequences_of(source).lengths(plan.rows)
        _check_lengths(source, self.name, plan.rows, found.lengths(), tokens)
        cut = found.spans(found.offsets[:-1] + plan.starts, plan.lengths)
        used = np.zeros(len(out), np.int64)
        used[: len(bounds) - 1] = np.diff(cut.offsets[bounds - bounds[0]])
        out.fill(self.fill)
        out[np.arange(shape[1]) < used[:, None]] = cut.values
        return out

    def for_aligned_tokens(
        self, source: Source, plan: PackPlan, real: Array, visit: Visit
    ) -> Array:
        """Lay the column out on the ``real`` tokens of packs that pad each document."""
        bounds, tokens = np.array([0, len(plan.rows)]), int(plan.lengths.sum())
        joined = self.for_tokens(source, plan, bounds, (1, tokens), visit)[0]
        out = np.full((real.size, *joined.shape[1:]), self.fill, joined.dtype)
        out[np.flatnonzero(real)[:tokens]] = joined  # A dummy image's tokens come last.
        return out.reshape(real.shape + joined.shape[1:])

    def for_documents(self, source: Source, plan: PackPlan, entries: Ints, visit: Visit) -> Any:
        """Give each stretch between two bounds the value of its entry of the plan, and 0 for -1."""
        column = source.read(plan.rows, [self.name], visit)[self.name]
        values = _numbers(self.name, column, places(source, plan.rows))
        if isinstance(self.empty, list):
            return [None if entry < 0 else column[entry] for entry in entries.tolist()]  # type: ignore[index]
        values = self._like_first(values, source, plan)
        return np.append(values, np.zeros(1, values.dtype))[entries]

    def blank(self, shape: tuple[int, ...], stretches: int) -> Any:
        """Return the column for a batch that has only padding."""
        if isinstance(self.empty, list):
            return [None] * stretches
        shape = shape + self.empty.shape[1:] if self.per_token else (stretches,)
        return np.full(shape, self.fill, self.empty.dtype)

    def _like_first(self, found: Any, source: Source, plan: PackPlan) -> Any:
        """Give the column of a batch the type of the first row's, or refuse it if that would lose."""
        values = found.values if isinstance(found, Ragged) else found
        alike = isinstance(found, Ragged) == self.per_token and not isinstance(values, list)
        if alike and not len(values):
            values = self.empty
        if (
            not alike
            or values.shape[1:] != self.empty.shape[1:]
            or not np.can_cast(values.dtype, self.empty.dtype, "same_kind")
        ):
            each = "token" if self.per_token else "document"
            raise DataError(
                f"{source.provenance.place(int(plan.rows[0]))} or a row packed with it, column "
                f"{show(self.name)}: expected {self.empty.dtype} of the shape {self.empty.shape[1:]} "
                f"for each {each}, as in the first row. Give all rows one type and shape in a .map()."
            )
        values = values.astype(self.empty.dtype, copy=False)
        return Ragged(values, found.offsets) if self.per_token else values


def kept_columns(source: Source, keep: Any, reserved: tuple[str, ...]) -> tuple[KeptColumn, ...]:
    """Check the argument ``keep``. The names ``reserved`` are those that packs have of their own."""
    names = checks.names("keep", keep) if keep else []
    for name in names:
        if name in reserved:
            raise PipelineError(
                f"Packs make {show(name)} themselves. Leave it out of keep=, or rename the column."
            )
    return tuple(KeptColumn.of(source, name) for name in names)


def _numbers(name: str, column: Any, place: Any) -> Any:
    """Convert a column as batches do: to runs if its rows are lists, else to an array or a list."""
    if type(column) is list and column and is_array(column[0]):
        column = list(map(as_numpy, column))
    if type(column) is list and column and np.ndim(column[0]):
        column = RaggedValues(column)
    numbers = numbers_of(name, column, place)
    return as_ragged(numbers) if isinstance(numbers, np.ndarray) and numbers.ndim > 1 else numbers


def _check_lengths(source: Source, name: str, rows: Ints, found: Ints, tokens: Ints) -> None:
    if (odd := found != tokens).any():
        at = int(odd.argmax())
        place = source.provenance.place(int(rows[at]))
        raise not_per_token(place, name, int(tokens[at]), int(found[at]))


@kernel
def _place(
    values: Array,
    offsets: Ints,
    rows: Ints,
    starts: Ints,
    lengths: Ints,
    bounds: Ints,
    width: int,
    fill: Any,
    out: Array,
) -> bool:
    """Copy spans of flat ``values``, which have ``width`` numbers a token, into the rows of ``out``.

    Return False if a span is out of bounds, or if a number is not finite once it is copied.
    """
    for span in range(len(rows)):
        begin = (offsets[rows[span]] + starts[span]) * width
        prefetch(values, begin, begin + 64)
    finite = True
    for pack in range(len(out)):
        at, last = 0, min(pack + 1, len(bounds) - 1)
        for span in range(bounds[min(pack, last)] - bounds[0], bounds[last] - bounds[0]):
            if span + 2 < len(rows):
                begin = (offsets[rows[span + 2]] + starts[span + 2]) * width
                prefetch(values, begin, begin + min(lengths[span + 2], 1024))
            begin, size = (offsets[rows[span]] + starts[span]) * width, lengths[span] * width
            end = min(offsets[rows[span] + 1] * width, len(values))
            if not 0 <= begin <= begin + size <= end or at + size > out.shape[1]:
                return False
            into, source = out[pack, at : at + size], values[begin : begin + size]
            for i in range(size):
                into[i] = source[i]
            for i in range(size):
                finite &= into[i] - into[i] == 0
            at += size
        out[pack, at:] = fill
    return finite
