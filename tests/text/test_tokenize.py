import json
import sys

import numpy as np
import pyarrow as pa
import pytest
import tiktoken
import transformers
from helpers import hub, ids_in, loader, real, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import packhorse as ph
from packhorse.text import fast, huggingface, reference, wordwise
from packhorse.text.resolve import resolve
from packhorse.util.arrays import Ragged

GPT2 = "openai-community/gpt2"
TEXTS = ["Hello, world!", "  আমি বাংলায় গান গাই।\n\n", "naïve 😀 it's 12345"]
END = "<|endoftext|>"


def tokenized(texts, tokenizer, **options):
    return ids_in(ph.from_dict({"text": texts}).tokenize(tokenizer, **options))


def trained(kind="byte-level", specials=(END,)):
    """A small tokenizer in the style of GPT-2 or of Llama 2."""
    if kind == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        specials, options = [*specials, *(f"<0x{n:02X}>" for n in range(256))], {}
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=list(specials), show_progress=False, **options
    )
    tokenizer.train_from_iterator([*TEXTS, *fast._PROBES[:9]] * 2, trainer)
    spec = json.loads(tokenizer.to_str())
    spec["added_tokens"] = [t for t in spec["added_tokens"] if not t["content"].startswith("<0x")]
    return Tokenizer.from_str(json.dumps(spec))


@pytest.fixture(autouse=True)
def fresh_engines():
    yield
    huggingface._load_tokenizer.cache_clear()


@pytest.mark.parametrize(
    ("name", "added"),
    [
        (GPT2, [50256]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", [2]),
        ("google-bert/bert-base-uncased", []),
        ("google-t5/t5-small", []),
        ("FacebookAI/roberta-base", []),
    ],
)
def test_ids_are_the_tokenizers_own_with_one_end_token(name, added):
    theirs = Tokenizer.from_pretrained(hub(name))
    assert tokenized(TEXTS, name) == [theirs.encode(text).ids + added for text in TEXTS]


def test_the_real_corpus_has_its_published_number_of_tokens():
    docs = ph.read(real("text/peps")).tokenize(hub(GPT2))
    assert (len(docs), docs.num_tokens) == (694, 3_928_806 + 694)
    batches = loader(docs.shuffle(seed=0).pack(2048).batch(8))
    assert sum(int(batch.lengths.sum()) for batch in batches) == docs.num_tokens


def test_a_file_a_folder_and_objects_all_give_the_same_ids(tmp_path):
    plain = trained(specials=["<pad>", "<stop>", END])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, eos_token="<stop>", pad_token="<pad>"
    )
    wrapped.save_pretrained(tmp_path)
    expected = [plain.encode(text).ids for text in TEXTS]
    for tokenizer in (wrapped, tmp_path, str(tmp_path / "tokenizer.json")):
        assert tokenized(TEXTS, tokenizer) == [[*ids, 1] for ids in expected]
    assert tokenized(TEXTS, plain) == [[*ids, 2] for ids in expected]


def test_a_unigram_object_breaks_ties_as_it_does_by_itself():
    theirs = transformers.AutoTokenizer.from_pretrained(hub("google-t5/t5-small"))
    texts = ["-" * n for n in range(1, 30)] + TEXTS
    assert tokenized(texts, theirs) == theirs(texts)["input_ids"]


def test_the_end_token_can_be_chosen():
    tokenizer = trained(specials=["<s>", "</s>", END])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    ids = tokenizer.encode("a").ids
    with pytest.raises(ph.TokenizerError, match='Name it, as in eos="</s>"'):
        tokenized(["a"], tokenizer)
    for eos, ending in (("</s>", [1]), (70_000, [70_000]), (0, [0]), (False, []), (None, [])):
        assert tokenized(["a"], tokenizer, eos=eos) == [ids + ending]
    assert tokenized(["a"], "bytes", eos="\n") == [[97, 10]]
    with pytest.raises(ph.TokenizerError, match="must be one token"):
        tokenized(["a"], tokenizer, eos="no such token")


def test_saved_truncation_padding_and_dropout_are_ignored():
    tokenizer = trained()
    expected = [[*tokenizer.encode(text).ids, 0] for text in TEXTS]
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=99)
    tokenizer.model.dropout = 0.9
    assert tokenized(TEXTS, tokenizer) == expected
    assert tokenizer.truncation["max_length"] == 2


def test_text_that_spells_the_end_token_stays_text():
    tokenizer = trained()
    with pytest.warns(ph.PackhorseWarning) as caught:
        ids = tokenized([f"a{END}b", END, "c"], tokenizer)
    assert len(caught) == 1
    assert "spelled in 2 documents" in str(caught[0].message)
    assert f'separator="{END}"' in str(caught[0].message)
    assert caught[0].filename == __file__
    assert [document.count(0) for document in ids] == [1, 1, 1]
    assert tokenizer.decode(ids[0]) == f"a{END}b"


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_special_tokens_within_the_model_itself_are_not_spelled_either(name):
    encoder = resolve(hub(name))
    spelled = {id: text for id, text in encoder.specials.items() if "unk" not in text.lower()}
    (ids,) = tokenized([" ".join(spelled.values())], name, special_tokens=False)
    assert not set(ids[len(encoder.prefix) : -1]) & set(spelled)


def test_ordinary_added_tokens_keep_their_ids_and_widen_the_store(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(65_535)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([END])
    tokenizer.add_tokens(["new"])
    assert tokenized(["7 new"], tokenizer) == [[7, 65_536, 65_535]]
    ph.from_dict({"text": ["7"]}).tokenize(tokenizer, out=tmp_path / "s")
    assert np.load(tmp_path / "s/input_ids.values.npy").dtype == np.uint32


def test_a_changed_tokenizer_file_rebuilds(tmp_path):
    path = str(tmp_path / "mine.json")
    for specials, end in (([END], 0), (["<pad>", END], 1)):
        trained(specials=specials).save(path)
        assert tokenized(["a"], path)[0][-1] == end


TRICKY = st.sampled_from(
    ["'s", " ", "  ", "\n", "\r\n", "123", "a", "ক্ষ", "\u088f", "\U00010940", END, "▁"]
)


@pytest.mark.filterwarnings("ignore::packhorse.PackhorseWarning")
@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", GPT2])
def test_gigatoken_and_tokenizers_give_the_same_ids(kind):
    theirs = Tokenizer.from_pretrained(hub(kind)) if kind == GPT2 else trained(kind)
    encoder = resolve(theirs)
    theirs.encode_special_tokens = True

    @settings(max_examples=150)
    @given(st.lists(st.lists(TRICKY | st.text(max_size=8), max_size=12).map("".join), min_size=1))
    def check(texts):
        found = encoder.encode(pa.array(texts, pa.large_string())).split()
        assert [ids.tolist() for ids in found] == [theirs.encode(text).ids for text in texts]

    check()
    assert encoder.engine.fast.active


SPACED = st.sampled_from(
    [*"\t\x0b\x0c\x00\x1c\x85\xa0\u0301\u0600\u200d\u3000\ufeffΣ中.-", "word", "x" * 120, "\n  "]
)


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
    ],
)
def test_word_by_word_gives_the_same_ids(name, monkeypatch):
    monkeypatch.setattr(wordwise, "_SLICE_BYTES", 150)
    monkeypatch.setattr(reference, "_WORDS_A_GROUP", 3)
    theirs = Tokenizer.from_pretrained(hub(name))
    encoder = resolve(theirs)
    parts = st.lists(TRICKY | SPACED | st.text(max_size=4), max_size=12)

    @settings(max_examples=100)
    @given(st.lists(parts.map("".join), min_size=1))
    def check(texts):
        found = encoder.encode(pa.array(["before", *texts], pa.large_string())[1:]).split()
        expected = [theirs.encode(text, add_special_tokens=False).ids for text in texts]
        assert [ids.tolist() for ids in found] == expected

    check()
    assert encoder.engine.fast.active


@pytest.mark.parametrize("across", ["added token", "normalizer", "no split"])
def test_a_tokenizer_that_looks_across_a_space_is_not_taken_word_by_word(across):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "new": 1, "york": 2, "new york": 3}, "?"))
    tokenizer.pre_tokenizer = None if across == "no split" else pre_tokenizers.Whitespace()
    if across == "added token":
        tokenizer.add_tokens(["new york"])
    if across == "normalizer":
        tokenizer.normalizer = normalizers.Replace("new york", "york")
    assert not wordwise.goes_by_words(json.loads(tokenizer.to_str()))
    assert tokenized(["new york"], tokenizer, eos=False) == [tokenizer.encode("new york").ids]


def test_a_rare_character_that_no_sample_meets_still_gets_the_right_ids():
    texts = ["plain words " * 100] * 200
    texts[77] += "a\u088f's"  # A letter only since Unicode 17.
    theirs = Tokenizer.from_pretrained(hub(GPT2))
    assert tokenized(texts, GPT2, eos=False)[77] == theirs.encode(texts[77]).ids
    assert resolve(GPT2).engine.fast.active


def test_gigatoken_is_dropped_when_a_sample_disagrees(monkeypatch):
    run = fast.FastTokenizer._run

    def faulty(self, texts):
        ids = run(self, texts)
        return Ragged(ids.values + any("zebra" in text for text in texts.to_pylist()), ids.offsets)

    monkeypatch.setattr(fast.FastTokenizer, "_run", faulty)
    tokenizer = trained()
    assert tokenized(["a zebra"], tokenizer, eos=False) == [tokenizer.encode("a zebra").ids]
    assert not resolve(tokenizer).engine.fast.active


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_without_gigatoken_long_documents_are_cut_without_changing_an_id(monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    monkeypatch.setattr(reference, "PIECE_CHARACTERS", 40)
    tokenizer, texts = trained(kind), ["short", " ".join(TEXTS * 30), "x" * 500, "end"]
    assert tokenized(texts, tokenizer, eos=False) == [tokenizer.encode(text).ids for text in texts]


def test_anything_with_encode_will_do():
    class Letters:
        eos_token_id = 0

        def encode(self, text):
            return np.array([ord(letter) for letter in text])

    ranks = {bytes([n]): n for n in range(256)}
    encoding = tiktoken.Encoding("t", pat_str=".", mergeable_ranks=ranks, special_tokens={END: 256})
    assert tokenized(["a😀"], Letters()) == [[97, 0x1F600, 0]]
    assert tokenized(["ab"], transformers.ByT5Tokenizer()) == [[100, 101, 1]]
    with pytest.warns(ph.PackhorseWarning, match="separator="):
        assert tokenized([END], encoding) == [[*END.encode(), 256]]


def test_empty_and_null_documents_are_counted_and_reported(tmp_path):
    rows = [{"text": "a", "id": 0}, {"text": "", "id": 1}, {"text": None, "id": 2}, {"id": 3}]
    with pytest.warns(ph.PackhorseWarning, match="of 4 documents, 1 empty and 2 null"):
        docs = ph.read(write_jsonl(tmp_path / "a.jsonl", rows)).tokenize("bytes")
    assert docs.column_names == ["input_ids", "id"]
    assert ids_in(docs) == [[97, 256], [], [], []]
    assert docs.counts == {"empty_documents": 1, "null_documents": 2}


def test_text_that_is_stored_as_bytes_is_text_everywhere():
    data = ph.from_dict({"text": ["é a".encode(), b"a"]})
    expected = [[*"é a".encode(), 256], [97, 256]]
    assert ids_in(data.tokenize("bytes")) == expected
    assert ids_in(data.stream().tokenize("bytes").cache()) == expected
    assert list(ph.Vocab.fit(data, min_freq=1).tokens[2:]) == ["a", "é"]
    with pytest.raises(ph.DataError, match="Row 1.*expected text"):
        ph.Vocab.fit(ph.from_dict({"text": [b"a", b"\xff"]}))


def test_a_column_that_is_missing_or_not_text_is_named(tmp_path):
    data = ph.read(write_jsonl(tmp_path / "a.jsonl", [{"body": "a"}, {"body": 12}]))
    with pytest.raises(ph.DataError, match='no column "text". The columns are: "body".*column='):
        data.tokenize("bytes")
    with pytest.raises(ph.DataError, match='line 2, column "body": expected text, found 12'):
        data.tokenize("bytes", column="body")
    assert ids_in(data.take(1).tokenize("bytes", column="body")) == [[97, 256]]


def test_an_unknown_tokenizer_is_a_clear_error(tmp_path, monkeypatch):
    class Wordy:
        encode = staticmethod(str.split)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "broken.json").write_text('{"model": 1}')
    for tokenizer, message in [
        ("nobody/nothing", 'no tokenizer "nobody/nothing" on the Hub'),
        ("./missing/tokenizer.json", "no tokenizer file or folder"),
        (tmp_path, "in that folder"),
        (tmp_path / "broken.json", "is not a tokenizer"),
        (42, "an object with an encode method"),
        (Wordy(), "must return a list of whole numbers"),
    ]:
        with pytest.raises(ph.TokenizerError, match=message):
            tokenized(["a"], tokenizer)
