"""A prediction is saved where the scan lies, or is refused."""

import nibabel
import numpy as np
import pytest
from helpers import loader
from scan_files import nifti
from scipy import ndimage

import packhorse as ph

AFFINE = np.array([[0, -3, 0, 9], [0, 0, 4, -7], [-2, 0, 0, 5], [0, 0, 0, 1.0]])
MASK = np.zeros((24, 24, 6), np.uint8)
MASK[3:11, 5:16, 1:4] = 1
IMAGE = np.random.default_rng(0).normal(200.0 * MASK, 20).astype(np.float32)


def assembled(pieces, data=None, **options):
    assembler, batches = ph.Assembler(pieces), (data or pieces).batch(4)
    each = ph.Loader(batches, tensors="numpy", **options) if options else loader(batches)
    name = next(name for name in ("image", "ct") if name in batches.column_names)
    (scan,) = [s for batch in each for s in assembler.add(batch, batch[name][:, 0] > 100)]
    return scan


@pytest.fixture(params=[["image"], ["image", "mask"]], ids=["image", "with mask"])
def scans(request, tmp_path):
    arrays = {"image": IMAGE, "mask": MASK}
    paths = {
        name: [nifti(tmp_path / f"{name}.nii", arrays[name], AFFINE)] for name in request.param
    }
    return ph.volumes(paths, labels=request.param[1:])


def each(function):
    return lambda row: {name: function(row[name]) for name in ("image", "mask") if name in row}


MOVES = {
    "crop, pad": lambda s: s.map(each(lambda a: a[..., 4:, :20, :])).slices(size=24),
    "crop, resize": lambda s: s.map(each(lambda a: a[..., 2:, :, :])).slices(size=16, fit="resize"),
    "flip": lambda s: s.map(each(lambda a: a[..., ::-1, :, :])).slices(),
    "shift": lambda s: s.map(each(lambda a: np.roll(a, 1, -2))).slices(size=32),
    "swap": lambda s: s.map(each(lambda a: a.swapaxes(-2, -3))).patches(6),
    "flip slices": lambda s: s.slices().map(each(lambda a: a[..., ::-1])),
    "crop and enlarge slices": lambda s: s.slices().map(
        each(lambda a: a[..., :12, :12].repeat(2, -1).repeat(2, -2))
    ),
    "flip, rename": lambda s: (
        s.slices().map(each(lambda a: a[..., ::-1])).rename_columns({"image": "ct"})
    ),
}
KEEPS = {
    "window": lambda a: a.clip(50, 150),
    "scale": lambda a: 100 + (a - 100) / a.std(),
    "channels": lambda a: np.concatenate([a, -a]),
    "bias": lambda a: a * np.linspace(0.95, 1.05, 24)[:, None],
}


@pytest.mark.parametrize("move", MOVES)
def test_a_map_that_moves_voxels_is_refused(scans, move):
    with pytest.raises(ph.DataError, match=r"Scan 0.*would not fit.*\.slices\(size=, fit=\)"):
        assembled(MOVES[move](scans))


@pytest.mark.parametrize("keep", KEEPS)
def test_a_map_that_changes_only_values_is_not(scans, keep):
    mapped = scans.map(lambda scan: {"image": KEEPS[keep](scan["image"])})
    for pieces in (mapped.slices(size=32, context=0), mapped.patches(8, fit="pad")):
        scan = assembled(pieces)
        assert np.array_equal(scan.array, MASK)
        assert np.array_equal(scan.affine, AFFINE)


def test_the_ways_out(tmp_path):
    scans = ph.volumes([nifti(tmp_path / "a.nii", IMAGE)])
    assert np.array_equal(assembled(scans.slices(size=20, fit="crop")).array, MASK)
    smooth = scans.map(lambda scan: {"image": ndimage.median_filter(scan["image"], (1, 5, 5, 1))})
    with pytest.raises(ph.DataError, match="same cut without them"):
        assembled(smooth.slices())
    expected = ndimage.median_filter(IMAGE, (5, 5, 1)) > 100
    assert np.array_equal(assembled(scans.slices(), smooth.slices()).array, expected)


class Placed(np.ndarray):
    affine = AFFINE


LOADS = {
    "array": (lambda _: {"image": IMAGE, "affine": AFFINE}, AFFINE),
    "list, first": (lambda _: {"affine": AFFINE.tolist(), "image": IMAGE}, AFFINE),
    "attribute": (lambda _: IMAGE.view(Placed), AFFINE),
    "spacing": (lambda _: {"image": IMAGE, "spacing": (2, 3, 4)}, np.diag([2, 3, 4, 1])),
    "nothing": (lambda _: IMAGE, np.eye(4)),
}


@pytest.mark.parametrize("load", LOADS)
def test_the_affine_from_load_is_saved(tmp_path, load):
    function, affine = LOADS[load]
    assembled(ph.volumes([0], load=function).slices()).save(tmp_path / "a.nii")
    assert np.array_equal(nibabel.load(tmp_path / "a.nii").affine, affine)


@pytest.mark.slow
def test_it_is_saved_also_when_only_workers_have_loaded_the_scan():
    slices = ph.volumes([0], load=LOADS["array"][0], shapes=IMAGE.shape).slices()
    assert np.array_equal(assembled(slices, workers=1).affine, AFFINE)


def test_an_affine_from_a_map_is_saved_and_is_checked(tmp_path):
    scans = ph.volumes([nifti(tmp_path / "a.nii", IMAGE, AFFINE)], orientation="RAS")
    double = np.diag([2.0, 2, 2, 1])
    scan = assembled(scans.map(lambda scan: {"affine": double @ scan["affine"]}).slices())
    assert np.allclose(scan.affine, double @ AFFINE)
    assert np.array_equal(scan.array, MASK)
    with pytest.raises(ph.DataError, match='"affine" must be 4 by 4'):
        assembled(scans.map(lambda scan: {"affine": np.eye(3)}).slices())


def test_a_named_axis_is_refused_after_a_map_that_swaps_axes(scans):
    swapped = scans.map(each(lambda a: a.swapaxes(-1, -3)), shapes=(6, 24, 24))
    with pytest.raises(ph.DataError, match="Give axis as a number"):
        swapped.slices("axial")
    assert len(swapped.slices(0)) == 6
