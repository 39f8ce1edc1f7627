"""Transcripts as the labels of speech models: Whisper's tokens, or the letters of a CTC vocabulary."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.messages import listing, show
from packhorse.sources.steps import Place
from packhorse.text.encoder import Encoder, join_ids, rows_with, with_rows
from packhorse.util.arrays import Array, Ints, Ragged, offsets_of, runs
from packhorse.util.hashing import digest


class Labels(NamedTuple):
    """The labels of some transcripts."""

    ids: Ragged
    needed: Ints
    """How many of the model's positions each row takes."""
    unspellable: Array
    """Which rows have a character that the vocabulary lacks."""
    lacking: Counter[str]
    """How often each such character came."""


class WhisperLabels:
    """Puts a prefix before each text's tokens, and the end token after them.

    ``prefixes`` has those of each language, without the start token, which the model adds itself.
    """

    def __init__(self, encoder: Encoder, prefixes: Mapping[str, Sequence[int]], end: int) -> None:
        self._encoder, self._prefixes, self._end = encoder.with_special_tokens(), prefixes, end

    @property
    def key(self) -> object:
        """All that decides the labels."""
        return self._encoder.cache_key, self._encoder.rules, digest(self._prefixes), self._end

    def __call__(self, texts: list[str], languages: list[Any], place: Place) -> Labels:
        bare = self._encoder.encode(pa.array(texts, pa.large_string()))
        for row in rows_with(bare, np.isin(bare.values, list(self._encoder.specials)))[:1].tolist():
            raise DataError(
                f"{place(row)}: its transcript spells one of the tokenizer's special tokens, found "
                f"{show(texts[row])}. They are added here, so take them out in a .map()."
            )
        found = [self._prefixes.get(str(language).lower()) for language in languages]
        if None in found:
            row = found.index(None)
            raise DataError(
                f"{place(row)}: Whisper has no language {show(languages[row])}. Give it a name or a "
                'code, such as "french" or "fr", in a .map().'
            )
        prefixes = np.array(found, np.int64)
        width, lengths = prefixes.shape[1], bare.lengths()
        offsets = offsets_of(lengths + width + 1)
        ids = np.full(offsets[-1], self._end, np.int64)
        ids[offsets[:-1, None] + np.arange(width)] = prefixes
        ids[runs(offsets[:-1] + width, lengths)] = bare.values
        return Labels(Ragged(ids, offsets), np.diff(offsets), np.zeros(len(texts), bool), Counter())


class LetterLabels:
    """Spells texts with the vocabulary of a ``Wav2Vec2CTCTokenizer``, by a table of its letters.

    ``case`` and ``unknown`` are those of ``speech``. The tokenizer itself takes the rare texts that
    have a token of several characters.
    """

    def __init__(self, tokenizer: Any, case: str | None, unknown: str) -> None:
        self._tokenizer, self._unknown = tokenizer, unknown
        self._case = "upper" if tokenizer.do_lower_case else case  # That is what it does.
        self._vocabulary: dict[str, int] = tokenizer.get_vocab()
        self._letters = {token: id for token, id in self._vocabulary.items() if len(token) == 1}
        self._letters.pop(" ", None)
        gap = str(tokenizer.word_delimiter_token)
        if gap in self._vocabulary:
            self._letters[" "] = self._vocabulary[gap]
        whole = {*map(str, tokenizer.added_tokens_encoder), gap} - {" "}
        whole -= self._letters.keys() - {gap}
        self._whole = "|".join(map(re.escape, sorted(whole, key=lambda t: (-len(t), t))))
        self._lacking = re.compile(f"({self._whole})|[^{re.escape(''.join(self._letters))}]")

    @property
    def key(self) -> object:
        """All that decides the labels."""
        tokens = sorted(self._vocabulary.items())
        return digest(tokens, self._whole, self._letters.get(" ")), self._case, self._unknown

    @cached_property
    def _table(self) -> Ints:
        codes = list(map(ord, self._letters))
        table = np.full(max(codes) + 2, self._tokenizer.unk_token_id or 0, np.int64)
        table[codes] = list(self._letters.values())
        return table

    def __call__(self, texts: list[str], languages: list[Any], place: Place) -> Labels:
        texts = list(map(getattr(str, self._case), texts) if self._case else texts)
        unspellable, lacking, special = np.zeros(len(texts), bool), Counter[str](), []
        for row in np.flatnonzero(list(map(bool, map(self._lacking.search, texts)))).tolist():
            found = list(self._lacking.finditer(texts[row]))
            special += [row] * any(each[1] for each in found)
            if absent := [each[0] for each in found if not each[1]]:
                if self._unknown == "error":
                    raise self._refusal(place(row), absent)
                unspellable[row] = True
                lacking.update(absent)
                if self._unknown == "remove":
                    spaced = " ".join(texts[row].split())
                    texts[row] = " ".join(self._lacking.sub(r"\1", spaced).split())
        codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        ids = with_rows(
            Ragged(self._table.take(codes, mode="clip"), offsets_of(lengths)),
            np.array(special, np.int64),
            lambda: join_ids([self._tokenizer.encode(texts[row]) for row in special], np.int64),
        )
        for row in rows_with(ids, ids.values == self._tokenizer.pad_token_id)[:1].tolist():
            raise DataError(
                f"{place(row)}: its transcript has {show(self._tokenizer.pad_token)}, which is CTC's "
                "blank and can't be a label. Take it out in a .map()."
            )
        # CTC must put a blank between two labels that are equal.
        owners = np.repeat(np.arange(len(ids)), ids.lengths())
        again = (ids.values[1:] == ids.values[:-1]) & (owners[1:] == owners[:-1])
        needed = ids.lengths() + np.bincount(owners[1:][again], minlength=len(ids))
        return Labels(ids, needed, unspellable, lacking)

    def _refusal(self, place: str, absent: list[str]) -> DataError:
        remedy = (
            'Pass unknown="remove" to take such characters out, "unk" to learn them as the unknown '
            'token, or "drop" to leave out their rows.'
        )
        for case in ("upper", "lower"):
            if any(getattr(each, case)() in self._letters for each in absent):
                remedy = f"Its letters are in {case} case, so pass case={show(case)}."
        return DataError(
            f"{place}: the model's vocabulary lacks {listing(dict.fromkeys(absent), 8)}. {remedy}"
        )
