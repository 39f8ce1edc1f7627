"""A mixture: rows drawn from several flows, each of which keeps its own position and epoch."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from packhorse.errors import PipelineError, StateError
from packhorse.messages import show
from packhorse.plan.keys import derive
from packhorse.plan.mix import (
    Phases,
    draw,
    is_ramp,
    nonzero,
    progress_in,
    shuffle_in_groups,
    weights_at_ends,
)
from packhorse.sources.prefix import Outline
from packhorse.sources.schema import CHOSEN
from packhorse.store.manifest import Count
from packhorse.store.metadata import DatasetMetadata
from packhorse.streams.base import (
    Flow,
    FlowContext,
    FlowPosition,
    Piece,
    Pieces,
    parse_position,
)
from packhorse.streams.mixture_input import Growth, MixtureInput
from packhorse.streams.mixture_rows import MixtureRows
from packhorse.streams.operators import merge_pieces
from packhorse.streams.repeats import UNKNOWN, PassCounter, PassCounts
from packhorse.streams.rows import StreamRows
from packhorse.streams.sizes import is_measurable
from packhorse.streams.used import NO_SPANS, TURN_BITS, UsedRows, encode_spans
from packhorse.util.arrays import Ints, offsets_of
from packhorse.util.hashing import digest, shortened

WINDOW = 1024
SOURCE, WEIGHTS = "source ", "weights"
"""How the description begins the key of a source, and the key of the weights."""
NO_WAY_BACK = (
    "after the mixture comes a batched map that changes the number of rows, a .skip(), a .repeat() or "
    "a shuffle, so no row can go back to its source"
)
_Credit = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Ramp = Annotated[list[Count], msgspec.Meta(min_length=2, max_length=2)]
PHASES = list[tuple[Count, dict[str, Count | _Ramp]]]
ERAS = list[tuple[Count, PHASES]]
"""The form of the phases that a mixture had before, each with its last window."""
PHASE_BITS = 32
"""A row's phase is counted above so many bits, and that of a mixture among the sources below."""


class _MixturePosition(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """Where a mixture goes on: its window, how much it has drawn, and each source's place and credit.

    ``held`` is a digest of the weights under which the sources have their credits.
    """

    window: Count
    drawn: Count
    held: str
    places: dict[str, tuple[Count, Any, Count, _Credit]]
    used: dict[str, tuple[str, Count]] = {}
    """After a remix, what is left of the rows ahead of a source, and how many it has passed since."""
    passes: PassCounts = {}
    """With a budget, how far each source is through its pass."""
    grown: dict[str, Growth] = {}


class _Phase(NamedTuple):
    """A phase of a schedule as a lane meets it. ``room`` is how much more the lane draws in it."""

    number: int
    name: str
    """A digest of its weights."""
    ends: Ints
    progress: Ints
    room: int


def schedules_agree(first: Phases, second: Phases, drawn: int) -> bool:
    """Return whether two schedules give the same draws, up to ``drawn`` rows or tokens."""
    then, now = (
        [
            (at, nonzero(weights), is_ramp(weights) and phases[number + 1][0])
            for number, (at, weights) in enumerate(phases)
            if at <= drawn
        ]
        for phases in (first, second)
    )
    return then == now


@dataclass(frozen=True, eq=False)
class MixtureFlow(Flow):
    """The flow of ``ph.mix``, which draws a window of rows at a time from several flows by weight."""

    flows: Mapping[str, Flow]
    phases: Phases
    by_tokens: bool
    stop: str | int
    """The rule by which an epoch ends, or its budget of rows or tokens over all lanes."""
    seed: int
    about: DatasetMetadata
    max_epochs: Mapping[str, float] = field(default_factory=dict)
    unit_is_assumed: bool = False
    """Whether it has a budget, and the user has not said that this is of rows."""

    def __post_init__(self) -> None:
        flows = self.flows.values()
        vars(self).update(
            shard_count=max(flow.shard_count for flow in flows),
            mixed_sources=self.flows,
            has_user_shards=any(flow.has_user_shards for flow in flows),
            user_code=any(flow.user_code for flow in flows),
            datasets=tuple(source for flow in flows for source in flow.datasets),
            sized=self.stop != "never" and all(flow.sized for flow in flows),
            endless=self.stop == "never",
            replayable=all(flow.replayable for flow in flows),
            scheduled=len(self.phases) > 1 or any(flow.scheduled for flow in flows),
        )

    @property
    def unit(self) -> str:
        """What the weights, the schedule and the budget count."""
        return "tokens" if self.by_tokens else "rows"

    @property
    def lazy(self) -> bool:
        return any(flow.lazy for flow in self.flows.values())

    @property
    def code_outlines(self) -> list[str]:
        return [each for flow in self.flows.values() for each in flow.code_outlines]

    def digest_first_rows(self) -> list[str]:
        return [each for flow in self.flows.values() for each in flow.digest_first_rows()]

    def describe(self) -> dict[str, Any]:
        sources = {
            SOURCE + name: shortened(digest(flow.describe())) for name, flow in self.flows.items()
        }
        phases = [[start, dict(weights)] for start, weights in self.phases]
        return {
            **sources,
            WEIGHTS: phases,
            "by": self.unit,
            "stop": self.stop,
            "mix seed": self.seed,
        }

    @property
    def outlines(self) -> dict[str, Outline]:
        return {name: f.outlines[""] for name, f in self.flows.items() if "" in f.outlines}

    def carried(self, position: FlowPosition, grown: bool) -> FlowPosition:
        if grown:
            raise StateError(f"Files can't be added to a source in this epoch: {NO_WAY_BACK}.")
        return position

    @contextmanager
    def _open_inputs(
        self, context: FlowContext, position: FlowPosition
    ) -> Iterator[tuple[_MixturePosition, list[MixtureInput]]]:
        at = parse_position(position, _MixturePosition, _MixturePosition(0, 0, "", {}))
        with ExitStack() as stack:
            sources = []
            for name, flow in self.flows.items():
                place, used = at.places.get(name), at.used.get(name)
                if position is None and context.founder and context.founder.name == name:
                    before, spans = context.founder.place()
                    place, used = (0, before, 0, 0), (encode_spans(spans), 0)
                sources.append(
                    MixtureInput(
                        name, flow, context, self.by_tokens, place, used, at.grown.get(name)
                    )
                )
                stack.callback(sources[-1].close)
            yield at, sources

    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        with self._open_inputs(context, position) as (at, sources):
            drawn, credited = at.drawn, at.held
            credits = np.array(
                [at.places.get(source.name, [0] * 4)[3] for source in sources], np.int64
            )
            passes, budget = self._pass_counter(at, context), self._lane_budget(context)
            for number in itertools.count(at.window + 1):
                phases = next((old for until, old in context.eras if number <= until), self.phases)
                (which, when), filled, ended = np.empty((2, WINDOW), np.int64), 0, drawn >= budget
                while filled < WINDOW and not ended:
                    phase = self._phase_at(phases, drawn * context.lanes, context.lanes)
                    if phase.name != credited:
                        credited, credits[:] = phase.name, 0
                    when[filled:], room = phase.number, min(phase.room, budget - drawn)
                    count, spent, ended = self._draw_some(
                        sources, phase, credits, which[filled:], room, passes, drawn
                    )
                    filled, drawn = filled + count, drawn + spent
                    ended = ended or drawn >= budget
                key = derive(self.seed, "mix", context.epoch, context.lane, number)
                when = when[:filled]
                which = shuffle_in_groups(
                    which[:filled], when * (number > context.loose_until), key
                )
                piece = self._make_piece(sources, which, when << PHASE_BITS)
                places = {t.name: [*t.place, int(c)] for t, c in zip(sources, credits, strict=True)}
                used = {source.name: source.used for source in sources if source.used}
                grown = {source.name: source.growth for source in sources if source.growth}
                after = self._position([number, drawn, credited, places], used, passes, grown)
                piece = replace(piece, serial=number, drawn=drawn, source_sizes=passes.sizes)
                yield replace(piece, after=after, last=ended)
                if ended:
                    return

    def position_without(
        self, context: FlowContext, position: FlowPosition, used: UsedRows
    ) -> FlowPosition:
        with self._open_inputs(context, position) as (at, sources):
            drawn, places, ahead, grown = at.drawn, {}, {}, {}
            passes = self._pass_counter(at, context)
            for number, source in enumerate(sources):
                first, mine = number << TURN_BITS, used.tickets >> TURN_BITS == number
                tickets = np.arange(first, used.tickets[mine].max(initial=first - 1) + 1)
                begun = used.partial_spans[used.partial_spans[:, 0] >> TURN_BITS == number] - [
                    first,
                    0,
                    0,
                ]
                first_pass = source.place[0]
                place, spans, spent, growth = source.position_without(
                    np.flatnonzero(used.is_gone(tickets)), begun
                )
                passes.skip(source.name, spent, place[0] - first_pass)
                drawn, places[source.name] = drawn + spent, [*place, 0]
                if len(spans):
                    ahead[source.name] = [encode_spans(spans), 0]
                if growth is not None:
                    grown[source.name] = growth
        return self._position([at.window, drawn, "", places], ahead, passes, grown)

    def _position(self, first: list[Any], used: Any, passes: PassCounter, grown: Any) -> list[Any]:
        """Return a position from its first four fields and the others, which it may do without."""
        counts = dict(passes.counts) if isinstance(self.stop, int) else {}
        return [*first, *[used, counts, grown][: 3 if grown else 2 if counts else bool(used)]]

    def places_at(self, position: FlowPosition) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Return each source's place at a position, and what a remix has used of the rows ahead."""
        at = parse_position(position, _MixturePosition, _MixturePosition(0, 0, "", {}))
        return at.places, at.used

    def _lane_budget(self, context: FlowContext) -> int:
        """Return a lane's part of the budget. The parts add up to the whole."""
        if isinstance(self.stop, str):
            return 2**62
        return -(-(self.stop - context.lane) // context.lanes)

    def _pass_counter(self, at: _MixturePosition, context: FlowContext) -> PassCounter:
        """Return what keeps ``max_epochs`` for the sources that could not be checked beforehand."""
        counts = {k: at.passes.get(k, (UNKNOWN * (k in at.places), UNKNOWN)) for k in self.flows}
        limits = self.max_epochs.items()
        unchecked = {k: n for k, n in limits if not is_measurable(self.flows[k], self.by_tokens)}
        return PassCounter(counts, unchecked, self.unit, context.lanes)

    def _phase_at(self, phases: Phases, drawn: int, lanes: int) -> "_Phase":
        """Return the phase that holds once all lanes together have drawn so much."""
        number = bisect.bisect_right(phases, drawn, key=lambda each: each[0]) - 1
        start, weights = phases[number]
        stop = phases[number + 1][0] if number + 1 < len(phases) else 2**62
        return _Phase(
            number,
            digest(nonzero({name: weights.get(name, 0) for name in self.flows}))[:8],
            np.array(weights_at_ends(weights, self.flows), np.int64),
            progress_in(start, stop, drawn, lanes),
            -(-(stop - drawn) // lanes),
        )

    def _draw_some(
        self,
        sources: list[MixtureInput],
        phase: "_Phase",
        credits: Ints,
        out: Ints,
        room: int,
        passes: PassCounter,
        drawn: int,
    ) -> tuple[int, int, bool]:
        """Draw until a source needs more rows, and get it those.

        Returns the number of draws, what they cost, and whether the mixture has ended.
        """
        costs = [source.costs[source.offset :][: len(out)] for source in sources]
        bounds = offsets_of(np.array(list(map(len, costs))))
        heads = bounds[:-1].copy()
        count, spent, run_dry = draw(
            phase.ends, phase.progress, credits, np.concatenate(costs), heads, bounds[1:], out, room
        )
        for source, each, taken in zip(sources, costs, (heads - bounds[:-1]).tolist(), strict=True):
            if taken:
                passes.add(source.name, source.place[0], int(each[:taken].sum()), drawn)
                source.take(taken)
        if run_dry >= 0 and sources[run_dry].exhausted:
            sources[run_dry].check_had_rows()
            others = itertools.compress(sources, phase.ends.sum(axis=0))
            if self.stop == "first" or (self.stop == "all" and all(t.has_run_out for t in others)):
                return count, spent, True
            passes.end_pass(sources[run_dry].name)
        if run_dry >= 0:
            sources[run_dry].refill()
        return count, spent, False

    def _make_piece(self, sources: list[MixtureInput], which: Ints, phases: Ints) -> Piece:
        """Collect the rows that were drawn into one piece, whose row ``i`` is from ``which[i]``."""
        (index, tickets), parts, started = np.empty((2, len(which)), np.int64), {}, []
        spans = [NO_SPANS]
        for number, source in enumerate(sources):
            part, pieces = source.drain()
            mine, turn = which == number, source.turn - len(part)
            index[mine] = np.arange(len(part))
            tickets[mine] = index[mine] + ((number << TURN_BITS) + turn)
            if (
                len(part)
                and self.flows[source.name].scheduled
                and part.row_origins.phases is not None
            ):
                phases[mine] += sum(np.divmod(part.row_origins.phases, 1 << PHASE_BITS))
            spans.append(source.spans_of(turn, source.turn) + np.array([number << TURN_BITS, 0, 0]))
            parts[source.name] = part
            started += pieces
        if self.about.chat is not None:
            _check_pairs(parts)
        rows, left = MixtureRows(parts, tickets, phases, index, self.about), np.concatenate(spans)
        if (gone := left[:, 1] == left[:, 2]).any():
            rows = rows.subset(np.flatnonzero(~np.isin(tickets, left[gone, 0])))
        piece = merge_pieces(started, rows) if started else Piece(rows, None, False)
        check = digest([source.check for source in sources if len(parts[source.name])])[:8]
        return replace(piece, check=check, partial_spans=left[~gone])


def _check_pairs(parts: Mapping[str, StreamRows]) -> None:
    """Refuse to mix pairs with single answers, which would shift the halves of a batch of pairs."""
    names = {CHOSEN in part.schema: name for name, part in parts.items() if len(part)}
    if len(names) > 1:
        raise PipelineError(
            f"The source {show(names[True])} has pairs of a chosen and a rejected answer, and "
            f"{show(names[False])} does not. Give each its own Loader, or keep only the chosen "
            'answers, with .chat(model, fields={"completion": "chosen", "rejected": None}).'
        )


def has_returned_rows(position: FlowPosition) -> bool:
    """Return whether a position, or one within it, lists a mixture's rows from before a remix.

    That of a mixture with a budget always has the list, which may be empty.
    """
    if not isinstance(position, list | tuple):
        return False
    return (len(position) >= 5 and type(position[4]) is dict) or any(
        map(has_returned_rows, position)
    )
