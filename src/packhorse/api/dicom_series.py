"""``ph.dicom_series``, which makes a table of the series in a hospital's export."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.api.dataset import Dataset
from packhorse.errors import DataError, PipelineError, warn
from packhorse.formats.dicom import import_pydicom
from packhorse.messages import count, show
from packhorse.passes.dicom_survey import survey_files
from packhorse.pipeline import Pipeline
from packhorse.scans import dicom_tree
from packhorse.sources.memory import from_columns
from packhorse.util import checks
from packhorse.util.progress import notify

_PLANES = ("sagittal", "coronal", "axial")
_ORDER = ("patient", "date", "study", "number", "series")


def dicom_series(
    folder: str | os.PathLike[str],
    *,
    drop: str | Iterable[str] = (),
    tags: str | Iterable[str] = (),
    secret: str = "",
) -> Dataset:
    """List the series of DICOM images below a folder, in a table with one row for each.

    The folders may have any layout, and only headers are read. Choose rows, and give the table to
    `ph.volumes`. It has these columns:

    - `patient`, `study` and `series` are pseudonyms, the same in every run and on every machine.
      Without `PatientID`, a patient is known by name and date of birth, or else is "unknown".
    - `date` is the study's date, as in `2021-03-09`, and `number` is the series' number.
    - `modality`, `description`, `body_part` and `manufacturer` are text from the tags, with `*` in
      place of the patient's names and numbers.
    - `localizer` and `derived` are what `ImageType` says. A description such as "Scout", "Topogram"
      or "Survey" also marks a localizer.
    - `plane` is the nearest anatomical plane. `shape` and `slices` count voxels, and `spacing` is a
      voxel's size in millimetres.
    - `stacks` is the number of times or echoes.
    - `status` is "ok", or says why the series can't be opened.
    - `image` is the reference by which `ph.volumes` finds the series' files.

    Args:
        folder: The top of the export.
        drop: Leave out `"localizers"`, `"broken"` series or both, and print how many for each
            cause. Otherwise broken series stay in the table, with a warning.
        tags: More columns of text, by DICOM's keywords, such as `"PatientID"` to join labels by.
            They are not disguised.
        secret: Text that goes into the pseudonyms of patients and studies. Without one, whoever can
            guess an id can test it against a pseudonym.

    Example:
        >>> import os, pydicom.examples
        >>> files = os.path.dirname(pydicom.examples.get_path("ct"))
        >>> series = dicom_series(os.path.join(files, "dicomdirtests", "98892001"), drop="localizers")
        >>> series["modality"], series["plane"], series["status"]
        (['CT'], ['axial'], ['ok'])
    """
    dropped, asked = (
        checks.names(name, value) if value else []
        for name, value in {"drop": drop, "tags": tags}.items()
    )
    for each in dropped:
        checks.one_of("drop", each, ("localizers", "broken"))
    _check_keywords(asked)
    if not isinstance(secret, str):
        raise PipelineError(f"secret must be text, found {type(secret).__name__}.")
    if not isinstance(folder, str | os.PathLike):
        raise PipelineError(f"dicom_series takes one folder, found {type(folder).__name__}.")
    root = os.path.abspath(os.path.expanduser(folder))
    if os.path.basename(root).upper() == "DICOMDIR" and os.path.isfile(root):
        root = os.path.dirname(root)
    if not os.path.isdir(root):
        raise DataError(
            "dicom_series takes a folder on this machine, and there is none at that path. Check the "
            "path, or unpack the archive."
        )
    paths = [path for inside in dicom_tree.folders_below(root).values() for path in inside]
    found = list(survey_files(root, paths, asked, secret))
    passed = Counter(each for each in found if isinstance(each, str))
    series = dicom_tree.sort_into_series(each for each in found if not isinstance(each, str))
    if not series:
        raise DataError(
            f"The folder has {count(len(paths), 'file')}, and no DICOM image. Unpack any archives; "
            "for other formats, use ph.volumes(paths)."
        )
    rows = [_row(root, key, files) for key, files in series.items()]
    rows.sort(key=lambda row: [row[name] for name in _ORDER])
    causes = [_cause_to_drop(row, dropped) for row in rows]
    kept = [not cause for cause in causes]
    _report([row for row, keep in zip(rows, kept, strict=True) if keep], causes, passed)
    return Dataset(Pipeline(from_columns(pa.Table.from_pylist(rows).filter(pa.array(kept)))))


def _check_keywords(asked: list[str]) -> None:
    known = import_pydicom().datadict
    for name in asked:
        tag = known.tag_for_keyword(name)
        if tag is None or known.dictionary_VR(tag).startswith(("SQ", "O", "UN")):
            raise PipelineError(
                'tags takes DICOM\'s keywords for text and numbers, such as "PatientID" or '
                f'"AccessionNumber"; found {show(name)}.'
            )


def _row(root: str, key: str, files: list[dicom_tree.SurveyedFile]) -> dict[str, Any]:
    """Describe one series. One that can't be opened has 0 for what is not known."""
    about = dict(next((file for file in files if file.about["whole"]), files[0]).about)
    del about["whole"]
    frames = [frame for file in files for frame in file.frames]
    header = dicom_tree.header_of(files)
    shape, spacing, stacks, plane = [0, 0, len(frames)], [0.0] * 3, 0, ""
    if frames:
        shape[:2] = frames[0].form[1::-1]
        spacing[:2] = np.linalg.norm(frames[0].axes, axis=1).tolist()
        if frames[0].directed:
            plane = _PLANES[np.abs(np.cross(*frames[0].axes)).argmax()]
    if not isinstance(header, str):
        shape, stacks = list(header.shape[:3]), 1 if header.channels else header.shape[3]
        spacing = np.linalg.norm(header.affine[:3, :3], axis=0).tolist()
    return {
        "series": key,
        **about,
        "plane": plane,
        "shape": shape,
        "spacing": [round(each, 6) for each in spacing],
        "slices": shape[2],
        "stacks": stacks,
        "status": header if isinstance(header, str) else "ok",
        "image": dicom_tree.reference_to(root, key, files),
    }


def _cause_to_drop(row: dict[str, Any], dropped: list[str]) -> str:
    if row["localizer"] and "localizers" in dropped:
        return "localizer"
    return row["status"] if row["status"] != "ok" and "broken" in dropped else ""


def _counted(causes: Iterable[str]) -> str:
    return ", ".join(f"{cause}: {times:,}" for cause, times in sorted(Counter(causes).items()))


def _report(kept: list[dict[str, Any]], causes: list[str], passed: Counter[str]) -> None:
    """Say what is not in the table, and warn of what in it will go wrong."""
    if left := list(filter(None, causes)):
        notify(f"Left out {len(left):,} of {len(causes):,} series ({_counted(left)}).")
    if passed:
        files = count(passed.total(), "file")
        notify(f"Passed over {files} with no image ({_counted(passed.elements())}).")
    if archives := passed["archive"]:
        warn(f"The export has {count(archives, 'archive')}. Unpack any that holds DICOM files.")
    if broken := [row["status"] for row in kept if row["status"] != "ok"]:
        warn(
            f"{len(broken):,} of {len(kept):,} series can't be opened ({_counted(broken)}). The column "
            '"status" says which. Pass drop="broken" to leave them out.'
        )
    if unknown := sum(row["patient"] == "unknown" and row["status"] == "ok" for row in kept):
        warn(
            f"{unknown:,} of {len(kept):,} series have no patient's id or name. Their patient is "
            '"unknown", so a split by patient keeps them all on one side.'
        )
