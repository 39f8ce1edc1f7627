import datetime
import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ids_in, real

import packhorse as ph


def test_every_kind_of_column_comes_back(tmp_path, tiny_parts):
    moment = datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)
    table = pa.table(
        {
            "Text / ü": pa.array(["a", None, "c"] * 300).dictionary_encode(),
            "int": pa.array([1, None, 2**62] * 300),
            "flag": [True, None, False] * 300,
            "when": [moment, None, moment] * 300,
            "price": [decimal.Decimal("1.10"), None, decimal.Decimal("-2.25")] * 300,
            "image": [{"bytes": b"\0\1", "path": None}, None, {"bytes": None, "path": "p"}] * 300,
            "nested": [[[1], None, []], None, [[None, 2]]] * 300,
            "vector": pa.array([[1.5, 2], [0, 1], [3, 4]] * 300, pa.list_(pa.float32(), 2)),
            "nothing": pa.nulls(900),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=70)
    data = ph.read(tmp_path / "a.parquet")
    assert list(data) == table.to_pylist()
    assert list(data.select([899, 1]).save(tmp_path / "saved")) == table.take([899, 1]).to_pylist()
    assert data.origin(899) == f"{tmp_path / 'a.parquet'}, row 900"


def test_real_files_from_other_writers_equal_what_pyarrow_reads():
    paths = sorted(real("tables/parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        assert list(ph.read(path)) == pq.read_table(path).to_pylist(), path.name


def test_files_may_differ_in_width_and_one_may_be_empty(tmp_path):
    for name, values, kind in (
        ("a", [1], pa.int8()),
        ("b", [], pa.int16()),
        ("c", [2**40], pa.int64()),
    ):
        texts = pa.array(["x"] * len(values), pa.string())
        pq.write_table(
            pa.table({"n": pa.array(values, kind), "text": texts}), tmp_path / f"{name}.parquet"
        )
    docs = ph.read(tmp_path).tokenize("bytes")
    assert docs["n"].tolist() == [1, 2**40]
    assert ids_in(docs) == [[120, 256]] * 2


def test_bad_files_are_named(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"body": pa.array([b"ok", b"\xff"]).view(pa.string())}), path)
    with pytest.raises(ph.DataError, match=r'a\.parquet, row 2, column "body": expected UTF-8'):
        ph.read(path)
    with pytest.raises(ph.DataError, match='no column "text". The columns are: "body"'):
        ph.read(path, columns="text")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ph.DataError, match=r"a\.parquet can't be read"):
        ph.read(path)


def test_partitions_keep_their_class_names_and_their_splits(tmp_path):
    import datasets

    features = {"n": datasets.Value("int64"), "label": datasets.ClassLabel(names=["cat", "dog"])}
    table = datasets.Dataset.from_dict({"n": [1, 2], "label": [0, 1]}, datasets.Features(features))
    pq.write_to_dataset(table.data.table, tmp_path / "classes", ["label"])
    assert list(ph.read(tmp_path / "classes").classes) == ["cat", "dog"]
    pq.write_to_dataset(
        pa.table({"n": [1, 2], "split": ["train", "test"]}), tmp_path / "s", ["split"]
    )
    with pytest.raises(ph.DataError, match="needs split="):
        ph.read(tmp_path / "s")
    assert list(ph.read(tmp_path / "s", split="test")["n"]) == [2]
