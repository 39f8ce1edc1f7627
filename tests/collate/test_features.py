import numpy as np
import pytest
from helpers import loader

import packhorse as ph


def features(frames, mels=8, dtype=np.float32):
    return np.arange(1, mels * frames + 1, dtype=dtype).reshape(mels, frames)


def rows(lengths, **options):
    return ph.from_dict({"n": lengths}).map(lambda row: {"x": features(row["n"], **options)})


def check(batch, lengths, width):
    expected = [np.pad(features(n)[:, :width], [(0, 0), (0, max(0, width - n))]) for n in lengths]
    assert np.array_equal(batch["x"], expected)
    assert np.array_equal(batch["x_mask"], np.arange(width) < np.array(lengths)[:, None])


@pytest.mark.parametrize("streamed", [False, True])
def test_features_are_padded_along_time_also_where_a_batch_has_one_length(streamed):
    data = rows([3, 5, 8, 8, 2])
    first, second, third = loader((data.stream() if streamed else data).batch(2))
    check(first, [3, 5], 5)
    check(second, [8, 8], 8)
    check(third, [2], 2)


def test_the_options_of_padding_count_frames():
    check(loader(rows([3, 5]).batch(2, pad_to=4))[0], [3, 5], 8)
    check(loader(rows([3, 12]).batch(2, max_length=4))[0], [3, 12], 4)


@pytest.mark.parametrize("streamed", [False, True])
def test_buckets_count_frames(streamed):
    data = rows([9, 2, 10, 3])
    short, long = loader((data.stream() if streamed else data).bucket(max_tokens=20))
    check(short, [2, 3], 3)
    check(long, [9, 10], 10)


def test_a_cache_keeps_the_axes():
    check(loader(rows([3, 5]).cache().batch(2))[0], [3, 5], 5)


def test_whole_numbers_are_padded_along_the_axis_that_is_named():
    codes = rows([3, 5], dtype=np.int64)
    with pytest.raises(ph.DataError, match='ragged={"x": -1}'):
        loader(codes.batch(2))[0]
    check(loader(codes.batch(2, ragged={"x": -1}))[0], [3, 5], 5)
    check(loader(codes.bucket(max_tokens=10, ragged={"x": -1}))[0], [3, 5], 5)


def test_frames_first_stay_first():
    data = ph.from_dict({"n": [3, 5]}).map(lambda row: {"x": features(row["n"]).T})
    batch = loader(data.batch(2))[0]
    check({"x": batch["x"].transpose(0, 2, 1), "x_mask": batch["x_mask"]}, [3, 5], 5)


def test_features_that_differ_on_both_axes_are_refused():
    data = ph.from_dict({"n": [3, 5]}).map(lambda row: {"x": features(row["n"], row["n"])})
    for ragged in ((), {"x": -1}):
        with pytest.raises(ph.DataError, match="its shape is"):
            loader(data.batch(2, ragged=ragged))[0]
