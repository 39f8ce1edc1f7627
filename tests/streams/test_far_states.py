"""States that point far into an endless stream, where reading would never show them to be wrong."""

import functools
import itertools
import json
import operator

import numpy as np
import pytest
from helpers import loader

import packhorse as ph
from packhorse.util.hashing import digest

FAR = 2**50
DOCUMENTS = ph.from_tokens(np.arange(4000) % 99, np.arange(1001) * 4).stream(shards=2)
ROWS = DOCUMENTS.shuffle(seed=0, buffer=40).repeat().batch(3)
WINDOWS = (
    ph.from_generator(lambda: ({"input_ids": [n % 99] * 5} for n in itertools.count()))
    .windows(7)
    .batch(50)
)
MIXED = ph.mix({"a": ph.from_dict({"x": range(9000)})}, stop="never").batch(700)


@pytest.mark.parametrize(
    ("batches", "world_size", "paths", "words"),
    [
        (ROWS, 1, [("mark", "offset")], "its offset must be from 0"),
        (ROWS, 1, [("mark", "offset"), ("mark", "reached")], "its offset must be from 0"),
        (ROWS, 1, [("mark", "offset"), ("mark", "unit")], "it lies beyond them"),
        (ROWS, 1, [("mark", "batches")], "its batches must be from 0"),
        (ROWS, 1, [("mark", "units")], "its units must be from 0"),
        (ROWS, 2, [("spread", "unit")], "none of its lanes"),
        (WINDOWS, 1, [("mark", "position", 1, 0)], "no window begins"),
        (WINDOWS, 1, [("mark", "position", 1, 2)], "holds back the tokens"),
        (MIXED, 1, [("mark", "position", 1, 3, "a", 2)], '"a" has no row'),
    ],
)
def test_it_is_refused(batches, world_size, paths, words):
    first, second = (loader(batches, workers=0, rank=0, world_size=world_size) for _ in range(2))
    list(first.take(5))
    fields = json.loads(first.state_dict()["packhorse"])
    del fields["check"]
    for *way, key in paths:
        functools.reduce(operator.getitem, way, fields)[key] = FAR

    def resume():
        second.load_state_dict({"packhorse": json.dumps(fields | {"check": digest(fields)[:8]})})
        next(iter(second))

    with pytest.raises(ph.StateError, match=words):
        resume()
