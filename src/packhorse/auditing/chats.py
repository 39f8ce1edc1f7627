"""Records of chats as text, so that they are compared and checked as any text is."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.store.values import to_python
from packhorse.util.arrays import Array

COLUMNS = ("messages", "conversations")
_ROLE, _SAID = ("role", "from"), ("content", "value")
_ANSWERING = ("assistant", "gpt", "model")


def _said(turn: Any) -> str:
    """What a turn says, with whatever else it has, such as calls, in one spelling."""
    parts = [turn]
    if isinstance(turn, dict):
        parts = [turn.get(key) for key in _SAID]
        parts += [turn[key] for key in sorted(turn) if key not in (*_ROLE, *_SAID)]
    spelled = (
        part
        if isinstance(part, str)
        else json.dumps(part, ensure_ascii=False, sort_keys=True, default=str)
        for part in parts
        if part is not None
    )
    return " ".join(spelled)


def text_of(chat: Any) -> str:
    """The turns, one on each line."""
    if isinstance(chat, str):
        return chat
    return "\n".join(map(_said, chat if isinstance(chat, list) else [chat]))


def _is_mute(turn: Any) -> bool:
    answers = isinstance(turn, dict) and any(turn.get(key) in _ANSWERING for key in _ROLE)
    return answers and not _said(turn).strip()


def as_texts(array: pa.Array) -> tuple[pa.Array, Array]:
    """A column of chats as texts, and which of them have an empty answer."""
    chats = to_python(array)
    mute = [isinstance(chat, list) and any(map(_is_mute, chat)) for chat in chats]
    return pa.array(list(map(text_of, chats)), pa.large_string()), np.array(mute, bool)
