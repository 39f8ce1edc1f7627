"""``ph.volumes``, which begins a pipeline of scans."""

import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from packhorse.api.dataset import Dataset
from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.passes.scan_passes import measure_scans
from packhorse.pipeline import Pipeline
from packhorse.scans.base import ScanOptions, parse_shapes
from packhorse.scans.files import FileScans
from packhorse.scans.geometry import orientation_affine
from packhorse.scans.listing import IMAGE, list_scans
from packhorse.scans.loaded import LoadedScans
from packhorse.util import checks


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
    align: bool = True,
    root: str | os.PathLike[str] | None = None,
    max_scan_bytes: int = 16_000_000_000,
    load: Callable[[Any], Any] | None = None,
    shapes: Any = None,
    fingerprint: str | int | None = None,
) -> Dataset:
    """A dataset with one row a scan: NIfTI, a folder of DICOM, NRRD, MHA or ``.npy``.

    ``paths`` is a list, a pattern or a folder; a dict of such by column; or a table with columns of
    paths, which ``images`` names if their endings don't show it. ``labels`` are the columns of masks.
    ``channels`` stacks columns into ``image``, as a tuple of paths for each scan does. ``ids`` names
    the scans, and ``columns`` adds other values; each id goes to the file that has it in its name.
    Only headers are read now, and all are checked.

    ``fourth`` says what a fourth axis is. ``orientation``, such as "RAS", flips and swaps axes.
    ``align=False`` pairs a mask with its image by shape alone. Relative paths begin at ``root``.

    ``load`` reads anything else: it takes a path, and gives an array or a dict. It is called once for
    each scan now, unless you give their ``shapes``. ``fingerprint`` names this version of the data,
    under which what is measured is kept between runs.

    >>> import numpy as np
    >>> volumes([np.ones((4, 5, 3))], load=np.asarray)[0]["image"].shape
    (1, 4, 5, 3)
    """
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
    rules = ScanOptions(
        tuple(masks), fourth, frame, bool(align), checks.whole("max_scan_bytes", max_scan_bytes)
    )
    paths, columns = (
        each._as_shown() if isinstance(each, Dataset) else each for each in (paths, columns)
    )
    folder = None if root is None else str(checks.folder("root", root))
    named = [IMAGE, *masks, *others, *stacked]
    listing = list_scans(paths, named, stacked, columns, ids, folder, load is not None, rules.align)
    for name in set(others) - set(stacked):
        checks.has_column(name, listing.paths)
    version = None if fingerprint is None else str(fingerprint)
    if load is None:
        return Dataset(Pipeline(FileScans(listing, rules, version)))
    for name in masks if len(listing.paths) > 1 else ():
        checks.has_column(name, listing.paths)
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
