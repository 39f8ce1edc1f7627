"""Reading the many forms of record that people keep chats in, as lists of messages of one form."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.chat import flags
from packhorse.chat.contents import (
    REASONING,
    Message,
    UnlearnableFault,
    content_of,
    extract_images,
    is_text_message,
    lost_media_fault,
    placeholder_kinds,
    text_of,
    with_images,
)
from packhorse.chat.fields import CHECKED, NAMES, VARIABLES, FieldColumns, FieldNames, find_columns
from packhorse.errors import DataError, Fault, PipelineError
from packhorse.messages import listing, show
from packhorse.sources.columns import has_missing
from packhorse.sources.schema import WEIGHTS

_TURN_KEYS = {"role": ("role", "from"), "content": ("content", "value")}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
_BESIDE = (*REASONING, *flags.KEYS, "name", "id", "tool_call_id", "images", "image", "annotations")
"""Keys of a message that are not its content under another name."""
_EXCHANGE = ("system", "user", "assistant")
_CALL_KEYS = {"tool_calls", "function_call", "function", "arguments"}
_TOOLS = ("tools", "functions")
_CONTEXT = frozenset({*_TOOLS, *VARIABLES, "template_options"})
_PROMPTS = ("system", "developer")
_SOUND_AND_VIDEO = {key: kind for kind in ("audios", "videos") for key in NAMES[kind]}


@dataclass(slots=True)
class Conversation:
    """The messages of one chat in the one form, with which of them are ``learned``.

    A content is a text, or a list of text and image parts. ``images`` has one for each image part.

    ``excluded`` has, by their numbers, the messages whose flags take something out of what would be
    learned, or weigh it: some parts of their texts, or with None all. ``weights`` has those of the
    messages that are not 1, and ``weight`` is the record's. ``variables`` are for the template.
    ``revised`` says that the first version of the rules made another row of it, and ``relabelled``
    that they learned more of it.
    """

    messages: list[Message]
    learned: list[bool]
    tools: list[Any] | None
    images: list[Any] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    excluded: dict[int, dict[str, flags.TextParts] | None] = field(default_factory=dict)
    weights: dict[int, float] = field(default_factory=dict)
    weight: float = 1
    revised: bool = False
    relabelled: bool = False
    given: Any = None
    """For generation, the prompt as it was before it was fitted to the template."""


@dataclass(frozen=True)
class RecordReader:
    """Reads records as conversations, by the arguments of ``chat`` that describe them."""

    fields: FieldNames
    roles: Mapping[str, str]
    system: str | None
    image_tag: str | None
    last_only: bool
    parse_arguments: bool
    everything: bool = False
    drop_weights: bool = False
    nulls: str | None = None
    generation: bool = False
    weights: bool = False

    def __post_init__(self) -> None:
        known = [*NAMES, *_TURN_KEYS, "weight"]
        if unknown := [name for name in self.fields if name not in known]:
            raise PipelineError(
                f"fields has {listing(unknown)}, and can map {listing(known, len(known))}."
            )
        if unknown := [role for role in self.roles.values() if not isinstance(role, str)]:
            raise PipelineError(f"roles must map names to names, found {listing(unknown)}.")

    @property
    def key(self) -> dict[str, Any]:
        """The options under the names that cache keys and loader states store."""
        only_if_set = {
            "drop_weights": self.drop_weights,
            "nulls": self.nulls,
            "generation": self.generation,
            "weights": self.weights,
        }
        return {
            "fields": self.fields,
            "roles": self.roles,
            "system": self.system,
            "image_tag": self.image_tag,
            "last_only": self.last_only,
            "parse_arguments": self.parse_arguments,
            **{name: value for name, value in only_if_set.items() if value},
        }

    @cached_property
    def _flags(self) -> flags.FlagReader:
        named = self.fields.get("weight")
        return flags.FlagReader(
            "weight" not in self.fields, named, self.drop_weights, self.weights, self.generation
        )

    @cached_property
    def _usual_roles(self) -> set[str]:
        """The roles with which a message that is just a text is in the one form already."""
        renamed = self.fields.keys() & _TURN_KEYS.keys()
        return set() if renamed else set(_EXCHANGE) - self.roles.keys()

    def columns(self, names: list[str]) -> FieldColumns:
        """Return the columns of each field that the data has."""
        if self.weights and WEIGHTS in names and WEIGHTS not in self.fields.values():
            raise DataError(
                f'weights=True makes the column "{WEIGHTS}", and the data has one. If that is each '
                f'record\'s weight, pass fields={{"sample_weight": "{WEIGHTS}"}}. If not, rename it.'
            )
        return find_columns(self.fields, names, self.generation)

    def read(
        self, row: Mapping[str, Any], columns: FieldColumns, as_written: bool
    ) -> list[Conversation]:
        """Read a record as one conversation, or as the chosen and the rejected one.

        ``as_written`` says that the row's source keeps an absent key apart from a null one.
        """
        record: dict[str, Any] = {}
        rivals: dict[str, list[str]] = {}
        weight, pair = 1.0, "chosen" in columns and "rejected" in columns
        for kind, names in columns.items():
            if not (filled := [name for name in names if not _is_absent(row[name])]):
                continue
            if kind in CHECKED:
                weight *= math.prod([self._weight_by(kind, name, row, pair) for name in filled])
            else:
                value = row[filled[0]]
                record[kind] = value if as_written else self._apply_nulls(value, kind in _TOOLS)
                rivals |= {kind: filled} if len(filled) > 1 else {}
        prompt = self._prompt(record)
        answered = "messages" in record and bool(prompt) and prompt[-1]["role"] == "assistant"
        answered |= self.generation and "messages" in record
        named = self.fields.get("completion") and not self.fields.get("messages")
        if replaced := bool(answered and named and "completion" in record and not pair):
            prompt, answered = prompt[:-1], False
        for kind, names in rivals.items():
            if not (answered and kind in ("prompt", "input", "completion")):
                raise Fault(
                    f"columns {listing(names)} could each be the {kind}. Choose, as in "
                    f'fields={{"{kind}": {show(names[0])}}}.'
                )
        if self.generation:
            chats = [self._open_conversation(record, prompt, columns)]
        elif pair:
            sides = self._pair_sides(record, prompt)
            shared = [*map(_same, *sides), False].index(False)
            chats = [self._conversation(s, min(shared, len(s) - 1), record, columns) for s in sides]
        elif "messages" in record and (answered or "completion" not in record):
            chats = [self._conversation(prompt, 0, record, columns)]
        elif not prompt:
            raise Fault("it has no messages and no prompt. Mend it.")
        else:
            answer = self._turns(record.get("completion", ""), "assistant")
            turns = _append_answer(prompt, answer)
            replaced |= len(turns) != len(prompt) + len(answer)
            first = min(len(prompt), len(turns) - 1) if answer else len(prompt)
            chats = [self._conversation(turns, first, record, columns)]
        for chat in chats:
            chat.revised |= replaced or not weight
            chat.weight = weight
            if not weight:
                chat.messages = []
        return chats

    def _open_conversation(
        self, record: dict[str, Any], turns: list[Message], columns: FieldColumns
    ) -> Conversation:
        """Make the conversation that a model is to answer, without any answer that the record has."""
        if record.keys() >= {"chosen", "rejected"}:
            sides = self._pair_sides(record, turns)
            turns = sides[0][: [*map(_same, *sides), False].index(False)]
        while turns and turns[-1]["role"] == "assistant":
            turns = turns[:-1]
        if all(turn["role"] in _PROMPTS for turn in turns):
            raise Fault("it has no question for the model to answer. Mend it.")
        return self._conversation(turns, len(turns), record, columns)

    def _weight_by(self, kind: str, name: str, row: Mapping[str, Any], pair: bool) -> float:
        """Check a column that is no part of the conversation, and return the weight that it gives."""
        value = row[name]
        if kind == "sample_weight":
            weight = self._flags.weight_of(name, value, kind)
            return 1 if weight is None else weight
        if kind == "label":
            if kind in self.fields or not pair:  # A pair says by itself which answer is bad.
                flags.check_label(name, value)
        elif kind == "rejected_inputs":
            if pair and not _same(value, row.get(name.removeprefix("rejected_"))):
                raise UnlearnableFault(
                    f"the sides of a pair share their inputs, and its {show(name)} differ. Put "
                    "images in each side's own messages with .map(), and remove that column."
                )
        elif not (isinstance(value, str) and value == "[]"):
            raise lost_media_fault(kind, f"a value in {show(name)}")
        return 1

    def _apply_nulls(self, value: Any, inside: bool) -> Any:
        """Drop, keep or refuse a table's nulls ``inside`` tools and the arguments of calls."""
        if isinstance(value, list):
            return [self._apply_nulls(each, inside) for each in value]
        if not isinstance(value, dict) or not (inside or value.keys() & _CALL_KEYS):
            return value
        nulls = [key for key, each in value.items() if each is None] if inside else []
        if nulls and self.nulls is None:
            raise UnlearnableFault(
                f"its tools or their arguments have null for {listing(nulls)}, as a table has for "
                'the keys of other rows. Pass nulls="drop" to remove all such keys, or nulls="keep" '
                "if they are meant."
            )
        return {
            key: self._apply_nulls(each, inside or key == "arguments")
            for key, each in value.items()
            if key not in nulls or self.nulls == "keep"
        }

    def _prompt(self, record: dict[str, Any]) -> list[Message]:
        """Return a record's history, followed by its messages or else by its question."""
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

    def _pair_sides(self, record: dict[str, Any], prompt: list[Message]) -> list[list[Message]]:
        """Return the whole conversations of a pair's chosen and rejected answer."""
        answers = []
        for side in ("chosen", "rejected"):
            if side not in record:
                raise Fault(f"a pair needs both answers, and it has no {side} one. Mend it.")
            answers.append(self._turns(record[side], "assistant"))
            if not prompt and not any(turn["role"] == "user" for turn in answers[-1]):
                raise Fault("it has no prompt. Give one, or make each answer a whole conversation.")
        if "messages" in record and prompt[-1:] in answers:  # They repeat the chosen answer.
            prompt = prompt[:-1]
        return [_append_answer(prompt, answer) for answer in answers]

    def _turns(self, value: Any, role: str | None) -> list[Message]:
        """Read a field's value as messages. With a ``role``, a bare text is one message of it."""
        if type(value) is list and all(map(is_text_message, value)):
            usual = self._usual_roles
            return [
                {"role": each["role"], "content": each["content"]}
                if each["role"] in usual
                else self._turn(each)
                for each in value
            ]
        if role is not None and not isinstance(value, list | tuple | dict):
            return [{"role": role, "content": text_of(value)}]
        value = parse_json(value, "messages")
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
            exchange = isinstance(item, Mapping) and {"user", "assistant"} <= item.keys()
            if exchange and self.fields.get("role") not in item:
                speakers = [role for role in _EXCHANGE if role != "system" or item.get(role)]
                turns += [{"role": role, "content": text_of(item[role])} for role in speakers]
                # Any images are the question's, and its other keys, such as flags, the answer's.
                for key in item.keys() - {*_EXCHANGE, *_TURN_KEYS}:
                    if not _is_absent(item[key]):
                        turns[-2 if key in NAMES["images"] else -1][key] = item[key]
                self._normalize_calls(turns[-1])
            else:
                turns.append(self._turn(item))
        return turns

    def _turn(self, item: Any) -> Message:
        if not isinstance(item, Mapping):
            raise Fault(f"a message must have a role and a content, found {show(item)}. Mend it.")
        turn = {key: value for key, value in item.items() if value is not None}
        core: Message = {}
        for key, usual in _TURN_KEYS.items():
            for name in (self.fields[key],) if key in self.fields else usual:
                if name in turn:
                    core.setdefault(key, turn.pop(name))
        role = self._role(core.get("role"), item)
        if self.roles.get(core["role"], core["role"]) == "function_call":
            turn["function_call"] = parse_json(core.pop("content", ""), "a function call")
        calls = bool(turn) and self._normalize_calls(turn)
        if not calls and "content" not in core and "refusal" in turn:
            core["content"] = turn.pop("refusal")
        elif not calls and "content" not in core:
            others = [k for k, v in turn.items() if k not in _BESIDE and isinstance(v, str | list)]
            if others:
                raise Fault(
                    f"a message has no content, only {listing(others)}. Name its key, as in "
                    f'fields={{"content": {show(others[0])}}}.'
                )
            core["content"] = ""
        return core | turn | core | {"role": role}

    def _normalize_calls(self, turn: Message) -> bool:
        """Put a message's tool calls into the one form, and say whether it has any."""
        if (calls := turn.pop("function_call", None)) is not None:
            calls = calls if isinstance(calls, list) else [calls]
            turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        if calls := parse_json(turn.pop("tool_calls", None), "tool calls"):
            turn["tool_calls"] = list(map(self._call, calls if type(calls) is list else [calls]))
        return bool(calls)

    def _role(self, given: Any, item: Mapping[str, Any]) -> str:
        if given is None:
            raise Fault(
                f"a message has no role, only {listing(item)}. Name its keys, as in "
                'fields={"role": "speaker", "content": "text"}.'
            )
        if type(given) is str and (mapped := self.roles.get(given)):
            usual = _ROLES.get(mapped.lower(), mapped)
            # Templates have several names for a tool's result, so the one that is asked for stays.
            return mapped.lower() if usual == "tool" else usual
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
            function = function | {"arguments": parse_json(function["arguments"], "arguments")}
        return call | {"function": function} if "function" in call else function

    def _conversation(
        self, turns: list[Message], prompt: int, record: dict[str, Any], columns: FieldColumns
    ) -> Conversation:
        """Make a conversation of some turns, of which the first ``prompt`` are not learned."""
        chat, typed = Conversation([], [], None), False
        messages, first, stop = chat.messages, prompt, len(turns)
        if self.last_only:
            final = max((n for n, m in enumerate(turns) if m["role"] == "assistant"), default=-1)
            first, stop = max(first, final), final + 1
        system = record.get("system", self.system)
        if system is not None and not (turns and turns[0]["role"] in _PROMPTS):
            messages.append({"role": "system", "content": text_of(system)})
            chat.learned.append(False)
        for number, given in enumerate(turns):
            turn: Message = dict(given)
            learned, wanted = turn["role"] == "assistant", first <= number < stop
            if len(turn) > 2 or type(turn.get("content")) is not str:
                learned = self._normalize_turn(chat, turn, wanted)
                typed = typed or type(turn.get("content")) is list
            if turn["role"] == "user" and (typed or "<" in turn.get("content", "")):
                self._check_tags(turn.get("content", ""), columns)
            messages.append(turn)
            chat.learned.append(learned and wanted)
        if typed or "images" in columns:
            tag = self.image_tag if "images" in columns else None
            chat.images = extract_images(messages, record.get("images", []), tag)
        if not _CONTEXT.isdisjoint(record):
            _add_context(chat, record)
        return chat

    def _normalize_turn(self, chat: Conversation, turn: Message, wanted: bool) -> bool:
        """Bring a message that is more than a text to the one form, and say if it is learned."""
        answer, keys = turn["role"] == "assistant", set(turn)
        for key in keys & _SOUND_AND_VIDEO.keys():
            if _SOUND_AND_VIDEO[key] not in self.fields and not _is_absent(turn[key]):
                raise lost_media_fault(_SOUND_AND_VIDEO[key], f"a message with {show(key)}")
        weight, parts = self._flags.take(turn, answer or self.everything)
        if (learned := weight > 0) and weight != 1 and (wanted or self.everything):
            chat.weights[len(chat.messages)] = weight
        if self.everything and not learned:
            chat.excluded[len(chat.messages)] = None
        elif parts and (wanted or self.everything):
            chat.excluded[len(chat.messages)] = parts
        learned &= answer or not self.everything
        chat.revised |= "image" in keys or (learned and not answer)
        chat.relabelled |= len(chat.messages) in chat.excluded
        chat.relabelled |= answer and not learned and not keys & flags.FIRST_KEYS
        for key in keys & {"content", *REASONING}:
            if key == "content" or isinstance(turn[key], list):
                turn[key] = content = content_of(turn[key], turn["role"])
                # Offsets in a text that is learned in part count from one part into the next.
                if type(content) is list and (key != "content" or key in parts):
                    texts = [part.get("text") for part in content]
                    turn[key] = content if None in texts else "".join(texts)
        for key in NAMES["images"]:
            if not _is_absent(images := turn.pop(key, None)):
                turn["content"] = with_images(turn, images if type(images) is list else [images])
        return learned

    def _check_tags(self, content: Any, columns: FieldColumns) -> None:
        """Refuse a question that leaves a place for something that will not be there."""
        parts = content if type(content) is list else [{"text": content}]
        for text in filter(None, (part.get("text") for part in parts)):
            kinds = placeholder_kinds(text)
            kinds.update(k for k in ("audios", "videos") if k in columns and f"<{k[:-1]}>" in text)
            if "images" in columns or self.image_tag is None or any("image" in p for p in parts):
                kinds.discard("images")
            for kind in sorted(kinds):
                if self.fields.get(kind, "") is not None:
                    raise lost_media_fault(kind, f"a tag for {kind} in {show(text)}")


def _add_context(chat: Conversation, record: dict[str, Any]) -> None:
    """Give a chat what its template takes beside the messages."""
    given = parse_json(record.get("template_options", {}), "chat_template_kwargs")
    if not isinstance(given, Mapping):
        raise Fault(f"chat_template_kwargs must be a dict, found {show(given)}. Mend it.")
    variables = {name: record[name] for name in VARIABLES if name in record}
    variables |= {name: value for name, value in given.items() if value is not None}
    inner = variables.pop("tools", None)
    tools = parse_json(record.get("tools", inner), "tools")
    functions = record.get("functions")
    if not tools and type(functions) is list and all(map(_is_function, functions)):
        tools = [{"type": "function", "function": each} for each in functions]
    if not isinstance(tools, list | None):
        raise Fault(f"tools must be a list, found {show(tools)}. Mend it.")
    chat.tools, chat.variables = tools or None, variables
    chat.revised |= bool(tools) and "tools" not in record


def _is_function(value: Any) -> bool:
    return isinstance(value, dict) and {"name", "parameters"} <= value.keys()


def _append_answer(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Join a prompt and its answer, unless that is a whole conversation which repeats the prompt."""
    if len(answer) == 1 and answer[0]["role"] == "assistant":
        return prompt + answer
    later = [turn for turn in answer if turn["role"] not in _PROMPTS]
    if not any(turn["role"] == "user" for turn in later):
        return prompt + answer
    earlier = [turn for turn in prompt if turn["role"] not in _PROMPTS]
    if earlier and not (earlier[0] in later or earlier[-1]["role"] == later[0]["role"] == "user"):
        return prompt + answer
    return [turn for turn in prompt[:1] if turn["role"] == "system" != answer[0]["role"]] + answer


def _same(one: Any, other: Any) -> bool:
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def _is_absent(value: Any) -> bool:
    if isinstance(value, (str, list, tuple)):
        return not value
    return not value.size if isinstance(value, np.ndarray) else has_missing(value)


def _is_table(value: dict[str, Any]) -> bool:
    """Return whether a dict has a list for each key of messages, as ``datasets`` once saved them."""
    sizes = {len(each) if isinstance(each, list) else None for each in value.values()}
    return len(sizes) == 1 and None not in sizes


def parse_json(text: Any, what: str) -> Any:
    """Parse a text as JSON. What is not a text stays as it is."""
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        raise Fault(f"expected {what} as JSON, found {show(text[:80])}. Save it as JSON.") from None
