"""Images as one array, batch by channels by height by width. By default it is float32 from 0 to 1.

Masks of class ids become int64, batch by height by width.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from packhorse.collate.batch import map_leaves
from packhorse.errors import DataError
from packhorse.media.levels import BYTES, Levels
from packhorse.messages import show
from packhorse.sources.steps import Place
from packhorse.sources.visit import Visit, spread
from packhorse.util.arrays import PLAIN_MODES, Array, as_numpy, is_array

if TYPE_CHECKING:
    from packhorse.media.picture import Picture


def stack_images(values: Any, place: Place, visit: Visit) -> Any:
    """Stack each list of images in a batch, however deep it lies."""

    def stacked(column: Any) -> Any:
        pictures = _pictures_in(column, place)
        return column if pictures is None else _written(pictures, Levels(), visit)

    return map_leaves(stacked, values, lists=False)


def stack_image_columns(
    values: dict[str, Any], place: Place, visit: Visit, dtype: str, typed: tuple[str, ...]
) -> dict[str, Levels]:
    """Replace each list of images by an array of ``dtype``, which the columns ``typed`` also get.

    Returns the columns whose conversion is left to the delivery, each with its rule.
    """
    unfinished, for_device = {}, visit.trace is not None and visit.trace.for_device
    for name, column in values.items():
        levels, late = Levels(dtype=dtype), False
        if (pictures := _pictures_in(column, place)) is not None:
            first = pictures[0]
            levels = (first.levels or levels)._replace(dtype=dtype)
            if dtype == "uint8" and (first.levels or first.mode == "F"):
                raise _not_bytes(name, place)
            late = for_device and first.mode != "F" and levels != BYTES
            values[name] = _written(pictures, BYTES if late else levels, visit)
            if first.is_mask:
                continue
        elif name in typed and is_array(column):
            given = as_numpy(column)
            if given.dtype == dtype:
                continue
            if dtype == "uint8":
                raise _not_bytes(name, place)
            values[name] = levels.of_floats(
                given / np.float32(255) if given.dtype == np.uint8 else given
            )
        else:
            values[name] = stack_images(column, place, visit)
            continue
        if late or dtype == "bfloat16":
            unfinished[name] = levels
    return unfinished


def _not_bytes(name: str, place: Place) -> DataError:
    return DataError(
        f'{place(0)}: {show(name)} holds floats, which dtype="uint8" can\'t. Leave out dtype=. With '
        "device= on the Loader, normalized images still reach the device as bytes."
    )


def stack_alike(images: list[Any]) -> Any:
    """Stack some samples' images if they are arrays of one shape, and else return them as they are."""
    alike = all(map(is_array, images)) and len({tuple(image.shape) for image in images}) == 1
    return np.stack(list(map(as_numpy, images))) if alike else images or np.empty(0, np.float32)


def _pictures_in(column: Any, place: Place) -> "list[Picture] | None":
    """Return a list of images as pictures that fit in one array, or None for any other column."""
    from packhorse.media.picture import Picture, is_put_off

    if not isinstance(column, list) or not column:
        return None
    if not all(is_put_off(each) or hasattr(each, "getbands") for each in column):
        return None
    pictures: list[Any] = list(map(Picture.of, column))
    forms = [p and (p.size, p.is_mask or p.mode, p.levels) for p in pictures]
    if forms[0] and forms.count(forms[0]) == len(forms):
        return pictures
    row = next(at for at, form in enumerate(forms) if not form or form != forms[0])
    if forms[row] and forms[row][0] != forms[0][0]:
        (width, height), first = forms[row][0], forms[0][0]
        raise DataError(
            f"{place(row)}: the image is {height} high and {width} wide, and another is {first[1]} by "
            f"{first[0]}. Pass size= where the images are read, or resize them in a .map()."
        )
    if forms[row] and forms[row][1] == forms[0][1]:
        raise DataError(
            f"{place(row)}: the image is not normalized as another in its batch is. Put .normalize() "
            "after ph.mix()."
        )
    raise DataError(
        f'{place(row)}: a map has left the image in mode "{column[row].mode}". Give all one of the '
        f'modes {", ".join(PLAIN_MODES)}; read masks with mode="P".'
    )


def _written(pictures: "list[Picture]", levels: Levels, visit: Visit) -> Array:
    """Decode some pictures into one array, on all the worker threads that are idle."""
    first, trace = pictures[0], visit.trace
    shape = (len(pictures), *(() if first.is_mask else (first.channels,)), *first.size[::-1])
    dtype = np.int64 if first.is_mask else levels.numpy_type
    out = (np.empty if trace is None or trace.buffers is None else trace.buffers.empty)(
        shape, dtype
    )
    spread(visit, partial(_write, levels), list(zip(pictures, out, strict=True)))
    return out


def _write(levels: Levels, job: "tuple[Picture, Array]") -> None:
    job[0].write(job[1], levels)
