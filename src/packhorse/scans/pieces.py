"""What slices and patches share: opening a scan, and the columns that go with each piece of it."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.plan.keys import derive
from packhorse.scans.base import GEOMETRY, ID, ScanSource
from packhorse.scans.reader import ScanReader
from packhorse.scans.volume import Volume
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import Source, SourceInfo, StepInfo, as_columns
from packhorse.sources.block_source import BlockSource, blocks_under
from packhorse.sources.blocks import BlockCache
from packhorse.sources.columns import Columns, join_columns, take_rows
from packhorse.sources.randomness import drawing, seeded
from packhorse.sources.schema import Field, Role, Schema, inferred
from packhorse.sources.selected import Selected
from packhorse.sources.visit import Trace, Visit
from packhorse.sources.watch import Watch
from packhorse.store.metadata import DatasetMetadata
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints, offsets_of, read_only
from packhorse.util.hashing import digest, digest_bytes

WHOLE, TIME = "scan", "time"


@dataclass(frozen=True)
class PieceOptions:
    """What goes with each piece. ``fill`` pads images, or is by column; ``dropped`` stays behind."""

    with_volume: bool
    geometry: bool
    fill: float | Mapping[str, float]
    dropped: str | None = None

    def fill_of(self, name: str, is_mask: bool) -> float:
        """The value that pads a column."""
        if isinstance(self.fill, Mapping):
            return self.fill.get(name, 0)
        return 0 if is_mask else self.fill


@dataclass(slots=True)
class OpenScan:
    """A scan, ready to be cut. ``places`` says where its pieces are, if only its voxels can tell."""

    volumes: dict[str, Volume]
    carried: Columns
    places: Ints | None
    whole: dict[str, Array] | None

    @property
    def nbytes(self) -> int:
        """The room that its voxels take."""
        return sum(volume.nbytes for volume in self.volumes.values())


class ScanPieces(BlockSource):
    """Block ``b`` is row ``rows[b]`` of the supply, with ``counts[b]`` pieces at each time."""

    key: str
    """The column that says where a piece is."""
    axes_of_space: int
    plural: str
    """What a report calls the pieces."""
    overlaps = False
    """Whether two pieces may have a voxel in common."""

    def __init__(self, reader: ScanReader, rows: Ints, counts: Ints, extras: PieceOptions) -> None:
        self.reader, self.rows, self._counts, self._extras = reader, rows, counts, extras
        self.numbers_of_blocks = reader.numbers[rows]
        scans = reader.scans
        sizes = counts * scans.times[self.numbers_of_blocks]
        super().__init__(offsets_of(sizes), reader.weights(extras.with_volume)[rows])
        self._ids = take_rows(scans.ids, self.numbers_of_blocks)
        self._timed, self._user_code = scans.timed, reader.source.info.user_code
        self._own = [ID, self.key, *[TIME] * scans.timed]
        self._left = {ID, extras.dropped, *(GEOMETRY[:1] if extras.geometry else GEOMETRY)}
        self._lent = WHOLE if extras.with_volume else None
        names = self._carried(reader.plain)
        for name in extras.fill if isinstance(extras.fill, Mapping) and not reader.mapped else ():
            checks.has_column(name, reader.source.schema.names)
        self._plain = reader.source.read(rows, names, Visit(0, 0, rows)) if names else {}

    def _carried(self, columns: Any) -> list[str]:
        names = [name for name in columns if name not in self._left]
        for name in {*self._own, self._lent}.intersection(names):
            raise PipelineError(
                f"Each piece has a column {show(name)} of its own. Rename the scans' column first, "
                "with .rename_columns()."
            )
        return names

    @cached_property
    def info(self) -> SourceInfo:
        return self.reader.source.info.after(
            StepInfo(f"cut into {len(self):,} {self.plural}"),
            partial(DatasetMetadata.changed, group=ID),
            max_read_rows=16,
            lent_column=self._lent,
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
        """The same pieces of the scans as they are in their files, before any operator."""
        plain, reader = copy.copy(self), self.reader
        plain.reader = ScanReader(Selected(reader.scans, reader.numbers), "An Assembler")
        plain.recent, plain._plain = BlockCache(1), {}
        plain._user_code = reader.scans.info.user_code
        plain._left = {*self._left, *reader.scans.plain}
        return plain

    @abstractmethod
    def _options(self) -> list[Any]:
        """All else that decides the pieces."""

    def _known_by(self, scans: str) -> str:
        fill = self._extras.fill
        fills = dict(fill) if isinstance(fill, Mapping) else fill
        counts = digest_bytes(np.append(self.rows, self._counts))
        return digest(scans, self.key, counts, fills, self._extras.geometry, self._options())

    @cached_property
    def fingerprint(self) -> str:
        return self._known_by(self.reader.source.fingerprint)

    @property
    def cache_key(self) -> str | None:
        scans = self.reader.source.cache_key
        return None if scans is None else self._known_by(scans)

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
        voxels = [each for each in scans if each.name not in self.reader.plain]
        carried = [scans[name] for name in self._plain]
        return Schema.of([*voxels, *self._own, *carried], self.info.about)

    def block_name(self, block: int) -> str:
        return self.reader.name(int(self.rows[block]))

    def groups(self, stable: bool) -> Callable[[Ints], list[Any]]:
        keys = self.reader.scans.groups(stable) or np.ndarray.tolist
        return lambda rows: keys(self.numbers_of_blocks[self.blocks_of(rows)])

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self, self._sizes)

    def _sizes(self, rows: Ints) -> Ints:
        blocks = self.blocks_of(rows)
        return np.asarray(4 * self.weights[blocks] // self._counts[blocks] + 1)

    def open(self, block: int, seed: int, epoch: int, trace: Trace) -> OpenScan:
        row = int(self.rows[block])
        visit = Visit(seed, epoch, self.numbers_of_blocks[block : block + 1], trace)
        work = partial(self.reader.open, row, visit)
        if self.info.user_code and trace.alone:
            key = derive(seed, "scan", epoch, int(visit.draws[0]))
            (volumes, others), drew = seeded(key, partial(drawing, work))
            self.drew |= drew
        else:
            volumes, others = work()
        names = [name for name in self._carried([*volumes, *others]) if name in others]
        carried = {name: others[name] for name in names if name not in self._plain}
        whole = None
        if self._extras.with_volume:
            whole = {name: each.whole(True, each.narrow) for name, each in volumes.items()}
            volumes = {name: each.over(whole[name]) for name, each in volumes.items()}
            whole = {name: each if self._timed else each[0] for name, each in whole.items()}
        volumes, places = self._arranged(block, volumes, visit)
        return OpenScan(volumes, carried, places, whole)

    @abstractmethod
    def _arranged(
        self, block: int, volumes: dict[str, Volume], visit: Visit
    ) -> tuple[dict[str, Volume], Ints | None]:
        """A scan's volumes as they are to be held, and ``OpenScan.places``."""

    @abstractmethod
    def places(self, blocks: Ints, pieces: Ints, opened: list[OpenScan] | None) -> Ints:
        """Where each of some pieces is. ``opened`` is there if they are ``random``."""

    @abstractmethod
    def _size(self, volume: Volume) -> tuple[int, ...]:
        """The channels of a piece, and its shape."""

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
        """Each row's block, its number among the block's pieces, and its time if there is any."""
        blocks = self.blocks_of(rows)
        pieces = rows - self.bounds[blocks]
        if not self._timed:
            return blocks, pieces, None
        times, pieces = np.divmod(pieces, self._counts[blocks])
        return blocks, pieces, times

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        blocks, pieces, times = self.locate_rows(rows)
        light = columns is not None and all(
            name in self._plain or (name in self._own and not (self.random and name == self.key))
            for name in columns
        )
        if not len(rows):
            return {name: [] for name in columns or self.schema.names}
        opened = None if light else self.opened(blocks.tolist(), visit)
        found: Columns = {}
        places = self.places(blocks, pieces, opened)
        if opened is not None:
            if self._user_code:  # It may give each scan other columns.
                as_columns(self, [dict.fromkeys([*o.volumes, *o.carried]) for o in opened], rows)
            at = [0] * len(rows) if times is None else times.tolist()
            for name in opened[0].volumes:
                if columns is None or name in columns:
                    found[name] = self._cut(name, opened, at, places.tolist())
        found[ID], found[self.key] = take_rows(self._ids, blocks), places
        if times is not None:
            found[TIME] = times
        for name, column in self._plain.items():
            found[name] = take_rows(column, blocks)
        if opened is not None and self._user_code:
            for name in opened[0].carried:
                # The values of an open scan go into many batches.
                values = [copy.deepcopy(each.carried[name]) for each in opened]
                found[name] = join_columns(name, values)
        if opened is not None and self._lent and visit.mapped:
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
        """One array, or a list if the pieces differ in shape."""
        sizes = [self._size(each.volumes[name]) for each in opened]
        volume, alike = opened[0].volumes[name], sizes.count(sizes[0]) == len(sizes)
        targets: Any
        if alike:
            targets = np.empty((len(sizes), *sizes[0]), volume.dtype)
        else:
            targets = [np.empty(size, volume.dtype) for size in sizes]
        for number, each in enumerate(opened):
            self._copy(name, each, times[number], places[number], targets[number])
        if not volume.is_mask or len(volume.layers) > 1:
            return targets
        return targets[:, 0] if alike else [target[0] for target in targets]


def scan_names(source: Source) -> tuple[list[str], Ints] | None:
    """Name the scans that some rows are or were cut from, and give the number of each row's name.

    The same file has the same name in any dataset. Returns None if the rows are of no scans.
    """
    root = source.provenance.root
    if isinstance(root, ScanPieces):
        scans, numbers = root.reader.scans, root.numbers_of_blocks[blocks_under(source, root)]
    elif isinstance(root, ScanSource):
        scans, numbers = root, source.provenance.numbers(np.arange(len(source)))
    else:
        return None
    numbers, which = np.unique(numbers, return_inverse=True)
    return [scans.unique_name(number) for number in numbers], which


def axes_of_space(source: Source) -> int | None:
    """Return 3 for rows that are scans or patches, 2 for slices, and None for any others."""
    root = source.provenance.root
    return root.axes_of_space if isinstance(root, ScanPieces | ScanSource) else None
