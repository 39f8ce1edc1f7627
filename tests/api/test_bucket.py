import numpy as np
import pytest
from helpers import documents, loader, rows_in

import packhorse as ph

LENGTHS = np.random.default_rng(0).lognormal(4, 0.6, 3000).astype(int) + 1


def waste(batches):
    return sum(int((batch["attention_mask"] == 0).sum()) for batch in loader(batches))


def test_the_waste_of_the_worked_examples():
    assert waste(documents([12, 5, 9, 3]).batch(4)) == 19
    assert waste(documents([12, 5, 9, 3, 7, 4]).batch(2)) == 16
    assert waste(documents([12, 5, 9, 3, 7, 4]).bucket(2)) == 6


def test_without_a_shuffle_it_is_a_plain_sort():
    lengths = np.random.default_rng(0).integers(1, 9, 70_000)
    rows = np.concatenate(rows_in(loader(documents(lengths).bucket(999))))
    assert rows.tolist() == sorted(range(70_000), key=lengths.__getitem__)


def test_shuffled_rows_change_company_and_batches_come_in_random_order():
    source = loader(documents(range(1, 401)).shuffle().bucket(8))
    assert len(source) == 50
    first, second = rows_in(source), rows_in(source)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 10
    assert abs(np.corrcoef(range(50), np.mean(first, axis=1))[0, 1]) < 0.4
    assert source.stats().padding < 0.04


@pytest.mark.parametrize("options", [{}, {"size": 9}, {"pad_to": 16}, {"max_length": 90}], ids=str)
def test_no_batch_is_over_its_budget(options):
    source = loader(documents(LENGTHS).shuffle().bucket(max_tokens=1024, window=700, **options))
    steps, batches = len(source), list(source)
    assert steps == len(batches)
    assert max(batch["input_ids"].size for batch in batches) <= 1024
    assert max(len(batch.rows) for batch in batches) <= options.get("size", 1024)
    assert sorted(np.concatenate(rows_in(batches))) == list(range(3000))
    assert np.mean([batch["input_ids"].size for batch in batches]) > (
        500 if "size" in options else 900
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_run_resumes_through_any_world_sizes_within_split_buckets(seed):
    rng = np.random.default_rng(seed)
    batches = documents(LENGTHS[:70]).shuffle(seed).bucket(max_tokens=700, window=30)
    state, given = loader(batches).state_dict(), []
    while True:
        world, accumulate = int(rng.integers(1, 5)), int(rng.integers(1, 4))
        ranks = [
            loader(batches, rank=r, world_size=world, accumulate=accumulate) for r in range(world)
        ]
        for rank in ranks:
            rank.load_state_dict(state)
            given += [batch for batch in rank.take(1) if batch.epoch == 0]
        state = ranks[0].state_dict()
        if ranks[0].epoch:
            break
    assert [row for batch in given for row in batch.rows] == list(
        np.concatenate(rows_in(loader(batches)))
    )


def test_levelling_splits_buckets_before_it_gives_fillers():
    batches = documents(range(1, 21)).bucket(4)
    dealt = [list(loader(batches, rank=rank, world_size=4)) for rank in range(4)]
    assert [[len(batch.rows) for batch in rank] for rank in dealt] == [[4, 1]] * 4


def test_drop_last_does_not_always_drop_the_longest():
    source = loader(documents(range(1, 24)).shuffle().bucket(4, drop_last=True))
    epochs = [rows_in(source) for _ in range(8)]
    assert {len(rows) for epoch in epochs for rows in epoch} == {4}
    assert len({row for epoch in epochs for rows in epoch for row in rows}) == 23
    assert source.stats().dropped_rows == 8 * 3


def test_lengths_are_given_named_or_measured():
    rows = [{"x": np.ones(n), "n": n} for n in (5, 1, 3, 2)]
    own = ph.from_dataset(rows)
    for batches in (own.bucket(2), own.bucket(2, lengths="n"), own.bucket(2, lengths=[5, 1, 3, 2])):
        assert rows_in(loader(batches)) == [[1, 3], [2, 0]]
    pairs = ph.from_dataset([(row["x"], 0) for row in rows])
    batches = pairs.bucket(2, lengths=[5, 1, 3, 2], collate=lambda rows: [len(x) for x, _ in rows])
    assert list(loader(batches)) == [[1, 2], [3, 5]]


def test_a_map_must_keep_the_planned_lengths():
    grown = documents([2, 3]).map(lambda row: {"input_ids": [*row["input_ids"], 1]})
    with pytest.raises(ph.DataError, match="planned with 2 tokens, and has 3"):
        loader(grown.bucket(2))[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: documents([3, 50]).bucket(max_tokens=40), "Row 1: its length is 50.*max_length="),
        (lambda: documents([3]).bucket(), "Pass a size or max_tokens="),
        (lambda: documents([3]).pack(4).bucket(2), "one length already"),
        (lambda: documents([3]).bucket(2, jitter=-1), "jitter must be"),
        (lambda: ph.from_dict({"text": ["a"]}).bucket(2), r"\.tokenize\(tokenizer\) first"),
    ],
)
def test_buckets_that_make_no_sense_are_refused(make, message):
    with pytest.raises(ph.PackhorseError, match=message):
        make()
