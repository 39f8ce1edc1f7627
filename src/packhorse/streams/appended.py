"""Going on in a flow to whose data files have been added.

The flow as it was is a *prefix* of the one that is now. A position in it is *carried* over, after which
the added rows are spread among those that are left. Where some of the rows ahead are spoken for, the
position is first *held*: so many more pieces come from the prefix, as they would have.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import msgspec

from packhorse.store.manifest import Count
from packhorse.streams.base import (
    Flow,
    FlowContext,
    FlowOperator,
    FlowPosition,
    Pieces,
    parse_position,
)


class _Held(msgspec.Struct, forbid_unknown_fields=True):
    """A position ``at`` in the prefix of ``size`` rows or shards, which gives some more ``pieces``."""

    size: Count
    pieces: Count
    at: Any


def layers_of(flow: Flow) -> Iterator[Flow]:
    """Yield a flow and each beneath it, down to its bottom."""
    yield flow
    if isinstance(flow, FlowOperator):
        yield from layers_of(flow.inner)


def remade(flow: Flow, change: Callable[[Flow], Flow]) -> Flow:
    """Return a flow with ``change`` applied to its bottom, and to each operator on top of that."""
    if isinstance(flow, FlowOperator):
        flow = replace(flow, inner=remade(flow.inner, change))
    return change(flow)


def with_bottom(flow: Flow, bottom: Flow) -> Flow:
    """Return the operators of a flow on top of another bottom."""
    return remade(flow, lambda each: each if isinstance(each, FlowOperator) else bottom)


def is_held(position: FlowPosition) -> bool:
    """Return whether a position is one that ``held`` has made."""
    return isinstance(position, dict)


def held(flow: Flow, position: FlowPosition, pieces: int) -> FlowPosition:
    """Return a position from which a prefix gives so many more pieces, and the whole flow the rest."""
    if pieces or is_held(position):
        return {"size": flow.bottom.size, "pieces": max(1, pieces), "at": position}
    return flow.carried(position, True)


def pieces_from(flow: Flow, context: FlowContext, position: FlowPosition) -> Pieces:
    """Yield a flow's pieces from a position that may be held."""
    if is_held(position):
        hold = parse_position(position, _Held, None)
        prefix = with_bottom(flow, flow.bottom.prefix(hold.size))
        with closing(pieces_from(prefix, context, hold.at)) as pieces:
            for given, piece in enumerate(pieces, 1):
                position = held(
                    prefix, piece.after, 0 if piece.last else max(0, hold.pieces - given)
                )
                yield replace(piece, after=position, last=False)
                if not is_held(position):
                    break
    yield from flow.pieces(context, position)
