"""The ordered map over threads."""

import threading

import pytest

from packhorse.util.background import thread_map

both_ways = pytest.mark.parametrize("waits", [False, True])


def test_results_are_in_order_though_later_calls_end_first():
    second_is_done = threading.Event()

    def call(number):
        assert number or second_is_done.wait(10)
        second_is_done.set()
        return number

    assert list(thread_map(call, range(3), 2, waits=True)) == [0, 1, 2]


@both_ways
def test_items_are_taken_only_as_far_ahead_as_their_weight_allows(waits):
    items = iter([3, 3, 3, 3, 5, 6])
    results = thread_map(str, items, 10, weight=int, waits=waits)
    assert next(results) == "3"
    results.close()
    assert list(items) == [5, 6]


@both_ways
def test_an_earlier_calls_error_comes_before_that_of_the_items(waits):
    def items():
        yield from ("1", "x")
        raise OSError

    with pytest.raises(ValueError, match="'x'"):
        list(thread_map(int, items(), 10, waits=waits))


@both_ways
def test_only_threads_that_wait_are_daemons(waits):
    results = thread_map(lambda _: threading.current_thread().daemon, range(2), 2, waits=waits)
    assert list(results) == [waits, waits]
