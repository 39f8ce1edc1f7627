"""Scans that were opened apart go together, and are then scans like any others."""

import nibabel
import numpy as np
import pytest
from helpers import loader
from scan_files import made, nifti, voxels

import packhorse as ph


def hospital(root, name, depths, step=2.0, **options):
    """Every hospital calls its files the same, and has a grid of its own."""
    for kind in ("image", "mask"):
        (root / name / kind).mkdir(parents=True, exist_ok=True)
    for n, depth in enumerate(depths):
        array, affine = voxels(depth, (6, 5, depth)), np.diag([step, step, step, 1])
        nifti(root / name / "image" / f"case_{n}.nii", array, affine)
        nifti(root / name / "mask" / f"case_{n}.nii", (array % 3).astype("u1"), affine)
    folders = {kind: root / name / kind for kind in ("image", "mask")}
    return ph.volumes(folders, **{"labels": ["mask"], **options})


@pytest.mark.parametrize("cached", [False, True])
def test_two_hospitals_are_prepared_cut_split_and_assembled(tmp_path, cached):
    options = {"spacing": 1, "orientation": "LPS", "crop": "nonzero"}
    a = hospital(tmp_path, "a", (3, 4), **options).add_column("site", ["a"] * 2)
    b = hospital(tmp_path, "b", (5, 2, 6), 3.0, **options).add_column("site", ["b"] * 3)
    scans = ph.concat([a, b.skip(1)])
    assert (list(scans["volume"]), scans["site"]) == ([0, 1, 2, 3], list("aabb"))
    files = ["a/mask/case_0.nii", "a/mask/case_1.nii", "b/mask/case_1.nii", "b/mask/case_2.nii"]
    scans = scans.apply(ph.Intensity.fit(scans))
    scans = scans.cache() if cached else scans
    for pieces in (scans.slices("axial"), scans.patches(6)):
        train, val = pieces.split({"train": 0.5, "val": 0.5}).values()
        assert set(train["volume"]) ^ set(val["volume"]) == {0, 1, 2, 3}
        assembler, batches = ph.Assembler(pieces), loader(pieces.batch(1))
        found = [scan for batch in batches for scan in assembler.add(batch, batch["mask"])]
        for scan, name in zip(found, files, strict=True):
            scan.save(tmp_path / "found.nii")
            saved, true = nibabel.load(tmp_path / "found.nii"), nibabel.load(tmp_path / name)
            assert np.array_equal(saved.get_fdata(), true.get_fdata())
            assert np.allclose(saved.affine, true.affine)


def test_parts_keep_their_own_scaling_and_cache(tmp_path):
    a = hospital(tmp_path, "a", (3, 4)).apply(ph.Intensity.window(0, 8000))
    b = hospital(tmp_path, "b", (5,)).apply(ph.Intensity.window(0, 16000)).cache()
    scans = ph.concat([a, b])
    for row, (depth, high) in enumerate([(3, 8000), (4, 8000), (5, 16000)]):
        wanted = voxels(depth, (6, 5, depth)) / high
        assert np.allclose(scans[row]["image"][0], wanted, atol=1e-4)
        assert np.allclose(scans.cache()[row]["image"][0], wanted, atol=1e-4)
    assert len(scans.slices()) == 12


def test_loaded_scans_keep_their_ids():
    a, b = made([2, 1], ids=["x", "y"])[0], made([3], ids=["z"])[0]
    slices = ph.concat([a, b]).slices()
    assert slices["volume"] == list("xxyzzz")
    assert np.array_equal(slices[5]["image"][0], voxels(0, (3, 2, 3))[:, :, 2])
    for other in (made([3], ids=["y"])[0], made([3])[0]):
        with pytest.raises(ph.PipelineError, match="ids must be of one kind and differ"):
            ph.concat([a, other])
    with pytest.raises(ph.PipelineError, match="Concatenate first"):
        ph.concat([a, b.map(lambda row: row)])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("labels", ()),
        ("fourth", "time"),
        ("orientation", "LPS"),
        ("spacing", 1),
        ("crop", "nonzero"),
    ],
)
def test_scans_that_were_opened_otherwise_are_refused(tmp_path, name, value):
    a, b = hospital(tmp_path, "a", (3,)), hospital(tmp_path, "b", (3,), **{name: value})
    with pytest.raises(ph.PipelineError, match=f"the same {name}=") as error:
        ph.concat([a, b])
    assert name != "orientation" or '"LPS"' in str(error.value)


@pytest.mark.processes
def test_workers_give_what_the_parts_hold():
    def loaded(first):
        return ph.volumes([first, first + 1], load=lambda n: voxels(n, (6, 5, 2)))

    wanted = np.concatenate([np.moveaxis(voxels(n, (6, 5, 2)), 2, 0) for n in range(4)])
    batches = ph.concat([loaded(0), loaded(2)]).slices().batch(2)
    found = ph.Loader(batches, workers=1, executor="processes", tensors="numpy")
    assert np.array_equal(np.concatenate([batch["image"][:, 0] for batch in found]), wanted)
