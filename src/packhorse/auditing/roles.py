"""Which columns hold the text, the images, the label and the group, unless the user has said."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from packhorse import checks
from packhorse.arrays import TOKENS
from packhorse.auditing.splits import Split
from packhorse.store.types import canonical
from packhorse.store.values import IMAGE

_LABEL = re.compile(r"labels?|class|category|topic|target|sentiment|intent|y", re.IGNORECASE)
_GROUP = re.compile(
    r"(patient|subject|user|speaker|customer|author|group)([_ ]?id)?", re.IGNORECASE
)
_ID = re.compile(
    r"(.*[_ ])?(id|idx|index|uuid)|__key__|unnamed: 0|path|file(name)?|", re.IGNORECASE
)
_CONTENT = ("text", TOKENS, "messages", "conversations", "images")
_PROSE = 25
"""A column of strings holds text if they have so many characters on average."""


@dataclass(frozen=True)
class Roles:
    """Rows are the same if they agree in ``compared``. ``sure`` is whether ``group`` was no guess."""

    compared: list[str]
    texts: list[str]
    images: list[str]
    label: str | None
    group: str | None
    sure: bool


def is_string(kind: pa.DataType) -> bool:
    """Whether a column holds strings, and not JSON."""
    return bool(canonical(kind) == pa.large_string())


def _is_prose(column: pa.ChunkedArray) -> bool:
    """Long strings, unless they are such as paths and URLs: ASCII without a space."""
    if not is_string(column.type):
        return False
    column = column.cast(pa.large_string())
    wordy = pc.match_substring_regex(column, r"\s|[^\x00-\x7f]").cast(pa.int8())
    length, share = (pc.mean(each).as_py() or 0 for each in (pc.binary_length(column), wordy))
    return bool(length >= _PROSE and share > 0.5)


def _is_class(kind: pa.DataType) -> bool:
    return bool(is_string(kind) or types.is_integer(kind) or types.is_boolean(kind))


def roles_of(
    split: Split, columns: list[str] | None, label: str | None, group: str | None
) -> Roles:
    """The roles in one split. A label or a group that the user has named may be absent from it."""
    table, about = split.peek, split.source.about
    names, kinds = (
        table.column_names,
        dict(zip(table.column_names, table.schema.types, strict=True)),
    )
    for name in columns or ():
        checks.has_column(name, names, f"Split {split.name!r} needs it, for column=.")
    prose = [n for n in names if _is_prose(table[n]) or (n == "text" and is_string(kinds[n]))]
    if label is None:
        asked = getattr(split.pipeline.collator, "labels", None)
        guessed = [
            n for n in names if _LABEL.fullmatch(n) and _is_class(kinds[n]) and n not in prose
        ]
        label = next((n for n in (asked, *about.classes, *guessed) if n in names), None)
    sure = (group := group or about.group) is not None
    group = group or next(filter(_GROUP.fullmatch, names), None)
    label, group = (name if name in names else None for name in (label, group))
    own = [name for name in names if name not in (label, group) and not _ID.fullmatch(name)]
    images = [name for name in names if kinds[name] == IMAGE or name in ("image", "images")]
    texts = [n for n in columns or prose if is_string(kinds[n]) and (columns or n in own)]
    content = [n for n in own if n in (*_CONTENT, *images, *about.rates)]
    # A long note beside many features is no text corpus.
    compared = columns or content or (texts if len(own) <= 2 * len(texts) + 2 else []) or own
    return Roles(compared, texts, images, label, group, sure)
