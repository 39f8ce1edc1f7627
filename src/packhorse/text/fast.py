"""Encoding by a faster way than the reference, for as long as it is seen to agree with that.

The way is gigatoken, or else each distinct word once.
It is checked on probe strings, on excerpts of each part, and on every character that it has not met
before. The last matters because gigatoken and ``tokenizers`` know different versions of Unicode, and so
disagree on whether a recently added character is a letter. Documents with such a character go to
the reference; after any other disagreement, everything does. Added tokens are too rare in a text for
any sample, so ``added.py`` says which documents they put at risk.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.store.layout import bytes_in, offsets_in
from packhorse.text.added import hazards_of, may_change
from packhorse.text.encoder import concatenated
from packhorse.text.reference import Reference
from packhorse.text.spec import spec_of
from packhorse.text.wordwise import Wordwise
from packhorse.util.arrays import Array, Ragged
from packhorse.util.jit import kernel

Way: TypeAlias = Callable[[pa.Array], Ragged]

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
_EXCERPTS = 24
_EXCERPT_BYTES = 400
_FRESH_AFTER_BYTES = 128 << 20


class Fast:
    """Gives the reference's ids, faster where it can."""

    def __init__(
        self, spec: bytes, reference: Reference, added: list[str], by_words: bool = False
    ) -> None:
        self._spec = spec
        self._reference = reference
        self._met = np.zeros(0x110000, np.bool_)
        self._disputed: list[int] = []
        self._encoded = 0
        self._by_words = by_words
        self._hazards = hazards_of(spec_of(spec), set(added))
        self._engine = self._load()
        around = [f"a{token}b {token} \n{token}{token}" for token in added[:200]]
        if self._engine is not None and self._differing(_PROBES + around):
            self._give_up("probe strings")

    @property
    def active(self) -> bool:
        """Whether a faster way is in use."""
        return self._engine is not None

    def encode(self, texts: pa.Array) -> Ragged:
        """The ids of each text, with no special tokens."""
        if self._engine is not None:
            self._check(texts)
        if self._engine is None:
            return self._reference.encode(texts)
        ids = self._run(texts)
        if not self._disputed:
            return ids
        pattern = "[" + "".join(f"\\x{{{code:x}}}" for code in self._disputed) + "]"
        rows = np.flatnonzero(pc.match_substring_regex(texts, pattern).to_numpy(False))
        choice = np.arange(len(texts))
        choice[rows] = len(texts) + np.arange(len(rows))
        return concatenated([ids, self._reference.encode(texts.take(rows))]).take(choice)

    def _check(self, texts: pa.Array) -> None:
        data = bytes_in(texts)
        # Either way remembers every distinct word, without limit.
        if self._encoded >= _FRESH_AFTER_BYTES:
            self._engine, self._encoded = None, 0
            self._engine = self._load()
        self._encoded += len(data)

        met = self._met.copy()
        _mark_characters(data, met)
        new = np.flatnonzero(met & ~self._met).tolist()
        if self._hazards.unnormalized:
            self._disputed += [code for code in new if may_change(chr(code))]
            new = [code for code in new if not may_change(chr(code))]
        trials = [f"a{c}1{c}'s{c}. {c}  {c}A\u0301{c}\u0323\n" for c in map(chr, new)]
        self._disputed += [new[index] for index in self._differing(trials)]
        self._met = met

        starts = np.unique(np.linspace(0, len(data), _EXCERPTS, endpoint=False, dtype=np.int64))
        excerpts = [
            data[at : at + _EXCERPT_BYTES].tobytes().decode(errors="ignore") for at in starts
        ]
        without = dict.fromkeys(self._disputed)
        if self._differing([excerpt.translate(without) for excerpt in excerpts]):
            self._give_up("a sample of the text")

    def _differing(self, texts: list[str]) -> list[int]:
        """The indices of the texts on which the two disagree."""
        if not texts:
            return []
        ours = self._run(pa.array(texts, pa.large_string())).split()
        theirs = self._reference.lists(texts)
        return [index for index, ids in enumerate(ours) if ids.tolist() != theirs[index]]

    def _give_up(self, where: str) -> None:
        _log.info("The faster way disagrees with tokenizers on %s, so it is not used", where)
        self._engine = None

    def _load(self) -> Way | None:
        way = None if self._hazards.always else _gigatoken(self._spec)
        return way or (Wordwise(self._reference) if self._by_words else None)

    def _run(self, texts: pa.Array) -> Ragged:
        assert self._engine is not None
        return self._engine(texts)


def _gigatoken(spec: bytes) -> Way | None:
    try:
        import gigatoken

        return partial(_encode_with, gigatoken.Tokenizer.from_json(spec))
    except BaseException as error:
        # A panic in Rust is no Exception.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        _log.info("gigatoken can't load this tokenizer: %s", str(error).partition("\n")[0])
        return None


def _encode_with(engine: Any, texts: pa.Array) -> Ragged:
    import awkward as ak

    offsets = offsets_in(texts)
    strings = ak.contents.ListOffsetArray(
        ak.index.Index64(offsets - offsets[0]),
        ak.contents.NumpyArray(bytes_in(texts), parameters={"__array__": "char"}),
        parameters={"__array__": "string"},
    )
    result = engine.encode_batch(ak.Array(strings)).layout
    return Ragged(np.asarray(result.content.data), np.asarray(result.offsets.data))


@kernel
def _mark_characters(data: Array, met: Array) -> None:
    """Mark each character beyond ASCII in valid UTF-8."""
    for start in range(0, len(data), 64):
        block = data[start : start + 64]
        bits = np.uint8(0)
        for i in range(len(block)):
            bits = np.uint8(bits | block[i])
        if bits < 0x80:
            continue
        for at in range(start, start + len(block)):
            lead = np.int64(data[at])
            if lead >= 0xC0:
                more = 1 if lead < 0xE0 else 2 if lead < 0xF0 else 3
                code = lead & (0x3F >> more)
                for byte in data[at + 1 : at + 1 + more]:
                    code = (code << 6) | (byte & 0x3F)
                if code < len(met):
                    met[code] = True
