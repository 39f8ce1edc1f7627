"""The base class of the sources with one row a scan, and the options that they share."""

import math
import os
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from packhorse.errors import DataError, Fault, PipelineError
from packhorse.formats.dicom import may_name_patient
from packhorse.messages import count, printable, show
from packhorse.scans.geometry import Reorientation
from packhorse.scans.header import four_axes
from packhorse.scans.listing import ScanListing
from packhorse.scans.resampling import Resampling
from packhorse.scans.volume import Volume
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import SourceInfo, as_columns
from packhorse.sources.columns import Columns, plain_values, take_rows
from packhorse.sources.root import Root
from packhorse.sources.schema import Field, Role, Schema
from packhorse.sources.visit import Visit
from packhorse.sources.watch import MOST_PATHS, Watch
from packhorse.store.metadata import DatasetMetadata
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints
from packhorse.util.hashing import digest

ID = "volume"
GEOMETRY = ("shape", "spacing", "affine")
LABELS_ADVICE = (
    'Name files of masks, as in labels=["mask"]. For one class a scan, leave labels= out here, and '
    "pass its column as labels= to .batch()."
)
_PSEUDONYM = re.compile(r"patient-[0-9a-f]{16}")


@dataclass(frozen=True)
class ScanOptions:
    """The arguments of ``ph.volumes`` that hold for every scan.

    ``masks`` are the columns named in ``labels=``, which get ``Role.MASK``. ``orientation`` is an
    affine whose axes point as asked for.
    """

    masks: tuple[str, ...]
    fourth: str | None
    orientation: Array | None
    align: bool
    max_bytes: int
    ignored: Mapping[str, int] = field(default_factory=dict)
    """For some masks, the label that stands for voxels which are not to be learned."""


@contextmanager
def errors_at(where: str) -> Iterator[None]:
    """Turn a fault into an error that names the scan, and carries no other path with it."""
    try:
        yield
    except Fault as fault:
        raise DataError(f"{where}: {printable(fault)}") from None
    except OSError as error:
        cause = error.strerror or "the system refused"
        raise DataError(f"{where} can't be read: {printable(cause)}.") from None


def to_five_axes(voxels: Array, timed: bool) -> Array:
    """Rearrange an array of space and a fourth axis into one of time, channels and space."""
    first = np.moveaxis(voxels, 3, 0)
    return first[:, None] if timed else first[None]


def check_fourth_axis(length: int, options: ScanOptions) -> None:
    """Refuse a fourth axis of which it is not known what it is."""
    if length > 1 and options.fourth is None:
        raise Fault(
            f'it has a fourth axis, of length {length:,}. Say what it is, with fourth="channels" or '
            'fourth="time".'
        )


class ScanSource(Root):
    """A source whose rows are whole scans, with a column for each image or mask.

    Each scan's shape, length in time, affine and size in bytes (``weights``) are known without
    decoding it. ``geometry`` names those of them that are columns too.
    """

    axes_of_space: ClassVar[int] = 3
    runs_code: ClassVar[bool] = False
    shapes: Ints
    times: Ints
    affines: Array
    weights: Ints
    geometry: tuple[str, ...]
    spacing: tuple[float, float, float] | None = None
    """The spacing that all scans are resampled to, if any."""
    spacing_given = False
    """Whether the user chose that spacing by its numbers."""
    cropped = False
    """Whether each scan's borders of zeros are trimmed."""
    resamplings: list[Resampling] | None = None
    """How each scan is cropped and resampled. ``shapes`` and ``affines`` are those afterwards."""

    def __init__(self, listing: ScanListing, options: ScanOptions, version: str | None) -> None:
        self.listing, self.options, self._version = listing, options, version
        self.timed = options.fourth == "time"
        ids = listing.ids or list(range(len(listing)))
        self.ids: Any = ids if isinstance(ids[0], str) else np.array(ids, np.int64)
        names = Counter([*listing.paths, *self.cheap_columns])
        if (name := names.most_common(1)[0][0]) and names[name] > 1:
            raise PipelineError(
                f"There would be two columns {show(name)}, as each scan has "
                f"{', '.join(map(show, (ID, *self.geometry)))} of its own. Rename yours."
            )

    def __len__(self) -> int:
        return len(self.listing)

    @cached_property
    def cheap_columns(self) -> list[str]:
        """The columns that can be read without decoding a scan."""
        others = [name for table in self.listing.tables for name in table.schema.names]
        same = ID in others and self.listing.column(ID) == self.listing.ids
        return [ID, *self.geometry, *(name for name in others if name != ID or not same)]

    @cached_property
    def info(self) -> SourceInfo:
        label, classes = count(len(self), "scan"), self.listing.classes
        about = DatasetMetadata(label, classes=classes) if classes else None
        return SourceInfo(label, about, user_code=self.runs_code, max_read_rows=1)

    @cached_property
    def schema(self) -> Schema:
        return self._schema_with(map(self.field, self.listing.paths))

    def field(self, name: str) -> Field:
        """Describe a column of voxels."""
        return Field(name, Role.MASK if name in self.options.masks else Role.VOLUME)

    def _schema_with(self, decoded: Iterable[Field]) -> Schema:
        return Schema.of([*decoded, *self.cheap_columns], self.info.about)

    def name_of(self, number: int) -> str:
        return self.listing.name(number)

    def unique_name(self, number: int) -> str:
        """Return a name that a scan has in another dataset only if it is known to be the same."""
        return f"{id(self)}/{number}"

    def is_oriented(self, number: int) -> bool:
        """Return whether it is known how a scan lies in the patient."""
        return False

    def reorientation(self, number: int) -> Reorientation:
        """Return the flips and swaps of axes that ``orientation=`` has made of a scan."""
        return Reorientation()

    def file_affine(self, number: int) -> Array:
        """Return a scan's affine before any reorientation, or the identity if it has no header."""
        return np.eye(4)

    def user_affine(self, number: int) -> Any:
        """Return the affine that the user's ``load`` gives a scan, unchecked, or None."""
        return None

    def channel_count(self, column: str) -> int | None:
        """Count the channels of a column of voxels, if that is known without decoding."""
        return None

    def decoded_weights(self, numbers: Ints, shapes: Ints) -> Ints:
        """Estimate the bytes that some scans take at those shapes, once their images are float32."""
        return self.weights[numbers]

    def described(self) -> dict[str, Any]:
        return super().described() | {"format": "scans"}

    def shown_files(self) -> Sequence[str]:
        # Ids are given to keep paths out of sight, which may hold patients' names.
        paths = self.local_paths() if self.listing.ids is None else []
        return [path for path in paths if not may_name_patient(path)]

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
        """Decode a scan: a Volume for each given column of voxels, or for all, and any other values."""

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        cheap = self.cheap_columns
        wanted = None if columns is None else [name for name in columns if name not in cheap]
        found: Columns = {name: [] for name in wanted or ()}
        if wanted != [] and len(rows):
            each = [
                self._with_arrays(
                    self.decode(row, wanted, _visit_of_row(visit, at)), visit.stored_voxels
                )
                for at, row in enumerate(rows.tolist())
            ]
            found = as_columns(self, each, rows)
        for name in cheap if columns is None else set(columns).intersection(cheap):
            found[name] = self._read_cheap(name, rows, visit)
        for name in columns or ():
            checks.has_column(name, found)
        return found if columns is None else {name: found[name] for name in columns}

    def _with_arrays(self, row: dict[str, Any], stored: bool) -> dict[str, Any]:
        return {
            name: value.to_array(self.timed) if isinstance(value, Volume) and not stored else value
            for name, value in row.items()
        }

    def _read_cheap(self, name: str, rows: Ints, visit: Visit) -> Any:
        if name == ID:
            return take_rows(self.ids, rows)
        if name not in self.geometry:
            return self.listing.table_with(name).read(rows, [name], visit)[name]
        if name == "spacing":
            return np.linalg.norm(self.affines[rows, :3, :3], axis=1).astype(np.float32)
        return self.shapes[rows] if name == "shape" else self.affines[rows]

    def _digest(self, *more: object) -> str:
        """Digest the options and the ids, which the fingerprint and the cache key both begin with."""
        options = self.options
        orientation = None if options.orientation is None else options.orientation.tolist()
        columns = list(self.listing.paths)
        settings = columns, options.masks, options.fourth, orientation, options.align
        more += (dict(options.ignored),) * bool(options.ignored)
        return digest("scans", len(self), settings, self._as_given.ids, self._version, *more)

    @property
    def _as_given(self) -> ScanListing:
        """The listing before any pairing by id, which follows from it and moves no scan."""
        return self.listing.given or self.listing

    def add_files(self, watch: Watch) -> None:
        paths = [path for column in self.listing.paths.values() for each in column for path in each]
        watch.add_paths(paths[:: -(-len(paths) // MOST_PATHS) or 1])

    def _key_from(self, *more: object) -> str | None:
        """Return a cache key with some more parts, or None if a table of other columns has no key."""
        tables = [table.cache_key for table in self.listing.tables]
        more += () if self.listing.given is None else (self.listing.ids,)
        return None if None in tables else self._digest(tables, *more)

    def groups(self, stable: bool) -> Callable[[Ints], list[Any]] | None:
        if (keys := self.patients or (self._stable_keys if stable else None)) is None:
            return None
        return lambda rows: plain_values(take_rows(keys, rows))

    @cached_property
    def patients(self) -> list[Any] | None:
        """Each scan's patient, if ``ph.dicom_series`` has named them. An unknown one is its own."""
        names = self.listing.column("patient") if "patient" in self.cheap_columns else []
        known = [bool(_PSEUDONYM.fullmatch(str(name))) for name in names]
        if not any(known):
            return None
        return [
            n if is_known else str(id)
            for n, is_known, id in zip(names, known, self.ids, strict=True)
        ]

    @cached_property
    def _stable_keys(self) -> list[Any]:
        """The id or else the file's name of each scan, which stays when scans are added or moved."""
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


def _visit_of_row(visit: Visit, at: int) -> Visit:
    draws = visit.draws[at : at + 1]
    return Visit(visit.seed, visit.epoch, draws, visit.trace, shapes_only=visit.shapes_only)


def parse_shapes(given: Any, listing: ScanListing, rows: Ints) -> Ints:
    """Return four axes for each of some scans, from the argument ``shapes=``.

    That is one shape, a list of them, a dict by id, or a column's name.
    """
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
