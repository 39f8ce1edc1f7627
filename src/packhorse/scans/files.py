"""Scans that Packhorse reads from files itself, with each scan's files held to one grid."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from packhorse.errors import DataError, Fault, warn
from packhorse.formats.dicom import may_name_patient
from packhorse.io.file import find
from packhorse.io.file_digests import digest_contents
from packhorse.messages import byte_size, count, printable, show
from packhorse.scans import formats
from packhorse.scans.base import (
    GEOMETRY,
    LABELS_ADVICE,
    ScanOptions,
    ScanSource,
    check_fourth_axis,
    errors_at,
    to_five_axes,
)
from packhorse.scans.dicom import is_stack
from packhorse.scans.geometry import (
    TOLERANCE,
    Reorientation,
    grid_distance,
    orientation_of,
    reorientation_to,
    spacing_of,
)
from packhorse.scans.header import FileStamp, ScanHeader
from packhorse.scans.listing import ScanListing
from packhorse.scans.resampling import Resampling, nonzero_box
from packhorse.scans.volume import Volume, VolumeChannel
from packhorse.sources.visit import Visit
from packhorse.store import revisions
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints
from packhorse.util.hashing import digest, digest_bytes, stronger
from packhorse.util.progress import Progress

_SAMPLE = 4096


@dataclass(frozen=True, slots=True)
class ScanFile:
    """One file of a scan. ``where`` names it in errors, and ``turn`` brings it to the scan's grid."""

    column: str
    where: str
    header: ScanHeader
    turn: Reorientation


class Scan:
    """The files of one scan, which are checked to share a grid.

    The grid is that of the first image, turned to the orientation that is asked for.
    """

    __slots__ = ("affine", "first", "parts", "shape", "times")

    def __init__(
        self, name: str, paths: Mapping[str, Sequence[str]], options: ScanOptions, show_paths: bool
    ) -> None:
        """Read and check the headers. With ``show_paths``, errors show the paths."""
        found = []
        for column in sorted(paths, key=lambda column: column in options.masks):
            for number, path in enumerate(paths[column]):
                which = f", channel {number}" * (len(paths[column]) > 1)
                shown = f" ({printable(path)})" * (show_paths and not may_name_patient(path))
                where = f"{name}, column {show(column)}{which}{shown}"
                with errors_at(where):
                    header = formats.read_header(path, options.max_bytes, column in options.masks)
                    check_fourth_axis(1 if header.channels else header.shape[3], options)
                found.append((column, where, header))
        _, where, header = found[0]
        with errors_at(where):
            if options.orientation is not None and not header.oriented:
                raise Fault("it does not say how it lies in the patient. Leave out orientation=.")
        wanted = options.orientation
        turn = Reorientation() if wanted is None else reorientation_to(header.affine, wanted)
        self.shape, self.affine = turn.shape(header.shape), turn.affine(header.affine, header.shape)
        self.first = ScanFile(*found[0], turn)
        self.parts = (self.first, *(self._aligned(*each, options) for each in found[1:]))
        self.times = max(_time_points(part.header, options) for part in self.parts)
        for part in self.parts:
            with errors_at(part.where):
                if (times := _time_points(part.header, options)) not in (1, self.times):
                    raise Fault(
                        f"it has {times:,} points in time, and another of the scan's files has "
                        f"{self.times:,}. Check that they belong together."
                    )

    def _aligned(
        self, column: str, where: str, header: ScanHeader, options: ScanOptions
    ) -> ScanFile:
        """Find the turn that brings another file to the scan's grid, and refuse one that is off it."""
        first = self.first
        compared = options.align and header.oriented and first.header.oriented
        turn = reorientation_to(header.affine, self.affine) if compared else first.turn
        other, remedy = f"column {show(first.column)}", "Check that they belong together"
        with errors_at(where):
            if turn.shape(header.shape) != self.shape:
                shape = first.turn.inverse.shape(turn.shape(header.shape))
                raise Fault(
                    f"its shape is {shape}, and that of {other} is {first.header.shape[:3]}. "
                    f"{remedy}, or resample one to the other's grid."
                )
            apart = grid_distance(self.affine, turn.affine(header.affine, header.shape), self.shape)
            if compared and not apart <= TOLERANCE:
                raise Fault(
                    f"its position differs from that of {other}, by up to {apart:,.2f} voxels. "
                    f"{remedy}. If only a header is wrong, and the arrays match, pass align=False."
                )
        return ScanFile(column, where, header, turn)

    def channel_count(self, column: str, options: ScanOptions) -> int:
        """Count the channels of a column, over all its files."""
        headers = [part.header for part in self.parts if part.column == column]
        return sum(header.shape[3] // _time_points(header, options) for header in headers)

    def volume(self, column: str, options: ScanOptions) -> Volume:
        """Decode a column."""
        channels: list[VolumeChannel] = []
        is_mask = column in options.masks
        for part in (part for part in self.parts if part.column == column):
            header = part.header
            with errors_at(part.where):
                if any(FileStamp.of(file.path) != file for file in header.files):
                    raise Fault("it has changed since ph.volumes() found it. Open the scans again.")
                timed = _time_points(header, options) > 1
                voxels = to_five_axes(part.turn.array(header.voxels()), timed)
                channels += Volume.of([(voxels, header.slope, header.intercept)], is_mask).channels
        if (label := options.ignored.get(column)) is not None:
            channels = [each.ignoring(label) for each in channels]
        return Volume(tuple(channels), is_mask)


def _time_points(header: ScanHeader, options: ScanOptions) -> int:
    return header.shape[3] if options.fourth == "time" and not header.channels else 1


class FileScans(ScanSource):
    """The source of scans in the formats that Packhorse reads. All headers are checked at once."""

    geometry = GEOMETRY

    def __init__(self, listing: ScanListing, options: ScanOptions, version: str | None) -> None:
        super().__init__(listing, options, version)
        for name in options.masks:
            checks.has_column(name, listing.paths, LABELS_ADVICE)
        self.scans: list[Scan] = []
        with Progress(f"Reading the headers of {self.info.label}") as progress:
            for number in range(len(listing)):
                paths = {name: each[number] for name, each in listing.paths.items()}
                self.scans.append(Scan(listing.name(number), paths, options, listing.ids is None))
                progress.update(number / len(listing))
        self.shapes = np.array([scan.shape for scan in self.scans])
        self.times = np.array([scan.times for scan in self.scans])
        self.affines = np.array([scan.affine for scan in self.scans])
        self.weights = np.array([sum(p.header.nbytes for p in scan.parts) for scan in self.scans])
        self._check_channels()
        self._check_series()
        if warned := [part for scan in self.scans for part in scan.parts if part.header.warning]:
            more = f" The same holds for {count(len(warned) - 1, 'more file')}." * (len(warned) > 1)
            warn(f"{warned[0].where}: {warned[0].header.warning}{more}")

    def _check_series(self) -> None:
        """Refuse scans that are really the single slices of one DICOM series."""
        headers = [scan.first.header for scan in self.scans]
        single = {h.files: h for h in headers if h.series is not None and h.shape[2] == 1}
        folders: dict[str, list[Array]] = {}
        for files, header in single.items():
            folders.setdefault(os.path.dirname(files[0].path), []).append(header.affine)
        named = [header.series for header in single.values() if header.series]
        if len(set(named)) < len(named) or any(map(is_stack, folders.values())):
            raise DataError(
                "Some of the scans are single slices of one DICOM series. Give the folder of each "
                "series, and not its files."
            )

    def _check_channels(self) -> None:
        for name in self.listing.paths:
            counts = np.array([scan.channel_count(name, self.options) for scan in self.scans])
            if (odd := int(np.argmax(counts != counts[0]))) > 0:
                raise DataError(
                    f"{self.name_of(odd)}, column {show(name)}: it has "
                    f"{count(counts[odd], 'channel')}, and the first scan has {counts[0]:,}. Give "
                    "every scan the same modalities."
                )

    def find_box(self, row: int, visit: Visit) -> Ints:
        """Return the box around a scan's nonzero image voxels, and whether any label lies outside."""
        marked = {is_mask: np.zeros(self.scans[row].shape, bool, "F") for is_mask in (False, True)}
        for volume in self.decode(row, None, visit).values():
            for channel in volume.channels:
                found = channel.voxels > 0 if volume.is_mask else channel.real() != 0
                marked[volume.is_mask] |= found.any(axis=0)
        box = nonzero_box(marked[False])
        marked[True][*map(slice, box[:3], box[3:])] = False
        return np.append(box, marked[True].any())

    def resample(self, boxes: Ints | None, spacing: Array | Literal["median"] | None) -> None:
        """Have each scan cropped to its box, and brought to a spacing, whenever it is decoded."""
        self.spacing_given, self.cropped = isinstance(spacing, np.ndarray), boxes is not None
        if isinstance(spacing, str):
            spacing = np.median([spacing_of(each) for each in self.affines], axis=0).round(6)
        if spacing is not None and np.ptp(spacing) > 0.01 * spacing.max():
            self._check_order_of_axes()
        boxes = np.hstack([0 * self.shapes, self.shapes]) if boxes is None else boxes
        self.resamplings = []
        for scan, box in zip(self.scans, boxes, strict=True):
            self.resamplings.append(planned := Resampling.of(scan.shape, scan.affine, box, spacing))
            with errors_at(scan.first.where):
                header, size = scan.first.header, 4 * math.prod(planned.shape)
                if (
                    spacing is not None
                    and not header.oriented
                    and (header.affine == np.eye(4)).all()
                ):
                    raise Fault("it does not say its spacing. Leave out spacing=.")
                if size > self.options.max_bytes:
                    raise Fault(
                        f"at that spacing it would take {byte_size(size)}. Check that spacing= and "
                        "the file's own are in millimetres, or raise max_scan_bytes=."
                    )
        self.spacing = None if spacing is None else tuple(spacing.tolist())
        self.shapes = np.array([each.shape for each in self.resamplings])
        self.affines = self.affines @ np.array([each.matrix for each in self.resamplings])
        if spacing is not None:
            self.weights = self.decoded_weights(np.arange(len(self)), self.shapes)

    def _check_order_of_axes(self) -> None:
        """Refuse a spacing for each axis where the scans' axes do not stand for the same directions."""
        known = [number for number in range(len(self)) if self.is_oriented(number)]
        orders = [reorientation_to(self.affines[number], np.eye(4)).axes for number in known]
        for odd in (n for n, order in zip(known, orders, strict=True) if order != orders[0]):
            raise DataError(
                f"{self.name_of(odd)}: its axes are {orientation_of(self.affines[odd])}, and another "
                f"scan's are {orientation_of(self.affines[known[0]])}, so a spacing for each axis "
                'would fall on other directions. Pass orientation="RAS".'
            )

    def unique_name(self, number: int) -> str:
        return str(os.path.realpath(next(iter(self.listing.paths.values()))[number][0]))

    def is_oriented(self, number: int) -> bool:
        return self.scans[number].first.header.oriented

    def reorientation(self, number: int) -> Reorientation:
        return self.scans[number].first.turn

    def file_affine(self, number: int) -> Array:
        return self.scans[number].first.header.affine.copy()

    def channel_count(self, column: str) -> int:
        return self.scans[0].channel_count(column, self.options)

    def decoded_weights(self, numbers: Ints, shapes: Ints) -> Ints:
        voxel_bytes = sum(
            self.channel_count(name) * (1 if name in self.options.masks else 4)
            for name in self.listing.paths
        )
        return np.asarray(shapes.prod(axis=1) * self.times[numbers] * voxel_bytes)

    def decode(self, row: int, columns: Sequence[str] | None, visit: Visit) -> dict[str, Any]:
        names = self.listing.paths if columns is None else columns
        found = {name: self.scans[row].volume(name, self.options) for name in names}
        if self.resamplings is None:
            return found
        made = {name: self.resamplings[row].apply(volume) for name, volume in found.items()}
        for name in found if (self.resamplings[row].steps > 1).any() else ():
            if found[name].is_mask and (lost := found[name].labels() - made[name].labels()):
                warn(
                    f"{self.name_of(row)}, column {show(name)}: no voxel of the label {min(lost)} is "
                    "left at this spacing. Choose a finer spacing= if it matters."
                )
        return made

    def _with_resampling(self, key: str) -> str:
        if self.resamplings is None:
            return key
        boxes = np.array([[each.start, each.stop] for each in self.resamplings])
        return digest(key, "resampled", self.spacing, digest_bytes(boxes))

    @cached_property
    def fingerprint(self) -> str:
        samples = []
        for part in (part for scan in self.scans for part in scan.parts):
            files = part.header.files
            with errors_at(part.where):
                ends = sorted(map(_sample_digest, files[:1] + files[1:][-1:]))
            samples.append([sum(file.size for file in files), ends])
        tables = [table.fingerprint for table in self._as_given.tables]
        return self._with_resampling(self._digest(samples, self.shapes.tolist(), tables))

    @property
    def cache_key(self) -> str | None:
        return self._files_key and self._with_resampling(self._files_key)

    @cached_property
    def _files_key(self) -> str | None:
        files = [part.header.files for scan in self.scans for part in scan.parts]
        key = self._key_from(
            [digest([(f.path, f.size, f.modified) for f in each]) for each in files]
        )
        contents = key and digest_contents([find(f.path) for each in files for f in each])
        return key and stronger(key, [contents, revisions.SCANS])


def _sample_digest(file: FileStamp) -> str:
    """Digest five samples of a file. The last matters most, as gzip ends with a checksum of all."""
    with open(file.path, "rb") as stream:
        pieces = []
        for quarter in range(5):
            stream.seek(max(0, file.size - _SAMPLE) * quarter // 4)
            pieces.append(stream.read(_SAMPLE))
    return digest_bytes(b"".join(pieces))
