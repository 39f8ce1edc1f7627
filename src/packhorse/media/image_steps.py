"""The steps on decoded images: cropping and resizing, which masks follow, and normalising."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from packhorse import limits
from packhorse.errors import DataError
from packhorse.media.levels import Levels
from packhorse.media.picture import Picture, Viewport, finished, row_value
from packhorse.messages import count, show
from packhorse.plan.keys import words_at
from packhorse.sources.base import Source
from packhorse.sources.boxes import BoxColumns, boxes_of, with_area
from packhorse.sources.columns import Columns, values_of
from packhorse.sources.schema import OBJECT, Field
from packhorse.sources.steps import Step, StepRows
from packhorse.sources.visit import Visit
from packhorse.util.arrays import Array, Ints, Ragged

if TYPE_CHECKING:
    from packhorse.store.metadata import DatasetMetadata

_TRIES = 10
"""How often a crop is drawn that does not fit, before the centre is taken, as in torchvision."""


class Viewports(NamedTuple):
    """The ``Viewport`` of each of some rows, as arrays with x before y."""

    boxes: Array
    sizes: Ints
    flips: Array
    canvases: Ints

    @property
    def corners(self) -> Ints:
        """Where each resized part begins on its canvas."""
        return (self.canvases - self.sizes) // 2

    def moved(self, boxes: Ragged) -> Ragged:
        """Return where each row's objects lie in its viewport. What falls outside it is cut off."""
        owner = np.repeat(np.arange(len(boxes)), boxes.lengths())
        part, size = self.boxes[owner].reshape(-1, 2, 2), self.sizes[owner, None]
        # Corners that are cut to one edge must stay equal, so they are cut before they are scaled.
        points = boxes.values.reshape(-1, 2, 2).clip(part[:, :1], part[:, 1:])
        points = (points - part[:, :1]) / (part[:, 1:] - part[:, :1]) * size
        flipped = self.flips[owner]
        points[flipped, :, 0] = size[flipped, :, 0] - points[flipped, ::-1, 0]
        points += self.corners[owner, None]
        return Ragged(points.reshape(-1, 4).astype(np.float32), boxes.offsets)

    def each(self, border: int) -> list[Viewport]:
        """Return the viewport of each row."""
        boxes = map(tuple, self.boxes.astype(np.float64).tolist())
        sizes, canvases, corners = (
            map(tuple, pairs.tolist()) for pairs in (self.sizes, self.canvases, self.corners)
        )
        borders = [border] * len(self.boxes)
        return list(map(Viewport, boxes, sizes, self.flips.tolist(), canvases, corners, borders))


@dataclass(frozen=True)
class ImageStep(Step):
    """A step that takes columns of images as pictures, and only notes what is to be done to them."""

    inputs: tuple[str, ...]

    defers = True

    def finish(self, columns: Columns, visit: Visit) -> Columns:
        return finished(columns, visit)

    def about(self, about: "DatasetMetadata") -> "DatasetMetadata":
        return about.changed(images=True)

    def pictures(self, name: str, columns: Columns, rows: StepRows) -> list[Picture]:
        """Return a column as pictures, and refuse any other value."""
        values = values_of(name, columns[name])
        found = [each for each in map(Picture.of, values) if each and each.levels is None]
        if len(found) < len(values):
            at = [not (each := Picture.of(v)) or bool(each.levels) for v in values].index(True)
            value = row_value(values[at])
            raise DataError(
                f"{rows.place(at)}, column {show(name)}: expected a Pillow image in a mode of "
                f".images(), found {show(value)}. Crop or resize, and then normalize, before any map "
                "that makes tensors."
            )
        return found


@dataclass(frozen=True)
class Reframe(ImageStep):
    """A step that gives a row's images and masks one viewport. ``shape`` is a height and a width."""

    shape: tuple[int, int]
    border: int = field(default=0, kw_only=True)
    """The class id of the borders that are added to a mask."""
    boxes: BoxColumns = field(default_factory=dict, kw_only=True, hash=False)
    """Those of the inputs that are boxes, each with those that have a value for each box."""

    @abstractmethod
    def viewports(self, sizes: Ints, rows: StepRows) -> Viewports:
        """Choose the viewports of some rows, given the width and the height of each."""

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        names = filterfalse(self._follows, self.inputs)
        found = {name: self.pictures(name, columns, rows) for name in names}
        viewports = self.viewports(self._common_sizes(found, rows), rows)
        each_row = viewports.each(self.border)
        made: Columns = {
            k: list(map(Picture.with_viewport, each, each_row)) for k, each in found.items()
        }
        for name, values in self.boxes.items():
            boxes = viewports.moved(boxes_of(name, columns[name], rows.place))
            made |= with_area(name, boxes, {each: columns[each] for each in values}, rows.place)
        return made

    def _follows(self, name: str) -> bool:
        return name in self.boxes or any(name in values for values in self.boxes.values())

    def _common_sizes(self, found: dict[str, list[Picture]], rows: StepRows) -> Ints:
        """Return each row's width and height, which must be those of all its images and masks."""
        sizes = np.array([[each.size for each in column] for column in found.values()])
        for column, at in np.argwhere((sizes != sizes[0]).any(axis=2))[:1].tolist():
            one, other = (
                f"{show(list(found)[n])} is {sizes[n, at, 1]} high and {sizes[n, at, 0]} wide"
                for n in (0, column)
            )
            raise DataError(
                f"{rows.place(at)}: {one}, but {other}, so they would not line up. Mend the files. If "
                "they are unrelated, give each its own call, with columns=."
            )
        return np.asarray(sizes[0])

    def _uniform(self, boxes: Array, flips: Array | None = None) -> Viewports:
        """Return the viewports in which some boxes fill the whole shape."""
        sizes = np.tile(self.shape[::-1], (len(boxes), 1))
        return Viewports(
            boxes, sizes, np.zeros(len(boxes), bool) if flips is None else flips, sizes
        )

    def output(self, given: Field) -> Field:
        return given if self._follows(given.name) else Field(given.name, given.role, OBJECT, 2)

    def size(self) -> int:
        return 4 * math.prod(self.shape)


@dataclass(frozen=True)
class RandomCrop(Reframe):
    """Take a part of random area and shape, as torchvision's ``RandomResizedCrop`` draws it."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: bool

    @property
    def random(self) -> str:
        return "random crop"

    def viewports(self, sizes: Ints, rows: StepRows) -> Viewports:
        draws, numbers = rows.visit.draws, 2 * _TRIES + 3
        if len(draws) != len(sizes):  # A map has changed the number of rows.
            draws = (draws[:1] << 24) + np.arange(len(sizes))
        words = words_at(rows.key, draws[:, None] * numbers + np.arange(numbers))
        areas, shapes, places, flips = np.split(
            (words >> 11) * 2.0**-53, [_TRIES, 2 * _TRIES, 2 * _TRIES + 2], axis=1
        )
        areas = sizes.prod(axis=1, keepdims=True) * np.interp(areas, (0, 1), self.scale)
        shapes = np.exp(np.interp(shapes, (0, 1), np.log(self.ratio)))
        tried = np.rint(np.sqrt(np.stack([areas * shapes, areas / shapes], axis=2)))
        fits = ((tried > 0) & (tried <= sizes[:, None])).all(axis=2)
        drawn = tried[np.arange(len(sizes)), fits.argmax(axis=1)]
        widest = np.rint(sizes[:, ::-1] * (self.ratio[1], 1 / self.ratio[0]))
        found = fits.any(axis=1, keepdims=True)
        parts = np.where(found, drawn, np.clip(widest, 1, sizes))
        corners = np.where(found, np.floor(places * (sizes - parts + 1)), (sizes - parts) // 2)
        return self._uniform(np.hstack([corners, corners + parts]), (flips[:, 0] < 0.5) & self.flip)

    def key(self, source: Source) -> None:
        return None

    def describe(self) -> str:
        flipped = ", and flipped at random" * self.flip
        return f"cropped at random to {self.shape[0]} by {self.shape[1]}{flipped}"


@dataclass(frozen=True)
class CenterCrop(Reframe):
    """Cut out the centre as it is. A side that is too short gets borders."""

    def viewports(self, sizes: Ints, rows: StepRows) -> Viewports:
        parts = np.minimum(sizes, self.shape[::-1])
        corners = np.rint((sizes - parts) / 2)
        return self._uniform(np.hstack([corners, corners + parts]))._replace(sizes=parts)

    def key(self, source: Source) -> object:
        return "center crop", self.inputs, self.shape, self.border

    def describe(self) -> str:
        return f"cut to the central {self.shape[0]} by {self.shape[1]}"


@dataclass(frozen=True)
class Resize(Reframe):
    """Bring an image to a shape, or with ``fit="keep"`` to the least size that covers the shape."""

    fit: str

    def viewports(self, sizes: Ints, rows: StepRows) -> Viewports:
        scales, whole = self.shape[::-1] / sizes, self._uniform(np.hstack([0 * sizes, sizes]))
        if self.fit == "stretch":
            return whole
        scale = (np.min if self.fit == "pad" else np.max)(scales, axis=1, keepdims=True)
        if self.fit == "crop":
            margins = np.maximum(0, sizes - self.shape[::-1] / scale) / 2
            return self._uniform(np.hstack([margins, sizes - margins]))
        if self.fit == "pad":
            return whole._replace(sizes=np.maximum(1, np.rint(sizes * scale)).astype(np.int64))
        # The longer side is rounded down, as in torchvision.
        tight = scales.argmax(axis=1)[:, None]
        scaled = sizes * np.take(self.shape[::-1], tight) // np.take_along_axis(sizes, tight, 1)
        for at in np.flatnonzero(scaled.prod(axis=1) > limits.IMAGE_PIXELS.value)[:1].tolist():
            raise DataError(
                f'{rows.place(at)}: with fit="keep" the image would be {scaled[at, 1]:,} by '
                f"{scaled[at, 0]:,}, which is over {limits.IMAGE_PIXELS} pixels. Leave it out. "
                f"{limits.IMAGE_PIXELS.remedy}"
            )
        return whole._replace(sizes=scaled, canvases=scaled)

    def key(self, source: Source) -> object:
        return "resize", self.inputs, self.shape, self.fit, self.border

    def describe(self) -> str:
        return f"resized to {self.shape[0]} by {self.shape[1]} ({self.fit})"


@dataclass(frozen=True)
class Normalize(ImageStep):
    """Scale each channel from 0 to 1, subtract its mean, and divide by its standard deviation."""

    levels: Levels

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        made: Columns = {}
        given = len(self.levels.mean)
        for name in self.inputs:
            pictures = self.pictures(name, columns, rows)
            for picture in {each.mode: each for each in pictures}.values():
                if picture.is_mask or given not in (1, picture.channels):
                    has = "class ids" if picture.is_mask else count(picture.channels, "channel")
                    raise DataError(
                        f"{rows.place(pictures.index(picture))}: {show(name)} has {has}, and "
                        f"normalize has {count(given, 'mean')}. Give one for each channel, or name the "
                        "images that they are for with columns=."
                    )
            made[name] = [msgspec.structs.replace(each, levels=self.levels) for each in pictures]
        return made

    def output(self, given: Field) -> Field:
        return Field(given.name, given.role, np.dtype(np.float32), 3)

    def about(self, about: "DatasetMetadata") -> "DatasetMetadata":
        return about.changed(images=True, normalized=(*about.normalized, *self.inputs))

    def key(self, source: Source) -> object:
        return "normalize", self.inputs, self.levels.mean, self.levels.std

    def describe(self) -> str:
        return "normalized"
