import numpy as np
import pytest
from scan_files import nifti

import packhorse as ph

SHAPE = (20, 18, 16)


def ct(folder, count=3, **options):
    """Scans with air at one side. Their masks are of one size, so pooling weighs them alike."""
    rng, images = np.random.default_rng(0), []
    mask = np.pad(np.ones((16, 14, 12), "u1"), 2)
    for number in range(count):
        image = rng.normal(50 + 30 * number, 40, SHAPE).astype(np.int16)
        image[0] = -1000
        images.append(image)
    paths = {
        "image": [nifti(folder / f"ct_{n}.nii", image) for n, image in enumerate(images)],
        "mask": [nifti(folder / f"seg_{n}.nii", mask) for n in range(count)],
    }
    return ph.volumes(paths, labels=["mask"], **options), np.array(images), mask > 0


def test_ct_is_clipped_and_standardized_by_the_foreground_of_the_training_scans(tmp_path):
    scans, images, mask = ct(tmp_path)
    intensity, pooled = ph.Intensity.fit(scans.take(2)), images[:2, mask].astype(float)
    wanted = (images[2].clip(*np.percentile(pooled, [0.5, 99.5])) - pooled.mean()) / pooled.std()
    row = scans.apply(intensity)[2]
    assert np.allclose(row["image"][0], wanted, atol=0.03)
    inside = np.abs(wanted) < 2
    assert np.allclose(row["image"][0][inside], wanted[inside], atol=2e-4)
    assert np.array_equal(row["mask"], mask)


def test_mri_is_standardized_by_itself_and_keeps_its_background(tmp_path):
    rng = np.random.default_rng(0)
    images = [np.pad(rng.uniform(1, top, (6, 6, 6)).astype("f4"), 2) for top in (9, 9000)]
    scans = ph.volumes([nifti(tmp_path / f"{n}.nii", image) for n, image in enumerate(images)])
    for row, image in zip(scans.apply(ph.Intensity.fit(scans)), images, strict=True):
        brain = image[image != 0]
        wanted = np.where(image != 0, (image - brain.mean()) / brain.std(), 0)
        assert np.allclose(row["image"][0], wanted, atol=1e-4)
    whole = scans.apply(ph.Intensity.per_scan())[1]["image"][0]
    assert np.allclose(whole, (images[1] - images[1].mean()) / images[1].std(), atol=2e-4)


def test_each_channel_has_its_own_method(tmp_path):
    _, images, _ = ct(tmp_path, 1)
    pet = np.abs(images[0]).astype("f4")
    paths = {"ct": [tmp_path / "ct_0.nii"], "pet": [nifti(tmp_path / "pet.nii", pet)]}
    scans = ph.volumes(paths, channels=["ct", "pet"])
    intensity = ph.Intensity.fit(scans)
    assert "CT clipped" in repr(intensity).split(", then ")[0]
    found = scans.apply(intensity)[0]["image"]
    assert np.allclose(found[1], (pet - pet.mean()) / pet.std(), atol=2e-4)
    with pytest.raises(ph.DataError, match="it has 1 channel, and the Intensity was made for 2"):
        ph.volumes(paths["ct"]).apply(intensity)[0]


@pytest.mark.parametrize("before", [lambda scans: scans, lambda scans: scans.map(dict)])
def test_a_window_gives_the_same_values_to_scans_and_to_their_slices(tmp_path, before):
    scans, images, _ = ct(tmp_path, 1)
    scaled, wanted = before(scans).apply(ph.Intensity.window(-160, 240)), images[0].clip(-160, 240)
    assert np.allclose(scaled[0]["image"][0], (wanted + 160) / 400, atol=1e-4)
    assert np.array_equal(scaled.slices()[5]["image"], scaled[0]["image"][..., 5])


def test_it_is_saved_with_the_spacing_that_it_was_fitted_on(tmp_path):
    scans, _, _ = ct(tmp_path, spacing="median")
    (fitted := ph.Intensity.fit(scans)).save(tmp_path / "intensity.json")
    loaded = ph.Intensity.load(tmp_path / "intensity.json")
    assert loaded.spacing == (2, 3, 4)
    assert np.array_equal(scans.apply(loaded)[1]["image"], scans.apply(fitted)[1]["image"])
    other = [nifti(tmp_path / "new.nii", np.ones((4, 4, 4), "i2"), np.eye(4))]
    for options in ({}, {"spacing": "median"}):
        with pytest.raises(ph.PipelineError, match=r"spacing=intensity\.spacing"):
            ph.volumes(other, **options).apply(loaded)
    assert ph.volumes(other, spacing=loaded.spacing, orientation=loaded.orientation).apply(loaded)[
        0
    ]["image"].shape == (1, 2, 1, 1)


def test_what_cannot_be_scaled_is_refused(tmp_path):
    scans, _, _ = ct(tmp_path, 1)
    with pytest.raises(ph.PipelineError, match="is for whole scans"):
        scans.slices().apply(ph.Intensity.per_scan())
    with pytest.raises(ph.DataError, match='"mask"'):
        scans.apply(ph.Intensity.per_scan("mask"))
    with pytest.raises(ph.PipelineError, match="its lowest and its highest"):
        ph.Intensity.window(400, 40)
    broken = ph.volumes([nifti(tmp_path / "nan.nii", np.full((2, 2, 2), np.nan, "f4"))])
    with pytest.raises(ph.DataError, match="NaN or infinite"):
        ph.Intensity.fit(broken)
    mended = broken.map(np.nan_to_num, column="image")
    assert not mended.apply(ph.Intensity.fit(mended))[0]["image"].any()


def test_scans_that_lie_the_other_way_are_refused(tmp_path):
    scans, images, _ = ct(tmp_path, orientation="RAS")
    ph.Intensity.fit(scans).save(tmp_path / "intensity.json")
    loaded = ph.Intensity.load(tmp_path / "intensity.json")
    other = [nifti(tmp_path / "new.nii", images[0, ::-1, ::-1], np.diag([-2.0, -3, 4, 1]))]
    with pytest.raises(ph.PipelineError, match="its axes are LPS"):
        ph.volumes(other).apply(loaded)
    turned = ph.volumes(other, spacing=loaded.spacing, orientation=loaded.orientation)
    assert np.array_equal(turned.apply(loaded)[0]["image"], scans.apply(loaded)[0]["image"])


def test_a_scale_for_ct_is_applied_once(tmp_path):
    intensity = ph.Intensity.fit(scans := ct(tmp_path)[0])
    with pytest.raises(ph.PipelineError, match="scaled already"):
        scans.apply(intensity).cache().apply(intensity)


def test_scans_that_do_not_agree_on_being_ct_need_a_method(tmp_path):
    images = ct(tmp_path, 2)[1]
    scans = ph.volumes([tmp_path / "ct_0.nii", nifti(tmp_path / "tight.nii", images[1, 1:])])
    with pytest.raises(ph.DataError, match="1 of the 2 scans"):
        ph.Intensity.fit(scans)
    assert "CT clipped" in repr(ph.Intensity.fit(scans, method="ct"))
