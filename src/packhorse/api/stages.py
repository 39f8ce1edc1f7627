"""Checking the ``schedule=`` of ``batch``, by which the size and the length change in a run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from packhorse.api.chain import LONGEST
from packhorse.errors import PipelineError
from packhorse.loader.changes.variants import resized
from packhorse.messages import show
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Batcher, Packer
from packhorse.plan.sample import Sample
from packhorse.sources.documents import check_documents
from packhorse.streams.budget import check_repeats
from packhorse.streams.build import flow_in
from packhorse.streams.mixture import MixtureFlow
from packhorse.streams.sizes import kept_tokens_of
from packhorse.util import checks

_MOST_STAGES = 64


def with_stages(pipeline: Pipeline, schedule: Any) -> Pipeline:
    """Return a batched pipeline with the stages of a schedule. Each keeps what it does not name."""
    if not isinstance(schedule, Mapping) or len(schedule) > _MOST_STAGES:
        raise PipelineError(
            f"schedule must be a dict of up to {_MOST_STAGES} counts, as in "
            f'{{10**9: {{"length": 8192, "size": 2}}}}, found {show(schedule)}.'
        )
    plain = type(pipeline.batcher) in (Batcher, Packer) and pipeline.copies == 1
    if not plain or pipeline.source.blocks.opener is not None:
        raise PipelineError(
            "schedule= is for batches of rows, packs or windows, and not for unique=, .repeat_each(), "
            "slices or patches. Leave it out."
        )
    stages, stage = [], pipeline
    given = {checks.amount("A count in schedule", at): each for at, each in schedule.items()}
    for count, change in sorted(given.items()):
        change = change if isinstance(change, Mapping) else {"size": change}
        for name in change:
            checks.one_of("Each key of a stage", name, ("length", "size"))
        size = checks.whole("size", change.get("size", stage.size), most=LONGEST)
        length = _checked_length(pipeline, change["length"]) if "length" in change else None
        stage = resized(stage, length, size)
        checks.whole("size times the length", size * (stage.length or 1), most=LONGEST)
        _check_overflow(stage, pipeline)
        stages.append((count, stage.length, size))
    return replace(pipeline, stages=tuple(stages))


def _checked_length(pipeline: Pipeline, length: Any) -> int:
    if pipeline.length is None or isinstance(pipeline.order, Sample):
        raise PipelineError(
            "A schedule of the length needs .pack() or .windows(), and rows that .sample() does not "
            'draw. Leave out "length".'
        )
    checked = checks.whole("length", length, most=LONGEST)
    if isinstance(packer := pipeline.batcher, Packer) and checked % (packer.align or 1):
        raise PipelineError(
            f"A length must be a multiple of align={packer.align}, found {checked:,}."
        )
    return checked


def _check_overflow(stage: Pipeline, first: Pipeline) -> None:
    """Make the checks of the documents again for packs that are shorter than the first."""
    packer = stage.batcher
    if not isinstance(packer, Packer) or packer.length >= (first.length or 0):
        return
    if (flow := flow_in(stage)) is not None:
        if isinstance(flow.bottom, MixtureFlow):
            check_repeats(flow.bottom, kept_tokens_of(stage))
        return
    if stage.limits is not None:
        stage.limits.check(stage.source)
    elif packer.overflow == "error":
        check_documents(
            stage.source, packer.length, stage.collator.packed_columns + stage.collator.kept
        )


def keeps_other_tokens(pipeline: Pipeline) -> bool:
    """Return whether the stages of a mixture's packs differ in the tokens that they keep."""
    if not pipeline.packed or {length for _, length, _ in pipeline.stages} <= {pipeline.length}:
        return False
    long = np.array([LONGEST + 1])
    return any(
        pipeline.packed_tokens(name, long) < long for name in pipeline.source.info.source_names
    )
