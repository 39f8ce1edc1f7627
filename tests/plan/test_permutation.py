import itertools
import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from helpers import loader, numbers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import packhorse as ph
from packhorse.plan.order import Shuffle
from packhorse.plan.permutation import SORTED_UP_TO

AWKWARD = [SORTED_UP_TO, SORTED_UP_TO + 1, 2**17 - 1, 2**17 + 1, 100_003, 999_983]


def order(size, seed=0, epoch=0, positions=None):
    positions = np.arange(size) if positions is None else np.array(positions)
    return Shuffle(seed).epoch(size, epoch)(positions)


def assert_even(counts):
    """Neither too uneven nor too even to be chance."""
    assert 1e-4 < stats.chisquare(np.ravel(counts)).pvalue < 1 - 1e-4


def grid(first, second, size, cells):
    return np.bincount(first * cells // size * cells + second * cells // size, minlength=cells**2)


@given(st.integers(0, 300) | st.integers(SORTED_UP_TO - 2, 140_000), st.integers(0, 2**64 - 1))
def test_every_row_is_there_once(size, seed):
    assert np.array_equal(np.sort(order(size, seed)), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_every_order_of_a_few_rows_is_equally_likely(size, varied):
    trials = 40 * math.factorial(size) + 501
    seen = Counter(tuple(order(size, **{varied: n})) for n in range(trials))
    assert_even([seen[each] for each in itertools.permutations(range(size))])


@pytest.mark.parametrize("size", [7, 33, SORTED_UP_TO + 1, 100_003, 2**40 + 1])
@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_fixed_positions_get_any_rows_and_unrelated_ones(size, varied):
    positions = [0, 1, size - 1, min(size - 2, 256)]
    rows = np.array([order(size, positions=positions, **{varied: n}) for n in range(2000)])
    cells = size if size < 100 else 32
    for column in rows.T:
        assert_even(np.bincount(column * cells // size, minlength=cells))
    for column in rows.T[1:]:
        cells = size - 1 if size < 100 else 32
        gaps = (column - rows[:, 0]) % size - 1
        assert_even(np.bincount(gaps * cells // (size - 1), minlength=cells))


@pytest.mark.parametrize("size", AWKWARD)
def test_position_and_neighbours_say_nothing_about_a_row(size):
    rows = order(size)
    others = [np.arange(size), order(size, epoch=1), order(size, seed=1)]
    for other in others + [np.roll(rows, gap) for gap in (1, 2, 256, 512)]:
        for table in (grid(rows, other, size, 32), np.bincount(rows % 32 * 32 + other % 32)):
            assert 1e-5 < stats.chi2_contingency(table.reshape(32, 32)).pvalue < 1 - 1e-5
    # A random order has about one fixed point, and two pairs of neighbours that stay together.
    assert (rows == np.arange(size)).sum() < 8
    assert (np.abs(np.diff(rows)) == 1).sum() < 11


def test_a_seed_is_not_another_seed_at_another_epoch():
    orders = {tuple(order(50, seed, epoch)) for seed in range(10) for epoch in range(10)}
    assert len(orders) == 100


def test_sorted_classes_are_mixed_at_the_start_middle_and_end():
    batches = loader(numbers(200_000).shuffle(seed=1).batch(100))
    for first in (0, 1000, 1980):
        classes = [len(set(batches[step]["x"] // 2000)) for step in range(first, first + 20)]
        assert np.mean(classes) == pytest.approx(100 * (1 - 0.99**100), abs=3)


def test_two_billion_rows_are_shuffled_without_a_table():
    rows = ph.from_dict({"x": np.broadcast_to(np.int8(1), 2**31 + 11)})
    order(SORTED_UP_TO + 1)  # Compiling is not what is measured.
    tracemalloc.start()
    data = rows.shuffle(seed=0).skip(5)
    chosen = data._pipeline.source.provenance.numbers(np.arange(len(data) - 1000, len(data)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
    assert len(set(chosen)) == 1000
    assert chosen.max() > 2**30
