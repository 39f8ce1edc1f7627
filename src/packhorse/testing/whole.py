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
from packhorse.testing.operators import Case, counted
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

    def on(self, data: Any) -> Any:
        for operator in self.operators:
            data = operator(data)
        return data

    def add(self, name: str, *arguments: Any, **options: Any) -> None:
        self.operators.append(lambda data: getattr(data, name)(*arguments, **options))
        self.case.steps.append(f"{name}({', '.join(f'{k}={v!r}' for k, v in options.items())})")

    def wanted(self, source: str | None) -> Counter[Any]:
        if not self.case.documents:
            return counted(self.rows[source])
        documents = (list(map(int, row[TOKENS])) for row in self.rows[source])
        return Counter(tuple(each) for ids in documents for each in self.pieces(source, ids))

    def given(self, batches: list[Any]) -> dict[str | None, Counter[Any]]:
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


def _source(case: Case, name: str) -> Any:
    """The rows as a Dataset, or as a Stream of any kind. Files have only their token ids."""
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


def _row_operators(drawn: _RandomPipeline) -> None:
    case = drawn.case
    for _ in range(case.number(0, 2)):
        rows = next(iter(drawn.rows.values()))
        wanted = partial(_other_than, frozen(case.choose(*rows), exact=False))
        if case.choose("map", "filter") == "map":
            drawn.add("map", dict, batched=case.choose(False, True))
        elif any(map(wanted, rows)):
            drawn.add("filter", wanted)
            drawn.rows = {name: list(filter(wanted, each)) for name, each in drawn.rows.items()}


def _order_operators(drawn: _RandomPipeline, data: Stream) -> None:
    case = drawn.case
    if not data._pipeline.order.shuffled and case.choose(True, False):
        drawn.add("shuffle", seed=case.number(0, 9), buffer=case.choose(None, 2, 7))
    if case.choose(False, False, True):
        rows, size = drawn.on(data), case.number(0, len(drawn.rows[None]) - 1)
        parts = list(rows.take(size)), list(rows.skip(size))
        whole = counted(list(chain(*parts))) == counted(drawn.rows[None])
        expect(whole and len(parts[0]) == size, f"take() and skip() differ after {case.steps}.")
        name = case.choose("skip", "take") if size else "skip"
        drawn.add(name, size)
        drawn.rows[None] = parts[name == "skip"]
    if case.choose(False, False, True):
        drawn.add("repeat", 2)
        drawn.rows[None] = drawn.rows[None] * 2


def _batches(drawn: _RandomPipeline, streamed: bool) -> None:
    case, size = drawn.case, drawn.case.number(1, 4)
    if not case.documents:
        return drawn.add("batch", size)
    lengths = [len(row[TOKENS]) for rows in drawn.rows.values() for row in rows]
    length = case.number(max(1, min(filter(None, lengths), default=1)), max(1, *lengths))
    rules = ("drop",) if case.has("labels") else ("drop", "truncate")
    shape, rule = case.choose("pack", "batch", "bucket"), case.choose(*rules)
    own: dict[Any, str] = {}
    if shape == "pack":
        rule = rule if case.has("labels") else case.choose("split", rule)
        if None not in drawn.rows and rule == "split":
            own = {"b": case.choose("split", *rules)}
        method, window = case.choose("ffd", "greedy", "balanced"), case.choose(1000, 3)
        options = {"labels": True} if streamed and case.has("labels") else {}
        drawn.add("pack", length, method=method, overflow=own or rule, window=window, **options)
        drawn.add("batch", size)
    else:
        drawn.add(shape, size, max_length=length, overflow=rule)

    def pieces(source: str | None, document: list[int]) -> list[list[int]]:
        if not document and shape != "pack":
            return [document]
        return reference.pieces(document, length, own.get(source, rule))

    drawn.pieces = pieces


def _check_passes(drawn: _RandomPipeline, batches: list[Any], one_lane: bool) -> None:
    """A mixture gives a source's rows in whole passes, and then some of them once more."""
    for source, given in drawn.given(batches).items():
        wanted = drawn.wanted(source)
        passes = min((given[content] // n for content, n in wanted.items()), default=0)
        most = Counter({content: n * (passes + 1) for content, n in wanted.items()})
        even = given <= most if one_lane else given.keys() <= wanted.keys()
        expect(even, f"Exactly once: {source} is not given in whole passes, in {drawn.case.steps}.")


def _mixture(case: Case, world_size: int, accumulate: int) -> Any:
    sources = {name: _source(case, name) for name in "ab"}
    drawn = _RandomPipeline(case, dict.fromkeys(sources, case.rows))
    _row_operators(drawn)
    _batches(drawn, streamed=True)
    if not all(any(drawn.wanted(name)) for name in sources):
        return None
    by = case.choose("rows", "tokens") if case.documents else "rows"
    weights = {"a": case.number(1, 3), "b": case.number(0, 3)}
    schedule = case.choose(None, {case.number(1, 2 * len(case.rows)): {"a": 1, "b": 2}})
    # Each lane needs rows of each source, and tokens that are not all left out.
    enough = len(case.rows) > 12 * world_size and by == "rows"
    options: dict[str, Any] = {"by": by, "lanes": None if enough else 1}
    case.steps.append(f"on mix({weights}, schedule={schedule}, {options})")
    batches = drawn.on(mix(sources, weights, schedule=schedule, **options))

    loaders = make_loaders(batches, world_size, accumulate=accumulate)
    one_lane, dealt = loaders[0]._schedule.lanes == 1, run_epoch(loaders)
    _check_passes(drawn, dealt, one_lane)
    if len(dealt) > world_size:
        step = case.number(1, len(dealt) // world_size - 1)
        saver = make_loaders(batches, world_size, accumulate=accumulate)[
            case.number(0, world_size - 1)
        ]
        list(saver.take(step))
        loaders = make_loaders(
            drawn.on(mix(sources, {"a": 1, "b": 0}, **options)), case.number(1, 3)
        )
        for loader in loaders:
            loader.load_state_dict(saver.state_dict(), remix=True)
        before, rest = drawn.given(dealt[: step * world_size]), drawn.given(run_epoch(loaders))
        given, wanted = before["a"] + rest["a"], drawn.wanted("a")
        at = f"after a remix at step {step} of {case.steps}"
        expect(not rest["b"], f"A source with the weight 0 is drawn {at}.")
        expect(given == wanted if one_lane else given <= wanted, f"Exactly once: rows differ {at}.")
    return batches


def _single(case: Case, world_size: int, accumulate: int) -> Any:
    data, drawn = _source(case, "the rows"), _RandomPipeline(case, {None: case.rows})
    if streamed := isinstance(data, Stream) or case.choose(False, True):
        data = data if isinstance(data, Stream) else data.repeat(1)
        _row_operators(drawn)
        _order_operators(drawn, data)
    _batches(drawn, streamed)
    batches = drawn.on(data)
    given = drawn.given(run_epoch(make_loaders(batches, world_size, accumulate=accumulate)))
    expect(given[None] == drawn.wanted(None), f"Exactly once: the rows differ in {case.steps}.")
    return batches if given[None] else None


def _check_resume(case: Case, batches: Any, size: int, place: Any, workers: Any) -> None:
    """One rank's state goes on to the same batches with workers, and the same rows on other ranks."""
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
    batches = case.choose(_single, _mixture)(case, world_size, accumulate)
    if batches is not None:
        _check_resume(case, batches, world_size, {"accumulate": accumulate}, workers)
