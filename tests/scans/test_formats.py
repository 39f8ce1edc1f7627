import bz2
import gzip
import itertools
import shutil
import time
import traceback

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK
from helpers import real
from scan_files import nifti, series, voxels

import packhorse as ph
from packhorse.scans.planes import copy_box, copy_plane
from packhorse.scans.raw import RawVoxels
from packhorse.sources.visit import Trace

OBLIQUE = np.array([[0, -3, 0.2, 9], [2, 0, 0, -7], [0, 0.15, 4, 5], [0, 0, 0, 1]])


def one(path, **options):
    return ph.volumes([path], **options)[0]


def expect_as_itk(row, image):
    affine = np.eye(4)
    size = image.GetDimension()
    affine[:size, :size] = np.reshape(image.GetDirection(), (size, size)) * image.GetSpacing()
    affine[:size, 3] = image.GetOrigin()
    wanted = SimpleITK.GetArrayFromImage(image).T
    assert np.array_equal(row["image"].squeeze(), wanted.squeeze().astype(np.float32))
    assert np.allclose(row["affine"], np.diag([-1, -1, 1, 1]) @ affine, atol=1e-3)


def itk_series(folder):
    return SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nii.bz2", "a.hdr", "a.img"])
@pytest.mark.parametrize(("version", "order"), [(1, "<"), (1, ">"), (2, "<")])
def test_nifti_is_what_nibabel_gives(tmp_path, name, version, order):
    kind = getattr(nibabel, f"Nifti{version}{'Image' if '.nii' in name else 'Pair'}")
    header = kind.header_class(endianness=order)
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"x" * 50))
    image = kind(voxels(shape=(41, 35, 3)) * 0.37 - 900, OBLIQUE, header, dtype=np.int16)
    nibabel.save(image, tmp_path / name)
    wanted, row = nibabel.load(tmp_path / name), one(tmp_path / name)
    assert wanted.dataobj.slope != 1
    assert row["image"].dtype == np.float32
    assert np.allclose(row["image"][0], wanted.get_fdata(), rtol=0, atol=2e-4)
    assert np.array_equal(row["affine"], wanted.affine)
    assert np.allclose(row["spacing"], wanted.header.get_zooms())


@pytest.mark.parametrize("libdeflate", [True, False])
def test_gzip_of_several_members_is_read_whole_and_not_at_set_up(tmp_path, monkeypatch, libdeflate):
    nifti(tmp_path / "a.nii", voxels(shape=(20, 20, 9)))
    data = (tmp_path / "a.nii").read_bytes()
    members = [gzip.compress(data[at : at + 1000]) for at in range(0, len(data), 1000)]
    (tmp_path / "b.nii").write_bytes(b"".join([*members, gzip.compress(b"")]))
    with monkeypatch.context() as patch:
        patch.delattr(RawVoxels, "_chunks")
        scans = ph.volumes([tmp_path / "b.nii"])
    if libdeflate:
        monkeypatch.delattr(RawVoxels, "_chunks")
    else:
        monkeypatch.setattr("packhorse.scans.deflate_internals._library", lambda: None)
    assert np.array_equal(scans[0]["image"][0], voxels(shape=(20, 20, 9)))


def test_a_plain_file_is_mapped_and_held_in_its_stored_type(tmp_path):
    slices = ph.volumes([nifti(tmp_path / "a.nii", voxels())]).slices()._pipeline.source
    held = slices.open(0, 0, 0, Trace()).volumes["image"].channels[0].voxels
    assert held.dtype == np.int16
    while not isinstance(held, np.memmap):
        held = held.base
    assert held.filename.endswith("a.nii")


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_nrrd_and_mha_are_what_itk_gives(tmp_path, name, packed, channels):
    array = voxels(shape=(4, 5, 6, channels)).squeeze()
    image = SimpleITK.GetImageFromArray(array, isVector=channels > 1)
    image.SetSpacing((2, 3, 4))
    image.SetOrigin((7, -8, 9))
    image.SetDirection((0, 1, 0, 0, 0, -1, 1, 0, 0))
    SimpleITK.WriteImage(image, tmp_path / name, packed)
    expect_as_itk(one(tmp_path / name, fourth="channels"), image)


def test_nrrd_in_other_spaces_encodings_and_byte_orders(tmp_path):
    fields = {"space": "RAS", "space directions": OBLIQUE[:3, :3].T, "space origin": OBLIQUE[:3, 3]}
    nrrd.write(str(tmp_path / "a.nrrd"), voxels().astype(">u2"), fields | {"encoding": "bzip2"})
    row = one(tmp_path / "a.nrrd")
    assert np.array_equal(row["image"][0], voxels())
    assert np.allclose(row["affine"], OBLIQUE)


@pytest.mark.parametrize("dtype", ["?", "f2", ">f8", "i8"])
@pytest.mark.parametrize("order", "CF")
def test_npy(tmp_path, dtype, order):
    np.save(tmp_path / "a.npy", array := np.asarray(voxels(dtype=dtype), order=order))
    assert np.array_equal(one(tmp_path / "a.npy")["image"][0], array)
    with pytest.raises(ph.DataError, match="no axial slices. Give axis as a number"):
        ph.volumes(tmp_path).slices("axial")


def compressed(file, z):
    file.compress(pydicom.uid.RLELossless, generate_instance_uid=False)


def own_scale(file, z):
    file.RescaleSlope = 1 + z / 2


def implicit(file, z):
    file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian


@pytest.mark.parametrize("edit", [None, compressed, implicit])
@pytest.mark.parametrize("axes", [(1, 0, 0, 0, 1, 0), (0, 1, 0, 0, 0, -1)])
def test_a_dicom_series_is_sorted_along_its_normal(tmp_path, edit, axes):
    folder = series(tmp_path / "ct", voxels(), axes=axes, edit=edit)
    expected = itk_series(series(tmp_path / ".plain", voxels(), axes=axes))
    (folder / "notes.txt").write_text("hello")
    (folder / ".DS_Store").write_bytes(b"\0" * 200)
    row = one(folder)
    assert np.array_equal(row["image"][0], voxels() * 2 - 1024)
    expect_as_itk(row, expected)
    assert len(ph.volumes(folder)) == len(ph.volumes(tmp_path)) == 1


def test_each_dicom_slice_may_have_a_scale_of_its_own(tmp_path):
    row = one(series(tmp_path, voxels(), edit=own_scale))
    assert np.array_equal(row["image"][0], voxels() * (1 + np.arange(4) / 2) - 1024)


@pytest.mark.parametrize("codec", ["JPEG", "JPEG2000"])
def test_one_dicom_file_of_many_compressed_frames(tmp_path, codec):
    image = SimpleITK.GetImageFromArray(voxels(shape=(4, 40, 48)))
    image.SetSpacing((2, 3, 4))
    image.SetMetaData("0008|0060", "CT")
    image.SetMetaData("0008|0016", "1.2.840.10008.5.1.4.1.1.2.1")
    SimpleITK.WriteImage(image, tmp_path / "a.dcm", True, compressor=codec)
    assert pydicom.dcmread(tmp_path / "a.dcm").file_meta.TransferSyntaxUID.is_compressed
    expect_as_itk(one(tmp_path / "a.dcm"), image)


def test_a_dose_grid_has_its_own_scale_and_offsets():
    path = pydicom.examples.get_path("rt_dose")
    file, row = pydicom.dcmread(path), one(path)
    assert np.allclose(row["image"][0], file.pixel_array.T * float(file.DoseGridScaling))
    assert row["spacing"].tolist() == [10, 10, 5]


def test_real_files():
    for path in [*real("volumes/nifti").glob("*.nii*"), real("volumes/brain_t1.nii.gz")]:
        wanted, row = nibabel.load(path), one(path, fourth="channels")
        found = np.moveaxis(row["image"], 0, -1).reshape(wanted.shape)
        assert np.allclose(found, wanted.get_fdata(), rtol=1e-6, equal_nan=True)
        assert np.array_equal(row["affine"], wanted.affine)
    for path in [*real("volumes/nrrd").glob("*.nrrd"), *real("volumes/mha").glob("*.mha")]:
        expect_as_itk(one(path), SimpleITK.ReadImage(path))
    expect_as_itk(one(real("volumes/dicom_phantom")), itk_series(real("volumes/dicom_phantom")))
    folder = real("volumes/pairs")
    names = {
        "image": ["example_ct", "example_ct_sm", "example_mr_sm"],
        "mask": ["example_seg_fast_force_split", "example_seg", "example_seg_mr"],
    }
    paths = {name: [f"{each}.nii.gz" for each in files] for name, files in names.items()}
    for row, name in zip(ph.volumes(paths, labels="mask", root=folder), paths["mask"], strict=True):
        assert np.array_equal(row["mask"], nibabel.load(folder / name).get_fdata())


def told(error):
    return "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda f: series(f, voxels(), uid="1.2.4"), "holds 2 series, of 7, 4 slices"),
        (lambda f: min(f.iterdir()).unlink(), "gap after slice 1: the next is 8 mm on"),
        (lambda f: shutil.copy(min(f.iterdir()), f / "copy"), "1 slice at the position of another"),
        (lambda f: (p := min(f.iterdir())).write_bytes(p.read_bytes()[:-9]), "file 1 of 7.*trunc"),
        (lambda f: (p := min(f.iterdir())).write_bytes(p.read_bytes()[:340]), "file 1 of 7.*trunc"),
        (lambda f: [p.unlink() for p in f.iterdir()], "no DICOM images"),
    ],
)
def test_a_bad_series_is_refused_at_set_up_without_the_patients_name(tmp_path, fault, message):
    folder = series(tmp_path / "Jane Doe", voxels(shape=(6, 5, 7)))
    fault(folder)
    with pytest.raises(ph.DataError, match=f'Scan "P7", column "image": .*{message}') as error:
        ph.volumes([folder], ids=["P7"])
    assert "doe" not in told(error).lower()


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "b.mha", "a.npy"])
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.995])
def test_a_truncated_file_is_refused_at_set_up(tmp_path, name, kept):
    path, array = tmp_path / name, np.random.default_rng(0).integers(0, 99, (20, 20, 9), np.int16)
    if name == "a.npy":
        np.save(path, array)
    else:
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array), path, name != "b.mha")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ph.DataError, match=f"Scan 0.*{name}.*(truncated|damaged)"):
        ph.volumes([path])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("side", "message"),
    [
        (7, "needs 632 bytes, and the file holds 592"),
        (900, "header needs"),
        (32000, "max_scan_bytes="),
    ],
)
def test_a_header_that_claims_too_much_is_refused(tmp_path, pack, side, message):
    data = bytearray(nibabel.Nifti1Image(voxels(), np.eye(4)).to_bytes())
    np.frombuffer(data, "<i2", 3, 42)[: 1 if side == 7 else 3] = side
    (tmp_path / "a.nii").write_bytes(pack(data))
    with pytest.raises(ph.DataError, match=message):
        ph.volumes([tmp_path / "a.nii"])


def test_damage_that_no_header_shows_is_found_on_reading(tmp_path):
    path = tmp_path / "a.nii.gz"
    data = nibabel.Nifti1Image(voxels(shape=(40, 40, 9)), np.eye(4)).to_bytes()
    path.write_bytes(gzip.compress(data, 0).replace(data[20000:20008], b"12345678"))
    scans = ph.volumes([path], ids=["P1"])
    with pytest.raises(ph.DataError, match='Scan "P1".*damaged'):
        scans[0]
    path.write_bytes(bz2.compress(data))
    with pytest.raises(ph.DataError, match="has changed since"):
        scans[0]


def test_a_mask_in_another_orientation_is_aligned_with_its_image(tmp_path):
    marker = np.zeros((6, 5, 4), np.uint8)
    marker[1, 0, 3] = 1
    image = nibabel.Nifti1Image(marker, np.diag([-2.0, 3, 4, 1]))
    other = image.as_reoriented([[1, 1], [2, -1], [0, -1]])
    nibabel.save(image, tmp_path / "a.nii")
    nibabel.save(other, tmp_path / "b.nii")
    paths = {"mask": [tmp_path / "b.nii"], "image": [tmp_path / "a.nii"]}
    row = ph.volumes(paths, labels="mask")[0]
    assert np.array_equal(row["mask"], marker)
    row, wanted = (
        ph.volumes(paths, labels="mask", orientation="RAS")[0],
        nibabel.as_closest_canonical(other),
    )
    assert np.array_equal(row["mask"], wanted.get_fdata())
    assert np.array_equal(row["image"][0], row["mask"])
    assert np.allclose(row["affine"], wanted.affine)


def test_a_mask_of_another_shape_or_position_is_refused(tmp_path):
    moved = np.diag([2.0, 3, 4, 1])
    moved[2, 3] = 4
    image = [nifti(tmp_path / "a.nii", voxels())]
    paths = {"image": image, "mask": [nifti(tmp_path / "b.nii", voxels(shape=(6, 5, 3)))]}
    with pytest.raises(ph.DataError, match=r'Scan 0, column "mask".*\(6, 5, 3\).*\(6, 5, 4\)'):
        ph.volumes(paths, labels="mask")
    paths["mask"] = [nifti(tmp_path / "b.nii", voxels(), moved)]
    with pytest.raises(ph.DataError, match="position differs.*1.00 voxels.*align=False"):
        ph.volumes(paths, labels="mask")
    assert np.array_equal(ph.volumes(paths, labels="mask", align=False)[0]["mask"], voxels())


def test_the_sform_wins_over_the_qform_with_a_warning(tmp_path):
    image = nibabel.Nifti1Image(voxels(), np.eye(4))
    image.header.set_qform(np.diag([-1.0, 1, 1, 1]), 1)
    (tmp_path / "a.nii").write_bytes(image.to_bytes())
    with pytest.warns(ph.PackhorseWarning, match="sform is used.*1 more file"):
        scans = ph.volumes([tmp_path / "a.nii"] * 2)
    assert np.array_equal(scans["affine"][0], np.eye(4))


def test_labels_are_whole_numbers_however_they_are_stored(tmp_path):
    mask = voxels() % 7
    scaled = nibabel.Nifti1Image(mask.astype(float), np.eye(4), dtype=np.int16)
    nibabel.save(scaled, tmp_path / "a.nii")
    for path in [tmp_path / "a.nii", nifti(tmp_path / "b.nii", mask.astype("f4"))]:
        found = one(path, labels="image")["image"]
        assert found.dtype == np.int64
        assert np.array_equal(found, mask)
    with pytest.raises(ph.DataError, match="whole numbers, found 0.5"):
        one(nifti(tmp_path / "c.nii", mask / 2), labels="image")


@pytest.mark.parametrize(
    ("old", "new"), [("u1", "f4"), ("i1", "i8"), ("u2", "u2"), ("f8", "f4"), ("u4", "f4")]
)
def test_planes_are_copied_as_numpy_copies_them(old, new):
    rng = np.random.default_rng(0)
    for shape in [(8, 131), (33, 32), (71, 65), (7, 200), (259, 261)]:
        source = rng.integers(-(2**31), 2**31, shape[::-1]).astype(old).T
        for view in (source, source[::-1], source[:, ::-1], source[::2]):
            target = np.zeros((view.shape[0], view.shape[1] + 3), new)
            copy_plane(view, target[:, 1:-2])
            assert np.array_equal(target, np.pad(view.astype(new), [(0, 0), (1, 2)]))


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_boxes_are_copied_as_numpy_copies_them_however_they_lie(axes):
    source = np.random.default_rng(0).integers(0, 256, (35, 33, 41), np.uint8).transpose(axes)
    for steps in itertools.product((1, -1), repeat=3):
        view = source[*(slice(None, None, step) for step in steps)]
        target = np.zeros(np.add(view.shape, 2), np.float32)
        copy_box(view, target[1:-1, 1:-1, 1:-1])
        assert np.array_equal(target, np.pad(view, 1))


def test_a_dicom_file_too_short_for_its_frames_is_refused_before_they_are_parsed(tmp_path):
    array = voxels(0, (4, 4, 1)).astype(np.int16)
    series(tmp_path, array, edit=lambda file, _: setattr(file, "NumberOfFrames", 1_000_000))
    began = time.process_time()
    with pytest.raises(ph.DataError, match="truncated or damaged"):
        ph.volumes([tmp_path])
    assert time.process_time() - began < 5
