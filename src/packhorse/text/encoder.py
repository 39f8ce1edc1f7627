"""The Encoder, which is how the library sees any tokenizer, and the kinds that need no file."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError, TokenizerError
from packhorse.messages import show
from packhorse.sources.code_digest import digest_settings
from packhorse.store.layout import bytes_in, offsets_in
from packhorse.text.templates import InputRules
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints, Ragged, offsets_of
from packhorse.util.hashing import digest
from packhorse.util.jit import kernel

# Stores keep the digest of their ids, so these must never change. They have no character that is new
# to Unicode and no long run of one sign, whose ids may depend on a library's version.
_SPLITTING_PROBES = [
    "Hello, world! It's 2,048.5 \u2014 isn't it? WE'LL see; they'Re 1234567890 strong.",
    " a space before, and one after ",
    "two  spaces\n\n\tthen a tab \r\n and   3 more,  42\n  7 x1y22z333",
    "def f(x):\n    return x**2  # camelCaseHTTP/main_file.py (a+b)[0].\n",
    "na\u00efve caf\u00e9 cafe\u0301 \u00c9COLE \ufb01n \u00bd \uff21\u00a0b",
    "\u65e5\u672c\u8a9e\u3002\u4e2d\u6587 \ud55c\uad6d\uc5b4 \u041c\u0438\u0440 \U0001f600",
    "\u0986\u09ae\u09bf \u0997\u09be\u0987\u0964 \u0645\u0631\u062d\u0628\u0627 \u06f1\u06f2",
]


class Encoder(ABC):
    """Turns texts into ids. The ids that go around each document are left to the caller."""

    name: str
    cache_key: str | None
    """A digest of all that decides the ids, or None if that can't be known."""
    settings: str | None = None
    """A digest of the attributes of a user's object, which its version may not cover."""
    size: int | None = None
    sample: str | None = None
    """A digest of some tokens, as ``Vocabulary`` keeps it."""
    splitting: str | None = None
    """A digest of the ids of some fixed texts, as ``Vocabulary`` keeps it."""
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    """The ids that the tokenizer itself puts after a document, as ``prefix`` are those before it."""
    ends_itself: bool = False
    """Whether ``encode`` already ends each document with the end token."""
    closing: tuple[int, ...] = ()
    """The special tokens that end each document, whether in ``suffix`` or from ``encode``."""
    rules: int = 1
    """A version, raised for tokenizers whose texts come to get other ids, to rebuild their stores."""
    plain_file: str | None = None
    """The ``tokenizer.json`` of a name, if Transformers has given the name other rules than it has."""
    pad_id: int | None = None
    model: Mapping[str, Any] = MappingProxyType({})
    """What the settings beside the tokenizer say of the architecture of its model."""
    inputs: InputRules | None = None
    """How it lays out one text or a pair, if it is a tokenizer of Hugging Face's."""
    cuts_left: bool = False
    """Whether its truncation keeps the end of a text."""
    needs_spaces: bool = False
    """Whether a word that is given alone needs a space before it, to have its ids within a text."""
    specials: dict[int, str]
    """The spelling of each special token."""

    @abstractmethod
    def encode(self, texts: pa.Array) -> Ragged:
        """Return the ids of each text. The texts are ``large_string``, and none is null."""

    @abstractmethod
    def end_id(self) -> int | None:
        """Return the id of the tokenizer's end token, if it has one."""

    def with_special_tokens(self) -> "Encoder":
        """Return an encoder like this one that gives a special token's spelling that token's id."""
        return self

    def for_targets(self) -> "Encoder":
        """Return the encoder of the texts that a model is to write."""
        return self

    def likely_end_id(self) -> int | None:
        """Return the end token's id, or one of the candidates if the tokenizer does not say which."""
        return self.end_id()

    def token_id(self, token: str) -> int | None:
        """Return the id of one token, if there is such a token."""
        return next((id for id, spelling in self.specials.items() if spelling == token), None)


def join_ids(documents: Sequence[Sequence[int]], dtype: type[np.integer] = np.uint32) -> Ragged:
    """Put lists of ids end to end in one array."""
    offsets = offsets_of(np.fromiter(map(len, documents), np.int64, len(documents)))
    return Ragged(np.fromiter(chain.from_iterable(documents), dtype, offsets[-1]), offsets)


def concatenate_ids(pieces: Iterable[Ragged]) -> Ragged:
    """Put the documents of several ragged arrays into one, in order."""
    runs = [join_ids([]), *pieces]
    lengths = np.concatenate([run.lengths() for run in runs])
    return Ragged(np.concatenate([run.values for run in runs]), offsets_of(lengths))


def rows_with(rows: Ragged, chosen: Array) -> Ints:
    """Return the rows that have any of the values which a mask chooses."""
    if not chosen.any():
        return np.empty(0, np.int64)
    filled = np.flatnonzero(rows.lengths())
    return filled[np.logical_or.reduceat(chosen, rows.offsets[filled])]


def with_rows(ids: Ragged, rows: Ints, others: Callable[[], Ragged]) -> Ragged:
    """Replace some rows with those that ``others`` gives, which is not called for none."""
    if not len(rows):
        return ids
    new, choice = others(), np.arange(len(ids))
    choice[rows] = len(ids) + np.arange(len(rows))
    offsets = np.concatenate([ids.offsets, ids.offsets[-1] + new.offsets[1:]])
    return take_rows(Ragged(np.concatenate([ids.values, new.values]), offsets), choice)


def take_rows(rows: Ragged, chosen: Ints) -> Ragged:
    """Return a copy of some rows. Where they are very short, this is quicker than ``Ragged.take``."""
    return Ragged(*_copy_rows(rows.values, rows.offsets, chosen))


@kernel
def _copy_rows(values: Array, offsets: Ints, chosen: Ints) -> tuple[Array, Ints]:
    ends = np.zeros(len(chosen) + 1, np.int64)
    for at, row in enumerate(chosen):
        if not 0 <= row < len(offsets) - 1 or offsets[row + 1] > len(values):
            raise IndexError("no such row")
        ends[at + 1] = ends[at] + offsets[row + 1] - offsets[row]
    copied = np.empty(ends[-1], values.dtype)
    for at, row in enumerate(chosen):
        for step in range(ends[at + 1] - ends[at]):
            copied[ends[at] + step] = values[offsets[row] + step]
    return copied, ends


def as_texts(rows: Ragged) -> pa.Array:
    """View rows of UTF-8 as an Arrow array of text."""
    buffers = map(pa.py_buffer, (rows.offsets, rows.values))
    return pa.LargeStringArray.from_buffers(len(rows), *buffers)


def texts_of(values: list[Any], column: str, place: Callable[[int], str]) -> pa.Array:
    """Check that a column's values are text, and return them as an Arrow array.

    Bytes pass if they are UTF-8, as some Parquet files hold text so.
    """
    if not set(map(type, values)) <= {str, type(None)}:
        for row, value in enumerate(values):
            is_utf8 = isinstance(value, bytes) and value.decode(errors="ignore").encode() == value
            if not (is_utf8 or isinstance(value, str | None)):
                raise DataError(
                    f"{place(row)}, column {show(column)}: expected text, found {show(value)}. "
                    "Mend the row, or name another column with column=."
                )
    return pa.array(values, pa.large_string())


def in_slices(texts: pa.Array, size: int) -> list[pa.Array]:
    """Cut an array of texts into slices of about ``size`` bytes, to bound a tokenizer's memory."""
    offsets = offsets_in(texts)
    starts = np.unique(np.searchsorted(offsets[:-1], np.arange(offsets[0], offsets[-1] + 1, size)))
    bounds = [*starts[starts < len(texts)].tolist(), len(texts)]
    return [texts[start:stop] for start, stop in pairwise(bounds)]


class ByteEncoder(Encoder):
    """The encoder in which each byte of UTF-8 is its own id, and 256 is the end token."""

    def __init__(self) -> None:
        self.name = self.cache_key = "bytes"
        self.size = 257
        self.specials = {}

    def encode(self, texts: pa.Array) -> Ragged:
        offsets = offsets_in(texts)
        return Ragged(bytes_in(texts), offsets - offsets[0])

    def end_id(self) -> int:
        return 256


class UserEncoder(Encoder):
    """The encoder for any object with ``encode``. Only ``version`` can vouch for such user code."""

    def __init__(self, tokenizer: Any, version: str | None, model: dict[str, Any]) -> None:
        kind, self.model, self._tokenizer = type(tokenizer), model, tokenizer
        self.cuts_left = getattr(tokenizer, "truncation_side", None) == "left"
        self.name = kind.__name__
        self.settings = None if version is None else digest_settings(tokenizer.encode)
        self.size = _first_number(tokenizer, "n_vocab", "vocab_size")
        self.pad_id = _first_number(tokenizer, "pad_token_id", "pad_id")
        self.specials = {}
        self._end_id = _first_number(tokenizer, "eos_token_id", "eos_id", "eot_token")
        self._encode = self._with_specials = tokenizer.encode
        if hasattr(tokenizer, "encode_ordinary"):  # tiktoken
            self._encode = tokenizer.encode_ordinary
            self._with_specials = partial(tokenizer.encode, allowed_special="all")
            spellings = sorted(getattr(tokenizer, "special_tokens_set", ()))
            self.specials = {tokenizer.encode_single_token(text): text for text in spellings}
            self.splitting = splitting_of(lambda texts: list(map(self._encode, texts)))
        elif hasattr(tokenizer, "split_special_tokens"):  # A Transformers tokenizer in Python.
            self._encode = partial(tokenizer.encode, split_special_tokens=True, verbose=False)
            self._with_specials = partial(self._encode, split_special_tokens=False)
            self.size = len(tokenizer)
            ids, spellings = tokenizer.all_special_ids, tokenizer.all_special_tokens
            self.specials = dict(zip(ids, spellings, strict=False))
            bare = partial(self._encode, add_special_tokens=False)
            self.splitting = splitting_of(lambda texts: list(map(bare, texts)))
            self.closing = _ids_after(bare("a"), self._encode("a"))
        # Asked of two texts, since an ordinary id may happen to be the end token's.
        if self._end_id is not None:
            probes = self.encode(pa.array(["a", "e e"], pa.large_string())).split()
            self.ends_itself = all(ids[-1:].tolist() == [self._end_id] for ids in probes)
        if self.ends_itself and not self.closing:
            self.closing = (self._end_id or 0,)
        self.cache_key = None if version is None else digest(kind.__qualname__, version, self.size)

    def encode(self, texts: pa.Array) -> Ragged:
        return concatenate_ids(map(self._encode_slice, in_slices(texts, 1 << 20)))

    def _encode_slice(self, texts: pa.Array) -> Ragged:
        documents = []
        for text in texts.to_pylist():
            try:
                documents.append(self._encode(text) if text else ())
            except Exception as error:
                error.add_note(f"In {self.name}.encode, of the text {show(text)}.")
                raise
        try:
            lists = [getattr(ids, "ids", ids) for ids in documents]
            offsets = offsets_of(np.fromiter(map(len, lists), np.int64))
            values = checks.integers("ids", list(chain.from_iterable(lists)))
            if values.min(initial=0) >= 0:
                return Ragged(values, offsets)
        except (TypeError, ValueError):
            pass
        raise TokenizerError(
            f"{self.name}.encode must return a list of whole numbers, none of them negative; "
            f"found {show(next(filter(lambda ids: not isinstance(ids, tuple), documents), ()))}."
        )

    def end_id(self) -> int | None:
        return self._end_id

    def with_special_tokens(self) -> Encoder:
        other = copy.copy(self)
        other._encode = self._with_specials
        other.cache_key = self.cache_key and digest(self.cache_key)
        return other

    def for_targets(self) -> Encoder:
        tokenizer = self._tokenizer
        if not hasattr(tokenizer, "split_special_tokens"):
            return self

        def encode(text: str, **options: bool) -> Any:
            return tokenizer(text_target=text, verbose=False, **options)["input_ids"]

        other = copy.copy(self)
        other._encode = partial(encode, split_special_tokens=True)
        other._with_specials = partial(encode, split_special_tokens=False)
        other.closing = _ids_after(encode("a", add_special_tokens=False), encode("a"))
        other.cache_key = digest(self.cache_key, encode("a"))
        return other


def _ids_after(bare: list[int], framed: list[int]) -> tuple[int, ...]:
    """Return the ids that follow ``bare`` in ``framed``."""
    stops = (at + len(bare) for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
    return tuple(framed[next(stops, len(framed)) :]) if bare else ()


def _first_number(tokenizer: Any, *names: str) -> int | None:
    """Return the first number that some attributes or methods give. SentencePiece has -1 for none."""
    for name in names:
        value = getattr(tokenizer, name, None)
        value = value() if callable(value) else value
        if isinstance(value, int | np.integer) and value >= 0:
            return int(value)
    return None


def splitting_of(encode: Callable[[list[str]], list[list[int]]]) -> str | None:
    """Digest the ids that ``encode`` gives some fixed texts, or return None if it can't take them.

    The digest tells apart two tokenizers that have the same tokens, and cut a text into them
    differently.
    """
    try:
        return digest(encode(_SPLITTING_PROBES))[:12]
    except Exception:  # A small vocabulary may have no token for what it does not know.
        return None
