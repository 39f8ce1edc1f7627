"""``ph.volumes``, which begins a pipeline of scans."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from packhorse.api.dataset import Dataset
from packhorse.errors import DataError, PipelineError
from packhorse.messages import show
from packhorse.passes.dicom_survey import survey_files
from packhorse.passes.scan_passes import measure_scans
from packhorse.pipeline import Pipeline
from packhorse.scans.base import ID, LABELS_ADVICE, ScanOptions, parse_shapes
from packhorse.scans.files import FileScans
from packhorse.scans.geometry import orientation_affine
from packhorse.scans.listing import IMAGE, list_scans
from packhorse.scans.loaded import LoadedScans
from packhorse.scans.task_lists import read_task
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints


def volumes(
    paths: Any,
    *,
    labels: str | Iterable[str] = (),
    ids: str | Iterable[str | int] | None = None,
    columns: Any = None,
    images: str | Iterable[str] = (),
    channels: Iterable[str] = (),
    fourth: Literal["channels", "time"] | None = None,
    orientation: str | None = None,
    spacing: float | Iterable[float] | Literal["median"] | None = None,
    crop: Literal["nonzero"] | None = None,
    align: bool = True,
    split: str | None = None,
    root: str | os.PathLike[str] | None = None,
    max_scan_bytes: int = 16_000_000_000,
    load: Callable[[Any], Any] | None = None,
    shapes: Any = None,
    fingerprint: str | int | None = None,
) -> Dataset:
    """Open 3D scans as a Dataset with one row for each: NIfTI, DICOM, NRRD, MHA or `.npy`.

    Every header is read and checked now, and no voxels are decoded. A row has `image` (float32,
    channels x X x Y x Z), any masks (int64, X x Y x Z), `volume`, `shape`, `spacing` and `affine`.
    Masks have an axis of channels only if there are several.

    Args:
        paths: A list, a pattern or a folder, which gives the column `image`. A dict of those gives
            a column for each key. A table gives a column of voxels for each column of paths. Lists
            and columns that are not paths are carried along. It may also be a table from
            `ph.dicom_series`, a list of dicts as in MONAI, or the `dataset.json` of Decathlon or
            nnU-Net.
        labels: The columns of masks. They must hold whole numbers, in any stored type.
        ids: A name or a number for each scan, or a column of them. It becomes `volume`, which is
            otherwise the scan's position.
        columns: More values for each scan, as a dict or a table. They reach each slice and patch.
            Each row of a table goes to the file that has its id in its name.
        images: The columns of paths that can't be told by their endings, such as DICOM folders.
        channels: Columns to stack into `image`, such as `["t1", "t2"]`. A tuple of paths for each
            scan does the same.
        fourth: What a fourth axis is: `"channels"`, or `"time"`, which then comes first in a row's
            arrays. Colours are known to be channels.
        orientation: Flip and swap the axes to the nearest such orientation, such as `"RAS"`,
            without resampling. Otherwise arrays keep the file's voxel order, as nibabel gives it.
        spacing: Resample to so many millimetres: one number, one for each axis after `orientation`,
            or the `"median"` of these scans. Images are interpolated linearly. Masks take their
            nearest voxel, so they never get a new value. The new grid has exactly that spacing and
            the centre of the old one, and `shape`, `spacing` and `affine` describe it.
        crop: `"nonzero"` first trims the borders in which all of a scan's images are 0. Each scan
            is read once to find them, and the answer is kept in the cache. A crop that would cut
            away labels is refused.
        align: False pairs a scan's files by their shape alone, and lists as they are given.
        split: Which list of a `dataset.json` to open: `"train"` (the default), `"val"` or `"test"`.
        root: The folder where relative paths begin. By default, those in a table's file begin
            beside it, or else in the working folder.
        max_scan_bytes: The most bytes of voxels that one file may claim.
        load: A function that reads any other format. It takes an entry of `paths`, and returns an
            array of three axes or fewer, or with a declared fourth that comes last. With a single
            column it may return a dict of arrays and other values. Predictions are saved with that
            dict's `affine`, or else its `spacing`, or with the array's own attribute `affine`. It
            must not change an array after returning it.
        shapes: The shapes that `load` gives: one for all, one for each scan, a dict by id, or a
            column. Without it, each scan is loaded once now to be measured.
        fingerprint: A name for this version of the data, under which what is measured is kept
            between runs.

    Example:
        >>> import numpy as np
        >>> volumes([np.ones((4, 5, 3))], load=np.asarray)[0]["image"].shape
        (1, 4, 5, 3)
    """
    if isinstance(labels, bool) and labels:
        raise PipelineError(f"Here labels= names the columns of masks. {LABELS_ADVICE}")
    masks, others, stacked = (
        checks.names(name, value) if value else []
        for name, value in {"labels": labels, "images": images, "channels": channels}.items()
    )
    checks.one_of("fourth", fourth, (None, "channels", "time"))
    frame = None if orientation is None else orientation_affine(orientation)
    if orientation is not None and frame is None:
        raise PipelineError(
            f'orientation must be such as "RAS" or "LPS", found {show(orientation)}.'
        )
    if load is None and shapes is not None:
        raise PipelineError("Files have their shapes in their headers. shapes= is for load=.")
    if load is not None and (not callable(load) or frame is not None):
        raise PipelineError(
            "load must be a function, and its arrays have no orientation= to turn to."
        )
    checks.one_of("crop", crop, (None, "nonzero"))
    target = _check_spacing(spacing)
    if load is not None and (target is not None or crop):
        raise PipelineError(
            "spacing= and crop= go by the headers of files, and load= has none. Resample and crop in "
            'your function, and return the new "affine" beside the arrays.'
        )
    folder = None if root is None else str(checks.folder("root", root))
    most = checks.whole("max_scan_bytes", max_scan_bytes)
    task = read_task(None if load else paths, split, folder, [*masks, *others, *stacked], most)
    if load is None:
        paths, folder, masks = task.paths, task.root, masks + task.masks
        fourth = fourth or task.fourth
    if task.names and ids is None and ID not in paths:
        paths, ids = paths | {ID: task.names}, ID
    rules = ScanOptions(tuple(masks), fourth, frame, bool(align), most, task.ignored)
    paths, columns = (
        each._as_shown() if isinstance(each, Dataset) else each for each in (paths, columns)
    )
    named = [IMAGE, *masks, *others, *stacked]
    listing = list_scans(
        paths, named, stacked, columns, ids, folder, load is not None, rules.align, survey_files
    )
    listing = replace(listing, classes=task.classes)
    for name in set(others) - set(stacked):
        checks.has_column(name, listing.paths)
    version = None if fingerprint is None else str(fingerprint)
    if load is None:
        files = FileScans(listing, rules, version)
        if target is not None or crop:
            files.resample(_nonzero_boxes(files) if crop else None, target)
        return Dataset(Pipeline(files))
    for name in masks if len(listing.paths) > 1 else ():
        checks.has_column(name, listing.paths, LABELS_ADVICE)
    loaded = LoadedScans(listing, rules, version, load)
    if shapes is None:
        # Each measured shape is compared when its scan is loaded, so none needs to be tried now.
        found = np.array(
            measure_scans(loaded, "Measuring", loaded.measure, "shapes", retried=False)
        )
        loaded.plan(found[:, :4], found[:, 4])
    else:
        loaded.plan(parse_shapes(shapes, listing, np.arange(len(listing))), None)
    return Dataset(Pipeline(loaded))


def _check_spacing(spacing: Any) -> Array | Literal["median"] | None:
    if spacing is None:
        return None
    if isinstance(spacing, str) and spacing == "median":
        return "median"
    with contextlib.suppress(TypeError, ValueError):
        sizes = np.broadcast_to(np.asarray(spacing), 3)
        if sizes.dtype.kind in "iuf" and np.isfinite(sizes).all() and (sizes > 0).all():
            return sizes.astype(np.float64)
    raise PipelineError(
        f'spacing must be millimetres, as in 1.5 or (1, 1, 3), or "median"; found {show(spacing)}.'
    )


def _nonzero_boxes(files: FileScans) -> Ints:
    """Find the box that each scan is cropped to, and refuse to crop labels away."""
    found = np.array(measure_scans(files, "Finding the borders of", files.find_box, "nonzero"))
    for row in np.flatnonzero(found[:, 6])[:1]:
        raise DataError(
            f"{files.name_of(row)}: some of its labels lie beyond the last voxels of the image that "
            "are not 0, so cropping would lose them. Check that the mask belongs to the image, or "
            "leave out crop=."
        )
    return found[:, :6]
