import json

import pytest
from servers import Hub, serving

import packhorse as ph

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
        (f"{URL}/bn", {}, ["bn/dev_1.jsonl", "bn/train.jsonl"]),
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
