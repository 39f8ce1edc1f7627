"""A 2D DICOM file, such as an X-ray, as a Pillow image in which white is what a viewer shows white."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal, TypeAlias

import numpy as np
from PIL import Image

from packhorse import limits
from packhorse.errors import DataError, Fault, is_rows_fault
from packhorse.formats import dicom
from packhorse.messages import count
from packhorse.util.arrays import Array

GreyWindow: TypeAlias = Literal["file"] | tuple[float, float] | None
_RESCALE, _VOI = "PixelValueTransformationSequence", "FrameVOILUTSequence"


@contextmanager
def _without_values() -> Iterator[None]:
    """Replace pydicom's errors, which quote whatever they meet, such as a patient's name."""
    try:
        with dicom.quietly():
            yield
    except Fault as fault:
        raise DataError(str(fault)) from None
    except Exception as error:
        if isinstance(error, DataError) or not is_rows_fault(error):
            raise
        raise ValueError("it is DICOM that is truncated or damaged, or has no image") from None


def dicom_size(stream: IO[bytes]) -> tuple[int, int]:
    """Return the width and the height of a file's image, from its header alone."""
    with _without_values():
        tags = dicom.parse(stream, stop_before_pixels=True)
        return int(tags.Columns), int(tags.Rows)


def open_dicom(
    stream: IO[bytes], page: int | None, window: GreyWindow, is_mask: bool
) -> Image.Image:
    """Decode one frame: to floats from 0 to 1 if it is grey, to RGB, or to a mask's stored numbers."""
    with _without_values():
        file = dicom.read_whole(stream)
        _check(file, page)
        pixels = dicom.import_pydicom().pixels.pixel_array(file, index=page or 0)
        if is_mask and pixels.ndim == 2:
            return Image.fromarray(pixels.astype(np.float32 if pixels.dtype.kind == "f" else "i4"))
        photometric, bits = file.PhotometricInterpretation, file.get("BitsStored") or 32
        if photometric == "PALETTE COLOR":
            pixels = dicom.look_up(pixels, file, "palette")
            bits = (
                16
                if pixels.itemsize > 1 and file.RedPaletteColorLookupTableDescriptor[2] > 8
                else 8
            )
        if pixels.ndim == 3:
            if window not in (None, "file"):
                raise Fault("it is in colour, and window= is for greys. Leave that out.")
            return Image.fromarray(np.rint(pixels * (255 / (2**bits - 1))).astype(np.uint8))
        padding = _padding(file, pixels)
        greys = _greys(file, page or 0, pixels, ~padding, window)
        # An X-ray that has both marks says the same thing twice.
        if photometric == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE":
            greys = 1 - greys
        return Image.fromarray(np.where(padding, 0, greys).astype(np.float32))


def _check(file: Any, page: int | None) -> None:
    """Refuse a file that is not one picture, is too large, or can't be decoded here."""
    frames, limit = int(file.get("NumberOfFrames") or 1), limits.IMAGE_PIXELS
    if page is None and frames > 1:
        raise Fault(
            f"the DICOM file has {frames:,} frames, and a row holds one image. Choose one, as with "
            "page=0, or open it with ph.volumes(paths)."
        )
    if (page or 0) >= frames:
        raise Fault(f"page={page} counts from 0, and the file has {count(frames, 'frame')}.")
    if file.Rows * file.Columns > limit.value:
        raise Fault(f"the image has {file.Rows * file.Columns:,} pixels. {limit.remedy}")
    if (syntax := file.file_meta.TransferSyntaxUID).is_compressed:
        dicom.check_decoder(syntax)


def _padding(file: Any, pixels: Array) -> Array:
    """Return which pixels the file declares to be no part of the image."""
    padding = ~np.isfinite(pixels)
    if isinstance(value := file.get("PixelPaddingValue"), int):
        ends = np.array([value, file.get("PixelPaddingRangeLimit", value)])
        # Writers often store the padding of signed pixels as unsigned.
        low, high = sorted(ends.astype(np.int16) if pixels.dtype.kind == "i" else ends)
        padding |= (low <= pixels) & (pixels <= high)
    return padding


def _greys(file: Any, frame: int, pixels: Array, shown: Array, window: GreyWindow) -> Array:
    """Rescale stored numbers, and bring them to the range from 0 to 1."""
    if has_table := bool(file.get("ModalityLUTSequence")):
        values, slope, intercept = dicom.look_up(pixels, file, "modality").astype(float), 1.0, 0.0
    else:
        slope = float(dicom.frame_tag(file, frame, "RescaleSlope", _RESCALE) or 1)
        intercept = float(dicom.frame_tag(file, frame, "RescaleIntercept", _RESCALE) or 0)
        values = pixels * slope + intercept
    if window == "file":
        return _as_viewed(file, frame, values)
    if window is not None:
        low, high = window
    elif file.get("BitsStored", 32) <= 8 and pixels.dtype.kind == "u" and not has_table:
        low, high = sorted([intercept, intercept + slope * (2**file.BitsStored - 1)])
    else:
        low, high = (
            values.min(where=shown, initial=np.inf),
            values.max(where=shown, initial=-np.inf),
        )
    return np.clip((values - low) / (high - low), 0, 1) if high > low else np.zeros(values.shape)


def _as_viewed(file: Any, frame: int, values: Array) -> Array:
    """Apply the file's first VOI table, or else its first window, as DICOM's part 3 has it."""
    if tables := file.get("VOILUTSequence"):
        looked_up = dicom.import_pydicom().pixels.apply_voi(np.rint(values).astype(np.int64), file)
        return np.asarray(np.clip(looked_up / (2 ** tables[0].LUTDescriptor[2] - 1), 0, 1))
    centre, width, kind = (
        dicom.frame_tag(file, frame, name, _VOI)
        for name in ("WindowCenter", "WindowWidth", "VOILUTFunction")
    )
    if centre is None or width is None or not np.ravel(width)[0] > 0:
        raise Fault(
            'it has no window, which window="file" asks for. Leave that out, or give the values '
            "that are to be black and white, as in window=(0, 4095)."
        )
    centre, width = float(np.ravel(centre)[0]), float(np.ravel(width)[0])
    if kind == "SIGMOID":
        return np.asarray((1 + np.tanh(2 * (values - centre) / width)) / 2)
    if kind != "LINEAR_EXACT" and width > 1:
        centre, width = centre - 0.5, width - 1
    return np.asarray(np.clip((values - centre) / width + 0.5, 0, 1))
