"""Any value as a cell of bounded size: text in its direction, and pictures as thumbnails."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image

from packhorse.display import markup, thumbnails
from packhorse.display.values import clip_text, on_host
from packhorse.messages import Brief, byte_size, count
from packhorse.util.arrays import is_array

PICTURES = 6
"""The most thumbnails in a cell."""
SIDE = 96
_CHARACTERS, _LINES, _NUMBERS = 300, 8, 8
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
_MOST_PIXELS = 50_000_000

_brief = Brief()
_brief.maxstring, _brief.maxlist, _brief.maxtuple, _brief.maxdict = 120, _NUMBERS, _NUMBERS, 6


def cell(value: Any) -> str:
    """Render one value of a row as HTML."""
    if isinstance(value, str):
        return markup.isolate(_short(value))
    if picture := thumbnail(value):
        return markup.Html(picture + _faint(_describe(value)))
    if is_array(value) and value.ndim:
        return markup.Html(markup.isolate(first_numbers(value)) + _faint(_describe(value)))
    if isinstance(value, bytes):
        return markup.Html(_faint(_describe(value)))
    if isinstance(value, list | tuple) and len(value):
        if all(pictures := list(map(thumbnail, value[:PICTURES]))):
            return markup.Html("".join(pictures) + _faint(count(len(value), "image")))
        if all(isinstance(each, str | dict) for each in value[:4]):  # Such as a chat's turns.
            items = "".join(markup.isolate(_short(_as_text(each))) for each in value[:4])
            return markup.Html(items + _faint(f"and {len(value) - 4:,} more") * (len(value) > 4))
    value = value.item() if is_array(value) or isinstance(value, np.generic) else value
    return markup.isolate(_short(f"{value:.7g}" if type(value) is float else _as_text(value)))


def captioned(tag: str, caption: list[str]) -> str:
    """Render a picture with some lines under it."""
    return markup.Html(tag + "".join(map(_faint, caption)))


def _as_text(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"role", "content"}:
        return f"{value['role']}: {_as_text(value['content'])}"
    return value if isinstance(value, str) else _brief.repr(value)


def _short(text: str) -> str:
    return clip_text(text, _CHARACTERS, _LINES)


def _faint(words: str) -> str:
    return f'<div class="ph-faint">{markup.escape(words)}</div>'


def shape_of(value: Any) -> str:
    """Return the sizes of an array's axes, or the length of a list, as text."""
    if is_array(value):
        return " × ".join(map(str, value.shape))
    return str(len(value)) if isinstance(value, list | tuple) else ""


def type_of(value: Any) -> str:
    """Name an array's type and any device, or else the value's class."""
    if not is_array(value):
        return type(value).__name__
    device = str(getattr(value, "device", "cpu"))
    return str(value.dtype) + f" on {device}" * (device != "cpu")


def _describe(value: Any) -> str:
    """Say what size and kind of thing an image, some bytes or an array is."""
    if isinstance(value, Image.Image):
        return f"{value.height} × {value.width} {value.mode}"
    if isinstance(value, bytes):
        return byte_size(len(value))
    return f"{shape_of(value)} {type_of(value)}"


def first_numbers(array: Any) -> str:
    """Spell all of a small array's values, or else the first along its last axis."""
    whole = math.prod(array.shape) <= _NUMBERS
    values = on_host(array if whole else array[(0,) * (array.ndim - 1)][:_NUMBERS]).ravel().tolist()
    words = [f"{each:.4g}" if type(each) is float else _short(str(each)) for each in values]
    return ", ".join(words + ["…"] * (not whole))


def thumbnail(value: Any) -> str:
    """Return an ``img`` tag of an image, its bytes, or an array that can be one; else nothing."""
    if isinstance(value, bytes) and value.startswith(_SIGNATURES):
        try:
            value = Image.open(io.BytesIO(value), formats=("PNG", "JPEG"))
            value.draft(None, (SIDE, SIDE))
            if value.width * value.height > _MOST_PIXELS:
                return ""
            value.load()
        except (OSError, Image.DecompressionBombError):
            return ""
    if is_array(value):
        return thumbnails.of_array(value, "thumbnail", SIDE)
    pictured = isinstance(value, Image.Image) and min(value.size)
    return thumbnails.of_image(value, "thumbnail", SIDE) if pictured else ""
