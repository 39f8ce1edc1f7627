"""The records that people keep chats in, as lists of messages of one form."""

import json
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from packhorse.chat.contents import Message, content_of, images_of, text_of, with_images
from packhorse.columns import has_gap
from packhorse.errors import DataError, Fault, PipelineError
from packhorse.messages import listing, show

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
REASONING = ("reasoning_content", "thinking", "reasoning")
_WEIGHTS = ("weight", "train", "loss")
_BESIDE = (*REASONING, *_WEIGHTS, "name", "id", "tool_call_id", "images", "refusal", "annotations")
"""Keys of a message that are not its content under another name."""
_EXCHANGE = ("system", "user", "assistant")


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
        """For each field that the data has, its columns."""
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

    def consumed(self, columns: dict[str, list[str]]) -> set[str]:
        """Beside a column of messages, one of questions or answers is kept, as it may say more."""
        kept = ("prompt", "input", "completion") if "messages" in columns else ()
        return {name for field, names in columns.items() if field not in kept for name in names}

    def read(self, row: Mapping[str, Any], columns: dict[str, list[str]]) -> list[Conversation]:
        """One conversation, or the chosen and the rejected one."""
        record: dict[str, Any] = {}
        rivals: dict[str, list[str]] = {}
        for field, names in columns.items():
            if filled := [name for name in names if not _absent(row[name])]:
                record[field] = row[filled[0]]
                rivals |= {field: filled} if len(filled) > 1 else {}
        pair, prompt = "chosen" in columns and "rejected" in columns, self._prompt(record)
        answered = "messages" in record and bool(prompt) and prompt[-1]["role"] == "assistant"
        for field, names in rivals.items():
            if not (answered and field in ("prompt", "input", "completion")):
                raise Fault(
                    f"columns {listing(names)} could each be the {field}. Choose, as in "
                    f'fields={{"{field}": {show(names[0])}}}.'
                )
        if pair:
            sides = [self._side(record, prompt, side) for side in ("chosen", "rejected")]
            shared = [*map(operator.eq, *sides), False].index(False)
            return [
                self._whole(each, min(shared, len(each) - 1), record, columns) for each in sides
            ]
        if "messages" in record and (answered or "completion" not in record):
            return [self._whole(prompt, 0, record, columns)]
        if not prompt:
            raise Fault("it has no messages and no prompt. Mend it.")
        answer = self._turns(record.get("completion", ""), "assistant")
        return [self._whole(prompt + answer, len(prompt), record, columns)]

    def _prompt(self, record: dict[str, Any]) -> list[Message]:
        history = self._turns(record["history"], None) if "history" in record else []
        if "messages" in record:
            return history + self._turns(record["messages"], None)
        if not record.keys() & {"prompt", "input", "images"}:
            return history
        prompt = record.get("prompt", "")
        if "input" in record:
            texts = text_of(prompt), text_of(record["input"])
            prompt = "\n\n".join(filter(None, texts))
        return history + self._turns(prompt, "user")

    def _side(self, record: dict[str, Any], prompt: list[Message], side: str) -> list[Message]:
        if side not in record:
            raise Fault(f"a pair needs both answers, and it has no {side} one. Mend it.")
        turns = self._turns(record[side], "assistant")
        if any(turn["role"] == "user" for turn in turns):  # The prompt only repeats its beginning.
            return [t for t in prompt[:1] if t["role"] == "system" != turns[0]["role"]] + turns
        if not prompt:
            raise Fault("it has no prompt. Give one, or make each answer a whole conversation.")
        return prompt + turns

    def _turns(self, value: Any, role: str | None) -> list[Message]:
        """With a ``role``, a bare text is one turn of it."""
        if role is not None and not isinstance(value, list | tuple | dict):
            return [{"role": role, "content": text_of(value)}]
        value = _parsed(value, "messages")
        if isinstance(value, dict) and role is not None:
            value = [value]
        elif isinstance(value, dict) and _is_table(value):
            value = [dict(zip(value, e, strict=True)) for e in zip(*value.values(), strict=True)]
        if not isinstance(value, list | tuple):
            raise Fault(f"expected a list of messages, found {show(value)}. Mend it.")
        turns = []
        for item in value:
            if isinstance(item, list | tuple) and len(item) == 2:
                item = dict(zip(_EXCHANGE[1:], item, strict=True))
            if isinstance(item, Mapping) and {"user", "assistant"} <= item.keys():
                said = [role for role in _EXCHANGE if role != "system" or item.get(role)]
                turns += [{"role": role, "content": text_of(item[role])} for role in said]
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
        role = self._role(own.get("role"), item)
        if own["role"] == "function_call":
            turn["function_call"] = _parsed(own.pop("content", ""), "a function call")
        if (calls := turn.pop("function_call", None)) is not None:
            calls = calls if isinstance(calls, list) else [calls]
            turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        if calls := _parsed(turn.pop("tool_calls", None), "tool calls"):
            turn["tool_calls"] = (
                [self._call(call) for call in calls] if type(calls) is list else [self._call(calls)]
            )
        elif "content" not in own:
            if others := [
                k for k, v in turn.items() if k not in _BESIDE and isinstance(v, str | list)
            ]:
                raise Fault(
                    f"a message has no content, only {listing(others)}. Name its key, as in "
                    f'fields={{"content": {show(others[0])}}}.'
                )
            own["content"] = ""
        return own | turn | {"role": role}

    def _role(self, given: Any, item: Mapping[str, Any]) -> str:
        if given is None:
            raise Fault(
                f"a message has no role, only {listing(item)}. Name its keys, as in "
                'fields={"role": "speaker", "content": "text"}.'
            )
        if type(given) is str and (mapped := self.roles.get(given)):
            return _ROLES.get(mapped.lower(), mapped)
        if type(given) is str and (known := _ROLES.get(given.strip().lower())):
            return known
        raise Fault(
            f'the role {show(given)} is unknown. Map it, as in roles={{{show(given)}: "user"}}.'
        )

    def _call(self, call: Any) -> dict[str, Any]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Fault(f"a tool call must have a name, found {show(call)}. Mend it.")
        if self.parse_arguments and "arguments" in function:
            function = function | {"arguments": _parsed(function["arguments"], "arguments")}
        return call | {"function": function} if "function" in call else function

    def _whole(
        self, turns: list[Message], prompt: int, record: dict[str, Any], columns: Mapping[str, Any]
    ) -> Conversation:
        """The first ``prompt`` turns are not learned."""
        messages, learned, typed = [], [], False
        system = record.get("system", self.system)
        if system is not None and not (turns and turns[0]["role"] in ("system", "developer")):
            messages, learned = [{"role": "system", "content": text_of(system)}], [False]
        for number, given in enumerate(turns):
            turn: Message = dict(given)
            off = False
            if not given.keys().isdisjoint(_WEIGHTS):
                weights = [turn.pop(key) for key in _WEIGHTS if key in turn]
                off = any(str(weight).lower() in ("0", "0.0", "false") for weight in weights)
            if "content" in turn and type(turn["content"]) is not str:
                turn["content"] = content_of(turn["content"], turn["role"])
            if images := turn.pop("images", None):
                turn["content"] = with_images(
                    turn, images if isinstance(images, list) else [images]
                )
            typed = typed or type(turn.get("content")) is list
            messages.append(turn)
            learned.append(number >= prompt and turn["role"] == "assistant" and not off)
        if self.last_only:
            final = max((n for n, m in enumerate(messages) if m["role"] == "assistant"), default=0)
            learned = [counts and number == final for number, counts in enumerate(learned)]
        tag = self.image_tag if "images" in columns else None
        found = (
            images_of(messages, record.get("images", []), tag)
            if typed or "images" in columns
            else []
        )
        tools = _parsed(record.get("tools"), "tools")
        if not isinstance(tools, list | None):
            raise Fault(f"tools must be a list, found {show(tools)}. Mend it.")
        return Conversation(messages, learned, tools or None, found)


def _absent(value: Any) -> bool:
    return not value if isinstance(value, str | list | tuple) else has_gap(value)


def _is_table(value: dict[str, Any]) -> bool:
    """Whether it has a list for each key of the messages, as ``datasets`` once saved them."""
    sizes = {len(each) if isinstance(each, list) else None for each in value.values()}
    return len(sizes) == 1 and None not in sizes


def _parsed(text: Any, what: str) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        raise Fault(f"expected {what} as JSON, found {show(text[:80])}. Save it as JSON.") from None
