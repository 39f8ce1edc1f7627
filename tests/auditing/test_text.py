import pytest
from helpers import real

import packhorse as ph

BANGLA = ["আমি বাংলা\u09df গান গাই।", "সে আজ ২০ টাকা পেল।", "নদীর জল খুব ঠান্ডা।", "তারা কাল আসবে।"]
PERSIAN = ["این کتاب خیلی خوب است.", "آیا تو آمدی؟", "او رفت، ما ماندیم.", "سال ۱۴۰۰ بود."]
ENGLISH = [
    "The café was naïve — “really”.",
    "Is it?",
    "São Paulo, 25 °C, NÃO É.",
    "We saw two views.",
]


@pytest.mark.parametrize("clean", [BANGLA, PERSIAN, ENGLISH, [*BANGLA, *ENGLISH[:2]]])
def test_clean_text_is_left_alone(clean):
    assert list(ph.audit(ph.from_dict({"text": clean}))) == []


@pytest.mark.parametrize(
    ("clean", "planted", "check"),
    [
        (BANGLA, "সে বাংলা\u09af\u09bc লেখে।", "unicode-forms"),
        (ENGLISH, "A cafe\u0301 too.", "unicode-forms"),
        (BANGLA, "সে 5 টাকা পেল।", "mixed-digits"),
        (PERSIAN, "سال ٤ بود.", "mixed-digits"),
        (PERSIAN, "او \u0643تاب خواند.", "mixed-letters"),
        (BANGLA, "সে ভাত খেল|", "mixed-marks"),
        (BANGLA, "সে ভাত খেল.", "mixed-marks"),
        (PERSIAN, "کجا رفتی?", "mixed-marks"),
        (BANGLA, "ami tomake khub bhalo bashi", "two-scripts"),
        (BANGLA, "Nodir jol prochondo thanda lagchhe", "two-scripts"),
        (ENGLISH, "It’s a café".encode().decode("cp1252"), "garbled"),
        (BANGLA, "আমি".encode().decode("latin-1"), "garbled"),
        (PERSIAN, "دانشجو".encode("cp1256").decode("latin-1"), "garbled"),
        (ENGLISH, "привет".encode().decode("cp1251"), "garbled"),
        (ENGLISH, "The caf\ufffd.", "garbled"),
        (ENGLISH, "Avwg evsjvq Mvb MvB", "legacy-font"),
        (ENGLISH, "Hkkjr ,d cM+k ns'k gS vkSj", "legacy-font"),
        (PERSIAN, "\ufeb3\ufefc\ufee1", "legacy-font"),
        (BANGLA, "সে \u09bfদন গেল।", "legacy-font"),
    ],
)
@pytest.mark.parametrize("apart", [False, True])
def test_a_planted_fault_is_found_in_its_row(clean, planted, check, apart):
    data = ph.from_dict({"text": [*clean, planted]})
    found = ph.audit({"train": data.take(4), "test": data.skip(4)} if apart else data)
    assert [(f.check, f.count, [e.text for e in f.examples]) for f in found] == [
        (check, 1, [planted])
    ]


def test_the_unknown_word_rate_of_each_split():
    train = ph.from_dict({"text": [f"one two three {n % 2}" for n in range(2)]})
    test = ph.from_dict({"text": ["one two three " * 40, "four five " * 60]})
    found = ph.audit({"train": train, "test": test})
    assert [each.unknown_rate for each in found.splits.values()] == [None, 0.5]
    found = ph.audit({"train": train, "test": test}, vocab=ph.Vocab(["one", "two"]))
    assert [each.unknown_rate for each in found.splits.values()] == [0.5, 2 / 3]
    (finding,) = found
    assert (finding.check, finding.split, finding.examples[0].row) == ("unknown-words", "test", 1)


def test_a_split_in_another_language_is_found():
    train, test = (ph.read(real(f"text/sib200/{n}/train.tsv")) for n in ("ben_Beng", "eng_Latn"))
    assert "unknown-words" in ph.audit({"train": train, "test": test})


def test_the_two_spellings_of_real_bangla_are_counted():
    data = ph.read(real("text/sib200/ben_Beng/train.tsv"))
    assert "U+09AF U+09BC here, and U+09DF there" in ph.audit(data)["unicode-forms"][0].message
    assert "unicode-forms" not in ph.audit(data.map(lambda r: {"text": ph.normalize(r["text"])}))
