"""Data that is read apart gets the same ids for its classes, or is refused."""

import gc
import json
import os

import pytest
from helpers import loader
from PIL import Image

import packhorse as ph
from packhorse.fitted import numbering

ALL, SOME = ["ant", "bee", "cat"], ["bee", "cat"]


def table(path, names, header="text,label", delimiter=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [header, *(f"about {name},{name}" for name in names)]
    if path.suffix == ".jsonl":
        lines = [json.dumps({"text": "a", "label": name}) for name in names]
    path.write_text("\n".join(lines).replace(",", delimiter) + "\n")
    return path


def folders(path, names):
    for name in names:
        (path / name).mkdir(parents=True)
        Image.new("RGB", (2, 2)).save(path / name / "0.png")
    return path


def ids(data, column="label"):
    return loader(data.batch(9, labels=column))[0]["labels"].tolist()


@pytest.mark.parametrize("order", [(ALL, SOME), (SOME, ALL)])
@pytest.mark.parametrize("kind", ["memory", "files", "folders"])
def test_another_pipeline_is_seen_after_it_is_gone(tmp_path, kind, order):
    def opened(name, names, **options):
        if kind == "folders":
            path = tmp_path / name / "photos"
            return ph.read(path if path.exists() else folders(path, names), **options)
        if kind == "files":
            return ph.read(table(tmp_path / name / "rows.csv", names))
        return ph.from_dict({"label": names})

    assert ids(opened("a", order[0])) == list(range(len(order[0])))
    gc.collect()
    with pytest.raises(ph.DataError, match=f'id 0 is "{order[1][0]}" here, and "{order[0][0]}" in'):
        ids(opened("b", order[1]))
    for name, names in zip("ab", order, strict=True):
        data = opened(name, names, classes=ALL).apply(ph.Classes(ALL))
        assert ids(data) == [ALL.index(each) for each in names]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train.csv", "test.csv"),
        ("Pets_Train.csv", "Pets_Val.csv"),
        ("train.csv", "test_public.csv"),
        ("train-00000-of-00002.jsonl", "dev-00000-of-00001.jsonl"),
        ("train.jsonl", "holdout.csv"),
        ("training/rows.csv", "validation/rows.csv"),
    ],
)
def test_a_training_file_beside_it_is_seen(tmp_path, train, test):
    train, data = table(tmp_path / train, ALL), ph.read(table(tmp_path / test, SOME))
    renamed = data.rename_columns({"label": "y"}).take(2)
    for number in (lambda: ids(data), lambda: ids(renamed, "y"), lambda: ph.Classes.fit(data)):
        with pytest.raises(ph.DataError, match=f'"ant" in .*{train.name}.*Fit ph.Classes'):
            number()
    assert ids(data.apply(ph.Classes.fit(ph.read(train)))) == [1, 2]


def test_it_is_read_with_the_same_options_and_is_seen_after_tokenizing(tmp_path):
    for name, names in {"train": ALL, "test": SOME}.items():
        table(tmp_path / f"{name}.csv", names)
        table(tmp_path / f"bare_{name}.csv", names, header="", delimiter="!")
    bare = ph.read(tmp_path / "bare_test.csv", header=["text", "label"], delimiter="!")
    for data in (bare, ph.read(tmp_path / "test.csv").tokenize("bytes")):
        with pytest.raises(ph.DataError, match=r"train\.csv"):
            ids(data)


def test_a_training_folder_beside_it_is_seen(tmp_path, command):
    folders(tmp_path / "train", ALL), folders(tmp_path / "val", SOME)
    folders(tmp_path / "test", ALL), (tmp_path / "train/abandoned").mkdir()
    with pytest.raises(ph.DataError, match=r'"ant" in .*train.*classes='):
        ph.read(tmp_path / "val")
    assert ids(ph.read(tmp_path / "test")) == [0, 1, 2]
    assert ids(ph.read(tmp_path / "val", classes=ph.read(tmp_path / "train").classes)) == [1, 2]
    assert command("inspect", tmp_path / "val")[0] == 0
    assert "val: 2 rows" in command("audit", tmp_path)[1]
    named = [part for name in ALL for part in ("--classes", name)]
    assert '"ant"' in command("inspect", tmp_path / "val", "--json", *named)[1]


def test_ids_that_were_chosen_for_training_count(tmp_path):
    train, test = (ph.read(table(tmp_path / f"{name}.csv", ALL)) for name in ("train", "test"))
    train.apply(ph.Classes(ALL[::-1]))
    with pytest.raises(ph.DataError, match='id 0 is "ant" here, and "cat"'):
        ids(test)
    train.apply(ph.Classes([*SOME, "ant"]))
    assert ids(ph.read(table(tmp_path / "val.csv", SOME))) == [0, 1]


def test_unrelated_data_is_not_refused(tmp_path):
    two, three = ["neg", "pos"], ["neg", "neutral", "pos"]
    for split in ("test", "train"):
        for path, names in {"films/": two, "tweets/": three, "a_": two, "b_": three}.items():
            for each in ("train", "test"):
                if not (file := tmp_path / f"{path}{each}.csv").exists():
                    table(file, names)
            assert ids(ph.read(tmp_path / f"{path}{split}.csv")) == list(range(len(names)))
    numbering.unfitted.clear()
    for names in (ALL, ["cat", "dog"], ["ant", "bee"], ["no", "other"], ["other", "yes"]):
        assert ids(ph.from_dict({"label": names})) == list(range(len(names)))
    assert ids(ph.from_dict({"kind": SOME}), "kind") == [0, 1]
    assert ids(ph.from_dict({"review": [0, 1], "label": two})) == [0, 1]
    assert ids(ph.from_dict({"tweet": [0, 1, 2], "label": three})) == [0, 1, 2]


def test_two_datasets_that_are_each_split_are_unrelated():
    for names in (ALL, SOME):
        parts = ph.from_dict({"label": names * 2}).split({"a": 0.5, "b": 0.5}, stratify="label")
        assert [sorted(ids(part)) for part in parts.values()] == [list(range(len(names)))] * 2


def test_what_is_right_beside_a_training_file_is_not_refused(tmp_path):
    table(tmp_path / "train.csv", ALL)
    test = ph.read(table(tmp_path / "test.csv", ALL))
    assert ids(test.filter(lambda row: row["label"] != "ant")) == [0, 1]
    numbering.unfitted.clear()
    assert ids(ph.read(table(tmp_path / "val.csv", ALL[:2]))) == [0, 1]
    assert ids(ph.read(table(tmp_path / "dev.csv", ["unknown"]))) == [0]
    (tmp_path / "train.csv").write_bytes(b"\0" * 99)
    numbering.unfitted.clear()
    assert ids(test) == [0, 1, 2]


def test_a_file_that_was_edited_is_numbered_anew(tmp_path):
    assert ids(ph.read(table(tmp_path / "rows.csv", SOME))) == [0, 1]
    assert ids(ph.read(table(tmp_path / "rows.csv", ALL))) == [0, 1, 2]
    os.utime(folders(tmp_path / "photos", SOME), (0, 0))
    assert ids(ph.read(tmp_path / "photos")) == [0, 1]
    assert ids(ph.read(folders(tmp_path / "photos", ["ant"]))) == [0, 1, 2]


def test_a_report_numbers_nothing():
    for names in (ALL, SOME):
        data = ph.from_dict({"text": names, "label": names})
        assert ph.report(data, tokenizer="bytes", loader_seconds=0).padding is not None
    assert ids(data) == [0, 1]
