"""The encoder for tokenizers in Hugging Face's ``tokenizer.json`` format."""

import copy
import threading
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import msgspec
import pyarrow as pa

from packhorse.errors import TokenizerError
from packhorse.messages import listing, printable, show
from packhorse.text.encoder import Encoder, splitting_of
from packhorse.text.fast import FastTokenizer, hazards_of
from packhorse.text.reference import ReferenceTokenizer
from packhorse.text.templates import InputRules, rules_of
from packhorse.text.tokenizer_json import (
    build_tokenizer,
    framing_ids,
    is_unigram,
    make_plain,
    parse_spec,
    sample_of,
    size_of,
    stages,
)
from packhorse.util.arrays import Ragged
from packhorse.util.hashing import digest, digest_bytes

_END_SPELLINGS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>")


@dataclass(frozen=True)
class TokenizerConfig:
    """What the files beside a ``tokenizer.json`` add to it, above all its end and padding tokens."""

    eos: str | None = None
    pad: str | None = None
    model: dict[str, Any] = field(default_factory=dict)
    """What the model's settings say of its architecture."""
    model_eos_ids: tuple[int, ...] = ()
    """The model's own idea of its end token."""
    unreachable: str | None = None
    """The refusal to give, if a file that may name the end token can't be reached."""
    input_names: list[str] | None = None
    truncation_side: str | None = None
    inputs: InputRules | None = None
    """The rules that Transformers has, which stand for the last two and for the file's template."""
    original: Any = None
    """The tokenizer object, if the user has given one."""


class LoadedTokenizer:
    """A ``tokenizer.json`` that is parsed and built, which encoders share as that is slow.

    ``also_special`` are special though not so marked. ``from_object`` says that the text was written
    from an object, whose scores it is to keep exactly. With ``match_specials``, a text may spell
    special tokens.
    """

    def __init__(
        self, text: bytes, also_special: tuple[str, ...], from_object: bool, match_specials: bool
    ) -> None:
        spec = parse_spec(text)
        added = spec.get("added_tokens") or []
        chosen = [t for t in added if t.get("special") or t["content"] in also_special]
        self.specials: dict[int, str] = {token["id"]: token["content"] for token in chosen}
        hidden = {} if match_specials else self.specials
        self.added = [token["content"] for token in added if token["id"] not in hidden]
        self.size, self.sample = size_of(spec), sample_of(spec)
        rescored = from_object and is_unigram(spec)
        self.cache_key = digest(digest_bytes(text), sorted(self.specials), rescored)
        if match_specials:
            self.cache_key = digest(self.cache_key)
        self.truncation_side = str((spec.get("truncation") or {}).get("direction")).lower()
        splits = stages(spec, "pre_tokenizer")
        self.needs_spaces = any(each["type"] == "ByteLevel" for each in splits)
        make_plain(spec, hidden, self.cache_key)
        # Only gigatoken reads a model from this, and a large one is slow to parse again.
        self._spec = msgspec.json.encode(
            spec if "merges" in spec["model"] else spec | {"model": {}}
        )
        self.tokenizer = build_tokenizer(spec, rescored=from_object)
        self.splitting = splitting_of(ReferenceTokenizer(self.tokenizer).encode_lists)
        self._lock = threading.Lock()
        self.prefix, self.suffix = framing_ids(self.tokenizer)
        self.rules = 2 if hazards_of(spec, set(self.added)) else 1

    @cached_property
    def fast(self) -> FastTokenizer:
        """The fast tokenizer. It is loaded at first need, which a cached corpus never has."""
        tokenizer = self.tokenizer
        return FastTokenizer(parse_spec(self._spec), self.size, lambda: tokenizer, self.added)

    def encode(self, texts: pa.Array) -> Ragged:
        """Return the ids of each text, with no special tokens."""
        with self._lock:
            return self.fast.encode(texts)


_load_tokenizer = lru_cache(maxsize=2)(LoadedTokenizer)


class HuggingFaceEncoder(Encoder):
    """The encoder for a ``tokenizer.json``, with what the files beside it say about it."""

    def __init__(
        self,
        name: str,
        text: bytes,
        config: TokenizerConfig,
        *,
        from_object: bool = False,
        match_specials: bool = False,
    ) -> None:
        try:
            self.engine = _load_tokenizer(text, (config.eos or "",), from_object, match_specials)
        except Exception as error:  # tokenizers raises nothing narrower.
            raise TokenizerError(
                f"{show(name)} is not a tokenizer in the tokenizer.json format "
                f"({type(error).__name__}: {printable(error)[:200]})."
            ) from None
        self.name = name
        self.cache_key, self.rules = self.engine.cache_key, self.engine.rules
        self.size, self.sample = self.engine.size, self.engine.sample
        self.specials = self.engine.specials
        self.prefix, self.suffix = tuple(self.engine.prefix), tuple(self.engine.suffix)
        self.splitting, self.closing = self.engine.splitting, self.suffix
        pads = ("<pad>", "[PAD]") if config.pad is None else (config.pad,)
        self.pad_id = next((id for id in map(self.token_id, pads) if id is not None), None)
        self.model, self._config = config.model, config
        side = config.truncation_side or self.engine.truncation_side
        self.inputs = config.inputs or rules_of(self.engine.tokenizer, config.input_names, side)
        self.cuts_left, self.needs_spaces = self.inputs.cuts_left, self.engine.needs_spaces
        self._with_specials = partial(
            HuggingFaceEncoder, name, text, config, from_object=from_object, match_specials=True
        )

    def encode(self, texts: pa.Array) -> Ragged:
        return self.engine.encode(texts)

    def with_special_tokens(self) -> Encoder:
        other = self._with_specials()
        other.prefix, other.suffix, other.closing = self.prefix, self.suffix, self.closing
        return other

    def for_targets(self) -> Encoder:
        if self.inputs is None or not self.inputs.has_languages:
            return self
        if getattr(self._config.original, "tgt_lang", None) is None:
            raise TokenizerError(
                f"{show(self.name)} marks each text with its language. Load it with "
                "AutoTokenizer.from_pretrained(name, src_lang=, tgt_lang=), and pass the tokenizer "
                "itself."
            )
        tokenizer = copy.deepcopy(self._config.original)  # A call changes its settings.
        marked = tokenizer(text_target="a", return_special_tokens_mask=True)
        ids, special = marked["input_ids"], marked["special_tokens_mask"]
        other = copy.copy(self)
        other.prefix = tuple(ids[: special.index(0)])
        other.suffix = other.closing = tuple(ids[len(ids) - special[::-1].index(0) :])
        return other

    def token_id(self, token: str) -> int | None:
        special = super().token_id(token)
        return self.engine.tokenizer.token_to_id(token) if special is None else special

    def end_id(self) -> int | None:
        if len(ids := self._end_ids()) > 1:
            known = [self.specials[id] for id in ids]
            raise TokenizerError(
                f"The tokenizer {show(self.name)} does not say which of {listing(known)} is its "
                f"end token. Name it, as in eos={show(known[0])}, or pass eos=False."
            )
        return next(iter(ids), None)

    def likely_end_id(self) -> int | None:
        return next(iter(self._end_ids()), None)

    def _end_ids(self) -> list[int]:
        """Return the end token's id, or else all the ids that may be it."""
        plain = len(self.specials) == 1 and next(iter(self.specials.values())) in _END_SPELLINGS
        if self._config.unreachable is not None and not plain:
            raise TokenizerError(self._config.unreachable)
        if self._config.eos is not None and (named := self.token_id(self._config.eos)) is not None:
            return [named]
        if not plain:
            # A model's settings often keep the default of another vocabulary.
            for id in self._config.model_eos_ids:
                if id in self.specials:
                    return [id]
        return [id for id, text in self.specials.items() if text in _END_SPELLINGS]
