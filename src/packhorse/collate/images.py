"""Pillow images as one array: float32, batch by channels by height by width, from 0 to 1.

Masks of class ids become int64, batch by height by width.
"""

from functools import partial
from typing import Any

import numpy as np

from packhorse.collate.batch import map_leaves
from packhorse.errors import DataError
from packhorse.sources.steps import Place
from packhorse.util.arrays import PLAIN_MODES, as_numpy, is_array, is_mask


def stack_images(values: Any, place: Place) -> Any:
    """Stack each list of images in a batch."""
    return map_leaves(partial(_stacked, place), values, lists=False)


def stack_alike(images: list[Any]) -> Any:
    """Stack some samples' images if they are arrays of one shape, and else return them as they are."""
    alike = all(map(is_array, images)) and len({tuple(image.shape) for image in images}) == 1
    return np.stack(list(map(as_numpy, images))) if alike else images or np.empty(0, np.float32)


def _stacked(place: Place, images: Any) -> Any:
    if not isinstance(images, list) or not all(hasattr(image, "getbands") for image in images):
        return images
    first = images[0]
    ids = is_mask(first)
    channels = () if ids else (len(first.getbands()),)
    out = np.empty((len(images), *channels, *first.size[::-1]), np.int64 if ids else np.float32)
    for row, image in enumerate(images):
        if image.size != first.size:
            raise DataError(
                f"{place(row)}: the image is {image.height} high and {image.width} wide, and another "
                f"is {first.height} by {first.width}. Pass size= where the images are read, or "
                "resize them in a .map()."
            )
        if ids and is_mask(image):
            out[row] = np.asarray(image)
            continue
        if ids or image.mode != first.mode or image.mode not in PLAIN_MODES:
            raise DataError(
                f'{place(row)}: a map has left the image in mode "{image.mode}". Give all one of '
                f'the modes {", ".join(PLAIN_MODES)}; read masks with mode="P".'
            )
        pixels = np.atleast_3d(image).transpose(2, 0, 1)
        np.divide(pixels, np.float32(1 if image.mode == "F" else 255), out=out[row])
    return out
