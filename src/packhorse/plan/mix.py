"""Which source each draw of a mixture comes from.

Every draw gives each source credit in proportion to its weight, and costs the source that is drawn
all of that. The one with the most credit is next, so no share is ever off by more than a few draws.
"""

from collections.abc import Mapping

import numpy as np

from packhorse.plan.keys import words
from packhorse.util.arrays import Ints
from packhorse.util.jit import kernel

_SCALE = 1 << 24
_GROUP = 16


def whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """Return weights as whole numbers in the same proportions.

    >>> whole_weights({"a": 3, "b": 1.5, "c": 0})
    {'a': 16777216, 'b': 8388608, 'c': 0}
    """
    top = max(weights.values())
    return {
        name: max(round(value / top * _SCALE), int(value > 0)) for name, value in weights.items()
    }


@kernel
def draw(
    weights: Ints, credits: Ints, costs: Ints, heads: Ints, ends: Ints, out: Ints, budget: int
) -> tuple[int, int, int]:
    """Fill ``out`` with sources, until ``budget`` is spent or a source has no cost at hand.

    Those of source ``s`` are ``costs[heads[s]:ends[s]]``. Returns the draws, what they cost, and the
    source that has run out, or -1.
    """
    total, spent = weights.sum(), 0
    for drawn in range(len(out)):
        chosen = -1
        for source in range(len(weights)):
            if weights[source] and (chosen < 0 or credits[source] > credits[chosen]):
                chosen = source
        if spent >= budget:
            return drawn, spent, -1
        if heads[chosen] == ends[chosen]:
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
