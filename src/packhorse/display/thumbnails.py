"""Images, scans and sound as small pictures that need no file."""

import base64
import io
import math
from typing import Any

import numpy as np
from PIL import Image

from packhorse.display.markup import escape
from packhorse.display.values import on_host
from packhorse.util.arrays import Array

SIDE = 320
"""Twice the size at which a report shows them, for dense screens."""
_LEAST_SIDE = 8
_COLOURS = np.array(
    [(230, 159, 0), (86, 180, 233), (0, 200, 130), (240, 228, 66), (255, 80, 60), (220, 120, 220)]
)
_WAVE = 160


def url_of(image: Image.Image, *, photo: bool = False) -> str:
    """Return an image as a URL that holds it."""
    buffer, kind = io.BytesIO(), "jpeg" if photo else "png"
    # Only the pixels: a photo's own tags may say where it was taken.
    Image.frombytes(image.mode, image.size, image.tobytes()).save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def tag_of(image: Image.Image, alt: str, *, photo: bool = False) -> str:
    """Return an ``img`` tag of an image as it is."""
    size = f'width="{image.width}" height="{image.height}"'
    return f'<img alt="{escape(alt)}" {size} src="{url_of(image, photo=photo)}">'


def colours_of(numbers: Any) -> Array:
    """Return a colour for each number from 0. After a few, hues go round by the golden angle."""
    numbers = np.asarray(numbers, np.int64)
    hues = 2 * np.pi * (numbers[..., None] * 0.381966 - np.arange(3) / 3)
    first = (numbers < len(_COLOURS))[..., None]
    return np.asarray(np.where(first, _COLOURS[numbers % len(_COLOURS)], 150 + 105 * np.cos(hues)))


def _fit_size(width: float, height: float, side: int = SIDE) -> tuple[int, int]:
    scale = side / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def of_image(image: Image.Image, alt: str, side: int = SIDE) -> str:
    """Return an ``img`` tag of a Pillow image in any mode."""
    made = scaled(image, side)
    return tag_of(made, alt, photo=max(image.size) >= side // 3 and made.mode == "RGB")


def scaled(image: Image.Image, side: int) -> Image.Image:
    """Return an image of any mode in RGB or RGBA, with a longer side of some length."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(_to_bytes(np.asarray(image)))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    small = max(image.size) < side // 3
    how = Image.Resampling.NEAREST if small else Image.Resampling.LANCZOS
    return image.resize(_fit_size(*image.size, side), how)


def _to_bytes(values: Array) -> Array:
    """Scale numbers to bytes, over their own range but for the outermost."""
    if values.dtype == np.uint8 and values.max() > 32:
        return values
    values = np.abs(values) if values.dtype.kind == "c" else values.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [0.5, 99.5]) if len(finite) else (0, 0)
    if low == high and len(finite):
        low, high = finite.min(), finite.max()
    shares = np.nan_to_num((values - low) / ((high - low) or 1))
    return np.asarray(255 * shares.clip(0, 1)).astype(np.uint8)


def of_array(array: Any, alt: str, side: int = SIDE) -> str:
    """Return an ``img`` tag of an array or a tensor that can be an image; else nothing.

    Its channels may come first or last.

    Of any further axis, such as a scan's, the middle is taken.
    """
    if array.ndim < 2 or not math.prod(array.shape):
        return ""
    last = array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.shape[0] > 4
    if not last:
        while array.ndim > 3 and array.shape[0] <= 4 and array.shape[-3] != 3:
            array = array[0]
        if array.ndim == 3 and min(array.shape) >= 2 * _LEAST_SIDE:
            array = array[:, :, array.shape[2] // 2]
        while array.ndim > 2 and array.shape[:-2] not in ((3,), (4,)):
            array = array[array.shape[0] // 2]
    sides = array.shape[:2] if last else array.shape[-2:]
    if min(sides) < _LEAST_SIDE:
        return ""
    every = slice(None, None, max(1, max(sides) // (2 * side)))
    pixels = on_host(array[every, every] if last else array[..., every, every])
    if pixels.dtype.kind not in "biuf":
        return ""
    pixels = pixels if last or pixels.ndim < 3 else np.moveaxis(pixels, 0, 2)
    return of_image(image_of(pixels), alt, side)


def image_of(pixels: Array) -> Image.Image:
    """Return numbers, with any channels last, as an image that spans their range."""
    if pixels.ndim == 3:  # A fourth channel need not be transparency, so it is left out.
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3]
    return Image.fromarray(np.ascontiguousarray(_to_bytes(pixels)))


def plane_of(shape: tuple[int, ...], mask: Array | None) -> int:
    """Choose the slice of a volume that shows most of its mask, or else the middle one."""
    marked = np.zeros(1) if mask is None else (mask > 0).reshape(-1, shape[-1]).sum(axis=0)
    return int(marked.argmax()) if marked.any() else shape[-1] // 2


def of_slice(values: Array, mask: Array | None, aspect: float, alt: str) -> str:
    """Return an ``img`` tag of a slice, its first axis across and its second upwards.

    Each label of the mask has a colour.
    """
    size = _fit_size(values.shape[0], values.shape[1] * aspect)
    grey = Image.fromarray(np.ascontiguousarray(np.rot90(_to_bytes(values))))
    grey = grey.resize(size, Image.Resampling.BILINEAR)
    if mask is None:
        return tag_of(grey, alt)
    labels = Image.fromarray(np.ascontiguousarray(np.rot90(mask)).astype(np.int32))
    ids = np.asarray(labels.resize(size, Image.Resampling.NEAREST))
    edge = np.zeros(ids.shape, bool)
    for shift, axis in ((1, 0), (-1, 0), (1, 1), (-1, 1)):
        edge |= ids != np.roll(ids, shift, axis)
    cover = np.where(ids > 0, np.where(edge, 1.0, 0.4), 0.0)[..., None]
    pixels = np.asarray(grey)[..., None] * (1 - cover) + _COLOURS[(ids - 1) % len(_COLOURS)] * cover
    return tag_of(Image.fromarray(pixels.astype(np.uint8)), alt)


def of_sound(samples: Array) -> str:
    """Draw the outline of a wave in SVG, scaled to its peak."""
    heights = np.nan_to_num(np.abs(samples.reshape(len(samples), -1)).max(axis=1))
    heights = np.maximum.reduceat(heights, np.arange(_WAVE) * len(heights) // _WAVE)
    heights = 0.3 + 19 * heights / (heights.max() or 1)
    path = "".join(f"M{x} {20 - height:.1f}v{2 * height:.1f}" for x, height in enumerate(heights))
    return (
        f'<svg class="wave" viewBox="0 0 {_WAVE} 40" preserveAspectRatio="none" role="img" '
        f'aria-label="The outline of the sound"><path d="{path}"/></svg>'
    )
