"""What the page and the datasheet both tell of the columns: their types, gaps and classes."""

from collections import Counter
from typing import NamedTuple

import pyarrow as pa
from pyarrow import types

from packhorse.auditing.findings import Audit, Summary
from packhorse.reporting.parts import SplitPart
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.types import is_list
from packhorse.store.values import IMAGE, JSON

_MOST_CLASSES = 30


class ColumnSummary(NamedTuple):
    """One column over all splits. ``missing`` is counted over the rows that were read."""

    name: str
    type: str
    missing: int


def columns_of(parts: list[SplitPart], audit: Audit) -> list[ColumnSummary]:
    """Summarize the columns of all splits, in the order in which they first occur."""
    kinds: dict[str, dict[str, None]] = {}
    for split in (part.split for part in parts if len(part.split)):
        for field in split.preview.schema:
            kinds.setdefault(field.name, {})[_type_name(field, split.source.info.about)] = None
    summaries = audit.splits.values()
    return [
        ColumnSummary(
            name, " or ".join(names), sum(each.missing.get(name, 0) for each in summaries)
        )
        for name, names in kinds.items()
    ]


def largest_classes(summaries: dict[str, Summary]) -> tuple[dict[str, Summary], list[str], int]:
    """Return the splits that have classes, the largest classes' names, and how many others exist."""
    labelled = {split: each for split, each in summaries.items() if each.classes}
    sizes = sum((Counter(each.classes) for each in labelled.values()), Counter[str]())
    names = [name for name, _ in sizes.most_common(_MOST_CLASSES)]
    return labelled, names, len(sizes) - len(names)


def _type_name(field: pa.Field, about: DatasetMetadata) -> str:
    """Name a column's type in plain words, such as "list of int32"."""
    if field.name in about.classes:
        return "class"
    if field.name in about.rates:
        return f"sound at {about.rates[field.name]:,} Hz"
    kind, depth = field.type, 0
    while is_list(kind):
        kind, depth = kind.value_type, depth + 1
    names = {IMAGE: "image", JSON: "JSON", pa.null(): "empty", pa.large_binary(): "bytes"}
    name = next((name for known, name in names.items() if known == kind), None)
    if name is None and types.is_floating(kind):
        name = f"float{kind.bit_width}"
    name = name or ("record" if types.is_struct(kind) else str(kind).removeprefix("large_"))
    return name if not depth else f"list of {name}" if depth == 1 else f"{name} in {depth} axes"
