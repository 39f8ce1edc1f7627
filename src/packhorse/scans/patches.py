"""Cutting scans into boxes of voxels: on a grid that covers each, or at random places in each epoch."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.plan.keys import derive, words
from packhorse.scans.pieces import OpenScan, PieceOptions, ScanPieces
from packhorse.scans.reader import ScanReader
from packhorse.scans.volume import Volume
from packhorse.sources.blocks import BlockCache
from packhorse.sources.visit import Visit
from packhorse.util.arrays import Array, Ints


@dataclass(frozen=True)
class RandomPatches:
    """The settings of patches at random places.

    Each scan gives ``count``, of which the share ``foreground`` is centred on a voxel that has a
    label in one of the columns ``masks``. Each class of the scan is as likely as any other.
    """

    count: int
    foreground: float
    masks: tuple[str, ...]
    seed: int

    @property
    def key(self) -> dict[str, Any]:
        """The settings under the names that fingerprints and cache keys store."""
        return {
            "count": self.count,
            "foreground": self.foreground,
            "labels": self.masks,
            "seed": self.seed,
        }


class Patches(ScanPieces):
    """The source whose rows are patches of scans.

    The last patch along an axis of a grid is moved back to end with the scan.
    """

    place_column, plural, axes_of_space = "corner", "patches", 3
    overlaps = True

    def __init__(
        self,
        reader: ScanReader,
        size: tuple[int, ...],
        how: tuple[int, ...] | RandomPatches,
        pad: bool,
        options: PieceOptions,
    ) -> None:
        """Plan the patches. ``how`` is the stride of a grid, or the settings of random ones."""
        self.size, self._how = size, how
        for row in np.flatnonzero((reader.shapes < size).any(axis=1))[: not pad]:
            raise DataError(
                f"{reader.name(row)}: its shape is {tuple(reader.shapes[row].tolist())}, too small "
                f'for patches of {size}. Lower the size, or pass fit="pad".'
            )
        self._max_corners = np.maximum(0, reader.shapes - size)
        if isinstance(how, RandomPatches):
            self.random = True
            counts = np.full(len(self._max_corners), how.count)
        else:
            self._steps = -(-self._max_corners // how) + 1
            counts = self._steps.prod(axis=1)
        super().__init__(reader, np.arange(len(counts)), counts, options)
        self._corners: BlockCache[Ints | None] = BlockCache(self.recent.room)

    def check_one_shape(self, blocks: Ints) -> None:
        """Refuse nothing, as all patches have one shape."""

    def _key_parts(self) -> list[Any]:
        return [self.size, self._how.key if isinstance(self._how, RandomPatches) else self._how]

    def name_of(self, number: int) -> str:
        blocks, pieces, _ = self.locate_rows(np.array([number]))
        return f"{self.block_name(blocks[0])}, patch {pieces[0]:,}"

    def _row_bytes(self, rows: Ints) -> Ints:
        return np.full(len(rows), 16 * int(np.prod(self.size)))

    def places(self, blocks: Ints, pieces: Ints, opened: list[OpenScan] | None) -> Ints:
        if isinstance(self._how, RandomPatches):
            pairs = zip(opened or (), pieces, strict=False)
            return np.array([each.places[piece] for each, piece in pairs])  # type: ignore[index]
        _, ys, zs = self._steps[blocks].T
        cells = np.stack([pieces // (ys * zs), pieces // zs % ys, pieces % zs], 1)
        return np.asarray(np.minimum(cells * self._how, self._max_corners[blocks]))

    def _recent(self, block: int, visit: Visit) -> OpenScan:
        """Return a scan that stays open, with its corners drawn again for each epoch."""
        opened: OpenScan = super()._recent(block, visit)
        if self.at_each_visit:
            return opened
        scan_visit = Visit(visit.seed, visit.epoch, self._scan_draws[block : block + 1])
        key = block, visit.seed, visit.epoch
        corners = self._corners.get(
            key, lambda: self._prepare(block, opened.volumes, scan_visit)[1]
        )
        return replace(opened, places=corners)

    def _prepare(
        self, block: int, volumes: dict[str, Volume], visit: Visit
    ) -> tuple[dict[str, Volume], Ints | None]:
        self.reader.check_shape(block, next(iter(volumes.values())).shape, range(3))
        if not isinstance(draws := self._how, RandomPatches):
            return volumes, None
        if self.at_each_visit:
            masks = self.reader.masks_among(block, volumes, draws.masks)
            known = (replace(mask, classes=mask.class_positions()) for mask in masks)
            return volumes | dict(zip(draws.masks, known, strict=True)), None
        key = derive(visit.seed, "patches", draws.seed, visit.epoch, int(visit.draws[0]))
        return volumes, self._draw_corners(block, volumes, key, draws.count)

    def _places_of_visit(self, blocks: Ints, opened: list[OpenScan], visit: Visit) -> Ints:
        assert isinstance(self._how, RandomPatches)
        key = partial(derive, visit.seed, "a patch", self._how.seed, visit.epoch)
        each = zip(blocks.tolist(), opened, map(key, visit.draws.tolist()), strict=True)
        return np.concatenate([self._draw_corners(b, scan.volumes, k, 1) for b, scan, k in each])

    def _draw_corners(self, block: int, volumes: dict[str, Volume], key: int, count: int) -> Ints:
        """Draw the corners of so many patches in one scan."""
        draws = self._how
        assert isinstance(draws, RandomPatches)
        drawn = (words(key, 4 * count + 1) >> 1).astype(np.int64)
        corners: Ints = drawn[: 3 * count].reshape(-1, 3) % (self._max_corners[block] + 1)
        if draws.foreground:
            # Evenly spread, and rounded up or down by chance, so that the share holds on average.
            edges = np.arange(count + 1) * draws.foreground + drawn[-1] % 2**20 / 2**20
            centred = np.flatnonzero(np.diff(np.floor(edges)))
            masks = self.reader.masks_among(block, volumes, draws.masks)
            if len(centres := _draw_voxels(masks, drawn[3 * count + centred])):
                starts = centres - np.array(self.size) // 2
                corners[centred] = starts.clip(0, self._max_corners[block])
        return corners

    def region(self, voxels: Array, block: int, place: Any) -> Array:
        return voxels[:, *map(slice, place, place + self.size)]

    def piece_shape(self, region: tuple[int, ...]) -> tuple[int, ...]:
        return self.size

    def restore(self, piece: Array, region: tuple[int, ...]) -> Array:
        return piece[:, *map(slice, region)]

    def content_shape(self, block: int) -> tuple[int, ...]:
        return tuple(self.reader.shapes[self.rows[block]].tolist())

    def _target_shape(self, volume: Volume) -> tuple[int, ...]:
        return len(volume.channels), *self.size

    def _copy(self, name: str, opened: OpenScan, time: int, place: Any, target: Array) -> None:
        volume = opened.volumes[name]
        box = tuple(slice(start, start + n) for start, n in zip(place, self.size, strict=True))
        for channel, out in zip(volume.channels, target, strict=True):
            voxels = channel.voxels[time % len(channel.voxels)][box]
            if voxels.shape != self.size:
                out.fill(self._options.fill_of(name, volume.is_mask))
                out = out[*map(slice, voxels.shape)]
            channel.copy_real(voxels, out)


def _draw_voxels(masks: list[Volume], drawn: Ints) -> Ints:
    """For each random number choose a class of some masks, and then a voxel of it, if there is any."""
    classes = [positions for mask in masks for positions in mask.class_positions().split()]
    if not classes:
        return np.empty((0, 3), np.int64)
    ranks, chosen = np.divmod(drawn, len(classes))
    found = np.empty(len(drawn), np.int64)
    for number in np.unique(chosen).tolist():
        here, positions = chosen == number, classes[number]
        found[here] = positions[ranks[here] % len(positions)]
    return np.stack(np.unravel_index(found, masks[0].shape, order="F"), 1)
