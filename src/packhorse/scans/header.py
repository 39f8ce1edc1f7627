"""The header of a scan in a form that all formats share, which is all that planning needs."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from packhorse.errors import Fault, require
from packhorse.util.arrays import Array

LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""From the patient's coordinates of DICOM and ITK to those of NIfTI, which are RAS."""
MILLIMETRES = {"m": 1e3, "cm": 10.0, "mm": 1.0, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "nm": 1e-6}
MILLIMETRES |= {"meter": 1e3, "micron": 1e-3, "micrometer": 1e-3, "nanometer": 1e-6}
"""The length of each unit that a header may name."""


@dataclass(frozen=True, slots=True)
class FileStamp:
    """A file's path, size and time of change, which show whether it has changed since it was opened."""

    path: str
    size: int
    modified: int

    @classmethod
    def of(cls, path: str) -> "FileStamp":
        """Stamp a file as it is now."""
        try:
            found = os.stat(path)
        except ValueError:
            raise Fault("its path has a character that no file's name can have. Mend it.") from None
        if not os.path.isfile(path):
            raise Fault("it is not a regular file. Save its contents to one.")
        return cls(os.path.abspath(path), found.st_size, found.st_mtime_ns)


@dataclass(frozen=True, slots=True)
class ScanHeader:
    """What a scan's file says of its voxels, and the function that decodes them.

    ``voxels`` gives an array of ``shape``: three axes of space, and a fourth that may be 1. A stored
    value times ``slope``, plus ``intercept``, is in real units. ``affine`` takes voxels to RAS in
    millimetres, and is a mere guess unless ``oriented``. ``channels`` says that the fourth axis is
    known to be such, as colours are. ``warning`` is something to tell the user. ``series`` is a
    digest of a DICOM series' id, and None for other formats.
    """

    shape: tuple[int, int, int, int]
    dtype: np.dtype[Any]
    voxels: Callable[[], Array]
    files: tuple[FileStamp, ...]
    affine: Array
    oriented: bool = True
    slope: float = 1.0
    intercept: float = 0.0
    channels: bool = False
    warning: str = ""
    series: str | None = None

    @property
    def nbytes(self) -> int:
        """The number of bytes that the voxels take in their stored type."""
        return math.prod(self.shape) * self.dtype.itemsize


def four_axes(shape: Any) -> tuple[int, int, int, int]:
    """Bring a shape to four axes, by adding axes of 1 or by dropping those beyond the third.

    >>> four_axes((4, 5)), four_axes((4, 5, 6, 1, 3))
    ((4, 5, 1, 1), (4, 5, 6, 3))
    """
    sizes = [int(size) for size in shape]
    if not sizes or min(sizes) < 1:
        raise Fault(f"its shape is {tuple(sizes)}, which holds no voxels. Export it again.")
    beyond = [size for size in sizes[3:] if size > 1]
    if len(beyond) > 1:
        raise Fault(f"its shape is {tuple(sizes)}, and a scan has at most four axes. Split it up.")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z, beyond[0] if beyond else 1


def in_millimetres(affine: Array, units: list[str]) -> Array:
    """Convert an affine from its axes' units to millimetres. Unknown units are left as they are."""
    scales = [MILLIMETRES.get(unit.lower().removesuffix("s"), 1.0) for unit in units]
    return np.asarray(np.diag([*[*scales, 1.0, 1.0, 1.0][:3], 1.0]) @ affine)


def check_real_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Refuse voxels that are not real numbers."""
    if dtype.kind not in "biuf":
        raise Fault(f"its voxels are {dtype.name}. Save real numbers, such as their magnitude.")
    return dtype


def require_library(name: str, purpose: str) -> ModuleType:
    """Import a library of the extra "scans", or raise an error that says how to install it."""
    return require(name, purpose, ', or `pip install "packhorse[scans]"` for every format of scan')
