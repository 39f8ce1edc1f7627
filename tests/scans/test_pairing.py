"""Each scan gets the id and the values that belong to it, or the scans are refused."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import loader
from scan_files import voxels

import packhorse as ph

CASES = [10, 1, 2]


def saved(folder, name="case_{}", numbers=CASES):
    paths = [folder / f"{name.format(n)}.npy" for n in numbers]
    for number, path in zip(numbers, paths, strict=True):
        path.parent.mkdir(exist_ok=True)
        np.save(path, voxels(number))
    return paths


def table(id="case_{}", numbers=CASES):
    return {"case": [n if id is int else id.format(n) for n in numbers], "n": list(numbers)}


def owners(data):
    """Whose voxels each row has, beside whose values."""
    return sorted({(int(row["image"].min()) // 1000, int(row["n"])) for row in data})


RIGHT = [(1, 1), (2, 2), (10, 10)]


@pytest.mark.parametrize(
    ("name", "id"),
    [
        ("case_{}", "case_{}"),
        ("case_{:03}_t1", "Case-{}"),
        ("case_{}_t1", int),
        ("ct_{}", "P{}"),
        ("P{}/image", "P{}"),
        ("P{0}_day{0}0", "P{}"),
    ],
)
def test_a_table_is_paired_with_a_folder_by_its_ids(tmp_path, name, id):
    saved(tmp_path, name)
    columns, paths = table(id), f"{tmp_path}/*/*" if "/" in name else tmp_path
    for scans in (
        ph.volumes(paths, columns=pd.DataFrame(columns), ids="case"),
        ph.volumes({"image": paths, **columns}, ids="case"),
        ph.volumes(paths, columns=columns, ids=columns["case"]),
        ph.volumes(paths, columns=columns, ids="case", load=np.load),
    ):
        assert owners(scans) == owners(scans.slices()) == RIGHT
        assert list(scans["volume"]) == table(id, [1, 2, 10])["case"]


def test_a_table_may_have_more_rows_but_not_fewer(tmp_path):
    saved(tmp_path)
    assert owners(ph.volumes(tmp_path, columns=table(numbers=range(12)), ids="case")) == RIGHT
    for ids in ("case", ["case_1", "case_3", "case_2"]):
        with pytest.raises(ph.DataError, match=r'Scan 2: none of the ids.*"case_3"') as caught:
            ph.volumes(tmp_path, columns=table(numbers=[1, 3, 2]), ids=ids)
        assert "case_10" not in str(caught.value)


def test_values_that_nothing_ties_to_a_scan_need_a_list_of_paths(tmp_path):
    paths, columns = saved(tmp_path), {"case": ["x", "y", "z"], "n": CASES}
    for ids in (None, "case", columns["case"]):
        with pytest.raises(ph.DataError, match="list the paths"):
            ph.volumes(tmp_path, columns=columns, ids=ids)
        assert owners(ph.volumes(paths, columns=columns, ids=ids)) == RIGHT
    saved(tmp_path / "padded", "{:02}")
    columns["n"] = [1, 2, 10]
    assert owners(ph.volumes(tmp_path / "padded", columns=columns, ids=columns["case"])) == RIGHT


def test_a_column_that_names_the_scans_in_another_order_must_be_the_ids(tmp_path):
    paths = sorted(saved(tmp_path))
    for given in (tmp_path, paths):
        with pytest.raises(ph.DataError, match='Pass ids="case"'):
            ph.volumes(given, columns=table())
        assert owners(ph.volumes(given, columns=table(), ids="case")) == RIGHT
    assert owners(ph.volumes(tmp_path, columns=table(numbers=[1, 2, 10]))) == RIGHT
    with pytest.raises(ph.DataError, match="Put the paths in the same table"):
        ph.volumes(paths, columns=table(int), ids="case")
    assert owners(ph.volumes({"image": saved(tmp_path), **table(int)}, ids="case")) == RIGHT


def test_what_was_stored_under_the_pairing_by_position(tmp_path):
    """The state resumes at the same voxels, which now have their own values."""
    golden = json.loads(
        (Path(__file__).parents[1] / "golden/scans-by-position-v1.json").read_text()
    )
    saved(tmp_path)
    slices = ph.volumes(tmp_path, columns=table(), ids="case").slices()
    resumed = loader(slices.shuffle(0).batch(1))
    resumed.load_state_dict(golden["state"])
    batches = list(resumed)
    assert [int(batch["image"].min()) for batch in batches] == golden["rest"]
    assert all(batch["image"].min() // 1000 == batch["n"][0] for batch in batches)
    assert owners(slices.cache()) == RIGHT
