"""Turning the raw images of a table into JPEG, for a store that would not fit in memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.store.layout import single
from packhorse.store.values import IMAGE, raw_images
from packhorse.util.arrays import JPEG, RawImage

_LONGEST_SIDE = 65_500


@dataclass(frozen=True)
class JpegEncoder:
    """Encodes the RGB and grey images of some columns. Those of any other mode stay lossless."""

    columns: tuple[str, ...]
    quality: int

    def __call__(self, table: pa.Table, each: Callable[..., Iterable[Any]] = map) -> pa.Table:
        """Return the table with its images encoded, by a function like ``map``."""
        for at, field in enumerate(table.schema):
            if field.name in self.columns and field.type == IMAGE and len(table):
                images = raw_images(single(table[at]), np.arange(len(table)))
                table = table.set_column(at, field, pa.array(each(self._encoded, images), IMAGE))
        return table

    def _encoded(self, image: RawImage) -> tuple[str, int, int, bytes]:
        import simplejpeg

        size = image.width, image.height
        if (
            image.jpeg
            or image.mode not in ("RGB", "L")
            or not min(size)
            or max(size) > _LONGEST_SIDE
        ):
            return image.mode + JPEG * image.jpeg, *size, image.pixels.tobytes()
        pixels = image.pixels.reshape(image.height, image.width, -1)
        colours, sampling = ("RGB", "420") if image.mode == "RGB" else ("GRAY", "Gray")
        data = simplejpeg.encode_jpeg(pixels, self.quality, colours, sampling)
        return image.mode + JPEG, *size, data
