import logging
import shutil
import traceback
import warnings

import numpy as np
import pydicom
import pytest
import SimpleITK
from scan_files import export, series, voxels, with_tags

import packhorse as ph


def as_itk(folder, uid=""):
    names = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), uid)
    return SimpleITK.ReadImage(names)


def listed(folder, **options):
    with warnings.catch_warnings(action="ignore", category=ph.PackhorseWarning):
        return ph.dicom_series(folder, **options)


def test_each_series_of_a_tree_is_a_row_and_opens_as_in_itk(tmp_path):
    export(tmp_path)
    table = ph.dicom_series(tmp_path, drop="localizers", tags="SeriesInstanceUID")
    assert (len(table), len(set(table["patient"])), len(set(table["study"]))) == (8, 4, 8)
    assert set(table["date"]) == {"2020-01-01", "2021-01-01"}
    assert (set(table["plane"]), set(table["status"])) == ({"axial"}, {"ok"})
    for row, scan in zip(table, ph.volumes(table, ids="series"), strict=True):
        uid = row["SeriesInstanceUID"]
        wanted = as_itk(next(tmp_path.rglob(f"*.{uid}.0")).parent, uid)
        assert np.array_equal(scan["image"][0], SimpleITK.GetArrayFromImage(wanted).T)
        assert np.allclose(scan["affine"][:3, 3] * [-1, -1, 1], wanted.GetOrigin())
        assert tuple(row["shape"]) == wanted.GetSize()
        assert tuple(row["spacing"]) == wanted.GetSpacing()
        assert (scan["volume"], scan["patient"]) == (row["series"], row["patient"])


def test_the_layout_of_the_folders_does_not_matter(tmp_path):
    table = ph.dicom_series(export(tmp_path / "tree"))
    for number, file in enumerate(sorted((tmp_path / "tree").rglob("DOE_JANE.*"))):
        (folder := tmp_path / "heap" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / str(number))
    heap = ph.dicom_series(tmp_path / "heap")
    assert (heap["series"], heap["patient"]) == (table["series"], table["patient"])
    for found, wanted in zip(ph.volumes(heap), ph.volumes(table), strict=True):
        assert np.array_equal(found["image"], wanted["image"])


def test_pseudonyms_keep_a_patient_on_one_side_and_depend_on_the_secret(tmp_path):
    table = ph.dicom_series(export(tmp_path), drop="localizers", tags="PatientID")
    assert len(set(zip(table["patient"], table["PatientID"], strict=True))) == 4
    sides = ph.volumes(table).split({"a": 0.5, "b": 0.5}, group="patient")
    assert [len(set(side["PatientID"])) for side in sides.values()] == [2, 2]
    assert not set(table["patient"]) & set(ph.dicom_series(tmp_path, secret="x")["patient"])


def test_a_saved_table_opens_also_after_the_export_has_moved(tmp_path):
    table = ph.dicom_series(export(tmp_path / "old"), drop="localizers")
    wanted = ph.volumes(table)[3]["image"]
    table.save(tmp_path / "series.parquet")
    (tmp_path / "old").rename(tmp_path / "new")
    saved = ph.read(tmp_path / "series.parquet")
    with pytest.raises(ph.DataError, match="root="):
        ph.volumes(saved)
    assert np.array_equal(ph.volumes(saved, root=tmp_path / "new")[3]["image"], wanted)
    next((tmp_path / "new").rglob("*.1.2.0.0.1.0")).unlink()
    with pytest.raises(ph.DataError, match="had 6 files when it was listed, and has 5"):
        ph.volumes(saved, root=tmp_path / "new")


def test_a_localizer_inside_a_series_is_a_row_of_its_own(tmp_path):
    series(tmp_path / "a", voxels(), edit=with_tags(ImageType=["ORIGINAL", "PRIMARY", "AXIAL"]))
    scout = with_tags(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    series(tmp_path / "b", voxels(shape=(9, 9, 1)), axes=(1, 0, 0, 0, 0, -1), edit=scout)
    found = {(row["localizer"], row["slices"], row["plane"]) for row in ph.dicom_series(tmp_path)}
    assert found == {(False, 4, "axial"), (True, 1, "coronal")}


def cut(folder, kept):
    (file := min(folder.iterdir())).write_bytes(file.read_bytes()[:kept])


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (lambda f: min(f.iterdir()).unlink(), "gaps"),
        (lambda f: shutil.copy(min(f.iterdir()), f / "copy"), "duplicates"),
        (lambda f: cut(f, -9), "truncated"),
        (lambda f: cut(f, 0), "damaged file in folder"),
        (lambda f: series(f, voxels(shape=(3, 3, 1))), "mixed"),
    ],
)
def test_a_broken_series_is_counted_and_never_named(tmp_path, capsys, monkeypatch, fault, status):
    monkeypatch.setenv("PACKHORSE_PROGRESS", "1")
    root = tmp_path / "Jane Doe"
    root.mkdir()
    series(root / "sound", voxels(), uid="1.9")
    fault(folder := series(root / "Doe 2", voxels(shape=(6, 5, 7))))
    with pytest.warns(ph.PackhorseWarning, match=rf"1 of 2 series .*\({status}: 1\)") as warned:
        table = ph.dicom_series(root)
    assert sorted(table["status"]) == sorted(["ok", status])
    with pytest.raises(ph.DataError, match=r'\(series-.*drop="broken"') as in_table:
        ph.volumes(table)
    with pytest.raises(ph.DataError, match="Scan 0") as in_folder:
        ph.volumes([folder])
    assert len(ph.volumes(ph.dicom_series(root, drop="broken"))) == 1
    told = capsys.readouterr().err
    assert f"Left out 1 of 2 series ({status}: 1)" in told
    told += f"{warned[0].message} {table} {list(table)}"
    told += "".join(traceback.format_exception(in_table.value))
    told += "".join(traceback.format_exception(in_folder.value))
    assert "doe" not in told.lower()


def test_a_damaged_file_does_not_spoil_the_radiographs_beside_it(tmp_path):
    def flat(file, z):
        del file.ImagePositionPatient, file.ImageOrientationPatient
        file.Modality = "DX"

    cut(series(tmp_path / "a", voxels(), edit=flat), 0)
    assert sorted(listed(tmp_path)["status"]) == ["ok", "ok", "ok", "truncated"]


def test_names_that_were_typed_into_a_description_are_taken_out(tmp_path):
    tags = with_tags(PatientID="A7741", SeriesDescription="Liver JANE doe a7741")
    series(tmp_path / "a", voxels(), edit=tags)
    assert ph.dicom_series(tmp_path)["description"] == ["Liver * * *"]


def test_pydicom_quotes_no_value_in_a_warning_or_its_log(tmp_path, caplog):
    folder = series(
        tmp_path / "a", voxels(shape=(6, 5, 1)), edit=with_tags(SpecificCharacterSet="ISO_IR 100")
    )
    (file := min(folder.iterdir())).write_bytes(
        file.read_bytes().replace(b"ISO_IR 100", b"Jane   Doe")
    )
    with pytest.warns(UserWarning, match="Jane"):
        pydicom.dcmread(file)
    caplog.clear()
    with (
        warnings.catch_warnings(record=True, action="always") as seen,
        caplog.at_level(logging.INFO),
    ):
        list(ph.Loader(ph.volumes(ph.dicom_series(tmp_path)).slices().batch(1)))
        ph.from_dict({"file": [str(file)]}).images("file")[0]
        warnings.warn("The user's own.", stacklevel=1)
    assert [str(each.message) for each in seen] == ["The user's own."]
    assert "Jane" not in caplog.text


def stacks(folder, tag, values, leave=()):
    """One series with a stack for each value, and what SimpleITK reads of each stack by itself."""
    wanted = []
    for number, value in enumerate(values):
        edit = with_tags(SeriesInstanceUID="1.2.3", **{tag: value})
        part = series(
            folder / str(9 - number),
            voxels(number),
            uid=f"1.{number}",
            edit=edit,
            leave=leave * (number == 1),
        )
        wanted.append(SimpleITK.GetArrayFromImage(as_itk(part)).T)
    return wanted


@pytest.mark.parametrize(
    ("tag", "values"),
    [
        ("EchoTime", [4.5, 9, 13.5]),
        ("TemporalPositionIdentifier", [1, 2, 10]),
        ("TriggerTime", [0, 90, 180]),
        ("DiffusionBValue", [0.0, 500.0, 1000.0]),
        ("AcquisitionTime", ["095959", "100001", "100003"]),
    ],
)
def test_times_and_echoes_are_a_fourth_axis(tmp_path, tag, values):
    wanted, table = stacks(tmp_path, tag, values), ph.dicom_series(tmp_path)
    assert (list(table["stacks"]), list(table["slices"])) == ([3], [4])
    with pytest.raises(ph.DataError, match="fourth="):
        ph.volumes(table)
    assert np.array_equal(ph.volumes(table, fourth="channels")[0]["image"], wanted)
    assert np.array_equal(ph.volumes([tmp_path], fourth="time")[0]["image"][:, 0], wanted)


def test_an_echo_that_lacks_a_slice_and_a_phase_beside_a_magnitude_are_broken(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    stacks(tmp_path / "a", "EchoTime", [5, 10], leave=(3,))
    stacks(tmp_path / "b", "ImageType", [["ORIGINAL", "PRIMARY", kind] for kind in "MP"])
    assert [listed(tmp_path / name)["status"] for name in "ab"] == [["gaps"], ["mixed"]]


def test_load_gets_the_files_of_a_series(tmp_path):
    series(tmp_path / "a", voxels())

    def load(files):
        return np.dstack([pydicom.dcmread(file).pixel_array.T for file in files])

    assert ph.volumes(ph.dicom_series(tmp_path), load=load)[0]["image"].sum() == voxels().sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"drop": "scouts"}, "localizers"), ({"tags": "Name"}, "keywords"), ({}, "no DICOM image")],
)
def test_bad_arguments_are_refused(tmp_path, options, message):
    with pytest.raises((ph.PipelineError, ph.DataError), match=message):
        ph.dicom_series(tmp_path, **options)


def test_series_are_resampled_as_in_itk_and_give_patches_from_a_cache(tmp_path):
    table = ph.dicom_series(export(tmp_path), drop="localizers", tags="SeriesInstanceUID")
    scans, uid = ph.volumes(table, spacing=(4, 3, 4), ids="series"), table[0]["SeriesInstanceUID"]
    image = as_itk(next(tmp_path.rglob(f"*.{uid}.0")).parent, uid)
    origin = (scans[0]["affine"][:3, 3] * [-1, -1, 1]).tolist()
    wanted = SimpleITK.Resample(
        SimpleITK.Cast(image, SimpleITK.sitkFloat32),
        (4, 8, 6),
        outputOrigin=origin,
        outputSpacing=(4, 3, 4),
    )
    assert np.allclose(scans[0]["image"][0], SimpleITK.GetArrayFromImage(wanted).T, atol=0.01)
    for patch, scan in zip(scans.cache().patches((4, 8, 6)), scans, strict=True):
        assert np.allclose(patch["image"], scan["image"], atol=1)
        assert (patch["volume"], patch["patient"]) == (scan["volume"], scan["patient"])


def test_a_file_with_two_transfer_syntaxes_is_damaged(tmp_path):
    path = min(series(tmp_path, voxels()).iterdir())
    path.write_bytes(path.read_bytes().replace(b"1.2.840.10008.1.2.1", b"1.2.840\\10008.1.2.1"))
    assert list(listed(tmp_path)["status"]) == ["truncated"]
    with pytest.raises(ph.DataError, match="truncated or damaged"):
        ph.volumes([tmp_path])


@pytest.mark.parametrize(
    "cut", [lambda scans: scans, lambda scans: scans.slices(), lambda scans: scans.slices().cache()]
)
def test_a_split_keeps_each_patient_on_one_side_unasked(tmp_path, cut):
    for number in range(8):
        edit = with_tags(PatientID=f"P{number // 2}")
        series(tmp_path / str(number), voxels(), uid=f"1.2.{number + 1}", edit=edit)
    rows = cut(ph.volumes(ph.dicom_series(tmp_path), ids="series"))
    for seed in range(4):
        a, b = (
            set(part["patient"]) for part in rows.split({"a": 0.5, "b": 0.5}, seed=seed).values()
        )
        assert (len(a), len(b), a & b) == (2, 2, set())
