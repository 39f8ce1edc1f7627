"""Turning columns into text, so that chats and lists of words are compared as any text is."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.base import Source
from packhorse.store.layout import single
from packhorse.store.types import canonical, is_list
from packhorse.store.values import IMAGE, JSON, to_python
from packhorse.util.arrays import Array, Ints

CHAT_COLUMNS = ("messages", "conversations")
_ROLE, _CONTENT = ("role", "from"), ("content", "value")
_ANSWERING, _INSTRUCTING = ("assistant", "gpt", "model"), ("system", "developer")
_TEXT = pa.large_string()
_SPACE = pa.scalar(" ", _TEXT)


def _turn_text(turn: Any) -> str:
    """Return what a turn says, and whatever else it has, such as tool calls, in one spelling."""
    parts = [turn]
    if isinstance(turn, dict):
        parts = [turn.get(key) for key in _CONTENT]
        parts += [turn[key] for key in sorted(turn) if key not in (*_ROLE, *_CONTENT)]
    spelled = (
        part
        if isinstance(part, str)
        else json.dumps(part, ensure_ascii=False, sort_keys=True, default=str)
        for part in parts
        if part is not None
    )
    return " ".join(spelled)


def text_of(chat: Any) -> str:
    """Return a chat as text, with one turn on each line."""
    if isinstance(chat, str):
        return chat
    return "\n".join(map(_turn_text, chat if isinstance(chat, list) else [chat]))


def _is_by(turn: Any, roles: tuple[str, ...]) -> bool:
    return isinstance(turn, dict) and any(turn.get(key) in roles for key in _ROLE)


def _is_empty_answer(turn: Any) -> bool:
    return _is_by(turn, _ANSWERING) and not _turn_text(turn).strip()


def chats_as_texts(array: pa.Array) -> tuple[pa.Array, Array]:
    """Return a column of chats as texts, and a mask of those that have an empty answer."""
    chats = to_python(array)
    empty = [isinstance(chat, list) and any(map(_is_empty_answer, chat)) for chat in chats]
    return pa.array(list(map(text_of, chats)), pa.large_string()), np.array(empty, bool)


def _has_strings(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return kind in (_TEXT, JSON) or (kind != IMAGE and any(map(_has_strings, inner)))


def holds_text(array: pa.Array) -> bool:
    """Return whether a column has strings, be they plain or within lists and records."""
    return _has_strings(canonical(array.type))


def _as_texts(array: pa.Array) -> pa.Array:
    kind = canonical(array.type)
    if kind == _TEXT:
        return array.cast(_TEXT)
    if is_list(kind) and kind.value_type == _TEXT and not array.flatten().null_count:
        return pc.binary_join(array.cast(pa.large_list(_TEXT)), _SPACE)
    return pa.array(list(map(text_of, to_python(array))), _TEXT)


def join_texts(columns: list[pa.Array]) -> pa.Array:
    """Return the texts of several columns as one for each row."""
    if len(columns) == 1:
        return columns[0].cast(_TEXT)
    return pc.binary_join_element_wise(
        *(each.cast(_TEXT).fill_null("") for each in columns), _SPACE
    )


def texts_in(table: pa.Table, columns: list[str], source: Source, rows: Ints) -> pa.Array:
    """Return one text for each of some rows of a source, from some columns of their table."""
    arrays = [single(table[name]) for name in columns]
    for name, array in zip(columns, arrays, strict=True):
        if holds_text(array):
            continue
        values = to_python(array)
        if (at := next((n for n, v in enumerate(values) if v not in (None, [])), None)) is not None:
            raise DataError(
                f"{source.provenance.place(int(rows[at]))}, column {show(name)}: expected text, found "
                f"{show(values[at])}. Name a column of text, and clean the data "
                "before .tokenize() or .chat(). Only exact copies are found among other values."
            )
    return join_texts(list(map(_as_texts, arrays)))


def compared_values(table: pa.Table, name: str) -> pa.Array:
    """Return a column as it is hashed. Chats go by what is said, however their records are laid out."""
    array = single(table[name])
    return _as_texts(array) if name in CHAT_COLUMNS and holds_text(array) else array


def items_of(array: pa.Array) -> tuple[pa.Array, Ints]:
    """Return the test items in a column of text, and the row of each.

    Each turn of a chat is one, but for the system's, which training data may well share.
    """
    kind = canonical(array.type)
    if _TEXT in (kind, getattr(kind, "value_type", None)):
        return _as_texts(array), np.arange(len(array))
    found = [
        (row, _turn_text(turn))
        for row, value in enumerate(to_python(array))
        for turn in (value if _is_records(value) else [text_of(value)])
        if not _is_by(turn, _INSTRUCTING)
    ]
    return pa.array([text for _, text in found], _TEXT), np.array([n for n, _ in found], np.int64)


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)
