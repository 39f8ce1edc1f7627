"""Encoding with gigatoken, which is fitted here to two kinds of BPE that it refuses by itself.

It can't split at digits, so the texts are cut there and it is given the pieces. It needs a token for
every byte, so those that a vocabulary lacks get ids past its end, which mark a text as not encoded.
"""

import logging
import re
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import tokenizers
from tokenizers import pre_tokenizers

from packhorse.store.layout import bytes_in, offsets_in
from packhorse.text.characters import CharacterTable
from packhorse.text.encoder import concatenate_ids, in_slices
from packhorse.text.tokenizer_json import Spec, is_byte_level, stages
from packhorse.util.arrays import Array, Ints, Ragged
from packhorse.util.jit import kernel

_log = logging.getLogger("packhorse")

_DIGIT_PATTERN = re.compile(r"(?:\\p\{N\}|\\d|\[0-9\])(?:(\+)|\{1,([1-9])\})?")
_ANY_NUMBER = 1 << 62
_OTHER, _DIGIT = 1, 2
_SLICE_BYTES = 16 << 20
_FRESH_AFTER_BYTES = 128 << 20


class BpeTokenizer:
    """Gives the ids of each text, with no special tokens.

    A text with a byte that the vocabulary lacks has an id of ``size`` or more.
    """

    def __init__(self, spec: Spec, size: int, added: list[str]) -> None:
        self._digits = None
        if is_byte_level(spec):
            first, *rest = stages(spec, "pre_tokenizer")
            if digits := _digit_split(first):
                self._digits = _DigitCutter(*digits, added)
                sequence = {"type": "Sequence", "pretokenizers": rest}
                spec = spec | {"pre_tokenizer": sequence if rest[1:] else rest[0]}
            vocabulary = spec["model"]["vocab"]
            missing = sorted(b for b in pre_tokenizers.ByteLevel.alphabet() if b not in vocabulary)
            vocabulary = vocabulary | {byte: size + n for n, byte in enumerate(missing)}
            spec = spec | {"model": spec["model"] | {"vocab": vocabulary}}
        self._text = msgspec.json.encode(spec)
        self._load()

    def _load(self) -> None:
        import gigatoken

        self._engine: Any = gigatoken.Tokenizer.from_json(self._text)
        self._bytes_encoded = 0

    def __call__(self, texts: pa.Array) -> Ragged:
        if self._bytes_encoded >= _FRESH_AFTER_BYTES:  # It remembers words without limit.
            self._engine = None
            self._load()
        self._bytes_encoded += len(bytes_in(texts))
        if self._digits is None:
            offsets = offsets_in(texts)
            return self._encode(bytes_in(texts), offsets - offsets[0])
        return concatenate_ids(map(self._encode_pieces, in_slices(texts, _SLICE_BYTES)))

    def _encode_pieces(self, texts: pa.Array) -> Ragged:
        assert self._digits is not None
        cuts, firsts = self._digits(texts)
        ids = self._encode(bytes_in(texts), cuts)
        return Ragged(ids.values, ids.offsets[firsts])

    def _encode(self, data: Array, offsets: Ints) -> Ragged:
        import awkward as ak

        strings = ak.contents.ListOffsetArray(
            ak.index.Index64(offsets),
            ak.contents.NumpyArray(data, parameters={"__array__": "char"}),
            parameters={"__array__": "string"},
        )
        result = self._engine.encode_batch(ak.Array(strings)).layout
        return Ragged(np.asarray(result.content.data), np.asarray(result.offsets.data))


def load_bpe(spec: Spec, size: int, added: list[str]) -> BpeTokenizer | None:
    """Return the BpeTokenizer of a ``tokenizer.json``, if gigatoken is there and takes it."""
    if "merges" not in spec["model"]:
        return None
    try:
        return BpeTokenizer(spec, size, added)
    except BaseException as error:
        # A panic in Rust is no Exception.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        _log.info("gigatoken can't load this tokenizer: %s", str(error).partition("\n")[0])
        return None


def _digit_split(stage: Spec) -> tuple[Any, int] | None:
    """Return a stage that only sets digits apart, with the most that it leaves together."""
    if stage["type"] == "Digits":
        return pre_tokenizers.Digits(), 1 if stage["individual_digits"] else _ANY_NUMBER
    if stage["type"] != "Split" or stage["behavior"] != "Isolated" or stage.get("invert"):
        return None
    if not (found := _DIGIT_PATTERN.fullmatch(stage["pattern"].get("Regex", ""))):
        return None
    split = pre_tokenizers.Split(tokenizers.Regex(found[0]), "isolated")
    return split, _ANY_NUMBER if found[1] else int(found[2] or 1)


class _DigitCutter:
    """Cuts texts where ``split`` does: around each ``group`` of digits, but in no added token."""

    def __init__(self, split: Any, group: int, added: list[str]) -> None:
        def is_digit(character: str) -> bool:
            return len(split.pre_tokenize_str("a" + character)) > 1

        self._group = group
        self._table = CharacterTable(lambda new: [_DIGIT if is_digit(c) else _OTHER for c in new])
        at_risk = any(map(is_digit, set("".join(added))))
        longest_first = sorted(filter(None, added), key=len, reverse=True) if at_risk else []
        self._added = pa.array(longest_first, pa.large_string())

    def __call__(self, texts: pa.Array) -> tuple[Ints, Ints]:
        """Return where each piece begins, and each text's first piece."""
        data, bounds = bytes_in(texts), offsets_in(texts)
        added = bytes_in(self._added).copy(), offsets_in(self._added).copy()
        kinds = self._table(data)
        return _cut_at_digits(data, bounds - bounds[0], kinds, self._group, *added)


@kernel
def _cut_at_digits(
    data: Array, bounds: Ints, kinds: Array, group: int, added: Array, ends: Ints
) -> tuple[Ints, Ints]:
    begins_added = np.zeros(256, np.bool_)
    for token in range(len(ends) - 1):
        begins_added[added[ends[token]]] = True
    cuts, firsts = np.empty(len(data) + 1, np.int64), np.empty(len(bounds), np.int64)
    pieces = 0
    for text in range(len(bounds) - 1):
        firsts[text], at, stop = pieces, bounds[text], min(bounds[text + 1], len(data))
        first, digits = at, 0
        while at < stop:
            size, digit = 1, kinds[at] == _DIGIT
            for token in range(len(ends) - 1 if begins_added[data[at]] else 0):
                begin, length, same = ends[token], ends[token + 1] - ends[token], 0
                while same < min(length, stop - at) and data[at + same] == added[begin + same]:
                    same += 1
                if same == length:
                    size, digit = length, False
                    break
            if at == first or digits == group or digit != (digits > 0):
                cuts[pieces], digits = at, 0
                pieces += 1
            digits += digit
            at += size
            passed = 0 if digit else _OTHER
            while at < stop and kinds[at] <= passed and not begins_added[data[at]]:
                at += 1
    firsts[-1], cuts[pieces] = pieces, len(data)
    return cuts[: pieces + 1], firsts
