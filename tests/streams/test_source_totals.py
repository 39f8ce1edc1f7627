"""``stats().sources`` against the tokens of the batches themselves, counted in plain Python."""

import json
import pickle

import numpy as np
import pytest
from helpers import documents, loader, numbers
from streams.mixtures import (
    SHAPES,
    lengths_of,
    mixture,
    ranks,
    source,
    steps,
    tokens_from,
    tokens_of,
)

import packhorse as ph

WEIGHTS, BOTH = {"a": 3, "b": 1}, {"a": 1, "b": 1}
slow = pytest.mark.slow


def counted(given, size):
    """Each source's documents that are begun, and its tokens, in the batches of some steps."""
    found = {}
    for name in "ab":
        firsts = tokens_of(name, size)[np.cumsum(lengths_of(name, size)) - lengths_of(name, size)]
        tokens = tokens_from(name, given)
        found[name] = int(np.isin(tokens, firsts).sum()), len(tokens)
    return found


def told(each):
    return {name: (total.rows, total.tokens) for name, total in each.stats().sources.items()}


def quick(values, *fast):
    return [each if each in fast else pytest.param(each, marks=slow) for each in values]


@pytest.mark.parametrize("stop", quick(["never", 10**6], "never"))
@pytest.mark.parametrize("shape", quick(SHAPES, "packs", "windows"))
def test_the_totals_are_those_of_all_ranks_and_of_the_whole_run(shape, stop):
    batches = SHAPES[shape](mixture(WEIGHTS, 500, by="tokens", stop=stop))
    first = ranks(batches, 2)
    assert told(first[0]) == {"a": (0, 0), "b": (0, 0)}
    given = steps(first, 7)
    assert told(first[0]) == told(first[1]) == counted(given, 500)
    given += steps(first, 330 if shape in ("packs", "windows") else 200)
    (second,) = ranks(batches, 1, first[1].state_dict())
    assert told(second) == told(first[0]) == counted(given, 500)
    given += steps([second], 9)
    assert told(second) == counted(given, 500)
    stats, tokens = second.stats(), {name: n for name, (_, n) in counted(given, 500).items()}
    assert stats.sources_note == "epoch 0, on all ranks"
    assert stats.sources["b"].share == tokens["b"] / (tokens["a"] + tokens["b"])
    assert stats.sources["a"].epochs == tokens["a"] / len(tokens_of("a", 500)) > 1


@slow
@pytest.mark.parametrize(("streamed", "stop"), [(False, "never"), (False, 10**6), (True, 10**6)])
@pytest.mark.parametrize("shape", ["packs", "buckets", "windows"])
def test_the_totals_go_on_through_a_change_of_weights(shape, streamed, stop):
    old, new = (
        SHAPES[shape](mixture(weights, 900, streamed, by="tokens", stop=stop, lanes=1))
        for weights in (WEIGHTS, {"a": 0, "b": 1})
    )
    first = ranks(old, 1)
    given = steps(first, 45)
    second = ranks(new, 2, first[0].state_dict(), remix=True)
    assert told(second[0]) == counted(given, 900)
    given += steps(second, 5)
    third = ranks(new, 1, second[0].state_dict())
    given += steps(third, 5)
    assert told(third[0]) == counted(given, 900)


@slow
@pytest.mark.parametrize("overflow", ["drop", "truncate"])
def test_what_packs_leave_out_is_not_counted_and_the_end_is_the_plan(overflow):
    def made(stop):
        return (
            mixture(WEIGHTS, 500, by="tokens", stop=stop)
            .pack(20, overflow=overflow, window=99)
            .batch(9)
        )

    run = ranks(made(30_000), 1)
    given = steps(run)
    assert told(run[0]) == counted(given, 500)
    for name, planned in made(30_000).plan(quiet=True).sources.items():
        found = run[0].stats().sources[name]
        assert (found.tokens, found.epochs) == pytest.approx((planned.tokens, planned.epochs), 0.01)
    given = steps(run, 2)
    assert (told(run[0]), run[0].stats().sources_note) == (
        counted(given, 500),
        "epoch 1, on all ranks",
    )
    run = ranks(made("never"), 1)
    given = steps(run, 150)
    assert told(ranks(made("never"), 1, run[0].state_dict())[0]) == counted(given, 500)


@slow
@pytest.mark.parametrize("shape", ["packs", "windows"])
def test_on_several_lanes_each_rank_estimates_and_their_mean_is_exact(shape):
    batches = SHAPES[shape](
        mixture(WEIGHTS, 500, True, by="tokens", stop=10**6, schedule={999: BOTH})
    )
    first = ranks(batches, 4)
    given = steps(first, 90)
    assert first[0].stats().sources_note.endswith("estimated from 1 of 4 lanes")
    assert told(ranks(batches, 4, first[2].state_dict())[2]) == told(first[2])
    second = ranks(batches, 2, first[2].state_dict())
    given += steps(second, 11)
    for name, expected in counted(given, 500).items():
        assert tuple(np.mean([told(each)[name] for each in second], axis=0)) == expected
        assert told(second[0])[name][1] == pytest.approx(expected[1], rel=0.15)
    (alone,) = ranks(batches, 1, second[0].state_dict())
    given += steps([alone], 1)
    assert (told(alone), alone.stats().sources_note) == (
        counted(given, 500),
        "epoch 0, on all ranks",
    )


@slow
@pytest.mark.parametrize("stop", ["never", 10**6])
def test_a_stream_is_counted_from_the_resume_unless_there_is_a_budget(stop):
    def odd(rows):
        return [len(ids) % 2 == 1 for ids in rows["input_ids"]]

    sources = {name: source(name, 900, True).filter(odd, batched=True) for name in "ab"}
    batches = SHAPES["packs"](ph.mix(sources, by="tokens", stop=stop, lanes=1))
    first = ranks(batches, 1)
    before = steps(first, 700)
    first[0].close()
    before += steps(first, 3)
    assert told(first[0]) == counted(before, 900)
    size = sum(n for n in lengths_of("a", 900) if n % 2)
    assert first[0].stats().sources["a"].epochs == counted(before, 900)["a"][1] / size
    second = ranks(batches, 1, first[0].state_dict())
    after = steps(second, 20)
    assert told(second[0]) == counted(after if stop == "never" else before + after, 900)
    assert ("since the resume" in second[0].stats().sources_note) == (stop == "never")


@slow
def test_steps_after_the_mixture_are_in_the_totals():
    texts = {name: ph.from_dict({"text": [name * n for n in range(1, 60)]}) for name in "ab"}
    rows = ph.mix(texts, stop="never").filter(lambda row: len(row["text"]) % 3).take(70)
    run = loader(rows.tokenize("bytes", eos=False).batch(8), workers=0)
    given = list(run)
    names, lengths = (
        np.concatenate([getattr(b, k) for b in given]) for k in ("sources", "lengths")
    )
    assert told(run) == {k: ((names == k).sum(), lengths[names == k].sum()) for k in "ab"}


@slow
def test_windows_over_a_mixture_can_be_a_source_of_another():
    inner = mixture(WEIGHTS, 50, stop="never").windows(8)
    run = loader(ph.mix({"x": inner, "y": inner, "z": inner}, stop="never").batch(48))
    list(run.take(1))
    assert [rows for rows, _ in told(run).values()] == [16] * 3


def test_rows_without_tokens_are_counted_and_shown():
    batches = ph.mix({"a\x1b": numbers(40), "b": numbers(400)}, stop="never").batch(1024)
    run = loader(batches)
    list(run.take(3))
    (resumed := loader(batches)).load_state_dict(run.state_dict())
    expected = {"rows": 1536, "tokens": None, "share": 0.5, "epochs": 3.84}
    for each in (run, resumed, pickle.loads(pickle.dumps(resumed))):
        assert json.loads(json.dumps(each.stats().to_dict()))["sources"]["b"] == expected
    assert "from a\\x1b" in str(run.stats())
    assert "50.0% (1,536 rows, 38.40 epochs)" in str(run.stats())
    assert loader(numbers(4).stream().batch(2)).stats().sources == {}


@slow
def test_new_weights_are_held_to_max_epochs_with_what_is_gone():
    def made(weights, stop=4000, **options):
        sources = {"a": documents([10] * 200), "b": documents([10] * 900)}
        return loader(
            ph.mix(sources, weights, by="tokens", stop=stop, **options).pack(10).batch(10)
        )

    first = made({"a": 1, "b": 0})
    list(first.take(15))
    second = made(BOTH, max_epochs=1)
    second.load_state_dict(first.state_dict(), remix=True)
    with pytest.raises(ph.PipelineError, match='2,750 from "a".*stop=2_500 '):
        next(iter(second))
    third = made({"a": 1, "b": 4}, max_epochs=1)
    third.load_state_dict(first.state_dict(), remix=True)
    assert sum(batch.sources.count("a") for batch in third) == 50
    assert third.stats().sources["a"].epochs == 1
