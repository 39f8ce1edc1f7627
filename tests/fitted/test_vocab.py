import json
import unicodedata
from collections import Counter

import pytest
from helpers import ids_in, loader, real

import packhorse as ph

ONE, TWO = "হ\u09df", "হ\u09af\u09bc"


def texts(*values):
    return ph.from_dict({"text": list(values)})


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, f"{ONE} e\u0301", f"{TWO} é"),
        ({}, "۱২ ي ك می\u200cرود کـتاب A", "۱২ ي ك می\u200cرود کـتاب A"),
        ({"digits": True}, "۱২٣ ²", "123 ²"),
        ({"yeh_kaf": True}, "علي ملك", "علی ملک"),
        ({"yeh_kaf": "arabic"}, "علی ملک على", "علي ملك على"),
        ({"tatweel": True}, "کـــتاب", "کتاب"),
        ({"joiners": True}, "می\u200cرود র\u200d্য", "میرود র্য"),
        ({"lower": True, "form": "NFKC"}, "ＡÉ", "aé"),
    ],
)
def test_only_the_foldings_that_are_asked_for(options, text, expected):
    assert ph.normalize(text, **options) == expected
    assert ph.normalize([expected], **options) == [expected]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("আমি বাংলায় গান গাই।", ["আমি", "বাংলায়", "গান", "গাই", "।"]),
        ("क्या हुआ?", ["क्या", "हुआ", "?"]),
        ("كَتَبَ، لماذا؟", ["كَتَبَ", "،", "لماذا", "؟"]),
        ("\u200fمی\u200cرود\u200e", ["می\u200cرود"]),
        ("a\xa0b\tc\n\u200bd <pad>", ["a", "b", "c", "d", "<", "pad", ">"]),
        ("你好ok", ["你", "好", "ok"]),
        ("  ", []),
    ],
)
def test_words_keep_their_marks(text, words):
    assert ph.Vocab([]).words(text) == ph.normalize(words)


def test_ids_are_in_a_fixed_order_and_two_spellings_are_one_word():
    rows = [f"b a {ONE}", f"c a b {TWO} c c", "once", None]
    vocab = ph.Vocab.fit(texts(*rows))
    assert vocab.tokens == ["<pad>", "<unk>", "c", "a", "b", TWO]
    assert vocab == ph.Vocab.fit(texts(*reversed(rows)))
    assert vocab[ONE] == vocab[TWO] == 5
    assert ph.Vocab.fit(texts(*rows), min_freq=1, max_size=4).tokens[2:] == ["c", "a"]
    assert vocab.unknown_rate(texts("a b z", ONE)) == 0.25
    assert vocab.decode([2, 1, 0]) == "c <unk>"


def test_a_saved_vocabulary_normalizes_as_it_did_in_training(tmp_path):
    vocab = ph.Vocab.fit(texts("Year 12 year ১২"), lower=True, digits=True)
    vocab.save(tmp_path / "v.json")
    loaded, data = ph.Vocab.load(tmp_path / "v.json"), texts("YEAR ۱۲!", "year")
    assert loaded.encode("YEAR ۱۲!") == [3, 2, 1]
    for tokenizer in (vocab, loaded, tmp_path / "v.json"):
        assert ids_in(data.tokenize(tokenizer)) == [[3, 2, 1], [3]]
    assert loader(data.tokenize(loaded).batch(2))[0]["input_ids"].tolist() == [[3, 2, 1], [3, 0, 0]]
    assert ids_in(data.tokenize(ph.Vocab(["12", "year"]))) == [[1, 1, 1], [3]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade Packhorse"),
        ({"format": "packhorse-classes"}, r"not what Vocab\.save"),
        ({"tokens": ["<pad>", "<unk>", "a", "a"]}, "must be texts that differ"),
        ({"tokens": ["a"]}, "must begin with"),
        ({"normalize": {"form": "X"}}, "can't be read"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, message):
    ph.Vocab(["a"]).save(path := tmp_path / "v.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ph.DataError, match=message):
        ph.Vocab.load(path)


@pytest.mark.parametrize("language", ["ben_Beng", "pes_Arab", "arb_Arab"])
def test_real_sentences_equal_a_plain_reference(language):
    def words(text):
        text = unicodedata.normalize(
            "NFC", "".join(c for c in text if c not in "\u200e\u200f\ufeff")
        )
        kept = (
            c if unicodedata.category(c)[0] in "LMN" or c in "\u200c\u200d_" else f" {c} "
            for c in text
        )
        pieces = "".join(kept).replace("\u200b", " ").split()
        return [word for piece in pieces if (word := piece.lstrip("\u200c\u200d"))]

    train, test = (
        ph.read(real(f"text/sib200/{language}/{name}.tsv")) for name in ("train", "test")
    )
    vocab, counts = ph.Vocab.fit(train), Counter(w for text in train["text"] for w in words(text))
    assert set(vocab.tokens[2:]) == {word for word, times in counts.items() if times >= 2}
    ids = [id for row in ids_in(test.tokenize(vocab)) for id in row]
    assert vocab.unknown_rate(test) == ids.count(1) / len(ids)


def test_a_word_with_half_a_surrogate_pair_is_refused():
    with pytest.raises(ph.PipelineError, match="valid Unicode"):
        ph.Vocab(["a", "\ud800"])
