"""Decoding token ids to text, in runs that are learned and runs that are not."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tokenizers

from packhorse.errors import TokenizerError
from packhorse.fitted.vocab import Vocab
from packhorse.store.metadata import Vocabulary
from packhorse.text.huggingface import HuggingFaceEncoder
from packhorse.text.resolve import resolve
from packhorse.util.arrays import IGNORE

Decode: TypeAlias = Callable[[list[int]], str]
_REPEATED = re.compile(r"(<[^<>\s]{1,40}>)\1{3,}")
_LONGEST_CHARACTER = 4


class TextRun(NamedTuple):
    """A stretch of text whose tokens all have labels, or all have none."""

    learned: bool
    text: str


def decoder_of(tokenizer: Any) -> Decode | None:
    """Return the decoder of a tokenizer in any form that ``.tokenize()`` or ``.chat()`` takes.

    The result is None for a tokenizer that can't decode.
    """
    if isinstance(tokenizer, str) and tokenizer == "bytes":
        return _from_bytes
    if Vocab.is_saved_at(tokenizer):
        tokenizer = Vocab.load(tokenizer)
    if isinstance(tokenizer, str | os.PathLike):
        encoder = resolve(tokenizer)
        assert isinstance(encoder, HuggingFaceEncoder)
        return partial(_from_file, encoder)
    if isinstance(tokenizer, tokenizers.Tokenizer):
        return partial(tokenizer.decode, skip_special_tokens=False)
    if hasattr(tokenizer, "apply_chat_template"):
        decode = getattr(tokenizer, "tokenizer", tokenizer).decode
        return partial(decode, clean_up_tokenization_spaces=False)
    return getattr(tokenizer, "decode", None)


def known_decoder(vocabulary: Vocabulary) -> Decode | None:
    """Return the decoder of the tokenizer that some data names, if it is on this machine.

    The name may be just that of a class, so the Hub is not asked for it.
    """
    import huggingface_hub

    name = vocabulary.name
    if name is None or name == "bytes":
        return None if name is None else _from_bytes
    try:
        if not os.path.exists(name):
            cached = huggingface_hub.try_to_load_from_cache(name, "tokenizer.json")
            name = cached if isinstance(cached, str) else None
        encoder = None if name is None else resolve(name)
    except (TokenizerError, ValueError):
        return None
    # Another tokenizer may have taken the name since.
    if not isinstance(encoder, HuggingFaceEncoder) or encoder.size != vocabulary.size:
        return None
    return partial(_from_file, encoder) if vocabulary.sample in (None, encoder.sample) else None


def _from_bytes(ids: list[int]) -> str:
    spelled = (
        bytes([id]) if 0 <= id < 256 else b"<end>" if id == 256 else b"<%d>" % id for id in ids
    )
    return b"".join(spelled).decode(errors="replace")


def _from_file(encoder: HuggingFaceEncoder, ids: list[int]) -> str:
    text = encoder.engine.tokenizer.decode(ids, skip_special_tokens=False)
    # The engine has spellings of its own for special tokens, so that no text can make them.
    private = rf"<{encoder.cache_key}(\d+)>"
    return re.sub(private, lambda match: encoder.specials[int(match[1])], text)


def runs_of(ids: Sequence[int], labels: Sequence[int], decode: Decode) -> list[TextRun]:
    """Decode some ids, and cut the text where labels begin and end.

    A character may take several tokens, and is learned if any of them is.

    >>> runs_of([97, 195, 169, 98], [-100, -100, 169, 98], decoder_of("bytes"))
    [TextRun(learned=False, text='a'), TextRun(learned=True, text='éb')]
    """
    ids, learned = np.asarray(ids).tolist(), np.asarray(labels) != IGNORE
    whole, runs, start = decode(ids), list[TextRun](), 0
    stops = [*(np.flatnonzero(learned[1:] != learned[:-1]) + 1).tolist(), len(ids)]
    for stop in stops if ids else ():
        kept = bool(learned[stop - 1])
        end = len(whole) if stop == len(ids) else _end_of(ids[:stop], kept, whole, decode)
        if end > start:
            before = runs.pop().text if runs and runs[-1].learned == kept else ""
            runs.append(TextRun(kept, before + whole[start:end]))
            start = end
    return runs


def _end_of(ids: list[int], learned: bool, whole: str, decode: Decode) -> int:
    """Return where the text of the first ids ends in ``whole``, which is the text of all."""
    text = decode(ids)
    if whole.startswith(text):
        return len(text)
    # Some decoders give up on a whole run of bytes if its last character is unfinished.
    shorter = (decode(ids[:-back]) for back in range(1, _LONGEST_CHARACTER))
    agreed = max(len(os.path.commonprefix([each, whole])) for each in (text, *shorter))  # noqa: RUF071
    return agreed + (learned and text.endswith("\ufffd"))


def fold_repeats(text: str) -> str:
    """Replace each long run of one placeholder in a text by its count.

    >>> fold_repeats("<image>" * 64)
    '<image> x 64'
    """
    return _REPEATED.sub(lambda run: f"{run[1]} x {len(run[0]) // len(run[1])}", text)
