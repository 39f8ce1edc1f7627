import json
import random
import shutil
import unicodedata
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import numbers, photos, real, write_jsonl
from PIL import Image
from scan_files import pairs
from typer.testing import CliRunner

import packhorse as ph
from packhorse.auditing import splits
from packhorse.cli.main import app

WORDS = [f"{a}{b}{c}" for a in "bdfgl" for b in "aeiou" for c in "mnrst"]


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=25)) for _ in range(count)]


def texts(values, **more):
    return ph.from_dict({"text": values, **more})


def checks(found):
    return {finding.check for finding in found}


def only(found, check):
    assert checks(found) == {check}, str(found)
    (finding,) = found
    assert finding.remedy
    assert len(finding.rows) == finding.count
    assert set(rows_of(finding)) <= set(finding.rows)
    assert finding.examples
    return finding


def rows_of(finding):
    return [example.row for example in finding.examples]


def sib(language):
    folder = real(f"text/sib200/{language}")
    return {name: ph.read(folder / f"{name}.tsv") for name in ("train", "dev", "test")}


def gsm8k():
    return {name: ph.read(real(f"chat/gsm8k/{name}.jsonl")) for name in ("train", "test")}


def shuffled(data):
    parts = data.split({"train": 0.8, "test": 0.2}, stratify="label")
    return parts | {"train": parts["train"].shuffle()}


@pytest.mark.parametrize(
    ("data", "options", "true"),
    [
        (lambda: sib("ben_Beng"), {}, {"unicode-forms", "mixed-digits"}),
        (lambda: sib("pes_Arab"), {}, {"mixed-letters", "mixed-marks"}),
        (lambda: sib("arb_Arab"), {}, {"mixed-digits"}),
        pytest.param(gsm8k, {}, set(), marks=pytest.mark.slow),
        pytest.param(
            lambda: shuffled(ph.read(real("images/clothing"))), {}, set(), marks=pytest.mark.slow
        ),
        (
            lambda: (
                ph.read(real("tables/penguins/penguins.csv"), missing="NA").drop_missing().shuffle()
            ),
            {"label": "species"},
            set(),
        ),
    ],
)
def test_real_data_has_only_the_faults_that_it_is_known_to_have(data, options, true):
    found = ph.audit(data(), **options)
    assert (checks(found), found.ok, found.leaks, found.limits) == (true, True, [], [])


def test_a_real_training_row_ends_with_a_sentence_of_the_dev_split():
    parts = sib("eng_Latn")
    found = ph.audit(parts, tokenizer="bytes", max_length=1024)
    assert (checks(found), found.limits) == ({"contained-leaks"}, [])
    assert found.leaks == [("dev", 49, "train", 100, "contained")]
    assert parts["train"][100]["text"].endswith(". " + parts["dev"][49]["text"])


def test_the_leaks_of_a_real_table_are_those_of_plain_python():
    parts = ph.read(real("tables/wine/winequality-red.csv")).split({"train": 0.8, "test": 0.2})
    train, test = ([tuple(row.values())[:-1] for row in part] for part in parts.values())
    found = ph.audit(parts, label="quality")
    wanted = [(at, train.index(row)) for at, row in enumerate(test) if row in train]
    assert [(leak.row, leak.earlier_row) for leak in found.leaks] == wanted != []
    assert found["duplicates"][0].count == len(train) - len(set(train))


@pytest.mark.parametrize("tiny", [False, True])
def test_each_later_row_leaks_once_from_its_first_occurrence(tmp_path, monkeypatch, tiny):
    if tiny:
        monkeypatch.setattr(splits, "_MOST_ROWS", 3)
    own = [*sentences(30), "café হ\u09df"]
    respelled = "\ufeff " + unicodedata.normalize("NFD", own[30]).replace(" ", "\u00a0\n")
    parts = {
        "train": own[10:],
        "val": [own[0], own[12], own[12]],
        "test": [respelled, own[1], own[0]],
    }
    for name, part in parts.items():
        parts[name] = ph.read(write_jsonl(tmp_path / f"{name}.jsonl", [{"text": t} for t in part]))
    found = ph.audit(parts)
    assert found.leaks == [
        ("val", 1, "train", 2, "exact"),
        ("val", 2, "train", 2, "exact"),
        ("test", 0, "train", 20, "normalized"),
        ("test", 2, "val", 0, "exact"),
    ]
    assert (found.ok, found.near_leaks, found.leaks.rows("test").tolist()) == (False, [], [0, 2])
    assert f'val.jsonl, line 2: "{own[12]}" (see {tmp_path}/train.jsonl, line 3)' in str(found)
    assert [(each.split, each.count) for each in found["duplicates"]] == [("val", 1)]


def test_the_column_decides_what_is_the_same():
    asked, answers = sentences(4), sentences(4, 1)
    train = ph.from_dict({"id": [0, 1], "question": asked[:2], "answer": answers[:2]})
    test = ph.from_dict({"id": [2, 3], "question": asked[:2], "answer": [answers[0], answers[3]]})
    both = {"train": train, "test": test}
    assert [leak.row for leak in ph.audit(both).leaks] == [0]
    assert [leak.row for leak in ph.audit(both, column="question").leaks] == [0, 1]
    with pytest.raises(ph.DataError, match='no column "text"'):
        ph.audit(both, column="text")


def test_empty_rows_are_reported_and_are_no_leak():
    found = ph.audit({"train": texts(["a", "", None, " \n"]), "test": texts(["", "b"])})
    assert [(each.check, each.count) for each in found] == [("empty-rows", 3), ("empty-rows", 1)]


def test_near_duplicates():
    own = sentences(300)
    edited = [text.upper().replace(text.split()[12].upper(), "other", 1) for text in own[:40]]
    found = ph.audit(
        {"train": texts([*own[:200], edited[39]]), "test": texts(own[200:] + edited[:30])}
    )
    assert found.near_leaks == [("test", 100 + n, "train", n, "near") for n in range(30)]
    assert (found.leaks, rows_of(found["near-duplicates"][0])) == ([], [200])
    assert len(ph.audit({"train": texts(own), "test": texts(edited)}, near=None)["near-leaks"]) == 0


@pytest.mark.parametrize("column", ["text", "question"])
def test_texts_that_stand_within_an_earlier_split_leak(column):
    own, asked = sentences(30), [text[:39] for text in sentences(6, 1)]
    own[4], own[9] = f"{own[4]} {asked[3].upper()}! More.", f"{asked[3]} {asked[1]} {own[9]}"
    own[11] += f" {asked[2][:-4]} {asked[0][:15]}"
    parts = {
        "train": texts(own),
        "val": ph.from_dict({column: [*asked[:4], asked[3], asked[0][:15]]}),
        "test": ph.from_dict({column: [asked[5], asked[2][4:], asked[1][4:]]}),
    }
    found = ph.audit(parts, near=None)
    assert found.leaks == [
        ("val", 1, "train", 9, "contained"),
        ("val", 3, "train", 4, "contained"),
        ("val", 4, "train", 4, "contained"),
        ("test", 1, "val", 2, "contained"),
        ("test", 2, "train", 9, "contained"),
    ]
    assert [each.rows.tolist() for each in found["contained-leaks"]] == [[1, 3, 4], [1, 2]]
    assert not found.ok
    clean = parts["train"].decontaminate(parts["val"])
    assert "contained-leaks" not in ph.audit({"train": clean, "val": parts["val"]})


def test_a_finding_gives_all_of_its_rows():
    own = sentences(400)
    own[::40] = [""] * 10
    own[1::40] = [f"cafÃ© {text}" for text in own[1::40]]
    test = texts(own[2:9] + sentences(9, 1), same=[1] * 16)
    found = ph.audit({"train": texts(own + own[2:7]), "test": test})
    assert {(each.check, each.split): each.rows.tolist() for each in found} == {
        ("empty-rows", "train"): list(range(0, 400, 40)),
        ("garbled", "train"): list(range(1, 400, 40)),
        ("duplicates", "train"): list(range(400, 405)),
        ("leaks", "test"): list(range(7)),
        ("constant", "test"): list(range(16)),
    }
    assert found.to_dict()["findings"][0]["rows"] == list(range(7))
    sampled = ph.audit(texts(own[1:201]), sample=1000)
    assert sampled["garbled"][0].rows.tolist() == list(range(0, 200, 40))


def test_what_samples_says_so_and_exact_checks_do_not_sample():
    own = sentences(500)
    found = ph.audit({"train": texts(own), "test": texts([own[333], own[0] + " x"])}, sample=100)
    assert (len(found.leaks), found["leaks"][0].sampled) == (1, None)
    assert found["near-leaks"][0].sampled == '100 evenly spaced rows of "train"'
    assert "10 evenly spaced rows of 500" in str(found)
    streamed = ph.audit(texts(own[:5] * 100).stream(2).repeat().batch(4), sample=20)
    assert only(streamed, "duplicates").sampled == "the first 20 rows of the stream"


def test_identical_images_leak_whatever_their_files(tmp_path):
    photos(tmp_path / "train", {"cat": 3})
    (tmp_path / "test/cat").mkdir(parents=True)
    Image.open(tmp_path / "train/cat/2.png").save(tmp_path / "test/cat/copy.bmp")
    Image.new("RGB", (14, 8)).save(tmp_path / "test/cat/new.png")
    parts = {name: ph.read(tmp_path / name) for name in ("train", "test")}
    assert ph.audit(parts).leaks == [("test", 0, "train", 2, "image")]
    captioned = {
        name: part.map(lambda row, name=name: {"text": name + str(row["image"].getpixel((0, 0)))})
        for name, part in parts.items()
    }
    assert ph.audit(captioned).leaks == [("test", 0, "train", 2, "image")]


def test_a_group_on_both_sides():
    data = ph.from_dict({"x": range(40), "patient": [n // 4 for n in range(40)]})
    shares = {"train": 0.5, "test": 0.5}
    assert len(ph.audit(data.split(shares, group="patient"), group="patient")) == 0
    parts = {"train": data.take(18), "test": data.skip(18)}
    found = ph.audit(parts, group="patient")
    assert found.group_leaks == [("test", n, "train", 16, "group") for n in (0, 1)]
    assert only(found, "group-leaks").severity == "serious"
    assert only(ph.audit(parts), "group-leaks").severity == "warning"


def test_slices_of_one_scan_on_both_sides(tmp_path):
    slices = pairs(tmp_path, (4, 4, 4), (2, 3))[0].slices()
    assert len(ph.audit(slices.split({"train": 0.6, "test": 0.4}))) == 0
    parts = {"train": slices.take(6), "test": slices.select(range(6, 11))}
    assert only(ph.audit(parts), "group-leaks").count == 2


def test_duplicates_with_conflicting_labels():
    found = ph.audit(texts(["a", "b", "a", "b ", "c"], label=[0, 1, 0, 0, 1]))
    assert [(each.check, rows_of(each)) for each in found] == [
        ("duplicates", [2, 3]),
        ("conflicting-labels", [3]),
    ]


def labelled(labels, start=0):
    return ph.from_dict({"x": np.arange(len(labels)) + start, "label": labels})


def test_classes_are_counted_and_rare_absent_and_shifted_ones_found():
    train = labelled(["a", "b"] * 100)
    found = ph.audit({"train": train, "test": labelled(["a", "b", "c", "b"], 500)})
    assert found.splits["test"].classes == {"b": 2, "a": 1, "c": 1}
    assert (rows_of(only(found, "absent-classes")), found.ok) == ([2], False)
    shifted = {"train": train, "test": labelled(["a"] * 90 + ["b"] * 10, 500)}
    assert '"a" is 90% here and 50% there' in only(ph.audit(shifted), "class-shift").message
    rare = labelled((["a"] * 19 + ["b"]) * 3)
    assert rows_of(only(ph.audit(rare), "class-balance")) == [19, 39, 59]
    assert len(ph.audit(rare.sample(balance="label"))) == 0


def test_classes_are_compared_by_name_and_not_by_id(tmp_path):
    photos(tmp_path / "train", {"cat": 1, "dog": 1})
    photos(tmp_path / "test", {"ant": 1, "cat": 1})
    train = ph.read(tmp_path / "train")
    test = ph.read(tmp_path / "test", classes=["ant", "cat"])
    assert '"ant"' in ph.audit({"train": train, "test": test})["absent-classes"][0].message


def test_data_that_is_sorted_by_label_and_not_shuffled():
    data = labelled([0] * 30 + [1] * 30 + [2] * 30)
    assert rows_of(only(ph.audit(data), "sorted")) == [0, 30, 60]
    assert not ph.audit(data.batch(8)).ok
    assert len(ph.audit(data.shuffle().batch(8))) == len(ph.audit({"test": data})) == 0


def test_missing_constant_and_non_finite_columns():
    columns = {
        "x": range(12),
        "gap": [None, *range(11)],
        "town": ["a", "NA", *"bcdefghijk"],
        "same": [7] * 12,
        "ratio": [0.5, 1.5, float("inf"), *map(float, range(9))],
        "vector": np.where(np.arange(24).reshape(12, 2) == 7, np.nan, np.arange(24).reshape(12, 2)),
    }
    assert {(f.check, f.column, *rows_of(f)) for f in ph.audit(ph.from_dict(columns))} == {
        ("missing", "gap", 0),
        ("missing", "town", 1),
        ("constant", "same", 0),
        ("non-finite", "ratio", 2),
        ("non-finite", "vector", 3),
    }


@pytest.mark.parametrize(
    ("changed", "check"),
    [
        (lambda d: d.map(lambda r, rng: {"x": r["x"] + rng.random()}, random=True), "augmented"),
        (lambda d: d.map(lambda r: {"x": r["x"] + torch.rand(()).item()}), "augmented"),
        (lambda d: d.sample(weights=np.ones(len(d))), "resampled"),
    ],
)
def test_validation_that_is_augmented_or_resampled_and_still_leaks(changed, check):
    train, val = numbers(20).take(11), numbers(20).skip(11)
    assert len(ph.audit({"train": changed(train), "val": val})) == 0
    assert (
        only(ph.audit({"train": train, "val": changed(val)}), f"{check}-evaluation").split == "val"
    )
    leaky = {"train": changed(train), "val": numbers(20).skip(10)}
    assert ph.audit(leaky).leaks == [("val", 0, "train", 10, "exact")]


def test_a_dataset_that_augments_by_itself_is_said_to_hide_its_leaks():
    class Noisy:
        def __len__(self):
            return 5

        def __getitem__(self, row):
            return {"x": row + random.random()}

    (said,) = ph.audit({"train": ph.from_dataset(Noisy()), "test": numbers(3)}).limits
    assert said.startswith('The rows of "train" differ each time')


def test_a_torch_dataset_of_pairs():
    def part(start, stop):
        x = torch.arange(start, stop)[:, None] * torch.ones(3)
        return ph.from_dataset(torch.utils.data.TensorDataset(x, torch.arange(start, stop) % 2))

    found = ph.audit({"train": part(0, 9), "test": part(8, 12)})
    assert (found.leaks, found.splits["train"].classes) == (
        [("test", 0, "train", 8, "exact")],
        {"0": 5, "1": 4},
    )


def test_what_a_limit_would_cut_or_drop():
    docs = ph.from_tokens([list(range(n, 2 * n)) for n in (3, 12, 5, 20, 8)])
    found = ph.audit(docs, max_length=10)
    assert found.splits["data"].lengths == {
        "least": 3,
        "median": 8,
        "90%": 20,
        "99%": 20,
        "most": 20,
    }
    finding = only(found, "over-limit")
    assert (rows_of(finding), finding.count) == ([1, 3], 2)
    assert "loses 12 tokens (25.0%), and dropping them 32 (66.7%)" in finding.message
    assert only(ph.audit(docs.batch(2, max_length=10)), "over-limit") == finding
    assert len(ph.audit(docs.pack(10))) == 0
    assert only(ph.audit(texts(["abc", "a" * 9]), tokenizer="bytes", max_length=5), "over-limit")


def test_samples_with_nothing_to_learn():
    labels = [[-100, 1, 2], [-100] * 3, [4, -100, -100], [-100, -100, 3]]
    data = ph.from_dict({"input_ids": [[n, 8, 9] for n in range(4)], "labels": labels})
    assert rows_of(only(ph.audit(data), "nothing-to-learn")) == [1, 2]
    assert list(map(rows_of, ph.audit(data, max_length=2)["nothing-to-learn"])) == [[1, 2], [3]]


def test_a_first_token_has_a_label_unless_the_model_is_causal():
    words = ph.from_dict({"words": [["a"], ["b"]], "tags": [[3], [-100]]})
    tagged = words.tokenize("bytes", column="words", word_labels="tags", eos=False)
    assert rows_of(only(ph.audit(tagged), "nothing-to-learn")) == [1]
    targets = texts(["a", "b"], answer=["c", "d"]).tokenize("bytes", target="answer", eos=False)
    masked = ph.from_tokens([[8], [9]]).mask_tokens("bytes", mask_token=257)
    for data in (targets, masked):
        assert "nothing-to-learn" not in checks(ph.audit(data))


def test_a_doubled_start_token():
    rows = [[1, n + 2, n + 3, 1] for n in range(9)]  # It ends each too, as GPT-2's may.
    assert len(ph.audit(ph.from_tokens(rows))) == 0
    assert rows_of(only(ph.audit(ph.from_tokens([*rows, [1, 1, 5, 1]])), "doubled-start")) == [9]
    assert len(ph.audit(ph.from_tokens([[7, 7, n, 7, 7, 99] for n in range(10, 19)]))) == 0


def test_mistakes_are_refused():
    for data, options, message in [
        ([1], {}, "Expected a Packhorse dataset"),
        (numbers(3), {"label": "y"}, 'no column "y"'),
        (numbers(3), {"max_length": 5}, "Pass tokenizer="),
        (numbers(3), {"near": 70}, "near must be"),
    ]:
        with pytest.raises(ph.PackhorseError, match=message):
            ph.audit(data, **options)
    assert checks(ph.audit({"train": numbers(3), "test": numbers(3).take(0)})) == {"no-rows"}


def run(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments)])


def test_the_command_guards_a_job(tmp_path):
    own = [{"text": text} for text in sentences(20)]
    train = write_jsonl(tmp_path / "corpus-train.jsonl", own[:10])
    test = write_jsonl(tmp_path / "corpus-test.jsonl", own[10:])
    assert (run(tmp_path).exit_code, run(tmp_path).stdout.split()[:2]) == (0, ["train:", "10"])
    write_jsonl(test, own[9:])
    for paths in ([tmp_path], [test, train], [f"a={train}", f"b={test}"]):
        assert (done := run(*paths, "--json")).exit_code == 3
        assert [
            (leak["row"], leak["earlier_row"]) for leak in json.loads(done.stdout)["leaks"]
        ] == [(0, 9)]
    assert run(tmp_path, "--allow", "leaks").exit_code == 0
    twice = shutil.copy(train, tmp_path / "more.jsonl")
    assert [run(train, twice, *more).exit_code for more in ([], ["--strict"])] == [0, 3]


def test_users_text_does_not_act_on_the_terminal(tmp_path):
    nasty = "\x1b[2J\x07\u202e[bold]\rx"
    rows = [{"text": nasty, nasty: None, "label": nasty + "ab"[n]} for n in range(2)]
    path = write_jsonl(tmp_path / f"{nasty}.jsonl", rows)
    found = ph.audit({nasty: ph.read(path), "test": ph.read(path)}, column=["text", nasty])
    for out in (str(found), run(f"train={path}", f"test={path}").stdout):
        assert out.count(r"\x1b[2J\x07\u202e[bold]\rx") > 5
        assert not set(out) & set("\x1b\x07\u202e\r")


def test_splits_are_compared_by_the_columns_that_they_share():
    train = ph.from_dict({"RowId": [1, 2], "a": [1, 2], "b": [3, 4], "price": [5, 6]})
    test = ph.from_dict({"b": [9, 4], "a": [9, 2], "RowId": [3, 4]})
    assert ph.audit({"train": train, "test": test}).leaks == [("test", 1, "train", 1, "exact")]
    found = ph.audit({"train": texts(["a b"]).tokenize("bytes"), "test": texts(["a b"])})
    assert only(found, "not-compared").split == "test"
    assert "spelling and its near-duplicates were not checked" in found.limits[0]
    assert "not-compared" in ph.audit({"train": train, "test": test}, group="price")
    with pytest.raises(ph.PipelineError, match="split must be one of"):
        found.leaks.rows("tset")


def test_records_of_chats_are_checked_as_text():
    def chat(question, answer):
        return [{"role": "user", "content": question}, {"content": answer, "role": "assistant"}]

    train = ph.from_dict({"messages": [chat("A?", "B"), chat("C?", " "), chat("cafÃ© bon?", "D")]})
    copy = [{"content": "A? ", "role": "user"}, {"role": "assistant", "content": "B"}]
    found = ph.audit({"train": train, "test": ph.from_dict({"messages": [copy]})})
    assert {(each.check, *rows_of(each)) for each in found} == {
        ("leaks", 0),
        ("empty-rows", 1),
        ("garbled", 2),
    }


def test_only_a_sample_that_was_taken_for_near_duplicates_is_reported():
    def says_so(data):
        return any("Near-duplicates" in limit for limit in ph.audit(data, sample=10).limits)

    chats = [[{"role": "user", "content": text}] for text in sentences(20)]
    assert says_so(ph.from_dict({"messages": chats}))
    assert not says_so(ph.from_dict({"note": sentences(20), **dict.fromkeys("abcde", range(20))}))


def test_two_splits_of_one_name_are_refused():
    with pytest.raises(ph.PipelineError, match="a name of its own"):
        ph.audit({1: numbers(3), "1": numbers(3)})


def test_scans_are_known_by_their_files(tmp_path):
    pairs(tmp_path, (4, 5), (2, 3))
    first, second = (ph.volumes(tmp_path / f"ct_{n}.nii.gz") for n in (0, 1))
    assert len(ph.audit({"train": first.slices(), "test": second.slices()})) == 0
    assert "group-leaks" in ph.audit({"train": first.slices(), "test": first})


def test_a_stream_that_is_augmented_or_hardly_shuffled_or_mixed():
    noisy = numbers(9).stream().map(lambda row: {"x": row["x"] + random.random()})
    assert "augmented-evaluation" in ph.audit({"test": noisy})
    assert len(ph.audit({"test": numbers(9).stream().map(lambda row: {"x": -row["x"]})})) == 0
    data = labelled([0] * 300 + [1] * 300).stream()
    assert "sorted" in ph.audit(data.shuffle(buffer=10))
    assert "sorted" not in ph.audit(data.shuffle(buffer=600))
    assert "first epoch" in ph.audit(ph.mix({"a": numbers(50), "b": numbers(5)})).limits[0]


def test_rows_of_unusual_kinds():
    boxes = [(torch.full((2,), n).bfloat16(), {"boxes": torch.ones(1, 4) * n}) for n in range(4)]
    both = {"train": ph.from_dataset(boxes[:3]), "test": ph.from_dataset(boxes[2:])}
    assert ph.audit(both).leaks == [("test", 0, "train", 2, "exact")]
    odd = {"cost": [Decimal(n) for n in (0, 1, 0)], "took": [timedelta(n) for n in (0, 1, 0)]}
    assert rows_of(only(ph.audit(ph.from_dict(pa.table(odd))), "duplicates")) == [2]
    nested = ph.from_dict({"x": [{"a": "NaN", "b": 1}, {"a": "x", "b": float("nan")}]})
    assert rows_of(only(ph.audit(nested), "non-finite")) == [1]
    assert only(ph.audit(ph.from_dict({"review": ["ok", "cafÃ© bon"]})), "garbled")
    padded = ph.from_tokens([[1, 1, n, 1, 1, 1] for n in range(2, 9)])
    assert only(ph.audit(padded), "doubled-start").count == 7


def test_only_classes_are_taken_for_classes():
    quantity = ph.from_dict({"x": range(99), "target": range(0, 990, 10)})
    assert len(ph.audit(quantity.split({"train": 0.8, "test": 0.2}))) == 0
    train = labelled([0.0, 1.0] * 9)
    for labels in ([-1] * 4, [False, True] * 2):
        assert len(ph.audit({"train": train, "test": labelled(labels, 50)})) == 0
    assert "absent-classes" in ph.audit({"train": train, "test": labelled([2.0, 1.0], 50)})
    coarse = ph.from_dict({"a": [n % 3 for n in range(90)], "b": [n % 2 for n in range(90)]})
    assert ph.audit(coarse.split({"train": 0.8, "test": 0.2})).ok


def test_the_command_merges_no_splits_in_silence(tmp_path):
    for name in ("train", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": "a"}])
    assert run(tmp_path / "t*.jsonl").exit_code == 3
    for name in "abcd":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name * 2}])
    assert "data=PATH" in str(run(tmp_path).exception)
    assert run(f"data={tmp_path}").exit_code == 0
