"""Reading NRRD and MetaImage: a header of text, with the voxels after it or in a file beside it."""

import math
import os
import re
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from packhorse import limits
from packhorse.errors import Fault
from packhorse.messages import show
from packhorse.scans.header import (
    LPS,
    FileStamp,
    ScanHeader,
    four_axes,
    in_millimetres,
    require_library,
)
from packhorse.scans.raw import GZIP, RawVoxels, VoxelCompression
from packhorse.util.arrays import Array

_META = re.compile(rb"^\s*(ObjectType|NDims)\s*=", re.MULTILINE)
_META_END = re.compile(rb"^[ \t]*ElementDataFile[ \t]*=[^\n]*\n?", re.MULTILINE)
_SIZES = {"char": 1, "short": 2, "int": 4, "long": 4, "long_long": 8}
_META_TYPES = {
    **{f"met_{name}": f"i{size}" for name, size in _SIZES.items()},
    **{f"met_u{name}": f"u{size}" for name, size in _SIZES.items()},
    "met_float": "f4",
    "met_double": "f8",
}
_NRRD_COMPRESSIONS: dict[str, VoxelCompression] = {
    "raw": None,
    "gzip": "gzip",
    "gz": "gzip",
    "bzip2": "bzip2",
    "bz2": "bzip2",
}
_SPACES = {"ras": (1, 1, 1), "las": (-1, 1, 1), "lps": (-1, -1, 1)}
_DAMAGE = (KeyError, ValueError, IndexError, TypeError, StopIteration)


def is_meta(head: bytes) -> bool:
    """Return whether a file's first bytes are those of a MetaImage."""
    return _META.search(head) is not None


def _check_length(size: int) -> None:
    if size > (limit := limits.SCAN_HEADER_BYTES).value:
        raise Fault(f"its header has no end within {limit}. {limit.remedy}")


def _damaged_error() -> Fault:
    # No part of the header is shown, as exporters copy patients' details into it.
    return Fault("its header is incomplete or damaged. Export it again.")


def _voxel_file(header: FileStamp, name: str) -> FileStamp:
    """Find the file of voxels that a header names, which must be in or under the header's folder."""
    if name.split()[:1] == ["LIST"] or "%" in name:
        raise Fault("its voxels are spread over several files. Save it as one.")
    folder = os.path.dirname(header.path)
    path = os.path.abspath(os.path.join(folder, name.replace("\\", "/")))
    if os.path.commonpath([folder, path]) != folder:  # It was written elsewhere, and moved.
        path = os.path.join(folder, os.path.basename(path))
    if not os.path.isfile(path):
        raise Fault("the file of voxels that its header names is missing. Put that beside it.")
    return FileStamp.of(path)


def _affine(directions: Array, origin: Array) -> Array:
    """Build an affine from one row of directions for each axis of space, of which there may be two."""
    affine = np.eye(4)
    affine[: directions.shape[1], : len(directions)] = directions.T
    affine[: len(origin), 3] = origin
    if len(directions) == 2:
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    return affine


def _raw_voxels(
    file: FileStamp,
    start: int,
    compression: VoxelCompression,
    skip: int,
    dtype: Any,
    sizes: list[int],
    other: int,
) -> RawVoxels:
    """Describe where the voxels lie in their file.

    ``other`` is the axis that is not of space. A ``skip`` of -1 puts the voxels at the end.
    """
    if len(sizes) > 4 or min(sizes) < 1:
        raise Fault(
            f"its shape is {tuple(sizes)}, and a scan has one to four axes. Export it again."
        )
    if skip == -1 and compression is None:
        skip = max(0, file.size - start - math.prod(sizes) * dtype.itemsize)
    axes = (*(axis for axis in range(4) if axis != other), other)
    return RawVoxels(file, start, compression, skip, dtype, (*sizes, 1, 1, 1)[:4], axes)


def _header(
    file: FileStamp, raw: RawVoxels, affine: Array, oriented: bool, channels: bool
) -> ScanHeader:
    shape = four_axes([raw.shape[axis] for axis in raw.axes])
    files = tuple(dict.fromkeys([file, raw.file]))
    return ScanHeader(shape, raw.dtype, raw, files, affine, oriented, channels=channels)


def meta_header(file: FileStamp) -> ScanHeader:
    """Read the header of an ``.mha`` or ``.mhd`` file."""
    with open(file.path, "rb") as stream:
        text = stream.read(1 << 14)
        if (end := _META_END.search(text)) is None or end.end() == len(text):
            text += stream.read(min(limits.SCAN_HEADER_BYTES.value, file.size))
    end = _META_END.search(text)
    _check_length(len(text) if end is None else end.end())
    if end is None:
        raise _damaged_error()
    lines = os.fsdecode(text[: end.end()]).removeprefix("\ufeff").splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (s.partition("=") for s in lines)}

    def numbers(default: Array, *names: str) -> Array:
        given = next((fields[name] for name in names if name in fields), None)
        return default if given is None else np.array(given.split(), float).reshape(default.shape)

    def true(*names: str) -> bool:
        return any(fields.get(name, "").lower() in ("true", "1") for name in names)

    try:
        sizes = [int(size) for size in fields["DimSize"].split()]
        count, channels = len(sizes), int(fields.get("ElementNumberOfChannels", 1))
        order = ">" if true("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
        dtype = np.dtype(order + _META_TYPES[fields["ElementType"].lower().removesuffix("_array")])
        spacing = numbers(np.ones(count), "ElementSpacing", "ElementSize")
        turned = numbers(np.eye(count), "TransformMatrix", "Rotation", "Orientation")
        origin = numbers(np.zeros(count), "Offset", "Origin", "Position")
        affine = LPS @ _affine((turned * spacing[:, None])[:3, :3], origin[:3])
        affine = in_millimetres(affine, [fields.get("DistanceUnits", "mm")] * min(3, count))
        slope = float(fields.get("ElementToIntensityFunctionSlope", 1))
        intercept = float(fields.get("ElementToIntensityFunctionOffset", 0))
        skip, claimed = int(fields.get("HeaderSize", 0)), int(fields.get("CompressedDataSize", 0))
    except _DAMAGE:
        raise _damaged_error() from None
    if "BinaryData" in fields and not true("BinaryData"):
        raise Fault("its voxels are written as text. Save it as binary.")
    local = fields["ElementDataFile"].upper() == "LOCAL"
    data, start = (file, end.end()) if local else (_voxel_file(file, fields["ElementDataFile"]), 0)
    if skip > 0:
        start, skip = skip, 0
    compression: VoxelCompression = None
    if true("CompressedData"):
        if start + claimed > data.size:
            raise Fault(
                f"its header needs {start + claimed:,} bytes, and the file holds {data.size:,}, so "
                "it is truncated. Copy it again."
            )
        with open(data.path, "rb") as stream:
            stream.seek(start)
            compression, skip = "gzip" if stream.read(3) == GZIP else "zlib", 0
    sizes, other = ([channels, *sizes], 0) if channels > 1 else (sizes, 3)
    raw = _raw_voxels(data, start, compression, skip, dtype, sizes, other)
    return replace(_header(file, raw, affine, True, not other), slope=slope, intercept=intercept)


def nrrd_header(file: FileStamp) -> ScanHeader:
    """Read the header of an ``.nrrd`` or ``.nhdr`` file."""
    nrrd, most = require_library("nrrd", "Reading NRRD"), limits.SCAN_HEADER_BYTES.value
    try:
        with open(file.path, "rb") as stream:
            lines = []
            while (line := stream.readline(most)).strip():
                _check_length(stream.tell())
                lines.append(line)
            _check_length(start := stream.tell())
        # The pairs with ":=" are free text, in any encoding.
        kept = [os.fsdecode(line) for line in lines if not re.match(rb"[^:]*:=", line)]
        fields = {key.replace(" ", ""): value for key, value in nrrd.read_header(kept).items()}
        sizes, encoding = [int(size) for size in fields["sizes"]], fields["encoding"].lower()
        if encoding not in _NRRD_COMPRESSIONS:
            raise Fault(f"its encoding is {show(encoding)}. Save it as raw or gzip.")
        dtype = _nrrd_type(fields["type"], fields.get("endian"))
        other, channels, affine, oriented = _nrrd_space(fields, len(sizes))
    except (nrrd.NRRDError, *_DAMAGE):
        raise _damaged_error() from None
    data, start = (
        (_voxel_file(file, fields["datafile"]), 0) if "datafile" in fields else (file, start)
    )
    with open(data.path, "rb") as stream:
        stream.seek(start)
        for _ in range(min(fields.get("lineskip", 0), most)):
            start += len(stream.readline(most))
    compression, skip = _NRRD_COMPRESSIONS[encoding], fields.get("byteskip", 0)
    raw = _raw_voxels(data, start, compression, skip, dtype, sizes, other)
    return _header(file, raw, affine, oriented, channels)


def _nrrd_type(name: str, endian: str | None) -> np.dtype[Any]:
    name = name.lower().replace("long long int", "longlong").replace("long long", "longlong")
    if bits := re.fullmatch(r"(u?)int(8|16|32|64)(_t)?", name):
        code = f"{bits[1] or 'i'}{int(bits[2]) // 8}"
    elif name in ("float", "double"):
        code = "f4" if name == "float" else "f8"
    else:
        sizes = {"char": 1, "short": 2, "longlong": 8, "int": 4}
        code = "ui"[name[0] != "u"] + str(next(n for word, n in sizes.items() if word in name))
    return np.dtype(code if code[1] == "1" else {"little": "<", "big": ">"}[endian or ""] + code)


def _nrrd_steps(fields: dict[str, Any], axes: int) -> tuple[Array, Array]:
    """Return each axis's spacing and the place of its first sample, for a file with no space."""
    steps, lows, highs = (
        np.asarray(fields.get(name, [np.nan] * axes))
        for name in ("spacings", "axismins", "axismaxs")
    )
    # A sample is in the middle of its cell, unless it is a node, which lies on the axis's end.
    nodes = np.array(fields.get("centerings", fields.get("centers", [""] * axes))) == "node"
    steps = np.where(
        np.isnan(steps), (highs - lows) / np.maximum(1, fields["sizes"] - nodes), steps
    )
    steps = np.nan_to_num(steps, nan=1.0)
    return steps, np.nan_to_num(lows + steps * ~nodes / 2)


def _nrrd_space(fields: dict[str, Any], axes: int) -> tuple[int, bool, Array, bool]:
    """Return the non-spatial axis, whether it is channels, the affine, and whether that is oriented."""
    kinds = [kind.lower() for kind in fields.get("kinds", ["domain"] * axes)]
    directions = fields.get("spacedirections")
    if directions is None:
        spatial = [kind in ("domain", "space", "none", "???") for kind in kinds]
        steps, origin = _nrrd_steps(fields, axes)
        rows, origin = np.diag(steps[spatial]), origin[spatial]
        units = list(compress(fields.get("units", ()), spatial))
    else:
        spatial = [row is not None and not np.isnan(row).any() for row in directions]
        rows = np.array([row for row, kept in zip(directions, spatial, strict=True) if kept])
        origin, units = np.zeros(1), fields.get("spaceunits", [])
    if spatial.count(False) > 1:
        raise Fault("it has several axes that are not of space, and a scan has one. Split it up.")
    other = spatial.index(False) if False in spatial else 3
    origin = np.asarray(fields.get("spaceorigin", origin))
    affine = in_millimetres(_affine(rows[:3, :3], origin[:3]), units)
    name = fields.get("space", "").lower().removesuffix("-time")
    signs = _SPACES.get("".join(word[0] for word in name.split("-")) if "-" in name else name[:3])
    channels = other < axes and bool(re.search("color|vector|matrix", kinds[other]))
    oriented = signs is not None and directions is not None
    return other, channels, np.diag([*(signs or (1, 1, 1)), 1.0]) @ affine, oriented
