"""Turning records of chats into text, so that they are compared and checked as any text is."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.store.values import to_python
from packhorse.util.arrays import Array

COLUMNS = ("messages", "conversations")
_ROLE, _CONTENT = ("role", "from"), ("content", "value")
_ANSWERING = ("assistant", "gpt", "model")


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


def _is_empty_answer(turn: Any) -> bool:
    answers = isinstance(turn, dict) and any(turn.get(key) in _ANSWERING for key in _ROLE)
    return answers and not _turn_text(turn).strip()


def as_texts(array: pa.Array) -> tuple[pa.Array, Array]:
    """Return a column of chats as texts, and a mask of those that have an empty answer."""
    chats = to_python(array)
    empty = [isinstance(chat, list) and any(map(_is_empty_answer, chat)) for chat in chats]
    return pa.array(list(map(text_of, chats)), pa.large_string()), np.array(empty, bool)
