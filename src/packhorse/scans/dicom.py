"""Reading a DICOM series. Only tags of geometry and pixels are parsed, and no file is ever named.

Scanners put patients' names into both the other tags and the files' names.
"""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from packhorse.errors import Fault
from packhorse.formats.dicom import (
    HEAD,
    DicomFault,
    check_decoder,
    import_pydicom,
    is_dicom,
    look_up,
    quietly,
    read_whole,
    tag_number,
)
from packhorse.messages import DICOM_ENDINGS
from packhorse.scans.dicom_fourth import fourth_order
from packhorse.scans.dicom_tags import TAGS, DicomFrame, frames_in, pixel_format
from packhorse.scans.header import LPS, FileStamp, ScanHeader, four_axes
from packhorse.scans.raw import BEST_RATIO
from packhorse.util import buffer_pool
from packhorse.util.arrays import Array
from packhorse.util.hashing import digest

_END_OF_PIXELS = b"\xfe\xff\xdd\xe0\0\0\0\0"
_UNEVEN = 0.1
"""How far a slice may be from its place on an even grid, in slices or pixels."""


def read_header(path: str, is_mask: bool) -> ScanHeader:
    """Read the header of the series in a folder, or in a single file."""
    return read_files(_files_in(path) if os.path.isdir(path) else [path], is_mask)


def read_files(paths: list[str], is_mask: bool, one_series: bool = False) -> ScanHeader:
    """Read the header of the series in some files. Of ``one_series``, the ids are not compared."""
    files: list[FileStamp] = []
    frames: list[DicomFrame] = []
    for number, name in enumerate(paths, 1):
        file, where = FileStamp.of(name), f"file {number:,} of {len(paths):,}, in order of name,"
        with open(file.path, "rb") as stream, quietly():
            tags = read_tags(stream, file, where)
            found = (
                [] if tags is None else read_frames(tags, stream, file, len(files), where, is_mask)
            )
        if found:
            files.append(file)
            frames += [replace(frame, series="") for frame in found] if one_series else found
    if not frames:
        raise Fault(
            "it holds no DICOM images. Give the folder of one series; for other formats, give files, "
            'or a pattern such as "scans/*/*_t1.nii.gz".'
        )
    return series_header(files, frames)


def series_header(files: list[FileStamp], frames: list[DicomFrame]) -> ScanHeader:
    """Make the header of a series from its frames, which must form one grid."""
    frames, affine, stacks = _stack_frames(frames)
    rows, columns, colours, bits, signed = frames[0].form
    scales = {frame.scale for frame in frames}
    table = frames[0].table
    colours = 3 if table == "palette" else colours
    bits, signed = (16, 0) if table else (bits, signed)
    dtype = np.dtype("f4" if len(scales) > 1 or signed > 1 else f"{'ui'[signed]}{-(-bits // 8)}")
    slope, intercept = scales.pop() if len(scales) == 1 else (1.0, 0.0)
    places = np.array([(frame.file, frame.number) for frame in frames], np.int32)
    slice_scales = np.array([frame.scale for frame in frames]) if scales else None
    if colours > 1 and stacks > 1:
        raise Fault("it has both colours and several times. Read it with a function, as load=.")
    shape = four_axes((columns, rows, len(frames) // stacks, colours * stacks))
    stamps = tuple(files)
    series = _SeriesVoxels(stamps, places, slice_scales, shape, dtype, table)
    oriented = frames[0].position is not None and frames[0].directed
    uid = frames[0].series and digest(frames[0].series)
    scale = slope, intercept
    return ScanHeader(
        shape, dtype, series, stamps, LPS @ affine, oriented, *scale, colours > 1, series=uid
    )


def _files_in(folder: str) -> list[str]:
    paths = []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        paths += [os.path.join(root, name) for name in names if not name.startswith(".")]
    return sorted(paths)


def _damaged(where: str) -> DicomFault:
    return DicomFault("truncated", f"{where} is truncated or damaged. Copy the series again.")


def read_tags(stream: IO[bytes], file: FileStamp, where: str, more: Sequence[str] = ()) -> Any:
    """Read the tags of geometry and pixels, and some ``more``. A file that is no DICOM gives None."""
    read = import_pydicom().dcmread
    if not is_dicom(head := stream.read(HEAD)):
        name = os.path.basename(file.path).lower()
        blank = len(head) < HEAD and not head[:128].strip(b"\0")
        if (blank and any(map(str.isdigit, name))) or name.endswith(DICOM_ENDINGS):
            raise _damaged(where)
        return None
    stream.seek(0)
    wanted = list(map(tag_number, (*TAGS, *more)))
    try:
        return read(stream, stop_before_pixels=True, force=True, specific_tags=wanted)
    except Exception:  # pydicom raises whatever it meets, with the value that it met.
        raise _damaged(where) from None


def read_frames(
    tags: Any, stream: IO[bytes], file: FileStamp, number: int, where: str, is_mask: bool
) -> list[DicomFrame]:
    """Describe the frames of a file whose tags were just read. An index or a report has none."""
    pydicom, damaged = import_pydicom(), _damaged(where)
    try:
        kind = getattr(tags.file_meta.get("MediaStorageSOPClassUID"), "name", "")
        if "Rows" not in tags:
            if tags.preamble is not None and (not kind or "Image Storage" in kind):
                raise damaged
            return []
        syntax = tags.file_meta.get("TransferSyntaxUID")
        compressed = syntax is not None and syntax.is_transfer_syntax and syntax.is_compressed
        form, total = pixel_format(tags), int(tags.get("NumberOfFrames") or 1)
    except Exception:
        raise damaged from None
    rows, columns, colours, bits, _ = form
    room = file.size - stream.tell()
    if compressed:
        check_decoder(syntax)
        stream.seek(max(stream.tell(), file.size - (1 << 16)))
        whole = total <= room // 8 and _END_OF_PIXELS in stream.read()
    else:
        # Colours may be stored at half their resolution.
        needed = total * rows * columns * min(colours, 2) * bits // 8
        if syntax == pydicom.uid.DeflatedExplicitVRLittleEndian:
            room = file.size * BEST_RATIO
        whole = room >= needed + 8
    # The frames are parsed one by one, so their number is held to the file's size first.
    if not whole or min(rows, columns, colours, bits) < 1 or not 0 < total < 1 << 20:
        raise damaged
    try:
        return frames_in(tags, number, total, is_mask)
    except Fault:
        raise
    except Exception:
        raise damaged from None


def _stack_frames(frames: list[DicomFrame]) -> tuple[list[DicomFrame], Array, int]:
    """Sort frames along their normal, and check that they form one grid.

    Return them, its affine, and the number of times or echoes, which follow each other as whole stacks.
    """
    sizes = np.unique([frame.series for frame in frames], return_counts=True)[1].tolist()
    if len(sizes) > 1 and not (max(sizes) == 1 and is_stack([frame_affine(f) for f in frames])):
        listed_sizes = ", ".join(f"{size:,}" for size in sorted(sizes, reverse=True)[:10])
        raise Fault(
            f"it holds {len(sizes):,} series, of {listed_sizes} slices. Choose among them with "
            "ph.dicom_series(folder)."
        )
    if len(segments := {frame.segment for frame in frames}) > 1:
        raise Fault(
            f"it is a segmentation with {len(segments):,} segments, each in frames of its own. "
            "Convert it to one map of labels, in NIfTI or NRRD."
        )
    first = frames[0]
    kinds = {(frame.form, frame.table) for frame in frames}
    if len(kinds) > 1 or any(np.abs(frame.axes - first.axes).max() > 1e-3 for frame in frames):
        raise DicomFault(
            "mixed",
            "its slices differ in size, type or direction, as a localizer's do. Move the others out.",
        )
    normal = np.cross(*first.axes)
    if not np.linalg.norm(normal) > 0:
        raise Fault("its slices have no valid direction or pixel spacing. Export it again.")
    normal /= np.linalg.norm(normal)
    affine = np.eye(4)
    affine[:3, :2], affine[:3, 2] = first.axes.T, normal * first.thickness
    if any(frame.position is None for frame in frames):
        if frames[-1].file:
            raise DicomFault(
                "no positions",
                "its slices have no positions, so their order is unknown. Export it again.",
            )
        return frames, affine, 1
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(positions @ normal, kind="stable")
    places = np.split(order, np.flatnonzero(np.diff(positions[order] @ normal) >= 1e-3) + 1)
    if len(places) < len(frames):
        turns = fourth_order([[frames[n].moment for n in place] for place in places])
        places = [place[turn] for place, turn in zip(places, turns, strict=True)]
    grid = np.array(places).T
    every, positions = positions[grid], positions[grid[0]]
    affine[:3, 3] = positions[0]
    if np.abs(every - positions).max() > _UNEVEN * np.linalg.norm(first.axes, axis=1).min():
        raise DicomFault("mixed", "its times or echoes lie in different places. Register them.")
    if len(positions) > 1:
        _check_steps(np.diff(positions @ normal))
        # A tilted gantry shears the volume, which the affine holds.
        affine[:3, 2] = (positions[-1] - positions[0]) / (len(positions) - 1)
        found = np.linalg.solve(affine[:3, :3], (positions - positions[0]).T)
        found[2] -= np.arange(len(positions))
        if not np.abs(found).max() <= _UNEVEN * 5:
            raise DicomFault(
                "gaps", "its slices are not evenly spaced on one line. Resample it to a grid."
            )
    return [frames[number] for number in grid.flat], affine, len(grid)


def frame_affine(frame: DicomFrame) -> Array:
    """Return where a single slice lies."""
    affine = np.eye(4)
    affine[:3, :2], affine[:3, 3] = frame.axes.T, 0 if frame.position is None else frame.position
    return affine


def is_stack(affines: list[Array]) -> bool:
    """Return whether three or more single slices lie evenly one above another.

    They are then one series, though some anonymizers give each file an id of its own, or none.
    """
    stacked = np.array(affines).reshape(-1, 4, 4)
    if len(stacked) < 3 or np.abs(stacked[:, :3, :2] - stacked[0, :3, :2]).max() > 1e-3:
        return False
    normal, positions = np.cross(*stacked[0, :3, :2].T), stacked[:, :3, 3]
    steps = np.diff(positions[np.argsort(positions @ normal)], axis=0)
    slack = _UNEVEN * np.linalg.norm(steps[0])
    return bool(steps[0] @ normal > 0 and np.abs(steps - steps[0]).max() <= slack)


def _check_steps(steps: Array) -> None:
    """Refuse distances between slices that show a missing one."""
    usual = float(np.sort(steps)[(len(steps) - 1) // 2])
    if (odd := np.abs(steps - usual) > _UNEVEN * usual + 0.01).any():
        at = int(odd.argmax())
        raise DicomFault(
            "gaps",
            f"there is a gap after slice {at:,}: the next is {steps[at]:.4g} mm on, where the others "
            f"are {usual:.4g} mm apart. Restore the missing files, or resample it to a grid.",
        )


@dataclass(frozen=True, slots=True)
class _SeriesVoxels:
    """A function that decodes the voxels of a DICOM series.

    ``places`` has each slice's file and frame, for one time or echo after another.
    ``scales`` is there if they differ by slice.
    """

    files: tuple[FileStamp, ...]
    places: Array
    scales: Array | None
    shape: tuple[int, int, int, int]
    dtype: np.dtype[Any]
    table: str

    def __call__(self) -> Array:
        columns, rows, slices, fourth = self.shape
        colours = fourth * slices // len(self.places)
        voxels = buffer_pool.empty((colours, len(self.places), rows, columns), self.dtype)
        for number, file in enumerate(self.files):
            of_file = np.flatnonzero(self.places[:, 0] == number)
            try:
                with quietly():
                    pixels = _read_pixels(file.path, self.table)
                pixels = pixels.reshape(len(of_file), rows, columns, colours)
            except MemoryError:
                raise
            except Exception:
                raise Fault(
                    f"the pixels of slice {of_file[0]:,} can't be decoded, so its file is damaged, or "
                    "needs `pip install python-gdcm`. Copy the series again."
                ) from None
            pixels = pixels[self.places[of_file, 1]].transpose(3, 0, 1, 2)
            if self.scales is not None:
                slope, intercept = self.scales[of_file].T[:, :, None, None]
                pixels = pixels * slope + intercept
            voxels[:, of_file] = pixels
        return voxels.reshape(fourth, slices, rows, columns).T


def _read_pixels(path: str, table: str) -> Array:
    """Decode the pixels of one file, through its palette or its modality table if ``table`` says so."""
    if not table:
        # Only the slower way reads a file that is deflated, or has no preamble.
        with contextlib.suppress(Exception):
            return np.asarray(import_pydicom().pixels.pixel_array(path))
    with open(path, "rb") as stream:
        whole = read_whole(stream)
    return look_up(whole.pixel_array, whole, table)
