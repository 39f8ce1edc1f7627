"""Pairs, targets, tags and named columns, against the tokenizer and the collators of Transformers."""

import itertools

import numpy as np
import pytest
import transformers
from helpers import hub, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import packhorse as ph

slow = pytest.mark.slow
REAL = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "google-t5/t5-small",
    "openai-community/gpt2",
]
TAGGED = [
    {"words": ["ab", "c", "abab", "a"], "tags": ["B-PER", "O", "B-LOC", "I-LOC"]},
    {"words": ["c"], "tags": ["O"]},
    {"words": ["cab", "b"], "tags": ["B-LOC", "O"]},
]


def small(**options):
    """A tokenizer like BERT's, with a token for each letter. Its padding token is not 0."""
    tokens = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", *"abc", "##a", "##b", "##c"]
    backend = Tokenizer(models.WordPiece({token: id for id, token in enumerate(tokens)}))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    options.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", **options
    )


def text(length, first=0):
    return " ".join("abc"[(first + n * n // 2) % 3] for n in range(length))


def pairs(lengths):
    return [{"a": text(one), "b": text(two, 1)} for one, two in lengths]


def both(tmp_path, rows):
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    return ph.read(path), ph.stream(path)


def batches(pipeline):
    with ph.Loader(pipeline, tensors="numpy", workers=0) as loader:
        return [
            {name: np.asarray(value).tolist() for name, value in each.items()} for each in loader
        ]


def collated(collator, features, size):
    made = (collator(features[at : at + size]) for at in range(0, len(features), size))
    return [{name: value.tolist() for name, value in each.items()} for each in made]


def encoded(tokenizer, rows, **options):
    whole = tokenizer([row["a"] for row in rows], [row["b"] for row in rows], **options)
    return [{name: column[at] for name, column in whole.items()} for at in range(len(rows))]


def aligned(tokenizer, row, names, **options):
    feature = tokenizer(row["words"], is_split_into_words=True, **options)
    owners = feature.word_ids()
    feature["labels"] = [
        -100 if word is None or word == before else names.index(row["tags"][word])
        for before, word in zip([None, *owners], owners, strict=False)
    ]
    return dict(feature)


@pytest.mark.parametrize(
    ("limit", "side"), [(None, "right"), (8, "right"), (9, "left"), (4, "right")]
)
def test_pairs_of_every_length_are_the_tokenizers(limit, side, tmp_path):
    tokenizer, rows = small(truncation_side=side), pairs(itertools.product(range(11), repeat=2))
    features = encoded(tokenizer, rows, truncation=bool(limit), max_length=limit)
    expected = collated(
        transformers.DataCollatorWithPadding(tokenizer, return_tensors="np"), features, 7
    )
    for data in both(tmp_path, rows):
        assert (
            batches(data.tokenize(tokenizer, column=("a", "b"), max_length=limit).batch(7))
            == expected
        )


@pytest.mark.parametrize(("rule", "kept"), [("only_first", "b"), ("only_second", "a")])
def test_one_side_is_cut_or_the_row_is_named(rule, kept, tmp_path):
    tokenizer, rows = small(), pairs([(2, 3), (4, 4), (1, 1), (5, 5)])
    options = {"max_length": 8, "truncation": rule}
    data, _ = both(tmp_path, rows)
    found = data.take(3).tokenize(tokenizer, column=("a", "b"), **options)
    expected = encoded(tokenizer, rows[:3], **options)
    assert [row["input_ids"].tolist() for row in found] == [row["input_ids"] for row in expected]
    with pytest.raises(
        ph.DataError, match=f"line 4, column '{kept}': it has 5 tokens".replace("'", ".")
    ):
        data.tokenize(tokenizer, column=("a", "b"), **options)


@slow
@pytest.mark.parametrize("side", ["right", "left"])
def test_single_texts_are_cut_and_counted(side, tmp_path):
    tokenizer, rows = small(truncation_side=side), pairs([(2, 0), (9, 0), (4, 0), (5, 0)])
    expected = tokenizer([row["a"] for row in rows], truncation=True, max_length=6)["input_ids"]
    data, stream = (
        each.tokenize(tokenizer, column="a", max_length=6) for each in both(tmp_path, rows)
    )
    for each in (data, stream):
        assert [row["input_ids"].tolist() for row in each] == expected
    with ph.Loader(stream.batch(2), tensors="numpy") as loader:
        list(loader)
    assert (data.counts["truncated_rows"], data.counts["dropped_tokens"]) == (2, 6)
    assert (loader.stats().truncated_rows, loader.stats().dropped_tokens) == (2, 6)


def test_a_batch_does_not_cut_a_pair(tmp_path):
    tokenizer = small(model_input_names=["input_ids", "attention_mask"])
    data, stream = both(tmp_path, pairs([(1, 1), (9, 2)]))
    saved = data.tokenize(tokenizer, column=("a", "b")).save(tmp_path / "store")
    for each in (saved, stream.tokenize(tokenizer, column=("a", "b"), max_length=9)):
        with pytest.raises(ph.PipelineError, match=r"Pass max_length=8 to \.tokenize"):
            each.batch(2, max_length=8)
    assert len(batches(saved.batch(2, max_length=8, overflow="drop"))[0]["input_ids"]) == 1
    cut = data.tokenize(tokenizer, column=("a", "b"), max_length=8)
    assert batches(cut.batch(2, max_length=8, pad_to="max_length")) == [
        {
            "input_ids": [[1, 4, 2, 5, 2, 3, 3, 3], [1, 4, 4, 6, 2, 5, 5, 2]],
            "attention_mask": [[1] * 5 + [0] * 3, [1] * 8],
        }
    ]


@pytest.mark.parametrize("lengths", [[(3, 1), (9, 9), (0, 0), (2, 7)], [(3, 3), (6, 6)]])
@pytest.mark.parametrize(("multiple", "limit"), [(None, None), (4, 5)])
def test_targets_are_batched_as_for_seq2seq(lengths, multiple, limit, tmp_path):
    tokenizer, rows = small(), pairs(lengths)
    cut = {"max_length": limit and 7, "max_target_length": limit}
    features = [
        dict(tokenizer(row["a"], text_target=row["b"], truncation=bool(limit), **cut))
        for row in rows
    ]
    collator = transformers.DataCollatorForSeq2Seq(
        tokenizer, pad_to_multiple_of=multiple, return_tensors="np"
    )
    for data in both(tmp_path, rows):
        found = data.tokenize(tokenizer, column="a", target="b", **cut).batch(2, pad_to=multiple)
        assert batches(found) == collated(collator, features, 2)


def test_targets_as_long_as_their_inputs_are_not_labels_of_tokens(tmp_path):
    for data in both(tmp_path, pairs([(6, 6), (3, 3)])):
        data = data.tokenize(small(), column="a", target="b")
        (batch,) = batches(data.batch(2, max_length=4, side="left"))
        assert batch["labels"] == [[1, 5, 5, 4, 6, 4, 5, 2], [1, 5, 5, 4, 2, -100, -100, -100]]
        assert "position_ids" not in batch
        with pytest.raises(ph.DataError, match="targets or the tags"):
            batches(data.pack(16))


@pytest.mark.parametrize("limit", [None, 6])
def test_tags_are_on_the_first_piece_of_each_word(limit, tmp_path):
    tokenizer, names = small(), ["B-LOC", "B-PER", "I-LOC", "O"]
    features = [
        aligned(tokenizer, row, names, truncation=bool(limit), max_length=limit) for row in TAGGED
    ]
    collator = transformers.DataCollatorForTokenClassification(tokenizer, return_tensors="np")
    for data, classes in zip(both(tmp_path, TAGGED), (None, names), strict=True):
        found = data.tokenize(
            tokenizer, column="words", word_labels="tags", max_length=limit, classes=classes
        )
        assert found.classes.names == names
        assert batches(found.batch(2)) == collated(collator, features, 2)


def test_splits_agree_on_the_ids_of_tags(tmp_path):
    options = {"column": "words", "word_labels": "tags"}
    train = ph.read(write_jsonl(tmp_path / "train.jsonl", TAGGED))
    test = ph.read(write_jsonl(tmp_path / "test.jsonl", TAGGED[1:]))
    with pytest.raises(ph.DataError, match=r"train\.jsonl.*same classes="):
        test.tokenize(small(), **options)
    classes = ph.Classes.fit(train, "tags")
    found = test.tokenize(small(), classes=classes, **options)
    assert list(found[0]["labels"]) == [-100, 3, -100]
    for part in train.split({"train": 0.67, "val": 0.33}).values():
        assert part.tokenize(small(), **options).classes.names == classes.names
    apart = [
        train.tokenize(small(), **options),
        test.tokenize(small(), classes=["O", "B-LOC"], **options),
    ]
    with pytest.raises(ph.PipelineError, match="same classes="):
        ph.mix(dict(zip("ab", apart, strict=True)))


def test_tags_that_are_ids_stay():
    data = ph.from_dict({"words": [["ab", "c"], []], "tags": [[7, -100], []]})
    found = data.tokenize(small(), column="words", word_labels="tags")
    assert [list(row["labels"]) for row in found] == [[-100, 7, -100, -100, -100], [-100, -100]]
    assert found.classes is None


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"words": ["a", "b"], "tags": ["O"]}, "one tag for each of 2 words, found 1"),
        ({"words": "a b", "tags": ["O", "O"]}, "a list of words"),
        ({"words": ["a", None], "tags": ["O", "O"]}, "a list of words"),
        ({"words": ["a"], "tags": None}, "a list of names or of ids"),
        ({"words": ["a"], "tags": ["B-ORG"]}, "found the tag"),
    ],
)
def test_a_bad_row_of_words_is_named(row, message, tmp_path):
    for data in both(tmp_path, [TAGGED[1], row, TAGGED[1]]):
        with pytest.raises(ph.DataError, match=f"line 2.*({message}|as in the first rows)"):
            list(data.tokenize("bytes", column="words", word_labels="tags", classes=["O"]))


def test_a_missing_side_is_named(tmp_path):
    for data in both(tmp_path, [{"a": "a", "b": "b"}, {"a": "a", "b": None}]):
        with pytest.raises(ph.DataError, match=r"line 2.*drop_missing"):
            list(data.tokenize("bytes", column=("a", "b")))


def test_a_second_tokenize_overwrites_nothing(tmp_path):
    for data in both(tmp_path, pairs([(1, 2)])):
        with pytest.raises(ph.PipelineError, match="into="):
            list(data.tokenize("bytes", column="a").tokenize("bytes", column="b"))
        with pytest.raises(ph.PipelineError, match="rename_columns"):
            list(data.map(lambda _: {"labels": 1}).tokenize("bytes", column="a", target="b"))


@slow
@pytest.mark.parametrize("first", ["input_ids", "query"])
@pytest.mark.parametrize("lengths", [[(1, 5), (3, 2), (2, 2), (2, 2)], [(1, 1), (4, 4)]])
def test_two_columns_are_each_padded_with_a_mask(first, lengths, tmp_path):
    tokenizer, rows = small(), [row | {"y": 1} for row in pairs(lengths)]
    for data, multiple in zip(both(tmp_path, rows), (None, 4), strict=True):
        data = data.tokenize(tokenizer, column="a", into=first).tokenize(
            tokenizer, column="b", into="passage"
        )
        for at, batch in enumerate(batches(data.batch(2, pad_to=multiple, labels="y"))):
            for name, column in ((first, "a"), ("passage", "b")):
                texts = [row[column] for row in rows[2 * at : 2 * at + 2]]
                expected = tokenizer(texts, padding=True, pad_to_multiple_of=multiple)
                mask = "attention_mask" if name == "input_ids" else f"{name}_mask"
                assert (batch[name], batch[mask]) == (
                    expected["input_ids"],
                    expected["attention_mask"],
                )
        with pytest.raises(ph.PipelineError, match=r"to \.tokenize"):
            data.batch(2, max_length=4)


@pytest.mark.parametrize(
    "options",
    [
        {"column": ("a", "b", "a")},
        {"column": "a", "truncation": "only_first", "max_length": 9},
        {"column": "a", "max_target_length": 9},
        {"column": "a", "classes": ["O"]},
        {"column": "a", "into": "labels"},
        {"column": "a", "target": "b", "into": "x"},
        {"column": ("a", "b"), "max_length": 2},
    ],
)
def test_options_that_cannot_apply_are_refused(options):
    with pytest.raises(ph.PipelineError):
        ph.from_dict({"a": ["a"], "b": ["b"]}).tokenize("bytes", **options)


@slow
def test_a_stream_resumes_and_knows_its_options(tmp_path):
    _, stream = both(tmp_path, pairs(itertools.product(range(5), repeat=2)))

    def loader(limit):
        pipeline = stream.tokenize("bytes", column=("a", "b"), max_length=limit).batch(4)
        return ph.Loader(pipeline, tensors="numpy", workers=0)

    with loader(8) as first, loader(8) as second, loader(9) as other:
        for number, _ in enumerate(first):
            if number == 1:
                state = first.state_dict()
        second.load_state_dict(state)
        rest = [batch["input_ids"].tolist() for batch in second]
        with pytest.raises(ph.PackhorseError):
            other.load_state_dict(state)
    whole = batches(stream.tokenize("bytes", column=("a", "b"), max_length=8).batch(4))
    assert rest == [batch["input_ids"] for batch in whole[2:]]


@slow
@pytest.mark.parametrize(
    "options",
    [{"column": ("a", "b")}, {"column": "a", "target": "b"}, {"column": ("a", "b"), "into": "x"}],
)
def test_ranks_and_workers_share_the_rows_and_resume(options, tmp_path):
    data, _ = both(tmp_path, pairs((n, 9 - n) for n in range(9)))
    data = data.tokenize(small(), max_length=9, **options).save(tmp_path / "store")
    name, found = options.get("into", "input_ids"), []
    for rank in range(2):
        settings = {"tensors": "numpy", "rank": rank, "world_size": 2, "epoch": 0}
        pipeline = ph.read(tmp_path / "store").shuffle(seed=0).bucket(2)
        with ph.Loader(pipeline, workers=2, **settings) as first:
            seen = [(batch, first.state_dict()) for batch in first]
        with ph.Loader(pipeline, workers=0, **settings) as second:
            second.load_state_dict(seen[0][1])
            assert [b[name].tolist() for b in second] == [b[name].tolist() for b, _ in seen[1:]]
        assert len({frozenset(batch.keys() - {"num_items_in_batch"}) for batch, _ in seen}) == 1
        found += [ids[ids != 3].tolist() for batch, _ in seen for ids in batch[name]]
    assert sorted(filter(None, found)) == sorted(list(row[name]) for row in data)


@slow
def test_targets_get_their_own_language():
    vocabulary = {
        token: id for id, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", *"abc"])
    }
    tokenizer = transformers.NllbTokenizer(vocabulary, [], src_lang="eng_Latn", tgt_lang="fra_Latn")
    (row,) = ph.from_dict({"a": ["a b c"], "b": ["c b a"]}).tokenize(
        tokenizer, column="a", target="b", max_length=5
    )
    expected = tokenizer("a b c", text_target="c b a", max_length=5, truncation=True)
    assert expected["input_ids"][0] != expected["labels"][0]
    assert [list(row[name]) for name in ("input_ids", "labels")] == [
        expected["input_ids"],
        expected["labels"],
    ]


@slow
def test_a_tokenizer_in_python_cuts_as_it_would_itself():
    tokenizer, data = (
        transformers.ByT5Tokenizer(),
        ph.from_dict({"a": ["Hello there", ""], "b": ["", "Hallo du"]}),
    )
    expected = tokenizer(
        list(data["a"]), text_target=list(data["b"]), max_length=6, truncation=True
    )
    found = data.tokenize(tokenizer, column="a", target="b", max_length=6)
    for name in ("input_ids", "labels"):
        assert [list(row[name]) for row in found] == expected[name]


@slow
@pytest.mark.parametrize("name", REAL)
def test_real_tokenizers_by_name(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub(name))
    line = "Zoë's unbelievably naïve dog ate 3,000 kg of 寿司 in Reykjavík , didn't it ?"
    words = line.split()
    sides = list(itertools.product(range(0, 15, 2), range(0, 15, 3)))
    rows = [{"a": " ".join(words[:one]), "b": " ".join(words[14 - two :])} for one, two in sides]
    data = ph.from_dict({side: [row[side] for row in rows] for side in "ab"})

    def plain(row):
        return {key: list(map(int, ids)) for key, ids in row.items() if key != "attention_mask"}

    found = data.tokenize(name, column=("a", "b"), max_length=17)
    expected = encoded(tokenizer, rows, truncation=True, max_length=17)
    assert list(map(plain, found)) == list(map(plain, expected))

    cut = {"max_length": 12, "max_target_length": 7}
    found = data.tokenize(name, column="a", target="b", eos="gpt2" not in name, **cut)
    expected = [tokenizer(row["a"], text_target=row["b"], truncation=True, **cut) for row in rows]
    assert list(map(plain, found)) == list(map(plain, expected))

    row = {"words": words, "tags": ["XYZ"[n % 3] for n in range(len(words))]}
    (found,) = ph.from_dict({k: [v] for k, v in row.items()}).tokenize(
        name, column="words", word_labels="tags"
    )
    if "roberta" in name or "gpt2" in name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    assert plain(found) == plain(aligned(tokenizer, row, list("XYZ")))


def test_a_target_that_nothing_would_close_is_refused():
    tokenizer, data = small(), ph.from_dict({"a": ["a"], "b": ["b c"]})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A")
    with pytest.raises(ph.PipelineError, match="not learn to stop.*eos="):
        data.tokenize(tokenizer, column="a", target="b")
    for eos, wanted in {"[SEP]": [5, 6, 2], False: [5, 6]}.items():
        assert (
            list(data.tokenize(tokenizer, column="a", target="b", eos=eos)[0]["labels"]) == wanted
        )
