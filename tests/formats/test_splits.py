import json
import zipfile

import numpy as np
import pytest
from braceexpand import braceexpand
from PIL import Image

import packhorse as ph


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}))
    return folder


def texts(data):
    return [row["text"] for row in data]


@pytest.mark.parametrize("way", [ph.read, ph.stream])
@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["train.jsonl"], "test": ["test.jsonl"]},
        {"train": ["train/a.jsonl", "train/b.jsonl"], "test": ["test/train_routes.jsonl"]},
        {"train": ["Training/a.jsonl"], "validation": ["dev.jsonl"]},
        {"train": ["training_data/train1.jsonl"], "test": ["training_data/x.eval.jsonl"]},
        {name: [f"data/{name}-00000-of-00001.jsonl"] for name in ("train_gen", "train_sft")},
    ],
)
def test_a_folder_of_splits_needs_a_choice(tmp_path, way, splits):
    every = sorted(name for names in splits.values() for name in names)
    folder = fill(tmp_path / "corpus", every)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in every:
            archive.write(folder / name, name)
    for path in (folder, folder / "**/*.jsonl", tmp_path / "a.zip"):
        with pytest.raises(ph.DataError, match='needs split=.*split="all"'):
            way(path)
        assert {name: texts(way(path, split=name)) for name in splits} == splits
        assert texts(way(path, split="all")) == every
    assert texts(way([folder / name for name in every])) == every


def test_a_wrong_choice_is_refused(tmp_path):
    folder = fill(tmp_path / "a", ["train.jsonl", "test.jsonl", "train_dev.jsonl", "x.jsonl"])
    with pytest.raises(ph.DataError, match='train_dev.* in both "train" and "validation"'):
        ph.read(folder, split="train")
    assert texts(ph.read(folder, split="test")) == ["test.jsonl"]
    assert texts(ph.read([folder / "train.jsonl", folder / "test.jsonl"], split="test")) == [
        "test.jsonl"
    ]
    with pytest.raises(ph.DataError, match='has no split "train"'):
        ph.read(folder / "test.jsonl", split="train")
    with pytest.raises(ph.PipelineError, match="has no splits"):
        ph.read(folder / "x.jsonl", split="train")


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "more.jsonl"],
        ["contest.jsonl", "trains.jsonl", "device.jsonl"],
        ["train_val_0.jsonl", "train_val_1.jsonl"],
        ["data/books-00000-of-00001.jsonl", "data/web-00000-of-00001.jsonl"],
        [f"{word}.txt" for word in ("ant", "bee", "cat", "dog", "test", "train")],
    ],
)
def test_names_that_mix_no_splits_are_read_together(tmp_path, names):
    assert len(ph.read(fill(tmp_path, names))) == len(names)


def test_the_folder_of_a_split_is_no_class(tmp_path):
    names = ["a/train/car/0", "a/train/train/0", "a/test/car/0", "a/test/train/0"]
    for name in [*names, "b/train/0", "b/train/1", "b/test/0"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(tmp_path / f"{name}.png")
    for split, labels in [("train", [0, 1]), ("test", [0, 1]), ("all", [0, 1, 0, 1])]:
        data = ph.read(tmp_path / "a", split=split)
        assert (list(data.classes), data["label"].tolist()) == (["car", "train"], labels)
    assert list(ph.read(tmp_path / "b", split="train").column_names) == ["image"]


def test_files_of_tokens_are_chosen_among(tmp_path):
    np.array([1, 2], np.uint16).tofile(tmp_path / "train.bin")
    np.array([3], np.uint16).tofile(tmp_path / "val.bin")
    with pytest.raises(ph.DataError, match="needs split="):
        ph.read(tmp_path, dtype="uint16")
    assert ph.read(tmp_path, dtype="uint16", split="validation")[0]["input_ids"].tolist() == [3]


@pytest.mark.slow
def test_saved_datasets_are_chosen_among(tmp_path):
    import datasets

    for name in ("train", "test"):
        datasets.Dataset.from_dict({"text": [name]}).save_to_disk(tmp_path / name)
    with pytest.raises(ph.DataError, match="needs split="):
        ph.read(tmp_path / "*")
    for path in (tmp_path, tmp_path / "*"):
        assert texts(ph.read(path, split="test")) == ["test"]


def test_commands_take_a_split_or_find_them_all(tmp_path, command):
    folder = fill(tmp_path / "a", ["in/train.jsonl", "in/test-0.jsonl", "in/test-1.jsonl"])
    code, _, said = command("inspect", folder)
    assert code
    assert "needs" in said
    assert json.loads(command("inspect", folder, "--split", "test", "--json")[1])["rows"] == 2
    for arguments, splits in [
        ([folder], ["train", "test"]),
        ([folder, "--split", "test"], ["test"]),
        ([f"data={folder}"], ["data"]),
    ]:
        assert list(json.loads(command("audit", *arguments, "--json")[1])["splits"]) == splits


@pytest.mark.parametrize("pattern", ["{000..011}", "{8..11}", "{2..0}", "{b,a}/{0..10}", "a{,x}"])
def test_braces_are_expanded_as_webdataset_does(tmp_path, pattern):
    names = list(braceexpand(f"{pattern}.jsonl"))
    path = fill(tmp_path, [*names, "012.jsonl"]) / f"{pattern}.jsonl"
    assert texts(ph.read(path)) == texts(ph.stream(path)) == names
    (tmp_path / names[1]).unlink()
    with pytest.raises(ph.DataError, match=f"No file matches .*{names[1]}"):
        ph.stream(path)


def test_braces_in_a_real_name_stay(tmp_path):
    fill(tmp_path, ["{a,b}/0.jsonl"])
    assert texts(ph.read(tmp_path / "{a,b}/*.jsonl")) == ["{a,b}/0.jsonl"]
