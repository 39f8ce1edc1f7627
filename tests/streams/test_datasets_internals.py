import datasets
import pytest

from packhorse.streams.datasets_internals import can_be_sharded

ROW_BY_ROW = {
    "plain": lambda rows: rows,
    "map": lambda rows: rows.map(lambda row: row),
    "filter": lambda rows: rows.filter(lambda row: True),
    "format": lambda rows: rows.with_format("arrow").map(lambda table: table),
    "select": lambda rows: rows.select_columns("x"),
}
ACROSS_ROWS = {
    "take": lambda rows: rows.take(3),
    "skip": lambda rows: rows.skip(3),
    "indices": lambda rows: rows.map(lambda row, index: row, with_indices=True),
    "batched": lambda rows: rows.map(lambda batch: batch, batched=True),
}


@pytest.mark.parametrize("name", ROW_BY_ROW | ACROSS_ROWS)
def test_only_operators_that_go_row_by_row_keep_the_shards(name):
    table = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(num_shards=2)
    generated = datasets.IterableDataset.from_generator(lambda: iter([{"x": 1}]))
    for rows in (table, generated):
        assert can_be_sharded((ROW_BY_ROW | ACROSS_ROWS)[name](rows)) == (name in ROW_BY_ROW)
