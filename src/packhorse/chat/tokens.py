"""Turning rendered conversations into ids, and places in their text into places among the ids."""

import functools
import re
import threading
import unicodedata
from bisect import bisect_left, bisect_right
from itertools import chain
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from tokenizers.pre_tokenizers import ByteLevel

from packhorse.chat.spans import Span
from packhorse.errors import Fault, TokenizerError
from packhorse.messages import show
from packhorse.store.layout import offsets_in
from packhorse.text.encoder import concatenate_ids, join_ids, splitting_of
from packhorse.text.fast import FastTokenizer
from packhorse.text.reference import ReferenceTokenizer
from packhorse.text.tokenizer_json import (
    Spec,
    build_tokenizer,
    is_byte_level,
    is_unigram,
    parse_spec,
    sample_of,
    size_of,
    stages,
)
from packhorse.util.arrays import Ints, Ragged, offsets_of
from packhorse.util.hashing import digest_bytes

BREAK = "\ufdd0"
"""Put inside the spelling of a special token, it makes that ordinary text. It gets no token itself."""

_ROWS = 256
_SPACE = "▁"
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_NO_WIDTH = 1 << 32


class ChatTokenizer:
    """The tokenizer as ``apply_chat_template`` runs it: with its special tokens, and adding none."""

    def __init__(self, text: bytes, also_special: tuple[str, ...]) -> None:
        self._spec = spec = parse_spec(text)
        settings = spec.get("truncation"), spec.get("padding"), spec["model"].get("dropout")
        self._is_as_given = not any(settings) and not is_unigram(spec)
        spec["truncation"] = spec["padding"] = spec["post_processor"] = None
        if "merges" in spec["model"]:
            spec["model"]["dropout"] = None
        self.cache_key = digest_bytes(msgspec.json.encode(spec) + b"rescored" * is_unigram(spec))
        added = spec.get("added_tokens") or []
        chosen = [t for t in added if t["special"] or t["content"] in also_special]
        self._ids = np.array([token["id"] for token in chosen], np.int64)
        spellings = sorted(
            {t["content"] for t in chosen} | set(also_special), key=len, reverse=True
        )
        self.specials = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self.size, self.sample = size_of(spec), sample_of(spec)
        self._unknown = spec["model"].get("unk_token")
        self._is_byte_level = is_byte_level(spec)
        self._composes = any(stage["type"] == "NFC" for stage in stages(spec, "normalizer"))
        self._lock = threading.Lock()
        self._build = functools.cache(functools.partial(build_tokenizer, spec))
        self.original: Any = None
        """The Tokenizer that this was made from, which saves building one for the checks."""

    def splitting(self, backend: Any) -> str | None:
        """Return a digest of the ids of some fixed texts, as ``Vocabulary`` keeps it.

        ``backend`` is the tokenizer that this was made from. It is used where that saves a build.
        """
        tokenizer = backend if self._is_as_given else self._build()
        return splitting_of(ReferenceTokenizer(tokenizer).encode_lists)

    @functools.cached_property
    def _escaping(self) -> Any:
        """The tokenizer for escaped texts, which looks for special tokens and then drops the breaks."""
        spec = dict(self._spec)
        erase = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = [erase, *[spec["normalizer"]] * bool(spec.get("normalizer"))]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        spec["added_tokens"] = [
            token | {"normalized": False} if token["id"] in self._ids else token
            for token in spec.get("added_tokens") or ()
        ]
        return build_tokenizer(spec)

    @functools.cached_property
    def _fast(self) -> tuple[FastTokenizer, Ints] | None:
        """The fast tokenizer, with each token's length, if those show where the tokens are."""
        spec = self._spec
        if (widths := _widths_of(spec, self.size)) is None:
            return None
        added = [token["content"] for token in spec.get("added_tokens") or ()]
        fast = FastTokenizer(spec, self.size, self._build, added, self.original)
        return (fast, widths) if fast.active else None

    def _keeps_bytes(self, text: str) -> bool:
        """Return whether a text beyond ASCII reaches the model with its characters as they are."""
        if BREAK in text or (_SPACE in text and not self._is_byte_level):
            return False
        return not self._composes or unicodedata.is_normalized("NFC", text)

    def escape(self, value: Any) -> Any:
        """Return a value with a ``BREAK`` inside each special token that its texts spell."""
        if isinstance(value, str):
            return self.specials.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value

    def check_escaped(self, text: str) -> None:
        """Refuse a text whose broken spellings become special tokens all the same."""
        ids = self._escaping.encode(text, add_special_tokens=False).ids
        unknown = self._unknown and self._escaping.token_to_id(self._unknown)
        found = np.isin(ids, self._ids[self._ids != unknown]).sum()
        if found > len(self.specials.findall(text)):
            raise Fault(
                "it spells a special token, which this tokenizer can't take as ordinary text. Remove "
                "it, or pass special_tokens=True."
            )

    def encode(self, texts: list[str], spans: list[tuple[Span, ...]]) -> tuple[Ragged, Ragged]:
        """Return each text's ids, and for each of its spans the tokens that overlap it, as n x 2."""
        counts = np.fromiter(map(len, spans), np.int64, len(spans))
        places = Ragged(np.empty((counts.sum(), 2), np.int64), offsets_of(counts))
        with self._lock:
            ids, done = self._encode_fast(texts, spans, places)
        rest = np.flatnonzero(~done)
        if not len(rest):
            return ids, places
        pieces, choice = [ids], np.arange(len(texts))
        broken = np.array([BREAK in texts[row] for row in rest.tolist()])
        for rows, has_breaks in ((rest[~broken], False), (rest[broken], True)):
            choice[rows] = sum(map(len, pieces)) + np.arange(len(rows))
            for start in range(0, len(rows), _ROWS):
                some = rows[start : start + _ROWS].tolist()
                tokenizer = self._escaping if has_breaks else self._build()
                found = tokenizer.encode_batch([texts[row] for row in some], False, False)
                pieces.append(join_ids([each.ids for each in found]))
                for row, each in zip(some, found, strict=True):
                    offsets = each.offsets
                    for at, (first, stop) in enumerate(spans[row], places.offsets[row]):
                        places.values[at] = (
                            bisect_right(offsets, first, key=itemgetter(1)),
                            bisect_left(offsets, stop, key=itemgetter(0)),
                        )
        return concatenate_ids(pieces).take(choice), places

    def _encode_fast(
        self, texts: list[str], spans: list[tuple[Span, ...]], places: Ragged
    ) -> tuple[Ragged, Any]:
        """Encode the fast way and fill in ``places``. Return the ids, and for which texts both hold."""
        if not texts or self._fast is None:
            return join_ids([()] * len(texts)), np.zeros(len(texts), bool)
        (fast, widths), array = self._fast, pa.array(texts, pa.large_string())
        ids = fast.encode(array)
        ends = offsets_of(widths[ids.values])
        edges = chain.from_iterable(
            chain.from_iterable(text_spans)
            if text.isascii()
            else (len(text[:at].encode()) for span in text_spans for at in span)
            for text, text_spans in zip(texts, spans, strict=True)
        )
        firsts = np.repeat(ids.offsets[:-1], places.lengths())
        bytes_at = (
            np.fromiter(edges, np.int64, places.values.size).reshape(-1, 2) + ends[firsts, None]
        )
        places.values[:, 0] = ends.searchsorted(bytes_at[:, 0], "right") - 1 - firsts
        places.values[:, 1] = ends.searchsorted(bytes_at[:, 1]) - firsts
        whole = np.diff(ends[ids.offsets]) == np.diff(offsets_in(array))
        return ids, whole & np.array([text.isascii() or self._keeps_bytes(text) for text in texts])


def _widths_of(spec: Spec, size: int) -> Ints | None:
    """Return how many bytes of a text each token stands for, or None if a sum could not check that.

    A text whose tokens do not add up to it goes to the reference. So errors must not cancel: over
    bytes a tokenizer may only drop some, and else it may only add some.
    """
    model, added = spec["model"], spec.get("added_tokens") or []
    vocabulary, widths = model["vocab"], np.zeros(size, np.int64)
    if is_byte_level(spec):
        if any(stage.get("add_prefix_space") for stage in stages(spec, "pre_tokenizer")):
            return None
        widths[np.fromiter(vocabulary.values(), int)] = np.fromiter(map(len, vocabulary), int)
    elif "merges" in model and model.get("byte_fallback"):
        strips = any(token.get("lstrip") or token.get("rstrip") for token in added)
        changes = any(stage != _MARKS_SPACES for stage in stages(spec, "normalizer"))
        if strips or changes or model.get("unk_token") not in vocabulary:
            return None
        sizes = [len(token.replace(_SPACE, " ").encode()) for token in vocabulary]
        widths[list(vocabulary.values())] = sizes
        widths[[vocabulary[b] for n in range(256) if (b := f"<0x{n:02X}>") in vocabulary]] = 1
    else:
        return None
    widths[[token["id"] for token in added]] = [len(token["content"].encode()) for token in added]
    has_every_byte = is_byte_level(spec) and all(b in vocabulary for b in ByteLevel.alphabet())
    if model.get("unk_token") in vocabulary and not has_every_byte:
        widths[vocabulary[model["unk_token"]]] = _NO_WIDTH
    return widths


_load_chat_tokenizer = functools.lru_cache(maxsize=2)(ChatTokenizer)


def chat_tokenizer_for(tokenizer: Any, also_special: tuple[str, ...]) -> ChatTokenizer:
    """Return the ChatTokenizer for a tokenizer of Transformers."""
    try:
        text = tokenizer.backend_tokenizer.to_str().encode()
    except Exception:  # It has no such backend, or a component written in Python.
        raise TokenizerError(
            f"{show(type(tokenizer).__name__)} can't say where its tokens are in a text. Pass the "
            "model's fast tokenizer, which has a tokenizer.json."
        ) from None
    loaded = _load_chat_tokenizer(text, also_special)
    loaded.original = tokenizer.backend_tokenizer
    return loaded
