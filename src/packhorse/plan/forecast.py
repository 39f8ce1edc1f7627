"""What a schedule of weights will draw from each source, by arithmetic alone."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction

from packhorse.plan.mix import Phases, weights_at_ends

Amounts = dict[str, Fraction]
"""So many rows or tokens of each source."""
FAR = 2**62
"""More rows or tokens than any run draws."""


def stages(phases: Phases, start: int, stop: int) -> Iterator[tuple[int, int, bool, Amounts]]:
    """Yield the part of each phase between two counts: its bounds, if it is a ramp, and its draws.

    >>> ramp = [(0, {"a": [1, 0], "b": [0, 1]}), (80, {"a": 0, "b": 1})]
    >>> [(stop, int(drawn["b"])) for _, stop, _, drawn in stages(ramp, 40, 100)]
    [(80, 30), (100, 20)]
    """
    ends = [*(at for at, _ in phases[1:]), FAR]
    for (begin, weights), end in zip(phases, ends, strict=True):
        low, high = max(begin, start), min(end, stop)
        if low < high:
            first, last = weights_at_ends(weights, weights)
            along = Fraction(low + high - 2 * begin, 2 * (end - begin))
            mean = [a + (b - a) * along for a, b in zip(first, last, strict=True)]
            scale = (high - low) / sum(mean, Fraction())
            drawn = {name: each * scale for name, each in zip(weights, mean, strict=True)}
            yield low, high, first != last, drawn


def amounts(phases: Phases, start: int, stop: int) -> Amounts:
    """Return how much of each source is drawn between two counts. One that is absent gives 0."""
    total: Counter[str] = Counter()
    for *_, drawn in stages(phases, start, stop):
        total.update(drawn)
    return total  # type: ignore[return-value]


def first_count(reached: Callable[[int], bool], start: int = 0, stop: int = FAR) -> int:
    """Return the first count at which something holds that holds from then on, or else ``stop``."""
    return start + bisect_left(range(start, stop), True, key=reached)


def end_of(phases: Phases, sizes: Mapping[str, int], rule: str) -> int:
    """Return the count at which the ``"first"`` source has run out, or ``"all"`` that are drawn have.

    >>> [end_of([(0, {"a": 1, "b": 1})], {"a": 5, "b": 9}, rule) for rule in ("first", "all")]
    [10, 18]
    """
    for low, high, _, drawn in stages(phases, 0, FAR):
        names = [name for name, amount in drawn.items() if amount]

        def ended(count: int, names: list[str] = names) -> bool:
            so_far = amounts(phases, 0, count)
            return (any if rule == "first" else all)(so_far[name] >= sizes[name] for name in names)

        if (end := first_count(ended, low, high + 1)) <= high:
            return end
    return FAR
