"""Mixtures of datasets and of streams."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

from packhorse.api.arguments import shuffle_of
from packhorse.api.dataset import Dataset, Stream
from packhorse.errors import PipelineError
from packhorse.messages import listing, printable, show
from packhorse.pipeline import Pipeline
from packhorse.plan.keys import derive
from packhorse.plan.mix import Phases, PhaseWeights, ramp_weights, whole_weights
from packhorse.plan.order import AppliedShuffle, Shuffle
from packhorse.sources.base import Source
from packhorse.sources.block_source import check_repeatable, redrawn_at_each_visit
from packhorse.sources.schema import LABELS
from packhorse.store.metadata import DatasetMetadata, TokenColumn, Vocabulary
from packhorse.streams import budget, build
from packhorse.streams.base import Flow, StreamPlaceholder
from packhorse.streams.mixture import MixtureFlow
from packhorse.streams.reading import DatasetFlow
from packhorse.util import checks
from packhorse.util.arrays import TOKENS

Weights = Mapping[str, float]


def mix(
    sources: Mapping[str, Dataset | Stream],
    weights: Weights | None = None,
    *,
    by: Literal["rows", "tokens"] | None = None,
    seed: int = 0,
    stop: Literal["first", "all", "never"] | float = "first",
    max_epochs: Mapping[str, float] | float | None = None,
    schedule: Mapping[Any, Weights] | None = None,
    lanes: int | None = None,
) -> Stream:
    """Draw from several sources, so that each has its share of the rows or of the tokens.

    Each source is shuffled, unless it has an order already. When it runs out it begins again, in a
    new order. Draws follow the weights by arithmetic, not by chance: over any 10,000, a share is
    within 0.5%, unless one document is more than that by itself.

    Args:
        sources: Datasets or Streams, by name. They need the same columns, or to be packed, the same
            tokenizer.
        weights: A weight for each name, in any scale. They are equal by default.
        by: Whether the weights, the schedule and the budget count `"rows"` (the default) or
            `"tokens"`. A budget over tokenized sources must say. Tokens that a pack's overflow rule
            leaves out do not count.
        seed: As for `shuffle`.
        stop: When an epoch ends: when the `"first"` source runs out, when `"all"` have, `"never"`,
            or at a budget of so many rows or tokens over all ranks. On several lanes, each ends by
            its own rows, or by its part of the budget.
        max_epochs: How often a run may go through each source, as `{name: n}` or as one number for
            all. A budget that needs more is refused. It also works with `stop="all"`, if the
            sources' sizes are known. It changes no batch, and is no part of a state. The check is
            by arithmetic, so the draws may pass a limit by a few documents. `pack` checks again,
            since what it truncates or drops makes a source smaller.
        schedule: `{count: weights}` gives the weights from so many rows or tokens of an epoch on.
            Under a key `(start, stop)`, the shares move to them in a straight line.
        lanes: As for a Stream's `shuffle`.

    Returns:
        A Stream. Its `plan()` prints what each source will give.

    Example:
        >>> import packhorse as ph
        >>> a, b = ph.from_dict({"x": [0] * 30}), ph.from_dict({"x": [1] * 90})
        >>> sum(row["x"] for row in mix({"a": a, "b": b}, {"a": 3, "b": 1}))
        10
    """
    named = isinstance(sources, Mapping) and sources and all(isinstance(k, str) for k in sources)
    if not named or not all(isinstance(data, Dataset | Stream) for data in sources.values()):
        raise PipelineError(
            f"mix takes a dict of names and datasets or streams, found {show(sources)}."
        )
    if by is not None:
        checks.one_of("by", by, ("rows", "tokens"))
    if isinstance(stop, str):
        checks.one_of("stop", stop, ("first", "all", "never"))
    end = stop if isinstance(stop, str) else checks.amount("stop", stop)
    assumed = by is None and isinstance(end, int)
    if assumed and any(TOKENS in data._pipeline.source.schema for data in sources.values()):
        raise budget.unit_error(end)
    order, names = shuffle_of(seed, None, None, lanes), sorted(sources)
    phases = _phases_of(dict.fromkeys(names, 1.0) if weights is None else weights, schedule, names)
    limits = _check_max_epochs(max_epochs, names)
    chats = any(data._pipeline.source.info.about.chat for data in sources.values())
    flows = {k: _source_flow(k, sources[k], order.seed, by == "tokens", chats) for k in names}
    for source in (each for flow in flows.values() for each in flow.datasets if stop != "first"):
        check_repeatable(source, "a mixture that repeats it")
    endless = [flows[name].endless for name, weight in phases[-1][1].items() if weight]
    if stop in ("first", "all") and (all if stop == "first" else any)(endless):
        raise PipelineError('A source that has no end never runs out. Pass stop="never".')
    abouts = {name: flow.about for name, flow in flows.items()}
    about = merge_metadata(abouts, {name: flow.datasets for name, flow in flows.items()})
    mixed = MixtureFlow(flows, phases, by == "tokens", end, order.seed, about, limits, assumed)
    budget.check_limits(mixed)
    budget.check_repeats(mixed)
    return Stream(Pipeline(StreamPlaceholder(mixed), AppliedShuffle(order.seed, lanes=order.lanes)))


def _phases_of(weights: Any, schedule: Any, names: list[str]) -> Phases:
    """Check the first weights and a schedule, and return their phases. A ramp is one phase."""
    if not isinstance(schedule, Mapping | None):
        raise PipelineError(f"schedule must be a dict, {{count: weights}}, found {show(schedule)}.")
    changes = sorted(
        ((_span_of(key), _check_weights(each, names)) for key, each in (schedule or {}).items()),
        key=lambda change: change[0],
    )
    held, reached = _check_weights(weights, names), 0
    phases: dict[int, PhaseWeights] = {0: held}
    for (start, stop), new in changes:
        if start < reached:
            raise PipelineError(
                f"schedule changes the weights at {start:,}, while they are still moving up to "
                f"{reached:,}. End that ramp at {start:,}, or make the change from {reached:,} on."
            )
        phases[start] = ramp_weights(held, new)
        phases[stop], held, reached = new, new, stop
    return list(phases.items())


def _span_of(key: Any) -> tuple[int, int]:
    """Return the counts between which a schedule's key moves the weights, which may be equal."""
    if not isinstance(key, tuple) or len(key) != 2:
        return (checks.amount("A count in schedule", key, least=0),) * 2
    start = checks.amount("The start of a ramp in schedule", key[0], least=0)
    return start, checks.amount(f"The end of the ramp from {start:,}", key[1], least=start + 1)


def _check_max_epochs(given: Any, names: list[str]) -> dict[str, float]:
    """Return the limit of each source that has one."""
    if given is None:
        return {}
    limits = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    for name, most in limits.items():
        if name not in names:
            raise PipelineError(
                f"max_epochs names {show(name)}, and the sources are: {listing(names)}."
            )
        if isinstance(most, bool) or not isinstance(most, Real) or not float(most) > 0:
            raise PipelineError(
                f"max_epochs must be a number above 0, or a dict of such, found {show(given)}."
            )
    return {name: float(most) for name, most in limits.items() if most < math.inf}


def _check_weights(weights: Any, names: list[str]) -> dict[str, int]:
    if not isinstance(weights, Mapping) or set(weights) != set(names):
        raise PipelineError(f"weights must name each of {listing(names)}, found {show(weights)}.")
    values = {name: float(v) if isinstance(v := weights[name], Real) else -1.0 for name in names}
    if not all(0 <= value < math.inf for value in values.values()) or not any(values.values()):
        raise PipelineError(
            f"Weights must be finite numbers, none negative and not all 0, found {show(weights)}."
        )
    return whole_weights(values)


def _source_flow(name: str, data: Dataset | Stream, seed: int, measured: bool, chats: bool) -> Flow:
    """Return the shuffled flow of one source. With ``measured``, its maps run before it is drawn.

    So do those of documents beside ``chats``, as rows with other columns can't be mapped together.
    """
    pipeline = data._pipeline
    if pipeline.packed or pipeline.size is not None or pipeline.copies > 1:
        raise PipelineError(
            f"The source {show(name)} is packed or batched. Mix the rows, and then write "
            "ph.mix(...).pack(length).batch(size)."
        )
    data._check_keeps_classes("ph.mix()")
    if pipeline.isolated:
        raise PipelineError(
            f"The source {show(name)} is cut into isolated windows. Mix the documents, and then "
            "write ph.mix(...).windows(length, isolate=True).batch(size)."
        )
    if not pipeline.order.shuffled:
        pipeline = replace(pipeline, order=Shuffle(derive(seed, f"source {name}")))
    if isinstance(data, Stream):
        return build.ordered_flow(build.stage_maps(pipeline))
    source = redrawn_at_each_visit(pipeline.source)
    flow = DatasetFlow(replace(pipeline, source=source))
    beside_chats = chats and source.info.user_code and LABELS not in source.schema
    if not (measured or beside_chats or source.info.about.chat is not None):
        return flow
    return build.ordered_flow(build.stage_maps(Pipeline(StreamPlaceholder(flow))))


def _merge_vocabularies(vocabularies: list[Vocabulary], ends: set[int | None]) -> Vocabulary:
    """Return the first vocabulary, with the facts that only another has recorded.

    ``ends`` has the end token of the documents, if there are any beside chats.
    """
    return replace(
        vocabularies[0],
        eos_id=next(iter(ends), vocabularies[0].eos_id),
        splitting=next(filter(None, (each.splitting for each in vocabularies)), None),
        closing=max((each.closing for each in vocabularies), key=len),
        model=next(filter(None, (each.model for each in vocabularies)), {}),
    )


def _merge_token_columns(abouts: Mapping[str, DatasetMetadata]) -> dict[str, TokenColumn]:
    """Return what holds for the tokenized columns of all sources, whose ids must mean the same."""
    merged: dict[str, TokenColumn] = {}
    for name, about in abouts.items():
        for column, each in about.tokenized.items():
            first = merged.setdefault(column, each)
            meanings = {(c.kind, c.classes, c.vocabulary.sample) for c in (first, each)}
            chats = column == LABELS and any(other.chat for other in abouts.values())
            if chats or (len(meanings) > 1 and column != TOKENS):
                raise PipelineError(
                    f"Column {show(column)} must mean the same in every source, and does not in "
                    f"{show(name)}. Tokenize them with one tokenizer, and with the same classes=."
                )
            merged[column] = max(first, each, key=lambda made: made.max_length or 2**62)
    return merged


def _splitting_of(datasets: Iterable[Source]) -> str | None:
    from packhorse.text.resolve import splitting_in

    return next(filter(None, map(splitting_in, datasets)), None)


def merge_metadata(
    abouts: Mapping[str, DatasetMetadata], datasets: Mapping[str, Iterable[Source]]
) -> DatasetMetadata:
    """Return the metadata that holds for all sources, and refuse ids that mean different things.

    ``datasets`` has the Datasets beneath each source.
    """
    known = {
        k: about.vocabulary for k, about in abouts.items() if about.vocabulary.size is not None
    }
    # A chat ends as its template says, whatever the tokenizer's end token is.
    ends = {each.eos_id for name, each in known.items() if abouts[name].chat is None}
    if len({each.size for each in known.values()}) > 1 or len(ends) > 1:
        found_text = listing(f"{name}: {each.name}" for name, each in known.items())
        raise PipelineError(
            f"The sources must have one tokenizer and end token, found {found_text}."
        )
    sampled = {each.sample: name for name, each in known.items() if each.sample is not None}
    if len(sampled) > 1:
        raise PipelineError(
            f"The sources must have one tokenizer, and {listing(sampled.values())} give the same ids "
            "to different tokens. Tokenize them with one."
        )
    split = {
        splitting: name
        for name, about in abouts.items()
        for splitting in [about.vocabulary.splitting or _splitting_of(datasets[name])]
        if splitting
    }
    if len(split) > 1:
        raise PipelineError(
            f"The sources must have one tokenizer, and {listing(split.values())} cut the same text "
            "into different tokens. Tokenize them all by the model's name, or with one object."
        )
    chats = [about.chat for about in abouts.values() if about.chat is not None]
    prompts = [name for name, about in abouts.items() if about.chat and about.chat.generation]
    if 0 < len(prompts) < len(abouts):
        raise PipelineError(
            f"Prompts for generation can be mixed only with others, and just {listing(prompts)} are "
            "such. Pass generation=True to the .chat() of every source, or give each its own Loader."
        )
    if len(with_vision := {chat.vision: chat for chat in chats if chat.vision is not None}) > 1:
        raise PipelineError(
            "The sources' images must be for one processor, with the same settings."
        )
    boxes = next(iter(abouts.values())).boxes
    if any(about.boxes != boxes for about in abouts.values()):
        kinds = (
            f"{name}: {' + '.join(n for k, v in about.boxes.items() for n in (k, *v)) or 'none'}"
            for name, about in abouts.items()
        )
        raise PipelineError(
            f"The sources must have the same columns of boxes, found {listing(kinds)}. Declare them "
            "with .images(column, boxes=), and rename or remove columns until they agree."
        )
    if len(speech := {about.speech for about in abouts.values()}) > 1:
        raise PipelineError(
            "The sources' sound must be for one model. Call .speech() on every source with the same "
            "processor, or once on the mixture."
        )
    classes: dict[str, Any] = {}
    rates: dict[str, Any] = {}
    for name, about in abouts.items():
        for together, of_source, what in (
            (classes, about.classes, "classes"),
            (rates, about.rates, "rate"),
        ):
            for column, value in of_source.items():
                if together.setdefault(column, value) != value:
                    raise PipelineError(
                        f"Column {show(column)} must have the same {what} in every source, and does "
                        f"not in {show(name)}. Read them all with the same {what}=."
                    )
    joined = {name for about in abouts.values() for name in about.folders}
    folders = {
        name: {about.folders.get(name) for about in abouts.values()} for name in sorted(joined)
    }
    return DatasetMetadata(
        printable(f"a mixture of {', '.join(abouts)}"),
        _merge_vocabularies([*known.values()] or [next(iter(abouts.values())).vocabulary], ends),
        next(iter(abouts.values())).origin_unit,
        classes=classes,
        rates=rates,
        speech=speech.pop(),
        folders={name: found.pop() if len(found) == 1 else None for name, found in folders.items()},
        private_files=any(about.private_files for about in abouts.values()),
        boxes=boxes,
        normalized=tuple(sorted({name for each in abouts.values() for name in each.normalized})),
        boxes_on=next(iter(abouts.values())).boxes_on,
        tokenized=_merge_token_columns(abouts),
        never_masked=tuple(sorted({id for each in abouts.values() for id in each.never_masked})),
        images=any(about.images for about in abouts.values()),
        chat=next(iter([*with_vision.values(), *chats]), None),
    )
