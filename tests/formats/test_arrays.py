"""Arrow and NumPy files, and other libraries' tables."""

import gzip
import zipfile

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader

import packhorse as ph
from packhorse.formats import arrow, npy
from packhorse.sources import memory

COLUMNS = {"x": [0.5, 1.5, 2.5], "n": [1, 2, 3], "name": ["a", None, "c"]}
ROWS = pa.table(COLUMNS).to_pylist()


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(arrow, "BATCH_BYTES", 40)
    monkeypatch.setattr(npy, "BATCH_BYTES", 100)


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files_and_streams(tmp_path, writer):
    table = pa.table(COLUMNS)
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with writer(tmp_path / "a.arrow", table.schema, options=options) as out:
        out.write_table(table, 2)
    assert list(ph.read(tmp_path / "a.arrow")) == ROWS
    (tmp_path / "b.arrow").write_bytes((tmp_path / "a.arrow").read_bytes()[:-30])
    with pytest.raises(ph.DataError, match=r"b\.arrow can't be read"):
        ph.read(tmp_path / "b.arrow")


def test_a_format_that_seeks_may_be_compressed_or_in_an_archive(tmp_path):
    pq.write_table(pa.table(COLUMNS), path := tmp_path / "a.parquet")
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress(path.read_bytes()))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "../one.parquet")
        archive.write(path, "two.parquet")
    assert list(ph.read(tmp_path / "a.parquet.gz")) == ROWS
    assert list(ph.read(tmp_path / "a.zip")) == ROWS * 2
    assert list(ph.read(tmp_path / "a.zip/two.parquet")) == ROWS


@pytest.mark.parametrize("form", [np.array, np.asfortranarray, lambda x: x.astype(">f8")])
def test_an_array_is_a_column_and_reaches_the_model_as_float32(tmp_path, form):
    x, y = np.arange(120.0).reshape(20, 2, 3), np.arange(20, dtype=np.uint8)
    np.save(tmp_path / "a.npy", form(x))
    np.savez_compressed(tmp_path / "a.npz", x=form(x), y=y, name=y.astype(str))
    np.testing.assert_array_equal(ph.read(tmp_path / "a.npy")["x"], x)
    batch = loader(ph.read(tmp_path / "a.npz").batch(20))[0]
    np.testing.assert_array_equal(batch["x"], x.astype(np.float32), strict=True)
    np.testing.assert_array_equal(batch["y"], np.arange(20), strict=True)
    assert batch["name"] == list(map(str, range(20)))


def test_the_fields_of_a_structured_array_are_columns(tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1, 2.5)], [("n", "i4"), ("x", "f4")]))
    assert list(ph.read(tmp_path / "a.npy")) == [{"n": 1, "x": 2.5}]


def test_arrays_that_are_no_table_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros(3), y=np.zeros(4), z=np.array([{}, {}, {}]))
    with pytest.raises(ph.DataError, match='"y" has 4 rows, and "x" has 3'):
        ph.read(tmp_path / "a.npz")
    with pytest.raises(ph.DataError, match="unpickle"):
        ph.read(tmp_path / "a.npz", columns="z")
    assert len(ph.read(tmp_path / "a.npz", columns="y")) == 4
    np.save(path := tmp_path / "b.npy", np.zeros(50))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ph.DataError, match="shorter than its header"):
        ph.read(path)
    path.write_bytes(path.read_bytes().replace(b"(50,)", b"((50,"))
    with pytest.raises(ph.DataError, match="header is damaged"):
        ph.read(path)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, datasets.Dataset.from_dict])
def test_the_tables_of_other_libraries_are_not_copied(make):
    table = make(COLUMNS)
    data = ph.from_dict(table)
    assert list(data) == ROWS
    theirs = (table.data if isinstance(table, datasets.Dataset) else table)["x"]
    theirs = theirs.chunk(0) if isinstance(theirs, pa.ChunkedArray) else theirs
    assert np.shares_memory(data._pipeline.source.column_data("x").numbers, theirs.to_numpy())


def test_a_selection_and_the_class_names_of_datasets_are_kept():
    features = datasets.Features({"label": datasets.ClassLabel(names=["no", "yes"])})
    table = datasets.Dataset.from_dict({"label": [0, 0, 1]}, features).select([2, 0])
    data = ph.from_dict(table)
    assert (data["label"].tolist(), data.classes.names) == ([1, 0], ["no", "yes"])


def test_a_large_table_in_pieces_is_joined_on_the_disk(monkeypatch, tiny_parts):
    monkeypatch.setattr(memory, "_JOINED_BYTES", 0)
    for first in (0, 1):
        table = pa.concat_tables([pa.table({"n": range(n, n + 900)}) for n in (first, 900, 1800)])
        data = ph.from_dict(table)
        assert data["n"].tolist() == table["n"].to_pylist()
        assert data._pipeline.source.store.folder.is_dir()


@pytest.mark.parametrize("shape", [(3,), (2, 5)])
@pytest.mark.parametrize("dtype", ["f4", "i8", "f2"])
def test_scattered_rows_of_a_large_array(shape, dtype):
    x = np.random.default_rng(0).integers(0, 999, (70_000, *shape)).astype(dtype)
    batch = loader(ph.from_dict({"x": x}).shuffle().batch(700))[1]
    np.testing.assert_array_equal(batch["x"], x[batch.rows], strict=True)
