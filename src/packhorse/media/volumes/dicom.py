"""A DICOM series. Only the tags of geometry and pixels are parsed, and files are never named.

Scanners put patients' names into both the other tags and the files' names.
"""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.arrays import Array
from packhorse.errors import Fault
from packhorse.hashing import digest
from packhorse.media.volumes.header import LPS, Header, Stamp, four_axes, library
from packhorse.media.volumes.raw import BEST_RATIO
from packhorse.messages import count
from packhorse.sources import spares

_PLACE = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "SpacingBetweenSlices": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
}
"""Tags of each frame, and the group in which a file of many frames has them."""
_FORM = ["Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "PixelRepresentation"]
_GROUPS = ["PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"]
_DOSE = ["DoseGridScaling", "GridFrameOffsetVector"]
_TAGS = [*_PLACE, *_FORM, *_GROUPS, "SeriesInstanceUID", "NumberOfFrames", *_DOSE]
_END_OF_PIXELS = b"\xfe\xff\xdd\xe0\0\0\0\0"
_UNEVEN = 0.1
"""How far a slice may be from its place on an even grid, in slices or pixels."""


@dataclass(frozen=True, slots=True)
class _Frame:
    file: int
    number: int
    series: str
    form: tuple[int, ...]
    position: Array | None
    axes: Array
    """The steps from one column to the next, and from one row to the next."""
    thickness: float
    scale: tuple[float, float]


def is_dicom(head: bytes) -> bool:
    """Whether a file begins as one, with its preamble or without."""
    return head[128:132] == b"DICM" or (head[:2] in (b"\x02\0", b"\x08\0") and head[3:4] == b"\0")


def header_of(path: str) -> Header:
    """The series in a folder, or in a single file."""
    paths = _files_in(path) if os.path.isdir(path) else [path]
    files: list[Stamp] = []
    frames: list[_Frame] = []
    for number, name in enumerate(paths, 1):
        file, where = Stamp.of(name), f"file {number:,} of {len(paths):,}, in order of name,"
        if found := _frames_of(file, len(files), where):
            files.append(file)
            frames += found
    if not frames:
        raise Fault(
            "it holds no DICOM images. Give the folder of one series; for other formats, give files, "
            'or a pattern such as "scans/*/*_t1.nii.gz".'
        )
    frames, affine = _stacked(frames)
    rows, columns, colours, bits, signed = frames[0].form
    scales = {frame.scale for frame in frames}
    dtype = np.dtype("f4" if len(scales) > 1 or signed > 1 else f"{'ui'[signed]}{-(-bits // 8)}")
    slope, intercept = scales.pop() if len(scales) == 1 else (1.0, 0.0)
    places = np.array([(frame.file, frame.number) for frame in frames], np.int32)
    own = np.array([frame.scale for frame in frames]) if scales else None
    shape = four_axes((columns, rows, len(frames), colours))
    stamps = tuple(files)
    series = _Series(stamps, places, own, shape, dtype)
    placed = frames[0].position is not None
    uid = frames[0].series and digest(frames[0].series)
    scale = slope, intercept
    return Header(
        shape, dtype, series, stamps, LPS @ affine, placed, *scale, colours > 1, series=uid
    )


def _files_in(folder: str) -> list[str]:
    paths = []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        paths += [os.path.join(root, name) for name in names if not name.startswith(".")]
    return sorted(paths)


def _frames_of(file: Stamp, number: int, where: str) -> list[_Frame]:
    """None for a file that is no image, such as an index or a report."""
    pydicom = library("pydicom", "Reading DICOM")
    damaged = Fault(f"{where} is truncated or damaged. Copy the series again.")
    with open(file.path, "rb") as stream, warnings.catch_warnings(action="ignore"):
        if not is_dicom(head := stream.read(132)):
            name = os.path.basename(file.path).lower()
            begun = len(head) < 132 and not head[:128].strip(b"\0") and any(map(str.isdigit, name))
            if begun or name.endswith((".dcm", ".ima")):
                raise damaged
            return []
        stream.seek(0)
        try:
            tags = pydicom.dcmread(stream, stop_before_pixels=True, force=True, specific_tags=_TAGS)
            kind = getattr(tags.file_meta.get("MediaStorageSOPClassUID"), "name", "")
            if "Rows" not in tags:
                if head[128:] == b"DICM" and (not kind or "Image Storage" in kind):
                    raise damaged
                return []
            syntax = tags.file_meta.get("TransferSyntaxUID")
            form, total = _form_of(tags), int(tags.get("NumberOfFrames") or 1)
        except Exception:  # pydicom raises whatever it meets, with the value that it met.
            raise damaged from None
        rows, columns, colours, bits, _ = form
        room = file.size - stream.tell()
        if syntax is not None and syntax.is_transfer_syntax and syntax.is_compressed:
            _check_decoder(syntax)
            stream.seek(max(stream.tell(), file.size - (1 << 16)))
            whole = total <= room // 8 and _END_OF_PIXELS in stream.read()
        else:
            # Colours may be stored at half their resolution.
            needed = total * rows * columns * min(colours, 2) * bits // 8
            if syntax == pydicom.uid.DeflatedExplicitVRLittleEndian:
                room = file.size * BEST_RATIO
            whole = room >= needed + 8
        # The frames are parsed one by one, so their number is held to the file's size first.
        if not whole or min(rows, columns, colours, bits) < 1 or not 0 < total < 1 << 20:
            raise damaged
        try:
            return _parsed(tags, number, form, total)
        except Exception:
            raise damaged from None


def _check_decoder(syntax: Any) -> None:
    try:
        available = library("pydicom.pixels", "Reading DICOM").get_decoder(syntax).is_available
    except NotImplementedError:
        available = False
    if not available:
        raise Fault(
            f"no decoder for its compression is installed ({syntax.name}). Run "
            "`pip install python-gdcm`, or export it uncompressed."
        )


def _form_of(tags: Any) -> tuple[int, ...]:
    """Only floating-point pixels have no representation."""
    return tuple(int(tags.get(name, 1 if name == "SamplesPerPixel" else 2)) for name in _FORM)


def _parsed(tags: Any, file: int, form: tuple[int, ...], total: int) -> list[_Frame]:
    own, shared = (tags.get(name) or [] for name in _GROUPS)
    series, frames = str(tags.get("SeriesInstanceUID", "")), []
    for number in range(total):
        groups = [*own[number : number + 1], *shared]

        def value(name: str, default: Any, groups: list[Any] = groups) -> Any:
            places = [*(item for group in groups for item in group.get(_PLACE[name]) or ()), tags]
            found = (place.get(name) for place in places)
            return next((each for each in found if each not in (None, "")), default)

        position = value("ImagePositionPatient", None)
        axes = np.array(value("ImageOrientationPatient", (1, 0, 0, 0, 1, 0)), float).reshape(2, 3)
        axes *= np.array(value("PixelSpacing", (1, 1)), float)[::-1, None]
        slope = value("RescaleSlope", tags.get("DoseGridScaling") or 1)
        scale = float(slope), float(value("RescaleIntercept", 0))
        position = None if position is None else np.array(position, float).reshape(3)
        thickness = float(value("SpacingBetweenSlices", value("SliceThickness", 1))) or 1.0
        if position is not None and number and not own:  # Only the first frame's is given.
            offsets, normal = tags.get("GridFrameOffsetVector"), np.cross(*axes)
            along = offsets[number] - offsets[0] if offsets else number * thickness
            position = position + normal / np.linalg.norm(normal) * float(along)
        frames.append(_Frame(file, number, series, form, position, axes, thickness, scale))
    return frames


def _stacked(frames: list[_Frame]) -> tuple[list[_Frame], Array]:
    """The frames in their order along the normal, and their affine."""
    sizes = np.unique([frame.series for frame in frames], return_counts=True)[1].tolist()
    if len(sizes) > 1:
        said = ", ".join(f"{size:,}" for size in sorted(sizes, reverse=True)[:10])
        raise Fault(
            f"it holds {len(sizes):,} series, of {said} slices. Give each a folder of its own."
        )
    first = frames[0]
    if any(f.form != first.form or np.abs(f.axes - first.axes).max() > 1e-3 for f in frames):
        raise Fault(
            "its slices differ in size, type or direction, as a localizer's do. Move the others out."
        )
    normal = np.cross(*first.axes)
    if not np.linalg.norm(normal) > 0:
        raise Fault("its slices have no valid direction or pixel spacing. Export it again.")
    normal /= np.linalg.norm(normal)
    affine = np.eye(4)
    affine[:3, :2], affine[:3, 2] = first.axes.T, normal * first.thickness
    if any(frame.position is None for frame in frames):
        if frames[-1].file:
            raise Fault("its slices have no positions, so their order is unknown. Export it again.")
        return frames, affine
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(positions @ normal, kind="stable")
    positions = positions[order]
    affine[:3, 3] = positions[0]
    if len(frames) > 1:
        _check_steps(np.diff(positions @ normal))
        # A tilted gantry shears the volume, which the affine holds.
        affine[:3, 2] = (positions[-1] - positions[0]) / (len(frames) - 1)
        found = np.linalg.solve(affine[:3, :3], (positions - positions[0]).T)
        found[2] -= np.arange(len(frames))
        if not np.abs(found).max() <= _UNEVEN * 5:
            raise Fault("its slices are not evenly spaced on one line. Resample it to a grid.")
    return [frames[number] for number in order], affine


def _check_steps(steps: Array) -> None:
    if (same := steps < 1e-3).any():
        raise Fault(
            f"it has {count(int(same.sum()), 'slice')} at the position of another: copies, or "
            "several echoes or times. Give each set a folder of its own."
        )
    usual = float(np.sort(steps)[(len(steps) - 1) // 2])
    if (odd := np.abs(steps - usual) > _UNEVEN * usual + 0.01).any():
        at = int(odd.argmax())
        raise Fault(
            f"there is a gap after slice {at:,}: the next is {steps[at]:.4g} mm on, where the others "
            f"are {usual:.4g} mm apart. Restore the missing files, or resample it to a grid."
        )


@dataclass(frozen=True, slots=True)
class _Series:
    """``places`` has each slice's file and frame. ``scales`` is there if they differ by slice."""

    files: tuple[Stamp, ...]
    places: Array
    scales: Array | None
    shape: tuple[int, int, int, int]
    dtype: np.dtype[Any]

    def __call__(self) -> Array:
        columns, rows, slices, colours = self.shape
        voxels = spares.empty((colours, slices, rows, columns), self.dtype)
        for number, file in enumerate(self.files):
            mine = np.flatnonzero(self.places[:, 0] == number)
            try:
                pixels = _pixels(file.path).reshape(len(mine), rows, columns, colours)
            except MemoryError:
                raise
            except Exception:
                raise Fault(
                    f"the pixels of slice {mine[0]:,} can't be decoded, so its file is damaged, or "
                    "needs `pip install python-gdcm`. Copy the series again."
                ) from None
            pixels = pixels[self.places[mine, 1]].transpose(3, 0, 1, 2)
            if self.scales is not None:
                slope, intercept = self.scales[mine].T[:, :, None, None]
                pixels = pixels * slope + intercept
            voxels[:, mine] = pixels
        return voxels.T


def _pixels(path: str) -> Array:
    pydicom = library("pydicom", "Reading DICOM")
    try:
        return np.asarray(pydicom.pixels.pixel_array(path))
    except Exception:  # Only the slower way reads a file that is deflated, or has no preamble.
        whole = pydicom.dcmread(path, force=True)
        if "TransferSyntaxUID" not in whole.file_meta:
            implicit = whole.original_encoding[0]
            whole.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2" + ("" if implicit else ".1")
        return np.asarray(whole.pixel_array)
