"""Any value as a cell of bounded size: text in its direction, and pictures as thumbnails."""

import base64
import io
import math
import reprlib
from typing import Any

import numpy as np
from PIL import Image

from packhorse import markup
from packhorse.arrays import Array, is_array
from packhorse.messages import byte_size, count

PICTURES = 6
"""The most thumbnails in a cell."""
_SIDE, _LEAST_SIDE = 96, 8
_CHARACTERS, _LINES, _NUMBERS = 300, 8, 8
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
_MOST_PIXELS = 50_000_000

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlist, _brief.maxtuple, _brief.maxdict = 120, _NUMBERS, _NUMBERS, 6


def cell(value: Any) -> str:
    """The HTML for one value of a row."""
    if isinstance(value, str):
        return markup.isolated(_short(value))
    if picture := thumbnail(value):
        return markup.Html(picture + _faint(form(value)))
    if is_array(value) and value.ndim:
        return markup.Html(markup.isolated(first_numbers(value)) + _faint(form(value)))
    if isinstance(value, bytes):
        return markup.Html(_faint(form(value)))
    if isinstance(value, list | tuple) and len(value):
        if all(pictures := list(map(thumbnail, value[:PICTURES]))):
            return markup.Html("".join(pictures) + _faint(count(len(value), "image")))
        if all(isinstance(each, str | dict) for each in value[:4]):  # Such as a chat's turns.
            items = "".join(markup.isolated(_short(_said(each))) for each in value[:4])
            return markup.Html(items + _faint(f"and {len(value) - 4:,} more") * (len(value) > 4))
    value = value.item() if is_array(value) or isinstance(value, np.generic) else value
    return markup.isolated(_short(f"{value:.7g}" if type(value) is float else _said(value)))


def _said(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"role", "content"}:
        return f"{value['role']}: {_said(value['content'])}"
    return value if isinstance(value, str) else _brief.repr(value)


def _short(text: str) -> str:
    kept = "\n".join(text[:_CHARACTERS].split("\n")[:_LINES])
    return kept + "…" * (len(kept) < len(text))


def _faint(words: str) -> str:
    return f'<div class="ph-faint">{markup.text(words)}</div>'


def shape_of(value: Any) -> str:
    """The sizes of an array's axes, or the length of a list."""
    if is_array(value):
        return " × ".join(map(str, value.shape))
    return str(len(value)) if isinstance(value, list | tuple) else ""


def type_of(value: Any) -> str:
    """An array's type and any device, or else the class."""
    if not is_array(value):
        return type(value).__name__
    device = str(getattr(value, "device", "cpu"))
    return str(value.dtype) + f" on {device}" * (device != "cpu")


def form(value: Any) -> str:
    """What kind of thing an image, some bytes or an array is."""
    if isinstance(value, Image.Image):
        return f"{value.height} × {value.width} {value.mode}"
    if isinstance(value, bytes):
        return byte_size(len(value))
    return f"{shape_of(value)} {type_of(value)}"


def on_host(array: Any) -> Array:
    """A small part of an array or a tensor, in NumPy."""
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    array = array.detach().cpu()
    return np.asarray(array.float() if str(array.dtype) == "torch.bfloat16" else array)


def first_numbers(array: Any) -> str:
    """An array's first values, as far as they go."""
    corner = on_host(
        array[(slice(_NUMBERS),) * min(2, array.ndim) + (slice(1),) * (array.ndim - 2)]
    )
    whole = math.prod(array.shape) <= _NUMBERS
    values = (on_host(array) if whole else corner[(0,) * (array.ndim > 1)]).ravel().tolist()
    words = [f"{each:.4g}" if type(each) is float else _short(str(each)) for each in values]
    return ", ".join(words + ["…"] * (not whole))


def thumbnail(value: Any) -> str:
    """An ``img`` of an image, its bytes, or an array that can be one; else nothing."""
    if isinstance(value, bytes) and value.startswith(_SIGNATURES):
        try:
            value = Image.open(io.BytesIO(value), formats=("PNG", "JPEG"))
            value.draft(None, (_SIDE, _SIDE))
            if value.width * value.height > _MOST_PIXELS:
                return ""
            value.load()
        except (OSError, Image.DecompressionBombError):
            return ""
    if isinstance(value, Image.Image) and value.mode[0] in "IF":  # Converting would clip them.
        value = np.asarray(value)
    if is_array(value):
        value = _as_image(value)
    if not isinstance(value, Image.Image) or not min(value.size):
        return ""
    width, height = (max(1, side * _SIDE // max(value.size)) for side in value.size)
    how = Image.Resampling.BOX if width < value.width else Image.Resampling.NEAREST
    small, out = value.resize((width, height), how).convert("RGB"), io.BytesIO()
    small.info = {}
    small.save(out, "JPEG", quality=85)
    source = f"data:image/jpeg;base64,{base64.b64encode(out.getvalue()).decode()}"
    return f'<img alt="thumbnail" width="{width}" height="{height}" src="{source}">'


def _as_image(array: Any) -> Image.Image | None:
    """Channels may be first or last. Of any further axis, such as a scan's, the middle is taken."""
    if array.ndim < 2 or not math.prod(array.shape):
        return None
    last = array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.shape[0] > 4
    if not last:
        while array.ndim > 3 and array.shape[0] <= 4 and array.shape[-3] != 3:
            array = array[0]
        if array.ndim == 3 and min(array.shape) >= 2 * _LEAST_SIDE:
            array = array[:, :, array.shape[2] // 2]
        while array.ndim > 2 and array.shape[:-2] != (3,):
            array = array[array.shape[0] // 2]
    sides = array.shape[:2] if last else array.shape[-2:]
    if min(sides) < _LEAST_SIDE:
        return None
    every = slice(None, None, max(1, max(sides) // (2 * _SIDE)))
    pixels = on_host(array[every, every] if last else array[..., every, every])
    if pixels.dtype.kind not in "biuf":
        return None
    if pixels.ndim == 3:
        pixels = pixels if last else np.moveaxis(pixels, 0, 2)
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3]
    if pixels.dtype != np.uint8 or pixels.ndim == 2:  # A mask's few classes would all be black.
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = (pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))
    return Image.fromarray(np.ascontiguousarray(pixels, np.uint8))
