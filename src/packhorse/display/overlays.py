"""An image as a small picture with its mask or its boxes drawn on it."""

from collections.abc import Collection, Sequence

import numpy as np
from PIL import Image

from packhorse.display import thumbnails
from packhorse.display.markup import escape
from packhorse.display.values import clip_text
from packhorse.util.arrays import Array

_MOST_BOXES, _MOST_NAMES = 300, 30


def with_mask(image: Image.Image, ids: Array, clear: Collection[int], alt: str, side: int) -> str:
    """Return an ``img`` tag with a colour for each class, 0 darkened, and the ids ``clear`` as is."""
    small = thumbnails.scaled(image, side).convert("RGB")
    mask = Image.fromarray(ids.astype(np.int32)).resize(small.size, Image.Resampling.NEAREST)
    ids = np.asarray(mask)
    cover = np.where(np.isin(ids, list(clear)), 0, np.where(ids == 0, 0.65, 0.55))[..., None]
    colours = thumbnails.colours_of(ids - 1) * (ids != 0)[..., None]
    pixels = np.rint(np.asarray(small) * (1 - cover) + colours * cover).astype(np.uint8)
    return thumbnails.tag_of(Image.fromarray(pixels), alt)


def with_boxes(
    image: Image.Image, boxes: Array, ids: Array, names: Sequence[str], alt: str, side: int
) -> str:
    """Return an ``svg`` tag with each box in the colour of its class, and under its name if any."""
    small = thumbnails.scaled(image, side)
    (width, height), letter = small.size, max(9, side // 17)
    corners = np.nan_to_num(boxes[:_MOST_BOXES]) * np.tile(np.divide(small.size, image.size), 2)
    frames, words = [], []
    for at, (left, top, right, bottom) in enumerate(corners.tolist()):
        colour = "#" + bytes(thumbnails.colours_of(ids[at]).astype(np.uint8)).hex()
        frames.append(
            f'<path d="M{left:.1f} {top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}z" stroke="{colour}"/>'
        )
        if at < min(len(names), _MOST_NAMES):
            name = clip_text(names[at], 24, 1)
            x = max(2, min(left + 4, width - 0.6 * letter * len(name)))
            y = min(max(top, 0) + letter, height - 3)
            words.append(f'<text x="{x:.1f}" y="{y:.1f}" fill="{colour}">{escape(name)}</text>')
    return (
        f'<svg class="boxes" role="img" aria-label="{escape(alt)}" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}"><image width="{width}" height="{height}" '
        f'href="{thumbnails.url_of(small, photo=small.mode == "RGB")}"/>'
        f'<g fill="none" stroke-width="{side / 110:.1f}">{"".join(frames)}</g>'
        f'<g font-family="sans-serif" font-size="{letter}" font-weight="600" stroke="#000" '
        f'stroke-width="{letter / 5:.1f}" stroke-linejoin="round" paint-order="stroke">'
        f"{''.join(words)}</g></svg>"
    )
