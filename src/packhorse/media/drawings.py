"""Drawing the images of some rows for a report or a notebook, with their masks and boxes on them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from packhorse.display import overlays, thumbnails
from packhorse.display.cells import shape_of
from packhorse.display.values import on_host
from packhorse.media.picture import Picture, is_put_off
from packhorse.messages import count, listing
from packhorse.sources.base import Source
from packhorse.sources.operators import operators
from packhorse.sources.schema import Role
from packhorse.store.metadata import DatasetMetadata
from packhorse.util.arrays import Array, is_array, is_mask

_VOID = 255
"""The id that most datasets give to the pixels that a loss is to ignore."""


class Drawing(NamedTuple):
    """A picture as an HTML tag, with the lines that go under it."""

    tag: str
    caption: list[str]


class _Normalized(NamedTuple):
    """An image, and the numbers that a row holds for it."""

    image: Image.Image
    values: Array


def decoded(row: Mapping[Any, Any]) -> dict[Any, Any]:
    """Decode the images in a row of a ``deferred`` visit, which alone has them before normalising."""
    return {name: _decoded(value) if is_put_off(value) else value for name, value in row.items()}


def _decoded(value: Any) -> Any:
    picture = Picture.of(value)
    assert picture is not None
    image = picture.image()
    return image if picture.levels is None else _Normalized(image, picture.value())


def drawn_rows(rows: list[Any], source: Source, side: int) -> list[dict[Any, Any]]:
    """Return ``decoded`` rows with drawings for masks, boxes and normalised images."""
    if not source.info.about.images:
        return rows
    made = list(map(dict, rows))
    masks = [dict(_masks(row, source)) for row in made]
    clear = _ignored(
        {id for row in masks for ids in row.values() for id in np.unique(ids).tolist()}, source
    )
    for row, own in zip(made, masks, strict=True):
        images = dict(_images(row, source))
        for name, image in images.items():
            if isinstance(row[name], _Normalized):
                values = row[name].values
                facts = f"{shape_of(values)}, from {values.min():.3g} to {values.max():.3g}"
                row[name] = Drawing(
                    thumbnails.of_image(image, name, side),
                    [facts, "Drawn as before it was normalized"],
                )
        for name, ids in own.items():
            if fitting := [each for each in images.values() if each.size == ids.shape[::-1]]:
                row[name] = _of_mask(fitting[0], ids, clear, name, side)
        about = source.info.about
        for name, on in about.boxes_on.items():
            if on in images and (drawing := _of_boxes(images[on], name, row, about, side)):
                row[name] = drawing
    return made


def _images(row: Mapping[str, Any], source: Source) -> Iterator[tuple[str, Image.Image]]:
    """Yield a row's images, in their own colours where those are known."""
    for name, value in row.items():
        if isinstance(value, _Normalized):
            yield name, value.image
        elif isinstance(value, Image.Image) and not is_mask(value):
            yield name, value
        elif is_array(value) and value.ndim == 3 and source.schema[name].role is not Role.MASK:
            pixels = on_host(value)
            first = pixels.shape[0] in (1, 3, 4)
            if first or pixels.shape[2] in (1, 3, 4):
                yield name, thumbnails.image_of(np.moveaxis(pixels, 0, 2) if first else pixels)


def _masks(row: Mapping[str, Any], source: Source) -> Iterator[tuple[str, Array]]:
    for name in source.schema.having(Role.MASK):
        value = row.get(name)
        if is_mask(value) or is_array(value):
            ids = on_host(value)
            ids = ids[0] if ids.ndim == 3 and len(ids) == 1 else ids
            if ids.ndim == 2 and ids.dtype.kind in "biu":
                yield name, ids.astype(np.int64)


def _ignored(ids: set[int], source: Source) -> set[int]:
    """Return the ids that are no class. Where 255 is the only one beside 0, it is the foreground."""
    borders = {getattr(getattr(each, "step", None), "border", 0) for each in operators(source)}
    ignored = {id for id in ids if id < 0} | (borders - {0})
    return ignored | {_VOID} if ids - ignored - {0, _VOID} else ignored


def _of_mask(image: Image.Image, ids: Array, clear: set[int], name: str, side: int) -> Drawing:
    found = np.unique(ids).tolist()
    caption = [f"ids {listing([id for id in found if id not in clear], 8)}"]
    caption += [f"{id} is left clear" for id in found if id in clear][:2]
    return Drawing(overlays.with_mask(image, ids, clear, name, side), caption)


def _of_boxes(
    image: Image.Image, name: str, row: Mapping[str, Any], about: DatasetMetadata, side: int
) -> Drawing | None:
    """Draw a column of boxes, or return None if a map has left something else in it."""
    try:
        boxes = on_host(row[name]).astype(np.float64)
    except (KeyError, TypeError, ValueError):
        return None
    if boxes.size and boxes.shape[1:] != (4,):
        return None
    boxes, names = boxes.reshape(-1, 4), list[str]()
    ids = np.zeros(len(boxes), np.int64)
    for column in about.boxes[name]:
        given = on_host(row.get(column))
        classed = column in about.classes or column == "labels"
        if classed and not names and given.shape == ids.shape and given.dtype.kind in "iu":
            known = dict(enumerate(about.classes.get(column, ())))
            ids, names = given, [str(known.get(id, id)) for id in given.tolist()]
    tag = overlays.with_boxes(image, boxes, ids, names, name, side)
    return Drawing(tag, [count(len(boxes), "object")])
