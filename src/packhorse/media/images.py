"""Images: upright, in one mode, and of one size if that is asked for."""

import os
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from packhorse import limits
from packhorse.errors import DataError
from packhorse.media.decoder import Decoder

if TYPE_CHECKING:
    from packhorse.store.manifest import About

FITS = ("crop", "pad", "stretch")
# Pillow would also hand a file to Ghostscript, if its first bytes asked for that.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF")
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


@dataclass(frozen=True)
class Images(Decoder):
    """``shape`` is a height and a width."""

    mode: str
    shape: tuple[int, int] | None
    fit: str

    noun = "image"

    def decode(self, stream: IO[bytes]) -> Image.Image:
        return self._prepared(_identified(stream))

    def adopt(self, value: Any) -> Image.Image | None:
        return self._prepared(value, draft=False).copy() if isinstance(value, Image.Image) else None

    def _prepared(self, image: Image.Image, draft: bool = True) -> Image.Image:
        if image.format == "TIFF":  # Pillow turns these itself, as it loads them.
            image.load()
        orientation = image.getexif().get(_ORIENTATION, 1)
        size = None
        if self.shape is not None:
            size = self.shape if orientation in _SIDEWAYS else self.shape[::-1]
            if draft:  # A JPEG is decoded at a half, a quarter or an eighth, if that is enough.
                image.draft(None, self._scaled(image.size, size))
        image.load()
        image = _in_mode(image, self.mode)
        if size is not None:
            image = self._resized(image, size)
        image = image.transpose(_TURNS[orientation]) if orientation in _TURNS else image
        if self.shape is not None and image.size != self.shape[::-1]:
            height, width = self.shape
            image, picture = Image.new(image.mode, (width, height)), image
            image.paste(picture, ((width - picture.width) // 2, (height - picture.height) // 2))
        # A plain image, with no file behind it and no tag that would have it turned again.
        plain = image.copy() if type(image) is not Image.Image else image
        plain.info = {}
        return plain

    def _scaled(self, have: tuple[int, int], size: tuple[int, int]) -> tuple[int, int]:
        """The size of the whole image once it is scaled to fit."""
        if self.fit == "stretch":
            return size
        scale = (max if self.fit == "crop" else min)(size[0] / have[0], size[1] / have[1])
        return max(1, round(have[0] * scale)), max(1, round(have[1] * scale))

    def _resized(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        smooth = Image.Resampling.BILINEAR
        if self.fit == "crop":
            scale = min(image.width / size[0], image.height / size[1])
            left = max(0.0, (image.width - size[0] * scale) / 2)
            top = max(0.0, (image.height - size[1] * scale) / 2)
            return image.resize(size, smooth, (left, top, image.width - left, image.height - top))
        return image.resize(self._scaled(image.size, size), smooth)

    def about(self, about: "About") -> "About":
        return about.changed(images=True)

    def size(self) -> int:
        return 4 << 20 if self.shape is None else 4 * self.shape[0] * self.shape[1]


def _identified(stream: IO[bytes]) -> Image.Image:
    limit = limits.IMAGE_PIXELS
    if limit.variable in os.environ:  # Unlike a script's setting, the variable reaches workers.
        Image.MAX_IMAGE_PIXELS = limit.value / 2  # type: ignore[assignment]  # It refuses at twice.
    try:
        return Image.open(stream, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} {limit.remedy}") from None
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None


def upright_size(stream: IO[bytes]) -> tuple[int, int]:
    """The height and the width that a file's image will have, from its header alone."""
    image = _identified(stream)
    # A PNG's own method would decode it, and a TIFF's size is turned already.
    sideways = image.format != "TIFF" and Image.Image.getexif(image).get(_ORIENTATION) in _SIDEWAYS
    return image.size if sideways else image.size[::-1]


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Pillow's own conversion would clip deep images, and show what lies under transparency."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image, np.float32)
        clear = values == image.info.get("transparency", np.nan)
        values = values if image.mode == "F" else values / np.float32(65535)
        if mode == "F":
            return Image.fromarray(np.where(clear, np.float32(1), values))
        if not 0 <= values.min() <= values.max() <= 1:
            raise DataError(
                f'the image has values that mode="{mode}" would clip: it holds 16-bit integers, or '
                'floats from 0 to 1. Pass mode="F" to keep them.'
            )
        image = Image.fromarray(np.rint(values * 255).astype(np.uint8))
        if clear.any():
            image.putalpha(Image.fromarray(np.where(clear, 0, 255).astype(np.uint8)))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if mode != "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    elif image.mode not in ("RGB", "L"):
        image = image.convert("RGB")
    if mode == "F":
        return Image.fromarray(np.asarray(image.convert("F")) / np.float32(255))
    return image if image.mode == mode else image.convert(mode)
