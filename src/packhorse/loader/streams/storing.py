"""Writing the rows of a stream to a store, for its ``.cache()`` and ``.save()``."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from packhorse.errors import DataError
from packhorse.loader.streams.stage_job import stage_runner
from packhorse.sources.arrow_rows import table_of
from packhorse.sources.stored import StoreSource
from packhorse.sources.visit import Visit
from packhorse.store import parts
from packhorse.store.build import Build, build_at
from packhorse.store.cache import cached
from packhorse.store.jpeg import JpegEncoder
from packhorse.store.parts import Part
from packhorse.streams.base import Flow, FlowContext
from packhorse.streams.operators import GatherFlow
from packhorse.util.background import side_by_side
from packhorse.workers.runner import Workers, WorkerSettings

_ROWS, _IMAGE_ROWS = 65_536, 16
_UNKEPT = "this will be done again in every run. To keep the result, use .save(path)."


def stream_parts(flow: Flow, workers: Workers, jpeg: JpegEncoder | None = None) -> Iterator[Part]:
    """Yield the rows of epoch 0 in parts of bounded size."""
    images, total = flow.about.images, 0
    context = FlowContext(run=stage_runner(WorkerSettings(workers), threads=images))
    if images and "seed" not in flow.describe():  # A shuffle's order depends on its pieces.
        context = replace(context, piece_rows=_IMAGE_ROWS)
    with closing(
        GatherFlow(flow, _IMAGE_ROWS if images else _ROWS, parts.PART_BYTES).pieces(context, None)
    ) as gathered:
        for piece in gathered:
            rows = np.arange(len(piece.rows))
            total += len(rows)
            if not total:
                raise DataError(f"{flow.about.source} has no rows.")
            table = table_of(piece.rows.read(rows, None, Visit(0, 0, rows)), None)
            if jpeg is not None:
                table = jpeg(table, map if workers == 0 else side_by_side)
            yield Part(table, None if piece.last else (total,), 0.0)


def store_stream(
    flow: Flow, folder: Path | None, overwrite: bool, workers: Workers, jpeg: JpegEncoder | None
) -> StoreSource:
    """Write the rows of epoch 0 to a folder, or else to the cache, and return that store."""
    build = Build(
        "Storing", None, lambda _: stream_parts(flow, workers, jpeg), flow.about, (), _UNKEPT
    )
    store = cached(build) if folder is None else build_at(folder, build, overwrite=overwrite)
    return StoreSource(store, (), build.about.vocabulary)
