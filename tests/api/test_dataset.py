import re

import numpy as np
import pytest
from helpers import documents, loader, numbers, rows_in

import packhorse as ph


def test_rows_columns_and_slices():
    data = ph.from_dict({"x": [1, 2, 3], "name": ["a", "b", "c"]})
    assert (len(data), data.column_names, data[-1]) == (3, ["x", "name"], {"x": 3, "name": "c"})
    assert (data["x"].tolist(), data[1:]["name"], data[[2, 0]]["name"]) == (
        [1, 2, 3],
        ["b", "c"],
        ["c", "a"],
    )
    with pytest.raises(IndexError, match="no row 3: the data has 3 rows"):
        data[3]
    with pytest.raises(ph.DataError, match='no column "y". The columns are: "x", "name"'):
        data["y"]


def test_subsets_keep_the_sources_row_numbers_even_when_tokenized():
    data = ph.from_dict({"text": list("abcdefgh")}).skip(2).select([4, -1, 0, 0]).take(99)
    assert data["text"] == list("ghcc")
    assert rows_in(loader(data.tokenize("bytes").batch(4))) == [[6, 7, 2, 2]]
    assert numbers(9).select(range(8, -1, -3))["x"].tolist() == [8, 5, 2]


def test_a_subset_after_a_shuffle_never_changes_but_is_reshuffled():
    shuffled = numbers(100).shuffle(seed=0)
    validation, training = shuffled.take(20), shuffled.skip(20)
    assert [*validation["x"], *training["x"]] == shuffled["x"].tolist()
    source = loader(validation.batch(20))
    epochs = [rows_in(source)[0] for _ in range(3)]
    assert all(sorted(epoch) == sorted(validation["x"]) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("pack(length).shuffle(seed)", "shuffle(seed).pack(length)"),
        ("batch(size).shuffle(seed)", "shuffle(seed).batch(size)"),
        ("batch(size).pack(length)", "pack(length).batch(size)"),
        ("pack(length).batch(size).take(n)", "take(n).pack(length).batch(size)"),
        ("windows(length).select_columns(columns)", "select_columns(columns).windows(length)"),
    ],
)
def test_operators_out_of_order_are_refused_with_the_spelling_that_works(wrong, right):
    names = {
        "data": documents([9, 9]),
        "length": 4,
        "seed": 0,
        "size": 2,
        "n": 1,
        "columns": "input_ids",
    }
    with pytest.raises(ph.PipelineError, match=re.escape(f"Write data.{right}.")):
        eval(f"data.{wrong}", names)
    assert len(eval(f"data.{right}", names))


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (lambda d: d.pack(4).windows(2), "one shape"),
        (lambda d: d.windows(2).pack(4), "one shape"),
        (lambda d: d.shuffle().shuffle(), "shuffled already"),
        (lambda d: d.batch(2).batch(2), "batched already"),
        (lambda d: list(d.batch(2)), r"ph\.Loader\(batches\)"),
        (lambda d: d.batch(0), "size must be a whole number of at least 1, found 0"),
        (lambda d: d.pack(0), "length must be a whole number of at least 1, found 0"),
        (lambda d: d.windows(0), "length must be"),
        (lambda d: d.windows(2, stride=0), "stride must be"),
        (lambda d: d.batch(2.0), "found 2.0"),
        (lambda d: d.shuffle(True), "seed must be"),
        (lambda d: d.take(-1), "n must be"),
        (lambda d: d.select([2]), "no row 2"),
        (lambda d: d.select(np.array([1.0, 0.0])), "whole numbers"),
        (lambda d: d.pack(4, method="best"), 'one of "ffd", "greedy"'),
        (lambda d: d.pack(2**20).batch(2**11), "at most 2,147,483,647"),
        (lambda d: d.pack(4).batch(2, collate=list), "leave out collate="),
        (lambda d: d.rename_columns({"input_ids": "x"}).pack(4), r"Call \.tokenize"),
        (lambda d: ph.Loader([d]), "takes a Packhorse dataset"),
    ],
)
def test_mistakes_are_refused(pipeline, message):
    with pytest.raises(ph.PackhorseError, match=message):
        pipeline(documents([9, 9]))


def test_any_column_of_ids_can_be_renamed_into_place():
    data = ph.from_dict({"tokens": [[1, 2], [3]]}).rename_columns({"tokens": "input_ids"})
    assert data.pack(3)[0]["input_ids"].tolist() == [1, 2, 3]
