"""The step that brings stated boxes to x0, y0, x1, y1 in pixels of the upright image."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import ExifTags

from packhorse.errors import DataError
from packhorse.media.images import ImageDecoder, read_header
from packhorse.media.picture import TURNS, Picture, is_put_off
from packhorse.messages import show
from packhorse.sources.base import Source
from packhorse.sources.boxes import boxes_of, with_area
from packhorse.sources.columns import Columns
from packhorse.sources.schema import Field, Role
from packhorse.sources.steps import Step, StepRows
from packhorse.util.arrays import Array, Ints, Ragged

if TYPE_CHECKING:
    from packhorse.store.metadata import DatasetMetadata

_TRANSPOSED, *_MIRRORED = ([axis in TURNS.get(n, "") for n in range(9)] for axis in "txy")


@dataclass(frozen=True)
class PlaceBoxes(Step):
    """Convert the boxes of ``column`` by the headers of their images, which are not yet decoded."""

    decoder: ImageDecoder
    column: str
    per_box: tuple[str, ...]
    format: str
    drawn_on: str | None
    stated_size: str | None = None
    """The column with the height and the width that the boxes were drawn on, or with 0 if unknown."""
    cleaned: bool = False
    """Whether every box has an area, so that their values can be read without the images."""

    decodes = True

    @property
    def inputs(self) -> tuple[str, ...]:  # type: ignore[override]
        sizes = () if self.stated_size is None else (self.stated_size,)
        return self.column, *(() if self.cleaned else self.per_box), *sizes

    @property
    def consulted(self) -> tuple[str, ...]:
        return self.decoder.inputs

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        decoder, boxes = self.decoder, boxes_of(self.column, columns[self.column], rows.place)
        headers = np.array(
            [
                decoder.guarded(item, partial(rows.place, at), self._header, item)
                for at, (item, _) in enumerate(decoder.locate(columns, rows.source, rows.numbers))
            ]
        )
        sizes, owner = headers[:, :2], np.repeat(np.arange(len(boxes)), boxes.lengths())
        stated = 0 * sizes if self.stated_size is None else np.asarray(columns[self.stated_size])
        turns = self._turns(sizes, headers[:, 2], stated[:, ::-1], boxes.lengths(), rows)[owner]
        transposed, limits = np.take(_TRANSPOSED, turns)[:, None], np.tile(sizes[owner], 2)
        corners = self._corners(boxes.values.astype(np.float64))
        corners = np.where(transposed, corners[:, [1, 0, 3, 2]], corners)
        corners = corners * limits if self.format.startswith("relative") else corners
        self._check(corners, limits, boxes, owner, rows)
        mirrored = np.tile(np.take(_MIRRORED, turns, axis=1).T, 2)
        corners = np.where(mirrored, limits - corners[:, [2, 3, 0, 1]], corners)
        placed = Ragged(corners.clip(0, limits).astype(np.float32), boxes.offsets)
        made: Columns = {self.column: placed}
        if not self.cleaned:
            made = with_area(self.column, placed, {k: columns[k] for k in self.per_box}, rows.place)
        return (
            made if self.stated_size is None else made | {self.stated_size: sizes[:, ::-1].copy()}
        )

    def _header(self, item: Any) -> tuple[int, ...]:
        """Return the width and the height of the upright image, and its EXIF orientation."""
        if is_put_off(item):
            return *Picture.of(item).size, 1  # type: ignore[union-attr]
        if hasattr(item, "getbands"):
            turn = item.getexif().get(ExifTags.Base.Orientation)
            sideways = turn in TURNS and _TRANSPOSED[turn] and item.format != "TIFF"
            return *(item.size[::-1] if sideways else item.size), turn if turn in TURNS else 1
        if not isinstance(item, str | bytes):
            raise ValueError(f"expected a path or a file's bytes, found {show(item)}")
        with self.decoder.open_item(item) as stream:
            size, turn = read_header(stream, self.decoder.page)
        return *size, turn

    def _corners(self, numbers: Array) -> Array:
        first, second = numbers[:, :2], numbers[:, 2:]
        if self.format.endswith("cxcywh"):
            return np.hstack([first - second / 2, first + second / 2])
        return np.hstack([first, first + second]) if self.format.endswith("xywh") else numbers

    def _turns(
        self, upright: Ints, orientations: Ints, stated: Ints, counts: Ints, rows: StepRows
    ) -> Ints:
        """Return the orientation by which each row's boxes must be turned, which is 1 for none."""
        stored = np.where(np.take(_TRANSPOSED, orientations)[:, None], upright[:, ::-1], upright)
        as_upright, as_stored = (
            ((stated == sizes) | (stated == 0)).all(axis=1) & (self.drawn_on in (None, name))
            for name, sizes in (("upright", upright), ("stored", stored))
        )
        for at in np.flatnonzero(~as_upright & ~as_stored)[:1].tolist():
            width, height = (stored if self.drawn_on == "stored" else upright)[at]
            raise DataError(
                f"{rows.place(at)}: the image is {height} high and {width} wide, but its boxes are for "
                f"one of {stated[at, 1]} by {stated[at, 0]}. If it was resized or turned after it was "
                'annotated, use the original. Or mend its entry, or pass on_error="skip" to the Loader.'
            )
        for at in np.flatnonzero(as_upright & as_stored & (orientations > 1) & (counts > 0))[:1]:
            raise DataError(
                f"{rows.place(at)}: its EXIF tag turns or mirrors the image, and no size shows whether "
                'the boxes were drawn before or after that. Pass drawn_on="upright" if the tool showed '
                'it as a photo viewer does, and else drawn_on="stored".'
            )
        return np.where(as_upright, 1, orientations)

    def _check(
        self, corners: Array, limits: Ints, boxes: Ragged, owner: Ints, rows: StepRows
    ) -> None:
        """Refuse the boxes that show their format to be another than the stated one."""
        low, high = corners[:, :2], corners[:, 2:]
        outside = ((low > limits[:, :2]) | (high < 0)).any(axis=1)
        tiny = (boxes.values <= 1).all(axis=1) & (boxes.values % 1 > 0).any(axis=1)
        tiny &= np.bincount(owner, ~tiny, len(boxes))[owner] == 0
        faults = (
            (~(high >= low).all(axis=1), "has a side that is negative or no number"),
            (outside, "lies outside the image"),
            (tiny & (not self.format.startswith("relative")), "lies within the first pixel"),
        )
        for wrong, what in faults:
            for at in np.flatnonzero(wrong)[:1].tolist():
                remedy = "Mend it" if self.cleaned else "Mend it, or state another box_format="
                raise DataError(
                    f"{rows.place(owner[at])}, column {show(self.column)}: as {show(self.format)}, the "
                    f"box {show(boxes.values[at].tolist())} {what}. {remedy}."
                )

    def output(self, given: Field) -> Field:
        is_boxes = given.name == self.column
        return Field(given.name, Role.BOXES, np.dtype(np.float32), 2) if is_boxes else given

    def about(self, about: "DatasetMetadata") -> "DatasetMetadata":
        return about.changed(
            boxes=about.boxes | {self.column: self.per_box},
            boxes_on=about.boxes_on | {self.column: self.decoder.inputs[0]},
        )

    def key(self, source: Source) -> object:
        # The decoder that follows has the files in its key.
        return "boxes", self.inputs, self.per_box, self.consulted, self.format, self.drawn_on

    def describe(self) -> str:
        return "placed on the upright image"
