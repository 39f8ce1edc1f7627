"""Maps of rows with images: masks stay masks, and torchvision's v2 transforms know each for what it is.

Those take every Pillow image for a picture, and pass over a NumPy array in silence.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.sources.base import Call
from packhorse.sources.torchvision_names import find_geometric, is_transform, may_name
from packhorse.util.arrays import is_mask, mask_of


def minding_images(call: Call, normalized: tuple[str, ...]) -> Callable[..., Any]:
    """Return the function of a map, for rows with images. Those in ``normalized`` are arrays."""
    function, v2 = call.function, sys.modules.get("torchvision.transforms.v2")
    moves = find_geometric(function)
    if call.column is not None:
        arrays = call.column in normalized and is_transform(function)
        function = partial(
            on_column, partial(_on_tensor, function) if arrays else function, call.column
        )
    elif v2 and isinstance(function, v2.Transform):
        function = partial(_transformed, function, normalized, moves)
        moves = None
    return partial(_checked, function, call, moves, {})


def on_column(function: Callable[..., Any], column: str, row: Any, *more: Any) -> dict[str, Any]:
    """Call a function with one value of a row, and return the column that changes."""
    return {column: function(row[column], *more)}


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the value of one row, or to each of a batch's."""
    return list(map(function, value)) if type(value) is list else function(value)


def _first(value: Any) -> Any:
    return value[0] if type(value) is list and value else value


def _masks_in(row: Any) -> list[str]:
    """Return the columns of masks in a row, or in a batch of rows."""
    items = row.items() if isinstance(row, Mapping) else ()
    return [name for name, value in items if is_mask(_first(value))]


def _wrapped(value: Any) -> Any:
    """Return a mask or a normalised image in torchvision's class for it."""
    tv_tensors = sys.modules["torchvision.tv_tensors"]
    if is_mask(value):
        return tv_tensors.Mask(np.array(value, np.int64))
    return tv_tensors.Image(value) if getattr(value, "dtype", None) == np.float32 else value


def _unwrapped(value: Any) -> Any:
    whole = isinstance(value, sys.modules["torchvision.tv_tensors"].Mask) and value.ndim == 2
    return mask_of(value.numpy()) if whole and not value.is_floating_point() else value


def _on_tensor(transform: Any, value: Any, *more: Any) -> Any:
    torch = sys.modules["torch"]
    return transform(_each(torch.as_tensor, value), *more)


def _transformed(
    transform: Any, normalized: tuple[str, ...], moves: str | None, row: Any, *more: Any
) -> Any:
    if not isinstance(row, Mapping):
        return transform(row, *more)
    masks = _masks_in(row)
    names = [*masks, *(name for name in normalized if name in row)]
    made = transform({**row, **{name: _each(_wrapped, row[name]) for name in names}}, *more)
    if not isinstance(made, Mapping):
        return made
    for name in row if moves and masks else ():
        if type(left := _first(made.get(name))) is np.ndarray and left.ndim > 2:
            raise PipelineError(
                f"{moves} moves the masks, and passes over the array in {show(name)}. Keep that a "
                "Pillow image, or begin the transforms with v2.ToImage()."
            )
    return {name: _each(_unwrapped, v) if name in masks else v for name, v in made.items()}


def _as_ids(value: Any) -> Any:
    """Return a grey image that was made of a mask as a mask, as its numbers are still class ids."""
    return (
        mask_of(np.asarray(value, np.uint8)) if getattr(value, "mode", "") in ("L", "1") else value
    )


def _checked(
    function: Any, call: Call, moves: str | None, named: dict[str, bool], row: Any, *more: Any
) -> Any:
    """Run a function, keep its masks class ids, and refuse it if it has left one behind."""
    if not (masks := _masks_in(row)):
        return function(row, *more)
    before, tv_tensors = dict(row), sys.modules.get("torchvision.tv_tensors")
    if not isinstance(made := function(row, *more), Mapping):
        return made
    images = [name for name, value in before.items() if hasattr(_first(value), "getbands")]
    changed = any(made.get(name, before[name]) is not before[name] for name in images)
    for name in masks:
        value = made.get(name, before[name])
        if tv_tensors and isinstance(_first(value), tv_tensors.Image):
            raise PipelineError(
                f"A transform of torchvision has taken the masks in {show(name)} for pictures, which "
                "it scales and blends. Pass the transform itself to .map(), or give it "
                f"tv_tensors.Mask(row[{show(name)}])."
            )
        if moves and changed and value is before[name] and name not in call.removed:
            if name not in named:
                named[name] = may_name(call.function, name)
            if not named[name]:
                raise PipelineError(
                    f"{call.stage} uses {moves}, and leaves the masks in {show(name)} as they were. "
                    "Use .random_crop() or .resize(), or give a v2 transform of torchvision straight "
                    "to .map(). If the masks are still right, return them too."
                )
        if getattr(_first(value), "mode", "") in ("L", "1"):
            made = made if isinstance(made, dict) else dict(made)
            made[name] = _each(_as_ids, value)
    return made
