from collections import Counter

import numpy as np
import pytest
from helpers import documents, numbers, photos

import packhorse as ph

THREE = {"train": 0.7, "val": 0.15, "test": 0.15}
TWO = {"train": 0.8, "val": 0.2}


def members(parts, column="x"):
    return {name: list(np.asarray(part[column]).tolist()) for name, part in parts.items()}


def test_parts_have_their_shares_and_every_row_once():
    parts = members(numbers(200).split(THREE))
    assert list(map(len, parts.values())) == [140, 30, 30]
    assert sorted(row for rows in parts.values() for row in rows) == list(range(200))
    assert parts["val"] == sorted(parts["val"])
    assert parts == members(numbers(200).split({"train": 140, "val": 30, "test": 30}))
    assert parts != members(numbers(200).split(THREE, seed=1))


def test_after_a_shuffle_a_part_keeps_its_rows_and_is_reshuffled():
    val = numbers(100).shuffle(seed=3).split(TWO)["val"]
    first, second = (batch["x"].tolist() for batch in ph.Loader(val.batch(20)).take(2))
    assert first != second
    assert sorted(first) == sorted(second)


@pytest.mark.parametrize("seed", range(40))
def test_each_class_is_shared_out_within_a_row(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, rng.choice([5, 60]), rng.integers(8, 30))
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    data = ph.from_dict({"x": np.arange(len(labels)), "y": labels})
    parts, plain = data.split(THREE, stratify="y", seed=seed), data.split(THREE)
    for name, part in parts.items():
        assert len(part) == len(plain[name])
        found = np.bincount(part["y"], minlength=len(sizes))
        assert np.abs(found - sizes * THREE[name]).max() < 1
    assert sorted(np.concatenate([part["x"] for part in parts.values()])) == list(range(len(data)))


def test_a_class_of_one_row_goes_to_training():
    data = ph.from_dict({"y": ["a"] * 30 + ["rare"]})
    assert all("rare" in data.split(TWO, stratify="y", seed=n)["train"]["y"] for n in range(20))


def scans(patients):
    return ph.from_dict({"patient": [f"P{n}" for n in range(patients) for _ in range(60)]})


def test_a_group_stays_whole():
    seen = set()
    for seed in range(5):
        parts = members(scans(10).split(TWO, group="patient", seed=seed), "patient")
        assert (len(set(parts["train"])), len(set(parts["val"]))) == (8, 2)
        assert not set(parts["train"]) & set(parts["val"])
        seen.add(frozenset(parts["val"]))
    assert len(seen) > 2


def test_groups_of_any_size_and_classes_together():
    rng = np.random.default_rng(0)
    sizes = np.append(rng.integers(1, 20, 300), 900)
    groups = np.repeat(np.arange(301), sizes)
    data = ph.from_dict({"user": groups, "y": (rng.random(301) < 0.15)[groups]})
    parts = data.split(THREE, group="user", stratify="y")
    assert sum(len(set(part["user"])) for part in parts.values()) == 301
    for name, part in parts.items():
        assert len(part) / len(data) == pytest.approx(THREE[name], abs=0.01)
        assert part["y"].mean() == pytest.approx(data["y"].mean(), abs=0.02)


def test_a_stable_split_moves_no_old_row(tmp_path):
    before = members(scans(30).split(TWO, group="patient", stable=True), "patient")
    after = members(scans(45).shuffle().split(TWO, group="patient", stable=True), "patient")
    assert all(set(before[name]) < set(after[name]) for name in TWO)

    few = members(numbers(5000).split(THREE, stable=True))
    more = members(ph.from_dict({"x": [n / 2 for n in range(20_000)]}).split(THREE, stable=True))
    assert all(set(few[name]) < set(more[name]) for name in THREE)
    assert len(few["val"]) == pytest.approx(750, abs=80)

    def held_out():
        val = ph.read(tmp_path).split(TWO, stable=True)["val"]
        return set(map(val.origin, range(len(val))))

    photos(tmp_path, {"m": 20, "n": 20})
    old = held_out()
    photos(tmp_path, {"a": 20})
    assert {path for path in held_out() if "/a/" not in path.replace("\\", "/")} == old


def test_each_row_is_validated_in_one_fold():
    data = ph.from_dict({"x": range(60), "y": [0, 0, 1] * 20, "g": np.arange(60) // 3})
    for options in ({}, {"stratify": "y"}, {"group": "g"}, {"group": "g", "stratify": "y"}):
        folds = [members(fold) for fold in data.folds(5, **options)]
        assert sorted(row for fold in folds for row in fold["val"]) == list(range(60))
        assert all(sorted(fold["train"] + fold["val"]) == list(range(60)) for fold in folds)
        if options:
            assert all(Counter(row % 3 == 2 for row in f["val"]) == {0: 8, 1: 4} for f in folds)


@pytest.mark.parametrize("stride", [1, 3, 8])
def test_split_windows_share_no_token(stride):
    windows = documents([400]).shuffle().windows(8, stride=stride)
    tokens = [
        set(np.concatenate([part["input_ids"], part["targets"]], axis=None))
        for part in windows.split(THREE).values()
    ]
    assert max(tokens[0]) < min(tokens[1]) < max(tokens[1]) < min(tokens[2])
    assert sum(map(len, tokens)) >= 400 - 24


def test_keys_may_be_given_for_rows_that_have_no_columns():
    data = ph.from_dataset([(n, n % 2) for n in range(20)])
    val = data.split(TWO, stratify=[n % 2 for n in range(20)])["val"]
    assert sorted(label for _, label in val) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (lambda data: data.split({"a": 0.7, "b": 0.2}), "add up to 1"),
        (lambda data: data.split([0.5, 0.5]), "names with shares"),
        (lambda data: data.split({"a": 0.999, "b": 0.001}), '"b" would be empty.*40 rows'),
        (lambda data: data.split(THREE, group="y"), "would be empty.*2 groups"),
        (lambda data: data.split(TWO, stratify="gap"), 'Row 1, column "gap".*missing value'),
        (lambda data: data.split(TWO, stratify="x"), "into bins"),
        (lambda data: data.split(TWO, stratify="y", stable=True), "can't be stratified"),
        (lambda data: data.split(TWO, group=[1, 2]), "one value for each of the 40 rows"),
        (lambda data: data.sample(balance="y").split(TWO), r"split\(shares\)\.sample.*both parts"),
    ],
)
def test_a_split_that_can_not_be_made_is_refused(split, message):
    with pytest.raises(ph.PackhorseError, match=message):
        split(ph.from_dict({"x": range(40), "y": [0, 1] * 20, "gap": ["a", None] * 20}))


@pytest.mark.filterwarnings("ignore:.*among numbers")
@pytest.mark.parametrize("cell", ["", "true", "1.10", "NA"])
def test_a_stable_split_outlasts_a_column_that_turns_into_text(tmp_path, cell):
    text, held_out = "x,note\n" + "".join(f"{n},{cell}\n" for n in range(100)), []
    for more in ("", "100,a word\n"):
        (tmp_path / "t.csv").write_text(text + more)
        held_out.append(set(ph.read(tmp_path).split(TWO, stable=True)["val"]["x"]) - {100})
    assert held_out[0] == held_out[1]
