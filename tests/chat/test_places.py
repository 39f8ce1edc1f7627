"""The tokens that a span of a chat overlaps are those that the offsets of ``tokenizers`` give."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from packhorse.chat.tokens import ChatTokenizer

USUAL = ["<s>", "the", "sum", " ", " ", "  ", "\n", "12", "é", "কাজ", "😀", "."]
# NFC makes the first longer by three bytes, and the second shorter by as many.
ODD = ["\u09df", "\u09c7\u09be", "▁", "\x04", " <m>", "<unk>"]


def trained(normalizer, split, *, over_bytes, strips=False):
    tokenizer = Tokenizer(
        models.BPE() if over_bytes else models.BPE(unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, split
    spelled = [f"<0x{n:02X}>" for n in range(256) if not over_bytes]
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<unk>", "<s>", *spelled],
        initial_alphabet=[b for b in pre.ByteLevel.alphabet() if b != "Ą" and over_bytes],
        show_progress=False,
    )
    tokenizer.train_from_iterator(["the sum of  the 12 sums.\n é কাজ"] * 3, trainer)
    tokenizer.add_tokens([AddedToken("<m>", lstrip=strips, normalized=False)])
    spec = json.loads(tokenizer.to_str())
    spec["added_tokens"] = [t for t in spec["added_tokens"] if t["content"] not in spelled]
    return Tokenizer.from_str(json.dumps(spec))


BYTES = pre.ByteLevel(add_prefix_space=False)
KINDS = {
    "NFC": lambda: trained(norm.NFC(), BYTES, over_bytes=True),
    "digits": lambda: trained(
        None, pre.Sequence([pre.Digits(True), BYTES]), over_bytes=True, strips=True
    ),
    "a space before": lambda: trained(None, pre.ByteLevel(), over_bytes=True, strips=True),
    "Gemma": lambda: trained(norm.Replace(" ", "▁"), None, over_bytes=False),
    "Llama 2": lambda: trained(
        None, pre.Metaspace(prepend_scheme="first", split=False), over_bytes=False
    ),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k == "NFC" else pytest.mark.slow) for k in KINDS]
)
def test_spans_have_the_tokens_of_the_offsets(kind):
    theirs, rng = KINDS[kind](), random.Random(0)
    texts = ["".join(rng.choices(USUAL * 2 + ODD, k=rng.randrange(1, 12))) for _ in range(1500)]
    spans = [(tuple(sorted(rng.sample(range(len(text) + 1), 2))),) for text in texts]
    ours = ChatTokenizer(theirs.to_str().encode(), ())
    ids, places = ours.encode(texts, spans)
    for text, ((start, stop),), found, place in zip(
        texts, spans, ids.split(), places.values.tolist(), strict=True
    ):
        expected = theirs.encode(text)
        assert found.tolist() == expected.ids
        before = sum(end <= start for _, end in expected.offsets)
        assert place == [before, sum(first < stop for first, _ in expected.offsets)], text
    assert (ours._fast is None) == (kind == "a space before")
