"""Boxes in a pipeline: declaring them, choosing those that follow a crop, and batching them."""

import re
from dataclasses import fields, replace
from typing import Any

import numpy as np

from packhorse.collate.detection import BoxCollator, DetectorCollator
from packhorse.collate.rows import RowCollator
from packhorse.errors import PipelineError
from packhorse.messages import listing, show
from packhorse.pipeline import Pipeline
from packhorse.sources.base import Source
from packhorse.sources.boxes import ORIGINAL_SIZE, BoxColumns, box_columns
from packhorse.sources.operators import before_user_code, operators
from packhorse.sources.schema import LABELS, Role
from packhorse.sources.steps import Step
from packhorse.sources.torchvision_names import find_geometric
from packhorse.util import checks

_LAYOUTS = ("xyxy", "xywh", "cxcywh")
BOX_FORMATS = (*_LAYOUTS, *(f"relative_{each}" for each in _LAYOUTS))
DRAWN_ON = (None, "upright", "stored")
_GEOMETRY = re.compile(
    r"(?i)(.*[_. ])?(b?box(es)?|bndbox|objects|key_?points|landmarks|segmentations?|polygons?|"
    r"[xy]_?(min|max))"
)
_DECLARE = 'Declare boxes with .images(column, boxes="bbox", box_format="xywh", per_box="category")'


def declared_boxes(
    source: Source,
    decoder: Any,
    column: str,
    per_box: Any,
    format: str | None,
    drawn_on: str | None,
) -> Step:
    """Check the arguments that declare a table's boxes, and return the step that places them."""
    from packhorse.media.box_steps import PlaceBoxes

    if format is None:
        raise PipelineError(
            f"Four numbers don't show what they mean, so state box_format=: {listing(BOX_FORMATS)}."
        )
    checks.one_of("box_format", format, BOX_FORMATS)
    checks.one_of("drawn_on", drawn_on, DRAWN_ON)
    (image,), values = decoder.inputs, tuple(checks.names("per_box", per_box) if per_box else ())
    for name in (image, column, *values):
        checks.has_column(name, source.schema.names)
    taken = [name for key, each in source.info.about.boxes.items() for name in (key, *each)]
    if len({image, column, *values, *taken}) < 2 + len(values) + len(taken):
        raise PipelineError("The image, the boxes and their values are declared once each.")
    if source.schema[image].role is Role.IMAGE:
        steps = (getattr(each, "step", None) for each in operators(source))
        resized = any(
            image in step.inputs for step in steps if step and getattr(step, "shape", None)
        )
        if resized or drawn_on == "stored":
            raise PipelineError(
                f"{show(image)} is {'resized' if resized else 'turned upright'} already, and its boxes "
                "were left behind. Read the table itself, and declare them where it is decoded."
            )
    return PlaceBoxes(decoder, column, values, format, drawn_on)


def check_no_geometry(source: Source, call: str) -> None:
    """Refuse to move images beside a column that seems to hold places in them, and would stay."""
    boxes, (beneath, _) = box_columns(source), before_user_code(source, np.arange(0))
    declared = {ORIGINAL_SIZE, *(name for values in boxes.values() for name in values)}
    for each in source.schema:
        if each.role in (Role.IMAGE, Role.MASK, Role.BOXES) or each.name in declared:
            continue
        is_count = each.is_scalar and each.name.lower().endswith("s") and each.dtype != str
        is_matrix = (each.ndim or 0) > 1 and (each.dtype is None or each.dtype.kind in "biuf")
        # A list that a map makes beside boxes is likely to have a value for each.
        is_made = bool(source.info.about.boxes and each.ndim) and each.name not in beneath.schema
        if is_matrix or is_made or (not is_count and _GEOMETRY.fullmatch(each.name)):
            raise PipelineError(
                f"{call} would move the images and leave {show(each.name)} as it is. {_DECLARE}, and "
                'masks with .images(column, mode="P"). Put a map that makes the column after the crop, '
                "or remove the column. If it is to stay as it is, name the images in the crop or the "
                'resize, as in columns="image".'
            )


def check_not_moved(source: Source, column: str) -> None:
    """Refuse to decode masks after a step that has moved the images in a way that they can't repeat."""
    from packhorse.media.image_steps import CenterCrop, RandomCrop

    steps = [getattr(each, "step", None) for each in operators(source)]
    functions = [call.function for call in source.info.calls if source.info.about.images]
    if any(isinstance(s, CenterCrop | RandomCrop) for s in steps) or any(
        map(find_geometric, functions)
    ):
        raise PipelineError(
            f"The masks in {show(column)} would not follow the crop or the transform of the images. "
            "Decode them before it."
        )


def boxes_on(source: Source, images: tuple[str, ...]) -> BoxColumns:
    """Return the boxes that lie on some images. Those whose image a map has replaced lie on any."""
    owners = source.info.about.boxes_on
    return {
        name: values
        for name, values in box_columns(source).items()
        if owners.get(name) in images or owners.get(name) not in source.schema
    }


def with_boxes(source: Source, rows: RowCollator) -> RowCollator:
    """Return a collator that also batches the boxes of a source, if it has any."""
    if not (boxes := box_columns(source)):
        return rows
    names = [name for key, values in boxes.items() for name in (key, *values)]
    cut = rows.padding.column in names and (rows.padding.limit or rows.padding.multiple > 1)
    if (
        cut
        or (rows.labels and {rows.labels, LABELS} & {*names})
        or {*rows.probe.declared} & {*names}
    ):
        raise PipelineError(
            f"{listing(names)} come as lists with an entry for each image, so leave out pad_to=, "
            "max_length=, ragged= and labels=. For a model's own form, pass detector=."
        )
    return BoxCollator(
        **{each.name: getattr(rows, each.name) for each in fields(rows)}, boxes=boxes
    )


def with_detector(pipeline: Pipeline, library: str, labels: bool | str | None) -> Pipeline:
    """Return a batched pipeline whose batches are the arguments of a library's detectors."""
    checks.one_of("detector", library, ("torchvision", "transformers"))
    source, rows = pipeline.source, pipeline.collator
    about, boxes = source.info.about, box_columns(source)
    if len(boxes) != 1:
        raise PipelineError(
            f"detector= needs one column of boxes, found {listing(boxes) or 'none'}. {_DECLARE}, or "
            'read them with format="coco" or "yolo".'
        )
    if not isinstance(rows, BoxCollator) or rows.padding != rows.padding.plain:
        raise PipelineError("detector= makes the batch itself, so leave out collate= and padding.")
    ((name, values),) = boxes.items()
    images = [each for each in [about.boxes_on.get(name)] if each in source.schema]
    images = images or [*source.schema.having(Role.IMAGE)]
    if len(images) != 1:
        raise PipelineError(f"detector= needs the image that {show(name)} lie on. Keep its column.")
    likely = [each for each in values if each == LABELS or each in about.classes] or values
    classes = [labels] if labels else likely
    if len(classes) != 1 or classes[0] not in values:
        raise PipelineError(
            "detector= needs the class of each box. Name it with labels=, among the columns that are "
            f"declared with per_box=: {listing(values) or 'none'}."
        )
    image = source.schema[str(images[0])]
    if library == "torchvision" and image.dtype == np.float32 and image.name in about.normalized:
        raise PipelineError(
            "torchvision's detectors normalize their images themselves, so leave out .normalize(). "
            "The model takes image_mean= and image_std=."
        )
    taken = {"boxes", LABELS if library == "torchvision" else "class_labels"} - {name, classes[0]}
    if clash := taken.intersection(source.schema.names):
        raise PipelineError(f"The targets have {listing(clash)} of their own. Rename that column.")
    given = {each.name: getattr(rows, each.name) for each in fields(rows)}
    collator = DetectorCollator(**given, library=library, image=image.name, classes=str(classes[0]))
    return replace(pipeline, collator=collator)
