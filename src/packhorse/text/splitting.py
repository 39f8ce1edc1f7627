"""Telling apart two tokenizers that have the same tokens, and cut a text into them differently."""

from collections.abc import Callable

from packhorse.util.hashing import digest

# Stores keep the digest, so these must never change. They have no character that is new to Unicode
# and no long run of one sign, whose ids may depend on the version of a library.
_PROBES = [
    "Hello, world! It's 2,048.5 \u2014 isn't it? WE'LL see; they'Re 1234567890 strong.",
    " a space before, and one after ",
    "two  spaces\n\n\tthen a tab \r\n and   3 more,  42\n  7 x1y22z333",
    "def f(x):\n    return x**2  # camelCaseHTTP/main_file.py (a+b)[0].\n",
    "na\u00efve caf\u00e9 cafe\u0301 \u00c9COLE \ufb01n \u00bd \uff21\u00a0b",
    "\u65e5\u672c\u8a9e\u3002\u4e2d\u6587 \ud55c\uad6d\uc5b4 \u041c\u0438\u0440 \U0001f600",
    "\u0986\u09ae\u09bf \u0997\u09be\u0987\u0964 \u0645\u0631\u062d\u0628\u0627 \u06f1\u06f2",
]


def splitting_of(encode: Callable[[list[str]], list[list[int]]]) -> str | None:
    """A digest of the ids that ``encode`` gives some fixed texts, or None if it can't take them."""
    try:
        return digest(encode(_PROBES))[:12]
    except Exception:  # A small vocabulary may have no token for what it does not know.
        return None
