"""Where a split's rows come from, and what has been done to them."""

import os
from dataclasses import dataclass, field

from packhorse.api.chain import Chain
from packhorse.io.remote.client import public_name
from packhorse.messages import count, show
from packhorse.pipeline import Pipeline
from packhorse.plan.mix import weights_at_ends
from packhorse.plan.per_class import PerClass
from packhorse.plan.sample import Sample
from packhorse.sources.base import Source
from packhorse.streams.base import Flow
from packhorse.streams.build import flow_in
from packhorse.streams.mixture import WEIGHTS
from packhorse.util.hashing import digest


@dataclass
class Lineage:
    """The origin of one split and the steps applied to it, in words for the page and the datasheet.

    ``files`` are for people; ``paths`` are the local files and folders that must not be written.
    """

    source: str
    fingerprint: str
    format: str = ""
    files: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)


def lineage_of(pipeline: Pipeline) -> Lineage:
    """Trace a pipeline back to its files.

    Nothing in it comes from a URL's user or query, or from the options of a remote store.
    """
    source, flow = pipeline.source, flow_in(pipeline)
    found = _of_dataset(source) if flow is None else _of_flow(flow)
    if os.path.isdir(source.info.label):
        found.paths.append(os.path.realpath(source.info.label))
    if (vocabulary := source.info.vocabulary).name is not None:
        verb = "tokenized by" if source.info.about.chat is None else "made into chats for"
        ids = "" if vocabulary.size is None else f", of {count(vocabulary.size, 'id')}"
        found.steps.append(f"{verb} {show(public_name(vocabulary.name))}{ids}")
    found.steps += filter(None, (step.description for step in source.info.steps))
    found.steps += _batching_steps(pipeline)
    return found


def _of_dataset(source: Source) -> Lineage:
    root = source.provenance.root
    facts = root.described()
    dialect = [
        f"{key.replace('_', ' ')} {value!r}" for key, value in facts["dialect"].items() if value
    ]
    return Lineage(
        public_name(source.info.label),
        source.fingerprint[:32],
        ", ".join([facts["format"], *dialect]),
        files=list(map(public_name, root.shown_files())),
        paths=root.local_paths(),
    )


def _batching_steps(pipeline: Pipeline) -> list[str]:
    """Describe the order, the shape and the batches, in the words of a pipeline's ``repr``."""
    stages = Chain(pipeline)._describe_stages()[len(pipeline.source.info.calls) :]
    if isinstance(order := pipeline.order, PerClass):
        stages[0] += (
            f", {order.classes:,} classes at a time with {count(order.each, 'row')} of each"
        )
    elif isinstance(order, Sample):
        stages[0] += ", with its classes balanced" if order.balanced else ", by weights"
    return stages + ["without a last batch that is not full"] * pipeline.drop_last


def _of_flow(flow: Flow) -> Lineage:
    facts = flow.describe()
    found = Lineage(
        public_name(flow.about.source),
        digest(facts)[:32],
        f"stream of {count(flow.shard_count, 'shard')}",
    )
    bottom = flow.bottom
    if bottom.dataset_pipeline is not None:
        beneath = [lineage_of(bottom.dataset_pipeline)]
        found.steps += beneath[0].steps
    elif sources := flow.mixed_sources:
        beneath = list(map(_of_flow, sources.values()))
        weights = zip(sources, weights_at_ends(facts[WEIGHTS][0][1], sources)[0], strict=True)
        shares = ", ".join(f"{show(name)} {weight:g}" for name, weight in weights)
        found.steps.append(f"mixed by {facts['by']}, with the weights {shares}")
    else:
        beneath = [lineage_of(Pipeline(source)) for source in bottom.datasets]
        files = () if bottom.shards is None else bottom.shards.files
        found.files = [public_name(file.name) for file in files]
        found.paths = [file.real for file in files if file.remote is None]
    found.files += [name for each in beneath for name in each.files]
    found.paths += [path for each in beneath for path in each.paths]
    found.steps += [f"streamed through: {facts['steps']}"] if facts.get("steps") else []
    return found
