"""Budgets, limits on repeats, ramps and plans, against draws that are counted in plain Python."""

import json
import re
from collections import Counter

import numpy as np
import pytest
from helpers import documents, loader, numbers, same_batches
from streams.mixtures import (
    SHAPES,
    STRIDE,
    lengths_of,
    mixture,
    ranks,
    source,
    steps,
    tokens_from,
    tokens_in,
    tokens_of,
)

import packhorse as ph
from packhorse.loader.envelope import checksum_of

ONLY_A, ONLY_B, BOTH = {"a": 1, "b": 0}, {"a": 0, "b": 1}, {"a": 1, "b": 1}
LONGEST = 36
slow = pytest.mark.slow


def flat(given):
    return [batch for step in given for batch in step]


def draws(mixed, **options):
    """The source and the length of each row, in the order in which they come."""
    given = list(loader(mixed.batch(512), **options))
    return [np.concatenate([getattr(b, k) for b in given]) for k in ("sources", "lengths")]


def unsized(data):
    return data.stream().filter(lambda rows: [True] * len(rows["input_ids"]), batched=True)


@pytest.mark.parametrize(("streamed", "world_size"), [(False, 1), (False, 3), (True, 3)])
@pytest.mark.parametrize("budget", [1, 1024, pytest.param(2501, marks=slow)])
def test_a_budget_of_rows_is_exact_on_any_ranks(budget, streamed, world_size):
    batches = mixture({"a": 3, "b": 1}, 300, streamed, by="rows", stop=budget).batch(64)
    names = [
        name for batch in flat(steps(ranks(batches, world_size))) for name in batch.sources or ()
    ]
    assert len(names) == budget
    assert abs(names.count("b") - budget / 4) <= world_size


@slow
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_budget_of_tokens_holds_through_a_resume_on_other_ranks(shape, streamed):
    lanes = 4 if streamed else 1
    rows = mixture(BOTH, 400, streamed, by="tokens", stop=3e4, lanes=lanes)
    whole = np.sort(tokens_in(steps(ranks(SHAPES[shape](rows), 1))))
    assert 30_000 - lanes <= len(whole) < 30_000 + LONGEST * lanes
    first = ranks(SHAPES[shape](rows), 4)
    given = steps(first, 40)
    given += steps(ranks(SHAPES[shape](rows), 2, first[1].state_dict()))
    assert np.sort(tokens_in(given)).tolist() == whole.tolist()


def test_a_budget_gives_the_first_rows_of_the_endless_mixture_and_has_a_length():
    budgeted = loader(mixture(BOTH, 100, by="rows", stop=2048).batch(256))
    endless = loader(mixture(BOTH, 100, stop="never").batch(256))
    assert len(budgeted) == 8
    assert same_batches(list(budgeted), list(endless.take(8)))
    assert len(list(ph.mix({"a": numbers(3).repeat()}, stop=10))) == 10


def test_a_budget_is_in_the_state_and_max_epochs_is_not():
    def made(**options):
        return loader(mixture(BOTH, 100, by="tokens", **options).pack(64).batch(2))

    limited, free = made(stop=9000, max_epochs=9), made(stop=9000)
    assert same_batches(list(limited.take(3)), list(free.take(3)))
    assert limited.state_dict() == free.state_dict()
    with pytest.raises(ph.StateError, match="stop"):
        made(stop=9001).load_state_dict(free.state_dict())


@slow
@pytest.mark.parametrize("streamed", [False, True])
def test_a_budget_with_a_ramp_keeps_every_guarantee(streamed):
    rows = mixture(ONLY_A, 24, streamed, by="tokens", stop=900, schedule={(100, 700): ONLY_B})
    ph.testing.check_pipeline(rows.pack(32).batch(3), world_sizes=[2])


@pytest.mark.parametrize(
    "make",
    [
        lambda text, **by: ph.mix({"a": text.tokenize("bytes")}, stop=10**9, **by),
        lambda text, **by: ph.mix({"a": text.stream().tokenize("bytes")}, stop=10**9, **by),
        lambda text, **by: ph.mix({"a": text}, stop=1e9, **by).tokenize("bytes"),
    ],
)
def test_a_budget_over_tokens_must_say_what_it_counts(make):
    text = ph.from_dict({"text": ["some words"] * 4})
    with pytest.raises(ph.PipelineError, match='stop=1_000_000_000 could be.*by="tokens"'):
        make(text)
    assert make(text, by="rows").plan(quiet=True).sources["a"].rows == 10**9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": 0}, "at least 1"),
        ({"stop": 1.5}, "whole number"),
        ({"stop": True}, "whole number"),
        ({"stop": float("inf")}, "whole number"),
        ({"stop": "last"}, "must be one of"),
        ({"stop": 9, "max_epochs": {"c": 1}}, 'names "c"'),
        ({"stop": 9, "max_epochs": 0}, "above 0"),
        ({"stop": 9, "max_epochs": {"a": float("nan")}}, "above 0"),
        ({"stop": "never", "max_epochs": 2}, "Give stop= the number of rows"),
        ({"stop": "all", "max_epochs": 2}, "3.00 epochs"),
        ({"schedule": {(5, 5): BOTH}}, "at least 6"),
        ({"schedule": {(1, 2, 3): BOTH}}, "whole number"),
        ({"schedule": {(0, 9): BOTH, 4: BOTH}}, "still moving up to 9"),
        ({"schedule": {(0, 9): BOTH, (8, 12): BOTH}}, "still moving up to 9"),
    ],
)
def test_a_budget_or_a_ramp_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(ph.PipelineError, match=message):
        ph.mix({"a": numbers(10), "b": numbers(30)}, **options)


def test_too_many_repeats_are_refused_at_once_with_ways_out_that_work():
    sources = {"small": documents([10] * 100), "large": documents([10] * 900)}

    def mixed(stop, share=0.25):
        weights = {"small": share, "large": 1 - share}
        return ph.mix(sources, weights, by="tokens", stop=stop, max_epochs={"small": 2.5})

    with pytest.raises(
        ph.PipelineError, match='5,000 from "small", which has 1,000. That is 5'
    ) as e:
        mixed(20_000)
    budget, share = re.search(r"stop=(\S+) or less.*may be (\S+)%", str(e.value)).groups()
    assert (int(budget), float(share)) == (pytest.approx(10_000, abs=1), 12.5)
    for way_out in (mixed(int(budget)), mixed(10_000), mixed(20_000, float(share) / 100)):
        names, lengths = draws(way_out)
        assert lengths[names == "small"].sum() == pytest.approx(2500, abs=10)
    with pytest.raises(ph.PipelineError, match="max_epochs allows 2.5"):
        mixed(10_001)


@pytest.mark.parametrize(("overflow", "kept"), [("truncate", 600), ("drop", 200)])
def test_what_packs_leave_out_counts_against_max_epochs(overflow, kept):
    mixed = ph.mix({"a": documents([4, 36] * 50)}, by="tokens", stop=2000, max_epochs=1)
    mixed.pack(8)
    with pytest.raises(ph.PipelineError, match=f"has {kept} that go into packs.*stop={kept} "):
        mixed.pack(8, overflow={"a": overflow})
    mixed = ph.mix({"a": documents([4, 36] * 50)}, by="tokens", stop=kept, max_epochs=1)
    tokens = tokens_in([list(loader(mixed.pack(8, overflow=overflow).batch(50)))])
    assert len(tokens) == len(set(tokens.tolist())) == kept


@pytest.mark.parametrize("resumed", [0, pytest.param(30, marks=slow), pytest.param(65, marks=slow)])
@pytest.mark.parametrize("most", [pytest.param(2, marks=slow), 1.5])
def test_a_stream_is_stopped_before_it_goes_beyond_max_epochs(most, resumed):
    def made(stop):
        sources = {"a": unsized(documents([2] * 3000)), "b": documents([2] * 50)}
        mixed = ph.mix(sources, by="tokens", stop=stop, max_epochs={"a": most})
        return loader(mixed.batch(100), workers=0)

    run = made(10**6)
    if resumed:
        list(run.take(resumed))
        state, run = run.state_dict(), made(10**6)
        run.load_state_dict(state)
    with pytest.raises(ph.DataError, match=f'"a" is about to go beyond max_epochs={most}') as e:
        all(True for _ in run)
    budget = int(re.search(r"stop= of ([\d,]+\d)", str(e.value))[1].replace(",", ""))
    names = Counter(name for batch in made(budget) for name in batch.sources)
    assert 3000 * most - 512 * (most % 1 > 0) <= names["a"] <= 3000 * most


@slow
def test_a_stream_is_held_to_a_fraction_through_a_change_of_weights():
    def made(weights):
        sources = {"a": unsized(documents([2] * 9000)), "b": documents([2] * 50)}
        mixed = ph.mix(sources, weights, by="tokens", stop=10**6, max_epochs={"a": 1.5})
        return loader(mixed.batch(100), workers=0)

    first, second = made(BOTH), made(ONLY_A)
    list(first.take(30))
    second.load_state_dict(first.state_dict(), remix=True)
    with pytest.raises(ph.DataError, match=r"after 2[89],\d+ tokens|after 30,0\d\d tokens"):
        all(True for _ in second)


def test_a_mixture_that_ends_with_its_first_source_keeps_one_epoch():
    mixed = ph.mix({"a": numbers(50), "b": numbers(3500)}, {"a": 1, "b": 1000}, max_epochs=1)
    assert mixed.plan(quiet=True).sources["b"].rows == 3500
    with pytest.raises(ph.DataError, match='nothing can be drawn from "b"'):
        ph.mix({"a": numbers(5), "b": numbers(5).take(0)}).plan()


def test_a_large_source_is_measured_by_its_offsets():
    large = ph.from_tokens(np.ones(2**23 + 2, np.uint8), np.arange(0, 2**23 + 3, 2))
    plan = ph.mix({"a": large}, by="tokens", stop=2**24 + 4).pack(8).plan(quiet=True)
    assert plan.sources["a"] == ph.SourceTotal(2**23 + 2, 2**24 + 4, 1.0, 2.0)


def test_a_limit_that_could_not_be_kept_is_refused():
    with pytest.raises(ph.PipelineError, match="repeats its rows itself"):
        ph.mix({"a": numbers(9).repeat(3)}, stop=9, max_epochs=4)
    with pytest.raises(ph.PipelineError, match="at least 1, or .cache"):
        ph.mix({"a": unsized(documents([2] * 9))}, by="rows", stop=4, max_epochs=0.5)
    ph.mix({"a": unsized(documents([2] * 9)).cache()}, by="rows", stop=4, max_epochs=0.5)


def share_of_b(count):
    """The schedule of RAMPS, as a function."""
    return np.interp(count, [0, 4000, 24_000, 30_000], [0.25, 0.25, 1, 0.5]) * (count < 36_000)


RAMPS = {(4e3, 24e3): {"a": 0, "b": 7}, (24_000, 30_000): BOTH, 36_000: ONLY_A}


@pytest.mark.parametrize("by", ["tokens", pytest.param("rows", marks=slow)])
def test_the_draws_follow_a_ramp_at_every_point(by):
    names, lengths = draws(mixture({"a": 30, "b": 10}, by=by, stop=40_000, schedule=RAMPS))
    costs = lengths if by == "tokens" else np.ones(len(names), int)
    expected = np.cumsum(share_of_b(np.arange(40_100) + 0.5))[np.cumsum(costs) - 1]
    off = np.abs(np.cumsum(costs * (names == "b")) - expected)
    assert off.max() <= 9 * costs.max()  # Draws are shuffled in groups of 16.
    assert off[1023::1024].max() <= 3 * costs.max()


def test_a_ramp_over_a_long_run_does_not_overflow():
    sources = {"a": numbers(50), "b": numbers(50)}
    mixed = ph.mix(sources, {"a": 3, "b": 1}, stop=1e18, schedule={(0, 1e18): ONLY_B})
    (batch,) = loader(mixed.batch(1024)).take(1)
    assert Counter(batch.sources) == {"a": 768, "b": 256}
    assert mixed.plan(quiet=True).sources["b"].share == pytest.approx(0.625)


@slow
def test_a_ramp_on_several_lanes_follows_the_count_of_all_and_has_no_fillers():
    rows = mixture(ONLY_A, 700, True, by="rows", stop=16_000, schedule={(0, 16_000): ONLY_B})
    given = steps(ranks(rows.batch(250), 4))
    assert not any(batch.filler for batch in flat(given))
    found = [sum(batch.sources.count("b") for batch in step) for step in given]
    assert found == pytest.approx([1000 * (n + 0.5) / 16 for n in range(16)], abs=25)


@slow
@pytest.mark.parametrize(("streamed", "world_size"), [(False, 1), (True, 3)])
@pytest.mark.parametrize("shape", ["packs", "windows"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({(0, 20_000): ONLY_B}, {(0, 9000): ONLY_B}),
        ({(0, 20_000): ONLY_B}, {}),
        ({}, {(0, 20_000): ONLY_B}),
    ],
)
def test_a_remix_within_a_ramp_loses_and_repeats_nothing(old, new, shape, streamed, world_size):
    def made(schedule):
        rows = mixture(BOTH, 1500, streamed, by="tokens", stop=20_000, schedule=schedule)
        return SHAPES[shape](rows)

    first = ranks(made(old), world_size)
    given = steps(first, 60 // world_size)
    with pytest.raises(ph.StateError):
        ranks(made(new), world_size, first[0].state_dict())
    second = ranks(made(new), world_size, first[0].state_dict(), remix=True)
    given += steps(second, 5)
    rest = steps(ranks(made(new), world_size, second[-1].state_dict()))
    assert same_batches(flat(rest), flat(steps(second, len(rest))))
    tokens = tokens_in(given + rest)
    assert len(set(tokens.tolist())) == len(tokens) == pytest.approx(20_000, abs=LONGEST * 3)
    done, end = len(tokens_in(given[: 60 // world_size])), next(iter(new), (0, np.inf))[1]
    expected = np.minimum(1, 0.5 + 0.5 * np.arange(done, 20_000) / end).sum()
    found = len(tokens_from("b", (given + rest)[60 // world_size :]))
    assert found == pytest.approx(expected, abs=250)


@pytest.mark.parametrize(
    "weights", [[[0, {"a": [1, 1]}]], [[0, {"a": [1, 0]}], [9, {"a": 1}]], [[0, {"a": [1]}]]]
)
def test_a_state_with_a_ramp_that_no_mixture_has_is_refused(weights):
    run = loader(mixture(BOTH, 50, schedule={(0, 90): ONLY_B}).batch(4))
    list(run.take(2))
    ((key, text),) = run.state_dict().items()
    fields = json.loads(text)
    del fields["check"]
    fields["pipeline"]["weights"] = weights
    with pytest.raises(ph.StateError, match="damaged"):
        run.load_state_dict({key: json.dumps(fields | {"check": checksum_of(fields)})})


@pytest.mark.parametrize("overflow", ["split", pytest.param("drop", marks=slow)])
def test_the_plan_is_what_each_stage_draws(overflow):
    rows = mixture({"a": 3, "b": 1}, 300, by="tokens", stop=40_000, schedule=RAMPS)
    packs = rows.pack(24, overflow=overflow).batch(64)
    plan, tokens = packs.plan(quiet=True), tokens_in([list(loader(packs))])
    bounds = [(0, 4000), (4000, 24_000), (24_000, 30_000), (30_000, 36_000), (36_000, 40_000)]
    assert [(each.start, each.stop) for each in plan.stages] == bounds
    assert [each.ramp for each in plan.stages] == [False, True, True, False, False]
    parts = [(each.sources, tokens[each.start : each.stop]) for each in plan.stages]
    for totals, some in [*parts, (plan.sources, tokens)]:
        for number, name in enumerate("ab"):
            found, lengths = (some // STRIDE == number).sum(), lengths_of(name, 300)
            size = lengths[(lengths <= 24) | (overflow == "split")].sum()
            assert totals[name].tokens == pytest.approx(found, abs=3 * LONGEST)
            assert totals[name].share == pytest.approx(found / len(some), abs=0.02)
            assert totals[name].epochs == pytest.approx(found / size, abs=0.03)


@pytest.mark.parametrize("stop", ["first", "all"])
def test_the_plan_finds_where_the_sources_run_out(stop):
    sources = {"a": source("a", 200, False), "b": source("b", 900, True)}
    mixed = ph.mix(sources, {"a": 1, "b": 2}, stop=stop, schedule={(100, 500): {"a": 1, "b": 9}})
    plan, (names, lengths) = mixed.plan(quiet=True), draws(mixed)
    for name, total in plan.sources.items():
        assert total.rows == pytest.approx((names == name).sum(), abs=10)
        assert total.tokens == pytest.approx(lengths[names == name].sum(), rel=0.04)
    by_tokens = mixed.plan(tokens=int(lengths.sum()), quiet=True)
    assert by_tokens.stages[-1].stop == pytest.approx(len(names), rel=0.02)


def test_the_plan_is_printed_safely_and_reads_no_stream(capsys):
    def never():
        raise AssertionError
        yield

    sources = {"a\x1b[2J": source("a", 100, False), "b": ph.from_generator(never)}
    mixed = ph.mix(sources, by="tokens", stop="never", schedule={600: {"a\x1b[2J": 0, "b": 1}})
    plan, epochs = mixed.plan(tokens=1e3), 300 / len(tokens_of("a", 100))
    assert capsys.readouterr().out == f"{plan}\n" == f"{plan!r}\n"
    assert str(plan).splitlines() == [
        "stage         source    tokens   share  epochs",
        f"0 to 600      a\\x1b[2J     300   50.0%    {epochs:.2f}",
        "              b            300   50.0%       ?",
        "600 to 1,000  a\\x1b[2J       0    0.0%    0.00",
        "              b            400  100.0%       ?",
        f"in all        a\\x1b[2J     300   30.0%    {epochs:.2f}",
        "              b            700   70.0%       ?",
    ]
    assert "\x1b" not in plan._repr_html_()
    assert json.loads(json.dumps(plan.to_dict()))["sources"]["b"]["tokens"] == 700
    with pytest.raises(ph.PipelineError, match=r"\.plan\(tokens=10"):
        mixed.plan()
    with pytest.raises(ph.PipelineError, match='not known for "b"'):
        mixed.plan(rows=9)
    with pytest.raises(ph.PipelineError, match="Begin with ph.mix"):
        sources["b"].plan()
