"""An evaluation's results stand where their rows do, and fillers count for nothing."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import packhorse as ph
from packhorse.integrations import Evaluation

ROWS = 204
DOCS = ph.from_tokens([[row + 1] * (1 + row * 7 % 23) for row in range(ROWS)])
"""Each document's tokens are its number, from 1."""


def first_tokens(data):
    return [int(row["input_ids"][0]) for row in data]


def gathered(make, world_size):
    """What ranks gather, which is each step's batches in the order of the ranks."""
    ranks = [Evaluation(make(), rank=rank, world_size=world_size) for rank in range(world_size)]
    parts = [[each.gather(batch, batch["input_ids"]) for batch in each] for each in ranks]
    return [part for step in zip(*parts, strict=True) for part in step]


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_buckets_are_gathered_in_the_order_of_the_data(streamed, shuffled, world_size):
    data = DOCS.stream(shards=6) if streamed else DOCS
    data = data.shuffle(seed=1) if shuffled else data
    parts = gathered(lambda: data.bucket(8, max_tokens=100), world_size)
    assert [row for part in parts for row in part[:, 0].tolist()] == first_tokens(data)
    assert all(len(part) <= 8 and part.numel() <= 100 for part in parts)


def test_shuffled_blocks_are_gathered_in_one_order_on_any_ranks(tmp_path):
    table = pa.table({"input_ids": np.arange(ROWS)[:, None].tolist()})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=12)
    data = ph.read(tmp_path / "rows.parquet", cache=False).shuffle(seed=0)
    assert torch.cat(gathered(lambda: data.batch(5), 2))[:, 0].tolist() == first_tokens(data)


def test_a_loader_over_buckets_keeps_its_options():
    evaluation = Evaluation(ph.Loader(DOCS.bucket(4), tensors="numpy", rank=1, world_size=2))
    ids = next(iter(evaluation))["input_ids"]
    assert (type(ids), ids[:, 0].tolist()) == (np.ndarray, [5, 6, 7, 8])


def test_an_evaluation_may_not_drop_rows():
    with pytest.raises(ph.PipelineError, match="drop_last=True would leave rows out"):
        Evaluation(DOCS.batch(5, drop_last=True))
