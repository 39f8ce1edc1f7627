"""What batches do with the columns that ``tokenize`` has made beside or in place of ``input_ids``."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from packhorse.collate.padding import PaddingRule
from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.sources.base import Source
from packhorse.sources.schema import LABELS, types_column
from packhorse.store.metadata import TokenColumn
from packhorse.util.arrays import IGNORE, TOKENS


def token_columns(source: Source) -> dict[str, TokenColumn]:
    """Return the tokenized columns that a source still has."""
    return {
        name: each for name, each in source.info.about.tokenized.items() if name in source.schema
    }


def with_own_lengths(source: Source) -> list[str]:
    """Return the tokenized columns that are not as long as ``input_ids``, except by chance."""
    made = token_columns(source)
    names = [name for name, each in made.items() if name != TOKENS and each.kind != "tags"]
    return names + [types_column(name) for name in names if types_column(name) in source.schema]


def check_token_columns(source: Source, padding: PaddingRule, labels: bool | str) -> None:
    """Refuse options of a batch that would cut a tokenized column wrongly, or leave one out."""
    made = token_columns(source)
    if isinstance(labels, str) and labels != LABELS and LABELS in made:
        raise PipelineError(
            f'.tokenize() has made the "{LABELS}", and labels={show(labels)} would replace them. '
            "Leave it out."
        )
    for name, each in made.items():
        if padding.limit is None or each.kind in ("target", "tags"):
            continue
        handled = name == padding.column and not padding.truncate
        handled |= name == TOKENS and each.kind == "text"
        if not handled and (each.max_length or 2**62) > padding.limit:
            what = "pairs of texts" if each.kind == "pair" else "token ids of its own"
            drop = ', or overflow="drop" here' if name == padding.column else ""
            raise PipelineError(
                f"Column {show(name)} holds {what}, which a batch can't cut as the tokenizer does. "
                f"Pass max_length={padding.limit} to .tokenize(){drop}."
            )


def finish_token_columns(
    values: dict[str, Any],
    made: Mapping[str, TokenColumn],
    padding: PaddingRule,
    pad_id: int | None,
) -> None:
    """Give the padded columns that have lengths of their own their padding token and their width."""
    for name, each in made.items():
        if name == TOKENS or each.kind == "tags" or getattr(values.get(name), "ndim", 0) != 2:
            continue
        mask, types, width = f"{name}_mask", types_column(name), values[name].shape[1]
        own = each.vocabulary.pad_id if pad_id is None else pad_id
        fills = {name: IGNORE if name == LABELS else own, mask: 0, types: 0}
        values.pop(f"{types}_mask", None)
        if mask in values:
            values[name] = np.where(values[mask], values[name], fills[name])
        if (more := padding.width(width) - width) > 0:
            sides = (more, 0) if padding.left and name != LABELS else (0, more)
            for key in fills.keys() & values.keys():
                values[key] = np.pad(values[key], ((0, 0), sides), constant_values=fills[key])
