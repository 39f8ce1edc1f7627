"""Whichever engine runs, the ids are those of ``tokenizers``, on text made to tell them apart."""

import functools
import json
import random
import string

import pyarrow as pa
import pytest
from helpers import hub, real
from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from packhorse.text import bpe, huggingface, memo, reference, wordwise
from packhorse.text.resolve import resolve

WORDS = ["the", "The", "then", "other", "ing", "##ing", "it's", "café", "İΣ", "কাজ", "می", "中文"]
DIGITS = ["0", "1", "12", "2024", "1234567", "২০", "۱۲۳", "²", "½", "Ⅷ", "１", "\U0001d7d8"]
SPACES = [*" " * 12, "  ", "\n", "\n\n  ", "\r\n", *"\t\r\x0b\x0c\x85\xa0\u2003\u2028\u3000\u200b"]
MARKS = [*"\u0301\u0323\u0308\u0338\u064e\u0651\u0654\u09bc\u09be\u09c7\u09cd\u3099\ufe0f\u0e33"]
FORMS = [*"ﬁＡ™©…´¨ßǅ\u212a\u09df\uff76\uff9e\u314f\u3131\u1100\u1161\u11a8가\ufdfa\uf900▁"]
CONTROLS = [*"\x00\x04\x1c\x1d\x7f\xad\u200c\u200d\u0600\u0d4e\ufeff\ufffd"]
UNKNOWN = ["\u088f", "\U00010940", "\U00011de0", "\U00050000", "😀", "🇧🇩", "Ж", "ℹ"]
ADDED = ["<x>", "<row_1_col_22>", "<row_1", "7up", "Qz9", "[S]", "qz9", "<unk>", "[UNK]"]
KNOWN = [WORDS, WORDS, DIGITS, SPACES, SPACES, MARKS, FORMS, [*string.punctuation, "---", "===="]]


def texts_of(seed, count, kinds=(*KNOWN, CONTROLS, UNKNOWN, ADDED)):
    rng = random.Random(seed)

    def piece():
        return rng.choice(rng.choice(kinds)) * rng.choices((1, 2, 60), (200, 20, 1))[0]

    return ["".join(piece() for _ in range(rng.randrange(16))) for _ in range(count)]


def trained(tokenizer, trainer, **options):
    texts = texts_of(0, 300, KNOWN)
    tokenizer.train_from_iterator(texts, trainer(vocab_size=700, show_progress=False, **options))
    return tokenizer


def byte_level(split, missing="", normalizer=None, spaced=False):
    """It is trained without its split, so it has merges across digits, which show a missed cut."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    alphabet = sorted(set(pre.ByteLevel.alphabet()) - set(missing))
    trained(tokenizer, trainers.BpeTrainer, initial_alphabet=alphabet)
    last = pre.ByteLevel(add_prefix_space=spaced)
    tokenizer.pre_tokenizer = pre.Sequence([split, last]) if split else last
    tokenizer.normalizer = normalizer
    return tokenizer


def word_piece(normalizer, split, prefix="##"):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]", max_input_chars_per_word=20))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, split
    options = {"special_tokens": ["[UNK]"], "continuing_subword_prefix": prefix}
    return trained(tokenizer, trainers.WordPieceTrainer, **options)


def unigram(normalizer, scheme="always", spells_bytes=False):
    """Its scores are tenths, so that paths tie, or differ only by rounding."""
    rng, split = random.Random(0), pre.Metaspace(prepend_scheme=scheme)
    words = " ".join(texts_of(0, 60, KNOWN)).split()
    spans = [f"▁{w}"[at : at + n] for w in words for at in range(4) for n in (1, 2, 3, 5)]
    pieces = ["<unk>", *rng.sample(sorted(set(spans) - {""}), 700), *"▁the-", "-"]
    pieces += [f"<0x{byte:02X}>" for byte in range(230) if spells_bytes]
    scored = [(piece, -rng.randrange(1, 9) / 10) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(scored, 0, spells_bytes))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), split])
    return tokenizer


@functools.cache
def sentencepiece_rules():
    return Tokenizer.from_pretrained(hub("google-t5/t5-small")).normalizer


QUICK = {
    "single digits, missing bytes": lambda: byte_level(pre.Digits(True), "Ąĝñ"),
    "uncased WordPiece": lambda: word_piece(norm.BertNormalizer(), pre.BertPreTokenizer()),
    "Unigram": lambda: unigram(norm.NFKC()),
}
KINDS = QUICK | {
    "missing bytes": lambda: byte_level(None, "Ąĝñ"),
    "runs of digits": lambda: byte_level(pre.Digits(False)),
    "three digits": lambda: byte_level(pre.Split(Regex(r"\p{N}{1,3}"), "isolated")),
    "ASCII digits": lambda: byte_level(pre.Split(Regex("[0-9]"), "isolated")),
    "digits, NFC": lambda: byte_level(pre.Digits(True), normalizer=norm.NFC()),
    "digits, a space before": lambda: byte_level(pre.Digits(False), spaced=True),
    "cased WordPiece": lambda: word_piece(
        norm.BertNormalizer(lowercase=False), pre.BertPreTokenizer()
    ),
    "WordPiece, runs of signs": lambda: word_piece(
        norm.Sequence([norm.NFKD(), norm.Lowercase()]), pre.Whitespace()
    ),
    "WordPiece, no prefix": lambda: word_piece(None, pre.WhitespaceSplit(), ""),
    "WordPiece, two splits": lambda: word_piece(
        norm.NFC(), pre.Sequence([pre.Whitespace(), pre.Digits(True)])
    ),
    "Unigram, SentencePiece's rules": lambda: unigram(sentencepiece_rules()),
    "Unigram, no mark": lambda: unigram(norm.Sequence([norm.StripAccents(), norm.NFC()]), "never"),
    "Unigram, bytes": lambda: unigram(None, spells_bytes=True),
}


@pytest.fixture(autouse=True)
def fresh_engines():
    yield
    huggingface._load_tokenizer.cache_clear()


def expect_same_ids(encoder, theirs, texts):
    found = encoder.encode(pa.array(["before", *texts], pa.large_string())[1:]).split()
    expected = theirs.encode_batch_fast(texts, add_special_tokens=False)
    differing = [t for t, a, b in zip(texts, found, expected, strict=True) if a.tolist() != b.ids]
    assert sorted(differing, key=len)[:3] == []
    assert encoder.engine.fast.active


def with_added_tokens(tokenizer):
    raw = functools.partial(AddedToken, normalized=False)
    tokenizer.add_tokens([raw("<x>", lstrip=True), raw("<row_1_col_22>"), raw("<row_1"), "Qz9"])
    tokenizer.add_tokens([raw("7up", rstrip=True)])
    tokenizer.add_special_tokens(["[S]"])
    return tokenizer


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in KINDS]
)
def test_ids_are_those_of_tokenizers(kind):
    theirs = with_added_tokens(KINDS[kind]())
    encoder = resolve(theirs).with_special_tokens()
    for seed in range(1, 3 if kind in QUICK else 6):
        expect_same_ids(encoder, theirs, texts_of(seed, 400))
    if kind != "digits, NFC":  # Beside an added token, that sends marks to the reference.
        assert set(map(chr, encoder.engine.fast._disputed)) <= {*UNKNOWN, "\u0600", "\u0d4e"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", QUICK)
def test_ids_stay_the_same_across_slices_and_after_forgetting(kind, monkeypatch):
    for module, name in [(bpe, "_SLICE_BYTES"), (wordwise, "_SLICE_BYTES"), (memo, "_SLICE_BYTES")]:
        monkeypatch.setattr(module, name, 300)
    monkeypatch.setattr(bpe, "_FRESH_AFTER_BYTES", 20_000)
    monkeypatch.setattr(memo, "_MOST_BYTES", 5000)
    monkeypatch.setattr(memo, "_FIRST_PLACES", 4)
    theirs = with_added_tokens(KINDS[kind]())
    encoder = resolve(theirs).with_special_tokens()
    for texts in (texts_of(7, 500), [], [""], ["", " ", ""], ["the" * 50_000], texts_of(8, 500)):
        expect_same_ids(encoder, theirs, texts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", QUICK)
def test_ordinary_text_is_not_left_to_tokenizers(kind, monkeypatch):
    encoder = resolve(with_added_tokens(KINDS[kind]()))
    assert encoder.engine.fast.active
    for name in ("_encode_slice", "_encode_groups"):
        monkeypatch.setattr(reference.ReferenceTokenizer, name, None)
    texts = texts_of(9, 100, [WORDS, DIGITS, SPACES, MARKS])
    assert len(encoder.encode(pa.array(texts, pa.large_string()))) == 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
    ],
)
def test_real_tokenizers_on_real_text(name):
    theirs = Tokenizer.from_pretrained(hub(name))
    texts = [path.read_text() for path in sorted(real("text/peps").iterdir())[::50]]
    for path in sorted(real("text/sib200").glob("*/dev.tsv")):
        texts += path.read_text().splitlines()
    with real("chat/gsm8k/test.jsonl").open() as file:
        texts += [json.loads(line)["answer"] for line in file]
    expect_same_ids(resolve(theirs).with_special_tokens(), theirs, texts + texts_of(10, 1000))
