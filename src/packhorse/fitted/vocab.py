"""``ph.Vocab``, a vocabulary of whole words that is fitted on text and used as a tokenizer."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Self

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import DataError, OutOfRangeError, PipelineError
from packhorse.fitted.base import Fitted, rows_to_fit, rows_to_read
from packhorse.loader.view import View
from packhorse.messages import count, show
from packhorse.passes.column_passes import place_in, read_columns
from packhorse.sources.base import Source
from packhorse.sources.columns import plain_values
from packhorse.text.encoder import in_slices, texts_of
from packhorse.text.normalize import Normalizer
from packhorse.text.words import PAD, RULES, UNKNOWN, Words, words_of
from packhorse.util import checks


class _SavedVocab(msgspec.Struct):
    rules: int
    normalize: Normalizer
    tokens: list[str]


class Vocab(Fitted):
    """Whole words and their ids, for `tokenize`. `<pad>` is 0 and `<unk>` is 1.

    No end token is added. The options of `ph.normalize` are saved with the words, and are applied
    by `tokenize` and `encode` alike, so training and inference can't differ.

    Args:
        words: The words, in the order of their ids from 2. `Vocab.fit` finds them in data.
        **normalize: The options of `ph.normalize`.

    Example:
        >>> import packhorse as ph
        >>> vocab = Vocab.fit(ph.from_dict({"text": ["the cat, the dog", "a cat"]}))
        >>> vocab.tokens, vocab.encode("the cow")
        (['<pad>', '<unk>', 'cat', 'the'], [3, 1])
    """

    format = "packhorse-vocab"
    saved = _SavedVocab
    pad_id, unk_id = 0, 1

    def __init__(self, words: Iterable[str], **normalize: Any) -> None:
        self._normalizer = _normalizer(normalize)
        self._tokens = [PAD, UNKNOWN, *words]
        self._ids = {word: id for id, word in enumerate(self._tokens) if _is_text(word)}
        if len(self._ids) < len(self._tokens):
            raise PipelineError(
                f"A Vocab's words must be texts that differ, in valid Unicode, found {show(words)}."
            )

    @classmethod
    def fit(
        cls,
        data: View,
        column: str = "text",
        *,
        min_freq: int = 2,
        max_size: int | None = None,
        **normalize: Any,
    ) -> Self:
        """Return the vocabulary of a column of text.

        The commonest words come first, and ties go by code point, so the order of the rows does not
        matter.

        Args:
            data: The training rows.
            column: The column of text.
            min_freq: How often a word must occur.
            max_size: The most tokens, with `<pad>` and `<unk>`.
            **normalize: The options of `ph.normalize`.
        """
        least = checks.whole("min_freq", min_freq)
        room = None if max_size is None else checks.whole("max_size", max_size, least=3) - 2
        counts = _counted(rows_to_fit(data, "Vocab.fit()"), column, _normalizer(normalize))
        words = sorted(word for word, times in counts.items() if times >= least)
        if not words:
            raise DataError(
                f"Column {show(column)}: no word occurs {count(least, 'time')}. Lower min_freq=."
            )
        return cls(sorted(words, key=counts.__getitem__, reverse=True)[:room], **normalize)

    @property
    def tokens(self) -> list[str]:
        """Every token, in the order of the ids."""
        return list(self._tokens)

    def words(self, text: str) -> list[str]:
        """A text as it is normalized and cut, whether its words are known or not."""
        if not _is_text(text):
            raise DataError(f"Expected one text of valid Unicode, found {show(text)}.")
        return list(words_of(pa.array([text], pa.large_string()), self._normalizer)[0].to_pylist())

    def encode(self, text: str) -> list[int]:
        """The ids of a text, as ``.tokenize()`` gives them."""
        return [self._ids.get(word, self.unk_id) for word in self.words(text)]

    def decode(self, ids: Iterable[int]) -> str:
        """The words for some ids, with a space between them, and without the padding."""
        numbers = checks.integers("ids", ids).tolist()
        if outside := [id for id in numbers if not 0 <= id < len(self)]:
            raise OutOfRangeError(f"There is no id {outside[0]:,}: the Vocab has {len(self):,}.")
        return " ".join(self._tokens[id] for id in numbers if id != self.pad_id)

    def unknown_rate(self, data: View, column: str = "text") -> float:
        """The share of the words in a column of text that become ``<unk>``."""
        counts = _counted(rows_to_read(data, "unknown_rate()"), column, self._normalizer)
        unknown = sum(map(counts.__getitem__, counts.keys() - self._ids.keys()))
        return unknown / max(1, counts.total())

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tokens)

    def __contains__(self, word: object) -> bool:
        return isinstance(word, str) and self._normalizer([word])[0] in self._ids

    def __getitem__(self, word: str) -> int:
        """The id of one word, however it is spelled."""
        if not isinstance(word, str):
            raise DataError(f"Expected a word, found {show(word)}. For an id, use .tokens[id].")
        return self._ids.get(self._normalizer([word])[0], self.unk_id)

    def __repr__(self) -> str:
        return f"<Vocab of {count(len(self), 'token')}>"

    def _encoder(self) -> Words:
        return Words(self._tokens, self._normalizer)

    def _fields(self) -> dict[str, Any]:
        return {"rules": RULES, "normalize": self._normalizer.options, "tokens": self._tokens}

    @classmethod
    def _from_fields(cls, fields: _SavedVocab) -> Self:
        if fields.rules != RULES:
            raise ValueError(f"it cuts words by rules {fields.rules}. Upgrade Packhorse")
        if fields.tokens[:2] != [PAD, UNKNOWN]:
            raise ValueError(f"its tokens must begin with {PAD} and {UNKNOWN}")
        return cls(fields.tokens[2:], **fields.normalize.options)


def _is_text(value: object) -> bool:
    """Return whether Arrow takes a value as text. It refuses half of a surrogate pair."""
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def _normalizer(options: dict[str, Any]) -> Normalizer:
    for name in options:
        checks.one_of("An option for normalizing", name, Normalizer().options)
    return Normalizer(**options)


def _counted(source: Source, column: str, normalizer: Normalizer) -> Counter[str]:
    checks.has_column(column, source.schema.names, "Name the one with the text, with column=.")
    counts: Counter[str] = Counter()
    for rows, found in read_columns(source, [column], "Counting the words of"):
        texts = texts_of(plain_values(found[column]), column, partial(place_in, source, rows))
        for some in in_slices(texts.fill_null(""), 4 << 20):
            words, times = pc.value_counts(words_of(some, normalizer)[0]).flatten()
            counts.update(dict(zip(words.to_pylist(), times.to_pylist(), strict=True)))
    return counts
