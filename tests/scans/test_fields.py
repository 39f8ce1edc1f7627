"""The fields of a header that change what its voxels mean."""

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK
from scan_files import series, voxels

import packhorse as ph


def tagged(folder, array=None, **tags):
    """A series with these tags set, or with None taken out."""

    def edit(file, z):
        for name, value in tags.items():
            setattr(file, name, value(z) if callable(value) else value)
            if value is None:
                delattr(file, name)

    return series(folder, voxels(dtype=np.uint16) if array is None else array, edit=edit)


def item(**tags):
    (found := pydicom.Dataset()).update(tags)
    return found


def one(path, **options):
    return ph.volumes([path], **options)[0]


UNSCALED = {"RescaleSlope": None, "RescaleIntercept": None}


@pytest.mark.parametrize(("dtype", "bits"), [("u2", 12), ("u2", 16), ("i2", 16)])
def test_a_negative_is_turned_over_as_itk_does(tmp_path, dtype, bits):
    tags = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": bits, "HighBit": bits - 1}
    tagged(tmp_path, voxels(dtype=dtype), **tags)
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    assert np.array_equal(one(tmp_path)["image"][0], SimpleITK.GetArrayFromImage(image).T)


def test_a_palette_gives_colours_to_an_image_and_ids_to_a_mask(tmp_path):
    colours = np.random.default_rng(0).integers(0, 65536, (3, 120), np.uint16)
    tags = {"PhotometricInterpretation": "PALETTE COLOR", **UNSCALED}
    for name, table in zip(("Red", "Green", "Blue"), colours, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [120, 0, 16]
        tags[f"{name}PaletteColorLookupTableData"] = table.tobytes()
    tagged(tmp_path, **tags)
    assert np.array_equal(one(tmp_path)["image"], colours[:, voxels()])
    assert np.array_equal(one(tmp_path, labels="image")["image"], voxels())


def test_a_modality_table_takes_the_place_of_the_rescale(tmp_path):
    table = item()
    table.add_new("LUTDescriptor", "US", [100, 10, 16])
    table.add_new("LUTData", "US", [n * n for n in range(100)])
    tagged(tmp_path, ModalityLUTSequence=[table], **UNSCALED)
    assert np.array_equal(one(tmp_path)["image"][0], (voxels() - 10).clip(0, 99) ** 2)


REGION = item(
    PhysicalUnitsXDirection=3, PhysicalUnitsYDirection=3, PhysicalDeltaX=0.025, PhysicalDeltaY=0.05
)


@pytest.mark.parametrize(
    ("tags", "spacing"),
    [
        ({"ImagerPixelSpacing": [0.5, 0.25]}, [0.25, 0.5]),
        ({"ImagerPixelSpacing": [0.5, 0.25], "PixelSpacing": [3, 2]}, [2, 3]),
        ({"ImagerPixelSpacing": [0.5, 0.25], "PixelSpacing": [0, 0]}, [0.25, 0.5]),
        ({"NominalScannedPixelSpacing": [0.5, 0.25]}, [0.25, 0.5]),
        ({"ImagePlanePixelSpacing": [0.5, 0.25]}, [0.25, 0.5]),
        ({"SequenceOfUltrasoundRegions": [REGION]}, [0.25, 0.5]),
        ({"PixelAspectRatio": [3, 2]}, [1, 1.5]),
    ],
)
def test_the_spacing_is_taken_from_whichever_tag_has_it(tmp_path, tags, spacing):
    assert one(tagged(tmp_path, **{"PixelSpacing": None} | tags))["spacing"][:2].tolist() == spacing


def segment(z):
    return [item(SegmentIdentificationSequence=[item(ReferencedSegmentNumber=1 + z // 2)])]


HALVES = {"NumberOfFrames": 2, "Columns": 3}


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "a mosaic.*dcm2niix"),
        ({"SharedFunctionalGroupsSequence": segment}, "2 segments"),
        ({"TotalPixelMatrixColumns": 6, **HALVES}, "tiles of a slide"),
        ({"EnergyWindowVector": [1, 2], **HALVES}, "differ in their EnergyWindowVector"),
    ],
)
def test_frames_that_are_not_each_one_slice_are_refused(tmp_path, tags, message):
    with pytest.raises(ph.DataError, match=message):
        one(tagged(tmp_path, **tags))


def test_slices_with_no_direction_can_not_be_oriented(tmp_path):
    with pytest.raises(ph.DataError, match="does not say how it lies"):
        one(tagged(tmp_path, ImageOrientationPatient=None), orientation="RAS")


@pytest.mark.parametrize("uid", [None, "", lambda z: f"1.2.{z}"])
def test_a_series_is_known_by_its_geometry_if_its_id_was_taken_away(tmp_path, uid):
    tagged(tmp_path, SeriesInstanceUID=uid)
    for paths in (f"{tmp_path}/*", sorted(tmp_path.iterdir())):
        with pytest.raises(
            ph.DataError, match="single slices of one DICOM series. Give the folder"
        ):
            ph.volumes(paths)
    assert np.array_equal(one(tmp_path)["image"][0], voxels() * 2 - 1024)


def test_radiographs_in_one_folder_are_each_a_scan(tmp_path):
    tagged(tmp_path, SeriesInstanceUID=lambda z: f"1.2.{z}", ImagePositionPatient=None)
    assert len(ph.volumes(f"{tmp_path}/*")) == 4


@pytest.mark.parametrize("unit", ["meter", "mm", "micron", "unknown"])
def test_nifti_is_in_millimetres_as_in_itk(tmp_path, unit):
    image = nibabel.Nifti1Image(
        voxels(), nibabel.affines.from_matvec(np.diag([2, 3, 4]), [5, 6, 7])
    )
    image.header.set_xyzt_units(unit, "sec")
    nibabel.save(image, tmp_path / "a.nii")
    row, expected = one(tmp_path / "a.nii"), SimpleITK.ReadImage(tmp_path / "a.nii")
    assert np.allclose(row["spacing"], expected.GetSpacing())
    assert np.allclose(row["affine"][:3, 3] * [-1, -1, 1], expected.GetOrigin())


def test_cifti_is_refused(tmp_path):
    image = nibabel.Nifti2Image(np.zeros((1, 1, 1, 1, 1, 9), np.float32), np.eye(4))
    image.header["intent_code"] = 3006
    nibabel.save(image, tmp_path / "a.nii")
    with pytest.raises(ph.DataError, match="CIFTI"):
        one(tmp_path / "a.nii")


@pytest.mark.parametrize(
    ("fields", "origin"),
    [
        (
            {
                "space": "RAS",
                "space directions": np.diag([2e3, 3e3, 4e3]),
                "space units": ["microns"] * 3,
            },
            [0, 0, 0],
        ),
        ({"spacings": [0.2, 3, 4], "units": ["cm", "mm", "mm"]}, [0, 0, 0]),
        (
            {
                "axis mins": [0, 0, 1],
                "axis maxs": [12, 15, 13],
                "centerings": ["cell", "cell", "node"],
            },
            [1, 1.5, 1],
        ),
    ],
)
def test_the_units_and_the_extents_of_nrrd(tmp_path, fields, origin):
    nrrd.write(str(tmp_path / "a.nrrd"), voxels(), fields)
    assert np.allclose(one(tmp_path / "a.nrrd")["affine"][:3], np.c_[np.diag([2, 3, 4]), origin])


def test_nrrd_with_two_axes_that_are_not_of_space_is_refused(tmp_path):
    kinds = {"kinds": ["RGB-color", "domain", "domain", "time"]}
    nrrd.write(str(tmp_path / "a.nrrd"), voxels(shape=(3, 4, 5, 2)), kinds)
    with pytest.raises(ph.DataError, match="several axes that are not of space"):
        one(tmp_path / "a.nrrd")


def test_the_units_and_the_scale_of_mha(tmp_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels().T), path := tmp_path / "a.mha")
    more = b"DistanceUnits = cm\nElementToIntensityFunctionSlope = 2\nElementType"
    path.write_bytes(path.read_bytes().replace(b"ElementType", more))
    assert one(path)["spacing"].tolist() == [10, 10, 10]
    assert np.array_equal(one(path)["image"][0], voxels() * 2)
