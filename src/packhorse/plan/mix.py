"""Which source each draw of a mixture comes from.

Every draw gives each source credit in proportion to its weight, and costs the source that is drawn
all of that. The one with the most credit is next, so no share is ever off by more than a few draws.
In a *ramp*, the weights move a little with every draw, and the credits run on.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from packhorse.plan.keys import words
from packhorse.util.arrays import Ints
from packhorse.util.jit import kernel

_SCALE = 1 << 24
_GROUP = 16
_RAMP_STEPS = 1 << 30
"""The most steps that a ramp has, so that a weight times a number of steps fits 64 bits."""
PhaseWeights: TypeAlias = Mapping[str, int | list[int]]
"""Whole weights. In a ramp each is a pair: at the phase's start, and at that of the next."""
Phases: TypeAlias = Sequence[tuple[int, PhaseWeights]]
"""A schedule: weights, each with the number of rows or tokens from which they hold."""


@dataclass(frozen=True)
class SourceTotal:
    """How much of one source a mixture gives. A figure that is not known is None.

    ``share`` is of what the mixture counts, which is rows or tokens.
    """

    rows: int | None
    tokens: int | None
    share: float
    epochs: float | None


def whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """Return weights as whole numbers in the same proportions.

    >>> whole_weights({"a": 3, "b": 1.5, "c": 0})
    {'a': 16777216, 'b': 8388608, 'c': 0}
    """
    top = max(weights.values())
    return {
        name: max(round(value / top * _SCALE), int(value > 0)) for name, value in weights.items()
    }


def ramp_weights(first: Mapping[str, int], last: Mapping[str, int]) -> dict[str, list[int]]:
    """Return the weights of a ramp. Both ends get one sum, so that the shares move linearly.

    >>> ramp_weights({"a": 1, "b": 0}, {"a": 5, "b": 5})
    {'a': [16777216, 8388608], 'b': [0, 8388608]}
    """
    ends = [(weights, sum(weights.values())) for weights in (first, last)]
    return {name: [-(-each[name] * _SCALE // total) for each, total in ends] for name in first}


def weights_at_ends(weights: PhaseWeights, names: Iterable[str]) -> tuple[list[int], list[int]]:
    """Return the weights of some sources at the start of a phase, and at its end."""
    pairs = [each if isinstance(each := weights.get(name, 0), list) else [each] for name in names]
    return [pair[0] for pair in pairs], [pair[-1] for pair in pairs]


def is_ramp(weights: PhaseWeights) -> bool:
    """Return whether the weights of a phase move."""
    return any(isinstance(each, list) for each in weights.values())


def nonzero(weights: PhaseWeights) -> PhaseWeights:
    """Return the weights of the sources that a phase draws from."""
    return {name: each for name, each in weights.items() if each not in (0, [0, 0])}


def is_schedule(phases: Phases) -> bool:
    """Return whether some phases, which may come from a state, can be drawn by."""
    ends = [end for _, weights in phases for end in weights_at_ends(weights, weights)]
    begun = bool(phases) and not phases[0][0] and not is_ramp(phases[-1][1])
    return begun and all(0 < max(end, default=0) <= _SCALE for end in ends)


def progress_in(start: int, stop: int, count: int, lanes: int) -> Ints:
    """Return where a count lies in a phase, as ``draw`` takes that."""
    step = max(1, -(-(stop - start) // _RAMP_STEPS))
    return np.array([count - start, lanes, step, -(-(stop - start) // step)], np.int64)


@kernel
def draw(
    ends: Ints,
    progress: Ints,
    credits: Ints,
    costs: Ints,
    heads: Ints,
    tails: Ints,
    out: Ints,
    budget: int,
) -> tuple[int, int, int]:
    """Fill ``out`` with sources, until ``budget`` is spent or a source has no cost at hand.

    Those of source ``s`` are ``costs[heads[s]:tails[s]]``. ``ends`` has the weights at the phase's
    start and at its end. Returns the draws, what they cost, and the source that has run out, or -1.
    """
    first, last, weights = ends[0], ends[1], ends[0].copy()
    done, lanes, step, steps = progress[0], progress[1], progress[2], progress[3]
    moves, total, spent = (first != last).any(), weights.sum(), 0
    for drawn in range(len(out)):
        if spent >= budget:
            return drawn, spent, -1
        if moves:
            gone, total = (done + spent * lanes) // step, 0
            for source in range(len(weights)):
                # Rounded up, so that a source is drawn for as long as its share is above 0.
                weights[source] = -(
                    -(first[source] * (steps - gone) + last[source] * gone) // steps
                )
                total += weights[source]
        chosen = -1
        for source in range(len(weights)):
            if weights[source] and (chosen < 0 or credits[source] > credits[chosen]):
                chosen = source
        if heads[chosen] == tails[chosen]:
            return drawn, spent, chosen
        cost = costs[heads[chosen]]
        for source in range(len(weights)):
            credits[source] += weights[source] * cost
        credits[chosen] -= total * cost
        heads[chosen] += 1
        out[drawn] = chosen
        spent += cost
    return len(out), spent, -1


def shuffle_in_groups(sources: Ints, phases: Ints, key: int) -> Ints:
    """Shuffle draws within small groups, so that no rank always meets one source.

    No draw leaves its phase of a schedule.
    """
    noise = (words(key, len(sources)) >> 40).astype(np.int64)
    groups = np.arange(len(sources)) // _GROUP + phases
    return sources[np.argsort((groups << 24) + noise, kind="stable")]
