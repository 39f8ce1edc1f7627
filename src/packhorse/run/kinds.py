"""Which kind of data a pipeline is, to a Loader."""

from packhorse.pipeline import Pipeline
from packhorse.plan.whole import WholeBlocks
from packhorse.run.cutting import Cutting, WholeScans
from packhorse.run.indexed import Indexed
from packhorse.run.streamed import Streamed
from packhorse.run.workers.runner import Settings
from packhorse.sources.cut import Cut


def kind_of(pipeline: Pipeline, options: tuple[Settings, bool, int]) -> Indexed:
    """The kind for a pipeline."""
    root = pipeline.source.root
    if isinstance(root, Cut):
        whole = isinstance(pipeline.batcher, WholeBlocks)
        return (WholeScans if whole else Cutting)(pipeline, options)
    return (Streamed if hasattr(root, "flow") else Indexed)(pipeline, options)
