"""Reading the contents of messages as text and image parts, and finding the images for those."""

import base64
import binascii
import json
import math
import os
import re
from collections.abc import Mapping
from contextvars import ContextVar
from decimal import Decimal
from typing import Any

import numpy as np

from packhorse.errors import Fault
from packhorse.messages import count, listing, show
from packhorse.sources.columns import Column, UntypedNumbers, plain_values

_TEXT_PARTS = ("text", "input_text", "output_text")
_TEXT_KEYS = ("text", "value", "content")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "index", "value")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_PLACEHOLDER = re.compile(
    r"(?:^|(?<=[.?!:。？！]) ?(?=<\w+>\s*\Z))<(image|audio|video)>(?![\s\S]*</\1>)"
    r"|<(img|audio|video)>[^<>\s]+\.\w+</\2>",
    re.MULTILINE,
)
"""A tag that begins a line or follows the last sentence, or that encloses a path, and is not HTML."""
REASONING = ("reasoning_content", "thinking", "reasoning")

Message = dict[str, Any]
converted = ContextVar("converted", default=False)
"""Set when a content is read that earlier releases refused, and so left out where told to skip."""


class UnlearnableFault(Fault):
    """The fault of a record that is well formed, but that ids and labels would get wrong."""


def is_text_message(item: Any) -> bool:
    """Return whether something is a message with just a role and a text, as most are."""
    return (
        type(item) is dict
        and len(item) == 2
        and type(item.get("content")) is str
        and type(item.get("role")) is str
    )


def placeholder_kinds(text: str) -> set[str]:
    """Return the kinds of media that a question leaves a place for: "images", "audios" or "videos"."""
    return {
        f"{bare or around}s".replace("img", "image") for bare, around in _PLACEHOLDER.findall(text)
    }


def lost_media_fault(field: str, what: str) -> UnlearnableFault:
    """Return the fault of a chat that would be learned without its images, its sound or its video."""
    remedy = f"Chats take no {field[:-1]}."
    if field == "images":
        remedy = 'Name the column that has the images, as in fields={"images": "photo"}.'
    return UnlearnableFault(
        f"it has {what}, and its answer would be learned without the {field[:-1]}. {remedy} If the "
        f'text is all that the model needs, pass fields={{"{field}": None}}.'
    )


def text_of(value: Any) -> str:
    """Return a text as it is, or a number or a truth value as JSON spells it. Refuse all else."""
    if isinstance(value, np.floating):
        value = float(str(value))  # The shortest digits for its own width.
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, str) or type(value) is int:
        return str(value)
    if isinstance(value, bool) or (isinstance(value, float | Decimal) and math.isfinite(value)):
        converted.set(True)
        return str(value).lower()
    raise Fault(f"expected a text, found {show(value)}. Mend it.")


def with_short_digits(column: Column) -> Column:
    """Return a column in which a float32 0.31 is 0.31, and not Python's 0.3100000023841858."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    dtype = getattr(numbers, "dtype", None)
    if dtype is None or dtype.kind != "f" or dtype.itemsize >= 8:
        return column
    values = plain_values(column)
    return [float(str(dtype.type(each))) if type(each) is float else each for each in values]


def check_table_cells(record: Mapping[str, Any], cells: list[str]) -> None:
    """Refuse a record whose cell has been read as a float or a truth value, such as 0.50 or TRUE.

    This is a fault of one row, which can be skipped. ``DatasetMetadata.check_as_written`` refuses a
    whole column in which a number, such as 007, was seen to lose its spelling, and knows no truth
    values.
    """
    for name in cells:
        if isinstance(value := record[name], float | bool) and value == value:
            raise Fault(
                f"expected a text, found {show(value)}, which may be spelled otherwise in the table. "
                f'Read its column as text, with types={{{show(name)}: "string"}}.'
            )


def _text_in(part: Mapping[str, Any]) -> str:
    """Return the text of a part, under whichever key its tool keeps it."""
    keys = [key for key in _TEXT_KEYS if part.get(key) is not None]
    if not keys or any(part[key] != part[keys[0]] for key in keys[1:]):
        raise Fault(
            f"a part of type text must have one of {listing(_TEXT_KEYS)}, found {show(part)}. Mend it."
        )
    text = part[keys[0]]
    if keys[0] != "text" or isinstance(text, Mapping):
        converted.set(True)
    return text_of(text.get("value", text) if isinstance(text, Mapping) else text)


def content_of(value: Any, role: str) -> Any:
    """Bring a message's content to one form: a text, or a list of text and image parts.

    The ``image`` of a part is the image itself, its place among the record's images, or None.
    """
    if not isinstance(value, list | tuple):
        tool = role == "tool" and isinstance(value, dict | float | bool)
        return json.dumps(value, ensure_ascii=False, default=str) if tool else text_of(value)
    parts: list[dict[str, Any]] = []
    for part in value:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in _TEXT_PARTS:
            parts.append({"type": "text", "text": _text_in(part)})
        elif kind in _IMAGE_PARTS:
            candidates = (part.get(key) for key in _IMAGE_KEYS)
            image = next((each for each in candidates if each is not None), None)
            if image is not None and image is part.get("value"):
                converted.set(True)
            if image is None and part.get("base64") is not None:
                image = f"data:;base64,{part['base64']}"
            image = image.get("url", image) if isinstance(image, Mapping) else image
            parts.append({"type": "image", "image": image})
        else:
            raise Fault(
                f"a part of a message must be of type text or image, found {show(kind or part)}. "
                "Convert it with .map()."
            )
    return parts


def with_images(message: Message, images: Any) -> list[Any]:
    """Return a message's content with some images before it."""
    content = message.get("content", "")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [{"type": "image", "image": image} for image in images] + parts


def extract_images(messages: list[Message], given: Any, tag: str | None) -> list[Any]:
    """Take the image out of each image part, and return them in order. Tags first become such parts.

    ``given`` are the images in the record's own column.
    """
    given = list(given) if isinstance(given, list | tuple) else [given]
    if tag and not _image_parts(messages):
        for message in messages:
            if tag in str(content := message.get("content", "")):
                texts = [content] if isinstance(content, str) else [p["text"] for p in content]
                message["content"] = [part for text in texts for part in _split_at_tags(text, tag)]
    user = next((message for message in messages if message["role"] == "user"), None)
    if given and user is not None and not _image_parts(messages):
        user["content"] = with_images(user, [None] * len(given))
    wanted = [part.pop("image") for part in _image_parts(messages)]
    places = [each for each in wanted if each is None or type(each) is int]
    places = [at if each is None else each for at, each in enumerate(places)]
    repeated = not places and all(isinstance(g, str) for g in given) and given == wanted
    if set(places) != set(range(len(given))) and not repeated:
        raise Fault(
            f"it has {count(len(places), 'placeholder')} for {count(len(given), 'image')}. Mend it; "
            f"if {show(tag)} is only text here, pass image_tag=None."
        )
    rest = (given[place] for place in places)
    return [
        _parse_image(next(rest) if each is None or type(each) is int else each) for each in wanted
    ]


def _image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    lists = (each["content"] for each in messages if type(each.get("content")) is list)
    return [part for parts in lists for part in parts if part["type"] == "image"]


def _split_at_tags(text: str, tag: str) -> list[dict[str, Any]]:
    """Split a text into text parts, with an image part for each tag.

    The line break that sets a tag apart goes with it, as templates have their own.
    """
    parts: list[dict[str, Any]] = []
    pieces = text.split(tag)
    for number, piece in enumerate(pieces):
        if number:
            parts.append({"type": "image", "image": None})
            piece = piece.removeprefix("\n")
        piece = piece.removesuffix("\n") if number == len(pieces) - 2 and not pieces[-1] else piece
        parts += [{"type": "text", "text": piece}] * bool(piece)
    return parts


def _parse_image(value: Any) -> Any:
    """Return an image as a path, a file's bytes, or a Pillow image."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except (binascii.Error, ValueError):
            raise Fault("an image's base64 is damaged. Mend it.") from None
    if not (isinstance(value, str | bytes) or hasattr(value, "getbands")):
        raise Fault(
            f"an image must be a path, bytes or a Pillow image, found {show(value)}. Mend it."
        )
    return value.removeprefix("file://") if isinstance(value, str) else value
