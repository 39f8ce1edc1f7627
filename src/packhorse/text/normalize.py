"""Normalizing text, so that what reads as one word has one spelling."""

import functools
import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal, TypeAlias

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.util import checks

Form: TypeAlias = Literal["NFC", "NFD", "NFKC", "NFKD"]
Letters: TypeAlias = bool | Literal["persian", "arabic"]
_ARABIC_YEH, _PERSIAN_YEH, _ALEF_MAKSURA = "\u064a", "\u06cc", "\u0649"
_ARABIC_KAF, _PERSIAN_KAF = "\u0643", "\u06a9"
_TO_PERSIAN = {_ARABIC_YEH: _PERSIAN_YEH, _ALEF_MAKSURA: _PERSIAN_YEH, _ARABIC_KAF: _PERSIAN_KAF}
_TO_ARABIC = {_PERSIAN_YEH: _ARABIC_YEH, _PERSIAN_KAF: _ARABIC_KAF}


@dataclass(frozen=True)
class Normalizer:
    """A function that normalizes many texts, with the options of ``normalize``."""

    form: Form = "NFC"
    lower: bool = False
    digits: bool = False
    yeh_kaf: Letters = False
    tatweel: bool = False
    joiners: bool = False

    def __post_init__(self) -> None:
        checks.one_of("form", self.form, ("NFC", "NFD", "NFKC", "NFKD"))
        checks.one_of("yeh_kaf", self.yeh_kaf, (False, True, "persian", "arabic"))
        for name in ("lower", "digits", "tatweel", "joiners"):
            checks.one_of(name, getattr(self, name), (False, True))

    @property
    def options(self) -> dict[str, Any]:
        """The options under the names that users pass, and that saved files and keys store."""
        return {
            "form": self.form,
            "lower": self.lower,
            "digits": self.digits,
            "yeh_kaf": self.yeh_kaf,
            "tatweel": self.tatweel,
            "joiners": self.joiners,
        }

    def __call__(self, texts: Iterable[str]) -> list[str]:
        texts = map(unicodedata.normalize, repeat(self.form), texts)
        table = _folds(self.digits, self.yeh_kaf, self.tatweel, self.joiners)
        if not table and not self.lower:
            return list(texts)
        texts = map(str.lower, texts) if self.lower else texts
        texts = map(str.translate, texts, repeat(table)) if table else texts
        # Folding may bring together what composes.
        return list(map(unicodedata.normalize, repeat(self.form), texts))


@functools.cache
def _folds(digits: bool, yeh_kaf: Letters, tatweel: bool, joiners: bool) -> dict[int, str]:
    folds = dict.fromkeys("\u0640" * tatweel + "\u200c\u200d" * joiners, "")
    if digits:
        others = filter(str.isdecimal, map(chr, range(128, sys.maxunicode + 1)))
        folds |= {digit: str(int(digit)) for digit in others}
    if yeh_kaf:
        folds |= _TO_ARABIC if yeh_kaf == "arabic" else _TO_PERSIAN
    return {ord(old): new for old, new in folds.items()}


def normalize(
    text: str | Iterable[str],
    *,
    form: Form = "NFC",
    lower: bool = False,
    digits: bool = False,
    yeh_kaf: Letters = False,
    tatweel: bool = False,
    joiners: bool = False,
) -> Any:
    r"""Return a text, or each of several, in one Unicode form.

    By default it gives NFC and nothing else, which makes one word of two spellings that look the
    same. The other foldings lose something.

    Args:
        text: A text, or a list of them.
        form: `"NFC"`, `"NFD"`, `"NFKC"` or `"NFKD"`.
        lower: Fold upper case.
        digits: Make the digits of every script 0 to 9.
        yeh_kaf: Make Arabic ي, ى and ك the Persian ی and ک. With `"arabic"`, make those two ي and
            ك.
        tatweel: Remove U+0640, the stroke that only stretches an Arabic word.
        joiners: Remove U+200C and U+200D. They carry meaning in Persian and Indic scripts.

    Example:
        >>> normalize("\u09df") == normalize("\u09af\u09bc")
        True
        >>> normalize("২০২৪", digits=True)
        '2024'
    """
    normalizer = Normalizer(form, lower, digits, yeh_kaf, tatweel, joiners)
    try:
        return normalizer([text])[0] if isinstance(text, str) else normalizer(text)
    except TypeError:
        raise DataError(f"Expected a text or a list of texts, found {show(text)}.") from None
