"""Putting one or two texts into a tokenizer's template, and cutting them as the tokenizer does."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from packhorse.util.arrays import Ints, Ragged, id_type, offsets_of, runs

FIRST, SECOND = -1, -2
Template: TypeAlias = tuple[tuple[int, int], ...]
"""The parts of a row, each with its token type. A part is a token's id, ``FIRST`` or ``SECOND``."""
TRUNCATIONS = ("longest_first", "only_first", "only_second")
_MARK = 2**31


class InputRules(msgspec.Struct, frozen=True):
    """How a tokenizer makes a model's inputs of the ids of its texts. It is kept in the cache."""

    single: Template
    pair: Template
    has_types: bool
    """Whether its model takes ``token_type_ids``."""
    cuts_left: bool
    has_languages: bool = False
    """Whether it marks each text with a language, so that targets get other tokens than inputs."""


def rules_of(backend: Any, input_names: Sequence[str] | None, side: str | None) -> InputRules:
    """Return the rules of a ``tokenizers.Tokenizer``, given what Transformers' settings add to it."""
    import tokenizers

    marker = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": _MARK, "b": _MARK + 1}, "a"))
    if backend.post_processor is not None:
        marker.post_processor = backend.post_processor
    marks = {_MARK: FIRST, _MARK + 1: SECOND}
    single, pair = (
        tuple((marks.get(id, id), kind) for id, kind in zip(each.ids, each.type_ids, strict=True))
        for each in (marker.encode("a"), marker.encode("a", "b"))
    )
    typed = any(kind for id, kind in pair if id >= 0)
    has_types = typed if input_names is None else "token_type_ids" in input_names
    return InputRules(single, pair, has_types, side == "left")


def rules_of_object(tokenizer: Any, backend: Any) -> InputRules:
    """Return the rules of a tokenizer object, which may be its own backend."""
    side = getattr(tokenizer, "truncation_side", (backend.truncation or {}).get("direction"))
    rules = rules_of(backend, getattr(tokenizer, "model_input_names", None), side)
    return msgspec.structs.replace(rules, has_languages=hasattr(tokenizer, "tgt_lang"))


def template_of(*parts: Sequence[int]) -> Template:
    """Return the template of some runs of parts, of which the first has the type 0, and so on."""
    return tuple((id, kind) for kind, ids in enumerate(parts) for id in ids)


def special_count(template: Template) -> int:
    """Count the tokens that a template adds."""
    return sum(id >= 0 for id, _ in template)


def truncated_lengths(lengths: list[Ints], room: int, truncation: str) -> list[Ints]:
    """Return how many tokens each text keeps, where a row's texts may have ``room`` together.

    A rule that cuts only one side may leave it none or fewer, which is for the caller to refuse.

    >>> sides = [np.array([9, 2, 9]), np.array([2, 3, 9])]
    >>> [side.tolist() for side in truncated_lengths(sides, 7, "longest_first")]
    [[5, 2, 3], [2, 3, 4]]
    """
    if len(lengths) == 1:
        return [np.minimum(lengths[0], room)]
    first, second = lengths
    if truncation == "only_first":
        return [np.minimum(first, room - second), second]
    if truncation == "only_second":
        return [first, np.minimum(second, room - first)]
    # Where both are cut, an odd token goes to the longer, and among equals to the second.
    shorter = np.minimum(np.minimum(first, second), room // 2)
    longer = np.minimum(np.maximum(first, second), room - shorter)
    over, swapped = first + second > room, first > second
    return [
        np.where(over, np.where(swapped, longer, shorter), first),
        np.where(over, np.where(swapped, shorter, longer), second),
    ]


class Layout(NamedTuple):
    """The place of each part of a template in each row, from which the rows' columns are made."""

    template: Template
    starts: Ints
    """For each row and part, where it begins among the template's ids and the texts', end to end."""
    lengths: Ints

    @classmethod
    def of(cls, template: Template, texts: list[Ragged], kept: list[Ints], left: bool) -> "Layout":
        """Lay out texts that keep so many tokens: their first, or with ``left`` their last."""
        starts = np.tile(np.arange(len(template)), (len(kept[0]), 1))
        lengths = np.ones_like(starts)
        bases = offsets_of(np.array([len(template), *(len(text.values) for text in texts)]))[1:]
        for at, (id, _) in enumerate(template):
            if id < 0:
                offsets, lengths[:, at] = texts[~id].offsets, kept[~id]
                starts[:, at] = bases[~id] + (offsets[1:] - kept[~id] if left else offsets[:-1])
        return cls(template, starts, lengths)

    def ids(self, texts: list[Ragged], vocabulary_size: int | None) -> Ragged:
        """Return the token ids of the rows."""
        own = np.array([max(id, 0) for id, _ in self.template])
        pool = [own, *(text.values for text in texts)]
        largest = max((vocabulary_size or 1) - 1, *(int(each.max(initial=0)) for each in pool))
        return self._gather(np.concatenate(pool, dtype=id_type(largest), casting="unsafe"))

    def aligned(self, values: Ints, fill: int) -> Ragged:
        """Return a value for each token of single texts, with ``fill`` for the template's tokens."""
        return self._gather(np.concatenate([np.full(len(self.template), fill), values]))

    def types(self) -> Ragged:
        """Return the token types of the rows."""
        kinds = np.tile(np.array([kind for _, kind in self.template], np.uint8), len(self.lengths))
        return Ragged(np.repeat(kinds, self.lengths.ravel()), offsets_of(self.lengths.sum(1)))

    def _gather(self, pool: Any) -> Ragged:
        values = pool[runs(self.starts.ravel(), self.lengths.ravel())]
        return Ragged(values, offsets_of(self.lengths.sum(1)))
