"""A mixture's budget: where its epoch ends, and whether that repeats a source too often."""

import math
from collections.abc import Mapping
from fractions import Fraction

from packhorse.errors import PipelineError
from packhorse.messages import listing, show
from packhorse.plan import forecast
from packhorse.streams.base import Flow, FlowOperator
from packhorse.streams.mixture import MixtureFlow
from packhorse.streams.operators import RepeatFlow
from packhorse.streams.sizes import KeptTokens, is_measurable, size_of

_ROUNDING = Fraction(100_001, 100_000)
"""Weights are rounded to whole numbers, which must not tip a budget that just fits."""


def unit_error(stop: object) -> PipelineError:
    """Return the error for a budget over tokens that does not say what it counts."""
    return PipelineError(
        f'stop={stop:_} could be of rows or of tokens. Pass by="tokens" to ph.mix(), with each '
        'source tokenized before it is mixed, or by="rows". The weights are shares of the same.'
    )


def measured_sizes(mixture: MixtureFlow, names: list[str], kept: KeptTokens) -> dict[str, int]:
    """Return the sizes that are known of some sources, in what the mixture counts."""
    by_tokens, sizes = mixture.by_tokens, {}
    for name in names:
        flow = mixture.flows[name]
        if is_measurable(flow, by_tokens) and (size := size_of(name, flow, kept)) is not None:
            sizes[name] = (size.tokens or 0) if by_tokens else size.rows
    return sizes


def epoch_length(mixture: MixtureFlow, kept: KeptTokens) -> int | None:
    """Return how much an epoch of a mixture will draw, or None if that is not known."""
    if isinstance(mixture.stop, int):
        return mixture.stop
    if mixture.endless:
        return None
    sizes = measured_sizes(mixture, list(mixture.flows), kept)
    if len(sizes) < len(mixture.flows):
        return None
    return forecast.end_of(mixture.phases, sizes, mixture.stop)


def check_limits(mixture: MixtureFlow) -> None:
    """Refuse a ``max_epochs`` that could not be kept."""
    for name, most in mixture.max_epochs.items():
        if _repeats(mixture.flows[name]):
            raise PipelineError(
                f"The source {show(name)} repeats its rows itself, so max_epochs can't count its "
                "epochs. Mix the data without that, as ph.mix begins a source again when it runs "
                "out; or leave the source out of max_epochs."
            )
        if most < 1 and not is_measurable(mixture.flows[name], mixture.by_tokens):
            raise PipelineError(
                f"The size of {show(name)} is known only once it has been read, which is too late "
                f"for max_epochs={most:g}. Give it at least 1, or .cache() the source."
            )


def _repeats(flow: Flow) -> bool:
    while isinstance(flow, FlowOperator) and not isinstance(flow, RepeatFlow):
        flow = flow.inner
    if isinstance(flow, MixtureFlow):
        return flow.stop != "first" or any(map(_repeats, flow.flows.values()))
    return isinstance(flow, RepeatFlow)


def check_repeats(
    mixture: MixtureFlow,
    kept: KeptTokens = None,
    so_far: Mapping[str, int] | None = None,
    alone: Mapping[str, float] | None = None,
) -> None:
    """Refuse a budget that would take a source of known size beyond its ``max_epochs``.

    ``so_far`` is what a run has drawn of each source, under whatever weights. ``alone`` has the
    part of its epoch that a source gave before it was mixed.
    """
    if not mixture.max_epochs:
        return
    budget, unit, before = epoch_length(mixture, kept), mixture.unit, so_far or {}
    if budget is None:
        raise PipelineError(
            f"max_epochs= checks a budget, and it is not known where stop={show(mixture.stop)} ends "
            f"this mixture. Give stop= the number of {unit} that the run is to have."
        )
    sizes, start = measured_sizes(mixture, list(mixture.max_epochs), kept), sum(before.values())

    def drawn(name: str, stop: int) -> Fraction:
        earlier = before.get(name, 0) + round((alone or {}).get(name, 0) * sizes[name])
        return earlier + forecast.amounts(mixture.phases, start, stop)[name]

    limits = {name: Fraction(mixture.max_epochs[name]) * n for name, n in sizes.items() if n}
    end = budget - isinstance(mixture.stop, str)  # Where a source runs out has been rounded up.
    over = [name for name, most in limits.items() if drawn(name, end) > most * _ROUNDING]
    over = [name for name in over if drawn(name, budget) > drawn(name, start)]
    if not over:
        return

    def largest_budget(name: str) -> int:
        most = max(limits[name], drawn(name, start))
        return forecast.first_count(lambda stop: drawn(name, stop) > most, start, budget) - 1

    name, *others = sorted(over, key=largest_budget)
    amount, most = drawn(name, budget), mixture.max_epochs[name]
    packed = " that go into packs" * (kept is not None and mixture.by_tokens)
    raise PipelineError(
        f"A run of {budget:,} {unit} would draw {round(amount):,} from {show(name)}, which has "
        f"{sizes[name]:,}{packed}. That is {math.ceil(100 * amount / sizes[name]) / 100:,.2f} epochs, "
        f"and max_epochs allows {most:g}."
        + f" It is also too much for {listing(others)}."
        * bool(others)
        + f" Pass stop={largest_budget(name):_} or less; or lower the weight of {show(name)}, whose "
        f"share of the run is {_percent(amount / budget)} and may be "
        f"{_percent(limits[name] / budget)}; or raise max_epochs."
    )


def _percent(share: Fraction) -> str:
    """Write a share with three digits, rounded down, so that a limit that is shown works."""
    scale = 10 ** (2 - math.floor(math.log10(share)))
    return f"{100 * math.floor(share * scale) / scale:.3g}%"
