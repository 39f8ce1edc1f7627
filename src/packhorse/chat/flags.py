"""The flags by which a record, a message or a part of one says whether it is to be learned."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from packhorse.chat.contents import REASONING, Message, UnlearnableFault, content_of
from packhorse.chat.fields import check_spelling
from packhorse.messages import show

TextParts: TypeAlias = list[tuple[str, bool]]
"""A text in parts, each with whether it is learned."""

FIRST_KEYS = frozenset({"weight", "train", "loss"})
"""The flags that the first version of the rules knew."""
_OF_ANSWERS = ("loss", "loss_scale")
"""These are from ms-swift, which reads them only in the assistant's messages."""
_WEIGHTS = (
    *("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "masked", "mask"),
    *("weight", "loss_scale", "loss_weight"),
)
"""Switches come before scales, as the scale of a message that is switched off does not matter."""
_DETAILS = {
    "train_detail": ("content",),
    "training_detail": ("content",),
    "reasoning_training_detail": REASONING,
}
"""Axolotl's lists of ranges of characters, and the keys that may hold their text."""
KEYS = frozenset({*_WEIGHTS, *_DETAILS})
_NO_FLAGS = frozenset(
    {"role", "content", "type", "text", "name", "tool_calls", *REASONING, *_DETAILS}
)
_BAD = {"false", "0", "0.0", "-1", "-1.0", "undesirable", "rejected"}


def check_label(name: str, value: Any) -> None:
    """Refuse an answer that a record's label calls bad, or a step of which it does."""
    steps = isinstance(value, list | tuple) and any(each is False for each in value)
    if steps or str(value).strip().lower() in _BAD:
        good = f"all(row[{show(name)}])" if steps else f"row[{show(name)}] != {show(value)}"
        raise UnlearnableFault(
            f"its {show(name)} is {show(value)}, which marks a bad answer in data for KTO. If the "
            'column is a class, or your own loss reads it, pass fields={"label": None}. If it does '
            f"mark bad answers, keep the good ones, with .filter(lambda row: {good}) before .chat()."
        )


@dataclass(frozen=True)
class FlagReader:
    """Reads the flags that say whether a message, or a part of one, is learned.

    With ``usual``, all the keys that other tools use are read. Otherwise only ``named`` is, which is
    the key that ``fields`` names for a message's weight, if any.
    """

    usual: bool
    named: str | None
    drop_weights: bool

    def is_learned(self, key: str, value: Any, field: str) -> bool | None:
        """Return whether a weight lets something be learned, or None if it is missing."""
        value = value.item() if getattr(value, "size", None) == 1 else value
        try:
            weight = float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
        except (TypeError, ValueError, OverflowError):
            weight = -1
        if value is None or weight != weight:
            return None
        if weight in (0, 1) or (weight > 0 and self.drop_weights):
            return weight > 0
        remedy = "Mend it."
        if weight > 0:
            remedy = "To learn it as if it were 1, pass drop_weights=True."
        raise UnlearnableFault(
            f"a token is either learned or not, so {show(key)} must be 0 or 1, found {show(value)}. "
            f'{remedy} If it is not meant for the labels, pass fields={{"{field}": None}}.'
        )

    def _flag_of(self, item: Any, role: str) -> bool | None:
        """Return the flag of a message or a part, if any. Of several, one that is off decides."""
        if not isinstance(item, Mapping):
            return None
        if self.usual and item.get("label") is False:  # Other labels say nothing of learning.
            return False
        if self.named and self.named not in item:
            check_spelling(self.named, tuple(item.keys() - _NO_FLAGS))
        found = []
        for key in _WEIGHTS if self.usual else filter(None, [self.named]):
            if item.get(key) is None or (self.usual and key in _OF_ANSWERS and role != "assistant"):
                continue
            if self.usual and key == "mask":
                raise UnlearnableFault(
                    'a message has a "mask", which some tools set to learn it and others to hide it. '
                    'If 1 means to learn it, pass fields={"weight": "mask"}; if not, rename it to '
                    '"masked" with .map().'
                )
            if (flag := self.is_learned(key, item[key], "weight")) is not None:
                found.append(flag != (self.usual and key == "masked"))
                if not found[-1]:
                    break
        return all(found) if found else None

    def take(self, turn: Message, default: bool) -> tuple[bool, dict[str, TextParts]]:
        """Remove a message's flags. Return whether it is learned, and its texts that are so in part."""
        message_flag, texts = self._flag_of(turn, turn["role"]), {}
        default = default if message_flag is None else message_flag
        for key in ("content", *REASONING):
            if isinstance(given := turn.get(key), list | tuple):
                flags = [self._flag_of(part, turn["role"]) for part in given]
                texts[key] = [
                    (part.get("text", ""), default if flag is None else flag)
                    for part, flag in zip(content_of(given, turn["role"]), flags, strict=True)
                ]
            elif isinstance(given, str):
                texts[key] = [(given, default)]
        for name, keys in _DETAILS.items():
            if turn.get(name) is not None and len(turn[name]) and (self.usual or self.named):
                key = next((key for key in keys if key in texts), keys[0])
                texts[key] = self._ranges(name, turn[name], turn.get(key))
        for key in [key for key in turn if key in KEYS or key == self.named]:
            del turn[key]
        part_flags = [flag for parts in texts.values() for text, flag in parts if text.strip()]
        learned = any(part_flags) or (default and (not part_flags or "tool_calls" in turn))
        if message_flag is False or not learned:
            return False, {}
        return True, {k: parts for k, parts in texts.items() if not all(f for t, f in parts if t)}

    def _ranges(self, name: str, ranges: Any, text: Any) -> TextParts:
        """Cut a text into parts by Axolotl's ranges, of which only those that say so are learned.

        An ``end_offset`` is that of the last character.
        """
        parts, at = [], 0
        try:
            for each in sorted(ranges, key=lambda each: each["begin_offset"]):
                begin, end = each["begin_offset"], each["end_offset"] + 1
                if not (at <= begin < end and isinstance(text, str) and begin < len(text)):
                    raise ValueError
                flag = bool(self.is_learned("train", each["train"], "weight"))
                parts += [(text[at:begin], False), (text[begin:end], flag)]
                at = end
        except (TypeError, KeyError, ValueError):
            raise UnlearnableFault(
                f"{show(name)} must list ranges of a text that do not overlap, each with "
                f'"begin_offset", "end_offset" and "train", found {show(ranges)}. Mend it.'
            ) from None
        return [*parts, (text[at:], False)]
