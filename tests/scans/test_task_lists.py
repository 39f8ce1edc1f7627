import json

import numpy as np
import pytest
from scan_files import nifti, voxels

import packhorse as ph


def write(folder, arrays, task=None):
    for name, array in arrays.items():
        (folder / name).parent.mkdir(exist_ok=True)
        nifti(folder / name, array)
    if task is not None:
        (folder / "dataset.json").write_text(json.dumps(task))
    return folder / "dataset.json"


def decathlon(folder, shape=(6, 5, 4), **changes):
    arrays, cases = {"imagesTs/liver_7.nii.gz": voxels(7, shape)}, []
    for n in (10, 2):
        cases.append({k: f"./{k}sTr/liver_{n}.nii.gz" for k in ("image", "label")})
        arrays |= {cases[-1]["image"]: voxels(n, shape), cases[-1]["label"]: voxels(n) % 3}
    task = {"modality": {"0": "CT"}, "labels": {"0": "background", "2": "tumour", "1": "liver"}}
    task |= {"training": cases, "test": ["./imagesTs/liver_7.nii.gz"]}
    return write(folder, arrays, task | changes)


def test_decathlon_opens_by_its_file_or_its_folder(tmp_path):
    for path in (decathlon(tmp_path), tmp_path):
        scans = ph.volumes(path)
        assert list(scans["volume"]) == ["liver_10", "liver_2"]
        assert list(scans.classes) == ["background", "liver", "tumour"]
        for row, n in zip(scans, (10, 2), strict=True):
            assert np.array_equal(row["image"][0], voxels(n))
            assert np.array_equal(row["label"], voxels(n) % 3)
            assert row["label"].dtype == np.int64
    assert np.array_equal(ph.volumes(tmp_path, split="test")[0]["image"][0], voxels(7))
    with pytest.raises(ph.DataError, match='no list "val"'):
        ph.volumes(tmp_path, split="val")


def test_several_modalities_in_one_file_are_channels(tmp_path):
    path = decathlon(tmp_path, (6, 5, 4, 2), modality={"0": "T2", "1": "ADC"})
    assert np.array_equal(ph.volumes(path)[1]["image"], np.moveaxis(voxels(2, (6, 5, 4, 2)), 3, 0))


@pytest.mark.parametrize(
    "task",
    [
        {"channel_names": {"0": "a", "1": "b"}, "file_ending": ".nii.gz", "numTraining": 1},
        {
            "modality": {"0": "a", "1": "b"},
            "training": [{"image": "./imagesTr/c.nii.gz", "label": "./labelsTr/c.nii.gz"}],
        },
    ],
)
def test_both_versions_of_nnunet_have_a_file_for_each_channel(tmp_path, task):
    arrays = {f"imagesTr/c_000{n}.nii.gz": voxels(n) for n in range(2)}
    arrays["labelsTr/c.nii.gz"] = voxels() % 2
    scans = ph.volumes(write(tmp_path, arrays, task | {"labels": {"background": 0, "organ": 1}}))
    assert np.array_equal(scans[0]["image"], [voxels(0), voxels(1)])
    assert np.array_equal(scans[0]["label"], voxels() % 2)
    assert (scans[0]["volume"], list(scans.classes)) == ("c", ["background", "organ"])


def test_a_list_of_dicts_has_masks_classes_or_target_images_under_label(tmp_path):
    write(tmp_path, {"a.nii": voxels(), "m.nii": voxels() % 2, "t.nii": voxels() / 7})

    def first(label, **options):
        cases = [{"image": ["a.nii", "a.nii"], "label": label, "fold": 3}]
        return ph.volumes(cases, root=tmp_path, **options)[0]

    row = first("m.nii")
    assert (row["image"].shape, row["fold"]) == ((2, 6, 5, 4), 3)
    assert np.array_equal(row["label"], voxels() % 2)
    assert first(1)["label"] == 1
    with pytest.raises(ph.DataError, match='images="label"'):
        first("t.nii")
    assert np.allclose(first("t.nii", images="label")["label"][0], voxels() / 7)
    with pytest.raises(ph.DataError, match='Scan 1, column "label".*found nothing'):
        ph.volumes([{"image": "a.nii", "label": "m.nii"}, {"image": "a.nii"}], root=tmp_path)


def test_load_still_gets_each_dict_of_a_list():
    scans = ph.volumes([{"n": 1}, {"n": 2}], load=lambda case: voxels(case["n"]))
    assert np.array_equal(scans[1]["image"][0], voxels(2))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(tmp_path, encoding):
    path = decathlon(tmp_path)
    path.write_text(path.read_text().replace("/", "\\\\"), encoding=encoding)
    assert list(ph.volumes(path)["volume"]) == ["liver_10", "liver_2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"training": [', "can't be read as JSON.*line 1"),
        ('{"training": [], "training": []}', "there twice"),
        ('{"name": "x"}', "expected a list of scans"),
        ('{"training": ["a.nii"], "labels": {"a": "b"}}', "must pair names with numbers"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(ph.DataError, match=message):
        ph.volumes(tmp_path / "dataset.json")


@pytest.mark.parametrize("name", ["a\0.nii", "a\ud800.nii"])
def test_a_name_that_no_file_can_have_is_refused(tmp_path, name):
    (tmp_path / "dataset.json").write_text(json.dumps({"training": [name]}))
    with pytest.raises(ph.DataError):
        ph.volumes(tmp_path / "dataset.json")


def test_the_label_that_nnunet_ignores_is_neither_learned_nor_foreground(tmp_path):
    mask = (voxels() % 3).astype("u1")
    for folder, name, array in (("imagesTr", "a_0000", voxels()), ("labelsTr", "a", mask)):
        (tmp_path / folder).mkdir()
        nifti(tmp_path / folder / f"{name}.nii.gz", array)
    task = {"labels": {"background": 0, "organ": 1, "ignore": 2}, "file_ending": ".nii.gz"}
    (tmp_path / "dataset.json").write_text(json.dumps(task))
    scans = ph.volumes(tmp_path).cache()
    assert np.array_equal(scans[0]["label"], np.where(mask == 2, -100, mask.astype(int)))
    assert scans.classes.names == ["background", "organ"]
    assert {row["label"].item() for row in scans.patches(1, count=40, foreground=1.0)} == {1}


def test_an_empty_list_of_modalities_is_one_channel(tmp_path):
    task = {"modality": {}, "training": ["c.nii"]}
    scans = ph.volumes(write(tmp_path, {"c_0000.nii": voxels()}, task))
    assert np.array_equal(scans[0]["image"], [voxels()])
