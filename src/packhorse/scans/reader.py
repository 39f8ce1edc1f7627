"""Reading whole scans through the operators that come before ``slices`` or ``patches``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from packhorse.errors import DataError, Fault, PipelineError
from packhorse.messages import show
from packhorse.scans.base import ScanSource, errors_at
from packhorse.scans.cached import CachedScans
from packhorse.scans.geometry import PLANES, reorientation_to
from packhorse.scans.header import check_real_type
from packhorse.scans.volume import Volume
from packhorse.sources.base import Source
from packhorse.sources.beside import added_tables, only_selects_or_adds
from packhorse.sources.columns import Columns
from packhorse.sources.operators import Operator, current_names, operators
from packhorse.sources.schema import Role
from packhorse.sources.visit import Visit
from packhorse.util.arrays import Array, Ints, as_numpy, is_array
from packhorse.util.hashing import digest, digest_bytes


class Reshaped(Operator):
    """An operator that records the shapes which a map has given the scans."""

    def __init__(self, inner: Source, shapes: Ints) -> None:
        super().__init__(inner)
        self.shapes = shapes

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, digest_bytes(self.shapes))

    @property
    def cache_key(self) -> str | None:
        return self.inner.cache_key


def scan_source_of(source: Source) -> ScanSource | None:
    """Return the scans that a source began with, if each of its rows is still a whole scan."""
    return root if isinstance(root := source.provenance.root, ScanSource) else None


def _changes_voxels(operator: Operator) -> bool:
    voxels = operator.inner.schema.having(Role.VOLUME, Role.MASK)
    return not set(voxels).isdisjoint(operator.changed_columns)


class ScanReader:
    """Reads the whole scans that pieces are cut from, after any selections and maps.

    ``numbers`` are the rows' numbers among all scans, and ``shapes`` are those after any map.
    ``operator`` names the caller in the error for data that is not whole scans.
    """

    def __init__(self, source: Source, operator: str) -> None:
        if (scans := scan_source_of(source)) is None:
            raise PipelineError(
                f"{operator} is for whole scans, from ph.volumes(). Put it before they are cut or "
                "saved, as in ph.volumes(paths).apply(intensity).cache().patches(size)."
            )
        self.source, self.scans = source, scans
        self.mapped = bool(source.info.calls)
        """Whether any map of the user's runs on the whole scans."""
        self.cache: CachedScans | None = None
        """The latest cache of the scans, if there is one."""
        rows, shapes, after_cache = np.arange(len(source)), None, []
        for each in operators(source):
            if shapes is None and isinstance(each, Reshaped | CachedScans):
                shapes = each.shapes[rows]
            if self.cache is None and isinstance(each, CachedScans):
                self.cache, self._cache_rows = each, rows
            elif self.cache is None:
                after_cache.append(each)
            rows = each.inner_rows(rows)
        self.ever_mapped = any(each.info.calls for each in operators(source))
        """Whether a map runs on them, or has run before a cache."""
        self.numbers, self._added = rows, added_tables(after_cache)
        self.shapes = self.scans.shapes[rows] if shapes is None else shapes
        masks = self.scans.options.masks
        self.original_names = current_names(source, (*self.scans.listing.paths, *masks))
        """For each column that began as voxels, what it was called among the scans."""
        self._is_mask = {new: old in masks for new, old in self.original_names.items()}
        """For each column that began as voxels, whether it is a mask."""
        if self.cache is not None:
            names = current_names(source, self.cache.is_mask, self.cache)
            self._is_mask = {new: self.cache.is_mask[old] for new, old in names.items()}
        self._scaled = not source.info.user_code and any(map(_changes_voxels, after_cache))
        self.in_place = self.cache is not None and not self.mapped and not self._scaled
        """Whether opening a scan only gives views of the cache, and so costs nothing."""
        self.cheap_columns: list[str] = []
        """The columns that are known to cost no decoding."""
        if not self.source.info.user_code:
            self.cheap_columns = [
                name for name in self.source.schema.names if name not in self._is_mask
            ]
        elif only_selects_or_adds(source):
            added = [name for table in reversed(self._added) for name in table.schema.names]
            self.cheap_columns = [*self.scans.cheap_columns, *added]

    @property
    def masks(self) -> list[str]:
        """The present names of the columns that began as masks."""
        return [name for name, is_mask in self._is_mask.items() if is_mask]

    @property
    def images(self) -> list[str]:
        """The present names of the other columns of voxels."""
        return [name for name, is_mask in self._is_mask.items() if not is_mask]

    @property
    def fingerprint(self) -> str:
        """The digest by which a state knows the scans. That of whole cached rows would take a pass."""
        if self.cache is None:
            return self.source.fingerprint
        rows = digest_bytes(self._cache_rows)
        added = [table.fingerprint for table in self._added]
        return digest(self.cache.stored.fingerprint, rows, list(self._is_mask), *added)

    def name(self, row: int) -> str:
        """Name the scan of a row, for an error message."""
        return self.scans.name_of(int(self.numbers[row]))

    def weights(self, real: bool) -> Ints:
        """Estimate the bytes that each scan takes while it is open.

        With ``real``, or after a map, images count as float32, and otherwise as they are stored.
        """
        if real or self.mapped or self._scaled or self.cache is not None:
            return self.scans.decoded_weights(self.numbers, self.shapes)
        return self.scans.weights[self.numbers]

    def axes(self, axis: int | str) -> Ints:
        """Return for each scan the axis that a number or a name such as "axial" stands for."""
        if not isinstance(axis, str):
            return np.full(len(self.numbers), axis)
        scans, found = self.scans, []
        for row, number in enumerate(self.numbers.tolist()):
            if not scans.is_oriented(number):
                raise DataError(
                    f"{self.name(row)} does not say how it lies in the patient, so it has no "
                    f"{axis} slices. Give axis as a number."
                )
            original, mapped = scans.shapes[number].tolist(), self.shapes[row].tolist()
            if original != mapped and sorted(original) == sorted(mapped):
                raise DataError(
                    f"{self.name(row)}: a map has swapped its axes, so its file no longer tells "
                    f"which slices are {axis}. Give axis as a number."
                )
            found.append(reorientation_to(scans.affines[number], np.eye(4)).axes[PLANES[axis]])
        return np.array(found, np.int64)

    def open(
        self, row: int, visit: Visit, only: Sequence[str] | None = None
    ) -> tuple[dict[str, Volume], Columns]:
        """Decode a scan to its volumes and the columns that code has made.

        If no map runs, ``only`` spares the decoding of the other columns.
        """
        if only is None and not self.source.info.user_code:
            only = [name for name in self.source.schema.names if name not in self.cheap_columns]
        kept, found = self.read(row, visit, only)
        return kept, {name: column for name, column in found.items() if name not in kept}

    def read(
        self, row: int, visit: Visit, only: Sequence[str] | None = None
    ) -> tuple[dict[str, Volume], Columns]:
        """Decode a scan, and return its volumes with all the columns as they were read."""
        # What is cut from a scan is kept for other reads, so no zeros may stand for it.
        rows, visit = np.array([row]), replace(visit, shapes_only=False)
        if not self.mapped:
            found: Any = self.source.read(rows, only, replace(visit, stored_voxels=True))
            kept = {n: c[0] for n, c in found.items() if type(c) is list and type(c[0]) is Volume}
        else:
            found = self.source.read(rows, None, visit)
            kept = self._volumes(row, found)
        if not kept:
            raise DataError(f"{self.name(row)} has no column of voxels left to cut. Keep one.")
        return kept, found

    def _volumes(self, row: int, found: Mapping[str, Any]) -> dict[str, Volume]:
        """Turn what maps have made into Volumes. Each array with three axes or more is one."""
        volumes: dict[str, Volume] = {}
        for name, column in found.items():
            value = column[0] if isinstance(column, list | np.ndarray) else None
            if name not in self._is_mask and not (is_array(value) and len(value.shape) > 2):  # type: ignore[union-attr]
                continue
            with errors_at(f"{self.name(row)}, column {show(name)}"):
                array = self._five_axes(value)
                is_mask = self._is_mask.get(name, array.dtype.kind != "f")
                if not is_mask and array.itemsize > 4:
                    array = array.astype(np.float32)
                volumes[name] = volume = Volume.of([(array, 1.0, 0.0)], is_mask)
                first, times = next(iter(volumes)), self.scans.times[self.numbers[row]]
                if volume.shape != volumes[first].shape:
                    raise Fault(
                        f"after the map its shape is {volume.shape}, and that of column {show(first)} "
                        f"is {volumes[first].shape}. Change both alike."
                    )
                if volume.times not in (1, times):
                    raise Fault(
                        f'a map must keep its {times:,} points in time. Use fourth="channels".'
                    )
        return volumes

    def _five_axes(self, value: Any) -> Array:
        timed = self.scans.timed
        if not is_array(value) or not 3 <= len(value.shape) <= 4 + timed:
            found = f"the shape {tuple(value.shape)}" if is_array(value) else type(value).__name__
            raise Fault(
                f"a map must give an array that ends in three axes of space, found {found}."
            )
        array = as_numpy(value)
        check_real_type(array.dtype)
        if array.ndim == 4:
            return array[:, None] if timed else array[None]
        return array.reshape((1, 1, *array.shape)[-5:])

    def check_shape(self, row: int, found: tuple[int, ...], axes: Sequence[int]) -> None:
        """Refuse a volume that differs from the plan along some axes."""
        planned = tuple(self.shapes[row].tolist())
        if any(found[axis] != planned[axis] for axis in axes):
            raise DataError(
                f"{self.name(row)}: a map has made its shape {found}, and {planned} was planned. "
                'Declare the shape, as in .map(function, shapes=(x, y, z)) or shapes="measure".'
            )

    def measure(self, row: int, visit: Visit) -> Ints:
        """Run the maps on a scan, and return the shape that they give it."""
        return np.array(next(iter(self.open(row, visit)[0].values())).shape)

    def foreground(self, row: int, volumes: Mapping[str, Volume], names: Sequence[str]) -> Array:
        """Return which of a scan's voxels have a label above 0 in any of some masks."""
        first, *others = self.masks_among(row, volumes, names)
        marked = first.foreground()
        for mask in others:
            marked |= mask.foreground()
        return marked

    def masks_among(
        self, row: int, volumes: Mapping[str, Volume], names: Sequence[str]
    ) -> list[Volume]:
        """Return the named volumes of a scan, and refuse any that is not a mask."""
        for name in names:
            if name not in volumes or not volumes[name].is_mask:
                raise DataError(
                    f"{self.name(row)} has no column of labels {show(name)}. Name it in "
                    "ph.volumes(labels=)."
                )
        return [volumes[name] for name in names]
