"""The Picture, an image whose decoding, cropping and conversion are put off, and then done at once.

Steps on images only note what is to be done. A collator then writes each picture straight into its
batch. Any other reader, such as a map, gets ``Picture.value()``, which has the same pixels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import simplejpeg
from PIL import Image

from packhorse.media.levels import BYTES, Levels
from packhorse.media.resample import resample
from packhorse.sources.columns import Columns
from packhorse.sources.visit import Visit, spread
from packhorse.util.arrays import GREYS, Array, RawImage, is_mask, is_plain_image, read_only

Size = tuple[int, int]
"""A width and a height."""
Box = tuple[float, float, float, float]
_CHANNELS = {"RGB": 3, "RGBA": 4}
TURNS = {2: "x", 3: "xy", 4: "y", 5: "t", 6: "tx", 7: "txy", 8: "ty"}
"""For each EXIF orientation: whether the stored image is transposed, and then mirrored in x or y."""


class Viewport(NamedTuple):
    """How one image is made from another: its part ``box`` is resized to ``size``, and may be flipped.

    That lies at ``corner`` on a ``canvas``, whose borders are black, or in a mask have ``border``.
    """

    box: Box
    size: Size
    flip: bool
    canvas: Size
    corner: Size = (0, 0)
    border: int = 0


class Decoded(NamedTuple):
    """The flat bytes of an image as it was stored, at one ``shrink``-th of its size."""

    pixels: Array
    size: Size
    shrink: int = 1
    orientation: int = 1


def decode_jpeg(
    data: bytes | Array, mode: str, size: Size, orientation: int, spare: float
) -> Decoded | None:
    """Decode a JPEG at a half, a quarter or an eighth, if it is so many times larger than needed.

    A file with any flaw gives None, and is left to Pillow, which forgives it or names it.
    """
    shrink = next((each for each in (8, 4, 2) if each <= spare), 1)
    width, height = (-(-side // shrink) for side in size)
    colours = "RGB" if mode == "RGB" else "GRAY"
    try:
        pixels = simplejpeg.decode_jpeg(
            data, colours, min_width=width, min_height=height, strict=True
        )
    except ValueError:
        return None
    if pixels.shape[:2] != (height, width):
        return None
    return Decoded(read_only(pixels.reshape(-1)), (width, height), shrink, orientation)


class Picture(msgspec.Struct, frozen=True, eq=False):
    """An upright image of a known mode and size, with what is yet to be done to it.

    ``load`` gives it as Pillow has it. ``quick``, if any, is told how many times smaller it may be,
    and gives its bytes faster, or None.
    """

    mode: str
    loaded_size: Size
    load: Callable[[], Image.Image]
    quick: Callable[[float], Decoded | None] | None = None
    viewport: Viewport | None = None
    levels: Levels | None = None
    """The normalising that is asked for, after which a row holds an array."""

    @classmethod
    def of(cls, value: Any) -> "Picture | None":
        """Return an image in any of its forms as a picture, or None for another value."""
        if type(value) is Picture:
            return value
        if type(value) is RawImage:
            size = value.width, value.height
            if value.jpeg:
                quick = partial(decode_jpeg, value.pixels, value.mode, size, 1)
                return cls(value.mode, size, value.to_pillow, quick)
            return cls(value.mode, size, value.to_pillow, lambda _: Decoded(value.pixels, size))
        return cls(value.mode, value.size, lambda: value) if is_plain_image(value) else None

    @property
    def size(self) -> Size:
        """The size that it will have."""
        return self.loaded_size if self.viewport is None else self.viewport.canvas

    @property
    def is_mask(self) -> bool:
        """Whether its pixels are class ids."""
        return self.mode in ("P", "I")

    @property
    def channels(self) -> int:
        """The number of its channels."""
        return _CHANNELS.get(self.mode, 1)

    def with_viewport(self, viewport: Viewport) -> "Picture":
        """Return the picture in a viewport. One that it has already is applied first."""
        if self.viewport is None:
            return Picture(self.mode, self.loaded_size, self.load, self.quick, viewport)
        return Picture(self.mode, self.size, self.image, None, viewport)

    def value(self) -> Any:
        """Return what a row holds: a Pillow image, or once it is normalised, an array of floats."""
        if self.levels is None:
            return self.image()
        out = np.empty((self.channels, *self.size[::-1]), np.float32)
        self.write(out, self.levels)
        return out

    def image(self) -> Image.Image:
        """Return the picture in its viewport, as a Pillow image."""
        viewport = self.viewport
        if viewport is None:
            return self.load()
        if self.mode in ("RGB", "L"):
            planes = np.empty((self.channels, *self.size[::-1]), np.uint8)
            self.write(planes, BYTES)
            return Image.merge(self.mode, list(map(Image.fromarray, planes)))
        smooth = Image.Resampling.NEAREST if self.is_mask else Image.Resampling.BILINEAR
        image = self.load().resize(viewport.size, smooth, viewport.box)
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if viewport.flip else image
        if viewport.canvas == viewport.size:
            return image
        wide = is_mask(image) and (image.mode == "I" or not 0 <= viewport.border <= 255)
        canvas = Image.new(
            "I" if wide else image.mode, viewport.canvas, viewport.border * self.is_mask
        )
        if canvas.mode == "P":
            canvas.putpalette(GREYS)
        canvas.paste(image.convert("L") if wide and image.mode == "P" else image, viewport.corner)
        return canvas

    def write(self, out: Array, levels: Levels) -> None:
        """Write the picture into an array of channels by height by width, or a mask's two axes."""
        viewport = self.viewport
        if self.is_mask:
            out[:] = np.asarray(self.image())
        elif self.mode == "F":
            out[:] = levels.of_floats(np.asarray(self.image())[None])
        elif viewport is None:
            self._resample(out, levels, (0.0, 0.0, *map(float, self.size)), False, 1.0)  # type: ignore[arg-type]
        elif self.mode == "RGBA":  # Its colours must be weighed by their opacity.
            Picture(self.mode, self.size, self.image).write(out, levels)
        else:
            (left, top, right, bottom), (width, height) = viewport.box, viewport.size
            spare = min((right - left) / width, (bottom - top) / height)
            if viewport.canvas == viewport.size:
                return self._resample(out, levels, viewport.box, viewport.flip, spare)
            part, (x, y) = np.empty((self.channels, height, width), out.dtype), viewport.corner
            self._resample(part, levels, viewport.box, viewport.flip, spare)
            out[:] = levels.of_floats(np.zeros((self.channels, 1, 1), np.float32))
            out[:, y : y + height, x : x + width] = part
        return None

    def _resample(self, out: Array, levels: Levels, box: Box, flip: bool, spare: float) -> None:
        """Decode the bytes, and resample a box of them. It is ``spare`` times the size of ``out``."""
        decoded = None if self.quick is None else self.quick(spare)
        if decoded is None:
            image = self.load()
            decoded = Decoded(np.frombuffer(image.tobytes(), np.uint8), image.size)
        pixels, (width, height), shrink, orientation = decoded
        origin, across, down = 0, self.channels, self.channels * width
        if shrink > 1 or orientation > 1:
            turns, x, y = TURNS.get(orientation, ""), 0.0, 0.0
            if "t" in turns:
                width, height, across, down = height, width, down, across
            # The last pixel of a shrunken row reaches past the image, and a mirror makes it the first.
            if "x" in turns:
                origin, across = (width - 1) * across, -across
                x = width - self.loaded_size[0] / shrink
            if "y" in turns:
                origin, down = origin + (height - 1) * down, -down
                y = height - self.loaded_size[1] / shrink
            box = box[0] / shrink + x, box[1] / shrink + y, box[2] / shrink + x, box[3] / shrink + y
        layout = width, height, origin, across, down
        table = levels.table(self.channels)
        if out.itemsize == 2:  # Numba has no half floats, and only copies their bits.
            table, out = table.view(np.int16), out.view(np.int16)
        resample(pixels, layout, box, flip, table, out)


def is_put_off(value: Any) -> bool:
    """Return whether a value is an image in a form that only a ``deferred`` visit gets."""
    return type(value) is Picture or type(value) is RawImage


def finished(columns: Columns, visit: Visit) -> Columns:
    """Return some columns with each image that was put off as the value that a row holds."""
    done = dict(columns)
    for name, column in columns.items():
        if isinstance(column, list) and not {Picture, RawImage}.isdisjoint(map(type, column)):
            done[name] = spread(visit, row_value, column)
    return done


def row_value(value: Any) -> Any:
    """Return an image that was put off as the value that a row holds, and any other value as it is."""
    return Picture.of(value).value() if is_put_off(value) else value  # type: ignore[union-attr]
