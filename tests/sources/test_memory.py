import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import ids_in, loader

import packhorse as ph
from packhorse.sources.sequences import lengths_in


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (([1, 2, 3],), [[1, 2, 3]]),
        ((torch.tensor([1, 2]),), [[1, 2]]),
        ((np.arange(6, dtype=">i4")[::2],), [[0, 2, 4]]),
        (([[1], [], (2, 3), np.array([4], np.uint8)],), [[1], [], [2, 3], [4]]),
        ((np.array([[1, 2], [3, 4]]),), [[1, 2], [3, 4]]),
        (([1, 2, 3], [0, 1, 1, 3]), [[1], [], [2, 3]]),
    ],
)
def test_token_ids_come_in_many_forms(arguments, expected):
    docs = ph.from_tokens(*arguments)
    assert ids_in(docs) == expected
    assert docs.num_tokens == sum(map(len, expected))


def test_arrays_are_not_copied():
    ids, features = np.array([1, 2, 3], np.uint16), torch.zeros(2)
    docs, table = ph.from_tokens(ids, [0, 3]), ph.from_dict({"x": features})
    ids[0] = features[0] = 9
    assert docs[0]["input_ids"][0] == table[0]["x"] == 9


def test_offsets_changed_after_planning_are_an_error_and_not_a_crash():
    offsets = np.array([0, 2, 4])
    packs = loader(ph.from_tokens(np.arange(4), offsets).pack(4).batch(1))
    len(packs)
    offsets[1:] = 10**12, 10**12 + 2
    with pytest.raises(ph.DataError, match="not where they should be"):
        packs[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("text",), "takes token ids"),
        (([1.5],), "whole numbers"),
        (([[1], ["a"]],), "whole numbers"),
        (([[1], [2, -100]],), "Row 1: a token id must not be negative, found -100"),
        (([1, 2], [0, 3]), "end with the number of ids, 2"),
        (([1, 2], [0, 2, 1, 2]), "must not fall"),
    ],
)
def test_bad_token_ids_are_refused(arguments, message):
    with pytest.raises(ph.DataError, match=message):
        ph.from_tokens(*arguments)


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pa.table])
def test_tables_of_other_libraries_give_the_same_rows(make):
    data = ph.from_dict(make({"n": [1, 2], "text": ["a", "b"]}))
    assert list(data) == [{"n": 1, "text": "a"}, {"n": 2, "text": "b"}]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "at least one column"),
        ({"a": [1], "b": [1, 2]}, 'Column "b" has 2 rows and column "a" has 1'),
        ({"text": "abc"}, "put the value in a list"),
        ({"text": ["a", "\ud800"]}, 'Row 1, column "text"'),
        ({1: [1]}, "name must be text"),
        ([{"a": 1}], "For a list of rows"),
    ],
)
def test_bad_columns_are_refused(columns, message):
    with pytest.raises(ph.DataError, match=message):
        ph.from_dict(columns)


def test_writing_to_a_row_changes_nothing():
    data = ph.from_dict({"meta": [{"tags": ["a"]}], "x": np.zeros((1, 2)), "input_ids": [[1]]})
    row = data[0]
    row["meta"]["tags"].append("b")
    row["x"][0] = row["input_ids"][0] = 7
    assert (data[0]["meta"], data[0]["x"][0], data[0]["input_ids"][0]) == ({"tags": ["a"]}, 0, 1)


@pytest.mark.parametrize("width", [None, 3])
def test_many_ragged_rows_are_taken_whole(width):
    offsets = np.cumsum(np.append(0, np.arange(70_000) % 5))
    values = pa.array(np.arange(offsets[-1] * (width or 1)))
    values = values if width is None else pa.FixedSizeListArray.from_arrays(values, width)
    column = pa.LargeListArray.from_arrays(offsets, values)
    for batch in loader(ph.from_dict({"x": column}).shuffle().batch(500)).take(3):
        found = [row[mask].tolist() for row, mask in zip(batch["x"], batch["x_mask"], strict=True)]
        assert found == column.take(batch.rows).to_pylist()


@pytest.mark.parametrize("step", [1, 2])
def test_the_lengths_of_many_rows_are_right_and_checked(step):
    generator = np.random.default_rng(0)
    lengths = generator.integers(0, 9, 10_000)
    offsets = np.append(0, lengths.cumsum()).repeat(step)[::step]
    rows, total = generator.permutation(len(lengths)), int(lengths.sum())
    assert lengths_in(offsets, rows, total).tolist() == lengths[rows].tolist()
    with pytest.raises(ph.DataError, match="not where they should be"):
        lengths_in(offsets, rows, total - 1)
    offsets[5000] = 0
    with pytest.raises(ph.DataError, match="not where they should be"):
        lengths_in(offsets, rows, total)
