"""The padding picture as HTML and as text, and the words that the figure shares with them."""

import textwrap
from typing import TYPE_CHECKING

from packhorse.display import grid, markup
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


def setting(found: "Padding") -> str:
    """What is compared."""
    images = "" if found.max_images is None else f", and {count(found.max_images, 'image')} a pack"
    return (
        f"{count(found.rows, 'row')} in batches of {found.batch_size:,} on "
        f"{count(found.world_size, 'rank')}, with at most {count(found.length, 'token')} a row{images}."
    )


def caveat(found: "Padding") -> str:
    """That the figures are from a sample, if they are."""
    return f"This is from a sample: {found.sampled}." if found.sampled else ""


def figures(found: "Padding", one: Strategy) -> dict[str, str]:
    """What stands under a strategy's waste. All strategies of a comparison have the same keys."""
    lines = {"steps an epoch": f"{one.steps:,}", "rank balance": f"{one.balance:.0%}"}
    if any(each.image_balance is not None for each in found.strategies):
        lines["image balance"] = "-" if one.image_balance is None else f"{one.image_balance:.0%}"
    lines["rows dropped"] = f"{one.dropped_rows:,}"
    if any(each.truncated_rows for each in found.strategies):
        lines["rows cut"] = f"{one.truncated_rows:,}"
    return lines | {"tokens lost": f"{one.dropped_tokens:,}"}


def extent(found: "Padding") -> tuple[int, float]:
    """The tokens across and the lines down of every panel, so that all are drawn to one scale."""
    return found.length, max(grid.height_of(each.batches) for each in found.strategies)


def html(found: "Padding") -> str:
    """The fragment."""
    grids = [batch for each in found.strategies for batch in each.batches]
    note = (
        "Each block is one of the first batches, and each line a row. Balance is the mean rank's work "
        f"over the busiest rank's. {caveat(found)}"
    )
    best = found.recommended
    return (
        f'<div class="ph-padding"><style>{_STYLE}</style>'
        f"<p>{markup.escape(setting(found))}</p><p>{grid.legend(grids)}</p>"
        f'<div class="ph-ways">{"".join(_panel(found, each) for each in found.strategies)}</div>'
        f'<p class="ph-small">{markup.escape(note.strip())}</p>'
        f"<p><b>Recommended: {markup.escape(best.title.lower())}.</b> "
        f"{markup.escape(best.reason)}</p>"
        f"<pre><code>{markup.escape(best.code)}</code></pre></div>"
    )


def _panel(found: "Padding", one: Strategy) -> str:
    scale, lines = extent(found)
    picture = grid.svg(one.batches, scale, f"{one.title}: {one.waste:.1%} is padding", lines)
    facts = "".join(
        f'<div class="ph-line"><span>{name}</span>{value}</div>'
        for name, value in figures(found, one).items()
    )
    mark = '<div class="ph-mark">&#10003; recommended</div>' if one.reason else ""
    return (
        f'<figure class="{"ph-chosen" if one.reason else "ph-way"}" '
        f'title="{markup.escape(one.code)}">'
        f'<div class="ph-title">{one.title}</div>{picture}<figcaption>'
        f'<div class="ph-waste"><b>{one.waste:.1%}</b> wasted</div>{facts}{mark}</figcaption></figure>'
    )


def text(found: "Padding") -> str:
    """The figures as a table, and the advice."""
    best = found.recommended
    rows = [["", "wasted", *figures(found, best)]]
    rows += [[s.title, f"{s.waste:.1%}", *figures(found, s).values()] for s in found.strategies]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    advice = textwrap.wrap(f"Recommended: {best.title.lower()}. {best.reason}", 100)
    heading = filter(None, [setting(found), caveat(found)])
    return "\n".join(map(printable, [*heading, "", *table, "", *advice, f"  {best.code}"]))
