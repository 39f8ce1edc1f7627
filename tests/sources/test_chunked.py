"""Nothing is read from the memory between two pieces."""

import pickle

import numpy as np
import pytest

import packhorse as ph
from packhorse.sources.chunked import ChunkedArray, ChunkedSequences


@pytest.mark.parametrize(
    "offsets", [[0, 3, 4], [0, -9, 4], [0, 2, 5], [3, 2, 4], [2**62, 2**62, 4]]
)
def test_offsets_that_lead_out_of_a_piece_reach_no_kernel(offsets):
    documents = ChunkedSequences([np.arange(2), np.arange(2)], np.array(offsets))
    with pytest.raises(ph.DataError, match="not where they should be"):
        documents.locate(np.arange(2))


@pytest.mark.parametrize(
    "whole",
    [
        lambda runs: runs.values.max(),
        lambda runs: runs.values + 1,
        lambda runs: runs.values[:],
        lambda runs: runs.values[np.arange(3)],
        lambda runs: runs.values.tobytes(),
        lambda runs: np.concatenate([runs.values]),
        lambda runs: list(runs.values),
        lambda runs: runs.split(),
        lambda runs: runs.take(np.array([1])),
        pickle.dumps,
    ],
)
def test_what_lies_between_two_pieces_is_not_read(whole):
    memory = np.arange(10)
    runs, index = ChunkedSequences([memory[:2], memory[8:]], np.array([0, 2, 4])).locate(
        np.arange(2)
    )
    with pytest.raises((TypeError, AttributeError, pickle.PicklingError)):
        whole(runs)
    assert runs.take(index).values.tolist() == [0, 1, 8, 9]
    assert runs.values[runs.offsets[2] : runs.offsets[3]].tolist() == [8, 9]
    assert "<int64 in 2 pieces>" in repr(runs)


@pytest.mark.parametrize(("start", "stop"), [(1, 3), (-1, 1), (3, 5), (3, 2)])
def test_a_span_that_is_not_within_one_piece_is_refused(start, stop):
    with pytest.raises(ph.DataError, match="not where they should be"):
        ChunkedArray([np.arange(2), np.arange(2)]).take(np.array([start]), np.array([stop]))


def test_a_kernel_is_given_only_windows_that_lie_within_one_piece():
    memory = np.arange(10)
    documents = ChunkedSequences([memory[:3], memory[7:]], np.array([0, 3, 6]))
    values, starts, stops = documents.spans(np.array([4, 1]), np.array([6]), 2)
    assert [values[slice(*span)].tolist() for span in zip(starts, stops, strict=True)] == [
        [8, 9],
        [1, 2],
    ]
    for begin in (-1, 2, 6):
        assert documents.spans(np.array([begin]), np.array([6]), 2) is None
