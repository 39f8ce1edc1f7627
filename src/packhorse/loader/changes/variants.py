"""A pipeline as it is in another leg of a run: at another length, or as a state describes it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from packhorse.errors import PipelineError, StateError
from packhorse.loader.streams.state import checked_phases
from packhorse.messages import show
from packhorse.passes.row_passes import with_lengths
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Packer
from packhorse.plan.mix import nonzero
from packhorse.plan.order import AppliedShuffle, Order
from packhorse.plan.sample import Sample
from packhorse.sources.base import Source
from packhorse.sources.planned import with_split_length
from packhorse.sources.prefix import Outline, as_outlined
from packhorse.sources.windows import with_shape
from packhorse.streams import build
from packhorse.streams.appended import layers_of, with_bottom
from packhorse.streams.base import Flow, FlowOperator
from packhorse.streams.mixture import SOURCE, WEIGHTS, MixtureFlow
from packhorse.streams.operators import GatherFlow
from packhorse.streams.stages import StagedFlow
from packhorse.streams.windows import with_stream_shape


class Variant(NamedTuple):
    """A pipeline that a state may be from, with the names that ``allow=`` has for the differences."""

    pipeline: Pipeline
    changes: frozenset[str] = frozenset()
    founder: str = ""
    """If the state is of one source that has since been put into a mixture, its name there."""

    def then(self, pipeline: Pipeline | None, change: str) -> "Variant":
        """Return the variant with one more change, unless the pipeline is None or the same."""
        if pipeline is None or pipeline is self.pipeline:
            return self
        return self._replace(pipeline=pipeline, changes=self.changes | {change})


def resized(pipeline: Pipeline, length: int | None, size: int | None) -> Pipeline:
    """Return a pipeline with another length of its packs or windows, and another size of batches."""
    if size is not None and pipeline.size not in (None, size):
        pipeline = replace(pipeline, size=size)
    if length is None or pipeline.length in (None, length):
        return pipeline
    if isinstance(packer := pipeline.batcher, Packer):
        limits = pipeline.limits and replace(pipeline.limits, tokens=length)
        source: Source | None = with_split_length(pipeline.source, length)
        changes: dict[str, Any] = {"batcher": replace(packer, length=length), "limits": limits}
    else:
        assert pipeline.windows is not None
        shape = replace(pipeline.windows, length=length, stride=length)
        reshape = with_stream_shape if pipeline.source.info.streamed else with_shape
        apart = pipeline.windows.stride == pipeline.length and not shape.within_documents
        source, changes = reshape(pipeline.source, shape) if apart else None, {"windows": shape}
    if source is None:
        raise PipelineError(
            "Windows can change their length in an epoch only if they have no stride= or "
            "within_documents=, and nothing chooses among them. Change it between two epochs, by a new "
            "Loader with epoch=."
        )
    collator = pipeline.collator.with_length(length)
    return replace(pipeline, source=source, collator=collator, **changes)


def variants(
    pipeline: Pipeline, then: dict[str, Any], outlines: Mapping[str, Outline], streamed: bool
) -> Iterator[Variant]:
    """Yield what a pipeline may have been, when it had the description ``then`` and some outlines.

    Sources that are gone, and had no weight, are taken out of the description.
    """
    flow = build.flow_in(pipeline)
    mixture = flow.bottom if flow is not None and isinstance(flow.bottom, MixtureFlow) else None
    if flow is None or mixture is None:
        found = [Variant(pipeline)]
    elif WEIGHTS in then:
        found = [_as_mixed(pipeline, flow, mixture, then, outlines)]
    elif "window length" in then and (streamed or pipeline.windows is not None):
        raise StateError(
            "The state is of windows over one source. A Dataset's can go on in a mixture of windows, "
            "as "
            'in ph.mix({"a": a.windows(length), "b": b.windows(length)}).batch(size). For any other '
            "mixture, begin the run with a mixture of that one source, or use packs."
        )
    else:
        alone = ((name, _alone(pipeline, flow, name, then, streamed)) for name in mixture.flows)
        found = [Variant(each, frozenset({"weights"}), name) for name, each in alone if each]
    length, size = then.get("pack length", then.get("window length")), then.get("batch size")
    for each in found:
        if each.pipeline.source.info.streamed != streamed or isinstance(
            each.pipeline.order, Sample
        ):
            continue
        try:
            each = each.then(resized(each.pipeline, _count(length), _count(size)), "length")
        except PipelineError as error:
            raise StateError(f"The state is from windows of {length:,} tokens. {error}") from None
        outline = outlines.get("")
        yield each.then(outline and _as_outlined(each.pipeline, outline), "appended")


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 2**31 else None


def _as_outlined(pipeline: Pipeline, outline: Outline) -> Pipeline | None:
    """Return a pipeline over the data that had an outline, or None unless its own has only grown."""
    if (flow := build.flow_in(pipeline)) is not None:
        prefix = _prefix_of(flow, outline)
        return None if prefix is None else build.with_flow(pipeline, prefix)
    if (source := as_outlined(pipeline.source, outline)) is None:
        return None
    costs = None if pipeline.costs is None else pipeline.costs[: len(source)]
    return replace(pipeline, source=source, costs=costs)


def _prefix_of(flow: Flow, outline: Outline | None) -> Flow | None:
    bottom = flow.bottom.as_outlined(outline) if outline and flow.outlines else None
    return bottom and with_bottom(flow, bottom)


def _as_mixed(
    pipeline: Pipeline,
    flow: Flow,
    mixture: MixtureFlow,
    then: dict[str, Any],
    outlines: Mapping[str, Outline],
) -> Variant:
    """Return a pipeline with its mixture's sources, weights and budget as they were."""
    phases, stop = checked_phases(then[WEIGHTS]), then.get("stop")
    for name in {key.removeprefix(SOURCE) for key in then if key.startswith(SOURCE)}:
        if name in mixture.flows:
            continue
        if any(name in nonzero(weights) for _, weights in phases):
            raise StateError(
                f"The state is from a mixture that also drew from {show(name)}, and which of its rows "
                "were under way is known only with that source. Keep it, with the weight 0. It can be "
                "left out once a state has been saved after some steps under that weight."
            )
        del then[SOURCE + name]
        phases = [(at, {k: v for k, v in weights.items() if k != name}) for at, weights in phases]
        then[WEIGHTS] = [list(phase) for phase in phases]
    flows = {name: each for name, each in mixture.flows.items() if SOURCE + name in then}
    grown = {k: prefix for k in flows if (prefix := _prefix_of(flows[k], outlines.get(k)))}
    if not flows or not (type(stop) is int or stop in ("first", "all", "never")):
        return Variant(pipeline)
    same = (then[WEIGHTS], stop) == (mixture.describe()[WEIGHTS], mixture.stop)
    was = replace(mixture, flows=flows | grown, phases=phases, stop=stop, max_epochs={})
    changes = frozenset(["weights"] * (not same) + ["appended"] * bool(grown))
    return Variant(
        build.with_flow(pipeline, with_bottom(flow, was)) if changes else pipeline, changes
    )


def _alone(
    pipeline: Pipeline, flow: Flow, name: str, then: Mapping[str, Any], streamed: bool
) -> Pipeline | None:
    """Return a mixture's pipeline over just one of its sources, as a stream or as a Dataset."""
    source = flow.mixed_sources[name]
    above = (each for each in layers_of(flow) if isinstance(each, FlowOperator))
    if not all(isinstance(each, StagedFlow | GatherFlow) for each in above):
        return None
    batcher = replace(pipeline.batcher, window=_count(then.get("planning window")) or 1)
    if isinstance(batcher, Packer):
        batcher = replace(batcher, overflow=dict(pipeline.overflows).get(name, batcher.overflow))
    pipeline = replace(pipeline, batcher=batcher, overflows=())
    if streamed:
        order = AppliedShuffle(seed) if type(seed := then.get("seed")) is int else Order()
        return replace(build.with_flow(pipeline, source), order=order)
    dataset = source.bottom.dataset_pipeline
    if dataset is None or not all(isinstance(f, StagedFlow) for f in [*layers_of(source)][:-1]):
        return None
    rows = with_lengths(dataset.source, None) if pipeline.packed else dataset.source
    order = Order() if then.get("order") == "none" else dataset.order
    return replace(pipeline, source=rows, order=order, windows=dataset.windows)
