"""The columns of all splits, with their types in plain words."""

from typing import NamedTuple

import pyarrow as pa
from pyarrow import types

from packhorse.auditing.findings import Audit
from packhorse.reporting.parts import SplitPart
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.types import is_list
from packhorse.store.values import IMAGE, JSON


class ColumnSummary(NamedTuple):
    """``missing`` is counted over the rows that were read."""

    name: str
    type: str
    missing: int


def columns_of(parts: list[SplitPart], audit: Audit) -> list[ColumnSummary]:
    """In the order in which they first occur."""
    kinds: dict[str, dict[str, None]] = {}
    for split in (part.split for part in parts if len(part.split)):
        for field in split.preview.schema:
            kinds.setdefault(field.name, {})[_said(field, split.source.info.about)] = None
    summaries = audit.splits.values()
    return [
        ColumnSummary(name, " or ".join(said), sum(each.missing.get(name, 0) for each in summaries))
        for name, said in kinds.items()
    ]


def _said(field: pa.Field, about: DatasetMetadata) -> str:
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
