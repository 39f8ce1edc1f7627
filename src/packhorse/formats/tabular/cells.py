"""Converting cells of text to numbers or truth values, where that loses nothing."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.store.layout import bytes_in, offsets_in

NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
"""What looks like a number, with any decimal mark and separators."""
MARKERS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N")
"""What stands for a missing value among numbers, unless the user has said."""
TYPES = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_(), "string": pa.large_string()}
_PROBE = 32
_SPACES = " \t\xa0"


@dataclass(frozen=True)
class CellType:
    """One way to read a column's cells: a key of ``TYPES``, and the decimal mark.

    Unless it is ``declared``, a number whose spelling matters is no number: one with a leading zero,
    with too many digits to keep, or a telephone number. A ``plain`` one has nothing but digits, a
    point and an exponent.
    """

    kind: str
    mark: str = "."
    declared: bool = False
    plain: bool = False

    def read(self, cells: pa.Array, markers: Collection[str]) -> pa.Array | None:
        """Return the cells' values, or None if one is not of this kind. Empty cells are missing."""
        if self.kind == "string":
            return cells
        # A cast does not stop at its first failure, and each failure is slow.
        if len(cells) > _PROBE and self.read(cells[:_PROBE], markers) is None:
            return None
        if self.kind != "bool" and self.mark == "." and not _has_empty(cells):
            values = _cast(cells, self.kind)
            if values is not None:
                return values
        cells = null_markers(pc.utf8_trim(cells, _SPACES), ["", *markers])
        if self.kind == "bool":
            truths = pc.index_in(pc.ascii_lower(cells), pa.array(["false", "true"], cells.type))
            return truths.cast(pa.bool_()) if truths.null_count == cells.null_count else None
        values = _cast(cells, self.kind) if self.mark == "." else None
        return values if values is not None or self.plain else self._read_spelled(cells)

    def _read_spelled(self, cells: pa.Array) -> pa.Array | None:
        """Read numbers that may have separators of thousands, a plus or a decimal comma."""
        if not pc.all(pc.match_substring_regex(cells, self._pattern), min_count=0).as_py():
            return None
        other = "," if self.mark == "." else "."
        cells = pc.replace_substring_regex(cells, f"^\\+|[{other}' \xa0\u202f’]", "")
        cells = pc.replace_substring(pc.replace_substring(cells, "−", "-"), ",", ".")
        guessed_float = not self.declared and self.kind == "float"
        if guessed_float and pc.match_substring_regex(cells, r"^-?\d{16,}$").true_count:
            return None
        try:
            return cells.cast(TYPES[self.kind])
        except pa.ArrowInvalid:
            return None

    @functools.cached_property
    def _pattern(self) -> str:
        """The regular expression for every spelling of a number that this type accepts."""
        mark, other = (r"\.", ",") if self.mark == "." else (",", r"\.")
        gap = f"({other}|['\xa0\u202f’{' ' * self.declared}])"
        grouped = rf"[1-9]\d?\d?({gap}\d\d\d)+" + r"|[1-9]\d?(,\d\d)+,\d\d\d" * (self.mark == ".")
        whole = rf"(\d+|{grouped})" if self.declared else rf"(0|[1-9]\d*|{grouped})"
        plus = rf"\+{whole}" if self.declared else r"\+(0|[1-9]\d{0,5})"
        if self.kind == "int":
            return f"^([-−]?{whole}|{plus})$"
        power = r"[eE][-+]?(\d\d?|[0-2]\d\d|30[0-7])|[eE]-3\d\d"
        fraction = rf"({whole}{mark}\d*|{mark}\d+)({power})?|{whole}({power})|(?i:inf|infinity)"
        return f"^([-−]?{whole}|{plus}|[-+−]?({fraction}))$"

    def first_mismatch(self, cells: pa.Array, markers: Collection[str]) -> int:
        """Find the first cell that can't be read as this type. There must be one."""
        low, high = 0, len(cells)
        while high - low > 1:
            middle = (low + high) // 2
            fits = self.read(cells[low:middle], markers) is not None
            low, high = (middle, high) if fits else (low, middle)
        return low


def null_markers(cells: pa.Array, markers: Collection[str | float]) -> pa.Array:
    """Return the cells with the markers made null."""
    marked = pc.is_in(cells, pa.array(markers, cells.type))
    return pc.if_else(marked, None, cells) if marked.true_count else cells


def _has_empty(cells: pa.Array) -> bool:
    offsets = offsets_in(cells)
    return not cells.null_count and bool((offsets[1:] == offsets[:-1]).any())


def _cast(cells: pa.Array, kind: str) -> pa.Array | None:
    """Convert cells with Arrow's own cast, unless one has a spelling that it is known to pass over."""
    data, offsets = bytes_in(cells), offsets_in(cells)
    if len(data):
        starts, stops = offsets[:-1] - offsets[0], offsets[1:] - offsets[0]
        first = data.take(starts, mode="clip")
        starts += first == ord("-")
        zeros = np.flatnonzero(data.take(starts, mode="clip") == ord("0"))
        after = starts[zeros] + 1
        padded = (data.take(after, mode="clip") != ord(".")) & (after < stops[zeros])
        if padded.any() or (first == ord("+")).any():
            return None
    try:
        values = cells.cast(TYPES[kind])
    except pa.ArrowInvalid:
        return None
    return values if is_exact(values) else None


def is_exact(values: pa.Array) -> bool:
    """Return whether no float that Arrow has parsed can have been a marker or a long code."""
    if values.type != pa.float64() or not len(values):
        return True
    numbers = (values.fill_null(0.0) if values.null_count else values).to_numpy()
    return bool(-1e15 < numbers.min() <= numbers.max() < 1e15)
