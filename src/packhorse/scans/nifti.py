"""Reading NIfTI 1 and 2. nibabel parses the header, and the affine is then put in millimetres."""

import logging
import os
from typing import Any

import numpy as np

from packhorse.errors import Fault
from packhorse.scans.geometry import TOLERANCE, grid_distance
from packhorse.scans.header import (
    FileStamp,
    ScanHeader,
    check_real_type,
    four_axes,
    in_millimetres,
    require_library,
)
from packhorse.scans.raw import GZIP, RawVoxels, VoxelCompression

_SIZES = {size.to_bytes(4, order): size for size in (348, 540) for order in ("little", "big")}
_UNITS = {1: "m", 3: "um"}
_SILENT = logging.Logger("packhorse.nifti", logging.CRITICAL + 1)


def is_nifti(head: bytes) -> bool:
    """Return whether a file's first bytes are those of NIfTI."""
    return head[:4] in _SIZES


def read_header(file: FileStamp, head: bytes, compression: VoxelCompression) -> ScanHeader:
    """Parse the header of a NIfTI file, from ``head``, which is its beginning once decompressed."""
    nibabel, size = require_library("nibabel", "Reading NIfTI"), _SIZES[head[:4]]
    if len(head) < size:
        raise Fault("it ends within its header, so it is truncated. Copy it again.")
    fields = (nibabel.Nifti1Header if size == 348 else nibabel.Nifti2Header)(
        head[:size], check=False
    )
    magic = fields["magic"].item()[:2]
    if magic not in (b"n+", b"ni"):
        raise Fault("it is Analyze, which does not say where left is. Convert it to NIfTI.")
    if 3000 <= fields["intent_code"] < 3100:
        raise Fault(
            "it is CIFTI, whose values lie on surfaces and not on a grid. Read it with load=."
        )
    try:
        # Its repairs are slow, and matter only to the qform.
        if not 0 < fields["sform_code"] < 5 or fields["qform_code"]:
            fields.check_fix(_SILENT, 40)
        shape, dtype = four_axes(fields.get_data_shape()), fields.get_data_dtype()
        slope, intercept = fields.get_slope_inter()
        offset, affine = int(fields.get_data_offset()), fields.get_best_affine()
    except (nibabel.spatialimages.HeaderDataError, ValueError, KeyError, OverflowError) as error:
        raise Fault(f"its header is damaged ({error}). Export it again.") from None
    files: tuple[FileStamp, ...] = (file,)
    if magic == b"ni":
        files = file, _voxels_beside(file.path)
        with open(files[1].path, "rb") as voxels:
            is_gzip = voxels.read(3) == GZIP and files[1].path.endswith(".gz")
            compression = "gzip" if is_gzip else None
    else:
        offset = max(offset, size + 4)
    colours = len(dtype.names or ())
    if colours and shape[3] == 1:
        raw = RawVoxels(
            files[-1], 0, compression, offset, np.dtype("u1"), (colours, *shape[:3]), (1, 2, 3, 0)
        )
        shape = (*shape[:3], colours)
    else:
        raw = RawVoxels(files[-1], 0, compression, offset, check_real_type(dtype), shape)
    return ScanHeader(
        shape,
        raw.dtype,
        raw,
        files,
        in_millimetres(affine, [_UNITS.get(int(fields["xyzt_units"]) & 7, "mm")] * 3),
        oriented=bool(fields["sform_code"] or fields["qform_code"]),
        slope=1.0 if slope is None or colours else float(slope),
        intercept=0.0 if slope is None or colours else float(intercept or 0),
        channels=bool(colours or (fields["dim"][0] > 4 and fields["dim"][4] == 1)),
        warning=_qform_warning(fields, shape),
    )


def _voxels_beside(path: str) -> FileStamp:
    stem = os.path.splitext(path.removesuffix(".gz"))[0]
    for name in (stem + ending for ending in (".img", ".img.gz", ".IMG")):
        if os.path.isfile(name):
            return FileStamp.of(name)
    raise Fault("it is a header whose .img file is missing. Put that beside it.")


def _qform_warning(fields: Any, shape: tuple[int, ...]) -> str:
    """Return a warning if the qform, which other tools prefer, puts the scan elsewhere, or else ""."""
    if not (fields["sform_code"] and fields["qform_code"]):
        return ""
    try:
        apart = grid_distance(fields.get_sform(), fields.get_qform(), shape)
    except ValueError:
        return ""
    if not apart > 5 * TOLERANCE:
        return ""
    return (
        f"its sform and its qform are up to {apart:.1f} voxels apart. The sform is used, as in "
        "nibabel; other tools may use the qform."
    )
