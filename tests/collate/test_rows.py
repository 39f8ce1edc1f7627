import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import documents, loader, numbers, write_jsonl

import packhorse as ph


def test_columns_are_stacked_padded_or_listed():
    data = ph.from_dict(
        {
            "float": [0.5, 1],
            "int": [1, 2],
            "own": np.ones((2, 3), np.float64),
            "vector": [[1.0, 2.0], [3.0, 4.0]],
            "ragged": [[7], [8, 9]],
            "name": ["a", None],
            "meta": [{"k": 1}, {}],
        }
    )
    batch = ph.Loader(data.batch(2))[0]
    assert {name: getattr(value, "dtype", value) for name, value in batch.items()} == {
        "float": torch.float32,
        "int": torch.int64,
        "own": torch.float64,
        "vector": torch.float32,
        "ragged": torch.int64,
        "ragged_mask": torch.bool,
        "name": ["a", None],
        "meta": [{"k": 1}, {}],
    }
    assert batch["ragged"].tolist() == [[7, 0], [8, 9]]
    assert batch["ragged_mask"].tolist() == [[True, False], [True, True]]


def test_an_end_token_that_is_also_the_padding_keeps_its_label():
    docs = ph.from_dict({"text": ["ab", "c"], "topic": [4, 5], "id": ["x", "y"]}).tokenize("bytes")
    batch = loader(docs.batch(2, labels=True))[0]
    assert batch["input_ids"].tolist() == [[97, 98, 256], [99, 256, 256]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]
    assert batch["labels"].tolist() == [[-100, 98, 256], [-100, 256, -100]]
    assert (batch.lengths.tolist(), batch.step_targets) == ([3, 2], 3)

    assert list(loader(docs.batch(2))[0]) == ["input_ids", "attention_mask", "topic", "id"]
    classified = loader(docs.batch(2, labels="topic"))[0]
    assert list(classified) == ["input_ids", "attention_mask", "labels"]
    assert classified["labels"].tolist() == [4, 5]


def test_a_mask_and_labels_of_the_users_own_are_kept():
    data = {"input_ids": [[1, 0], [2]], "attention_mask": [[1, 0], [1]], "labels": [[-100, 5], [6]]}
    batch = loader(ph.from_dict(data).batch(2))[0]
    assert batch["attention_mask"].tolist() == [[1, 0], [1, 0]]
    assert batch["labels"].tolist() == [[-100, 5], [6, -100]]
    assert list(batch) == list(data)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("good", "missing"), [(1, None), ([1.5], [None]), ([1], None)])
def test_a_missing_number_names_its_row_and_column(tmp_path, size, good, missing):
    data = ph.read(write_jsonl(tmp_path / "a.jsonl", [{"x": good}, {"x": missing}]))
    with pytest.raises(ph.DataError, match=r'a\.jsonl, line 2, column "x": .* a missing value'):
        list(loader(data.batch(size)))


@pytest.mark.parametrize("values", [[1e300], [2**63, 1], [2**70]])
def test_a_number_that_would_change_is_refused(values):
    with pytest.raises(ph.DataError, match="too large"):
        loader(ph.from_dict({"x": values}).batch(2))[0]


def test_a_batch_belongs_to_the_caller():
    for batches in (numbers(4).batch(4), documents([3]).pack(4).batch(1), numbers(4).take(1)):
        source = loader(batches)
        batch, kept = source[0], copy.deepcopy(source[0])
        for value in (*batch.values(), batch.rows):
            if isinstance(value, np.ndarray):
                value[...] = 99
        assert ph.testing.same_batch(source[0], kept)


def test_facts_survive_moving_and_pickling_and_a_batch_can_be_rebuilt():
    batch = ph.Loader(documents([2, 2]).pack(2).batch(1), epoch=3)[1]
    moved = batch.to("meta")
    assert (moved["labels"].device.type, batch["labels"].device.type) == ("meta", "cpu")
    for other in (moved, batch.copy(), batch | {"more": 1}, pickle.loads(pickle.dumps(batch))):
        assert (other.epoch, other.step, other.step_targets, other.lengths.tolist()) == (
            3,
            1,
            1,
            [2],
        )
    assert type(batch)(dict(batch)).keys() == batch.keys()


def test_step_targets_is_an_error_where_the_plan_can_not_know_it():
    with pytest.raises(ph.PipelineError, match="does not know how many labels"):
        _ = loader(numbers(4).batch(2))[0].step_targets


def test_a_collate_function_makes_the_batch():
    def pair(rows):
        return np.array([row["x"] for row in rows]), len(rows)

    batch = ph.Loader(numbers(5).batch(3, collate=pair))[1]
    values, count = batch
    assert (values.tolist(), type(values), count, batch.step) == ([3, 4], torch.Tensor, 2, 1)
