"""Turning a Stream's pipeline into the flow that is read.

Such a pipeline's source is a *template*: lazy operators over a ``StreamPlaceholder``. They run as each
batch is made. Its shuffle is not yet in the flow, so that operators written after it go beneath it.
"""

from dataclasses import replace

from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Batcher
from packhorse.plan.order import Shuffle
from packhorse.sources.base import Source
from packhorse.sources.operators import rebased
from packhorse.streams.base import Flow, FlowOperator, StreamPlaceholder
from packhorse.streams.operators import BULK, GatherFlow
from packhorse.streams.reading import BUFFER
from packhorse.streams.rows import WorkerPlaceholder
from packhorse.streams.stages import Evaluate, Stage, StagedFlow, add_stage

_LEAST_ROWS = 64


def flow_in(pipeline: Pipeline) -> Flow | None:
    """Return the unshuffled flow beneath a Stream's pipeline, or None for a Dataset's."""
    root = pipeline.source.provenance.root
    return root.flow if isinstance(root, StreamPlaceholder) else None


def flow_of(pipeline: Pipeline) -> Flow:
    """Return the unshuffled flow beneath a pipeline that is known to be a Stream's."""
    flow = flow_in(pipeline)
    assert flow is not None
    return flow


def has_read_first_rows(pipeline: Pipeline) -> bool:
    """Return whether an operator has already had the first rows of a stream read."""
    root = pipeline.source.provenance.root
    return isinstance(root, StreamPlaceholder) and root.is_read


def ordered_flow(pipeline: Pipeline) -> Flow:
    """Return the flow of a Stream's pipeline with its shuffle applied."""
    flow, order = flow_of(pipeline), pipeline.order
    if not isinstance(order, Shuffle):
        return flow
    flow, bulk = flow.with_shuffle(order), None if order.buffer else BULK
    if not flow.needs_buffer:
        return flow
    return flow.wrap_passes(lambda inner: GatherFlow(inner, order.buffer or BUFFER, bulk, order))


def planning_flow(pipeline: Pipeline) -> Flow:
    """Return the flow whose pieces are the windows that the batcher plans."""
    if type(pipeline.batcher) is Batcher:
        return GatherFlow(ordered_flow(pipeline), _LEAST_ROWS)
    window = pipeline.batcher.window
    return GatherFlow(ordered_flow(pipeline), window, BULK if window == BUFFER else None)


def random_steps(flow: Flow) -> set[str]:
    """Return the names of the random steps that are run to make a flow's rows."""
    stages = flow.stages if isinstance(flow, StagedFlow) else ()
    sources = [*flow.datasets, *(each.template for each in stages if isinstance(each, Evaluate))]
    beneath = [flow.inner] if isinstance(flow, FlowOperator) else flow.mixed_sources.values()
    return set[str]().union(*(each.info.random for each in sources), *map(random_steps, beneath))


def worker_template(template: Source) -> Source:
    """Return a template without its flow, to be sent to workers."""
    info = template.provenance.root.info
    return rebased(template, WorkerPlaceholder(info.about, info.user_code))


def with_flow(pipeline: Pipeline, flow: Flow) -> Pipeline:
    """Return the pipeline with its lazy operators over another flow."""
    return replace(pipeline, source=rebased(pipeline.source, StreamPlaceholder(flow)))


def stage_maps(pipeline: Pipeline, then: Stage | None = None) -> Pipeline:
    """Move a pipeline's lazy operators into its flow, where they run before any planning.

    The stage ``then`` follows them.
    """
    flow, source = flow_of(pipeline), pipeline.source
    if source is not source.provenance.root or flow.lazy:
        flow = add_stage(flow, Evaluate(worker_template(source)))
    return replace(
        pipeline, source=StreamPlaceholder(flow if then is None else add_stage(flow, then))
    )
