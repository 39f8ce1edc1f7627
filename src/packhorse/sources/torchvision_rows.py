"""Handing masks to torchvision's v2 transforms, which take every Pillow image for a picture."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.util.arrays import is_mask, mask_of


def minding_masks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a map's function in a form under which torchvision never takes a mask for a picture.

    A transform is given its own kind of masks. A function around one is held to what it returns.
    """
    if (v2 := sys.modules.get("torchvision.transforms.v2")) is None:
        return function
    call = _transformed if isinstance(function, v2.Transform) else _checked
    return partial(call, function, sys.modules["torchvision.tv_tensors"])


def _masks_in(row: Any) -> list[str]:
    """Return the columns of masks in a row, or in a batch of rows."""
    items = row.items() if isinstance(row, Mapping) else ()
    return [name for name, value in items if is_mask(_first(value))]


def _first(value: Any) -> Any:
    return value[0] if type(value) is list and value else value


def _transformed(transform: Any, tv_tensors: Any, row: Any, *more: Any) -> Any:
    def wrapped(value: Any) -> Any:
        if type(value) is list:
            return list(map(wrapped, value))
        return tv_tensors.Mask(np.array(value, np.int64)) if is_mask(value) else value

    def unwrapped(value: Any) -> Any:
        if type(value) is list:
            return list(map(unwrapped, value))
        whole = isinstance(value, tv_tensors.Mask) and not value.is_floating_point()
        return mask_of(value.numpy()) if whole and value.ndim == 2 else value

    if not (masks := _masks_in(row)):
        return transform(row, *more)
    made = transform({**row, **{name: wrapped(row[name]) for name in masks}}, *more)
    if not isinstance(made, Mapping):
        return made
    return {name: unwrapped(value) if name in masks else value for name, value in made.items()}


def _checked(function: Any, tv_tensors: Any, row: Any, *more: Any) -> Any:
    masks = _masks_in(row)
    made = function(row, *more)
    for name in masks if isinstance(made, Mapping) else ():
        if isinstance(_first(made.get(name)), tv_tensors.Image):
            raise PipelineError(
                f"A transform of torchvision has taken the masks in {show(name)} for pictures, which "
                "it scales and blends. Pass the transform itself to .map(), or give it "
                f"tv_tensors.Mask(row[{show(name)}])."
            )
    return made
