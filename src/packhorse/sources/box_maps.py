"""Maps of rows with boxes: torchvision's transforms move them, and none may leave them behind."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from operator import is_
from typing import Any

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.sources.base import Call
from packhorse.sources.boxes import chosen_values, has_area
from packhorse.sources.torchvision_names import find_geometric, may_name
from packhorse.store.metadata import DatasetMetadata
from packhorse.util.arrays import as_numpy, is_array

_INDEX = "labels"
"""The key under which torchvision looks for what to drop with a box."""


def minding_boxes(
    run: Callable[..., Any], call: Call, about: DatasetMetadata
) -> Callable[..., Any]:
    """Wrap ``run``, which calls the function of a map, for rows that have boxes."""
    v2 = sys.modules.get("torchvision.transforms.v2")
    if v2 and isinstance(call.function, v2.Transform) and not (call.batched or call.random):
        return partial(_transformed, run, about)
    # A function that names the boxes may move them on some visits, and only change colours on others.
    moves = bool(find_geometric(call.function)) and not any(
        may_name(call.function, name) for name in about.boxes
    )
    return partial(_checked, run, call, about, moves)


def size_of_image(image: Any) -> tuple[int, ...] | None:
    """Return the height and the width of an image, or of an array with its channels first or last."""
    if hasattr(image, "getbands"):
        return tuple(image.size[::-1])
    if not is_array(image) or image.ndim < 2:
        return None
    return tuple(image.shape[:2] if image.shape[-1] <= 4 < image.shape[0] else image.shape[-2:])


def _checked(
    run: Any, call: Call, about: DatasetMetadata, moves: bool, given: Any, *more: Any
) -> Any:
    """Run a function, and refuse its result if it has moved an image and not touched the boxes."""

    def each(value: Any) -> list[Any]:
        return list(value) if call.batched else [value]

    before = [
        (name, given[name], [np.array(b) for b in map(as_numpy, each(given[name]))], on, given[on])
        for name, on in about.boxes_on.items()
        if isinstance(given, Mapping) and name in given and on in given
        if name not in call.removed
    ]
    sizes = [list(map(size_of_image, each(image))) for *_, image in before]
    result = run(given, *more)
    after = {**given, **result} if before and isinstance(result, Mapping) else {}
    for (name, boxes, copies, on, image), old in zip(before, sizes, strict=True):
        now = after.get(
            name
        )  # A transform makes a new list of a batch's boxes, even if it leaves them.
        same = now is boxes or (call.batched and type(now) is list and all(map(is_, now, boxes)))
        if not same or not all(map(np.array_equal, copies, each(boxes))):
            continue
        new = list(map(size_of_image, each(after[on])))
        moved = None not in new and (new != old or (moves and after[on] is not image))
        if moved and any(map(len, copies)):
            raise PipelineError(
                f"{call.stage} {'moves the pixels' if new == old else 'changes the size'} of "
                f"{show(on)}, and leaves the boxes in {show(name)} as they were. Use .random_crop() or "
                ".resize(), or give a v2 transform of torchvision straight to .map(), without "
                "column= or batched=: those move the boxes. Or return the boxes from a function of "
                "the row, as a copy if they are still right."
            )
    return result


def _transformed(transform: Any, about: DatasetMetadata, row: Any) -> Any:
    """Run a v2 transform on a row's images, masks and boxes, and drop the boxes that it empties."""
    pairs = [(n, on) for n, on in about.boxes_on.items() if isinstance(row, Mapping) and n in row]
    if not pairs:
        return transform(row)
    torch, wrappers = sys.modules["torch"], sys.modules["torchvision.tv_tensors"]
    sample = {}
    for name, value in row.items():
        if hasattr(value, "getbands") or isinstance(value, wrappers.Image | wrappers.Mask):
            sample[name] = value
    for name, on in pairs:
        if (size := size_of_image(row.get(on))) is None:
            raise PipelineError(f"The boxes in {show(name)} have lost their image, {show(on)}.")
        sample[on] = sample[on] if on in sample else wrappers.Image(row[on])
        corners = np.array(as_numpy(row[name]), np.float32).reshape(-1, 4)
        sample[name] = wrappers.BoundingBoxes(corners, format="XYXY", canvas_size=size)
    first = pairs[0][0]
    made = dict(transform(sample | {_INDEX: torch.arange(len(sample[first]))}))
    index = as_numpy(made.pop(_INDEX))
    for name, on in pairs:
        format = getattr(made[name], "format", wrappers.BoundingBoxFormat.XYXY)
        left = index if name == first else np.arange(len(sample[name]))
        if format is not wrappers.BoundingBoxFormat.XYXY or len(left) != len(made[name]):
            raise PipelineError(
                f"The transform must leave {show(name)} as x0, y0, x1, y1, with its labels. Leave out "
                "ConvertBoundingBoxFormat and labels_getter=; .batch(detector=) converts the boxes."
            )
        height, width = size_of_image(made[on]) or (0, 0)
        corners = as_numpy(made[name]).clip(0, [width, height] * 2).astype(np.float32)
        kept = np.isin(np.arange(len(sample[name])), left[has_area(corners)])
        made[name] = corners[has_area(corners)]
        made |= {k: chosen_values(row[k], kept) for k in about.boxes[name] if k in row}
    return made
