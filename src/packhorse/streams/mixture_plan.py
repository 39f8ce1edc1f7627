"""A mixture's plan: the table of what each stage of a run will draw from each source."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

from packhorse.errors import DataError, PipelineError
from packhorse.messages import listing, printable, show
from packhorse.plan import forecast
from packhorse.plan.mix import SourceTotal
from packhorse.streams.budget import epoch_length
from packhorse.streams.mixture import MixtureFlow
from packhorse.streams.sizes import KeptTokens, SourceSize, size_of


@dataclass(frozen=True)
class MixtureStage:
    """What a mixture draws between two counts, whose weights are fixed or, in a ``ramp``, move."""

    start: int
    stop: int
    ramp: bool
    sources: dict[str, SourceTotal]


@dataclass(frozen=True, repr=False)
class MixturePlan:
    """What a mixture will draw from each source, in each stage and in all. It shows as a table.

    Attributes:
        by: Whether counts and shares are of rows or of tokens.
        stages: Each has its `start` and `stop`, whether it is a `ramp`, and its own `sources`.
        sources: A `ph.SourceTotal` for each name.
    """

    by: str
    stages: list[MixtureStage]
    sources: dict[str, SourceTotal]

    def to_dict(self) -> dict[str, Any]:
        """Return the figures as plain values."""
        return asdict(self)

    def _table(self) -> list[list[str]]:
        parts = [
            (f"{each.start:,} to {each.stop:,}" + ", ramp" * each.ramp, each.sources)
            for each in self.stages
        ]
        parts += [("in all", self.sources)] * (len(parts) > 1)
        with_tokens = any(each.tokens is not None for each in self.sources.values())
        units = ["rows"] * (self.by == "rows") + ["tokens"] * with_tokens
        lines = [["stage", "source", *units, "share", "epochs"]]
        for title, sources in parts:
            for number, (name, each) in enumerate(sources.items()):
                counts = ["?" if (n := getattr(each, unit)) is None else f"{n:,}" for unit in units]
                epochs = "?" if each.epochs is None else f"{each.epochs:,.2f}"
                lines.append([title * (not number), name, *counts, f"{each.share:.1%}", epochs])
        return lines

    def __repr__(self) -> str:
        lines = [list(map(printable, line)) for line in self._table()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if column < 2 else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(line, widths, strict=True))
            )
            for line in lines
        )

    def _repr_html_(self) -> str:
        from packhorse.display import markup
        from packhorse.display.frame import render_frame

        header, *lines = self._table()
        return render_frame("Plan", f"of a mixture by {self.by}", markup.table(header, lines))


def plan_of(
    mixture: MixtureFlow, kept: KeptTokens, tokens: int | None, rows: int | None
) -> MixturePlan:
    """Forecast a run of so many tokens, or of so many rows, or else an epoch of the mixture."""
    sizes = {name: size_of(name, flow, kept) for name, flow in mixture.flows.items()}
    asked, other = (tokens, rows) if mixture.by_tokens else (rows, tokens)
    if other is not None:
        asked = _converted(mixture, sizes, other)
    if (length := asked or epoch_length(mixture, kept)) is None:
        raise PipelineError(
            f"It is not known where stop={show(mixture.stop)} ends this mixture. Say how long the "
            f"run is, as in .plan({mixture.unit}=10**9)."
        )

    if not length:
        empty = [
            name for name, size in sizes.items() if size and not (size.rows and size.tokens != 0)
        ]
        raise DataError(
            f"The mixture ends before it begins, as nothing can be drawn from {listing(empty)}."
        )

    def totals(drawn: forecast.Amounts, whole: int) -> dict[str, SourceTotal]:
        return {k: _total(drawn[k], whole, size, mixture.by_tokens) for k, size in sizes.items()}

    stages = [
        MixtureStage(start, stop, ramp, totals(drawn, stop - start))
        for start, stop, ramp, drawn in forecast.stages(mixture.phases, 0, length)
    ]
    return MixturePlan(
        mixture.unit, stages, totals(forecast.amounts(mixture.phases, 0, length), length)
    )


def _total(amount: Fraction, whole: int, size: SourceSize | None, by_tokens: bool) -> SourceTotal:
    """Return all that follows from the rows or tokens that are drawn of one source."""
    share = float(amount / whole)
    if size is None or not (one_epoch := size.tokens if by_tokens else size.rows):
        rows, tokens = (None, round(amount)) if by_tokens else (round(amount), None)
        return SourceTotal(rows, tokens, share, None)
    epochs = Fraction(amount, one_epoch)
    tokens = None if size.tokens is None else round(epochs * size.tokens)
    return SourceTotal(round(epochs * size.kept_rows), tokens, share, float(epochs))


def _converted(mixture: MixtureFlow, sizes: Mapping[str, SourceSize | None], wanted: int) -> int:
    """Return the count at which a mixture by rows has given so many tokens, or the other way round."""
    other = "rows" if mixture.by_tokens else "tokens"
    rates = {
        name: Fraction(size.kept_rows, size.tokens)
        if mixture.by_tokens
        else Fraction(size.tokens, size.rows)
        for name, size in sizes.items()
        if size is not None and size.tokens
    }
    if unknown := [name for name in sizes if name not in rates]:
        raise PipelineError(
            f"The mixture counts {mixture.unit}, and how many {other} those make is not known for "
            f"{listing(unknown)}. Write .plan({mixture.unit}=), or tokenize and .cache() each source."
        )

    def reached(count: int) -> bool:
        drawn = forecast.amounts(mixture.phases, 0, count)
        return sum(drawn[name] * rate for name, rate in rates.items()) >= wanted

    return forecast.first_count(reached)
