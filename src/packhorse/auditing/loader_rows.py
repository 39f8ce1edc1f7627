"""A batch of any form as numbers: one for each field of each row, equal where the values are."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from packhorse.auditing.loader_generators import State
from packhorse.display.values import on_host
from packhorse.util.arrays import Ints, is_array
from packhorse.util.compare import spelled

_MOST_FIELDS, _MOST_PARTS, _DEEPEST = 64, 8, 5
_SHOWN = 120
WHOLE, REAL, OTHER = "whole", "real", "other"
"""What a field holds: one whole number, which stands for itself; floats; or anything else."""


class Seen:
    """One batch. It is no dataclass, since a loader would look into that.

    ``states`` are of the generators in the process ``maker``, just after the batch was made.
    """

    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        names = list(islice(dict.fromkeys(name for row in rows for name in row), _MOST_FIELDS))
        self.size = len(rows)
        self.fields: dict[str, Ints] = {
            name: np.array([_number(row.get(name)) for row in rows], np.int64) for name in names
        }
        self.kinds = {name: _kind(value) for name, value in (rows[0] if rows else {}).items()}
        self.first = _brief(rows[0]) if rows else ""
        self.maker, self.made = os.getpid(), time.perf_counter_ns()
        self.states: dict[str, State] = {}

    def __eq__(self, other: object) -> bool:
        # ph.DataLoader compares its workers' first batches, and must find what it would have.
        return (
            isinstance(other, Seen)
            and self.fields.keys() == other.fields.keys()
            and all(np.array_equal(each, other.fields[name]) for name, each in self.fields.items())
        )


def of_rows(rows: Sequence[Any]) -> Seen:
    """From rows that have not been collated."""
    return Seen([dict(_fields("", row)) for row in rows])


def of_batch(batch: Any) -> Seen:
    """From a batch, whose rows are along the first axis that most of its parts agree on."""
    if isinstance(batch, list) and len(batch) and not _is_columns(batch):
        return of_rows(batch)
    parts = dict(_fields("", batch, batched=True))
    sizes = {name: len(part) for name, part in parts.items() if _has_rows(part)}
    if not sizes:
        return Seen([parts])
    size = Counter(sizes.values()).most_common(1)[0][0]
    columns = {name: _on_host(parts[name]) for name in sizes if sizes[name] == size}
    return Seen(
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    )


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or (is_array(value) and len(value.shape) > 0)


def _is_columns(parts: Sequence[Any]) -> bool:
    """Whether a list is the parts of a batch, as torch collates tuples, and not its rows."""
    if len(parts) > _MOST_PARTS or not any(map(_has_rows, parts)):
        return False
    lengths = {len(part) for part in parts if _has_rows(part)}
    return len(lengths) == 1 and all(_has_rows(p) or isinstance(p, Mapping) for p in parts)


def _fields(
    name: str, value: Any, batched: bool = False, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    items: Any = None
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple | list) and len(value) <= _MOST_PARTS:
        # A short list of plain values is one value, such as a row's token ids or a batch's texts.
        plain = all(isinstance(item, str | int | float) for item in value)
        if (isinstance(value, tuple) and not name and not (batched and plain)) or (
            not plain and (not batched or _is_columns(value))
        ):
            items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif not is_array(value) and not hasattr(value, "tobytes") and hasattr(value, "__dict__"):
        items = vars(value).items()
    if items is None or depth == _DEEPEST:
        yield name or "the row", value
    else:
        for key, item in islice(items, _MOST_FIELDS):
            yield from _fields(f"{name}.{key}" if name else str(key), item, batched, depth + 1)


def _on_host(value: Any) -> Any:
    """A tensor in NumPy, or a nested one as its rows. Any other value stays as it is."""
    if not hasattr(value, "detach"):
        return value
    return value.unbind() if value.is_nested else on_host(value)


def _kind(value: Any) -> str:
    if not is_array(value):
        first = value[0] if isinstance(value, list | tuple) and value else value
        return WHOLE if isinstance(value, int) else REAL if isinstance(first, float) else OTHER
    kind = str(value.dtype)
    return REAL if "float" in kind else WHOLE if "int" in kind and not value.shape else OTHER


def _number(value: Any) -> int:
    if _kind(value) == WHOLE and abs(whole := int(value)) < 2**62:
        return whole
    text = spelled(_on_host(value), "") or ""
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) >> 2


def _brief(row: Mapping[str, Any]) -> str:
    def said(value: Any) -> str:
        if hasattr(value, "getbands"):
            return "an image"
        if is_array(value) and not hasattr(value := _on_host(value), "shape"):
            return "tensors"
        if is_array(value):
            return np.array2string(np.asarray(value).ravel()[:4], precision=3)[1:-1]
        return str(value[:_SHOWN] if isinstance(value, str | bytes | list) else value)

    return "; ".join(f"{name}: {said(value)}" for name, value in islice(row.items(), 4))[:_SHOWN]
