"""No row is counted twice for having been the model of a filler."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import documents, loader, numbers

import packhorse as ph

Pair = namedtuple("Pair", "x count")


@dataclass
class Record:
    x: np.ndarray
    name: str = "train"


class Own:
    def __init__(self, x):
        self.x = x


def xs(rows):
    return np.array([row["x"] for row in rows])


def dealt(batches, world_size=4):
    return [
        b for rank in range(world_size) for b in loader(batches, rank=rank, world_size=world_size)
    ]


@pytest.mark.parametrize(
    ("collate", "rows_of"),
    [
        (xs, list),
        (list, lambda batch: [row["x"] for row in batch]),
        (lambda rows: {"x": xs(rows), "weights": np.ones(3)}, lambda batch: batch["x"]),
        (lambda rows: (np.stack([xs(rows)] * 5), "time first"), lambda batch: batch[0][4]),
        (lambda rows: Pair(xs(rows), len(rows)), lambda batch: [0] * batch.count),
        (lambda rows: Record(xs(rows)), lambda batch: batch.x),
        (lambda rows: Own(xs(rows)), lambda batch: batch.x),
    ],
)
def test_a_collate_functions_filler_has_no_rows(collate, rows_of):
    batches = dealt(numbers(1).batch(2, collate=collate))
    assert [list(rows_of(batch)) for batch in batches] == [[0], [], [], []]


def test_a_result_that_can_not_be_emptied_is_refused_and_the_advice_works():
    def total(rows):
        return {"sum": np.array([xs(rows).sum() + len(rows) + 7])}

    with pytest.raises(ph.PipelineError, match="can't be emptied.*drop_last=True"):
        dealt(numbers(5).batch(1, collate=total))
    assert len(dealt(numbers(5).batch(1, collate=total, drop_last=True))) == 4


def test_the_tokens_of_a_collate_function_become_padding_that_a_model_can_run_on():
    def collate(rows):
        ids = np.stack([row["input_ids"] for row in rows])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}

    filler = dealt(documents([2]).batch(1, collate=collate))[-1]
    assert {name: np.asarray(value).tolist() for name, value in filler.items()} == {
        "input_ids": [[0, 0]],
        "attention_mask": [[0, 0]],
        "labels": [[-100, -100]],
        "num_items_in_batch": 1,
    }


def test_an_unbatched_filler_has_the_keys_of_a_row_and_no_values():
    real, filler = dealt(ph.from_dataset([{"x": np.ones(3), "y": 4, "name": "a"}]), 2)
    assert {name: len(value) for name, value in filler.items()} == dict.fromkeys(real, 0)


@pytest.mark.parametrize(("column", "labels"), [([0.5], "y"), ([1], None)])
def test_targets_that_no_loss_leaves_out_are_not_in_a_filler_of_tokens(column, labels):
    batches = dealt(ph.from_dict({"input_ids": [[1, 2]], "y": column}).batch(1, labels=labels))
    assert [len(batch["labels" if labels else "y"]) for batch in batches] == [1, 0, 0, 0]


def test_a_filler_of_tokens_has_no_mask_and_no_text_of_a_row():
    data = ph.from_dict({"input_ids": [[1, 2]], "loss_mask": [[True, True]], "id": ["a"]})
    filler = dealt(data.batch(1, labels=True))[-1]
    assert (filler["loss_mask"].tolist(), filler["id"]) == ([[False, False]], [])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("operator", ["batch", "bucket"])
@pytest.mark.parametrize("name", ["input_ids", "x"])
def test_a_first_row_that_is_dropped_for_its_length_stops_no_rank(name, operator, streamed):
    data = ph.from_dict({name: [[1] * 9, [2, 3]]})
    make = getattr(data.stream() if streamed else data, operator)
    batches = dealt(make(2, max_length=4, overflow="drop"), 2)
    assert [batch.rows.tolist() for batch in batches] == [[1], []]


@pytest.mark.parametrize("streamed", [False, True])
def test_nor_is_it_given_to_a_collate_function(streamed):
    def collate(rows):
        return np.stack([np.pad(row["input_ids"], (0, 4 - len(row["input_ids"]))) for row in rows])

    data = documents([9, 2]).stream() if streamed else documents([9, 2])
    batches = dealt(data.batch(2, max_length=4, overflow="drop", collate=collate), 2)
    assert [batch.shape for batch in batches] == [(1, 4), (0, 4)]


@pytest.mark.parametrize("labelled", [False, True])
def test_the_batch_of_a_transformers_collator_is_emptied_or_becomes_padding(labelled):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

    def collate(rows):
        ids = torch.tensor(np.stack([row["input_ids"] for row in rows]))
        return transformers.BatchEncoding(
            {"input_ids": ids} | ({"labels": ids} if labelled else {})
        )

    (filler,) = ph.Loader(documents([2]).batch(1, collate=collate), rank=1, world_size=2)
    assert (filler.filler, filler["input_ids"].tolist()) == (True, [[0, 0]] * labelled)
    assert not labelled or filler["labels"].tolist() == [[-100, -100]]
