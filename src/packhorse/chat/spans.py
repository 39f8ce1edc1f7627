"""Which characters of a rendered conversation are the assistant's.

Every text is found in the final rendering: by searching, if it is long and is there once, and else by
rendering again with a mark after it. A turn begins where the template's own prompt for it would end,
counted from the text before it, and ends with its end-of-turn token. So nothing depends on earlier
turns being rendered the same way once later ones follow.
"""

import operator
import re
from dataclasses import dataclass
from typing import Any

from packhorse.chat.records import Conversation, Fault, Message
from packhorse.chat.template import Template
from packhorse.messages import show

_MARK = re.compile("\ufdd1([0-9]+)\ufdd2")  # Unicode keeps these from ever being characters.
_SURE = 16
_PLAIN = {"role", "content"}
_REASONING = ("reasoning_content", "thinking", "reasoning")

Span = tuple[int, int]


@dataclass(slots=True)
class _Piece:
    """One text of a message. ``start`` stays -1 if the template has changed its beginning."""

    message: int
    part: int | None
    text: str
    start: int = -1
    stop: int = -1


class Finder:
    """It remembers how turns begin, which costs a rendering to learn."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._headers: dict[Any, str] = {}

    def spans(self, chat: Conversation, text: str) -> list[Span]:
        """The learned turns. A turn that the rendering lacks is a fault, whether learned or not."""
        pieces, spans = self._located(chat, text), []
        for number, message in enumerate(chat.messages):
            own = [piece for piece in pieces if piece.message == number]
            if not (chat.learned[number] and own) and message.keys() <= _PLAIN:
                continue
            before = next((piece for piece in pieces[::-1] if piece.message < number), None)
            at = own[-1].stop if own else before.stop if before else 0
            later = [p.start if p.start >= at else p.stop for p in pieces if p.stop > at]
            bound = min(later, default=len(text))
            end = self._past_extras(message, number, text, before.stop if before else 0, bound)
            if chat.learned[number] and (own or end):
                start = self._start(chat, number, text, before, own[0].start if own else -1)
                stop = self._stop(chat, number, text, max(at, end), bound)
                if start >= stop or any(
                    start < p.stop <= stop for p in pieces if p.message != number
                ):
                    raise self._lost("puts other text into the assistant's turn")
                spans.append((start, stop))
        return spans

    def _lost(self, what: str) -> Fault:
        return Fault(
            f"the template of {show(self._template.name)} {what}. Change the record, or pass "
            "another template=."
        )

    def _located(self, chat: Conversation, text: str) -> list[_Piece]:
        if chat.tools and not self._template.mentions("tools"):
            raise Fault(
                f"the template of {show(self._template.name)} leaves out its tools. Pass another "
                'template=, or do without them, with fields={"tools": None}.'
            )
        pieces = []
        for number, message in enumerate(chat.messages):
            content = message.get("content", "")
            texts = (
                [(None, content)]
                if type(content) is str
                else [(part, each.get("text", "")) for part, each in enumerate(content)]
            )
            pieces += [
                _Piece(number, part, own) for part, own in texts if own and not own.isspace()
            ]
        unsure, seen = [], set()
        for piece in pieces:
            bare = piece.text.strip()
            at = text.find(bare) if len(bare) >= _SURE else -1
            if at < 0 or at in seen or text.find(bare, at + 1) >= 0:
                unsure.append(piece)
            else:
                piece.start, piece.stop = at, at + len(bare)
                seen.add(at)
        if unsure:
            self._by_marks(chat, text, unsure)
        return pieces

    def _by_marks(self, chat: Conversation, text: str, pieces: list[_Piece]) -> None:
        parts = _MARK.split(self._template.one(_marked(chat.messages, pieces), chat.tools))
        if "".join(parts[::2]) != text:
            raise self._lost("changes the texts in a way that can't be followed")
        at = 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            at += len(before)
            piece = pieces[int(number)]
            if piece.stop < 0:
                bare = piece.text.strip()
                piece.start, piece.stop = at - len(bare) if text.endswith(bare, 0, at) else -1, at
        for piece in pieces:
            if piece.stop < 0:
                role = chat.messages[piece.message]["role"]
                raise self._lost(f"leaves out message {piece.message + 1:,}, of role {show(role)}")

    def _past_extras(self, message: Message, number: int, text: str, start: int, bound: int) -> int:
        """Where the last name in a message's tool calls ends, or 0 if it has none."""
        reasons = any(message.get(key) for key in _REASONING)
        if reasons and not self._template.mentions(*_REASONING):
            raise self._lost(f"leaves out the reasoning of message {number + 1:,}")
        end = 0
        for call in message.get("tool_calls") or ():
            function = call.get("function", call) if isinstance(call, dict) else None
            name = function.get("name") if isinstance(function, dict) else None
            if not isinstance(name, str):
                raise Fault(f"a tool call must have a name, found {show(call)}. Mend it.")
            at = text.find(name, end or start, bound)
            if at < 0 or not self._template.mentions("tool_calls"):
                raise self._lost(f"leaves out the call of {show(name)} in message {number + 1:,}")
            end = at + len(name)
        return end

    def _start(
        self, chat: Conversation, number: int, text: str, before: _Piece | None, content: int
    ) -> int:
        """``content`` is where the turn's first text begins, or -1 if that is not known."""
        if content >= 0 and not (self._template.prompts and number):
            return content
        at, header = before.stop if before else 0, self._header(chat, number, before)
        if text.startswith(header, at):
            return at + len(header) if content < 0 else min(content, at + len(header))
        return content if content >= 0 else at + _common(header, text, at)

    def _header(self, chat: Conversation, number: int, before: _Piece | None) -> str:
        """What the template puts between the text before a turn and the model's first token."""
        key, last = None, chat.messages[number - 1]
        if before is not None and before.message == number - 1 and last.keys() == _PLAIN:
            after = None if before.part is None else repr(last["content"][before.part + 1 :])
            key = last["role"], before.text[len(before.text.rstrip()) :], after, chat.tools is None
        if key is None or (header := self._headers.get(key)) is None:
            marked = _marked(chat.messages[:number], [before] if before else [])
            header = _MARK.split(self._template.one(marked, chat.tools, True))[-1] if number else ""
            if key is not None and len(self._headers) < 4096:
                self._headers[key] = header
        return header

    def _stop(self, chat: Conversation, number: int, text: str, at: int, bound: int) -> int:
        if end := self._template.ends.search(text, at, bound):
            return end.end()
        # There is no such token, so it ends with what would follow it as the last turn too.
        closed = self._template.one(chat.messages[: number + 1], chat.tools)
        anchor = text[max(0, at - _SURE) : at]
        while anchor and anchor not in closed:
            anchor = anchor[1:]
        tail = closed.rpartition(anchor)[2] if anchor else ""
        tail = tail[: _common(tail, text, at)]
        return at + len(tail.rstrip() or tail)


def _common(expected: str, text: str, at: int) -> int:
    """How far a text goes on as expected, short of any tag or word in which the two part."""
    same = expected[
        : [*map(operator.eq, expected, text[at : at + len(expected)]), False].index(False)
    ]
    return len(same if same == expected else re.sub(r"(<[^<>\s]*|\w+)\Z", "", same))


def _marked(messages: list[Message], pieces: list[_Piece]) -> list[Message]:
    """A mark goes before any trailing space, so that a template trims that as it would have."""
    marked = list(messages)
    for number, piece in enumerate(pieces):
        message, bare = marked[piece.message], piece.text.rstrip()
        content: Any = f"{bare}\ufdd1{number}\ufdd2{piece.text[len(bare) :]}"
        if piece.part is not None:
            text, content = content, list(message["content"])
            content[piece.part] = {"type": "text", "text": text}
        marked[piece.message] = message | {"content": content}
    return marked
