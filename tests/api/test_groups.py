"""Rows that stay together, by ``repeat_each``, and rows that stay apart, by ``unique=``."""

import random

import numpy as np
import pytest
from helpers import loader

import packhorse as ph


def steps(batches, ranks, accumulate=1, column="n", **options):
    """Each optimiser step's batches, in the order in which they are dealt."""
    each = [
        [
            batch[column].tolist()[: len(batch.rows)]
            for batch in loader(
                batches, rank=rank, world_size=ranks, accumulate=accumulate, **options
            )
        ]
        for rank in range(ranks)
    ]
    dealt = [batch for step in zip(*each, strict=True) for batch in step]
    return [dealt[at : at + ranks * accumulate] for at in range(0, len(dealt), ranks * accumulate)]


def numbers():
    return ph.from_dict({"n": range(23)})


@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("begin", [numbers, lambda: numbers().stream(5)])
def test_the_copies_of_a_row_are_in_one_batch_on_any_ranks(begin, ranks):
    for epoch in (0, 1):
        batches = [
            b
            for step in steps(begin().shuffle().repeat_each(3).batch(6), ranks, epoch=epoch)
            for b in step
        ]
        assert all(batch == np.repeat(batch[::3], 3).tolist() for batch in batches)
        assert sorted(n for batch in batches for n in batch[::3]) == list(range(23))
        assert max(map(len, batches)) == 6


@pytest.mark.parametrize(("ranks", "accumulate"), [(3, 1), (1, 3), (2, 3)])
def test_more_copies_than_a_batch_holds_are_in_one_step(ranks, accumulate):
    found = steps(numbers().shuffle().repeat_each(6).batch(2), ranks, accumulate)
    flat = [[n for batch in step for n in batch] for step in found]
    assert all(step == np.repeat(step[::6], 6).tolist() for step in flat)
    assert sorted(n for step in flat for n in step[::6]) == list(range(23))


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize(
    "draw",
    [
        lambda data: data.map(lambda row: {"r": random.random()}),
        lambda data: data.map(lambda row, rng: {"r": rng.random()}, random=True),
    ],
)
def test_copies_are_alike_after_a_random_map(draw, size):
    found = steps(draw(numbers()).repeat_each(4).batch(size), 2, column="r")
    values = [r for step in found for batch in step for r in batch]
    assert values == np.repeat(values[::4], 4).tolist()
    assert len(set(values)) == 23


def test_copies_count_as_labels_and_resume_on_other_ranks():
    batches = (
        ph.from_tokens([[n] * 3 for n in range(20)]).shuffle().repeat_each(2).batch(4, labels=True)
    )
    own = loader(batches)
    first = list(own.take(3))
    assert [batch.step_targets for batch in first] == [8] * 3
    rest = []
    for rank in range(3):
        (other := loader(batches, rank=rank, world_size=3)).load_state_dict(own.state_dict())
        rest += other
    assert sorted(row for batch in first + rest for row in batch.rows) == sorted([*range(20)] * 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: numbers().repeat_each(4).batch(6), "multiple of 4, or divide it"),
        (lambda: numbers().stream().repeat_each(4).batch(2), "multiple of 4"),
        (
            lambda: list(loader(numbers().repeat_each(4).batch(2))),
            "ranks times accumulate= a multiple of 2",
        ),
        (lambda: numbers().repeat_each(2).shuffle(), r"data.shuffle\(seed\).repeat_each"),
        (lambda: list(numbers().repeat_each(2)), "Follow with .batch"),
        (lambda: list(numbers().stream().repeat_each(2)), "Follow with .batch"),
        (lambda: list(loader(numbers().repeat_each(2))), "Follow with .batch"),
        (lambda: ph.from_dict({"k": [1, 2] * 9}).batch(4, unique="k"), "2 distinct values"),
    ],
)
def test_what_would_part_copies_or_starve_batches_is_refused(make, message):
    with pytest.raises(ph.PipelineError, match=message):
        make()


def pairs():
    draw = random.Random(0)
    texts = [f"text {draw.randrange(60)}" for _ in range(200)]
    return ph.from_dict({"n": range(100), "query": texts[:100], "passage": texts[100:]})


def test_a_row_waits_for_the_first_batch_without_its_key():
    data = ph.from_dict({"n": range(8), "key": ["a", "a", "b", "a", "c", None, None, "b"]})
    assert steps(data.batch(3, unique="key"), 1) == [[[0, 2, 4]], [[1, 5, 6]], [[3, 7]]]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("begin", [pairs, lambda: pairs().stream(3)])
def test_no_two_rows_of_a_batch_share_a_text(begin, ranks):
    rows, batches = list(pairs()), begin().shuffle().batch(8, unique=["query", "passage"])
    epochs = [[b for step in steps(batches, ranks, epoch=epoch) for b in step] for epoch in (0, 1)]
    assert epochs[0] != epochs[1]
    for found in epochs:
        assert sorted(n for batch in found for n in batch) == list(range(100))
        assert len(found) <= 24
        for batch in found:
            texts = [text for n in batch for text in {rows[n]["query"], rows[n]["passage"]}]
            assert len(set(texts)) == len(texts)


@pytest.mark.parametrize("begin", [pairs, lambda: pairs().stream(3)])
def test_unique_batches_resume_and_drop_last_leaves_only_full_ones(begin):
    batches = begin().shuffle().batch(8, unique="query", drop_last=True)
    whole, own = [batch["n"].tolist() for batch in loader(batches)], loader(batches)
    list(own.take(4))
    (resumed := loader(batches)).load_state_dict(own.state_dict())
    assert [batch["n"].tolist() for batch in resumed] == whole[4:]
    assert set(map(len, whole)) == {8}
