"""Converting the numbers in an image file to what they stand for: brightness, or class ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from packhorse.errors import DataError
from packhorse.sources.pillow_internals import stated_maximum
from packhorse.util.arrays import Array, mask_of

_BITS, _PHOTOMETRIC, _SAMPLES, _SAMPLE_FORMAT = 258, 262, 277, 339
_DIM = 0.25
"""A 16-bit image that stays below this share of white has 14 bits or fewer."""
_BY_YOURSELF = "read its path from a table, and decode it in a .map() of your own"


@dataclass(frozen=True)
class PixelFormat:
    """What a file states of its numbers, and Pillow forgets as it loads them.

    ``top`` is the largest that it can hold, if it says so. With ``negative``, 0 is white.
    """

    top: int | None
    signed: bool
    negative: bool

    @classmethod
    def of(cls, image: Any) -> "PixelFormat":
        """Read the format of an image that is not yet loaded."""
        if image.format == "TIFF":
            tags, bands = image.tag_v2, len(image.getbands())
            if tags.get(_SAMPLES, 1) > bands and image.mode != "L":
                raise DataError(
                    f"the TIFF has {tags[_SAMPLES]} channels, of which only {bands} can be read. "
                    f"Save it without the others, or {_BY_YOURSELF}."
                )
            signed = tags.get(_SAMPLE_FORMAT, (1,))[0] == 2
            return cls(2 ** tags.get(_BITS, (1,))[0] - 1, signed, tags.get(_PHOTOMETRIC) == 0)
        return cls(stated_maximum(image), False, False)

    def numbers(self, image: Image.Image) -> Array:
        """Return the pixels of a grey image, with the sign that Pillow may have mistaken."""
        values = np.asarray(image)
        if self.signed and image.mode == "L":
            return values.view(np.int8)
        unsigned = image.mode == "I" and self.top == 2**32 - 1 and not self.signed
        return values.view(np.uint32) if unsigned else values


def convert_mode(image: Image.Image, mode: str, stored: PixelFormat) -> Image.Image:
    """Convert an image to a mode, scaling deep images and putting transparent ones on white.

    Pillow's own conversion would clip the former, and show what lies under transparency.
    """
    if image.mode == "F" or image.mode.startswith("I") or (stored.signed and image.mode == "L"):
        numbers = stored.numbers(image)
        clear = numbers == image.info.get("transparency", np.nan)
        values = numbers.astype(np.float32)
        if image.mode != "F":
            white = min(stored.top or 65535, 65535) if image.format == "TIFF" else 65535
            values = (white - values if stored.negative else values) / np.float32(white)
        if mode == "F":
            return Image.fromarray(np.where(clear, np.float32(1), values))
        if not 0 <= values.min() <= values.max() <= 1:
            raise DataError(
                f'the image has values that mode="{mode}" would clip: it holds 16-bit integers, or '
                'floats from 0 to 1. Pass mode="F" to keep them.'
            )
        unstated = image.mode != "F" and (stored.top or 65535) >= 65535
        if unstated and values.max() < _DIM and (numbers.astype(np.int32) % 257).any():
            raise DataError(
                f'the image goes up to {numbers.max():,} of 65,535, so mode="{mode}" would leave at '
                f'most {round(values.max() * 255) + 1} of its greys. Pass mode="F" to keep them all.'
            )
        image = Image.fromarray(np.rint(values * 255).astype(np.uint8))
        if clear.any():
            image.putalpha(Image.fromarray(np.where(clear, 0, 255).astype(np.uint8)))
    elif (stored.top or 0) >= 65535 and (mode == "F" or _is_dim(image)):
        loss = 'mode="F" stands for them all' if mode == "F" else "it hardly uses those"
        raise DataError(
            "the image has 16 bits in each of several channels. Only the upper 8 can be read, and "
            f"{loss}. Save it as grey or with 8 bits, or {_BY_YOURSELF}."
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if mode != "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    elif image.mode not in ("RGB", "L"):
        image = image.convert("RGB")
    if mode == "F":
        return Image.fromarray(np.asarray(image.convert("F")) / np.float32(255))
    return image if image.mode == mode else image.convert(mode)


def _is_dim(image: Image.Image) -> bool:
    return image.mode.startswith("RGB") and np.asarray(image)[..., :3].max() < 256 * _DIM


def to_class_ids(image: Image.Image, stored: PixelFormat) -> Image.Image:
    """Return a mask's palette indices, or its greys as stored, in mode "P", or "I" if need be."""
    if image.format in ("JPEG", "MPO"):
        raise DataError(
            'JPEG changes values along edges, so it can\'t hold class ids. Pass mode="L", and apply '
            "a threshold in a .map()."
        )
    ids = stored.numbers(image)
    if ids.ndim == 3:
        colours = ids[..., : 1 if image.mode in ("LA", "PA") else 3]
        if (stored.top or 0) > 255 or (colours != ids[..., :1]).any():
            raise DataError(
                'mode="P" takes class ids from a palette or a grey image, and this one is '
                f'{image.mode}. Pass mode="RGB", and look up each colour\'s class in a .map().'
            )
        ids = ids[..., 0]
    if image.mode == "1":
        ids = ids != stored.negative
    elif image.mode == "L" or image.format == "PPM":
        # Pillow stretches these to the whole range of their mode.
        white = 65535 if image.mode == "I" else 255
        ids = white - ids if stored.negative else ids
        if stored.top not in (None, white) and image.mode != "F":
            ids = np.rint(ids * (stored.top / white))
    whole = ids.dtype.kind != "f" or (ids == np.rint(ids)).all()
    if not whole or not -(2**31) <= float(ids.min()) <= float(ids.max()) < 2**31:
        raise DataError('class ids must be whole numbers that fit int32. Pass mode="F" for others.')
    mask: Image.Image = mask_of(ids)
    return mask
