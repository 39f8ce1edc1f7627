"""Cutting each split down to as many rows as a report has time to look at, and auditing those."""

import contextlib
import math
import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.api.dataset import Dataset, Stream
from packhorse.auditing.audit import audit_splits
from packhorse.auditing.findings import Audit
from packhorse.auditing.splits import Split, mark_evaluated, named_splits
from packhorse.errors import PipelineError
from packhorse.messages import count, show
from packhorse.pipeline import Pipeline
from packhorse.plan.keys import words
from packhorse.sources.base import Source
from packhorse.sources.randomness import seeded
from packhorse.sources.runs import read_in_runs
from packhorse.sources.selected import Selected
from packhorse.sources.sequences import has_lengths, sequences_of
from packhorse.sources.visit import Visit
from packhorse.streams.build import flow_in
from packhorse.util.arrays import Ints, size_of

_PROBE_SECONDS, _PROBE_BYTES = 0.25, 16 << 20
_ROWS_A_SECOND, _BYTES_A_SECOND, _PIXEL_BYTES_A_SECOND = 100_000, 20e6, 200e6
"""What an audit gets through, where reading costs nothing."""
_LEAST_ROWS = 4
_CROSS_SPLIT_CHECKS = (
    "leaks",
    "contained-leaks",
    "near-leaks",
    "group-leaks",
    "absent-classes",
    "class-shift",
)
"""The checks that compare one split with others."""
_LONGEST, _WINDOW = 1 << 24, 2048


@dataclass(frozen=True, eq=False)
class SplitPart:
    """The part of one split that a report looks at.

    ``data`` is what the user gave, and ``split`` has the rows of it that are looked at.

    ``rate`` is the number of rows that can be read in a second. Where the rows of the ``given``
    pipeline are too long to be read, ``data`` has windows of them.
    """

    data: Dataset | Stream
    split: Split
    rate: float
    given: Pipeline

    @property
    def name(self) -> str:
        """The name of the split."""
        return self.split.name

    @property
    def pipeline(self) -> Pipeline:
        """The pipeline of ``data``."""
        return self.data._pipeline

    @property
    def streamed(self) -> bool:
        """Whether the split is a Stream."""
        return isinstance(self.data, Stream)

    @property
    def sampled(self) -> str | None:
        """A phrase that says which rows are looked at, or None if they are all."""
        total = None if self.streamed else len(self.pipeline.source)
        if self.given is not self.pipeline:
            return f"{len(self.split):,} of its {count(total or 0, 'window')} of {_WINDOW:,} tokens"
        if not self.split.is_partial or total is None:
            return self.split.sampled
        how = (
            "from all over it"
            if self.pipeline.source.blocks.bounds is None
            else "in evenly spaced runs"
        )
        return f"{len(self.split):,} of its {count(total, 'row')}, {how}"

    @property
    def size(self) -> str:
        """The whole split's number of rows as text, as far as it is known."""
        if self.streamed:
            return f"{len(self.split):,}" + " or more" * bool(self.sampled)
        return f"{len(self.given.source):,}"

    def position_of(self, row: int) -> int:
        """Return where a row of the whole split stands among those that are looked at."""
        chosen = self.split.chosen
        return row if chosen is None else int(np.searchsorted(chosen, row))

    @cached_property
    def rows(self) -> Dataset:
        """The rows that are looked at, with no order and no shape."""
        return Dataset(Pipeline(self.split.source))


def parts_of(
    data: Any, sample: int, seconds: float | None, sift: bool
) -> tuple[list[SplitPart], int]:
    """Cut the splits down to what an audit reads in ``seconds``. Return a stream's most rows too."""
    given = named_splits(data)
    share = math.inf if seconds is None else seconds / len(given)
    named = {name: _windows_if_huge(each) for name, each in given.items()}
    looked_at, rates = [], []
    for name, each in named.items():
        pipeline, chosen = each._pipeline, None
        if isinstance(each, Stream):
            rate, pace = _rates_of_stream(each)
            # It is read for its rows, and for each of up to two orders.
            sample = min(sample, max(16, _round_rows(share * pace / 3, sample)))
        else:
            rate, pace = _rates(pipeline.source if sift else Split(name, each, sample).source)
            total = len(pipeline.source)
            if (most := _round_rows(share * pace, total)) < total:
                chosen = _spread_rows(pipeline.source, most)
                each = Dataset(replace(pipeline, source=Selected(pipeline.source, chosen)))
        looked_at.append((name, each, chosen))
        rates.append(rate)
    splits = mark_evaluated(
        [Split(name, each, sample, rows, sift) for name, each, rows in looked_at]
    )
    pipelines = [each._pipeline for each in given.values()]
    return list(map(SplitPart, named.values(), splits, rates, pipelines)), sample


def _windows_if_huge(data: Any) -> Any:
    """Cut the data into windows if a row is as long as a file of ids with no marks in it."""
    source, order = data._pipeline.source, data._pipeline.order
    if (
        isinstance(data, Stream)
        or source.info.user_code
        or not has_lengths(source)
        or not len(source)
    ):
        return data
    if sequences_of(source).lengths(np.arange(min(len(source), 64))).max() <= _LONGEST:
        return data
    windows = Dataset(Pipeline(source, split=data._pipeline.split)).windows(_WINDOW, labels=True)
    return windows.shuffle(order.seed) if order.shuffled else windows


def _round_rows(rows: float, total: int) -> int:
    """Return all rows or a power of two, so that the clock seldom changes the sample."""
    return total if rows >= total else 1 << (max(_LEAST_ROWS, int(rows)).bit_length() - 1)


def _rates(source: Source) -> tuple[float, float]:
    """Measure how many rows are read in a second, and estimate how many are audited."""

    def probe(rows: Ints, visit: Visit) -> tuple[int, float]:
        began, nbytes = time.perf_counter(), 0
        with contextlib.suppress(Exception):  # The audit meets the fault too, and tells of it.
            nbytes = seeded(0, lambda: source.arrow.table(rows, visit)).nbytes
        return nbytes, time.perf_counter() - began

    done, nbytes, spent, most = 0, 0, 0.0, source.info.max_read_rows
    runs = read_in_runs(source, probe, size=1, next_size=lambda rows, _: min(2 * len(rows), most))
    for rows, (run_bytes, seconds) in runs:
        spent += seconds * (done > 0)  # The first read loads what it needs.
        done, nbytes = done + len(rows), nbytes + run_bytes
        if spent >= _PROBE_SECONDS or nbytes >= _PROBE_BYTES:
            break
    rate = (done - 1) / spent if spent else _ROWS_A_SECOND
    pixels = source.info.about.images or source.info.about.rates or source.info.max_read_rows < 1000
    by_bytes = (_PIXEL_BYTES_A_SECOND if pixels else _BYTES_A_SECOND) * (done or 1) / (nbytes or 1)
    return rate, min(rate / 2, by_bytes, _ROWS_A_SECOND)


def _rates_of_stream(stream: Stream) -> tuple[float, float]:
    pipeline = stream._pipeline
    flow = flow_in(pipeline)
    if flow is not None and not flow.replayable:
        raise PipelineError(
            "The stream can be read only once, so a report would use it up. Report on "
            "stream.take(n).cache(), or make it with ph.from_generator(function)."
        )
    rows = iter(Stream(Pipeline(pipeline.source)))
    done, nbytes, began, spent = 0, 0, 0.0, 0.0
    try:
        for done, row in enumerate(rows):
            began = began or time.perf_counter()
            spent = time.perf_counter() - began
            nbytes += size_of(row)
            if (done and spent > _PROBE_SECONDS) or nbytes > _PROBE_BYTES:
                break
    except Exception:  # The audit meets the fault too, and tells of it.
        pass
    finally:
        rows.close()  # type: ignore[attr-defined]
    rate = done / spent if done and spent else _ROWS_A_SECOND
    return rate, min(rate, _BYTES_A_SECOND * (done + 1) / (nbytes or 1))


def _spread_rows(source: Source, most: int) -> Ints:
    """Choose rows from all over the source. In blocks they are runs, which open few of them."""
    total, bounds = len(source), source.blocks.bounds
    if bounds is None:
        # One from each equal stretch. A fixed stride would see one class of rows that take turns.
        starts = np.arange(most + 1) * total // most
        return starts[:-1] + (words(0, most) >> 1).astype(np.int64) % np.diff(starts)
    runs = min(most, max(2, most * (len(bounds) - 1) // total))
    starts = np.arange(runs) * total // runs
    return (starts[:, None] + np.arange(most // runs)).ravel()


def audit_of(parts: list[SplitPart], **options: Any) -> Audit:
    """Audit the rows that are looked at, and say so in the findings where those are not all."""
    found = audit_splits([part.split for part in parts], **options)
    cut = {part.name: part for part in parts if part.split.is_partial}
    if not cut:
        return found
    findings = []
    for each in found:
        within = cut[each.split].sampled if each.split in cut else None
        sampled = ", and of those ".join(filter(None, [within, each.sampled])) or None
        if sampled is None and each.check in _CROSS_SPLIT_CHECKS:
            sampled = "; ".join(f"of {show(name)}, {part.sampled}" for name, part in cut.items())
        findings.append(replace(each, sampled=sampled))
    limits = [
        f"Of {show(name)}, only {part.sampled}, were read, so leaks and duplicates among the others "
        "were not looked for. ph.audit and `packhorse audit` read every row."
        for name, part in cut.items()
    ]
    leaks = found.leaks, found.near_leaks, found.group_leaks
    return Audit(findings, found.splits, [*limits, *found.limits], *leaks, found.unreadable)
