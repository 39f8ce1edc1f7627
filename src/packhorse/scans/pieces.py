"""The base class of slices and patches: opening a scan, and the columns that go with each piece."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.plan.keys import derive
from packhorse.scans.base import GEOMETRY, ID, ScanSource
from packhorse.scans.reader import ScanReader, scan_source_of
from packhorse.scans.volume import Volume
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import Source, SourceInfo, StepInfo, as_columns
from packhorse.sources.block_source import BlockSource, blocks_under
from packhorse.sources.blocks import BlockCache
from packhorse.sources.columns import Columns, join_columns, take_rows
from packhorse.sources.randomness import detect_draws, seeded
from packhorse.sources.schema import Field, Role, Schema, inferred
from packhorse.sources.selected import Selected
from packhorse.sources.visit import Trace, Visit
from packhorse.sources.watch import Watch
from packhorse.store.metadata import DatasetMetadata
from packhorse.util import buffer_pool, checks
from packhorse.util.arrays import Array, Ints, offsets_of, read_only
from packhorse.util.hashing import digest, digest_bytes

WHOLE, TIME = "scan", "time"


@dataclass(frozen=True)
class PieceOptions:
    """The arguments that ``slices`` and ``patches`` share.

    ``fill`` pads images, or is a dict by column. The column ``dropped`` is not passed on to the
    pieces.
    """

    with_volume: bool
    geometry: bool
    fill: float | Mapping[str, float]
    dropped: str | None = None

    def fill_of(self, name: str, is_mask: bool) -> float:
        """Return the value that pads a column. A mask gets 0 unless ``fill`` names it."""
        if isinstance(self.fill, Mapping):
            return self.fill.get(name, 0)
        return 0 if is_mask else self.fill


@dataclass(slots=True)
class OpenScan:
    """A decoded scan, ready to be cut.

    ``carried`` has the columns that the user's code has made. ``places`` has the corners of random
    patches, or each slice's index if only some are held. ``whole`` is there for ``with_volume``.
    """

    volumes: dict[str, Volume]
    carried: Columns
    places: Ints | None
    whole: dict[str, Array] | None

    @property
    def nbytes(self) -> int:
        """The number of bytes that its voxels take."""
        return sum(volume.nbytes for volume in self.volumes.values())


class ScanPieces(BlockSource):
    """A source whose rows are pieces of scans, with each scan as one block.

    Block ``b`` is row ``rows[b]`` of the reader, with ``counts[b]`` pieces at each time.
    """

    place_column: str
    """The column that says where a piece is."""
    axes_of_space: int
    plural: str
    """What a report calls the pieces."""
    overlaps = False
    """Whether two pieces may have a voxel in common."""

    def __init__(self, reader: ScanReader, rows: Ints, counts: Ints, options: PieceOptions) -> None:
        self.reader, self.rows, self._counts, self._options = reader, rows, counts, options
        self.scan_numbers = reader.numbers[rows]
        order = np.argsort(self.scan_numbers, kind="stable")
        copies = np.arange(len(order)) - self.scan_numbers[order].searchsorted(
            self.scan_numbers[order]
        )
        self._scan_draws = self.scan_numbers + (copies[np.argsort(order)] << 32)
        """What seeds each block: its scan's number, and which copy of that scan it is."""
        scans = reader.scans
        sizes = counts * scans.times[self.scan_numbers]
        weights = reader.weights(options.with_volume)[rows]
        super().__init__(offsets_of(sizes), weights, reader.in_place and not options.with_volume)
        self._ids = take_rows(scans.ids, self.scan_numbers)
        self._timed, self._user_code = scans.timed, reader.source.info.user_code
        self._own_columns = [ID, self.place_column, *[TIME] * scans.timed]
        self._dropped = {ID, options.dropped, *(GEOMETRY[:1] if options.geometry else GEOMETRY)}
        self._map_only = WHOLE if options.with_volume else None
        names = self._carried_names(reader.cheap_columns)
        for name in options.fill if isinstance(options.fill, Mapping) and not reader.mapped else ():
            checks.has_column(name, reader.source.schema.names)
        self._cheap_values = reader.source.read(rows, names, Visit(0, 0, rows)) if names else {}

    def _carried_names(self, columns: Any) -> list[str]:
        """Return the scans' columns that each piece gets, and refuse any that has a name of its own."""
        names = [name for name in columns if name not in self._dropped]
        for name in {*self._own_columns, self._map_only}.intersection(names):
            raise PipelineError(
                f"Each piece has a column {show(name)} of its own. Rename the scans' column first, "
                "with .rename_columns()."
            )
        return names

    @cached_property
    def info(self) -> SourceInfo:
        by_patient = self.reader.scans.patients and "patient" in self._cheap_values
        return self.reader.source.info.after(
            StepInfo(f"cut into {len(self):,} {self.plural}"),
            partial(DatasetMetadata.changed, group="patient" if by_patient else ID),
            max_read_rows=16,
            map_only_column=self._map_only,
        )

    def described(self) -> dict[str, Any]:
        return self.reader.scans.described()

    def shown_files(self) -> Sequence[str]:
        return self.reader.scans.shown_files()

    def local_paths(self) -> list[str]:
        return self.reader.scans.local_paths()

    def add_files(self, watch: Watch) -> None:
        watch.add_source(self.reader.source)

    def unmapped(self) -> Self:
        """Return the same pieces of the scans as they are in their files, before any operator."""
        unmapped, reader = copy.copy(self), self.reader
        unmapped.reader = ScanReader(Selected(reader.scans, reader.numbers), "An Assembler")
        unmapped.recent, unmapped._cheap_values, unmapped.in_place = BlockCache(1), {}, False
        unmapped._user_code = reader.scans.info.user_code
        unmapped._dropped = {*self._dropped, *reader.scans.cheap_columns}
        return unmapped

    @abstractmethod
    def _key_parts(self) -> list[Any]:
        """Return the subclass's settings that decide the pieces, as fingerprints store them."""

    def _key_from(self, scans: str) -> str:
        fill = self._options.fill
        fills = dict(fill) if isinstance(fill, Mapping) else fill
        counts = digest_bytes(np.append(self.rows, self._counts))
        return digest(
            scans, self.place_column, counts, fills, self._options.geometry, self._key_parts()
        )

    @cached_property
    def fingerprint(self) -> str:
        return self._key_from(self.reader.fingerprint)

    @property
    def cache_key(self) -> str | None:
        scans = self.reader.source.cache_key
        return None if scans is None else self._key_from(scans)

    @cached_property
    def schema(self) -> Schema:
        if self._user_code and len(self):
            first, masks = np.zeros(1, np.int64), self.reader.masks
            began = Schema(
                Field(name, Role.MASK if name in masks else Role.VOLUME)
                for name in self.reader.original_names
            )
            return inferred(self.read(first, None, Visit(0, 0, first)), self.info.about, began)
        scans = self.reader.source.schema
        voxels = [each for each in scans if each.name not in self.reader.cheap_columns]
        carried = [scans[name] for name in self._cheap_values]
        return Schema.of([*voxels, *self._own_columns, *carried], self.info.about)

    def block_name(self, block: int) -> str:
        return self.reader.name(int(self.rows[block]))

    def groups(self, stable: bool) -> Callable[[Ints], list[Any]]:
        keys = self.reader.scans.groups(stable) or np.ndarray.tolist
        return lambda rows: keys(self.scan_numbers[self.blocks_of(rows)])

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self, self._row_bytes)

    def _row_bytes(self, rows: Ints) -> Ints:
        blocks = self.blocks_of(rows)
        return np.asarray(4 * self.weights[blocks] // self._counts[blocks] + 1)

    def open(self, block: int, seed: int, epoch: int, trace: Trace) -> OpenScan:
        row = int(self.rows[block])
        visit = Visit(seed, epoch, self._scan_draws[block : block + 1], trace)
        work = partial(self.reader.open, row, visit)
        if self.info.user_code and trace.owns_generators:
            key = derive(seed, "scan", epoch, int(visit.draws[0]))
            (volumes, others), drew = seeded(key, partial(detect_draws, work))
            self.drew |= drew
        else:
            volumes, others = work()
        names = [name for name in self._carried_names([*volumes, *others]) if name in others]
        carried = {name: others[name] for name in names if name not in self._cheap_values}
        whole = None
        if self._options.with_volume:
            whole = {name: each.to_array(True, each.narrow_dtype) for name, each in volumes.items()}
            volumes = {name: each.viewing(whole[name]) for name, each in volumes.items()}
            whole = {name: each if self._timed else each[0] for name, each in whole.items()}
        volumes, places = self._prepare(block, volumes, visit)
        return OpenScan(volumes, carried, places, whole)

    @abstractmethod
    def _prepare(
        self, block: int, volumes: dict[str, Volume], visit: Visit
    ) -> tuple[dict[str, Volume], Ints | None]:
        """Return a scan's volumes as they are to be held while it is open, and ``OpenScan.places``."""

    @abstractmethod
    def places(self, blocks: Ints, pieces: Ints, opened: list[OpenScan] | None) -> Ints:
        """Return where some pieces are in their scans. Only ``random`` ones need ``opened``."""

    def _places_of_visit(self, blocks: Ints, opened: list[OpenScan], visit: Visit) -> Ints:
        """Draw a place for each visit of a ``random`` piece, by itself."""
        raise NotImplementedError

    @abstractmethod
    def _target_shape(self, volume: Volume) -> tuple[int, ...]:
        """Return the number of channels of a piece, followed by its shape."""

    @abstractmethod
    def _copy(self, name: str, opened: OpenScan, time: int, place: Any, target: Array) -> None:
        """Copy one piece of a column, in real units."""

    @abstractmethod
    def region(self, voxels: Array, block: int, place: Any) -> Array:
        """Return a view of the part of a whole scan that a piece covers. Channels come first."""

    @abstractmethod
    def piece_shape(self, region: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the piece that is cut from a region of some shape."""

    @abstractmethod
    def restore(self, piece: Array, region: tuple[int, ...]) -> Array:
        """Undo the padding, cropping or resizing of a piece, so that it has its region's shape."""

    @abstractmethod
    def content_shape(self, block: int) -> tuple[int, ...]:
        """Return how far a scan's own voxels can reach in one of its pieces. The rest is padding."""

    def locate_rows(self, rows: Ints) -> tuple[Ints, Ints, Ints | None]:
        """Return each row's block, its number among the block's pieces, and its time if it has one."""
        blocks = self.blocks_of(rows)
        pieces = rows - self.bounds[blocks]
        if not self._timed:
            return blocks, pieces, None
        times, pieces = np.divmod(pieces, self._counts[blocks])
        return blocks, pieces, times

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        blocks, pieces, times = self.locate_rows(rows)
        needs_no_voxels = columns is not None and all(
            name in self._cheap_values
            or (name in self._own_columns and not (self.random and name == self.place_column))
            for name in columns
        )
        if not len(rows):
            return {name: [] for name in columns or self.schema.names}
        opened = None if needs_no_voxels else self.opened(blocks.tolist(), visit)
        found: Columns = {}
        if self.at_each_visit and opened is not None:
            places = self._places_of_visit(blocks, opened, visit)
        else:
            places = self.places(blocks, pieces, opened)
        if opened is not None:
            if self._user_code:  # It may give each scan other columns.
                as_columns(self, [dict.fromkeys([*o.volumes, *o.carried]) for o in opened], rows)
            at = [0] * len(rows) if times is None else times.tolist()
            buffers = visit.trace.buffers if visit.trace and self.in_place else None
            with nullcontext() if buffers is None else buffers.activate():
                for name in opened[0].volumes:
                    if columns is None or name in columns:
                        found[name] = self._cut(name, opened, at, places.tolist())
        found[ID], found[self.place_column] = take_rows(self._ids, blocks), places
        if times is not None:
            found[TIME] = times
        for name, column in self._cheap_values.items():
            found[name] = take_rows(column, blocks)
        if opened is not None and self._user_code:
            for name in opened[0].carried:
                # The values of an open scan go into many batches.
                values = [copy.deepcopy(each.carried[name]) for each in opened]
                found[name] = join_columns(name, values)
        if opened is not None and self._map_only and visit.for_map:
            found[WHOLE] = [
                {name: read_only(array) for name, array in (each.whole or {}).items()}
                for each in opened
            ]
        if columns is None:
            return found
        for name in columns:
            checks.has_column(name, found)
        return {name: found[name] for name in columns}

    def _cut(self, name: str, opened: list[OpenScan], times: list[int], places: list[Any]) -> Any:
        """Cut the pieces of one column into one array, or into a list if they differ in shape."""
        sizes = [self._target_shape(each.volumes[name]) for each in opened]
        volume, alike = opened[0].volumes[name], sizes.count(sizes[0]) == len(sizes)
        targets: Any
        if alike:
            targets = buffer_pool.empty((len(sizes), *sizes[0]), volume.dtype)
        else:
            targets = [np.empty(size, volume.dtype) for size in sizes]
        for number, each in enumerate(opened):
            self._copy(name, each, times[number], places[number], targets[number])
        if not volume.is_mask or len(volume.channels) > 1:
            return targets
        return targets[:, 0] if alike else [target[0] for target in targets]


def scan_names(source: Source) -> tuple[list[str], Ints] | None:
    """Name the scans that some rows are or were cut from, and give the number of each row's name.

    The same file has the same name in any dataset. Returns None if the rows are of no scans.
    """
    root = source.provenance.root
    if isinstance(root, ScanPieces):
        scans, numbers = root.reader.scans, root.scan_numbers[blocks_under(source, root)]
    elif isinstance(root, ScanSource):
        scans, numbers = root, source.provenance.numbers(np.arange(len(source)))
    else:
        return None
    numbers, which = np.unique(numbers, return_inverse=True)
    return [scans.unique_name(number) for number in numbers], which


def scans_under(source: Source) -> ScanSource | None:
    """Return the scans that some rows are or were cut from, if any."""
    root = source.provenance.root
    return root.reader.scans if isinstance(root, ScanPieces) else scan_source_of(source)


def axes_of_space(source: Source) -> int | None:
    """Return 3 for rows that are scans or patches, 2 for slices, and None for any others."""
    root = source.provenance.root
    return root.axes_of_space if isinstance(root, ScanPieces | ScanSource) else None
