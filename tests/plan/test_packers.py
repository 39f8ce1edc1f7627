import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packhorse as ph


def first_fit_decreasing(lengths, capacity):
    packs = []
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        fitting = (p for p in packs if sum(lengths[i] for i in p) + lengths[item] <= capacity)
        if (pack := next(fitting, None)) is None:
            packs.append(pack := [])
        pack.append(item)
    return packs


def packed(lengths, capacity, **options):
    return [[lengths[i] for i in pack] for pack in ph.pack_lengths(lengths, capacity, **options)]


def test_greedy_keeps_the_order():
    expected = [list(range(1, 14)), list(range(14, 20)), [20, 21, 22, 23], [24]]
    assert packed(range(1, 25), 100, method="greedy") == expected


def test_first_fit_decreasing_fills_the_gaps():
    assert packed(range(1, 25), 100) == [
        [24, 23, 22, 21, 10],
        [20, 19, 18, 17, 16, 9, 1],
        [15, 14, 13, 12, 11, 8, 7, 6, 5, 4, 3, 2],
    ]


@given(st.data(), st.sampled_from([1, 7, 255, 256, 65_535, 65_536, 2**40]))
def test_the_packs_are_those_of_the_textbook_method(data, capacity):
    lengths = data.draw(st.lists(st.integers(0, capacity), max_size=60))
    packs = [pack.tolist() for pack in ph.pack_lengths(lengths, capacity)]
    assert packs == first_fit_decreasing(lengths, capacity)


@given(st.lists(st.integers(0, 20)))
def test_greedy_opens_a_pack_only_when_it_must(lengths):
    packs = packed(lengths, 20, method="greedy")
    assert [length for pack in packs for length in pack] == lengths
    assert all(sum(pack) <= 20 for pack in packs)
    assert all(sum(packs[p]) + packs[p + 1][0] > 20 for p in range(len(packs) - 1))


def test_the_result_is_a_sequence():
    packs = ph.pack_lengths(np.array([3, 3, 3], np.uint8), 4)
    assert (len(packs), packs[-1].tolist(), len(packs[1:])) == (3, [2], 2)
    with pytest.raises(IndexError):
        packs[3]


@pytest.mark.parametrize(
    ("lengths", "capacity", "message"),
    [
        ([1, 9], 8, "Item 1: a length must be from 0 to the capacity, 8, found 9"),
        ([-1], 8, "found -1"),
        ([1.5], 8, "whole numbers"),
        ([[1]], 8, "whole numbers"),
        ([1], 0, "capacity must be a whole number of at least 1, found 0"),
    ],
)
def test_bad_lengths_are_refused(lengths, capacity, message):
    with pytest.raises(ph.PackhorseError, match=message):
        ph.pack_lengths(lengths, capacity)
