import contextlib
import traceback
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK
from PIL import Image
from pydicom import pixels
from scan_files import radiograph, series, voxels

import packhorse as ph

STORED = np.random.default_rng(0).integers(100, 4000, (6, 8)).astype(np.uint16)
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -1024}


def decoded(path, mode="F", **options):
    return np.asarray(ph.from_dict({"x": [str(path)]}).images("x", mode=mode, **options)[0]["x"])


def as_itk(path):
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path, imageIO="GDCMImageIO"))[0]


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_greys_span_the_values_that_itk_reads(tmp_path, photometric):
    path = radiograph(tmp_path / "no ending", STORED, photometric, **RESCALE)
    values = as_itk(path).astype(float)
    wanted = (values - values.min()) / np.ptp(values)
    assert np.allclose(decoded(path), wanted, atol=1e-6)
    assert np.abs(decoded(path, "RGB") - 255 * wanted[..., None]).max() <= 0.501


def test_a_window_is_in_real_units(tmp_path):
    path = radiograph(tmp_path / "a.dcm", STORED, **RESCALE)
    wanted = np.interp(as_itk(path), [0, 3000], [0, 1])
    assert np.allclose(decoded(path, window=(0, 3000)), wanted, atol=1e-6)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_the_files_window_is_as_in_pydicom(tmp_path, function, photometric):
    window = {"WindowCenter": [2000, 9], "WindowWidth": [3000, 9], "VOILUTFunction": function}
    path = radiograph(tmp_path / "a.dcm", STORED, photometric, **RESCALE, **window)
    file = pydicom.dcmread(path)
    shown = pixels.apply_voi_lut(pixels.apply_modality_lut(file.pixel_array, file), file)
    wanted = (shown + 1024) / (2 * 4095)
    wanted = 1 - wanted if photometric == "MONOCHROME1" else wanted
    assert np.allclose(decoded(path, window="file"), wanted, atol=1e-6)


def test_the_files_table_of_greys_is_as_in_pydicom(tmp_path):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [2000, 500, 12])
    table.add_new("LUTData", "US", [n * n // 1000 for n in range(2000)])
    file = pydicom.dcmread(path := radiograph(tmp_path / "a.dcm", STORED, VOILUTSequence=[table]))
    assert np.allclose(decoded(path, window="file"), pixels.apply_voi_lut(STORED, file) / 4095)


def test_eight_bits_and_masks_keep_their_numbers_and_padding_is_black(tmp_path):
    small = (STORED // 40).astype(np.uint8)
    assert np.array_equal(decoded(radiograph(tmp_path / "a", small, bits=8), "L"), small)
    assert np.array_equal(decoded(radiograph(tmp_path / "b", small, "MONOCHROME1", 8), "P"), small)
    padded = radiograph(tmp_path / "c", np.array([[4095, 10, 20, 30]], "u2"))
    (file := pydicom.dcmread(padded)).add_new("PixelPaddingValue", "US", 4095)
    file.save_as(padded)
    assert decoded(padded).tolist() == [[0, 0, 0.5, 1]]


@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL"])
def test_colours_are_rgb(tmp_path, photometric):
    colours = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    stored = pixels.convert_color_space(colours, "RGB", photometric)
    found = decoded(radiograph(tmp_path / "a.dcm", stored, photometric, 8), "RGB")
    assert np.abs(found.astype(int) - colours).max() <= (photometric != "RGB")


def test_a_palette_is_as_in_pydicom():
    path = str(pytest.importorskip("pydicom.examples").get_path("palette_color"))
    wanted = pixels.apply_color_lut(pixels.pixel_array(path), pydicom.dcmread(path)) / 257
    assert np.abs(decoded(path, "RGB") - wanted).max() <= 0.501


def test_several_frames_need_a_page(tmp_path):
    path = radiograph(tmp_path / "a.dcm", np.stack([STORED, STORED[::-1]]))
    with pytest.raises(ph.DataError, match="2 frames.*page=0"):
        decoded(path)
    assert np.allclose(decoded(path, page=1, window=(0, 4095)), STORED[::-1] / 4095)


def test_a_folder_of_classes_gives_batches_and_slices_are_sent_to_volumes(tmp_path):
    for name in ("ill", "well"):
        radiograph(tmp_path / "xrays" / name / "a.dcm", STORED)
    rows = ph.read(tmp_path / "xrays", mode="F", size=(6, 8), window=(0, 4095))
    assert np.allclose(np.asarray(next(iter(ph.Loader(rows.batch(2))))["image"]), STORED / 4095)
    for file in list(series(tmp_path / "ct", voxels()).iterdir()):
        file.rename(f"{file}.dcm")
    with pytest.raises(ph.DataError, match="dicom_series"):
        ph.read(tmp_path / "ct")
    assert len(ph.read(tmp_path / "ct", format="images")) == 4


@pytest.mark.parametrize("kept", [0, 200, -9])
def test_a_damaged_file_is_named_by_its_row(tmp_path, kept):
    radiograph(tmp_path / "a.dcm", STORED)
    path = Path(radiograph(tmp_path / "Jane Doe.dcm", STORED))
    path.write_bytes(path.read_bytes()[:kept])
    for rows in ph.read(tmp_path, size=4), ph.from_dict({"x": [str(path)]}).images("x", size=4):
        with pytest.raises(ph.DataError, match="(?i)row 0") as error:
            list(ph.Loader(rows.batch(2)))
        assert "doe" not in "".join(traceback.format_exception(error.value)).lower()
    loader = ph.Loader(ph.read(tmp_path, size=4).batch(2), on_error="skip")
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert [len(batch["image"]) for batch in loader] == [1]
    assert "doe" not in f"{[str(each.message) for each in seen]} {loader.stats()!r}".lower()


def test_a_window_that_can_not_be_applied_is_refused(tmp_path):
    path = radiograph(tmp_path / "a.dcm", STORED)
    with pytest.raises(ph.DataError, match="no window"):
        decoded(path, window="file")
    with pytest.raises(ph.PipelineError, match="least and a greatest"):
        decoded(path, window=(400, 40))


def test_radiographs_are_paired_with_masks_and_a_bad_pair_is_not_named(tmp_path):
    ids, folders = (STORED % 3).astype(np.uint8), {name: tmp_path / name for name in ("x", "mask")}
    folders["mask"].mkdir()
    for name, mask in {"a": ids, "doe": ids[1:]}.items():
        radiograph(folders["x"] / f"{name}.dcm", STORED)
        Image.fromarray(mask).save(folders["mask"] / f"{name}.png")
    rows = ph.read(folders, labels=["mask"], mode="F", window=(0, 4095))
    assert np.allclose(np.asarray(rows[0]["x"]), STORED / 4095)
    assert np.array_equal(rows[0]["mask"], ids)
    with pytest.raises(ph.DataError, match="(?i)row 1.*its mask is 5 by 8") as error:
        rows[1]
    assert "doe" not in str(error.value)


def test_a_damaged_length_takes_no_memory(tmp_path):
    decoded(radiograph(path := tmp_path / "a.dcm", STORED))
    data, at = path.read_bytes(), -STORED.nbytes
    path.write_bytes(data[: at - 4] + (1 << 31).to_bytes(4, "little") + data[at:])
    tracemalloc.start()
    try:
        with contextlib.suppress(ph.DataError):
            decoded(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()
