"""Files that earlier releases wrote. They are never changed: a new format gets new files beside them.

If one of these tests fails, users' stores no longer open, or their runs resume to other batches.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import described, documents, loader, numbers

import packhorse as ph

HERE = Path(__file__).parent
ROWS = [
    {"text": "golden", "n": 1, "score": 0.5, "name": "ক", "meta": {"a": [1]}, "tags": [1, 2]},
    {"text": "a store", "n": None, "score": 1.5, "name": None, "meta": {"b": None}, "tags": []},
    {"text": "é", "n": 3, "score": -2.0, "name": "", "meta": None, "tags": [3]},
]
LENGTHS = [n * n % 23 for n in range(60)]

PIPELINES = {
    "rows": lambda: numbers(50).shuffle(seed=7).batch(4),
    "many rows": lambda: numbers(150_001).shuffle(seed=2**63).batch(5000),
    "subset": lambda: numbers(70_000).shuffle(seed=1).skip(69_960).select(range(30)).batch(3),
    "ffd": lambda: documents(LENGTHS).shuffle(seed=0).pack(16, window=25).batch(2),
    "ffd in order": lambda: documents(LENGTHS).pack(24, layout="flat").batch(3, drop_last=True),
    "greedy": lambda: (
        documents(LENGTHS).shuffle(seed=5).pack(16, method="greedy", overflow="truncate").batch(2)
    ),
    "windows": lambda: documents(LENGTHS).windows(8, stride=5, tail="pad").shuffle(seed=3).batch(4),
    "lists": lambda: (
        ph.from_dict({"a": list("abcdefghi"), "input_ids": [[1, 2]] * 9}).shuffle().batch(2)
    ),
    "store": lambda: ph.read(HERE / "store-v1").shuffle(seed=0).pack(2).batch(1),
    "tokenized": lambda: (
        ph.from_dict({"text": ["some", "text"] * 4}).tokenize("bytes").shuffle().batch(1)
    ),
}
TABLE = {
    "x": range(70),
    "y": [n % 7 // 3 for n in range(70)],
    "g": [f"g{n // 4}" for n in range(70)],
}
HALVES = {"a": 0.6, "b": 0.4}
TABLE_PIPELINES = {
    "balanced": lambda: ph.from_dict(TABLE).sample(balance="y", seed=1).batch(8),
    "balanced once": lambda: ph.from_dict(TABLE).sample(balance="y", replace=False).batch(8),
    "weighted once": lambda: ph.from_dict(TABLE).sample(weights="x", replace=False).batch(8),
    "buckets": lambda: documents(LENGTHS).shuffle(seed=4).bucket(7, window=25),
    "token buckets": lambda: documents(LENGTHS).shuffle(seed=4).bucket(max_tokens=90, pad_to=4),
    "split": lambda: ph.from_dict(TABLE).split(HALVES, seed=2)["b"].batch(4),
    "stratified": lambda: ph.from_dict(TABLE).split(HALVES, stratify="y")["b"].batch(4),
    "grouped": lambda: ph.from_dict(TABLE).folds(3, stratify="y", group="g")[1]["val"].batch(4),
    "stable": lambda: ph.from_dict(TABLE).split(HALVES, stable=True)["b"].batch(4),
    "stable groups": lambda: (
        ph.from_dict(TABLE).split(HALVES, group="g", stable=True)["b"].batch(4)
    ),
}

CLASS_PIPELINES = {
    "large classes": lambda: ph.from_dict(TABLE).sample(per_class=(2, 3), balance="y").batch(6),
    "small classes": lambda: (
        ph.from_dict(TABLE).sample(per_class=(4, 3), balance="g", size=120, seed=5).batch(12)
    ),
}

STREAM_PIPELINES = {
    "shards": lambda: (
        documents(LENGTHS).stream(7).shuffle(2, buffer=12, open_blocks=3).pack(32).batch(2)
    ),
    "generator": lambda: (
        ph.from_generator(lambda n: ({"input_ids": [n] * k} for k in LENGTHS), 2)
        .filter(lambda row: len(row["input_ids"]) > 1)
        .shuffle(1, buffer=25)
        .windows(16)
        .batch(9)
    ),
    "files": lambda: ph.stream(HERE / "stream-v1.jsonl").shuffle(5, buffer=8).repeat(2).batch(3),
    "mixture": lambda: ph.mix(
        {"a": documents(LENGTHS), "b": documents([4, 9]).stream(2)}, by="tokens", stop="all", seed=9
    ).batch(14),
}


def scans():
    """One plain NIfTI file, whose voxels count up, five times over."""
    return ph.volumes({"mask": [HERE / "scan-v1.nii"] * 5}, labels="mask", ids=list("abcde"))


SCAN_PIPELINES = {
    "slices": lambda: scans().slices(1).shuffle(3, open_blocks=2).batch(2),
    "chosen": lambda: scans().slices(indices={"d": [2, 0], "a": [1, 3, 2]}, size=8).batch(1),
    "patches": lambda: scans().patches(2, count=5, foreground=0.5).shuffle(open_bytes=999).batch(3),
    "whole scans": lambda: scans().patches(3).batch(3, whole_scans=True),
}

CHAT_PIPELINES = {
    "two budgets": lambda: (
        ph.read(HERE / "chats-v1").shuffle(2).pack(70, max_images=2, overflow="truncate").batch(1)
    ),
    "padded": lambda: (
        ph.read(HERE / "chats-v1").shuffle(2).batch(2, max_length=40, overflow="drop")
    ),
    "attention": lambda: (
        documents(LENGTHS).shuffle(1).pack(32, method="balanced", window=25).batch(2)
    ),
}


def record(batches):
    """The first rows of each batch, and a digest of all its rows and token ids."""

    def digest(batch):
        values = [
            batch.rows.tolist(),
            np.asarray(batch.get("input_ids", batch.get("mask", []))).tolist(),
        ]
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]

    return [
        f"{batch.epoch}.{batch.step} {batch.rows[:3].tolist()} {digest(batch)}" for batch in batches
    ]


FILES = {
    "plans": PIPELINES,
    "table-plans": TABLE_PIPELINES,
    "class-plans": CLASS_PIPELINES,
    "stream-plans": STREAM_PIPELINES,
    "scan-plans": SCAN_PIPELINES,
    "chat-plans": CHAT_PIPELINES,
}
# The changelog names these corrections. Their batches keep their rows, and have these digests.
CORRECTED = {
    ("scan-plans", "patches"): "1015a9bf a2c34cea 8ac109d1 2ae78dda 82300a50 0b8e3d00 "
    "78b1566e 76cc1615 f04b778e 1b3f7853 785c088d b252119b",
}


@pytest.fixture(params=[(file, name) for file in FILES for name in FILES[file]], ids="-".join)
def case(request):
    file, name = request.param
    golden = json.loads((HERE / f"{file}-v1.json").read_text())[name]
    if (file, name) in CORRECTED:
        pairs = zip(golden["batches"], CORRECTED[file, name].split(), strict=True)
        golden["batches"] = [old[:-8] + digest for old, digest in pairs]
    return loader(FILES[file][name](), rank=1, world_size=3), golden


def test_the_plans_are_those_of_version_1(case):
    source, golden = case
    assert record(source.take(len(golden["batches"]))) == golden["batches"]


def test_states_of_version_1_resume_to_the_same_batches(case):
    source, golden = case
    for step, state in golden["states"].items():
        rest = golden["batches"][int(step) :]
        source.load_state_dict({"packhorse": state})
        assert record(source.take(len(rest))) == rest


def test_a_store_of_version_1_opens_whole():
    store = ph.read(HERE / "store-v1", verify=True)
    rows = [row | {"input_ids": row["input_ids"].tolist()} for row in store]
    assert [bytes(row.pop("input_ids")[:-1]).decode() for row in rows] == [
        row["text"] for row in ROWS
    ]
    assert rows == [{name: row[name] for name in row if name != "text"} for row in ROWS]
    assert (store.eos_id, store.origin(2)) == (256, "golden.jsonl, line 3")


def test_the_same_rows_still_get_the_fingerprint_of_version_1(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    rebuilt, golden = ph.read(tmp_path / "a.jsonl").tokenize("bytes"), ph.read(HERE / "store-v1")
    assert described(loader(rebuilt)) == described(loader(golden))


def test_a_store_of_chats_of_version_1_opens_whole():
    batch = loader(ph.read(HERE / "chats-v1", verify=True).batch(3))[0]
    assert batch["pixel_values"].shape == (3, 3, 16, 16)
    assert np.allclose(batch["pixel_values"][0, :, 0, 0], [1.9303, -1.7521, -1.4802], atol=1e-4)
    assert (batch["labels"] != -100).sum(1).tolist() == [2, 3, 4]


def test_fitted_things_of_version_1_open_whole():
    vocab = ph.Vocab.load(HERE / "vocab-v1.json")
    assert vocab.encode("হ\u09df। The ۱۲ می\u200cرود, cat") == [2, 3, 4, 5, 6, 1, 1]
    classes = ph.Classes.load(HERE / "classes-v1.json")
    scaler = ph.Standardizer.load(HERE / "standardizer-v1.json")
    row = ph.from_dict({"topic": ["খেলা"], "x": [7], "v": [[1, 1]]}).apply(classes, scaler)[0]
    assert row == {"topic": 1, "x": 2, "v": [1, -0.5]}


def test_an_intensity_of_version_1_opens_whole():
    intensity = ph.Intensity.load(HERE / "intensity-v1.json")
    scans = ph.volumes([HERE / "scan-v1.nii"], spacing=intensity.spacing)
    assert intensity.spacing == (1, 2, 2.5)
    wanted = (scans[0]["image"].clip(3, 40) - 10) / 4
    assert np.allclose(scans.apply(intensity)[0]["image"], wanted, atol=1e-3)


def test_a_store_of_images_and_classes_of_version_1_opens_whole():
    store = ph.read(HERE / "images-v1", verify=True)
    assert (store.classes.names, store["label"].tolist()) == (["cat", "dog"], [0, 1])
    assert loader(store.batch(2))[0]["image"][1, :, 0, 0].tolist() == [0, 0, 1]
