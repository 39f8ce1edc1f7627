"""What a DICOM file's tags say of its frames: where they lie, and what their numbers stand for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.errors import Fault
from packhorse.formats.dicom import GROUPS, frame_tag
from packhorse.scans.dicom_fourth import ORDER_TAGS, Moment, moment_of
from packhorse.util.arrays import Array

_PLACE = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "ImagerPixelSpacing": "FramePixelDataPropertiesSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "SpacingBetweenSlices": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
}
"""Tags of each frame, and the group in which a file of many frames has them."""
_PIXEL_FORMAT = ["Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "PixelRepresentation"]
_SPACINGS = [
    "PixelSpacing",
    "ImagerPixelSpacing",
    "ImagePlanePixelSpacing",
    "NominalScannedPixelSpacing",
]
"""In order of precedence: the first is calibrated to the patient, and the others are not."""
_VECTORS = [f"{name}Vector" for name in ("EnergyWindow", "Detector", "Phase", "TimeSlot")]
"""What nuclear medicine's frames may differ in, other than their place."""
_OTHERS = """SeriesInstanceUID NumberOfFrames ImageType TotalPixelMatrixColumns GridFrameOffsetVector
    DetectorInformationSequence SequenceOfUltrasoundRegions PixelAspectRatio PhotometricInterpretation
    BitsStored ModalityLUTSequence DoseGridScaling MaximumFractionalValue"""
TAGS = [*_PLACE, *_PIXEL_FORMAT, *GROUPS, *ORDER_TAGS, *_SPACINGS, *_VECTORS, *_OTHERS.split()]
_CENTIMETRES = 3


@dataclass(frozen=True, slots=True)
class DicomFrame:
    """The place and the pixel format of one slice of a DICOM series.

    ``table`` is "palette" or "modality" if its numbers are to be looked up in one.
    """

    file: int
    number: int
    series: str
    form: tuple[int, ...]
    position: Array | None
    axes: Array
    """The steps from one column to the next, and from one row to the next."""
    directed: bool
    """Whether the file gives the directions of the axes."""
    thickness: float
    scale: tuple[float, float]
    table: str
    segment: int
    moment: Moment


def pixel_format(tags: Any) -> tuple[int, ...]:
    """Return the size and the type of the pixels. Only floating-point ones have no representation."""
    return tuple(
        int(tags.get(name, 1 if name == "SamplesPerPixel" else 2)) for name in _PIXEL_FORMAT
    )


def frames_in(tags: Any, file: int, total: int, is_mask: bool) -> list[DicomFrame]:
    """Describe the frames of a file. A mask's numbers are class ids, however they are to be shown."""
    _check_layout(tags, total)
    per_frame = tags.get(GROUPS[0])
    detectors = list(tags.get("DetectorInformationSequence") or ())[:1]
    series, form, frames = str(tags.get("SeriesInstanceUID", "")), pixel_format(tags), []
    photometric = "" if is_mask else tags.get("PhotometricInterpretation")
    table = "modality" if tags.get("ModalityLUTSequence") else ""
    table = "palette" if photometric == "PALETTE COLOR" else table
    unit = tags.get("DoseGridScaling") or 1 / (tags.get("MaximumFractionalValue") or 1)
    if photometric == "MONOCHROME1" and (table or form[4] > 1):
        raise Fault(
            "it is a negative (MONOCHROME1) whose values have no stated range to be turned over in. "
            "Read it with a function of your own, as load=."
        )
    for number in range(total):

        def value(name: str, default: Any, number: int = number) -> Any:
            own = frame_tag(tags, number, name, _PLACE.get(name, ""))
            found = (own, *(detector.get(name) for detector in detectors))
            return next((each for each in found if each not in (None, "")), default)

        position = value("ImagePositionPatient", None)
        directions = value("ImageOrientationPatient", None)
        spacings = (each for name in _SPACINGS if any(each := value(name, ())))
        axes = np.array(directions or (1, 0, 0, 0, 1, 0), float).reshape(2, 3)
        axes *= np.array(next(spacings, None) or _other_spacing(tags), float)[::-1, None]
        slope, intercept = float(value("RescaleSlope", unit)), float(value("RescaleIntercept", 0))
        if table:
            slope, intercept = 1.0, 0.0
        elif photometric == "MONOCHROME1":
            # As in ITK, the stored range is turned over, and then scaled.
            ends = -1 if form[4] else 2 ** int(tags.get("BitsStored") or form[3]) - 1
            slope, intercept = -slope, intercept + slope * ends
        position = None if position is None else np.array(position, float).reshape(3)
        thickness = float(value("SpacingBetweenSlices", value("SliceThickness", 1))) or 1.0
        if position is not None and number and not per_frame:  # Only the first frame's is given.
            offsets, normal = tags.get("GridFrameOffsetVector"), np.cross(*axes)
            along = offsets[number] - offsets[0] if offsets else number * thickness
            position = position + normal / np.linalg.norm(normal) * float(along)
        place = position, axes, directions is not None, thickness
        meaning = (slope, intercept), table, int(value("ReferencedSegmentNumber", 1))
        frames.append(
            DicomFrame(file, number, series, form, *place, *meaning, moment_of(tags, number))
        )
    return frames


def _other_spacing(tags: Any) -> tuple[float, float]:
    """Return the distances between rows and between columns, where no tag has them in millimetres."""
    regions = {
        (10 * abs(region.PhysicalDeltaY), 10 * abs(region.PhysicalDeltaX))
        for region in tags.get("SequenceOfUltrasoundRegions") or ()
        if region.get("PhysicalUnitsXDirection") == _CENTIMETRES
        and region.get("PhysicalUnitsYDirection") == _CENTIMETRES
        and region.get("PhysicalDeltaX")
        and region.get("PhysicalDeltaY")
    }
    if len(regions) == 1:
        return regions.pop()
    high, wide = tags.get("PixelAspectRatio") or (1, 1)
    return (high / wide if high and wide else 1.0), 1.0


def _check_layout(tags: Any, total: int) -> None:
    """Refuse a file whose frames are not each one slice."""
    kinds = tags.get("ImageType") or ()
    if "MOSAIC" in kinds or "VFRAME" in kinds:
        raise Fault(
            "it is a mosaic, with all its slices side by side in one picture. Convert the series to "
            "NIfTI with dcm2niix, and open that."
        )
    if total > 1 and "TotalPixelMatrixColumns" in tags:
        raise Fault(
            "its frames are tiles of a slide. Read it with a function of your own, as load=."
        )
    for name in _VECTORS if total > 1 else ():
        if len(np.unique(tags.get(name) or 0)) > 1:
            raise Fault(
                f"its frames are not one stack of slices, as they differ in their {name}. Read it "
                "with a function of your own, as load=."
            )
