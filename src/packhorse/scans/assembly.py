"""Putting the predictions for slices or patches back into whole scans."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.messages import count, show
from packhorse.scans.geometry import Reorientation
from packhorse.scans.header import require_library
from packhorse.scans.pieces import ScanPieces
from packhorse.sources.base import Source, read_unplanned
from packhorse.sources.block_source import blocks_under
from packhorse.sources.operators import current_names
from packhorse.sources.randomness import seeded
from packhorse.sources.visit import Visit
from packhorse.util.arrays import Array, Ints, as_numpy, is_array

_COMPARED = 16
"""About how many rows of each scan are compared with its file, if there are maps."""
_ADVICE = (
    "Use ph.volumes(spacing=, crop=, orientation=) and .slices(size=, fit=), which can be undone."
)

_MOST_LEVELS, _VOXELS_A_LEVEL = 256, 16
_ALIKE = 0.5
"""The least correlation at which the edges of two arrays count as the same."""


@dataclass(frozen=True, eq=False)
class Assembled:
    """The prediction for the scan whose id is ``volume``, with its file's voxel order and affine.

    ``array`` has three axes of space, then time if the scan has it, then any channels.
    """

    volume: int | str
    array: Array = field(repr=False)
    affine: Array = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prediction as NIfTI. Whole numbers take the narrowest type that fits.

        Args:
            path: A name that ends in `.nii` or `.nii.gz`.
        """
        if not os.fspath(path).endswith((".nii", ".nii.gz")):
            raise PipelineError(f"path must end in .nii or .nii.gz, found {show(os.fspath(path))}.")
        nibabel, array = require_library("nibabel", "Saving a scan"), self.array
        if array.dtype.kind != "f":
            low, high = int(array.min()), int(array.max())
            kinds = [np.iinfo(kind) for kind in ("uint8", "int16", "int32", "int64")]
            array = array.astype(next(k.dtype for k in kinds if k.min <= low and high <= k.max))
        kind = nibabel.Nifti1Image if max(array.shape) < 2**15 else nibabel.Nifti2Image
        nibabel.save(kind(array, self.affine, dtype=array.dtype), path)


@dataclass
class _PartialScan:
    """The predictions for a scan of which some rows are still ``missing``.

    ``values`` has time, channels and space. If patches may overlap, ``weights`` says how much those
    at each voxel have counted so far. ``seen`` says which of the scan's rows have been added.
    """

    values: Array
    weights: Array | None
    seen: Array
    missing: int
    samples: dict[int, dict[str, Array]] = field(default_factory=dict)
    """The voxels of some rows, as the model got them."""


class ScanAssembler:
    """Puts the predictions for slices or patches together. Users know it as ``ph.Assembler``."""

    def __init__(self, source: Source | None, data: object, argmax: bool, blend: str) -> None:
        root = None if source is None else source.provenance.root
        if source is None or not isinstance(root, ScanPieces) or root.random:
            raise PipelineError(
                f"An Assembler takes .slices(), or .patches() on a grid, found {show(data)}."
            )
        self._root, self._scans = root, root.reader.scans
        self._argmax, self._blend = argmax, blend
        self._patch_weights: Array | None = None
        self._shapes = self._scans.shapes[root.scan_numbers]
        if (self._shapes != root.reader.shapes[root.rows]).any():
            raise PipelineError(
                f"A map has changed the scans' shapes, so the files' affines do not fit. {_ADVICE}"
            )
        self._unmapped = root.unmapped() if source.info.calls or root.reader.ever_mapped else None
        scans_names = root.reader.original_names
        self._original_names = {
            new: scans_names[old] for new, old in current_names(source, scans_names).items()
        }
        self._row_counts = np.bincount(blocks_under(source, root), minlength=len(root.rows))
        self._partial: dict[int, _PartialScan] = {}

    @property
    def unfinished(self) -> list[int | str]:
        """The scans of which only some rows have been added."""
        return [self._id(block) for block in self._partial]

    def _id(self, block: int) -> Any:
        number = int(self._root.scan_numbers[block])
        return number if self._scans.listing.ids is None else self._scans.listing.ids[number]

    def add(self, batch: Any, predictions: Any) -> list[Assembled]:
        """Take the predictions for a batch, and return the scans that are now complete.

        Args:
            batch: A batch from the Loader.
            predictions: One prediction for each row, with or without an axis of channels first.
        """
        rows = getattr(batch, "rows", None)
        if not isinstance(rows, np.ndarray):
            raise PipelineError(f"add takes the batch as the Loader gave it, found {show(batch)}.")
        if not len(rows):
            return []
        root, values = self._root, _as_array(predictions)
        space = root.axes_of_space
        if len(values) != len(rows) or values.ndim - space not in (1, 2):
            raise DataError(
                f"Expected a prediction with {space} axes of space for each of the batch's "
                f"{count(len(rows), 'row')}, found the shape {values.shape}."
            )
        no_channels, done = values.ndim == space + 1, []
        if self._argmax and (no_channels or values.shape[1] < 2):
            raise DataError(
                f"argmax=True needs a score for each of two classes or more, found the shape "
                f"{values.shape}. For one score a voxel, leave it out, add the score's sigmoid, "
                "and threshold scan.array."
            )
        if rows.max() >= len(root):
            raise _wrong_batch_error()
        blocks, pieces, times = root.locate_rows(rows)
        places = root.places(blocks, pieces, None)
        self._check_batch(batch, blocks, places)
        for at, (row, block) in enumerate(zip(rows.tolist(), blocks.tolist(), strict=True)):
            value = values[at, None] if no_channels else values[at]
            scan = self._partial.get(block) or self._begin(block, value)
            if scan.seen[row - root.bounds[block]]:
                raise DataError(f"{root.name_of(row)} was added twice. Add each batch once.")
            self._put(scan, block, 0 if times is None else times[at], places[at], value)
            stride = -(-self._row_counts[block] // _COMPARED)
            if self._unmapped is not None and scan.missing % stride == 0:
                scan.samples[row] = self._voxels_in(batch, at)
            scan.seen[row - root.bounds[block]], scan.missing = True, scan.missing - 1
            if not scan.missing:
                done.append(self._finish(block, no_channels))
        return done

    def _check_batch(self, batch: Any, blocks: Ints, places: Ints) -> None:
        """Refuse a batch whose scans or places are not those that its row numbers stand for."""
        known = {"volume": list(map(self._id, blocks)), self._root.place_column: places.tolist()}
        for name, wanted in known.items():
            found = batch.get(name, wanted) if isinstance(batch, Mapping) else wanted
            if (found.tolist() if hasattr(found, "tolist") else found) != wanted:
                raise _wrong_batch_error()
        if not self._row_counts[blocks].all():
            raise _wrong_batch_error()

    def _voxels_in(self, batch: Any, at: int) -> dict[str, Array]:
        """Copy a row's voxels out of a batch, under the names that the scans gave the columns."""
        names = self._original_names if isinstance(batch, Mapping) else {}
        return {
            old: _as_array(batch[new][at]).copy()
            for new, old in names.items()
            if new in batch and is_array(batch[new][at])
        }

    def _check_unmoved(self, block: int, samples: dict[int, dict[str, Array]]) -> None:
        """Refuse a scan whose voxels a map has moved, by comparing some rows with its file.

        Masks are compared first, as a filter may leave little of an image's edges.
        """
        if self._unmapped is None or not any(samples.values()):
            return
        rows, masks = np.array(list(samples)), self._scans.options.masks
        before: Any = read_unplanned(self._unmapped, rows)
        # The edge of the padding would be in its place whatever has happened within.
        content = self._root.content_shape(block)
        for name in sorted(samples[rows[0]], key=lambda name: name not in masks):
            pairs = zip(before[name], (each[name] for each in samples.values()), strict=True)
            found = [_piece_moved(old, new, content) for old, new in pairs]
            if 4 * found.count(True) > found.count(True) + found.count(False):
                raise DataError(
                    f"{self._root.block_name(block)}, column {show(name)}: after the maps its voxels "
                    f"are not where the file has them, so the prediction would not fit. {_ADVICE} "
                    "If the maps move no voxel, give the Assembler the same cut without them."
                )
            if False in found:
                return

    def _affine(self, block: int, turn: Reorientation) -> Array:
        """Return the affine of a scan's file, unless the user's code has given the scan another."""
        scans, reader = self._scans, self._root.reader
        number = int(self._root.scan_numbers[block])
        shape, given = tuple(self._shapes[block].tolist()), scans.user_affine(number)
        if reader.ever_mapped:
            rows = self._root.rows[block : block + 1]
            others: Any
            volumes, others = seeded(0, lambda: reader.read(int(rows[0]), Visit(0, 0, rows)))
            if (mapped := next(iter(volumes.values())).shape) != shape:
                raise DataError(
                    f"{self._root.block_name(block)}: a map has changed its shape from {shape} to "
                    f"{mapped}, so the prediction would not fit the file. {_ADVICE}"
                )
            planned = scans.affines[number]
            if "affine" in others and not np.array_equal(others["affine"][0], planned):
                given = others["affine"][0]
        if given is None:
            return scans.file_affine(number)
        affine = _as_array(given)
        is_matrix = affine.shape == (4, 4) and affine.dtype.kind in "iuf"
        if not is_matrix or not np.isfinite(affine).all():
            raise DataError(
                f'{self._root.block_name(block)}: "affine" must be 4 by 4 finite numbers, found '
                f"{show(given)}. Mend it, or give that column another name."
            )
        if scans.resamplings is not None:
            resampling = scans.resamplings[number]
            affine, shape = affine @ np.linalg.inv(resampling.matrix), resampling.whole
        return turn.inverse.affine(affine.astype(np.float64), shape)

    def _begin(self, block: int, value: Array) -> _PartialScan:
        root = self._root
        times, shape = self._scans.times[root.scan_numbers[block]], self._shapes[block]
        scan = self._partial[block] = _PartialScan(
            np.zeros((times, len(value), *shape), value.dtype),
            np.zeros((times, 1, *shape), np.float32) if root.overlaps else None,
            np.zeros(root.bounds[block + 1] - root.bounds[block], bool),
            int(self._row_counts[block]),
        )
        return scan

    def _put(self, scan: _PartialScan, block: int, time: int, place: Ints, value: Array) -> None:
        """Write the prediction for one piece into its scan, or blend it in where patches overlap."""
        root = self._root
        target = root.region(scan.values[time], block, place)
        if value.shape != (expected := (len(target), *root.piece_shape(target.shape[1:]))):
            raise DataError(
                f"{root.block_name(block)}: expected predictions of shape {expected}, "
                f"found {value.shape}. Give them the size in which they were cut."
            )
        value = root.restore(value, target.shape[1:])
        if scan.weights is None:
            target[...] = value
            return
        if self._patch_weights is None:
            self._patch_weights = _patch_weights(expected[1:], self._blend)
        weight = root.restore(self._patch_weights, target.shape[1:])
        so_far = root.region(scan.weights[time], block, place)
        if value.dtype.kind == "f":
            so_far += weight
            share = weight / so_far
            target *= 1 - share
            target += share * value
        else:  # Labels can't be averaged. The tie goes by the label, so that no order matters.
            np.copyto(
                target, value, where=(weight > so_far) | (weight == so_far) & (value > target)
            )
            np.maximum(so_far, weight, out=so_far)

    def _in_whole_grid(self, block: int, values: Array) -> Array:
        """Undo the resampling and the crop of one time's channels, and take scores to labels."""
        resamplings, channels = self._scans.resamplings, iter(values)
        if resamplings is not None:
            channels = map(resamplings[self._root.scan_numbers[block]].undo, channels)
        elif not self._argmax:
            return values
        if not self._argmax:
            return np.stack(list(channels))
        # One class at a time, as the scores of all could take many times the memory in that grid.
        best = next(channels)
        labels = np.zeros_like(best, np.min_scalar_type(len(values) - 1))
        for number, scores in enumerate(channels, 1):
            np.copyto(labels, number, where=scores > best)
            np.maximum(best, scores, out=best)
        if np.isnan(best).any():
            raise DataError(
                f"{self._root.block_name(block)}: some of its scores are NaN, so no class is the "
                "likeliest there. Check the model and its input."
            )
        return labels[None]

    def _finish(self, block: int, no_channels: bool) -> Assembled:
        scan, scans = self._partial.pop(block), self._scans
        times = [self._in_whole_grid(block, each) for each in scan.values]
        array = (times[0][None] if len(times) == 1 else np.stack(times)).transpose(2, 3, 4, 0, 1)
        no_channels |= self._argmax
        array = array[..., slice(None) if scans.timed else 0, 0 if no_channels else slice(None)]
        turn = scans.reorientation(self._root.scan_numbers[block])
        affine = self._affine(block, turn)
        self._check_unmoved(block, scan.samples)
        return Assembled(self._id(block), turn.inverse.array(array), affine)


def _patch_weights(size: tuple[int, ...], blend: str) -> Array:
    """Return how much each voxel of a patch counts, with an axis of channels first.

    A model sees least around a patch's edges. The Gaussian's deviation is an eighth of each side,
    as in nnU-Net.
    """
    if blend == "mean":
        return np.ones((1, *size), np.float32)
    x, y, z = (np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (n / 8)) ** 2) for n in size)
    return np.asarray((x[:, None, None] * y[:, None] * z).clip(1e-6)[None], np.float32)


def _piece_moved(before: Array, after: Array, content: tuple[int, ...]) -> bool | None:
    """Return whether no channel after the maps lies as one before them does, or None if unclear.

    Only the part of the shape ``content`` is compared, which leaves out the padding.
    """
    space = len(content)
    shape = before.shape[-space:]
    if after.shape[-space:] != shape and after.shape[:space] == shape:
        after = np.moveaxis(after, -1, 0)  # Its channels have been put last.
    if after.shape[-space:] != shape:
        return True
    # Slices are padded on both sides, and patches at their end.
    starts = [max(0, size - n) // 2 * (space == 2) for size, n in zip(shape, content, strict=True)]
    box = slice(_COMPARED), *(slice(at, at + n) for at, n in zip(starts, content, strict=True))
    olds, news = (each.reshape(-1, *each.shape[-space:])[box] for each in (before, after))
    found = set()
    for old, new in product(olds, news):
        found.add(verdict := _channel_moved(old, new))
        if verdict is False:
            return False
    return True if True in found else None


def _wrong_batch_error() -> DataError:
    return DataError(
        "The batch is of other rows than the Assembler was made for. Give both the same."
    )


def _as_array(predictions: Any) -> Array:
    if hasattr(predictions, "cpu"):
        predictions = predictions.detach().cpu()
        half = predictions.is_floating_point() and predictions.element_size() < 4
        predictions = predictions.float() if half else predictions
    array = np.atleast_1d(as_numpy(predictions))
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _channel_moved(before: Array, after: Array) -> bool | None:
    """Return whether the maps have moved a channel's voxels, or None if it is too plain to tell.

    The best function from old values to new ones undoes any window, scale or renaming of labels.
    What is then left of ``before`` must have its edges where ``after`` has them, along each axis.

    >>> image = np.random.default_rng(0).normal(size=(32, 32))
    >>> _channel_moved(image, image.clip(0, 1)), _channel_moved(image, image[::-1])
    (False, True)
    """
    before, after = (
        np.nan_to_num(each.astype(np.float32)).astype(float) for each in (before, after)
    )
    if not np.ptp(after) or not np.ptp(before):
        return None
    order = np.argsort(before, axis=None)
    steps = np.diff(after.ravel()[order])
    if (steps >= 0).all() or (steps <= 0).all():
        return False
    levels = np.unique(before, return_inverse=True)[1].reshape(before.shape)
    most = min(_MOST_LEVELS, max(2, before.size // _VOXELS_A_LEVEL))
    if levels.max() >= most:
        levels = levels * most // (levels.max() + 1)
    expected = np.bincount(levels.ravel(), after.ravel()) / np.bincount(levels.ravel())
    # A function that is fitted in steps does worse on a smooth image than the image itself.
    return not any(_edges_align(guess, after) for guess in (expected[levels], before))


def _edges_align(ours: Array, theirs: Array) -> bool:
    """Return whether two arrays' edges are alike along each axis, and most so with no shift."""
    for axis in range(ours.ndim):
        a, b = (np.moveaxis(np.diff(each, axis=axis), axis, 0) for each in (ours, theirs))
        shifted = max((a[1:] * b[:-1]).sum(), (a[:-1] * b[1:]).sum())
        least = _ALIKE * np.sqrt((a * a).sum() * (b * b).sum())
        if b.any() and (a * b).sum() <= max(shifted, least):
            return False
    return True
