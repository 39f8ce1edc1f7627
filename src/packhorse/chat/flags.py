"""The flags by which a record, a message or a part of one says whether it is learned, and how much."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from packhorse.chat.contents import REASONING, Message, UnlearnableFault, content_of
from packhorse.chat.fields import check_spelling
from packhorse.messages import show

TextParts: TypeAlias = list[tuple[str, float]]
"""A text in parts, each with its weight within its message, which is 0 if it is not learned."""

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
_MOST = 1e12
"""The product of three such weights is still a float32."""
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
    the key that ``fields`` names for a message's weight, if any. A weight other than 0 and 1 stays
    as it is with ``weights``, counts as 1 with ``drop_weights``, and is otherwise refused.
    """

    usual: bool
    named: str | None
    drop_weights: bool
    weights: bool
    generation: bool

    def weight_of(self, key: str, value: Any, field: str) -> float | None:
        """Return the weight that a flag's value stands for, or None if it is missing."""
        value = value.item() if getattr(value, "size", None) == 1 else value
        try:
            weight = float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
        except (TypeError, ValueError, OverflowError):
            weight = -1
        if value is None or weight != weight:
            return None
        if weight in (0, 1) or (self.weights and 0 < weight <= _MOST):
            return abs(weight)
        if weight > 0 and self.drop_weights:
            return 1
        rule, remedy = (
            f"a token is either learned or not, so {show(key)} must be 0 or 1",
            "Mend it.",
        )
        if self.weights:
            rule = f"{show(key)} must be a number from 0 to {_MOST:g}"
        elif weight > 0:
            remedy = "To get a weight for each token, pass weights=True. " * (not self.generation)
            remedy += "To learn it as if it were 1, pass drop_weights=True."
        raise UnlearnableFault(
            f"{rule}, found {show(value)}. {remedy} If it is not meant for the labels, pass "
            f'fields={{"{field}": None}}.'
        )

    def _flag_of(self, item: Any, role: str) -> float | None:
        """Return the weight of a message or a part, if it has flags. Several are multiplied."""
        if not isinstance(item, Mapping):
            return None
        if self.usual and item.get("label") is False:  # Other labels say nothing of learning.
            return 0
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
            if (flag := self.weight_of(key, item[key], "weight")) is not None:
                found.append(float(not flag) if self.usual and key == "masked" else flag)
                if not found[-1]:
                    break
        return math.prod(found) if found else None

    def take(self, turn: Message, default: bool) -> tuple[float, dict[str, TextParts]]:
        """Remove a message's flags. Return its weight, and its texts whose parts have their own."""
        message_flag = self._flag_of(turn, turn["role"])
        texts: dict[str, TextParts] = {}
        default = default if message_flag is None else message_flag > 0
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
        if message_flag == 0 or not learned:
            return 0, {}
        uneven = {key: parts for key, parts in texts.items() if any(f != 1 for t, f in parts if t)}
        return message_flag or 1, uneven

    def _ranges(self, name: str, ranges: Any, text: Any) -> TextParts:
        """Cut a text into parts by Axolotl's ranges, of which only those that say so are learned.

        An ``end_offset`` is that of the last character.
        """
        parts: TextParts = []
        at = 0
        try:
            for each in sorted(ranges, key=lambda each: each["begin_offset"]):
                begin, end = each["begin_offset"], each["end_offset"] + 1
                if not (at <= begin < end and isinstance(text, str) and begin < len(text)):
                    raise ValueError
                flag = self.weight_of("train", each["train"], "weight") or 0
                if (
                    self.weights
                    and (scale := self.weight_of("weight", each.get("weight"), "weight"))
                    is not None
                ):
                    flag *= scale
                parts += [(text[at:begin], False), (text[begin:end], flag)]
                at = end
        except (TypeError, KeyError, ValueError):
            raise UnlearnableFault(
                f"{show(name)} must list ranges of a text that do not overlap, each with "
                f'"begin_offset", "end_offset" and "train", found {show(ranges)}. Mend it.'
            ) from None
        return [*parts, (text[at:], False)]
