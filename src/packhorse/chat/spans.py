"""Finding which characters of a rendered conversation are the assistant's.

Every text and tool call is found in the final rendering: by searching, if it is long and is there
once, and else by rendering again with a mark after it. A turn begins where the template's own prompt
for it would end, counted from the text before it, and ends with its end-of-turn token. So nothing
depends on earlier turns being rendered the same way once later ones follow.
"""

import operator
import re
from dataclasses import dataclass
from typing import Any

from packhorse.chat.contents import REASONING, Message, UnlearnableFault
from packhorse.chat.flags import TextParts
from packhorse.chat.records import Conversation
from packhorse.chat.template import ChatTemplate
from packhorse.errors import Fault
from packhorse.messages import show

_MARK = re.compile("\ufdd1([0-9]+)\ufdd2")  # Unicode keeps these from ever being characters.
_TAGS = re.compile(r"</?\w+>|\n")
_SEARCH_LENGTH = 16
_STOP = operator.attrgetter("stop")
_WEIGHT = operator.itemgetter(1)
_PLAIN = {"role", "content"}

Span = tuple[int, int]
Weighted = tuple[Span, float]


@dataclass(slots=True, eq=False)
class _MessageText:
    """A text of a message, or the name in a tool ``call``, with its place in the rendering.

    ``start`` is -1 if it is not there as given.
    """

    message: int
    part: int | None
    text: str
    call: bool = False
    start: int = -1
    stop: int = -1


class SpanFinder:
    """Finds the spans of a rendered conversation that are learned.

    It remembers how turns begin, which costs a rendering to learn.
    """

    def __init__(self, template: ChatTemplate, everything: bool, generation: bool) -> None:
        self._template, self._everything, self._generation = template, everything, generation
        self._headers: dict[Any, str] = {}

    def _render(self, chat: Conversation, messages: list[Message], prompt: bool = False) -> str:
        return self._template.render(messages, chat.tools, prompt, **chat.variables)

    def closing(self, chat: Conversation, text: str) -> str:
        """Return the token that must follow a rendering, if the model stops at a turn's opener."""
        template = self._template
        if not (template.opener and chat.learned[-1] and chat.messages[-1]["role"] == "assistant"):
            return ""
        if "tool_calls" not in chat.messages[-1]:
            return template.opener
        longer = self._render(chat, [*chat.messages, {"role": "tool", "content": "Tt1"}])
        opener = template.specials.match(longer.removeprefix(text.rstrip()).lstrip())
        return opener[0] if opener and longer.startswith(text.rstrip()) else template.opener

    def spans(self, chat: Conversation, text: str) -> tuple[list[Span], list[Weighted]]:
        """Return the spans that are learned, and those to which flags give a weight other than 1.

        Where the latter share a token, the last decides: a part beats its message, and a lesser weight
        beats a greater. A turn that the rendering lacks is a fault, whether learned or not.
        """
        pieces, spans = self._locate_texts(chat, text), []
        whole: list[Weighted] = []
        parts: list[Weighted] = []
        flagged = chat.excluded.keys() | chat.weights.keys()
        turns: dict[int, list[_MessageText]] = {}
        for piece in pieces:
            if chat.learned[piece.message] or piece.message in flagged:
                turns.setdefault(piece.message, []).append(piece)
        for number, turn_texts in turns.items():
            message, first = chat.messages[number], pieces.index(turn_texts[0])
            before = pieces[first - 1] if first else None
            turn_texts.sort(key=_STOP)
            if chat.learned[number] and not _thoughts_shown(message, turn_texts, text):
                raise self._reasoning_fault(number, number == max(turns))
            at = turn_texts[-1].stop
            if message["role"] == "assistant":
                later = [p.start if p.start >= at else p.stop for p in pieces if p.stop > at]
                content = -1 if turn_texts[0].call else turn_texts[0].start
                start = self._turn_start(chat, number, text, before, content)
                stop = self._turn_stop(chat, number, text, at, min(later, default=len(text)))
                if stop == at and number == len(chat.messages) - 1 and not self._everything:
                    raise UnlearnableFault(
                        f"the template of {show(self._template.name)} puts nothing after an answer, "
                        "so the model would not learn to stop. Pass a template= that ends each with "
                        "{{ eos_token }}."
                    )
            elif (start := turn_texts[0].start) < 0:
                raise self._fault(f"changes message {number + 1:,}, so its flag can't be followed")
            else:
                end = None if self._template.opener else _end_of_next(self._template.ends, text, at)
                stop = end or at
            if start >= stop or any(start < p.stop <= stop for p in pieces if p.message != number):
                raise self._fault("puts other text into the assistant's turn")
            spans.append((start, stop))
            if (weight := chat.weights.get(number, 1)) != 1:
                whole.append(((start, stop), weight))
            if (excluded := chat.excluded.get(number, {})) is None:
                parts.append(((start, stop), 0))
            elif excluded:
                found = self._weighted_parts(number, excluded, turn_texts, text, (start, stop))
                parts += [(span, weight * share) for span, share in found]
        if flagged:
            whole = sorted(whole, key=_WEIGHT, reverse=True) + sorted(
                parts, key=_WEIGHT, reverse=True
            )
        return ([(0, len(text))] * bool(text) if self._everything else spans), whole

    def _weighted_parts(
        self,
        number: int,
        texts: dict[str, TextParts],
        turn_texts: list[_MessageText],
        text: str,
        turn: Span,
    ) -> list[Weighted]:
        """Return where the parts of a turn are whose weights are not 1, with those.

        They are counted back from the end of their text. Where the template has changed that, as it
        may with thoughts, all that comes before must be learned alike.
        """
        weighted, ends = [], [piece.stop for piece in turn_texts if not piece.call]
        for key, parts in texts.items():
            whole = "".join(each for each, _ in parts)
            if not (bare := whole.strip()):
                continue
            if key == "content":
                end = ends[-1]
            elif (found := text.find(bare, *turn)) >= 0:
                end = found + len(bare)
            else:
                raise self._fault(
                    f"changes the reasoning of message {number + 1:,}, which has flags"
                )
            size = len(whole.rstrip())
            changed = size - _common_prefix(whole[:size][::-1], text[turn[0] : end][::-1])
            shown = size + _common_prefix(whole[size:], text[end : turn[1]])
            at, before = 0, set()
            for each, weight in parts:
                if each[: max(0, changed - at)].strip():
                    before.add(weight)
                first, stop = max(at, changed), min(at + len(each), shown)
                weighted.append(((end - size + first, end - size + stop), weight))
                at += len(each)
            if len(before) > 1:
                raise self._fault(f"changes message {number + 1:,}, so its flags can't be followed")
            weighted += [((turn[0], end - size + changed), weight) for weight in before]
        return [(span, weight) for span, weight in weighted if span[0] < span[1] and weight != 1]

    def _reasoning_fault(self, number: int, last: bool) -> Fault:
        what = f"leaves out the reasoning of message {number + 1:,}"
        if last:
            return self._fault(what)
        return UnlearnableFault(
            f"the template of {show(self._template.name)} {what}, so the model would learn to answer "
            'without it. Pass learn="last", or a template= or template_options= that keep it, or '
            "remove it with .map()."
        )

    def _fault(self, what: str) -> Fault:
        return Fault(
            f"the template of {show(self._template.name)} {what}. Change the record, or pass "
            "another template=."
        )

    def _locate_texts(self, chat: Conversation, text: str) -> list[_MessageText]:
        """Find every text and tool call of a chat in its rendering."""
        if chat.tools and self._without_tools(chat) == text:
            raise Fault(
                f"the template of {show(self._template.name)} leaves out its tools. Pass another "
                'template=, or do without them, with fields={"tools": None}.'
            )
        pieces = [
            piece for n, message in enumerate(chat.messages) for piece in _texts_of(n, message)
        ]
        ambiguous, seen = [], set()
        for piece in pieces:
            bare = piece.text.strip()
            at = text.find(bare) if len(bare) >= _SEARCH_LENGTH and not piece.call else -1
            if at < 0 or at in seen or text.find(bare, at + 1) >= 0:
                ambiguous.append(piece)
            else:
                piece.start, piece.stop = at, at + len(bare)
                seen.add(at)
        if ambiguous:
            self._locate_by_marks(chat, text, ambiguous)
        return pieces

    def _without_tools(self, chat: Conversation) -> str | None:
        try:
            return self._template.render(chat.messages, None, self._generation, **chat.variables)
        except Fault:
            return None

    def _locate_by_marks(self, chat: Conversation, text: str, pieces: list[_MessageText]) -> None:
        """Find texts that a search can't, by rendering the chat again with a mark after each."""
        parts = _MARK.split(
            self._render(chat, _with_marks(chat.messages, pieces), self._generation)
        )
        plain = "".join(parts[::2])
        if plain != text and plain + self.closing(chat, plain) != text:
            raise self._fault("changes the texts in a way that can't be followed")
        at = 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            at += len(before)
            piece = pieces[int(number)]
            if piece.stop < 0:
                bare = piece.text.strip()
                piece.start, piece.stop = at - len(bare) if text.endswith(bare, 0, at) else -1, at
        for piece in (piece for piece in pieces if piece.stop < 0):
            where, role = f"message {piece.message + 1:,}", chat.messages[piece.message]["role"]
            if piece.call:
                raise self._fault(f"leaves out the call of {show(piece.text)} in {where}")
            raise self._fault(f"leaves out {where}, of role {show(role)}")

    def _turn_start(
        self, chat: Conversation, number: int, text: str, before: _MessageText | None, content: int
    ) -> int:
        """Return where a turn begins. ``content`` is where its first text does, or -1 if unknown."""
        if self._template.plain:  # Any space that a completion begins with is learned too.
            return len(chat.messages[0]["content"])
        if content >= 0 and not (self._template.prompts and number):
            return content
        at, header = before.stop if before else 0, self._header(chat, number, before)
        if text.startswith(header, at):
            return at + len(header) if content < 0 else min(content, at + len(header))
        thinks = any(map(chat.messages[number].get, REASONING))
        return content if content >= 0 and not thinks else at + _matching_length(header, text, at)

    def _header(self, chat: Conversation, number: int, before: _MessageText | None) -> str:
        """Return what the template puts between the text before a turn and the model's first token."""
        key, last = None, chat.messages[number - 1]
        if before is not None and before.message == number - 1 and last.keys() == _PLAIN:
            after = None if before.part is None else repr(last["content"][before.part + 1 :])
            key = (
                last["role"],
                before.text[len(before.text.rstrip()) :],
                after,
                chat.tools is None,
                repr(chat.variables),
            )
        if key is None or (header := self._headers.get(key)) is None:
            marked = _with_marks(chat.messages[:number], [before] if before else [])
            rendered = self._render(chat, marked, True) if number else ""
            header = _MARK.sub("", _MARK.split(rendered, 1)[-1])
            if key is not None and len(self._headers) < 4096:
                self._headers[key] = header
        return header

    def _turn_stop(self, chat: Conversation, number: int, text: str, at: int, bound: int) -> int:
        """Return where a turn ends. Its last text ends ``at``, and the next begins at ``bound``."""
        template, following = self._template, chat.messages[number + 1 : number + 2]
        calls = "tool_calls" in chat.messages[number]
        # A call may end with a token of its own, and an empty result is no bound for the search.
        unbounded = calls and following and not _texts_of(0, following[0])
        if not unbounded and (end := template.ends.search(text, at, bound)):
            return end.end()
        # There is no such token, so it ends with what would follow it as the last turn too.
        closed = self._render(chat, chat.messages[: number + 1])
        anchor = text[max(0, at - _SEARCH_LENGTH) : at]
        while anchor and anchor not in closed:
            anchor = anchor[1:]
        tail = closed.rpartition(anchor)[2] if anchor else ""
        kept = tail[: _matching_length(tail, text, at)]
        stop = at + len(kept.rstrip() or kept)
        # If that is no token, or is another one here, the model stops at the token that comes next.
        ended = any(m.end() == stop for m in template.specials.finditer(text, at, stop))
        opens = (
            template.opener or template.specials.search(tail, len(kept)) or (calls and not ended)
        )
        if opens and not any(m["role"] in ("assistant", "system", "developer") for m in following):
            return _end_of_next(template.specials, text, stop) or stop
        return stop


def _end_of_next(tokens: re.Pattern[str], text: str, at: int) -> int | None:
    """Return the end of one of some tokens, if nothing but space is between a place and it."""
    found = tokens.search(text, at)
    return found.end() if found and not text[at : found.start()].strip() else None


def _texts_of(number: int, message: Message) -> list[_MessageText]:
    content = message.get("content", "")
    if type(content) is str and "tool_calls" not in message:
        return [_MessageText(number, None, content)] if content and not content.isspace() else []
    if type(content) is str:
        pieces = [_MessageText(number, None, content)]
    else:
        pieces = [_MessageText(number, at, part.get("text", "")) for at, part in enumerate(content)]
    for at, call in enumerate(message.get("tool_calls", ())):
        pieces.append(_MessageText(number, at, call.get("function", call)["name"], call=True))
    return [piece for piece in pieces if piece.text and not piece.text.isspace()]


def _thoughts_shown(message: Message, turn_texts: list[_MessageText], text: str) -> bool:
    """Return whether a message's reasoning is rendered, be that a field or between tags in a text."""
    thoughts = [piece.text for piece in turn_texts if piece.start < 0 and not piece.call]
    if message.keys() != _PLAIN:
        thoughts += [str(message[key]) for key in REASONING if key in message]
    return not thoughts or all(line.strip() in text for t in thoughts for line in _TAGS.split(t))


def _common_prefix(one: str, other: str) -> int:
    """Count the characters that two texts begin with in common."""
    return [*map(operator.eq, one, other), False].index(False)


def _matching_length(expected: str, text: str, at: int) -> int:
    """Return how far a text goes on as expected, short of any tag or word in which the two part."""
    same = expected[: _common_prefix(expected, text[at : at + len(expected)])]
    return len(same if same == expected else re.sub(r"(<[^<>\s]*|\w+)\Z", "", same))


def _with_marks(messages: list[Message], pieces: list[_MessageText]) -> list[Message]:
    """Return the messages with a numbered mark after each of some texts.

    A mark goes before any trailing space, so that a template trims that as it would have.
    """
    marked = list(messages)
    for number, piece in enumerate(pieces):
        message, bare = marked[piece.message], piece.text.rstrip()
        key = "tool_calls" if piece.call else "content"
        value: Any = f"{bare}\ufdd1{number}\ufdd2{piece.text[len(bare) :]}"
        if piece.part is not None:
            text, value = value, list(message[key])
            part = value[piece.part]
            if not piece.call:
                value[piece.part] = {"type": "text", "text": text}
            elif "function" in part:
                value[piece.part] = part | {"function": part["function"] | {"name": text}}
            else:
                value[piece.part] = part | {"name": text}
        marked[piece.message] = message | {key: value}
    return marked
