"""Images as each family of models takes them: their pixels, their place in a batch, their positions."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.collate.images import stack_alike
from packhorse.errors import require
from packhorse.store.metadata import Vision
from packhorse.util.arrays import Array, Ints, as_numpy

TILES, LLAVA, QWEN, OWN = "tiles", "llava", "qwen2-vl", "own"
FAMILIES = {
    "Idefics3Processor": TILES,
    "SmolVLMProcessor": TILES,
    "LlavaProcessor": LLAVA,
    "Qwen2VLProcessor": QWEN,
    "Qwen2_5_VLProcessor": QWEN,
}


@dataclass(slots=True)
class Pixels:
    """One image as a model takes it, which fills so many ``tokens``. ``extra`` is its masks or grid."""

    values: Any
    tokens: int = 0
    extra: Any = None


@functools.lru_cache(maxsize=4)
def _processor(name: str, settings: str) -> Any:
    """Make an image processor anew from its settings, so that a store needs no model beside it."""
    transformers = require("transformers", "A batch with images")
    kind = getattr(transformers, name if "ImageProcessor" in name else "AutoImageProcessor")
    return kind.from_dict(json.loads(settings))


def pixels_of(vision: Vision, image: Any) -> Pixels:
    """Convert an upright RGB image for a model. For the user's own, it has its size already."""
    if vision.family == OWN:
        return Pixels(np.asarray(image).transpose(2, 0, 1) / np.float32(255), vision.tokens)
    processor = _processor(vision.processor, vision.settings)
    torch = getattr(processor, "backend", "") == "torchvision"
    images = [[image]] if vision.family == TILES else [image]
    found = processor(images, return_tensors="pt" if torch else "np")
    values = as_numpy(found["pixel_values"]).astype(np.float32, copy=False)
    if vision.family == QWEN:
        return Pixels(values, len(values) // vision.patch**2, as_numpy(found["image_grid_thw"])[0])
    if vision.family == LLAVA:
        height, width = (side // vision.patch for side in values.shape[2:])
        return Pixels(values[0], height * width + vision.tokens)
    masks = found.get("pixel_attention_mask")
    masks = np.ones_like(values[0, :, 0], bool) if masks is None else as_numpy(masks)[0] > 0
    return Pixels(values[0], len(values[0]) * vision.tokens, masks)


@functools.lru_cache(maxsize=4)
def dummy_pixels(vision: Vision) -> Pixels:
    """Return the cheapest image that runs the vision tower. All zeros would be taken for padding."""
    from PIL import Image

    pixels = pixels_of(vision, Image.new("RGB", (vision.size or (56, 56))[::-1], "white"))
    if vision.family != TILES:
        return pixels
    return Pixels(pixels.values[-1:], vision.tokens, pixels.extra[-1:])


def lay_out_images(family: str, rows: list[list[Pixels]]) -> dict[str, Any]:
    """Return a batch's keys for images, as new arrays, from the images of each of its rows."""
    images = [image for row in rows for image in row]
    if not images:
        return {}
    if family == OWN:
        return {"images": stack_alike([image.values for image in images])}
    if family == LLAVA:
        return {"pixel_values": np.stack([image.values for image in images])}
    if family == QWEN:
        return {
            "pixel_values": np.concatenate([image.values for image in images]),
            "image_grid_thw": np.array([image.extra for image in images], np.int64),
        }
    tiles = max(sum(len(image.values) for image in row) for row in rows)
    sides = np.max([image.values.shape[2:] for image in images], axis=0)
    values = np.zeros((len(rows), tiles, 3, *sides), np.float32)
    masks = np.zeros((len(rows), tiles, *sides), bool)
    for number, row in enumerate(rows):
        at = 0
        for image in row:
            count, height, width = image.extra.shape
            values[number, at : at + count, :, :height, :width] = image.values
            masks[number, at : at + count, :height, :width] = image.extra
            at += count
    return {"pixel_values": values, "pixel_attention_mask": masks}


def rope_positions(positions: Ints, is_image: Array, grids: Any, merge: int) -> Ints:
    """Return Qwen2-VL's positions, 4 x B x L: those of the text, and then time, height and width.

    An image's tokens share one time, and the text after it goes on from its longer side.
    """
    flat = positions.reshape(-1)
    planes = np.tile(flat, (4, 1))
    tokens, starts, taken = (
        np.flatnonzero(is_image),
        np.append(np.flatnonzero(flat == 0), len(flat)),
        0,
    )
    for _, height, width in () if grids is None else (grids // merge).tolist():
        first, size = int(tokens[taken]), height * width
        origin, end = planes[1, first], starts[starts.searchsorted(first, "right")]
        planes[1:, first : first + size] = origin + np.indices((1, height, width)).reshape(3, -1)
        planes[1:, first + size : end] -= size - max(height, width)
        taken += size
    return planes.reshape(4, *positions.shape)
