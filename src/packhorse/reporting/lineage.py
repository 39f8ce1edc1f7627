"""Where a split's rows come from, and what has been done to them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from packhorse.api.chain import Chain
from packhorse.formats.files import Files
from packhorse.io.remote.client import is_url, public
from packhorse.media.images import Images
from packhorse.messages import count, listing, show
from packhorse.pipeline import Pipeline
from packhorse.plan.sample import Sample
from packhorse.scans.pieces import Pieces
from packhorse.scans.sources import Scans
from packhorse.sources.base import Operator, Source
from packhorse.sources.cut import Regrouped
from packhorse.sources.mapped import Mapped
from packhorse.sources.selected import Projected, Selected
from packhorse.sources.steps import Derived
from packhorse.sources.stored import Stored
from packhorse.sources.windows import Windows
from packhorse.streams.base import Flow, Preview
from packhorse.streams.mixed import Mixed
from packhorse.streams.reading import Indexed
from packhorse.util.hashing import digest


@dataclass
class Lineage:
    """``files`` are for people; ``paths`` are the local files and folders that must not be written."""

    source: str
    fingerprint: str
    format: str = ""
    files: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)


def lineage_of(pipeline: Pipeline) -> Lineage:
    """Nothing in it comes from a URL's user or query, or from the options of a remote store."""
    chain = list(_chain(pipeline.source))[::-1]
    first = chain[0]
    if isinstance(first, Preview):
        found = _of_flow(first.flow)
    else:
        found = Lineage(public(first.label), pipeline.source.fingerprint[:32])
        found.files, found.paths = list(map(public, first.file_names)), _paths_of(first)
        if isinstance(first, Scans):
            found.format = "scans"
            # Ids are given to keep paths out of sight, which may hold patients' names.
            found.files = list(map(public, found.paths)) if first.listing.ids is None else []
        elif isinstance(first, Stored):
            found.format = "store"
        elif found.files and (facts := first.described())["format"] != "store":
            dialect = [
                f"{key.replace('_', ' ')} {value!r}"
                for key, value in facts["dialect"].items()
                if value
            ]
            found.format = ", ".join([facts["format"], *dialect])
    if os.path.isdir(first.label):
        found.paths.append(os.path.realpath(first.label))
    if (vocabulary := first.vocabulary).name is not None:
        verb = "tokenized by" if first.about.chat is None else "made into chats for"
        ids = "" if vocabulary.size is None else f", of {count(vocabulary.size, 'id')}"
        found.steps.append(f"{verb} {show(public(vocabulary.name))}{ids}")
    found.steps += filter(None, map(_step, chain[1:]))
    found.steps += _ending(pipeline)
    return found


def _chain(source: Source) -> Iterator[Source]:
    """A source, and each that it was made of."""
    yield source
    if isinstance(source, Windows):
        yield from _chain(source._documents)
    elif isinstance(source, Pieces):
        yield from _chain(source.supply.source)
    elif isinstance(source, Operator) and not isinstance(source, Files):
        yield from _chain(source.inner)


def _step(source: Source) -> str | None:
    if isinstance(source, Selected) and not isinstance(source, Regrouped):
        return f"{len(source):,} of {count(len(source.inner), 'row')} chosen"
    if isinstance(source, Projected):
        pairs = source.names.items()
        return "columns kept: " + listing(
            new if new == old else f"{old} as {new}" for new, old in pairs
        )
    if isinstance(source, Mapped):
        call = source.calls[-1]
        return f"mapped by {call.stage}" + ", at random" * call.random
    if isinstance(source, Windows):
        return f"cut into windows of {source.shape.length:,} tokens, {source.shape.stride:,} apart"
    if isinstance(source, Pieces):
        return f"cut into {len(source):,} {type(source).__name__.lower()}"
    if not isinstance(source, Derived):
        return None
    step, columns = source.step, listing(source.step.inputs, 8)
    if isinstance(step, Images):
        size = "" if step.shape is None else f", {step.shape[0]} by {step.shape[1]} ({step.fit})"
        return f"{columns} decoded as images in {step.mode}{size}"
    verbs = {
        "Audio": "decoded as sound",
        "Stack": f"stacked into {listing(step.outputs)}",
        "Fill": "filled in where missing",
        "Scale": "standardized",
        "ToIds": "turned into class ids",
    }
    verb = verbs.get(type(step).__name__)
    return verb and f"{columns} {verb}"


def _ending(pipeline: Pipeline) -> list[str]:
    """The order, the shape and the batches, in the words of a pipeline's ``repr``."""
    said = Chain(pipeline)._stages_said()[len(pipeline.source.calls) :]
    if isinstance(order := pipeline.order, Sample):
        said[0] += ", with its classes balanced" if order.balanced else ", by weights"
    return said + ["without a last batch that is not full"] * pipeline.drop_last


def _of_flow(flow: Flow) -> Lineage:
    facts = flow.describe()
    found = Lineage(
        public(flow.about.source), digest(facts)[:32], f"stream of {count(flow.shards, 'shard')}"
    )
    bottom: Any = flow
    while hasattr(bottom, "inner"):
        bottom = bottom.inner
    if isinstance(bottom, Indexed):
        beneath = [lineage_of(bottom.pipeline)]
        found.steps += beneath[0].steps
    elif isinstance(bottom, Mixed):
        beneath = list(map(_of_flow, bottom.flows.values()))
        weights = dict(bottom.phases[0][1])
        shares = ", ".join(f"{show(name)} {weights.get(name, 0):g}" for name in bottom.flows)
        found.steps.append(f"mixed by {facts['by']}, with the weights {shares}")
    else:
        beneath = [lineage_of(Pipeline(source)) for source in bottom.known]
        files = getattr(getattr(bottom, "_shards", None), "_files", ())
        found.files = [public(file.name) for file in files]
        found.paths = [file.real for file in files if file.remote is None]
    found.files += [name for each in beneath for name in each.files]
    found.paths += [path for each in beneath for path in each.paths]
    found.steps += [f"streamed through: {facts['steps']}"] if facts.get("steps") else []
    return found


def _paths_of(source: Source) -> list[str]:
    if isinstance(source, Scans):
        entries = (entry for column in source.listing.paths.values() for entry in column)
        scans = [str(p) for entry in entries for p in entry if isinstance(p, str | os.PathLike)]
        return scans + [path for table in source.listing.tables for path in _paths_of(table.root)]
    base = source.about.base
    names = [name for name in source.file_names if not is_url(name)]
    paths = [*names, *(os.path.join(base, name) for name in names if base)]
    paths += [file.real for file in getattr(source, "files", ()) if file.remote is None]
    return paths + ([os.fspath(source.store.folder)] if isinstance(source, Stored) else [])
