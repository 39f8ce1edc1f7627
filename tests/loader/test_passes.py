import functools
import os
import random
import time

import numpy as np
import pytest
import torch
from helpers import ids_in, loader, numbers, output_of, python, rows_in, workers_of, write_jsonl

import packhorse as ph
from packhorse.util import progress


def test_a_filter_makes_one_pass_and_keeps_the_row_numbers():
    seen = []
    odd = numbers(200).filter(lambda row: seen.append(row["x"]) or row["x"] % 2)
    assert rows_in(loader(odd.take(3).batch(3))) == [[1, 3, 5]]
    assert (len(odd), seen) == (100, list(range(200)))
    assert numbers(3000).filter(lambda columns: columns["x"] > 2997, batched=True)[
        "x"
    ].tolist() == [2998, 2999]


def test_a_filter_is_part_of_the_fingerprint():
    state = loader(numbers(4).filter(lambda row: row["x"] < 2)).state_dict()
    with pytest.raises(ph.StateError, match="the data differs"):
        loader(numbers(4).filter(lambda row: row["x"] >= 2)).load_state_dict(state)


def test_a_filter_that_returns_no_answers_is_refused():
    for function, batched in ((lambda row: row, False), (lambda columns: True, True)):
        with pytest.raises(ph.DataError, match="must return true or false"):
            numbers(4).filter(function, batched=batched)


@pytest.mark.slow
def test_a_cache_is_made_in_parallel_and_equals_the_lazy_rows(route):
    def make(row):
        return {"image": torch.full((2, 3), int(row["x"]), dtype=torch.int16), "pid": os.getpid()}

    data = numbers(300).map(make)
    cached = data.cache(workers=2)
    assert workers_of() == []
    assert len(set(cached["pid"]) - {os.getpid()}) == 2
    lazy, stored = (
        loader(each.remove_columns("pid").shuffle().batch(50)) for each in (data, cached)
    )
    assert all(map(ph.testing.same_batch, lazy, stored))


def test_a_cached_map_may_change_the_number_of_rows(tmp_path):
    def words(columns):
        return {"text": [word for text in columns["text"] for word in text.split()]}

    data = ph.read(
        write_jsonl(tmp_path / "a.jsonl", [{"text": "a b", "n": 1}, {"text": "c", "n": 2}])
    )
    split = data.map(words, batched=True, remove_columns="n")
    assert split.map(lambda row: {"text": row["text"].upper()}).cache()["text"] == ["A", "B", "C"]
    assert ids_in(split.tokenize("bytes", eos=False)) == [[97], [98], [99]]
    for refused in (split.take(2), data.map(words, batched=True)):
        with pytest.raises(ph.DataError, match="changes the number of rows"):
            refused.cache()
    assert data.map(dict).cache().origin(1).endswith("line 2")


@pytest.mark.slow
def test_between_runs_no_output_outlives_what_its_function_reads(tmp_path):
    code = """
        import sys, packhorse as ph
        def add(row):
            with open(sys.argv[1]) as helper:
                return {"y": int(helper.read())}
        print(ph.from_dict({"x": [0]}).map(add, version=sys.argv[2] or None).cache()[0]["y"])
    """

    def run(helper, version):
        (tmp_path / "helper").write_text(str(helper))
        return int(output_of(python(code, tmp_path / "helper", version)))

    assert [run(1, ""), run(2, ""), run(3, "a"), run(4, "a"), run(5, "b")] == [1, 2, 3, 4, 5]


def test_other_functions_or_settings_under_one_version_are_kept_apart():
    def scale(row, by=1):
        return {"x": row["x"] * by}

    def closure(by):
        return lambda row: scale(row, by)

    class Scale:
        def __init__(self, by):
            self.by = by

        def __call__(self, row):
            return scale(row, self.by)

    functions = [
        scale,
        lambda row: {"x": 2},
        lambda row: {"x": 3},
        closure(4),
        closure(5),
        Scale(6),
        Scale(7),
    ]
    functions += [functools.partial(scale, by=8), functools.partial(scale, by=9)]
    functions += [closure(np.int64(10)), closure(np.int64(11))]
    functions += [(lambda table: lambda row: {"x": table["by"]})({"by": by}) for by in (12, 13)]
    data = ph.from_dict({"x": [1]})
    assert [data.map(f, version=1).cache()[0]["x"] for f in functions] == list(range(1, 14))


def test_what_a_function_writes_is_no_part_of_its_key():
    calls, counts = [], {"n": 0}

    def counted(row):
        calls.append(row)
        counts["n"] += 1
        return row

    for _ in range(2):
        numbers(300).map(counted, version=1).cache(workers=0)
    assert 300 <= len(calls) == counts["n"] <= 340


def test_two_splits_of_one_version_are_kept_apart():
    class Split(list):
        def __init__(self, split):
            super().__init__([{"split": split}])
            self.split = split

    cached = [ph.from_dataset(Split(name), fingerprint=1).cache() for name in ("train", "test")]
    assert [each[0]["split"] for each in cached] == ["train", "test"]


def test_a_dataset_of_ones_own_is_kept_only_under_a_fingerprint(cache):
    def cached(value, **options):
        return ph.from_dataset([{"x": value}], **options).map(dict, version=1).cache()[0]["x"]

    assert [cached(1), cached(2)] == [1, 2]
    assert not list(cache.glob("store-*"))
    assert [cached(value, fingerprint="a") for value in (3, 4, 3)] == [3, 4, 3]
    assert len(list(cache.glob("store-*"))) == 2


def test_a_long_tokenize_above_an_unversioned_map_says_so(monkeypatch):
    data = ph.from_dict({"text": ["a"]})
    data.map(dict).tokenize("bytes")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    data.map(dict, version=1).tokenize("bytes")
    with pytest.warns(ph.PackhorseWarning, match="done again in every run.*version="):
        data.map(dict).tokenize("bytes")


@pytest.mark.parametrize("after", ["cache", "filter", "tokenize", "save"])
@pytest.mark.parametrize("draw", [None, random.random, np.random.normal, lambda: torch.rand(1)])
def test_randomness_is_never_frozen(tmp_path, cache, draw, after):
    data = ph.from_dict({"text": ["a"] * 200, "n": range(200)})
    if draw is None:
        data = data.map(lambda row, rng: row, random=True)
    else:
        data = data.map(lambda row: {"r": float(draw()) if row["n"] == 150 else 0.0})
    arguments = {"cache": (), "filter": (bool,), "tokenize": ("bytes",), "save": (tmp_path / "s",)}
    with pytest.raises(ph.PipelineError, match=rf"Put the random step after \.{after}\(\)"):
        getattr(data, after)(*arguments[after])
    assert not list(cache.iterdir())


def test_a_slow_filter_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    numbers(100).filter(lambda row: time.sleep(0.0001) or True, workers=0)
    assert "Filtering data in memory: " in capsys.readouterr().err
