"""Whole columns that rows are taken from: Arrow arrays, the user's own arrays, and objects."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from packhorse.errors import DataError
from packhorse.io.file_digests import digest_values
from packhorse.messages import show
from packhorse.sources.arrow_rows import arrow_field, stored_form
from packhorse.sources.columns import Column, NonNumericValues, NullableValues, UntypedNumbers
from packhorse.sources.copies import own_copy
from packhorse.sources.gather import runs_taker, taker
from packhorse.sources.schema import Field, field_of
from packhorse.store import layout, paging
from packhorse.store.types import holds_ids, is_list, keeps_type
from packhorse.store.values import IMAGE, JSON, is_json, raw_images, take_arrow, to_python
from packhorse.util.arrays import (
    MOST_AXES,
    TOKENS,
    Array,
    Ints,
    Ragged,
    is_array,
    is_run,
    read_only,
)
from packhorse.util.hashing import ALL_BYTES, WHOLE_BYTES, digest_array

_NUMBERS = r"^([-+0-9.e,\[\]]|null|NaN|Infinity)*$"


class ColumnData(ABC):
    """One whole column of a source, from which the rows of each batch are taken."""

    numbers: Array | Ragged | None = None
    """The column as NumPy sees it, if it has nothing but numbers."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def runs(self) -> Ragged | None:
        """The column as documents of token ids, or None if it does not hold lists of whole numbers."""
        numbers = self.numbers
        if isinstance(numbers, np.ndarray) and numbers.ndim == 2:
            offsets = np.arange(len(numbers) + 1) * numbers.shape[1]
            numbers = Ragged(numbers.reshape(-1), offsets)
        if not isinstance(numbers, Ragged) or numbers.values.ndim > 1:
            return None
        if numbers.values.dtype.kind not in "iu":
            return None
        return Ragged(read_only(numbers.values), read_only(numbers.offsets))

    @cached_property
    def _take_numbers(self) -> Callable[[Ints], Array | Ragged]:
        assert self.numbers is not None
        return runs_taker(self.numbers) if isinstance(self.numbers, Ragged) else taker(self.numbers)

    def __getstate__(self) -> dict[str, Any]:
        # Views that were cached would be sent as copies.
        cached = {
            name
            for name in vars(self)
            if isinstance(getattr(type(self), name, None), cached_property)
        }
        return {name: value for name, value in vars(self).items() if name not in cached}

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def field(self) -> Field:
        """The column's name and type. Python objects may each have another type."""
        return Field(self.name) if self.numbers is None else field_of(self.name, self.numbers)

    @abstractmethod
    def take(self, rows: Ints) -> Column:
        """Copy some rows."""

    def take_deferred(self, rows: Ints) -> Column:
        """Return some rows as ``take`` does, but stored images as views of their bytes."""
        return self.take(rows)

    @property
    def taker(self) -> Callable[[Ints], Column]:
        """The function that does what ``take`` does in the fewest calls."""
        return self.take

    @abstractmethod
    def contents(self) -> Iterator[Array | None]:
        """Yield arrays that together hold every value for hashing, or None for what can't be."""

    def more_contents(self) -> list[str]:
        """Digest the arrays that a fingerprint only samples, if they are not too large to read."""
        arrays = [array for array in self.contents() if array is not None]
        return [digest_array(each) for each in arrays if WHOLE_BYTES < each.nbytes <= ALL_BYTES]

    def mapped_paths(self) -> Iterator[str | None]:
        """Yield the files that hold the column, if the user has mapped them read-only."""
        return iter(())

    def stored(self, rows: Ints) -> tuple[pa.Field, pa.Array]:
        """Return some rows in the form in which they are stored."""
        return stored_form(self.name, self.take(rows))

    def sizes(self, rows: Ints) -> Ints | int:
        """Return about how many bytes each of some rows takes."""
        if isinstance(self.numbers, Ragged):
            return self.numbers.lengths(rows) * self.numbers.values[:1].nbytes
        return 32 << 10 if self.numbers is None else self.numbers[:1].nbytes


class ArrayColumn(ColumnData):
    """A column that is the user's own array, which is not copied."""

    numbers: Array | Ragged

    def __init__(self, name: str, numbers: Array | Ragged) -> None:
        super().__init__(name)
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Ints) -> Column:
        return self._take_numbers(rows)

    @property
    def taker(self) -> Callable[[Ints], Column]:
        return self._take_numbers

    def stored(self, rows: Ints) -> tuple[pa.Field, pa.Array]:
        if not is_run(rows):
            return super().stored(rows)
        numbers, start, stop = self.numbers, rows[0], rows[-1] + 1
        if not isinstance(numbers, Ragged):
            return stored_form(self.name, numbers[start:stop])
        ends = numbers.offsets[start : stop + 1]
        return stored_form(self.name, Ragged(numbers.values[ends[0] : ends[-1]], ends - ends[0]))

    def contents(self) -> Iterator[Array | None]:
        numbers = self.numbers
        yield from (numbers.offsets, numbers.values) if isinstance(numbers, Ragged) else (numbers,)

    def mapped_paths(self) -> Iterator[str | None]:
        for array in self.contents():
            while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
                array = array.base
            if isinstance(array, np.memmap) and array.mode == "r":
                yield array.filename


class ArrowColumn(ColumnData):
    """A column that is an Arrow array. ``check`` is called before Arrow follows its offsets."""

    def __init__(
        self, field: pa.Field, array: pa.Array, check: Callable[[], None] | None = None
    ) -> None:
        super().__init__(field.name)
        self._field = field
        self._array = array
        self._check = check
        self._own = keeps_type(field)

    def __len__(self) -> int:
        return len(self._array)

    @property
    def field(self) -> Field:
        return arrow_field(self._field)

    @cached_property
    def numbers(self) -> Array | Ragged | None:  # type: ignore[override]
        if self.name == TOKENS:
            return _token_runs(self._array)
        return _numbers(self._checked)

    @cached_property
    def _checked(self) -> pa.Array:
        if self._check is not None:
            self._check()
        return self._array

    def take(self, rows: Ints) -> Column:
        if paging.needs_prefetch():
            _prefetch_pages(self._array if self.name == TOKENS else self._checked, rows, rows + 1)
        if self.numbers is not None:
            numbers = self._take_numbers(rows)
            return numbers if self._own else UntypedNumbers(numbers)
        try:
            values = to_python(self.stored(rows)[1])
        except (ValueError, OverflowError) as error:
            raise DataError(f"Column {show(self.name)} can't be read: {error}.") from None
        if (dtype := self._number_type) is None:
            return values if self._array.type in (JSON, pa.null()) else NonNumericValues(values)
        if self._own:
            return NullableValues(
                None if value is None else np.array(value, dtype)[()] for value in values
            )
        return NullableValues(values, dtype)

    def take_deferred(self, rows: Ints) -> Column:
        if self._array.type != IMAGE or self._array.null_count:
            return self.take(rows)
        if paging.needs_prefetch():
            _prefetch_pages(self._checked, rows, rows + 1)
        return NonNumericValues(raw_images(self._checked, rows))

    @cached_property
    def _number_type(self) -> np.dtype[Any] | None:
        """The type of the column's numbers, or None if it holds anything else."""
        kind = self._array.type
        if kind == JSON:  # Such as 1 beside 2.5, which must be a float in every batch.
            texts = self._checked.storage
            for some in (texts[:64], texts):
                if not pc.all(pc.match_substring_regex(some, _NUMBERS), min_count=0).as_py():
                    return None
            floats = pc.any(pc.match_substring_regex(texts, "[.eNI]")).as_py()
            return np.dtype(np.float64) if floats else None
        while is_list(kind):
            kind = kind.value_type
        return layout.numpy_type(kind) if layout.is_number(kind) else None

    def stored(self, rows: Ints) -> tuple[pa.Field, pa.Array]:
        return self._field, take_arrow(self._checked, rows)

    def sizes(self, rows: Ints) -> Ints | int:
        if types.is_large_string(self._array.type) or types.is_large_binary(self._array.type):
            offsets = layout.offsets_in(self._array)
            return offsets[rows + 1] - offsets[rows]
        if self.numbers is None:
            return int(self._array.nbytes // max(1, len(self._array)))
        return super().sizes(rows)

    def contents(self) -> Iterator[Array | None]:
        return (piece for _, piece in layout.flatten(self._array, ""))


def _prefetch_pages(array: pa.Array, starts: Ints, stops: Ints) -> None:
    """Ask the system to read the values of some runs of rows from the disk."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    kind, text = array.type, array.type in (pa.large_string(), pa.large_binary())
    if text or types.is_large_list(kind):
        offsets = layout.offsets_in(array)
        starts, stops = (offsets.take(ends, mode="clip") - offsets[0] for ends in (starts, stops))
    elif types.is_fixed_size_list(kind):
        starts, stops = starts * kind.list_size, stops * kind.list_size
    if text:
        paging.prefetch(layout.bytes_in(array), starts, stops - starts)
    elif is_list(kind):
        _prefetch_pages(layout.items_in(array), starts, stops)
    elif types.is_struct(kind):
        for number in range(kind.num_fields):
            _prefetch_pages(array.field(number), starts, stops)
    elif types.is_integer(kind) or types.is_floating(kind):
        values = np.frombuffer(array.buffers()[1] or b"", f"V{kind.byte_width}")
        paging.prefetch(values[array.offset :], starts, stops - starts)


def _numbers(array: pa.Array) -> Array | Ragged | None:
    """View an array of numbers, or of lists of them, as NumPy's. Lists of one length make an axis."""
    if array.null_count:
        return None
    if layout.is_number(array.type):
        return layout.numbers_in(array)
    items = _numbers(layout.items_in(array)) if is_list(array.type) else None
    if items is None or isinstance(items, Ragged) or not len(array) or items.ndim >= MOST_AXES:
        return None
    width, rest = divmod(len(items), len(array))
    if types.is_large_list(array.type):
        offsets = layout.offsets_in(array)
        if rest or (np.diff(offsets) != width).any():
            return Ragged(items, offsets - offsets[0] if offsets[0] else offsets)
    return items.reshape(len(array), width, *items.shape[1:])


def _token_runs(array: pa.Array) -> Ragged | None:
    """View an array of documents as runs of token ids. A null is an empty document."""
    if types.is_null(array.type) or array.type == pa.large_list(pa.null()):
        array = array.cast(pa.large_list(pa.int64()))
    if not holds_ids(array.type):
        return None
    array = array.cast(pa.large_list(array.type.value_type))
    if array.values.null_count:
        return None
    return Ragged(layout.numbers_in(array.values), layout.offsets_in(array))


class ObjectColumn(ColumnData):
    """A column of Python objects. Containers and arrays are copied as they are taken."""

    def __init__(self, name: str, values: list[Any]) -> None:
        super().__init__(name)
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def take(self, rows: Ints) -> Column:
        return [own_copy(self._values[row]) for row in rows.tolist()]

    def contents(self) -> Iterator[Array | None]:
        if all(map(is_json, self._values)):
            yield np.frombuffer(json.dumps(self._values).encode(), np.uint8)
        elif all(map(is_array, self._values)):
            yield from map(np.asarray, self._values)
        else:
            yield None

    def more_contents(self) -> list[str]:
        plain = all(map(is_json, self._values)) or all(map(is_array, self._values))
        return [] if plain else [digest_values(self._values)]
