"""The records that people keep chats in, as lists of messages of one form."""

import base64
import binascii
import json
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from packhorse.columns import has_gap
from packhorse.errors import DataError, PipelineError
from packhorse.messages import count, listing, show

_NAMES = {
    "messages": ("messages", "conversations", "conversation", "texts"),
    "prompt": ("prompt", "instruction", "question", "query", "problem"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer", "solution"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
    "images": ("images", "image"),
}
"""Each field of a record, and the columns that it is looked for in."""
_TURN_KEYS = {"role": ("role", "from"), "content": ("content", "value")}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
_WEIGHTS = ("weight", "train")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")

Message = dict[str, Any]


class Fault(Exception):
    """What is wrong with one record, and the way out. Its file and row go before it."""


@dataclass(slots=True)
class Conversation:
    """A content is a text, or a list of text and image parts. ``images`` has one for each such part."""

    messages: list[Message]
    learned: list[bool]
    tools: list[Any] | None
    images: list[Any]


@dataclass(frozen=True)
class Reader:
    """The arguments of ``chat`` that say how records are read."""

    fields: Mapping[str, str | None]
    roles: Mapping[str, str]
    system: str | None
    image_tag: str | None
    last_only: bool
    parse_arguments: bool

    def __post_init__(self) -> None:
        known = [*_NAMES, *_TURN_KEYS]
        if unknown := [name for name in self.fields if name not in known]:
            raise PipelineError(f"fields has {listing(unknown)}, and can map {listing(known)}.")
        if unknown := [role for role in self.roles.values() if not isinstance(role, str)]:
            raise PipelineError(f"roles must map names to names, found {listing(unknown)}.")

    def columns(self, names: list[str]) -> dict[str, list[str]]:
        """For each field that the data has, its columns. They are all consumed."""
        taken, found = set(self.fields.values()), {}
        for field, usual in _NAMES.items():
            if field not in self.fields:
                ranked = [n for each in usual for n in names if n.strip().lower() == each]
                found[field] = [name for name in ranked if name not in taken]
            elif (name := self.fields[field]) is not None:
                if name not in names and field not in ("system", "tools", "images", "input"):
                    raise DataError(
                        f"fields names {show(name)}. The columns are: {listing(names)}."
                    )
                found[field] = [name] * (name in names)
        if {"prompt", "completion"} <= {field for field, name in self.fields.items() if name}:
            found |= {f: [] for f in ("messages", "chosen", "rejected") if f not in self.fields}
        found = {field: columns for field, columns in found.items() if columns}
        if "input" in found and not found.keys() & {"prompt", "messages"}:
            found["prompt"] = found.pop("input")
        forms = ({"messages"}, {"prompt", "completion"}, {"chosen", "rejected"})
        if not any(form <= found.keys() for form in forms):
            raise DataError(
                f"The columns are {listing(names)}, which is no known form of chat. Name them, as in "
                'fields={"prompt": "q", "completion": "a"} or fields={"messages": "dialog"}.'
            )
        return found

    def read(self, row: Mapping[str, Any], columns: dict[str, list[str]]) -> list[Conversation]:
        """One conversation, or the chosen and the rejected one."""
        record = {}
        for field, names in columns.items():
            values = {name: row[name] for name in names if not _absent(row[name])}
            if len(values) > 1 and field in ("prompt", "completion", "messages"):
                raise Fault(
                    f"columns {listing(values)} could each be the {field}. Choose, as in "
                    f'fields={{"{field}": {show(next(iter(values)))}}}.'
                )
            if values:
                record[field] = next(iter(values.values()))
        pair = "chosen" in columns and "rejected" in columns
        if "messages" in record:
            prompt = self._turns(record["messages"], None)
        elif "prompt" in record:
            prompt = self._prompt(record)
        elif pair:
            prompt = []
        else:
            raise Fault("it has no messages and no prompt. Mend it.")
        if not pair and "messages" in record:
            return [self._whole(prompt, 0, self.last_only, record, "images" in columns)]
        sides = []
        for side in ("chosen", "rejected") if pair else ("completion",):
            if pair and side not in record:
                raise Fault(f"a pair needs both answers, and it has no {side} one. Mend it.")
            turns = self._turns(record.get(side, ""), "assistant")
            # An answer may come with its prompt, and then the column of prompts only repeats that.
            own = pair and any(turn["role"] == "user" for turn in turns)
            if not own and not prompt:
                raise Fault("it has no prompt. Give one, or make each answer a whole conversation.")
            before = [] if own else prompt
            sides.append((before + turns, len(before)))
        if pair:
            shared = [*map(operator.eq, sides[0][0], sides[1][0]), False].index(False)
            sides = [(turns, min(shared, len(turns) - 1)) for turns, _ in sides]
        return [self._whole(*side, self.last_only, record, "images" in columns) for side in sides]

    def _prompt(self, record: dict[str, Any]) -> list[Message]:
        prompt = record["prompt"]
        if "input" in record and not isinstance(prompt, list):
            prompt = f"{_text(prompt)}\n\n{_text(record['input'])}"
        history = self._turns(record.get("history", []), None)
        return history + self._turns(prompt, "user")

    def _turns(self, value: Any, role: str | None) -> list[Message]:
        """With a ``role``, a bare text is one turn of it."""
        if role is None and isinstance(value, str):
            value = _parsed(value, "messages")
        if isinstance(value, Mapping) and role is None:  # A list of each key, as `datasets` had it.
            if all(isinstance(each, list) for each in value.values()):
                value = [
                    dict(zip(value, each, strict=False))
                    for each in zip(*value.values(), strict=False)
                ]
        elif isinstance(value, Mapping):
            value = [value]
        elif role is not None and not isinstance(value, list | tuple):
            return [{"role": role, "content": _text(value)}]
        if not isinstance(value, list | tuple):
            raise Fault(f"expected a list of messages, found {show(value)}. Mend it.")
        turns = []
        for item in value:
            if isinstance(item, Mapping) and {"user", "assistant"} <= item.keys():
                item = item["user"], item["assistant"]
            if isinstance(item, list | tuple) and len(item) == 2:
                turns += self._turns(_text(item[0]), "user") + self._turns(
                    _text(item[1]), "assistant"
                )
            else:
                turns.append(self._turn(item))
        return turns

    def _turn(self, item: Any) -> Message:
        if not isinstance(item, Mapping):
            raise Fault(f"a message must have a role and a content, found {show(item)}. Mend it.")
        turn = {key: value for key, value in item.items() if value is not None}
        own: Message = {}
        for key, usual in _TURN_KEYS.items():
            for name in (self.fields[key],) if key in self.fields else usual:
                if name in turn:
                    own.setdefault(key, turn.pop(name))
        given = own.get("role")
        role = (
            self.roles.get(given) or _ROLES.get(given.strip().lower())
            if type(given) is str
            else None
        )
        if role is None:
            if given is None:
                raise Fault(
                    f"a message has no role, only {listing(item)}. Name its keys, as in "
                    'fields={"role": "speaker", "content": "text"}.'
                )
            raise Fault(
                f'the role {show(given)} is unknown. Map it, as in roles={{{show(given)}: "user"}}.'
            )
        if "content" not in own and any(
            isinstance(turn.get(key), str) for key in ("text", "message")
        ):
            raise Fault('a message has no content. Name its key, as in fields={"content": "text"}.')
        if given == "function_call":
            calls = _parsed(own.pop("content", ""), "a function call")
            calls = calls if isinstance(calls, list) else [calls]
            turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        elif "function_call" in turn:
            turn["tool_calls"] = [{"type": "function", "function": turn.pop("function_call")}]
        if self.parse_arguments and isinstance(turn.get("tool_calls"), list):
            turn["tool_calls"] = list(map(_with_arguments, turn["tool_calls"]))
        return own | turn | {"role": role}

    def _whole(
        self, turns: list[Message], prompt: int, last: bool, record: dict[str, Any], tagged: bool
    ) -> Conversation:
        """The first ``prompt`` turns are not learned. With ``tagged``, texts may hold image tags."""
        messages, learned = [], []
        system = record.get("system", self.system)
        if system is not None and not (turns and turns[0]["role"] in ("system", "developer")):
            messages, learned = [{"role": "system", "content": _text(system)}], [False]
        images: list[Any] = []
        for number, turn in enumerate(turns):
            turn, counts = dict(turn), number >= prompt and turn["role"] == "assistant"
            for key in _WEIGHTS:
                counts = bool(turn.pop(key, True)) and counts
            if "content" in turn and type(turn["content"]) is not str:
                turn["content"] = _content(turn["content"], images, turn["role"])
            messages.append(turn)
            learned.append(counts)
        if last:
            final = max(
                (n for n, turn in enumerate(messages) if turn["role"] == "assistant"), default=0
            )
            learned = [counts and number == final for number, counts in enumerate(learned)]
        if tagged or images:
            images = self._with_images(messages, images, record.get("images", []))
        tools = record.get("tools")
        tools = _parsed(tools, "tools") if isinstance(tools, str) else tools
        if not isinstance(tools, list | None):
            raise Fault(f"tools must be a list, found {show(tools)}. Mend it.")
        return Conversation(messages, learned, tools or None, images)

    def _with_images(self, messages: list[Message], parts: list[Any], given: Any) -> list[Any]:
        """``parts`` has each image part's own image, or None. Tags become parts."""
        given = list(given) if isinstance(given, list | tuple) else [given]
        tag = self.image_tag or ""
        for turn in messages if tag and not parts else ():
            if isinstance(text := turn.get("content"), str) and tag in text:
                turn["content"] = _split(text, tag)
                parts += [None] * text.count(tag)
        users = [turn for turn in messages if turn["role"] == "user"]
        if given and not parts and users:
            own = users[0].get("content", "")
            own = [{"type": "text", "text": own}] if isinstance(own, str) else own
            users[0]["content"], parts = (
                [{"type": "image"} for _ in given] + own,
                [None] * len(given),
            )
        wanted = sum(part is None for part in parts)
        if wanted != len(given) and (wanted or len(given) != len(parts)):
            raise Fault(
                f"it has {count(wanted, 'placeholder')} for {count(len(given), 'image')}. Mend it; if "
                f"{show(tag)} is only text here, pass image_tag=None."
            )
        rest = iter(given)
        return [_image(next(rest) if part is None else part) for part in parts]


def _absent(value: Any) -> bool:
    if isinstance(value, str | list | tuple):
        return not value
    return has_gap(value)


def _text(value: Any) -> str:
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, str) or type(value) is int:
        return str(value)
    remedy = 'Read its column as text, with types="string".'
    raise Fault(
        f"expected a text, found {show(value)}. {remedy if isinstance(value, float) else 'Mend it.'}"
    )


def _parsed(text: Any, what: str) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        raise Fault(f"expected {what} as JSON, found {show(text[:80])}. Save it as JSON.") from None


def _with_arguments(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    return call | {
        "function": function | {"arguments": _parsed(function["arguments"], "arguments")}
    }


def _content(value: Any, images: list[Any], role: str) -> Any:
    if not isinstance(value, list | tuple):
        tool = role == "tool" and isinstance(value, dict | float | bool)
        return json.dumps(value, ensure_ascii=False, default=str) if tool else _text(value)
    parts = []
    for part in value:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in _TEXT_PARTS:
            parts.append({"type": "text", "text": _text(part.get("text"))})
        elif kind in _IMAGE_PARTS:
            own = (part.get(key) for key in ("image", "image_url", "url", "path", "bytes"))
            image = next((each for each in own if each is not None), None)
            if image is None and part.get("base64") is not None:
                image = f"data:;base64,{part['base64']}"
            images.append(image.get("url", image) if isinstance(image, Mapping) else image)
            parts.append({"type": "image"})
        else:
            raise Fault(
                f"a part of a message must be of type text or image, found {show(kind or part)}. "
                "Convert it with .map()."
            )
    return parts


def _split(text: str, tag: str) -> list[dict[str, str]]:
    """The line break that sets a tag apart goes with it, as templates have their own."""
    parts, pieces = [], text.split(tag)
    for number, piece in enumerate(pieces):
        piece = piece.removeprefix("\n") if number else piece
        piece = piece.removesuffix("\n") if number == len(pieces) - 2 and not pieces[-1] else piece
        parts += [{"type": "image"}] * (number > 0) + [{"type": "text", "text": piece}] * bool(
            piece
        )
    return parts


def _image(value: Any) -> Any:
    """A path, a file's bytes, or a Pillow image."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except (binascii.Error, ValueError):
            raise Fault("an image's base64 is damaged. Mend it.") from None
    if not (isinstance(value, str | bytes) or hasattr(value, "getbands")):
        raise Fault(
            f"an image must be a path, bytes or a Pillow image, found {show(value)}. Mend it."
        )
    return value.removeprefix("file://") if isinstance(value, str) else value
