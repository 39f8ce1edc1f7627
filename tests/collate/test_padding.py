import numpy as np
import pytest
import torch
from helpers import documents, loader

import packhorse as ph


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({}, [[1, 2, 3], [4, 0, 0]]),
        ({"side": "left"}, [[1, 2, 3], [0, 0, 4]]),
        ({"pad_to": 2}, [[1, 2, 3, 0], [4, 0, 0, 0]]),
        ({"pad_to": "max_length", "max_length": 5}, [[1, 2, 3, 0, 0], [4, 0, 0, 0, 0]]),
        ({"pad_to": 8, "max_length": 2, "side": "left"}, [[1, 2], [0, 4]]),
        ({"max_length": 9}, [[1, 2, 3], [4, 0, 0]]),
    ],
    ids=str,
)
def test_tokens_and_other_sequences_are_padded_alike(options, ids):
    batch = loader(documents([3, 1]).batch(2, **options))[0]
    other = loader(ph.from_dict({"x": [[1, 2, 3], [4]]}).batch(2, **options))[0]
    assert batch["input_ids"].tolist() == other["x"].tolist() == ids
    assert batch["attention_mask"].tolist() == other["x_mask"].tolist() == np.sign(ids).tolist()


def test_the_mask_and_the_labels_come_from_lengths_on_either_side():
    data = ph.from_tokens([[0, 5, 0], [5, 0]], pad_id=0)
    batch = loader(data.batch(2, labels=True, side="left"))[0]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [0, 1, 1]]
    assert batch["labels"].tolist() == [[-100, 5, 0], [-100, -100, 0]]


def test_columns_beside_the_tokens_are_cut_with_them():
    data = ph.from_dict({"input_ids": [[1, 2, 3], [4]], "labels": [[7, 8, 9], [6]]})
    assert loader(data.batch(2, max_length=2))[0]["labels"].tolist() == [[7, 8], [6, -100]]


@pytest.mark.parametrize("operator", ["batch", "bucket"])
def test_what_is_cut_or_dropped_is_counted(operator):
    make = getattr(documents([9, 2, 5, 4, 1]), operator)
    source = loader(make(2, max_length=4, labels=True))
    assert sum(batch.step_targets for batch in source) == 3 + 1 + 3 + 3
    stats = source.stats()
    assert (stats.tokens, stats.truncated_rows, stats.dropped_tokens) == (15, 2, 6)
    source = loader(make(2, max_length=4, overflow="drop"))
    assert len(source) == 2
    assert sorted(row for batch in source for row in batch.rows) == [1, 3, 4]
    assert (source.stats().dropped_rows, source.stats().dropped_tokens) == (2, 14)
    with pytest.raises(ph.DataError, match=r"Row 0, .*at most 4, found 9"):
        make(2, max_length=4, overflow="error")


@pytest.mark.parametrize(
    "make",
    [
        lambda data: data.batch(2, pad_to="max_length"),
        lambda data: data.batch(2, overflow="drop"),
        lambda data: data.batch(2, side="top"),
        lambda data: data.batch(2, max_length=2, collate=list),
        lambda data: data.pack(4).batch(2, pad_to=8),
    ],
)
def test_options_that_would_do_nothing_are_refused(make):
    with pytest.raises(ph.PipelineError):
        make(documents([3, 1]))


def test_a_masked_mean_sees_nothing_of_the_padding():
    values = torch.tensor([[[1.0], [3.0], [torch.nan]], [[9.0]] * 3], requires_grad=True)
    mask = torch.tensor([[1, 1, 0], [0, 0, 0]])
    means = ph.masked_mean(values, mask)
    means.sum().backward()
    assert (
        means.tolist()
        == ph.masked_mean(values.detach().numpy(), mask.numpy()).tolist()
        == [[2], [0]]
    )
    assert values.grad.flatten().tolist() == [0.5, 0.5, 0, 0, 0, 0]
    large = torch.full((1, 100), 6e3, dtype=torch.float16)
    assert ph.masked_mean(large, torch.ones(1, 100)).tolist() == [6e3]
    with pytest.raises(ph.PipelineError, match="first two axes"):
        ph.masked_mean(values, mask.T)
