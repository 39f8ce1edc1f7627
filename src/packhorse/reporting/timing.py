"""The report's section on where a loader's time goes."""

import time
from dataclasses import dataclass, replace
from typing import Any

from packhorse.display.markup import table
from packhorse.errors import DataError, PipelineError
from packhorse.loader.loader import Loader
from packhorse.loader.stats import Stats
from packhorse.loader.view import Loadable
from packhorse.messages import count, show
from packhorse.reporting.elements import bar, note, scrolling, sentence
from packhorse.reporting.parts import SplitPart
from packhorse.workers.runner import WorkerSettings

_MOST_BATCHES = 2000
_TOTALS = ("batches", "rows", "tokens", "wait_seconds", "step_seconds")
_LOSSES = ("dropped_rows", "truncated_rows", "empty_rows", "skipped_rows", "fillers")


@dataclass(frozen=True)
class _Timing:
    """A loader's stats. ``first`` is the wait for the first batch, if the report made the run."""

    stats: Stats
    caption: str
    first: float | None = None


def render_timing(part: SplitPart, batch_size: int, loader: Any, seconds: float) -> str:
    """Render the stats of the user's loader if it has run, and else those of a short run."""
    if loader is not None and (stats := loader.stats()).batches:
        return _render(_Timing(stats, "This is your loader, with all that it has handed over."))
    if not seconds:
        return note("No loader was run.")
    try:
        return _render(_trial_run(part, batch_size, loader, seconds))
    except Exception as error:
        if not (part.split.unreadable or isinstance(error, DataError | PipelineError)):
            raise
        return f'<p class="failure">A loader stops with an error: {sentence(str(error))}</p>'


def _trial_run(part: SplitPart, batch_size: int, loader: Any, seconds: float) -> _Timing:
    """Time a short run of the user's pipeline, with batches added if it has none."""
    settings, data, name = WorkerSettings(), part.data, show(part.name)
    if isinstance(loader, Loader):
        caption = "Your loader has not run yet, so this is another with its pipeline and workers."
        return _time_loader(Loadable(loader._pipeline), loader._options.settings, seconds, caption)
    if part.pipeline.size is not None:
        return _time_loader(data, settings, seconds, f"This is a run over {name}, as it was given.")
    try:
        caption = f"This is a run over {name}, with .batch({batch_size}) added."
        return _time_loader(data.batch(batch_size), settings, seconds, caption)
    except (DataError, PipelineError) as error:
        caption = (
            f"Each batch here is a single row of {name}, since .batch({batch_size}) fails: {error}"
        )
        return _time_loader(data, settings, seconds, caption)


def _time_loader(data: Loadable, settings: WorkerSettings, seconds: float, caption: str) -> _Timing:
    options = {
        name: getattr(settings, name) for name in ("workers", "executor", "prefetch", "timeout")
    }
    # With an epoch given, the user's own loader is not later taken for a replay of this one.
    with Loader(data, rank=0, world_size=1, epoch=0, tensors="numpy", **options) as loader:
        start, deadline = None, 0.0
        for _ in loader.take(_MOST_BATCHES):
            if start is None:
                start, deadline = loader.stats(), time.monotonic() + seconds
            elif time.monotonic() > deadline:
                break
        end = loader.stats()
    assert start is not None
    # The first batch pays for starting, which would hide what the others cost.
    stages = {name: spent - start.stages.get(name, 0) for name, spent in end.stages.items()}
    totals = {name: getattr(end, name) - getattr(start, name) for name in _TOTALS}
    stages = dict(sorted(stages.items(), key=lambda stage: -stage[1]))
    caption += (
        " The rows have just been read, so a disk or a network may be slower than this shows."
    )
    return _Timing(replace(end, stages=stages, **totals), caption, start.wait_seconds)


def _seconds(value: float) -> str:
    return f"{value:,.2f} s" if value >= 1 else f"{1000 * value:,.{2 if value < 0.01 else 0}f} ms"


def _render(timing: _Timing) -> str:
    stats, facts = timing.stats, dict[str, str]()
    if timing.first is None:
        advice = stats.advice
        facts["waiting for data"] = f"{_seconds(stats.wait_seconds)} ({stats.waiting:.1%})"
        facts["in the training step"] = _seconds(stats.step_seconds)
    else:
        each = _seconds(stats.wait_seconds / stats.batches)
        advice = (
            f"With no model in the loop, a batch takes {each}. A training step that takes longer "
            "than that need not wait for data, if the loader has workers."
        )
        facts["first batch"] = _seconds(timing.first)
    spent = stats.wait_seconds + stats.step_seconds or 1.0
    for name in ("batches", "rows", "tokens"):
        if size := getattr(stats, name):
            facts[name] = f"{size:,} in {_seconds(spent)}: {size / spent:,.0f} a second"
    facts |= {"padding": f"{stats.padding:.1%}"} if stats.tokens else {}
    workers = f"{stats.workers} {stats.executor}" if stats.workers else stats.executor
    facts["executor"] = f"{workers} ({stats.reason})"
    if stats.decodes:
        facts["decodes"] = (
            f"{count(stats.decodes, 'scan')}, {stats.decodes_per_volume:.2f} times each"
        )
    facts |= {n.replace("_", " "): f"{size:,}" for n in _LOSSES if (size := getattr(stats, n))}
    total = sum(stats.stages.values()) or 1.0
    stages = [
        [name, bar(max(0, each) / total, f"{_seconds(max(0, each))} ({max(0, each) / total:.0%})")]
        for name, each in stats.stages.items()
    ]
    header = ["Stage", "Time, over all workers"]
    return (
        f"<p>{sentence(advice)}</p>{note(timing.caption)}"
        f'<div class="panels">{scrolling(table(header, stages), "stages") if stages else ""}'
        f"{scrolling(table([], facts.items()), 'pairs')}</div>"
    )
