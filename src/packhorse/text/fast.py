"""Encoding with a faster backend than the reference, for as long as the two are seen to agree.

The backend is gigatoken, or else one that encodes each distinct word once. It is checked on probe
strings, on excerpts of each part, and on every character that it has not met before. The last matters
because gigatoken and ``tokenizers`` know different versions of Unicode, and so disagree on whether a
recently added character is a letter. Documents with such a character go to the reference; after any
other disagreement, everything does. Added tokens are too rare in a text for any sample, so
``hazards_of`` says which documents they put at risk.

A part has 4 to 24 excerpts, by its size. Documents with a byte that the vocabulary lacks also go to the
reference, as do words that spell an added token. gigatoken looks for added tokens in another way than
``tokenizers``. Where NFC could make or break one, as with "café", the documents that NFC may change go
to the reference. Where added tokens may overlap, all do.

Chats use gigatoken too, and find their answers by the lengths of the tokens. Where those do not add up
to the text, as when a normalizer changes it, and with WordPiece or Unigram, they take the offsets of
``tokenizers``.
"""

import contextlib
import logging
import unicodedata
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cached_property, partial
from string import ascii_letters
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.store.layout import bytes_in
from packhorse.text.bpe import BpeTokenizer, load_bpe
from packhorse.text.characters import CODE_POINTS, new_characters
from packhorse.text.encoder import rows_with, with_rows
from packhorse.text.reference import ReferenceTokenizer
from packhorse.text.tokenizer_json import Spec, stages
from packhorse.text.wordwise import WordwiseTokenizer, goes_by_words
from packhorse.util.arrays import Ragged

_log = logging.getLogger("packhorse")

_PROBES = [
    "",
    " ",
    "Hello, world! It's 2,048.5 — isn't it? WE'LL see; they'Re 1234567890 strong.",
    "  two spaces\n\n\tthen a tab \r\n and trailing   \n \n",
    "def f(x):\n        return x**2  # ====\n\n\n}}])) camelCaseHTTP/__init__.py",
    "আমি বাংলায় গান গাই। হ\u09df হ\u09af\u09bc ২০২৪",
    "می\u200cخواهم ۱۲۳ مَرْحَبًا، كيف؟",
    "日本語のテキスト。中文 한국어 ﬁ ½ Ⅷ İß e\u0301 \u00e9 \u1112\u1161\u11ab",
    "👩\u200d👩\u200d👧 🇧🇩 \u00a0\u2003\u3000x \u0085\u2028\ufeff\ufffd ▁ ▁▁a",
    "".join(map(chr, range(128))),
    *(f"a{c}1{c}'s{c}. {c}  {c}{c}\n" for c in map(chr, range(128))),
    "a" * 300 + " " * 70 + "9" * 40 + "!" * 40,
]
_FEWEST_EXCERPTS, _MOST_EXCERPTS = 4, 24
_BYTES_AN_EXCERPT = 1 << 18
_EXCERPT_BYTES = 400

_MADE_BY_NFC = set("K;`")
"""The characters of ASCII that NFC makes of others, such as the Kelvin sign."""
_TAKE_MARKS = (*ascii_letters, "<", "=", ">")


class FastTokenizer:
    """Gives the ids that the reference gives, by a faster backend where it can.

    ``build`` gives the reference, which may take long the first time. So the checks first ask
    ``original``, if there is one: a Tokenizer of the user's, which is right unless it was changed.
    """

    def __init__(
        self,
        spec: Spec,
        size: int,
        build: Callable[[], Any],
        added: list[str],
        original: Any = None,
    ) -> None:
        self._build, self._original, self._size = build, original, size
        self._seen = np.zeros(CODE_POINTS, np.uint8)
        self._disputed: list[int] = []
        self._backend: BpeTokenizer | WordwiseTokenizer | None = None
        self._needs_nfc = False
        if goes_by_words(spec):
            self._backend = WordwiseTokenizer(build(), spec, added)
        elif not (hazards := hazards_of(spec, set(added))).always:
            self._backend = load_bpe(spec, self._size, added)
            self._needs_nfc = hazards.unnormalized
        around = [f"a{token}b {token} \n{token}{token}" for token in added[:200]]
        if self._backend is not None and self._differing(_PROBES + around):
            self._disable("probe strings")

    @cached_property
    def _reference(self) -> ReferenceTokenizer:
        return ReferenceTokenizer(self._build())

    @property
    def active(self) -> bool:
        """Whether a faster backend is in use."""
        return self._backend is not None

    def encode(self, texts: pa.Array) -> Ragged:
        """Return the ids of each text, with no special tokens."""
        if self._backend is not None:
            self._check(texts)
        if self._backend is None:
            return self._reference.encode(texts)
        ids = self._run(texts)
        rows = rows_with(ids, ids.values >= self._size)
        if self._disputed:
            pattern = "[" + "".join(f"\\x{{{code:x}}}" for code in self._disputed) + "]"
            disputed = pc.match_substring_regex(texts, pattern).to_numpy(False)
            rows = np.union1d(rows, np.flatnonzero(disputed))
        return with_rows(ids, rows, lambda: self._reference.encode(texts.take(rows)))

    def _check(self, texts: pa.Array) -> None:
        """Compare the backend with the reference on some texts' new characters, and on excerpts."""
        data = bytes_in(texts)
        new = met = new_characters(data, self._seen)
        if self._needs_nfc:
            self._disputed += [code for code in new if _nfc_may_change(chr(code))]
            new = [code for code in new if not _nfc_may_change(chr(code))]
        trials = [f"a{c}1{c}'s{c}. {c}  {c}A\u0301{c}\u0323\n" for c in map(chr, new)]
        count = min(max(len(data) // _BYTES_AN_EXCERPT, _FEWEST_EXCERPTS), _MOST_EXCERPTS)
        starts = np.unique(np.linspace(0, len(data), count, endpoint=False, dtype=np.int64))
        excerpts = [
            data[at : at + _EXCERPT_BYTES].tobytes().decode(errors="ignore") for at in starts
        ]
        differing = self._differing(trials + excerpts)
        self._disputed += [new[at] for at in differing if at < len(new)]
        self._seen[met] = 1
        without = dict.fromkeys(self._disputed)
        again = [excerpts[at - len(new)].translate(without) for at in differing if at >= len(new)]
        if self._differing(again):
            self._disable("a sample of the text")

    def _differing(self, texts: list[str]) -> list[int]:
        """Return the indices of the texts on which the backend and the reference disagree."""
        if not texts:
            return []
        ids = self._run(pa.array(texts, pa.large_string()))
        ours = [each.tolist() for each in ids.split()]
        doubted = [at for at, each in enumerate(ours) if max(each, default=0) < self._size]
        if self._original is not None:
            # Its owner may be using it, or may have given it settings that fail.
            with contextlib.suppress(Exception):
                encode = partial(self._original.encode, add_special_tokens=False)
                doubted = [at for at in doubted if ours[at] != encode(texts[at]).ids]
        if not doubted:
            return []
        theirs = self._reference.encode_lists([texts[at] for at in doubted])
        return [at for at, expected in zip(doubted, theirs, strict=True) if ours[at] != expected]

    def _disable(self, where: str) -> None:
        _log.info("The faster way disagrees with tokenizers on %s, so it is not used", where)
        self._backend = None

    def _run(self, texts: pa.Array) -> Ragged:
        assert self._backend is not None
        return self._backend(texts)


@dataclass(frozen=True)
class AddedTokenHazards:
    """The documents that gigatoken must not be given: all, or those that NFC may change."""

    always: bool
    unnormalized: bool

    def __bool__(self) -> bool:
        return self.always or self.unnormalized


def hazards_of(spec: Spec, matchable: Container[str]) -> AddedTokenHazards:
    """Work out where gigatoken may find the ``matchable`` added tokens elsewhere than the reference.

    ``tokenizers`` looks for some added tokens in the text as it is, and for those marked
    ``normalized`` in what is left, once that is normalized. gigatoken looks for all of them at once,
    both before and after it normalizes. Few texts show the difference, so it is worked out from the
    tokens themselves.
    """
    tokens = [token for token in spec.get("added_tokens") or () if token["content"] in matchable]
    early = [token for token in tokens if not token.get("normalized")]
    late = [token["content"] for token in tokens if token.get("normalized")]
    composes = any(stage["type"] == "NFC" for stage in stages(spec, "normalizer"))
    decomposed = not all(unicodedata.is_normalized("NFC", text) for text in late)
    made = any(not t["content"].isascii() or _MADE_BY_NFC & set(t["content"]) for t in tokens)
    unmade = any(text.endswith(_TAKE_MARKS) for text in late)
    # Where one token takes the white space beside it, the two differ on what is left for another.
    strips = any(token.get("lstrip") or token.get("rstrip") for token in tokens)
    spaced = any(token["content"] != token["content"].strip() for token in tokens)
    return AddedTokenHazards(
        always=_overlap(early, late) or (strips and spaced) or (composes and decomposed),
        unnormalized=composes and (made or unmade),
    )


def _overlap(early: list[Spec], late: list[str]) -> bool:
    """Return whether a token of the second search may begin first, and reach into one of the first."""
    whole = {token["content"] for token in early}
    beginnings = {text[:stop] for text in whole for stop in range(1, len(text))}
    return bool(early) and any(
        any(text[start:] in beginnings for start in range(1, len(text)))
        or any(text[a:b] in whole for b in range(len(text) + 1) for a in range(b))
        for text in late
    )


def _nfc_may_change(character: str) -> bool:
    """Return whether NFC may replace a character, or join it to the one before."""
    kind = unicodedata.category(character)
    joins = kind[0] == "M" or kind == "Cn" or "\u1160" <= character <= "\u11ff"  # Hangul's jamo.
    return joins or not unicodedata.is_normalized("NFC", character)
