"""The sources with one row a scan: of files, and of what the user's own function loads."""

import math
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from packhorse import checks
from packhorse.arrays import Array, Ints, as_numpy, is_array
from packhorse.columns import Columns, Fetched, Visit, labels_in, take_rows
from packhorse.compare import spelled
from packhorse.errors import DataError, Fault, PipelineError, warn
from packhorse.hashing import digest, digest_bytes
from packhorse.media.volumes.header import Stamp, four_axes, real_type
from packhorse.media.volumes.listing import IMAGE, Listing
from packhorse.media.volumes.scan import Rules, Scan, blaming, check_fourth, five_axes
from packhorse.media.volumes.volume import Volume
from packhorse.messages import count, show
from packhorse.progress import Progress
from packhorse.sources.base import Source
from packhorse.sources.code import name_of, outline
from packhorse.sources.randomness import seeded
from packhorse.sources.user import UserCode

ID = "volume"
GEOMETRY = ("shape", "spacing", "affine")
_SAMPLE = 4096


class Scans(Source):
    """Each scan's shape, length in time, affine and size in bytes are known without decoding."""

    most_rows = 1
    shapes: Ints
    times: Ints
    affines: Array
    weights: Ints
    geometry: tuple[str, ...]

    def __init__(self, listing: Listing, rules: Rules, version: str | None) -> None:
        self.listing, self.rules, self._version = listing, rules, version
        self.timed = rules.fourth == "time"
        ids = listing.ids or list(range(len(listing)))
        self.ids: Any = ids if isinstance(ids[0], str) else np.array(ids, np.int64)
        names = Counter([*listing.paths, *self.plain])
        if (name := names.most_common(1)[0][0]) and names[name] > 1:
            raise PipelineError(
                f"There would be two columns {show(name)}, as each scan has "
                f"{', '.join(map(show, (ID, *self.geometry)))} of its own. Rename yours."
            )

    def __len__(self) -> int:
        return len(self.listing)

    @cached_property
    def plain(self) -> list[str]:
        """The columns that cost no decoding."""
        others = [name for table in self.listing.tables for name in table.column_names]
        same = ID in others and self.listing.column(ID) == self.listing.ids
        return [ID, *self.geometry, *(name for name in others if name != ID or not same)]

    @property
    def column_names(self) -> list[str]:
        return [*self.listing.paths, *self.plain]

    @property
    def label(self) -> str:
        return count(len(self), "scan")

    def name_of(self, number: int) -> str:
        return self.listing.name(number)

    def sizes(self, rows: Ints) -> Ints:
        return 4 * self.weights[rows]

    @abstractmethod
    def decode(self, row: int, columns: Sequence[str] | None, visit: Visit) -> dict[str, Any]:
        """A Volume for each of the given columns of voxels, or for all, and any other values."""

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        wanted = None if columns is None else [name for name in columns if name not in self.plain]
        found: Columns = {name: [] for name in wanted or ()}
        if wanted != [] and len(rows):
            each = [
                self._shown(self.decode(row, wanted, _one(visit, at)), visit.stored)
                for at, row in enumerate(rows.tolist())
            ]
            found = self.columns_of(each, rows)
        for name in self.plain if columns is None else set(columns).intersection(self.plain):
            found[name] = self._plain(name, rows, visit)
        for name in columns or ():
            checks.has_column(name, found)
        return found if columns is None else {name: found[name] for name in columns}

    def _shown(self, row: dict[str, Any], stored: bool) -> dict[str, Any]:
        return {
            name: value.whole(self.timed) if isinstance(value, Volume) and not stored else value
            for name, value in row.items()
        }

    def _plain(self, name: str, rows: Ints, visit: Visit) -> Any:
        if name == ID:
            return take_rows(self.ids, rows)
        if name not in self.geometry:
            table = next(table for table in self.listing.tables if name in table.column_names)
            return table.read(rows, [name], visit)[name]
        if name == "spacing":
            return np.linalg.norm(self.affines[rows, :3, :3], axis=1).astype(np.float32)
        return self.shapes[rows] if name == "shape" else self.affines[rows]

    def _described(self, *more: object) -> str:
        rules = self.rules
        frame = None if rules.frame is None else rules.frame.tolist()
        options = list(self.listing.paths), rules.labels, rules.fourth, frame, rules.align
        return digest("scans", len(self), options, self.listing.ids, self._version, *more)

    def _known_by(self, *more: object) -> str | None:
        tables = [table.identity for table in self.listing.tables]
        return None if None in tables else self._described(tables, *more)

    def groups(self, stable: bool) -> Callable[[Ints], list[Any]] | None:
        return (lambda rows: labels_in(take_rows(self._keys(), rows))) if stable else None

    def _keys(self) -> list[Any]:
        """What each scan is known by when scans are added or moved: its id, or its file's name."""
        if self.listing.ids is not None:
            return self.listing.ids
        paths = [os.path.normpath(str(each[0])) for each in next(iter(self.listing.paths.values()))]
        names = list(map(os.path.basename, paths))
        if len(set(names)) < len(set(paths)):
            raise PipelineError(
                "A stable split knows a scan by its file's name, and several have one name. Give "
                "them ids, with ph.volumes(ids=)."
            )
        return names


def _one(visit: Visit, at: int) -> Visit:
    return Visit(visit.seed, visit.epoch, visit.draws[at : at + 1], visit.trace)


class ScanFiles(Scans):
    """Every header is read and checked at once."""

    geometry = GEOMETRY

    def __init__(self, listing: Listing, rules: Rules, version: str | None) -> None:
        super().__init__(listing, rules, version)
        for name in rules.labels:
            checks.has_column(name, listing.paths)
        self.scans: list[Scan] = []
        with Progress(f"Reading the headers of {self.label}") as progress:
            for number in range(len(listing)):
                paths = {name: each[number] for name, each in listing.paths.items()}
                self.scans.append(Scan(listing.name(number), paths, rules, listing.ids is None))
                progress.update(number / len(listing))
        self.shapes = np.array([scan.shape for scan in self.scans])
        self.times = np.array([scan.times for scan in self.scans])
        self.affines = np.array([scan.affine for scan in self.scans])
        self.weights = np.array([sum(p.header.nbytes for p in scan.parts) for scan in self.scans])
        self._check_channels()
        self._check_series()
        if doubts := [part for scan in self.scans for part in scan.parts if part.header.doubt]:
            more = f" The same holds for {count(len(doubts) - 1, 'more file')}." * (len(doubts) > 1)
            warn(f"{doubts[0].where}: {doubts[0].header.doubt}{more}")

    def _check_series(self) -> None:
        headers = [scan.first.header for scan in self.scans]
        single = {
            (each.series, each.files) for each in headers if each.series and each.shape[2] == 1
        }
        if len({series for series, _ in single}) < len(single):
            raise DataError(
                "Some of the scans are single slices of one DICOM series. Give the folder of each "
                "series, and not its files."
            )

    def _check_channels(self) -> None:
        for name in self.listing.paths:
            counts = np.array([scan.channels(name, self.rules) for scan in self.scans])
            if (odd := int(np.argmax(counts != counts[0]))) > 0:
                raise DataError(
                    f"{self.name_of(odd)}, column {show(name)}: it has "
                    f"{count(counts[odd], 'channel')}, and the first scan has {counts[0]:,}. Give "
                    "every scan the same modalities."
                )

    def decode(self, row: int, columns: Sequence[str] | None, visit: Visit) -> dict[str, Any]:
        names = self.listing.paths if columns is None else columns
        return {name: self.scans[row].volume(name, self.rules) for name in names}

    @cached_property
    def fingerprint(self) -> str:
        samples = []
        for part in (part for scan in self.scans for part in scan.parts):
            files = part.header.files
            with blaming(part.where):
                ends = sorted(map(_sample, files[:1] + files[1:][-1:]))
            samples.append([sum(file.size for file in files), ends])
        tables = [table.fingerprint for table in self.listing.tables]
        return self._described(samples, self.shapes.tolist(), tables)

    @cached_property
    def identity(self) -> str | None:
        files = [part.header.files for scan in self.scans for part in scan.parts]
        return self._known_by(
            [digest([(f.path, f.size, f.modified) for f in each]) for each in files]
        )


def _sample(file: Stamp) -> str:
    """The end of a gzip file has the checksum of all of it."""
    with open(file.path, "rb") as stream:
        pieces = []
        for quarter in range(5):
            stream.seek(max(0, file.size - _SAMPLE) * quarter // 4)
            pieces.append(stream.read(_SAMPLE))
    return digest_bytes(b"".join(pieces))


class Loaded(Scans, UserCode):
    """``load`` gives an array for each path, or a dict of arrays and other values."""

    geometry = ("shape",)

    def __init__(
        self, listing: Listing, rules: Rules, version: str | None, load: Callable[[Any], Any]
    ) -> None:
        super().__init__(listing, rules, version)
        self._load, self.stage = load, name_of(load)
        self._planned = False

    def plan(self, shapes: Ints, weights: Ints | None) -> None:
        """Take each scan's four axes, and its size if that was measured."""
        self.shapes, self._planned = shapes[:, :3], True
        self.times = shapes[:, 3] if self.timed else np.ones(len(self), np.int64)
        self.affines = np.broadcast_to(np.eye(4), (len(self), 4, 4))
        files = sum(len(paths[0]) for paths in self.listing.paths.values())
        self.weights = 4 * files * shapes.prod(axis=1) if weights is None else weights

    def measure(self, row: int, visit: Visit) -> Ints:
        """A scan's four axes, and its size."""
        volumes = [each for each in self.decode(row, None, visit).values() if type(each) is Volume]
        times, size = max(each.times for each in volumes), sum(each.nbytes for each in volumes)
        return np.array([*volumes[0].shape, times, size])

    @cached_property
    def column_names(self) -> list[str]:
        if len(self.listing.paths) > 1:
            return [*self.listing.paths, *self.plain]
        row = seeded(0, lambda: self.decode(0, None, Visit(0, 0, np.zeros(1, np.int64))))
        return [*row, *self.plain]

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.read(rows, None, visit)

    def decode(self, row: int, columns: Sequence[str] | None, visit: Visit) -> dict[str, Any]:
        paths, found = self.listing.paths, {}
        for name in (name for name in paths if len(paths) == 1 or name in (columns or paths)):
            where = f"{self.name_of(row)}, column {show(name)}"
            values = [
                self._each(self._load, [path], np.array([row]), visit)[0]
                for path in paths[name][row]
            ]
            if isinstance(values[0], Mapping) and len(paths) == len(values) == 1:
                found = self._of_dict(row, values[0])
            else:
                with blaming(where):
                    found[name] = self._volume(name, values)
        volumes = {name: each for name, each in found.items() if type(each) is Volume}
        first = next(iter(volumes.values()))
        shape = tuple(self.shapes[row].tolist()) if self._planned else first.shape
        for name, volume in volumes.items():
            late = self._planned and volume.times not in (1, self.times[row])
            if volume.shape != shape or late:
                raise DataError(
                    f"{self.name_of(row)}, column {show(name)}: {self.stage} gave the shape "
                    f"{(*volume.shape, *[volume.times] * self.timed)}, where {shape} was expected. "
                    "A scan's arrays must have one shape, which is that in shapes= and never changes."
                )
        return found

    def _of_dict(self, row: int, values: Mapping[str, Any]) -> dict[str, Any]:
        """Its volumes are the image, or else the first array, and arrays of that shape."""
        arrays = {name: tuple(v.shape) for name, v in values.items() if is_array(v) and v.shape}
        if not arrays or not values.keys().isdisjoint(self.plain):
            raise DataError(
                f"{self.name_of(row)}: the dict from {self.stage} must hold an array, and none of "
                f"the columns {', '.join(map(show, self.plain))}."
            )
        for name in self.rules.labels:
            checks.has_column(name, arrays)
        shape, found = arrays.get(IMAGE, next(iter(arrays.values())))[:3], dict(values)
        for name, own in arrays.items():
            if own[:3] == shape or len(own) > 2 or name in self.rules.labels:
                with blaming(f"{self.name_of(row)}, column {show(name)}"):
                    found[name] = self._volume(name, [values[name]])
        return found

    def _volume(self, name: str, values: list[Any]) -> Volume:
        parts = []
        for value in values:
            if not is_array(value):
                raise Fault(f"{self.stage} must return an array, found {type(value).__name__}.")
            array = as_numpy(value)
            shape = four_axes(array.shape)
            real_type(array.dtype)
            check_fourth(shape[3], self.rules)
            parts.append((five_axes(array.reshape(shape), self.timed), 1.0, 0.0))
        if len({part[0].shape[2:] for part in parts}) > 1:
            raise Fault("its channels differ in shape. Resample them to one grid.")
        return Volume.of(parts, name in self.rules.labels)

    @property
    def fingerprint(self) -> str:
        tables = [table.fingerprint for table in self.listing.tables]
        keys = [
            os.path.basename(key) if isinstance(key, str | os.PathLike) else spelled(key)
            for column in self.listing.paths.values()
            for scan in column
            for key in scan
            if not is_array(key)
        ]
        return self._described(self.shapes.tolist(), tables, keys)

    @property
    def identity(self) -> str | None:
        if self._version is None:
            return None
        paths = [
            [list(map(str, each)) for each in column] for column in self.listing.paths.values()
        ]
        return self._known_by(outline(self._load), paths)


def shapes_of(given: Any, listing: Listing, rows: Ints) -> Ints:
    """Four axes for each of some scans: from one shape, a list, a dict by id, or a column's name."""
    if isinstance(given, str):
        given = take_rows(listing.column(given), rows)
    elif isinstance(given, Mapping):
        given = [
            given.get(row if listing.ids is None else listing.ids[row]) for row in rows.tolist()
        ]
    try:
        each = [given] * len(rows) if np.ndim(given[0]) == 0 else list(given)
        shapes = [four_axes(checks.integers("A shape", shape)) for shape in each]
    except (Fault, TypeError, IndexError, ValueError):
        shapes = []
    if len(shapes) != len(rows) or max(map(math.prod, shapes), default=0) >= 2**48:
        raise PipelineError(
            f"shapes must be one shape, or one for each of the {count(len(rows), 'scan')}; found "
            f"{show(given)}."
        )
    return np.array(shapes, np.int64).reshape(-1, 4)
