import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, real

import packhorse as ph


@pytest.fixture
def table(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,name\n1,0.5,x\n,1.5,NA\n3,NA,z\n")
    return ph.read(tmp_path / "t.csv")


def test_a_missing_value_never_enters_a_tensor(table):
    scaled = table.apply(ph.Standardizer.fit(table, "a"))
    ways = [table, table.stack(["a", "b"]), table.map(lambda row: {"c": 1}), scaled]
    for data in [*ways, scaled.map(lambda row: {"c": 1}), scaled.stack("a")]:
        with pytest.raises(ph.DataError, match=r't\.csv, line 3, column "a": .*missing value'):
            loader(data.batch(2))[0]


def test_nan_is_missing_in_a_file_and_a_value_in_an_array(tmp_path):
    values = np.array([1.0, np.nan])
    pq.write_table(pa.table({"x": values}), tmp_path / "a.parquet")
    with pytest.raises(ph.DataError, match='row 2, column "x"'):
        loader(ph.read(tmp_path).batch(2))[0]
    for data in (ph.from_dict({"x": values}), ph.read(tmp_path).fill_missing(float("nan"))):
        np.testing.assert_array_equal(loader(data.batch(2))[0]["x"], values)
    assert ph.read(tmp_path).fill_missing(7)["x"].tolist() == [1, 7]


@pytest.mark.parametrize(
    ("value", "a", "b"),
    [
        (0, np.array([1, 0, 3]), [0.5, 1.5, 0]),
        ({"a": 0.5, "b": -1}, np.array([1, 0.5, 3], np.float32), [0.5, 1.5, -1]),
    ],
)
def test_a_filled_column_has_one_type_in_every_batch(table, value, a, b):
    batches = list(loader(table.fill_missing(value).batch(1)))
    for row, batch in enumerate(batches):
        np.testing.assert_array_equal(batch["a"], a[row : row + 1], strict=True)
        np.testing.assert_array_equal(batch["b"], np.float32(b[row : row + 1]), strict=True)
    assert [batch["name"] for batch in batches] == [["x"], ["NA"], ["z"]]


def test_numbers_fill_numbers_and_text_fills_text():
    data = ph.from_dict({"n": [None, 1], "name": [None, "a"], "v": [[1.5, None], [2.5, 3.5]]})
    assert data.fill_missing(0)[0] == {"n": 0, "name": None, "v": [1.5, 0]}
    assert data.fill_missing("?")[0] == {"n": None, "name": "?", "v": [1.5, None]}
    with pytest.raises(ph.DataError, match="not of the column's kind"):
        data.fill_missing({"name": 0})[0]


def test_rows_with_gaps_can_be_left_out(table):
    assert table.drop_missing()["name"] == ["x"]
    assert table.drop_missing("a")["name"] == ["x", "z"]


def test_columns_are_stacked_in_the_order_given():
    data = ph.from_dict({"y": [0, 1], "a": [True, False], "v": np.array([[2, 3], [4, 5]])})
    batch = loader(data.stack(["v", "a"], into="x").batch(2))[0]
    assert list(batch) == ["y", "x"]
    np.testing.assert_array_equal(batch["x"], np.float32([[2, 3, 1], [4, 5, 0]]), strict=True)


def test_what_can_not_be_stacked_is_named(table):
    with pytest.raises(ph.DataError, match='line 2, column "name": expected numbers.*"x"'):
        table.stack("name")[0]
    with pytest.raises(ph.DataError, match="too large for float32"):
        ph.from_dict({"x": [1e300]}).stack("x")[0]
    with pytest.raises(ph.PipelineError, match="into="):
        table.stack("a", into="b")


def test_penguins_become_a_matrix():
    data = ph.read(real("tables/penguins/penguins.csv"))
    names = data.column_names[2:6]
    assert (len(data), len(data.drop_missing(names))) == (344, 342)
    batches = data.drop_missing(names).stack(names).batch(342, labels="species")
    batch = loader(batches)[0]
    assert batch["features"][0].tolist() == np.float32([39.1, 18.7, 181, 3750]).tolist()
    assert batches.classes.names == ["Adelie", "Chinstrap", "Gentoo"]
    assert np.bincount(batch["labels"]).tolist() == [151, 68, 123]


@pytest.mark.parametrize("column", [[1, 2**24 + 1], np.array([1, 2**24 + 1])])
def test_stack_refuses_whole_numbers_that_float32_would_merge(column):
    data = ph.from_dict({"id": column, "x": [2**24, 2**30], "y": [0.5, 1e9 + 0.5]})
    with pytest.raises(ph.DataError, match='column "id": float32 can.t tell 16,777,217'):
        data.stack(["x", "id"])["features"]
    assert data.stack(["x", "y"])["features"][:, 0].tolist() == [2**24, 2**30]
    floats = data.map(lambda row: {"id": float(row["id"])})
    assert floats.stack(["id"])["features"].tolist() == [[1], [2**24]]
    scaled = data.apply(ph.Standardizer.fit(data, ["id"]))
    assert scaled.stack(["id"])["features"].tolist() == [[-1], [1]]
