"""Added tokens that gigatoken finds in other places than ``tokenizers`` does.

``tokenizers`` looks for some added tokens in the text as it is, and for those marked ``normalized``
in what is left, once that is normalized. gigatoken looks for all of them at once, both before and
after it normalizes. Few texts show the difference, so it is worked out from the tokens themselves.
"""

import unicodedata
from collections.abc import Container
from dataclasses import dataclass
from string import ascii_letters

from packhorse.text.spec import Spec, stages

_MADE_BY_NFC = set("K;`")
"""The characters of ASCII that NFC makes of others, such as the Kelvin sign."""
_TAKE_MARKS = (*ascii_letters, "<", "=", ">")


@dataclass(frozen=True)
class Hazards:
    """Which documents gigatoken must not be given: all, or those that NFC may change."""

    always: bool
    unnormalized: bool

    def __bool__(self) -> bool:
        return self.always or self.unnormalized


def hazards_of(spec: Spec, spoken: Container[str]) -> Hazards:
    """The hazards of the added tokens whose spellings are in ``spoken``, which a text may hold."""
    tokens = [token for token in spec.get("added_tokens") or () if token["content"] in spoken]
    early = [token for token in tokens if not token.get("normalized")]
    late = [token["content"] for token in tokens if token.get("normalized")]
    composes = any(stage["type"] == "NFC" for stage in stages(spec, "normalizer"))
    decomposed = not all(unicodedata.is_normalized("NFC", text) for text in late)
    made = any(not t["content"].isascii() or _MADE_BY_NFC & set(t["content"]) for t in tokens)
    unmade = any(text.endswith(_TAKE_MARKS) for text in late)
    # Where one token takes the white space beside it, the two differ on what is left for another.
    strips = any(token.get("lstrip") or token.get("rstrip") for token in tokens)
    spaced = any(token["content"] != token["content"].strip() for token in tokens)
    return Hazards(
        always=_overlap(early, late) or (strips and spaced) or (composes and decomposed),
        unnormalized=composes and (made or unmade),
    )


def _overlap(early: list[Spec], late: list[str]) -> bool:
    """Whether a token of the second search may begin first, and reach into one of the first."""
    whole = {token["content"] for token in early}
    beginnings = {text[:stop] for text in whole for stop in range(1, len(text))}
    return bool(early) and any(
        any(text[start:] in beginnings for start in range(1, len(text)))
        or any(text[a:b] in whole for b in range(len(text) + 1) for a in range(b))
        for text in late
    )


def may_change(character: str) -> bool:
    """Whether NFC may replace a character, or join it to the one before."""
    kind = unicodedata.category(character)
    joins = kind[0] == "M" or kind == "Cn" or "\u1160" <= character <= "\u11ff"  # Hangul's jamo.
    return joins or not unicodedata.is_normalized("NFC", character)
