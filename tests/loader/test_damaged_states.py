"""A state whose checksum fits, and whose numbers no loader saves."""

import json

import msgspec
import pytest
from helpers import documents, loader, numbers

import packhorse as ph
from packhorse.loader.state import DatasetState
from packhorse.util.hashing import digest


def resume(batches, path, value):
    """Go on from the third step, with one value in the state changed."""
    first = loader(batches, workers=0)
    first.skip(4, 6)
    list(first.take(2))
    holder = fields = json.loads(first.state_dict()["packhorse"])
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    del fields["check"]
    if "stream" in fields:
        fields["check"] = digest(fields)[:8]
    else:
        fields["check"] = msgspec.convert(fields, DatasetState).checksum()
    second = loader(batches, workers=0)
    second.load_state_dict({"packhorse": json.dumps(fields)})
    return next(iter(second))


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("cursor", "window"), -2, "its window must be from 0"),
        (("cursor", "offset"), -4, "its offset must be from 0"),
        (("cursor", "batches"), -1, "its batches must be from 0"),
        (("cursor", "units"), -1, "its units must be from 0"),
        (("cursor", "begun"), 2**64, "its begun must be from 0"),
        (("cursor", "spent"), 2**40, "past the end of a bucket"),
        (("lanes",), 2**63 - 1, "its lanes must be from 1"),
        (("skipped", 0, 2), 10**30, "its end of skipped steps must be"),
    ],
)
def test_a_number_out_of_range_is_refused(path, value, words):
    with pytest.raises(ph.StateError, match=words):
        resume(documents([3] * 40).bucket(4), path, value)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("lanes",), -1, "its lanes must be from 1"),
        (("mark", "window"), 2**62, "its window must be from 0"),
        (("mark", "batches"), -4, "its batches must be from 0"),
        (("mark", "position"), 255, "position is not in this stream"),
        (("mark", "position"), [0], "position is not in this stream"),
        (("mark", "position"), [0, [2, None]], "there is no pass 3"),
        (("mark", "position"), [0, [0, [0, [3, []]]]], "the lane has 2 of the shards"),
        (("mark", "eras"), [[]], "position is not in this stream"),
    ],
)
def test_a_place_that_is_not_in_the_stream_is_refused(path, value, words):
    rows = ph.from_generator(lambda shard: numbers(20), shards=[0, 1])
    with pytest.raises(ph.StateError, match=words):
        resume(rows.shuffle(seed=0, buffer=4).repeat(2).batch(2), path, value)
