"""A state of the first release resumes over files whose values are now read otherwise."""

import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader

import packhorse as ph


def partitions(folder, rows):
    table = pa.table({"n": range(rows), "label": ["a", "b"] * (rows // 2)})
    pq.write_to_dataset(table, folder, ["label"], basename_template="{i}.parquet")


def tensors(folder, rows):
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3])
    images = pa.ExtensionArray.from_storage(kind, pa.array([[1] * 6] * rows, kind.storage_type))
    pq.write_table(pa.table({"n": range(rows), "image": images}), folder / "a.parquet")


def merged(folder, rows):
    book = openpyxl.Workbook()
    for row in [["n", "land"], *([n, "AT"] for n in range(rows))]:
        book.active.append(row)
    book.active.merge_cells("B2:B4")
    book.save(folder / "a.xlsx")


def loader_of(write, folder, rows):
    folder.mkdir()
    write(folder, rows)
    return loader(ph.read(folder).shuffle(seed=0).batch(2))


@pytest.mark.parametrize("write", [partitions, tensors, merged])
def test_an_earlier_state_goes_on_with_the_same_rows(write, tmp_path):
    saved = json.loads(Path(__file__).with_name("file-states-v1.json").read_text())[write.__name__]
    (resumed := loader_of(write, tmp_path / "same", 12)).load_state_dict(saved["state"])
    assert [batch["n"].tolist() for batch in resumed] == saved["rest"]
    with pytest.raises(ph.StateError):
        loader_of(write, tmp_path / "longer", 14).load_state_dict(saved["state"])
