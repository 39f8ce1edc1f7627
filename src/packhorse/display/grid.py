"""Drawing batches as grids of documents and padding, in boxes and in SVG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from packhorse.display import markup

COLOURS = {
    "document": "#2f7fc1",
    "next": "#79b4e3",
    "image": "#7d5fc7",
    "next image": "#b09be6",
    "padding": "#f2a65a",
}
"""Middle tones, which stand out on white and on black, and apart for colour-blind readers."""
LINES = 24
"""The most rows that are drawn."""
_BAR, _GAP = 0.8, 0.9
"""A row's thickness, and the room between batches, in lines."""
_FINEST = 400
"""Documents narrower than one part in so many are drawn together with their neighbours."""


@dataclass(frozen=True)
class BatchGrid:
    """One batch, or its first rows: the lengths of each row's documents, and their images if any.

    Rows are padded to ``width``. It is None where they lie end to end, without padding.
    """

    rows: list[list[int]]
    width: int | None
    images: list[list[int]] | None = None
    left: bool = False
    """Whether the padding comes first."""


class Box(NamedTuple):
    """One rectangle of a picture of batches.

    ``x`` and ``width`` are in tokens, ``y`` and ``height`` in lines. ``kind`` is in ``COLOURS``.
    """

    x: int
    y: float
    width: int
    height: float
    kind: str


def height_of(grids: Sequence[BatchGrid]) -> float:
    """Return how many lines some batches take, one under the other."""
    return max(1, sum(len(grid.rows) + _GAP for grid in grids) - _GAP - (1 - _BAR))


def boxes(grids: Sequence[BatchGrid], scale: int) -> Iterator[Box]:
    """Yield the rectangles of some batches, for a picture that is ``scale`` tokens wide."""
    y = 0.0
    for grid in grids:
        for number, row in enumerate(grid.rows):
            spare = 0 if grid.width is None else grid.width - sum(row)
            if spare:
                yield Box(0 if grid.left else sum(row), y, spare, _BAR, "padding")
            x = end = spare if grid.left else 0
            second = False
            for at, length in enumerate(row):
                end += length
                if end > x and ((end - x) * _FINEST >= scale or at + 1 == len(row)):
                    pictured = grid.images is not None and grid.images[number][at] > 0
                    kinds = ("image", "next image") if pictured else ("document", "next")
                    yield Box(x, y, end - x, _BAR, kinds[second])
                    x, second = end, not second
            y += 1
        y += _GAP


def svg(grids: Sequence[BatchGrid], scale: int, label: str, lines: float | None = None) -> str:
    """Draw batches as wide as their place. ``label`` describes them to those who can't see them."""
    paths: dict[str, list[str]] = {}
    for x, y, width, height, kind in boxes(grids, scale):
        paths.setdefault(kind, []).append(f"M{x} {y:g}h{width}v{height:g}h-{width}z")
    drawn = "".join(
        f'<path data-kind="{kind}" fill="{COLOURS[kind]}" d="{"".join(parts)}"/>'
        for kind, parts in paths.items()
    )
    lines = lines or height_of(grids)
    return (
        f'<svg role="img" aria-label="{markup.escape(label)}" viewBox="0 0 {max(1, scale)} {lines:g}" '
        f'preserveAspectRatio="none" width="100%" height="{round(lines * (7 if lines > 9 else 14))}" '
        f'style="display:block">{drawn}</svg>'
    )


def colour_key(grids: Sequence[BatchGrid]) -> dict[str, list[str]]:
    """Return the colours that some batches are drawn in, by what they mean."""
    pictured = any(any(map(any, grid.images or ())) for grid in grids)
    return {
        "documents": [COLOURS["document"], COLOURS["next"]],
        **({"with images": [COLOURS["image"], COLOURS["next image"]]} if pictured else {}),
        "padding": [COLOURS["padding"]],
    }


def legend(grids: Sequence[BatchGrid]) -> str:
    """Render what the colours of some batches mean, as HTML."""
    swatch = '<span style="display:inline-block;width:.8em;height:.8em;background:{}"></span>'
    return " ".join(
        f'<span style="white-space:nowrap;margin-right:1em">{"".join(map(swatch.format, colours))} '
        f"{name}</span>"
        for name, colours in colour_key(grids).items()
    )
