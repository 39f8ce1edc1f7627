"""Scans that the user's own function loads, for formats that Packhorse does not read."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.errors import DataError, Fault
from packhorse.messages import show
from packhorse.scans.base import (
    GEOMETRY,
    ScanOptions,
    ScanSource,
    check_fourth_axis,
    errors_at,
    to_five_axes,
)
from packhorse.scans.dicom_tree import SeriesFiles
from packhorse.scans.header import check_real_type, four_axes
from packhorse.scans.listing import IMAGE, ScanListing
from packhorse.scans.volume import Volume
from packhorse.sources.code_digest import digest_settings
from packhorse.sources.code_names import code_outline, name_of
from packhorse.sources.columns import Fetched
from packhorse.sources.randomness import seeded
from packhorse.sources.schema import Role, Schema, field_of
from packhorse.sources.user import UserCode
from packhorse.sources.visit import Visit
from packhorse.util import checks
from packhorse.util.arrays import Ints, as_numpy, is_array
from packhorse.util.compare import spelled
from packhorse.util.hashing import stronger


def _affine_in(value: Any) -> Any:
    """Return the affine of a dict, by its ``affine`` or ``spacing``, or of an array such as MONAI's."""
    if not isinstance(value, Mapping):
        return getattr(value, "affine", None)
    if (affine := value.get("affine", getattr(value.get(IMAGE), "affine", None))) is not None:
        return affine
    spacing = np.asarray(value.get("spacing", ()))
    return np.diag([*spacing, 1]) if spacing.shape == (3,) else None


def _for_load(path: Any) -> Any:
    """Return what ``load`` is given for an entry: the files of a DICOM series, or the entry itself."""
    return list(path.files) if isinstance(path, SeriesFiles) else path


class LoadedScans(ScanSource, UserCode):
    """The source of scans that the user's ``load`` reads.

    That gives an array for each path, or a dict of arrays and other values. ``plan`` must be called
    before the source is cut.
    """

    runs_code = True
    geometry = ("shape",)

    def __init__(
        self,
        listing: ScanListing,
        options: ScanOptions,
        version: str | None,
        load: Callable[[Any], Any],
    ) -> None:
        super().__init__(listing, options, version)
        self._load, self.stage = load, name_of(load)
        self._planned = False
        self._affines: dict[int, Any] = {}
        """What ``load`` has said of where each scan lies, for those that this process has loaded."""

    def plan(self, shapes: Ints, weights: Ints | None) -> None:
        """Take each scan's four axes, and its size if that was measured."""
        self.shapes, self._planned = shapes[:, :3], True
        self.times = shapes[:, 3] if self.timed else np.ones(len(self), np.int64)
        self.affines = np.broadcast_to(np.eye(4), (len(self), 4, 4))
        files = sum(len(paths[0]) for paths in self.listing.paths.values())
        self.weights = 4 * files * shapes.prod(axis=1) if weights is None else weights

    def measure(self, row: int, visit: Visit) -> Ints:
        """Load a scan, and return the lengths of its four axes and its size in bytes."""
        volumes = [each for each in self.decode(row, None, visit).values() if type(each) is Volume]
        times, size = max(each.times for each in volumes), sum(each.nbytes for each in volumes)
        return np.array([*volumes[0].shape, times, size])

    @cached_property
    def schema(self) -> Schema:
        if len(self.listing.paths) > 1:
            return self._schema_with(map(self.field, self.listing.paths))
        row = seeded(0, lambda: self.decode(0, None, Visit(0, 0, np.zeros(1, np.int64))))
        return self._schema_with(
            self.field(name) if type(value) is Volume else field_of(name, [value])
            for name, value in row.items()
        )

    @property
    def _known_arrays(self) -> list[str]:
        """The columns that ``load`` gives, if all are voxels whose whole shape the plan has."""
        names = [name for name in self.schema.names if name not in self.cheap_columns]
        voxels = self.schema.having(Role.VOLUME, Role.MASK)
        return names if self.options.fourth is None and set(names) <= set(voxels) else []

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self.read(rows, None, visit)

    def decode(self, row: int, columns: Sequence[str] | None, visit: Visit) -> dict[str, Any]:
        if visit.shapes_only and (names := self._known_arrays):
            blank = [np.zeros(self.shapes[row], np.uint8)]
            return {name: self._volume(name, blank) for name in names}
        paths, found = self.listing.paths, {}
        for name in (name for name in paths if len(paths) == 1 or name in (columns or paths)):
            where = f"{self.name_of(row)}, column {show(name)}"
            values = [
                self._each(self._load, [_for_load(path)], np.array([row]), visit)[0]
                for path in paths[name][row]
            ]
            if name == next(iter(paths)):
                self._affines[row] = _affine_in(values[0])
            if isinstance(values[0], Mapping) and len(paths) == len(values) == 1:
                found = self._from_dict(row, values[0])
            else:
                with errors_at(where):
                    found[name] = self._volume(name, values)
        volumes = {name: each for name, each in found.items() if type(each) is Volume}
        first = next(iter(volumes.values()))
        shape = tuple(self.shapes[row].tolist()) if self._planned else first.shape
        for name, volume in volumes.items():
            wrong_times = self._planned and volume.times not in (1, self.times[row])
            if volume.shape != shape or wrong_times:
                raise DataError(
                    f"{self.name_of(row)}, column {show(name)}: {self.stage} gave the shape "
                    f"{(*volume.shape, *[volume.times] * self.timed)}, where {shape} was expected. "
                    "A scan's arrays must have one shape, which is that in shapes= and never changes."
                )
        return found

    def user_affine(self, number: int) -> Any:
        if number not in self._affines:
            first, rows = list(self.listing.paths)[:1], np.array([number])
            seeded(0, lambda: self.decode(number, first, Visit(0, 0, rows)))
        return self._affines[number]

    def _from_dict(self, row: int, values: Mapping[str, Any]) -> dict[str, Any]:
        """Turn the arrays of voxels in a dict from ``load`` into Volumes, and keep its other values.

        Those are the image, or else the first array; arrays of that shape or of three axes or more;
        and masks.
        """
        arrays = {name: tuple(v.shape) for name, v in values.items() if is_array(v) and v.shape}
        arrays = {name: sizes for name, sizes in arrays.items() if name not in GEOMETRY}
        if not arrays or not values.keys().isdisjoint(self.cheap_columns):
            raise DataError(
                f"{self.name_of(row)}: the dict from {self.stage} must hold an array, and none of "
                f"the columns {', '.join(map(show, self.cheap_columns))}."
            )
        for name in self.options.masks:
            checks.has_column(name, arrays)
        shape, found = arrays.get(IMAGE, next(iter(arrays.values())))[:3], dict(values)
        for name, sizes in arrays.items():
            if sizes[:3] == shape or len(sizes) > 2 or name in self.options.masks:
                with errors_at(f"{self.name_of(row)}, column {show(name)}"):
                    found[name] = self._volume(name, [values[name]])
        return found

    def _volume(self, name: str, values: list[Any]) -> Volume:
        parts = []
        for value in values:
            if not is_array(value):
                raise Fault(f"{self.stage} must return an array, found {type(value).__name__}.")
            array = as_numpy(value)
            shape = four_axes(array.shape)
            check_real_type(array.dtype)
            check_fourth_axis(shape[3], self.options)
            parts.append((to_five_axes(array.reshape(shape), self.timed), 1.0, 0.0))
        if len({part[0].shape[2:] for part in parts}) > 1:
            raise Fault("its channels differ in shape. Resample them to one grid.")
        return Volume.of(parts, name in self.options.masks)

    @property
    def fingerprint(self) -> str:
        tables = [table.fingerprint for table in self._as_given.tables]
        keys = [
            os.path.basename(key) if isinstance(key, str | os.PathLike) else spelled(key)
            for column in self.listing.paths.values()
            for scan in column
            for key in scan
            if not is_array(key)
        ]
        return self._digest(self.shapes.tolist(), tables, keys)

    @property
    def cache_key(self) -> str | None:
        if self._version is None:
            return None
        paths = [
            [list(map(str, each)) for each in column] for column in self.listing.paths.values()
        ]
        key = self._key_from(code_outline(self._load), paths)
        return key and stronger(key, digest_settings(self._load))
