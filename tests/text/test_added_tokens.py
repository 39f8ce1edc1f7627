"""Added tokens are found where ``tokenizers`` finds them, whichever engine runs."""

import itertools
import json

import pytest
from helpers import ids_in
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

import packhorse as ph
from packhorse.text.resolve import resolve

PIECES = [
    "café",
    "cafe\u0301",
    "word",
    "y",
    "\u0323",
    "\u0338",
    "<x>",
    "  ",
    "\u212a",
    "\u1100\u1161",
]
TEXTS = ["plain words " * 50_000, *map("".join, itertools.product(PIECES, repeat=2))]


def early(text, **flags):
    return AddedToken(text, normalized=False, **flags)


def with_tokens(tokens):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_tokens(tokens)
    return tokenizer


@pytest.mark.parametrize(
    ("tokens", "fast"),
    [
        (["café"], True),
        ([early("café")], True),
        (["가"], True),
        (["word"], True),
        (["<x>"], True),
        ([early("yK")], True),
        (["  ", early("<x>")], True),
        (["cafe\u0301"], False),
        (["word", early("rdy")], False),
        ([early("<x>", rstrip=True), early("  ")], False),
    ],
    ids=lambda value: ascii(list(map(str, value))) if isinstance(value, list) else "",
)
def test_ids_are_those_of_tokenizers_in_text_that_no_sample_meets(tokens, fast):
    tokenizer = with_tokens(tokens)
    found = ids_in(ph.from_dict({"text": TEXTS}).tokenize(tokenizer, eos=False))
    assert found[1:] == [tokenizer.encode(text).ids for text in TEXTS[1:]]
    assert resolve(tokenizer).engine.fast.active == fast


def test_only_tokenizers_at_risk_have_another_recipe_than_their_first(tmp_path):
    """This is the digest of the options that the first release wrote."""
    for tokens, same in ((["  ", early("<x>")], True), (["café"], False)):
        out = tmp_path / str(same)
        ph.from_dict({"text": ["a"]}).tokenize(with_tokens(tokens), eos=False, out=out)
        options = json.loads((out / "manifest.json").read_text())["recipe"]["options"]
        assert (options == "34b950cd91bc25fffac626e04d64cdaf") == same
