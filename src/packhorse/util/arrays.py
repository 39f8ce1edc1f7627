"""The array types that every layer shares."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Ints: TypeAlias = npt.NDArray[np.int64]

IGNORE = -100
"""The label that PyTorch's losses leave out."""

MOST_AXES = 64
"""The most axes that NumPy allows. Lists that are nested more deeply stay lists."""

TOKENS = "input_ids"
"""The column that holds token ids."""

PLAIN_MODES = ("RGB", "L", "RGBA", "F")
"""The modes of a Pillow image whose pixels are all that there is to it."""

GREYS = [level for level in range(256) for _ in "RGB"]
"""The palette of an image of class ids, in which each id is its own grey."""


JPEG = " as JPEG"
"""What follows the mode of a stored image whose bytes are a JPEG file's. It is stored format."""


class RawImage:
    """An image as a store holds it, whose ``pixels`` are a flat view of its bytes, or of a ``jpeg``."""

    __slots__ = ("height", "jpeg", "mode", "pixels", "width")

    def __init__(self, mode: str, width: int, height: int, pixels: Array) -> None:
        self.mode, self.jpeg = mode.removesuffix(JPEG), mode.endswith(JPEG)
        self.width, self.height, self.pixels = width, height, pixels

    def to_pillow(self) -> Any:
        """Return a copy as a Pillow image."""
        from PIL import Image

        if self.jpeg:
            import simplejpeg

            grey = self.mode == "L"
            pixels = simplejpeg.decode_jpeg(self.pixels, "GRAY" if grey else "RGB")
            return Image.frombytes(self.mode, (self.width, self.height), pixels.data)
        image = Image.frombytes(self.mode, (self.width, self.height), self.pixels.data)
        if self.mode == "P":
            image.putpalette(GREYS)
        return image


def is_mask(image: Any) -> bool:
    """Return whether a value is a Pillow image of whole numbers that stand for no colours."""
    mode = getattr(image, "mode", None)
    return mode == "I" or (mode == "P" and image.getpalette() == GREYS)


def mask_of(ids: Array) -> Any:
    """Return class ids as a Pillow image in mode "P", or in mode "I" if they don't fit a byte."""
    from PIL import Image

    if ids.min() < 0 or ids.max() > 255:
        return Image.fromarray(ids.astype(np.int32))
    # Pillow resizes an image with a palette by nearest, whatever a transform asks for.
    mask = Image.fromarray(ids.astype(np.uint8))
    mask.putpalette(GREYS)
    return mask


def is_plain_image(image: Any) -> bool:
    """Return whether a value is a Pillow image that its mode and its pixels describe in full."""
    return getattr(image, "mode", None) in PLAIN_MODES or is_mask(image)


def round_up(lengths: Ints, multiple: int) -> Ints:
    """Return the least multiples that hold some lengths."""
    return lengths + -lengths % multiple


def is_run(rows: Ints) -> bool:
    """Return whether rows are several that follow each other, so that a slice gives them."""
    return bool(
        len(rows) > 1 and rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all()
    )


def offsets_of(lengths: Array) -> Ints:
    """Return where each run begins when the runs lie end to end, and where the last one ends.

    >>> offsets_of(np.array([2, 0, 3])).tolist()
    [0, 2, 2, 5]
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def runs(starts: Ints | int, lengths: Ints) -> Ints:
    """Return the ranges ``start .. start + length``, end to end.

    >>> runs(np.array([10, 0]), np.array([2, 3])).tolist()
    [10, 11, 0, 1, 2]
    """
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def id_type(largest: int) -> np.dtype[Any]:
    """Return the narrowest type that holds every token id from 0 to ``largest``."""
    return np.min_scalar_type(largest) if largest < 2**32 else np.dtype(np.int64)


def is_array(value: object) -> bool:
    """Return whether a value is a NumPy array or scalar, or a tensor."""
    return hasattr(value, "__array__") and hasattr(value, "shape") and hasattr(value, "dtype")


def as_numpy(value: Any) -> Array:
    """Return an array or a CPU tensor as a NumPy array, without a copy."""
    return np.asarray(value.detach() if hasattr(value, "detach") else value)


def size_of(value: Any) -> int:
    """Estimate how many bytes a value takes, such as a batch or a row."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    if isinstance(value, str | bytes):
        return len(value) + 50
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    if hasattr(value, "getbands"):  # An image.
        return int(value.width * value.height * len(value.getbands()))
    if is_dataclass(value):
        return sum(size_of(getattr(value, field.name)) for field in fields(value))
    attributes = getattr(value, "__dict__", {}).values()
    return 32 + sum(int(getattr(attribute, "nbytes", 0)) for attribute in attributes)


def read_only(array: Array) -> Array:
    """Return a plain view of an array that can't be written to."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, slots=True)
class Ragged:
    """Rows of different lengths: row ``i`` is ``values[offsets[i]:offsets[i + 1]]``."""

    values: Array
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def lengths(self, rows: Ints | None = None) -> Ints:
        """Return the lengths of the given rows, or of all."""
        if rows is None:
            return self.offsets[1:] - self.offsets[:-1]
        return self.offsets[1:][rows] - self.offsets[rows]

    def take(self, rows: Ints) -> "Ragged":
        """Return a copy of the given rows."""
        starts = self.offsets[rows]
        return self.spans(starts, self.offsets[1:][rows] - starts)

    def spans(self, starts: Ints, lengths: Ints) -> "Ragged":
        """Copy some spans of the values, each as a row."""
        offsets = offsets_of(lengths)
        if len(starts) and offsets[-1] > 128 * len(starts):
            # Long rows are copied faster whole than through an index of every value.
            spans = map(slice, starts.tolist(), (starts + lengths).tolist())
            return Ragged(np.concatenate(list(map(self.values.__getitem__, spans))), offsets)
        return Ragged(self.values[runs(starts, lengths)], offsets)

    def split(self) -> list[Array]:
        """Return one view for each row."""
        bounds = self.offsets.tolist()
        return list(map(self.values.__getitem__, map(slice, bounds, bounds[1:])))


def as_ragged(rows: Array | Ragged) -> Ragged:
    """View an array of two axes or more as ragged rows that happen to have one length."""
    if isinstance(rows, Ragged):
        return rows
    flat = rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
    return Ragged(flat, np.arange(len(rows) + 1) * rows.shape[1])
