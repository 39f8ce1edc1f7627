"""Cutting scans into slices across one axis, and bringing those to one size."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.messages import count, listing, show
from packhorse.scans.listing import values_in
from packhorse.scans.pieces import OpenScan, PieceOptions, ScanPieces
from packhorse.scans.planes import copy_plane, copy_planes
from packhorse.scans.reader import ScanReader
from packhorse.scans.volume import Volume, VolumeChannel
from packhorse.sources.columns import has_missing, plain_values
from packhorse.sources.visit import Visit
from packhorse.util import buffer_pool, checks
from packhorse.util.arrays import Array, Ints, Ragged, offsets_of
from packhorse.util.hashing import digest_bytes

SliceIndices = dict[int, Ints]
"""The slices of some rows of a ScanReader, in the order in which they are to come."""

_NUMBERS = re.compile(r"[\[(]?\s*(\d{1,9}\s*[,;\s]\s*)*(\d{1,9})?\s*[\])]?", re.ASCII)

FITS = ("pad", "crop", "resize")


def _overlap(shape: tuple[int, ...], size: tuple[int, ...]) -> tuple[tuple[slice, ...], ...]:
    """Return the part that two centred arrays share, as its place in the one and in the other.

    >>> _overlap((5,), (2,))
    ((slice(1, 3, None),), (slice(0, 2, None),))
    """
    common = list(map(min, shape, size))
    return tuple(
        tuple(slice((n - c) // 2, (n - c) // 2 + c) for n, c in zip(each, common, strict=True))
        for each in (shape, size)
    )


def _resize(plane: Array, size: tuple[int, ...]) -> Array:
    """Resize real numbers bilinearly, with antialiasing, and whole numbers by nearest neighbour."""
    if plane.dtype.kind != "f":
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(plane.shape, size, strict=True)
        )
        return np.asarray(plane.take(rows, 0).take(columns, 1))
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
    return np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR))


@dataclass(frozen=True)
class SliceFit:
    """The padding, cropping or resizing that brings every slice to one ``size``.

    To crop is also to pad, where a slice is smaller.
    """

    how: str
    size: tuple[int, int]

    def put(self, plane: Array, channel: VolumeChannel, target: Array, fill: float) -> None:
        """Copy a plane of a channel, in real units, into one of ``size``."""
        if self.how == "resize":
            whole = np.empty(plane.shape, target.dtype)
            copy_plane(plane, whole)
            channel.to_real(whole)
            target[...] = _resize(whole, self.size)
            return
        kept, place = _overlap(plane.shape, self.size)
        if target[place].shape != self.size:
            target.fill(fill)
        copy_plane(plane[kept], target[place])
        channel.to_real(target[place])

    def undo(self, planes: Array, shape: tuple[int, ...]) -> Array:
        """Bring planes of ``size`` back to ``shape``. What was cropped away is 0."""
        if self.how == "resize":
            return np.stack([_resize(plane, shape) for plane in planes])
        kept, place = _overlap(shape, self.size)
        whole = np.zeros((len(planes), *shape), planes.dtype)
        whole[:, *kept] = planes[:, *place]
        return whole


class Slices(ScanPieces):
    """The source whose rows are slices of scans. ``axes`` has the axis for each row of the reader."""

    place_column, plural, axes_of_space = "slice", "slices", 2

    def __init__(
        self,
        reader: ScanReader,
        axes: Ints,
        chosen: SliceIndices | None,
        context: int,
        options: PieceOptions,
    ) -> None:
        lengths = reader.shapes[np.arange(len(axes)), axes]
        self._chosen: Ragged | None = None
        if chosen is None:
            rows, counts = np.arange(len(axes)), lengths
        else:
            chosen = {row: each for row, each in chosen.items() if len(each)}
            rows = np.fromiter(chosen, np.int64, len(chosen))
            counts = np.fromiter(map(len, chosen.values()), np.int64, len(chosen))
            values = np.concatenate([np.empty(0, np.int64), *chosen.values()])
            self._chosen = Ragged(values, offsets_of(counts))
        self.axes, self._lengths, self._context = axes[rows], lengths[rows], context
        self.fit: SliceFit | None = None
        super().__init__(reader, rows, counts, options)

    @property
    def planes(self) -> Ints:
        """The height and the width of each block's slices, before they are fitted."""
        shapes: Ints = self.reader.shapes[self.rows][np.arange(3) != self.axes[:, None]]
        return shapes.reshape(-1, 2)

    def fit_to(self, how: str, size: tuple[int, int] | None) -> None:
        """Give all slices one size: by default the largest, or for a crop the smallest."""
        planes = self.planes if len(self) else np.ones((1, 2), np.int64)
        self.fit = SliceFit(
            how, size or tuple((planes.min if how == "crop" else planes.max)(0).tolist())
        )
        if not self.reader.mapped:
            for block in np.flatnonzero((self.planes > self.fit.size).any(axis=1))[:1]:
                self._check_room(block, tuple(planes[block].tolist()))

    def _check_room(self, block: int, plane: tuple[int, ...]) -> None:
        """Refuse slices that are larger than the size to which they are to be padded."""
        fit = self.fit
        if fit and fit.how == "pad" and (plane[0] > fit.size[0] or plane[1] > fit.size[1]):
            raise DataError(
                f"{self.block_name(block)}: its slices are {plane}, too large to pad to {fit.size}. "
                'Raise size=, or pass fit="crop" or fit="resize".'
            )

    def check_one_shape(self, blocks: Ints) -> None:
        if self.fit is not None or self.reader.mapped or not len(blocks):
            return
        planes = self.planes[blocks]
        if odd := int((planes != planes[0]).any(axis=1).argmax()):
            raise DataError(
                f"{self.block_name(blocks[odd])}: its slices are {tuple(planes[odd].tolist())}, and "
                f"an earlier scan's are {tuple(planes[0].tolist())}, so they can't share a batch. "
                'Write .slices(size=(height, width), fit="pad"), or "crop" or "resize".'
            )

    def _key_parts(self) -> list[Any]:
        chosen = None if self._chosen is None else digest_bytes(self._chosen.values)
        fit = None if self.fit is None else {"how": self.fit.how, "size": self.fit.size}
        return [digest_bytes(self.axes), chosen, self._context, fit]

    def name_of(self, number: int) -> str:
        blocks, pieces, _ = self.locate_rows(np.array([number]))
        return f"{self.block_name(blocks[0])}, slice {self.places(blocks, pieces, None)[0]:,}"

    def places(self, blocks: Ints, pieces: Ints, opened: list[OpenScan] | None) -> Ints:
        chosen = self._chosen
        return pieces if chosen is None else chosen.values[chosen.offsets[blocks] + pieces]

    def _prepare(
        self, block: int, volumes: dict[str, Volume], visit: Visit
    ) -> tuple[dict[str, Volume], Ints | None]:
        axis, length = int(self.axes[block]), int(self._lengths[block])
        shape = next(iter(volumes.values())).shape
        copies = not self._options.with_volume and not self.in_place
        self.reader.check_shape(int(self.rows[block]), shape, [axis])
        self._check_room(block, shape[:axis] + shape[axis + 1 :])
        planes = places = None
        if self._chosen is not None and copies:
            near = self._chosen.take(np.array([block])).values[:, None] + self._with_context(0)
            if 2 * len(kept := np.unique(near.clip(0, length - 1))) <= length:
                planes, places = kept, kept.searchsorted(np.arange(length))
        return {
            name: each.with_axis_first(axis, planes, copies) for name, each in volumes.items()
        }, places

    def region(self, voxels: Array, block: int, place: Any) -> Array:
        return np.asarray(np.moveaxis(voxels, self.axes[block] + 1, 0)[place])

    def piece_shape(self, region: tuple[int, ...]) -> tuple[int, ...]:
        return region if self.fit is None else self.fit.size

    def restore(self, piece: Array, region: tuple[int, ...]) -> Array:
        fit = self.fit
        return piece if fit is None or fit.size == region else fit.undo(piece, region)

    def content_shape(self, block: int) -> tuple[int, ...]:
        if self.fit is not None and self.fit.how == "resize":
            return self.fit.size
        return tuple(self.planes[block].tolist())

    def _with_context(self, place: int) -> range:
        return range(place - self._context, place + self._context + 1)

    def _cut(self, name: str, opened: list[OpenScan], times: list[int], places: list[Any]) -> Any:
        """Copy all planes in one call if they lie alike in memory, as those of like files do."""
        volume, fit = opened[0].volumes[name], self.fit
        first, plane = volume.channels[0], volume.channels[0].voxels[0, 0]
        form, count = first.layout[0], len(volume.channels)
        if form is None or (fit is not None and fit.size != plane.shape):
            return super()._cut(name, opened, times, places)
        layouts = [
            channel.layout
            for each in opened
            if each.places is None and len(channels := each.volumes[name].channels) == count
            for channel in channels
        ]
        if [each[0] for each in layouts].count(form) != len(opened) * count:
            return super()._cut(name, opened, times, places)
        numbers = places if count == 1 else np.repeat(places, count).tolist()
        pairs = list(zip(layouts, numbers, strict=True))
        if self._context and not volume.is_mask:
            pairs = [
                (each, min(max(0, near), each[3] - 1))
                for each, at in pairs
                for near in self._with_context(at)
            ]
        targets = buffer_pool.empty((len(pairs), *plane.shape), volume.dtype)
        copy_planes(plane, first.layout, pairs, targets)
        first.to_real(targets)
        bare = volume.is_mask and count == 1
        return targets if bare else targets.reshape(len(opened), -1, *plane.shape)

    def _target_shape(self, volume: Volume) -> tuple[int, ...]:
        channels = volume.channels
        depth = len(channels) if volume.is_mask else len(channels) * (2 * self._context + 1)
        return depth, *(channels[0].voxels.shape[2:] if self.fit is None else self.fit.size)

    def _copy(self, name: str, opened: OpenScan, time: int, place: Any, target: Array) -> None:
        volume, places, fit = opened.volumes[name], opened.places, self.fit
        near: Sequence[int] = (place,)
        if self._context and not volume.is_mask:
            last = (volume.shape[0] if places is None else len(places)) - 1
            near = [min(max(0, each), last) for each in self._with_context(place)]
        at_channel = 0
        for channel in volume.channels:
            voxels = channel.voxels
            for each in near:
                plane = voxels[time % len(voxels), each if places is None else places[each]]
                if fit is None or plane.shape == fit.size:
                    copy_plane(plane, out := target[at_channel])
                    channel.to_real(out)
                else:
                    fit.put(
                        plane,
                        channel,
                        target[at_channel],
                        self._options.fill_of(name, volume.is_mask),
                    )
                at_channel += 1


def parse_indices(reader: ScanReader, axes: Ints, indices: Any) -> SliceIndices:
    """Check the argument ``indices``, and return the slices that it chooses of each scan.

    It is a dict by id, a column's name, or a list for each scan.
    """
    for row, number in enumerate(reader.numbers.tolist() if reader.scans.resamplings else ()):
        moved, axis = (reader.scans.resamplings or [])[number], axes[row]
        if moved.start[axis] or moved.steps[axis] != 1:
            raise PipelineError(
                f"{reader.name(row)}: spacing= or crop= has given its slices other numbers than its "
                "file has, so indices= could mean either. Open the scans without those. To go by "
                'the new numbers, write slices.select(slices["slice"] == 10).'
            )
    ids = plain_values(reader.scans.ids)
    if isinstance(indices, Mapping):
        keys = plain_values(list(indices))
        if unknown := sorted(set(keys) - set(ids), key=str):
            remedy = " Name the scans with ph.volumes(ids=)." * (reader.scans.listing.ids is None)
            raise DataError(
                f"indices has {listing(unknown, 5)}, and the scans are {listing(ids, 5)}.{remedy}"
            )
        rows: dict[Any, list[int]] = {}
        for row, number in enumerate(reader.numbers.tolist()):
            rows.setdefault(ids[number], []).append(row)
        pairs = zip(keys, indices.values(), strict=True)
        given = {row: each for key, each in pairs for row in rows.get(key, ())}
    elif isinstance(indices, str):
        if indices not in reader.cheap_columns:
            checks.has_column(indices, reader.source.schema.names)
        # A row at a time, as a map may have made the column, from a whole scan.
        given = {row: values_in(reader.source, indices, [row])[0] for row in range(len(axes))}
    elif hasattr(indices, "__len__") and len(indices) == len(axes) and all(map(_is_list, indices)):
        given = dict(enumerate(indices))
    else:
        raise PipelineError(
            'indices must be a dict such as {"P1": [45, 62]}, a column of such lists, or one list for '
            f"each of the {count(len(axes), 'scan')}; found {show(indices)}."
        )
    return {
        row: _parse_scan_indices(reader, row, int(axes[row]), each) for row, each in given.items()
    }


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str)


def _parse_scan_indices(reader: ScanReader, row: int, axis: int, value: Any) -> Ints:
    if isinstance(value, str) and _NUMBERS.fullmatch(value.strip()):  # A cell of a table.
        value = [int(number) for number in re.findall(r"\d+", value)]
    elif not _is_list(value) and has_missing(value):
        value = []
    elif isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer()):
        value = [int(value)]
    elif isinstance(value, float):
        raise DataError(
            f"{reader.name(row)}: its indices were read as the number {value}. Read their column as "
            'text, with types={column: "string"}.'
        )
    chosen = checks.integers(f"{reader.name(row)}: its indices", value)
    length = reader.shapes[row, axis]
    if (outside := (chosen < 0) | (chosen >= length)).any():
        raise DataError(
            f"{reader.name(row)} has no slice {chosen[outside][0]:,}: along axis {axis} they are "
            f"0 to {length - 1:,}. Check the axis, and that the indices count from 0."
        )
    return chosen


def labelled_slices(
    reader: ScanReader, axes: Ints, names: list[str], row: int, visit: Visit
) -> Ints:
    """Return the slices of a scan that have a label above 0 in any of the masks ``names``."""
    marked, axis = reader.foreground(row, reader.open(row, visit, names)[0], names), int(axes[row])
    reader.check_shape(row, marked.shape, [axis])
    return np.flatnonzero(marked.any(axis=tuple({0, 1, 2} - {axis})))
