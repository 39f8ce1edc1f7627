import numpy as np
import pandas as pd
import pytest
from helpers import loader
from scan_files import made, nifti, pairs, series, voxels

import packhorse as ph


def test_patterns_and_folders_are_in_natural_order_and_must_pair_up(tmp_path):
    for n in (10, 2, 1):
        nifti(tmp_path / f"ct_{n}.nii.gz", voxels(n))
        nifti(tmp_path / f"seg_{n:03}.nii", voxels(n))
    paths = {"image": tmp_path / "ct_*", "mask": f"{tmp_path}/seg_*"}
    scans = ph.volumes(paths, labels="mask")
    assert scans.column_names == ["image", "mask", "volume", "shape", "spacing", "affine"]
    assert [row["image"].min() for row in scans] == [row["mask"].min() for row in scans]
    assert [row["mask"].min() for row in scans] == [1000, 2000, 10000]
    assert len(ph.volumes(tmp_path)) == 6
    lists = {name: sorted(tmp_path.glob(name + "*")) for name in ("ct", "seg")}
    with pytest.raises(ph.DataError, match="same names are in another order.*align=False"):
        ph.volumes(lists)
    with pytest.warns(ph.PackhorseWarning, match="paired as they are listed"):
        assert ph.volumes(lists, align=False)[1]["seg"].min() == 2000
    assert (
        ph.volumes({"fixed": lists["ct"], "moving": lists["ct"][::-1]})[0]["moving"].min() == 2000
    )
    (tmp_path / "seg_002.nii").rename(tmp_path / "seg_003.nii")
    with pytest.raises(ph.DataError, match="names don't pair up"):
        ph.volumes(paths, labels="mask")


@pytest.mark.parametrize(
    ("images", "masks", "paired"),
    [
        ("P1_ct P1_followup_ct P2_ct", "P1_seg P1_followup_seg P2_seg", True),
        ("P1 P1_2 P2 P2_2", "P1_seg P1_2_seg P2_seg P2_2_seg", True),
        ("s1/s1_t1 s2/s2_t1", "s1/seg s2/seg", True),
        ("c_000_0000 c_001_0000", "c_000 c_001", True),
        ("s1_t1 s1_t2 s2_t2", "s1_t1 s2_t1 s2_t2", False),
        ("c_000_0000 c_002_0000", "c_001 c_002", False),
    ],
)
def test_files_are_paired_by_their_names_or_refused(tmp_path, images, masks, paired):
    for column, names in {"image": images, "mask": masks}.items():
        for number, name in enumerate(names.split()):
            (path := tmp_path / column / f"{name}.npy").parent.mkdir(parents=True, exist_ok=True)
            np.save(path, voxels(number))
    paths = {column: f"{tmp_path}/{column}/**/*.npy" for column in ("image", "mask")}
    if paired:
        assert all(np.array_equal(row["image"], row["mask"]) for row in ph.volumes(paths))
    else:
        with pytest.raises(ph.DataError, match="names don't pair up"):
            ph.volumes(paths)


def test_what_would_be_taken_for_other_scans_than_were_meant_is_refused(tmp_path):
    folder = series(tmp_path / "ct", voxels())
    with pytest.raises(ph.DataError, match="single slices of one DICOM series"):
        ph.volumes(f"{folder}/*")
    mask = nifti(tmp_path / "seg.nii", voxels())
    with pytest.raises(ph.DataError, match="both DICOM series and other scans"):
        ph.volumes(tmp_path)
    with pytest.raises(ph.DataError, match='Scan 0, column "t2": expected a path, found nothing'):
        ph.volumes(pd.DataFrame({"t1": [mask, mask], "t2": [None, mask]}))


@pytest.mark.parametrize("kind", ["pandas", "csv", "dict", "columns"])
def test_a_table_carries_its_values_to_each_slice(tmp_path, kind):
    pairs(tmp_path, (2, 3))
    table = {"ct": ["ct_0.nii.gz", "ct_1.nii.gz"], "mask": ["seg_0.nii", "seg_1.nii"]}
    others = {"case": ["a", "b"], "age": [61.5, 48]}
    pd.DataFrame(table | others).to_csv(tmp_path / "scans.csv", index=False)
    paths, options = {
        "pandas": (pd.DataFrame(table | others), {"root": tmp_path}),
        "csv": (ph.read(tmp_path / "scans.csv"), {}),
        "dict": (table | others, {"root": tmp_path}),
        "columns": (table, {"root": tmp_path, "columns": others}),
    }[kind]
    (batch,) = loader(ph.volumes(paths, labels="mask", ids="case", **options).slices().batch(5))
    assert list(batch) == ["ct", "mask", "volume", "slice", "case", "age"]
    assert batch["volume"] == batch["case"] == list("aabbb")
    assert batch["age"].tolist() == [61.5] * 2 + [48] * 3
    assert batch["age"].dtype == np.float32


def test_modalities_stack_as_channels(tmp_path):
    t1, t2 = ([nifti(tmp_path / f"{n}.nii", voxels(n, dtype=t))] for n, t in [(0, "u1"), (1, "f4")])
    for scans in [
        ph.volumes(list(zip(t1, t2, strict=True))),
        ph.volumes({"t2": t2, "t1": t1}, channels=["t1", "t2"]),
    ]:
        assert np.array_equal(scans.slices()[1]["image"], [voxels(0)[..., 1], voxels(1)[..., 1]])
    with pytest.raises(ph.DataError, match="Scan 1.*1 channel, and the first scan has 2"):
        ph.volumes([(*t1, *t2), t1[0]])


def test_a_fourth_axis_is_declared(tmp_path):
    array = voxels(shape=(6, 5, 4, 3))
    paths = {
        "image": [nifti(tmp_path / "a.nii", array)],
        "mask": [nifti(tmp_path / "b.nii", voxels())],
    }
    with pytest.raises(ph.DataError, match='fourth axis, of length 3.*fourth="channels"'):
        ph.volumes(paths)
    row = ph.volumes(paths, labels="mask", fourth="channels").slices()[2]
    assert np.array_equal(row["image"], array[:, :, 2].transpose(2, 0, 1))
    timed = ph.volumes(paths, labels="mask", fourth="time")
    assert timed[0]["image"].shape == (3, 1, 6, 5, 4)
    for slices in (timed.slices(), timed.map(dict).slices(with_volume=True)):
        assert [(row["time"], row["slice"]) for row in slices] == list(np.ndindex(3, 4))
        assert np.array_equal(slices[9]["image"][0], array[:, :, 1, 2])
        assert np.array_equal(slices[9]["mask"], voxels()[:, :, 1])


def test_load_with_shapes_is_not_called_at_set_up():
    scans, calls = made([3, 4], columns={"patient": ["a", "b"]})
    slices = scans.slices()
    assert len(loader(slices.shuffle().batch(2))) == 4
    assert calls == []
    assert np.array_equal(slices[5]["image"][0], voxels(1, (3, 2, 4))[..., 2])
    wrong = ph.volumes([0], load=lambda _: voxels(), shapes=(6, 5, 9))
    with pytest.raises(
        ph.DataError, match=r"Scan 0.*gave the shape \(6, 5, 4\), where \(6, 5, 9\)"
    ):
        wrong.slices()[0]


def test_load_without_shapes_is_measured_once_and_kept_under_a_fingerprint(tmp_path):
    log = tmp_path / "log"

    def load(number):
        with log.open("a") as file:
            file.write(str(number))
        return {"image": voxels(shape=(3, 2, number)), "mask": np.ones((3, 2, number)), "n": number}

    for _ in range(2):
        scans = ph.volumes([2, 5], load=load, labels="mask", fingerprint="v1")
        assert [len(part.slices()) for part in (scans.take(1), scans.skip(1))] == [2, 5]
        assert log.read_text() == "25"
    (batch,) = loader(scans.slices().batch(7))
    assert batch["n"].tolist() == [2] * 2 + [5] * 5
    assert (batch["mask"].shape, batch["mask"].dtype) == ((7, 3, 2), np.int64)


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ([], {}, "has no paths"),
        ("nothing/*.nii", {}, "Found no scan at"),
        (["nothing.nii"], {}, r"Scan 0.*nothing.nii\) can't be read: No such file"),
        (["a.nii", None], {}, "Scan 1.*expected a path, found nothing"),
        (["s3://bucket/a.nii"], {}, "found a URL"),
        ([__file__], {}, "is not NIfTI.*load="),
        ({"image": ["a.nii"], "mask": []}, {"labels": "mask"}, "has 0 scans"),
        (["a.nii"], {"labels": "mask"}, 'no column "mask"'),
        (["a.nii"] * 2, {"ids": ["P1", "P1"]}, "ids must differ"),
        (["a.nii"], {"ids": [10**20]}, "must fit int64.*as text"),
        (["a.nii"], {"columns": {"age": [1, 2]}}, "has 2 values, for 1 scan"),
        (["a.nii"], {"columns": {"volume": [1.5]}}, 'two columns "volume"'),
        (["a.nii"], {"orientation": "RLS"}, "orientation must be"),
        (["a"], {"load": len, "shapes": [(1, 2, 3)] * 2}, "shapes must be one shape"),
        (["a"], {"load": len}, "len must return an array, found int"),
    ],
)
def test_bad_arguments_are_refused(paths, options, message):
    with pytest.raises(ph.PackhorseError, match=message):
        ph.volumes(paths, **options)
