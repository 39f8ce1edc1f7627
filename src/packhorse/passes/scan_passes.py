"""Passes over whole scans: one keeps a few numbers for each, and one keeps the scans themselves."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.messages import listing
from packhorse.passes.job import Pass, check_not_random, with_progress
from packhorse.scans.cached import CachedScans, scan_table
from packhorse.scans.reader import ScanReader, scan_source_of
from packhorse.sources.arrow_rows import part_of
from packhorse.sources.base import Source
from packhorse.sources.randomness import seeded
from packhorse.sources.stored import StoreSource
from packhorse.sources.trials import run_trial
from packhorse.sources.visit import Visit
from packhorse.store.build import Build
from packhorse.store.cache import cached
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.parts import Part, Position
from packhorse.util.arrays import Array, Ints
from packhorse.util.hashing import digest
from packhorse.workers.runner import Workers, WorkerSettings


def measure_scans(
    source: Source,
    verb: str,
    measure: Callable[[int, Visit], Array],
    key: Any,
    *,
    retried: bool = True,
) -> list[Array]:
    """Return the numbers that ``measure`` finds in each scan. ``key`` stands for it in the cache.

    If ``retried``, a cached result is used only while a few rows still come out as they did.
    """
    check_not_random(source, "slices")
    job = Pass(source, partial(_measure_one, measure), scans=True)

    def parts(position: Position) -> Iterator[Part]:
        with closing(job.run(position[0] if position else 0)) as runs:
            for rows, found in runs:
                table = pa.table({"found": pa.LargeListArray.from_arrays([0, len(found)], found)})
                yield part_of(table, rows, len(source))

    identity = source.cache_key
    if identity is None or not len(source):
        return [found for _, found in with_progress(verb, source, job.run())]
    recipe = {"input": identity, "survey": digest(verb, key)}
    check = partial(run_trial, source) if retried else lambda _: None
    store = cached(Build(verb, recipe, parts, DatasetMetadata(source.info.label), (), trial=check))
    return [np.array(found.values) for found in store.column("found")]


def _measure_one(measure: Callable[[int, Visit], Array], rows: Ints, visit: Visit) -> Array:
    return measure(int(rows[0]), visit)


def cache_scans(source: Source, workers: Workers) -> Source | None:
    """Put whole scans into the cache unless they are there. Return None for any other rows."""
    if scan_source_of(source) is None or not len(source):
        return None
    WorkerSettings(workers)  # A wrong number is refused even if no worker is needed.
    check_not_random(source, "cache")
    reader = ScanReader(source, ".cache()")
    if not _has_volumes(reader):
        return None
    job = Pass(source, partial(_stored_scan, reader), verb="cache", scans=True)

    def parts(position: Position) -> Iterator[Part]:
        with closing(job.run(position[0] if position else 0, workers)) as runs:
            first = None
            for rows, (kinds, table) in runs:
                if kinds != (first := first or kinds):
                    raise DataError(
                        f"{reader.name(rows[0])}: its columns of voxels are {listing(kinds)}, and an "
                        f"earlier scan's are {listing(first)}. Give every scan the same, of one type."
                    )
                yield part_of(table, rows, len(source))

    identity = source.cache_key
    build = Build(
        "Caching",
        None if identity is None else {"input": identity, "layout": "scans 1"},
        parts,
        source.info.about,
        (),
        trial=partial(run_trial, source),
        # A map may give any shapes. Most images take 2 bytes a voxel, and ``weights`` counts 4.
        checks_room=not reader.mapped,
        total=lambda: 0.6 * float(reader.weights(True).sum()),
        smaller="Choose a coarser spacing=.",
    )
    return CachedScans(source, StoreSource(cached(build)), reader.scans.timed)


def _has_volumes(reader: ScanReader) -> bool:
    """Return whether the rows can still be cut. Maps may have made anything of them."""
    if not reader.mapped:
        return bool(reader.images or reader.masks)
    try:
        seeded(0, partial(reader.read, 0, Visit(0, 0, np.zeros(1, np.int64))))
    except Exception:  # A plain store will take the rows, or raise the same with its place.
        return False
    return True


def _stored_scan(reader: ScanReader, rows: Ints, visit: Visit) -> tuple[dict[str, bool], pa.Table]:
    """Return whether each of a scan's columns of voxels is a mask, and its row of the store."""
    volumes, row = reader.read(int(rows[0]), visit)
    return {name: each.is_mask for name, each in volumes.items()}, scan_table(volumes, row)
