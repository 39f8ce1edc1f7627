"""What a lane of a mixture has given of each source, which goes along with its cursor."""

from dataclasses import dataclass, field, replace
from typing import Any

from packhorse.pipeline import Pipeline
from packhorse.plan.plan import Plan
from packhorse.sources.sequences import has_lengths
from packhorse.streams.base import Flow
from packhorse.streams.mixture import MixtureFlow
from packhorse.streams.rows import StreamRows
from packhorse.streams.sizes import dataset_in
from packhorse.streams.tallies import Counts, added, counts_in


@dataclass(frozen=True)
class LaneTally:
    """The rows and tokens of each source in some planned units of a lane's epoch.

    Only the state of a run with a budget or a change keeps it. After any other, it counts from
    the position ``since``, from which ``earlier`` had been handed over when that state was saved.
    """

    counts: Counts = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    """The lane's rows or tokens of each source that it has been through."""
    since: Any = None
    earlier: Counts = field(default_factory=dict)

    def plus(self, counts: Counts, sign: int = 1) -> "LaneTally":
        """Return the tally with some more counts, or with a ``sign`` of -1, without them."""
        return replace(self, counts=added(self.counts, counts, sign))


class SourceCounter:
    """Counts what the plans of a pipeline over a mixture have of each source."""

    def __init__(self, pipeline: Pipeline, mixture: MixtureFlow) -> None:
        self.mixture, self._names = mixture, list(mixture.flows)
        datasets = filter(None, map(dataset_in, mixture.flows.values()))
        # Lengths may also come from a stage after the mixture, such as a tokenizer.
        staged = pipeline.source.info.vocabulary.size is not None
        may_have_lengths = staged or all(has_lengths(each.source) for each in datasets)
        self._measures = mixture.by_tokens or (may_have_lengths and not pipeline.user_code)

    @classmethod
    def of(cls, pipeline: Pipeline, flow: Flow) -> "SourceCounter | None":
        """Return the counter of a pipeline, or None if its rows are not from a mixture."""
        return cls(pipeline, flow.bottom) if isinstance(flow.bottom, MixtureFlow) else None

    def __call__(
        self, rows: StreamRows, plan: Plan, start: int = 0, stop: int | None = None
    ) -> Counts:
        """Count the entries of a plan between two places in its ``rows``."""
        if start or stop is not None:
            plan = plan.entries(start, stop)
        return counts_in(rows, plan, self._names, self._measures)
