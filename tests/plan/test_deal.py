import numpy as np
import pytest
from helpers import documents, loader, numbers, rows_in
from hypothesis import given, settings
from hypothesis import strategies as st

import packhorse as ph
from packhorse.plan.batchers import WINDOW
from packhorse.testing.guarantees import make_loaders, run_epoch


def sizes(rows, size, world_size, drop_last=False, **options):
    batches = numbers(rows).batch(size, drop_last=drop_last)
    return [len(batch.rows) for batch in run_epoch(make_loaders(batches, world_size, **options))]


def test_the_last_batch_is_short_or_dropped():
    assert sizes(1050, 64, 1) == [64] * 16 + [26]
    assert sizes(1050, 64, 1, drop_last=True) == [64] * 16
    assert len(numbers(1050).batch(64)) == len(loader(numbers(1050).batch(64))) == 17


def test_the_end_is_split_to_go_round():
    assert sizes(1050, 64, 4) == [64] * 16 + [7, 7, 6, 6]
    assert sizes(1050, 64, 2, accumulate=2) == [64] * 16 + [7, 7, 6, 6]
    assert sizes(1050, 64, 3, drop_last=True) == [64] * 15


@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 9))
def test_fillers_come_only_when_rows_are_too_few(rows, size, world_size):
    found = sizes(rows, size, world_size)
    assert found.count(0) == max(0, len(found) - rows)
    assert sum(found) == rows
    assert max(found) <= size


@pytest.mark.parametrize("world_size", [1, 3, 16])
def test_a_metric_is_the_same_on_any_number_of_ranks(world_size):
    batches = run_epoch(make_loaders(numbers(10).batch(4), world_size))
    assert sum(batch["x"].sum() for batch in batches) == 45
    assert sum(batch.filler for batch in batches) == max(0, world_size - 10)


def test_packed_epochs_have_the_length_that_was_announced_on_every_rank():
    lengths = np.random.default_rng(0).integers(1, 300, 1000)
    loaders = make_loaders(documents(lengths).shuffle(seed=0).pack(256, window=100).batch(3), 4)
    for _ in range(3):
        announced = {len(each) for each in loaders}
        assert announced == {len(run_epoch(loaders)) / 4}


@settings(max_examples=40)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.data())
def test_every_token_comes_once_whatever_changes_at_each_resume(lengths, data):
    packs = documents([1, *lengths]).shuffle(seed=3).pack(6, window=data.draw(st.integers(1, 9)))
    expected = [pack["input_ids"].tolist() for pack in packs]
    state, given_out, epoch = None, [], 0
    while epoch == 0:
        size, world_size, accumulate = (data.draw(st.integers(1, 3)) for _ in range(3))
        loaders = make_loaders(packs.batch(size), world_size, state, accumulate=accumulate)
        steps = len(loaders[0]) - loaders[0].step
        iterators = list(map(iter, loaders))
        for _ in range(min(steps, data.draw(st.integers(1, 3)))):
            given_out += map(next, iterators)
        if steps == 0:
            assert run_epoch(loaders) == []
        state, epoch = loaders[0].state_dict(), loaders[0].epoch
    real = [batch for batch in given_out if not batch.filler]
    assert [pack for batch in real for pack in batch["input_ids"].tolist()] == expected


def test_half_the_ranks_with_twice_the_accumulation_get_the_same_steps():
    batches = documents(range(1, 40)).shuffle(seed=0).pack(40).batch(2)
    whole = run_epoch(make_loaders(batches, 4))
    for steps in range(len(whole) // 4):
        before = make_loaders(batches, 4)[0]
        list(before.take(steps))
        after = run_epoch(make_loaders(batches, 2, before.state_dict(), accumulate=2))
        assert rows_in(after) == rows_in(whole[4 * steps :])
        assert [b.step_targets for b in after] == [b.step_targets for b in whole[4 * steps :]]


def test_batches_run_across_windows():
    batches = numbers(2 * WINDOW + 5).shuffle(seed=0).batch(9999)
    ph.testing.check_pipeline(batches, world_sizes=[3])
    given_out = list(loader(batches))
    assert [len(batch.rows) for batch in given_out[:-1]] == [9999] * 13
    assert np.array_equal(
        np.sort(np.concatenate([b["x"] for b in given_out])), range(2 * WINDOW + 5)
    )


def test_a_late_resume_plans_one_window(monkeypatch):
    docs = documents([3, 4, 5] * 2000)
    batches = docs.shuffle(seed=0).pack(8, window=100).batch(2)
    before = loader(batches)
    list(before.take(len(before) - 50))
    state, asked, tokens = before.state_dict(), [], docs._pipeline.source.sequences("input_ids")
    counted = tokens._replace(lengths=lambda rows: asked.append(len(rows)) or tokens.lengths(rows))
    monkeypatch.setattr(docs._pipeline.source, "sequences", lambda column: counted)
    after = loader(batches)
    after.load_state_dict(state)
    assert ph.testing.same_batch(next(iter(after)), next(before.take(1)))
    assert sum(asked) in (100, 200)
