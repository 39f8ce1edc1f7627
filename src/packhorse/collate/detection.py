"""Batches of images with boxes: as lists with an entry for each image, or as a detector takes them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packhorse.collate.base import Collated
from packhorse.collate.images import stack_image_columns
from packhorse.collate.rows import RowCollator
from packhorse.collate.stack import numbers_of
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.boxes import BoxColumns, boxes_of, has_area, per_box
from packhorse.sources.columns import Column, Columns, take_rows
from packhorse.sources.provenance import places
from packhorse.sources.steps import Place
from packhorse.sources.visit import Trace, Visit, spread
from packhorse.util.arrays import Ragged, as_ragged


@dataclass(frozen=True, kw_only=True)
class BoxCollator(RowCollator):
    """Makes a batch in which boxes and their values are lists, with an array for each image."""

    boxes: BoxColumns = field(hash=False)

    @property
    def _takes_arrays_as_they_are(self) -> bool:
        return False

    def _of_columns(self, source: Source, plan: Plan, visit: Visit, columns: Columns) -> Collated:
        runs = self._take_boxes(columns, places(source, plan.rows))
        batch = super()._of_columns(source, plan, visit, columns)
        batch.values |= {name: _by_row(column) for name, column in runs.items()}
        return batch

    def _take_boxes(self, columns: Columns, place: Place) -> dict[str, Any]:
        """Take the boxes and their values out of some columns. Numbers are returned as runs."""
        taken: dict[str, Any] = {}
        for name, names in self.boxes.items():
            boxes = taken[name] = boxes_of(name, columns.pop(name), place)
            for each in names:
                column = columns.pop(each)
                runs = per_box(each, column, boxes, place)
                if not len(boxes.values) and isinstance(runs, list):  # Nothing shows their type.
                    column = Ragged(np.empty(0, np.int64), boxes.offsets)
                values = numbers_of(each, column, place)
                taken[each] = as_ragged(values) if isinstance(values, np.ndarray) else values
        return taken


@dataclass(frozen=True, kw_only=True)
class DetectorCollator(BoxCollator):
    """Makes the arguments of a detector of torchvision or of Transformers.

    All other columns go into each image's dict of targets, where the models ignore them.
    """

    library: str
    image: str
    classes: str
    """The column with the class of each box."""

    def _of_columns(self, source: Source, plan: Plan, visit: Visit, columns: Columns) -> Collated:
        place, (name,) = places(source, plan.rows), self.boxes
        runs = self._take_boxes(columns, place)
        boxes, classes = runs.pop(name), runs.pop(self.classes)
        self._check(name, boxes, classes, place)
        ids, corners = classes.values.astype(np.int64), boxes.values
        images = columns.pop(self.image)
        others = {key: _by_row(column) for key, column in runs.items()}
        others |= {key: self._each(key, each, place, visit)[0] for key, each in columns.items()}
        if self.library == "torchvision":
            planes, rule = self._each(self.image, images, place, visit)
            values, key, listed = {"images": planes}, "images", "targets"
            targets = {"boxes": corners, "labels": ids + 1}  # Its class 0 is the background.
        else:
            values, rule = self._padded(images, place, visit)
            key, listed = "pixel_values", "labels"
            corners = corners / np.tile(np.float32(values[key].shape[:1:-1]), 2)  # type: ignore[attr-defined]
            low, high = corners[:, :2], corners[:, 2:]
            targets = {"class_labels": ids, "boxes": np.hstack([(low + high) / 2, high - low])}
        others |= {key: Ragged(each, boxes.offsets).split() for key, each in targets.items()}
        rows = zip(*others.values(), strict=True)
        values[listed] = [dict(zip(others, row, strict=True)) for row in rows]
        return Collated(values, unfinished=rule and {key: rule})

    def _check(self, name: str, boxes: Ragged, classes: Any, place: Place) -> None:
        """Refuse boxes and classes that a map has left in a form that no detector learns from."""
        ids = classes.values if isinstance(classes, Ragged) else np.array([[""]])
        if ids.size and (ids.ndim > 1 or ids.dtype.kind not in "iu" or ids.min() < 0):
            raise DataError(
                f"{place(0)}, column {show(self.classes)}: its batch must have a class id from 0 up "
                "for each box. Turn names into ids in a .map(), or choose another column with labels=."
            )
        for at in np.flatnonzero(~has_area(boxes.values))[:1].tolist():
            raise DataError(
                f"{place(int(np.searchsorted(boxes.offsets, at, 'right')) - 1)}, column {show(name)}: "
                f"the box {show(boxes.values[at].tolist())} has no area. A map must leave boxes as x0, "
                "y0, x1, y1 in pixels, and drop those that it empties."
            )

    def _each(self, name: str, column: Column, place: Place, visit: Visit) -> tuple[list[Any], Any]:
        """Convert each row's value by itself, so that images may differ in size.

        Also returns the rule by which the delivery is to finish the detector's images, if any.
        """
        is_image, trace = name == self.image, visit.trace
        if not is_image and not isinstance(column, list):
            return _by_row(numbers_of(name, column, place)), None
        dtype = self.dtype if is_image else "float32"
        alone = replace(
            visit, trace=Trace(for_device=is_image and bool(trace and trace.for_device))
        )

        def convert(at: int) -> tuple[Any, Any]:
            one = {name: numbers_of(name, take_rows(column, np.array([at])), lambda _: place(at))}
            rules = stack_image_columns(one, lambda _: place(at), alone, dtype, (self.image,))
            (value,) = _by_row(one[name])
            if is_image and (np.ndim(value) != 3 or len(value) > 4):
                raise DataError(
                    f"{place(at)}, column {show(name)}: expected an image, or an array of channels by "
                    f"height by width, found {show(value)}. Have the map return one of those."
                )
            return value, rules.get(name)

        values, rules = zip(*spread(visit, convert, range(len(column))), strict=True)
        if len(set(rules)) > 1:
            raise DataError(
                f"{place(0)}: the images of its batch are not normalized alike. Put .normalize() after "
                "ph.mix()."
            )
        return list(values), rules[0]

    def _padded(self, images: Column, place: Place, visit: Visit) -> tuple[dict[str, Any], Any]:
        """Pad images with zeros at the right and the bottom, as Transformers' processors do."""
        sizes = [getattr(each, "size", None) for each in images] if isinstance(images, list) else []
        alike = bool(sizes) and type(sizes[0]) is tuple and sizes.count(sizes[0]) == len(sizes)
        if not alike and visit.trace is not None:  # Bytes of 0 would not be normalized to 0.
            visit = replace(visit, trace=replace(visit.trace, for_device=False))
        planes, rule = self._each(self.image, images, place, visit)
        shape = np.max([each.shape for each in planes], axis=0)
        pixels = np.zeros((len(planes), *shape), planes[0].dtype)
        mask = np.zeros((len(planes), *shape[1:]), np.int64)
        for each, out, real in zip(planes, pixels, mask, strict=True):
            _, height, width = each.shape
            out[:, :height, :width], real[:height, :width] = each, 1
        return {"pixel_values": pixels, "pixel_mask": mask}, rule


def _by_row(column: Any) -> list[Any]:
    """Return the value of each row, and numbers as arrays, even if they have no axis."""
    if isinstance(column, np.ndarray):
        return [column[at, ...] for at in range(len(column))]
    if isinstance(column, dict):
        parts = zip(*map(_by_row, column.values()), strict=True)
        return [dict(zip(column, row, strict=True)) for row in parts]
    return column.split() if isinstance(column, Ragged) else list(column)
