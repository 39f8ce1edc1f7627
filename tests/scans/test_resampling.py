import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import loader, real
from scan_files import nifti

import packhorse as ph

OBLIQUE = np.array([[0, -0.8, 0.6, 5], [1, 0, 0, -7], [0, 0.6, 0.8, 9], [0, 0, 0, 1]])


def scan(folder, spacing=(2, 3, 4), shape=(13, 10, 7), name=0, border=0):
    """Noise, with a mask of the labels 0, 3 and 200, in a tilted frame."""
    rng, affine = np.random.default_rng(name), OBLIQUE @ np.diag([*spacing, 1])
    image = np.pad(rng.uniform(1, 1000, shape).astype(np.float32), border)
    mask = np.pad(rng.choice(np.uint8([0, 3, 200]), shape), border)
    return {
        "image": [nifti(folder / f"ct_{name}.nii.gz", image, affine)],
        "mask": [nifti(folder / f"seg_{name}.nii.gz", mask, affine)],
    }


def in_grid_of(row, path, folder, interpolator):
    """The file as SimpleITK resamples it to the grid that the row says it has."""
    grid = nifti(folder / "grid.nii", np.zeros(row["mask"].shape, "u1"), np.array(row["affine"]))
    made = sitk.Resample(
        sitk.ReadImage(path),
        sitk.ReadImage(grid),
        interpolator=interpolator,
        useNearestNeighborExtrapolator=True,
    )
    return sitk.GetArrayFromImage(made).T


@pytest.mark.parametrize("spacing", [1.3, (0.7, 3, 9.1), 5.3])
@pytest.mark.parametrize("options", [{}, {"orientation": "LPS"}, {"crop": "nonzero"}])
def test_voxels_are_where_simpleitk_finds_them(tmp_path, spacing, options):
    paths = scan(tmp_path, border=((2, 0), (1, 3), (0, 0)) if "crop" in options else 0)
    scans = ph.volumes(paths, labels=["mask"], spacing=spacing, **options)
    row = scans[0]
    assert np.allclose(row["spacing"], spacing)
    assert np.allclose(nibabel.affines.voxel_sizes(np.array(row["affine"])), spacing)
    assert tuple(scans["shape"][0]) == row["mask"].shape == row["image"].shape[1:]
    # Beyond a crop, SimpleITK still sees the zeros.
    inner = (slice(3, -3),) * 2 if "crop" in options else ()
    image = in_grid_of(row, paths["image"][0], tmp_path, sitk.sitkLinear)
    assert np.allclose(row["image"][0][inner], image[inner], atol=0.05)
    mask = in_grid_of(row, paths["mask"][0], tmp_path, sitk.sitkNearestNeighbor)
    assert set(np.unique(row["mask"])) == {0, 3, 200}
    # A place half way between two voxels may go to either.
    tied = np.isclose(np.abs(_places(row, paths) % 1 - 0.5), 0, atol=1e-3).any(-1)
    assert tied.mean() < 0.8
    assert np.array_equal(row["mask"][~tied], mask[~tied])


def _places(row, paths):
    to_file = np.linalg.inv(nibabel.load(paths["mask"][0]).affine) @ np.array(row["affine"])
    return nibabel.affines.apply_affine(to_file, np.moveaxis(np.indices(row["mask"].shape), 0, -1))


def test_the_median_spacing_can_be_given_to_other_scans(tmp_path):
    spacings = [(1, 1, 5), (2, 4, 3), (9, 2, 4)]
    paths = [scan(tmp_path, each, name=n)["image"][0] for n, each in enumerate(spacings)]
    scans = ph.volumes(paths, spacing="median")
    assert np.allclose(scans.spacing, (2, 2, 4))
    assert np.allclose(ph.volumes(paths[:1], spacing=scans.spacing)[0]["spacing"], (2, 2, 4))
    assert np.array_equal(
        ph.volumes(paths[:1], spacing=scans.spacing)[0]["image"], scans[0]["image"]
    )


def test_a_crop_keeps_every_voxel_that_is_not_zero(tmp_path):
    paths = scan(tmp_path, border=((2, 0), (1, 3), (0, 4)))
    row = ph.volumes(paths, labels=["mask"], crop="nonzero")[0]
    wanted = nibabel.load(paths["image"][0]).slicer[2:, 1:-3, :-4]
    assert np.array_equal(row["image"][0], wanted.get_fdata())
    assert np.allclose(row["affine"], wanted.affine, atol=1e-5)


def test_a_crop_that_would_lose_labels_is_refused(tmp_path):
    image = np.pad(np.ones((2, 2, 2), "i2"), 2)
    paths = {"image": [nifti(tmp_path / "a.nii", image)]}
    paths["mask"] = [nifti(tmp_path / "b.nii", np.ones_like(image))]
    with pytest.raises(ph.DataError, match="cropping would lose them"):
        ph.volumes(paths, labels=["mask"], crop="nonzero")


@pytest.mark.parametrize("spacing", [0, -1, (1, 2), "mean", float("nan"), True])
def test_a_spacing_that_makes_no_sense_is_refused(tmp_path, spacing):
    with pytest.raises(ph.PipelineError, match="spacing must be millimetres"):
        ph.volumes(scan(tmp_path), spacing=spacing)


def test_a_spacing_that_would_fill_the_memory_is_refused_at_once(tmp_path):
    with pytest.raises(ph.PackhorseError, match="spacing"):
        ph.volumes(scan(tmp_path), spacing=0.001)


def test_arrays_without_a_spacing_are_not_resampled(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((3, 3, 3)))
    with pytest.raises(ph.PackhorseError, match="spacing"):
        ph.volumes(tmp_path, spacing=2)
    with pytest.raises(ph.PipelineError, match="load= has none"):
        ph.volumes([1], load=np.ones, spacing=2)


def assembled(pieces, predict, **options):
    assembler = ph.Assembler(pieces, **options)
    batches = loader(pieces.batch(5, whole_scans=True))
    return [scan for batch in batches for scan in assembler.add(batch, predict(batch))]


def scores_of(batch):
    return np.stack([batch["mask"] == label for label in (0, 3, 200)], 1).astype(np.float32)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("cut", [lambda s: s.patches(12, stride=7), lambda s: s.slices("coronal")])
def test_a_true_mask_comes_back_in_the_grid_of_its_file(tmp_path, cut, cached):
    paths = scan(tmp_path, (3, 3, 3), border=((2, 0), (1, 3), (0, 1)))
    scans = ph.volumes(paths, labels=["mask"], spacing=1.5, crop="nonzero", orientation="LPS")
    scans = scans.apply(ph.Intensity.per_scan())
    pieces, true = cut(scans.cache() if cached else scans), nibabel.load(paths["mask"][0])
    (found,) = assembled(pieces, lambda batch: batch["mask"])
    found.save(tmp_path / "found.nii.gz")
    saved = nibabel.load(tmp_path / "found.nii.gz")
    assert np.array_equal(saved.get_fdata(), true.get_fdata())
    assert np.allclose(saved.affine, true.affine, atol=1e-5)
    (found,) = assembled(pieces, scores_of, argmax=True)
    assert np.array_equal(np.array([0, 3, 200])[found.array], true.get_fdata())


@pytest.mark.slow
def test_a_real_mask_keeps_its_dice_through_a_finer_spacing():
    paths = {"image": [real("volumes/pairs/example_ct.nii.gz")]}
    paths["mask"] = [real("volumes/pairs/example_seg_fast_force_split.nii.gz")]
    patches = ph.volumes(paths, labels=["mask"], spacing=1.5).cache().patches(48)
    (found,) = assembled(patches, lambda batch: batch["mask"])
    true = np.asarray(nibabel.load(paths["mask"][0]).dataobj)
    for label in np.unique(true):
        ours, theirs = found.array == label, true == label
        assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) >= 0.99


@pytest.mark.parametrize("blend", ["gaussian", "mean"])
def test_overlapping_scores_are_blended(tmp_path, blend):
    from scipy.signal.windows import gaussian

    patches = ph.volumes([nifti(tmp_path / "a.nii", np.zeros((12, 8, 8), "i2"))]).patches(
        8, stride=2
    )

    def own_corner(batch):
        return batch["image"][:, 0] + batch["corner"][:, :1, None, None].astype(np.float32)

    (found,) = assembled(patches, own_corner, blend=blend)
    total, weights = np.zeros(12), np.zeros(12)
    for corner in (0, 2, 4):
        weight = gaussian(8, 1) if blend == "gaussian" else np.ones(8)
        total[corner : corner + 8] += corner * weight
        weights[corner : corner + 8] += weight
    assert np.allclose(found.array[:, 4, 3], total / weights, atol=1e-4)


def test_scores_that_name_no_class_are_refused(tmp_path):
    patches = ph.volumes(scan(tmp_path), labels=["mask"]).patches(7)
    with pytest.raises(ph.DataError, match="two classes or more"):
        assembled(patches, lambda batch: batch["image"], argmax=True)
    with pytest.raises(ph.DataError, match="scores are NaN"):
        assembled(patches, lambda batch: scores_of(batch) * np.nan, argmax=True)


def test_a_spacing_for_each_axis_needs_one_order_of_axes(tmp_path):
    image = nibabel.Nifti1Image(np.ones((10, 10, 2), "i2"), np.diag([1.0, 1, 5, 1]))
    for name, each in enumerate([image, image, image.as_reoriented([[2, 1], [1, 1], [0, 1]])]):
        nibabel.save(each, tmp_path / f"{name}.nii")
    with pytest.raises(ph.DataError, match=r"its axes are SAR.*Pass orientation="):
        ph.volumes(tmp_path, spacing="median")
    turned = ph.volumes(tmp_path, spacing="median", orientation="RAS")
    assert turned["shape"].tolist() == [[10, 10, 2]] * 3
    assert ph.volumes(tmp_path, spacing=1)["shape"].tolist() == [[10, 10, 10]] * 3


def test_numbers_of_slices_are_refused_where_they_have_moved(tmp_path):
    paths = scan(tmp_path, border=((0, 0), (0, 0), (2, 0)))
    for options in ({"crop": "nonzero"}, {"spacing": 1}):
        with pytest.raises(ph.PipelineError, match="indices= could mean either"):
            ph.volumes(paths, labels=["mask"], **options).slices(indices=[[3]])
    assert len(ph.volumes(paths, labels=["mask"], spacing=(1, 1, 4)).slices(indices=[[3]])) == 1
    slices = ph.volumes(paths, labels=["mask"], spacing=1).slices()
    assert slices.select(slices["slice"] == 10)[0]["slice"] == 10


def test_a_label_that_a_coarse_spacing_loses_is_named(tmp_path):
    mask = np.ones((9, 9, 9), "u1")
    mask[:4, :4, 0] = 7
    scans = ph.volumes(
        {"mask": [nifti(tmp_path / "a.nii", mask, np.eye(4))]}, labels="mask", spacing=3
    )
    with pytest.warns(ph.PackhorseWarning, match="no voxel of the label 7"):
        assert scans[0]["mask"].max() == 1
