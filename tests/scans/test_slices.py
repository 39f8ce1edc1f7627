import nibabel
import numpy as np
import pytest
from helpers import loader
from PIL import Image
from scan_files import made, nifti, pairs, voxels

import packhorse as ph


def places(data):
    return [(row["volume"], int(row["slice"])) for row in data]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slices_come_in_order_as_nibabel_has_them(tmp_path, axis):
    scans, arrays = pairs(tmp_path, (36, 36), plane=(40, 33))
    batches = list(loader(scans.slices(axis, geometry=True).batch(7)))
    wanted = np.concatenate([np.moveaxis(array, axis, 0) for array in arrays])
    assert np.array_equal(np.concatenate([b["image"] for b in batches]), wanted[:, None])
    assert np.array_equal(np.concatenate([b["mask"] for b in batches]), wanted % 3)
    batch = batches[0]
    assert (batch["image"].dtype, batch["mask"].dtype) == (np.float32, np.int64)
    assert batch["image"].flags.c_contiguous
    assert (batch["volume"], batch["slice"].tolist()) == (["P0"] * 7, list(range(7)))
    assert batch["spacing"].tolist() == [[2, 3, 4]] * 7
    assert np.array_equal(batch["affine"][0], np.diag([2, 3, 4, 1]))


def test_a_named_axis_follows_each_scans_own_orientation(tmp_path):
    image = nibabel.Nifti1Image(voxels(), np.eye(4))
    nibabel.save(image, tmp_path / "a.nii")
    nibabel.save(image.as_reoriented([[1, 1], [2, 1], [0, 1]]), tmp_path / "b.nii")
    for axis, name in enumerate(["sagittal", "coronal", "axial"]):
        sums = [row["image"].sum() for row in ph.volumes(tmp_path).slices(name)]
        assert sums == [plane.sum() for plane in np.moveaxis(voxels(), axis, 0)] * 2


@pytest.mark.parametrize("context", [0, 1])
def test_chosen_slices_come_in_the_order_given(tmp_path, context):
    scans, arrays = pairs(tmp_path, (30, 4, 20), columns={"picks": ["[29, 0]", None, "7"]})
    slices = scans.slices(indices={"P2": [9, 19, 3], "P0": np.array([0])}, context=context)
    assert places(slices) == [("P2", 9), ("P2", 19), ("P2", 3), ("P0", 0)]
    for row in slices:
        array = arrays[int(row["volume"][1])]
        near = np.clip(row["slice"] + np.arange(-context, context + 1), 0, array.shape[2] - 1)
        assert np.array_equal(row["image"], array[..., near].transpose(2, 0, 1))
        assert np.array_equal(row["mask"], array[..., row["slice"]] % 3)
    assert sorted(places(slices.shuffle())) == sorted(places(slices))
    assert places(scans.slices(indices="picks")) == [("P0", 29), ("P0", 0), ("P2", 7)]
    assert places(scans.skip(1).slices(indices={"P0": [1], "P1": [2]})) == [("P1", 2)]
    with pytest.raises(
        ph.DataError, match='Scan "P1" has no slice 4: along axis 2 they are 0 to 3'
    ):
        scans.slices(indices={"P1": [4]})
    with pytest.raises(ph.DataError, match='indices has "P9"'):
        scans.slices(indices={"P9": [0]})


def test_only_the_chosen_planes_are_held(tmp_path):
    chosen = loader(pairs(tmp_path, [50])[0].slices(indices=[[7, 3]]).batch(2))
    list(chosen)
    assert chosen.stats().peak_bytes == 2 * 6 * 5 * (2 + 1)


@pytest.mark.parametrize("options", [{}, {"workers": 2, "executor": "processes"}])
def test_maps_see_the_open_volume_and_cannot_change_it(tmp_path, options):
    def slab(row):
        with pytest.raises(ValueError, match="read-only"):
            row["scan"]["image"][0] = 0
        return {"slab": row["scan"]["image"][..., : row["slice"] + 1].sum(axis=-1)}

    scans, arrays = pairs(tmp_path, (9, 9), plane=(60, 50))
    slices = scans.slices(with_volume=True).map(dict).skip(3).map(slab)
    with loader(slices.batch(4), **options) as batches:
        batch = next(iter(batches))
    assert list(batch) == ["image", "mask", "volume", "slice", "slab"]
    assert np.array_equal(batch["slab"][0, 0], arrays[0][..., :4].sum(axis=-1))


def test_only_slices_with_labels(tmp_path, monkeypatch):
    masks = np.zeros((2, 6, 5, 4), np.uint8)
    masks[0, 1, 2, [1, 3]] = 2
    paths = {"mask": [nifti(tmp_path / f"{n}.nii.gz", mask) for n, mask in enumerate(masks)]}
    scans = ph.volumes({"image": paths["mask"], **paths}, labels="mask")
    assert places(scans.slices(only_labelled=True)) == [(0, 1), (0, 3)]
    assert places(scans.slices(0, only_labelled="mask")) == [(0, 1)]
    assert places(scans.slices(indices=[[3, 2], [0]], only_labelled=True)) == [(0, 3)]
    monkeypatch.delattr("packhorse.scans.raw.RawVoxels.__call__")
    assert len(scans.slices(only_labelled=True)) == 2


def test_scans_of_different_sizes(tmp_path):
    arrays = [voxels(1, (6, 4, 1)), voxels(2, (4, 8, 1))]
    paths = [nifti(tmp_path / f"{n}.nii", array) for n, array in enumerate(arrays)]
    scans = ph.volumes({"image": paths, "mask": paths}, labels="mask")
    first, second = (array[..., 0] for array in arrays)
    with pytest.raises(ph.DataError, match=r'Scan 1: its slices are \(4, 8\).*fit="pad"'):
        scans.slices().batch(2)
    assert [batch["mask"].shape for batch in loader(scans.slices().batch(1))] == [
        (1, 6, 4),
        (1, 4, 8),
    ]

    def batch(**options):
        return loader(scans.slices(**options).batch(2))[0]

    padded = batch(fit="pad", fill=-1)
    assert np.array_equal(
        padded["image"][0, 0], np.pad(first, [(0, 0), (2, 2)], constant_values=-1)
    )
    assert np.array_equal(padded["mask"][1], np.pad(second, [(1, 1), (0, 0)]))
    assert batch(size=9, fill={"mask": -100})["mask"].min() == -100
    assert np.array_equal(batch(fit="crop")["mask"], [first[1:5], second[:, 2:6]])
    resized = batch(size=(12, 8), fit="resize")
    assert np.array_equal(resized["mask"][0], first.repeat(2, 0).repeat(2, 1))
    wanted = Image.fromarray(second.astype("f4")).resize((8, 12), Image.Resampling.BILINEAR)
    assert np.array_equal(resized["image"][1, 0], wanted)
    with pytest.raises(ph.DataError, match='no column "masks"'):
        scans.slices(fill={"masks": -100})
    with pytest.raises(ph.DataError, match="Scan 1.*too large to pad"):
        scans.slices(size=6)


def test_a_map_before_the_cut_runs_once_a_scan_and_one_after_it_on_each_slice(tmp_path):
    (scans, arrays), calls = pairs(tmp_path), []

    def before(row):
        calls.append(row["volume"])
        return {
            "image": (row["image"] - row["image"].mean())[:, :3],
            "mask": row["mask"][:3],
            "k": [1],
        }

    slices = scans.map(before).slices().map(lambda row: {"top": row["image"].max()})
    batches = list(loader(slices.shuffle(open_blocks=2).batch(4)))
    assert sorted(calls) == scans["volume"]
    for batch in batches:
        for name, z, top, mask in zip(
            *map(batch.get, ["volume", "slice", "top", "mask"]), strict=True
        ):
            array = arrays[int(name[1])]
            assert top == array[:3, :, z].max() - array.mean()
            assert np.array_equal(mask, array[:3, :, z] % 3)


def test_a_map_that_changes_the_number_of_slices_declares_it(tmp_path):
    scans, arrays = pairs(tmp_path, (4, 7))

    def halve(row):
        return {name: row[name][..., ::2] for name in ("image", "mask")}

    with pytest.raises(ph.DataError, match=r'Scan "P0".*\(6, 5, 2\).*shapes="measure"'):
        scans.map(halve).slices()[0]
    for shapes in ("measure", [(6, 5, 2), (6, 5, 4)], {"P0": (6, 5, 2), "P1": (6, 5, 4)}):
        slices = scans.map(halve, shapes=shapes).skip(1).slices()
        assert np.array_equal(np.stack(slices["mask"], -1), arrays[1][..., ::2] % 3)
    with pytest.raises(ph.DataError, match="Change both alike"):
        scans.map(lambda row: {"image": row["image"][:, :2]}).slices()[0]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_split_keeps_each_scan_or_patient_on_one_side(shuffled):
    scans, calls = made([30] * 20, columns={"patient": np.arange(20) // 2})
    slices = scans.slices().shuffle() if shuffled else scans.slices()
    for group in (None, "patient"):
        parts = slices.split({"train": 0.8, "val": 0.2}, group=group)
        train, val = (set(part[group or "volume"].tolist()) for part in parts.values())
        assert train.isdisjoint(val)
        assert [len(part) for part in parts.values()] == [480, 120]
    assert len(calls) <= 1  # To know the columns.
    train, val = slices.cache().split({"train": 0.8, "val": 0.2}).values()
    assert set(train["volume"].tolist()).isdisjoint(val["volume"].tolist())


def test_a_stable_split_moves_no_scan_when_one_is_added(tmp_path):
    for n in range(13):
        np.save(tmp_path / f"{n}.npy", voxels(n))

    def val(first, cut):
        scans = ph.volumes([tmp_path / f"{n}.npy" for n in range(first, 13)])
        part = (scans.slices() if cut else scans).split({"a": 0.5, "b": 0.5}, stable=True)["b"]
        return set((part["volume"] + first).tolist()) - {0}

    assert val(0, True) == val(1, True) == val(0, False) == val(1, False)


def test_what_would_decode_a_scan_for_each_row_is_refused_with_a_way_out(tmp_path):
    scans, _ = pairs(tmp_path)
    with pytest.raises(ph.PipelineError, match=r"Put .cache\(\) just before the cut"):
        scans.slices().sample(balance="volume")
    assert len(list(loader(scans.slices().cache().sample(balance="volume").batch(5)))) == 5
    with pytest.raises(ph.PipelineError, match="is for whole scans"):
        scans.slices().slices()


def corners(batches):
    return [
        (v, *c) for b in batches for v, c in zip(b["volume"], b["corner"].tolist(), strict=True)
    ]


def test_a_grid_of_patches_covers_each_scan(tmp_path):
    scans, arrays = pairs(tmp_path, (7, 2))
    with pytest.raises(ph.DataError, match='Scan "P1".*too small.*fit="pad"'):
        scans.patches(3)
    patches = scans.patches((4, 5, 3), stride=(9, 1, 2), fit="pad", fill=-5)
    assert corners(loader(patches.batch(3))) == [
        *(("P0", x, 0, z) for x in (0, 2) for z in (0, 2, 4)),
        *(("P1", x, 0, 0) for x in (0, 2)),
    ]
    assert np.array_equal(patches[4]["mask"], arrays[0][2:, :, 2:5] % 3)
    wanted = np.pad(arrays[1][2:], [(0, 0), (0, 0), (0, 1)], constant_values=-5)
    assert np.array_equal(patches[7]["image"][0], wanted)


def test_random_patches_change_with_the_epoch_and_a_share_is_on_the_foreground(tmp_path):
    image, mask = voxels(shape=(40, 41, 42), dtype="i4"), np.zeros((40, 41, 42), np.uint8)
    mask[30, 9, 20] = mask[12, 33, 7] = 1
    paths = {"image": [nifti(tmp_path / "a.nii", image)], "mask": [nifti(tmp_path / "b.nii", mask)]}
    patches = ph.volumes(paths, labels="mask").patches(3, count=400, foreground=0.25)
    epochs = loader(patches.batch(400))
    (first,), (second,) = epochs, epochs
    assert corners([first]) != corners([second])
    centred = first["mask"][:, 1, 1, 1] == 1
    assert centred.sum() == 100
    assert len(set(map(tuple, first["corner"][centred]))) == 2
    assert (first["corner"].min(0).tolist(), first["corner"].max(0).tolist()) == (
        [0] * 3,
        [37, 38, 39],
    )
    assert np.array_equal(first["image"][:, 0, 0, 0, 0], image[*first["corner"].T])
    with pytest.raises(ph.PipelineError, match="The patches are random"):
        patches.cache()
