"""A change of weights takes effect at its step, on all ranks, and loses and repeats nothing."""

import json
import re

import numpy as np
import pytest
from helpers import ROOT, same_batches
from streams.mixtures import (
    SHAPES,
    STRIDE,
    mixture,
    ranks,
    steps,
    tokens_from,
    tokens_in,
    tokens_of,
)

import packhorse as ph
from packhorse.util.hashing import digest

ONLY_A, ONLY_B, BOTH = {"a": 1, "b": 0}, {"a": 0, "b": 1}, {"a": 1, "b": 1}
PLACES = [
    (False, 1, 1),
    (True, 3, 1),
    pytest.param(False, 3, 2, marks=pytest.mark.slow),
    pytest.param(True, 4, 2, marks=pytest.mark.slow),
]


def flat(given):
    return [batch for step in given for batch in step]


@pytest.mark.parametrize(("streamed", "world_size", "accumulate"), PLACES)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_schedule_of_tokens_is_kept_to_the_step(shape, streamed, world_size, accumulate):
    rows = mixture(ONLY_A, 400, streamed, by="tokens", schedule={3000: ONLY_B})
    given = steps(ranks(SHAPES[shape](rows), world_size, accumulate=accumulate))
    first = next(n for n, step in enumerate(given) if len(tokens_from("b", [step])))
    assert len(tokens_in(given[:first])) <= 3000 + 36 * world_size  # The last documents are whole.
    assert len(tokens_in(given[: first + 1])) >= 3000
    assert not len(tokens_from("a", given[first + 1 :]))
    assert tokens_from("b", given).tolist() == tokens_of("b", 400).tolist()
    assert np.diff(tokens_from("a", given)).all()


@pytest.mark.parametrize("shape", ["greedy packs", "buckets", "rows"])
def test_rows_are_counted_over_lanes_that_move_at_different_paces(shape):
    rows = mixture(ONLY_A, 600, True, schedule={400: ONLY_B}, stop="never")
    given = steps(ranks(SHAPES[shape](rows), 4), 60)
    names = [[name for batch in step for name in batch.sources or ()] for step in given]
    first = next(n for n, step in enumerate(names) if "b" in step)
    assert sum(map(len, names[:first])) <= 400 <= sum(map(len, names[: first + 1]))
    assert [sum(step.count("a") for step in some) for some in (names, names[: first + 1])] == [
        400
    ] * 2


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_a_schedule_keeps_every_guarantee(shape):
    schedule = {150: BOTH, 160: ONLY_A, 500: ONLY_B}
    rows = mixture(ONLY_A, 40, True, by="tokens", schedule=schedule)
    ph.testing.check_pipeline(SHAPES[shape](rows), world_sizes=[2, 5], accumulate=2)


def test_the_schedule_of_a_source_that_is_a_mixture_is_kept():
    inner = mixture(ONLY_A, schedule={320: ONLY_B}, stop="never")
    given = steps(ranks(ph.mix({"inner": inner}, stop="never").bucket(8), 1), 50)
    assert not len(tokens_from("b", given[:40])) + len(tokens_from("a", given[40:]))


@pytest.mark.parametrize(("streamed", "world_size", "accumulate"), PLACES)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_remix_takes_effect_at_once_and_loses_nothing(shape, streamed, world_size, accumulate):
    def remixed(weights, state):
        batches = SHAPES[shape](mixture(weights, 400, streamed, by="tokens"))
        return ranks(batches, world_size, state, True, accumulate=accumulate)

    given, state, silent = [], None, {}
    for weights, count in [
        (BOTH, 4),
        (ONLY_A, 2),
        (ONLY_A, 2),
        (BOTH, 0),
        (BOTH, 2),
        (ONLY_B, None),
    ]:
        loaders = remixed(weights, state)
        given += (some := steps(loaders, count))
        silent = [name for name in weights if not weights[name]]
        assert not any(len(tokens_from(name, some)) for name in silent)
        assert not some or all(len(tokens_from(n, some)) for n in weights.keys() - silent)
        state = loaders[-1].state_dict()
    assert [step[0].step for step in given] == list(range(len(given)))
    # A lane's last token is in no window if it would be alone there, with no label.
    assert len(np.setdiff1d(tokens_of("b", 400), tokens_in(given))) <= (shape == "windows")
    assert np.diff(np.sort(tokens_in(given))).all()


@pytest.mark.parametrize(("streamed", "world_size", "accumulate"), PLACES[:3])
@pytest.mark.parametrize("shape", ["packs", "windows"])
def test_states_after_a_remix_resume_to_the_same_batches(shape, streamed, world_size, accumulate):
    before, after = (SHAPES[shape](mixture(w, 80, streamed)) for w in (BOTH, {"a": 3, "b": 1}))
    steps(loaders := ranks(before, world_size, accumulate=accumulate), 3)
    loaders = ranks(after, world_size, loaders[0].state_dict(), True, accumulate=accumulate)
    states, given = [], []
    for step in range(4):
        states.append(loaders[step % world_size].state_dict())
        given += steps(loaders, 1)
    given += steps(loaders, 6)
    for step, state in enumerate(states):
        resumed = ranks(after, world_size, state, accumulate=accumulate)
        assert same_batches(flat(steps(resumed, 10 - step)), flat(given[step:]))


def test_the_shares_after_a_remix_are_the_new_ones_and_a_schedule_counts_what_was_given():
    before = mixture(BOTH, 9000, by="tokens", stop="never").pack(512).batch(2)
    given = steps(loaders := ranks(before, 1), 20)
    options = {"by": "tokens", "stop": "never", "schedule": {60_000: {"a": 0, "b": 0, "c": 1}}}
    after = mixture({"a": 9, "b": 1, "c": 0}, 9000, **options).pack(512).batch(2)
    assert len(json.dumps(loaders[0].state_dict())) < 2000
    rest = steps(ranks(after, 1, loaders[0].state_dict(), True), 45)
    first = next(n for n, step in enumerate(rest) if len(tokens_from("c", [step])))
    assert (
        len(tokens_in(given + rest[:first])) <= 60_036 <= len(tokens_in(given + rest[: first + 1]))
    )
    share = len(tokens_from("a", rest[:first])) / len(tokens_in(rest[:first]))
    assert share == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("shape", ["packs", "rows", "windows"])
def test_a_remix_passes_through_filters_maps_and_take(shape):
    def batches(weights):
        rows = mixture(weights, 200).map(dict).filter(lambda row: len(row["input_ids"]) % 3)
        return SHAPES[shape](rows.take(10_000))

    given = steps(loaders := ranks(batches(BOTH), 1), 9)
    rest = steps(ranks(batches(ONLY_B), 1, loaders[0].state_dict(), True))
    assert not len(tokens_from("a", rest))
    wanted = steps(ranks(batches(ONLY_B), 1))
    assert tokens_from("b", given + rest).tolist() == tokens_from("b", wanted).tolist()


def test_take_counts_only_the_rows_that_were_given_before_a_remix():
    before, after = (mixture(w, stop="never").take(500).bucket(4) for w in (BOTH, ONLY_B))
    given = steps(loaders := ranks(before, 1), 30)
    given += steps(ranks(after, 1, loaders[0].state_dict(), True))
    assert sum(len(batch.rows) for batch in flat(given)) == 500


@pytest.mark.parametrize(
    "then",
    [
        lambda rows: rows.map(lambda c: {"input_ids": c["input_ids"][::2]}, batched=True),
        lambda rows: rows.skip(5),
    ],
    ids=["batched map", "skip"],
)
def test_where_rows_cannot_go_back_a_remix_is_refused_and_a_schedule_works(then):
    def batches(weights, **options):
        return then(mixture(weights, 3000, stop="never", **options)).batch(600)

    steps(loaders := ranks(batches(BOTH), 1), 3)
    state = loaders[0].state_dict()
    with pytest.raises(ph.StateError, match="give the new ones in schedule=") as refusal:
        steps(ranks(batches(ONLY_B), 1, state, True), 1)
    count = int(re.search(r"before ([\d,]+) rows", str(refusal.value))[1].replace(",", ""))
    rest = steps(ranks(batches(BOTH, schedule={count + 1: ONLY_B}), 1, state, True), 20)
    kept = flat(steps(loaders, 1))[0]["input_ids"][:100]
    assert (rest[0][0]["input_ids"][:100, :2] == kept[:, :2]).all()
    assert not len(tokens_from("a", rest[-1:]))


def test_a_damaged_list_of_used_rows_is_refused():
    steps(loaders := ranks(mixture(BOTH).bucket(4), 1), 3)
    steps(loaders := ranks(mixture(ONLY_A).bucket(4), 1, loaders[0].state_dict(), True), 1)
    fields = json.loads(json.loads(loaders[0].state_dict()["packhorse"])["states"][-1])
    del fields["check"]
    fields["mark"]["position"][1][4]["b"][0] = "AAAA"
    state = {"packhorse": json.dumps(fields | {"check": digest(fields)[:8]})}
    with pytest.raises(ph.StateError, match="The state is damaged"):
        steps(ranks(mixture(ONLY_A).bucket(4), 1, state), 1)


OLD = {
    f"{shape}, {how}, {world_size} ranks": (shape, how, world_size)
    for shape in ("packs", "buckets", "rows", "windows")
    for how in ("scheduled", "remixed")
    for world_size in (1, 3)
}


def old_batches(shape, how, world_size, weights=None):
    """A remixed run had the weights BOTH for its first two steps."""
    options = {"schedule": {900: BOTH, 1500: ONLY_B}} if how == "scheduled" else {}
    weights = weights or (ONLY_A if how == "scheduled" else {"a": 1, "b": 9})
    return SHAPES[shape](mixture(weights, 400, world_size > 1, by="tokens", **options))


@pytest.mark.parametrize("name", OLD)
def test_states_of_version_1_resume_in_the_middle_of_a_window(name):
    """The file has each state, and the runs of tokens that had been handed over before it."""
    golden = json.loads((ROOT / "tests/golden/mixture-states-v1.json").read_text())[name]
    shape, _, world_size = OLD[name]
    state = {"packhorse": golden["state"]}
    before = np.concatenate([np.arange(*run) for run in golden["given"]])

    loaders = ranks(old_batches(*OLD[name]), world_size, state)
    given = steps(loaders, 2)
    given += steps(ranks(old_batches(*OLD[name]), world_size, loaders[0].state_dict()))
    tokens = np.sort(np.append(before, tokens_in(given)))
    assert digest(tokens.tolist()) == golden["all"]

    remixed = SHAPES[shape](mixture(ONLY_B, 400, world_size > 1, by="tokens"))
    given = steps(ranks(remixed, world_size, state, True))
    tokens = np.sort(np.append(before[before > STRIDE], tokens_in(given)))
    assert tokens.tolist() == tokens_of("b", 400).tolist()


@pytest.mark.parametrize("name", OLD)
def test_states_of_version_3_resume_to_the_same_batches(name):
    golden = json.loads((ROOT / "tests/golden/mixture-states-v3.json").read_text())[name]
    given = steps(ranks(old_batches(*OLD[name]), OLD[name][2], {"packhorse": golden["state"]}), 12)
    assert [digest(batch["input_ids"].tolist())[:8] for batch in flat(given)] == golden["batches"]
