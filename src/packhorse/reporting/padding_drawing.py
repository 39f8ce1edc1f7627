"""Drawing a padding comparison: as HTML, as text, and as a Matplotlib figure."""

import textwrap
from typing import TYPE_CHECKING, Any

from packhorse.display import grid, markup
from packhorse.errors import require
from packhorse.messages import count, printable
from packhorse.reporting.padding_plans import Strategy

if TYPE_CHECKING:
    from packhorse.reporting.padding import Padding

_STYLE = """
.ph-padding{direction:ltr;text-align:left;line-height:1.4;max-width:1200px}
.ph-padding p{margin:.6em 0;overflow-wrap:anywhere}
.ph-padding .ph-ways{display:grid;gap:10px;margin:.8em 0;
 grid-template-columns:repeat(auto-fit,minmax(min(100%,144px),1fr))}
.ph-padding figure{margin:0;padding:10px;min-width:0;border:1px solid #8884;border-radius:8px}
.ph-padding figure.ph-chosen{border-color:#2f9e6e;box-shadow:0 0 0 1px #2f9e6e;background:#2f9e6e12}
.ph-padding .ph-title{font-weight:600;font-size:.85em;margin-bottom:8px;white-space:nowrap;
 overflow:hidden;text-overflow:ellipsis;letter-spacing:-.01em}
.ph-padding .ph-waste{margin:8px 0 4px;font-size:.85em}
.ph-padding .ph-waste b{font-size:1.7em}
.ph-padding .ph-line{display:flex;justify-content:space-between;gap:6px;font-size:.8em;
 font-variant-numeric:tabular-nums}
.ph-padding .ph-line span,.ph-padding .ph-small{opacity:.75}
.ph-padding .ph-small{font-size:.85em}
.ph-padding .ph-mark{margin-top:6px;font-size:.8em;font-weight:600}
.ph-padding pre{margin:.6em 0;padding:10px;border-radius:8px;background:#8882;color:inherit;
 white-space:pre-wrap;overflow-wrap:anywhere}
.ph-padding pre code{background:none;color:inherit;padding:0}
""".replace("\n", "")
_INK, _FAINT, _EDGE, _CHOSEN, _TINT = "#1f2933", "#616e7c", "#d9dee3", "#2f9e6e", "#f1faf6"
_WIDTH, _MARGIN, _GAP, _INSET, _LINE = 11.0, 0.2, 0.12, 0.14, 0.21


def _setting(comparison: "Padding") -> str:
    """Say what is compared: the rows, the batches, the ranks and the limits."""
    images = (
        ""
        if comparison.max_images is None
        else f", and {count(comparison.max_images, 'image')} a pack"
    )
    return (
        f"{count(comparison.rows, 'row')} in batches of {comparison.batch_size:,} on "
        f"{count(comparison.world_size, 'rank')}, with at most "
        f"{count(comparison.length, 'token')} a row{images}."
    )


def _caveat(comparison: "Padding") -> str:
    """Say that the numbers are from a sample, if they are."""
    return f"This is from a sample: {comparison.sampled}." if comparison.sampled else ""


def _statistics(comparison: "Padding", strategy: Strategy) -> dict[str, str]:
    """Return the numbers under a strategy's waste. All strategies have the same keys."""
    lines = {"steps an epoch": f"{strategy.steps:,}", "rank balance": f"{strategy.balance:.0%}"}
    if any(each.image_balance is not None for each in comparison.strategies):
        lines["image balance"] = (
            "-" if strategy.image_balance is None else f"{strategy.image_balance:.0%}"
        )
    lines["rows dropped"] = f"{strategy.dropped_rows:,}"
    if any(each.truncated_rows for each in comparison.strategies):
        lines["rows cut"] = f"{strategy.truncated_rows:,}"
    return lines | {"tokens lost": f"{strategy.dropped_tokens:,}"}


def _extent(comparison: "Padding") -> tuple[int, float]:
    """Return the tokens across and the lines down of every panel, so that all have one scale."""
    return comparison.length, max(grid.height_of(each.batches) for each in comparison.strategies)


def render_html(comparison: "Padding") -> str:
    """Render the comparison as a fragment of HTML that has its own style."""
    grids = [batch for each in comparison.strategies for batch in each.batches]
    note = (
        "Each block is one of the first batches, and each line a row. Balance is the mean rank's work "
        f"over the busiest rank's. {_caveat(comparison)}"
    )
    best = comparison.recommended
    panels = "".join(_panel(comparison, each) for each in comparison.strategies)
    return (
        f'<div class="ph-padding"><style>{_STYLE}</style>'
        f"<p>{markup.escape(_setting(comparison))}</p><p>{grid.legend(grids)}</p>"
        f'<div class="ph-ways">{panels}</div>'
        f'<p class="ph-small">{markup.escape(note.strip())}</p>'
        f"<p><b>Recommended: {markup.escape(best.title.lower())}.</b> "
        f"{markup.escape(best.reason)}</p>"
        f"<pre><code>{markup.escape(best.code)}</code></pre></div>"
    )


def _panel(comparison: "Padding", strategy: Strategy) -> str:
    scale, lines = _extent(comparison)
    picture = grid.svg(
        strategy.batches, scale, f"{strategy.title}: {strategy.waste:.1%} is padding", lines
    )
    facts = "".join(
        f'<div class="ph-line"><span>{name}</span>{value}</div>'
        for name, value in _statistics(comparison, strategy).items()
    )
    mark = '<div class="ph-mark">&#10003; recommended</div>' if strategy.reason else ""
    return (
        f'<figure class="{"ph-chosen" if strategy.reason else "ph-way"}" '
        f'title="{markup.escape(strategy.code)}">'
        f'<div class="ph-title">{strategy.title}</div>{picture}<figcaption>'
        f'<div class="ph-waste"><b>{strategy.waste:.1%}</b> wasted</div>'
        f"{facts}{mark}</figcaption></figure>"
    )


def render_text(comparison: "Padding") -> str:
    """Render the comparison's numbers as a table of text, and the advice under it."""
    best = comparison.recommended
    rows = [["", "wasted", *_statistics(comparison, best)]]
    rows += [
        [s.title, f"{s.waste:.1%}", *_statistics(comparison, s).values()]
        for s in comparison.strategies
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    advice = textwrap.wrap(f"Recommended: {best.title.lower()}. {best.reason}", 100)
    heading = filter(None, [_setting(comparison), _caveat(comparison)])
    return "\n".join(map(printable, [*heading, "", *table, "", *advice, f"  {best.code}"]))


def draw_figure(comparison: "Padding") -> Any:
    """Draw a Matplotlib figure with one axes a strategy, in tokens across and rows down.

    Places are in inches from the top left.
    """
    figure_class = require("matplotlib.figure", "A figure", ", or use .html()").Figure
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import FancyBboxPatch, Rectangle
    from matplotlib.transforms import Affine2D

    scale, lines = _extent(comparison)
    best, top, tall = comparison.recommended, 0.55, min(2.1, 0.2 * lines)
    under = top + 0.45 + tall
    bottom = under + 0.6 + _LINE * len(_statistics(comparison, best))
    code = textwrap.wrap(printable(best.code), 100)
    height = bottom + 0.3 + _LINE * (len(code) + bool(comparison.sampled))
    figure = figure_class(figsize=(_WIDTH, height), facecolor="white")
    FigureCanvasAgg(figure)
    inches = Affine2D().scale(1 / _WIDTH, -1 / height).translate(0, 1) + figure.transFigure

    def write(x: float, y: float, words: str, size: float = 9.5, **style: Any) -> None:
        # A column's name may have dollar signs, which would begin a formula.
        style = {"color": _INK, "parse_math": False, "usetex": False, **style}
        figure.text(x, y, words, size=size, transform=inches, **style)

    write(_MARGIN, 0.34, _setting(comparison), 10)
    x = _WIDTH - _MARGIN
    meanings = grid.colour_key([batch for each in comparison.strategies for batch in each.batches])
    for name, colours in reversed(meanings.items()):
        write(x := x - 0.072 * len(name), 0.34, name, 9, color=_FAINT)
        for colour in reversed(colours):
            x -= 0.12
            figure.add_artist(Rectangle((x - 0.06, 0.23), 0.12, 0.12, fc=colour, transform=inches))
        x -= 0.22

    card = (_WIDTH - 2 * _MARGIN + _GAP) / len(comparison.strategies) - _GAP
    for number, strategy in enumerate(comparison.strategies):
        edge = _MARGIN + number * (card + _GAP)
        left, right = edge + _INSET, edge + card - _INSET
        look = (
            {"ec": _CHOSEN, "fc": _TINT, "lw": 1.6}
            if strategy.reason
            else {"ec": _EDGE, "fc": "none"}
        )
        frame = (edge, top), card, bottom - top, "round,pad=0,rounding_size=0.08"
        figure.add_artist(FancyBboxPatch(*frame, transform=inches, zorder=-1, **look))
        write(left, top + 0.29, strategy.title, 9.5, weight="bold")
        place = left / _WIDTH, 1 - under / height, (right - left) / _WIDTH, tall / height
        axes = figure.add_axes(place, xlim=(0, scale), ylim=(lines, 0), label=strategy.name)
        axes.set_axis_off()
        boxes = list(grid.boxes(strategy.batches, scale))
        shapes = [Rectangle((box.x, box.y), box.width, box.height) for box in boxes]
        colours = [grid.COLOURS[box.kind] for box in boxes]
        axes.add_collection(
            PatchCollection(shapes, facecolors=colours, linewidths=0), autolim=False
        )
        write(left, under + 0.4, f"{strategy.waste:.1%}", 17, weight="bold")
        write(right, under + 0.4, "wasted", 9, color=_FAINT, ha="right")
        for line, (name, value) in enumerate(_statistics(comparison, strategy).items()):
            write(left, under + 0.67 + line * _LINE, name, 9, color=_FAINT)
            write(right, under + 0.67 + line * _LINE, value, 9, ha="right")

    write(_MARGIN, bottom + 0.32, "Recommended", 10, weight="bold", color=_CHOSEN)
    for line, words in enumerate(code):
        write(_MARGIN + 1.35, bottom + 0.32 + line * _LINE, words, 10, family="monospace")
    if comparison.sampled:
        write(_MARGIN, bottom + 0.32 + len(code) * _LINE, _caveat(comparison), 9, color=_FAINT)
    return figure
