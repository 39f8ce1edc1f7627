"""What the readers of boxes share: their classes, their checks, and the source that they make."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError, PipelineError, warn
from packhorse.formats.options import FoundData
from packhorse.io.decoding import chunks_of
from packhorse.io.file import find
from packhorse.io.remote.client import is_url
from packhorse.messages import listing, printable, show
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.boxes import has_area
from packhorse.sources.column_data import ArrayColumn, ArrowColumn, ColumnData
from packhorse.sources.memory import MemorySource
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.util.arrays import Array, Ints, Ragged, offsets_of
from packhorse.util.hashing import digest

_ROUNDING = 0.01
"""The share of an image's side by which a box may stick out without that being a sign of anything."""


class Objects(NamedTuple):
    """All objects of a dataset: each one's image, its corners x0, y0, x1, y1, and its values."""

    rows: Ints
    corners: Array
    values: dict[str, Array]
    place: Callable[[int], str]


class AnnotatedImages(MemorySource):
    """The source with a row for each image: its path from ``folder`` on, and its boxes as stated."""

    folder: str
    _rebuilt = (*MemorySource._rebuilt, "_file_names")

    def __init__(
        self,
        found: FoundData,
        folder: str,
        names: list[str],
        objects: Objects,
        bounds: Array,
        about: DatasetMetadata,
        counts: Counter[str],
    ) -> None:
        """``bounds`` has each image's width and height, in the units of the boxes."""
        self.folder, self._shown_folder = os.path.abspath(folder), folder
        self._format, self._counts = found.format.name, counts
        self._paths = found.paths
        try:
            self._names = pa.array(names, pa.large_string())
        except UnicodeEncodeError as error:
            raise DataError(
                f"{printable(error.object)}: the name is not valid Unicode. Rename the file."
            ) from None
        corners, kept, notes = _within(objects, bounds, counts)
        order = np.flatnonzero(kept)[np.argsort(objects.rows[kept], kind="stable")]
        offsets = offsets_of(np.bincount(objects.rows[kept], minlength=len(names)))
        columns: list[ColumnData] = [ArrowColumn(pa.field("image", self._names.type), self._names)]
        for name, values in {"boxes": corners.astype(np.float32), **objects.values}.items():
            columns.append(ArrayColumn(name, Ragged(values[order], offsets)))
        about = about.changed(base=os.getcwd(), notes=(*about.notes, *notes))
        super().__init__(columns, about)
        for note in about.notes:
            warn(note)

    def add_column(self, column: ColumnData) -> None:
        """Add a column with a value for each image, before anything is read."""
        self._columns[column.name] = column

    @property
    def file_names(self) -> Sequence[str]:
        return self._file_names

    @cached_property
    def _file_names(self) -> list[str]:
        folder = "" if self._shown_folder == os.curdir else self._shown_folder
        return [os.path.join(folder, name) for name in self._names.to_pylist()]

    @property
    def counts(self) -> Counter[str]:
        return +self._counts

    @property
    def cache_key(self) -> str:
        return digest(super().cache_key, self.folder, self._about.category_ids)

    def described(self) -> dict[str, Any]:
        return {"format": self._format, "files": len(self), "dialect": {}}

    def local_paths(self) -> list[str]:
        return [*super().local_paths(), *self._paths]

    def origins(self, rows: Ints) -> pa.Table:
        return pa.table([rows.astype(np.int32), np.ones(len(rows), np.int64)], ORIGIN)

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self, self._sizes)  # The default tables have the origins.


def _within(
    objects: Objects, bounds: Array, counts: Counter[str]
) -> tuple[Array, Array, list[str]]:
    """Clip boxes to their images. Return them, which of them have any area left, and warnings."""
    corners, limits = objects.corners, np.tile(bounds[objects.rows], 2)
    sound = np.isfinite(corners).all(axis=1) & (corners[:, 2:] >= corners[:, :2]).all(axis=1)
    if not sound.all():
        raise DataError(
            f"{objects.place(int(sound.argmin()))}: the box has a width or a height that is negative "
            "or no number. Mend or remove it."
        )
    clipped = np.clip(corners, 0, limits).astype(np.float32)
    kept = has_area(clipped)
    far = kept & (np.abs(clipped - corners) > _ROUNDING * np.minimum(limits, 1e6)).any(axis=1)
    counts.update(dropped_empty_boxes=int((~kept).sum()), clipped_boxes=int(far.sum()))
    said = (
        (~kept, "no area within its image, and is left out"),
        (far, "a part outside its image, and is cut at the edge"),
    )
    notes = [
        f"{objects.place(int(which.argmax()))}: the box has {what}. That holds for {which.sum():,} of "
        f"{len(which):,} boxes."
        for which, what in said
        if which.any()
    ]
    return clipped, kept, notes


def class_ids(
    stated: list[Any], ids: Ints, classes: list[Any] | None, place: Callable[[int], str]
) -> Ints:
    """Renumber places among the ``stated`` names as places among ``classes``, if those are given."""
    if twice := [name for name, times in Counter(stated).items() if times > 1]:
        raise DataError(f"Several classes are called {show(twice[0])}. Give each its own name.")
    if classes is None:
        return ids
    given = {name: id for id, name in enumerate(classes)}
    found: Ints = np.array([given.get(name, -1) for name in stated], np.int64)[ids]
    if found.min(initial=0) < 0:
        at = int(found.argmin())
        raise DataError(
            f"{place(at)}: expected one of the classes {listing(classes, 10)}, found "
            f"{show(stated[ids[at]])}. Add it to classes=."
        )
    return found


def only_path(found: FoundData) -> str:
    """Return the one local path that annotations are read from."""
    if len(found.paths) != 1 or is_url(found.paths[0]):
        raise PipelineError(
            f'format="{found.format.name}" takes one file or folder on this machine, found '
            f"{found.label or 'none'}. Download remote data first. Read several apart with the same "
            "classes=, and join them with ph.mix()."
        )
    return found.paths[0]


def text_of(path: str, found: FoundData) -> bytearray:
    """Return all of a file as UTF-8."""
    text = bytearray()
    for chunk, _ in chunks_of(find(path), found.options.decoding()):
        text += chunk
    return text
