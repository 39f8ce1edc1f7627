"""A mixture: rows drawn from several flows, each of which keeps its own position and epoch."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from packhorse.arrays import Ints, offsets_of
from packhorse.chat.limits import CHOSEN
from packhorse.errors import PipelineError
from packhorse.flows.base import Context, Flow, Piece, Pieces, Position, misplaced, unpack
from packhorse.flows.blend import Blend
from packhorse.flows.operators import EMPTY_PASSES, merged, no_rows
from packhorse.flows.rows import Chunk, Rows, joined
from packhorse.hashing import digest
from packhorse.messages import show
from packhorse.plan.keys import derive
from packhorse.plan.mix import draw, loosened
from packhorse.store.manifest import About, Count

Phases: TypeAlias = Sequence[tuple[int, Mapping[str, int]]]
"""Whole weights, each with the number of rows or tokens from which they hold."""
WINDOW = 1024
SOURCE, WEIGHTS = "source ", "weights"
"""How the description begins the key of a source, and the key of the weights."""
_Credit = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_POSITION = tuple[Count, Count, str, dict[str, tuple[Count, Any, Count, _Credit]]]
ERAS = list[tuple[Count, list[tuple[Count, dict[str, Count]]]]]
"""The form of the phases that a mixture had before, each with its last window."""


@dataclass(frozen=True, eq=False)
class Mixed(Flow):
    """A position has the window's number, what has been drawn, and each source's place and credit."""

    flows: Mapping[str, Flow]
    phases: Phases
    by_tokens: bool
    stop: str
    seed: int
    about: About

    def __post_init__(self) -> None:
        flows = self.flows.values()
        vars(self).update(
            shards=max(flow.shards for flow in flows),
            user_code=any(flow.user_code for flow in flows),
            known=tuple(source for flow in flows for source in flow.known),
            sized=self.stop != "never" and all(flow.sized for flow in flows),
            endless=self.stop == "never",
            replayable=all(flow.replayable for flow in flows),
        )

    @property
    def lazy(self) -> bool:
        return any(flow.lazy for flow in self.flows.values())

    @property
    def code(self) -> list[str]:
        return [each for flow in self.flows.values() for each in flow.code]

    def describe(self) -> dict[str, Any]:
        sources = {SOURCE + name: digest(flow.describe())[:16] for name, flow in self.flows.items()}
        by = "tokens" if self.by_tokens else "rows"
        phases = [[start, dict(weights)] for start, weights in self.phases]
        return {**sources, WEIGHTS: phases, "by": by, "stop": self.stop, "mix seed": self.seed}

    def pieces(self, context: Context, position: Position) -> Pieces:
        first, drawn, held, places = unpack(position, _POSITION, (0, 0, "", {}))
        with ExitStack() as stack:
            taps = [
                _Tap(name, flow, context, self.by_tokens, places.get(name))
                for name, flow in self.flows.items()
            ]
            for tap in taps:
                stack.callback(tap.close)
            credits = np.array([places.get(tap.name, [0] * 4)[3] for tap in taps], np.int64)
            for number in itertools.count(first + 1):
                phases = next((old for until, old in context.eras if number <= until), self.phases)
                which, filled, ended = np.empty(WINDOW, np.int64), 0, False
                while filled < WINDOW and not ended:
                    weights, room = self._in_force(phases, drawn * context.lanes)
                    named = zip(self.flows, weights.tolist(), strict=True)
                    if (name := digest({k: v for k, v in named if v})[:8]) != held:
                        held, credits[:] = name, 0
                    room = -(-room // context.lanes)
                    count, spent, ended = self._some(taps, weights, credits, which[filled:], room)
                    filled, drawn = filled + count, drawn + spent
                key = derive(self.seed, "mix", context.epoch, context.lane, number)
                piece = self._piece(taps, loosened(which[:filled], key))
                places = {t.name: [*t.place, int(c)] for t, c in zip(taps, credits, strict=True)}
                yield replace(piece, after=[number, drawn, held, places], last=ended, serial=number)
                if ended:
                    return

    def _in_force(self, phases: Phases, drawn: int) -> tuple[Ints, int]:
        """The weights after so much has been drawn, and for how much more they hold."""
        weights = [each for start, each in phases if start <= drawn][-1]
        room = min((start - drawn for start, _ in phases if start > drawn), default=2**62)
        return np.array([weights.get(name, 0) for name in self.flows], np.int64), room

    def _some(
        self, taps: list["_Tap"], weights: Ints, credits: Ints, out: Ints, room: int
    ) -> tuple[int, int, bool]:
        """Draw until a source needs more rows, and get it those. Also says if the mixture has ended."""
        costs = [tap.costs[tap.offset :][: len(out)] for tap in taps]
        bounds = offsets_of(np.array(list(map(len, costs))))
        heads = bounds[:-1].copy()
        count, spent, dry = draw(
            weights, credits, np.concatenate(costs), heads, bounds[1:], out, room
        )
        for tap, taken in zip(taps, (heads - bounds[:-1]).tolist(), strict=True):
            tap.take(taken)
        if dry >= 0 and taps[dry].exhausted:
            taps[dry].check_had_rows()
            others = [tap for tap, weight in zip(taps, weights, strict=True) if weight]
            if self.stop == "first" or (self.stop == "all" and all(t.through for t in others)):
                return count, spent, True
        if dry >= 0:
            taps[dry].refill()
        return count, spent, False

    def _piece(self, taps: list["_Tap"], which: Ints) -> Piece:
        index, parts, met = np.empty(len(which), np.int64), {}, []
        for number, tap in enumerate(taps):
            parts[tap.name], pieces = tap.drain()
            index[which == number] = np.arange(len(parts[tap.name]))
            met += pieces
        if self.about.chat is not None:
            _check_pairs(parts)
        rows = Blend(parts, which, index, self.about)
        piece = merged(met, rows) if met else Piece(rows, None, False)
        return replace(piece, check=digest([tap.check for tap in taps if len(parts[tap.name])])[:8])


def _check_pairs(parts: Mapping[str, Rows]) -> None:
    """A batch of pairs is taken apart into its halves, which one row without a rival would shift."""
    names = {CHOSEN in part.column_names: name for name, part in parts.items() if len(part)}
    if len(names) > 1:
        raise PipelineError(
            f"The source {show(names[True])} has pairs of a chosen and a rejected answer, and "
            f"{show(names[False])} does not. Give each its own Loader, or keep only the chosen "
            'answers, with .chat(model, fields={"completion": "chosen", "rejected": None}).'
        )


class _Tap:
    """One source. Its place is its pass, the position before its piece, and the rows taken of that."""

    def __init__(
        self,
        name: str,
        flow: Flow,
        context: Context,
        by_tokens: bool,
        place: Sequence[Any] | None,
    ) -> None:
        self.name, self._flow, self._context, self._by_tokens = name, flow, context, by_tokens
        self._pass, self._before, self.offset = (place or [0, None, 0])[:3]
        self.costs = np.empty(0, np.int64)
        self._pieces: Pieces | None = None
        self._piece: Piece | None = None
        self._taken: list[Rows] = []
        self._met: list[Piece] = []
        self._empty = 0

    @property
    def place(self) -> list[Any]:
        return [self._pass, self._before, self.offset]

    @property
    def check(self) -> str:
        return "" if self._piece is None else self._piece.check

    @property
    def exhausted(self) -> bool:
        """Whether all rows of its pass have been taken."""
        return self._piece is not None and self._piece.last and self.offset >= len(self.costs)

    @property
    def through(self) -> bool:
        """Whether all its rows have been taken at least once."""
        if self._piece is None and not self._pass:
            self.refill()
        return self._pass > 0 or self.exhausted

    def check_had_rows(self) -> None:
        """Refuse a source that would end the mixture before it has begun."""
        if not (self._pass or self._before or len(self.costs)):
            raise no_rows(f"The source {show(self.name)}", self._context)

    def refill(self) -> None:
        """Go on to the next piece, or at first to the one that the place is in."""
        piece, context = self._piece, self._context
        if piece is not None:
            self._before, self.offset = None if piece.last else piece.after, 0
            if piece.last:
                self.close()
                self._pass, self._empty = self._pass + 1, self._empty + 1
                if self._empty > EMPTY_PASSES:
                    raise no_rows(f"The source {show(self.name)}", context)
        if self._pieces is None:
            epoch = (context.epoch << 32) + self._pass
            own = replace(context, epoch=epoch, eras=(), kept=None, piece=Context.piece)
            self._pieces = self._flow.pieces(own, self._before)
        self._piece = piece = next(self._pieces)
        if self.offset > len(piece.rows):
            raise misplaced(f"{show(self.name)} has no row {self.offset:,} there")
        self._met += [piece] * (not self.offset)
        every = np.arange(len(piece.rows))
        self.costs = np.ones(len(every), np.int64)
        if self._by_tokens and len(every):
            self.costs = piece.rows.lengths(every)
            self.costs = self.costs if context.kept is None else context.kept(self.name, self.costs)
        self._empty = 0 if self.costs.any() else self._empty

    def take(self, count: int) -> None:
        if count and self._piece is not None:
            self._taken.append(
                self._piece.rows.narrowed(np.arange(self.offset, self.offset + count))
            )
            self.offset += count

    def drain(self) -> tuple[Rows, list[Piece]]:
        """The rows taken and the pieces begun since the last time."""
        taken, met, self._taken, self._met = self._taken, self._met, [], []
        return joined(taken or [Chunk.empty(self._flow.about)]), met

    def close(self) -> None:
        pieces, self._pieces = self._pieces, None
        if pieces is not None:
            pieces.close()
