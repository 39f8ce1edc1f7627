"""The contents of a ``tokenizer.json``: parsing them, what they say, and building the tokenizer."""

from typing import Any, TypeAlias

import msgspec
import tokenizers

from packhorse.util.hashing import digest

Spec: TypeAlias = dict[str, Any]
_Members = dict[str, msgspec.Raw]
_SAMPLED = 64


def parse_spec(text: bytes) -> Spec:
    """Parse a ``tokenizer.json``, but leave its merges as text.

    They are only passed on, and so many small lists set off a collection of the whole heap.
    """
    spec: Spec = msgspec.json.decode(text, type=_Members)
    model = msgspec.json.decode(spec["model"], type=_Members)
    model = {k: raw if k == "merges" else msgspec.json.decode(raw) for k, raw in model.items()}
    return {k: model if k == "model" else msgspec.json.decode(raw) for k, raw in spec.items()}


def size_of(spec: Spec) -> int:
    """Return the size of the vocabulary, which is one more than the largest id."""
    vocabulary = spec["model"]["vocab"]
    largest = len(vocabulary) - 1 if isinstance(vocabulary, list) else max(vocabulary.values())
    return int(1 + max([largest, *(token["id"] for token in spec.get("added_tokens") or ())]))


def sample_of(spec: Spec) -> str:
    """Digest evenly spaced tokens from the middle half of the ids, to tell vocabularies apart.

    Special tokens lie at the ends, and a tuned model may give them other spellings than its base.
    """
    vocabulary, size = spec["model"]["vocab"], size_of(spec)
    ids = set(range(size // 4, size - size // 4, max(1, size // (2 * _SAMPLED))))
    if isinstance(vocabulary, list):
        tokens = {id: vocabulary[id][0] for id in ids if id < len(vocabulary)}
    else:
        tokens = {id: token for token, id in vocabulary.items() if id in ids}
    return digest(sorted(tokens.items()))[:12]


def stages(spec: Spec, kind: str) -> list[Spec]:
    """Return the steps of a tokenizer's "normalizer" or its "pre_tokenizer", in order."""
    if (stage := spec.get(kind)) is None:
        return []
    inner = stage.get("normalizers", stage.get("pretokenizers"))
    return [stage] if inner is None else [s for each in inner for s in stages({kind: each}, kind)]


def is_byte_level(spec: Spec) -> bool:
    """Return whether a tokenizer's tokens are runs of a text's bytes."""
    splits = stages(spec, "pre_tokenizer")
    return "merges" in spec["model"] and any(stage["type"] == "ByteLevel" for stage in splits)


def framing_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that a tokenizer puts before a document, and those that it puts after."""
    marker = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 2**31}, unk_token="a"))
    encoding, step = marker.encode("a"), tokenizer.post_processor
    ids = (encoding if step is None else step.process(encoding)).ids
    return ids[: ids.index(2**31)], ids[ids.index(2**31) + 1 :]


def is_unigram(spec: Spec) -> bool:
    """Return whether a tokenizer's model has scores, which ``tokenizers`` may read back one bit off."""
    return bool(spec["model"].get("type") == "Unigram")


def build_tokenizer(spec: Spec, *, rescored: bool = True) -> Any:
    """Build the tokenizer. With ``rescored``, its scores are set again, as one bit can break a tie."""
    tokenizer, model = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(spec)), spec["model"]
    if rescored and is_unigram(spec):
        pieces, fallback = list(map(tuple, model["vocab"])), model.get("byte_fallback", False)
        tokenizer.model = tokenizers.models.Unigram(pieces, model["unk_id"], fallback)
    return tokenizer


def make_plain(spec: Spec, specials: dict[int, str], salt: str) -> None:
    """Take away truncation, padding and dropout, and every way for text to spell a special token.

    Not matching the added tokens is not enough, since a Unigram or word-level model also has them
    in its own vocabulary. Removing them would renumber the tokens that follow. So they keep their
    ids and get spellings that no text has.
    """
    spec["truncation"] = spec["padding"] = None
    model = spec["model"]
    vocabulary = model["vocab"]
    bpe = "merges" in model
    if bpe:
        model["dropout"] = None
    hidden = {text: f"<{salt}{id}>" for id, text in specials.items()}

    # BPE reaches its vocabulary only through merges, and those must keep their spellings.
    kept = {text for text in hidden if bpe and text in vocabulary}
    spec["added_tokens"] = [
        token | {"content": hidden.get(token["content"], token["content"])}
        for token in spec.get("added_tokens") or ()
        if token["content"] not in kept
    ]
    if isinstance(vocabulary, list):
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in vocabulary]
    elif not bpe:
        model["vocab"] = {hidden.get(piece, piece): id for piece, id in vocabulary.items()}
        if "unk_token" in model:
            model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
