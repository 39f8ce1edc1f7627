"""Sources with one row a scan: what they all share, and the one of files."""

import math
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from packhorse.errors import DataError, Fault, PipelineError, warn
from packhorse.io.file import find
from packhorse.io.file_digests import digest_contents
from packhorse.messages import count, show
from packhorse.scans.dicom import is_stack
from packhorse.scans.header import Stamp, four_axes
from packhorse.scans.listing import Listing
from packhorse.scans.scan import Rules, Scan, blaming
from packhorse.scans.volume import Volume
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import SourceInfo, as_columns
from packhorse.sources.columns import Columns, labels_in, take_rows
from packhorse.sources.root import Root
from packhorse.sources.schema import Field, Role, Schema
from packhorse.sources.visit import Visit
from packhorse.sources.watch import MOST_PATHS, Watch
from packhorse.store import revisions
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints
from packhorse.util.hashing import digest, digest_bytes, stronger
from packhorse.util.progress import Progress

ID = "volume"
GEOMETRY = ("shape", "spacing", "affine")
_SAMPLE = 4096


class Scans(Root):
    """Each scan's shape, length in time, affine and size in bytes are known without decoding."""

    runs_code: ClassVar[bool] = False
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
        others = [name for table in self.listing.tables for name in table.schema.names]
        same = ID in others and self.listing.column(ID) == self.listing.ids
        return [ID, *self.geometry, *(name for name in others if name != ID or not same)]

    @cached_property
    def info(self) -> SourceInfo:
        return SourceInfo(count(len(self), "scan"), user_code=self.runs_code, max_read_rows=1)

    @cached_property
    def schema(self) -> Schema:
        return self._schema_with(map(self.field, self.listing.paths))

    def field(self, name: str) -> Field:
        """Describe a column of voxels."""
        return Field(name, Role.MASK if name in self.rules.labels else Role.VOLUME)

    def _schema_with(self, decoded: Iterable[Field]) -> Schema:
        return Schema.of([*decoded, *self.plain], self.info.about)

    def name_of(self, number: int) -> str:
        return self.listing.name(number)

    def described(self) -> dict[str, Any]:
        return super().described() | {"format": "scans"}

    def shown_files(self) -> Sequence[str]:
        # Ids are given to keep paths out of sight, which may hold patients' names.
        return self.local_paths() if self.listing.ids is None else []

    def local_paths(self) -> list[str]:
        entries = (entry for column in self.listing.paths.values() for entry in column)
        scans = [str(p) for entry in entries for p in entry if isinstance(p, str | os.PathLike)]
        tables = (table.provenance.root for table in self.listing.tables)
        return scans + [path for table in tables for path in table.local_paths()]

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self, lambda rows: 4 * self.weights[rows])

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
            found = as_columns(self, each, rows)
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
            table = next(table for table in self.listing.tables if name in table.schema.names)
            return table.read(rows, [name], visit)[name]
        if name == "spacing":
            return np.linalg.norm(self.affines[rows, :3, :3], axis=1).astype(np.float32)
        return self.shapes[rows] if name == "shape" else self.affines[rows]

    def _described(self, *more: object) -> str:
        rules = self.rules
        frame = None if rules.frame is None else rules.frame.tolist()
        options = list(self.listing.paths), rules.labels, rules.fourth, frame, rules.align
        return digest("scans", len(self), options, self._as_given.ids, self._version, *more)

    @property
    def _as_given(self) -> Listing:
        """What a state knows: the pairing follows from it, and moves no scan."""
        return self.listing.given or self.listing

    def add_files(self, watch: Watch) -> None:
        paths = [path for column in self.listing.paths.values() for each in column for path in each]
        watch.add_paths(paths[:: -(-len(paths) // MOST_PATHS) or 1])

    def _known_by(self, *more: object) -> str | None:
        tables = [table.cache_key for table in self.listing.tables]
        more += () if self.listing.given is None else (self.listing.ids,)
        return None if None in tables else self._described(tables, *more)

    def groups(self, stable: bool) -> Callable[[Ints], list[Any]] | None:
        return (lambda rows: labels_in(take_rows(self._keys, rows))) if stable else None

    @cached_property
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
        with Progress(f"Reading the headers of {self.info.label}") as progress:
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
        tables = [table.fingerprint for table in self._as_given.tables]
        return self._described(samples, self.shapes.tolist(), tables)

    @cached_property
    def cache_key(self) -> str | None:
        files = [part.header.files for scan in self.scans for part in scan.parts]
        key = self._known_by(
            [digest([(f.path, f.size, f.modified) for f in each]) for each in files]
        )
        contents = key and digest_contents([find(f.path) for each in files for f in each])
        return key and stronger(key, [contents, revisions.SCANS])


def _sample(file: Stamp) -> str:
    """The end of a gzip file has the checksum of all of it."""
    with open(file.path, "rb") as stream:
        pieces = []
        for quarter in range(5):
            stream.seek(max(0, file.size - _SAMPLE) * quarter // 4)
            pieces.append(stream.read(_SAMPLE))
    return digest_bytes(b"".join(pieces))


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
