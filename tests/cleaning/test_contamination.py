import random
import unicodedata

import pytest
from cleaning.planted import SCRIPTS, Writer
from helpers import real, write_jsonl

import packhorse as ph
from packhorse.cleaning import contamination, folding

QUESTION = "How many legs has a crab?"
LONG = "A train leaves Oslo at nine and a bus leaves Bergen at ten, so which is first in Voss?"


def texts(values):
    return ph.from_dict({"text": values, "n": range(len(values))})


def found_in(values, against, **options):
    dropped = texts(values).decontaminate(against, **options).dropped
    return dict(zip(dropped["row"].to_pylist(), dropped["matched_row"].to_pylist(), strict=True))


def shared_runs(values, items, ngram):
    """The first item with which each text shares a run of words."""

    def grams(words, length):
        return {tuple(words[at : at + length]) for at in range(len(words) - length + 1)}

    firsts = {}
    for number, words in enumerate(map(str.split, items)):
        for gram in grams(words, min(ngram, len(words))):
            firsts.setdefault(gram, number)
    lengths, found = set(map(len, firsts)), {}
    for row, words in enumerate(map(str.split, values)):
        if held := [firsts[g] for length in lengths for g in grams(words, length) if g in firsts]:
            found[row] = min(held)
    return found


@pytest.mark.parametrize("ngram", [1, 3, 6, 13])
def test_it_drops_the_rows_that_sets_of_words_find(ngram, monkeypatch):
    monkeypatch.setattr(folding, "_PIECE_BYTES", 300)
    generator = random.Random(ngram)
    # No word begins or ends another, so that the letters say what the words are.
    words = [f"a{'b' * (n % 7)}{n}z" for n in range({1: 900, 3: 14, 6: 4, 13: 2}[ngram])]
    values, items = (
        [" ".join(generator.choices(words, k=generator.randrange(*sizes))) for _ in range(count)]
        for sizes, count in (((0, 30), 150), ((8, 22), 6))
    )
    wanted = shared_runs(values, items, ngram)
    assert 3 < len(wanted) < 140
    assert found_in(values, items, ngram=ngram) == wanted


@pytest.mark.parametrize(
    ("item", "copy"),
    [
        (QUESTION, "Quiz: HOW many\n  legs, has a “crab”"),
        (LONG, LONG[8:-9].replace("Bergen", "Ber-\ngen")),
        ("Don't pay 1,000 crowns for the café", "do n't pay 1000 crowns for the cafe\u0301"),
        ("Wie groß ist die ﬁnnische Straße", "xWIE GROSS IST DIE FINNISCHE STRASSEx"),
        ("من هر روز به کتابخانه می\u200cروم ۱۲", "او گفت من هر روز به كتابخـانه مي روم 12 بار"),
        ("من هر روز به کتابخانه می روم", "مَن هر روز به کتابخانه میروم."),
        ("র\u200d্যাব হঠাৎ ২০ জনকে নি\u09dfে গেল", "আজ র্যাব হঠাত্\u200d 20 জনকে নি\u09af\u09bcে গেল।"),
        ("法国的首都是哪里？", "他问我法国的首都 是哪里我不知道"),
        ("ガラスのコップはどこにありますか", "あのｶﾞﾗｽのｺｯﾌﾟは、どこにありますかと聞いた"),
        ("เมืองหลวงของประเทศไทยคืออะไร", "เขาถามว่าเมืองหลวงของ\u200bประเทศไทยคืออะไรครับ"),
        (
            "한국의 수도는 어디에 있는 도시입니까",
            unicodedata.normalize("NFD", "자 한국의 수도는 어디에있는 도시입니까?"),
        ),
    ],
)
def test_a_copy_is_found_however_it_is_spelled(item, copy):
    middle = len(copy) // 2
    assert found_in([None, copy[:middle] + "q" + copy[middle:], copy], [item]) == {2: 0}


def test_runs_end_with_words_and_with_rows():
    words = LONG.split()
    twelve = " ".join(words[2:14])
    values = [twelve + " whichever", "strain " + twelve, twelve, words[14], twelve + " which"]
    assert found_in(values, [LONG]) == {4: 0}
    assert found_in(["a concatenation", "a cat"], ["cat"], ngram=1) == {1: 0}


def test_a_very_short_item_matches_only_a_whole_row_and_that_is_said(capsys, monkeypatch):
    monkeypatch.setenv("PACKHORSE_PROGRESS", "1")
    values = ["Yes, all of the above.", "All of the above!", "", "...", "4 4"]
    assert found_in(values, ["4", "all of the above", "?"]) == {1: 1}
    said = capsys.readouterr().err
    assert "dropped 1 of 5 rows" in said
    assert "2 texts of under 5 words can match only whole rows" in said


def test_against_takes_datasets_paths_and_texts(tmp_path):
    rows = [{"question": "Why?", "answer": LONG, "id": 1}, {"question": QUESTION, "id": 2}]
    path = write_jsonl(tmp_path / "test.jsonl", rows)
    (lines := tmp_path / "test.txt").write_text(f"{LONG}\n{QUESTION}\n")
    values = ["Clean.", f"So. {QUESTION} Ten.", f"{LONG} The bus."]
    for against in (path, str(path), ph.read(path), [path], {"test": ph.read(path)}, lines):
        assert found_in(values, against) == {1: 1, 2: 0}
    clean = texts(values).decontaminate([ph.read(path).skip(1), texts(["x", LONG])])
    assert [list(row.values()) for row in clean.dropped.to_pylist()] == [
        [1, None, "contaminated", 1, f"{path}, line 2", None],
        [2, None, "contaminated", 1, "against[1]", None],
    ]
    asked = ph.from_dict({"question": values})
    assert asked.decontaminate(path, column="question")["question"] == values[::2]


def test_chats_and_lists_are_read_as_text_but_for_the_system_prompt():
    def chat(asked):
        return [{"role": "system", "content": LONG}, {"role": "user", "content": asked}]

    test = ph.from_dict({"messages": [chat(QUESTION)]})
    train = ph.from_dict({"messages": [chat("Hello."), chat(f"Well? {QUESTION}")]})
    assert train.decontaminate(test, "messages").dropped["row"].to_pylist() == [1]
    words = ph.from_dict({"words": [["a", "b"], ["So", *QUESTION.split()]]})
    assert len(words.decontaminate(test, "words")) == 1


def test_what_two_operators_drop_is_numbered_as_the_data_was_opened():
    clean = texts(["a", "a", QUESTION, "b"]).drop_duplicates().decontaminate([QUESTION])
    assert clean.dropped.select(["row", "reason"]).to_pydict() == {
        "row": [1, 2],
        "reason": ["exact", "contaminated"],
    }


@pytest.mark.parametrize(
    ("against", "options", "error", "message"),
    [
        ([], {}, ph.PipelineError, "is empty"),
        (7, {}, ph.PipelineError, "must be a Dataset, a path"),
        (["val.jsonl", "test.jsonl"], {}, ph.PipelineError, r"look like paths.*ph.read\(path\)"),
        (texts([LONG]).stream(), {}, ph.PipelineError, r"stream.cache\(\)"),
        (ph.from_tokens([[1, 2]]), {}, ph.DataError, "no text to look for"),
        ([LONG], {"ngram": 0}, ph.PipelineError, "ngram must be a whole number"),
        ([LONG], {"column": "n"}, ph.DataError, "expected text, found 0"),
    ],
)
def test_what_is_refused(against, options, error, message):
    with pytest.raises(error, match=message):
        texts(["a"]).decontaminate(against, **options)


def test_a_second_run_reads_only_the_test_set(monkeypatch):
    values = [QUESTION, LONG]
    assert [found_in(values, [item]) for item in values] == [{0: 0}, {1: 0}]
    monkeypatch.setattr(contamination.Contaminants, "find", None)
    assert found_in(values, [LONG]) == {1: 0}


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_every_planted_item_is_found_and_clean_rows_stay(script):
    writer = Writer(script)
    values = [writer.text(150) for _ in range(2000)]
    items = [writer.text(writer.random.randrange(9, 60)) for _ in range(400)]
    for number, item in enumerate(items[:200]):
        text, at = values[10 * number], writer.random.randrange(150)
        values[10 * number] = text[:at] + item + text[at:]  # Also in the middle of a word.
    assert found_in(values, items) == {10 * number: number for number in range(200)}
    found = ph.audit({"train": texts(values), "test": texts(items)}, near=None, sample=10)
    assert found.leaks == [("test", n, "train", 10 * n, "contained") for n in range(200)]


@pytest.mark.slow
def test_real_questions_in_real_documents():
    test = ph.read(real("chat/gsm8k/test.jsonl"))
    values, questions = ph.read(real("text/peps"))["text"], test["question"]
    for number in range(20):
        text = values[30 * number]
        values[30 * number] = f"{text[:200]}\n{questions[60 * number]}\n{text[200:]}"
    assert found_in(values, test) == {30 * n: 60 * n for n in range(20)}
    found = ph.audit({"train": texts(values), "test": test}, near=None, sample=10)
    assert found["contained-leaks"][0].rows.tolist() == list(range(0, 1200, 60))
    clean = texts(values).decontaminate(test)
    assert ph.audit({"train": clean, "test": test}, near=None, sample=10).ok


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_drops_the_same_rows_and_resumes(tmp_path, workers):
    rows = [{"text": f"{n} {QUESTION * (n % 3 == 0)}", "n": n} for n in range(90)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)

    def loader(item=QUESTION):
        batches = ph.stream(path).map(dict).decontaminate([item]).shuffle(1).batch(4)
        return ph.Loader(batches, workers=workers, epoch=0, tensors="numpy")

    def numbers(batches):
        return [n for batch in batches for n in batch["n"].tolist()]

    with loader() as whole, loader() as begun, loader() as resumed, loader(LONG) as other:
        wanted, first = numbers(whole), numbers(begun.take(5))
        assert sorted(wanted) == [n for n in range(90) if n % 3]
        assert whole.stats().contaminated_rows == 30
        resumed.load_state_dict(begun.state_dict())
        assert first + numbers(resumed) == wanted
        with pytest.raises(ph.StateError):
            other.load_state_dict(begun.state_dict())
