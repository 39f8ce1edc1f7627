"""A Dataset or a Stream as a notebook shows it: a few rows, where they can be had cheaply.

No code of the user's is run, no file is converted, and no remote data is opened.
"""

import copy
import time
import warnings
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from packhorse.display import cells, markup
from packhorse.display.frame import fall_back_to_repr, note, render_frame
from packhorse.formats.files import as_files
from packhorse.loader.view import Loadable
from packhorse.media.drawings import Drawing, decoded, drawn_rows
from packhorse.messages import count
from packhorse.pipeline import Pipeline
from packhorse.sources.base import Source
from packhorse.sources.columns import rows_of
from packhorse.sources.operators import before_user_code, rebased
from packhorse.sources.schema import Role
from packhorse.sources.visit import Visit
from packhorse.streams import build
from packhorse.streams.files import FileShards
from packhorse.streams.shards import Shards, SkippedRow
from packhorse.util.arrays import Ints

_ROWS, _COLUMNS = 5, 24
_MOST_BYTES = 512 << 20
"""What the block or the row that is opened may take, by its source's estimate."""
_SECONDS = 1.0
"""No further row is begun after so long."""
_USER_CODE = "Its rows are made by your own code, which is not run to show them."
_REMOTE = "Its rows are remote, and are not fetched to show them."


class _NotShown(Exception):
    """The rows are not to be shown, for the reason that the message gives."""


@fall_back_to_repr
def data_html(data: Loadable) -> str:
    """Return HTML with the data's ``repr`` and some of its rows."""
    kind, _, facts = repr(data)[1:-1].partition(": ")
    pipeline, notes = data._pipeline, list[str]()
    try:
        with warnings.catch_warnings():  # They are for the real read to give.
            warnings.simplefilter("ignore")
            streamed = build.flow_in(pipeline) is not None
            rows = _read(*(_stream_rows if streamed else _dataset_rows)(pipeline, notes), notes)
    except _NotShown as reason:
        return render_frame(kind, facts, note(str(reason)))
    if pipeline.packed:
        notes.append("They are the documents, before they are packed.")
    names = list(rows[0]) if rows else []
    if len(names) > _COLUMNS:
        notes.append(f"{count(len(names) - _COLUMNS, 'more column')} can't be fitted in.")
    names = names[:_COLUMNS]
    table = markup.table(names, ([_cell(row.get(name)) for name in names] for row in rows))
    return render_frame(kind, facts, *([table, note(" ".join(notes))] if rows else []))


def _cell(value: Any) -> str:
    return cells.captioned(*value) if isinstance(value, Drawing) else cells.cell(value)


def _dataset_rows(pipeline: Pipeline, notes: list[str]) -> tuple[Source, Ints]:
    """Choose the source and the rows to show of a Dataset, and say which they are in ``notes``."""
    source, root = pipeline.source, pipeline.source.provenance.root
    if root.is_pending and (files := as_files(root)) is not None:
        shards = FileShards(files.info.label, files.files[:1], files.format, files.columns)
        return _first_block(shards, None, notes)
    if root.is_remote:
        raise _NotShown(_REMOTE)
    if not len(source) or source.blocks.bounds is None:
        notes.append(f"These are the first rows{' of epoch 0' * pipeline.order.shuffled}.")
        drawn = np.arange(min(_ROWS, pipeline.order.length(len(source))))
        return source, pipeline.ordering.epoch(len(source), 0)(drawn) if len(drawn) else drawn
    # Shuffled rows would each open a block.
    size = int(source.blocks.bounds[source.blocks.bounds > 0][0])
    if source.blocks.opener is None:
        notes.append("These are the first rows of its first block.")
        return source, np.arange(min(_ROWS, size))
    notes.append("These are spread over its first scan.")  # A scan's ends are mostly air.
    return source, np.unique(np.arange(1, _ROWS + 1) * size // (_ROWS + 1))


def _stream_rows(pipeline: Pipeline, notes: list[str]) -> tuple[Source, Ints]:
    """Choose the source and the rows to show of a Stream, and say which they are in ``notes``."""
    flow = build.flow_of(pipeline)
    shards, beneath = flow.bottom.shards, flow.bottom.dataset_pipeline
    if shards is not None and shards.can_preview:
        # A copy, so that the stream itself still gives the warnings of its first read.
        return _first_block(
            copy.copy(shards), pipeline.source if flow is flow.bottom else None, notes
        )
    if shards is not None and shards.datasets:
        beneath = Pipeline(shards.datasets[0])
    if beneath is not None:
        found = _dataset_rows(beneath, notes)
        notes.append("They are those of the Dataset that it streams.")
        return found
    if shards is not None and shards.user_code:
        raise _NotShown(_USER_CODE)
    raise _NotShown("Its rows are not read to show it. list(stream.take(5)) gives some.")


def _first_block(shards: Shards, steps: Source | None, notes: list[str]) -> tuple[Source, Ints]:
    """Choose rows from the first block of some files, with the operators of ``steps`` on it."""
    if shards.is_remote:
        raise _NotShown(_REMOTE)
    with closing(shards.read(0, 0, False)) as runs:
        first = next((run for run in runs if not isinstance(run, SkippedRow) and len(run)), None)
    if first is None:
        raise _NotShown("Its first file has no rows.")
    notes.append(f"These are the first rows of its first file{', as written' * (steps is None)}.")
    return first if steps is None else rebased(steps, first), np.arange(min(_ROWS, len(first)))


def _read(source: Source, rows: Ints, notes: list[str]) -> list[Mapping[str, Any]]:
    """Read rows beneath the user's code, within the limits of time and memory."""
    if source.info.user_code:
        notes.append("Your own code is not run: they are shown as it gets them.")
    source, rows = before_user_code(source, rows)
    if source.info.user_code:
        raise _NotShown(_USER_CODE)
    found: list[Any] = []
    began, columns = time.perf_counter(), None
    for row in rows.reshape(-1, 1):
        if _bytes_for(source, row) > _MOST_BYTES:
            voxels = source.schema.having(Role.VOLUME, Role.MASK)
            columns = [name for name in source.schema.names if name not in voxels]
            if not (voxels and columns) or source.blocks.opener is not None:
                raise _NotShown("Too much would have to be decoded to show its rows.")
        visit = Visit(0, 0, row, deferred=source.info.about.images)
        found += map(decoded, rows_of(source.read(row, columns, visit)))
        if time.perf_counter() - began > _SECONDS and source.blocks.opener is None:
            break
    if columns:
        notes.append("Large scans are not decoded.")
    return list(drawn_rows(found, source, cells.SIDE))


def _bytes_for(source: Source, row: Ints) -> int:
    """Estimate how many bytes are decoded to read a row."""
    opener, bounds = source.blocks.opener, source.provenance.root.blocks.bounds
    if opener is not None and not opener.in_place:
        return int(opener.weights[opener.blocks_of(source.provenance.numbers(row))[0]])
    return int(source.arrow.sizes(row)[0]) * (1 if bounds is None else int(np.diff(bounds).max()))
