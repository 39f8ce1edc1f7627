"""Sorting the files of a hospital's export into series, and finding a series again by its reference.

Tags, folders and files all hold patients' names, so no path and no such tag leaves this module in
a message or a column. A reference holds the export's own folder, encoded, and digests of the rest.
"""

import base64
import hashlib
import hmac
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from packhorse.errors import DataError, Fault
from packhorse.formats.dicom import quietly
from packhorse.messages import count, printable
from packhorse.scans import dicom
from packhorse.scans.dicom_tags import DicomFrame
from packhorse.scans.header import FileStamp, ScanHeader

_IDS = ["PatientID", "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]
_PRIVATE = ["PatientName", "OtherPatientNames", "PatientBirthName", "PatientID", "AccessionNumber"]
_PRIVATE += ["PatientBirthDate"]
_TEXTS = {
    "modality": "Modality",
    "description": "SeriesDescription",
    "body_part": "BodyPartExamined",
    "manufacturer": "Manufacturer",
}
"""The columns of text, and their tags."""
_TAGS = [*_IDS, *_PRIVATE, *_TEXTS.values(), "StudyDate", "SeriesDate", "SeriesNumber"]
_PICTURES = {"CR", "DX", "MG", "IO", "PX", "RG", "RF", "XA", "US", "ES", "XC", "OP"}
"""The modalities of which each file is a picture or a film of its own, and no slice."""
_KNOWN = {"CT", "MR", "PT", "NM", *_PICTURES}
"""Modalities that are kept as they are, even if an anonymizer has put one into the patient's name."""
_LOCALIZER = re.compile(
    r"(?i)locali[sz]er|scout|topogram|scanogram|surview|\bsurvey\b|plane[ _-]?loc"
)
_ARCHIVES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".iso")
_REFERENCE = re.compile(r"dicom:(series-[0-9a-f]{16}):(\d+):([0-9a-f.]+):([\w-]+)")


@dataclass(frozen=True, slots=True)
class SurveyedFile:
    """What one file's header says. ``key`` is its series' pseudonym, or "" if it names none.

    ``fault`` is the cause for which it can't be read. ``about`` has the columns of its series.
    """

    stamp: FileStamp
    key: str
    frames: list[DicomFrame]
    fault: str
    about: dict[str, Any]


Survey = Callable[[str, list[str]], Iterable[SurveyedFile | str]]
"""A function that does what ``survey_file`` does for many files below a folder."""


def pseudonym(kind: str, value: str, secret: str = "") -> str:
    """Return a name for a patient, a study or a series that is the same in every run."""
    parts = (each.encode(errors="backslashreplace") for each in (secret, f"{kind}\0{value}"))
    return f"{kind}-{hmac.new(*parts, digestmod=hashlib.sha256).hexdigest()[:16]}"


def folders_below(root: str) -> dict[str, list[str]]:
    """List the files in each folder of a tree. A folder that links lead to is listed once."""

    def refuse(error: OSError) -> None:
        cause = printable(error.strerror or "the system refused")
        raise DataError(f"A folder of the export can't be listed: {cause}. Check it.") from None

    found, seen = {}, set()
    for folder, inner, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        found[folder] = [os.path.join(folder, n) for n in sorted(names) if not n.startswith(".")]
    return found


def survey_file(
    root: str, path: str, asked: Sequence[str] = (), secret: str = ""
) -> SurveyedFile | str:
    """Read a file's header. For a file that is no image, return a noun for what it is."""
    if os.path.exists(path) and not os.path.isfile(path):
        return "other file"
    stamp, tags, frames, fault = FileStamp(path, 0, 0), None, [], ""
    with quietly():
        try:
            stamp = FileStamp.of(path)
            with open(path, "rb") as stream:
                if (tags := dicom.read_tags(stream, stamp, "", [*_TAGS, *asked])) is None:
                    return "archive" if path.lower().endswith(_ARCHIVES) else "other file"
                if not (frames := dicom.read_frames(tags, stream, stamp, 0, "", False)):
                    return "DICOM report or index"
        except Fault as error:
            fault = getattr(error, "cause", "unsupported")
        except OSError:
            fault = "unreadable"
        text = {name: _text(tags, name) for name in (*_TAGS, "ImageType", *asked)}
    about = _columns(text, secret) | {name: text[name] for name in asked}
    patient, study, series, instance = (text[name] for name in _IDS)
    place = os.path.relpath(path, root).replace(os.sep, "/")
    parts = [patient, study, series or place.rpartition("/")[0]]
    # Scanners put the picture that shows where the slices lie into the series itself.
    parts.append(str("LOCALIZER" in text["ImageType"]))
    if text["Modality"] in _PICTURES and not (frames and frames[0].position is not None):
        parts.append(instance or place)
    whole = tags is not None and "Rows" in tags  # The ids come before that tag.
    about["whole"] = whole
    key = pseudonym("series", "\0".join(parts)) if whole or series else ""
    return SurveyedFile(stamp, key, frames, fault, about)


def _text(tags: Any, name: str) -> str:
    """Return a tag as text, with a backslash between several values, or "" if it can't be read."""
    try:
        value = tags.get(name)
        several = type(value).__name__ in ("MultiValue", "list")
        return "" if value is None else "\\".join(map(str, value if several else [value])).strip()
    except Exception:
        return ""


def _columns(text: dict[str, str], secret: str) -> dict[str, Any]:
    """Make the columns that the tags of a series give, without the patient's names and numbers."""
    names = re.findall(r"[^\W_]{2,}", " ".join(text[name] for name in _PRIVATE[:3]))
    numbers = [text[name] for name in _PRIVATE[3:] if len(text[name]) > 2]
    # A short name, such as Li, is also a part of other words.
    words = [
        re.escape(word) if len(word) > 3 else rf"(?<![^\W\d_]){re.escape(word)}(?![^\W\d_])"
        for word in sorted({*names, *numbers}, key=lambda word: (-len(word), word))
    ]
    private = re.compile("|".join(words) or "(?!)", re.IGNORECASE)
    name = text["PatientName"].strip("^ ").upper()
    who = text["PatientID"] or (name and f"{name}\0{text['PatientBirthDate']}")
    day = re.fullmatch(r"(\d{4})\.?(\d\d)\.?(\d\d)", text["StudyDate"] or text["SeriesDate"])
    study = f"{who}\0{text['StudyInstanceUID'] or text['StudyDate']}"
    return {
        "patient": pseudonym("patient", who, secret) if who else "unknown",
        "study": pseudonym("study", study, secret),
        "date": "-".join(day.groups()) if day else "",
        "number": int(text["SeriesNumber"])
        if re.fullmatch(r"\d{1,12}", text["SeriesNumber"])
        else 0,
        **{column: private.sub("*", text[tag]) for column, tag in _TEXTS.items()},
        "modality": text["Modality"]
        if text["Modality"] in _KNOWN
        else private.sub("*", text["Modality"]),
        "localizer": bool(_LOCALIZER.search(f"{text['ImageType']} {text['SeriesDescription']}")),
        "derived": text["ImageType"].startswith("DERIVED"),
    }


def sort_into_series(files: Iterable[SurveyedFile]) -> dict[str, list[SurveyedFile]]:
    """Group files by series. What a folder's files are joined to depends on that folder alone."""
    folders = defaultdict(list)
    for file in files:
        folders[os.path.dirname(file.stamp.path)].append(file)
    series = defaultdict(list)
    for inside in folders.values():
        sizes = Counter(file.key for file in inside if file.about["whole"])
        # Some anonymizers give each slice an id of its own.
        single = [f for f in inside if sizes[f.key] == 1 and len(f.frames) == 1]
        single = [file for file in single if not file.about["localizer"]]
        keys = {key: key for key in sizes}
        if len({file.about["patient"] for file in single}) == 1 and dicom.is_stack(
            [dicom.frame_affine(file.frames[0]) for file in single]
        ):
            keys |= dict.fromkeys((file.key for file in single), min(file.key for file in single))
        # A file that ends before its ids may be the last slice of any series beside it.
        slices = (f for f in inside if f.key in keys and not _is_picture(f.frames))
        every = sorted({keys[file.key] for file in slices})
        for file in inside:
            alone = pseudonym("series", file.key or os.path.basename(file.stamp.path))
            if file.key in keys or not every:
                series[keys.get(file.key, file.key or alone)].append(file)
            else:
                for key in every:
                    series[key].append(replace(file, fault="damaged file in folder"))
    return series


def _is_picture(frames: list[DicomFrame]) -> bool:
    """Return whether a file's frames have no place in the patient, so that no slice can join them."""
    return bool(frames) and frames[0].position is None


def header_of(files: list[SurveyedFile]) -> ScanHeader | str:
    """Return the header of a series, or the cause for which it can't be opened."""
    if fault := next((file.fault for file in files if file.fault), ""):
        return fault
    frames = [
        replace(frame, file=number, series="")
        for number, file in enumerate(files)
        for frame in file.frames
    ]
    try:
        return dicom.series_header([file.stamp for file in files], frames)
    except Fault as error:
        return getattr(error, "cause", "unsupported")


def _folder_digest(root: str, folder: str) -> str:
    """Digest a folder's place in the export, too briefly to be turned back into its name."""
    place = os.path.relpath(folder, root).replace(os.sep, "/")
    return f"{zlib.crc32(os.fsencode(place)) & 0xFFFFF:05x}"


def reference_to(root: str, key: str, files: list[SurveyedFile]) -> str:
    """Return the text by which ``find_series`` finds a series, in any process."""
    folders = {os.path.dirname(file.stamp.path) for file in files}
    digests = ".".join(sorted({_folder_digest(root, folder) for folder in folders}))
    encoded = base64.urlsafe_b64encode(os.fsencode(root)).decode().rstrip("=")
    return f"dicom:{key}:{len(files)}:{digests}:{encoded}"


def is_reference(value: Any) -> bool:
    """Return whether a value is one of the column ``image`` of ``ph.dicom_series``."""
    return isinstance(value, str) and value.startswith("dicom:series-")


class SeriesFiles(str):
    """A series that has been found. As text it is its pseudonym, which stands for a path in messages.

    ``header`` is that of an image, or the cause for which there is none.
    """

    files: list[str]
    header: ScanHeader | str

    def read_header(self, is_mask: bool) -> ScanHeader:
        """Return the header, or raise the fault that the series has."""
        header = self.header
        if is_mask or isinstance(header, str):
            try:
                header = dicom.read_files(self.files, is_mask, one_series=True)
            except Fault as fault:
                raise Fault(
                    f'{fault} To leave out such series, pass drop="broken" to ph.dicom_series.'
                ) from None
        return replace(header, series=None)


def find_series(references: Iterable[str], root: str | None, survey: Survey) -> dict[str, str]:
    """Find the files of some series, reading only their folders. ``root`` is the export's new place."""
    exports = defaultdict(list)
    for reference in dict.fromkeys(references):
        if not (parts := _REFERENCE.fullmatch(reference.strip())) or len(parts[4]) % 4 == 1:
            raise DataError("A series' reference has been changed. Call ph.dicom_series again.")
        folder = root or os.fsdecode(base64.urlsafe_b64decode(parts[4] + "=="))
        exports[os.path.abspath(folder)].append((reference, *parts.groups()[:3]))
    found: dict[str, str] = {}
    for folder, wanted in exports.items():
        if not os.path.isdir(folder):
            raise DataError(
                "The folder that ph.dicom_series read is not there. If it has moved, name its new "
                "place with root=."
            )
        digests = {each for *_, some in wanted for each in some.split(".")}
        listed = folders_below(folder).items()
        paths = [
            p for at, inside in listed if _folder_digest(folder, at) in digests for p in inside
        ]
        series = sort_into_series(f for f in survey(folder, paths) if not isinstance(f, str))
        for reference, key, size, some in wanted:
            files = series.get(key, [])
            places = {at: _folder_digest(folder, at) for at in {_folder(file) for file in files}}
            files = [file for file in files if places[_folder(file)] in some.split(".")]
            if len(files) != int(size):
                raise DataError(
                    f"{key} had {count(int(size), 'file')} when it was listed, and has {len(files):,} "
                    "now. Call ph.dicom_series again; or if root= is given, check that it is the "
                    "folder that was listed."
                )
            found[reference] = each = SeriesFiles(key)
            each.files, each.header = [file.stamp.path for file in files], header_of(files)
    return found


def _folder(file: SurveyedFile) -> str:
    return os.path.dirname(file.stamp.path)
