from itertools import permutations

import numpy as np
import pytest
from helpers import loader, numbers, rows_in
from scipy import stats

import packhorse as ph
from packhorse.plan import sample

LABELS = np.array([0] * 177 + [1] * 23)
DATA = ph.from_dict({"x": np.arange(200), "label": LABELS})


def epochs(data, count):
    return np.array(rows_in(loader(data.batch(len(data))).take(count)))


def test_balanced_draws_have_the_stated_odds():
    balanced = DATA.sample(balance="label")
    assert balanced.probabilities[[0, -1]].round(5).tolist() == [0.00282, 0.02174]
    drawn = epochs(balanced, 500)
    assert LABELS[drawn].mean() == pytest.approx(0.5, abs=0.005)
    assert np.mean([len(set(rows)) for rows in drawn]) == pytest.approx(99.2, abs=0.7)
    assert (
        stats.chisquare(np.bincount(drawn.ravel()), balanced.probabilities * drawn.size)[1] > 0.001
    )


def test_class_weights_are_the_other_way_to_balance():
    np.testing.assert_allclose(ph.class_weights(DATA), [200 / 354, 200 / 46], rtol=1e-6)
    names = ph.from_dict({"y": ["b", "a", "c", "c"]})
    assert ph.class_weights(names.skip(2), "y").tolist() == [0, 0, 1]


def test_rows_far_beyond_float32_are_reached_and_weightless_ones_never():
    weights = np.zeros(2**24 + 10, np.float32)
    weights[[5, -2, -1]] = 2e-30, 1e-30, 1e-30
    data = ph.from_dict({"w": weights})
    rows, times = np.unique(epochs(data.sample(weights="w", size=8000), 1), return_counts=True)
    assert rows.tolist() == [5, 2**24 + 8, 2**24 + 9]
    np.testing.assert_allclose(times, [4000, 2000, 2000], atol=200)


def test_draws_without_replacement_are_successive():
    weights = [5, 3, 2, 0]
    drawn = epochs(numbers(4).sample(weights=weights, size=2, replace=False), 2000)
    pairs = list(permutations(range(3), 2))
    odds = [weights[a] / 10 * weights[b] / (10 - weights[a]) for a, b in pairs]
    seen = [np.all(drawn == pair, axis=1).sum() for pair in pairs]
    assert stats.chisquare(seen, np.multiply(odds, 2000))[1] > 0.001


@pytest.mark.parametrize(("size", "counts"), [(None, [23, 23]), (20, [10, 10]), (100, [77, 23])])
def test_balancing_without_replacement_is_as_even_as_the_classes_allow(size, counts):
    first, second = epochs(DATA.sample(balance="label", size=size, replace=False), 2)
    assert np.bincount(LABELS[first]).tolist() == counts
    assert len(set(first)) == len(first)
    assert set(first) != set(second)


def test_the_planners_own_arithmetic():
    words = np.array([0, 1 << 20, 2**63, 2**64 - 1, 0x123456789ABCDEF0], np.uint64)
    total = 2**62 - 12345
    assert sample._scaled(words, total).tolist() == [int(word) * total >> 64 for word in words]
    shares = ((words >> 12) + 0.5) / 2**52
    np.testing.assert_allclose(sample._exponential(words), -np.log(shares), rtol=1e-10)


@pytest.mark.parametrize("options", [{"size": 150}, {"replace": False}], ids=str)
def test_draws_keep_every_guarantee(options):
    noisy = DATA.sample(balance="label", **options).map(
        lambda row, rng: {"r": rng.random()}, random=True
    )
    ph.testing.check_pipeline(noisy.batch(16), world_sizes=[3])
    assert len(set(noisy["r"])) == len(noisy)


def test_a_filter_after_sampling_applies_to_the_rows_beneath():
    data = DATA.sample(balance="label", size=4000).filter(lambda row: row["x"] > 150)
    assert data["x"].min() == 151
    assert data["label"].mean() == pytest.approx(0.5, abs=0.03)


def test_a_state_is_refused_under_other_weights():
    state = loader(numbers(3).sample(weights=[1, 2, 3])).state_dict()
    with pytest.raises(ph.StateError, match="weights was"):
        loader(numbers(3).sample(weights=[3, 2, 1])).load_state_dict(state)


def test_sampling_held_out_data_warns():
    parts = DATA.split({"train": 0.5, "val": 0.25, "Test set": 0.25}, stratify="label")
    parts.pop("train").sample(balance="label")
    for name, part in parts.items():
        with pytest.warns(ph.PackhorseWarning, match=f'split "{name}" is sampled'):
            part.cache().sample(balance="label")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DATA.shuffle().sample(balance="label"), r"one order.*Leave out \.shuffle"),
        (lambda: DATA.sample(balance="label").shuffle(), "one order"),
        (lambda: DATA.sample(), "one of balance= and weights="),
        (lambda: DATA.sample(balance="label").take(3), r"take\(n\)\.sample"),
        (lambda: numbers(2).sample(weights=[1, -1]), "Row 1, weights=: .*not negative"),
        (lambda: numbers(2).sample(weights=[1, np.nan]), "Row 1.*finite"),
        (lambda: numbers(2).sample(weights=[0, 0]), "nothing to draw"),
        (lambda: numbers(2).sample(weights=[1, 0], size=2, replace=False), "at most the 1 row"),
    ],
)
def test_draws_that_make_no_sense_are_refused(make, message):
    with pytest.raises(ph.PackhorseError, match=message):
        make()


def test_many_rows_are_drawn_as_few_are(monkeypatch):
    weights = np.random.default_rng(0).random(70_001) * (np.arange(70_001) % 3 == 1)

    def drawn():
        return epochs(ph.from_dict({"x": weights}).sample(weights="x"), 1)[0]

    rows = drawn()
    assert set(rows % 3) == {1}
    monkeypatch.setattr(sample, "SORTED_UP_TO", 10**6)
    monkeypatch.setattr(sample, "_AT_ONCE", 10**6)
    assert np.array_equal(drawn(), rows)


def test_a_point_at_the_end_of_a_row_is_in_the_next_that_has_weight():
    ends = np.array([0, 2, 2, 3, 7, 7])
    assert sample._search(ends, np.arange(7)).tolist() == [1, 1, 3, 4, 4, 4, 4]
