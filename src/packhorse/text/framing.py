"""Putting the begin and end tokens around each document, and minding text that spells special tokens.

A page about HTML mentions ``</s>``, and that is ordinary text. A rendered chat, or a file with the end
token between its documents, means them. Only their number tells the two apart, so where there are
many the user must say which it is.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import PipelineError, TokenizerError
from packhorse.messages import count, show
from packhorse.store.layout import offsets_in
from packhorse.store.metadata import Vocabulary
from packhorse.text.encoder import Encoder
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints, Ragged, id_type, offsets_of, read_only
from packhorse.util.hashing import digest
from packhorse.util.jit import kernel

_FEW = 10
_ONE_IN = 20
"""There are many if there are at least ``_FEW``, and one for every so many documents."""


_TURN_ENDS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|end|>", "<|return|>"),
    *("<end_of_turn>", "<turn|>", "<|end_of_turn|>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>"),
}
"""The tokens with which chat templates close a turn, where that is not the tokenizer's end token."""

_ROWS_CHECKED = 128
"""How many rows of each piece of a stream are searched for special tokens."""


class Framing:
    """An encoder together with the ids that go around each document.

    ``special_tokens`` says whether a text may spell special tokens, or is None if the user has not
    said.
    """

    def __init__(self, encoder: Encoder, eos: object, special_tokens: bool | None = None) -> None:
        checks.one_of("special_tokens", special_tokens, (None, False, True))
        self.encoder = encoder = encoder.with_special_tokens() if special_tokens else encoder
        self.special_tokens = special_tokens
        self.suffix, end_id = _resolve_eos(encoder, eos)
        self.vocabulary = Vocabulary(
            size=None if encoder.size is None else max(encoder.size, 1 + (end_id or 0)),
            eos_id=end_id,
            pad_id=_pad_id(encoder, end_id),
            name=encoder.name,
            sample=encoder.sample,
            splitting=encoder.splitting,
            closing=encoder.closing and encoder.closing + self.suffix[len(encoder.suffix) :],
            model=dict(encoder.model),
        )
        self.cache_key = digest(encoder.cache_key, self.suffix)[:12]
        self.end_token = encoder.specials.get(-1 if end_id is None else end_id)
        self.turn_ends: list[str] = []
        """The tokens after which a text is closed, and gets no end token, though space may follow."""
        if special_tokens and eos is True and self.end_token and self.suffix == (end_id,):
            usual = _TURN_ENDS.intersection(encoder.specials.values())
            self.turn_ends = sorted({self.end_token, *usual})

    def spellings(self, texts: pa.Array) -> Counter[str]:
        """Count the special tokens that the texts spell, and that become ordinary text."""
        specials = {} if self.special_tokens else self.encoder.specials
        return _count_spellings(texts, specials, self.vocabulary.eos_id)

    def check(self, texts: pa.Array, label: str) -> None:
        """Refuse some rows of a stream whose text seems to mean the special tokens that it spells."""
        if self.special_tokens is None:
            some = texts[:_ROWS_CHECKED]
            counts = self.spellings(some)
            if counts["special_token_text"] >= len(some) / _ONE_IN:  # One odd document ends no run.
                refuse_many(label, len(some), counts, self.end_token)

    def ids(self, texts: pa.Array) -> Ragged:
        """Encode each document between the ids that go around it. An empty one has no ids at all."""
        ids, filled = self.encoder.encode(texts), np.diff(offsets_in(texts)) > 0
        prefix, suffix = np.array(self.encoder.prefix, np.int64), np.array(self.suffix, np.int64)
        largest = max(int(ids.values.max(initial=0)), *prefix.tolist(), *suffix.tolist(), 0)
        starts, stops = ids.offsets[:-1], ids.offsets[1:]
        if self.special_tokens and self.encoder.specials:
            starts, stops = _body_bounds(ids, prefix, suffix)
        offsets = offsets_of((stops - starts + len(prefix) + len(suffix)) * filled)
        values = np.empty(offsets[-1], id_type(max(largest, (self.vocabulary.size or 1) - 1)))
        _frame(read_only(ids.values), read_only(starts), prefix, suffix, offsets, values)
        if self.turn_ends:
            closed = pc.match_substring_regex(texts, rf"(?:{_any_of(self.turn_ends)})\s*$")
            extra = closed.to_numpy(zero_copy_only=False) & (stops == ids.offsets[1:])
            values, offsets = np.delete(values, offsets[1:][extra] - 1), offsets - offsets_of(extra)
        return Ragged(values, offsets)


def _resolve_eos(encoder: Encoder, eos: object) -> tuple[tuple[int, ...], int | None]:
    """Return the ids that go after each document, and the end token's id, as ``eos`` asks."""
    own_end = encoder.suffix[-1] if encoder.suffix else None
    if encoder.ends_itself:
        own_end = encoder.end_id()
    if eos is None or eos is False or (eos is True and own_end is not None):
        return encoder.suffix, own_end
    if eos is True:
        end_id = encoder.end_id()
    elif isinstance(eos, str):
        end_id = encoder.token_id(eos)
        if end_id is None:
            ids = encoder.encode(pa.array([eos], pa.large_string())).values
            end_id = int(ids[0]) if len(ids) == 1 else None
        if end_id is None:
            raise TokenizerError(
                f"eos must be one token of {show(encoder.name)}, found {show(eos)}. "
                "Pass the token's id instead."
            )
    else:
        end_id = checks.whole("eos", eos, least=0, most=2**32 - 1)
    return encoder.suffix + (() if end_id in (None, own_end) else (end_id or 0,)), end_id


def _pad_id(encoder: Encoder, end_id: int | None) -> int:
    """Return the padding token, else the end token. A classification head finds a row's end by it."""
    if encoder.pad_id is not None:
        return encoder.pad_id
    return (encoder.likely_end_id() or 0) if end_id is None else end_id


def _body_bounds(ids: Ragged, prefix: Ints, suffix: Ints) -> tuple[Ints, Ints]:
    """Return each document's bounds, without the ids around it that its own text has spelled."""
    starts, stops = ids.offsets[:-1].copy(), ids.offsets[1:].copy()
    for run, edges, sign in ((prefix, starts, 1), (suffix, stops, -1)):
        rows = np.flatnonzero(stops - starts >= len(run))
        at = edges[rows, None] + np.arange(len(run)) - (len(run) if sign < 0 else 0)
        edges[rows[(ids.values[at] == run).all(axis=1)]] += sign * len(run)
    return starts, stops


@kernel
def _frame(ids: Array, starts: Ints, prefix: Ints, suffix: Ints, offsets: Ints, out: Array) -> None:
    """Write each document that is not empty to ``out``, between the prefix and the suffix."""
    for row in range(len(offsets) - 1):
        document = out[offsets[row] : offsets[row + 1]]
        if len(document):
            for i in range(len(prefix)):
                document[i] = prefix[i]
            body = document[len(prefix) :]
            tokens = ids[starts[row] : starts[row] + len(body) - len(suffix)]
            for i in range(len(tokens)):
                body[i] = tokens[i]
            for i in range(len(suffix)):
                body[len(tokens) + i] = suffix[i]


def _any_of(texts: Iterable[str]) -> str:
    """Return a pattern for Arrow that matches each of some texts as it is spelled."""
    return "|".join("".join(f"\\x{{{ord(c):x}}}" for c in text) for text in texts)


def _count_spellings(texts: pa.Array, specials: dict[int, str], end_id: int | None) -> Counter[str]:
    """Count the documents that spell a special token, those with the end token, and all spellings."""
    if not specials:
        return Counter()
    pattern = _any_of(specials.values())
    spelling = texts.filter(pc.match_substring_regex(texts, pattern))
    if not len(spelling):
        return Counter()
    end = specials.get(-1 if end_id is None else end_id)
    return Counter(
        special_token_text=len(spelling),
        end_token_text=0 if end is None else pc.match_substring(spelling, end).true_count,
        special_token_spellings=pc.sum(pc.count_substring_regex(spelling, pattern)).as_py(),
    )


def describe_spellings(counts: Counter[str], end_token: str | None) -> tuple[str, str]:
    """Say what was counted, and advise on a file that may have the end token between documents."""
    if not counts["end_token_text"]:
        documents = count(counts["special_token_text"], "document")
        return f"a special token is spelled in {documents}", ""
    return (
        f"the end token, {show(end_token)}, is spelled in "
        f"{count(counts['end_token_text'], 'document')}",
        f" If it separates documents in text files, read them with separator={show(end_token)}.",
    )


def refuse_many(label: str, rows: int, counts: Counter[str], end_token: str | None) -> None:
    """Refuse text that spells special tokens too often to be only mentioning them."""
    documents = counts["special_token_text"]
    # A store may have counted only the documents.
    spellings = counts["special_token_spellings"] or (documents and max(documents, _FEW))
    if spellings >= max(_FEW, rows / _ONE_IN):
        found, advice = describe_spellings(counts, end_token)
        raise PipelineError(
            f"{label}: {found} of {rows:,}, which is too often to be taken for ordinary text.{advice} "
            "Pass special_tokens=True to give such spellings the tokens' ids, as rendered chats need, "
            "or special_tokens=False if they are ordinary text."
        )
