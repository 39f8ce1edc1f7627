"""A batch as a notebook shows it: shapes and types, and where its documents and padding lie."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from packhorse.display import cells, grid, markup
from packhorse.display.frame import fall_back_to_repr, note, render_frame
from packhorse.display.values import on_host
from packhorse.messages import count
from packhorse.util.arrays import TOKENS, is_array

_MOST_PARTS = 40


@fall_back_to_repr
def batch_html(batch: Any) -> str | None:
    """Render a batch, or return None for what was only computed from one and has none of its facts."""
    if "rows" not in vars(batch):
        return None
    size = "a filler" if batch.filler else count(len(batch.rows), "row")
    parts = list(islice(_named_leaves("", batch), _MOST_PARTS + 1))
    rows = [
        (name, cells.shape_of(value), cells.type_of(value), _first_values(value))
        for name, value in parts[:_MOST_PARTS]
    ]
    return render_frame(
        "Batch",
        f"step {batch.step:,} of epoch {batch.epoch:,}; {size}",
        markup.table(["", "shape", "type", "begins with"], rows),
        note(f"These are its first {_MOST_PARTS} parts." * (len(parts) > _MOST_PARTS)),
        _token_grid(batch),
    )


def _named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each array or other value within a batch, with its dotted name."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_leaves(f"{name}.{key}" if name else str(key), item)
    elif isinstance(value, tuple):
        yield from _named_leaves(
            name, dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
        )
    elif not name and isinstance(value, list) and len(value) <= 4:
        yield from _named_leaves(name, tuple(value))
    else:
        yield name, value


def _first_values(value: Any) -> str:
    if not is_array(value) or not value.ndim:
        return cells.cell(value)
    pictures = "".join(map(cells.thumbnail, value[: cells.PICTURES])) if value.ndim > 2 else ""
    return markup.Html(pictures) if pictures else markup.isolate(cells.first_numbers(value))


def _token_grid(batch: Any) -> str:
    """Draw the packed or padded tokens, unless the caller has changed what they are known from."""
    lengths = batch._lengths
    ids = batch.get(TOKENS) if isinstance(batch, Mapping) and lengths is not None else None
    if ids is None or not is_array(ids) or ids.ndim != 2 or len(ids) != len(lengths):
        return ""
    width, shown = ids.shape[1], lengths[: grid.LINES].tolist()
    if lengths.max() > width:
        return ""
    if "attention_mask" in batch:
        first = on_host(batch["attention_mask"][: grid.LINES, 0]).tolist()
        left = any(length and not real for length, real in zip(shown, first, strict=True))
        drawn = grid.BatchGrid([[length] for length in shown], width, left=left)
    elif "position_ids" in batch:
        positions = batch["position_ids"]
        positions = on_host((positions[0] if positions.ndim == 3 else positions)[: grid.LINES])
        rows = [
            np.diff(np.flatnonzero(row[real] == 0), append=length).tolist()
            for row, real, length in zip(positions, batch._real(width), shown, strict=False)
        ]
        drawn = grid.BatchGrid(rows, width)
    else:
        return ""
    tokens = int(lengths.sum())
    caption = f"{count(tokens, 'token')}, and {1 - tokens / (len(lengths) * width):.1%} padding."
    caption += f" The first {grid.LINES} rows are drawn." * (len(lengths) > grid.LINES)
    picture = grid.svg([drawn], width, caption)
    legend = grid.legend([drawn])
    return f'<div class="ph-grid">{picture}</div><p class="ph-faint">{legend}{caption}</p>'
