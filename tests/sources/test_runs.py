import numpy as np
import pytest

import packhorse as ph
from packhorse.sources.runs import read_in_runs


def runs_of(total, **sizes):
    source = ph.from_dict({"x": np.arange(total)})._pipeline.source
    runs = list(read_in_runs(source, lambda rows, visit: source.read(rows, None, visit), **sizes))
    assert all(list(found["x"]) == list(rows) for rows, found in runs)
    return [rows.tolist() for rows, _ in runs]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"size": 3}, [[0, 1, 2], [3, 4, 5], [6]]),
        ({"size": 3, "start": 2, "stop": 6}, [[2, 3, 4], [5]]),
        ({"start": 5, "stop": 100}, [[5, 6]]),
        ({"size": 1, "next_size": lambda rows, _: 2 * len(rows)}, [[0], [1, 2], [3, 4, 5, 6]]),
        ({"size": 5, "piece_rows": 4}, [[0, 1, 2], [3, 4], [5, 6]]),
        ({"start": 4, "most_bytes": 1}, [[4], [5], [6]]),
    ],
)
def test_runs_cover_the_rows_once_within_their_bounds(sizes, expected):
    assert runs_of(7, **sizes) == expected


def test_no_rows_are_one_empty_run():
    assert runs_of(0, most_bytes=100, piece_rows=4) == [[]]
