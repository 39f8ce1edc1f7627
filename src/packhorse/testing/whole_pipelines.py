"""Whole random pipelines: a stream or a mixture, its operators, overflow, ranks, workers, a resume.

What is handed over is compared as *contents*: the token ids of each document or piece of one, or the
values of any other row.
"""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from packhorse.api.dataset import Stream
from packhorse.api.inputs import from_generator, stream
from packhorse.api.mix import mix
from packhorse.testing import reference
from packhorse.testing.guarantees import make_loaders, rows_in, run_epoch, same_batches
from packhorse.testing.operators import Case, count_rows
from packhorse.testing.values import expect
from packhorse.util.arrays import TOKENS
from packhorse.util.compare import frozen


@dataclass
class _RandomPipeline:
    """The operators that were drawn, so that they can be put on a mixture with other weights too."""

    case: Case
    rows: dict[str | None, list[Any]]
    """What one pass over each source must give. Data that is no mixture has the source None."""
    operators: list[Callable[[Any], Any]] = field(default_factory=list)
    pieces: Callable[[str | None, list[int]], list[list[int]]] = lambda _, document: [document]

    def apply_to(self, data: Any) -> Any:
        """Return some data with the operators applied."""
        for operator in self.operators:
            data = operator(data)
        return data

    def add(self, name: str, *arguments: Any, **options: Any) -> None:
        """Add a call of the method ``name`` to the operators."""
        self.operators.append(lambda data: getattr(data, name)(*arguments, **options))
        self.case.steps.append(f"{name}({', '.join(f'{k}={v!r}' for k, v in options.items())})")

    def wanted(self, source: str | None) -> Counter[Any]:
        """Count the contents that one pass over a source must give."""
        if not self.case.documents:
            return count_rows(self.rows[source])
        documents = (list(map(int, row[TOKENS])) for row in self.rows[source])
        return Counter(tuple(each) for ids in documents for each in self.pieces(source, ids))

    def given(self, batches: list[Any]) -> dict[str | None, Counter[Any]]:
        """Count the contents that some batches hold, by source."""
        found = {source: Counter[Any]() for source in self.rows}
        for batch in batches:
            sources = batch.sources or [None] * len(batch.rows)
            for source, content in zip(sources, self._contents(batch), strict=True):
                found[source][content] += 1
        return found

    def _contents(self, batch: Any) -> list[Any]:
        case, every = self.case, range(len(batch.rows))
        if not case.documents:
            return [frozen(reference.unstack(batch, at, case.rows[0]), exact=False) for at in every]
        if "cu_seq_lens_q" in batch:
            labelled = case.has("labels")
            documents = reference.unpack(batch, labelled)
            return [tuple(each[: (len(each) + 1) // 2] if labelled else each) for each in documents]
        return [tuple(batch[TOKENS][at][batch["attention_mask"][at] > 0].tolist()) for at in every]


def _draw_source(case: Case, name: str) -> Any:
    """Return the rows as a Dataset, or as a Stream of any kind. Files have only their token ids."""
    kind, shards = case.choose("Dataset", "shards", "generator", "files"), case.number(1, 3)
    rows, shards = case.rows, min(shards, len(case.rows))
    if kind == "files" and list(rows[0]) == [TOKENS] and all(len(row[TOKENS]) for row in rows):
        paths = [case.folder / f"{name}-{shard}.jsonl" for shard in range(shards)]
        for shard, path in enumerate(paths):
            lines = (json.dumps({TOKENS: list(map(int, r[TOKENS]))}) for r in rows[shard::shards])
            path.write_text("\n".join(lines))
        data: Any = stream(paths)
    elif kind == "generator" and not case.documents:  # With shards, it would need ragged=.
        data = from_generator(lambda: iter(rows))
    elif kind == "generator" and not case.has("labels"):
        data = from_generator(lambda shard: iter(rows[shard::shards]), shards)
    elif kind != "Dataset" and not case.data._pipeline.order.shuffled:
        data, kind = case.data.stream(shards), "shards"
    else:
        data, kind = case.data, "Dataset"
    case.steps.append(f"{name} from {kind}")
    return data


def _other_than(unwanted: Any, row: Any) -> bool:
    return bool(frozen(row, exact=False) != unwanted)


def _draw_row_operators(pipeline: _RandomPipeline) -> None:
    case = pipeline.case
    for _ in range(case.number(0, 2)):
        rows = next(iter(pipeline.rows.values()))
        wanted = partial(_other_than, frozen(case.choose(*rows), exact=False))
        if case.choose("map", "filter") == "map":
            pipeline.add("map", dict, batched=case.choose(False, True))
        elif any(map(wanted, rows)):
            pipeline.add("filter", wanted)
            pipeline.rows = {
                name: list(filter(wanted, each)) for name, each in pipeline.rows.items()
            }


def _draw_order_operators(pipeline: _RandomPipeline, data: Stream) -> None:
    case = pipeline.case
    if not data._pipeline.order.shuffled and case.choose(True, False):
        pipeline.add("shuffle", seed=case.number(0, 9), buffer=case.choose(None, 2, 7))
    # Cutting a shuffle of rows that belong together is refused, as it would leak.
    if case.choose(False, False, True) and data._pipeline.source.info.about.group is None:
        rows, size = pipeline.apply_to(data), case.number(0, len(pipeline.rows[None]) - 1)
        parts = list(rows.take(size)), list(rows.skip(size))
        whole = count_rows(list(chain(*parts))) == count_rows(pipeline.rows[None])
        expect(whole and len(parts[0]) == size, f"take() and skip() differ after {case.steps}.")
        name = case.choose("skip", "take") if size else "skip"
        pipeline.add(name, size)
        pipeline.rows[None] = parts[name == "skip"]
    if case.choose(False, False, True):
        pipeline.add("repeat", 2)
        pipeline.rows[None] = pipeline.rows[None] * 2


def _draw_batches(pipeline: _RandomPipeline, streamed: bool) -> None:
    case, size = pipeline.case, pipeline.case.number(1, 4)
    if not case.documents:
        return pipeline.add("batch", size)
    lengths = [len(row[TOKENS]) for rows in pipeline.rows.values() for row in rows]
    length = case.number(max(1, min(filter(None, lengths), default=1)), max(1, *lengths))
    rules = ("drop",) if case.has("labels") else ("drop", "truncate")
    shape, rule = case.choose("pack", "batch", "bucket"), case.choose(*rules)
    by_source: dict[Any, str] = {}
    if shape == "pack":
        rule = rule if case.has("labels") else case.choose("split", rule)
        if None not in pipeline.rows and rule == "split":
            by_source = {"b": case.choose("split", *rules)}
        method, window = case.choose("ffd", "greedy", "balanced"), case.choose(1000, 3)
        options = {"labels": True} if streamed and case.has("labels") else {}
        pipeline.add(
            "pack", length, method=method, overflow=by_source or rule, window=window, **options
        )
        pipeline.add("batch", size)
    else:
        pipeline.add(shape, size, max_length=length, overflow=rule)

    def pieces(source: str | None, document: list[int]) -> list[list[int]]:
        if not document and shape != "pack":
            return [document]
        return reference.pieces(document, length, by_source.get(source, rule))

    pipeline.pieces = pieces


def _check_passes(pipeline: _RandomPipeline, batches: list[Any], one_lane: bool) -> None:
    """Check that a mixture gives a source's rows in whole passes, and then some once more."""

    steps = pipeline.case.steps
    for source, given in pipeline.given(batches).items():
        wanted = pipeline.wanted(source)
        passes = min((given[content] // n for content, n in wanted.items()), default=0)
        most = Counter({content: n * (passes + 1) for content, n in wanted.items()})
        even = given <= most if one_lane else given.keys() <= wanted.keys()
        expect(even, f"Exactly once: {source} is not given in whole passes, in {steps}.")


def _check_mixture(case: Case, world_size: int, accumulate: int) -> Any:
    """Draw a mixture and check its passes and a remix. Return its batches, if it has any."""
    sources = {name: _draw_source(case, name) for name in "ab"}
    pipeline = _RandomPipeline(case, dict.fromkeys(sources, case.rows))
    _draw_row_operators(pipeline)
    _draw_batches(pipeline, streamed=True)
    if not all(any(pipeline.wanted(name)) for name in sources):
        return None
    by = case.choose("rows", "tokens") if case.documents else "rows"
    weights = {"a": case.number(1, 3), "b": case.number(0, 3)}
    schedule = case.choose(None, {case.number(1, 2 * len(case.rows)): {"a": 1, "b": 2}})
    # Each lane needs rows of each source, and tokens that are not all left out.
    enough = len(case.rows) > 12 * world_size and by == "rows"
    options: dict[str, Any] = {"by": by, "lanes": None if enough else 1}
    case.steps.append(f"on mix({weights}, schedule={schedule}, {options})")
    batches = pipeline.apply_to(mix(sources, weights, schedule=schedule, **options))

    loaders = make_loaders(batches, world_size, accumulate=accumulate)
    one_lane, dealt = loaders[0]._schedule.lanes == 1, run_epoch(loaders)
    _check_passes(pipeline, dealt, one_lane)
    if len(dealt) > world_size:
        step = case.number(1, len(dealt) // world_size - 1)
        saver = make_loaders(batches, world_size, accumulate=accumulate)[
            case.number(0, world_size - 1)
        ]
        list(saver.take(step))
        loaders = make_loaders(
            pipeline.apply_to(mix(sources, {"a": 1, "b": 0}, **options)), case.number(1, 3)
        )
        for loader in loaders:
            loader.load_state_dict(saver.state_dict(), allow="weights")
        before, rest = (
            pipeline.given(dealt[: step * world_size]),
            pipeline.given(run_epoch(loaders)),
        )
        given, wanted = before["a"] + rest["a"], pipeline.wanted("a")
        at = f"after a remix at step {step} of {case.steps}"
        expect(not rest["b"], f"A source with the weight 0 is drawn {at}.")
        expect(given == wanted if one_lane else given <= wanted, f"Exactly once: rows differ {at}.")
    return batches


def _check_single(case: Case, world_size: int, accumulate: int) -> Any:
    """Draw a pipeline over one source and check its rows. Return its batches, if it has any."""
    data, pipeline = _draw_source(case, "the rows"), _RandomPipeline(case, {None: case.rows})
    if streamed := isinstance(data, Stream) or case.choose(False, True):
        data = data if isinstance(data, Stream) else data.repeat(1)
        _draw_row_operators(pipeline)
        _draw_order_operators(pipeline, data)
    _draw_batches(pipeline, streamed)
    batches = pipeline.apply_to(data)
    given = pipeline.given(run_epoch(make_loaders(batches, world_size, accumulate=accumulate)))
    expect(given[None] == pipeline.wanted(None), f"Exactly once: the rows differ in {case.steps}.")
    return batches if given[None] else None


def _check_resume(case: Case, batches: Any, size: int, place: Any, workers: Any) -> None:
    """Check that a state resumes to the same batches with workers, and rows on other ranks."""
    dealt = run_epoch(make_loaders(batches, size, **place))
    step, at = case.number(0, max(0, len(dealt) // size - 1)), f"with {workers} in {case.steps}"
    with make_loaders(batches, size, **place, **workers)[rank := case.number(0, size - 1)] as saver:
        same = same_batches(list(saver.take(step)), dealt[rank::size][:step])
        expect(same, f"Same batches: two runs gave different batches {at}.")
        state, rest = saver.state_dict(), dealt[step * size :]
    with make_loaders(batches, size, state, **place, **workers)[-1] as last:
        same = same_batches(list(last), rest[size - 1 :: size])
        expect(same, f"Exact resume: the batches differ after step {step} {at}.")
    moved = run_epoch(make_loaders(batches, size % 3 + 1, state)) if step else rest
    expect(rows_in(moved) == rows_in(rest), f"Exact resume: rows differ on other ranks {at}.")


def check_whole(case: Case) -> None:
    """Draw the rest of a pipeline over rows that are dicts, and check what its ranks are given."""
    world_size, accumulate = case.number(1, 3), case.number(1, 2)
    workers = case.options or case.choose({}, {}, {"workers": 2, "executor": "threads"})
    batches = case.choose(_check_single, _check_mixture)(case, world_size, accumulate)
    if batches is not None:
        _check_resume(case, batches, world_size, {"accumulate": accumulate}, workers)
