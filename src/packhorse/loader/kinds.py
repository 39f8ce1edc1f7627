"""Which kind of data a pipeline is, to a Loader."""

from packhorse.loader.cutting import Cutting, WholeScans
from packhorse.loader.indexed import Indexed
from packhorse.loader.streamed import Streamed
from packhorse.pipeline import Pipeline
from packhorse.plan.whole import WholeBlocks
from packhorse.sources.cut import Cut
from packhorse.workers.runner import Settings


def kind_of(pipeline: Pipeline, options: tuple[Settings, bool, int]) -> Indexed:
    """The kind for a pipeline."""
    root = pipeline.source.root
    if isinstance(root, Cut):
        whole = isinstance(pipeline.batcher, WholeBlocks)
        return (WholeScans if whole else Cutting)(pipeline, options)
    return (Streamed if hasattr(root, "flow") else Indexed)(pipeline, options)
