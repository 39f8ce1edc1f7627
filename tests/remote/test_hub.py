import io
import json
import random
import re
import zipfile
from functools import partial
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader
from PIL import Image
from servers import Hub, serving

import packhorse as ph
from packhorse.formats import jsonl
from packhorse.io import decoding
from packhorse.io.remote import cache, client, reader

URL = "hf://datasets/me/data"
CARD = {
    "configs": [
        {
            "config_name": "en",
            "default": True,
            "data_files": [
                {"split": "train", "path": "en/a-*"},
                {"split": "extra", "path": ["en/b.jsonl"]},
            ],
        },
        {"config_name": "bn", "data_dir": "bn"},
    ]
}


def files(*names):
    return {name: json.dumps({"name": name}).encode() for name in names}


@pytest.fixture
def hub():
    with serving(Hub) as server:
        names = ["en/a-0.jsonl", "en/a-1.jsonl", "en/b.jsonl", "bn/train.jsonl", "bn/dev_1.jsonl"]
        server.commits = {
            "a" * 40: (CARD, files("README.md", *names)),
            "b" * 40: ({}, files(".gitattributes", "all.jsonl")),
        }
        server.branches = {"main": "a" * 40, "old": "b" * 40}
        server.options = {"storage_options": {"endpoint": server.url, "token": False}}
        yield server


@pytest.mark.parametrize(
    ("url", "choice", "names"),
    [
        (URL, {"split": "train"}, ["en/a-0.jsonl", "en/a-1.jsonl"]),
        (URL, {"split": "extra", "config": "en"}, ["en/b.jsonl"]),
        (URL, {"split": "validation", "config": "bn"}, ["bn/dev_1.jsonl"]),
        (URL, {"revision": "old"}, ["all.jsonl"]),
        (f"{URL}@old", {}, ["all.jsonl"]),
        (f"{URL}/*/b.jsonl", {}, ["en/b.jsonl"]),
        (f"{URL}/bn", {"split": "all"}, ["bn/dev_1.jsonl", "bn/train.jsonl"]),
        (f"{URL}/bn", {"split": "train"}, ["bn/train.jsonl"]),
    ],
)
def test_the_files_of_a_split(hub, url, choice, names):
    for way in (ph.stream, ph.read):
        assert [row["name"] for row in way(url, **choice, **hub.options)] == names


def test_a_run_stays_at_the_commit_that_it_began_with(hub):
    stream = ph.stream(URL, split="extra", **hub.options)
    hub.branches["main"] = "b" * 40
    assert list(stream) == [{"name": "en/b.jsonl"}]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({}, 'needs split=. Its splits are: "train", "extra"'),
        ({"config": "fr"}, 'no config "fr". Its configs are: "en", "bn"'),
        ({"revision": "new"}, "does not exist"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(hub, choice, message):
    with pytest.raises(ph.PackhorseError, match=message):
        ph.stream(URL, **choice, **hub.options)


def commit(hub, card, contents):
    hub.commits["c" * 40], hub.branches["main"] = (card, contents), "c" * 40


def config(**settings):
    return {"configs": [{"config_name": "default", **settings}]}


@pytest.fixture
def by_datasets(tmp_path, monkeypatch):
    """Each split's rows as that library reads them from a folder. It is to call no server."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return partial(loaded_from, tmp_path)


def loaded_from(folder, card, contents):
    import datasets
    import yaml

    for name, data in {**contents, "README.md": f"---\n{yaml.dump(card)}---\n".encode()}.items():
        (folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "data" / name).write_bytes(data)
    loaded = datasets.load_dataset(str(folder / "data"), cache_dir=str(folder / "own"))
    return {split: list(rows) for split, rows in loaded.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "names"),
    [
        ({}, "train/a.jsonl test/train_routes.jsonl"),
        ({}, "train/a.jsonl test.jsonl"),
        ({}, "a/train1.jsonl b/x_dev.jsonl eval-2.jsonl contest.jsonl Test.jsonl"),
        ({}, "data/train_sft-00000-of-00001.jsonl data/more-00000-of-00001-a1.jsonl test/a.jsonl"),
        ({}, "a.jsonl b/c.jsonl config.json dataset_info.json __old/d.jsonl .hidden/e.jsonl"),
        (config(data_dir="test"), "test/train.jsonl test/val.jsonl train.jsonl"),
        (config(data_files=["b*", "./a/**"]), "a/deep/1.jsonl b.jsonl c.jsonl"),
    ],
)
def test_splits_are_those_of_datasets(hub, by_datasets, card, names):
    commit(hub, card, contents := files(*names.split()))
    expected = by_datasets(card, contents)
    assert {name: list(ph.read(URL, split=name, **hub.options)) for name in expected} == expected
    with pytest.raises(ph.DataError, match="has no split") as caught:
        ph.read(URL, split="other", **hub.options)
    assert re.findall(r'"(\w+)"', str(caught.value))[1:] == list(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "name", "body"),
    [
        ({"sep": ";", "decimal": ","}, "a.csv", b"a,b;c\nx,y;1,5\n"),
        ({"names": ["a", "b"]}, "a.csv", b"question,answer\nwhy,so\n"),
        ({"skiprows": 1, "na_values": ["?"]}, "a.csv", b"a,b\nc,d\n1,?\n2,x\n"),
        ({"quoting": 3, "usecols": ["b"]}, "a.tsv", b'a\tb\n1\t"x"\n'),
        ({"encoding": "cp1252", "sample_by": "line"}, "a.txt", b"K\xf6ln\nBonn\n"),
        ({"features": [{"name": "zip", "dtype": "string"}]}, "a.csv", b"zip\n123\n"),
    ],
)
def test_a_cards_settings_are_applied_as_by_datasets(hub, by_datasets, settings, name, body):
    commit(hub, card := config(data_files=name, **settings), {name: body})
    expected = by_datasets(card, {name: body})["train"]
    assert list(ph.read(URL, **hub.options)) == list(ph.stream(URL, **hub.options)) == expected


def test_a_file_of_settings_comes_before_the_card(hub):
    settings = json.dumps(config(data_files="b.jsonl")).encode()
    contents = files("a.jsonl", "b.jsonl") | {".huggingface.yaml": settings}
    commit(hub, config(data_files="a.jsonl"), contents)
    assert list(ph.stream(URL, **hub.options)) == [{"name": "b.jsonl"}]


def test_classes_have_the_ids_that_the_card_gives(hub):
    Image.new("RGB", (2, 2)).save(image := io.BytesIO(), "png")
    label = {"name": "label", "dtype": {"class_label": {"names": {"0": "dog", "1": "cat"}}}}
    names = ["train/cat/0.png", "train/dog/0.png", "test/cat/0.png"]
    commit(hub, {"dataset_info": {"features": [label]}}, dict.fromkeys(names, image.getvalue()))
    data = ph.read(URL, split="train", **hub.options)
    assert [(row["image"].size, row["label"]) for row in data] == [((2, 2), 1), ((2, 2), 0)]


@pytest.mark.parametrize(
    ("card", "more", "message"),
    [
        ({}, "train_test.jsonl", 'train_test.jsonl" would be in both "train" and "test"'),
        (
            config(data_files=[{"split": "train", "path": "*"}, {"split": "x", "path": "b.jsonl"}]),
            "b.jsonl",
            'b.jsonl" would be in both "train" and "x"',
        ),
        (config(data_files=["train.jsonl", "c.jsonl"]), "b.jsonl", "no such file"),
        (config(data_files={"train": 1}), "b.jsonl", "configs that can't be read"),
        (config(field="rows"), "b.jsonl", 'sets "field"'),
        ({}, "data.py", 'the script "data.py"'),
    ],
)
def test_what_is_in_doubt_is_refused_and_a_path_reads_it(hub, card, more, message):
    commit(hub, card, files("train.jsonl", more))
    with pytest.raises(ph.DataError, match=f"{message}.*in the path"):
        ph.read(URL, split="train", **hub.options)
    assert ph.read(f"{URL}/train.jsonl", **hub.options)["name"] == ["train.jsonl"]


def test_every_page_of_a_large_repository_is_listed(hub, monkeypatch):
    waits = []
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=waits.append))
    commit(hub, {}, contents := files(*(f"part #/{n:02}.jsonl" for n in range(11))))
    hub.refusals = iter([None, None, (429, {"Retry-After": "20"})])
    assert ph.read(URL, **hub.options)["name"] == list(contents)
    assert waits == [pytest.approx(20, abs=1)]
    assert {coding for ranged, coding in hub.encodings if ranged} == {"identity"}
    assert len(ph.read(f"{URL}/part #/{{02..10}}.jsonl", **hub.options)) == 9
    with pytest.raises(ph.DataError, match=r"No file matches .*11\.jsonl"):
        ph.read(f"{URL}/part #/{{02..11}}.jsonl", **hub.options)


@pytest.mark.slow
def test_the_timeout_is_for_stalls(hub):
    hub.faults = iter(["slow"])
    assert len(ph.read(URL, split="extra", timeout=0.3, retries=0, **hub.options)) == 1
    hub.faults = iter(["stall"])
    with pytest.raises(ph.RemoteError, match="Timeout"):
        list(ph.stream(URL, split="extra", timeout=0.1, retries=0, **hub.options))


@pytest.mark.parametrize("first_bytes", [0, 10**6])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.zip"])
def test_a_stream_fetches_little_more_than_the_file(hub, monkeypatch, name, first_bytes):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(jsonl, "SHARD_BYTES", 1_700_000)
    monkeypatch.setattr(cache, "_FIRST_BYTES", first_bytes)
    rows = [{"text": random.Random(n).randbytes(5000).hex()} for n in range(800)]
    lines, body = [json.dumps(row) + "\n" for row in rows], io.BytesIO()
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), body, row_group_size=50)
    elif name == "a.zip":
        with zipfile.ZipFile(body, "w") as archive:
            for n in range(0, 800, 200):
                archive.writestr(f"{n}.jsonl", "".join(lines[n : n + 200]))
    else:
        body.write("".join(lines).encode())
    commit(hub, {}, {name: body.getvalue()})
    assert list(ph.stream(URL, **hub.options)) == rows
    assert sum(hub.sent) < (1.03 if first_bytes else 1.1) * len(body.getvalue())


def test_a_loader_fetches_the_beginning_once(hub):
    assert len(list(loader(ph.stream(URL, split="train", **hub.options).batch(1)))) == 2
    assert len(hub.requests) == 2


def test_metadata_above_the_splits_is_for_each(hub):
    Image.new("RGB", (2, 2)).save(image := io.BytesIO(), "png")
    images = dict.fromkeys(["train/0.png", "test/0.png"], image.getvalue())
    lines = "\n".join(json.dumps({"file_name": name, "text": name}) for name in images)
    commit(hub, {}, images | {"metadata.jsonl": lines.encode()})
    (row,) = ph.read(URL, split="test", **hub.options)
    assert (row["text"], row["image"].size) == ("test/0.png", (2, 2))
