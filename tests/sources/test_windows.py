import tracemalloc

import numpy as np
import pytest
from helpers import documents, ids_in, loader
from hypothesis import given
from hypothesis import strategies as st

import packhorse as ph


@given(st.integers(0, 60), st.integers(1, 12), st.integers(1, 15))
def test_the_count_is_that_of_the_starts_that_fit(tokens, length, stride):
    fitting = [start for start in range(0, tokens, stride) if start + length + 1 <= tokens]
    assert ph.window_count(tokens, length, stride) == len(fitting)
    if fitting:
        windows = documents([tokens]).windows(length, stride=stride)
        assert [ids[0] - 1 for ids in ids_in(windows)] == fitting
        used = {start + at for start in fitting for at in range(length + 1)}
        batches = loader(windows.batch(4))
        list(batches)
        assert batches.stats().dropped_tokens == tokens - len(used)


def test_windows_run_over_the_ends_of_documents_unless_told_not_to():
    docs = documents([4, 0, 5])
    assert ids_in(docs.windows(3)) == [[1, 2, 3], [4, 5, 6]]
    assert ids_in(docs.select([2, 1, 0]).windows(3)) == [[5, 6, 7], [8, 9, 1]]
    assert ids_in(docs.skip(1).windows(3)) == [[5, 6, 7]]
    assert ids_in(docs.windows(3, within_documents=True)) == [[1, 2, 3], [5, 6, 7]]


def test_a_padded_tail_has_no_targets_on_its_padding():
    batch = loader(documents([6]).windows(3, tail="pad").batch(2))[0]
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[1, 2, 3], [4, 5, 6]],
        "targets": [[2, 3, 4], [5, 6, -100]],
    }
    assert batch["input_ids"].dtype == batch["targets"].dtype == np.int64
    assert batch.step_targets == 5
    assert len(documents([7]).windows(3, tail="pad")) == 2


def test_labels_are_not_shifted():
    batch = loader(documents([6]).windows(4, tail="pad", labels=True).batch(2))[0]
    assert batch["labels"].tolist() == [[1, 2, 3, 4], [5, 6, -100, -100]]
    assert batch.step_targets == 4


@given(st.integers(5, 30), st.integers(1, 6), st.sampled_from(["drop", "pad"]))
def test_with_labels_every_token_is_given_or_counted(tokens, stride, tail):
    batches = loader(
        documents([tokens]).windows(4, stride=stride, tail=tail, labels=True).batch(99)
    )
    (batch,) = batches
    given_out = set(batch["labels"].ravel()) - {-100}
    assert len(given_out) + batches.stats().dropped_tokens == tokens


def test_shuffle_on_either_side_shuffles_the_windows():
    docs = documents([30, 30, 30])
    before, after = docs.shuffle(seed=1).windows(4), docs.windows(4).shuffle(seed=1)
    assert ids_in(before) == ids_in(after) != ids_in(docs.windows(4))
    assert sorted(ids_in(before)) == ids_in(docs.windows(4))


def test_memory_does_not_depend_on_the_stride():
    docs = ph.from_tokens(np.zeros(200_000_000, np.uint8))
    loader(docs.windows(8, stride=1000).shuffle().batch(4))[0]
    tracemalloc.start()
    batches = loader(docs.windows(8, stride=1).shuffle().batch(4))
    assert len(batches) == (200_000_000 - 8) // 4
    batches[-1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_a_corpus_shorter_than_a_window_is_refused():
    with pytest.raises(ph.DataError) as error:
        documents([3, 5]).windows(8)
    assert str(error.value) == (
        'The data has 8 tokens, and a window of 8 needs 9. Use a shorter window, or pass tail="pad".'
    )
    assert len(documents([3, 5]).windows(8, tail="pad")) == 1
