import random

import numpy as np
import pytest
from helpers import documents, loader, same_batches

import packhorse as ph

LENGTHS = [5, 30, 7, 3, 21, 1]
MARK = 999


def fill_in(row, rng):
    ids = row["input_ids"]
    a, b = sorted(rng.integers(0, len(ids) + 1, 2))
    return {"input_ids": [MARK, *ids[:a], MARK, *ids[b:], MARK, *ids[a:b]]}


def sometimes(row, rng):
    return fill_in(row, rng) if rng.random() < 0.5 else row


def by_globals(row):
    return fill_in(row, np.random.default_rng([random.getrandbits(32), np.random.randint(99)]))


def together(columns, rng):
    return {
        "input_ids": [fill_in({"input_ids": x}, rng)["input_ids"] for x in columns["input_ids"]]
    }


def with_labels(row):
    ids = by_globals(row)["input_ids"]
    return {"input_ids": ids, "completion_mask": [int(id != MARK) for id in ids]}


class Holder:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, row):
        return fill_in(row, self.rng)


def check_whole(batches, marks=18, **options):
    """Over the ranks, an epoch has each token once, and so many marks."""
    ranks = [loader(batches, rank=rank, world_size=2, **options) for rank in (0, 1)]
    ids = np.concatenate([batch["input_ids"].ravel() for rank in ranks for batch in rank])
    assert sorted(ids[(ids > 0) & (ids != MARK)]) == list(range(1, sum(LENGTHS) + 1))
    assert marks in (None, (ids == MARK).sum())


MAPS = {
    "its generator": lambda docs: docs.map(fill_in, random=True, adds=3),
    "global generators": lambda docs: docs.map(by_globals, adds=3),
    "a generator of its own": lambda docs: docs.map(Holder(), adds=3),
    "batched": lambda docs: docs.map(together, random=True, batched=True, adds=3),
    "with a mask": lambda docs: docs.map(with_labels, adds=3),
    "among others": lambda docs: docs.map(by_globals, adds=3).map(dict).select(range(6)),
}


@pytest.mark.parametrize("kind", MAPS)
def test_the_pieces_of_a_document_come_from_one_draw(kind):
    batches = MAPS[kind](documents(LENGTHS)).shuffle(0).pack(8).batch(2)
    check_whole(batches)
    check_whole(batches, epoch=1)


def test_the_counts_are_exact_and_each_epoch_has_other_cuts():
    batches = documents(LENGTHS).map(fill_in, random=True, adds=3).pack(8).batch(2)
    assert all(batch.step_targets == (batch["labels"] != -100).sum() for batch in loader(batches))
    assert not same_batches(loader(batches), loader(batches, epoch=1))


def test_a_map_may_change_only_some_lengths():
    def long_ones(row, rng):
        return fill_in(row, rng) if len(row["input_ids"]) > 6 else row

    data = documents(LENGTHS).map(long_ones, random=True, adds=lambda lengths: 3 * (lengths > 6))
    check_whole(data.pack(8).batch(2), marks=9)
    check_whole(data.bucket(2), marks=9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda docs: docs.map(by_globals, adds=3).shuffle(0),
        lambda docs: docs.shuffle(0).map(sometimes, random=True).repeat(1),
        lambda docs: docs.stream(2).map(by_globals, adds=3),
        lambda docs: ph.mix({"a": docs.map(sometimes, random=True)}),
        lambda docs: ph.mix({"a": docs.map(by_globals, adds=3)}, by="tokens"),
        lambda docs: ph.mix({"a": docs}).map(sometimes, random=True),
    ],
)
def test_datasets_streams_and_mixtures_keep_every_guarantee(make):
    batches = make(documents(LENGTHS)).pack(8).batch(2)
    check_whole(batches, marks=None)
    ph.testing.check_pipeline(batches, world_sizes=[2], workers=2 * isinstance(batches, ph.Dataset))


def test_both_errors_name_the_way_out():
    data = documents(LENGTHS).map(fill_in, random=True)
    with pytest.raises(ph.DataError, match=r"planned with.*adds=3.*\.repeat\(1\)"):
        list(loader(data.pack(8).batch(2)))
    with pytest.raises(ph.PipelineError, match=r"fix one draw.*adds=3.*\.repeat\(1\)"):
        data.cache()


@pytest.mark.parametrize(
    ("adds", "message"),
    [(2, "planned with"), (-2, "takes 2 away"), (0.5, "adds must"), (np.sqrt, "a whole number")],
)
def test_a_wrong_amount_is_refused(adds, message):
    with pytest.raises(ph.PackhorseError, match=message):
        list(loader(documents(LENGTHS).map(fill_in, random=True, adds=adds).pack(8).batch(2)))


def test_a_state_of_another_amount_is_refused():
    docs = documents(LENGTHS)
    state = loader(docs.map(dict).pack(8).batch(2)).state_dict()
    with pytest.raises(ph.StateError):
        loader(docs.map(by_globals, adds=3).pack(8).batch(2)).load_state_dict(state)


def test_draws_that_would_not_fit_together_are_refused():
    data, threads = (
        documents(LENGTHS).map(by_globals, adds=3),
        {"executor": "threads", "workers": 1},
    )
    with pytest.raises(ph.PipelineError, match="pieces would not fit together"):
        list(loader(data.pack(8).batch(2), **threads))
    check_whole(documents(LENGTHS).map(fill_in, random=True, adds=3).pack(8).batch(2), **threads)
    with pytest.raises(ph.PipelineError, match="draws anew for each window"):
        data.windows(8)
