"""Batches of P classes with K rows each, checked by counting."""

from collections import Counter
from itertools import groupby

import numpy as np
import pytest
from helpers import loader, photos

import packhorse as ph
from packhorse.plan import per_class

SIZES = [1, 2, 3, 4, 5, 7, 30]
LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(7), SIZES))


def data():
    return ph.from_dict({"label": LABELS, "x": np.arange(len(LABELS))})


def check_shape(rows, classes, each):
    runs = [(label, list(run)) for label, run in groupby(rows, LABELS.__getitem__)]
    assert len(dict(runs)) == len(runs) == classes
    for label, run in runs:
        counts = Counter(run).values()
        assert (len(run), len(counts)) == (each, min(each, SIZES[label]))
        assert max(counts) - min(counts) <= 1


def steps(batches, world, state=None, most=None, **options):
    """The batches of all ranks in the order in which they are dealt, and the state after them."""
    ranks = [loader(batches, rank=rank, world_size=world, **options) for rank in range(world)]
    for rank in ranks if state else ():
        rank.load_state_dict(state)
    taken = [[b["x"].tolist() for b in (r if most is None else r.take(most))] for r in ranks]
    return [rows for step in zip(*taken, strict=True) for rows in step], ranks[0].state_dict()


@pytest.mark.parametrize(("classes", "each"), [(3, 4), (7, 2), (6, 5), (1, 1)])
def test_classes_and_their_rows_all_come_before_any_comes_again(classes, each):
    drawn = data().sample(per_class=(classes, each), size=200 * classes * each)["x"]
    turns, visits = np.zeros(7, int), np.zeros(len(LABELS), int)
    for rows in drawn.reshape(200, -1):
        check_shape(rows.tolist(), classes, each)
        np.add.at(visits, rows, 1)
        turns[LABELS[rows[::each]]] += 1
        assert np.ptp(turns) <= 1
        assert all(np.ptp(visits[label == LABELS]) <= 1 for label in range(7))


def test_classes_meet_evenly_and_draws_change_with_the_seed_and_the_epoch():
    pairs = LABELS[data().sample(per_class=(2, 1), size=8400)["x"]].reshape(-1, 2)
    met = Counter(map(frozenset, pairs.tolist()))
    assert len(met) == 21
    assert 150 < min(met.values()) <= max(met.values()) < 250  # 200 each, give or take 14.
    batches = [data().sample(per_class=(3, 4), seed=seed).batch(12) for seed in (0, 1)]
    assert len(batches[0]) == 5  # The 52 rows are rounded up.
    assert len({str(steps(each, 1, epoch=n)[0]) for each in batches for n in (0, 1)}) == 4


@pytest.mark.parametrize(("world", "accumulate"), [(2, 1), (3, 2), (5, 1)])
def test_every_rank_has_whole_batches_to_the_end_and_after_any_resume(world, accumulate):
    batches = data().sample(per_class=(3, 4), size=23 * 12).batch(12)
    alone, group = steps(batches, 1)[0], world * accumulate
    for rows in alone:
        check_shape(rows, 3, 4)
    assert steps(batches, world, accumulate=accumulate)[0] == alone[: 23 - 23 % group]
    first, state = steps(batches, world, most=3, accumulate=accumulate)
    assert (
        first + steps(batches, world, state, accumulate=accumulate)[0] == alone[: 23 - 23 % group]
    )
    assert first + steps(batches, 4, state)[0] == alone[: 23 - (23 - len(first)) % 4]
    with pytest.raises(ph.StateError, match="per_class"):
        steps(data().sample(per_class=(4, 3), size=23 * 12).batch(12), world, state)


def test_batches_stay_whole_across_windows_and_fresh_decks(monkeypatch):
    monkeypatch.setattr(per_class, "_LEAST_RUN", 1000)
    batches = loader(
        data().sample(per_class=(3, 5), size=15 * 5000).batch(15), rank=1, world_size=2
    )
    for step in (33, 34, 2183, 2184, 2185, 2499):
        check_shape(batches[step]["x"].tolist(), 3, 5)


def test_the_classes_are_those_of_the_folders_or_of_balance(tmp_path):
    folder = ph.read(photos(tmp_path, {"cat": 3, "dog": 2}), size=4)
    assert sorted(loader(folder.sample(per_class=(2, 2)).batch(4))[0]["label"]) == [0, 0, 1, 1]
    named = data().rename_columns({"label": "person"})
    with pytest.raises(ph.PipelineError, match="Name it with balance="):
        named.sample(per_class=(2, 2))
    kept = named.sample(per_class=(2, 2), balance="person").filter(lambda row: row["person"] > 4)
    assert all(sorted(batch["person"]) == [5, 5, 6, 6] for batch in loader(kept.batch(4)))


def test_too_short_an_epoch_says_what_to_raise():
    with pytest.raises(ph.DataError, match="raise size="):
        list(loader(data().sample(per_class=(3, 4)).batch(12), rank=0, world_size=6).take(1))


def test_what_would_break_the_batches_is_refused():
    rows = ph.from_dict({"label": [0, 1] * 4, "input_ids": [[1], [2, 3]] * 4, "x": range(8)})
    drawn = rows.sample(per_class=(2, 2))
    for call in (
        lambda: drawn.batch(8),
        lambda: drawn.batch(2),
        lambda: drawn.batch(4, unique="x"),
        lambda: drawn.batch(4, max_length=1, overflow="drop"),
        lambda: drawn.batch(4, schedule={8: 2}),
        lambda: drawn.bucket(4),
        lambda: drawn.pack(4),
        lambda: drawn.repeat(2),
        lambda: drawn.repeat_each(2),
        lambda: ph.mix({"a": drawn, "b": rows}),
    ):
        with pytest.raises(ph.PipelineError, match=r"would break up .* \.batch\(4\)"):
            call()
    for options, message in [
        ({"per_class": (3, 2)}, "the rows have 2"),
        ({"per_class": 2}, "such as"),
        ({"per_class": (2, 0)}, "at least 1"),
        ({"per_class": (2, 2), "size": 9}, "such as 12"),
        ({"per_class": (2, 2), "replace": False}, "Leave out"),
        ({"per_class": (2, 2), "weights": "x"}, "Leave out"),
    ]:
        with pytest.raises(ph.PipelineError, match=message):
            rows.sample(**options)
    with pytest.raises(ph.PipelineError, match="the rows have 1"):
        drawn.filter(lambda row: row["label"])
