"""How well the order mixes, beside a full shuffle."""

import numpy as np

from packhorse.display.markup import escape, table
from packhorse.messages import show
from packhorse.reporting.orders import CLASSES, TENTHS, _OrderSample, orders_of
from packhorse.reporting.parts import SplitPart
from packhorse.reporting.wording import note, scrolling, sentence

_WIDTH, _HEIGHT = 600, 360
_POOR = 0.85
"""A batch with less than this share of a full shuffle's variety is remarked on."""


def html(part: SplitPart, label: str | None, batch_size: int) -> str:
    """A picture of each order, and how varied its batches are."""
    if not len(part.split):
        return note(f"{show(part.name)} has no rows.")
    try:
        orders, notes = orders_of(part, label, batch_size)
    except Exception:
        if not part.split.unreadable:
            raise
        return note("The order is not drawn, as some rows can't be read. See the audit.")
    if not orders:
        return "".join(map(note, notes))
    names = dict.fromkeys(name for each in orders for name in each.distinct)
    lines = [[name, *(f"{each.distinct.get(name, 1):.1f}" for each in orders)] for name in names]
    lines.append(["rows", *(f"{each.sizes.mean():,.1f}" for each in orders)])
    numbers = table(["In a batch", *(each.title for each in orders)], lines)
    said = (
        f"Each dot is a row of {show(part.name)} in epoch 0 on one rank: across, the step in which it "
        "comes; upwards, its place in the source. An even cloud is well mixed."
    )
    return (
        f"<p>{sentence(_verdict(part, orders))}</p>{note(said)}"
        f'<div class="panels">{"".join(map(_figure, orders))}</div>'
        f"{scrolling(numbers, 'numbers')}{''.join(map(note, notes))}"
    )


def _verdict(part: SplitPart, orders: list[_OrderSample]) -> str:
    given, full = orders[0].distinct, orders[-1].distinct
    poor = [name for name in full if given.get(name, 1) < _POOR * full[name]]
    name = CLASSES if CLASSES in poor else poor[-1] if poor else None
    things = "of the source's ten equal parts" if name == TENTHS else name
    gap = name and (
        f"On average a batch has rows from {given.get(name, 1):.1f} {things}, where a full shuffle "
        f"gives {full[name]:.1f}."
    )
    if not part.pipeline.order.shuffled:
        gives = "the second picture" if len(orders) > 2 else "a full shuffle"
        advice = f"To train on it, add .shuffle(seed), which gives {gives}."
        advice = "That is right for evaluation." if part.split.evaluated else advice
        return " ".join(filter(None, ["The data is not shuffled.", gap, advice]))
    if not gap:
        return "The batches are about as varied as those of a full shuffle."
    if part.streamed:
        return f"{gap} To mix more, raise buffer= and open_blocks= in .shuffle()."
    if part.pipeline.source.blocks.bounds is not None:
        return f"{gap} To mix more, raise open_blocks= in .shuffle(), which takes memory."
    return f"{gap} That comes of how its rows are drawn, or are grouped by length."


def _figure(order: _OrderSample) -> str:
    across, down = np.rint(order.steps * _WIDTH), np.rint((1 - order.places) * _HEIGHT)
    dots = "".join(f"M{x:.0f} {y:.0f}h0" for x, y in zip(across, down, strict=True))
    return (
        f'<figure><h3>{escape(order.title)}</h3><svg class="cloud" role="img" aria-label="The place '
        f'of each row in the source against its step" viewBox="-6 -6 {_WIDTH + 12} {_HEIGHT + 12}">'
        f'<path stroke-width="{4 if len(across) > 1000 else 6}" d="{dots}"/></svg>'
        '<div class="axis"><span>first step</span><span>last step</span></div></figure>'
    )
