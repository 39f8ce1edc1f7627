"""The Plan: which spans of which rows make each unit. A unit is a row, a pack or a bucket."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import Self, cast

import numpy as np

from packhorse.util.arrays import Array, Ints, offsets_of


@dataclass(slots=True)
class Plan:
    """A run of units that are whole rows. Its arrays are never written to.

    ``draws`` holds each row's position in the epoch's order, which names that visit of the row.
    """

    rows: Ints
    draws: Ints

    def __len__(self) -> int:
        return len(self.rows)

    def cut(self, start: int, stop: int) -> Self:
        """Return the units ``start .. stop``, as views."""
        return cast(Self, next(self.cuts(np.array([start]), np.array([stop]))))

    def cuts(self, starts: Ints, stops: Ints) -> Iterator["Plan"]:
        """Return the units between each start and stop, at less than the cost of a call for each."""
        return map(Plan, *_views(starts, stops, self.rows, self.draws))

    def only(self, kept: Array) -> "Plan":
        """Return the plan with only the entries of ``rows`` that a mask keeps."""
        return Plan(self.rows[kept], self.draws[kept])

    def entries(self, start: int, stop: int | None) -> "Plan":
        """Return a run of the entries of ``rows``, with no regard to the units that they are in."""
        return Plan(self.rows[start:stop], self.draws[start:stop])

    def repeated(self, times: int) -> "Plan":
        """Return the rows with each so many times in a run. The copies are one visit of their row."""
        return Plan(self.rows.repeat(times), self.draws.repeat(times))

    def without(self, draws: Iterable[int]) -> "Plan":
        """Return the plan with the given draws left out."""
        return self.only(~np.isin(self.draws, list(draws)))

    def spans_before(self, units: Ints) -> Ints:
        """Return how many entries of ``rows`` come before each of the given units."""
        return units

    @classmethod
    def join(cls, plans: Sequence["Plan"]) -> "Plan":
        """Join plans end to end."""
        return Plan(_join_field(plans, "rows"), _join_field(plans, "draws"))


@dataclass(slots=True)
class PackPlan(Plan):
    """A run of packs. Span ``i`` is ``lengths[i]`` tokens of ``rows[i]``, from ``starts[i]``.

    Pack ``p`` holds the spans from ``bounds[p] - bounds[0]`` up to ``bounds[p + 1] - bounds[0]``.
    """

    starts: Ints
    lengths: Ints
    bounds: Ints

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def cuts(self, starts: Ints, stops: Ints) -> Iterator["PackPlan"]:
        fields = self.rows, self.draws, self.starts, self.lengths
        spans = _views(self.spans_before(starts), self.spans_before(stops), *fields)
        return map(PackPlan, *spans, *_views(starts, stops + 1, self.bounds))

    def entries(self, start: int, stop: int | None) -> "PackPlan":
        spans = (self.rows, self.draws, self.starts, self.lengths)
        rows, draws, starts, lengths = (field[start:stop] for field in spans)
        return PackPlan(rows, draws, starts, lengths, np.array([0, len(rows)]))

    def only(self, kept: Array) -> "PackPlan":
        bounds = np.unique(offsets_of(kept)[self.bounds - self.bounds[0]])
        spans = (self.rows, self.draws, self.starts, self.lengths)
        rows, draws, starts, lengths = (field[kept] for field in spans)
        return PackPlan(rows, draws, starts, lengths, bounds)

    def spans_before(self, units: Ints) -> Ints:
        return self.bounds[units] - self.bounds[:1]

    @classmethod
    def join(cls, plans: Sequence[Plan]) -> "PackPlan":
        return PackPlan(
            _join_field(plans, "rows"),
            _join_field(plans, "draws"),
            _join_field(plans, "starts"),
            _join_field(plans, "lengths"),
            _join_bounds(plans),
        )


@dataclass(slots=True)
class BucketPlan(Plan):
    """A run of buckets: batches of whole rows, which levelling may split.

    Bucket ``b`` holds the rows from ``bounds[b] - bounds[0]`` up to ``bounds[b + 1] - bounds[0]``.
    """

    bounds: Ints

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def cuts(self, starts: Ints, stops: Ints) -> Iterator["BucketPlan"]:
        rows = _views(self.spans_before(starts), self.spans_before(stops), self.rows, self.draws)
        return map(BucketPlan, *rows, *_views(starts, stops + 1, self.bounds))

    def after(self, rows: int) -> "BucketPlan":
        """Return the plan without some first rows of its first bucket."""
        bounds = np.append(self.bounds[0] + rows, self.bounds[1:])
        return BucketPlan(self.rows[rows:], self.draws[rows:], bounds)

    def spans_before(self, units: Ints) -> Ints:
        return self.bounds[units] - self.bounds[:1]

    @classmethod
    def join(cls, plans: Sequence[Plan]) -> "BucketPlan":
        return BucketPlan(
            _join_field(plans, "rows"), _join_field(plans, "draws"), _join_bounds(plans)
        )


def _views(starts: Ints, stops: Ints, *arrays: Ints) -> list[Iterator[Ints]]:
    """Return each array's views between the bounds. A list of slices would set off the collector."""
    slices = tee(map(slice, starts.tolist(), stops.tolist()), len(arrays))
    return [map(array.__getitem__, cuts) for array, cuts in zip(arrays, slices, strict=True)]


def _join_bounds(plans: Sequence[Plan]) -> Ints:
    sizes = [np.diff(plan.bounds) for plan in plans if isinstance(plan, PackPlan | BucketPlan)]
    return offsets_of(np.concatenate(sizes))


def _join_field(plans: Sequence[Plan], field: str) -> Ints:
    return np.concatenate([getattr(plan, field) for plan in plans])
