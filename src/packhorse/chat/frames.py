"""Rendering the many records that differ from an earlier one only in their texts.

Reading a record and finding what is learned in it cost several times what its template does. Both
depend only on the record's *shape*: its roles, the space around its texts, and which of those are the
same. So they are done once for a shape, which gives a *frame*: the rendering with a hole for each
text. The template still runs on every chat, since it may look into a text, and a chat whose rendering
is not its frame filled in goes the usual way.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice, repeat
from operator import add
from typing import Any, TypeAlias

from packhorse.chat.contents import Message, is_text_message
from packhorse.chat.fields import FieldColumns
from packhorse.chat.records import Conversation
from packhorse.chat.spans import Span
from packhorse.chat.template import ChatTemplate
from packhorse.errors import Fault

Rendering: TypeAlias = tuple[str, tuple[Span, ...]]
"""The text of a conversation, and the spans in it that are learned."""
_Shape: TypeAlias = tuple[Any, ...]
_Texts: TypeAlias = list[tuple[str, ...]]
"""For each text of a shape, what several records have there."""

_FIELDS = {"messages", "history", "system", "prompt", "input", "completion", "chosen", "rejected"}
_TEXT_KEYS: dict[tuple[str, ...], int] = {
    ("role", "content"): 1,
    ("content", "role"): 0,
    ("from", "value"): 1,
}
"""The keys that a message may have, and which of them is that of its text."""
_MEDIA_TAG = re.compile("<(?:image|img|audio|video)>")
_NO_CHARACTER = re.compile("[\ud800-\udfff\ufdd0-\ufdd4]")
_HOLE = re.compile("\ufdd3([0-9]+)\ufdd4")
_MOST_SHAPES = 1024


@dataclass(slots=True)
class _Frame:
    """One conversation of a shape. The texts of its ``turns``, and its own, are split at the holes.

    ``holes`` says which text goes into each hole. A span has, for its start and for its stop, how many
    holes and how many other characters come before it.
    """

    turns: list[tuple[str, list[str]]]
    text: list[str]
    holes: list[int]
    spans: list[tuple[int, int, int, int]]

    def chats(self, texts: _Texts) -> Iterable[list[Message]]:
        turns = [
            [{"role": role, "content": content} for content in _filled(text, texts)]
            for role, text in self.turns
        ]
        return map(list, zip(*turns, strict=True))

    def fill(self, texts: _Texts) -> list[Rendering]:
        sizes = [[0] * len(texts[0])]
        for hole in self.holes:
            sizes.append(list(map(add, sizes[-1], map(len, texts[hole]))))
        spans = [
            zip(map(add, sizes[a], repeat(start)), map(add, sizes[b], repeat(stop)), strict=True)
            for a, start, b, stop in self.spans
        ]
        learned = zip(*spans, strict=True) if spans else repeat(())
        return list(zip(_filled(self.text, texts), learned, strict=False))


class Frames:
    """The frames of the records that have some ``fields``.

    ``read`` gives a record's conversations as the template takes them, or none if it is not ordinary.
    """

    def __init__(
        self,
        template: ChatTemplate,
        fields: FieldColumns,
        everything: bool,
        read: Callable[[dict[str, Any]], list[Conversation]],
    ) -> None:
        self._template, self._everything, self._read = template, everything, read
        self._usable = fields.keys() <= _FIELDS
        self._joins = "input" in fields
        self._frames: dict[_Shape, list[_Frame]] = {}

    def render(self, records: Sequence[dict[str, Any]]) -> list[Sequence[Rendering] | None]:
        """Return the renderings of each record that fits its frames, and None for the others."""
        results: list[Sequence[Rendering] | None] = [None] * len(records)
        if not any(self._frames.values()):
            return results
        groups: dict[_Shape, dict[int, list[str]]] = {}
        for at, (shape, own) in enumerate(map(self._shape_of, records)):
            groups.setdefault(shape, {})[at] = own
        found = [
            (rows, frames, list(zip(*rows.values(), strict=True)))
            for shape, rows in groups.items()
            if (frames := self._frames.get(shape))
        ]
        chats = list(chain.from_iterable(f.chats(t) for _, frames, t in found for f in frames))
        try:
            rendered = iter(self._template.render_texts(chats) if chats else ())
        except Fault:
            return results
        for rows, frames, texts in found:
            sides = [frame.fill(texts) for frame in frames]
            for at, filled in zip(rows, zip(*sides, strict=True), strict=True):
                results[at] = filled
            for side in sides:
                for at, (text, _), real in zip(
                    rows, side, islice(rendered, len(rows)), strict=True
                ):
                    if text != real:
                        results[at] = None
        return results

    def learn(self, record: dict[str, Any], renderings: list[Rendering]) -> None:
        """Make the frames of a record's shape, if it is new, from what the usual way has made of it."""
        if not self._usable or len(self._frames) >= _MOST_SHAPES:
            return
        shape, texts = self._shape_of(record)
        if not texts or shape in self._frames:
            return
        frames: list[_Frame | None] = []
        try:
            chats = self._read(_with_holes(record, texts))
            if len(chats) == len(renderings):
                frames = [
                    self._frame_of(c, texts, r) for c, r in zip(chats, renderings, strict=True)
                ]
        except Fault:
            pass
        self._frames[shape] = [] if None in frames else list(filter(None, frames))

    def _shape_of(self, record: dict[str, Any]) -> tuple[_Shape, list[str]]:
        """Return a record's shape, or () if it has none, and its texts, stripped."""
        shape: list[Any] = []
        given = []
        for value in record.values():
            if type(value) is str and value:
                shape.append(str)
                given.append(value)
            elif type(value) is list and not self._joins:  # A joined text may equal a message.
                shape.append(len(value))
                for message in value:
                    if type(message) is not dict or (keys := tuple(message)) not in _TEXT_KEYS:
                        return (), []
                    at = _TEXT_KEYS[keys]
                    text, role = message[keys[at]], message[keys[1 - at]]
                    if type(text) is not str or type(role) is not str:
                        return (), []
                    shape += keys, role
                    given.append(text)
            elif value is None or type(value) is str:
                shape.append(value)
            else:
                return (), []
        texts = list(map(str.strip, given))
        whole = "\0".join(texts)
        if (
            "" in texts
            or self._template.specials.search(whole)
            or ("<" in whole and _MEDIA_TAG.search(whole))
            or (not whole.isascii() and _NO_CHARACTER.search(whole))
            or (self._template.plain and self._template.eos in whole)
        ):
            return (), []
        if texts != given:
            shape += [text.partition(bare)[::2] for text, bare in zip(given, texts, strict=True)]
        return (tuple(shape), *map(texts.index, texts)), texts

    def _frame_of(self, chat: Conversation, texts: list[str], known: Rendering) -> _Frame | None:
        """Return the frame of a chat with holes, if with ``texts`` it gives what is known."""
        if not chat.messages:
            return None
        if any(not is_text_message(m) or tuple(m) != ("role", "content") for m in chat.messages):
            return None
        text = self._template.render(chat.messages, None)
        pieces = _HOLE.split(text)
        holes, sizes = list(map(int, pieces[1::2])), list(map(len, pieces[::2]))
        turns = [(message["role"], _HOLE.split(message["content"])) for message in chat.messages]
        if any(hole >= len(texts) for hole in holes):
            return None
        if not {int(n) for m in chat.messages for n in _HOLE.findall(m["content"])} <= set(holes):
            return None
        filled = [0, *accumulate(len(texts[hole]) for hole in holes)]
        fixed = [0, *accumulate(sizes)]

        def place(at: int) -> tuple[int, int]:
            before = next(n for n in range(len(sizes)) if at <= filled[n] + fixed[n + 1])
            # Within a text, a place is the same in no other chat.
            return before, at - filled[before] if at >= filled[before] + fixed[before] else -1

        frame = _Frame(turns, pieces, holes, [])
        if frame.fill(list(zip(texts)))[0][0] != known[0]:
            return None
        frame.spans = [(*place(start), *place(stop)) for start, stop in known[1]]
        # Where no token closes a turn, its end is looked for by way of its text.
        ends = {found.end() for found in self._template.ends.finditer(known[0])}
        closed = self._everything or all(stop in ends for _, stop in known[1])
        return frame if closed and all(min(span) >= 0 for span in frame.spans) else None


def _with_holes(record: dict[str, Any], texts: list[str]) -> dict[str, Any]:
    """Return a record that has a shape, with a numbered hole in place of each of its texts."""

    def hole(text: str) -> str:
        return text.replace(text.strip(), f"\ufdd3{texts.index(text.strip())}\ufdd4", 1)

    def in_message(message: Message) -> Message:
        key = tuple(message)[_TEXT_KEYS[tuple(message)]]
        return message | {key: hole(message[key])}

    return {
        name: value and (hole(value) if type(value) is str else list(map(in_message, value)))
        for name, value in record.items()
    }


def _filled(pieces: list[str], texts: _Texts) -> Iterable[str]:
    """Join, for each record, the pieces of a text that was split at its holes."""
    parts = [
        texts[int(piece)] if at % 2 else repeat(piece, len(texts[0]))
        for at, piece in enumerate(pieces)
    ]
    return map("".join, zip(*parts, strict=True))
