"""Made-up scans, written by other libraries than the one that reads them."""

import nibabel
import numpy as np
import pydicom
from pydicom.dataset import FileMetaDataset

import packhorse as ph

PATIENT = "Doe^Jane"


def voxels(number=0, shape=(6, 5, 4), dtype=np.int16):
    """No two voxels of the first few scans are equal."""
    return (np.arange(np.prod(shape)).reshape(shape) + 1000 * number).astype(dtype)


def nifti(path, array, affine=None):
    affine = np.diag([2.0, 3, 4, 1]) if affine is None else affine
    nibabel.save(nibabel.Nifti1Image(array, affine, dtype=array.dtype), path)
    return str(path)


def pairs(folder, depths=(4, 7, 3, 5, 6), plane=(6, 5), **options):
    """Scans "P0", "P1" and so on, whose masks are their images modulo 3."""
    folder.mkdir(exist_ok=True)
    arrays = [voxels(n, (*plane, depth)) for n, depth in enumerate(depths)]
    paths = {
        "image": [nifti(folder / f"ct_{n}.nii.gz", a) for n, a in enumerate(arrays)],
        "mask": [
            nifti(folder / f"seg_{n}.nii", (a % 3).astype("u1")) for n, a in enumerate(arrays)
        ],
    }
    options = {"ids": [f"P{n}" for n in range(len(depths))], **options}
    return ph.volumes(paths, labels=["mask"], **options), arrays


def made(depths, **options):
    """Scans from a function, and the list of its calls."""
    calls = []

    def load(number):
        calls.append(number)
        return voxels(number, (3, 2, depths[number]), np.int32)

    shapes = [(3, 2, depth) for depth in depths]
    return ph.volumes(range(len(depths)), load=load, shapes=shapes, **options), calls


def series(folder, array, *, axes=(1, 0, 0, 0, 1, 0), uid="1.2.3", edit=None, leave=()):
    """One file for each slice, with names and instance numbers that say nothing of the order."""
    folder.mkdir(exist_ok=True)
    normal = np.cross(axes[:3], axes[3:])
    for place, z in enumerate(np.random.default_rng(0).permutation(array.shape[2]).tolist()):
        file = pydicom.Dataset()
        file.file_meta = FileMetaDataset()
        file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.CTImageStorage, f"{uid}.{place}"
        file.PatientName, file.SeriesInstanceUID, file.InstanceNumber = PATIENT, uid, 1
        file.ImageOrientationPatient, file.PixelSpacing = list(axes), [3, 2]
        file.ImagePositionPatient = (np.array([10.0, 20, 30]) + 4 * z * normal).tolist()
        file.RescaleSlope, file.RescaleIntercept = 2, -1024
        pixels = np.ascontiguousarray(array[:, :, z].T)
        file.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        if edit is not None:
            edit(file, z)
        if z not in leave:
            file.save_as(folder / f"DOE_JANE.{uid}.{place}", enforce_file_format=True)
    return folder


def with_tags(**tags):
    """An ``edit`` for ``series`` that gives every file some tags."""
    return lambda file, z: file.update(tags)


def export(folder):
    """Four patients with two studies each, of which each has a CT and its localizer in one folder."""
    for patient, year in np.ndindex(4, 2):
        study = folder / f"Doe Jane {patient}" / f"202{year}"
        study.mkdir(parents=True)
        uid = f"1.2.{patient}.{year}"
        tags = {"PatientID": f"ID{patient}", "StudyInstanceUID": uid, "Modality": "CT"}
        tags["StudyDate"] = f"202{year}0101"
        body = with_tags(**tags, SeriesDescription="Abdomen", SeriesNumber=2)
        series(study, voxels(2 * patient + year, (8, 8, 6)), uid=f"{uid}.1", edit=body)
        scout = with_tags(**tags, SeriesDescription="Topogram", SeriesNumber=1)
        series(study, voxels(shape=(9, 9, 1)), axes=(1, 0, 0, 0, 0, -1), uid=f"{uid}.2", edit=scout)
    return folder


def radiograph(path, pixels, photometric="MONOCHROME2", bits=12, **tags):
    """One 2D file, which has no place in the patient."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = pydicom.Dataset()
    file.file_meta = FileMetaDataset()
    file.SOPClassUID, file.PatientName = pydicom.uid.ComputedRadiographyImageStorage, PATIENT
    file.set_pixel_data(pixels, photometric, bits)
    file.update(tags)
    file.save_as(path, enforce_file_format=True)
    return str(path)
