"""Operators that cut scans into many rows."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np

from packhorse.api.arguments import seed_of
from packhorse.api.chain import Chain
from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.plan.order import Shuffle
from packhorse.sources.base import Source
from packhorse.sources.block_source import BlockSource
from packhorse.util import checks

if TYPE_CHECKING:
    from packhorse.scans.reader import ScanReader

Fill: TypeAlias = float | Mapping[str, float]
Indices: TypeAlias = Mapping[Any, Iterable[int]] | str | Iterable[Iterable[int]]
_FIT_ADVICE = (
    'Unlike an image, a slice keeps its voxel size under "pad" and "crop". "resize" scales it, as '
    '"stretch" does for images.'
)


class VolumeOperators(Chain):
    """The operators that cut the scans of ``ph.volumes`` into slices or patches.

    A map before them runs once a scan, and one after them on each row.
    """

    @property
    def spacing(self) -> tuple[float, float, float] | None:
        """The millimetres that ``ph.volumes(spacing=)`` resamples to. Other scans can be given them."""
        from packhorse.scans.pieces import scans_under

        scans = scans_under(self._pipeline.source)
        return None if scans is None else scans.spacing

    def slices(
        self,
        axis: int | Literal["axial", "coronal", "sagittal"] = 2,
        *,
        indices: Indices | None = None,
        only_labelled: bool | str = False,
        context: int = 0,
        size: int | tuple[int, int] | None = None,
        fit: Literal["pad", "crop", "resize"] | None = None,
        fill: Fill = 0,
        with_volume: bool = False,
        geometry: bool = False,
    ) -> Self:
        """Cut scans into one row for each slice, with `volume`, `slice` and the scan's columns.

        Height and width are the other two axes, in order. With `fourth="time"` there is a row for
        each time and slice, and a column `time`.

        Args:
            axis: The axis to cut across: a number, or `"axial"`, `"coronal"` or `"sagittal"`, which
                each scan resolves by its own affine.
            indices: Only these slices, in this order unless they are shuffled. It is a dict of
                lists by id, a column of lists, or a list for each scan. A scan that a dict lacks
                gives no slices.
            only_labelled: Keep only the slices with a label above 0, in any column of labels or in
                the one named. The masks are read once for this, and the answer is kept in the
                cache.
            context: Add so many neighbours on each side, so that each channel becomes `2 * context
                + 1`. The outermost slice is repeated. Labels stay those of the middle.
            size: A side, or `(height, width)`. With only `fit`, it is that of the largest slice, or
                for a crop the smallest. Without either, scans of different sizes can't share a
                batch.
            fit: `"pad"` (the default) and `"crop"` keep the centre, and a crop also pads what is
                smaller. `"resize"` is bilinear for images, and by nearest neighbour for labels.
            fill: The value that pads images. A dict by column also sets it for labels, as in
                `{"mask": -100}`.
            with_volume: Give later maps `row["scan"]`, a read-only dict of the whole scan's arrays.
                It never reaches a batch. Images are then held as float32.
            geometry: Add the scan's `spacing` and `affine`, as they were before any `fit`.

        Example:
            >>> import numpy as np, packhorse as ph
            >>> slices = ph.volumes([np.ones((4, 5, 3))], load=np.asarray).slices(context=1)
            >>> len(slices), slices[2]["image"].shape, int(slices[2]["slice"])
            (3, (3, 4, 5), 2)
        """
        from packhorse.passes.scan_passes import measure_scans
        from packhorse.scans.geometry import PLANES
        from packhorse.scans.pieces import PieceOptions
        from packhorse.scans.slices import FITS, Slices, labelled_slices, parse_indices

        reader = self._scan_reader("slices()")
        if isinstance(axis, str):
            checks.one_of("axis, if not a number,", axis, PLANES)
        else:
            axis = checks.whole("axis", axis, least=-3, most=2) % 3
        checks.one_of("fit", fit, (None, *FITS), _FIT_ADVICE)
        sides: Any = None if size is None else _check_sides("size", size, 2)
        context = checks.whole("context", context, least=0, most=1024)
        column = indices if isinstance(indices, str) else None
        extras = PieceOptions(bool(with_volume), bool(geometry), _check_fill(fill), column)
        axes = reader.axes(axis)
        chosen = None if indices is None else parse_indices(reader, axes, indices)
        if only_labelled:
            names = _label_columns(
                reader, only_labelled if isinstance(only_labelled, str) else None
            )
            look = partial(labelled_slices, reader, axes, names)
            found = measure_scans(
                reader.source, "Finding the labels in", look, [axes.tolist(), names]
            )
            chosen = (
                dict(enumerate(found))
                if chosen is None
                else {row: each[np.isin(each, found[row])] for row, each in chosen.items()}
            )
        slices = Slices(reader, axes, chosen, context, extras)
        if fit is not None or sides is not None:
            slices.fit_to(fit or "pad", sides)
        return self._with_blocks(slices)

    def patches(
        self,
        size: int | tuple[int, int, int],
        *,
        stride: int | tuple[int, int, int] | None = None,
        count: int | None = None,
        foreground: float = 0.0,
        label: str | None = None,
        seed: int = 0,
        fit: Literal["pad"] | None = None,
        fill: Fill = 0,
        with_volume: bool = False,
        geometry: bool = False,
    ) -> Self:
        """Cut scans into one row for each 3D patch, with `volume`, `corner` and the scan's columns.

        By default the patches form a grid that covers each scan, with the last one moved back to
        the edge. With `count`, they lie at random places, which change with the epoch, the
        shuffle's seed and `seed`.

        Args:
            size: A patch's voxels along each axis: one number, or three.
            stride: The distance between the patches of a grid. The default is `size`.
            count: How many random patches each scan gives in an epoch.
            foreground: The share of random patches that is centred on a voxel with a label above 0,
                as far as the edges allow. A class is drawn first and then one of its voxels, so a
                small lesion is seen as often as a large organ. A scan without labels gives uniform
                patches.
            label: The column of labels that `foreground` goes by. By default it is any.
            seed: A further seed for the random places.
            fit: `"pad"` accepts scans that are smaller than a patch.
            fill: The value that pads, as for `slices`.
            with_volume: Give later maps the whole scan, as for `slices`.
            geometry: Add the scan's `spacing` and `affine`.

        Example:
            >>> import numpy as np, packhorse as ph
            >>> ph.volumes([np.ones((4, 5, 2))], load=np.asarray).patches((4, 3, 2))["corner"].tolist()
            [[0, 0, 0], [0, 2, 0]]
        """
        from packhorse.scans.patches import Patches, RandomPatches
        from packhorse.scans.pieces import PieceOptions

        reader, sides = self._scan_reader("patches(size)"), _check_sides("size", size, 3)
        checks.one_of(
            "fit", fit, (None, "pad"), "A patch is never scaled, and only pads a small scan."
        )
        if not isinstance(foreground, Real) or not 0 <= foreground <= 1:
            raise PipelineError(
                f"foreground must be a share from 0 to 1, found {show(foreground)}."
            )
        how: Any
        if count is None:
            if foreground:
                raise PipelineError("foreground= is for random patches. Say how many, with count=.")
            how = sides if stride is None else _check_sides("stride", stride, 3)
        elif stride is not None:
            raise PipelineError("stride= is for a grid, and count= for random patches. Keep one.")
        else:
            how = RandomPatches(
                checks.whole("count", count, most=2**24),
                float(foreground),
                tuple(_label_columns(reader, label) if foreground else ()),
                seed_of(seed),
            )
        extras = PieceOptions(bool(with_volume), bool(geometry), _check_fill(fill))
        return self._with_blocks(Patches(reader, sides, how, fit == "pad", extras))

    def _scan_reader(self, call: str) -> "ScanReader":
        from packhorse.scans.reader import ScanReader

        self._check_place(call, after_sample=False)
        return ScanReader(self._pipeline.source, f".{call}")

    def _with_blocks(self, source: BlockSource) -> Self:
        order = self._pipeline.order
        if isinstance(order, Shuffle):
            order = replace(order, prearranged=False)
            source.blocks.keep_open(source.blocks.width(order) + 2)
        return self._with(source=source, order=order)


def with_shapes(source: Source, shapes: Any) -> Source:
    """Return a map's scans with the ``shapes`` that it declares, or has asked to have measured."""
    from packhorse.passes.scan_passes import measure_scans
    from packhorse.scans.base import parse_shapes
    from packhorse.scans.reader import Reshaped, ScanReader

    reader = ScanReader(source, "shapes=")
    if isinstance(shapes, str) and shapes == "measure":
        found = measure_scans(source, "Measuring", reader.measure, "shapes")
        return Reshaped(source, np.array(found, np.int64).reshape(-1, 3))
    declared = parse_shapes(shapes, reader.scans.listing, reader.numbers)
    if (declared[:, 3] > 1).any():
        raise PipelineError(f"shapes has only the three axes of space, found {show(shapes)}.")
    return Reshaped(source, declared[:, :3])


def _check_sides(name: str, value: Any, axes: int) -> tuple[int, ...]:
    whole = checks.sides(name, value, axes, 2**20)
    if name == "size":
        checks.whole("The number of voxels in size", math.prod(whole), most=2**31)
    return whole


def _check_fill(fill: Any) -> Fill:
    values = fill.values() if isinstance(fill, Mapping) else [fill]
    if not all(isinstance(value, Real) and math.isfinite(value) for value in values):
        raise PipelineError(
            f"fill must be a finite number, or a dict of them by column, found {show(fill)}."
        )
    return {k: float(v) for k, v in fill.items()} if isinstance(fill, Mapping) else float(fill)


def _label_columns(reader: "ScanReader", name: str | None) -> list[str]:
    if name is None and not reader.masks:
        raise PipelineError(
            'The scans have no labels. Name them, as in ph.volumes(labels=["mask"]).'
        )
    if name is not None and not reader.source.info.user_code:
        checks.has_column(name, reader.masks)
    # A cache also knows the masks that maps have added, which must not change what is drawn.
    declared = [each for each in reader.masks if each in reader.original_names]
    return (declared or reader.masks) if name is None else [name]
