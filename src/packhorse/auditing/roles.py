"""Which columns hold the text, the images, the label and the group, unless the user has said."""

import re
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from packhorse.auditing import chats
from packhorse.auditing.splits import Split
from packhorse.store.types import canonical
from packhorse.store.values import IMAGE
from packhorse.util import checks
from packhorse.util.arrays import TOKENS

_LABEL = re.compile(r"labels?|class|category|topic|target|sentiment|intent|y", re.IGNORECASE)
_GROUP = re.compile(
    r"(patient|subject|user|speaker|customer|author|group)([_ ]?id)?", re.IGNORECASE
)
_ID = re.compile(
    r"(?i:(.*[_ ])?(id|idx|index|uuid)|__key__|unnamed: 0|path|file(name)?|)|.*[a-z]I[dD]"
)
_CONTENT = ("text", TOKENS, *chats.COLUMNS, "images")
_PROSE = 25
"""A column of strings holds text if they have so many characters on average."""


@dataclass(frozen=True)
class AuditedColumns:
    """Rows are the same if they agree in ``compared``. ``named`` has the roles that are no guess."""

    compared: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    label: str | None = None
    group: str | None = None
    named: tuple[str, ...] = ()
    chats: list[str] = field(default_factory=list)
    short: list[str] = field(default_factory=list)
    """Other strings that are not all ASCII, whose spelling is checked too."""
    features: bool = False
    """Whether rows are compared by a table's features, which may agree by chance."""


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


def _is_class(column: pa.ChunkedArray) -> bool:
    kind = column.type
    if types.is_floating(kind):
        return bool(pc.all(pc.equal(column, pc.floor(column))).as_py())
    return bool(is_string(kind) or types.is_integer(kind) or types.is_boolean(kind))


def choose_columns(
    split: Split, columns: list[str] | None, label: str | None, group: str | None
) -> AuditedColumns:
    """The roles in one split. A label or a group that the user has named may be absent from it."""
    table, about = split.preview, split.source.info.about
    names, kinds = (
        table.column_names,
        dict(zip(table.column_names, table.schema.types, strict=True)),
    )
    for name in columns or ():
        checks.has_column(name, names, f"Split {split.name!r} needs it, for column=.")
    prose = [n for n in names if _is_prose(table[n]) or (n == "text" and is_string(kinds[n]))]
    asked = split.pipeline.collator.labels
    label = label or next(
        (n for n in (asked, *about.classes) if isinstance(n, str) and n in names), None
    )
    group = group or about.group
    named = tuple(role for role, name in (("label", label), ("group", group)) if name)
    plain = [name for name in names if name not in prose]
    label = label or next((n for n in plain if _LABEL.fullmatch(n) and _is_class(table[n])), None)
    group = group or next(filter(_GROUP.fullmatch, plain), None)
    label, group = (name if name in names else None for name in (label, group))
    own = [name for name in names if name not in (label, group) and not _ID.fullmatch(name)]
    images = [name for name in names if kinds[name] == IMAGE or name in ("image", "images")]
    texts = [n for n in columns or prose if is_string(kinds[n]) and (columns or n in own)]
    spoken = [n for n in columns or names if n in chats.COLUMNS and not is_string(kinds[n])]
    short = [
        name
        for name in ([] if columns else own)
        if is_string(kinds[name])
        and name not in texts
        and pc.any(pc.invert(pc.string_is_ascii(table[name].cast(pa.large_string())))).as_py()
    ]
    content = [n for n in own if n in (*_CONTENT, *images, *about.rates)]
    # A long note beside many features is no text corpus.
    compared = columns or content or (texts if len(own) <= 2 * len(texts) + 2 else [])
    return AuditedColumns(
        compared or own, texts, images, label, group, named, spoken, short, not compared
    )


def aligned(roles: list[AuditedColumns]) -> list[AuditedColumns]:
    """The same, with all splits compared by the columns that they share, if they share any."""
    lists = [each.compared for each in roles if each.compared]
    shared = [name for name in lists[0] if all(name in each for each in lists)] if lists else []
    return [replace(each, compared=shared) if shared and each.compared else each for each in roles]
