"""In a row, labels are an array as the token ids beside them are."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import packhorse as ph

COLUMNS = {"input_ids": [[5, 6, 7], [8, 9, 3]], "labels": [[-100, 6, 7], [-100, -100, 3]]}


def check(rows):
    for name, expected in COLUMNS.items():
        assert [(row[name].dtype, row[name].tolist()) for row in rows] == [
            (np.int64, each) for each in expected
        ]


@pytest.fixture(params=["memory", "jsonl", "jsonl stream", "fixed", "fixed stream"])
def data(request, tmp_path):
    if request.param == "memory":
        return ph.from_dict(COLUMNS)
    if "jsonl" in request.param:
        path = tmp_path / "a.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in pa.table(COLUMNS).to_pylist()))
    else:
        schema = pa.schema(dict.fromkeys(COLUMNS, pa.list_(pa.int32(), 3)))
        pq.write_table(pa.table(COLUMNS, schema), path := tmp_path / "a.parquet")
    return ph.stream(path) if "stream" in request.param else ph.read(path)


def test_rows_and_maps_have_arrays(data):
    check(list(data))
    check(list(data.map(lambda row: row).map(lambda row: {"other": 1})))
    counted = data.map(lambda row: {"n": int((row["labels"] != -100).sum())})
    assert [row["n"] for row in counted] == [2, 1]
    counted = data.map(lambda b: {"n": [int((e != -100).sum()) for e in b["labels"]]}, batched=True)
    assert [row["n"] for row in counted] == [2, 1]
    assert len(list(data.filter(lambda row: (row["labels"] != -100).sum() > 1))) == 1
    if isinstance(data, ph.Dataset):
        check([data[0], data[1]])
        assert (data["labels"][0] != -100).tolist() == [False, True, True]


@pytest.mark.parametrize("batched", [False, True])
def test_labels_that_a_map_hands_on_are_stored_as_lists_are(batched, tmp_path):
    def as_lists(row):
        return {"labels": json.loads(json.dumps(row["labels"], default=np.ndarray.tolist))}

    data = ph.from_dict({name: [*rows, [4]] for name, rows in COLUMNS.items()})
    for name, function in {"a": lambda row: row, "b": as_lists}.items():
        data.map(function, batched=batched).save(tmp_path / name)
    first, second = (json.loads((tmp_path / name / "manifest.json").read_text()) for name in "ab")
    assert first["fingerprint"] == second["fingerprint"]


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": [[1, 2], [3]]},
        {"input_ids": [[1], [2]], "labels": [0, 1]},
        {"input_ids": [[1], [2]], "labels": [[0.5], [1.0, 2.0]]},
        {"input_ids": [[1], [2]], "labels": [["a"], ["b", "c"]]},
    ],
)
def test_other_labels_are_as_they_were_given(columns):
    assert repr([row["labels"] for row in ph.from_dict(columns)]) == repr(columns["labels"])
