"""The padding picture as a Matplotlib figure. Places are in inches from the top left."""

import textwrap
from typing import TYPE_CHECKING, Any

from packhorse.display import grid
from packhorse.errors import require
from packhorse.messages import printable
from packhorse.reporting.padding_drawing import caveat, extent, figures, setting

if TYPE_CHECKING:
    from packhorse.reporting.padding import Padding

_INK, _FAINT, _EDGE, _CHOSEN, _TINT = "#1f2933", "#616e7c", "#d9dee3", "#2f9e6e", "#f1faf6"
_WIDTH, _MARGIN, _GAP, _INSET, _LINE = 11.0, 0.2, 0.12, 0.14, 0.21


def figure(found: "Padding") -> Any:
    """One axes a strategy, in tokens across and rows down, with its figures beneath."""
    kind = require("matplotlib.figure", "A figure", ", or use .html()").Figure
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import FancyBboxPatch, Rectangle
    from matplotlib.transforms import Affine2D

    scale, lines = extent(found)
    best, top, tall = found.recommended, 0.55, min(2.1, 0.2 * lines)
    under = top + 0.45 + tall
    bottom = under + 0.6 + _LINE * len(figures(found, best))
    code = textwrap.wrap(printable(best.code), 100)
    height = bottom + 0.3 + _LINE * (len(code) + bool(found.sampled))
    drawn = kind(figsize=(_WIDTH, height), facecolor="white")
    FigureCanvasAgg(drawn)
    inches = Affine2D().scale(1 / _WIDTH, -1 / height).translate(0, 1) + drawn.transFigure

    def write(x: float, y: float, words: str, size: float = 9.5, **style: Any) -> None:
        # A column's name may have dollar signs, which would begin a formula.
        style = {"color": _INK, "parse_math": False, "usetex": False, **style}
        drawn.text(x, y, words, size=size, transform=inches, **style)

    write(_MARGIN, 0.34, setting(found), 10)
    x = _WIDTH - _MARGIN
    meanings = grid.key([batch for each in found.strategies for batch in each.batches])
    for name, colours in reversed(meanings.items()):
        write(x := x - 0.072 * len(name), 0.34, name, 9, color=_FAINT)
        for colour in reversed(colours):
            x -= 0.12
            drawn.add_artist(Rectangle((x - 0.06, 0.23), 0.12, 0.12, fc=colour, transform=inches))
        x -= 0.22

    card = (_WIDTH - 2 * _MARGIN + _GAP) / len(found.strategies) - _GAP
    for number, one in enumerate(found.strategies):
        edge = _MARGIN + number * (card + _GAP)
        left, right = edge + _INSET, edge + card - _INSET
        look = (
            {"ec": _CHOSEN, "fc": _TINT, "lw": 1.6} if one.reason else {"ec": _EDGE, "fc": "none"}
        )
        frame = (edge, top), card, bottom - top, "round,pad=0,rounding_size=0.08"
        drawn.add_artist(FancyBboxPatch(*frame, transform=inches, zorder=-1, **look))
        write(left, top + 0.29, one.title, 9.5, weight="bold")
        place = left / _WIDTH, 1 - under / height, (right - left) / _WIDTH, tall / height
        axes = drawn.add_axes(place, xlim=(0, scale), ylim=(lines, 0), label=one.name)
        axes.set_axis_off()
        boxes = list(grid.boxes(one.batches, scale))
        shapes = [Rectangle((box.x, box.y), box.width, box.height) for box in boxes]
        colours = [grid.COLOURS[box.kind] for box in boxes]
        axes.add_collection(
            PatchCollection(shapes, facecolors=colours, linewidths=0), autolim=False
        )
        write(left, under + 0.4, f"{one.waste:.1%}", 17, weight="bold")
        write(right, under + 0.4, "wasted", 9, color=_FAINT, ha="right")
        for line, (name, value) in enumerate(figures(found, one).items()):
            write(left, under + 0.67 + line * _LINE, name, 9, color=_FAINT)
            write(right, under + 0.67 + line * _LINE, value, 9, ha="right")

    write(_MARGIN, bottom + 0.32, "Recommended", 10, weight="bold", color=_CHOSEN)
    for line, words in enumerate(code):
        write(_MARGIN + 1.35, bottom + 0.32 + line * _LINE, words, 10, family="monospace")
    if found.sampled:
        write(_MARGIN, bottom + 0.32 + len(code) * _LINE, caveat(found), 9, color=_FAINT)
    return drawn
