"""Choosing the columns that hold the text, the images, the label and the group of a split."""

import re
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from packhorse.auditing.splits import Split
from packhorse.cleaning.texts import CHAT_COLUMNS
from packhorse.sources.schema import IMAGES, Role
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
_CONTENT = ("text", TOKENS, *CHAT_COLUMNS, IMAGES)
_PROSE = 25
"""A column of strings holds text if they have so many characters on average."""


@dataclass(frozen=True)
class AuditedColumns:
    """The columns of one split that each check is about, as the user named them or as guessed."""

    compared: list[str] = field(default_factory=list)
    """The columns in which two rows must agree to count as the same."""
    texts: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    label: str | None = None
    group: str | None = None
    named: tuple[str, ...] = ()
    """Which of "label" and "group" are known, and not guessed."""
    chats: list[str] = field(default_factory=list)
    short: list[str] = field(default_factory=list)
    """Columns of other strings that are not all ASCII, whose spelling is checked too."""
    features: bool = False
    """Whether rows are compared by a table's features, which may agree by chance."""

    @property
    def only_text(self) -> bool:
        """Whether rows are compared by texts or chats, and by nothing else."""
        return bool(self.compared) and {*self.compared} <= {*self.texts, *self.chats}


def is_string(kind: pa.DataType) -> bool:
    """Return whether a type of Arrow is that of strings, and not of JSON."""
    return bool(canonical(kind) == pa.large_string())


def _is_prose(column: pa.ChunkedArray) -> bool:
    """Return whether a column has long strings that are not paths or URLs: ASCII without a space."""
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
    """Choose the columns to audit in one split, and guess those that the user has not named.

    A label or a group that the user has named may be absent from this split.
    """
    table, about = split.preview, split.source.info.about
    names = table.column_names
    kinds = dict(zip(names, table.schema.types, strict=True))
    for name in columns or ():
        checks.has_column(name, names, f"Split {split.name!r} needs it, for column=.")
    prose = [n for n in names if _is_prose(table[n]) or (n == "text" and is_string(kinds[n]))]
    batch_label = split.pipeline.collator.labels
    likely = (n for n in (batch_label, *about.classes) if isinstance(n, str) and n in names)
    label = label or next((n for n in likely if not split.source.schema[n].is_multi_hot), None)
    group = group or about.group
    named = tuple(role for role, name in (("label", label), ("group", group)) if name)
    plain = [name for name in names if name not in prose]
    label = label or next((n for n in plain if _LABEL.fullmatch(n) and _is_class(table[n])), None)
    group = group or next(filter(_GROUP.fullmatch, plain), None)
    label, group = (name if name in names else None for name in (label, group))
    inputs = [name for name in names if name not in (label, group) and not _ID.fullmatch(name)]
    images = [name for name in names if kinds[name] == IMAGE or name in ("image", IMAGES)]
    texts = [n for n in columns or prose if is_string(kinds[n]) and (columns or n in inputs)]
    chat_columns = [n for n in columns or names if n in CHAT_COLUMNS and not is_string(kinds[n])]
    short = [
        name
        for name in ([] if columns else inputs)
        if is_string(kinds[name])
        and name not in texts
        and pc.any(pc.invert(pc.string_is_ascii(table[name].cast(pa.large_string())))).as_py()
    ]
    speech = split.source.info.about.speech
    sounds = [*split.source.schema.having(Role.SOUND), *([speech.column] if speech else [])]
    content = [n for n in inputs if n in (*_CONTENT, *images, *sounds)]
    # A long note beside many features is no text corpus.
    compared = columns or content or (texts if len(inputs) <= 2 * len(texts) + 2 else [])
    return AuditedColumns(
        compared or inputs, texts, images, label, group, named, chat_columns, short, not compared
    )


def align_columns(choices: list[AuditedColumns]) -> list[AuditedColumns]:
    """Return the choices with all splits compared by the columns that they share, if they share any."""
    lists = [each.compared for each in choices if each.compared]
    shared = [name for name in lists[0] if all(name in each for each in lists)] if lists else []
    return [
        replace(each, compared=shared) if shared and each.compared else each for each in choices
    ]
